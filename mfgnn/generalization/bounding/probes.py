"""Checks of a neuron and of a measure on fixed draws from the prior. They refute, never prove."""

import jax
import numpy as np

from mfgnn.embedding.base import Embedding
from mfgnn.gibbs.measure import GibbsMeasure
from mfgnn.measure.problem import Problem
from mfgnn.model.neuron import Params, particle_template

_NUM_PROBES = 32
# Well above the solver's errors, which include those of its skeleton.
_TOLERANCE = 2e-3
_ROUNDING = 1e-4


def exceeds_bound(problem: Problem, bound: float) -> bool:
    """Whether |Φ| is above ``bound`` for some draw on some graph of the problem."""
    # Without walls, the Gibbs measure can reach far into the prior's tails.
    scales = (1,) if problem.prior.walls else (1, 8)
    outputs = (_outputs(problem.embedding, _draws(problem, scale)) for scale in scales)
    return any(np.any(np.abs(values) > bound * (1 + _ROUNDING)) for values in outputs)


def solves(problem: Problem, measure: GibbsMeasure) -> bool:
    """Whether log(m/π) + log Z = −α·δR/δm(m, ·) at the draws, as for the problem's minimiser."""
    params = _draws(problem, 1)
    outputs = np.asarray(_outputs(problem.embedding, params), np.float64)
    predictions = np.asarray(problem.predict(measure), np.float32)
    slopes, curvatures = (
        np.asarray(derivative(predictions, problem.labels), np.float64)
        for derivative in (problem.loss.slope, problem.loss.curvature)
    )
    weights = problem.alpha * np.asarray(problem.weights, np.float64)
    log_prior = np.asarray(problem.prior.log_density(params)).sum(axis=1)
    found = measure.log_density(np.asarray(params)) + measure.log_normaliser - log_prior
    expected = -outputs @ (weights * slopes)
    sensitivity = np.abs(slopes) + np.abs(curvatures) * np.abs(predictions).max()
    allowed = _TOLERANCE * np.abs(outputs) @ (weights * sensitivity)
    return bool(np.linalg.norm(found - expected) <= np.linalg.norm(allowed + _ROUNDING))


def _draws(problem: Problem, scale: float) -> Params:
    shapes, tree = jax.tree.flatten(particle_template(problem.model, problem.schema.num_features))
    keys = jax.random.split(jax.random.key(0), len(shapes))
    leaves = (
        (scale * problem.prior.sample(key, (_NUM_PROBES, *each.shape))).astype(each.dtype)
        for key, each in zip(keys, shapes, strict=True)
    )
    return jax.tree.unflatten(tree, leaves)


@jax.jit
def _outputs(embedding: Embedding, params: Params) -> jax.Array:
    """Φ, as draws × graphs."""
    return jax.lax.map(embedding.predict, jax.tree.map(lambda leaf: leaf[:, None], params))
