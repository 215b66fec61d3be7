"""Chooses the step size from the measured stiffness, and notices an unstable one."""

import dataclasses
import itertools
import math
import statistics
from typing import Any, NamedTuple

from mfgnn.dynamics.integrators.base import Integrator
from mfgnn.dynamics.settings import GRID, LONGEST_INTERVAL, Settings
from mfgnn.model.priors import Prior

# Shares of the stable step: the one that is chosen, and the one that counts as unstable. A run
# that oscillates hovers at the limit itself, because saturation lowers its stiffness.
SAFE, UNSTABLE = 0.5, 0.9
# (step / the prior's stable step)^order, which sets the bias where stiffness does not.
_BIAS, MAX_BIAS = 0.02, 0.05
# A minibatch's noise raises the temperature by about half of step × its variance.
_HEATING = 0.1
_STALLED = 0.05
# Reflection at a wall biases a step about as much as this many times the same stiffness would.
_WALL_BIAS = 4


class Check(NamedTuple):
    """What was measured at one step, and the size of the steps that led there."""

    step: int
    step_size: float
    stiffness: float
    acceptance: float
    autocorrelation: float = math.nan
    wall_force: float = 0.0


def next_check(step: int) -> int:
    """Checks are frequent while the cloud still moves fast: at 0, 10, 20, 40, 80, 160, 200, …"""
    interval = max(step, GRID) if step < 160 else min(3 * step // 10, LONGEST_INTERVAL)
    return step + interval // GRID * GRID


def stable_step(integrator: Integrator, stiffness: Any, wall_force: Any) -> Any:
    """The step at which a cloud starts to oscillate, or to jump over the layer at a wall."""
    return integrator.stable_step(stiffness + wall_force**2)


def accurate_step(integrator: Integrator, prior: Prior, wall_force: Any) -> Any:
    """The step whose nominal bias, on the prior and at its walls, is `_BIAS`."""
    stiffness = prior.stiffness
    if prior.walls is not None and integrator.target_acceptance is None:
        stiffness = _WALL_BIAS * (stiffness + wall_force**2)
    return _BIAS ** (1 / integrator.order) * integrator.stable_step(stiffness)


def unmeasured_bias(integrator: Integrator, prior: Prior, step_size: Any, wall_force: Any) -> Any:
    """The nominal relative bias of an integrator that has no temperature to show its own.

    For Euler–Maruyama it is the excess variance on the prior. Integrators of higher order stay far
    below it at moderate steps, so it counts for them only at large ones.
    """
    has_temperature = type(integrator).temperature is not Integrator.temperature
    if has_temperature or integrator.target_acceptance is not None:
        return 0.0
    bias = _BIAS * (step_size / accurate_step(integrator, prior, wall_force)) ** integrator.order
    return bias if integrator.order <= 1 else bias * (bias > 2 * MAX_BIAS)


@dataclasses.dataclass
class StepControl:
    """The current step size, and the checks that led to it. A given step is never changed."""

    settings: Settings
    prior: Prior
    step_size: float = 0.0
    checks: list[Check] = dataclasses.field(default_factory=list)
    last_unstable: int = 0
    """The latest step at which the automatic step size was found unstable, and was reduced."""
    ceiling: float = math.inf

    @property
    def integrator(self) -> Integrator:
        return self.settings.integrator

    @property
    def given(self) -> float | None:
        return self.settings.step_size

    def burn_in(self, step: int) -> int:
        """By default, a third of the steps since annealing ended and the step size was stable."""
        if self.settings.burn_in is not None:
            return max(self.settings.burn_in, self.last_unstable)
        start = min(step, max(self.settings.annealed, self.last_unstable))
        return start + (step - start) // 3

    def time(self) -> float:
        """The time since annealing ended and the step size was stable, in relaxation times."""
        start = max(self.settings.annealed, self.last_unstable)
        time = sum(
            check.step_size * max(check.step - max(before.step, start), 0)
            for before, check in itertools.pairwise(self.checks)
        )
        return time / self.integrator.relaxation_time(self.prior.stiffness)

    def cool(self, excess: float) -> None:
        """Lowers the automatic step for good, and restarts the burn-in.

        Args:
            excess: How many times too large the heating is. It goes as the square of the step.
        """
        factor = (2 * excess) ** -0.5
        self.step_size = self.ceiling = self.checks[-1].step_size * max(factor, 0.25)
        self.last_unstable = self.checks[-1].step

    def steer(self, minibatch_variance: float) -> None:
        """Sets the step size from the latest checks."""
        check, target = self.checks[-1], self.integrator.target_acceptance
        if self.given is None and self.is_unstable(check):
            self.last_unstable = check.step
        wanted = min(self.suggestion(), self.ceiling)
        if minibatch_variance > 0:
            wanted = min(wanted, _HEATING / minibatch_variance)
        if self.given is not None:
            self.step_size = self.given
        elif not self.step_size:
            self.step_size = wanted
        elif target is not None:
            self.step_size = min(wanted, self.step_size * _rescaling(check.acceptance, target))
        elif not 0.85 < wanted / self.step_size < 1.2:
            self.step_size = min(wanted, 2 * self.step_size)

    def suggestion(self) -> float:
        """A step that is stable at the recent checks, and accurate on the prior and its walls."""
        # The stiffness of a small cloud can fall and rise tenfold between two checks.
        recent = [check for check in self.checks if 3 * check.step >= self.checks[-1].step]
        accurate = accurate_step(self.integrator, self.prior, max(c.wall_force for c in recent))
        return float(min(SAFE * min(map(self.limit, recent)), accurate))

    def bias(self) -> float:
        """The `unmeasured_bias` of the latest steps."""
        check = self.checks[-1]
        return unmeasured_bias(self.integrator, self.prior, check.step_size, check.wall_force)

    def is_unstable(self, check: Check) -> bool:
        if self.integrator.target_acceptance is not None:
            return check.acceptance < _STALLED
        return not check.step_size <= UNSTABLE * self.limit(check)

    def limit(self, check: Check) -> float:
        return stable_step(self.integrator, check.stiffness, check.wall_force)

    def unstable_after(self, step: int) -> list[Check]:
        return [check for check in self.checks if check.step > step and self.is_unstable(check)]

    def is_hopeless(self, *, heated: bool) -> bool:
        """Whether a given step has been unstable for so long that going on is pointless."""
        recent = self.checks[-3:]
        settled = self.given is not None and recent[0].step >= 160
        return settled and (heated or all(map(self.is_unstable, recent)))


def _rescaling(acceptance: float, target: float) -> float:
    """In many dimensions MALA accepts at the rate 2Φ(−c·step^1.5); this solves for the target."""
    if math.isclose(acceptance, target, abs_tol=0.1):
        return 1.0
    quantile = statistics.NormalDist().inv_cdf
    ratio = quantile(target / 2) / quantile(min(max(acceptance, 1e-4), 0.9) / 2)
    return min(ratio ** (2 / 3), 2.0)
