"""Langevin dynamics as a learner: a run of fixed step and length that can be jitted and vmapped."""

import dataclasses
import warnings
from collections.abc import Hashable
from typing import Any, Self

import jax
import numpy as np

from mfgnn.arguments import count, optional, positive, positive_finite
from mfgnn.arrays import is_traced
from mfgnn.dynamics.fixed_length import FIXED_CHUNKS, simulate_fixed
from mfgnn.dynamics.integrators import BAOAB, Integrator, check_integrator
from mfgnn.dynamics.simulate import simulate
from mfgnn.embedding.base import Embedding
from mfgnn.embedding.skeleton import compress
from mfgnn.errors import InputError
from mfgnn.learners.base import Fit, FitKind, Learner
from mfgnn.measure.cloud import with_status
from mfgnn.measure.problem import Problem, host_data, with_embedding
from mfgnn.model.networks import Network
from mfgnn.status import ConvergenceWarning, Status

_PILOT_STEPS = 160
# Other samples than the pilot's are stiffer and move the cloud elsewhere.
_STEP_MARGIN, _SKELETON_MARGIN = 0.9, 0.5
_LEAVES = ("step_size", "_skeleton")


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Langevin(Learner):
    """Trains by Langevin dynamics. Two fits with one key share their start and all their noise.

    Args:
        num_particles: The width h.
        num_steps: By default `tune` takes the length at which a pilot run was stationary.
        step_size: By default `tune` takes a little less than that run's.
        integrator: As in `simulate`.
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
    integrator: Integrator = BAOAB()  # noqa: RUF009
    average: bool = True
    skeleton_tolerance: float | None = 1e-4
    _skeleton: Embedding | None = dataclasses.field(default=None, repr=False)
    _tuned_on: Hashable = dataclasses.field(default=None, repr=False)

    _fit_kind = FitKind.SAMPLED

    def __post_init__(self) -> None:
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
            ConvergenceWarning: If the pilot run was trapped.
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
        if pilot.status == "trapped":
            message = f"Fits may not converge, as the pilot run did not. {pilot.message}"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        after_burn_in = pilot.history.step_size[pilot.history.step >= pilot.burn_in]
        step_size = self.step_size or _STEP_MARGIN * float(after_burn_in.min())
        skeleton = None
        if self.skeleton_tolerance and may_compress:
            particles = np.asarray(pilot.averaged.params)
            tolerance = _SKELETON_MARGIN * self.skeleton_tolerance
            fitted = compress(problem.embedding, particles, tolerance)
            skeleton = None if fitted is problem.embedding else fitted
        num_steps = self.num_steps or _round_up(pilot.history.time[-1] / step_size)
        return dataclasses.replace(
            self,
            num_steps=num_steps,
            step_size=step_size,
            _skeleton=skeleton,
            _tuned_on=skeleton and _skeleton_key(problem),
        )

    def prepare(self, problem: Problem) -> Problem:
        """Switches a problem to the skeleton, if it has the graphs, model and prior of `tune`.

        Args:
            problem: The problem to fit.

        Returns:
            That problem, on the faster kernel where there is one.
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
        if self.num_steps is None or self.step_size is None:
            raise InputError("Call tune first, or give Langevin both num_steps and step_size.")
        last, averaged, status = simulate_fixed(
            problem,
            key,
            integrator=self.integrator,
            num_particles=self.num_particles,
            num_steps=self.num_steps,
            step_size=self.step_size,
        )
        measure = averaged if self.average else last
        if not is_traced(status):
            with_status(measure, Status(int(status)))
        return Fit(measure, status == Status.CONVERGED)

    def _compression(self) -> tuple[float, int] | None:
        if not (self.skeleton_tolerance and self.num_steps):
            return None
        return self.skeleton_tolerance, self.num_particles * self.num_steps

    def tree_flatten(self) -> tuple[list[Any], tuple[tuple[str, Any], ...]]:
        structure = tuple(item for item in vars(self).items() if item[0] not in _LEAVES)
        return [getattr(self, name) for name in _LEAVES], structure

    @classmethod
    def tree_unflatten(cls, structure: tuple[tuple[str, Any], ...], leaves: list[Any]) -> Self:
        learner = object.__new__(cls)
        vars(learner).update(structure, **dict(zip(_LEAVES, leaves, strict=True)))
        return learner


def _skeleton_key(problem: Problem) -> Hashable:
    """What a skeleton depends on. A problem that has passed through ``jit`` matches none."""
    data = host_data(problem)
    return None if data is None else (data.fingerprint(), problem.model, problem.prior)


def _round_up(num_steps: float) -> int:
    """Rounds the length of a chunk up to a power of √2, because every length is a compilation."""
    length = max(num_steps / FIXED_CHUNKS, 1)
    return FIXED_CHUNKS * int(np.ceil(2 ** (np.ceil(2 * np.log2(length)) / 2)))
