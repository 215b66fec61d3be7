"""The gap from pairs of fits whose samples differ in one graph."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.estimate import Estimate
from mfgnn.generalization.estimating.losses import loss_change
from mfgnn.generalization.estimating.refits import Batch, Tuned, each, refit
from mfgnn.generalization.estimating.sources import Samples
from mfgnn.gibbs.measure import GibbsMeasure
from mfgnn.graphs.generators import Source
from mfgnn.learners.base import Fit, Learner
from mfgnn.measure.base import Measure
from mfgnn.measure.problem import Problem


class Origin(NamedTuple):
    """What the pairs were fitted to, with the source's graphs or a sample of them, and by what."""

    problem: Problem
    learner: type[Learner]

    def is_from(self, kind: type[Learner]) -> bool:
        """Whether this kind of learner made the fits. A subclass with its own `fit` did not."""
        return self.learner.fit is kind.fit


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ReplaceOne(Estimate):
    """The replace-one gap, and what `bounds.kl_upper` and `bounds.kl_lower` need of its pairs.

    Attributes:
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
    _origin: Origin | None = None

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
    batch_size: int | None = None,
    progress: bool = True,
) -> ReplaceOne:
    """The expected gap by the paper's identity, gen = E[ℓ(m, Z̄) − ℓ(m', Z̄)].

    m is fitted to a fresh sample, and m' to the same sample with Z̄ in place of its first graph Z.
    The two fits share their step, length and noise. As Z and Z̄ are exchangeable, each pair gives
    the mean of ℓ(m, Z̄) − ℓ(m', Z̄) and ℓ(m', Z) − ℓ(m, Z).

    It is unbiased for any learner that ignores the order of the graphs, and one pair's spread is
    of order 1/n, like the gap. The standard error covers the samples and the learner's noise.

    Args:
        problem: The model, prior, loss and α. Its own graphs are not used.
        learner: `Exact`, `Langevin`, `SGD` or your own. It is tuned once, on a further sample.
        source: A generator, or a data set to draw from with replacement.
        n: The number of graphs in a sample.
        num_replicates: The number of samples. Asking for more keeps the first ones.
        key: Draws the samples and the learner's noise.
        batch_size: Fits to vmap at once; by default as many as pay and fit memory.
        progress: Whether to show a progress bar.
    """
    samples = Samples(problem, learner, source, n, num_replicates, key)
    reader = PairReader(samples)
    return reader.estimate(refit(samples, [reader], "replace-one", batch_size, progress))


class PairReader:
    """Fits each sample again with one graph replaced, and compares the two fits."""

    def __init__(self, samples: Samples) -> None:
        learner = samples.learner
        while isinstance(learner, Tuned):
            learner = learner.learner
        self._origin = Origin(samples.on_source, type(learner))
        self._n, self._unconverged = samples.n, 0
        self._parts: list[_Pair] = []

    def read(self, batch: Batch, fit: Fit) -> None:
        assert batch.exchanged is not None
        counts, rows = batch.counts.copy(), np.arange(len(batch.indices))
        counts[rows, batch.exchanged[:, 0]] -= 1
        counts[rows, batch.exchanged[:, 1]] += 1
        second = batch.fit(counts)
        pair = (fit.measure, second.measure, counts, batch.exchanged)
        self._parts.append(batch.trim(each(compare_fits, batch.problem, batch.fields, *pair)))
        self._unconverged += batch.failures(second)

    def estimate(self, unconverged: int) -> ReplaceOne:
        pairs = jax.tree.map(lambda *leaves: np.concatenate(leaves, dtype=np.float64), *self._parts)
        mean = Estimate.from_terms(pairs.term)
        return ReplaceOne(
            mean.value,
            mean.stderr,
            terms=mean.terms,
            unconverged=unconverged + self._unconverged,
            kl=pairs.kl,
            symmetrised_kl=pairs.symmetrised_kl,
            n=self._n,
            alpha=float(self._origin.problem.alpha),
            _origin=self._origin,
        )


class _Pair(NamedTuple):
    term: jax.Array
    symmetrised_kl: jax.Array
    kl: jax.Array | None


def compare_fits(
    problem: Problem, first: Measure, second: Measure, counts: jax.Array, exchanged: jax.Array
) -> _Pair:
    """Pure. ``counts`` are those of the second fit."""
    loss, labels = problem.loss, problem.labels
    before, after = first.predict(problem.embedding), second.predict(problem.embedding)
    shifts = after - before
    removed, added = loss_change(loss, before[exchanged], shifts[exchanged], labels[exchanged])
    term = (removed - added) / 2
    if isinstance(first, GibbsMeasure) and isinstance(second, GibbsMeasure):
        return _Pair(term, first.symmetrised_kl(second), first.kl(second))

    scale = -problem.alpha / problem.sample_size
    natural_before = scale * problem.counts * loss.slope(before, labels)
    natural_after = scale * counts * loss.slope(after, labels)
    return _Pair(term, jnp.sum((natural_after - natural_before) * shifts), None)
