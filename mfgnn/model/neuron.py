"""A neuron that the user writes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import jraph

from mfgnn.arguments import positive_finite
from mfgnn.errors import InputError
from mfgnn.model.networks import Network

Params: TypeAlias = Any
"""A pytree of arrays. In a cloud every leaf has a leading axis of particles."""


@dataclasses.dataclass(frozen=True, repr=False)
class Neuron:
    """Any function Φ(w, X) of one particle and a batch of graphs.

    Args:
        apply: ``apply(params, graphs)`` gives one number for each graph of a padded
            ``jraph.GraphsTuple``. Each edge is listed once in each direction and there are no
            self-loops. What it gives for padding graphs, which may have no nodes, is ignored, but
            its gradient there must be finite.
        init: ``init(key, num_features)`` draws the parameters of one neuron: any pytree of
            floating-point arrays. Runs start from such draws.
        bound: sup |Φ|, if it is known.
    """

    apply: Callable[[Params, jraph.GraphsTuple], jax.Array]
    init: Callable[[jax.Array, int], Params]
    bound: float | None = None

    def __post_init__(self) -> None:
        if not (callable(self.apply) and callable(self.init)):
            raise InputError("A Neuron takes apply(params, graphs) and init(key, num_features).")
        if self.bound is not None:
            positive_finite("bound", self.bound)

    def output_limit(self, largest_graph: int) -> float:
        """sup |Φ| as the user stated it, or infinity."""
        return math.inf if self.bound is None else self.bound

    def __repr__(self) -> str:
        return f"Neuron({getattr(self.apply, '__name__', 'apply')}, bound={self.bound})"


Model: TypeAlias = Network | Neuron


def particle_template(model: Model, num_features: int) -> Params:
    """The shapes and types of one particle's parameters."""
    if isinstance(model, Network):
        return jax.ShapeDtypeStruct((model.dimension(num_features) + 1,), jnp.float32)
    return jax.eval_shape(lambda: model.init(jax.random.key(0), num_features))


def count_particles(params: Params) -> int:
    """The length of the leading axis."""
    return len(jax.tree.leaves(params)[0])
