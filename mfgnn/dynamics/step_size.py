"""Measures the stiffness of the target, chooses the step size from it, and detects instability.

The *stiffness* is the top eigenvalue of the Hessian of −log density. *Walls* are the ends of a
bounded prior's support, at which particles are reflected. *Heating* is the discretisation bias seen
in the integrator's temperature: its excess over the equilibrium value of 1.
"""

import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from mfgnn.arrays import Scalar, Tensor, namespace
from mfgnn.dynamics.integrators import Integrator, add_scaled
from mfgnn.dynamics.settings import MAX_CHECK_INTERVAL, SAMPLE_INTERVAL
from mfgnn.model.neuron import Params
from mfgnn.model.priors import Prior, relaxation_rate
from mfgnn.randomness import normal_like

# Fractions of the stability limit: the automatic step, and the step that counts as unstable. A run
# that oscillates stays near the limit itself, because saturation lowers its stiffness.
_SAFE_FRACTION, _UNSTABLE_FRACTION = 0.5, 0.9
# The nominal bias (step / the prior's stability limit)^order: the aim, and the most allowed.
_TARGET_BIAS, MAX_BIAS = 0.02, 0.05
# A minibatch's noise raises the temperature by about half of step × its variance.
_MAX_STEP_TIMES_VARIANCE = 0.1
_MIN_ACCEPTANCE = 0.05
# Reflection at a wall biases a step about as much as this many times the same stiffness would.
_WALL_BIAS = 4
# The share of that which moves the positions without heating them: about (step × force)²/8.
_UNSEEN_SHARE = 1 / 8

LANCZOS_ITERATIONS = 8
# The largest change of a parameter in a finite difference, in units of the prior's scale.
_DIFFERENCE_STEP = 4e-3
# 95% of the parameters that a force F presses against a wall lie within this many times 1/F of it.
_BOUNDARY_LAYER = 3

Force: TypeAlias = Callable[[Params], Params]


class Check(NamedTuple):
    """What was measured at one step, and the size of the steps that led there."""

    step: int
    step_size: Scalar
    stiffness: Scalar
    acceptance: Scalar
    autocorrelation: Scalar = math.nan
    wall_force: Scalar = 0.0

    def stability_limit(self, integrator: Integrator) -> Scalar:
        """The step at which the cloud starts to oscillate, or to jump over a boundary layer."""
        return integrator.stable_step(self.stiffness + self.wall_force**2)

    def is_unstable(self, integrator: Integrator) -> bool | Tensor:
        """Whether the step was too large. A stiffness of NaN counts as unstable."""
        if integrator.target_acceptance is not None:
            return self.acceptance < _MIN_ACCEPTANCE
        stable = self.step_size <= _UNSTABLE_FRACTION * self.stability_limit(integrator)
        return namespace(stable).logical_not(stable)

    def nominal_bias(self, integrator: Integrator, prior: Prior) -> Scalar:
        """The relative bias that no temperature measures.

        For Euler–Maruyama it is the excess variance on the prior. Integrators of higher order stay
        far below it at moderate steps, so it counts for them only at large ones. A temperature
        shows all but a part of the bias at walls.
        """
        is_measured = integrator.has_temperature and prior.walls is None
        if is_measured or integrator.target_acceptance is not None:
            return 0.0
        ratio = self.step_size / _accurate_step(integrator, prior, self.wall_force)
        bias = _TARGET_BIAS * ratio**integrator.order
        if integrator.has_temperature:
            return _UNSEEN_SHARE * bias
        return bias if integrator.order <= 1 else bias * (bias > 2 * MAX_BIAS)


def next_check(step: int) -> int:
    """Checks are frequent while the cloud still moves fast: at 0, 10, 20, 40, 80, 160, 200, …"""
    interval = max(step, SAMPLE_INTERVAL) if step < 160 else min(3 * step // 10, MAX_CHECK_INTERVAL)
    return step + interval // SAMPLE_INTERVAL * SAMPLE_INTERVAL


def default_burn_in(length: int) -> int:
    """How much of a run of this length is left out of its average: the first third."""
    return length // 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class StepSizeController:
    """The current step size, the checks that led to it, and the burn-in that follows from them.

    Attributes:
        given: The user's step size, which is never changed, or None.
        given_burn_in: The user's burn-in, or None.
        annealed: The step from which α is final.
        last_unstable: The latest step at which the automatic step was too large, and was reduced.
        ceiling: The upper limit that `reduce_heating` has put on the automatic step.
    """

    integrator: Integrator = dataclasses.field(metadata={"static": True})
    prior: Prior = dataclasses.field(metadata={"static": True})
    given: float | None = None
    given_burn_in: int | None = None
    annealed: int = 0
    step_size: float = 0.0
    checks: list[Check] = dataclasses.field(default_factory=list)
    last_unstable: int = 0
    ceiling: float = math.inf

    @property
    def stable_since(self) -> int:
        """The step from which α was final and the step size stable."""
        return max(self.annealed, self.last_unstable)

    def burn_in(self, step: int) -> int:
        """How many steps a run that ends here leaves out of its average."""
        if self.given_burn_in is not None:
            return max(self.given_burn_in, self.last_unstable)
        start = min(step, self.stable_since)
        return start + default_burn_in(step - start)

    def relaxation_times(self) -> Scalar:
        """The time since `stable_since`, in relaxation times of the prior."""
        time: Scalar = 0.0
        start = self.stable_since
        for check in self.checks:
            if check.step > start:
                time, start = time + check.step_size * (check.step - start), check.step
        return time / self.integrator.relaxation_time(relaxation_rate(self.prior))

    def adapt(self, minibatch_variance: float) -> None:
        """Sets the step size from the latest checks."""
        if self.given is not None:
            self.step_size = self.given
            return
        check, target_acceptance = self.checks[-1], self.integrator.target_acceptance
        if check.is_unstable(self.integrator):
            self.last_unstable = check.step
        wanted = min(self.suggestion(), self.ceiling)
        if minibatch_variance > 0:
            wanted = min(wanted, _MAX_STEP_TIMES_VARIANCE / minibatch_variance)
        if not self.step_size:
            self.step_size = wanted
        elif target_acceptance is not None:
            factor = _acceptance_factor(float(check.acceptance), target_acceptance)
            self.step_size = min(wanted, self.step_size * factor)
        elif not 0.85 < wanted / self.step_size < 1.2:
            self.step_size = min(wanted, 2 * self.step_size)

    def reduce_heating(self, excess: float) -> None:
        """Lowers the automatic step size for the rest of the run, and restarts the burn-in.

        Args:
            excess: How many times too large the heating is. It grows as the square of the step.
        """
        factor = (2 * excess) ** -0.5
        self.step_size = self.ceiling = float(self.checks[-1].step_size) * max(factor, 0.25)
        self.last_unstable = self.checks[-1].step

    def suggestion(self) -> float:
        """A step that is stable at the recent checks, and accurate on the prior and its walls."""
        # The stiffness of a small cloud can fall and rise tenfold between two checks.
        recent = [check for check in self.checks if 3 * check.step >= self.checks[-1].step]
        limit = min(check.stability_limit(self.integrator) for check in recent)
        accurate = _accurate_step(self.integrator, self.prior, max(c.wall_force for c in recent))
        return float(min(_SAFE_FRACTION * limit, accurate))

    def stays_unstable(self, *, heated: bool) -> bool:
        """Whether a given step size has been too large for so long that the run should stop."""
        recent = self.checks[-3:]
        if self.given is None or recent[0].step < 160:
            return False
        return heated or all(check.is_unstable(self.integrator) for check in recent)


def measure_stiffness(key: jax.Array, force_at: Force, prior: Prior, params: Params) -> jax.Array:
    """The top eigenvalue of the Hessian of −log density of the whole cloud, by Lanczos iteration.

    Hessian-vector products are finite differences of forces, which cost no more than a step and
    also see the kinks of a ReLU. The result is never below the prior's own stiffness.
    """
    largest_change = _DIFFERENCE_STEP / prior.stiffness**0.5
    # As one vector, so that the arithmetic is not compiled again for each leaf of a user's neuron.
    point, unflatten = ravel_pytree(params)

    def iterate(carry: tuple, is_first: jax.Array) -> tuple[tuple, tuple]:
        vector, previous, off_diagonal, base_force = carry
        step = largest_change / jnp.maximum(jnp.abs(vector).max(), 1e-30)
        moved = add_scaled(point, (jnp.where(is_first, 0, step), vector))
        force = ravel_pytree(force_at(unflatten(moved)))[0]
        product = (base_force - force) / step
        diagonal = jnp.sum(vector * product)
        residual = add_scaled(product, (-diagonal, vector), (-off_diagonal, previous))
        following, norm = _normalise(residual)
        # The first pass only computes the force at ``params``, so that it compiles once.
        initial = vector, previous, off_diagonal, force
        carry = optax.tree.where(is_first, initial, (following, vector, norm, base_force))
        return carry, (diagonal, norm)

    start, norm = _normalise(ravel_pytree(normal_like(key, params))[0])
    carry = start, start, jnp.zeros_like(norm), start
    is_first = jnp.arange(LANCZOS_ITERATIONS + 1) == 0
    _, (diagonal, off_diagonal) = jax.lax.scan(iterate, carry, is_first)
    # A small cloud has fewer dimensions than there are iterations.
    rank = min(LANCZOS_ITERATIONS, point.size)
    diagonal, off_diagonal = diagonal[1 : rank + 1], off_diagonal[1:rank]
    matrix = jnp.diag(diagonal) + jnp.diag(off_diagonal, 1) + jnp.diag(off_diagonal, -1)
    return jnp.maximum(jnp.linalg.eigvalsh(matrix.astype(jnp.float32))[-1], prior.stiffness)


def measure_wall_force(force_at: Force, prior: Prior, params: Params) -> jax.Array:
    """The force F that presses parameters against a wall, as a cubic mean over all of them.

    It confines a parameter to a boundary layer of width 1/F, which a step has to resolve although
    the curvature may be zero. Reflections heat the cloud in proportion to F³.
    """
    if prior.walls is None:
        return jnp.zeros(())
    low, high = prior.walls
    force = force_at(params)
    distance = jax.tree.map(
        lambda at, push: jnp.where(push > 0, high - at, at - low), params, force
    )
    distance, force = (ravel_pytree(tree)[0] for tree in (distance, force))
    in_layer = distance * abs(force) < _BOUNDARY_LAYER
    return jnp.cbrt(jnp.mean(jnp.where(in_layer, abs(force), 0) ** 3))


def _normalise(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
    norm = jnp.linalg.norm(vector)
    return vector / jnp.maximum(norm, 1e-30), norm


def _accurate_step(integrator: Integrator, prior: Prior, wall_force: Scalar) -> Scalar:
    """The step whose nominal bias, on the prior and at its walls, is `_TARGET_BIAS`."""
    stiffness: Scalar = prior.stiffness
    if prior.walls is not None and integrator.target_acceptance is None:
        stiffness = _WALL_BIAS * (stiffness + wall_force**2)
    return _TARGET_BIAS ** (1 / integrator.order) * integrator.stable_step(stiffness)


def _acceptance_factor(acceptance: float, target: float) -> float:
    """The factor on the step size that brings the acceptance rate to the target.

    In many dimensions MALA accepts at the rate 2·cdf(−c·step^1.5), with the standard normal cdf.
    """
    if math.isclose(acceptance, target, abs_tol=0.1):
        return 1.0
    quantile = statistics.NormalDist().inv_cdf
    ratio = quantile(target / 2) / quantile(min(max(acceptance, 1e-4), 0.9) / 2)
    return min(ratio ** (2 / 3), 2.0)
