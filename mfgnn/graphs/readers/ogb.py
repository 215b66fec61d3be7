"""The raw CSV files of the Open Graph Benchmark, in a folder or a zip file."""

import io
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from mfgnn.arguments import choose
from mfgnn.errors import InputError
from mfgnn.graphs.batches import offsets
from mfgnn.graphs.preprocessing import numbered_attributes
from mfgnn.graphs.raw import RawGraphs, with_edge_values
from mfgnn.graphs.readers import files
from mfgnn.graphs.readers.conventions import mask_unlabelled
from mfgnn.graphs.readers.options import ReadOptions, spell
from mfgnn.graphs.schema import format_values

_Files = Mapping[PurePosixPath, files.File]

DESCRIPTION = "an OGB folder or .zip"
OPTIONS = ("split",)
MAX_NODES = 50_000_000
_SIZES = "num-node-list"
_FORM = "OGB's files hold numbers between commas, with no header and no empty rows."


def accepts(path: Path) -> bool:
    """Whether the path is a folder or a zip file with OGB's list of the sizes of the graphs."""
    if path.is_dir():
        return any(any(path.glob(f"{place}{_SIZES}.csv*")) for place in ("", "raw/"))
    if path.suffix.lower() != ".zip":
        return False
    with files.open_zip(path) as archive:
        return any(name.name == _SIZES for name in _in_zip(archive))


def read(path: Path, options: ReadOptions) -> RawGraphs:
    """Reads a graph task, or a node task if the labels are in ``node-label.csv.gz``."""
    if not path.is_dir():
        with files.open_zip(path) as archive:
            return _read_set(path, path.stem, _in_zip(archive), options)
    is_raw = any(path.glob(f"{_SIZES}.csv*"))
    has_root = is_raw and path.resolve().name == "raw"
    root = path.resolve().parent if has_root else path
    found = [*root.glob("*.csv*" if is_raw and not has_root else "raw/*"), *root.glob("split/*/*")]
    tables = _by_name((file.relative_to(root).as_posix(), file) for file in found)
    return _read_set(path, root.resolve().name, tables, options)


def _in_zip(archive: zipfile.ZipFile) -> _Files:
    return _by_name((name, zipfile.Path(archive, name)) for name in archive.namelist())


def _by_name(found: Iterable[tuple[str, files.File]]) -> _Files:
    """The CSV files, by their paths without the suffix."""
    return {
        PurePosixPath(name.replace("\\", "/").removesuffix(".gz").removesuffix(".csv")): file
        for name, file in sorted(found, key=lambda item: item[0])
        if name.endswith((".csv", ".csv.gz"))
    }


def _read_set(source: Path, name: str, tables: _Files, options: ReadOptions) -> RawGraphs:
    folders = [table.parent for table in tables if table.name == _SIZES]
    if len(folders) != 1:
        raise InputError(
            f"{source} must hold one file {_SIZES}.csv.gz, and has {len(folders)}. Give the folder "
            "of one data set. Heterogeneous graphs are not read."
        )
    [folder] = folders
    raw = {table.name: file for table, file in tables.items() if table.parent == folder}
    for part in ("num-edge-list", "edge"):
        if part not in raw:
            raise InputError(f"{source} lacks the file {part}.csv.gz.")
    n_node = _read_indices(raw[_SIZES], 1, MAX_NODES, "count")[:, 0]
    if (num_nodes := int(n_node.sum())) > MAX_NODES:
        raise InputError(f"{source} has {num_nodes:,} nodes, over the limit of {MAX_NODES:,}.")
    edges = _read_edges(raw, n_node)
    is_one_unlabelled = len(n_node) == 1 and "graph-label" not in raw
    node_task = "node-label" in raw or (is_one_unlabelled and not options.expects_graphs)
    if node_task and len(n_node) != 1:
        raise InputError(f"{source} has labels on the nodes of {len(n_node):,} graphs, not of one.")
    example, count = ("node", num_nodes) if node_task else ("graph", len(n_node))
    targets = None
    if f"{example}-label" in raw and not options.ignore_labels:
        labels = _read_columns(raw[f"{example}-label"], count, f"{example}s", blanks=True)
        expected = len(options.schema.targets) if options.schema else 0
        while len(labels) > max(expected, 1) and np.isnan(labels[-1]).all():
            labels.pop()
        targets = np.column_stack(labels) if labels else None
        if targets is not None and not options.regression and (node_task or len(labels) > 1):
            targets = mask_unlabelled(targets, options.schema)
    may_be_codes = not node_task and not (options.schema and options.schema.attributes)
    codes, attributes = _read_features(raw.get("node-feat"), num_nodes, "nodes", may_be_codes)
    edge_labels, edge_attributes = _read_features(raw.get("edge-feat"), len(edges), "edges", True)
    weights = None
    if "edge_weight" in raw:
        weights = np.ravel(_read_columns(raw["edge_weight"], len(edges), "edges"), order="F")
    split_folder = (folder.parent if folder.name == "raw" else folder) / "split"
    graphs = RawGraphs(
        source=str(source),
        name=name,
        node_task=node_task,
        n_node=n_node,
        senders=edges[:, 0],
        receivers=edges[:, 1],
        directed=None,
        edge_weights=weights,
        targets=targets,
        node_labels=codes,
        attributes=attributes,
        attribute_names=() if attributes is None else numbered_attributes(attributes.shape[1]),
        edge_labels=edge_labels,
        splits=_read_split(source, tables, split_folder, options.split, count),
    )
    return with_edge_values(graphs, edge_attributes)


def _read_edges(raw: dict[str, files.File], n_node: np.ndarray) -> np.ndarray:
    """The edges, with the nodes numbered across all graphs."""
    n_edge = _read_indices(raw["num-edge-list"], 1, 2**31, "count")[:, 0]
    _check_rows(raw["num-edge-list"], len(n_edge), len(n_node), "graphs")
    edges = _read_indices(raw["edge"], 2, MAX_NODES, "node number")
    _check_rows(raw["edge"], len(edges), int(n_edge.sum()), "edges")
    graph = np.repeat(np.arange(len(n_node)), n_edge)
    if (outside := np.flatnonzero(edges.max(axis=1) >= n_node[graph])).size:
        row = outside[0]
        raise InputError(
            f"{raw['edge']}, line {row + 1}: graph {graph[row]} has no node {edges[row].max()}. "
            f"Its {n_node[graph[row]]:,} nodes are numbered from 0."
        )
    return edges + offsets(n_node)[graph, None]


def _read_features(
    file: files.File | None, rows: int, what: str, may_be_codes: bool
) -> tuple[tuple[np.ndarray, ...], np.ndarray | None]:
    """Columns of codes if, as in OGB's own reader, all are integers, and otherwise a matrix."""
    columns = [] if file is None else _read_columns(file, rows, what)
    if not columns or (may_be_codes and all(column.dtype.kind == "i" for column in columns)):
        return tuple(columns), None
    return (), np.column_stack(columns)


def _read_split(
    source: Path, tables: _Files, folder: PurePosixPath, chosen: str | None, count: int
) -> dict[str, np.ndarray]:
    names = sorted({table.parent.name for table in tables if table.parent.parent == folder})
    if not names:
        if chosen is not None:
            raise InputError(f"{source} holds no split. Leave out {spell('split')}.")
        return {}
    if chosen is None and len(names) > 1:
        raise InputError(
            f"{source} has the splits {format_values(names)}. Choose one with {spell('split')}."
        )
    folder /= names[0] if chosen is None else choose("split", chosen, names)
    return {
        part: _read_indices(tables[folder / part], 1, count, "index")[:, 0]
        for part in ("train", "valid", "test")
        if folder / part in tables
    }


def _read_indices(file: files.File, width: int, stop: int, meaning: str) -> np.ndarray:
    """A table of this many columns of whole numbers from 0 and below ``stop``."""
    columns = _read_columns(file)
    if len(columns) not in (0, width):
        raise InputError(f"{file} has {len(columns)} columns, and should have {width}.")
    table = np.column_stack(columns) if columns else np.empty((0, width))
    if (bad := np.argwhere((table < 0) | (table >= stop) | (table % 1 != 0))).size:
        raise InputError(
            f"{file}, line {bad[0, 0] + 1}: {table[tuple(bad[0])]:.15g} is no valid {meaning}. "
            f"Give a whole number from 0 to {stop - 1:,}."
        )
    return table.astype(np.int64)


def _read_columns(
    file: files.File, rows: int | None = None, what: str = "", *, blanks: bool = False
) -> list[np.ndarray]:
    """The columns of a table of numbers with no header. Blanks, where allowed, become NaN."""
    import pandas as pd

    files.check_size(file)
    with files.open_bytes(file) as binary:
        stream = io.TextIOWrapper(binary, "utf-8-sig")
        # A blank first line is a missing label, and pandas cannot count the columns from it.
        width = stream.readline().count(",") + 1
        files.check_width(file, width)

        def parse(nrows: int | None = None) -> pd.DataFrame:
            stream.seek(0)
            return pd.read_csv(stream, names=range(width), skip_blank_lines=False, nrows=nrows)

        try:
            frame = parse()
        except pd.errors.ParserError as error:
            raise InputError(f"{file} has ragged rows. {_FORM} {str(error).strip()}") from None
        # Blank lines at the end of the file are not rows, unless labels are missing there.
        last: Any = frame.last_valid_index()
        if (size := max(0 if last is None else last + 1, blanks * (rows or 0))) < len(frame):
            # Their NaN has turned the integer codes into floats.
            frame = parse(size)
    if not blanks and width > 1 and frame[width - 1].isna().all():
        frame = frame.iloc[:, :-1]
    if rows is not None:
        _check_rows(file, len(frame), rows, what)
    columns = []
    for _, cells in frame.items() if len(frame) else ():
        numbers = pd.to_numeric(cells, errors="coerce").to_numpy()
        if (bad := np.flatnonzero(~np.isfinite(numbers) & (cells.notna() | (not blanks)))).size:
            cell = cells.iloc[bad[0]]
            problem = "a value is missing" if pd.isna(cell) else f"'{cell}' is not a finite number"
            raise InputError(f"{file}, line {bad[0] + 1}: {problem}. {_FORM}")
        columns.append(numbers)
    return columns


def _check_rows(file: files.File, found: int, expected: int, what: str) -> None:
    if found != expected:
        raise InputError(
            f"{file} has {found:,} rows for {expected:,} {what}. A file is truncated, or has "
            f"extra rows. {_FORM}"
        )
