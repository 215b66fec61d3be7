"""Independent training sets from a source, in batches of fixed shapes.

A sample of a data set is a row of counts over all its graphs, unless that costs much more than the
sample alone. Any other sample is embedded afresh, and compressed if its fit is long enough.
On PROTEINS, counts make the fits 1.4 to 2 times as fast as fresh samples. On a generator,
compressing makes those of `Langevin` twice as fast.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Unpack

import jax
import numpy as np

from mfgnn.arguments import count, random_key
from mfgnn.embedding.base import Embedding
from mfgnn.embedding.embed import embed, embed_stacked, stack
from mfgnn.embedding.skeleton import compress, is_worth_compressing
from mfgnn.errors import InputError
from mfgnn.generalization.gap.refits import (
    Batch,
    FitLog,
    Options,
    Refit,
    Refits,
    Result,
    Sample,
    fit_once,
    tuned,
    untuned,
)
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.generators import Source
from mfgnn.graphs.scaling import for_training, with_fixed_scaling
from mfgnn.learners.base import Learner, compression, tunes_on_resamples
from mfgnn.measure.cloud import ParticleCloud
from mfgnn.measure.problem import (
    Problem,
    check_problem,
    coded_labels,
    labelled_part,
    resample,
    without_examples,
)
from mfgnn.randomness import numpy_generator

# Samples are rows of counts only over a data set of at most this many times their size.
_MAX_POPULATION_RATIO = 64
# A trial compression on draws from the prior shows whether a learner may find a skeleton.
_TRIAL_PARTICLES, _TRIAL_TOLERANCE = 256, 1e-4
# The independent streams of random numbers of one replicate.
_TRAINING_SET, _NOISE, _TEST_SET = range(3)


class Replicates:
    """Replicate r depends on the key and r alone: n graphs, a replacement graph, and noise.

    Attributes:
        n: The number of graphs in a training set.
        learner: The learner, tuned on a pilot sample so that the replicates stay independent.
        source_problem: The problem on all of a data set, or on the pilot sample of a generator.
    """

    def __init__(
        self,
        problem: Problem,
        learner: Learner,
        source: Source,
        n: int,
        num_replicates: int,
        key: jax.Array,
        **options: Unpack[Options],
    ) -> None:
        check_problem(problem)
        self._refits = Refits(**options)
        if not callable(getattr(source, "sample", None)):
            raise InputError(f"source must be a data set or a generator, not {source!r}.")
        if isinstance(source, Dataset):
            # All samples share the features of the population.
            source = with_fixed_scaling(for_training(labelled_part(source)))
        self.n, self._source = count("n", n, least=2), source
        self._num_replicates = count("num_replicates", num_replicates, least=2)
        pilot_key, tune_key, self._key = jax.random.split(random_key(key), 3)

        sample = pilot = resample(problem, data=source.sample(pilot_key, self.n))
        self.source_problem = sample
        # The learner is tuned on the form that its samples will have.
        if isinstance(source, Dataset):
            self.source_problem = problem.replace(data=source)
            if _counts_may_be_cheap(self.source_problem, sample, pilot_key):
                counts = self._counts(self._draw(pilot_key, self.n))
                if isinstance(learner, Learner) and tunes_on_resamples(learner):
                    # Resamples of equal counts are true draws from the population.
                    counts = np.full(len(source), self.n / len(source))
                pilot = resample(self.source_problem, counts=counts)
        self.learner = tuned(learner, pilot, tune_key)

        self._problem, self._uses_counts, self._compressor = without_examples(sample), False, None
        if pilot is sample:
            self._compressor = Compressor.build_if_cheaper(self.learner, sample, tune_key)
        elif _counts_are_cheap(prepared := self.learner.prepare(pilot), sample):
            self._problem, self._uses_counts = prepared, True

    def fit(
        self, label: str, statistic: Callable[[Batch, Refit], Iterable[Result]]
    ) -> tuple[list[Result], FitLog]:
        """The statistic of the fit to each replicate, and the log of those fits."""
        return self._refits.run(label, self.learner, self._num_replicates, self.batch, statistic)

    def batch(self, indices: Sequence[int]) -> Batch:
        """The training sets of these replicates."""
        keys = self._keys(indices, _TRAINING_SET)
        if self._uses_counts:
            drawn = np.stack([self._draw(key, self.n + 1) for key in keys])
            samples = Sample(np.stack([self._counts(row[:-1]) for row in drawn]))
            exchanged = drawn[:, [0, self.n]]
        else:
            samples = self._fresh(keys, self.n + 1, self._compressor)
            samples.counts[:, self.n] = 0
            exchanged = np.tile([0, self.n], (len(keys), 1))
        noise_keys = self._keys(indices, _NOISE)
        return Batch(self.learner, self._problem, samples, noise_keys, indices, exchanged)

    def test_sets(self, batch: Batch, size: int | None) -> Batch:
        """The batch on test sets of this size: by default n graphs, or a whole data set."""
        if size is not None or not isinstance(self._source, Dataset):
            keys = self._keys(batch.indices, _TEST_SET)
            return batch._replace(samples=self._fresh(keys, size or self.n, None))
        whole = self._problem if self._uses_counts else self.source_problem
        counts = np.ones((len(batch.indices), len(whole.labels)), np.float32)
        return batch._replace(problem=whole, samples=Sample(counts))

    def _keys(self, indices: Sequence[int], stream: int) -> jax.Array:
        return _fold_in(self._key, np.uint32(stream), np.array(indices, np.uint32))

    def _draw(self, key: jax.Array, size: int) -> np.ndarray:
        return numpy_generator(key).integers(len(self.source_problem.labels), size=size)

    def _counts(self, drawn: np.ndarray) -> np.ndarray:
        return np.bincount(drawn, minlength=len(self.source_problem.labels)).astype(np.float32)

    def _fresh(self, keys: jax.Array, size: int, compressor: "Compressor | None") -> Sample:
        samples = [self._source.sample(key, size) for key in keys]
        for sample in samples:
            if len(sample) != size:
                raise InputError(f"The source was asked for {size} graphs and gave {len(sample)}.")
        labels = np.stack([coded_labels(self._problem, sample) for sample in samples])
        skeletons = compressor and compressor.skeletons(samples)
        embedding = skeletons or embed_stacked(self._problem.model, samples)
        return Sample(np.ones((len(keys), size), np.float32), (embedding, labels))


class Compressor:
    """Fits a skeleton to each fresh sample, which is accurate near the particles of a pilot fit."""

    def __init__(self, pilot: ParticleCloud, tolerance: float, rank: int) -> None:
        self._model, self._particles = pilot.model, np.asarray(pilot.params)
        self._tolerance, self._rank = tolerance, rank

    @classmethod
    def build_if_cheaper(
        cls, learner: Learner, pilot: Problem, key: jax.Array
    ) -> "Compressor | None":
        """None, unless tuning found a skeleton for ``pilot`` and one fit repays making one."""
        if (settings := compression(untuned(learner))) is None:
            return None
        tolerance, num_evaluations = settings
        exact, skeleton = pilot.embedding, learner.prepare(pilot).embedding
        if skeleton is exact or not is_worth_compressing(exact, num_evaluations):
            return None
        cloud = fit_once(learner, pilot, key).measure
        return cls(cloud, tolerance, skeleton.cost) if isinstance(cloud, ParticleCloud) else None

    def skeletons(self, samples: Sequence[Dataset]) -> Embedding | None:
        """One skeleton for each sample along a leading axis, or None if a sample has none."""
        skeletons = []
        for sample in samples:
            exact = embed(self._model, sample)
            if (skeleton := compress(exact, self._particles, self._tolerance)) is exact:
                return None
            skeletons.append(skeleton)
        # The rank never shrinks, because each rank is a compilation.
        self._rank = max(self._rank, *(skeleton.cost for skeleton in skeletons))
        return stack(skeletons, self._rank)


@jax.jit
def _fold_in(key: jax.Array, stream: jax.Array, indices: jax.Array) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, stream), indices)


def _counts_are_cheap(population: Problem, sample: Problem) -> bool:
    """Whether a fit on counts over the whole population costs about as much as one on a sample."""
    return population.embedding.cost <= 2 * sample.embedding.cost


def _counts_may_be_cheap(population: Problem, sample: Problem, key: jax.Array) -> bool:
    """Whether the counts are cheap, or may become so if the learner fits a skeleton."""
    if len(population.labels) > _MAX_POPULATION_RATIO * len(sample.labels):
        return False
    if _counts_are_cheap(population, sample):
        return True
    if not (exact := population.embedding).network:
        return False
    params = population.initial_params(key, _TRIAL_PARTICLES)
    return compress(exact, params, _TRIAL_TOLERANCE) is not exact
