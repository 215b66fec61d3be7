"""The target that a step sees: all graphs or a minibatch, on one device or on several."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from mfgnn.embedding.base import pytree, static
from mfgnn.embedding.batches import Batches
from mfgnn.embedding.devices import Sharded
from mfgnn.measure.target import Target

# With minibatches, the graphs whose predictions are recorded: two steps' worth, within these.
_FEWEST_WATCHED, _MOST_WATCHED = 64, 512


@pytree
class Forces:
    """A target, how many of its batches a step draws, and the mesh that splits its particles."""

    target: Target
    drawn: int | None = static()
    mesh: Mesh | None = static()

    @property
    def cost(self) -> int:
        """Activations for each particle in one step."""
        embedding = self.target.embedding
        return embedding.cost if self.drawn is None else self.drawn * embedding.width

    def at(self, key: jax.Array, alpha: ArrayLike) -> Target:
        """The target of one step. A minibatch's force is an unbiased estimate of the full one."""
        target = dataclasses.replace(self.target, alpha=jnp.asarray(alpha))
        if self.drawn is not None:
            total = self._batches.num_batches
            chosen = jax.random.choice(key, total, (self.drawn,), replace=False)
            target = self._restricted(target, chosen)
            target = dataclasses.replace(target, weights=target.weights * (total / self.drawn))
        return self._split(target)

    def watched(self) -> Target:
        """The graphs whose predictions are recorded: with minibatches, a fixed sample."""
        if self.drawn is None:
            return self._split(self.target)
        target = self._restricted(self.target, jnp.arange(self._num_watched))
        return self._split(
            dataclasses.replace(target, weights=target.weights / target.weights.sum())
        )

    def share_of_places_filled(self) -> float:
        """The share of the watched predictions that belong to a graph, and not to padding."""
        if self.drawn is None:
            return 1.0
        slots = np.asarray(self._batches.slots)[: self._num_watched]
        return float(np.mean(slots < self._batches.num_graphs))

    @property
    def _num_watched(self) -> int:
        assert self.drawn is not None
        total, graphs = self._batches.num_batches, self._batches.num_graphs
        fewest, most = (-(-size * total // graphs) for size in (_FEWEST_WATCHED, _MOST_WATCHED))
        return min(max(2 * self.drawn, fewest), most, total)

    @property
    def _batches(self) -> Batches:
        assert isinstance(self.target.embedding, Batches)
        return self.target.embedding

    def _restricted(self, target: Target, chosen: jax.Array) -> Target:
        embedding, graphs = self._batches.take(chosen)
        labels = jnp.take(target.labels, graphs, mode="clip")
        weights = jnp.take(target.weights, graphs, mode="fill", fill_value=0)
        return dataclasses.replace(target, embedding=embedding, labels=labels, weights=weights)

    def _split(self, target: Target) -> Target:
        if self.mesh is None:
            return target
        return dataclasses.replace(target, embedding=Sharded(target.embedding, self.mesh))
