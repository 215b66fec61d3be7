"""How the force is computed: exactly, on a skeleton or on minibatches, and on which devices.

The force is the gradient of the log density. A skeleton is a low-rank approximation of Φ, by an
interpolative decomposition (embedding/skeleton.py).
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from mfgnn.arrays import pytree, static
from mfgnn.dynamics.run import KernelReport
from mfgnn.dynamics.settings import Settings
from mfgnn.embedding.base import Embedding
from mfgnn.embedding.devices import replicate, shard
from mfgnn.embedding.embed import embed
from mfgnn.embedding.padding import padded
from mfgnn.embedding.skeleton import compress, compression_error
from mfgnn.measure.problem import Problem
from mfgnn.measure.target import Target, minibatch
from mfgnn.model.neuron import Params
from mfgnn.model.user_code import is_user_defined

# With minibatches, the examples whose predictions are recorded: two steps' worth, within these.
_MIN_MONITORED, _MAX_MONITORED = 64, 512
# A skeleton is fitted again once it has used this share of its tolerance.
_REFIT_THRESHOLD = 0.6
# With fewer activations in a step, synchronising the cores of a CPU costs more than it saves.
_MIN_SHARDED_COST = 2**22


@pytree
class Forces:
    """The target of each step, as compiled code takes it."""

    target: Target
    mesh: Mesh | None = static(default=None)
    """The devices that share the particles."""
    batch_size: int | None = static(default=None)
    population: jax.Array | None = None
    """With minibatches, the examples of positive count, in a fixed shuffled order."""

    def at(self, key: jax.Array, alpha: ArrayLike) -> Target:
        """The target of one step. A minibatch's force is an unbiased estimate of the full one."""
        target = dataclasses.replace(self.target, alpha=jnp.asarray(alpha))
        if self.population is not None and self.batch_size is not None:
            total = len(self.population)
            drawn = self.population[_stratified_sample(key, total, self.batch_size)]
            target = minibatch(target, drawn, total)
        return self._sharded(target)

    @property
    def num_monitored(self) -> int:
        """How many examples `monitored` has."""
        if self.population is None or self.batch_size is None:
            return self.target.embedding.num_examples
        return min(max(2 * self.batch_size, _MIN_MONITORED), _MAX_MONITORED, len(self.population))

    def monitored(self) -> Target:
        """The examples whose predictions are recorded: with minibatches, a fixed sample."""
        if self.population is None or self.batch_size is None:
            return self._sharded(self.target)
        sample = self.population[: self.num_monitored]
        target = minibatch(self.target, sample, len(sample))
        weights = target.weights / target.weights.sum()
        return self._sharded(dataclasses.replace(target, weights=weights))

    def _sharded(self, target: Target) -> Target:
        return dataclasses.replace(target, embedding=shard(target.embedding, self.mesh))


class KernelControl:
    """Chooses the kernel of a run, and keeps a skeleton accurate as the cloud moves.

    Attributes:
        forces: The current choice, in a padded shape. The last examples may have weight zero.
        monitored: The indices of the examples whose predictions are recorded, without padding.
        skeleton: The skeleton that it uses, or None.
        errors: The skeleton's error at each step at which it was checked.
    """

    def __init__(
        self, problem: Problem, settings: Settings, total_particles: int, mesh: Mesh | None
    ) -> None:
        self._exact, self._total_particles = Forces(problem.target, mesh), total_particles
        self._tolerance = settings.skeleton_tolerance
        self._num_evaluations = total_particles * settings.expected_steps
        self.errors: list[tuple[int, float]] = []
        if settings.batch_size is not None and settings.batch_size < len(problem.data):
            self._exact, self._tolerance = (
                with_minibatches(problem, settings.batch_size, mesh),
                None,
            )
        population, size = self._exact.population, self._exact.num_monitored
        self.monitored = np.arange(size) if population is None else np.asarray(population)[:size]
        # A user's code may count the examples, or fail on one that has no nodes.
        self._pads_examples = not any(map(is_user_defined, (problem.loss, settings.integrator)))
        self.use(None)

    @property
    def target(self) -> Target:
        """The target on the current kernel, without padding."""
        exact = self._exact.target
        return dataclasses.replace(exact, embedding=self.skeleton or exact.embedding)

    def use(self, skeleton: Embedding | None) -> None:
        """Switches to this skeleton, or to the exact kernel."""
        self.skeleton, mesh = skeleton, self._exact.mesh
        if skeleton is not None:
            one_cpu = jax.default_backend() == "cpu" and jax.process_count() == 1
            if one_cpu and self._total_particles * skeleton.cost < _MIN_SHARDED_COST:
                mesh = None
        target = _padded(self.target, examples=self._pads_examples)
        self.forces = replicate(dataclasses.replace(self._exact, target=target, mesh=mesh), mesh)

    def update(self, params: Params, step: int) -> bool:
        """Fits, checks or grows the skeleton on these particles. True if the kernel changed."""
        if self._tolerance is None or (step > 0 and self.skeleton is None):
            return False
        exact = self._exact.target.embedding
        if self.skeleton is None:
            fitted = compress(exact, params, self._tolerance, num_evaluations=self._num_evaluations)
            error = math.inf
        elif (error := self.check(params, step)) > _REFIT_THRESHOLD * self._tolerance:
            fitted = compress(exact, params, self._tolerance, min_rank=self.skeleton.cost)
        else:
            return False
        # Where no better one exists, the present one serves for as long as it is within tolerance.
        if fitted is exact and (self.skeleton is None or error <= self._tolerance):
            return False
        self.use(None if fitted is exact else fitted)
        return True

    def check(self, params: Params, step: int) -> float:
        """The skeleton's error on these particles, which also goes into the report."""
        if self.skeleton is None:
            return 0.0
        error = compression_error(self.skeleton, self._exact.target.embedding, params)
        self.errors.append((step, error))
        return error

    def report(self, burn_in: int) -> KernelReport:
        forces, name = self.forces, "exact" if self.skeleton is None else "skeleton"
        embedding = self.target.embedding
        size = embedding.cost
        if forces.batch_size is not None:
            name, size = "minibatch", math.ceil(size * forces.batch_size / embedding.num_examples)
        late, worst = (
            max((error for step, error in self.errors if step > start), default=0.0)
            for start in (burn_in, 0)
        )
        return KernelReport(name, size, late, worst, 1 if forces.mesh is None else forces.mesh.size)


def with_minibatches(problem: Problem, batch_size: int, mesh: Mesh | None) -> Forces:
    """Forces that draw this many of the problem's examples at each step."""
    embedding = embed(problem.model, problem.data, minibatches=True)
    target = dataclasses.replace(problem.target, embedding=embedding)
    population = np.random.default_rng(0).permutation(np.flatnonzero(np.asarray(problem.counts)))
    size = min(batch_size, len(population))
    return Forces(target, mesh, size, jax.device_put(population.astype(np.int32)))


def _padded(target: Target, *, examples: bool) -> Target:
    embedding = padded(target.embedding, examples=examples)
    size, arrays = embedding.num_examples, {"alpha": np.asarray(target.alpha, np.float32)}
    arrays["labels"] = np.resize(target.labels, (size, *target.labels.shape[1:]))
    arrays["weights"] = np.pad(target.weights, (0, size - len(target.weights)))
    return dataclasses.replace(target, embedding=embedding, **arrays)  # type: ignore[arg-type]


def _stratified_sample(key: jax.Array, total: int, size: int) -> jax.Array:
    """Distinct indices, each uniform on ``range(total)``, in O(size): one from each of ``size``
    strata, which a random rotation places."""
    limits = np.array([total] + [total // size] * size, np.int32)
    draws = jax.random.randint(key, limits.shape, 0, limits)
    return (draws[0] + draws[1:] + (np.arange(size) * total // size).astype(np.int32)) % total
