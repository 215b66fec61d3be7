"""Gaussian mixtures that imitate a measure, as proposals for Sobol points and for samples."""

import math
from typing import NamedTuple

import numpy as np

from mfgnn.gibbs.backend import log_sum_exp
from mfgnn.gibbs.family import Family, log_gaussian
from mfgnn.gibbs.rules import thin

# Shares are whole numbers of slots, so that each component gets balanced blocks of Sobol points.
SLOTS = 32
_COMPONENTS = 8
_FITTED_POINTS = 4096
_ROUNDS = 12
_WIDENING = 1.25
# For large features: how many slots, fitted components, and components for the scales there are.
_MULTISCALE_SLOTS, _MULTISCALE_COMPONENTS, _MOST_SCALES = 128, 16, 8


class Mixture(NamedTuple):
    """A mirrored mixture gives x and −x the same density, and draws only one of them."""

    slots: np.ndarray
    means: np.ndarray
    roots: np.ndarray
    """For each covariance, a matrix R with RᵀR equal to it."""
    mirrored: bool

    def log_density(self, latent: np.ndarray) -> np.ndarray:
        blocks = np.array_split(latent, 1 + len(latent) // 2**14)
        return np.concatenate([log_sum_exp(self._terms(block)) for block in blocks])

    def transform(self, normal: np.ndarray) -> np.ndarray:
        """Standard Gaussian points as points of the mixture, each component taking one block."""
        ends = np.cumsum(self.slots)[:-1] * len(normal) // self.slots.sum()
        blocks = zip(np.split(normal, ends), self.means, self.roots, strict=True)
        return np.concatenate([mean + block @ root for block, mean, root in blocks])

    def sample(self, size: int, generator: np.random.Generator) -> np.ndarray:
        """Independent draws."""
        drawn = self._replace(slots=generator.multinomial(size, self.slots / self.slots.sum()))
        normal = generator.standard_normal((size, self.means.shape[1]))
        return generator.permutation(drawn.transform(normal))

    def with_peak(self, peak: np.ndarray, root: np.ndarray) -> "Mixture":
        """With one slot of the largest component moved to a Gaussian at a peak."""
        slots = np.append(self.slots - (np.arange(len(self.slots)) == self.slots.argmax()), 1)
        roots = np.concatenate([self.roots, root[None]])
        return Mixture(slots, np.vstack([self.means, peak]), roots, self.mirrored)

    def filled_with(self, other: "Mixture") -> "Mixture":
        """With the other's components too, which share the slots that a multiscale one has left."""
        free = _MULTISCALE_SLOTS - self.slots.sum()
        slots = np.append(self.slots, _whole_slots(other.slots / other.slots.sum(), free))
        means, roots = np.vstack([self.means, other.means]), np.vstack([self.roots, other.roots])
        return Mixture(slots, means, roots, self.mirrored)

    def _terms(self, latent: np.ndarray) -> np.ndarray:
        """The log density of each component, then of each mirror image, times its share."""
        signs = (1, -1) if self.mirrored else (1,)
        shares = np.log(self.slots / self.slots.sum() / len(signs))
        offsets, inverses = shares - np.linalg.slogdet(self.roots)[1], np.linalg.inv(self.roots)
        return np.array(
            [
                offset + log_gaussian((sign * latent - mean) @ inverse)
                for sign in signs
                for offset, mean, inverse in zip(offsets, self.means, inverses, strict=True)
            ]
        )


def scale_mixture(family: Family, types: np.ndarray) -> Mixture:
    """Gaussians at u = 0, in which the spread of u·z falls geometrically from the prior's to 1."""
    scaled = family.inner_scale * types
    variances, axes = np.linalg.eigh(scaled.T @ scaled / len(types))
    largest = np.linalg.norm(scaled, axis=1).max()
    count = min(math.ceil(math.log(largest, 3)), _MOST_SCALES)
    spreads = np.geomspace(1, math.sqrt(variances[-1]), count, endpoint=False)[:, None]
    widths = 1 / np.sqrt(1 + np.maximum(variances, 0) / spreads**2)
    origin = family.latent(np.zeros((count, len(axes))), margin=1 / largest)
    # A box's walls stretch the latent coordinates.
    stretch = family.inner_scale / np.mean(family.inner_slope(origin))
    roots = axes * np.minimum(stretch * widths, 1)[:, None] @ axes.T
    # Along axes on which a component is as wide as the prior, it has the prior's mean.
    means = (origin @ axes * (1 - widths**2)) @ axes.T
    return Mixture(np.full(count, 2), means, roots, family.mirrored)


def fit_mixture(
    latent: np.ndarray,
    mass: np.ndarray,
    log_density: np.ndarray,
    *,
    mirrored: bool,
    generator: np.random.Generator,
    scales: Mixture | None = None,
) -> Mixture:
    """A proposal for a measure that is known on weighted points: one Gaussian where that will do.

    The measure has the tails of the prior. So one component is nowhere narrower than the prior,
    which keeps the importance weights bounded. For large features, ``scales`` is their
    `scale_mixture`: it becomes part of the proposal, and fitted components may be as narrow.
    """
    effective = 1 / np.square(mass).sum()
    mean = np.zeros(latent.shape[1]) if mirrored else mass @ latent
    root = _root((latent - mean).T * mass @ (latent - mean), effective, least=1.0)
    if mean @ mean < 4 * len(mean) / effective:
        mean = np.zeros_like(mean)
    single = Mixture(np.array([SLOTS]), mean[None], root[None], mirrored)
    if scales is not None:
        single = scales.filled_with(single)

    chosen, mass = thin(mass, _FITTED_POINTS)
    latent, log_density = latent[chosen], log_density[chosen]

    def waste(mixture: Mixture) -> float:
        """The logarithm of the number of points that are worth one sample of the measure."""
        return log_sum_exp(np.log(mass + 1e-300) + log_density - mixture.log_density(latent))

    if waste(single) < math.log(2):
        return single
    fitted = _expectation_maximisation(latent, mass, mirrored, generator, scales)
    several = Mixture(
        np.append(
            _whole_slots(fitted.slots, 7 * len(fitted.slots) // 2), [len(fitted.slots) // 4] * 2
        ),
        np.vstack([fitted.means, mean, mean]),
        np.concatenate([fitted.roots, [root, 1.5 * root]]),
        mirrored,
    )
    if scales is not None:
        several = scales.filled_with(several)
    return several if waste(several) + math.log(1.5) < waste(single) else single


def _whole_slots(shares: np.ndarray, total: int) -> np.ndarray:
    """``total`` slots in about these shares, and at least one for each."""
    return 1 + np.diff(np.round(np.cumsum(shares) * (total - len(shares))), prepend=0).astype(int)


def _expectation_maximisation(
    latent: np.ndarray,
    mass: np.ndarray,
    mirrored: bool,
    generator: np.random.Generator,
    scales: Mixture | None,
) -> Mixture:
    count, dimension = _COMPONENTS if scales is None else _MULTISCALE_COMPONENTS, latent.shape[1]
    means = latent[generator.choice(len(latent), count, p=mass)]
    roots = np.tile(np.eye(dimension), (count, 1, 1))
    if scales is not None:
        # Each component starts at the scale at which its mean is the most likely.
        start = scales.with_peak(np.zeros(dimension), roots[0])
        roots = start.roots[start._terms(means).argmax(axis=0) % len(start.roots)]
    mixture = Mixture(np.ones(count), means, roots, mirrored)
    both = np.concatenate([latent, -latent]) if mirrored else latent
    for _ in range(_ROUNDS):
        terms = mixture._terms(latent)
        owned = mass * np.exp(terms - log_sum_exp(terms)) + 1e-100
        owned = np.hstack(np.split(owned, len(both) // len(latent)))
        shares = owned.sum(axis=1)
        owned /= shares[:, None]
        means = owned @ both
        for index, (weights, mean) in enumerate(zip(owned, means, strict=True)):
            scatter = (both - mean).T * weights @ (both - mean)
            effective = 1 / np.square(weights).sum()
            if scales is None:
                roots[index] = _root(scatter, effective, least=0.01)
            else:
                # No least width suits every scale, so few points only move the last estimate.
                trust, last = effective / (effective + 2 * dimension), roots[index]
                blend = trust * _WIDENING * scatter + (1 - trust) * last.T @ last
                variances, axes = np.linalg.eigh(blend)
                roots[index] = axes * np.sqrt(np.maximum(variances, 1e-15 * variances[-1])) @ axes.T
        mixture = Mixture(shares / shares.sum(), means, roots, mirrored)
    return mixture


def _root(covariance: np.ndarray, effective: float, *, least: float) -> np.ndarray:
    """A somewhat wide square root, which is the prior's wherever the estimate is only noise."""
    variances, axes = np.linalg.eigh(covariance)
    noise = min(1.2 * math.sqrt(len(covariance) / effective), 1.0)
    noisy = np.abs(np.sqrt(np.abs(variances)) - 1) <= noise
    variances = np.maximum(np.where(noisy, 1, _WIDENING * variances), least)
    return axes * np.sqrt(variances) @ axes.T
