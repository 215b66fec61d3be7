"""The options of a run, checked."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arguments import count, positive
from mfgnn.dynamics.integrators.base import Integrator
from mfgnn.errors import InputError

# Predictions and clouds are sampled, and checks made, only at multiples of this many steps.
GRID = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `simulate` that shape a run. Steps count from the run's own start."""

    alpha: float
    integrator: Integrator
    num_steps: int | None
    max_steps: int
    step_size: float | None
    record_every: int
    burn_in: int | None
    anneal: Callable[[Any], Any] | None
    batch_size: int | None
    skeleton_tolerance: float | None
    max_averaged: int

    def __post_init__(self) -> None:
        checks: dict[str, Callable[[str, Any], Any]] = {
            **dict.fromkeys(("num_steps", "batch_size"), _optional(count)),
            **dict.fromkeys(("max_steps", "record_every", "max_averaged"), count),
            **dict.fromkeys(("step_size", "skeleton_tolerance"), _optional(positive)),
            "burn_in": _optional(functools.partial(count, least=0)),
        }
        for name, check in checks.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))
        check_integrator(self.integrator)
        if self.burn_in is not None and self.burn_in >= self.limit:
            raise InputError(f"burn_in={self.burn_in} leaves none of the {self.limit} steps.")
        if self.batch_size is not None and self.integrator.target_acceptance is not None:
            raise InputError("A Metropolis step needs all graphs. Leave batch_size out.")
        if self.num_steps is None and self.annealed >= self.limit:
            raise InputError(
                f"anneal ends at {self.alphas(self.limit - 1, 1)[0]:.6g}, not at the problem's "
                f"alpha={self.alpha:g}, so the run cannot converge. Change it, or give num_steps."
            )

    @property
    def limit(self) -> int:
        return self.num_steps or self.max_steps

    def alphas(self, first: int, length: int) -> np.ndarray:
        """α for some consecutive steps."""
        return self._table[np.minimum(np.arange(first, first + length), len(self._table) - 1)]

    @functools.cached_property
    def annealed(self) -> int:
        """The step from which α stays at the problem's."""
        away = np.flatnonzero(np.abs(self._table - self.alpha) > 1e-4 * self.alpha)
        return int(away[-1]) + 1 if away.size else 0

    def window_start(self, step: int) -> int:
        """The burn-in of a run that ends here: by default a third of the steps after annealing."""
        if self.burn_in is not None:
            return self.burn_in
        return min(step, self.annealed) + max(step - self.annealed, 0) // 3

    @functools.cached_property
    def _table(self) -> np.ndarray:
        if self.anneal is None:
            return np.array([self.alpha], np.float32)
        if not callable(self.anneal):
            raise InputError("anneal must map a step to α, as an optax schedule does.")
        table = np.asarray(jax.vmap(self.anneal)(jnp.arange(self.limit)), np.float32)
        if table.ndim != 1 or not (np.isfinite(table).all() and table.min() >= 0):
            raise InputError("anneal must give one finite α, not negative, for every step.")
        return table


def check_integrator(integrator: Any) -> None:
    """Raises a ValueError unless compiled code can take this as an integrator."""
    if not isinstance(integrator, Integrator):
        raise InputError(f"integrator must be an Integrator, such as BAOAB(), not {integrator!r}.")
    if not isinstance(integrator, Hashable):
        raise InputError("The integrator must be hashable: make it a frozen dataclass.")


def _optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else check(name, value)
