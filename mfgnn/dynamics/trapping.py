"""Two tests for a trapped cloud, whose predictions are steady and so pass R-hat.

1. Each particle is a chain of its own, and a trapped one stays in its mode. Particles are compared
   through Φ on some graphs, which ignores the symmetries of a neuron. The slowest function of Φ is
   found by time-lagged independent component analysis (TICA) on the leading principal components.
2. That cannot show a mode that holds no particle. But the predictions induce the density
   π·exp(θ·Φ) of one particle, in which an empty mode is far higher than the occupied ones. A
   multi-start search looks for it.

References:
    Pérez-Hernández et al., Identification of slow molecular order parameters for Markov model
    construction, Journal of Chemical Physics, 2013.
    Riedmiller and Braun, A direct adaptive method for faster backpropagation learning: the RPROP
    algorithm, IEEE International Conference on Neural Networks, 1993.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from mfgnn.arrays import Tensor, evenly_spaced, matmul, namespace, take
from mfgnn.compilation import Program
from mfgnn.embedding.base import Embedding
from mfgnn.embedding.matrices import output_rows
from mfgnn.embedding.one_off import one_off
from mfgnn.embedding.tiles import map_tiles
from mfgnn.linalg import blocks
from mfgnn.measure.target import Target, risk_slopes
from mfgnn.model.neuron import Params
from mfgnn.model.priors import log_prior, prior_score, scattered_values

# At a lag of half the averaged steps. Above it, the start still shows in the average.
MAX_AUTOCORRELATION = 0.5
NUM_PAIRS = 2048
_NUM_GRAPHS = 64
_NUM_COMPONENTS = 8
# Independent pairs give about √(2·components/pairs), so small clouds get fewer components.
_PAIRS_PER_COMPONENT = 128
# Components with less than this share of the largest variance are float32 rounding.
_ROUNDING = 1e-6

NUM_CLOUDS = 32
_NUM_STARTS, _NUM_OCCUPIED, _ITERATIONS = 160, 32, 80
# Starts lie up to this many times as far out as draws from the prior.
_MAX_START_SCALE = 4096
# A higher mode may be narrower. So it must be this much higher in log density, and by one more
# for each parameter.
_MARGIN = 10
# Noise in θ lets particles climb further than that within their own mode, by up to this factor.
_MAX_CLIMB = 4


def lagged_pairs(num_clouds: int, num_particles: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Indices of particles, and for each of two clouds half the window apart, in order of time."""
    lag = -(-num_clouds // 2)
    total = (num_clouds - lag) * num_particles
    chosen = np.random.default_rng(0).choice(total, min(total, NUM_PAIRS), replace=False)
    earlier, particles = np.divmod(np.sort(chosen), num_particles)
    return particles, earlier, earlier + lag


def sampled_examples(num_examples: int) -> np.ndarray:
    """The examples on which particles are compared."""
    return evenly_spaced(num_examples, _NUM_GRAPHS)


def sampled_outputs(embedding: Embedding, params: Params, examples: Tensor) -> jax.Array:
    """Φ on these examples, with one row for each particle."""
    some = embedding.select(jnp.asarray(examples))
    return map_tiles(functools.partial(output_rows, some), params, some.tile).astype(jnp.float32)


def slowest_autocorrelation(outputs: Tensor, num_pairs: int) -> Tensor:
    """The largest correlation that a linear function of Φ has between two times.

    Args:
        outputs: `sampled_outputs` of some particles at one time, followed by the same particles at
            another, in NumPy or JAX.
        num_pairs: How many particles are distinct, if some are repeated to fill a fixed shape.
    """
    numpy = namespace(outputs)
    outputs = outputs - outputs.mean(axis=0)
    outputs *= 1 / (numpy.maximum(outputs.max(), -outputs.min()) + 1e-30)

    size = min(max(num_pairs // _PAIRS_PER_COMPONENT, 1), _NUM_COMPONENTS)
    variances, axes = numpy.linalg.eigh(matmul(outputs.T, outputs) / len(outputs))
    variances, axes = variances[-size:], axes[:, -size:]
    resolved = numpy.where(variances > _ROUNDING * variances[-1], variances, numpy.inf)
    earlier, later = numpy.split(matmul(outputs, axes * resolved**-0.5), 2)

    lagged = matmul(earlier.T, later) / len(earlier)
    return numpy.linalg.eigvalsh((lagged + lagged.T) / 2)[-1].clip(0, 1)


class EmptyMode(NamedTuple):
    """The highest mode that a search found, against the highest one that holds particles."""

    change: Tensor
    """The difference in Φ, as examples × outputs."""
    gain: Tensor
    """A lower limit on the difference in log mass."""
    traps: Tensor
    """Whether moving one whole particle there would raise the density of the cloud by far."""


@np.errstate(all="ignore")
def find_empty_mode(target: Target, exact: Embedding, clouds: Params, num_clouds: int) -> EmptyMode:
    """Searches the density that the predictions induce for a place that no particle has found.

    The first half of the clouds guides the search and the second tests its result, so that noise
    in the predictions does not pass for a mode. The clouds are on the host, or traced.

    Args:
        target: The density of the run, which may be padded with examples of weight zero.
        exact: Its graphs without a skeleton, which is inaccurate far from the cloud.
        clouds: Clouds from after the burn-in along a leading axis, in order of time.
        num_clouds: How many of them are distinct, if some are repeated to fill a fixed shape.
    """
    numpy, (size, width) = namespace(clouds), jax.tree.leaves(clouds)[0].shape[:2]
    search, half = _search if numpy is jnp else _compiled_search, size // 2
    modes, log_priors, *rows = jax.tree.map(numpy.asarray, search(target, clouds))
    slopes, curvatures = rows[0][:, : exact.num_examples], rows[1][: exact.num_examples]
    cotangent, evaluator = slopes[:half].mean(axis=0), one_off(exact, modes)
    heights = numpy.nan_to_num(log_priors - evaluator.potential(modes, cotangent), nan=-np.inf)
    # A particle that climbed much further than the others did not lie in the mode that it reached.
    # If all climbed far, they are compared where they lie.
    dimension = sum(leaf[0].size for leaf in jax.tree.leaves(modes))
    climbs, slack = heights[:_NUM_OCCUPIED] - heights[-_NUM_OCCUPIED:], dimension + _MARGIN
    is_near = climbs <= numpy.minimum(numpy.median(climbs), _MAX_CLIMB * slack) + slack
    others = np.arange(_NUM_OCCUPIED, len(heights)) >= len(heights) - _NUM_OCCUPIED
    is_occupied = numpy.concatenate([is_near, others])
    pair = numpy.stack([numpy.where(is_occupied, heights, -np.inf).argmax(), heights.argmax()])
    change = numpy.diff(evaluator.outputs(take(modes, pair)))[..., 0]
    gains = numpy.diff(log_priors[pair]) - matmul(slopes.reshape(size, -1), change.ravel())

    # The particle also changes the predictions, at a cost that is quadratic in the move. Where
    # that outweighs its gain, only a fraction of the move is made, as by a smaller output weight.
    curved = change.ravel() * blocks.multiply(curvatures, change.ravel())
    cost = curved.reshape(change.shape).sum(axis=1).clip(0).sum() / (2 * width)
    fraction = numpy.clip(gains[:half].mean() / (2 * cost + 1e-30), 0, 1)

    def lower_limit(values: Tensor) -> Tensor:
        return values[half:].mean() - 4 * values.std(ddof=1) / math.sqrt(num_clouds / 2) - dimension

    traps = lower_limit(fraction * gains - fraction**2 * cost) > _MARGIN
    return EmptyMode(change, lower_limit(gains), traps)


def _search(target: Target, clouds: Params) -> tuple[Params, jax.Array, jax.Array, jax.Array]:
    """The modes, their log π, α·∂R/∂f for each cloud, and the blocks of α·∂²R/∂f² at the mean.

    The modes are followed by the particles from which the first of them were reached.
    """
    predictions = jax.lax.map(target.embedding.predict, clouds)
    loss, labels, weights = target.loss, target.labels, target.alpha * target.weights
    slopes = jax.vmap(lambda each: risk_slopes(loss, each, labels, weights))(predictions)
    curvatures = blocks.as_blocks(loss.curvature(predictions.mean(axis=0), labels))
    starts = _starts(target, clouds)
    modes = _ascend(target, slopes[: len(slopes) // 2].mean(axis=0), starts)
    modes = jax.tree.map(lambda x, y: jnp.concatenate([x, y[:_NUM_OCCUPIED]]), modes, starts)
    log_priors = jax.vmap(functools.partial(log_prior, target.prior))(modes)
    return modes, log_priors, slopes, weights[:, None, None] * curvatures


_compiled_search = Program(_search)


def _starts(target: Target, clouds: Params) -> Params:
    """Some particles of the clouds, and then points that reach far into the tails of the prior."""
    generator = np.random.default_rng(0)
    scales = np.geomspace(1, _MAX_START_SCALE, _NUM_STARTS)
    num_pooled = math.prod(jax.tree.leaves(clouds)[0].shape[:2])
    occupied = generator.integers(num_pooled, size=_NUM_OCCUPIED)

    def starts(leaf: jax.Array) -> jax.Array:
        shape = leaf.shape[2:]
        if target.walls:
            others = generator.uniform(*target.walls, (_NUM_STARTS, *shape))
        else:
            others = scattered_values(target.prior, generator, scales, shape)
        return jnp.concatenate([leaf.reshape(-1, *shape)[occupied], others.astype(leaf.dtype)])

    return jax.tree.map(starts, clouds)


def _ascend(target: Target, cotangent: jax.Array, starts: Params) -> Params:
    """Maximises log π − cotangent·Φ by Rprop, whose step for each parameter needs no scale."""
    flat, unflatten = ravel_pytree(starts)
    # Walls that differ by coordinate belong to particles that are one vector.
    low, high = (
        np.resize(wall, flat.shape if np.ndim(wall) else ())
        for wall in target.walls or (-np.inf, np.inf)
    )

    def step(carry: tuple, _: None) -> tuple[tuple, None]:
        flat, sizes, previous = carry
        params = unflatten(flat)
        score = ravel_pytree(prior_score(target.prior, params))[0]
        gradient = ravel_pytree(target.embedding.pullback(params, cotangent))[0]
        signs = jnp.sign(jnp.nan_to_num(score - gradient)).astype(flat.dtype)
        sizes = sizes * jnp.where(signs * previous < 0, 0.5, 1 + 0.2 * signs * previous)
        return (jnp.clip(flat + sizes * signs, low, high).astype(flat.dtype), sizes, signs), None

    sizes = 0.1 * (abs(flat) + target.prior.stiffness**-0.5)
    return unflatten(jax.lax.scan(step, (flat, sizes, 0 * flat), length=_ITERATIONS)[0][0])
