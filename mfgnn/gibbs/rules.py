"""Integration rules over the hidden weight, and what every kind of rule is built from."""

from typing import Any, NamedTuple

import numpy as np

from mfgnn.arrays import namespace


class Rule(NamedTuple):
    """E_π F(u) ≈ Σ exp(log_weights)·F(u), for functions F shaped like the measure it was made for.

    It is the mean of several independent rules, whose spread gives the error.
    """

    latent: Any
    """Points × dim, in the coordinates in which the prior is the standard Gaussian."""
    log_weights: Any
    masks: Any
    """(1 + rules) × points. The first row marks the boundary: points next to those that were
    dropped as negligible. Each other row marks the points of one rule."""

    @classmethod
    def mean_of(
        cls, latent: list[np.ndarray], log_weights: list[np.ndarray], boundary: list[np.ndarray]
    ) -> "Rule":
        owner = np.repeat(np.arange(len(latent)), [len(points) for points in latent])
        masks = np.vstack([np.concatenate(boundary), owner == np.arange(len(latent))[:, None]])
        return cls(np.concatenate(latent), np.concatenate(log_weights) - np.log(len(latent)), masks)

    @property
    def groups(self) -> Any:
        """The masks as one number for each point: its rule r, or −1 − r on the boundary."""
        owner = self.masks[1:].argmax(axis=0)
        return namespace(owner).where(self.masks[0], -1 - owner, owner).astype("int8")

    def normalised(self) -> "Rule":
        """With weights for which each of the rules gives the prior a mass of exactly 1."""
        rules = self.masks[1:]
        excess = np.log(len(rules) * (rules @ np.exp(self.log_weights)))
        return self._replace(log_weights=self.log_weights - excess @ rules)

    def padded(self, size: int) -> "Rule":
        """With points of weight zero added."""
        extra = (0, size - len(self.latent))
        log_weights = np.pad(self.log_weights, extra, constant_values=-np.inf)
        return Rule(
            np.pad(self.latent, (extra, (0, 0))), log_weights, np.pad(self.masks, ((0, 0), extra))
        )


class RuleSettings(NamedTuple):
    """What a new rule is asked for."""

    size: int
    """The number of points. For a grid, the number in a region that holds the prior."""
    max_points: int
    num_rules: int
    """How many independent rules to average."""
    negligible: float
    """The mass that the rule may leave out."""
    generator: np.random.Generator


def masks_of(groups: np.ndarray) -> np.ndarray:
    """The inverse of `Rule.groups`."""
    owner = np.where(groups < 0, -1 - groups, groups)
    return np.vstack([groups < 0, owner == np.arange(owner.max() + 1)[:, None]])


def thin(mass: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """At most ``size`` points, and masses for them, with about the same averages as all.

    Heavy points are kept as they are. Light ones are sampled systematically, and reweighted by
    their inclusion probabilities.
    """
    if len(mass) <= size:
        return np.arange(len(mass)), mass
    # A power below 1 favours light points, which gain the most mass when the measure moves.
    inclusion_weight = mass**0.75
    ordered = np.sort(inclusion_weight)[::-1]
    levels = np.cumsum(ordered[::-1])[::-1][:size] / np.arange(size, 0, -1)
    level = max(levels[np.argmax(ordered[:size] <= levels)], np.finfo(float).tiny)
    probability = np.minimum(inclusion_weight / level, 1)
    # In a fixed shuffled order, because a regular stride would alias with a lattice.
    order = np.random.default_rng(0).permutation(len(mass))
    picked = np.diff(np.floor(np.cumsum(probability[order]) + 0.5), prepend=0) > 0
    chosen = np.sort(order[picked])
    thinned = mass[chosen] / probability[chosen]
    return chosen, thinned / thinned.sum()
