"""Random graph models, as populations to sample data sets from."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Protocol

import jax
import numpy as np

from mfgnn.arguments import count, positive_finite
from mfgnn.errors import InputError
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.batches import check_size, pack
from mfgnn.graphs.dataset import GraphDataset
from mfgnn.graphs.multi_index import SparseParity, XORBlockModel, XORMixture
from mfgnn.graphs.schema import Schema
from mfgnn.randomness import numpy_generator

# Every pair of nodes is drawn: 10⁸ for one such graph, and otherwise 8 MiB of them at a time.
MAX_NODES = 10_000
MAX_PAIRS_PER_CHUNK = 2**21
_Blocks = tuple[Sequence[int], Sequence[Sequence[float]], float | np.ndarray]


class Source(Protocol):
    """A population of labelled examples: a generator, or a data set of graphs or of nodes."""

    def sample(self, key: jax.Array, n: int) -> Dataset:
        """Draws n independent examples."""
        ...


class _Generator(abc.ABC):
    """A stochastic block model in which each node's first feature may follow the label."""

    num_features: int
    name: str

    @abc.abstractmethod
    def _blocks(self) -> _Blocks:
        """The block sizes, edge probabilities, and the label's factor in each first feature."""

    def sample(self, key: jax.Array, n: int) -> GraphDataset:
        """Draws independent graphs.

        Args:
            key: A JAX random key. The draw is made on the host, so not inside ``jit`` or ``vmap``.
            n: The number of graphs.

        Returns:
            A `GraphDataset` of n graphs, with labels ±1.
        """
        sizes, probabilities, shift = self._blocks()
        rng, n, size = numpy_generator(key), count("The number of graphs", n), sum(sizes)
        degrees = np.dot(probabilities, sizes) - np.diag(probabilities)
        check_size(n * size, int(n * np.dot(sizes, degrees)))
        labels = 2 * rng.integers(2, size=n) - 1
        nodes = rng.standard_normal((n, size, self.num_features), np.float32)
        nodes[:, :, 0] += labels[:, None] * shift
        nodes /= np.maximum(np.sqrt(np.einsum("gnf,gnf->gn", nodes, nodes)), 1e-30)[:, :, None]
        senders, receivers = _sample_edges(sizes, probabilities, rng, n)
        graphs = pack(nodes.reshape(n * size, -1), senders, receivers, np.full(n, size))
        schema = Schema(attributes=("",) * self.num_features, classes=(-1, 1))
        return GraphDataset(graphs, labels.astype(np.float32), labels, schema, self.name)


@dataclasses.dataclass(frozen=True)
class StochasticBlockModel(_Generator):
    """The stochastic block model, with random features and random labels.

    Edges are independent, and for node i in block a and node j in block b

        P(i ~ j) = probabilities[a][b].

    Features are standard Gaussian vectors scaled to unit norm. Labels are uniform on ±1 and
    independent of the graph, so whatever a model gains on its training set is generalization gap.

    Args:
        sizes: The number of nodes in each block; at most 10,000 in total.
        probabilities: The symmetric matrix of edge probabilities, with a row for each block.
        num_features: The number of feature columns.
        name: The name of the sampled data sets.

    References:
        Holland, Laskey and Leinhardt, "Stochastic blockmodels: First steps", 1983.
    """

    sizes: Sequence[int]
    probabilities: Sequence[Sequence[float]]
    _: dataclasses.KW_ONLY
    num_features: int = 16
    name: str = dataclasses.field(default="stochastic block model", repr=False)

    def __post_init__(self) -> None:
        sizes = tuple(count("A block size", size) for size in np.ravel(self.sizes).tolist())
        _check_num_nodes(sum(sizes))
        matrix = np.array(self.probabilities, object)
        if matrix.shape != (len(sizes),) * 2 or np.any(matrix != matrix.T):
            raise InputError(
                f"probabilities must be a symmetric {len(sizes)} × {len(sizes)} matrix, with a "
                "row for each block."
            )
        rows = tuple(tuple(map(_check_probability, row)) for row in matrix)
        num_features = count("num_features", self.num_features)
        vars(self).update(sizes=sizes, probabilities=rows, num_features=num_features)

    def _blocks(self) -> _Blocks:
        return self.sizes, self.probabilities, 0.0


@dataclasses.dataclass(frozen=True)
class ErdosRenyi(_Generator):
    """The Erdős–Rényi model G(n, p): a `StochasticBlockModel` with one block.

    Features and labels are random and independent of the graph, as they are there.

    Args:
        num_nodes: The number of nodes in each graph; at most 10,000.
        probability: The probability of each edge.
        num_features: The number of feature columns.
        name: The name of the sampled data sets.

    References:
        Gilbert, "Random graphs", 1959.
    """

    num_nodes: int
    probability: float
    _: dataclasses.KW_ONLY
    num_features: int = 16
    name: str = dataclasses.field(default="Erdős–Rényi", repr=False)

    def __post_init__(self) -> None:
        vars(self).update(
            num_nodes=_check_num_nodes(self.num_nodes),
            probability=_check_probability(self.probability),
            num_features=count("num_features", self.num_features),
        )

    def _blocks(self) -> _Blocks:
        return [self.num_nodes], [[self.probability]], 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class CorePeriphery(_Generator):
    """Core–periphery graphs, with a binary task that can only be learned by using the edges.

    Half the nodes form a dense core. The others, the periphery, are joined only to the core. The
    label y is uniform on ±1, and the features of a node are

        x = z / ‖z‖,    z = ξ ± y · signal · e₁,    ξ ~ N(0, I),

    with + in the core and − in the periphery. The set of features has the same distribution in
    both classes, so a model that ignores the edges cannot do better than chance.

    Args:
        num_nodes: The number of nodes in each graph: even, and at most 10,000.
        num_features: The number of feature columns, of which the first carries the signal.
        signal: The shift of the first feature, in standard deviations. Smaller is harder.
        core_probability: The probability of an edge within the core.
        link_probability: The probability of an edge between the core and the periphery.
        name: The name of the sampled data sets.

    Examples:
        >>> source = mf.CorePeriphery(num_nodes=10, signal=2.0)
        >>> data = source.sample(jax.random.key(0), 50)
        >>> len(data), data.graphs.nodes.shape
        (50, (500, 3))
    """

    num_nodes: int = 16
    num_features: int = 3
    signal: float = 1.5
    core_probability: float = 0.8
    link_probability: float = 0.4
    name: str = dataclasses.field(default="learnable", repr=False)

    def __post_init__(self) -> None:
        vars(self).update(
            num_nodes=_check_num_nodes(self.num_nodes),
            num_features=count("num_features", self.num_features),
            signal=positive_finite("signal", self.signal),
            core_probability=_check_probability(self.core_probability),
            link_probability=_check_probability(self.link_probability),
        )
        if self.num_nodes % 2:
            raise InputError(f"num_nodes must be even, not {self.num_nodes}: half are the core.")

    def _blocks(self) -> _Blocks:
        half, link = self.num_nodes // 2, self.link_probability
        probabilities = [[self.core_probability, link], [link, 0.0]]
        return [half, half], probabilities, np.repeat([self.signal, -self.signal], half)


def _sample_edges(
    sizes: Sequence[int], probabilities: Sequence[Sequence[float]], rng: np.random.Generator, n: int
) -> tuple[np.ndarray, np.ndarray]:
    block = np.repeat(np.arange(len(sizes)), sizes)
    size = len(block)
    probability = np.triu(np.array(probabilities, np.float32)[np.ix_(block, block)], 1)
    step = max(MAX_PAIRS_PER_CHUNK // size**2, 1)
    senders, receivers = [], []
    for first in range(0, n, step):
        upper = rng.random((min(step, n - first), size, size), np.float32) < probability
        # Row-major order is the order in which a data set keeps its edges.
        entries = np.flatnonzero(upper | upper.transpose(0, 2, 1)).astype(np.int32)
        rows = entries // size
        senders.append(first * size + rows)
        receivers.append((first + rows // size - rows) * size + entries)
    return np.concatenate(senders), np.concatenate(receivers)


def _check_num_nodes(value: int) -> int:
    if count("num_nodes", value) > MAX_NODES:
        raise InputError(f"A generated graph has at most {MAX_NODES:,} nodes, not {value:,}.")
    return int(value)


def _check_probability(value: float) -> float:
    if isinstance(value, str) or not 0 <= value <= 1:
        raise InputError(f"An edge probability must be between 0 and 1, not {value!r}.")
    return float(value)


# The five sets of Aminian, He, Reinert, Szpruch and Cohen (2024), each of 200 graphs there.
PAPER_SETS: dict[str, StochasticBlockModel | ErdosRenyi] = {
    source.name: source
    for source in (
        StochasticBlockModel([40, 60], [[0.25, 0.13], [0.13, 0.37]], name="SBM-1"),
        StochasticBlockModel(
            [25, 25, 50], [[0.25, 0.05, 0.02], [0.05, 0.35, 0.07], [0.02, 0.07, 0.4]], name="SBM-2"
        ),
        StochasticBlockModel(
            [15, 15, 20], [[0.5, 0.1, 0.2], [0.1, 0.4, 0.1], [0.2, 0.1, 0.4]], name="SBM-3"
        ),
        ErdosRenyi(100, 0.7, name="ER-4"),
        ErdosRenyi(20, 0.5, name="ER-5"),
    )
}
SOURCES: dict[str, Source] = {
    "learnable": CorePeriphery(),
    "xor": XORMixture(),
    "parity": SparseParity(),
    **PAPER_SETS,
}
NUM_GRAPHS = dict.fromkeys(SOURCES, 1000) | dict.fromkeys(PAPER_SETS, 200)
NODE_SOURCES = {"xor-nodes": XORBlockModel(2000)}
