"""The three estimators of the expected gap, from one set of fits."""

from typing import NamedTuple

import jax

from mfgnn.estimate import Estimate
from mfgnn.generalization.estimating.holdout import HoldoutReader
from mfgnn.generalization.estimating.pairs import PairReader, ReplaceOne
from mfgnn.generalization.estimating.refits import refit
from mfgnn.generalization.estimating.response import ResponseReader
from mfgnn.generalization.estimating.sources import Samples
from mfgnn.graphs.generators import Source
from mfgnn.learners.base import Learner
from mfgnn.measure.problem import Problem


class Comparison(NamedTuple):
    """Three estimates of one expected gap. Their ``terms`` come from the same samples."""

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
    batch_size: int | None = None,
    progress: bool = True,
) -> Comparison:
    """What `expected_holdout`, `replace_one` and `expected_linear_response` give for this key.

    The learner is tuned once and each replicate takes two fits, where three calls would take
    three tunings and four fits. The arguments are those of `replace_one`.
    """
    samples = Samples(problem, learner, source, n, num_replicates, key)
    held, response = HoldoutReader(samples, None), ResponseReader()
    pairs = PairReader(samples)
    failed = refit(samples, [held, pairs, response], "fresh samples", batch_size, progress)
    return Comparison(held.estimate(failed), pairs.estimate(failed), response.estimate(failed))
