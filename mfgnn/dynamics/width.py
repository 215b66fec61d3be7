"""Whether the width is too small for the time average to be near the Gibbs measure.

The force sees the slope of the loss averaged over the fluctuation of one cloud's predictions.
Unless the slope is linear, that differs from the slope at their mean, however long the run is.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arrays import evenly_spaced, take
from mfgnn.dynamics.average import Average
from mfgnn.dynamics.convergence import MIN_SCALE
from mfgnn.dynamics.forces import Forces
from mfgnn.dynamics.step_size import MAX_BIAS
from mfgnn.embedding.devices import gather, jit_wide
from mfgnn.model.neuron import Params

# One size, because each is a compilation.
_NUM_DRAWS = 256


def is_too_narrow(forces: Forces, params: Params, average: Average, labels: np.ndarray) -> bool:
    """Whether the fluctuation exceeds the labels, or biases the predictions by over `MAX_BIAS`."""
    fluctuation, scale = average.fluctuation(), average.scale()
    if fluctuation > max(math.sqrt(np.mean(np.square(labels, dtype=float))), 1):
        return True
    allowed = MAX_BIAS * max(scale, MIN_SCALE)
    if not (fluctuation > allowed and scale > 0):
        return False
    draws = np.concatenate(average.trace.stacked("predictions"))
    chosen = np.resize(evenly_spaced(len(draws), _NUM_DRAWS), _NUM_DRAWS)
    by_noise, by_bias = _slope_changes(forces, params, draws[chosen], allowed / scale)
    return bool(by_noise > by_bias)


@jit_wide
def _slope_changes(
    forces: Forces, params: Params, draws: jax.Array, bias: float
) -> tuple[jax.Array, jax.Array]:
    """How far the mean slopes are moved by the fluctuation, and by this relative bias."""
    monitored = forces.monitored()
    outputs = jax.eval_shape(monitored.embedding.predict, take(params, 0)).shape[1:]
    draws = draws.reshape(len(draws), -1, *outputs)
    labels = monitored.labels[evenly_spaced(len(monitored.labels), draws.shape[1])]

    def mean_slope(predictions: jax.Array) -> jax.Array:
        return jax.vmap(monitored.loss.slope, (0, None))(predictions, labels).mean(axis=0)

    mean = draws.mean(axis=0, keepdims=True)
    by_noise = mean_slope(draws) - mean_slope(mean)
    by_bias = mean_slope(draws + bias / 2 * mean) - mean_slope(draws - bias / 2 * mean)
    return gather((jnp.linalg.norm(by_noise), jnp.linalg.norm(by_bias)), forces.mesh)
