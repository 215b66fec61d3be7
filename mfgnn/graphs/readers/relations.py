"""Joins a table of nodes with those of their edges, features and graphs, by id."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy.sparse

from mfgnn.errors import InputError, warn
from mfgnn.graphs.batches import Matrix
from mfgnn.graphs.edges import IGNORE_ADVICE
from mfgnn.graphs.options import Options, spell
from mfgnn.graphs.raw import RawGraphs
from mfgnn.graphs.readers import arrays, columns, leaks
from mfgnn.graphs.readers.conventions import normalise
from mfgnn.graphs.readers.frames import Frame
from mfgnn.graphs.schema import format_values
from mfgnn.graphs.targets import warn_if_misspelt

# These name an edge, and say nothing about it.
_EDGE_NAMES = ("id", "edgeid", "key", "name")
# A column of more different words holds free text, and no categories.
_MAX_EDGE_LABELS = 100
_POINT_ZERO = r"(?<=\d)\.0$"
_SUMMARY_ROWS = ("total", "totals", "grandtotal", "subtotal", "sum", "average", "mean")


@dataclasses.dataclass(frozen=True)
class Tables:
    """The tables of one data set."""

    nodes: Frame
    edges: Frame
    feature_pairs: Frame | None = None
    graphs: Frame | None = None


def join(
    tables: Tables, options: Options, *, source: str, name: str, directed: bool | None = None
) -> RawGraphs:
    """A node task, or a graph task if the node table has a graph column or ``like`` is one."""
    nodes = _Nodes(tables, options)
    is_node_task = nodes.graph_column is None and not options.expects_graphs
    if nodes.graph_column is None and not is_node_task:
        warn(
            f"{tables.nodes.source} has no graph column, so it is read as one graph. If it holds "
            f"several, choose the column with {spell('graph_column')}."
        )
    node_keys = [nodes.id_column, *filter(None, [nodes.graph_column])]
    if tables.graphs is None:
        examples, keys = tables.nodes, node_keys
    else:
        examples, keys = tables.graphs, [_graph_key(tables.graphs, options)]
    label_columns, split_columns, targets = columns.read_examples(examples, options, keys)
    masks = columns.read_split(examples, split_columns)
    taken = list(node_keys)
    if examples is tables.nodes:
        taken += [*split_columns, *label_columns]
        if not is_node_task:
            if targets is not None:
                targets = nodes.per_graph(targets, label_columns)
            masks = {part: nodes.per_graph(mask, split_columns) for part, mask in masks.items()}
    else:
        used = (*keys, *split_columns, *label_columns)
        _warn_if_unused(examples, [column for column in examples.columns if column not in used])
    is_real, per_node = False, None
    if targets is not None:
        targets, is_real = columns.classes_or_quantity(examples, label_columns[0], targets, options)
        per_node = targets if is_node_task else targets[nodes.graph]

    rows = leaks.Examples(node_keys, label_columns, per_node, None if is_node_task else nodes.graph)
    numeric, categorical = columns.read_features(tables.nodes, options, taken, rows)
    attributes, attribute_names = _attributes(numeric, tables, nodes, options)
    ids = nodes.ids[nodes.id_codes] if is_node_task else nodes.graph_ids
    return dataclasses.replace(
        _read_edges(tables.edges, nodes, options, directed),
        source=source,
        name=name,
        node_task=is_node_task,
        targets=targets,
        regression=is_real,
        target_names=columns.target_names(label_columns, options),
        label_columns=tuple(label_columns),
        node_labels=tuple(values[nodes.order] for values in categorical.values()),
        node_label_columns=tuple(categorical),
        attributes=attributes,
        attribute_names=attribute_names,
        splits={part: np.flatnonzero(mask) for part, mask in masks.items()},
        ids=np.array(ids.tolist()),
    )


class _Nodes:
    """The ids and the graphs of the rows of a node table.

    Attributes:
        order: The rows, sorted by graph, which is the order of the nodes in the data set.
        position: The inverse: where each row is in that order.
    """

    def __init__(self, tables: Tables, options: Options) -> None:
        self.frame, self._options = tables.nodes, options
        if not len(self.frame):
            raise InputError(f"{self.frame.source} lists no nodes.")
        self.id_column = str(columns.find(self.frame, "id_column", options, required=True))
        self.id_codes, self.ids = self.frame.filled_text(self.id_column)
        self.graph_column = columns.find(
            self.frame, "graph_column", options, required=tables.graphs is not None
        )
        self.graph, self.graph_ids = np.zeros(len(self.frame), np.int64), pd.Index(["0"])
        if self.graph_column is not None:
            self.graph, self.graph_ids = self._read_graphs(self.graph_column, tables.graphs)
        self._keys = pd.Index(self.graph * len(self.ids) + self.id_codes)
        _refuse_duplicates(self.frame, self._keys, "node", self.id_column)
        self.order = np.argsort(self.graph, kind="stable")
        self.position = np.argsort(self.order)

    def _read_graphs(self, column: str, listed: Frame | None) -> tuple[np.ndarray, pd.Index]:
        codes, ids = self.frame.filled_text(column)
        if listed is None:
            codes, first_seen = pd.factorize(codes)
            return codes, ids[first_seen]
        key = _graph_key(listed, self._options)
        codes, ids = listed.filled_text(key)
        _refuse_duplicates(listed, pd.Index(codes), "graph", key)
        return _look_up(self.frame, column, ids[codes], "graph", listed), ids[codes]

    def graph_column_of(self, frame: Frame) -> str | None:
        """The column in which another table names the graph, if it has one."""
        column = frame.find(columns.names_of("graph_column", self._options))
        if column is not None and self.graph_column is None:
            raise InputError(
                f"{frame.source} has the graph column {column!r}, and {self.frame.source} has none."
            )
        if column is None and len(self.ids) < len(self.frame):
            raise InputError(
                f"The ids in {self.frame.source} repeat between graphs, so {frame.source} needs "
                f"the column {self.graph_column!r} too."
            )
        return column

    def rows(self, frame: Frame, column: str) -> np.ndarray:
        """The rows of the nodes that a column of another table names."""
        graph_column = self.graph_column_of(frame)
        codes = _look_up(frame, column, self.ids, "node", self.frame)
        if graph_column is None:
            return np.argsort(self.id_codes)[codes]
        graph = _look_up(frame, graph_column, self.graph_ids, "graph", self.frame)
        rows = self._keys.get_indexer(graph * len(self.ids) + codes)
        if (rows < 0).any():
            row = int(rows.argmin())
            raise frame.error(
                row,
                f"graph {self.graph_ids[graph[row]]!r} has no node {self.ids[codes[row]]!r} in "
                f"{self.frame.source}. Correct the id, or add the node.",
            )
        return rows

    def per_graph(self, values: np.ndarray, names: Sequence[str]) -> np.ndarray:
        """The one value that each graph has in its rows, of which some may be blank."""
        if values.ndim > 1:
            pairs = zip(values.T, names, strict=True)
            return np.column_stack([self.per_graph(column, [name]) for column, name in pairs])
        is_blank = pd.isna(values)
        by_graph = np.lexsort([is_blank, self.graph])
        rows = by_graph[np.unique(self.graph[by_graph], return_index=True)[1]]
        if (different := np.flatnonzero((values != values[rows][self.graph]) & ~is_blank)).size:
            raise self.frame.error(
                different[0],
                f"{format_values(names)} varies within graph "
                f"{self.graph_ids[self.graph[different[0]]]!r}, which has one label and is in one "
                f"part of the split. Choose another column with {spell('label')}, or give a table "
                f"of the graphs with {spell('graphs')}.",
            )
        return values[rows]


def _warn_if_unused(frame: Frame, unused: Sequence[str]) -> None:
    if unused:
        warn(f"{frame.source}: the columns {format_values(unused)} are not used.")


def _graph_key(graphs: Frame, options: Options) -> str:
    names = (*columns.names_of("graph_column", options), "id")
    return graphs.require(names, f"Choose one with {spell('graph_column')}.")


def _refuse_duplicates(frame: Frame, keys: pd.Index, what: str, column: str) -> None:
    if (repeated := keys.duplicated()).any():
        row = int(repeated.argmax())
        first = frame.locate(frame.cells.index[np.argmax(keys == keys[row])])
        name = frame.cells[column].iloc[row]
        raise frame.error(row, f"the {what} {name!r} is a duplicate of {first}. Remove one.")


def _look_up(frame: Frame, column: str, ids: pd.Index, what: str, home: Frame) -> np.ndarray:
    """The position in ``ids`` of each cell of a column."""
    codes, words = frame.filled_text(column)
    found = ids.get_indexer(words)
    # A column of whole numbers may have been saved as floats in only one of the tables.
    if (found < 0).any() and (whole := ids.str.replace(_POINT_ZERO, "", regex=True)).is_unique:
        found = whole.get_indexer(words.str.replace(_POINT_ZERO, "", regex=True))
    found = found[codes]
    if (found < 0).any():
        row = int(found.argmin())
        raise frame.error(
            row,
            f"the {what} {words[codes[row]]!r} is not in {home.source}. Write its id exactly as "
            f"there, or add the {what}.",
        )
    return found


def _attributes(
    numeric: dict[str, np.ndarray], tables: Tables, nodes: _Nodes, options: Options
) -> tuple[Matrix | None, tuple[str, ...]]:
    """The node table's columns of numbers, then those of the (node, feature) pairs."""
    dense = np.column_stack(list(numeric.values()))[nodes.order] if numeric else None
    known = [name for name in options.training.attributes if name.startswith(columns.PAIR_PREFIX)]
    if tables.feature_pairs is None:
        if known:
            raise InputError(
                f"The model was trained on (node, feature) pairs, and {nodes.frame.source} has no "
                f"table of them beside it. Give its path with {spell('feature_pairs')}."
            )
        return dense, tuple(numeric)
    pairs, names = _read_pairs(tables.feature_pairs, nodes, options, known)
    return pairs if dense is None else arrays.join([dense, pairs], axis=1), (*numeric, *names)


def _read_pairs(
    frame: Frame, nodes: _Nodes, options: Options, known: list[str]
) -> tuple[scipy.sparse.csr_array, list[str]]:
    advice = (
        "A table of features has the columns node, feature and optionally value. Name them in "
        f"this order with {spell('pair_columns')}."
    )
    if chosen := columns.names_of("pair_columns", options):
        if len(set(chosen)) != len(chosen) or len(chosen) not in (2, 3):
            raise InputError(f"{format_values(chosen)} are not two or three columns. {advice}")
        node, feature, *others = (frame.require([name], advice) for name in chosen)
        value = others[0] if others else None
    else:
        node = frame.require(["node", nodes.id_column, *columns.USUAL_NAMES["id_column"]], advice)
        feature, value = frame.require(["feature"], advice), frame.find(["value"])
    used = (node, feature, value, nodes.graph_column_of(frame))
    unused = [name for name in frame.columns if name not in used]
    # A column of numbers under another name is likely to hold the values.
    if value is None and not chosen and any(map(frame.is_numeric, unused)):
        raise InputError(f"{frame.source} has the columns {format_values(unused)}. {advice}")
    _warn_if_unused(frame, unused)
    if not len(frame):
        raise InputError(f"{frame.source} lists no features.")
    rows, (codes, words) = nodes.position[nodes.rows(frame, node)], frame.filled_text(feature)
    values = np.ones(len(frame)) if value is None else frame.numbers(value)
    pairs = pd.DataFrame({"pair": rows * len(words) + codes, "value": values})
    is_first = ~pairs.duplicated().to_numpy()
    distinct = dataclasses.replace(frame, cells=frame.cells[is_first])
    _refuse_duplicates(distinct, pd.Index(pairs["pair"][is_first]), "feature", feature)
    warn_if_misspelt(words, "features")
    names = known or [columns.PAIR_PREFIX + word for word in _feature_names(words)]
    index = pd.Index(names).get_indexer(columns.PAIR_PREFIX + words)
    if len(unseen := words[index < 0]):
        warn(
            f"{frame.source} has features that training did not see, which are left out: "
            f"{format_values(unseen)}."
        )
    kept = is_first & (index[codes] >= 0)
    entries = values[kept], (rows[kept], index[codes][kept])
    return scipy.sparse.csr_array(entries, shape=(len(nodes.frame), len(names))), names


def _feature_names(words: pd.Index) -> list[str]:
    """The features in order. Column numbers keep their positions, even if a few never occur."""
    if not words.str.fullmatch(r"0|[1-9][0-9]{0,17}").all():
        return sorted(words)
    numbers = sorted(map(int, words))
    return list(map(str, range(numbers[-1] + 1) if numbers[-1] < 2 * len(numbers) else numbers))


def _read_edges(frame: Frame, nodes: _Nodes, options: Options, directed: bool | None) -> RawGraphs:
    """The graphs with their edges, and with nothing on their nodes."""
    ends = [
        str(columns.find(frame, option, options, required=True))
        for option in ("source_column", "target_column")
    ]
    if ends[0] == ends[1]:
        raise InputError(f"{frame.source}: the column {ends[0]!r} cannot be both ends of an edge.")
    if not len(frame):
        warn(f"{frame.source} lists no edges.")
    senders, receivers = (nodes.rows(frame, column) for column in ends)
    _refuse_summary_row(nodes, senders, receivers)
    if (across := np.flatnonzero(nodes.graph[senders] != nodes.graph[receivers])).size:
        row = across[0]
        first, second = nodes.graph_ids[nodes.graph[[senders[row], receivers[row]]]]
        raise frame.error(row, f"this edge joins graph {first!r} to graph {second!r}. Correct it.")
    weight = columns.find(frame, "weight_column", options)
    used = [*ends, weight, nodes.graph_column_of(frame), *leaks.bookkeeping(frame)]
    if (kind := frame.find(["type"])) is not None:
        words = set(frame.text(kind)[1].str.lower())
        if words and words <= {"directed", "undirected"}:
            used, directed = [*used, kind], directed or "directed" in words
    filled = frame.columns
    others = [name for name in filled if name not in used and normalise(name) not in _EDGE_NAMES]
    attributes, labels = _read_edge_features(frame, others)
    return RawGraphs(
        source=frame.source,
        n_node=np.bincount(nodes.graph, minlength=len(nodes.graph_ids)),
        edges=nodes.position[np.column_stack([senders, receivers])],
        directed=directed,
        edge_weights=_read_weights(frame, weight, options) if weight in filled else None,
        edge_attributes=attributes,
        edge_labels=labels,
    )


def _refuse_summary_row(nodes: _Nodes, senders: np.ndarray, receivers: np.ndarray) -> None:
    last, name = len(nodes.frame) - 1, nodes.ids[nodes.id_codes[-1]]
    if (
        normalise(name).rstrip(":") in _SUMMARY_ROWS
        and last not in senders
        and last not in receivers
    ):
        problem = f"{name!r} has no edges. Remove it if it is a summary row, or else rename it."
        raise nodes.frame.error(last, problem)


def _read_weights(frame: Frame, column: str, options: Options) -> np.ndarray:
    if options.ignore_edge_weights:
        if not frame.is_numeric(column):
            return np.ones(len(frame))
        # A weight of 0 still means that there is no edge.
        return frame.numbers(column, blanks=True) != 0
    advice = f", or {IGNORE_ADVICE}"
    weights = frame.numbers(column, advice=advice)
    if (negative := np.flatnonzero(weights < 0)).size:
        problem = f"the weight {weights[negative[0]]:g} is negative. Correct it{advice}."
        raise frame.error(negative[0], problem)
    return weights


def _read_edge_features(
    frame: Frame, names: Sequence[str]
) -> tuple[np.ndarray | None, tuple[np.ndarray, ...]]:
    """The other columns that are complete. No built-in model needs them, so none is an error."""
    numeric, categorical, unused = [], [], []
    for name in names:
        cells = frame.cells[name]
        if cells.isna().any() or normalise(name).startswith("unnamed"):
            unused.append(name)
        elif np.isfinite(frame.parse(name)[0]).all():
            numeric.append(frame.numbers(name))
        elif cells.nunique() <= _MAX_EDGE_LABELS and not frame.is_numeric(name):
            codes, words = frame.text(name)
            categorical.append(np.array(words.tolist())[codes])
        else:
            unused.append(name)
    _warn_if_unused(frame, unused)
    return np.column_stack(numeric) if numeric else None, tuple(categorical)
