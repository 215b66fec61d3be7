"""Tells the user how far a run is, and early on, how long a stiff one will take."""

import statistics
import time

from mfgnn.dynamics.settings import GRID
from mfgnn.dynamics.simulation import Simulation
from mfgnn.dynamics.verdict import WANTED_SAMPLES
from mfgnn.progress import Progress, format_duration

# Relaxation times of the prior between two independent clouds.
_TYPICAL_MIXING = 2.0
_TIMED_CHUNKS = 8
_LONG_STEPS, _LONG_SECONDS = 10_000, 120


class Forecast:
    """Updates a progress bar from a simulation."""

    def __init__(self, simulation: Simulation, bar: Progress) -> None:
        self._simulation, self._bar = simulation, bar
        self._clock, self._step = time.monotonic(), simulation.step
        self._paces: list[float] = []

    def update(self) -> None:
        simulation = self._simulation
        total = simulation.step if simulation.done else self._expected_steps()
        risk = simulation.recorder.columns["risk"][-1].mean()
        detail = f"risk {risk:.4f}, step size {simulation.control.step_size:.2g}"
        self._bar.update(simulation.step, min(total, simulation.settings.limit), detail)
        if len(self._paces) < _TIMED_CHUNKS:
            now = time.monotonic()
            self._paces.append((now - self._clock) / (simulation.step - self._step))
            self._clock, self._step = now, simulation.step
            if len(self._paces) == _TIMED_CHUNKS:
                self._announce(total)

    def _expected_steps(self) -> int:
        simulation = self._simulation
        settings, control, latest = simulation.settings, simulation.control, simulation.assessment
        mixed = latest.mixed
        if settings.num_steps is not None:
            return settings.num_steps
        if mixed.samples >= WANTED_SAMPLES / 4:
            factor = WANTED_SAMPLES / mixed.samples
            if settings.tolerance is not None:
                factor = min((latest.error.sampling / settings.tolerance) ** 2, 1e9)
            expected = latest.step * factor
        else:
            relaxation = _TYPICAL_MIXING / control.prior.stiffness / control.step_size
            expected = settings.annealed + 1.5 * WANTED_SAMPLES * max(relaxation, GRID)
            expected = max(expected, 4 * simulation.step * (mixed.samples > 0))
        return max(int(expected), simulation.due)

    def _announce(self, total: int) -> None:
        settings, control = self._simulation.settings, self._simulation.control
        # The median leaves out the chunks that compiled or fitted something.
        seconds = (min(total, settings.limit) - self._step) * statistics.median(self._paces)
        if settings.num_steps is None and (total >= _LONG_STEPS or seconds >= _LONG_SECONDS):
            capped = f" It stops at max_steps={settings.limit:,}." if total > settings.limit else ""
            self._bar.note(
                f"At stiffness {control.checks[-1].stiffness:,.0f} the step size is "
                f"{control.step_size:.2g}: expect at least {float(f'{total:.1e}'):,.0f} steps and "
                f"{format_duration(seconds)}.{capped}"
            )
