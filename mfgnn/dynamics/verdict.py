"""Says whether a run converged, whether to stop it, and what to change."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from mfgnn.dynamics.average import Error
from mfgnn.dynamics.settings import Settings
from mfgnn.dynamics.stationarity import MAX_HEATING, MAX_R_HAT, MIN_SAMPLES, Mixing, heating
from mfgnn.dynamics.step_size import MAX_BIAS, StepControl
from mfgnn.dynamics.trapping import MAX_AUTOCORRELATION

# Without a tolerance, a run wants this effective sample size. It then goes on, up to the second
# size, until √width × its error is this share of the rms prediction (or of 0.5, if that is more).
WANTED_SAMPLES, _MOST_SAMPLES = 64, 400
_RELATIVE_ERROR, _LEAST_SCALE = 1 / 3, 0.5
# A cloud is trapped if its particles relax this many times more slowly than on the prior, and
# their autocorrelation has fallen by less than this while the run doubled in length.
_SLOWDOWN, _LEAST_DECAY = 30, 0.1
# Not judged before this many steps, nor before this many relaxation times of the prior.
_LEAST_STEPS, _LEAST_TIME = 1500, 2
# The automatic step lets minibatches heat the cloud by about half of this.
_MINIBATCH_HEATING = 0.1
# After this many relaxation times, only the step can keep a cloud above this temperature.
_COOLING_TIME, _HOT = 10, 20


class Verdict(NamedTuple):
    status: str
    message: str


@dataclasses.dataclass(frozen=True)
class Assessment:
    """What is known of a run at one step."""

    settings: Settings
    control: StepControl
    step: int
    finite: bool
    mixed: Mixing
    temperatures: np.ndarray
    error: Error
    scale: float
    """The rms prediction."""
    num_particles: int
    has_empty_mode: bool = False
    """Searched for only at the end of a run."""

    @property
    def autocorrelation(self) -> float:
        return self.control.checks[-1].autocorrelation

    @property
    def has_mixed(self) -> bool:
        return bool(self.mixed.stationary) and self.autocorrelation <= MAX_AUTOCORRELATION

    @property
    def excess_heating(self) -> float:
        """The heating by the step, in multiples of what the verdict and the tolerance allow."""
        if not self.has_mixed or self.settings.tolerance is None:
            return self._heating
        return max(self._heating, self.error.heating / (self.settings.tolerance / 2))

    @property
    def wanted_error(self) -> float:
        relative = _RELATIVE_ERROR / math.sqrt(self.num_particles)
        return self.settings.tolerance or relative * max(self.scale, _LEAST_SCALE)

    @property
    def reported_error(self) -> float:
        """Infinite where the noise says nothing about the distance from equilibrium."""
        known = self.verdict().status in ("converged", "imprecise", "not stationary")
        known &= self.autocorrelation <= MAX_AUTOCORRELATION and not self._averages_annealing
        return self.error.total if known else math.inf

    def should_stop(self) -> bool:
        """Whether more steps are of no use to a run of no given length."""
        status = self.verdict().status
        if status not in ("converged", "imprecise"):
            return status == "trapped" or self.control.is_hopeless(heated=self._heating > 1)
        if self.settings.tolerance is not None:
            if status == "imprecise" and self.excess_heating > 1:
                return self.control.given is not None
            return status == "converged" or self._limited_by_thinning
        precise = self.error.noise <= self.wanted_error or self._limited_by_thinning
        return self.mixed.samples >= (WANTED_SAMPLES if precise else _MOST_SAMPLES)

    def verdict(self) -> Verdict:
        """The verdict on a run that ends at this step."""
        if not self.finite:
            return Verdict("diverged", self._divergence())
        if instability := self._instability():
            return Verdict("unstable", f"{instability} {self._smaller_step()}")
        if self._averages_annealing:
            return Verdict(
                "not stationary",
                "The average includes steps before α reached the problem's. Raise num_steps or "
                "burn_in, or end anneal at that α.",
            )
        if self.has_empty_mode or self._is_trapped:
            cause = "the density has a far higher mode, which no particle has reached"
            if not self.has_empty_mode:
                cause = (
                    "particles stay in the modes that they first found (autocorrelation "
                    f"{self.autocorrelation:.2f}, and not falling)"
                )
            return Verdict(
                "trapped",
                f"Trapped after {self.step:,} steps: {cause}, so the predictions may be far from "
                "the Gibbs measure's, however steady they are. Use solve_gibbs, lower alpha, "
                "scale large features, or try a slow anneal. With num_steps, a run goes on "
                "although it is trapped.",
            )
        if not self.has_mixed:
            return Verdict("not stationary", self._not_stationary())
        figures = (
            f"rms error {self.error.total:.1e} in predictions of rms {self.scale:.2g}, R-hat "
            f"{self.mixed.r_hat:.3f}, effective sample size {self.mixed.samples:.0f}"
        )
        if self.control.given is not None and self.control.bias() > MAX_BIAS:
            return Verdict(
                "imprecise",
                f"Stationary after {self.step:,} steps, but the step size may bias the predictions "
                f"by {self.control.bias():.0%}: {figures}. {self._smaller_step()}",
            )
        if self.error.total <= (self.settings.tolerance or math.inf):
            return Verdict("converged", f"Stationary after {self.step:,} steps: {figures}.")
        advice = "Raise max_averaged" if self._limited_by_thinning else f"Raise {self._length}"
        if self.control.given is not None and self.excess_heating > 1:
            advice = "Lower step_size"
        return Verdict(
            "imprecise",
            f"Stationary after {self.step:,} steps, but not within the tolerance of "
            f"{self.settings.tolerance:g}: {figures}. {advice}, or the tolerance.",
        )

    @property
    def _is_trapped(self) -> bool:
        start = max(self.settings.annealed, self.control.last_unstable)
        time = self.control.time()
        if self.step < start + _LEAST_STEPS or time < _LEAST_TIME:
            return False
        halfway = [check for check in self.control.checks if 2 * check.step <= start + self.step]
        # The lag is a third of the run.
        slow = max(math.exp(-time / 3 / _SLOWDOWN), MAX_AUTOCORRELATION)
        earlier = halfway[-1].autocorrelation
        return self.autocorrelation > slow and self.autocorrelation > earlier - _LEAST_DECAY

    @property
    def _heating(self) -> float:
        """In multiples of the limit. Before it has mixed, a cloud also releases heat itself."""
        if not self.has_mixed:
            cooled = self.control.time() >= _COOLING_TIME
            return float(self.temperatures[:, -1].mean()) / _HOT if cooled else 0.0
        allowed = MAX_HEATING + _MINIBATCH_HEATING * (self.settings.batch_size is not None)
        return float(heating(self.temperatures)) / allowed

    @property
    def _averages_annealing(self) -> bool:
        annealed = self.settings.annealed
        return self.control.burn_in(self.step) < annealed or self.step <= annealed

    @property
    def _limited_by_thinning(self) -> bool:
        """Whether most of the error that is left is of a kind that more steps do not reduce."""
        return self.error.sampling <= self.wanted_error / 2 < self.error.thinning

    @property
    def _length(self) -> str:
        return "max_steps" if self.settings.num_steps is None else "num_steps"

    def _instability(self) -> str | None:
        control, check = self.control, self.control.checks[-1]
        if unstable := control.unstable_after(min(control.burn_in(self.step), self.step - 1)):
            check = unstable[-1]
            if control.integrator.target_acceptance is not None:
                cause = f"only {check.acceptance:.1%} of the moves were accepted"
            else:
                cause = f"the cloud oscillates at a step near {control.limit(check):.3g} or above"
            cause = f"at step {check.step:,} {cause}"
        elif self._heating > 1:
            cause = f"it raises the temperature by {self.temperatures.mean() - 1:.0%}"
        else:
            return None
        return f"The step size {check.step_size:.3g} is too large: {cause}."

    def _not_stationary(self) -> str:
        capped = self.settings.num_steps is None
        length = f"at the cap of {self.step:,} steps" if capped else f"after {self.step:,} steps"
        longer = "Raise max_steps" if capped else "Raise num_steps, or leave that out"
        if (time := self.control.time()) < 1 and not self.control.last_unstable:
            cause = (
                f"steps of {self.control.step_size:.2g} cover only {time:.2g} of the time "
                "that a particle needs to cross the prior"
            )
        elif math.isnan(self.mixed.r_hat + self.autocorrelation):
            cause = "too few steps follow the burn-in to tell, or the predictions never change"
        else:
            cause = (
                f"R-hat {self.mixed.r_hat:.3f} (needs at most {MAX_R_HAT}), effective sample size "
                f"{self.mixed.samples:.0f} (at least {MIN_SAMPLES}), autocorrelation of the "
                f"particles {self.autocorrelation:.2f} (at most {MAX_AUTOCORRELATION})"
            )
        given = self.settings.step_size
        if given is not None and 10 * given < (better := self.control.suggestion()):
            advice = f"The step size is too small: leave it out, or try {better:.2g}. {longer}."
        elif capped:
            advice = (
                f"{longer}, or make the problem less stiff: lower alpha, scale large features, "
                "or use a mean readout."
            )
        else:
            advice = f"{longer}."
        if reduced := self.control.last_unstable:
            cause += f". The step size was reduced at step {reduced:,}, which restarted the burn-in"
        return f"Not stationary {length}: {cause}. {advice}"

    def _divergence(self) -> str:
        if self.step == 0:
            return (
                "The risk or the force overflows float32, or is NaN, before the first step. Scale "
                "the features and the labels, or lower alpha or the prior's scale. " + _OWN_GRADIENT
            )
        return f"The run diverged by step {self.step:,}. {self._smaller_step()}"

    def _smaller_step(self) -> str:
        given, latest = self.settings.step_size, self.control.checks[-1].step_size
        smaller = min(self.control.suggestion(), (latest or self.control.step_size) / 2)
        if given is not None:
            return f"Leave step_size out, or try {smaller:.2g}."
        if self.finite:
            return f"Try step_size={smaller:.2g}."
        return (
            f"Try step_size={smaller:.2g}. If the parameters overflow at any step size, there is "
            "no Gibbs measure: bound the neuron, or lower alpha. " + _OWN_GRADIENT
        )


_OWN_GRADIENT = (
    "With a neuron, loss or prior of your own, check that its gradient is finite, on padding "
    "graphs too."
)
