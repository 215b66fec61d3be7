"""Conversion from PyTorch Geometric, which is never imported."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse

from mfgnn.arguments import count
from mfgnn.errors import InputError
from mfgnn.graphs.preprocessing import NODE_TASK_ADVICE, Options
from mfgnn.graphs.raw import RawGraphs, with_edge_values
from mfgnn.graphs.readers.arrays import (
    Categorical,
    all_or_none,
    per_graph,
    read_arrays,
    stack_edge_values,
    stack_targets,
    with_categorical,
)
from mfgnn.graphs.targets import column_names, mask_unlabelled

_MASKS = {"train": "train_mask", "valid": "val_mask", "test": "test_mask"}


def read_graphs(
    graphs: Iterable[Any], labels: Any, categorical: Categorical, like: Any
) -> RawGraphs:
    """See `GraphDataset.from_pyg`."""
    items = _data_objects(graphs)
    raw = _read(items, categorical, like, node_task=False)
    if labels is None and (values := all_or_none(_field(items, "y"), "y")) is not None:
        rows = [len(np.atleast_1d(value)) for value in values]
        if max(rows) > 1 and np.array_equal(rows, raw.n_node):
            raise InputError(
                "y has a row for each node, but a data set of graphs needs one label for each "
                f"graph. {NODE_TASK_ADVICE} For several targets of a graph, give y one row."
            )
        labels = stack_targets(values)
    return dataclasses.replace(raw, targets=labels, target_names=column_names(labels))


def read_nodes(
    data: Any, labels: Any, split: int, categorical: Categorical, options: Options
) -> RawGraphs:
    """See `NodeDataset.from_pyg`."""
    items = _data_objects([data] if hasattr(data, "edge_index") and _is_single(data) else data)
    if len(items) != 1:
        raise InputError(
            f"A node task takes one Data object, not {len(items):,}. For a label on each graph, "
            "use mfgnn.GraphDataset."
        )
    raw = _read(items, categorical, options.get("like"), node_task=True)
    if labels is None:
        [labels] = _field(items, "y")
        if labels is not None and not options.get("regression"):
            labels = mask_unlabelled(np.asarray(labels))
    splits = _read_masks(items[0], count("split", split, least=0))
    return dataclasses.replace(
        raw, targets=labels, target_names=column_names(labels), splits=splits
    )


def _is_single(data: Any) -> bool:
    """Whether this is one graph. A data set forwards attributes such as ``edge_index`` too."""
    return (hasattr(data, "num_nodes") and hasattr(data, "keys")) or not np.iterable(data)


def _data_objects(graphs: Any) -> list[Any]:
    if hasattr(graphs, "to_data_list"):
        graphs = graphs.to_data_list()
    single = hasattr(graphs, "num_nodes") and hasattr(graphs, "keys")
    items: list[Any] = [graphs] if single else per_graph(graphs, "the Data objects")
    if not all(hasattr(item, "edge_index") for item in items):
        raise InputError("from_pyg takes Data objects, each with an edge_index.")
    for item in items:
        if item.edge_index is None and (hasattr(item, "adj_t") or hasattr(item, "adj")):
            raise InputError(
                "from_pyg reads edge_index, and these graphs have an adjacency matrix in its "
                "place. Leave out the transform ToSparseTensor or ToDense."
            )
    return items


def _read(items: list[Any], categorical: Categorical, like: Any, *, node_task: bool) -> RawGraphs:
    """The graphs without their labels."""
    features = all_or_none(_field(items, "x"), "x")
    pairs = [_edge_pairs(index, graph) for graph, index in enumerate(_field(items, "edge_index"))]
    counts, weights = [len(ends) for ends in pairs], _field(items, "edge_weight")
    for graph, (size, values) in enumerate(zip(counts, weights, strict=True)):
        if values is not None and size and np.size(values) != size:
            raise InputError(
                f"Graph {graph} has {size:,} edges, but {np.size(values):,} values in "
                "edge_weight. Give one weight for each edge, and attributes as edge_attr."
            )
    raw = read_arrays(
        edges=pairs,
        num_nodes=all_or_none(_field(items, "num_nodes"), "num_nodes")
        if features is None
        else None,
        features=features,
        source="The Data object" if node_task else "The list of Data",
        node_task=node_task,
    )
    raw = dataclasses.replace(raw, directed=None)
    columns = [None if values is None else np.ravel(values) for values in weights]
    if (stacked := stack_edge_values(columns, counts, raw.source)) is not None:
        raw = dataclasses.replace(raw, edge_weights=stacked[:, 0])
    raw = with_edge_values(raw, stack_edge_values(_field(items, "edge_attr"), counts, raw.source))
    return with_categorical(raw, features, categorical, like)


def _field(items: list[Any], name: str) -> list[Any]:
    return [_from_torch(getattr(item, name, None)) for item in items]


def _from_torch(value: Any) -> Any:
    """A dense tensor in NumPy, a sparse one in SciPy, and anything else as it is."""
    if hasattr(value, "to_scipy"):
        return value.to_scipy(layout="csr")
    if not hasattr(value, "detach"):
        return value
    value = value.detach().cpu()
    if "sparse" not in str(getattr(value, "layout", "")):
        return value.numpy()
    value = value.to_sparse_coo().coalesce()
    entries = value.values().numpy(), tuple(value.indices().numpy())
    return scipy.sparse.csr_array(entries, shape=tuple(value.shape))


def _edge_pairs(index: Any, graph: int) -> np.ndarray:
    index = np.asarray([] if index is None else index, None if hasattr(index, "shape") else object)
    if not index.size:
        return np.empty((0, 2), int)
    if index.ndim != 2 or len(index) != 2:
        transposed = index.shape[1:] == (2,)
        advice = (
            "Transpose it: edge_index.t()"
            if transposed
            else "Give a row of senders and a row of receivers"
        )
        raise InputError(
            f"The edge_index of graph {graph} has shape {index.shape}, not (2, edges). {advice}."
        )
    return index.T


def _read_masks(data: Any, split: int) -> dict[str, np.ndarray]:
    """The masks of one split. A 1-D mask holds for every split."""
    found = {part: _from_torch(getattr(data, name, None)) for part, name in _MASKS.items()}
    masks = {part: np.asarray(mask) for part, mask in found.items() if mask is not None}
    available = min((mask.shape[1] for mask in masks.values() if mask.ndim == 2), default=1)
    if split >= available:
        raise InputError(
            f"There is no split {split}: the masks hold {available * bool(masks)}, counted from 0."
        )
    chosen = {part: mask[:, split] if mask.ndim == 2 else mask for part, mask in masks.items()}
    # Older versions of PyTorch store masks as bytes.
    return {part: m.astype(bool) if m.dtype == np.uint8 else m for part, m in chosen.items()}
