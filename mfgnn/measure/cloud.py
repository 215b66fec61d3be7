"""Empirical measures: one cloud of particles, and clouds pooled over time."""

import functools
import weakref
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arguments import count
from mfgnn.embedding.base import Embedding, equal_masses, pytree
from mfgnn.embedding.tiles import matmul, sum_tiles
from mfgnn.errors import InputError
from mfgnn.graphs.dataset import GraphDataset
from mfgnn.graphs.schema import Schema
from mfgnn.measure.base import Covariance, Measure
from mfgnn.model.networks import Network
from mfgnn.model.neuron import Model, Params, count_particles, particle_template


@jax.tree_util.register_pytree_node_class
class ParticleCloud(Measure):
    """A network of width h, seen as the measure that gives each neuron the mass 1/h.

    A cloud is a pytree whose leaves are those of ``params``.

    Args:
        model: The neuron.
        params: For `GCN` and `MPGNN`, an array of particles × (dim + 1) with u first and b last.
            For a `Neuron`, its pytree with a leading axis of particles. A further leading axis
            holds replicas.
        schema: The ``schema`` of the training data; other data is then checked against it.
    """

    def __init__(self, model: Model, params: Params, *, schema: Schema | None = None) -> None:
        if isinstance(model, Network) and not isinstance(params, jax.Array):
            params = np.asarray(params, np.float32)
        self.model, self.schema = model, schema
        self._params = jax.tree.map(_as_floats, params)
        template = particle_template(model, schema.num_features if schema else 1)
        if len({jax.tree.structure(template), jax.tree.structure(self.params)}) > 1:
            raise InputError(
                "The parameters do not have the structure that the model's init gives."
            )
        self._rank = jax.tree.leaves(template)[0].ndim
        if len(self._leading) not in (1, 2) or 0 in self._leading:
            raise InputError(
                "A cloud needs at least one particle, along a leading axis (after the replicas, "
                f"if there are any), but its parameters have shape {self._first.shape}."
            )

    @property
    def params(self) -> Params:
        return self._params

    @property
    def num_particles(self) -> int:
        return self._leading[-1]

    @property
    def num_replicas(self) -> int | None:
        return self._leading[0] if len(self._leading) == 2 else None

    def predict(self, data: GraphDataset | Embedding) -> jax.Array:
        """The mean of Φ over the particles: one f for each graph, after the axis of replicas."""
        embedding = self._embedded(data)
        # Risk, accuracy and gap each ask for the same predictions, which can take seconds.
        known = vars(self).setdefault("_predictions", weakref.WeakKeyDictionary())
        if embedding in known:
            return known[embedding]
        predictions = _predict(embedding, self.params, self.num_replicas is not None)
        if not isinstance(predictions, jax.core.Tracer):
            known[embedding] = predictions
        return predictions

    def covariance(self, data: GraphDataset | Embedding) -> Covariance:
        """The covariance of Φ between graphs, over the particles (divided by h)."""
        self._require_single("covariance")
        return CloudCovariance(self._embedded(data), self.params, self.predict(data))

    def sample(self, key: jax.Array, n: int) -> Params:
        """``n`` particles drawn with replacement."""
        self._require_single("sample")
        chosen = jax.random.randint(key, (count("n", n),), 0, self.num_particles)
        return jax.tree.map(lambda leaf: leaf[chosen], self.params)

    def __getitem__(self, replica: int | slice) -> Self:
        """The cloud of one replica, or those of a slice."""
        if self.num_replicas is None:
            raise InputError("This measure has no replicas to select from.")
        range(self.num_replicas)[replica]  # JAX would clamp an index that is out of range.
        return jax.tree.map(lambda leaf: leaf[replica], self)

    def pooled(self) -> Self:
        """All replicas merged into one measure."""
        if self.num_replicas is None:
            return self
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), self)

    def __repr__(self) -> str:
        replicas = "" if self.num_replicas is None else f"{self.num_replicas} replicas of "
        model = type(self.model).__name__
        return f"{type(self).__name__}({replicas}{self.num_particles} {model} particles)"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_predictions"}

    def tree_flatten(self) -> tuple[tuple[Params], tuple[Any, ...]]:
        return (self.params,), (self.model, self.schema, self._rank)

    @classmethod
    def tree_unflatten(cls, structure: tuple[Any, ...], children: tuple[Params]) -> Self:
        cloud = object.__new__(cls)
        cloud.model, cloud.schema, cloud._rank = structure
        (cloud._params,) = children
        return cloud

    @property
    def _first(self) -> jax.Array:
        return jax.tree.leaves(self.params)[0]

    @property
    def _leading(self) -> tuple[int, ...]:
        return self._first.shape[: max(self._first.ndim - self._rank, 0)]

    def _require_single(self, action: str) -> None:
        if self.num_replicas is not None:
            raise InputError(f"{action} needs one measure: select measure[r] or use .pooled().")

    def _embedded(self, data: GraphDataset | Embedding) -> Embedding:
        embedding = super()._embedded(data)
        if isinstance(data, GraphDataset):
            self.check_features(data.num_features)
        return embedding

    def check_features(self, num_features: int) -> None:
        """Raises a ValueError unless the particles suit graphs with this many feature columns."""
        template = particle_template(self.model, num_features)
        needed = [leaf.shape for leaf in jax.tree.leaves(template)]
        given = [leaf.shape[len(self._leading) :] for leaf in jax.tree.leaves(self.params)]
        if needed != given:
            raise InputError(
                f"Graphs with {num_features} feature columns need particles of shape "
                f"{', '.join(map(str, needed))}, but these have {', '.join(map(str, given))}."
            )


@jax.tree_util.register_pytree_node_class
class TimeAverage(ParticleCloud):
    """The particles of many moments of a run, pooled in order of time.

    It is an ensemble: its predictions are far less noisy than those of any network of width h.
    """


@pytree
class CloudCovariance(Covariance):
    embedding: Embedding
    params: Params
    mean: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.embedding.num_graphs, self.embedding.num_graphs

    @jax.jit
    def __matmul__(self, vectors: jax.Array) -> jax.Array:
        return self._sum(
            lambda centred, masses: matmul(centred * masses, matmul(centred.T, vectors))
        )

    @jax.jit
    def diagonal(self) -> jax.Array:
        return self._sum(lambda centred, masses: matmul(centred**2, masses))

    def _sum(self, function: Any) -> jax.Array:
        def on_tile(tile: Params, masses: jax.Array) -> jax.Array:
            return function(self.embedding.outputs(tile) - self.mean[:, None], masses)

        size = min(max(self.embedding.tile, 128), count_particles(self.params))
        return sum_tiles(on_tile, self.params, equal_masses(self.params), size)


def _as_floats(leaf: Any) -> jax.Array:
    array = jnp.asarray(leaf)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(jnp.float32)


@functools.partial(jax.jit, static_argnames="replicated")
def _predict(embedding: Embedding, params: Params, replicated: bool) -> jax.Array:
    return jax.lax.map(embedding.predict, params) if replicated else embedding.predict(params)
