"""A cloud at equilibrium, from the Gibbs measure.

Independent draws are not yet one. Their predictions are off by about γ/√h, which the dynamics would
suppress wherever the data determine them, and which on a stiff problem swamps the predictions. So
the draws are moved to the nearest cloud that fits: they minimise, by Gauss–Newton steps,

    |δ|²/(2σ²) + (α·h/2)·Σ_i w_i·ℓ''(f*_i)·(f_i(cloud + δ) − f*_i)²,

for the prior's scale σ and the measure's predictions f*. A neuron with output weights moves only
those, along which no mode is narrow.
"""

import functools

import jax
import numpy as np

from mfgnn.arrays import Tensor, take
from mfgnn.compilation import NestableProgram
from mfgnn.dynamics.integrators import add_scaled
from mfgnn.linalg import blocks
from mfgnn.linalg.response import Response
from mfgnn.measure.base import Measure
from mfgnn.measure.cloud import ParticleCloud
from mfgnn.measure.problem import Problem, outputs_of
from mfgnn.model.networks import join, split
from mfgnn.model.neuron import Params, count_particles, head_of
from mfgnn.model.priors import like, reflect, stiffnesses

_NUM_STEPS, _ACCURACY, _MAX_ITERATIONS = 4, 1e-3, 64


def equilibrium_cloud(
    problem: Problem, measure: Measure, key: jax.Array, num_particles: int, num_replicas: int | None
) -> ParticleCloud:
    """Draws from the measure, adjusted so that each replica predicts as the measure does."""
    goal = np.asarray(outputs_of(problem, measure), np.float32)
    curvatures = blocks.as_blocks(np.asarray(problem.loss.curvature(goal, problem.labels), float))
    weights = problem.alpha * num_particles * np.asarray(problem.weights, float)
    curvatures = weights[:, None, None] * curvatures
    size = num_replicas or 1
    draws = measure.sample(key, size * num_particles)
    draws = jax.tree.map(lambda x: np.reshape(x, (size, num_particles, *x.shape[1:])), draws)
    clouds = [_adjusted(problem, take(draws, replica), goal, curvatures) for replica in range(size)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *clouds)
    return problem.cloud(clouds[0] if num_replicas is None else stacked)


def _adjusted(problem: Problem, draws: Params, goal: np.ndarray, curvatures: Tensor) -> Params:
    params = draws
    for _ in range(_NUM_STEPS):
        # The prediction at the draws, to first order around the present cloud.
        predictions, shift = _linearised(problem, params, add_scaled(draws, (-1, params)))
        response = Response(functools.partial(_tangent_kernel, problem, params), curvatures)
        excess = (goal - np.asarray(predictions + shift, float)).ravel()
        change = _change(problem, params, response.gain(excess, _ACCURACY, _MAX_ITERATIONS))
        params = add_scaled(draws, (1, change))
        params = reflect(params, params, problem.prior.walls)[0]
    return params


def _tangent_kernel(problem: Problem, params: Params, vector: Tensor) -> np.ndarray:
    """σ²·J·Jᵀ·vector."""
    direction = _change(problem, params, vector)
    return np.asarray(_linearised(problem, params, direction)[1], float).ravel()


@NestableProgram
def _linearised(problem: Problem, params: Params, direction: Params) -> tuple[Tensor, Tensor]:
    """The predictions, and their derivative J along a direction."""
    return jax.jvp(problem.embedding.predict, (params,), (direction,))


@NestableProgram
def _change(problem: Problem, params: Params, cotangent: jax.Array) -> Params:
    """σ²·Jᵀ·cotangent, for the parameters that may move."""
    cotangent = cotangent.astype("float32").reshape(-1, problem.num_outputs)
    gradient = problem.embedding.pullback(params, cotangent / count_particles(params))
    if head_of(problem.model):
        hidden, output = split(gradient, problem.num_outputs)
        gradient = join(0 * hidden, output)
    return jax.tree.map(lambda x: x / like(stiffnesses(problem.prior), x), gradient)
