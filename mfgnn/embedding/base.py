"""The interface of every kernel."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mfgnn.embedding.tiles import map_tiles, matmul, particles_per_tile
from mfgnn.model.neuron import Params, count_particles

Class = TypeVar("Class", bound=type)


def static() -> Any:
    """A field that is part of a pytree's structure and not one of its leaves."""
    return dataclasses.field(metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
def pytree(cls: Class) -> Class:
    """Makes a class a frozen dataclass that JAX can trace."""
    frozen: Any = dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    return jax.tree_util.register_dataclass(frozen)


def is_traced(*trees: Any) -> bool:
    """Whether any leaf belongs to a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


class Embedding(abc.ABC):
    """Φ(w, X_i) for the graphs of one data set. Embeddings are pytrees, and every method is pure.

    ``params`` has one leading axis of particles. Only `outputs` returns graphs × particles; the
    other methods work in tiles and take any number of particles.
    """

    @property
    @abc.abstractmethod
    def num_graphs(self) -> int: ...

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """How many activations one particle needs in memory at once."""

    @property
    def cost(self) -> int:
        """How many activations one particle needs in all."""
        return self.width

    @abc.abstractmethod
    def outputs(self, params: Params) -> Float[Array, "graphs particles"]:
        """Φ(w_p, X_i) for one tile of particles."""

    @abc.abstractmethod
    def weighted_sum(
        self, params: Params, masses: Float[Array, " particles"]
    ) -> Float[Array, " graphs"]:
        """Σ_p mass_p·Φ(w_p, X_i)."""

    @abc.abstractmethod
    def pullback(self, params: Params, cotangent: Float[Array, " graphs"]) -> Params:
        """∇_w Σ_i cotangent_i·Φ(w, X_i) at each particle."""

    def predict(self, params: Params) -> Float[Array, " graphs"]:
        """The mean of Φ over the particles."""
        return self.weighted_sum(params, equal_masses(params))

    def potential(
        self, params: Params, cotangent: Float[Array, " graphs"]
    ) -> Float[Array, " particles"]:
        """Σ_i cotangent_i·Φ(w, X_i) at each particle."""
        return map_tiles(lambda tile: matmul(cotangent, self.outputs(tile)), params, self.tile)

    def gradient(
        self,
        params: Params,
        masses: Float[Array, " particles"],
        slope: Callable[..., jax.Array],
        *per_graph: jax.Array,
    ) -> Params:
        """The pullback of ``slope(predictions, *per_graph)``, which acts graph by graph.

        This is the whole cost of a step. It is one method so that a kernel can keep the
        activations of the prediction for the pullback.
        """
        return self.pullback(params, slope(self.weighted_sum(params, masses), *per_graph))

    @property
    def tile(self) -> int:
        """How many particles to hand to `outputs` at a time."""
        return particles_per_tile(max(self.width, self.num_graphs), least=16)


@jax.jit
def compiled_outputs(embedding: Embedding, params: Params) -> Float[Array, "graphs particles"]:
    """`Embedding.outputs`, for a loop over tiles on the host."""
    return embedding.outputs(params)


def equal_masses(params: Params) -> Float[Array, " particles"]:
    count = count_particles(params)
    return jnp.full(count, 1 / count, jax.tree.leaves(params)[0].dtype)
