"""Graph filters G. To add one, subclass `Filter` and give it a name in `FILTERS`."""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike

from mfgnn.arguments import choose, hashable
from mfgnn.arrays import Tensor, map_in_threads, namespace
from mfgnn.errors import InputError
from mfgnn.graphs import batches
from mfgnn.graphs.scaling import Values
from mfgnn.model.message_passing import aggregate

if TYPE_CHECKING:
    from mfgnn.model.networks import Network

Entries: TypeAlias = tuple[ArrayLike, ArrayLike]

# The chance that the walk of PageRank returns to its start, as in Gasteiger et al. (2019). At this
# value, so many steps of Chebyshev's iteration leave an error of 3e-5.
_TELEPORT, _PAGERANK_STEPS = 0.1, 24
_THREAD_ROWS = 2**15


class NormLimit(NamedTuple):
    """An upper limit on a norm of G, and the statistics of the data that it depends on."""

    value: float
    depends_on: tuple[str, ...] = ()


class Degrees(NamedTuple):
    """The range of the degrees d̃ in A + I, which add up the weights of the edges."""

    smallest: float
    largest: float
    smallest_in_a: float
    """A lower limit on the degree in A of a node that has an edge."""


class Filter(abc.ABC):
    """The base class of graph filters G: matrices with the sparsity of A + I, set by the degrees.

    To write your own, subclass it as a frozen dataclass with `entries`, and give an instance to
    `GCN` or `MPGNN`. Under a box prior, the bounds then take its row sums from the data.

    Examples:
        The lazy random walk (I + D⁻¹A)/2:

        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True)
        ... class LazyWalk(mf.Filter):
        ...     def entries(self, degree, senders, receivers):
        ...         return 0.5 / degree[receivers], 1 - 0.5 * (degree > 0)
        >>> data = mf.CorePeriphery().sample(jax.random.key(0), 4)
        >>> mf.GCN(filter=LazyWalk()).node_embeddings(data.graphs).shape
        (64, 3)
    """

    @abc.abstractmethod
    def entries(self, degree: Tensor, senders: Tensor, receivers: Tensor) -> Entries:
        """Computes the entries of G. Use operators and indexing only: they suit NumPy and JAX.

        Args:
            degree: Each node's degree in A, without a self-loop: the sum of its edges' weights.
            senders: The first node of each edge. Every edge is listed in both directions.
            receivers: The second node of each edge.

        Returns:
            G[receiver, sender] for each edge, and the diagonal of G. The first is then multiplied
            by the weight of the edge.
        """

    def _product(self, multiply: Callable[[Values], Values], values: Values) -> Values:
        """G·values, given products with the matrix of `entries`."""
        return multiply(values)

    def _max_row_sum(self, degrees: Degrees) -> NormLimit:
        """A limit on ‖G‖_∞ for every graph whose degrees d̃ in A + I lie in this range."""
        return NormLimit(math.inf)

    def _mean_row_sum(self, degrees: Degrees) -> NormLimit:
        """A number g with 1ᵀ|G|ᵏ1/N ≤ gᵏ for every k, such as the spectral norm of |G|."""
        return self._max_row_sum(degrees)


class Symmetric(Filter):
    """D̃^-½ Ã D̃^-½, with Ã = A + I (Kipf and Welling, 2017)."""

    def entries(self, degree: Tensor, senders: Tensor, receivers: Tensor) -> Entries:
        looped = degree + 1
        return (looped[senders] * looped[receivers]) ** -0.5, 1 / looped

    def _max_row_sum(self, degrees: Degrees) -> NormLimit:
        return NormLimit(
            math.sqrt(degrees.largest / degrees.smallest), ("min_degree", "max_degree")
        )

    def _mean_row_sum(self, degrees: Degrees) -> NormLimit:
        # A normalised adjacency matrix has spectral norm 1, whatever the degrees.
        return NormLimit(1.0)


class PersonalisedPageRank(Symmetric):
    """t·(I − (1 − t)·S)⁻¹ for the symmetric filter S (Gasteiger, Bojchevski and Günnemann, 2019).

    Its `entries` are those of S. It reaches a whole component, and a power of it adds little.
    """

    def _product(self, multiply: Callable[[Values], Values], values: Values) -> Values:
        """Chebyshev's iteration: a fixed polynomial in S, so it is linear and can be traced."""
        radius, weight = 1 - _TELEPORT, 2.0
        before, result = 0 * values, (source := _TELEPORT * values)
        for _ in range(_PAGERANK_STEPS - 1):
            weight = 1 / (1 - weight * radius**2 / 4)
            step = weight * radius * multiply(result) + weight * source
            before, result = result, step + (1 - weight) * before
        return result


class RandomWalk(Filter):
    """D̃⁻¹ Ã: the mean over a node and its neighbours."""

    def entries(self, degree: Tensor, senders: Tensor, receivers: Tensor) -> Entries:
        return 1 / (degree[receivers] + 1), 1 / (degree + 1)

    def _max_row_sum(self, degrees: Degrees) -> NormLimit:
        return NormLimit(1.0)


class Sum(Filter):
    """Ã: the sum over a node and its neighbours."""

    def entries(self, degree: Tensor, senders: Tensor, receivers: Tensor) -> Entries:
        ones = degree**0
        return ones[senders], ones

    def _max_row_sum(self, degrees: Degrees) -> NormLimit:
        return NormLimit(float(degrees.largest), ("max_degree",))


class Laplacian(Filter):
    """I − D^-½ A D^-½. An isolated node keeps its own features."""

    def entries(self, degree: Tensor, senders: Tensor, receivers: Tensor) -> Entries:
        return -((degree[senders] * degree[receivers]) ** -0.5), degree**0

    def _max_row_sum(self, degrees: Degrees) -> NormLimit:
        ratio = (degrees.largest - 1) / degrees.smallest_in_a
        return NormLimit(1 + math.sqrt(ratio), ("min_degree", "max_degree"))

    def _mean_row_sum(self, degrees: Degrees) -> NormLimit:
        return NormLimit(2.0)


FILTERS: dict[str, Filter] = {
    "sym": Symmetric(),
    "rw": RandomWalk(),
    "sum": Sum(),
    "laplacian": Laplacian(),
    "ppr": PersonalisedPageRank(),
}


def checked_filter(given: object) -> str | Filter:
    """The name of a built-in filter, or a user's own."""
    if isinstance(given, Filter):
        return hashable("filter", given)
    if callable(given):
        raise InputError(
            f"A filter of your own is an instance of a subclass of Filter, not {given}."
        )
    return choose("filter", given, FILTERS)


def filter_of(model: "Network") -> Filter:
    return FILTERS[model.filter] if isinstance(model.filter, str) else model.filter


def is_local(graph_filter: Filter) -> bool:
    """Whether G is its `filter_matrix`."""
    return type(graph_filter)._product is Filter._product


def host_product(
    graph_filter: Filter, matrix: scipy.sparse.csr_array
) -> Callable[[np.ndarray], np.ndarray]:
    """Multiplies by G, given its `filter_matrix`."""
    return functools.partial(graph_filter._product, functools.partial(_threaded_product, matrix))


def _threaded_product(matrix: scipy.sparse.csr_array, values: np.ndarray) -> np.ndarray:
    """SciPy's product takes one core, which mostly waits for memory."""
    if matrix.shape[0] <= _THREAD_ROWS:
        return matrix @ values
    values, product = np.ascontiguousarray(values), np.empty(values.shape)
    parts = [slice(start, start + _THREAD_ROWS) for start in range(0, len(values), _THREAD_ROWS)]
    for rows, part in zip(parts, map_in_threads(lambda x: matrix[x] @ values, parts), strict=True):
        product[rows] = part
    return product


def filter_matrix(graph_filter: Filter, graphs: jraph.GraphsTuple) -> scipy.sparse.csr_array:
    """`Filter.entries` for all graphs as one block-diagonal float64 matrix, on the host."""
    size, ends = int(np.sum(graphs.n_node)), (graphs.receivers, graphs.senders)
    on_edges, diagonal = _entries(graph_filter, batches.degrees(graphs), graphs)
    if not (np.isfinite(on_edges).all() and np.isfinite(diagonal).all()):
        raise InputError(f"The filter {graph_filter} is not finite. Does it allow isolated nodes?")
    matrix = scipy.sparse.csr_array((on_edges, ends), (size, size))
    return matrix + scipy.sparse.diags_array(diagonal)


def propagate(graph_filter: Filter, graphs: jraph.GraphsTuple, features: jax.Array) -> jax.Array:
    """G·features by message passing on a jraph batch; it can be traced."""
    degree = aggregate(jnp.ones(len(features), features.dtype), graphs)
    on_edges, diagonal = _entries(graph_filter, degree, graphs)
    weighted = graphs._replace(edges={batches.WEIGHTS: on_edges})
    return graph_filter._product(lambda x: aggregate(x, weighted) + diagonal[:, None] * x, features)


def filter_powers(
    multiply: Callable[[Values], Values], known: dict[int, Values], hops: Sequence[int]
) -> dict[int, Values]:
    """Gᵏ·values for each of these k, from those for k = 0 and perhaps others."""
    found: dict[int, Values] = {}
    for hop in sorted(hops):
        start = max(power for power in known | found if power <= hop)
        found[hop] = (known | found)[start]
        for _ in range(start, hop):
            found[hop] = multiply(found[hop])
    return found


def row_sum_limit(graph_filter: Filter, degrees: Degrees, *, pooled: bool) -> NormLimit:
    """The limit on the mean or the largest absolute row sum, for this range of d̃."""
    return (graph_filter._mean_row_sum if pooled else graph_filter._max_row_sum)(degrees)


def _entries(
    graph_filter: Filter, degree: Tensor, graphs: jraph.GraphsTuple
) -> tuple[Tensor, Tensor]:
    """`Filter.entries` times the weights, with a constant spread over all edges or nodes."""
    entries = graph_filter.entries(degree, graphs.senders, graphs.receivers)
    numpy, shapes = namespace(degree), (graphs.senders.shape, degree.shape)
    try:
        on_edges, diagonal = (
            numpy.broadcast_to(numpy.asarray(values, degree.dtype), shape)
            for values, shape in zip(entries, shapes, strict=True)
        )
    except (TypeError, ValueError):
        raise InputError(
            f"The entries of {graph_filter} must be one value for each edge, and one for each node."
        ) from None
    # Padding edges are self-loops, or of weight 0. Their node's degree of 0 may give NaN.
    if (weights := batches.edge_weights(graphs)) is None:
        return numpy.where(graphs.senders != graphs.receivers, on_edges, 0), diagonal
    return numpy.where(weights > 0, on_edges, 0) * weights, diagonal
