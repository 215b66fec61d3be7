"""Sequential Monte Carlo for the measure π·exp(θ·Φ), as a pure JAX function.

Draws from the prior miss a measure whose mass lies in the prior's tail. Adaptive tempering raises β
in π·exp(β·θ·Φ) from 0 to 1, in stages that each keep half of the sample effective. After
each stage the sample is resampled, and moved by Hamiltonian Monte Carlo. Unlike sampler.py, it
solves for no θ and has fixed shapes, so the diagnostics can run under ``jit``.

References:
    Del Moral, Doucet and Jasra, "Sequential Monte Carlo samplers", Journal of the Royal
    Statistical Society B, 2006.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from mfgnn.arrays import Tensor
from mfgnn.measure.density import Points, density_of
from mfgnn.measure.hmc import adapted_step_size, hamiltonian_move
from mfgnn.measure.problem import Problem
from mfgnn.measure.weighted_points import systematic_resample
from mfgnn.model.priors import stiffnesses

MAX_STAGES = 100
_NUM_MOVES, _NUM_STEPS = 4, 2
_ESS_THRESHOLD = 0.5
# The fractions of 1 − β that a stage may add to β, largest first.
_FRACTIONS = np.geomspace(1, 1e-7, 64, dtype=np.float32)


class _State(NamedTuple):
    """Equally weighted draws at ``beta``, and the β that they can be reweighted to."""

    points: Points
    natural_params: Tensor
    beta: jax.Array
    next_beta: jax.Array
    step_size: jax.Array
    stage: jax.Array


def induced_predictions(
    problem: Problem,
    dual_variables: Tensor,
    key: jax.Array,
    num_samples: int,
    max_stages: ArrayLike,
) -> tuple[Float[Tensor, " graphs"], jax.Array]:
    """E Φ at the last β that this many stages reach, and whether that β is 1."""
    embedding, density = problem.embedding, density_of(problem.model, problem.prior, problem.schema)
    prior = density.point_prior
    root = jnp.full(density.dimension, stiffnesses(prior) ** -0.5, jnp.float32)

    def masses(natural_params: Tensor, beta: jax.Array, next_beta: jax.Array) -> jax.Array:
        new, old = (density.log_partition(at * natural_params) for at in (next_beta, beta))
        return jax.nn.softmax(new - old)

    def state_at(points: Points, beta: jax.Array, step_size: jax.Array, stage: jax.Array) -> _State:
        natural_params = density.natural_params(embedding, dual_variables, points)
        betas = (beta + (1 - beta) * _FRACTIONS).at[0].set(1)
        squares = jax.vmap(masses, (None, None, 0))(natural_params, beta, betas) ** 2
        allowed = squares.sum(axis=1) * num_samples * _ESS_THRESHOLD <= 1
        next_beta = betas[jnp.argmax(allowed.at[-1].set(True))]
        return _State(points, natural_params, beta, next_beta, step_size, stage)

    def stage_step(state: _State) -> _State:
        keys = jax.random.split(jax.random.fold_in(stage_key, state.stage), 1 + _NUM_MOVES)
        weights = masses(state.natural_params, state.beta, state.next_beta)
        chosen = systematic_resample(weights, num_samples, jax.random.uniform(keys[0]))

        def move(carry: tuple[Points, jax.Array], key: jax.Array) -> tuple[tuple, None]:
            points, step_size = carry
            target = density, embedding, state.next_beta * dual_variables
            moved = hamiltonian_move(*target, key, points, root, step_size, _NUM_STEPS)
            return (moved.points, adapted_step_size(step_size, moved.acceptance.mean())), None

        points, step_size = jax.lax.scan(move, (state.points[chosen], state.step_size), keys[1:])[0]
        return state_at(points, state.next_beta, step_size, state.stage + 1)

    prior_key, stage_key = jax.random.split(key)
    points = prior.sample(prior_key, (num_samples, density.dimension))
    step_size = jnp.asarray(density.dimension**-0.25, points.dtype)
    end = jax.lax.while_loop(
        lambda state: (state.next_beta < 1) & (state.stage < max_stages),
        stage_step,
        state_at(points, jnp.zeros((), jnp.float32), step_size, jnp.int32(0)),
    )
    log_weights = -density.log_partition(end.beta * end.natural_params)
    last = density.point_masses(log_weights, end.next_beta * end.natural_params)
    return density.weighted_sum(embedding, end.points, last.first_moments), end.next_beta == 1
