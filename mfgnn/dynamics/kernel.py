"""Chooses between the exact kernel, a skeleton and minibatches, and keeps a skeleton accurate."""

import dataclasses
import math

import jax
import numpy as np
from jax.sharding import Mesh

from mfgnn.dynamics.forces import Forces
from mfgnn.dynamics.replicas import place
from mfgnn.dynamics.run import KernelReport
from mfgnn.dynamics.settings import Settings
from mfgnn.embedding.embed import in_batches
from mfgnn.embedding.node_types import NodeTypes
from mfgnn.embedding.skeleton import fit_skeleton, skeleton_error
from mfgnn.embedding.tiles import tuning
from mfgnn.measure.problem import Problem
from mfgnn.model.networks import Network
from mfgnn.model.neuron import Params

_TYPICAL_STEPS = 1000
# A fit costs as much as this many activations, and as this many particles on the exact kernel.
_FIT_ACTIVATIONS, _FIT_PARTICLES = 5e8, 5000
# A skeleton is fitted again once it has used this share of its tolerance.
_REFIT = 0.6
# With fewer activations in a step, the cores of one CPU lose more by meeting than they gain.
_WORTH_SPLITTING = 2**22


class Kernel:
    """The force of a run, on its devices."""

    def __init__(
        self, problem: Problem, settings: Settings, total_particles: int, mesh: Mesh | None
    ) -> None:
        self.exact, self._mesh, self._total = problem.target, mesh, total_particles
        self._tolerance = settings.skeleton_tolerance
        self._drawn: int | None = None
        self.errors: list[tuple[int, float]] = []
        if settings.batch_size is not None and settings.batch_size < len(problem.data):
            self._use_minibatches(problem, settings.batch_size)
        work = total_particles * (settings.num_steps or _TYPICAL_STEPS)
        self._pays = (
            isinstance(problem.model, Network)
            and self._drawn is None
            and (work - _FIT_PARTICLES) * problem.embedding.cost > _FIT_ACTIVATIONS
        )
        self.use(None)

    def use(self, skeleton: NodeTypes | None) -> None:
        """Switches to this skeleton, or to the exact kernel."""
        self.skeleton, target, mesh = skeleton, self.exact, self._mesh
        if skeleton is not None:
            target = dataclasses.replace(target, embedding=skeleton)
            one_cpu = jax.default_backend() == "cpu" and jax.process_count() == 1
            if one_cpu and self._total * skeleton.cost < _WORTH_SPLITTING:
                mesh = None
        target = dataclasses.replace(target, alpha=np.asarray(target.alpha, np.float32))
        self.forces = Forces(place(target, mesh), self._drawn, mesh)

    def review(self, params: Params, step: int) -> bool:
        """Fits, checks or grows the skeleton on these particles. True if the kernel changed."""
        if self._tolerance is None or not (self.skeleton if step else self._pays):
            return False
        particles = np.asarray(params).reshape(-1, params.shape[-1])
        used = self.check(particles, step) / self._tolerance if self.skeleton else math.inf
        if used <= _REFIT:
            return False
        least = self.skeleton.width if self.skeleton else 0
        fitted = fit_skeleton(self.exact.embedding, particles, self._tolerance, least=least)
        # Where no better one exists, the present one serves for as long as it is within tolerance.
        if fitted is None and used <= 1:
            return False
        self.use(fitted)
        return True

    def check(self, params: Params, step: int) -> float:
        """The skeleton's error on these particles, which also goes into the report."""
        if self.skeleton is None:
            return 0.0
        particles = np.asarray(params).reshape(-1, params.shape[-1])
        error = skeleton_error(self.skeleton, self.exact.embedding, particles)
        self.errors.append((step, error))
        return error

    def report(self, burn_in: int) -> KernelReport:
        name = "minibatch" if self._drawn else "skeleton" if self.skeleton else "exact"
        late, worst = (
            max((error for step, error in self.errors if step > start), default=0.0)
            for start in (burn_in, 0)
        )
        mesh = self.forces.mesh
        return KernelReport(name, self.forces.cost, late, worst, 1 if mesh is None else mesh.size)

    def _use_minibatches(self, problem: Problem, batch_size: int) -> None:
        """The counted graphs are packed into small fixed batches; each step draws several."""
        counted, full = np.flatnonzero(np.asarray(problem.counts)), self.exact
        data = problem.data if len(counted) == len(problem.data) else problem.data[counted]
        batch_size = min(batch_size, len(data))
        nodes = batch_size * data.num_nodes // len(data)
        batches = in_batches(problem.model, data, min(nodes, tuning().batch_nodes))
        self._drawn = max(1, round(batches.num_batches * batch_size / len(data)))
        self.exact = dataclasses.replace(
            full, embedding=batches, labels=full.labels[counted], weights=full.weights[counted]
        )
