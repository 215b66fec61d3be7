"""The plain path: one neuron, vmapped over the particles, on a padded jraph batch.

It serves users' neurons, and is the reference for the tuned kernels.
"""

import jax
import jraph
from jaxtyping import Array, Float

from mfgnn.embedding.base import Embedding, pytree, static
from mfgnn.embedding.tiles import map_tiles, matmul, precision, sum_tiles
from mfgnn.errors import InputError
from mfgnn.model.neuron import Model, Params


@pytree
class JraphBatch(Embedding):
    """Graphs whose last entry is padding, and is left out of every result."""

    graphs: jraph.GraphsTuple
    model: Model = static()

    @property
    def num_graphs(self) -> int:
        return self.graphs.n_node.shape[-1] - 1

    @property
    def width(self) -> int:
        return self.graphs.nodes.shape[-2] + self.graphs.senders.shape[-1]

    def outputs(self, params: Params) -> Float[Array, "graphs particles"]:
        return jax.vmap(self._neuron, out_axes=1)(params)

    def weighted_sum(
        self, params: Params, masses: Float[Array, " particles"]
    ) -> Float[Array, " graphs"]:
        return sum_tiles(
            lambda tile, masses: matmul(self.outputs(tile), masses), params, masses, self.tile
        )

    def pullback(self, params: Params, cotangent: Float[Array, " graphs"]) -> Params:
        gradient = jax.grad(lambda particle: matmul(cotangent, self._neuron(particle)))
        return map_tiles(jax.vmap(gradient), params, self.tile)

    def _neuron(self, particle: Params) -> Float[Array, " graphs"]:
        with jax.default_matmul_precision(precision()):
            values = self.model.apply(particle, self.graphs)
        if values.shape != (self.num_graphs + 1,):
            raise InputError(
                "A neuron's apply must return one number for each graph of the batch: shape "
                f"({self.num_graphs + 1},), not {values.shape}."
            )
        return values[:-1]
