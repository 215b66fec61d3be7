"""Trapezoid rules on randomly turned lattices, for up to three dimensions.

φ(u·z) varies along z alone, so its Fourier transform lies near that line. The error of a lattice
comes from dual points near such lines, and one-hot features put the lines on the axes. Turning the
lattice moves it away from them, and makes the errors of several lattices independent.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mfgnn.gibbs.backend import log_sum_exp
from mfgnn.gibbs.density import Density
from mfgnn.gibbs.family import log_gaussian
from mfgnn.gibbs.rules import Rule

LARGEST_DIMENSION = 3
# The size of a rule is the number of its points in a ball that holds the prior.
_PRIOR_RADIUS = 5.5
# Spacings differ by up to this factor, so that no error is common to all the lattices.
SPREAD = 1.08
# Points are picked from a cube of candidates, which may be this many times the limit on the rule.
_OVERSAMPLING, _MOST_CANDIDATES = 16, 2**23
LARGEST_RADIUS = 1e3


class Lattices(NamedTuple):
    rule: Rule
    spacing: float
    at_limit: bool
    """Whether it is coarser than was asked for, so that asking for more would not help."""

    def misses(self, density: Density, peaks: np.ndarray, negligible: float) -> bool:
        """Whether a peak carries mass, but lies where the rule has no points."""
        dimension, log_density = peaks.shape[1], density.log(peaks)
        missed = log_density + dimension * math.log(self.spacing) > math.log(100 * negligible)
        points = self.rule.latent
        norms = np.square(points).sum(axis=1)
        for index in np.flatnonzero(missed):
            # The mirror image of a point stands for it as well, or else is merely another point.
            nearest = (norms - 2 * np.abs(points @ peaks[index])).min()
            missed[index] = nearest + peaks[index] @ peaks[index] > dimension * self.spacing**2
        return bool(missed.any())


def lattices(
    log_density: Callable[[np.ndarray], np.ndarray],
    dimension: int,
    *,
    radius: float,
    size: int,
    limit: int,
    count: int,
    mirrored: bool,
    negligible: float,
    generator: np.random.Generator,
) -> Lattices:
    """``count`` lattices, each without its lightest points, whose masses add up to ``negligible``.

    The ball that they fill grows from ``radius`` until its edge has no mass. A measure that
    would need more than ``limit`` points gets a wider spacing, and the error will show it.
    """
    share = 2 if mirrored else 1
    spacing = (_ball(dimension, _PRIOR_RADIUS) * count / share / size) ** (1 / dimension)
    most_per_axis = min(_OVERSAMPLING * limit, _MOST_CANDIDATES) ** (1 / dimension)
    latent, log_weights, fringe, finest = [], [], [], spacing
    for stretch in np.geomspace(SPREAD**-0.5, SPREAD**0.5, count):
        while True:
            finest = max(finest, 2 * radius / most_per_axis)
            step = stretch * finest
            points = _lattice(dimension, step, radius, mirrored, generator)
            mass = cell_masses(log_density(points) + math.log(share * step**dimension))
            edge = np.linalg.norm(points, axis=1) > radius - max(step, radius / 12)
            order = np.argsort(mass)
            lighter = np.cumsum(mass[order])
            kept = order[lighter > negligible]
            if mass[edge].sum() > 3 * negligible and radius < LARGEST_RADIUS:
                radius *= 1.15
            elif count * len(kept) > limit:
                finest *= (1.05 * count * len(kept) / limit) ** (1 / dimension)
            else:
                break
        weights = log_gaussian(points[kept]) + math.log(share * step**dimension)
        prior_mass = log_sum_exp(weights)
        # Near the prior, the KL is smaller than the mass that was left out.
        log_weights.append(weights - prior_mass if abs(prior_mass) < 5 * negligible else weights)
        latent.append(points[kept])
        fringe.append((lighter[lighter > negligible] < 10 * negligible) | edge[kept])
    return Lattices(Rule.mean_of(latent, log_weights, fringe), step, finest > spacing)


def cell_masses(log_masses: np.ndarray) -> np.ndarray:
    """The masses by which points are kept, from a density that was normalised on the last rule."""
    # A peak that the last rule lacked can outweigh all that it had. That part is not scaled down,
    # or it would be dropped, and the solver would jump from peak to peak.
    return np.exp(np.minimum(log_masses - min(log_sum_exp(log_masses), 0), 0))


def _ball(dimension: int, radius: float) -> float:
    return math.pi ** (dimension / 2) / math.gamma(dimension / 2 + 1) * radius**dimension


def _lattice(
    dimension: int, step: float, radius: float, mirrored: bool, generator: np.random.Generator
) -> np.ndarray:
    """The points in a ball; of a mirrored lattice, one of each pair ±x."""
    reach = math.ceil(radius / step)
    shifts = generator.random(dimension)
    if mirrored:
        shifts = np.append(0.5, shifts[1:].round() / 2)
    axes = [step * (np.arange(-reach, reach + 1) + shift) for shift in shifts]
    if mirrored:
        axes[0] = axes[0][reach:]
    inside = np.nonzero(np.less_equal(sum(axis**2 for axis in np.ix_(*axes)), radius**2))
    points = np.column_stack([axis[index] for axis, index in zip(axes, inside, strict=True)])
    return points @ np.linalg.qr(generator.standard_normal((dimension, dimension)))[0]
