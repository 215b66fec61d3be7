"""A neuron as users write it, for the benchmarks that need one."""

import jax
import jax.numpy as jnp
import jraph

import mfgnn as mf


def gin(width: int = 8, helpers: bool = False, depth: int | None = None) -> mf.Neuron:
    """A graph isomorphism network of two layers, each with a perceptron of two.

    With a ``depth`` it is the same function, but leaves the pooling to the library.
    """
    from flax import nnx

    def aggregate(values: jax.Array, graphs: jraph.GraphsTuple) -> jax.Array:
        return jraph.segment_sum(values[graphs.senders], graphs.receivers, len(values))

    def pool(values: jax.Array, graphs: jraph.GraphsTuple) -> jax.Array:
        count = len(graphs.n_node)
        owners = jnp.repeat(jnp.arange(count), graphs.n_node, total_repeat_length=len(values))
        return jraph.segment_mean(values, owners, count)

    neighbours, readout = (mf.aggregate, mf.pool) if helpers else (aggregate, pool)

    class Layer(nnx.Module):
        def __init__(self, size: int, rngs: nnx.Rngs) -> None:
            self.inner = nnx.Linear(size, width, rngs=rngs)
            self.outer = nnx.Linear(width, width, rngs=rngs)

        def __call__(self, values: jax.Array, graphs: jraph.GraphsTuple) -> jax.Array:
            return jnp.tanh(self.outer(jnp.tanh(self.inner(values + neighbours(values, graphs)))))

    class GIN(nnx.Module):
        def __init__(self, num_features: int, *, rngs: nnx.Rngs) -> None:
            self.first, self.second = Layer(num_features, rngs), Layer(width, rngs)
            self.output = nnx.Linear(width, 1, rngs=rngs)

        def __call__(self, graphs: jraph.GraphsTuple) -> jax.Array:
            hidden = self.second(self.first(graphs.nodes, graphs), graphs)
            values = jnp.tanh(self.output(hidden))[:, 0]
            return values if depth else readout(values, graphs)

    return mf.flax_neuron(GIN, bound=1.0, depth=depth)
