"""Records the history of a run."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mfgnn.dynamics.run import History
from mfgnn.errors import InputError
from mfgnn.measure.cloud import ParticleCloud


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
        self.observe = observe and jax.jit(lambda clouds: jax.lax.map(observe, clouds))
        self.columns: dict[str, list[Any]] = {
            name: [] for name in (*self.SCALARS, "risk", "observed")
        }

    def record(self, clouds: Callable[[], ParticleCloud], **values: Any) -> None:
        observed = self.observe and jax.device_get(self.observe(clouds()))
        named = observed.values() if isinstance(observed, dict) else [observed]
        if self.observe and not all(isinstance(value, np.ndarray) for value in named):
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
