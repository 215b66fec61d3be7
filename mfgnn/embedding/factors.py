"""The factors Z and P of a built-in network on a data set, and the features φ(Z Uᵀ)."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Int

from mfgnn.arrays import Tensor, matmul, namespace, pytree, static
from mfgnn.embedding.tiles import map_tiles, particles_per_tile
from mfgnn.errors import InputError
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.nodes import NodeDataset
from mfgnn.graphs.scaling import Values
from mfgnn.model.activations import values_and_slopes
from mfgnn.model.networks import Network, activate_on_host, activation_of, fingerprint_size
from mfgnn.model.node_embeddings import NodeEmbeddings
from mfgnn.work import evaluation_work, spend

# Up to these dimensions, products written out by hand fuse with the activation and beat a matmul:
# u·z, and the sums over the types for each entry of u.
WRITTEN_OUT_DIMENSION, FUSED_DIMENSION = 8, 4
# A sparse entry costs about as much as this many dense ones.
_SPARSE_COST = 24
# Activations in one tile on the host: a megabyte, which stays in a core's cache.
_HOST_TILE = 2**17
# Entries of Z for the examples of a node task: in one part, and in a whole embedding (2 GiB).
PART_ENTRIES, _MAX_ENTRIES = 2**22, 2**29


@pytree
class Factors:
    """Z and P in H(u) = P·φ(Z u) + γ·c, a neuron's output before its output weight.

    Nodes with equal embeddings are one *type*, and a row of Z. The input scale is part of Z, and
    the output scale γ part of P. The intercept c stays in the model.

    Attributes:
        types: Z, as types × dim. On the host, that of a network with a fingerprint may be sparse.
        pooling: P, as examples × types. In JAX it is a `Pooling`, and on the host a NumPy or a
            SciPy sparse array.
        model: A network with the φ, the a and the γ·c of the one that was embedded.
    """

    types: Any
    pooling: Any
    model: Network = static()

    def on_host(self, dtype: type = np.float64) -> "Factors":
        """The factors of an embedding in NumPy and SciPy."""
        return Factors(np.array(self.types, dtype), self.pooling.on_host(dtype), self.model)


@pytree
class DensePooling:
    """P as a matrix."""

    matrix: Float[Tensor, "examples types"]

    @property
    def num_examples(self) -> int:
        return self.matrix.shape[-2]

    def pool(self, values: Float[Array, "types columns"]) -> Float[Array, "examples columns"]:
        """P·values."""
        return matmul(self.matrix, values)

    def unpool(self, values: Float[Array, "examples columns"]) -> Float[Array, "types columns"]:
        """Pᵀ·values."""
        return matmul(values.T, self.matrix).T

    def on_host(self, dtype: type) -> np.ndarray:
        return np.asarray(self.matrix, dtype)

    def todense(self) -> Tensor:
        return self.matrix

    def as_sparse(self) -> "SparsePooling":
        """With all its entries, so that it can be traced."""
        examples, types = np.indices(self.matrix.shape).reshape(2, -1)
        return SparsePooling(examples, types, self.matrix.ravel(), *self.matrix.shape)


@pytree
class SparsePooling:
    """P in coordinate format. Padding entries have weight zero."""

    examples: Int[Tensor, " entries"]
    types: Int[Tensor, " entries"]
    weights: Float[Tensor, " entries"]
    num_examples: int = static()
    num_types: int = static()

    def pool(self, values: Float[Array, "types columns"]) -> Float[Array, "examples columns"]:
        return self._product(values, self.types, self.examples, self.num_examples)

    def unpool(self, values: Float[Array, "examples columns"]) -> Float[Array, "types columns"]:
        return self._product(values, self.examples, self.types, self.num_types)

    def on_host(self, dtype: type) -> scipy.sparse.csr_array:
        where = np.asarray(self.examples), np.asarray(self.types)
        shape = self.num_examples, self.num_types
        return scipy.sparse.csr_array((np.asarray(self.weights, dtype), where), shape)

    def todense(self) -> jax.Array:
        zeros = jnp.zeros((self.num_examples, self.num_types), jnp.float32)
        return zeros.at[self.examples, self.types].add(self.weights)

    def as_sparse(self) -> "SparsePooling":
        return self

    def _product(self, values: jax.Array, sources: Tensor, targets: Tensor, size: int) -> jax.Array:
        return jax.ops.segment_sum(values[sources] * self.weights[:, None], targets, size)


Pooling = DensePooling | SparsePooling
TraceableMatrix = Tensor | SparsePooling


def traceable(matrix: Any) -> TraceableMatrix:
    """A dense or a SciPy matrix as a pytree, in its own precision."""
    if not scipy.sparse.issparse(matrix):
        return matrix
    entries = matrix.tocoo()
    return SparsePooling(entries.row, entries.col, entries.data, *matrix.shape)


def as_matrix(matrix: TraceableMatrix, *, on_host: bool) -> Any:
    """The inverse of `traceable` on the host. In JAX, a sparse matrix becomes dense."""
    if not isinstance(matrix, SparsePooling):
        return matrix
    return matrix.on_host(np.float64) if on_host else matrix.todense()


def as_pooling(matrix: np.ndarray | scipy.sparse.sparray) -> Pooling:
    """A NumPy or sparse matrix, in whichever form multiplies faster."""
    if isinstance(matrix, np.ndarray):
        return DensePooling(matrix.astype(np.float32))
    if np.prod(matrix.shape) <= _SPARSE_COST * matrix.nnz:
        return DensePooling(matrix.astype(np.float32).toarray())
    return sparse_pooling(matrix, matrix.shape[1])


def sparse_pooling(matrix: scipy.sparse.sparray, num_types: int) -> SparsePooling:
    """A sparse matrix, with further columns of zeros up to ``num_types``."""
    entries = matrix.astype(np.float32).tocoo()
    examples, types = (index.astype(np.int32) for index in entries.coords)
    return SparsePooling(examples, types, entries.data, matrix.shape[0], num_types)


def embed_nodes(model: Network, data: Dataset) -> np.ndarray:
    """z for the nodes of each example in turn, in float32."""
    dimension = model.dimension(data.num_features) - fingerprint_size(model)
    if isinstance(data, NodeDataset) and len(data) * dimension > _MAX_ENTRIES:
        raise InputError(
            f"{len(data):,} nodes with embeddings of {dimension:,} entries are over the limit of "
            f"{4 * _MAX_ENTRIES >> 30} GiB for training. Train on some of them, as "
            "nodes[indices], or use fewer hops or features."
        )
    return np.concatenate(list(embed_parts(model, data, max(PART_ENTRIES // dimension, 1))))


def embed_parts(model: Network, data: Dataset, size: int) -> Iterator[np.ndarray]:
    """`embed_nodes` for ``size`` nodes at a time."""
    rows: Callable[[np.ndarray], np.ndarray]
    if type(model).node_embeddings is Network.node_embeddings:
        rows = _node_embeddings(model, data).rows
    else:
        rows = model.node_embeddings(data.graphs).__getitem__
    nodes = data.indices if isinstance(data, NodeDataset) else np.arange(data.num_nodes)
    for start in range(0, len(nodes), size):
        yield _rounded(model, rows(nodes[start : start + size]))


# A search, its fit and its predictions all filter the one graph of a node task, which takes far
# longer than the rows that each wants. The powers are large, so only the latest are kept.
_LATEST: weakref.WeakKeyDictionary[Dataset, NodeEmbeddings] = weakref.WeakKeyDictionary()


def _node_embeddings(model: Network, data: Dataset) -> NodeEmbeddings:
    earlier = next((x for x in _LATEST.values() if x.filters_like(model, data.graphs)), None)
    # Any other powers are freed before the new ones are computed.
    _LATEST.clear()
    embeddings = NodeEmbeddings(model, data.graphs, earlier)
    if isinstance(data, NodeDataset):
        _LATEST[data] = embeddings
    return embeddings


def _rounded(model: Network, embedded: np.ndarray) -> np.ndarray:
    """Rounds so that sums taken in another order come out equal."""
    largest = np.abs(embedded).max(axis=0)
    if not largest.max() <= np.finfo(np.float32).max:
        raise InputError(
            f"The node embeddings of {model} overflow float32. Use fewer hops, a normalised "
            "filter or a smaller input_scale."
        )
    residue = 1e-13 * largest
    embedded[np.abs(embedded) <= residue] = 0
    return embedded.astype(np.float32)


def readout_weights(model: Network, sizes: np.ndarray) -> np.ndarray:
    """Each node's weight in the readout of its graph, times the output scale."""
    weights = 1 / sizes if model.readout == "mean" else np.ones(len(sizes))
    return np.repeat(model.output_scale * weights, sizes)


def distinct_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row with each pattern of bytes, and the pattern of each row."""
    rows = np.ascontiguousarray(matrix).view(np.dtype((np.void, matrix.itemsize * matrix.shape[1])))
    return np.unique(rows.ravel(), return_index=True, return_inverse=True)[1:]


def merge_nodes(model: Network, embedded: np.ndarray, sizes: np.ndarray) -> Factors:
    """The factors on the host. The order of the types depends on no order in the data."""
    first, type_of_node = distinct_rows(embedded)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    pooling = scipy.sparse.csr_array(
        (readout_weights(model, sizes), (owners, type_of_node)), (len(sizes), len(first))
    )
    return Factors(embedded[first], pooling, model)


def stacked(first: Factors, second: Factors) -> Factors:
    """The examples of two factors on the host, one after the other."""
    vstack = scipy.sparse.vstack if scipy.sparse.issparse(first.types) else np.vstack
    pooling = list(map(scipy.sparse.csr_array, (first.pooling, second.pooling)))
    types = vstack([first.types, second.types])
    return Factors(types, scipy.sparse.block_diag(pooling, "csr"), first.model)


def features(model: Network, types: Any, hidden: Any) -> Any:
    """φ(Z Uᵀ) as types × particles, in NumPy or JAX. Swapping Z and U gives its transpose."""
    if namespace(types, hidden) is np:
        return activate_on_host(model, types @ hidden.T)
    return model.activate(inner_products(transposed(types), transposed(hidden)))


def feature_tiles(
    model: Network, types: np.ndarray, hidden: np.ndarray, *, min_size: int = 8
) -> Iterator[tuple[slice, np.ndarray]]:
    """`features` on the host, for one slice of the particles at a time."""
    for tile in _host_tiles(types, hidden, min_size):
        yield tile, features(model, types, hidden[tile])


def _host_tiles(types: np.ndarray, hidden: np.ndarray, min_size: int = 8) -> Iterator[slice]:
    """Slices of the particles whose activations fit in the cache."""
    num_types = types.shape[0]
    # The size of a sparse matrix counts its entries.
    spend(len(hidden) * evaluation_work(num_types, types.size // num_types))
    size = max(_HOST_TILE // num_types, min_size)
    for start in range(0, len(hidden), size):
        yield slice(start, min(start + size, len(hidden)))


def ridge_sum(model: Network, types: Any, coefficients: Tensor, hidden: Any) -> Any:
    """s(u) = Σ_t coefficient_t·φ(u·z_t) at each row u of ``hidden``, in NumPy or JAX.

    Coefficients with a last axis of outputs give s that axis too.
    """
    if namespace(types, coefficients, hidden) is jnp:
        return map_tiles(
            lambda tile: matmul(features(model, tile, jnp.asarray(types)), coefficients),
            jnp.asarray(hidden),
            particles_per_tile(len(types)),
        )
    sums = np.empty((len(hidden), *coefficients.shape[1:]), np.result_type(coefficients, hidden))
    for tile, values in feature_tiles(model, types, hidden):
        sums[tile] = (coefficients.T @ values).T
    return sums


def ridge_sum_and_gradient(
    model: Network,
    types: Any,
    coefficients: Tensor,
    hidden: Any,
    outer_slope: Callable[[Tensor], Tensor] = lambda sums: sums**0,
) -> tuple[Any, Any]:
    """`ridge_sum`, and the gradient in u of a function of s whose slope is given; by default s."""
    if namespace(types, coefficients, hidden) is jnp:
        sums, pullback = jax.vjp(lambda at: ridge_sum(model, types, coefficients, at), hidden)
        return sums, pullback(outer_slope(sums).astype(sums.dtype))[0]
    sums = np.empty((len(hidden), *coefficients.shape[1:]), hidden.dtype)
    gradient, is_scalar = np.empty_like(hidden), coefficients.ndim == 1
    weighted = coefficients[:, None] * types if is_scalar else types
    for tile in _host_tiles(types, hidden):
        values, slopes = values_and_slopes(activation_of(model), types @ hidden[tile].T)
        sums[tile] = (coefficients.T @ values).T
        slopes = slopes if is_scalar else slopes * (coefficients @ outer_slope(sums[tile]).T)
        gradient[tile] = slopes.T @ weighted
    return sums, outer_slope(sums)[:, None] * gradient if is_scalar else gradient


def inner_products(
    left: Float[Tensor, "dim rows"], right: Float[Tensor, "dim columns"]
) -> Float[Array, "rows columns"]:
    """leftᵀ·right."""
    if len(left) > WRITTEN_OUT_DIMENSION:
        return matmul(transposed(left), right)
    first, *rest = (column[:, None] * row for column, row in zip(left, right, strict=True))
    return sum(rest, first)


def transposed(array: Values) -> Values:
    """A real copy: a transpose that the compiler folds into a matmul halves its speed on a CPU."""
    if array.ndim == 1 or 1 in array.shape:
        return array.T
    return jax.lax.optimization_barrier(jax.lax.optimization_barrier(array).T)
