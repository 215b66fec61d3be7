"""Conversion from PyTorch Geometric, which is never imported."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse

from mfgnn.arguments import count
from mfgnn.errors import InputError
from mfgnn.graphs.preprocessing import NODE_TASK_ADVICE, Options, schema_of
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
from mfgnn.graphs.readers.conventions import IGNORE_INDEX, mask_unlabelled, read_split
from mfgnn.graphs.schema import Schema
from mfgnn.graphs.targets import column_names

# The samplers of PyTorch that draw from a whole data set, or from their ``indices`` in it.
_SAMPLERS = ("SequentialSampler", "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")


def read_graphs(
    graphs: Iterable[Any], labels: Any, categorical: Categorical, options: Options
) -> RawGraphs:
    """See `GraphDataset.from_pyg`."""
    items, schema = data_objects(graphs), _schema(options)
    raw = _read(items, categorical, schema, node_task=False)
    if labels is None and (values := all_or_none(_field(items, "y"), "y")) is not None:
        rows = [len(np.atleast_1d(value)) for value in values]
        if max(rows) > 1 and np.array_equal(rows, raw.n_node):
            raise InputError(
                "y has a row for each node, but a data set of graphs needs one label for each "
                f"graph. {NODE_TASK_ADVICE} For several targets of a graph, give y one row."
            )
        labels = stack_targets(values)
        if (array := np.asarray(labels)).dtype.kind in "if" and not options.get("regression"):
            labels = mask_unlabelled(array, schema, (IGNORE_INDEX,))
    return dataclasses.replace(raw, targets=_from_torch(labels), target_names=column_names(labels))


def read_nodes(
    data: Any, labels: Any, split: int, categorical: Categorical, options: Options
) -> RawGraphs:
    """See `NodeDataset.from_pyg`."""
    items = data_objects([data] if hasattr(data, "edge_index") and _is_single(data) else data)
    if len(items) != 1:
        raise InputError(
            f"A node task takes one Data object, not {len(items):,}. For a label on each graph, "
            "use mfgnn.GraphDataset."
        )
    schema = _schema(options)
    raw = _read(items, categorical, schema, node_task=True)
    if labels is None:
        [labels] = _field(items, "y")
        if labels is not None and not options.get("regression"):
            labels = mask_unlabelled(np.asarray(labels), schema)
    splits = read_split(
        lambda name: _field(items, name)[0],
        raw.num_examples,
        count("split", split, least=0),
        raw.source,
        node_axis=0,
    )
    return dataclasses.replace(
        raw, targets=_from_torch(labels), target_names=column_names(labels), splits=splits
    )


def _schema(options: Options) -> Schema | None:
    return None if (like := options.get("like")) is None else schema_of(like)


def _is_single(data: Any) -> bool:
    """Whether this is one graph. A data set forwards attributes such as ``edge_index`` too."""
    return (hasattr(data, "num_nodes") and hasattr(data, "keys")) or not np.iterable(data)


def data_objects(graphs: Any) -> list[Any]:
    """The single graphs in a graph, a batch, a list of those, a data set or a loader."""
    sampler = getattr(graphs, "sampler", None)
    if type(sampler).__name__ in _SAMPLERS and graphs.batch_size:
        # Iterating would shuffle the graphs against their labels, and may drop the last batch.
        indices = getattr(sampler, "indices", range(len(graphs.dataset)))
        graphs = [graphs.dataset[int(index)] for index in indices]
    if hasattr(graphs, "to_data_list") or (
        hasattr(graphs, "num_nodes") and hasattr(graphs, "keys")
    ):
        graphs = [graphs]
    items = [
        item
        for batch in per_graph(graphs, "the Data objects")
        for item in (batch.to_data_list() if hasattr(batch, "to_data_list") else [batch])
    ]
    if not all(hasattr(item, "edge_index") for item in items):
        raise InputError("from_pyg takes Data objects, each with an edge_index.")
    for item in items:
        if item.edge_index is None and (hasattr(item, "adj_t") or hasattr(item, "adj")):
            raise InputError(
                "from_pyg reads edge_index, and these graphs have an adjacency matrix in its "
                "place. Leave out the transform ToSparseTensor or ToDense."
            )
    return items


def _read(
    items: list[Any], categorical: Categorical, schema: Schema | None, *, node_task: bool
) -> RawGraphs:
    """The graphs without their labels."""
    features = all_or_none(_field(items, "x"), "x")
    pairs = [_edge_pairs(index, graph) for graph, index in enumerate(_field(items, "edge_index"))]
    raw = read_arrays(
        edges=pairs,
        num_nodes=all_or_none(_field(items, "num_nodes"), "num_nodes")
        if features is None
        else None,
        features=features,
        source="The Data object" if node_task else "The list of Data",
        node_task=node_task,
    )
    counts = [len(ends) for ends in pairs]
    raw = dataclasses.replace(raw, directed=None, edge_weights=_weights(items, counts, raw))
    raw = with_edge_values(raw, stack_edge_values(_field(items, "edge_attr"), counts, raw.source))
    return with_categorical(raw, features, categorical, schema)


def _weights(items: list[Any], counts: list[int], raw: RawGraphs) -> np.ndarray | None:
    """``edge_weight``, or else ``weight``, which is what PyG's ``from_networkx`` calls it."""
    for name in ("edge_weight", "weight"):
        weights = [None if each is None else np.ravel(each) for each in _field(items, name)]
        sizes = {g: len(each) for g, each in enumerate(weights) if each is not None and counts[g]}
        wrong = next((graph for graph, size in sizes.items() if size != counts[graph]), None)
        # A weight of another size is that of the nodes, or of the graph.
        if not sizes or (name == "weight" and wrong is not None):
            continue
        if wrong is not None:
            raise InputError(
                f"Graph {wrong} has {counts[wrong]:,} edges, but {sizes[wrong]:,} values in "
                "edge_weight. Give one weight for each edge, and attributes as edge_attr."
            )
        if name == "weight" and all(size == raw.n_node[graph] for graph, size in sizes.items()):
            raise InputError(
                f"{raw.source} has as many edges as nodes, so its weight may belong to either. "
                "Rename it to edge_weight or node_weight."
            )
        with_edges = [each if size else None for each, size in zip(weights, counts, strict=True)]
        return np.asarray(stack_edge_values(with_edges, counts, raw.source))[:, 0]
    return None


def _field(items: list[Any], name: str) -> list[Any]:
    return [_from_torch(getattr(item, name, None)) for item in items]


def _from_torch(value: Any) -> Any:
    """A dense tensor in NumPy, a sparse one in SciPy, and anything else as it is."""
    if hasattr(value, "to_scipy"):
        return value.to_scipy(layout="csr")
    if not hasattr(value, "detach"):
        return value
    value = value.detach().cpu()
    # NumPy has no bfloat16 and no floats of one byte.
    if re.search("float(8|16)", str(getattr(value, "dtype", ""))):
        value = value.float()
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
