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

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arrays import evenly_spaced, map_entries, matmul, namespace, repeat, take, to_host
from mfgnn.compilation import Program
from mfgnn.embedding.base import Embedding
from mfgnn.embedding.one_off import one_off
from mfgnn.embedding.tiles import map_tiles
from mfgnn.measure.target import Target
from mfgnn.model import blocks
from mfgnn.model.neuron import Params, count_particles
from mfgnn.model.priors import Prior, prior_score, scattered_values
from mfgnn.model.tasks import evaluate_loss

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


def sampled_outputs(embedding: Embedding, params: Params, examples: Any) -> jax.Array:
    """Φ on these distinct examples, with one row for each particle."""
    some = embedding.select(jnp.asarray(examples))

    def rows(tile: Params) -> jax.Array:
        return some.outputs(tile).reshape(-1, count_particles(tile)).T

    return map_tiles(rows, params, some.tile).astype(jnp.float32)


def slowest_autocorrelation(outputs: Any, num_pairs: int) -> Any:
    """The largest correlation that a linear function of Φ has between two times.

    Args:
        outputs: `sampled_outputs` of some particles at one time, followed by the same particles at
            another, in NumPy or JAX.
        num_pairs: How many particles are distinct, if some are repeated to fill a fixed shape.
    """
    numpy = namespace(outputs)
    outputs = outputs - outputs.mean(axis=0)
    outputs /= abs(outputs).max() + 1e-30

    size = min(max(num_pairs // _PAIRS_PER_COMPONENT, 1), _NUM_COMPONENTS)
    variances, axes = numpy.linalg.eigh(matmul(outputs.T, outputs) / len(outputs))
    variances, axes = variances[-size:], axes[:, -size:]
    resolved = numpy.where(variances > _ROUNDING * variances[-1], variances, numpy.inf)
    earlier, later = numpy.split(matmul(outputs, axes * resolved**-0.5), 2)

    lagged = matmul(earlier.T, later) / len(earlier)
    return numpy.linalg.eigvalsh((lagged + lagged.T) / 2)[-1].clip(0, 1)


@np.errstate(all="ignore")
def has_empty_mode(target: Target, exact: Embedding, clouds: Params, num_clouds: int) -> Any:
    """Whether moving one particle to a place that none has found would raise the density by far.

    The first half of the clouds guides the search and the second tests its result, so that noise
    in the predictions does not pass for a mode. It runs on the host, unless the clouds are traced.

    Args:
        target: The density of the run.
        exact: Its graphs without a skeleton, which is inaccurate far from the cloud.
        clouds: Clouds from after the burn-in along a leading axis, in order of time.
        num_clouds: How many of them are distinct, if some are repeated to fill a fixed shape.
    """
    numpy, loss = namespace(clouds), target.loss
    size, width = jax.tree.leaves(clouds)[0].shape[:2]
    starts, half = _starts(target, clouds), size // 2
    predictions = map_entries(one_off(target.embedding, starts, size * width).predict, clouds)
    labels, weights = map(numpy.asarray, (target.labels, target.weights))
    weights = numpy.asarray(target.alpha, weights.dtype) * weights
    slopes = evaluate_loss(loss, predictions, labels, "slope").reshape(size, len(weights), -1)
    slopes = weights[:, None] * slopes
    cotangent = slopes[:half].mean(axis=0)

    modes = _ascend(target, cotangent, starts)
    log_prior, kernel = _prior_terms(target.prior, modes)[0], one_off(exact, modes)
    heights = numpy.nan_to_num(log_prior - kernel.potential(modes, cotangent), nan=-np.inf)
    occupied, other = heights[:_NUM_OCCUPIED].argmax(), heights[_NUM_OCCUPIED:].argmax()
    pair = numpy.stack([occupied, _NUM_OCCUPIED + other])
    change = numpy.diff(kernel.outputs(take(modes, pair)))[..., 0]
    gains = numpy.diff(log_prior[pair]) - matmul(slopes.reshape(size, -1), change.ravel())

    # The particle also changes the predictions, at a cost that is quadratic in the move. Where
    # that outweighs its gain, only a fraction of the move is made, as by a smaller output weight.
    curvatures = evaluate_loss(loss, predictions.mean(axis=0), labels, "curvature")
    curved = change * blocks.multiply(blocks.as_blocks(curvatures), change.ravel()).reshape(
        change.shape
    )
    cost = matmul(weights, curved.sum(axis=1).clip(0)) / (2 * width)
    fraction = numpy.clip(gains[:half].mean() / (2 * cost + 1e-30), 0, 1)
    gains = fraction * gains - fraction**2 * cost
    noise = gains.std(ddof=1) / math.sqrt(num_clouds / 2)
    dimension = sum(leaf[0].size for leaf in jax.tree.leaves(modes))
    return gains[half:].mean() > _MARGIN + dimension + 4 * noise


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
        parts = leaf.reshape(-1, *shape)[occupied], others.astype(leaf.dtype)
        return namespace(leaf).concatenate(parts)

    return jax.tree.map(starts, clouds)


def _ascend(target: Target, cotangent: jax.Array, starts: Params) -> Params:
    """Maximises log π − cotangent·Φ by Rprop, whose step for each parameter needs no scale."""
    numpy, (low, high) = namespace(starts), target.walls or (-np.inf, np.inf)
    kernel = one_off(target.embedding, starts, _ITERATIONS * count_particles(starts))

    def direction(score: Any, gradient: Any) -> Any:
        return numpy.sign(numpy.nan_to_num(score - gradient)).astype(score.dtype)

    def adapted(sizes: Any, signs: Any, previous: Any) -> Any:
        factors = numpy.where(signs * previous < 0, 0.5, 1 + 0.2 * signs * previous)
        return (sizes * factors).astype(sizes.dtype)

    def moved(values: Any, sizes: Any, signs: Any) -> Any:
        return numpy.clip(values + sizes * signs, low, high).astype(values.dtype)

    def step(carry: tuple[Params, Params, Params]) -> tuple[Params, Params, Params]:
        params, sizes, previous = carry
        score = _prior_terms(target.prior, params)[1]
        signs = jax.tree.map(direction, score, kernel.pullback(params, cotangent))
        sizes = jax.tree.map(adapted, sizes, signs, previous)
        return jax.tree.map(moved, params, sizes, signs), sizes, signs

    scale = target.prior.stiffness**-0.5
    sizes = jax.tree.map(lambda leaf: (0.1 * (abs(leaf) + scale)).astype(leaf.dtype), starts)
    return repeat(step, (starts, sizes, jax.tree.map(numpy.zeros_like, starts)), _ITERATIONS)[0]


def _prior_terms(prior: Prior, params: Params) -> tuple[Any, Params]:
    """log π of each particle and its gradient, in NumPy or JAX."""
    if namespace(params) is np:
        return to_host(_compiled_prior_terms(prior, params))
    terms = [prior.log_density(leaf) for leaf in jax.tree.leaves(params)]
    log_prior = jnp.hstack([term.reshape(len(term), -1) for term in terms]).sum(axis=1)
    return log_prior, prior_score(prior, params)


_compiled_prior_terms = Program(_prior_terms, level=0, static_argnums=0)
