"""Trapezoid rules that are graded towards the hyperplanes u·z = 0, for one and two dimensions.

With large features, φ(u·z) changes within 1/|z| of its hyperplane and hardly at all elsewhere. So
each line of the rule is a trapezoid rule after a change of variables, the sinh transformation, that
makes the spacing proportional to the distance from the nearest hyperplane, down to 1/|z|. Every
slab and wedge between hyperplanes then has points in it, however thin it is.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mfgnn.gibbs.density import Density
from mfgnn.gibbs.family import Family, log_gaussian
from mfgnn.gibbs.lattice import LARGEST_RADIUS, SPREAD, cell_masses
from mfgnn.gibbs.rules import Rule

LARGEST_GRADED_DIMENSION = 2
# A unit of the transformed variable is at most this share of the distance to the nearest
# hyperplane, and at most this long in latent coordinates.
_GRADING, _LONGEST = 0.6, 0.8
# The size of a rule is the number of its points in a cube with sides of this many units.
_SIDE = 24
_SPLINE_DEGREE = 5
# Each rule picks its points from candidates, which may be this many times the limit on all rules.
_OVERSAMPLING, _MOST_CANDIDATES = 8, 2**22
# Of the points of negligible mass a share stays, so that the solver notices if they gain mass.
_LIGHT_SHARE = 0.25


class GradedGrids(NamedTuple):
    rule: Rule
    dropped: np.ndarray
    """The latent points that were left out as negligible."""
    log_volumes: np.ndarray
    """The weight that each of those would have had in an integral over the latent space."""
    radius: float
    at_limit: bool

    def misses(self, density: Density, peaks: np.ndarray, negligible: float) -> bool:
        """Whether there is mass on the points that were left out, or at a peak beyond them all."""
        lost = np.exp(np.minimum(density.log(self.dropped) + self.log_volumes, 0)).sum()
        beyond = peaks[np.linalg.norm(peaks, axis=1) > self.radius]
        lost += np.exp(np.minimum(density.log(beyond), 0)).max(initial=0)
        return bool(lost > 100 * negligible)


def graded_grids(
    log_density: Callable[[np.ndarray], np.ndarray],
    family: Family,
    types: np.ndarray,
    *,
    radius: float,
    size: int,
    limit: int,
    count: int,
    negligible: float,
    generator: np.random.Generator,
) -> GradedGrids:
    """``count`` randomly shifted grids, each thinned where the measure has negligible mass.

    The ball that they fill grows from ``radius`` until its edge has no mass. A measure that
    would need more than ``limit`` points gets a wider spacing, and the error will show it.
    """
    dimension, grid = types.shape[1], _Grid(family, types, generator)
    finest = spacing = _SIDE * (count / size) ** (1 / dimension)
    most_candidates = min(_OVERSAMPLING * limit, _MOST_CANDIDATES)
    latent, log_weights, fringe, dropped, dropped_volumes = [], [], [], [], []
    for stretch in np.geomspace(SPREAD**-0.5, SPREAD**0.5, count):
        while True:
            finest = max(finest, (grid.volume(radius) / most_candidates) ** (1 / dimension))
            points, log_volumes = grid.points(stretch * finest, radius)
            mass = cell_masses(log_density(points) + log_volumes)
            order = np.argsort(mass)
            light = np.sort(order[np.cumsum(mass[order]) <= negligible])
            heavy = np.sort(order[len(light) :])
            edge = np.linalg.norm(points, axis=1) > 11 / 12 * radius
            needed = count * (1 + _LIGHT_SHARE) * len(heavy)
            if mass[edge].sum() > 3 * negligible and radius < LARGEST_RADIUS:
                radius *= 1.15
            elif needed > limit:
                finest *= (1.05 * needed / limit) ** (1 / dimension)
            else:
                break
        wanted = min(max(_LIGHT_SHARE * len(heavy), size / count), limit // count - len(heavy))
        stride = max(math.ceil(len(light) / max(wanted, 1)), 1)
        stays = np.arange(len(light)) % stride == generator.integers(stride)
        dropped.append(points[light[~stays]])
        dropped_volumes.append(log_volumes[light[~stays]] - math.log(count))
        log_volumes[light] += math.log(stride)
        kept = np.concatenate([heavy, light[stays]])
        latent.append(points[kept])
        log_weights.append(log_gaussian(points[kept]) + log_volumes[kept])
        fringe.append(edge[kept] | ((np.arange(len(kept)) >= len(heavy)) & (stride > 1)))
    rule = Rule.mean_of(latent, log_weights, fringe)
    return GradedGrids(
        rule, np.vstack(dropped), np.concatenate(dropped_volumes), radius, finest > spacing
    )


class _Grid:
    """An iterated integral: graded lines along the largest feature, at graded offsets."""

    def __init__(self, family: Family, types: np.ndarray, generator: np.random.Generator) -> None:
        self.family, self.generator = family, generator
        self.columns = np.argsort(np.abs(types).max(axis=0))
        types = types[:, self.columns]
        self.widths = 1 / np.maximum(np.abs(types).max(axis=0), 1 / family.inner_scale)
        crossing = types[types[:, -1] != 0]
        self.slopes = np.unique(-crossing[:, 0] / crossing[:, -1])
        # The integral along a line changes fast where the hyperplanes meet, which is at the origin,
        # and where one leaves the box.
        self.breakpoints = np.zeros(1)
        if family.prior.walls and len(self.columns) > 1:
            exits = np.outer(family.prior.walls, 1 / self.slopes[self.slopes != 0])
            self.breakpoints = np.append(exits, 0)

    def points(self, step: float, radius: float) -> tuple[np.ndarray, np.ndarray]:
        """Latent points in a ball, or half of it if mirrored, and the log volume of each."""
        offsets, weights = self._offsets(step, radius)
        if len(self.columns) == 1:
            return offsets[:, None], np.log(weights)
        lines = [self._line(offset, step, radius) for offset in offsets]
        sizes = [len(nodes) for nodes, _ in lines]
        nodes, along = map(np.concatenate, zip(*lines, strict=True))
        points = np.column_stack([np.repeat(offsets, sizes), nodes])[:, np.argsort(self.columns)]
        return points, np.log(np.repeat(weights, sizes) * along)

    def volume(self, radius: float) -> float:
        """About how many points there are at a step of 1."""
        offsets = self._offsets(1.0, radius)[0]
        if len(self.columns) == 1:
            return len(offsets)
        some = offsets[:: 1 + len(offsets) // 8]
        return len(offsets) * float(np.mean([len(self._line(x, 1.0, radius)[0]) for x in some]))

    def _offsets(self, step: float, radius: float) -> tuple[np.ndarray, np.ndarray]:
        mirrored = self.family.mirrored
        shift = 0.5 if mirrored else self.generator.random()
        nodes, weights = _line(self.family, self.breakpoints, self.widths[0], step, shift, radius)
        return (nodes[nodes > 0], 2 * weights[nodes > 0]) if mirrored else (nodes, weights)

    def _line(self, offset: float, step: float, radius: float) -> tuple[np.ndarray, np.ndarray]:
        crossings, shift = self.slopes * self.family.inner(offset), self.generator.random()
        reach = math.sqrt(radius**2 - offset**2)
        return _line(self.family, crossings, self.widths[1], step, shift, reach)


def _line(
    family: Family, breakpoints: np.ndarray, width: float, step: float, shift: float, reach: float
) -> tuple[np.ndarray, np.ndarray]:
    """Latent nodes within ±reach and their weights, graded towards ``breakpoints`` of u."""
    from scipy.interpolate import BSpline

    even = np.linspace(-1, 1, 2 * math.ceil(2 * reach) + 17) * (reach + 4 * _LONGEST)
    low, high = family.inner(even[[0, -1]])
    centres = np.unique(np.clip(breakpoints, 2 * low - high, 2 * high - low))
    # The transformed variable is arcsinh(distance to the nearest centre / width), joined up midway.
    halves = np.arcsinh(np.diff(centres) / (2 * width))
    at_centres = np.concatenate([[0], 2 * np.cumsum(halves)])

    def forward(inner: np.ndarray) -> np.ndarray:
        nearest = np.searchsorted(centres[:-1] + np.diff(centres) / 2, inner)
        return at_centres[nearest] + np.arcsinh((inner - centres[nearest]) / width)

    first, last = forward(np.array([low, high]))
    values = np.linspace(first, last, math.ceil(4 * (last - first)) + 2)[1:-1]
    nearest = np.searchsorted(at_centres[:-1] + halves, values)
    graded = family.latent(centres[nearest] + width * np.sinh(values - at_centres[nearest]))
    table = np.sort(np.concatenate([even, graded]))
    position = forward(family.inner(table)) / _GRADING + table / _LONGEST
    position -= np.interp(0, table, position)

    # Its inverse has kinks. A spline with those values as coefficients is smooth and increasing,
    # and the rule is exact in the mean over shifts for any such map.
    units = np.arange(math.ceil(position[0]), math.floor(position[-1]) + 1)
    margin = (_SPLINE_DEGREE + 1) // 2
    knots = np.arange(units[0] - margin, units[-1] + margin + 1.0)
    spline = BSpline.construct_fast(knots, np.interp(units, position, table), _SPLINE_DEGREE)
    start, stop = knots[_SPLINE_DEGREE] / step - shift, knots[-_SPLINE_DEGREE - 1] / step - shift
    grid = step * (np.arange(math.ceil(start), math.floor(stop) + 1) + shift)
    nodes = spline(grid)
    inside = np.abs(nodes) < reach
    return nodes[inside], step * spline(grid[inside], 1)
