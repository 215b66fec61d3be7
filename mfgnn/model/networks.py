"""The paper's two networks, and the layout of their particles.

Both have the neuron γ·a(b)·(pool φ(u·z) + c), and differ only in the node embedding z. A particle
is a vector with u first and b last, where b has an entry for each output. The hidden weights of a
fingerprint end u. Other packages take it apart only through `split`.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mfgnn.arguments import LARGEST, as_float, choose, count, positive
from mfgnn.arrays import Tensor, namespace
from mfgnn.errors import InputError
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.scaling import Values, for_training
from mfgnn.graphs.schema import Scaling
from mfgnn.model.activations import (
    ACTIVATIONS,
    Activation,
    BuiltInActivation,
    checked_activation,
    values_and_slopes,
)
from mfgnn.model.filters import Filter, checked_filter, filter_of, filter_powers, propagate
from mfgnn.model.fingerprints import Fingerprint, checked_fingerprint, fingerprint_entries
from mfgnn.model.message_passing import pool
from mfgnn.model.node_embeddings import NodeEmbeddings
from mfgnn.model.standardisation import (
    checked_scaling,
    fit_features,
    fit_targets,
    fit_weights,
    scaled_features,
    scaled_weights,
)

READOUTS = ("mean", "sum")
NODES_HAVE_NO_FINGERPRINT = "A fingerprint describes a whole graph, and these examples are nodes."
# Far beyond any use: they catch a slip before it takes all time or memory.
MAX_HOPS, MAX_DEGREE_BINS = 64, 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class Network(abc.ABC):
    """A neuron w = (u, b) with the output Φ(w, X) = γ·a(b)·(pool_j φ(u·z_j) + c)."""

    filter: str | Filter
    readout: str = "mean"
    output_bound: float | None = 1.0
    activation: str | Activation | Callable[[jax.Array], jax.Array] = "tanh"
    hops: tuple[int, ...] = (1,)
    bias: bool = False
    bias_scale: float | None = None
    intercept: float = 0.0
    input_scale: float = 1.0
    output_scale: float = 1.0
    degree_bins: int = 0
    fingerprint: Fingerprint | None = None
    feature_scaling: Scaling = ()
    weight_scale: float = 1.0
    target_scaling: Scaling = ()
    num_candidates: int = dataclasses.field(default=0, compare=False, repr=False)

    def __post_init__(self) -> None:
        assign = functools.partial(object.__setattr__, self)
        assign("filter", checked_filter(self.filter))
        assign("readout", choose("readout", self.readout, READOUTS))
        assign("activation", checked_activation(self.activation))
        if self.output_bound is not None:
            assign("output_bound", positive("output_bound", self.output_bound))
        assign("hops", _checked_hops(self.hops))
        if not isinstance(self.bias, bool | np.bool):
            raise InputError(f"bias must be True or False, not {self.bias!r}.")
        assign("bias", bool(self.bias))
        if self.bias_scale is not None:
            assign("bias_scale", positive("bias_scale", self.bias_scale, squared=True))
            if not self.bias:
                raise InputError(
                    "bias_scale scales the bias, and these neurons have none. Give them one, with "
                    "bias=True or --bias, or leave the scale out."
                )
        if not abs(intercept := as_float(self.intercept)) <= LARGEST:
            raise InputError(f"intercept must be a finite number, not {self.intercept!r}.")
        assign("intercept", intercept)
        for name in ("input_scale", "output_scale"):
            assign(name, positive(name, getattr(self, name), squared=True))
        assign("degree_bins", count("degree_bins", self.degree_bins, least=0))
        if self.degree_bins > MAX_DEGREE_BINS:
            raise InputError(f"degree_bins can be at most {MAX_DEGREE_BINS:,}.")
        assign("fingerprint", checked_fingerprint(self.fingerprint))
        for name in ("feature_scaling", "target_scaling"):
            assign(name, checked_scaling(name, getattr(self, name)))
        assign("weight_scale", positive("weight_scale", self.weight_scale))
        assign("num_candidates", count("num_candidates", self.num_candidates, least=0))

    def standardised(self, data: Dataset, *, targets: bool = False) -> Self:
        """Fits ``feature_scaling`` and ``weight_scale`` to a training set, whose units then vanish.

        The edge weights get the mean 1. Over the nodes, a real-valued column is changed as follows.

        - One with two values becomes 0 and 1; or −1 and 0, if over 90% have the larger.
        - If over half have one value, that becomes 0, and the others get the mean square 1. So
          sparse features stay sparse.
        - The first constant column becomes 1, and any other 0, whatever new graphs have there.
        - Any other gets the mean 0 and the variance 1.

        Outliers, which lie a hundred times as far out as nine in ten values, count for neither.

        Args:
            data: The training examples. Of a node task, all nodes of the graph count.
            targets: Whether to fit ``target_scaling`` too, to the mean and the standard deviation
                of each real target.

        Returns:
            A copy of the network, which scales any data in the same way.

        Examples:
            >>> data = mf.ContextualSBM(100, num_features=2).generate(jax.random.key(0))
            >>> model = mf.GCN(hops=(0,)).standardised(data)
            >>> model.node_embeddings(data.graphs).std(axis=0).round(6)
            array([1., 1.])
        """
        data = for_training(data)
        model = dataclasses.replace(
            self, feature_scaling=fit_features(data), weight_scale=fit_weights(data)
        )
        return dataclasses.replace(model, target_scaling=fit_targets(data)) if targets else model

    @abc.abstractmethod
    def dimension(self, num_features: int) -> int:
        """The length of the hidden weights: of the node embedding z, and of any fingerprint.

        Args:
            num_features: The number of feature columns of the graphs.

        Returns:
            That length. A particle has one entry more for each output, for b.
        """

    def _messages(self, features: Values) -> Values:
        """What the filter multiplies. It acts entry by entry, and keeps zero."""
        return features

    @abc.abstractmethod
    def _blocks(self, features: Values, filtered: list[Values]) -> list[Values]:
        """The columns of z that come from the features, given Gᵏ·messages for each hop k."""

    def _with_degree_bins(self, features: Values, receivers: Tensor) -> Values:
        """F, from the features after their scaling."""
        if not self.degree_bins:
            return features
        numpy, size = namespace(features), features.shape[0]
        length = {"minlength" if numpy is np else "length": size}
        bins = numpy.minimum(numpy.bincount(receivers, **length), self.degree_bins - 1)
        if not scipy.sparse.issparse(features):
            return numpy.hstack([features, bins[:, None] == numpy.arange(self.degree_bins)])
        one_hot = scipy.sparse.eye_array(self.degree_bins, format="csr")[bins]
        return scipy.sparse.hstack([features, one_hot], "csr")

    def _assemble(self, features: Values, filtered: list[Values]) -> Values:
        """z for some nodes, from their rows of the features and of the filtered messages."""
        numpy, blocks = namespace(features), self._blocks(features, filtered)
        if self.bias:
            blocks.append(numpy.ones((len(features), 1), features.dtype))
        embedded = numpy.concatenate(blocks, axis=1)
        embedded *= column_scales(self, embedded.shape[1]).astype(embedded.dtype)
        return embedded

    def node_embeddings(self, graphs: jraph.GraphsTuple) -> Float[np.ndarray, "nodes dim"]:
        """Computes the node embeddings z, which hold no parameter.

        Args:
            graphs: A batch of NumPy arrays, such as ``data.graphs``.

        Returns:
            A float64 array of nodes × dimension.
        """
        return NodeEmbeddings(self, graphs).rows(slice(None))

    def activate(self, inputs: jax.Array) -> jax.Array:
        """Applies the activation φ.

        Args:
            inputs: The values of u·z.

        Returns:
            φ(inputs), entry by entry.
        """
        return activation_of(self).function(inputs)

    def output_weight(self, raw: jax.Array) -> jax.Array:
        """Maps the parameter b to the output weight a(b).

        Args:
            raw: The values of b.

        Returns:
            B·tanh(b/B) with an output bound B, and b itself without one.
        """
        return _bounded(raw, self.output_bound, jnp)

    def output_limit(self, largest_graph: int) -> float:
        """The supremum of |Φ| over all parameters.

        Args:
            largest_graph: The most nodes that a graph may have.

        Returns:
            The supremum, which is infinite if the activation or the output weight is unbounded.
        """
        weight = math.inf if self.output_bound is None else self.output_bound
        pooled = (largest_graph if self.readout == "sum" else 1) + fingerprint_weight(self)
        return (
            self.output_scale * weight * (activation_of(self).bound * pooled + abs(self.intercept))
        )

    def apply(
        self, params: Float[Array, " size"], graphs: jraph.GraphsTuple, *, per_node: bool = False
    ) -> jax.Array:
        """Evaluates one neuron by message passing. It can be traced and differentiated.

        Args:
            params: One particle: u, then b.
            graphs: A batch whose edges are listed once in each direction, without self-loops.
            per_node: Whether to leave out the readout, as a node task does.

        Returns:
            Φ(w, X) for each graph or node, with a last axis of outputs if there are several.
        """
        # The scaling comes first, while the features of a NumPy batch may still be float64.
        scaled = jnp.asarray(scaled_features(self.feature_scaling, graphs.nodes))
        features, coloured = self._with_degree_bins(scaled, graphs.receivers), graphs
        graphs = scaled_weights(self.weight_scale, graphs)
        multiply = functools.partial(propagate, filter_of(self), graphs)
        filtered = filter_powers(multiply, {0: self._messages(features)}, self.hops)
        embedded = self._assemble(features, [filtered[hop] for hop in self.hops])
        size = embedded.shape[1]
        hidden, output = split(params, max(len(params) - size - fingerprint_size(self), 1))
        pooled = self.activate(jnp.sum(embedded * hidden[:size], axis=1))
        pooled = pooled if per_node else pool(pooled, graphs, self.readout)
        if self.fingerprint:
            if per_node:
                raise InputError(NODES_HAVE_NO_FINGERPRINT)
            entries = fingerprint_entries(self.fingerprint, coloured._replace(nodes=scaled))
            terms = entries.values * hidden[size:][entries.columns]
            inputs = jax.ops.segment_sum(terms, entries.graphs, len(graphs.n_node))
            pooled += self.fingerprint.weight * self.activate(inputs)
        pooled = pooled[:, None] if len(output) > 1 else pooled
        return self.output_scale * self.output_weight(output) * (pooled + self.intercept)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GCN(Network):
    """A graph convolutional network with one hidden layer.

    For a graph with node features F, the neuron w = (u, b) has the output

        Φ(w, X) = γ·a(b)·(pool_j φ(u·z_j) + c),    z = [s·Gᵏ F for k in hops, β if bias].

    The defaults give the paper's neuron, a(b)·pool φ(u·(G F)_j), which learns little on real data.
    `select_model` chooses the other options. α·γ² sets how closely the data are fitted, and at a
    fixed α·γ² a smaller γ moves the neurons further from the prior.

    For several classes or targets, b has an entry for each. On a `NodeDataset` nothing is pooled:
    an example is one node j. A is weighted if the edges are.

    Args:
        filter: G. With Ã = A + I and degrees D, D̃: ``"sym"`` D̃^-½ Ã D̃^-½, ``"rw"`` D̃⁻¹ Ã,
            ``"sum"`` Ã, ``"laplacian"`` I − D^-½ A D^-½, ``"ppr"`` personalised PageRank
            0.1·(I − 0.9·D̃^-½ Ã D̃^-½)⁻¹, or a `Filter` of your own.
        readout: Pool the nodes of a graph by their ``"mean"`` or their ``"sum"``.
        output_bound: B in a(b) = B·tanh(b/B), or None for a(b) = b. The theorems need a bound.
        activation: φ: ``"tanh"``, ``"erf"``, ``"sigmoid"``, ``"relu"``, ``"linear"``, an
            `Activation`, or a JAX function.
        hops: The powers k of the filter. Hop 0 is a node's own features.
        bias: Whether z ends with a constant, which gives each neuron a bias.
        bias_scale: β, that constant; by default the input scale. With many features s is about
            1/√features, and a bias as small as that leaves tanh nearly an odd function of them.
        intercept: c, which lets a neuron shift all predictions. With the sum readout, a value near
            the number of nodes in a graph suits.
        input_scale: s.
        output_scale: γ.
        degree_bins: The number of one-hot columns for a node's degree that F gains. They stand for
            0, 1, … neighbours, whatever the weights, and the last also for any more.
        fingerprint: A `Fingerprint` of the whole graph, which each neuron sees beside the nodes.
        feature_scaling: A centre and a divisor for each of the first columns of F, which become
            (F − centre)/divisor. `standardised` fits them.
        weight_scale: The divisor of the edge weights. `standardised` fits it.
        target_scaling: A centre and a divisor for each real target. The neurons are trained on
            (y − centre)/divisor, in whose units the risk, its bounds and a solver's error are.
            Predictions are in the target's own units.
        num_candidates: If the network was chosen on its training examples, among how many, apart
            from scales and degree bins. `select_model` sets it, and the bounds allow for it.

    Examples:
        >>> model = mf.GCN(filter="rw", readout="sum")
        >>> model.dimension(num_features=3), model.output_limit(largest_graph=20)
        (3, 20.0)
        >>> mf.GCN(hops=(0, 1, 2), bias=True, intercept=30.0, output_scale=10.0).dimension(3)
        10

    References:
        Kipf and Welling, "Semi-supervised classification with graph convolutional networks",
        ICLR 2017.

        Aminian, He, Reinert, Szpruch and Cohen, "Generalization error of graph neural networks in
        the mean-field regime", ICML 2024.
    """

    filter: str | Filter = "sym"

    def dimension(self, num_features: int) -> int:
        columns = len(self.hops) * (num_features + self.degree_bins)
        return columns + self.bias + fingerprint_size(self)

    def _blocks(self, features: Values, filtered: list[Values]) -> list[Values]:
        return filtered


@dataclasses.dataclass(frozen=True, kw_only=True)
class MPGNN(Network):
    """A message-passing network with one hidden layer.

    For a graph with node features F, the neuron w = (u, b) has the output

        Φ(w, X) = γ·a(b)·(pool_j φ(u·z_j) + c),
        z = [s·F, s·tanh(Gᵏ tanh F) for k in hops, β if bias].

    Args:
        filter: G, one of the filters of `GCN`.
        readout: Pool the nodes of a graph by their ``"mean"`` or their ``"sum"``.
        output_bound: B in a(b) = B·tanh(b/B), or None for a(b) = b. The theorems need a bound.
        activation: φ, as in `GCN`. The two activations inside z stay tanh.
        hops: The powers k of the filter in the messages. A node's own features are always in z.
        bias: Whether z ends with a constant, which gives each neuron a bias.
        bias_scale: β, as in `GCN`.
        intercept: c, as in `GCN`.
        input_scale: s.
        output_scale: γ, as in `GCN`.
        degree_bins: One-hot columns for a node's degree, as in `GCN`.
        fingerprint: As in `GCN`.
        feature_scaling: As in `GCN`.
        weight_scale: As in `GCN`.
        target_scaling: As in `GCN`.
        num_candidates: As in `GCN`.

    References:
        Aminian, He, Reinert, Szpruch and Cohen, "Generalization error of graph neural networks in
        the mean-field regime", ICML 2024.
    """

    filter: str | Filter = "laplacian"

    def dimension(self, num_features: int) -> int:
        columns = (1 + len(self.hops)) * (num_features + self.degree_bins)
        return columns + self.bias + fingerprint_size(self)

    def _messages(self, features: Values) -> Values:
        return namespace(features).tanh(features)

    def _blocks(self, features: Values, filtered: list[Values]) -> list[Values]:
        return [features, *map(namespace(features).tanh, filtered)]


NETWORKS: dict[str, type[GCN] | type[MPGNN]] = {"gcn": GCN, "mpgnn": MPGNN}


def activation_of(model: Network) -> Activation:
    given = model.activation
    return given if isinstance(given, Activation) else ACTIVATIONS[str(given)]


def fingerprint_size(model: Network) -> int:
    return model.fingerprint.size if model.fingerprint else 0


def fingerprint_weight(model: Network) -> float:
    return model.fingerprint.weight if model.fingerprint else 0.0


def without_fingerprint(model: Network) -> Network:
    return dataclasses.replace(model, fingerprint=None)


def is_built_in(model: object) -> bool:
    """Whether this is a network without any code of a user's, so that its fields describe it."""
    if not isinstance(model, Network) or type(model) not in NETWORKS.values():
        return False
    return isinstance(model.filter, str) and isinstance(model.activation, str)


def canonical_network(model: Network) -> Network:
    """A network with the same φ, a, γ·c and size of fingerprint.

    Z and P hold the rest, so embeddings share their compilations.
    """
    constant = constant_feature(model)
    if type(model) not in NETWORKS.values() or abs(constant) > LARGEST:
        return model
    return GCN(
        activation=model.activation,
        output_bound=model.output_bound,
        intercept=constant,
        fingerprint=model.fingerprint and Fingerprint(size=model.fingerprint.size),
    )


def column_scales(model: Network, dimension: int) -> Float[np.ndarray, " dim"]:
    """The factor on each column of z: the input scale, or for the constant its own, if any."""
    return np.where(has_input_scale(model, dimension), model.input_scale, model.bias_scale or 0.0)


def has_input_scale(model: Network, dimension: int) -> np.ndarray:
    """Marks the columns of z that the input scale multiplies."""
    return np.arange(dimension) < dimension - (model.bias_scale is not None)


def constant_feature(model: Network) -> float:
    """γ·c, which the intercept adds to every pooled feature."""
    return model.output_scale * model.intercept


def split(params: Values, num_outputs: int = 1) -> tuple[Values, Values]:
    """Particles along the last axis as U (… × dim) and B (… × outputs), where A = a(B)."""
    return params[..., :-num_outputs], params[..., -num_outputs:]


def join(hidden: Values, output: ArrayLike) -> Values:
    """The inverse of `split`. ``output`` may also be one number for all particles."""
    numpy = namespace(hidden, output)
    if np.ndim(output) == 0:
        output = numpy.full_like(hidden[..., :1], output)
    return numpy.concatenate([hidden, output], axis=-1)


def activate_on_host(model: Network, inputs: np.ndarray) -> np.ndarray:
    """`Network.activate` in NumPy, which compiles nothing. It may overwrite ``inputs``."""
    if type(model).activate is not Network.activate:
        return np.asarray(model.activate(jnp.asarray(inputs)))
    if isinstance(activation := activation_of(model), BuiltInActivation):
        return activation.on_host(inputs)
    return values_and_slopes(activation, inputs)[0]


def output_weight_on_host(model: Network, raw: ArrayLike) -> np.ndarray:
    """`Network.output_weight` in NumPy."""
    if type(model).output_weight is not Network.output_weight:
        with jax.ensure_compile_time_eval():
            return np.asarray(model.output_weight(jnp.asarray(raw)))
    return _bounded(np.asarray(raw), model.output_bound, np)


def raw_output_weight(model: Network, weights: Tensor) -> Tensor:
    """b for output weights a(b) within the bound, in NumPy or JAX."""
    bound = model.output_bound
    return weights if bound is None else bound * namespace(weights).arctanh(weights / bound)


def with_output_weights(model: Network, hidden: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Particles, and a factor for each, such that factor·a(b) is any row of ``weights``."""
    factors = (
        (namespace(weights).abs(weights).max(axis=1, keepdims=True) + 1e-30)
        * 2
        / (model.output_bound or 2)
    )
    raw = raw_output_weight(model, weights / factors)
    return join(hidden, raw).astype("float32"), factors[:, 0]


def _bounded(raw: Values, bound: float | None, numpy: ModuleType) -> Values:
    return raw if bound is None else bound * numpy.tanh(raw / bound)


def _checked_hops(hops: object) -> tuple[int, ...]:
    if isinstance(hops, str) or not isinstance(hops, Iterable):
        raise InputError(
            f"hops must list the powers of the filter, such as (2,) or (0, 1, 2), not {hops!r}."
        )
    powers = tuple(count("Each hop", hop, least=0) for hop in hops)
    if not powers or len(set(powers)) < len(powers) or max(powers) > MAX_HOPS:
        raise InputError(f"hops must be distinct powers from 0 to {MAX_HOPS}, not {powers}.")
    return powers
