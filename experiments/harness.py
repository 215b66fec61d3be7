"""What the scripts in this folder share: their flags, and how they report."""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import tyro
from matplotlib.figure import Figure

from mfgnn.cli.console import INTERRUPTED, CommonOptions, printed_after_saving, run_command
from mfgnn.progress import notify
from mfgnn.report.style import save_figure
from mfgnn.report.tables import Table
from mfgnn.storage.atomic import write_text


def default_data(name: str = "PROTEINS") -> str:
    """A TU data set: the copy under $MFGNN_DATA if that is set, or else the download."""
    folder = os.environ.get("MFGNN_DATA")
    return str(Path(folder, "tu", name)) if folder else name


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(CommonOptions):
    """The flags of an experiment."""

    quick: bool = False
    """Use small sizes, to see that the script works."""
    data: str = dataclasses.field(default_factory=default_data)
    """A path or a known name; "learnable" needs no download."""
    out: Path | None = None
    """The folder for results, where a second run resumes; by default results/NAME[-quick]."""

    def folder(self, name: str) -> Path:
        """Where the experiment of this name keeps its results."""
        return Path(self.out or f"results/{name}{'-quick' if self.quick else ''}")


def report(
    folder: Path, tables: Mapping[str, Table], findings: Iterable[object], figure: Figure
) -> None:
    """Save the tables, the findings (rates, or lines of text) and the figure, and then print.

    All of these are derived from the sweeps in the folder, so a second run replaces them.
    """
    text = "".join(f"{finding}\n" for finding in findings)
    with printed_after_saving(list(tables.values()), text):
        for name, table in tables.items():
            for suffix in ("csv", "md"):
                table.save(folder / f"{name}.{suffix}", overwrite=True)
        write_text(folder / "findings.txt", text, overwrite=True)
        save_figure(figure, folder / "figure", overwrite=True)
    print(f"Results are in {folder}")


def run(main: Callable[[Any], object], flags: type[Options] = Options) -> None:
    """Call a script's ``main`` with the flags of the command line."""
    description = sys.modules[main.__module__].__doc__
    status = run_command(lambda: tyro.cli(flags, description=description), main)
    if status == INTERRUPTED:
        notify("Run the same command to resume.")
    if status:
        sys.exit(status)
