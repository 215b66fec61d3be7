"""Langevin dynamics as a learner: a run of fixed step and length that can be jitted and vmapped."""

import dataclasses
import warnings
from collections.abc import Hashable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn import randomness
from mfgnn.arguments import count, optional, positive, positive_finite
from mfgnn.arrays import Tensor, is_traced, take
from mfgnn.dynamics import steps
from mfgnn.dynamics.choice import skeleton_tolerance
from mfgnn.dynamics.convergence import ConvergenceTest, measure_autocorrelation
from mfgnn.dynamics.forces import Forces, recorded_examples
from mfgnn.dynamics.integrators import BAOAB, Integrator, IntegratorState, check_integrator
from mfgnn.dynamics.simulate import simulate
from mfgnn.dynamics.state import Average, Draw, RunState, Snapshot, Thinned
from mfgnn.dynamics.step_size import Check, StepSizeController, default_burn_in
from mfgnn.dynamics.trapping import find_empty_mode
from mfgnn.embedding.base import Embedding
from mfgnn.embedding.skeleton import compress
from mfgnn.errors import InputError
from mfgnn.learners.base import Fit, FitKind, Learner, Trajectory
from mfgnn.measure.cloud import ParticleCloud, TimeAverage, with_output_prior, with_status
from mfgnn.measure.problem import Problem, host_data, with_embedding
from mfgnn.model.networks import Network
from mfgnn.model.neuron import Initialiser, Params
from mfgnn.status import ConvergenceWarning, Status

# A fit is cut into at most this many chunks, and the end of each is sampled.
_NUM_CHUNKS = 96
# The checks of a run are frequent up to this step, so a pilot takes at least so many.
_PILOT_STEPS = 160
# Other samples than the pilot's are stiffer and move the cloud elsewhere.
_STEP_MARGIN, _SKELETON_MARGIN = 0.9, 0.5
_LEAVES = ("step_size", "_skeleton")


class _Path(NamedTuple):
    """The particles of a run: at its start, and at the steps that end its chunks."""

    start: Params
    ends: np.ndarray
    at_ends: Params


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Langevin(Learner):
    """Trains by Langevin dynamics. Two fits with one key share their start and all their noise.

    Args:
        num_particles: The width h.
        num_steps: By default `tune` takes the length at which a pilot run was stationary.
        step_size: By default `tune` takes a little less than that run's.
        integrator: As in `simulate`. By default `tune` takes that of the pilot run.
        average: Whether to return up to 64 clouds from the last two thirds, or the last cloud.
        skeleton_tolerance: As in `simulate`.

    Examples:
        Tune once, and then fit several clouds in one compiled call:

        >>> data = mf.CorePeriphery().sample(jax.random.key(0), 16)
        >>> problem = mf.Problem(data, mf.GCN(), alpha=10.0)
        >>> learner = mf.Langevin(num_particles=64).tune(problem, jax.random.key(1))
        >>> keys = jax.random.split(jax.random.key(2), 3)
        >>> fits = jax.jit(jax.vmap(learner.fit, (None, 0)))(problem, keys)
        >>> fits.measure.predict(data).shape, fits.converged.shape
        ((3, 16), (3,))
    """

    num_particles: int = 1024
    num_steps: int | None = None
    step_size: float | None = None
    integrator: Integrator | None = None
    average: bool = True
    skeleton_tolerance: float | None = 1e-4
    _skeleton: Embedding | None = dataclasses.field(default=None, repr=False)
    _tuned_on: Hashable = dataclasses.field(default=None, repr=False)

    _fit_kind = FitKind.SAMPLED

    def __post_init__(self) -> None:
        if self.integrator is not None:
            check_integrator(self.integrator)
        vars(self).update(
            num_particles=count("num_particles", self.num_particles),
            num_steps=optional(count)("num_steps", self.num_steps),
            step_size=optional(positive)("step_size", self.step_size),
            skeleton_tolerance=optional(positive_finite)(
                "skeleton_tolerance", self.skeleton_tolerance
            ),
        )

    def tune(self, problem: Problem, key: jax.Array) -> Self:
        """Chooses the step size, the length and the skeleton from a pilot run of `simulate`.

        Args:
            problem: A problem like those that will be fitted.
            key: The randomness of the pilot run.

        Returns:
            A copy that is ready to `fit`.

        Warns:
            ConvergenceWarning: If the pilot run was trapped or imprecise, as with too few
                particles. A fit does not test the bias of its width as fully.
        """
        may_compress = self.skeleton_tolerance and isinstance(problem.model, Network)
        if self.num_steps and self.step_size and not may_compress:
            return self
        # Each fit reports on its own convergence.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            pilot = simulate(
                problem,
                key=key,
                num_particles=self.num_particles,
                num_steps=self.num_steps and max(self.num_steps // 3, _PILOT_STEPS),
                step_size=self.step_size,
                integrator=self.integrator,
                skeleton_tolerance=self.skeleton_tolerance,
                progress=False,
            )
        if pilot.status == "diverged":
            raise InputError(pilot.message)
        if pilot.status in ("trapped", "imprecise"):
            message = f"Fits may not converge, as the pilot run did not. {pilot.message}"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        after_burn_in = pilot.history.step_size[pilot.history.step >= pilot.burn_in]
        step_size = self.step_size or _STEP_MARGIN * float(after_burn_in.min())
        integrator, skeleton = pilot.integrator or BAOAB(), None
        tolerance = skeleton_tolerance(problem, integrator, self.skeleton_tolerance)
        if tolerance and may_compress:
            particles = np.asarray(pilot.averaged.params)
            fitted = compress(problem.embedding, particles, _SKELETON_MARGIN * tolerance)
            skeleton = None if fitted is problem.embedding else fitted
        num_steps = self.num_steps or _round_up(pilot.history.time[-1] / step_size)
        return dataclasses.replace(
            self,
            num_steps=num_steps,
            step_size=step_size,
            integrator=integrator,
            skeleton_tolerance=tolerance,
            _skeleton=skeleton,
            _tuned_on=skeleton and _skeleton_key(problem),
        )

    def prepare(self, problem: Problem) -> Problem:
        """Switches a problem to the skeleton, if it has the graphs, model and prior of `tune`.

        Args:
            problem: The problem to fit.

        Returns:
            That problem, on the skeleton where there is one.
        """
        if self._skeleton is None or self._tuned_on != _skeleton_key(problem):
            return problem
        return with_embedding(problem, self._skeleton)

    def fit(self, problem: Problem, key: jax.Array) -> Fit:
        """Runs the dynamics once.

        Args:
            problem: The problem to fit.
            key: The source of the first cloud and of all noise.

        Returns:
            A `Fit`, which has converged if the run passes the test of `simulate` at its end.
        """
        return self._fit(problem, key)[0]

    def fit_with_history(self, problem: Problem, key: jax.Array) -> tuple[Fit, Trajectory]:
        fit, path = self._fit(problem, key)
        first = take(path.start, None)
        recorded = jax.tree.map(lambda *each: jnp.concatenate(each), first, path.at_ends)
        return fit, Trajectory(np.append(0, path.ends), problem.cloud(recorded))

    def _fit(self, problem: Problem, key: jax.Array) -> tuple[Fit, _Path]:
        if self.num_steps is None or self.step_size is None:
            raise InputError("Call tune first, or give Langevin both num_steps and step_size.")
        target, examples = problem.target, recorded_examples(len(problem.labels))
        integrator = self.integrator or BAOAB()
        integrator.check(problem)
        state, path = self._run(problem, integrator, key, examples, self.num_steps, self.step_size)
        test, average = ConvergenceTest(problem, state, examples), state.average
        if len(average.clouds) > 1:
            mode = find_empty_mode(target, target.embedding, *average.spaced_clouds())
            test.has_empty_mode = mode.traps
        kind = TimeAverage if self.average else ParticleCloud
        params = average.pooled() if self.average else state.chain.params
        measure, code = kind(problem.model, take(params, 0), schema=problem.schema), test.code
        with_output_prior(measure, problem.prior if integrator.solves_output_weights else None)
        if not is_traced(code):
            with_status(measure, Status(int(code)))
        return Fit(measure, code == Status.CONVERGED), path

    def _run(
        self,
        problem: Problem,
        integrator: Integrator,
        key: jax.Array,
        examples: np.ndarray,
        num_steps: int,
        step_size: float,
    ) -> tuple[RunState, _Path]:
        """The steps of `simulate` for one replica, as a pure function with one check at its end."""
        start_key, noise_key, check_key = map(randomness.data_of, randomness.split(key, 3))
        forces, alpha = Forces(problem.target), problem.target.alpha
        length = -(-num_steps // _NUM_CHUNKS)
        # The first chunk is the short one, so that the samples are evenly spaced.
        ends = np.arange(num_steps, 0, -length)[::-1]

        def advance(chain: IntegratorState, end: Tensor) -> tuple[IntegratorState, steps.Chunk]:
            numbers = end - length + jnp.arange(length)
            alphas = jnp.full(length, alpha, "float32")
            plan = steps.Schedule(steps.step_keys(noise_key, numbers), numbers >= 0, alphas)
            chunk = steps.take_steps(integrator, forces, chain, plan, step_size, examples)
            return chunk.state, chunk

        initialiser = Initialiser.of(problem.model, problem.prior, problem.schema)
        start_keys = randomness.fold_in(start_key, np.arange(2))
        chain = steps.init_state(initialiser, integrator, start_keys, None, self.num_particles)
        start = chain.params
        chain, chunks = jax.lax.scan(advance, integrator.prepare(chain, forces.target), ends)
        path = _Path(start, ends, chunks.state.params)

        late = slice(default_burn_in(len(ends)), None)
        kept, ends = take(chunks, (None, late)), ends[late]
        draws = Draw(kept.predictions, kept.predictions.cumsum(axis=1), kept.temperature)
        clouds = Snapshot(kept.state.params, kept.predictions)
        thinned = Thinned(len(ends), draws, ends, length), Thinned(len(ends), clouds, ends, length)
        average, midpoint = Average(*thinned, draws.total[:, -1]), take(chunks.midpoint, -1)
        check_keys = randomness.fold_in(check_key, np.arange(3))
        stiffness, wall_force, _ = steps.inspect_cloud(
            integrator, forces, check_keys, chain, midpoint, alpha
        )
        autocorrelation = measure_autocorrelation(forces, average, len(problem.labels))
        acceptance = kept.acceptance.mean()
        check = Check(num_steps, step_size, stiffness, acceptance, autocorrelation, wall_force)
        controller = StepSizeController(integrator, problem.prior, step_size, checks=[check])
        is_finite = jnp.isfinite(kept.risk).all()
        state = RunState(take(chain, None), controller, average, num_steps, is_finite=is_finite)
        return state, path

    def _compression(self) -> tuple[float, int] | None:
        if not (self.skeleton_tolerance and self.num_steps):
            return None
        return self.skeleton_tolerance, self.num_particles * self.num_steps

    def tree_flatten(self) -> tuple[list, tuple]:
        structure = tuple(item for item in vars(self).items() if item[0] not in _LEAVES)
        return [getattr(self, name) for name in _LEAVES], structure

    @classmethod
    def tree_unflatten(cls, structure: tuple, leaves: list) -> Self:
        learner = object.__new__(cls)
        vars(learner).update(structure, **dict(zip(_LEAVES, leaves, strict=True)))
        return learner


def _skeleton_key(problem: Problem) -> Hashable:
    """What a skeleton depends on. A problem that has passed through ``jit`` matches none."""
    data = host_data(problem)
    return None if data is None else (data.fingerprint(), problem.model, problem.prior)


def _round_up(num_steps: float) -> int:
    """Rounds the length of a chunk up to a power of √2, because every length is a compilation."""
    length = max(num_steps / _NUM_CHUNKS, 1)
    return _NUM_CHUNKS * int(np.ceil(2 ** (np.ceil(2 * np.log2(length)) / 2)))
