"""The expected gap from pairs of fits whose samples differ in one graph."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mfgnn.arrays import Tensor, take
from mfgnn.embedding.base import expand_outputs
from mfgnn.estimate import Estimate
from mfgnn.generalization.gap.refits import Batch, FitLog, Options, Refit, along_training, untuned
from mfgnn.generalization.gap.replicates import Replicates
from mfgnn.generalization.training_sample import loss_change
from mfgnn.graphs.generators import Source
from mfgnn.learners.base import FitKind, Learner, fit_kind
from mfgnn.measure.base import Measure
from mfgnn.measure.gibbs import GibbsMeasure, is_sampled
from mfgnn.measure.problem import Problem
from mfgnn.measure.target import risk_slopes


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ReplaceOne(Estimate):
    """The replace-one gap, with the divergences that `bounds.kl_upper` and `bounds.kl_lower` use.

    Attributes:
        value: The estimate of the expected gap.
        stderr: Its standard error.
        terms: The estimate from each pair of fits m and m'.
        unconverged: How many fits did not converge, out of two for each pair.
        kl: KL(m ‖ m') of each pair, or None for clouds, whose KL is infinite.
        symmetrised_kl: KL(m ‖ m') + KL(m' ‖ m) = (θ − θ')·(f − f') of each pair, with the natural
            parameters θ = −(α/n)·∂ℓ/∂f that a Gibbs measure with these predictions has.
        n: The sample size.
        alpha: The inverse temperature.
    """

    kl: np.ndarray | None
    symmetrised_kl: np.ndarray
    n: int
    alpha: float
    # For the bounds to check: the problem on the source's graphs, and the kind of the fits.
    _source_problem: Problem
    _fit_kind: FitKind

    @property
    def exact(self) -> bool:
        """Whether the fits are exact Gibbs measures, so that the divergences are exact too."""
        return self.kl is not None


def replace_one(
    problem: Problem,
    learner: Learner,
    source: Source,
    *,
    n: int,
    num_replicates: int,
    key: jax.Array,
    **options: Unpack[Options],
) -> ReplaceOne:
    """Estimates the expected gap from the effect of replacing one training graph.

    With m fitted to a fresh sample, and m' to the same sample with Z̄ in place of its graph Z,

        gen = E[ℓ(m, Z̄) − ℓ(m', Z̄)] = E[ℓ(m', Z) − ℓ(m, Z)].

    Each pair of fits gives the mean of the two forms, and shares its tuning and its noise.

    It is unbiased for any learner that ignores the order of the graphs. The spread of one pair is
    of order 1/n, like the gap. The standard error covers the samples and the learner's noise.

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
        The expected gap, with a term and the divergences of each pair.

    Examples:
        >>> data = mf.CorePeriphery(num_nodes=6).sample(jax.random.key(0), 16)
        >>> problem = mf.Problem(data, mf.GCN(), alpha=10.0)
        >>> learner = mf.SGD.paper(num_particles=16, num_epochs=5)
        >>> options = {"n": 16, "num_replicates": 4, "key": jax.random.key(1), "progress": False}
        >>> pairs = mf.gap.replace_one(problem, learner, data, **options)
        >>> pairs.terms.shape, pairs.unconverged, pairs.exact
        ((4,), 0, False)

    References:
        Bousquet and Elisseeff, "Stability and generalization", Journal of Machine Learning
        Research, 2002.

        Aminian, He, Reinert, Szpruch and Cohen, "Generalization error of graph neural networks in
        the mean-field regime", ICML 2024.
    """
    replicates = Replicates(problem, learner, source, n, num_replicates, key, **options)
    return mean_of_pairs(replicates, *replicates.fit("replace-one", pairs_of))


class Pair(NamedTuple):
    """What two fits that differ in one graph contribute to a `ReplaceOne`."""

    term: ArrayLike
    """It has an axis `along_training`, as the training risk of the first fit has."""
    risk: ArrayLike
    symmetrised_kl: ArrayLike
    kl: ArrayLike | None = None
    second_failed: bool = False


def pairs_of(batch: Batch, fit: Refit) -> list[Pair]:
    """Fits each sample again with one graph replaced, and compares the two fits."""
    assert batch.exchanged is not None
    counts, rows = batch.samples.counts.copy(), np.arange(len(batch.indices))
    removed, added = batch.exchanged.T
    counts[rows, removed] -= 1
    counts[rows, added] += 1
    second = batch._replace(samples=batch.samples._replace(counts=counts)).fit()
    pairs = batch.map(compare_fits, fit, second, counts, batch.exchanged)
    failures = zip(pairs, batch.failed(second), strict=True)
    return [pair._replace(second_failed=failed) for pair, failed in failures]


def compare_fits(
    problem: Problem, fit: Refit, other: Refit, counts: jax.Array, exchanged: jax.Array
) -> Pair:
    """The term and divergences of one pair, whose second fit has ``counts``. It can be traced."""
    loss, labels, first, second = problem.loss, problem.labels, fit.measure, other.measure

    def compared(*measures: Measure) -> tuple[Tensor, ...]:
        before, after = (jnp.asarray(measure.predict(problem.embedding)) for measure in measures)
        shifts = (after - before)[exchanged]
        removed, added = loss_change(loss, before[exchanged], shifts, labels[exchanged])
        return (removed - added) / 2, problem.target.risk(before), before, after

    term, risk, *predictions = along_training(compared, fit, other)
    before, after = take(predictions, -1)
    # The KL between two measures on particles includes their noise, so it does not count as exact.
    if (
        isinstance(first, GibbsMeasure)
        and isinstance(second, GibbsMeasure)
        and not is_sampled(first)
    ):
        return Pair(term, risk, first.symmetrised_kl(second), first.kl(second))

    scale = -problem.alpha / problem.sample_size
    natural_before = scale * risk_slopes(loss, before, labels, problem.counts)
    natural_after = scale * risk_slopes(loss, after, labels, counts)
    return Pair(
        term, risk, jnp.sum((natural_after - natural_before) * expand_outputs(after - before))
    )


def mean_of_pairs(replicates: Replicates, pairs: Sequence[Pair], log: FitLog) -> ReplaceOne:
    """The estimate from all pairs, given the log of their first fits."""
    stacked = jax.tree.map(lambda *leaves: np.array(leaves, np.float64), *pairs)
    log = log._replace(unconverged=log.unconverged + int(stacked.second_failed.sum()))
    return ReplaceOne(
        **vars(log.estimate(stacked.term, stacked.risk)),
        kl=stacked.kl,
        symmetrised_kl=stacked.symmetrised_kl,
        n=replicates.n,
        alpha=float(replicates.source_problem.alpha),
        _source_problem=replicates.source_problem,
        _fit_kind=fit_kind(type(untuned(replicates.learner))),
    )
