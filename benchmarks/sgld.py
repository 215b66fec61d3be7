"""BlackJAX's SGLD on the precomputed-autodiff model, with all graphs or with minibatches.

Minibatches are packed to a budget of nodes, so that little is padding, and each epoch visits them
in a new order. `surrogate` gives the same chain a hundred times faster, to search for its best
settings; only `real` is ever timed.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import baselines
import jax
import jax.numpy as jnp
import numpy as np

import mfgnn as mf
from mfgnn.embedding.batches import Packing, pack
from mfgnn.embedding.factors import Factors


class Batches(NamedTuple):
    """``losses(params, *arrays)`` of one batch, and each graph's weight in the risk."""

    arrays: tuple[Any, ...]
    weights: Any


def packing(data: mf.GraphDataset, batch_nodes: int | None) -> Packing:
    if batch_nodes is None:
        return Packing(np.zeros(len(data), int), np.arange(len(data)))
    return pack(data.graphs.n_node, batch_nodes)


def real(data: mf.GraphDataset, batch_nodes: int | None, embedded: Any = None) -> Batches:
    """Batches for `baselines.losses`, of these node embeddings or those of the default GCN."""
    packed, sizes = packing(data, batch_nodes), data.graphs.n_node
    embedded = baselines.precomputed(data)[0] if embedded is None else embedded
    batch, position = packed.positions(sizes)
    num_batches, places = packed.examples.shape
    nodes = np.zeros((num_batches, position.max() + 1, embedded.shape[1]), np.float32)
    owners = np.full(nodes.shape[:2], places, np.int32)
    nodes[batch, position], owners[batch, position] = embedded, np.repeat(packed.slot, sizes)
    arrays = nodes, owners, np.maximum(packed.table(sizes), 1), packed.table(data.labels)
    return jax.device_put(Batches(arrays, _weights(packed)))


def surrogate(data: mf.GraphDataset, batch_nodes: int | None, skeleton: Factors) -> Batches:
    """The same batches, for `skeleton_losses`. The factors are dense, and on the host."""
    packed = packing(data, batch_nodes)
    pooling = np.pad(skeleton.pooling, ((0, 1), (0, 0)))[packed.examples]
    points = np.broadcast_to(skeleton.types.T, (len(pooling), *skeleton.types.T.shape))
    return jax.device_put(Batches((points, pooling, packed.table(data.labels)), _weights(packed)))


def skeleton_losses(params: Any, points: Any, pooling: Any, labels: Any) -> jax.Array:
    types = jnp.tanh(params[:, -1]) @ jnp.tanh(params[:, :-1] @ points) / len(params)
    return jax.nn.softplus(-labels * (pooling @ types))


def epochs(batches: Batches, num_steps: int, seed: int) -> np.ndarray:
    """The batch of each step."""
    count = len(batches.weights)
    order = np.tile(np.arange(count, dtype=np.int32), (-(-num_steps // count), 1))
    return np.random.default_rng(seed).permuted(order, axis=1).ravel()[:num_steps]


@functools.partial(jax.jit, static_argnames=("losses", "shape"))
def chain(
    losses: Callable[..., jax.Array],
    batches: Batches,
    order: jax.Array,
    key: jax.Array,
    alpha: float,
    step_size: float,
    stride: int,
    shape: tuple[int, int, int],
) -> jax.Array:
    """Every ``stride``-th cloud from a start at the prior: ``shape`` is clouds × h × size."""
    import blackjax  # Importing it fixes JAX's devices, which other benchmarks must choose.

    def log_density(params: jax.Array, batch: Batches) -> jax.Array:
        risk = batch.weights @ losses(params, *batch.arrays)
        return -jnp.sum(params**2) / 2 - alpha * len(params) * risk

    sampler = blackjax.sgld(jax.grad(log_density))
    start_key, noise_key = jax.random.split(key)

    def step(index: jax.Array, params: jax.Array) -> jax.Array:
        batch = jax.tree.map(lambda leaf: leaf[order[index]], batches)
        return sampler.step(jax.random.fold_in(noise_key, index), params, batch, step_size)

    def record(params: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (jax.lax.fori_loop(first, first + stride, step, params),) * 2

    start = jax.random.normal(start_key, shape[1:])
    return jax.lax.scan(record, start, stride * jnp.arange(shape[0]))[1]


def _weights(packed: Packing) -> np.ndarray:
    size = len(packed.batch)
    return packed.table(np.full(size, len(packed.examples) / size))
