"""Tables in text files. NumPy parses them; the offending line is searched only after an error."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import IO

import numpy as np

from mfgnn.errors import InputError, warn
from mfgnn.graphs.batches import has_reverse
from mfgnn.graphs.readers.files import File, reading

_HEADER_ADVICE = "Remove any header, or correct the value."
# Spreadsheets pad rows with separators, and write an empty row as separators alone.
_PADDING = ",; \t\r\n\xa0"
# If this many edges are all listed in both directions, the whole file is taken to be symmetric.
_MIN_SYMMETRIC_EDGES = 100
TRUNCATED = (
    "the file is truncated in graph {graph}, the only one with edges in one direction. Restore "
    "the file, or list these edges in both directions too."
)


@contextlib.contextmanager
def _open_text(file: File) -> Iterator[IO[str]]:
    """Opens a UTF-8 file, and turns any failure to read it into an `InputError`."""
    with reading(file), file.open("r", encoding="utf-8-sig") as stream:
        yield stream


def lines(file: File) -> Iterator[tuple[int, str]]:
    """The number and the text of each line that is not blank."""
    with _open_text(file) as stream:
        for number, line in enumerate(stream, 1):
            if text := line.rstrip(_PADDING).lstrip():
                yield number, text


def row_error(file: File, row: int, problem: str) -> InputError:
    """An error that names the line of this row of `read_table`."""
    number, _ = next(itertools.islice(lines(file), row, None))
    return InputError(f"{file}, line {number}: {problem}")


def is_number(word: str) -> bool:
    """Whether the word is a number, finite or not."""
    try:
        float(word)
    except ValueError:
        return False
    return word.isascii() and "_" not in word


def first_row(file: File) -> tuple[list[str], str | None]:
    """The fields of the first row, and their separator (None for white space)."""
    for _, text in lines(file):
        # Between tabs or semicolons a comma is a decimal mark, and must not split the number.
        tabs = re.search(r"[^,\s] *\t\s*[^,\s]", text)
        separator = ";" if ";" in text else "," if "," in text and not tabs else None
        return _fields(text, separator), separator
    return [], None


def read_table(file: File) -> np.ndarray:
    """The finite numbers in a file, rows × columns."""
    fields, separator = first_row(file)
    if not fields:
        return np.empty((0, 0))
    try:
        table = _parse(file, separator)
    except ValueError as error:
        _raise_at_bad_line(file, separator, len(fields))
        raise InputError(f"{file} is not a table of numbers: {error}") from None
    largest = np.finfo(np.float32).max
    if not -largest <= table.min() <= table.max() <= largest:
        row, column = np.argwhere(~(np.abs(table) <= largest))[0]
        raise row_error(file, row, f"{table[row, column]} is not finite in float32. Replace it.")
    return table


def warn_if_ambiguous_commas(file: File) -> None:
    """Warns if every line could be one number with a decimal comma or a thousands separator."""
    one_number = re.compile(r"-?\d+,\d+|-?\d{1,3}(,\d{3})+(\.\d+)?")
    if (first := next(lines(file), None)) and all(
        one_number.fullmatch(text) for _, text in lines(file)
    ):
        warn(
            f"{file}, line {first[0]}: {first[1][:40]!r} is read as several columns. If it is one "
            "number, write numbers like -1234.5. If not, add a space after each comma."
        )


def read_integers(file: File, columns: int, meaning: str) -> np.ndarray:
    """A table of integers with this many columns. ``meaning`` describes a row in messages."""
    fields, _ = first_row(file)
    if len(fields) not in (0, columns) and all(map(is_number, fields)):
        raise row_error(file, 0, f"expected {meaning}, found {_count_values(len(fields))}.")
    table = read_table(file).reshape(-1, columns)
    with np.errstate(invalid="ignore"):
        integers = table.astype(np.int32)
    if (bad := np.argwhere(integers != table)).size:
        raise row_error(file, bad[0, 0], f"expected {meaning}, found {table[tuple(bad[0])]:.15g}.")
    return integers


def read_symbols(file: File) -> np.ndarray:
    """A table of numbers, or of words if the file starts with a word."""
    fields, separator = first_row(file)
    if not fields or is_number(fields[0]):
        return read_table(file)
    # A word may hold spaces, so they do not separate columns.
    separator = separator or ("\t" if "\t" in next(lines(file))[1] else ",")
    rows = []
    for number, text in lines(file):
        rows.append(_fields(text, separator))
        _check_width(file, number, len(rows[-1]), len(rows[0]))
        if is_number(rows[-1][0]):
            # The minority is at fault: a stray number, or the words of a header.
            numeric = [is_number(_fields(line, separator)[0]) for _, line in lines(file)]
            if 2 * sum(numeric) < len(numeric):
                problem = f"{rows[-1][0][:40]!r} is a number among words. Correct the value."
                raise row_error(file, len(rows) - 1, problem)
            problem = f"{rows[0][0][:40]!r} is a word among numbers. {_HEADER_ADVICE}"
            raise row_error(file, 0, problem)
    return np.array(rows)


def _parse(file: File, separator: str | None) -> np.ndarray:
    parse = functools.partial(
        np.loadtxt, delimiter=separator, comments=None, quotechar='"', ndmin=2
    )
    # Trimming the lines doubles the time, and most files do not need it.
    with contextlib.suppress(ValueError), _open_text(file) as stream:
        return parse(stream)
    return parse(line for _, line in lines(file))


def _fields(text: str, separator: str | None) -> list[str]:
    return [field.strip().strip('"') for field in text.split(separator)]


def _count_values(number: int) -> str:
    return f"{number} value{'s' * (number != 1)}"


def _check_width(file: File, line: int, width: int, expected: int) -> None:
    if width != expected:
        raise InputError(
            f"{file}, line {line}: {_count_values(width)}, but the first row has {expected}. The "
            "rows are ragged, or the file is truncated."
        )


def _raise_at_bad_line(file: File, separator: str | None, columns: int) -> None:
    for row, (number, text) in enumerate(lines(file)):
        fields = _fields(text, separator)
        _check_width(file, number, len(fields), columns)
        for field in itertools.filterfalse(is_number, fields):
            if not field:
                raise InputError(f"{file}, line {number}: a value is missing. Fill it in.")
            header = row == 0 and not any(map(is_number, fields)) and not re.match(r"-?\d", text)
            advice = _HEADER_ADVICE if header else "Write numbers like -1234.5."
            raise InputError(f"{file}, line {number}: {field[:40]!r} is not a number. {advice}")


def is_truncated(edges: np.ndarray, graph_of_edge: np.ndarray, n_node: np.ndarray) -> bool:
    """Detects a symmetric edge list that is truncated in the middle of a graph.

    Args:
        edges: Pairs of node numbers from 0, in the order of the file.
        graph_of_edge: The graph of each edge.
        n_node: The size of each graph.
    """
    if not edges.size or graph_of_edge[-1] != graph_of_edge.max():
        return False
    num_nodes = int(n_node.sum())
    in_last, not_loop = graph_of_edge == graph_of_edge[-1], edges[:, 0] != edges[:, 1]
    last, before = edges[in_last & not_loop], edges[~in_last & not_loop]
    paired = has_reverse(last[:, 0], last[:, 1], num_nodes)
    # A complete last graph in one direction is a different convention, not a truncation.
    complete = len(np.unique(edges[in_last])) == n_node[graph_of_edge[-1] :].sum()
    if paired.all() or (complete and not paired.any()):
        return False
    is_symmetric = has_reverse(before[:, 0], before[:, 1], num_nodes).all()
    return len(before) >= _MIN_SYMMETRIC_EDGES and bool(is_symmetric)
