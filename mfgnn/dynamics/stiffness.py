"""The largest curvature of the target and the force at the walls, which limit the step size."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from mfgnn.dynamics.integrators.base import moved, standard_normal
from mfgnn.measure.target import Target
from mfgnn.model.neuron import Params

ITERATIONS = 8
# How far the parameter that moves most is nudged, in units of the prior's scale.
_NUDGE = 4e-3
# 95% of the parameters that are pressed against a wall lie within this many widths of it.
_LAYERS = 3


def measure_stiffness(key: jax.Array, target: Target, params: Params) -> jax.Array:
    """The top eigenvalue of −∇F over the whole cloud, by Lanczos iteration from a random start.

    It takes differences of forces, which cost no more than a step and also feel the kinks of
    a ReLU. The result is never below the prior's own stiffness.
    """
    reach = _NUDGE / target.prior.stiffness**0.5

    def iterate(carry: tuple, first: jax.Array) -> tuple[tuple, tuple]:
        direction, before, coupling, at_rest = carry
        largest = jnp.stack([jnp.abs(leaf).max() for leaf in jax.tree.leaves(direction)]).max()
        nudge = reach / jnp.maximum(largest, 1e-30)
        force = target.force(moved(params, (jnp.where(first, 0, nudge), direction)))
        product = jax.tree.map(lambda old, new: (old - new) / nudge, at_rest, force)
        diagonal = inner(direction, product)
        following, norm = _unit(moved(product, (-diagonal, direction), (-coupling, before)))
        # The force at rest comes from a first, idle pass, so that the kernel is compiled once.
        carry = jax.tree.map(
            lambda idle, busy: jnp.where(first, idle, busy),
            (direction, before, coupling, force),
            (following, direction, norm, at_rest),
        )
        return carry, (diagonal, norm)

    start, norm = _unit(standard_normal(key, params))
    carry = (start, start, jnp.zeros_like(norm), start)
    _, (diagonal, couplings) = jax.lax.scan(iterate, carry, jnp.arange(ITERATIONS + 1) == 0)
    # A small cloud has fewer directions than there are iterations.
    rank = min(ITERATIONS, sum(leaf.size for leaf in jax.tree.leaves(params)))
    top = _top_eigenvalue(diagonal[1 : rank + 1], couplings[1:rank])
    return jnp.maximum(top, target.prior.stiffness)


def measure_wall_force(target: Target, params: Params) -> jax.Array:
    """The force F that presses parameters against a wall, as a cubic mean over all of them.

    It confines a parameter to a layer of width 1/F, which a step has to resolve although the
    curvature may be zero. Reflections heat the cloud in proportion to F³.
    """
    if target.walls is None:
        return jnp.zeros(())
    low, high = target.walls
    values, force = (ravel_pytree(tree)[0] for tree in (params, target.force(params)))
    distance = jnp.where(force > 0, high - values, values - low)
    return jnp.cbrt(jnp.mean(jnp.where(distance * abs(force) < _LAYERS, abs(force), 0) ** 3))


def inner(left: Params, right: Params) -> jax.Array:
    """The inner product of two pytrees."""
    return jax.tree.reduce(jnp.add, jax.tree.map(lambda a, b: jnp.sum(a * b), left, right))


def _unit(vector: Params) -> tuple[Params, jax.Array]:
    norm = jnp.sqrt(inner(vector, vector))
    return jax.tree.map(lambda leaf: leaf / jnp.maximum(norm, 1e-30), vector), norm


def _top_eigenvalue(diagonal: jax.Array, couplings: jax.Array) -> jax.Array:
    matrix = jnp.diag(diagonal) + jnp.diag(couplings, 1) + jnp.diag(couplings, -1)
    return jnp.linalg.eigvalsh(matrix.astype(jnp.float32))[-1]
