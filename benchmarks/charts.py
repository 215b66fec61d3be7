"""The figure of the benchmarks."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mfgnn.report.style import COLORS, GREY, new_figure, plain, series

Rows = list[dict[str, Any]]
NAMES = {
    "exact": "mfgnn, exact",
    "exact, XLA's tanh": "mfgnn, XLA's tanh",
    "exact, fused": "mfgnn, fused form",
    "exact, stored": "mfgnn, stored form",
    "skeleton": "mfgnn, skeleton",
    "autodiff": "JAX autodiff",
    "pyg": "PyTorch Geometric",
    "jraph": "jraph",
}


def draw(sections: dict[str, Rows]) -> Figure | None:
    """A panel for each section that has one."""
    panels = {"force": _force, "accuracy": _accuracy, "growth": _growth}
    if not (present := [name for name in panels if name in sections]):
        return None
    figure, axes = new_figure(1, len(present), panel_size=(4.6, 3.0), squeeze=False)
    for name, ax in zip(present, axes[0], strict=True):
        panels[name](ax, sections[name])
    return figure


def _force(ax: Axes, rows: Rows) -> None:
    name = rows[0]["data"]
    rows = [row for row in rows if row["data"] == name and row["set-up"] == "use_cpu_cores"]
    width = max(row["particles"] for row in rows if row["method"] == "autodiff")
    _bars(ax, {NAMES[row["method"]]: row["ms"] for row in rows if row["particles"] == width})
    ax.set(xlabel="milliseconds", title=f"One force: {plain(name)}, h = {width}")


def _accuracy(ax: Axes, rows: Rows) -> None:
    _bars(ax, {row["method"].replace(", ", ",\n"): row["with compilation"] for row in rows})
    ax.set(xlabel="seconds, with compilation", title="Time to accuracy")


def _bars(ax: Axes, values: dict[str, float]) -> None:
    names = sorted(values, key=values.__getitem__, reverse=True)
    colors = [COLORS[0] if name.startswith("mfgnn") else GREY for name in names]
    bars = ax.barh(names, [values[name] for name in names], color=colors, log=True)
    ax.bar_label(bars, fmt=lambda value: f"{float(f'{value:.3g}'):,g}", padding=3, fontsize=9)
    ax.set_xlim(min(values.values()) / 4, max(values.values()) * 8)
    ax.grid(axis="y", visible=False)


def _growth(ax: Axes, rows: Rows) -> None:
    for index, axis in enumerate(dict.fromkeys(row["axis"] for row in rows)):
        sizes, seconds = zip(
            *((row["size"], row["run s"]) for row in rows if row["axis"] == axis), strict=True
        )
        ax.loglog(sizes, seconds, label=axis, **series(index))
    ax.set(xlabel="size", ylabel="seconds, without compilation", title="Set-up and forty steps")
    ax.legend(frameon=False)
