"""The interface of every embedding."""

import abc
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mfgnn.arrays import Tensor, Tree, pytree
from mfgnn.embedding.factors import Factors
from mfgnn.embedding.tiles import particles_per_deep_tile, particles_per_tile
from mfgnn.errors import InputError
from mfgnn.graphs.scaling import Values
from mfgnn.model.networks import Network
from mfgnn.model.neuron import Params, count_particles

Masses: TypeAlias = Float[Array, " particles"]
PerExample: TypeAlias = Float[Array, "examples outputs"]
Outputs: TypeAlias = Float[Array, "examples outputs particles"]
Potential: TypeAlias = Float[Array, " particles"]
Count: TypeAlias = int | Tensor | None
Slope: TypeAlias = Callable[..., PerExample]


class Embedding(abc.ABC):
    """Φ(w, X_i) for the examples of one data set. It is a pytree, and every method is pure.

    ``params`` has one leading axis of particles. Φ has an axis of outputs, which only `predict`
    squeezes. Only `outputs` holds examples × particles; the other methods work in tiles and take
    any number of particles.
    """

    @property
    @abc.abstractmethod
    def num_examples(self) -> int: ...

    @property
    @abc.abstractmethod
    def cost(self) -> int:
        """How many activations one particle takes."""

    @property
    def peak_size(self) -> int:
        """How many of them are in memory at once."""
        return self.cost

    @property
    def tile(self) -> int:
        """How many particles to give `outputs` at a time."""
        size = max(self.peak_size, self.num_examples)
        if self.is_deep:
            return particles_per_deep_tile(size)
        return particles_per_tile(size, minimum=16)

    @property
    def is_deep(self) -> bool:
        """Whether it runs a user's neuron on whole batches."""
        return False

    @abc.abstractmethod
    def outputs(self, params: Params) -> Outputs:
        """Φ(w_p, X_i) for one tile of particles."""

    @abc.abstractmethod
    def weighted_sum(self, params: Params, masses: Masses) -> PerExample:
        """Σ_p mass_p·Φ(w_p, X_i)."""

    @abc.abstractmethod
    def potential_and_pullback(
        self, params: Params, cotangent: PerExample
    ) -> tuple[Potential, Params]:
        """Σ_i cotangent_i·Φ(w, X_i) at each particle w, and its gradient in w."""

    def potential(self, params: Params, cotangent: PerExample) -> Potential:
        """The first of these alone. The compiler drops the work for the second."""
        return self.potential_and_pullback(params, cotangent)[0]

    def pullback(self, params: Params, cotangent: PerExample) -> Params:
        """The second alone."""
        return self.potential_and_pullback(params, cotangent)[1]

    def predict(self, params: Params) -> jax.Array:
        """The mean of Φ over the particles, as users see it: a vector if there is one output."""
        return squeeze_outputs(self.weighted_sum(params, equal_masses(params)))

    def num_outputs(self, template: Params) -> int:
        """The number of outputs of particles that have the shapes of this one."""
        tile = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), template)
        return jax.eval_shape(type(self).outputs, self, tile).shape[1]

    def gradient(self, params: Params, masses: Masses, slope: Slope, *rows: jax.Array) -> Params:
        """The pullback of ``slope(predictions, *rows)``, which acts example by example.

        This is the whole cost of a step. It is one method so that an embedding can keep the
        activations of the prediction for the pullback.
        """
        return self.pullback(params, slope(self.weighted_sum(params, masses), *rows))

    def select(self, examples: Int[Array, " selected"], count: Count = None) -> "Embedding":
        """These distinct examples. With ``count``, those after the first so many give zero.

        Both arguments may be traced. It saves most work on ``embed(..., minibatches=True)``.
        """
        active = jnp.arange(len(examples)) < (len(examples) if count is None else count)
        return _Subset(self, jnp.where(active, examples, self.num_examples))

    @property
    def network(self) -> Network | None:
        """The model of `factors`, without assembling them."""
        return None

    @property
    def head(self) -> Network | None:
        """A network with the a(b) of the model, or None if that has no output weight."""
        return self.network

    def factors(self) -> Factors | None:
        """Z and P, or None if it holds no such matrices, as for a user's neuron."""
        return None

    def require_factors(self) -> Factors:
        """`factors`, for a caller that cannot do without them."""
        if (factors := self.factors()) is None:
            raise InputError("A Gibbs measure needs the graphs, or the embedding of a new Problem.")
        return factors

    def host_factors(self, dtype: type = np.float64) -> Factors:
        """The same in NumPy and SciPy. With fingerprints, Z is sparse."""
        return self.require_factors().on_host(dtype)


class InParts(Embedding):
    """Examples that are spread over the slots of other embeddings, each of which is a part."""

    @abc.abstractmethod
    def _map(self, function: Callable[[Embedding], jax.Array], params: Params) -> jax.Array:
        """Each example's row of ``function(part)``, which evaluates these particles."""

    @abc.abstractmethod
    def _sum(self, function: Callable[..., Tree], like: Tree, *rows: jax.Array) -> Tree:
        """The sum of ``function(part, *its rows)`` over the parts. An empty slot's row is zero.

        The sum has the shapes of ``like``, with a leading axis of particles.
        """

    def outputs(self, params: Params) -> Outputs:
        return self._map(lambda part: part.outputs(params), params)

    def weighted_sum(self, params: Params, masses: Masses) -> PerExample:
        return self._map(lambda part: part.weighted_sum(params, masses), params)

    def potential_and_pullback(
        self, params: Params, cotangent: PerExample
    ) -> tuple[Potential, Params]:
        like = equal_masses(params), params
        return self._sum(lambda part, x: part.potential_and_pullback(params, x), like, cotangent)

    def gradient(self, params: Params, masses: Masses, slope: Slope, *rows: jax.Array) -> Params:
        def masked(predictions: PerExample, is_filled: jax.Array, *rows: jax.Array) -> PerExample:
            return jnp.where(is_filled[:, None], slope(predictions, *rows), 0)

        def on_part(part: Embedding, *rows: jax.Array) -> Params:
            return part.gradient(params, masses, masked, *rows)

        return self._sum(on_part, params, jnp.ones(self.num_examples, bool), *rows)


@pytree
class _Subset(InParts):
    """Some rows of an embedding, which is evaluated whole. The row past its end gives zero."""

    whole: Embedding
    examples: Int[Array, " selected"]

    @property
    def num_examples(self) -> int:
        return self.examples.shape[-1]

    @property
    def cost(self) -> int:
        return self.whole.cost

    @property
    def peak_size(self) -> int:
        return max(self.whole.peak_size, self.whole.num_examples)

    def _map(self, function: Callable[[Embedding], jax.Array], params: Params) -> jax.Array:
        return gather_rows(function(self.whole), self.examples)

    def _sum(self, function: Callable[..., Tree], like: Tree, *rows: jax.Array) -> Tree:
        size = self.whole.num_examples
        return function(self.whole, *(scatter_rows(x, self.examples, size) for x in rows))


def gather_rows(values: jax.Array, rows: Tensor) -> jax.Array:
    """``values[rows]``, with zero for the row just past the end."""
    return jnp.concatenate([values, jnp.zeros_like(values[:1])])[rows]


def scatter_rows(values: jax.Array, rows: Tensor, size: int) -> jax.Array:
    """The inverse of `gather_rows`, for distinct rows.

    A spare row keeps every index in bounds. With XLA's flag for deterministic operations, a GPU
    writes a row that it should drop into the next entry of a ``vmap``.
    """
    empty = jnp.zeros((size + 1, *values.shape[rows.ndim :]), values.dtype)
    return empty.at[rows].set(values)[:size]


def equal_masses(params: Params) -> Masses:
    """1/h for each of h particles."""
    count = count_particles(params)
    return jnp.full(count, 1 / count, jax.tree.leaves(params)[0].dtype)


def squeeze_outputs(values: Values) -> Values:
    """Examples × outputs in the shape that users and losses see: a vector for one output."""
    return values[:, 0] if values.shape[1] == 1 else values


def by_example(values: Values, num_examples: int) -> Values:
    """A flat vector with the outputs of each example side by side, in the shape that users see."""
    return squeeze_outputs(values.reshape(num_examples, -1))


def sum_outputs(values: Values) -> Values:
    """The sum over the outputs of a vector, or of a matrix with a last axis of outputs."""
    return values if values.ndim == 1 else values.sum(axis=1)


def expand_outputs(values: Values) -> Values:
    """The inverse of `squeeze_outputs`."""
    return values.reshape(len(values), -1)
