"""A cloud over the exact density, and its distances from equilibrium over time."""

from collections.abc import Mapping

import jax
import numpy as np
import scipy.ndimage
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from mfgnn.arguments import random_key
from mfgnn.errors import InputError
from mfgnn.gibbs.diagnostics import Distance
from mfgnn.gibbs.distances.distance import ALLOWED_SPREADS
from mfgnn.gibbs.solution import GibbsSolution
from mfgnn.measure.cloud import ParticleCloud
from mfgnn.measure.problem import Problem
from mfgnn.report.gibbs_table import LABELS
from mfgnn.report.run_table import cloud_size
from mfgnn.report.style import COLORS, GREY, axes_or_new, new_figure, plain

_SAMPLES, _BINS, _MOST_DOTS = 2**14, 64, 2048
_MASSES = (0.99, 0.9, 0.75, 0.5, 0.25)
_SHADES = ("#E4EFF8", "#C6DDF0", "#A0C7E6", "#74ACD8", "#4590C8")


def plot_density(
    cloud: ParticleCloud, exact: GibbsSolution, *, key: jax.Array, ax: Axes | None = None
) -> Axes:
    """Draws particles over the exact density, in the plane of b and one direction v of u.

    v is along E[b·u], which is where the data tilts the prior most. The shades hold 25, 50, 75, 90
    and 99% of the mass.

    Args:
        cloud: The particles. At most 2,048 are drawn.
        exact: The result of `solve_gibbs`.
        key: The source of the exact samples that the density is smoothed from.
        ax: Where to draw; by default on new axes. It is returned.
    """
    if not (isinstance(cloud, ParticleCloud) and isinstance(exact, GibbsSolution)):
        raise InputError("Expected a cloud, such as run.measure, and the result of solve_gibbs.")
    sample = np.asarray(exact.measure.sample(random_key(key), _SAMPLES), float)
    particles = np.asarray(cloud.pooled().params)
    if cloud.model != exact.measure.model or particles.shape[1] != sample.shape[1]:
        raise InputError("The cloud and the exact solution are over different neurons.")
    shown = np.random.default_rng(0).permutation(len(particles))[:_MOST_DOTS]
    direction = (sample[:, -1] - sample[:, -1].mean()) @ sample[:, :-1]
    plane = np.zeros((sample.shape[1], 2))
    plane[:-1, 0], plane[-1, 1] = direction / np.linalg.norm(direction), 1

    counts, edges = np.histogramdd(sample @ plane, bins=_BINS)
    density = scipy.ndimage.gaussian_filter(counts, 1.5)
    heights = np.quantile(density, 1 - np.array(_MASSES), weights=density, method="inverted_cdf")
    centres = [(each[1:] + each[:-1]) / 2 for each in edges]
    ax = axes_or_new(ax)
    ax.contourf(*centres, density.T, levels=[*heights, 2 * density.max()], colors=_SHADES)
    ax.contour(*centres, density.T, levels=heights, colors=COLORS[0], linewidths=0.7, zorder=3)
    ax.use_sticky_edges = False
    across, up = (particles[shown] @ plane).T
    ax.scatter(across, up, s=2.5, color=COLORS[1], alpha=0.7, linewidths=0)
    ax.set(xlabel="inner weights, u·v", ylabel="output weight, b")
    return ax


def plot_distance(
    times: ArrayLike, values: ArrayLike, floor: Distance, *, label: str = "", ax: Axes | None = None
) -> Axes:
    """Draws a distance over time, with its floor and the band that counts as at the floor.

    Args:
        times: Such as ``run.history.time``.
        values: The distance at those times, after the axis of replicas if there is one.
        floor: The result of `diagnose` for the same distance.
        label: The name of the distance.
        ax: Where to draw; by default on new axes. It is returned.
    """
    times, values = np.asarray(times, float), np.asarray(values, float)
    if times.ndim != 1 or values.shape[-1:] != times.shape:
        raise InputError(f"values needs one entry a time: {times.shape}, not {values.shape}.")
    ax = axes_or_new(ax)
    if values.ndim > 1:
        ax.plot(times, values.T, color=COLORS[0], linewidth=0.8, alpha=0.6)
    else:
        ax.plot(times, values, color=COLORS[0], marker="o", markersize=3, linewidth=1.3)
    reach = ALLOWED_SPREADS * floor.spread
    ax.axhline(floor.floor, color=GREY, linestyle="--", linewidth=1, label="exact samples")
    # The objective gap is an estimate, and can be negative.
    signed = bool(floor.floor <= 0 or (values <= 0).any())
    if signed and reach > 0:
        ax.set_yscale("symlog", linthresh=10 ** np.round(np.log10(abs(floor.floor) + reach)))
    elif not signed and np.isfinite(values).any():
        ax.set_yscale("log")
    ax.axhspan(floor.floor, floor.floor + reach, color=GREY, alpha=0.15, linewidth=0)
    if (times > 0).any():
        ax.set_xscale("symlog", linthresh=10 ** np.ceil(np.log10(times[times > 0].min())))
    ax.set(xlabel="time τ", ylabel=plain(label), xlim=(0, None))
    return ax


def gibbs_figure(
    problem: Problem,
    exact: GibbsSolution,
    cloud: ParticleCloud,
    times: np.ndarray,
    traces: Mapping[str, np.ndarray],
    distances: Mapping[str, Distance],
    *,
    key: jax.Array,
) -> Figure:
    """The last cloud and its predictions against the exact ones, and all six distances."""
    figure, axes = new_figure(2, 4, panel_size=(3.2, 2.8))
    plot_density(cloud, exact, key=key, ax=axes[0, 0])
    axes[0, 0].set_title("last cloud over the exact density", fontsize=10)
    axes[1, 0].axline((exact.predictions.mean(),) * 2, slope=1, color=GREY, linewidth=0.8)
    pairs = np.broadcast_arrays(exact.predictions, problem.predict(cloud))
    axes[1, 0].scatter(*pairs, s=4, color=COLORS[1])
    axes[1, 0].set(xlabel="exact prediction", ylabel="prediction of the last cloud")
    for ax, (name, values) in zip(axes[:, 1:].flat, traces.items(), strict=True):
        plot_distance(times, values, distances[name], label=LABELS[name], ax=ax)
    axes[0, 1].legend(frameon=False, fontsize=9)
    axes[0, 2].set_title("distances that need the exact solution", fontsize=10)
    axes[1, 2].set_title("distances that do not", fontsize=10)
    name = problem.data.name or f"{len(problem.data)} graphs"
    model = f"{type(problem.model).__name__} {exact.measure.model.filter}"
    figure.suptitle(plain(f"{name}, {model}, α = {exact.alpha:g}, {cloud_size(cloud)}"))
    return figure
