"""The programs of an H100, compiled without one: their memory and kernels, and no times.

It needs ``pip install "jax[cuda13]"``. The package is told that its back end is a GPU, so that it
chooses that card's tiles and forms. The shapes of the solver's programs are those of a CPU's run.
"""

import contextlib
import functools
import importlib.util
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from force import in_form
from hard_case import hard_problem
from timing import in_new_process
from workloads import gin

import mfgnn as mf
from mfgnn.compilation import Program
from mfgnn.dynamics import steps
from mfgnn.dynamics.forces import Forces, recorded_examples
from mfgnn.embedding import tiles
from mfgnn.embedding.kernel import activation_covariance
from mfgnn.errors import InputError
from mfgnn.generalization.gap.linear_response import response_of
from mfgnn.generalization.gap.refits import map_samples
from mfgnn.generalization.gap.replicates import Replicates

# As reported in pull request 25919 of openxla/xla.
CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 65536,
    "registers_per_core_limit": 65536,
    "shared_memory_per_block": 49152,
    "shared_memory_per_block_optin": 232448,
    "shared_memory_per_core": 233472,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "device_memory_size": 84_929_347_584,
    "l2_cache_size": 52_428_800,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{major: 9}",
}
ALPHA, CHUNK = 100.0, 10
LAUNCHES = {"fusion", "custom-call", "copy", "sort"}


class Call(NamedTuple):
    """A program, and arguments of which only the shapes matter."""

    program: Program
    arguments: tuple
    float64: bool = False


def measure(source: str, quick: bool) -> list[dict[str, Any]]:
    """A row for each program."""
    if not importlib.util.find_spec("jax_plugins"):
        raise InputError('Compiling for an H100 needs pip install "jax[cuda13]".')
    return in_new_process(compile_all, source, quick)


def compile_all(source: str, quick: bool) -> list[dict[str, Any]]:
    jax.config.update("jax_platforms", "cpu")
    rows = []
    with backend("gpu"):
        for name, call, num_steps in calls(mf.load(source), 256 if quick else 65_536):
            compiled, local_bytes = compile_for_h100(call)
            rows.append(
                {
                    "program": name,
                    "temporaries MB": compiled.memory_analysis().temp_size_in_bytes / 1e6,
                    "local bytes": local_bytes,
                    "kernels": count_kernels(compiled.as_text()) / num_steps,
                }
            )
    return rows


def calls(data: mf.GraphDataset, num_particles: int) -> Iterator[tuple[str, Call, int]]:
    """The name of each program, its call, and the number of steps in that call."""
    key, problem = jax.random.key(0), mf.Problem(data, mf.GCN(), ALPHA)
    params = jax.eval_shape(lambda: problem.initial_params(key, num_particles))
    for form, fused in (("fused", True), ("stored", False)):
        target = in_form(problem, fused=fused).target
        yield f"force, {form}", Call(Program(mf.Target.force), (target, params)), 1
        yield f"step, {form}", chunk(target, params), CHUNK

    stiff = hard_problem(data)
    params = jax.eval_shape(lambda: stiff.initial_params(key, num_particles // 16))
    yield "step, two timescales", chunk(stiff.target, params, mf.TwoTimescale()), CHUNK
    tile = jax.ShapeDtypeStruct((1024, params.shape[1] - 1), np.float32)
    covariance = Program(activation_covariance, static_argnums=0)
    yield "tile of the lazy kernel", Call(covariance, (stiff.model, tile, tile)), 1

    forms = {
        "jraph": {},
        "mf.aggregate": {"helpers": True},
        "depth=2": {"helpers": True, "depth": 2},
    }
    for form, options in forms.items():
        # The check of a depth runs the neuron, which it cannot do with the options of a GPU.
        with backend("cpu" if "depth" in options else "gpu"):
            own = mf.Problem(data, gin(width=32, **options), ALPHA)
        params = jax.eval_shape(functools.partial(own.initial_params, key, num_particles // 16))
        yield f"step, GIN of width 32, {form}", chunk(own.target, params), CHUNK

    with recorded() as found:
        solution = mf.solve_gibbs(stiff, method="particles", progress=False)
        # That solve needs no moves, and drawing from it makes some.
        solution.measure.sample(key, 4096)
    yield from ((f"particle solver, {name}", call, 1) for name, call in found.items())
    cloud = problem.cloud(problem.initial_params(key, num_particles))
    response = Program(response_of, static_argnums=2)
    yield "linear response", Call(response, (problem, cloud, 64)), 1

    learner = mf.Langevin(num_particles=256, num_steps=960, step_size=0.1, skeleton_tolerance=None)
    batch = Replicates(problem, learner, data, int(0.7 * len(data)), 128, key).batch(range(128))
    yield "step of 128 replicates", Call(map_samples, batch.fit_arguments()), 960
    few = mf.Problem(data[:: max(len(data) // 64, 1)], gin(4, helpers=True), ALPHA)
    batch = Replicates(few, learner, few.data, 32, 4, key).batch(range(4))
    yield "step of 4 replicates, GIN of width 4", Call(map_samples, batch.fit_arguments()), 960


def chunk(target: mf.Target, params: Any, integrator: Any = mf.BAOAB()) -> Call:  # noqa: B008
    """The steps that `simulate` takes in one call."""
    numbers, key = np.arange(CHUNK, dtype=np.int32), jax.random.key(0)
    state = jax.eval_shape(lambda x: integrator.prepare(integrator.init(key, x), target), params)
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), state)
    keys = steps.step_keys(np.zeros((1, 2), np.uint32), numbers)
    schedule = steps.Schedule(keys, numbers >= 0, np.ones(CHUNK, np.float32))
    examples = recorded_examples(len(target.labels))
    arguments = integrator, Forces(target), state, schedule, np.float32(0.1), examples
    return Call(steps.advance_replicas, arguments)


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Makes the package trace its programs as it would on this back end."""
    jax.clear_caches()
    # JAX takes three quarters of a card.
    limit = None if name == "cpu" else 3 * int(CARD["device_memory_size"]) // 4
    with (
        mock.patch.object(jax, "default_backend", lambda: name),
        mock.patch.object(tiles, "accelerator_limit", lambda: limit),
    ):
        yield
    jax.clear_caches()


@contextlib.contextmanager
def recorded() -> Iterator[dict[str, Call]]:
    """The last call of each program that the block runs."""
    found: dict[str, Call] = {}
    run: Callable[..., Any] = Program.__call__

    def record(program: Any, *arguments: Any) -> Any:
        methods = [argument for argument in arguments if isinstance(argument, str)]
        name = methods[0] if methods else f"{program.__module__.split('.')[-1]}.{program.__name__}"
        found[name] = Call(program, arguments, jax.config.jax_enable_x64)
        return run(program, *arguments)

    # The forms of a GPU are slow on a CPU. The programs are traced again for the card.
    with mock.patch.object(Program, "__call__", record), backend("cpu"):
        yield found


def compile_for_h100(call: Call) -> tuple[Any, int]:
    """The program, and the most local memory that its PTX gives a thread.

    The card reserves that for every thread that it can hold, and XLA does not count it.
    """
    from jax.experimental import topologies

    figures = " ".join(f"{name}: {value}" for name, value in CARD.items())
    description = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"gpu_device_info {{{figures}}} runtime_version {{major: 13}} "
        "dnn_version_info {major: 9 minor: 7}"
    )
    card = topologies.get_topology_desc(
        platform="cuda", topology="1x1x1", target_config=description
    )
    placement = jax.sharding.SingleDeviceSharding(card.devices[0])

    def on_card(leaf: Any) -> Any:
        if not hasattr(leaf, "shape"):
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placement)

    with jax.enable_x64(call.float64), tempfile.TemporaryDirectory() as folder:
        lowered = call.program.lower(*jax.tree.map(on_card, call.arguments))
        # Autotuning would run kernels.
        dump = {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"}
        compiled = lowered.compile({"xla_gpu_autotune_level": 0, **dump})
        code = "".join(path.read_text() for path in Path(folder).glob("*.ptx"))
    if "fusion(" in compiled.as_text() and ".entry" not in code:
        raise RuntimeError("XLA wrote no PTX, so the local memory is unknown.")
    return compiled, max(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", code)), default=0)


def count_kernels(module: str) -> int:
    """The launches of one call. A loop of unknown length counts once, and so does each branch."""
    bodies = dict(re.findall(r"^((?:ENTRY )?%\S+) \([^\n]*\{\n(.*?)^\}", module, re.M | re.S))

    def count(body: str) -> int:
        total = 0
        for line in body.splitlines():
            found = re.search(r"\s([a-z-]+)\((?:%|\)|\d)", line)
            if (operation := found and found[1]) in LAUNCHES:
                total += 1
            elif operation in ("while", "call", "conditional"):
                called = [name for name in re.findall(r"%[\w.-]+", line) if name in bodies]
                repeats = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                if repeats:
                    called = re.findall(r"body=(%[\w.-]+)", line)
                total += int(repeats[1] if repeats else 1) * sum(count(bodies[x]) for x in called)
        return total

    return count(next(body for name, body in bodies.items() if name.startswith("ENTRY")))
