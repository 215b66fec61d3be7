"""The test of convergence, and what `simulate` makes of it: when to stop, and what to advise."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from mfgnn.arrays import namespace
from mfgnn.dynamics.average import Error
from mfgnn.dynamics.settings import Settings
from mfgnn.dynamics.stationarity import MAX_HEATING, MAX_R_HAT, MIN_SAMPLES, Mixing, heating
from mfgnn.dynamics.step_size import MAX_BIAS, StepSizeController
from mfgnn.dynamics.trapping import MAX_AUTOCORRELATION
from mfgnn.status import Status, first_failure

# Without a tolerance, a run aims at the first effective sample size. It then goes on, up to the
# second, until √width × its error is this fraction of the rms prediction (or of 0.5, if more).
TARGET_SAMPLES, _MAX_SAMPLES = 64, 400
_RELATIVE_ERROR, MIN_SCALE = 1 / 3, 0.5
# A cloud is trapped if its particles relax this many times more slowly than on the prior, and
# their autocorrelation has fallen by less than this while the run doubled in length.
_MAX_SLOWDOWN, _MIN_DECAY = 30, 0.1
# That is not tested before this many steps, nor before this many relaxation times of the prior.
_MIN_STEPS, _MIN_RELAXATION_TIMES = 1500, 2
# So a run never looks back at the autocorrelation of a check before this step.
FIRST_COMPARED_STEP = 700
# The automatic step lets minibatches heat the cloud by about half of this.
_MINIBATCH_HEATING = 0.1
# After this many relaxation times, only the step can keep a cloud above this temperature.
_COOLING_TIME, _MAX_TEMPERATURE = 10, 20
# Above this stiffness a run needs tens of thousands of steps.
_VERY_STIFF = 1e4

_CHECK_GRADIENT = (
    "With a neuron, loss or prior of your own, check that its gradient is finite, on padding "
    "graphs too."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvergenceTest:
    """The measurements that decide the status of any run, on the host or under ``jit``.

    Attributes:
        is_finite: Whether the risk stayed finite.
        is_unstable: Whether a check after the burn-in found the step size too large.
        mixing: R-hat and the effective sample size of the predictions after the burn-in.
        autocorrelation: The slowest autocorrelation of single particles.
        temperatures: Replicas × time, after the burn-in.
        relaxation_times: The length of the run, in relaxation times of the prior.
        nominal_bias: `Check.nominal_bias` of a given step size, and 0 for an automatic one.
        has_empty_mode: Whether a search found a far higher mode without particles.
        stays_correlated: Whether the autocorrelation is high and has stopped falling.
        averages_annealing: Whether the average includes steps at another α.
        misses_tolerance: Whether the error is above the tolerance.
        is_too_narrow: Whether the fluctuation of one cloud's predictions biases their average.
        uses_minibatches: Whether the force is noisy.
    """

    is_finite: Any
    is_unstable: Any
    mixing: Mixing
    autocorrelation: Any
    temperatures: Any
    relaxation_times: Any
    nominal_bias: Any
    has_empty_mode: Any = False
    stays_correlated: bool = False
    averages_annealing: bool = False
    misses_tolerance: bool = False
    is_too_narrow: Any = False
    uses_minibatches: bool = False

    @property
    def status(self) -> Any:
        """The code of a `Status`."""
        negate = namespace(self.temperatures).logical_not
        return first_failure(
            (Status.DIVERGED, negate(self.is_finite)),
            (Status.UNSTABLE, self.is_unstable | (self.relative_heating > 1)),
            (Status.NOT_STATIONARY, self.averages_annealing),
            (Status.TRAPPED, self.has_empty_mode | self.stays_correlated),
            (Status.NOT_STATIONARY, negate(self.has_mixed)),
            (Status.IMPRECISE, (self.nominal_bias > MAX_BIAS) | self.misses_tolerance),
            (Status.IMPRECISE, self.is_too_narrow),
        )

    @property
    def has_mixed(self) -> Any:
        return self.mixing.stationary & (self.autocorrelation <= MAX_AUTOCORRELATION)

    @functools.cached_property
    @np.errstate(all="ignore")
    def relative_heating(self) -> Any:
        """The heating by the step, in multiples of its limit.

        A cloud that has not mixed also heats itself as it descends, so its limit is far higher.
        """
        where = namespace(self.temperatures).where
        allowed = MAX_HEATING + _MINIBATCH_HEATING * self.uses_minibatches
        has_cooled = self.relaxation_times >= _COOLING_TIME
        unmixed = where(has_cooled, self.temperatures[:, -1].mean() / _MAX_TEMPERATURE, 0)
        return where(self.has_mixed, heating(self.temperatures) / allowed, unmixed)


@np.errstate(all="ignore")
def may_be_heated(settings: Settings, temperatures: np.ndarray) -> bool:
    """A quick test that is true wherever `Assessment.excess_heating` lowers the automatic step."""
    is_warm = temperatures.mean() - 1 > MAX_HEATING or temperatures[:, -1].mean() > _MAX_TEMPERATURE
    return settings.step_size is None and bool(is_warm or settings.tolerance)


class Assessment:
    """The test of convergence at one step of `simulate`, with its consequences.

    Args:
        controller: The run's step size and checks.
        step: The steps taken.
        is_finite: Whether the risk stayed finite.
        mixing: Of the predictions after the burn-in.
        temperatures: Replicas × time, after the burn-in.
        error: Of the time average.
        scale: The rms prediction.
        fluctuation: The rms distance of one cloud's predictions from their mean over time.
        is_too_narrow: Whether that biases the mean.
        num_particles: The width h.
    """

    def __init__(
        self,
        controller: StepSizeController,
        step: int,
        *,
        is_finite: bool,
        mixing: Mixing,
        temperatures: np.ndarray,
        error: Error,
        scale: float,
        fluctuation: float,
        is_too_narrow: bool,
        num_particles: int,
    ) -> None:
        settings, check = controller.settings, controller.checks[-1]
        burn_in = controller.burn_in(step)
        self.settings, self.controller, self.step = settings, controller, step
        self.error, self.scale, self.fluctuation = error, scale, fluctuation
        default_error = _RELATIVE_ERROR / math.sqrt(num_particles) * max(scale, MIN_SCALE)
        self.target_error = settings.tolerance or default_error
        self._unstable_checks = controller.unstable_after(min(burn_in, step - 1))
        bias = check.nominal_bias(settings.integrator, controller.prior)
        self.test = ConvergenceTest(
            is_finite=is_finite,
            is_unstable=bool(self._unstable_checks),
            mixing=mixing,
            autocorrelation=check.autocorrelation,
            temperatures=temperatures,
            relaxation_times=controller.relaxation_times(),
            nominal_bias=0.0 if settings.step_size is None else bias,
            stays_correlated=self._stays_correlated(),
            averages_annealing=burn_in < settings.annealed or step <= settings.annealed,
            misses_tolerance=not error.total <= (settings.tolerance or math.inf),
            is_too_narrow=is_too_narrow,
            uses_minibatches=settings.batch_size is not None,
        )

    @property
    def status(self) -> Status:
        """The status of a run that ends at this step."""
        return Status(int(self.test.status))

    @property
    def excess_heating(self) -> float:
        """The heating by the step, in multiples of what the test and the tolerance allow."""
        relative = float(self.test.relative_heating)
        if not self.test.has_mixed or self.settings.tolerance is None:
            return relative
        return max(relative, self.error.heating / (self.settings.tolerance / 2))

    @property
    def reported_error(self) -> float:
        """Infinite where the noise says nothing about the distance from equilibrium."""
        known = self.status in (Status.CONVERGED, Status.IMPRECISE, Status.NOT_STATIONARY)
        known &= self.test.autocorrelation <= MAX_AUTOCORRELATION and not self.test.is_too_narrow
        return self.error.total if known and not self.test.averages_annealing else math.inf

    def should_stop(self) -> bool:
        """Whether more steps are of no use to a run without ``num_steps``."""
        status = self.status
        if status not in (Status.CONVERGED, Status.IMPRECISE):
            heated = bool(self.test.relative_heating > 1)
            return status == Status.TRAPPED or self.controller.stays_unstable(heated=heated)
        if self.test.is_too_narrow:
            # In a short run, what is left of the transient inflates the fluctuation.
            return self.test.mixing.ess >= _MAX_SAMPLES
        if self.settings.tolerance is not None:
            if status == Status.IMPRECISE and self.excess_heating > 1:
                return self.settings.step_size is not None
            return status == Status.CONVERGED or self._is_limited_by_thinning
        precise = self.error.noise <= self.target_error or self._is_limited_by_thinning
        return self.test.mixing.ess >= (TARGET_SAMPLES if precise else _MAX_SAMPLES)

    def message(self) -> str:
        """The status in words, with what to change."""
        explain = {
            Status.CONVERGED: self._explain_converged,
            Status.IMPRECISE: self._explain_imprecise,
            Status.NOT_STATIONARY: self._explain_not_stationary,
            Status.TRAPPED: self._explain_trapped,
            Status.UNSTABLE: self._explain_unstable,
            Status.DIVERGED: self._explain_diverged,
        }
        return explain[self.status]()

    def _stays_correlated(self) -> bool:
        checks, start = self.controller.checks, self.controller.stable_since
        time = self.controller.relaxation_times()
        if self.step < start + _MIN_STEPS or time < _MIN_RELAXATION_TIMES:
            return False
        halfway = [check for check in checks if 2 * check.step <= start + self.step][-1]
        # The lag is a third of the run.
        slow = max(math.exp(-time / 3 / _MAX_SLOWDOWN), MAX_AUTOCORRELATION)
        latest = checks[-1].autocorrelation
        return latest > slow and latest > halfway.autocorrelation - _MIN_DECAY

    @property
    def _is_limited_by_thinning(self) -> bool:
        """Whether most of the error that is left is of a kind that more steps do not reduce."""
        return self.error.sampling <= self.target_error / 2 < self.error.thinning

    def _figures(self) -> str:
        return (
            f"rms error {self.error.total:.1e} in predictions of rms {self.scale:.2g}, R-hat "
            f"{self.test.mixing.r_hat:.3f}, effective sample size {self.test.mixing.ess:.0f}"
        )

    def _explain_converged(self) -> str:
        return f"Stationary after {self.step:,} steps: {self._figures()}."

    def _explain_imprecise(self) -> str:
        settings = self.settings
        if self.test.is_too_narrow:
            return (
                f"Stationary after {self.step:,} steps, but the width is too small: the "
                f"predictions of one cloud fluctuate by {self.fluctuation:.2g}, so their average "
                "may be far from the Gibbs measure's. Raise num_particles, lower output_scale at "
                "the same alpha·output_scale², or use solve_gibbs."
            )
        if self.test.nominal_bias > MAX_BIAS:
            return (
                f"Stationary after {self.step:,} steps, but the step size may bias the predictions "
                f"by {self.test.nominal_bias:.0%}: {self._figures()}. {self._advise_smaller_step()}"
            )
        if settings.step_size is not None and self.excess_heating > 1:
            advice = "Lower step_size"
        elif self._is_limited_by_thinning:
            advice = "Raise max_averaged and max_averaged_bytes"
        else:
            advice = "Raise max_steps" if settings.num_steps is None else "Raise num_steps"
        return (
            f"Stationary after {self.step:,} steps, but not within the tolerance of "
            f"{settings.tolerance or math.inf:g}: {self._figures()}. {advice}, or the tolerance."
        )

    def _explain_not_stationary(self) -> str:
        test, controller = self.test, self.controller
        if test.averages_annealing:
            return (
                "The average includes steps before α reached the problem's. Raise num_steps or "
                "burn_in, or end anneal at that α."
            )
        capped = self.settings.num_steps is None
        length = f"at the cap of {self.step:,} steps" if capped else f"after {self.step:,} steps"
        longer = "Raise max_steps" if capped else "Raise num_steps, or leave that out"
        if test.relaxation_times < 1 and not controller.last_unstable:
            cause = (
                f"steps of {controller.step_size:.2g} cover only {test.relaxation_times:.2g} of "
                "the time that a particle needs to cross the prior"
            )
        elif math.isnan(test.mixing.r_hat + test.autocorrelation):
            cause = "too few steps follow the burn-in to tell, or the predictions never change"
        else:
            cause = (
                f"R-hat {test.mixing.r_hat:.3f} (needs at most {MAX_R_HAT}), effective sample size "
                f"{test.mixing.ess:.0f} (at least {MIN_SAMPLES}), autocorrelation of the "
                f"particles {test.autocorrelation:.2f} (at most {MAX_AUTOCORRELATION})"
            )
        given = self.settings.step_size
        if given is not None and 10 * given < (better := controller.suggestion()):
            advice = f"The step size is too small: leave it out, or try {better:.2g}. {longer}."
        elif capped:
            advice = (
                f"{longer}, or make the problem less stiff: lower alpha, scale large features, "
                "or use a mean readout."
            )
        else:
            advice = f"{longer}."
        if given is None and (capped or controller.checks[-1].stiffness > _VERY_STIFF):
            advice += (
                " solve_gibbs works at any stiffness, and its solution can be the init= of a run."
            )
        if reduced := controller.last_unstable:
            cause += f". The step size was reduced at step {reduced:,}, which restarted the burn-in"
        return f"Not stationary {length}: {cause}. {advice}"

    def _explain_trapped(self) -> str:
        cause = "the density has a far higher mode, which no particle has reached"
        if not self.test.has_empty_mode:
            cause = (
                "particles stay in the modes that they first found (autocorrelation "
                f"{self.test.autocorrelation:.2f}, and not falling)"
            )
        return (
            f"Trapped after {self.step:,} steps: {cause}, so the predictions may be far from "
            "the Gibbs measure's, however steady they are. Use solve_gibbs, and pass its "
            "solution as init= to start at equilibrium; or lower alpha, scale large features, or "
            "try a slow anneal. With num_steps, a run goes on although it is trapped."
        )

    def _explain_unstable(self) -> str:
        integrator = self.settings.integrator
        check = (self._unstable_checks or self.controller.checks)[-1]
        if not self._unstable_checks:
            cause = f"it raises the temperature by {self.test.temperatures.mean() - 1:.0%}"
        elif integrator.target_acceptance is not None:
            cause = f"at step {check.step:,} only {check.acceptance:.1%} of the moves were accepted"
        else:
            cause = (
                f"at step {check.step:,} the cloud oscillates at a step near "
                f"{check.stability_limit(integrator):.3g} or above"
            )
        advice = self._advise_smaller_step()
        return f"The step size {check.step_size:.3g} is too large: {cause}. {advice}"

    def _explain_diverged(self) -> str:
        if self.step == 0:
            return (
                "The risk or the force overflows float32, or is NaN, before the first step. Scale "
                "the features and the labels, or lower alpha or the prior's scale. "
                + _CHECK_GRADIENT
            )
        return f"The run diverged by step {self.step:,}. {self._advise_smaller_step()}"

    def _advise_smaller_step(self) -> str:
        latest = self.controller.checks[-1].step_size or self.controller.step_size
        smaller = min(self.controller.suggestion(), latest / 2)
        if self.settings.step_size is not None:
            return f"Leave step_size out, or try {smaller:.2g}."
        if self.test.is_finite:
            return f"Try step_size={smaller:.2g}."
        return (
            f"Try step_size={smaller:.2g}. If the parameters overflow at any step size, there is "
            f"no Gibbs measure: bound the neuron, or lower alpha. {_CHECK_GRADIENT}"
        )
