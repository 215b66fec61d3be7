"""Resampling, for an integrator whose particles have weights, or are born and die."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mfgnn.measure.weighted_points import systematic_resample


def resample(key: jax.Array, masses: Float[Array, " particles"]) -> Int[Array, " particles"]:
    """Draws a parent for each particle, so that equal masses stand for these.

    It is systematic resampling: a particle has its share of the h children, rounded up or down at
    random. One that has any keeps its place, so that the test for a trapped cloud can follow it.

    Args:
        key: A random key.
        masses: Numbers that are not negative, and need not add up to 1.

    Returns:
        An index for each particle, with which to index every array of a state.

    Examples:
        >>> mf.resample(jax.random.key(0), jnp.array([0.0, 2.0, 1.0, 1.0])).tolist()
        [1, 1, 2, 3]

    References:
        Douc, Cappé and Moulines, Comparison of resampling schemes for particle filtering, ISPA,
        2005.
    """
    size = len(masses)
    drawn = systematic_resample(masses, size, jax.random.uniform(key))
    children, places = jnp.bincount(drawn, length=size), jnp.arange(size)
    spare = jnp.repeat(places, (children - 1).clip(0), total_repeat_length=size)
    return jnp.where(children > 0, places, spare[jnp.cumsum(children == 0) - 1])
