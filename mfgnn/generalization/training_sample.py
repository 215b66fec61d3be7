"""Checks and loss differences over one training sample, which the estimators share."""

import math

import numpy as np
from numpy.typing import ArrayLike

from mfgnn.arrays import Tensor, namespace
from mfgnn.embedding.base import sum_outputs
from mfgnn.errors import InputError
from mfgnn.estimate import Estimate
from mfgnn.measure.base import Measure
from mfgnn.measure.gibbs import GibbsMeasure
from mfgnn.measure.problem import Problem, check_problem
from mfgnn.model.losses import Loss
from mfgnn.model.tasks import evaluate_loss

# Below this shift of a prediction, Simpson's rule is more accurate than a float32 subtraction.
_SMALL_SHIFT = 0.01


def integer_counts(problem: Problem) -> np.ndarray:
    """How often each graph is in the sample, which must have at least two graphs."""
    check_problem(problem)
    counts = np.asarray(problem.counts, np.float64)
    if np.any(counts % 1):
        raise InputError("A gap is defined for a sample, so the counts must be whole numbers.")
    if counts.sum() < 2:
        raise InputError("An estimate of the gap needs at least 2 training examples, not 1.")
    return counts.astype(int)


def check_single_measure(problem: Problem, measure: Measure) -> None:
    """Raises an `InputError` unless this is a measure of the problem's model, without replicas."""
    problem.check_measure(measure)
    if measure.num_replicas is not None:
        raise InputError("This needs one measure: select a replica, measure[r], or use .pooled().")


def check_prior(problem: Problem, measure: GibbsMeasure) -> None:
    """Raises an `InputError` unless the measure was solved under the problem's prior."""
    if measure.prior != problem.prior:
        raise InputError(f"The measure has {measure.prior}, and the problem {problem.prior}.")


def require_finite(values: ArrayLike) -> np.ndarray:
    """A measure's parameters or predictions on the host, if all are finite."""
    if not np.isfinite(values := np.asarray(values)).all():
        raise InputError("The measure's parameters or predictions are not finite: it diverged.")
    return values


def risk_difference(tested: Estimate, trained: Estimate) -> Estimate:
    """The test risk minus the training risk, which are means over independent examples."""
    value, stderr = tested.value - trained.value, math.hypot(tested.stderr, trained.stderr)
    terms = tested.terms - trained.value
    return Estimate(value, stderr, terms=terms, unconverged=trained.unconverged)


def loss_change(loss: Loss, predictions: Tensor, shifts: Tensor, labels: Tensor) -> Tensor:
    """ℓ(f + δ, y) − ℓ(f, y) for each example, without cancellation where δ is small."""
    at = [predictions + part * shifts for part in (0, 0.5, 1)]
    start, middle, end = (evaluate_loss(loss, each, labels, "slope") for each in at)
    return namespace(start, shifts).where(
        sum_outputs(abs(shifts)) < _SMALL_SHIFT,
        sum_outputs(shifts * (start + 4 * middle + end) / 6),
        evaluate_loss(loss, at[2], labels) - evaluate_loss(loss, predictions, labels),
    )
