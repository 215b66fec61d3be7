"""The single-file text format of DGCNN and GIN.

The first line is the number of graphs. Each graph has a line ``nodes class``, then for each node
a line ``tag degree neighbours… [attributes…]``. Nodes are numbered from 0 in every graph.
"""

import array
import itertools
from pathlib import Path

import numpy as np

from mfgnn.errors import InputError
from mfgnn.graphs.batches import concatenate_ranges, offsets
from mfgnn.graphs.options import Options
from mfgnn.graphs.raw import RawGraphs
from mfgnn.graphs.readers.delimited import is_number, lines
from mfgnn.graphs.readers.files import NotTextError, UnknownFormatError
from mfgnn.graphs.readers.tu import TRUNCATED, is_truncated
from mfgnn.graphs.targets import as_symbols

_NODE_LINE = "'tag degree neighbours…'"
DESCRIPTION = "text in the single-file format of DGCNN"
OPTIONS = ()


def accepts(path: Path) -> bool:
    """True: the format has no suffix of its own, so this reader comes last and tries any file."""
    return True


def read(path: Path, options: Options) -> RawGraphs:
    """Reads the graphs, with their attributes if asked for or if all tags are equal."""
    try:
        n_node, targets, values, widths, line_numbers = _parse(path)
    except NotTextError:
        if path.suffix.lower() == ".txt":
            raise
        raise UnknownFormatError(f"{path} is not in a format that mfgnn reads.") from None
    first = offsets(widths)

    def raise_if(bad: np.ndarray, problem: str) -> None:
        if bad.any():
            raise InputError(f"{path}, line {line_numbers[np.argmax(bad)]}: {problem}")

    raise_if(widths < 2, f"expected {_NODE_LINE}. The file may be truncated.")
    tags, degrees = values[first], values[first + 1]
    raise_if(~np.isfinite(tags), "the tag is not finite.")
    raise_if(
        ~(degrees >= 0) | (degrees != np.rint(degrees)), "the degree is not a non-negative integer."
    )
    raise_if(
        degrees > widths - 2, "fewer neighbours than the degree says. The file may be truncated."
    )
    degrees = degrees.astype(np.int64)
    num_attributes = widths - 2 - degrees
    columns = int(np.bincount(num_attributes, minlength=1).argmax())
    raise_if(
        num_attributes != columns,
        f"most nodes have {columns} attributes after their neighbours, but this one does not. "
        "Check its degree.",
    )

    senders = np.repeat(np.arange(len(degrees), dtype=np.int32), degrees)
    neighbours = values[concatenate_ranges(first + 2, degrees)]
    graph = np.repeat(np.arange(len(n_node), dtype=np.int32), n_node)[senders]
    missing = (neighbours < 0) | (neighbours >= n_node[graph]) | (neighbours != np.rint(neighbours))
    if missing.any():
        edge = np.argmax(missing)
        raise InputError(
            f"{path}, line {line_numbers[senders[edge]]}: node {neighbours[edge]:.15g} does not "
            f"exist. The {n_node[graph[edge]]} nodes of this graph are numbered from 0."
        )

    edges = np.stack([senders, (neighbours + offsets(n_node)[graph]).astype(np.int32)], axis=1)
    # The counts reveal any truncation, except one in the middle of the very last number.
    if is_truncated(edges, graph, n_node) and not path.read_bytes()[-1:].isspace():
        raise InputError(f"{path}, line {line_numbers[-1]}: {TRUNCATED.format(graph=len(n_node))}")

    # The format requires a tag even on nodes without labels.
    table, has_labels = None, np.any(tags != tags[:1]) or options.training.node_labels
    if columns and (options.attributes or not has_labels):
        table = values[(first + 2 + degrees)[:, None] + np.arange(columns)]
        finite = np.abs(table) <= np.finfo(np.float32).max
        raise_if(~finite.all(axis=1), "an attribute is not finite in float32. Replace it.")
    return RawGraphs(
        name=path.stem,
        source=str(path),
        n_node=n_node,
        edges=edges,
        targets=targets,
        regression=False,
        node_labels=(as_symbols(tags, str(path)),) if has_labels else (),
        attributes=table,
        index_base=1,
    )


def _parse(path: Path) -> tuple[np.ndarray, ...]:
    """Graph sizes and labels; all values on node lines; each such line's length and number."""
    rows = ((number, line.split()) for number, line in lines(path))
    number, fields = next(rows, (1, []))
    if len(fields) != 1 or not _is_count(fields[0]):
        raise UnknownFormatError(f"{path}, line {number}: expected the number of graphs.")
    num_graphs = int(float(fields[0]))
    n_node: list[int] = []
    labels: dict[int, str] = {}
    values, widths, line_numbers = array.array("d"), array.array("q"), array.array("q")
    for number, header in rows:
        if len(n_node) == num_graphs:
            raise InputError(
                f"{path}, line {number}: the file continues after the {num_graphs:,} graphs that "
                "its first line counts."
            )
        if len(header) != 2 or not _is_count(header[0]):
            raise InputError(
                f"{path}, line {number}: expected 'nodes class' to start graph {len(n_node) + 1}. "
                "The file is truncated, or the graph before has another number of nodes."
            )
        n_node.append(int(float(header[0])))
        labels[number] = header[1]
        complete = len(widths) + n_node[-1]
        for node_number, fields in itertools.islice(rows, n_node[-1]):
            try:
                values.extend(map(float, fields))
            except ValueError:
                word = next(field for field in fields if not is_number(field))
                raise InputError(
                    f"{path}, line {node_number}: {word[:40]!r} is not a number. Expected "
                    f"{_NODE_LINE}, separated by spaces."
                ) from None
            widths.append(len(fields))
            line_numbers.append(node_number)
        if len(widths) < complete:
            raise InputError(
                f"{path}, line {number}: graph {len(n_node)} has {n_node[-1]:,} nodes, but the "
                "file is truncated before the last of them."
            )
    if len(n_node) < num_graphs:
        raise InputError(
            f"{path} is truncated: it ends at line {max([number, *line_numbers[-1:]])}, after "
            f"{len(n_node):,} of {num_graphs:,} graphs."
        )
    node_lines = map(np.asarray, (values, widths, line_numbers))
    return np.array(n_node, int), _parse_labels(path, labels), *node_lines


def _is_count(word: str) -> bool:
    return is_number(word) and 0 <= float(word) < 2**31 and float(word).is_integer()


def _parse_labels(path: Path, words: dict[int, str]) -> np.ndarray:
    if not any(map(is_number, words.values())):
        return np.array(list(words.values()))
    for number, word in words.items():
        if not is_number(word) or np.isinf(float(word)):
            raise InputError(
                f"{path}, line {number}: the class {word[:40]!r} is not a finite number. Use "
                "numbers for all classes, or words for all."
            )
    return np.array(list(words.values()), float)
