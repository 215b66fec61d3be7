"""The colours, markers, layout and file formats of all figures."""

import io
import os
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mfgnn.storage.atomic import encode, written_together

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
GREY = "#666666"
PANEL_SIZE = (3.6, 2.9)


def series(index: int) -> dict[str, Any]:
    """The colour and marker of a series, as keywords for ``plot`` or ``errorbar``."""
    color, marker = COLORS[index % len(COLORS)], MARKERS[index % len(MARKERS)]
    return {"color": color, "marker": marker, "markersize": 4.5, "linewidth": 1.3}


def new_figure(
    rows: int = 1,
    columns: int = 1,
    *,
    panel_size: tuple[float, float] = PANEL_SIZE,
    **options: Any,
) -> tuple[Figure, Any]:
    """Creates a grid of panels outside pyplot, so that it needs no display and no closing.

    Args:
        rows: The number of rows of panels.
        columns: The number of columns of panels.
        panel_size: The width and height of one panel, in inches.
        options: Those of ``Figure.subplots``: ``sharex``, ``sharey``, ``squeeze`` and so on.

    Returns:
        The figure, and its axes shaped as by ``Figure.subplots``.
    """
    figure = Figure(figsize=(columns * panel_size[0], rows * panel_size[1]), layout="constrained")
    axes = figure.subplots(rows, columns, **options)
    _apply_style(figure)
    return figure, axes


def new_mosaic(
    layout: list[list[int]], size: tuple[float, float], width_ratios: list[float] | None = None
) -> tuple[Figure, list[Axes]]:
    """`new_figure` for panels that span cells. ``layout`` has each cell's panel number, or −1."""
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplot_mosaic(layout, empty_sentinel=-1, width_ratios=width_ratios)  # type: ignore[arg-type]
    _apply_style(figure)
    return figure, [axes[number] for number in range(len(axes))]


def axes_or_new(ax: Axes | None) -> Axes:
    """``ax``, or else new axes that a notebook or ``pyplot.show()`` will display."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    figure, new = pyplot.subplots(figsize=(4.8, 3.5), layout="constrained")
    _apply_style(figure)
    return new


def plain(text: object) -> str:
    """``text`` as a label that is drawn as it is written, not read as mathtext."""
    escaped = encode(str(text)).decode().replace("$", r"\$")
    # A legend leaves out labels that start with an underscore.
    return f" {escaped}" if escaped.startswith("_") else escaped


def add_legend(figure: Figure, ncols: int | None = None, fontsize: float | None = None) -> None:
    """One legend below all the panels, with each label once. By default it has one row."""
    entries: dict[str, Artist] = {}
    for ax in figure.axes:
        handles, labels = ax.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    style = {"ncols": ncols or len(entries), "fontsize": fontsize, "frameon": False}
    figure.legend(entries.values(), entries, loc="outside lower center", **style)


def save_figure(
    figure: Figure, path_stem: str | os.PathLike, *, overwrite: bool = False
) -> list[Path]:
    """Writes ``path_stem.png`` and ``path_stem.pdf``, both or neither, and returns the paths."""
    files = figure_files(figure, os.fspath(path_stem))
    contents = {Path(name): content for name, content in files.items()}
    with written_together(contents, overwrite=overwrite):
        return list(contents)


def figure_files(figure: Figure, stem: str) -> dict[str, bytes]:
    """The content of the figure's file in each format, by file name."""
    # With a layout engine, savefig would draw the figure twice and solve the layout for each file.
    if (engine := figure.get_layout_engine()) is not None:
        engine.execute(figure)
    files = {}
    # Journals refuse the Type 3 fonts that matplotlib embeds by default.
    settings: Any = {"pdf.fonttype": 42}
    settings |= {"figure.autolayout": False, "figure.constrained_layout.use": False}
    with matplotlib.rc_context(settings):
        figure.set_layout_engine(None)
        for suffix in ("png", "pdf"):
            figure.savefig(content := io.BytesIO(), format=suffix, dpi=200)
            files[f"{stem}.{suffix}"] = content.getvalue()
    figure.set_layout_engine(engine)
    return files


def _apply_style(figure: Figure) -> None:
    for ax in figure.axes:
        ax.set_prop_cycle(color=COLORS)
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(which="both", labelsize=9)
        ax.grid(color="#E6E6E6", linewidth=0.6)
        ax.set_axisbelow(True)
