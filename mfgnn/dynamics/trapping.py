"""The slowest autocorrelation of single particles, which shows a trapped cloud.

The predictions of a trapped cloud are steady, so they pass R-hat. But each particle is a chain of
its own, and a trapped one stays in its mode. Particles are compared through Φ on some graphs, which
ignores the symmetries of a neuron. The slowest function of Φ is found by time-lagged independent
component analysis (TICA), on the leading principal components.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.embedding.base import Embedding
from mfgnn.embedding.tiles import map_tiles, matmul
from mfgnn.model.neuron import Params, count_particles

# At a lag of half the averaged steps. Above it, the start still shows in the average.
MAX_AUTOCORRELATION = 0.5
NUM_PAIRS = 2048
_NUM_GRAPHS = 64
_NUM_COMPONENTS = 8
# Independent pairs give about √(2·components/pairs), so small clouds get fewer components.
_PAIRS_PER_COMPONENT = 128
# Components with less than this share of the largest variance are float32 rounding.
_ROUNDING = 1e-6


def lagged_pairs(num_clouds: int, num_particles: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Indices of particles, and for each of two clouds half the window apart, in order of time."""
    lag = -(-num_clouds // 2)
    total = (num_clouds - lag) * num_particles
    chosen = np.random.default_rng(0).choice(total, min(total, NUM_PAIRS), replace=False)
    earlier, particles = np.divmod(np.sort(chosen), num_particles)
    return particles, earlier, earlier + lag


def slowest_autocorrelation(
    embedding: Embedding, earlier: Params, later: Params, num_pairs: Any
) -> jax.Array:
    """The largest correlation that a linear function of Φ has between two times.

    Args:
        embedding: The graphs.
        earlier: Particles at one time.
        later: The same particles at another.
        num_pairs: How many of them are distinct, if some are repeated to fill a fixed shape.
    """
    graphs = evenly_spaced(embedding.num_graphs, _NUM_GRAPHS)
    both = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), earlier, later)
    outputs = map_tiles(lambda tile: embedding.outputs(tile)[graphs].T, both, embedding.tile)
    outputs = outputs.astype(jnp.float32) - outputs.mean(axis=0, dtype=jnp.float32)
    outputs /= jnp.abs(outputs).max() + 1e-30

    variances, axes = jnp.linalg.eigh(matmul(outputs.T, outputs) / len(outputs))
    variances, axes = variances[::-1][:_NUM_COMPONENTS], axes[:, ::-1][:, :_NUM_COMPONENTS]
    used = variances > _ROUNDING * variances[0]
    used &= jnp.arange(len(variances)) < jnp.maximum(num_pairs // _PAIRS_PER_COMPONENT, 1)
    whitened = matmul(outputs, axes * jnp.where(used, jax.lax.rsqrt(variances), 0))

    first, second = jnp.split(whitened, 2)
    lagged = matmul(first.T, second) / count_particles(earlier)
    return jnp.linalg.eigvalsh((lagged + lagged.T) / 2)[-1].clip(0, 1)


def evenly_spaced(size: int, most: int) -> np.ndarray:
    """At most ``most`` indices, spread over ``size``."""
    return np.linspace(0, size - 1, min(most, size)).astype(int)
