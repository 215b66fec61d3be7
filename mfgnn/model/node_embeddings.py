"""The node embeddings z of a built-in network, on the host."""

import math
from typing import TYPE_CHECKING

import jraph
import numpy as np
import scipy.sparse
from jaxtyping import Float

from mfgnn.errors import InputError
from mfgnn.model.filters import filter_matrix, filter_of, filter_powers, host_product, is_local
from mfgnn.model.standardisation import scaled_features, scaled_weights

if TYPE_CHECKING:
    from mfgnn.model.networks import Network

# Entries of a sparse power of the filter that are formed at once: 200 MB.
_MAX_SPARSE_ENTRIES = 2**24
# Entries of sparse features that PageRank may make dense. It holds five such arrays: 2.7 GB.
MAX_DENSE_ENTRIES = 2**26


class NodeEmbeddings:
    """Computes z for any nodes of a batch on the host, without forming it for the others.

    Dense features are filtered over the whole batch up to the hop before the last. Sparse ones
    stay sparse, and are multiplied by the wanted rows of Gᵏ. PageRank has no sparse rows, so it is
    applied to all nodes.

    Given an ``earlier`` instance that `filters_like` this one, it goes on from those powers.
    """

    def __init__(
        self, model: "Network", graphs: jraph.GraphsTuple, earlier: "NodeEmbeddings | None" = None
    ) -> None:
        self._model, self._graphs, graph_filter = model, graphs, filter_of(model)
        self._is_local = is_local(graph_filter)
        self._is_sparse = self._is_local and scipy.sparse.issparse(graphs.nodes)
        self._filter, self._features, known = earlier._progress() if earlier else self._start()
        whole = [0, *(hop - self._is_local for hop in model.hops if hop and not self._is_sparse)]
        self._filtered = filter_powers(host_product(graph_filter, self._filter), known, whole)

    def filters_like(self, model: "Network", graphs: jraph.GraphsTuple) -> bool:
        """Whether that network would filter the same features in the same way."""
        names = "__class__", "filter", "weight_scale", "feature_scaling", "degree_bins"
        is_alike = (getattr(self._model, name) == getattr(model, name) for name in names)
        return graphs is self._graphs and all(is_alike)

    def _progress(self) -> tuple[scipy.sparse.csr_array, np.ndarray, dict[int, np.ndarray]]:
        """The matrix of the filter, F, and the powers that are known."""
        return self._filter, self._features, self._filtered

    def _start(self) -> tuple[scipy.sparse.csr_array, np.ndarray, dict[int, np.ndarray]]:
        """`_progress` before any filtering."""
        model, graphs, nodes = self._model, self._graphs, self._graphs.nodes
        if not self._is_local and scipy.sparse.issparse(nodes):
            if math.prod(nodes.shape) > MAX_DENSE_ENTRIES:
                raise InputError(
                    f"PageRank makes sparse features dense, and {nodes.shape[0]:,} nodes × "
                    f"{nodes.shape[1]:,} features are over its limit of {MAX_DENSE_ENTRIES:,}. "
                    'Use the filter "sym" with more hops.'
                )
            nodes = nodes.toarray()
        matrix = filter_matrix(filter_of(model), scaled_weights(model.weight_scale, graphs))
        nodes = nodes if self._is_sparse else np.asarray(nodes)
        features = scaled_features(model.feature_scaling, nodes.astype(float, copy=False))
        features = model._with_degree_bins(features, graphs.receivers)
        return matrix, features, {0: model._messages(features)}

    def rows(self, nodes: np.ndarray | slice) -> Float[np.ndarray, "nodes dim"]:
        """z for these nodes, in float64."""
        first = self._filter[nodes]

        def filtered(hop: int) -> np.ndarray:
            if not (hop and self._is_local):
                return self._dense(self._filtered[hop][nodes])
            if self._is_sparse:
                return self._sparse_hops(first, hop - 1)
            return first @ self._filtered[hop - 1]

        own = self._dense(self._features[nodes])
        return self._model._assemble(own, [filtered(hop) for hop in self._model.hops])

    def _dense(self, rows: scipy.sparse.csr_array) -> np.ndarray:
        return rows.toarray() if self._is_sparse else rows

    def _sparse_hops(self, rows: scipy.sparse.csr_array, hops: int) -> np.ndarray:
        """rows·Gʰᵒᵖˢ·messages. Rows are taken in parts where their neighbourhoods are large."""
        if not hops:
            return (rows @ self._filtered[0]).toarray()
        size, ends = rows.shape[0], self._filter.indptr
        entries = np.sum(ends[rows.indices + 1] - ends[rows.indices], dtype=float)
        if size > 1 and min(entries, size * rows.shape[1]) > _MAX_SPARSE_ENTRIES:
            halves = rows[: size // 2], rows[size // 2 :]
            return np.concatenate([self._sparse_hops(half, hops) for half in halves])
        return self._sparse_hops(rows @ self._filter, hops - 1)
