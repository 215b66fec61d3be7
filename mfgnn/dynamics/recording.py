"""What a run remembers: its history, and samples after the burn-in in bounded memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mfgnn.dynamics.run import History
from mfgnn.dynamics.settings import GRID
from mfgnn.errors import InputError
from mfgnn.measure.cloud import ParticleCloud


@dataclasses.dataclass
class Thinned:
    """Values at evenly spaced steps. When there are too many, every other one is dropped."""

    capacity: int
    stride: int = GRID
    values: dict[int, Any] = dataclasses.field(default_factory=dict)

    def offer(self, step: int, value: Callable[[], Any], window_start: int) -> None:
        """Keeps ``value()`` if this step is due, and forgets what lies in the burn-in."""
        while self.values and (oldest := next(iter(self.values))) <= window_start:
            del self.values[oldest]
        if step <= window_start or step % self.stride:
            return
        self.values[step] = value()
        if len(self.values) > self.capacity:
            self.stride *= 2
            self.values = {at: kept for at, kept in self.values.items() if at % self.stride == 0}

    def stacked(self) -> Any:
        """The values along a new axis of time, after that of the replicas."""
        return stack_in_time(list(self.values.values()))


def stack_in_time(values: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis=1), *values)


def unstack_time(stacked: Any, length: int) -> list[Any]:
    return [jax.tree.map(lambda leaf, at=at: leaf[:, at], stacked) for at in range(length)]


class Recorder:
    """Collects the history. Risks and observations keep their axis of replicas until the end."""

    SCALARS = ("step", "time", "force_evaluations", "step_size", "alpha")

    def __init__(self, observe: Callable[[ParticleCloud], Any] | None) -> None:
        if observe is not None and not callable(observe):
            raise InputError(f"observe must be a function of a cloud, not {observe!r}.")
        self._observe = observe and jax.jit(lambda clouds: jax.lax.map(observe, clouds))
        self.columns: dict[str, list[Any]] = {
            name: [] for name in (*self.SCALARS, "risk", "observed")
        }

    def record(self, clouds: Callable[[], ParticleCloud], **values: Any) -> None:
        observed = self._observe and jax.device_get(self._observe(clouds()))
        named = observed.values() if isinstance(observed, dict) else [observed]
        if self._observe and not all(isinstance(value, np.ndarray) for value in named):
            raise InputError("observe must return an array, or a dict of arrays.")
        for name, value in {**values, "observed": observed}.items():
            self.columns[name].append(value)

    def history(self, *, replicated: bool) -> History:
        scalars = {name: np.asarray(self.columns[name]) for name in self.SCALARS}
        stacked = {name: stack_in_time(self.columns[name]) for name in ("risk", "observed")}
        return History(**scalars, **(stacked if replicated else _first(stacked)))

    def resume(self, history: History, *, replicated: bool) -> None:
        for name in self.SCALARS:
            self.columns[name] = list(getattr(history, name))
        for name in ("risk", "observed"):
            stacked = getattr(history, name)
            stacked = stacked if replicated else jax.tree.map(lambda leaf: leaf[None], stacked)
            self.columns[name] = unstack_time(stacked, len(history.step))


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], tree)
