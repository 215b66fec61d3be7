"""A table with named columns, whose errors name the file and the line."""

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from mfgnn.errors import InputError
from mfgnn.graphs.readers import files
from mfgnn.graphs.schema import format_values

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 20
# The separator, the decimal mark and the number of columns are found from this much text.
_SAMPLE_CHARACTERS = 2**18
_NUMBER_LIKE = r"[-+−(]?[$€£]?[.,]?\d[\d.,'’\s]*(?:[eE][-+]?\d+)?\s?[%$€£)-]?"
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_DECIMAL_POINT = re.compile(r"[-+]?\d*\.\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")
# How spreadsheets, R and databases write a missing number.
NO_VALUE = ("na", "n/a", "#n/a", "nan", "null", "?")
_NO_NUMBER = (*NO_VALUE, "none", "-")
_REAL = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
# As DGL, Python and NumPy write a vector into one cell.
_VECTOR = rf"\[\s*{_REAL}(?:(?:\s*,\s*|\s+){_REAL})+\s*\]|{_REAL}(?:, ?{_REAL})+"
_ONE_NUMBER = r"[-+]?(?:\d+(?:\.\d{3})*,\d+(?:[eE][-+]?\d+)?|\d+(?:,\d{2,3})*,\d{3}(?:\.\d+)?)"


def normalise(name: str) -> str:
    """A column's name without letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_#-]", "", name.casefold())


@dataclasses.dataclass(frozen=True)
class Frame:
    """Columns of numbers or of text, in which a blank cell is missing.

    Attributes:
        source: What messages call the table.
        cells: Numeric and categorical columns. The index holds the arguments of ``locate``.
        locate: Says where a row is in the source, such as "line 7".
        decimal: The decimal mark of numbers in text.
        drawing: The columns that the source marks as part of yEd's drawing.
    """

    source: str
    cells: pd.DataFrame
    locate: Callable[[int], str]
    decimal: str = "."
    drawing: tuple[str, ...] = ()

    @classmethod
    def clean(
        cls, source: str, cells: pd.DataFrame, locate: Callable[[int], str], decimal: str = "."
    ) -> "Frame":
        """The table without the spaces around its text, and without its empty rows."""
        cells = pd.DataFrame({name: _trim(column) for name, column in cells.items()})
        return cls(source, cells.dropna(how="all"), locate, decimal)

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def columns(self) -> list[str]:
        """The names of the columns that are not empty."""
        return [name for name, column in self.cells.items() if column.notna().any()]

    def error(self, row: int, problem: str) -> InputError:
        """An error at the row in this position."""
        return InputError(f"{self.source}, {self.locate(self.cells.index[row])}: {problem}")

    def find(self, names: Iterable[str]) -> str | None:
        """The column with the first of these names that the table has, in any spelling."""
        for name in names:
            if name in self.cells:
                return name
            found = [column for column in self.cells if normalise(column) == normalise(name)]
            if len(found) > 1:
                raise InputError(
                    f"{self.source}: {name!r} may mean {format_values(found)}. Rename one."
                )
            if found:
                return found[0]
        return None

    def require(self, names: Sequence[str], advice: str) -> str:
        """As `find`, but a table without any of the names is an error."""
        if (found := self.find(names)) is None:
            raise InputError(
                f"{self.source} has no column {names[0]!r}. Its columns are "
                f"{format_values(self.cells, 20)}. {advice}"
            )
        return found

    def text(self, column: str) -> tuple[np.ndarray, pd.Index]:
        """The code of each cell, −1 where it is blank, and the text that each code stands for."""
        cells = self.cells[column].astype("category").array
        return cells.codes.astype(np.int64), cells.categories.astype(str)

    def filled_text(self, column: str) -> tuple[np.ndarray, pd.Index]:
        """As `text`, for a column in which a blank cell is an error."""
        self._refuse_blanks(column, self.cells[column].isna().to_numpy())
        return self.text(column)

    def is_numeric(self, column: str) -> bool:
        """Whether most cells look like numbers, so that any other is a mistake."""
        if self.cells[column].dtype != "category":
            return True
        codes, words = self.text(column)
        counts = np.bincount(codes[codes >= 0], minlength=len(words))
        numeric = words.str.fullmatch(f"{_NUMBER_LIKE}|true|false", case=False)
        return bool(counts[numeric].sum() > counts[~numeric & ~_is_no_number(words)].sum())

    def numbers(self, column: str, *, blanks: bool = False, advice: str = "") -> np.ndarray:
        """The finite numbers in a column, and NaN for missing ones if ``blanks`` allows them."""
        values, missing = self.parse(column)
        if (bad := np.flatnonzero(~(np.abs(values) <= np.finfo(np.float32).max) & ~missing)).size:
            cell, example = str(self.cells[column].iloc[bad[0]]), f"-1234{self.decimal}5"
            if self.decimal == "." and _DECIMAL_COMMA.fullmatch(cell):
                example += ", without a decimal comma, and vectors of features like [1, 0]"
            raise self.error(
                bad[0],
                f"{cell[:40]!r} in the column {column!r} is not a "
                f"finite number. Write numbers like {example}{advice}.",
            )
        if not blanks:
            self._refuse_blanks(column, missing, advice)
        return values

    def symbols(self, column: str, *, as_text: bool = False, blanks: bool = False) -> np.ndarray:
        """Categories or targets: numbers with NaN for blanks, or else strings with None."""
        if not as_text and self.is_numeric(column) and not self._holds_names(column):
            return self.numbers(column, blanks=blanks)
        codes, words = self.text(column) if blanks else self.filled_text(column)
        return np.array([*words, None], object)[codes]

    def with_vectors_split(self, kept: Collection[str]) -> "Frame":
        """The table with the columns ``x[0]``, ``x[1]``, … in place of a column of vectors."""
        columns: dict[str, pd.Series] = {}
        for name, cells in self.cells.items():
            if name not in kept and cells.dtype == "category" and _are_vectors(self.text(name)[1]):
                entries = cells.astype(object).str.findall(_REAL).dropna()
                vectors = pd.DataFrame(np.array(entries.tolist(), float), entries.index)
                columns |= {f"{name}[{entry}]": values for entry, values in vectors.items()}
            else:
                columns[name] = cells
        return dataclasses.replace(self, cells=pd.DataFrame(columns, self.cells.index))

    def _holds_names(self, column: str) -> bool:
        """Whether whole numbers are names: beside a word such as "other", or as both 01 and 1."""
        if self.cells[column].dtype != "category":
            return False
        values, missing = self.parse(column)
        codes, words = self.text(column)
        others = words[np.unique(codes[np.isnan(values) & ~missing])]
        # A spreadsheet's errors, such as #DIV/0!, are no names.
        has_word = (
            not others.str.fullmatch(f"{_NUMBER_LIKE}|#.*[!?]").all() or "none" in words.str.lower()
        )
        is_padded = words[words.str.isdecimal()].str.lstrip("0").has_duplicates
        return (has_word or is_padded) and not np.any(values % 1 > 0)

    def parse(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """The numbers, NaN for any other cell, and which of the cells are missing."""
        cells = self.cells[column]
        if cells.dtype != "category":
            return cells.to_numpy(np.float64), cells.isna().to_numpy()
        codes, words = self.text(column)
        plain = words.str.lower().str.replace("−", "-")
        if self.decimal == ",":
            # A point would be a thousands separator or a second decimal mark, so it must not parse.
            plain = plain.str.translate(str.maketrans(",.", ".,"))
        plain = plain.where(plain != "true", "1").where(plain != "false", "0")
        values = pd.to_numeric(plain, errors="coerce").to_numpy(np.float64, na_value=np.nan)
        return np.append(values, np.nan)[codes], np.append(_is_no_number(words), True)[codes]

    def _refuse_blanks(self, column: str, missing: np.ndarray, advice: str = "") -> None:
        if missing.any():
            problem = f"the value of {column!r} is missing. Fill it in{advice}."
            raise self.error(int(missing.argmax()), problem)


def read_csv(path: Path, key: Sequence[str], text: Collection[str], advice: str) -> Frame:
    """Reads a CSV or TSV file.

    Args:
        path: The file, which may be compressed with gzip.
        key: Names of a column that the table must have. The header is the first line with one.
        text: Names of columns to keep as they are written, such as ids.
        advice: What to do if there is no header.
    """
    files.check_size(path)
    with files.open_bytes(path) as binary:
        stream = io.TextIOWrapper(binary, encoding="utf-8-sig")
        # The header of a wide table may fill the sample by itself.
        sample = [*itertools.islice(stream, _MAX_TITLE_LINES + 1)]
        sample += stream.readlines(_SAMPLE_CHARACTERS)
        header_line, separator = _find_header(path, sample, key, advice)
        header, *rows = _records(path, sample[header_line:], separator)
        files.check_width(path, longest := max(map(len, [header, *rows])))
        # One more column takes a trailing separator, and shows a row that is too long.
        names = _column_names(path, header, longest + 1)
        decimal = _decimal_mark(path, rows, separator)
        as_text = set(map(normalise, text))
        stream.seek(0)
        for _ in range(header_line):
            stream.readline()
        next(_records(path, iter(stream.readline, ""), separator))
        try:
            cells = pd.read_csv(
                stream,
                sep=separator,
                decimal=decimal,
                names=names,
                # Under the dtype "category", recent pandas would read 007 as 7.
                dtype={name: object for name in names if normalise(name) in as_text},
                keep_default_na=False,
                na_values=[""],
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
            )
        except pd.errors.ParserError:
            cells = None

    def numbered_rows() -> Iterator[tuple[int, list[str]]]:
        with files.open_bytes(path) as binary:
            lines = itertools.islice(io.TextIOWrapper(binary, "utf-8-sig"), header_line, None)
            yield from itertools.islice(_numbered(path, lines, separator, header_line), 1, None)

    def locate(row: int) -> str:
        return f"line {next(itertools.islice(numbered_rows(), row, None))[0]}"

    frame = None if cells is None else Frame.clean(str(path), cells, locate, decimal)
    width = max(position for position, name in enumerate(header, 1) if name.strip())
    if frame is None or frame.cells.iloc[:, width:].notna().any(axis=None):
        raise _misshapen_row(path, numbered_rows(), width, len(names))
    return dataclasses.replace(frame, cells=frame.cells.iloc[:, :width])


def _numbered(
    path: Path, lines: Iterable[str], separator: str, skipped: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """The first line and the cells of each row. A quoted cell may span lines."""
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), skipped + 1
    try:
        for cells in reader:
            yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path} is not a table: {error}. A quotation mark may be open.") from None


def _records(path: Path, lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    return (cells for _, cells in _numbered(path, lines, separator))


def _find_header(path: Path, lines: list[str], key: Sequence[str], advice: str) -> tuple[int, str]:
    """The number of lines above the header, and the separator."""
    wanted, found = set(map(normalise, key)), []
    for number, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for separator in _SEPARATORS:
            try:
                cells = [normalise(cell) for cell in next(_records(path, [line], separator))]
            except InputError:
                # With the wrong separator, a wide header is one cell that is too long for `csv`.
                continue
            if wanted.intersection(cells):
                found.append((sum(map(bool, cells)), number, separator))
    if not found:
        first = next(filter(None, map(str.strip, lines)), None)
        if first is None:
            raise InputError(f"{path} is empty.")
        raise InputError(
            f"{path} has no header with a column such as {format_values(key[:3])}, between commas, "
            f"semicolons or tabs. It starts with {first[:80]!r}. {advice}"
        )
    # A title may be one of the names by itself, and the header then has more cells.
    _, number, separator = next((each for each in found if each[0] > 1), found[0])
    return number, separator


def _column_names(path: Path, header: list[str], count: int) -> list[str]:
    padded = [*map(str.strip, header), *[""] * (count - len(header))]
    names = [name or f"unnamed {position}" for position, name in enumerate(padded, 1)]
    if (repeated := pd.Index(names).duplicated()).any():
        raise InputError(f"{path} has two columns {names[repeated.argmax()]!r}. Rename one.")
    return names


def _decimal_mark(path: Path, rows: list[list[str]], separator: str) -> str:
    """The mark that most fractions have. Between tabs, 1,234 alone is ambiguous."""
    if separator == ",":
        return "."
    cells = [cell.strip() for row in rows for cell in row]
    with_comma = filter(_DECIMAL_COMMA.fullmatch, cells)
    with_point = list(filter(_DECIMAL_POINT.fullmatch, cells))
    commas = sum(separator == ";" or not _THOUSANDS.fullmatch(cell) for cell in with_comma)
    if commas > sum(not _THOUSANDS.fullmatch(cell) for cell in with_point):
        return ","
    if separator == ";" and with_point and all(map(_THOUSANDS.fullmatch, with_point)):
        raise InputError(
            f"{path}: the point in {with_point[0]!r} may be a decimal mark or separate thousands. "
            "Save the table without thousands separators, or with commas between its cells."
        )
    return "."


def _misshapen_row(
    path: Path, rows: Iterable[tuple[int, list[str]]], width: int, most: int
) -> InputError:
    """The error for the first row that is too long, or else for an open quotation mark."""
    line = 1
    for line, cells in rows:
        if len(cells) > most or any(map(str.strip, cells[width:])):
            return InputError(
                f"{path}, line {line}: {len(cells)} cells, but the header names {width} columns. "
                "Name every column, and put a cell that holds the separator in quotation marks."
            )
    return InputError(f"{path}, line {line}: a quotation mark is not closed.")


def _trim(column: pd.Series) -> pd.Series:
    if column.dtype.kind in "biuf":
        return column
    entries, values = pd.factorize(column)
    words = values.astype(str).str.replace("\xa0", " ").str.strip().str.normalize("NFC")
    codes, distinct = pd.factorize(words.where(words != ""))
    trimmed = pd.Categorical.from_codes(np.append(codes, -1)[entries], distinct)
    return pd.Series(trimmed, column.index)


def _are_vectors(words: pd.Index) -> bool:
    """Whether all cells list as many numbers, and some cannot be one number such as 1,5."""
    if not len(words) or not re.fullmatch(_VECTOR, words[0]):
        return False
    are_lists = words.str.fullmatch(_VECTOR).all() and words.str.count(_REAL).nunique() == 1
    return are_lists and not words.str.fullmatch(_ONE_NUMBER).all()


def _is_no_number(words: pd.Index) -> np.ndarray:
    return words.str.lower().isin(_NO_NUMBER)
