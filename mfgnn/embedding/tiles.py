"""Loops over tiles of particles, and the tile sizes that suit the hardware."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from mfgnn.arrays import Tree, backend, take
from mfgnn.memory_limits import accelerator_limit
from mfgnn.model.neuron import Params, count_particles

# With its input, its slope and one intermediate result.
BYTES_PER_ACTIVATION = 16
# So that the entries of any one array can be counted in 32 bits.
_MAX_ACTIVATIONS = 2**31
# The fewest particles that fill a CPU's vector units, and a tile whose products XLA does not split.
_CPU_PARTICLES_LAST, _SUMMED_ON_ONE_CORE = 32, 2**16


class TileSizes(NamedTuple):
    tile: int
    """Activations in one tile of particles."""
    summed: int
    """The same in a pass of a built-in network that keeps only sums."""
    particles_last: float
    """From so many particles in a tile, they are its last axis even if the types are more."""
    stored: int
    """Activations that are worth storing from the prediction to the pullback."""
    batch_nodes: int
    """Nodes in one batch of whole graphs."""
    concurrent_batches: int
    """Batches of a user's neuron in one pass of a loop, which a CPU gives to different threads."""
    window_graphs: int
    """Graphs of typical size in one window of a minibatch, at most."""
    part_nodes: int
    """Nodes of a large graph that are predicted at once."""
    dispatched: int
    """Activations that are queued on the device before the host waits for a result."""
    skeleton_fit: float
    """Activations that the device computes while the host fits a skeleton."""


# A tile takes 2 MB, about a core's cache. Sums take a larger one, which two cores can share.
_CPU = TileSizes(
    tile=2**17,
    summed=2**19,
    particles_last=_CPU_PARTICLES_LAST,
    stored=2**21,
    batch_nodes=256,
    concurrent_batches=2,
    window_graphs=16,
    part_nodes=2**10,
    dispatched=2**26,
    skeleton_fit=5e8,
)
# Chosen on an H100, which computes about 3·10¹¹ activations of a force in a second.
_ACCELERATOR = TileSizes(
    tile=2**26,
    summed=2**26,
    particles_last=math.inf,
    stored=2**27,
    batch_nodes=2**14,
    concurrent_batches=1,
    window_graphs=128,
    part_nodes=2**15,
    dispatched=2**36,
    skeleton_fit=2e11,
)


def tile_sizes(*, on_host: bool = False) -> TileSizes:
    """Tiles that stay in the caches of a CPU, or few, large launches on an accelerator."""
    return _CPU if on_host or backend() == "cpu" else _ACCELERATOR


def particles_per_deep_tile(size: int) -> int:
    """`particles_per_tile` for a user's neuron, of which each tile launches dozens of kernels.

    On an accelerator it takes up to a third of the memory.
    """
    if (limit := accelerator_limit()) is None:
        return particles_per_tile(size, minimum=16)
    fitting = min(limit // (3 * BYTES_PER_ACTIVATION), _MAX_ACTIVATIONS) // max(size, 1)
    return 1 << (max(fitting, 1).bit_length() - 1)


def particles_per_sum(size: int) -> int:
    """`particles_per_tile` for a pass of a built-in network that keeps only sums."""
    # XLA splits a larger product among threads. If each core is a device, that doubles its time.
    is_one_core = backend() == "cpu" and jax.sharding.get_abstract_mesh().manual_axes
    room = _SUMMED_ON_ONE_CORE if is_one_core else tile_sizes().summed
    return particles_per_tile(size, minimum=_CPU_PARTICLES_LAST, room=room)


def particles_per_tile(size: int, *, minimum: int = 8, room: int | None = None) -> int:
    """The power of two that fills a tile when each particle has ``size`` activations.

    The ``minimum`` gives way where it would take more memory than an accelerator's tile.
    """
    size, room = max(size, 1), room or tile_sizes().tile
    fitting = max(room // size, min(minimum, _ACCELERATOR.tile // size), 1)
    return 1 << (fitting.bit_length() - 1)


def pad_particles(params: Params, count: int) -> Params:
    """Repeats the last particle, which unlike zero is sure to be a valid one."""

    def pad(leaf: jax.Array) -> jax.Array:
        filler = jnp.broadcast_to(leaf[-1:], (count - len(leaf), *leaf.shape[1:]))
        return jnp.concatenate([leaf, filler])

    return params if count == count_particles(params) else jax.tree.map(pad, params)


def pad_with_masses(params: Params, masses: jax.Array, multiple: int) -> tuple[Params, jax.Array]:
    """Fills up to a multiple of particles, with some of zero mass."""
    spare = jnp.zeros((-len(masses) % multiple, *masses.shape[1:]), masses.dtype)
    return pad_particles(params, len(masses) + len(spare)), jnp.concatenate([masses, spare])


def _in_tiles(tree: Tree, size: int) -> Tree:
    return jax.tree.map(lambda leaf: leaf.reshape(len(leaf) // size, size, *leaf.shape[1:]), tree)


def map_tiles(function: Callable[[Params], Tree], params: Params, size: int) -> Tree:
    """Applies a function that has one result for each particle, ``size`` particles at a time."""
    count = count_particles(params)
    if count <= size:
        return function(params)
    results = jax.lax.map(function, _in_tiles(pad_particles(params, count + -count % size), size))
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:count], results)


def sum_tiles(
    function: Callable[[Params, jax.Array], Tree], params: Params, masses: jax.Array, size: int
) -> Tree:
    """Adds up ``function(tile, masses)``, which must ignore particles of zero mass."""
    if len(masses) <= size:
        return function(params, masses)
    tiles = _in_tiles(pad_with_masses(params, masses, size), size)
    return sum_over(lambda tile: function(*tile), tiles)


def sum_over(function: Callable[[PyTree], Tree], stacked: PyTree, *, at_once: int = 1) -> Tree:
    """Adds up a function over the leading axis of a pytree, so many entries at a time."""

    def add(total: Tree, entry: PyTree) -> tuple[Tree, None]:
        return jax.tree.map(jnp.add, total, function(entry)), None

    shapes = jax.eval_shape(lambda: function(take(stacked, 0)))
    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), stacked, unroll=at_once)[0]
