"""The expected gap from one fit to each fresh sample, and its comparison with replace-one."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Unpack

import jax
import numpy as np

from mfgnn.arguments import count, optional
from mfgnn.errors import InputError, warn
from mfgnn.estimate import Estimate
from mfgnn.generalization.gap.held_out import risk_of
from mfgnn.generalization.gap.linear_response import (
    ADVICE,
    RANKS,
    needs_higher_rank,
    response_of,
    why_inaccurate,
)
from mfgnn.generalization.gap.refits import Batch, FitLog, Options, Refit, along_training
from mfgnn.generalization.gap.replace_one import ReplaceOne, mean_of_pairs, pairs_of
from mfgnn.generalization.gap.replicates import Replicates
from mfgnn.graphs.generators import Source
from mfgnn.learners.base import Learner
from mfgnn.measure.problem import Problem


def expected_holdout(
    problem: Problem,
    learner: Learner,
    source: Source,
    *,
    n: int,
    num_replicates: int,
    key: jax.Array,
    num_test: int | None = None,
    **options: Unpack[Options],
) -> Estimate:
    """Estimates the expected gap by its definition, from one fit to each of many samples S.

        gen = E[R(m_S, population) − R(m_S, S)]

    It is unbiased for any learner, but the spread of one replicate is of order 1/√n. The standard
    error covers the samples, the test sets and the learner's noise.

    Args:
        problem: The model, prior, loss and α. Its own graphs are not used.
        learner: `Exact`, `Particles`, `Langevin`, `SGD` or your own. It is tuned once, on a
            separate sample.
        source: A generator, or a data set to draw from with replacement.
        n: The number of graphs in a sample.
        num_replicates: The number of samples. Asking for more keeps the first ones.
        key: Draws the samples and the learner's noise.
        num_test: Fresh test graphs for each replicate. By default a generator gives n, and a data
            set is used whole, so that the population risk is exact.
        **options: ``batch_size``, ``mesh``, ``progress`` and ``history``, as for `k_fold`.

    Returns:
        The expected gap, with one term for each replicate.

    References:
        Aminian, He, Reinert, Szpruch and Cohen, "Generalization error of graph neural networks in
        the mean-field regime", ICML 2024, for the definition of the gap.
    """
    num_test = optional(count)("num_test", num_test)
    replicates = Replicates(problem, learner, source, n, num_replicates, key, **options)
    results, log = replicates.fit(
        "held-out", lambda batch, fit: _gaps(batch, replicates.test_sets(batch, num_test), fit)
    )
    return _mean_gap(results, log)


def _gaps(train: Batch, test: Batch, fit: Refit) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The gap and the training risk of each fit, `along_training`."""
    tested, trained = (np.array(batch.map(_risks_along, fit), float) for batch in (test, train))
    return zip(tested - trained, trained, strict=True)


def _risks_along(problem: Problem, fit: Refit) -> jax.Array:
    return along_training(functools.partial(risk_of, problem), fit)


def _mean_gap(results: Sequence[tuple], log: FitLog) -> Estimate:
    gaps, risks = zip(*results, strict=True)
    return log.estimate(gaps, risks)


def expected_linear_response(
    problem: Problem,
    learner: Learner,
    source: Source,
    *,
    n: int,
    num_replicates: int,
    key: jax.Array,
    **options: Unpack[Options],
) -> Estimate:
    """Estimates the expected gap by the mean of `linear_response` over fresh samples S.

        gen ≈ E[linear_response(S, m_S)]

    It has the least variance of the estimators. The standard error covers the samples and the
    learner's noise, but not the error of the approximation. The learner must give the Gibbs
    measure or sample it, as `Exact` and `Langevin` do.

    Args:
        problem: The model, prior, loss and α. Its own graphs are not used.
        learner: `Exact`, `Particles`, `Langevin`, `SGD` or your own. It is tuned once, on a
            separate sample.
        source: A generator, or a data set to draw from with replacement.
        n: The number of graphs in a sample.
        num_replicates: The number of samples. Asking for more keeps the first ones.
        key: Draws the samples and the learner's noise.
        **options: ``batch_size``, ``mesh`` and ``progress``, as for `k_fold`.

    Returns:
        The expected gap, with one term for each replicate.

    Warns:
        UserWarning: If the approximation is poor on any sample.

    References:
        See `linear_response`.
    """
    if options.get("history"):
        raise InputError(
            "The linear response holds only at equilibrium. For a history, use replace_one."
        )
    replicates = Replicates(problem, learner, source, n, num_replicates, key, **options)
    return _mean_response(*replicates.fit("linear response", _Responses()))


class _Responses:
    """Each fit's gap, and why it is inaccurate or None. The rank grows as the batches need it."""

    def __init__(self) -> None:
        self._rank = RANKS[0]

    def __call__(self, batch: Batch, fit: Refit) -> Iterator[tuple[float, str | None]]:
        for rank in RANKS[RANKS.index(self._rank) :]:
            responses = batch.map(response_of, fit.measure, rank=rank)
            if not any(needs_higher_rank(response, rank) for response in responses):
                break
        self._rank = rank
        for response, counts in zip(responses, batch.samples.counts, strict=False):
            yield np.average(response.terms, weights=counts), why_inaccurate(response, counts)


def _mean_response(results: Sequence[tuple[float, str | None]], log: FitLog) -> Estimate:
    if reasons := [reason for _, reason in results if reason]:
        warn(
            f"The linear response is a poor approximation on {len(reasons)} of {len(results)} "
            f"samples; on the first, {reasons[0]}. {ADVICE}"
        )
    return Estimate.from_terms([gap for gap, _ in results], unconverged=log.unconverged)


class Comparison(NamedTuple):
    """Three estimates of one expected gap, whose ``terms`` come from the same samples.

    Attributes:
        holdout: The result of `expected_holdout`.
        replace_one: The result of `replace_one`.
        linear_response: The result of `expected_linear_response`.
    """

    holdout: Estimate
    replace_one: ReplaceOne
    linear_response: Estimate


def compare(
    problem: Problem,
    learner: Learner,
    source: Source,
    *,
    n: int,
    num_replicates: int,
    key: jax.Array,
    **options: Unpack[Options],
) -> Comparison:
    """Computes `expected_holdout`, `replace_one` and `expected_linear_response` together.

    The learner is tuned once and each replicate takes two fits, where three calls would take
    three tunings and four fits.

    Args:
        problem: The model, prior, loss and α. Its own graphs are not used.
        learner: `Exact`, `Particles`, `Langevin`, `SGD` or your own. It is tuned once, on a
            separate sample.
        source: A generator, or a data set to draw from with replacement.
        n: The number of graphs in a sample.
        num_replicates: The number of samples. Asking for more keeps the first ones.
        key: Draws the samples and the learner's noise.
        **options: ``batch_size``, ``mesh``, ``progress`` and ``history``, as for `k_fold`.

    Returns:
        What the three functions return for this key. The linear response has no ``history``.
    """
    replicates = Replicates(problem, learner, source, n, num_replicates, key, **options)
    responses_of = _Responses()

    def all_three(batch: Batch, fit: Refit) -> Iterator[tuple]:
        gaps = _gaps(batch, replicates.test_sets(batch, None), fit)
        return zip(gaps, pairs_of(batch, fit), responses_of(batch, fit), strict=True)

    results, log = replicates.fit("fresh samples", all_three)
    gaps, pairs, responses = zip(*results, strict=True)
    return Comparison(
        _mean_gap(gaps, log),
        mean_of_pairs(replicates, pairs, log),
        _mean_response(responses, log),
    )
