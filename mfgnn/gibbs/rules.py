"""Integration rules over the inner weights."""

from typing import Any, NamedTuple

import numpy as np


class Rule(NamedTuple):
    """E_π F(u) ≈ Σ exp(log_weights)·F(u), for functions F shaped like the measure it was made for.

    It is the mean of several independent rules, whose spread gives the error.
    """

    latent: Any
    """Points × dim, in the coordinates in which the prior is the standard Gaussian."""
    log_weights: Any
    parts: Any
    """(1 + rules) × points. The first row marks the fringe, beyond which points were left out as
    negligible. Each other row marks the points of one rule."""

    @classmethod
    def mean_of(
        cls, latent: list[np.ndarray], log_weights: list[np.ndarray], fringe: list[np.ndarray]
    ) -> "Rule":
        owner = np.repeat(np.arange(len(latent)), [len(points) for points in latent])
        parts = np.vstack([np.concatenate(fringe), owner == np.arange(len(latent))[:, None]])
        return cls(np.concatenate(latent), np.concatenate(log_weights) - np.log(len(latent)), parts)

    def normalised(self) -> "Rule":
        """With weights for which each of the rules gives the prior a mass of exactly 1."""
        rules = self.parts[1:]
        excess = np.log(len(rules) * (rules @ np.exp(self.log_weights)))
        return self._replace(log_weights=self.log_weights - excess @ rules)

    def padded(self, size: int) -> "Rule":
        """With points of no weight added."""
        extra = (0, size - len(self.latent))
        log_weights = np.pad(self.log_weights, extra, constant_values=-np.inf)
        return Rule(
            np.pad(self.latent, (extra, (0, 0))), log_weights, np.pad(self.parts, ((0, 0), extra))
        )


def thin(mass: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """At most ``size`` points, and masses for them, with about the same averages as all.

    Heavy points stay as they are. Light ones are picked in proportion to their mass.
    """
    if len(mass) <= size:
        return np.arange(len(mass)), mass
    # Some light points stay too: they are the ones that gain most when the measure moves.
    appeal = mass**0.75
    ordered = np.sort(appeal)[::-1]
    levels = np.cumsum(ordered[::-1])[::-1][:size] / np.arange(size, 0, -1)
    level = max(levels[np.argmax(ordered[:size] <= levels)], np.finfo(float).tiny)
    chance = np.minimum(appeal / level, 1)
    # In a fixed shuffled order, because a regular stride would resonate with a lattice.
    order = np.random.default_rng(0).permutation(len(mass))
    picked = np.diff(np.floor(np.cumsum(chance[order]) + 0.5), prepend=0) > 0
    chosen = np.sort(order[picked])
    thinned = mass[chosen] / chance[chosen]
    return chosen, thinned / thinned.sum()
