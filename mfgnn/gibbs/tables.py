"""The matrix pool φ(u·z) between the graphs and a rule's points, in float64 on the host."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import scipy.sparse

from mfgnn.embedding.base import Embedding, is_traced
from mfgnn.embedding.batches import Batches
from mfgnn.embedding.node_types import NodeTypes
from mfgnn.embedding.pooling import DensePooling, SparsePooling
from mfgnn.errors import InputError
from mfgnn.gibbs.family import Family, Masses
from mfgnn.gibbs.rules import thin
from mfgnn.measure.base import Covariance

# Entries of a table that stay in memory (1 GB). The others are computed again at each use.
_KEPT = 2**27
# Newton's matrix may be approximate, and is summed over a table of about this many entries.
_SKETCHED = 2**23
_LEAST_SKETCHED_POINTS = 2048


class Table(Protocol):
    """H(u, X) = pool φ(u·z) as an operator. Leading axes of its arguments are carried along."""

    def field(self, coefficients: Any) -> Any:
        """Σ_i coefficient_i·H(u, X_i) at each point."""

    def total(self, weights: Any) -> Any:
        """Σ_u weight_u·H(u, X_i) for each graph."""

    def sketch(self, masses: Masses) -> tuple["Table", Masses]:
        """Few enough points, with nearly the same covariance, for many products with it."""


def as_node_types(embedding: Embedding) -> NodeTypes:
    """Any kernel of a built-in network as one list of types and one pooling matrix."""
    if isinstance(embedding, NodeTypes):
        return embedding
    if not (isinstance(embedding, Batches) and isinstance(embedding.parts, NodeTypes)):
        raise InputError("A Gibbs measure needs the graphs, or the embedding of a new Problem.")
    parts = embedding.parts
    assert isinstance(parts.pooling, SparsePooling)
    leaves: Any = parts.points, embedding.slots, parts.pooling.graphs, parts.pooling.types
    leaves = leaves if is_traced(leaves) else jax.tree.map(np.asarray, leaves)
    points, slots, places, types = leaves
    batch = np.arange(len(slots))[:, None]
    pooling = SparsePooling(
        slots[batch, places].ravel(),
        (batch * parts.width + types).ravel(),
        parts.pooling.weights.ravel(),
        embedding.num_graphs,
        embedding.cost,
    )
    return NodeTypes(points.transpose(1, 0, 2).reshape(-1, embedding.cost), pooling, parts.model)


class Kernel(NamedTuple):
    """Z (types × dim) and P (graphs × types, dense or sparse) in float64."""

    types: np.ndarray
    pooling: Any

    @classmethod
    def of(cls, embedding: Embedding) -> "Kernel":
        nodes = as_node_types(embedding)
        types, pooling = np.asarray(nodes.points, np.float64).T.copy(), nodes.pooling
        if isinstance(pooling, DensePooling):
            return cls(types, np.asarray(pooling.matrix, np.float64))
        where = np.asarray(pooling.graphs), np.asarray(pooling.types)
        entries = np.asarray(pooling.weights, np.float64)
        return cls(types, scipy.sparse.csr_array((entries, where), (nodes.num_graphs, len(types))))


class HostTable:
    """A `Table` that keeps a row for each graph or for each type, whichever are fewer."""

    def __init__(
        self, family: Family, kernel: Kernel, inner: np.ndarray, *, keep: bool = True
    ) -> None:
        self.family, self.kernel, self.inner = family, kernel, inner
        self._by_graph = kernel.pooling.shape[0] < len(kernel.types)
        rows = min(kernel.pooling.shape)
        self._kept = self._columns(inner[: _KEPT // rows if keep else 0])

    def field(self, coefficients: np.ndarray) -> np.ndarray:
        on_types = coefficients @ self.kernel.pooling
        parts = [(coefficients if self._by_graph else on_types) @ self._kept.T]
        return np.concatenate(parts + [on_types @ tile for _, tile in self._others()], axis=-1)

    def total(self, weights: np.ndarray) -> np.ndarray:
        kept = weights[..., : len(self._kept)] @ self._kept
        if self._by_graph and len(self._kept) == len(self.inner):
            return kept
        on_types = np.zeros((*weights.shape[:-1], len(self.kernel.types)))
        for part, tile in self._others():
            on_types += weights[..., len(self._kept) :][..., part] @ tile.T
        if self._by_graph:
            return kept + on_types @ self.kernel.pooling.T
        return (kept + on_types) @ self.kernel.pooling.T

    def squares(self, weights: np.ndarray) -> np.ndarray:
        """Σ_u weight_u·H(u, X_i)² for each graph."""
        pooling = self.kernel.pooling
        total = np.zeros(pooling.shape[0])
        size = max(_SKETCHED // 8 // len(total), 8)
        for start in range(0, len(self.inner), size):
            chosen = np.arange(start, min(start + size, len(self.inner)))
            columns = self._take(chosen).T
            total += np.square(columns if self._by_graph else pooling @ columns) @ weights[chosen]
        return total

    def sketch(self, masses: Masses) -> tuple["HostTable", Masses]:
        size = max(_SKETCHED // self._kept.shape[1], _LEAST_SKETCHED_POINTS)
        if len(self.inner) <= size:
            return self, masses
        chosen, mass = thin(masses.mass, size)
        table = HostTable(self.family, self.kernel, self.inner[chosen], keep=False)
        table._kept = self._take(chosen)
        ratio = mass / masses.mass[chosen]
        first, second = ratio * masses.first[chosen], ratio * masses.second[chosen]
        return table, masses._replace(mass=mass, first=first, second=second)

    def _take(self, chosen: np.ndarray) -> np.ndarray:
        held = chosen < len(self._kept)
        return np.concatenate([self._kept[chosen[held]], self._columns(self.inner[chosen[~held]])])

    def _columns(self, inner: np.ndarray) -> np.ndarray:
        columns = np.empty((len(inner), min(self.kernel.pooling.shape)))
        for part, tile in self.family.activations(self.kernel.types, inner):
            columns[part] = (self.kernel.pooling @ tile if self._by_graph else tile).T
        return columns

    def _others(self) -> Iterator[tuple[slice, np.ndarray]]:
        return self.family.activations(self.kernel.types, self.inner[len(self._kept) :])


def times_covariance(table: Table, masses: Masses, vectors: Any) -> Any:
    """The product of the covariance of Φ with vectors along the last axis."""
    field = table.field(vectors)
    mean = (masses.first * field).sum(axis=-1, keepdims=True)
    return table.total(masses.second * field - masses.first * mean)


class HostCovariance(Covariance):
    def __init__(self, table: HostTable, masses: Masses) -> None:
        self._table, self._masses = table, masses

    @property
    def shape(self) -> tuple[int, int]:
        return (self._table.kernel.pooling.shape[0],) * 2

    def __matmul__(self, vectors: Any) -> np.ndarray:
        rows = np.asarray(vectors, np.float64).T
        if rows.ndim == 1:
            return times_covariance(self._table, self._masses, rows)
        blocks = np.array_split(rows, 1 + len(rows) * len(self._table.inner) // (4 * _SKETCHED))
        return np.vstack([times_covariance(self._table, self._masses, part) for part in blocks]).T

    def diagonal(self) -> np.ndarray:
        return self._table.squares(self._masses.second) - self._table.total(self._masses.first) ** 2
