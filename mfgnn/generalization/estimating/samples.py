"""The checks and the averages that the estimators for one given sample share."""

import numpy as np
from numpy.typing import ArrayLike

from mfgnn.errors import InputError
from mfgnn.measure.base import Measure
from mfgnn.measure.problem import Problem


def whole_counts(problem: Problem) -> np.ndarray:
    """How often each graph is in the sample, if that is a sample of at least two graphs."""
    if not isinstance(problem, Problem):
        raise InputError(f"Expected a Problem, not {problem!r}.")
    counts = np.asarray(problem.counts, np.float64)
    if np.any(counts % 1):
        raise InputError("A gap is defined for a sample, so the counts must be whole numbers.")
    if counts.sum() < 2:
        raise InputError("An estimate of the gap needs at least 2 training graphs, not 1.")
    return counts.astype(int)


def check_measure(problem: Problem, measure: Measure) -> None:
    """Raises a ValueError unless this is one measure over the problem's model."""
    problem.check_measure(measure)
    if measure.num_replicas is not None:
        raise InputError("A gap needs one measure: select measure[r] or use .pooled().")


def finite(values: ArrayLike) -> np.ndarray:
    """A measure's parameters or predictions on the host, if all are finite."""
    if not np.isfinite(values := np.asarray(values)).all():
        raise InputError("The measure's parameters or predictions are not finite: it diverged.")
    return values


def mean_and_variance(terms: ArrayLike, counts: np.ndarray) -> tuple[float, float]:
    """The mean of a sample that holds each term ``counts`` times, and that mean's variance."""
    sample = np.repeat(np.asarray(terms, np.float64), counts)
    return float(sample.mean()), float(sample.var(ddof=1)) / len(sample)
