"""A table for the terminal, a spreadsheet, Markdown and LaTeX."""

import csv
import dataclasses
import io
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import rich.box
import rich.console
import rich.table
from rich.cells import cell_len
from rich.text import Text

from mfgnn.arguments import choose
from mfgnn.errors import InputError
from mfgnn.estimate import Estimate
from mfgnn.report.markup import latex_text, markdown_text, one_line, spreadsheet_text
from mfgnn.storage.atomic import write_text

if TYPE_CHECKING:
    import xarray


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """Rows of text, numbers, estimates and None (an empty cell).

    Numbers are shown to four digits. CSV has all their digits, and gives the error of an
    :class:`Estimate` a column of its own. Text is never read as markup or as a formula.

    Attributes:
        title: What the table shows. CSV has neither title nor notes.
        header: The name of each column.
        rows: The cells, row by row.
        notes: Lines below the table.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        for number, row in enumerate(self.rows, 1):
            if len(row) != len(self.header):
                raise InputError(f"Row {number} has {len(row)} cells, not {len(self.header)}.")

    @classmethod
    def from_sweep(cls, results: "xarray.Dataset", *, title: str = "") -> "Table":
        """The long form of a data set: a row for each point, a column for each axis and variable.

        Select variables first to leave the others out: ``Table.from_sweep(results[["gap"]])``.
        """
        frame = results.to_dataframe().reset_index(drop=not results.dims)
        rows = list(frame.itertuples(index=False, name=None))
        return cls(title, [str(name) for name in frame.columns], rows)

    @classmethod
    def from_means(
        cls,
        values: "xarray.DataArray",
        *,
        over: str = "seed",
        across: str | None = None,
        spread: str = "stderr",
        title: str = "",
    ) -> "Table":
        """Means of one variable of a sweep, with a row for each point of the remaining axes.

        Args:
            values: The variable, such as ``results["gap"]``. Missing values are left out, and a
                note counts them.
            over: The axis to average over.
            across: The axis whose values become columns.
            spread: What follows the ±: ``"stderr"`` or ``"std"``, the standard deviation.
            title: The title; by default the variable's name.
        """
        axes = [str(axis) for axis in values.dims]
        spread, over = choose("spread", spread, ("stderr", "std")), choose("axis", over, axes)
        axes.remove(over)
        name = "value" if values.name is None else str(values.name)
        columns, inner = [name], [over]
        if across is not None:
            across = choose("axis", across, axes)
            axes.remove(across)
            columns = [f"{across} = {_display(value)}" for value in values[across].values]
            inner = [across, over]
        samples = values.transpose(*axes, *inner).values.astype(float)
        blocks = samples.reshape(-1, len(columns), values.sizes[over])
        points = itertools.product(*(values[axis].values for axis in axes))
        rows = [
            [*point, *(_mean(terms, spread) for terms in block)]
            for point, block in zip(points, blocks, strict=True)
        ]
        meaning = "standard error" if spread == "stderr" else "standard deviation"
        notes = [f"Mean ± {meaning} over {values.sizes[over]} values of {over}."]
        if missing := np.isnan(samples).sum():
            notes.append(f"{missing} of {samples.size} values are missing and left out.")
        return cls(title or name, [*axes, *columns], rows, notes)

    def print(self) -> None:
        """Print to stdout. Columns that do not fit the terminal continue in a block below."""
        console = _Console(highlight=False)
        cells = self._cells(one_line)
        widths = [max(map(cell_len, column)) + 2 for column in zip(*cells, strict=True)]
        # A pipe has no width, and whole rows suit grep.
        blocks = _blocks(widths, console.width) if console.is_terminal else [range(len(widths))]
        if not console.is_terminal:
            console.width = max(console.width, sum(widths))
        if self.title:
            console.print(Text(one_line(self.title), style="bold"), soft_wrap=True)
        alignment = self._alignment("left", "right")
        for block in blocks:
            table = rich.table.Table(
                box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
            )
            for index in block:
                table.add_column(Text(cells[0][index]), justify=alignment[index], overflow="fold")
            for row in cells[1:]:
                table.add_row(*(Text(row[index]) for index in block))
            console.print(table)
        for note in self.notes:
            console.print(Text(one_line(note)), soft_wrap=True)
        console.print()

    def to_csv(self) -> str:
        """The table as comma-separated values."""
        columns = []
        for index, name in enumerate(self.header):
            cells = [row[index] for row in self.rows]
            columns.append([name, *(c.value if isinstance(c, Estimate) else c for c in cells)])
            if any(isinstance(cell, Estimate) for cell in cells):
                errors = [cell.stderr if isinstance(cell, Estimate) else None for cell in cells]
                columns.append([f"{name} ±", *errors])
        text = io.StringIO()
        rows = ([_in_full(cell) for cell in row] for row in zip(*columns, strict=True))
        csv.writer(text).writerows(rows)
        return text.getvalue()

    def to_markdown(self) -> str:
        """The table in GitHub's Markdown."""
        header, *rows = self._cells(markdown_text)
        lines = [f"| {' | '.join(row)} |" for row in (header, self._alignment(":--", "--:"), *rows)]
        title = [f"**{markdown_text(self.title.strip())}**"] if self.title else []
        return "\n\n".join([*title, "\n".join(lines), *map(markdown_text, self.notes)]) + "\n"

    def to_latex(self) -> str:
        """The table as a LaTeX float, which needs the package booktabs."""
        header, *rows = (" & ".join(row) + r" \\" for row in self._cells(latex_text))
        caption = [rf"\caption{{{latex_text(self.title)}}}"] if self.title else []
        lines = [r"\begin{table}", r"\centering", *caption]
        lines += [rf"\begin{{tabular}}{{{''.join(self._alignment('l', 'r'))}}}", r"\toprule"]
        lines += [header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
        lines += [rf"\par{{\footnotesize {latex_text(note)}}}" for note in self.notes]
        return "\n".join([*lines, r"\end{table}", ""])

    def save(self, path: str | os.PathLike, *, overwrite: bool = False) -> None:
        """Write the table in the format that the suffix names: ``.csv``, ``.md`` or ``.tex``."""
        writers = {".csv": self.to_csv, ".md": self.to_markdown, ".tex": self.to_latex}
        suffix = choose("table suffix", Path(path).suffix, writers)
        write_text(path, writers[suffix](), overwrite=overwrite)

    def __repr__(self) -> str:
        return f"Table({self.title!r}, {len(self.rows)} rows, {len(self.header)} columns)"

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def _cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        return [[escape(_display(cell)) for cell in row] for row in (self.header, *self.rows)]

    def _alignment(self, for_text: Any, for_numbers: Any) -> list[Any]:
        return [
            for_text if all(isinstance(row[index], str) for row in self.rows) else for_numbers
            for index in range(len(self.header))
        ]


class _Console(rich.console.Console):
    def on_broken_pipe(self) -> None:
        """Raises as ``print`` does; rich itself would end the program."""
        raise BrokenPipeError


def _mean(terms: np.ndarray, spread: str) -> Estimate | float | None:
    terms = terms[~np.isnan(terms)]
    if terms.size < 2:
        return terms[0] if terms.size else None
    mean = Estimate.from_terms(terms)
    return mean if spread == "stderr" else Estimate(mean.value, terms.std(ddof=1))


def _display(cell: Any) -> str:
    if np.ndim(cell) == 0 and np.asarray(cell).dtype.kind == "f":
        number = float(cell)
        whole = number.is_integer() and abs(number) < 1e9
        return f"{number:.0f}" if whole else f"{number:.4g}"
    return "" if cell is None else str(cell)


def _in_full(cell: Any) -> str:
    if isinstance(cell, str):
        return spreadsheet_text(cell)
    return "" if cell is None else str(cell)


def _blocks(widths: Sequence[int], limit: int) -> list[list[int]]:
    """Runs of columns that fit the limit, each led by the first column."""
    blocks = [[0]]
    for index in range(1, len(widths)):
        if len(blocks[-1]) > 1 and sum(widths[i] for i in (*blocks[-1], index)) - 2 > limit:
            blocks.append([0])
        blocks[-1].append(index)
    return blocks
