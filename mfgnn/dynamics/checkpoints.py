"""Checkpoints: a `RunState` in a file, and the test that it belongs to the same run.

The file is that of the `Run` so far, with the rest of the state added.
"""

import contextlib
import dataclasses
import functools
import hashlib
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from mfgnn.arguments import positive_finite
from mfgnn.arrays import Tensor, Tree, evenly_spaced, take, to_host
from mfgnn.compilation import Program
from mfgnn.dynamics.run import Run, decode_run, encode_run, numbered, unstack_records
from mfgnn.dynamics.settings import SAMPLE_INTERVAL, Settings, Start
from mfgnn.dynamics.state import Average, Draw, RunState, Snapshot, Thinned
from mfgnn.dynamics.step_size import Check
from mfgnn.embedding.embed import embed, from_factors
from mfgnn.embedding.factors import Factors
from mfgnn.embedding.one_off import host_outputs
from mfgnn.errors import InputError
from mfgnn.graphs.batches import edge_features
from mfgnn.measure.encoding import Arrays, nest, part
from mfgnn.measure.problem import Problem
from mfgnn.model.networks import Network
from mfgnn.model.neuron import Params, template_for
from mfgnn.model.priors import num_coordinates, scattered_values
from mfgnn.model.user_code import is_user_defined
from mfgnn.randomness import as_key
from mfgnn.storage.archive import Archive, decoding, read_archive, write_archive
from mfgnn.storage.settings import defaults, describe, is_described

# Names in the file: of a state's counters, of its controller's fields, and of those of a `Draw`.
_COUNTERS = {"step": "step", "due": "next_check", "time": "time", "accepted": "accepted"}
_CONTROLS = ("step_size", "last_unstable", "ceiling")
_TRACES = ("trace", "totals", "temperatures")
# They decide only when a run ends, so they may change when it is resumed.
_LENGTH_SETTINGS = ("num_steps", "max_steps", "tolerance", "max_averaged_bytes")


class Checkpoints:
    """One file, replaced atomically as a run goes on. The first host writes it."""

    def __init__(self, path: Path, seconds: float, identity: "Identity") -> None:
        self._path, self._identity = path, identity
        self._seconds, self._saved = positive_finite("checkpoint_every", seconds), time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved >= self._seconds

    def save(self, state: RunState, result: Callable[[], Run]) -> bool:
        """Writes the file. On a full disk the run goes on, and the last checkpoint stays."""
        if jax.process_index() > 0 or not state.is_finite:
            return False
        settings, arrays = encode_run(result())
        saved, more = _encode(state)
        settings["resume"] = saved | {"identity": self._identity.described}
        arrays |= more | nest("probes", self._identity.probes)
        try:
            write_archive(self._path, "run", settings, arrays, overwrite=True)
        except OSError as error:
            warnings.warn(f"Could not save {self._path}: {error.strerror}.", stacklevel=3)
            return False
        finally:
            self._saved = time.monotonic()
        return True

    def load(self, first: RunState, examples: np.ndarray, *, overwrite: bool) -> RunState | None:
        """The state in the file, if that holds an earlier part of the same run.

        Args:
            first: The state at step 0, which gives the structure.
            examples: Those whose predictions are sampled.
            overwrite: Whether a file that holds something else gives None, and not an error.
        """
        if not self._path.exists():
            return None
        problem = self._identity.problem
        try:
            archive = read_archive(self._path)
            with decoding(self._path):
                run = self._same_run(archive)
                if archive.version == 1:
                    _migrate_format_1(archive, problem, run, first, examples)
                return _decode(archive.settings["resume"], archive.arrays, run, first)
        except InputError:
            if overwrite:
                return None
            raise

    def _same_run(self, archive: Archive) -> Run:
        def refusal(cause: str) -> InputError:
            return InputError(f"{self._path} {cause}. Choose another file, or ask to overwrite it.")

        if "resume" not in archive.settings:
            raise refusal("is not a checkpoint")
        saved, identity = archive.settings["resume"], self._identity
        if differs := identity.difference(archive):
            raise refusal(f"is from a run with a different {differs}")
        if saved["step"] > identity.settings.limit:
            raise refusal(f"is already at step {saved['step']:,}")
        run = decode_run(archive.settings, archive.arrays, identity.problem.model)
        # Format 1 has no probes, but its last cloud should have the risk that was recorded for it.
        has_risk = run.num_steps == saved["step"] and run.kernel.name != "minibatch"
        if archive.version == 1 and identity.probes and has_risk:
            slack = identity.settings.skeleton_tolerance if run.kernel.name == "skeleton" else 0
            risks = identity.problem.risk(run.measure), run.history.risk[..., -1]
            if not np.allclose(*risks, rtol=1e-5 + 10 * (slack or 0), atol=1e-6):
                raise refusal("is from a run with a different model or loss")
        return run


def _encode(state: RunState) -> tuple[dict[str, object], Arrays]:
    """What the state has beyond its `Run`, as JSON data and arrays."""
    trace, clouds, chosen = state.average.trace, state.average.clouds, state.average.chosen()
    saved = {
        **{name: getattr(state, field) for name, field in _COUNTERS.items()},
        **{name: getattr(state.controller, name) for name in _CONTROLS},
        "checks": state.controller.checks,
        "errors": state.skeleton_errors,
        "trace": [trace.stride, trace.steps[trace.slots]],
        "clouds": [clouds.stride, clouds.steps[clouds.slots]],
        "chosen": chosen,
    }
    arrays = {"total": np.asarray(state.average.total)}
    if trace:
        arrays.update(zip(_TRACES, trace.in_order(trace.values), strict=True))
    if clouds:
        arrays["cloud predictions"] = clouds.in_order(clouds.values.predictions)
    if not chosen.all():
        arrays |= nest("left out", numbered(state.average.pooled(~chosen)))
    if state.skeleton and (factors := state.skeleton.factors()):
        factors = factors.on_host(np.float32)
        arrays["skeleton/points"], arrays["skeleton/pooling"] = factors.types.T, factors.pooling
    return saved, arrays


def _decode(saved: Mapping[str, Any], arrays: Arrays, run: Run, first: RunState) -> RunState:
    """The inverse of `_encode`."""
    trace, clouds = first.average.trace, first.average.clouds
    stride, steps = saved["trace"]
    if steps:
        draws = Draw(*(arrays[name] for name in _TRACES))
        trace = Thinned(trace.capacity, draws, np.array(steps), stride)
    stride, steps = saved["clouds"]
    if steps:
        # The run's average holds the chosen clouds, and the others follow them.
        order = np.argsort(np.logical_not(saved["chosen"]), kind="stable")
        pools = [run.averaged.params]
        if not all(saved["chosen"]):
            pools.append(_tree_like(pools[0], "left out", arrays))
        values = Snapshot(_unpooled(first, *pools), arrays["cloud predictions"][:, order])
        clouds = Thinned(clouds.capacity, values, np.array(steps)[order], stride)
    skeleton, model = None, run.measure.model
    if "skeleton/points" in arrays and isinstance(model, Network):
        points, pooling = arrays["skeleton/points"], arrays["skeleton/pooling"]
        skeleton = from_factors(Factors(points.T, pooling, model))
    controls = {name: saved[name] for name in _CONTROLS}
    checks = [Check(*check) for check in saved["checks"]]
    return RunState(
        chain=_tree_like(first.chain, "state", arrays),
        controller=dataclasses.replace(first.controller, checks=checks, **controls),
        average=Average(trace, clouds, arrays["total"]),
        skeleton=skeleton,
        skeleton_errors=[(step, error) for step, error in saved["errors"]],
        records=unstack_records(run.history, replicated=run.measure.num_replicas is not None),
        **{field: saved[name] for name, field in _COUNTERS.items()},
    )


def _tree_like(tree: Tree, name: str, arrays: Arrays) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [arrays[f"{name}/{at}"] for at in range(len(leaves))])


def _unpooled(state: RunState, *pools: Params) -> Params:
    """The clouds in some time averages, one after another: replicas × time × particles × ..."""

    def by_time(like: Tensor, *leaves: np.ndarray) -> np.ndarray:
        return np.hstack([leaf.reshape(len(like), -1, *like.shape[1:]) for leaf in leaves])

    return jax.tree.map(by_time, state.chain.params, *to_host(pools))


def _migrate_format_1(
    archive: Archive, problem: Problem, run: Run, first: RunState, examples: np.ndarray
) -> None:
    """Adds what format 1 lacks: the clouds' predictions, running sums, and the temperatures."""
    saved, arrays = archive.settings["resume"], archive.arrays
    times, clouds = range(len(saved["clouds"][1])), _unpooled(first, run.averaged.params)
    saved.update(last_unstable=0, ceiling=math.inf, chosen=[True for _ in times])
    arrays["total"] = np.zeros(1)
    if times:
        each = [problem.predict(problem.cloud(take(clouds, np.s_[:, time]))) for time in times]
        arrays["cloud predictions"] = np.stack(each, axis=1)[..., examples]
    if run.kernel.name == "minibatch":
        # Format 1 recorded the predictions of another sample of the graphs.
        saved["trace"] = saved["clouds"]
    stride, steps = saved["trace"]
    if steps:
        name = "cloud predictions" if run.kernel.name == "minibatch" else "trace"
        arrays["trace"] = trace = arrays[name].copy()
        arrays["totals"] = totals = np.cumsum(trace * (stride // SAMPLE_INTERVAL), 1, float)
        arrays["temperatures"] = np.ones(trace.shape[:2])
        # Draws since the last one that was kept belong to the next block.
        unkept = (saved["step"] - steps[-1]) // SAMPLE_INTERVAL
        arrays["total"] = totals[:, -1] + unkept * trace[:, -1]


class Identity:
    """All that decides the course of a run, except its length and its devices.

    Attributes:
        described: JSON data. Large values are digests, which start with ``#``.
        probes: The values of the user's own functions at fixed arguments, since no code is stored.
    """

    def __init__(self, problem: Problem, settings: Settings, start: Start, key: Tensor) -> None:
        self.problem, self.settings = problem, settings
        self._annealing = settings.alphas(0, settings.annealed)
        self._parts = {name: getattr(problem, name) for name in ("model", "prior", "loss")}
        self._parts["integrator"] = settings.integrator
        names = [field.name for field in dataclasses.fields(settings)]
        self.described = {
            "data set": f"#{problem.data.fingerprint()}",
            "choice of counts": _digest(problem.counts),
            **{name: getattr(settings, name) for name in names if name not in _LENGTH_SETTINGS},
            **{name: describe(part) for name, part in self._parts.items()},
            "anneal": _digest(self._annealing),
            "observe": settings.observe is not None,
            "num_particles": start.num_particles,
            "num_replicas": start.num_replicas,
            "key": _digest(key),
            "init": _digest(start.cloud),
        }
        if isinstance(problem.model, Network) and problem.model.fingerprint:
            # The digest of a data set leaves these out.
            self.described["choice of edge features"] = _digest(edge_features(problem.data.graphs))
        probes = _probes(problem, settings, start.num_particles)
        self.probes = {name: _sample_values(values) for name, values in probes}

    def is_in(self, path: Path) -> bool:
        """Whether this file is a checkpoint of the run."""
        with contextlib.suppress(InputError, OSError, KeyError):
            return not self.difference(read_archive(path))
        return False

    def difference(self, archive: Archive) -> str | None:
        """The first thing in which a checkpoint differs, in words."""
        saved, probes = archive.settings["resume"], part("probes", archive.arrays)
        stored, step, usual = saved["identity"], saved["step"], defaults(self.settings)
        for name, value in self.described.items():
            # A setting that is newer than the checkpoint had its default.
            before = usual[name] if name in usual and name not in stored else stored[name]
            if name in self._parts:
                same = is_described(self._parts[name], before)
            else:
                same = before == value or (name == "anneal" and self._extends(before, step))
            if not same:
                return name if str(value).startswith("#") else f"{name} ({before}, now {value})"
        for name in sorted(self.probes.keys() & probes.keys()):
            if not _agree(probes[name], self.probes[name]):
                return f"{name}: it has the same name, but computes other values"
        return None

    def _extends(self, digest: str, step: int) -> bool:
        """Whether a digest is that of this schedule, cut short by the end of a run."""
        prefix = hashlib.sha256()
        for length, alpha in enumerate(self._annealing, 1):
            prefix.update(alpha.tobytes())
            if length >= step and digest == f"#{prefix.hexdigest()}":
                return True
        return False


def _probes(problem: Problem, settings: Settings, width: int) -> Iterator[tuple[str, PyTree]]:
    """The values of each part that holds a user's code. Stored files depend on the arguments."""
    integrator = settings.integrator
    key, params = as_key(np.zeros(2, np.uint32)), _probe_particles(problem)
    # From 0.01 to 10,000, of both signs, and at no round number where a kink may lie.
    values = np.sinh(np.linspace(-9.9, 10, 201), dtype=np.float32) / 3
    if is_user_defined(problem.model):
        some = problem.data[evenly_spaced(len(problem.data), 16)]
        yield "model", host_outputs(embed(problem.model, some), params)
    if is_user_defined(problem.loss):
        labels = np.unique(problem.labels, axis=0)
        labels = labels[evenly_spaced(len(labels), 4)]
        outputs = np.random.default_rng(0).choice(values, (64, len(labels), problem.num_outputs))
        grid = jnp.meshgrid(values, labels) if problem.num_outputs == 1 else (outputs, labels)
        yield "loss", jax.jit(lambda *at: (problem.loss(*at), problem.loss.slope(*at)))(*grid)
    if is_user_defined(problem.prior):
        prior = problem.prior
        column = jnp.asarray(values[:, None] if num_coordinates(prior) else values)
        yield "prior", (prior.log_density(column), prior.stiffness, prior.walls)
    if is_user_defined(integrator):
        step = functools.partial(integrator.step, key, step_size=0.1 / problem.prior.stiffness)
        target = problem.replace(alpha=1e-6).target
        yield "integrator", jax.jit(step)(integrator.init(key, params), target)[0].params
    if settings.observe is not None:
        cloud = jax.tree.map(lambda leaf: np.resize(leaf, (width, *leaf.shape[1:])), params)
        yield "observe", Program(settings.observe)(problem.cloud(cloud))


def _probe_particles(problem: Problem) -> Params:
    """Fixed particles from near the origin to the prior's tail, and between its walls."""
    generator = np.random.RandomState(0)  # Its stream is the same in every NumPy.
    scales = np.geomspace(0.1, 3, 8)

    def draw(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        return scattered_values(problem.prior, generator, scales, leaf.shape).astype(leaf.dtype)

    return jax.tree.map(draw, template_for(problem.model, problem.schema))


def _sample_values(tree: PyTree) -> np.ndarray:
    leaves = [np.ravel(leaf).astype(np.float64) for leaf in jax.tree.leaves(tree)]
    values = np.concatenate([np.empty(0), *leaves])
    return values[evenly_spaced(len(values), 1024)]


def _agree(stored: np.ndarray, values: np.ndarray) -> bool:
    """Whether they are equal up to the rounding of another device."""
    sizes = np.abs(stored[np.isfinite(stored)])
    typical = np.median(sizes) if sizes.size else 0.0
    return stored.shape == values.shape and np.allclose(
        values, stored, rtol=1e-4, atol=1e-4 * min(typical, 1), equal_nan=True
    )


def _digest(tree: PyTree) -> str:
    content = b"".join(leaf.tobytes() for leaf in jax.tree.leaves(to_host(tree)))
    return f"#{hashlib.sha256(content).hexdigest()}"
