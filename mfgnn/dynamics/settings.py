"""The options of a run, checked."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arguments import count, positive, positive_finite
from mfgnn.dynamics.integrators.base import Integrator
from mfgnn.errors import InputError

# Predictions and clouds are sampled, and checks made, only at multiples of this many steps.
GRID = 10
LONGEST_INTERVAL = 500


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `simulate` that shape a run. Steps count from the run's own start.

    A new field needs a default, which is then its value in checkpoints that lack it.
    """

    alpha: float
    integrator: Integrator
    num_steps: int | None
    max_steps: int
    record_every: int
    skeleton_tolerance: float | None
    max_averaged: int
    tolerance: float | None = None
    step_size: float | None = None
    burn_in: int | None = None
    anneal: Callable[[Any], Any] | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        checks: dict[str, Callable[[str, Any], Any]] = {
            **dict.fromkeys(("num_steps", "batch_size"), _optional(count)),
            **dict.fromkeys(("max_steps", "record_every", "max_averaged"), count),
            **dict.fromkeys(("tolerance", "skeleton_tolerance"), _optional(positive_finite)),
            "step_size": _optional(positive),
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
        away = np.flatnonzero(np.abs(self._table[: self.limit] - self.alpha) > 1e-4 * self.alpha)
        return int(away[-1]) + 1 if away.size else 0

    @functools.cached_property
    def _table(self) -> np.ndarray:
        if self.anneal is None:
            return np.array([self.alpha], np.float32)
        if not callable(self.anneal):
            raise InputError("anneal must map a step to α, as an optax schedule does.")
        # The last check looks ahead as that of a longer run does, so that one can resume the other.
        steps = jnp.arange(self.limit + LONGEST_INTERVAL)
        table = np.asarray(jax.vmap(self.anneal)(steps), np.float32)
        valid = np.isfinite(table) & (table >= 0)
        if table.ndim != 1 or not valid[: self.limit].all():
            raise InputError("anneal must give one finite α, not negative, for every step.")
        return table if valid.all() else table[: self.limit]


def check_integrator(integrator: Any) -> None:
    """Raises a ValueError unless compiled code can take this as an integrator."""
    if not isinstance(integrator, Integrator):
        raise InputError(f"integrator must be an Integrator, such as BAOAB(), not {integrator!r}.")
    if not isinstance(integrator, Hashable):
        raise InputError("The integrator must be hashable: make it a frozen dataclass.")


def _optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else check(name, value)
