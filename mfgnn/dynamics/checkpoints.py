"""Saves a simulation as a run plus what it needs to go on, and picks it up again."""

import dataclasses
import hashlib
import os
import time
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arguments import positive
from mfgnn.dynamics.encoding import decode_run, encode_run
from mfgnn.dynamics.recording import unstack_time
from mfgnn.dynamics.replicas import place, to_host
from mfgnn.dynamics.simulation import Simulation
from mfgnn.dynamics.start import describe
from mfgnn.dynamics.stationarity import Mixing
from mfgnn.dynamics.step_size import Check
from mfgnn.embedding.node_types import NodeTypes
from mfgnn.embedding.pooling import DensePooling
from mfgnn.errors import InputError
from mfgnn.model.networks import Network
from mfgnn.storage.archive import Archive, read_archive, write_archive
from mfgnn.storage.atomic import check_target

_COUNTERS = ("step", "due", "time", "accepted", "stopped")


class Checkpoints:
    """One file, replaced atomically as a simulation goes on. The first host writes it."""

    def __init__(
        self, simulation: Simulation, path: str | os.PathLike, seconds: float, observed: bool
    ) -> None:
        self._simulation, self._path = simulation, check_target(path, overwrite=True)
        self._seconds, self._saved = positive("checkpoint_every", seconds), time.monotonic()
        self._identity = _identity(simulation) | {"observe": observed}

    @property
    def due(self) -> bool:
        return time.monotonic() - self._saved >= self._seconds

    def save(self) -> bool:
        """Writes the file. On a full disk the run goes on, and the last checkpoint stays."""
        simulation = self._simulation
        if jax.process_index() > 0 or not simulation.finite:
            return False
        settings, arrays = encode_run(simulation.result())
        settings["resume"] = {
            "identity": self._identity,
            **{name: getattr(simulation, name) for name in _COUNTERS},
            "mixed": simulation.mixed,
            "step_size": simulation.control.step_size,
            "checks": simulation.control.checks,
            "errors": simulation.kernel.errors,
            "trace": [simulation.trace.stride, list(simulation.trace.values)],
            "clouds": [simulation.clouds.stride, list(simulation.clouds.values)],
        }
        if simulation.trace.values:
            arrays["trace"] = simulation.trace.stacked()
        if (skeleton := simulation.kernel.skeleton) is not None:
            arrays["skeleton/points"], arrays["skeleton/pooling"] = jax.tree.leaves(skeleton)
        try:
            write_archive(self._path, "run", settings, arrays, overwrite=True)
        except OSError as error:
            warnings.warn(f"Could not save {self._path}: {error.strerror}.", stacklevel=3)
            return False
        finally:
            self._saved = time.monotonic()
        return True

    def resume(self, *, overwrite: bool) -> bool:
        """Loads the file into the simulation if it holds an earlier part of the same run."""
        if not self._path.exists():
            return False
        try:
            archive = read_archive(self._path)
            self._require_same_run(archive.settings.get("resume"))
        except ValueError:
            if overwrite:
                return False
            raise
        _load(self._simulation, archive)
        return True

    def _require_same_run(self, saved: dict[str, Any] | None) -> None:
        advice = "Choose another file, or ask to overwrite it."
        if saved is None:
            raise InputError(f"{self._path} is not a checkpoint. {advice}")
        for name, value in self._identity.items():
            if (before := saved["identity"].get(name)) != value:
                values = "" if str(value).startswith("#") else f" ({before}, now {value})"
                raise InputError(
                    f"{self._path} is from a run with a different {name}{values}. {advice}"
                )
        if saved["step"] > self._simulation.settings.limit:
            raise InputError(f"{self._path} is already at step {saved['step']:,}. {advice}")


def _identity(simulation: Simulation) -> dict[str, Any]:
    """All that decides the course of a run, except its length and its devices."""
    problem, settings, start = simulation.problem, simulation.settings, simulation.start
    options = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    del options["max_steps"], options["num_steps"]
    return {
        "data set": f"#{problem.data.fingerprint()}",
        "choice of counts": _digest(problem.counts),
        **{name: describe(getattr(problem, name)) for name in ("model", "prior", "loss")},
        **options,
        "integrator": describe(settings.integrator),
        "anneal": _digest(settings.alphas(0, settings.annealed)),
        "stopping rule": "num_steps" if settings.num_steps else "stationarity",
        "num_particles": start.num_particles,
        "num_replicas": start.num_replicas,
        "key": _digest(simulation.noise_key),
        "init": _digest(start.cloud),
    }


def _digest(tree: Any) -> str:
    content = b"".join(leaf.tobytes() for leaf in jax.tree.leaves(to_host(tree)))
    return f"#{hashlib.sha256(content).hexdigest()}"


def _load(simulation: Simulation, archive: Archive) -> None:
    saved, arrays, model = archive.settings["resume"], archive.arrays, simulation.problem.model
    run = decode_run(archive.settings, arrays, model)
    for name in _COUNTERS:
        setattr(simulation, name, saved[name])
    simulation.mixed = Mixing(*saved["mixed"])
    simulation.control.step_size = saved["step_size"]
    simulation.control.checks = [Check(*check) for check in saved["checks"]]
    replicas, particles = simulation.start.num_replicas, simulation.start.num_particles
    simulation.recorder.resume(run.history, replicated=replicas is not None)

    def by_moment(leaf: np.ndarray) -> np.ndarray:
        return leaf.reshape(replicas or 1, -1, particles, *leaf.shape[1 + bool(replicas) :])

    clouds = jax.tree.map(by_moment, to_host(run.averaged.params))
    for name, stacked in (("trace", arrays.get("trace")), ("clouds", clouds)):
        thinned = getattr(simulation, name)
        thinned.stride, steps = saved[name]
        thinned.values = dict(zip(steps, unstack_time(stacked, len(steps)), strict=True))
    if "skeleton/points" in arrays:
        assert isinstance(model, Network)
        pooling = DensePooling(jnp.asarray(arrays["skeleton/pooling"]))
        simulation.kernel.use(NodeTypes(jnp.asarray(arrays["skeleton/points"]), pooling, model))
    simulation.kernel.errors = [(step, error) for step, error in saved["errors"]]
    state = jax.tree.unflatten(jax.tree.structure(simulation.state), run._state)
    simulation.state = place(state, simulation.kernel.forces.mesh)
