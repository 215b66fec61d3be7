"""Chooses the form in which a model is evaluated on a data set, and builds it once."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import scipy.sparse

from mfgnn.arrays import Tensor, Tree, next_power_of_two, to_host
from mfgnn.embedding.base import Embedding
from mfgnn.embedding.batches import Batches, Packing, jraph_batches, node_batches, pack, pack_evenly
from mfgnn.embedding.colours import Colours, embed_colours, with_pooling
from mfgnn.embedding.factors import (
    PART_ENTRIES,
    Factors,
    Pooling,
    as_pooling,
    embed_nodes,
    embed_parts,
    merge_nodes,
    sparse_pooling,
)
from mfgnn.embedding.feature_map import FeatureMap
from mfgnn.embedding.fingerprints import WithFingerprints, joined
from mfgnn.embedding.minibatches import windows
from mfgnn.embedding.neurons import JraphBatch, node_batch
from mfgnn.embedding.tiles import tile_sizes
from mfgnn.errors import InputError
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.batches import Matrix
from mfgnn.graphs.nodes import NodeDataset
from mfgnn.model.fingerprints import fingerprint_matrix
from mfgnn.model.networks import (
    NODES_HAVE_NO_FINGERPRINT,
    Network,
    canonical_network,
    fingerprint_weight,
    without_fingerprint,
)
from mfgnn.model.neuron import Model
from mfgnn.model.standardisation import scaled_features

# Two passes over a type cost about as much as one pass over this many nodes. Without the batches,
# the force on distinct nodes takes 1.4 to 2.4 times as long.
_TWO_PASSES = 1.6
_STORED_GRAPH_FIELDS = ("nodes", "senders", "receivers", "n_node", "n_edge")

_CACHE: weakref.WeakKeyDictionary[Dataset, dict[tuple[Model, bool], Embedding]]
_CACHE = weakref.WeakKeyDictionary()


def embed(model: Model, data: Dataset, *, minibatches: bool = False) -> Embedding:
    """The fastest exact embedding. It is kept for as long as the data set lives.

    Args:
        model: The neuron.
        data: The examples.
        minibatches: Whether to favour `Embedding.select` over passes through all the graphs.
    """
    cache = _CACHE.setdefault(data, {})
    if (model, minibatches) not in cache:
        # Under a user's jit the arrays must still be concrete, or the cache would leak tracers.
        with jax.ensure_compile_time_eval():
            # A user's neuron passes through the whole graph of a node task in any case.
            is_divisible = not isinstance(data, NodeDataset)
            if isinstance(model, Network):
                is_divisible = not model.fingerprint
            build = windows if minibatches and is_divisible else _full_batch
            cache[model, minibatches] = build(model, data)
    return cache[model, minibatches]


def embed_in_parts(model: Model, data: Dataset, size: int | None = None) -> Iterator[Embedding]:
    """Embeddings of the examples in turn, so that Z is never whole for a large node task.

    The parts share one shape, so the last may end with examples that are not in the data. Their
    ``size`` by default suits the passes of particles.
    """
    if not (isinstance(model, Network) and isinstance(data, NodeDataset)):
        yield embed(model, data)
        return
    dimension = model.dimension(data.num_features)
    size = min(size or tile_sizes().part_nodes, max(PART_ENTRIES // dimension, 1))
    if len(data) <= 4 * size:
        yield embed(model, data)
        return
    pooling = jax.device_put(as_pooling(model.output_scale * scipy.sparse.eye_array(size)))
    # Several parts are filtered at once, which saves passes through the sparse matrix.
    for rows in embed_parts(model, data, size * max(PART_ENTRIES // (size * dimension), 1)):
        padded = np.pad(rows, ((0, -len(rows) % size), (0, 0)))
        for part in np.split(padded, len(padded) // size):
            yield FeatureMap(jax.device_put(part.T), pooling, canonical_network(model))


def from_factors(factors: Factors) -> Embedding:
    """The embedding with these factors, which are on the host."""
    types, pooling = factors.types.T.astype(np.float32), as_pooling(factors.pooling)
    return jax.device_put(FeatureMap(types, pooling, canonical_network(factors.model)))


def with_types(factors: Factors, types: jax.Array) -> Embedding:
    """The embedding with the P of factors on the device, and another Z. It can be traced."""
    return FeatureMap(types.T, factors.pooling, factors.model)


def encode_embedding(embedding: Embedding) -> dict[str, np.ndarray]:
    """An embedding's examples as arrays for a file: Z and a sparse P, or padded jraph batches."""
    if (factors := embedding.factors()) is not None:
        factors = factors.on_host(np.float32)
        return {"types": factors.types, **_encode_pooling(factors.pooling)}
    if isinstance(embedding, Colours):
        pooling = _encode_pooling(embedding.pooling.on_host(np.float32))
        return encode_embedding(embedding.quotient) | pooling
    batch = embedding.batches if isinstance(embedding, Batches) else embedding
    assert isinstance(batch, JraphBatch)
    arrays = {name: getattr(batch.graphs, name) for name in _STORED_GRAPH_FIELDS}
    arrays |= {f"edge {name}": values for name, values in (batch.graphs.edges or {}).items()}
    if isinstance(embedding, Batches):
        return to_host(arrays | {"examples": embedding.examples})
    return to_host(arrays | {"selected nodes": batch.selected})


def decode_embedding(model: Model, arrays: Mapping[str, np.ndarray], size: int) -> Embedding:
    """The inverse of `encode_embedding`, for ``size`` examples."""
    if isinstance(model, Network):
        pooling = _decode_pooling(arrays, size, len(arrays["types"]))
        return from_factors(Factors(arrays["types"], pooling, model))
    fields = {name: jnp.asarray(arrays[name]) for name in _STORED_GRAPH_FIELDS}
    names = (name for name in arrays if name.startswith("edge "))
    edges = {name.removeprefix("edge "): jnp.asarray(arrays[name]) for name in names}
    graphs = jraph.GraphsTuple(edges=edges or None, globals=None, **fields)
    if "selected nodes" in arrays:
        batch = JraphBatch(graphs, model, jnp.asarray(arrays["selected nodes"]))
        if "rows" in arrays:
            return with_pooling(batch, _decode_pooling(arrays, size, batch.num_examples))
        return batch.with_table()
    return Batches(JraphBatch(graphs, model).with_table(), jnp.asarray(arrays["examples"]), size)


def _encode_pooling(matrix: Matrix) -> dict[str, np.ndarray]:
    entries = scipy.sparse.coo_array(matrix)
    return {"rows": entries.row, "columns": entries.col, "weights": entries.data}


def _decode_pooling(arrays: Mapping[str, np.ndarray], *shape: int) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((arrays["weights"], (arrays["rows"], arrays["columns"])), shape)


def count_types(model: Network, data: Dataset) -> int:
    """The number of distinct node embeddings."""
    return host_factors(model, data).types.shape[0]


def embed_stacked(model: Model, samples: Sequence[Dataset]) -> Embedding:
    """Data sets of equal length as one embedding with a leading axis, to be vmapped over.

    They are padded to a power of two, so that fresh samples share a few compilations.
    """
    if isinstance(model, Network) and model.fingerprint:
        nodes = embed_stacked(without_fingerprint(model), samples)
        size = model.fingerprint.size
        each = [sparse_pooling(fingerprints_of(model, data), size) for data in samples]
        colours = _stack_padded(each, next_power_of_two)
        return _with_fingerprints(model, samples[0], nodes, colours, (len(samples), 1))
    if isinstance(model, Network):
        merged, model = [host_factors(model, data) for data in samples], canonical_network(model)
        size = next_power_of_two(max(len(factors.types) for factors in merged))
        parts = [FeatureMap(x.types.T, sparse_pooling(x.pooling, size), model) for x in merged]
        return _stack_padded(parts, next_power_of_two)
    if node_tasks := [data for data in samples if isinstance(data, NodeDataset)]:
        return stack([node_batch(model, data) for data in node_tasks])
    packing = Packing(np.zeros(len(samples[0]), int), np.arange(len(samples[0])))
    capacity = (
        next_power_of_two(max(data.num_nodes for data in samples) + 1),
        next_power_of_two(max(len(data.graphs.senders) for data in samples) + 1),
    )
    return stack([jraph_batches(model, x.graphs, packing, capacity=capacity) for x in samples])


def stack(embeddings: Sequence[Embedding], rank: int = 0) -> Embedding:
    """Embeddings of one structure along a leading axis. Skeletons are padded to ``rank`` types."""
    return _stack_padded(embeddings, lambda longest: max(longest, rank))


def _stack_padded(embeddings: Sequence[Tree], length: Callable[[int], int]) -> Tree:
    """Pads the last axis of each leaf with zeros, to the ``length`` of the longest."""

    def stacked(*arrays: Tensor) -> jax.Array:
        size = length(max(array.shape[-1] for array in arrays))
        table = np.zeros((len(arrays), *arrays[0].shape[:-1], size), arrays[0].dtype)
        for row, array in zip(table, arrays, strict=True):
            row[..., : array.shape[-1]] = array
        return jax.device_put(table)

    return jax.tree.map(stacked, *embeddings)


def _full_batch(model: Model, data: Dataset) -> Embedding:
    sizes, capacity = data.example_sizes, tile_sizes().batch_nodes
    if not isinstance(model, Network):
        if model.depth is not None and (coloured := embed_colours(model, data)):
            return coloured
        if isinstance(data, NodeDataset):
            return node_batch(model, data).with_table()
        return _with_tables(jraph_batches(model, data.graphs, pack_evenly(sizes, 2 * capacity)))
    if model.fingerprint:
        colours = as_pooling(fingerprints_of(model, data))
        nodes = _full_batch(without_fingerprint(model), data)
        return _with_fingerprints(model, data, nodes, jax.device_put(colours))
    embedded = embed_nodes(model, data)
    merged = merge_nodes(model, embedded, sizes)
    num_types = len(merged.types)
    if num_types > 4 * capacity and _TWO_PASSES * num_types > len(embedded):
        batches = node_batches(model, embedded, sizes, pack(sizes, capacity))
        if batches.cost < _TWO_PASSES * num_types:
            return batches
    return from_factors(merged)


def _with_tables(batches: Batches) -> Batches:
    assert isinstance(batches.batches, JraphBatch)
    return dataclasses.replace(batches, batches=batches.batches.with_table())


def host_factors(model: Network, data: Dataset) -> Factors:
    """Z and a sparse P on the host. Unlike `embed`, it keeps nothing."""
    nodes = merge_nodes(model, embed_nodes(model, data), data.example_sizes)
    if not model.fingerprint:
        return nodes
    weight = model.output_scale * model.fingerprint.weight
    return joined(nodes, fingerprints_of(model, data).astype(np.float32), weight, model)


def fingerprints_of(model: Network, data: Dataset) -> scipy.sparse.csr_array:
    if isinstance(data, NodeDataset):
        raise InputError(NODES_HAVE_NO_FINGERPRINT)
    assert model.fingerprint is not None
    features = scaled_features(model.feature_scaling, data.graphs.nodes)
    return fingerprint_matrix(model.fingerprint, data.graphs._replace(nodes=features))


def _with_fingerprints(
    model: Network, data: Dataset, nodes: Embedding, colours: Pooling, shape: tuple[int, ...] = (1,)
) -> Embedding:
    weight = np.full(shape, model.output_scale * fingerprint_weight(model), np.float32)
    start = without_fingerprint(model).dimension(data.num_features)
    return WithFingerprints(nodes, colours, jax.device_put(weight), canonical_network(model), start)
