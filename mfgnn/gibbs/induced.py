"""The Gibbs measure that a cloud induces, which stands in where a cloud has no density."""

from typing import Any, NamedTuple

import numpy as np

from mfgnn.errors import InputError
from mfgnn.gibbs.measure import GibbsMeasure
from mfgnn.gibbs.risk import host_terms
from mfgnn.gibbs.solver import check_problem, solve
from mfgnn.measure.base import Measure
from mfgnn.measure.problem import Problem


class Induced(NamedTuple):
    """π·exp(θ·Φ)/Z with θ = −α·w·ℓ'(f), for given predictions f and the graphs' shares w."""

    measure: GibbsMeasure
    predictions: np.ndarray
    """Its own predictions, which equal f only at the optimum."""
    log_normaliser: float
    dual_value: float
    """D = Σ w·(ℓ(f) − f·ℓ'(f)) − log Z/α. For a convex loss it is at most the minimum of V."""
    error: float
    """The estimated error of the worst prediction, or of the dual value if that is larger."""
    converged: bool
    message: str


def induced_measure(
    problem: Problem,
    source: Measure | Any,
    *,
    tolerance: float = 1e-3,
    max_points: int | None = None,
) -> Induced:
    """The measure ∝ π·exp(−α·δR/δm(m, ·)), for a measure m or for its predictions.

    Args:
        problem: The graphs, model, prior, loss and α.
        source: A measure without replicas, or one prediction for each graph of the problem.
        tolerance: As for `solve_gibbs`.
        max_points: As for `solve_gibbs`.
    """
    check_problem(problem)
    given = np.asarray(problem.predict(source) if isinstance(source, Measure) else source, float)
    if given.shape != problem.labels.shape or not np.isfinite(given).all():
        raise InputError(
            f"Expected {len(problem.labels)} finite predictions, one for each graph, and got an "
            f"array of shape {given.shape}. Of replicas, take measure[r] or measure.pooled()."
        )
    risk, slopes, _ = host_terms(problem.loss, problem.labels, problem.counts)(given)

    def tangent(predictions: np.ndarray) -> tuple[Any, Any, Any]:
        return risk + slopes @ (predictions - given), slopes, np.zeros_like(slopes)

    # It is the Gibbs measure of the risk's tangent at m, whose minimum is the dual value.
    found = solve(problem, tangent, None, tolerance, max_points, progress=False)
    return Induced(
        found.measure,
        found.predictions,
        float(found.measure.log_normaliser),
        found.objective,
        found.error,
        found.converged,
        found.message,
    )
