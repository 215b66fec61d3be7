"""Scrambled Sobol points drawn through a proposal, for dimensions that grids cannot fill."""

import math
from typing import NamedTuple

import numpy as np
import scipy.special

from mfgnn.gibbs.density import Density
from mfgnn.gibbs.family import log_gaussian
from mfgnn.gibbs.mixture import Mixture
from mfgnn.gibbs.rules import Rule

_MOST_PEAKS = 6
_BITS = 30


class SobolPoints(NamedTuple):
    rule: Rule
    proposal: Mixture
    at_limit: bool

    def misses(self, density: Density, peaks: np.ndarray, negligible: float) -> bool:
        """Whether a peak carries mass, but can expect too few points to show it."""
        size, log_density = len(self.rule.latent), density.log(peaks)
        return bool(_starved(self.proposal, size, peaks, log_density, 100 * negligible).any())


def sobol_points(
    proposal: Mixture,
    axes: np.ndarray,
    peaks: np.ndarray,
    log_density: np.ndarray,
    *,
    size: int,
    limit: int,
    count: int,
    negligible: float,
    generator: np.random.Generator,
) -> SobolPoints:
    """``count`` scramblings with ``size`` points in all, both powers of two, up to ``limit``.

    The first Sobol coordinates, which are the most even, run along the first rows of ``axes``.
    The proposal gains a component at each of the ``peaks`` that it would miss.
    """
    from scipy.stats import qmc

    size = min(size, 1 << (limit.bit_length() - 1))
    for _ in range(_MOST_PEAKS):
        starved = _starved(proposal, size // 4, peaks, log_density, 10 * negligible)
        if not starved.any() or proposal.slots.max() == 1:
            break
        proposal = proposal.with_peak(
            peaks[starved][log_density[starved].argmax()], np.eye(len(axes))
        )
    latent = []
    for _ in range(count):
        uniform = qmc.Sobol(len(axes), bits=_BITS, rng=generator).random(size // count)
        latent.append(proposal.transform(scipy.special.ndtri(uniform + 0.5 / 2**_BITS) @ axes))
    log_weights = [
        log_gaussian(points) - proposal.log_density(points) - math.log(len(points))
        for points in latent
    ]
    fringe = [np.zeros(len(points), bool) for points in latent]
    return SobolPoints(Rule.mean_of(latent, log_weights, fringe), proposal, 2 * size > limit)


def _starved(
    proposal: Mixture, size: int, peaks: np.ndarray, log_density: np.ndarray, least_mass: float
) -> np.ndarray:
    # Each peak is taken to be as wide as the prior.
    volume = peaks.shape[1] / 2 * math.log(2 * math.pi)
    log_points = proposal.log_density(peaks) + math.log(size)
    few = (log_points + volume < math.log(8)) | (log_points - log_density < math.log(30))
    return few & (log_density + volume > math.log(least_mass))
