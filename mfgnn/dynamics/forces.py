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

from mfgnn.arguments import overridden
from mfgnn.arrays import Tensor, backend, evenly_spaced, is_traced, pytree, static, take, to_host
from mfgnn.compilation import NestableProgram
from mfgnn.dynamics.choice import skeleton_tolerance
from mfgnn.dynamics.integrators import Integrator, IntegratorState
from mfgnn.dynamics.run import KernelReport
from mfgnn.dynamics.settings import Settings, Start
from mfgnn.dynamics.state import RunState
from mfgnn.dynamics.trapping import sampled_examples, sampled_outputs
from mfgnn.embedding.devices import gather, replicate, shard
from mfgnn.embedding.embed import embed
from mfgnn.embedding.padding import padded
from mfgnn.embedding.skeleton import compress, compression_error
from mfgnn.measure.problem import Problem
from mfgnn.measure.target import Target, minibatch
from mfgnn.model.neuron import Params, count_particles
from mfgnn.model.user_code import is_user_defined

# With minibatches, the examples whose risk is recorded: two steps' worth, within these.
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
        """The examples whose risk is recorded: with minibatches, a fixed sample."""
        if self.population is None or self.batch_size is None:
            return self._sharded(self.target)
        sample = self.population[: self.num_monitored]
        target = minibatch(self.target, sample, len(sample))
        weights = target.weights / target.weights.sum()
        return self._sharded(dataclasses.replace(target, weights=weights))

    def _sharded(self, target: Target) -> Target:
        return dataclasses.replace(target, embedding=shard(target.embedding, self.mesh))


class ForceControl:
    """Chooses how a run computes its force, and keeps a skeleton accurate as the cloud moves.

    Attributes:
        forces: Set by `follow`, in a padded shape. The last examples may have weight zero.
        monitored: The indices in the problem of the examples of ``forces.monitored()``.
        examples: The indices in the problem of those whose predictions are sampled.
        recorded: Set by `follow`: their places among the monitored ones, repeated to a padded size.
    """

    forces: Forces

    def __init__(
        self, problem: Problem, settings: Settings, start: Start, mesh: Mesh | None
    ) -> None:
        self._exact, self._start = Forces(problem.target, mesh), start
        self._tolerance = skeleton_tolerance(
            problem, settings.integrator, settings.skeleton_tolerance
        )
        self._num_evaluations = start.total_particles * settings.expected_steps
        if settings.batch_size is not None and settings.batch_size < len(problem.data):
            self._exact = with_minibatches(problem, settings.batch_size, mesh)
            self._tolerance = None
        population, size = self._exact.population, self._exact.num_monitored
        self.monitored = np.arange(size) if population is None else np.asarray(population)[:size]
        self._recorded = recorded_examples(size, start.num_replicas or 1)
        self.examples = self.monitored[self._recorded]
        # A user's code may count the examples, or fail on one that has no nodes.
        self._pads_examples = not any(map(is_user_defined, (problem.loss, settings.integrator)))

    def prepare(self, integrator: Integrator, chain: IntegratorState) -> IntegratorState:
        """`Integrator.prepare` of every replica, on the host."""
        if "prepare" not in overridden(integrator, Integrator):
            return chain
        target, chain = _padded(self._exact.target, examples=self._pads_examples), to_host(chain)
        each = [integrator.prepare(take(chain, at), target) for at in range(count_particles(chain))]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *each)

    def outputs(self, params: Params, places: np.ndarray) -> np.ndarray:
        """`monitored_outputs` for any number of examples."""
        size = len(sampled_examples(self.forces.num_monitored))
        parts = np.split(places, range(size, len(places), size))
        return np.hstack([monitored_outputs(self.forces, params, part) for part in parts])

    def follow(self, state: RunState) -> None:
        """Switches to the state's skeleton, if any, and puts the chain on the devices for it."""
        target, mesh = self._exact.target, self._exact.mesh
        if state.skeleton is not None:
            target = dataclasses.replace(target, embedding=state.skeleton)
            one_cpu = backend() == "cpu" and jax.process_count() == 1
            if one_cpu and self._start.total_particles * state.skeleton.cost < _MIN_SHARDED_COST:
                mesh = None
        target = _padded(target, examples=self._pads_examples)
        forces = dataclasses.replace(self._exact, target=target, mesh=mesh)
        self.forces, state.chain = replicate((forces, state.chain), mesh)
        padded_count = len(recorded_examples(forces.num_monitored, self._start.num_replicas or 1))
        self.recorded = np.resize(self._recorded, padded_count)

    def fit_skeleton(self, state: RunState) -> None:
        """Fits one to the first cloud, if that saves time."""
        if self._tolerance is not None:
            exact, params = self._exact.target.embedding, state.chain.params
            fitted = compress(exact, params, self._tolerance, num_evaluations=self._num_evaluations)
            state.skeleton = None if fitted is exact else fitted

    def check_skeleton(self, state: RunState, *, may_refit: bool) -> bool:
        """Measures its error, and grows or drops it if that is too large. True if it changed."""
        if state.skeleton is None or self._tolerance is None:
            return False
        exact, params = self._exact.target.embedding, state.chain.params
        error = compression_error(state.skeleton, exact, params)
        state.skeleton_errors.append((state.step, error))
        if not (may_refit and error > _REFIT_THRESHOLD * self._tolerance):
            return False
        fitted = compress(exact, params, self._tolerance, min_rank=state.skeleton.cost)
        # Where no better one exists, the present one serves for as long as it is within tolerance.
        if fitted is exact and error <= self._tolerance:
            return False
        state.skeleton = None if fitted is exact else fitted
        self.follow(state)
        return True

    def report(self, state: RunState) -> KernelReport:
        forces, name = self.forces, "exact" if state.skeleton is None else "skeleton"
        embedding = state.skeleton or self._exact.target.embedding
        size = embedding.cost
        if forces.batch_size is not None:
            name, size = "minibatch", math.ceil(size * forces.batch_size / embedding.num_examples)
        late, worst = (
            max((error for step, error in state.skeleton_errors if step > start), default=0.0)
            for start in (state.burn_in, 0)
        )
        return KernelReport(name, size, late, worst, 1 if forces.mesh is None else forces.mesh.size)


def monitored_outputs(forces: Forces, params: Params, places: np.ndarray) -> Tensor:
    """Φ on a few of the monitored examples, with a row for each particle.

    It is on the host and in float64, unless it is traced. All calls of a run share one compilation.
    """
    padded = np.resize(places, len(sampled_examples(forces.num_monitored)))
    outputs = _outputs(forces, params, padded)
    outputs = outputs if is_traced(outputs) else np.asarray(outputs, float)
    return outputs[:, : outputs.shape[1] // len(padded) * len(places)]


@NestableProgram
def _outputs(forces: Forces, params: Params, places: jax.Array) -> jax.Array:
    return gather(sampled_outputs(forces.monitored().embedding, params, places), forces.mesh)


def recorded_examples(num_examples: int, num_replicas: int = 1) -> np.ndarray:
    """Up to 256 evenly spaced indices. Over 16 replicas record fewer each, but at least 8."""
    return evenly_spaced(num_examples, min(256, max(8, 16 * 256 // num_replicas)))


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
