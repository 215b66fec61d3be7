"""Plots of a run, a cloud and its predictions."""

import jax
import numpy as np
from matplotlib.axes import Axes

from mfgnn.dynamics.run import Run
from mfgnn.graphs.dataset import GraphDataset
from mfgnn.measure.base import Measure
from mfgnn.measure.cloud import ParticleCloud
from mfgnn.measure.problem import Problem
from mfgnn.model.networks import Network
from mfgnn.report.style import COLORS, GREY, axes_or_new

_MOST_POINTS = 8192
_MOST_LINES = 8


def plot_history(run: Run, *, ax: Axes | None = None) -> Axes:
    """The training risk over time, for up to eight replicas, with the burn-in shaded."""
    ax, history = axes_or_new(ax), run.history
    for risk in np.atleast_2d(history.risk)[:_MOST_LINES]:
        ax.plot(history.time, risk, linewidth=1.1)
    end = float(np.interp(history.step[0] + run.burn_in, history.step, history.time))
    ax.axvspan(history.time[0], end, color=GREY, alpha=0.12, linewidth=0, label="burn-in")
    ax.set(xlabel="time τ", ylabel="training risk of the cloud")
    ax.legend(frameon=False, loc="upper right")
    return ax


def plot_cloud(cloud: ParticleCloud, *, ax: Axes | None = None) -> Axes:
    """Up to 8,192 particles of all replicas.

    A built-in network is drawn as b against u along the direction that covaries most with b, and
    a neuron of your own along the two principal axes of its parameters.
    """
    ax, cloud = axes_or_new(ax), cloud.pooled()
    every = -(-cloud.num_particles // _MOST_POINTS)
    leaves = [np.asarray(leaf[::every]) for leaf in jax.tree.leaves(cloud.params)]
    points = np.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves])
    if isinstance(cloud.model, Network):
        inner, outer = points[:, :-1], points[:, -1]
        direction = outer @ inner
        direction *= np.sign(direction[np.abs(direction).argmax()]) / np.linalg.norm(direction)
        across, up = inner @ direction, outer
        ax.set(xlabel="u along the direction tied to b", ylabel="output weight b")
    else:
        centred = np.pad(points - points.mean(axis=0), ((0, 1), (0, 1)))
        across, up = np.linalg.svd(centred, full_matrices=False)[2][:2] @ centred[:-1].T
        ax.set(xlabel="first principal axis", ylabel="second principal axis")
    opacity = float(np.clip(1500 / len(points), 0.2, 0.9))
    ax.scatter(across, up, s=5, color=COLORS[0], alpha=opacity, linewidths=0, rasterized=True)
    return ax


def plot_margins(
    problem: Problem, measure: Measure, test: GraphDataset | None = None, *, ax: Axes | None = None
) -> Axes:
    """Histograms of the margin y·f, or for real-valued targets of the residual f − y."""
    parts = {"train": problem.data} | ({} if test is None else {"test": test})
    pairs = {
        name: (np.asarray(problem.predict(measure, data)), problem.labels_of(data))
        for name, data in parts.items()
    }
    return draw_margins(axes_or_new(ax), pairs, binary=len(problem.data.classes or ()) == 2)


def draw_margins(
    ax: Axes, pairs: dict[str, tuple[np.ndarray, np.ndarray]], *, binary: bool
) -> Axes:
    """One histogram for each named pair of predictions and labels."""
    combine = np.multiply if binary else np.subtract
    values = {name: combine(*pair).ravel() for name, pair in pairs.items()}
    bins = np.histogram_bin_edges(np.concatenate(list(values.values())), 30).tolist()
    for (name, margins), color in zip(values.items(), COLORS, strict=False):
        ax.hist(margins, bins, density=True, color=color, alpha=0.5, label=name)
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.set(xlabel="margin y·f" if binary else "residual f − y", ylabel="density")
    ax.legend(frameon=False)
    return ax
