"""Whether the width is too small for the time average to be near the Gibbs measure.

The force sees the slope of the loss averaged over the fluctuation of one cloud's predictions.
Unless the slope is linear, that differs from the slope at their mean, however long the run is.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arrays import evenly_spaced, namespace
from mfgnn.dynamics.average import rms
from mfgnn.dynamics.convergence import MIN_SCALE
from mfgnn.dynamics.forces import Forces
from mfgnn.dynamics.step_size import MAX_BIAS
from mfgnn.embedding.devices import gather, jit_wide
from mfgnn.measure.problem import Problem

# One size, because each is a compilation.
_NUM_DRAWS = 256


def is_too_narrow(problem: Problem, forces: Forces, draws: Any) -> Any:
    """Whether the fluctuation exceeds the labels, or biases the predictions by over `MAX_BIAS`.

    ``draws`` are the recorded predictions as replicas × time × entries, on the host or traced.
    """
    numpy = namespace(draws)
    scale, fluctuation = (rms(each(draws, axis=1)) for each in (numpy.mean, numpy.std))
    labels = numpy.asarray(problem.labels)
    label_scale = 1 if problem.schema.classes else numpy.sqrt(numpy.nanmean(labels**2)).clip(1)
    allowed = MAX_BIAS * numpy.maximum(scale, MIN_SCALE)
    may_be_biased = (fluctuation > allowed) & (scale > 0)
    draws = numpy.concatenate(draws)
    if numpy is np:
        if fluctuation > label_scale or not may_be_biased:
            return bool(fluctuation > label_scale)
        draws = draws[np.resize(evenly_spaced(len(draws), _NUM_DRAWS), _NUM_DRAWS)]
    test = _compiled_noise_outweighs if numpy is np else _noise_outweighs
    is_biased = numpy.asarray(test(forces, draws, allowed / scale, problem.num_outputs))
    return (fluctuation > label_scale) | (may_be_biased & is_biased)


def _noise_outweighs(forces: Forces, draws: jax.Array, bias: Any, num_outputs: int) -> jax.Array:
    """Whether the fluctuation moves the mean slopes further than this relative bias would."""
    monitored = forces.monitored()
    draws = draws.reshape(len(draws), -1, num_outputs) if num_outputs > 1 else draws
    labels = monitored.labels[evenly_spaced(len(monitored.labels), draws.shape[1])]

    def mean_slope(predictions: jax.Array) -> jax.Array:
        return jax.vmap(monitored.loss.slope, (0, None))(predictions, labels).mean(axis=0)

    mean = draws.mean(axis=0, keepdims=True)
    by_noise = mean_slope(draws) - mean_slope(mean)
    by_bias = mean_slope(draws + bias / 2 * mean) - mean_slope(draws - bias / 2 * mean)
    return gather(jnp.linalg.norm(by_noise) > jnp.linalg.norm(by_bias), forces.mesh)


_compiled_noise_outweighs = jit_wide(_noise_outweighs, static_argnums=3)
