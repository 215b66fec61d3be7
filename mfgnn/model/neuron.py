"""Neurons that users write, and what all models share: the shape and the start of a particle."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypedDict, Unpack

import jax
import jax.numpy as jnp
import jraph
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from mfgnn.arguments import choose, count, optional, positive, positive_finite
from mfgnn.errors import InputError
from mfgnn.graphs.schema import Scaling, Schema
from mfgnn.model.message_passing import pool
from mfgnn.model.networks import GCN, READOUTS, Network, join
from mfgnn.model.priors import Prior
from mfgnn.model.standardisation import checked_scaling
from mfgnn.storage.settings import defaults

if TYPE_CHECKING:
    from flax import nnx

Params: TypeAlias = PyTree[jax.Array]
"""A pytree of arrays. In a cloud every leaf has a leading axis of particles."""


class Options(TypedDict, total=False):
    """The keywords that `flax_neuron` passes on."""

    depth: int | None
    readout: str
    output_scale: float | None
    output_bound: float | None


STORED_OPTIONS = (*Options.__annotations__, "target_scaling", "num_candidates")


@dataclasses.dataclass(frozen=True, repr=False)
class Neuron:
    """A neuron of your own: any differentiable function Φ(w, X) of one particle and a graph.

    Args:
        apply: ``apply(params, graphs)`` gives one number for each graph of a padded
            ``jraph.GraphsTuple``. Each edge is listed once in each direction and there are no
            self-loops. The padding is that of ``jraph.pad_with_graphs``, so jraph's masks apply.
            The value on padding graphs, which may have no nodes, is ignored, but its gradient
            there must be finite. For several classes or targets it gives graphs × outputs, and on
            a `NodeDataset` a row for each node. ``graphs.edges`` is None, or a dict of the edges'
            ``"weights"`` and ``"features"``, of which it holds those that the data set has.
        init: ``init(key, num_features)`` draws the parameters of one neuron: any pytree of
            floating-point arrays. Runs start from such draws.
        bound: The supremum of the absolute values of ``apply``, if it is known. The bounds need it.
        depth: The rounds of message passing. With it, ``apply`` gives a value for each node, and
            the library pools them. Nodes that so many rounds cannot tell apart are evaluated once,
            in a graph whose edges go one way and may be loops. A neuron that gives other values
            there than on the whole graphs is refused.
        readout: With a ``depth``, pool the nodes of a graph by their ``"mean"`` or their ``"sum"``.
        output_scale: γ. With it, the neuron has output weights as `GCN` has, Φ = γ·a(b)·H, where H
            is the one number that ``apply`` and the readout give. `TwoTimescale` needs them. A
            particle is then a vector, which `split` takes apart.
        output_bound: B in a(b) = B·tanh(b/B), or None for a(b) = b.
        target_scaling: As in `GCN`.
        num_candidates: As in `GCN`.

    Examples:
        >>> def apply(params, graphs):
        ...     sizes = graphs.n_node
        ...     owner = jnp.repeat(
        ...         jnp.arange(len(sizes)), sizes, total_repeat_length=len(graphs.nodes)
        ...     )
        ...     return jnp.tanh(jax.ops.segment_sum(graphs.nodes @ params, owner, len(sizes)))
        >>> def init(key, num_features):
        ...     return jax.random.normal(key, (num_features,))
        >>> data = mf.CorePeriphery().sample(jax.random.key(0), 8)
        >>> problem = mf.Problem(data, mf.Neuron(apply, init, bound=1.0), alpha=10.0)
        >>> cloud = problem.cloud(problem.initial_params(jax.random.key(1), 16))
        >>> cloud.predict(data).shape
        (8,)

        Two rounds of message passing, and an output weight:

        >>> def at_nodes(params, graphs):
        ...     hidden = jnp.tanh(mf.aggregate(graphs.nodes, graphs) @ params)
        ...     return jnp.tanh(mf.aggregate(hidden, graphs))
        >>> deep = mf.Neuron(at_nodes, init, depth=2, readout="sum", output_scale=10.0)
        >>> mf.Problem(data, deep, alpha=1.0).initial_params(jax.random.key(1), 16).shape
        (16, 4)
    """

    apply: Callable[[Params, jraph.GraphsTuple], jax.Array]
    init: Callable[[jax.Array, int], Params]
    bound: float | None = None
    _: dataclasses.KW_ONLY
    depth: int | None = None
    readout: str = "mean"
    output_scale: float | None = None
    output_bound: float | None = None
    target_scaling: Scaling = ()
    num_candidates: int = 0

    def __post_init__(self) -> None:
        if not (callable(self.apply) and callable(self.init)):
            raise InputError("A Neuron takes apply(params, graphs) and init(key, num_features).")
        if self.bound is not None:
            positive_finite("bound", self.bound)
        vars(self).update(
            depth=optional(functools.partial(count, least=0))("depth", self.depth),
            readout=choose("readout", self.readout, READOUTS),
            output_scale=optional(positive)("output_scale", self.output_scale),
            output_bound=optional(positive)("output_bound", self.output_bound),
            target_scaling=checked_scaling("target_scaling", self.target_scaling),
            num_candidates=count("num_candidates", self.num_candidates, least=0),
        )
        if self.depth is None and self.readout == "sum":
            raise InputError("A readout needs a depth. Without one, apply pools the nodes itself.")
        if self.output_bound and not self.output_scale:
            raise InputError("output_bound needs an output weight. Give an output_scale too.")

    def split(self, particle: Params, num_features: int) -> tuple[Params, jax.Array | None]:
        """Takes one particle apart.

        Args:
            particle: Without an axis of particles. Use ``jax.vmap`` for a cloud.
            num_features: The number of feature columns of the graphs.

        Returns:
            The parameters of ``apply``, and b for each output, or None if there is no b.
        """
        if self.output_scale is None:
            return particle, None
        leaves, structure = jax.tree.flatten(_first_particle.eval_shape(self.init, num_features))
        *parts, raw = jnp.split(particle, np.cumsum([leaf.size for leaf in leaves]))
        shaped = [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
        return jax.tree.unflatten(structure, shaped), raw

    def output_limit(self, largest_graph: int) -> float:
        """The supremum of |Φ| over all parameters.

        Args:
            largest_graph: The most nodes that a graph may have, for the sum readout.

        Returns:
            The supremum, which is infinite without a ``bound`` or with an unbounded output weight.
        """
        weight = self.output_scale * (self.output_bound or math.inf) if self.output_scale else 1
        return weight * (self.bound or math.inf) * (largest_graph if self.readout == "sum" else 1)

    def __repr__(self) -> str:
        usual, own = defaults(self), vars(self)
        given = (f", {x}={own[x]!r}" for x in STORED_OPTIONS if own[x] != usual[x])
        name = getattr(self.apply, "__name__", "apply")
        return f"Neuron({name}, bound={self.bound}{''.join(given)})"


def neuron_outputs(
    model: Neuron, particle: Params, graphs: jraph.GraphsTuple, *, per_node: bool = False
) -> jax.Array:
    """Φ of one particle for each graph or node, with a last axis if there are several outputs."""
    hidden, raw = model.split(particle, graphs.nodes.shape[-1])
    values = model.apply(hidden, graphs)
    rows, size = "graph", len(graphs.n_node)
    if per_node or model.depth is not None:
        rows, size = "node", len(graphs.nodes)
    if values.shape[:1] != (size,) or values.ndim > 2:
        raise InputError(
            f"A neuron's apply must return one number for each {rows} of the batch: shape "
            f"({size},), or ({size}, outputs) for several, not {values.shape}."
        )
    if rows == "node" and not per_node:
        values = pool(values, graphs, model.readout)
    if (head := head_of(model)) is None:
        return values
    if values.size != len(values):
        raise InputError(
            f"With an output_scale, apply must return one number for each {rows}, not "
            f"{values.shape[1]}. The neuron has an output weight for each class or target."
        )
    assert raw is not None
    outputs = head.output_scale * values.reshape(-1, 1) * head.output_weight(raw)
    return outputs if len(raw) > 1 else outputs[:, 0]


def flax_neuron(
    build: Callable[..., "nnx.Module"], *, bound: float | None = None, **options: Unpack[Options]
) -> Neuron:
    """Wraps a Flax NNX module as a neuron.

    Args:
        build: ``build(num_features, rngs=nnx.Rngs(...))`` makes the module; often it is the class.
            The module is called as `Neuron` describes ``apply``, and holds nothing but parameters.
        bound: As in `Neuron`.
        **options: ``depth``, ``readout``, ``output_scale`` and ``output_bound``, as in `Neuron`.

    Returns:
        A `Neuron` whose particle is the parameters of one such module, as a nested dict.
    """
    from flax import nnx

    if isinstance(build, nnx.Module) or not callable(build):
        raise InputError("Pass the module's class, or a function of (num_features, rngs=).")

    def split(key: jax.Array, num_features: int) -> tuple[nnx.GraphDef, nnx.State]:
        module = build(num_features, rngs=nnx.Rngs(key))
        definition, params, *others = nnx.split(module, nnx.Param, ...)
        if jax.tree.leaves(others):
            raise InputError(
                "A neuron is a function of its parameters alone, but this module has other state, "
                "such as dropout keys or batch statistics."
            )
        return definition, params

    def init(key: jax.Array, num_features: int) -> Params:
        return nnx.to_pure_dict(split(key, num_features)[1])

    def apply(params: Params, graphs: jraph.GraphsTuple) -> jax.Array:
        # The fresh weights are replaced at once, so the compiler drops them.
        definition, state = split(jax.random.key(0), graphs.nodes.shape[-1])
        nnx.replace_by_pure_dict(state, params)
        return nnx.merge(definition, state)(graphs)

    apply.__name__ = getattr(build, "__name__", "module")
    return Neuron(apply, init, bound, **options)


Model: TypeAlias = Network | Neuron


def head_of(model: Model) -> Network | None:
    """A network with the model's γ and a(b), or None if it has no output weight.

    A particle that has one is a vector, with b last.
    """
    if isinstance(model, Network):
        return model
    if model.output_scale is None:
        return None
    return GCN(output_scale=model.output_scale, output_bound=model.output_bound)


def particle_template(model: Model, num_features: int, num_outputs: int = 1) -> Params:
    """The shapes and types of one particle's parameters."""
    if isinstance(model, Network):
        return jax.ShapeDtypeStruct((model.dimension(num_features) + num_outputs,), jnp.float32)
    hidden = _first_particle.eval_shape(model.init, num_features)
    if model.output_scale is None:
        return hidden
    size = sum(leaf.size for leaf in jax.tree.leaves(hidden))
    return jax.ShapeDtypeStruct((size + num_outputs,), jnp.float32)


# Through ``jit``, so that it is traced once.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _first_particle(init: Callable[[jax.Array, int], Params], num_features: int) -> Params:
    return init(jax.random.key(0), num_features)


def template_for(model: Model, schema: Schema) -> Params:
    """`particle_template` for data with these columns and targets."""
    return particle_template(model, schema.num_features, schema.num_outputs)


class Initialiser(NamedTuple):
    """Draws the particles that a run starts from. It holds only what their compilation needs."""

    prior: Prior
    init: Callable[[jax.Array, int], Params] | None
    """That of a `Neuron`. A network's particles are draws from the prior."""
    size: int
    """The number of features for ``init``, or else the length of a particle."""
    num_output_weights: int = 0
    """Those that follow the parameters from ``init``. They are draws from the prior."""

    @classmethod
    def of(cls, model: Model, prior: Prior, schema: Schema) -> "Initialiser":
        if isinstance(model, Network):
            return cls(prior, None, *template_for(model, schema).shape)
        return cls(
            prior, model.init, schema.num_features, schema.num_outputs * bool(head_of(model))
        )

    def __call__(self, key: jax.Array, num_particles: int) -> Params:
        if (init := self.init) is None:
            return self.prior.sample(key, (num_particles, self.size))
        params = jax.vmap(lambda key: init(key, self.size))(jax.random.split(key, num_particles))
        if not (size := self.num_output_weights):
            return params
        hidden = jnp.hstack([leaf.reshape(num_particles, -1) for leaf in jax.tree.leaves(params)])
        draws = self.prior.sample(
            jax.random.fold_in(key, 1), (num_particles, hidden.shape[1] + size)
        )
        return join(hidden, draws[:, -size:]).astype(jnp.float32)


def as_params(model: Model, params: PyTree[ArrayLike]) -> Params:
    """What a user gave as particles, as floating-point JAX arrays."""
    if isinstance(model, Network) and not isinstance(params, jax.Array):
        return jax.device_put(np.array(params, np.float32))

    def as_floats(leaf: ArrayLike) -> jax.Array:
        array = jnp.asarray(leaf)
        return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(jnp.float32)

    return jax.tree.map(as_floats, params)


def count_particles(params: Params) -> int:
    """The length of the leading axis."""
    return len(jax.tree.leaves(params)[0])
