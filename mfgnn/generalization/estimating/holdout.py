"""Test risk minus training risk: for one fit, and on average over fresh samples."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arguments import count
from mfgnn.errors import InputError
from mfgnn.estimate import Estimate
from mfgnn.generalization.estimating.refits import Batch, each, refit
from mfgnn.generalization.estimating.samples import (
    check_measure,
    finite,
    mean_and_variance,
    whole_counts,
)
from mfgnn.generalization.estimating.sources import Samples
from mfgnn.graphs.dataset import GraphDataset
from mfgnn.graphs.generators import Source
from mfgnn.learners.base import Fit, Learner
from mfgnn.measure.base import Measure
from mfgnn.measure.problem import Problem


def holdout(problem: Problem, measure: Measure, test: GraphDataset) -> Estimate:
    """The mean loss on ``test`` minus the training risk.

    The standard error covers the draw of both sets, with the measure held fixed, so its interval
    is one for the expected gap. It is of order n^-½ while the gap is of order 1/n: expect the
    interval to hold zero. ``terms`` has each test graph's loss minus the training risk.

    Args:
        problem: What was trained on.
        measure: The result of any training.
        test: Graphs from the same population that training has not seen.
    """
    counts = whole_counts(problem)
    check_measure(problem, measure)
    if not isinstance(test, GraphDataset) or len(test) < 2:
        raise InputError(f"test must be a GraphDataset of at least 2 graphs, not {test!r}.")
    predictions = finite(problem.predict(measure, test))
    tested = np.asarray(problem.loss(predictions, problem.labels_of(test)), np.float64)
    trained = problem.loss(problem.predict(measure), problem.labels)
    risk, variance = mean_and_variance(trained, counts)
    stderr = math.sqrt(variance + tested.var(ddof=1) / len(test))
    return Estimate(float(tested.mean()) - risk, stderr, terms=tested - risk)


def expected_holdout(
    problem: Problem,
    learner: Learner,
    source: Source,
    *,
    n: int,
    num_replicates: int,
    key: jax.Array,
    num_test: int | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Estimate:
    """The expected gap by its definition: population risk minus training risk, over fresh samples.

    It is unbiased for any learner, but one replicate's spread is of order n^-½. The standard error
    covers the samples, the test sets and the learner's noise.

    Args:
        num_test: Fresh test graphs for each replicate. By default a generator gives n, and a data
            set is used whole, so that the population risk is exact. The other arguments are those
            of `replace_one`.
    """
    num_test = None if num_test is None else count("num_test", num_test)
    samples = Samples(problem, learner, source, n, num_replicates, key)
    reader = HoldoutReader(samples, num_test)
    return reader.estimate(refit(samples, [reader], "held-out", batch_size, progress))


class HoldoutReader:
    """Each fit's test risk minus its training risk."""

    def __init__(self, samples: Samples, num_test: int | None) -> None:
        self._samples, self._num_test = samples, num_test
        self._terms: list[float] = []

    def read(self, batch: Batch, fit: Fit) -> None:
        tests = self._samples.tests(batch.indices, self._num_test)
        trained = each(risk_of_fit, batch.problem, batch.fields, fit.measure)
        tested = each(risk_of_fit, *tests, fit.measure)
        self._terms.extend(np.subtract(*batch.trim((tested, trained)), dtype=np.float64))

    def estimate(self, unconverged: int) -> Estimate:
        return Estimate.from_terms(self._terms, unconverged=unconverged)


def risk_of_fit(problem: Problem, measure: Measure) -> jax.Array:
    """Pure."""
    losses = problem.loss(measure.predict(problem.embedding), problem.labels)
    return jnp.sum(problem.counts * losses) / problem.sample_size
