"""Shows the progress of a run, and announces early how long a stiff one will take."""

import statistics
import time
from typing import TYPE_CHECKING

from mfgnn.dynamics.convergence import TARGET_SAMPLES
from mfgnn.dynamics.settings import SAMPLE_INTERVAL
from mfgnn.model.priors import relaxation_rate
from mfgnn.progress import Progress, format_duration

if TYPE_CHECKING:
    from mfgnn.dynamics.driver import Simulation

# Relaxation times of the prior for each effective sample.
_TYPICAL_MIXING = 2.0
_TIMED_CHUNKS = 8
_LONG_STEPS, _LONG_SECONDS = 10_000, 120


class Forecast:
    """Updates a progress bar from a simulation."""

    def __init__(self, simulation: "Simulation", bar: Progress) -> None:
        self._simulation, self._bar = simulation, bar
        self._clock, self._step = time.monotonic(), simulation.step
        self._step_times: list[float] = []

    def update(self) -> None:
        simulation = self._simulation
        total = simulation.step if simulation.done else self._expected_steps()
        risk = simulation.recorder.columns["risk"][-1].mean()
        detail = f"risk {risk:.4f}, step size {simulation.controller.step_size:.2g}"
        self._bar.update(simulation.step, min(total, simulation.settings.limit), detail)
        if len(self._step_times) < _TIMED_CHUNKS:
            now = time.monotonic()
            self._step_times.append((now - self._clock) / (simulation.step - self._step))
            self._clock, self._step = now, simulation.step
            if len(self._step_times) == _TIMED_CHUNKS:
                self._announce(total)

    def _expected_steps(self) -> int:
        simulation = self._simulation
        settings, controller = simulation.settings, simulation.controller
        if settings.num_steps is not None:
            return settings.num_steps
        latest = simulation.assessment
        mixing = latest.test.mixing
        if mixing.ess >= TARGET_SAMPLES / 4:
            factor = TARGET_SAMPLES / mixing.ess
            if settings.tolerance is not None:
                factor = min((latest.error.sampling / settings.tolerance) ** 2, 1e9)
            expected = latest.step * factor
        else:
            relaxation = _TYPICAL_MIXING / relaxation_rate(controller.prior) / controller.step_size
            expected = settings.annealed + 1.5 * TARGET_SAMPLES * max(relaxation, SAMPLE_INTERVAL)
            expected = max(expected, 4 * simulation.step * (mixing.ess > 0))
        return max(int(expected), simulation.next_check)

    def _announce(self, total: int) -> None:
        settings, controller = self._simulation.settings, self._simulation.controller
        # The median leaves out the chunks that compiled or fitted something.
        seconds = (min(total, settings.limit) - self._step) * statistics.median(self._step_times)
        if settings.num_steps is None and (total >= _LONG_STEPS or seconds >= _LONG_SECONDS):
            capped = f" It stops at max_steps={settings.limit:,}." if total > settings.limit else ""
            self._bar.note(
                f"At stiffness {controller.checks[-1].stiffness:,.0f} the step size is "
                f"{controller.step_size:.2g}: expect at least {float(f'{total:.1e}'):,.0f} "
                f"steps and {format_duration(seconds)}.{capped}"
            )
