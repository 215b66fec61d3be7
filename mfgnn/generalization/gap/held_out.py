"""The gap of one sample, from examples that a fit has not seen: a test set, or each fold."""

import functools
from collections.abc import Iterator, Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arguments import count, random_key
from mfgnn.arrays import Tensor
from mfgnn.errors import InputError
from mfgnn.estimate import Estimate
from mfgnn.generalization.gap.refits import (
    Batch,
    Options,
    Refit,
    Refits,
    Sample,
    along_training,
    tuned,
)
from mfgnn.generalization.training_sample import (
    check_single_measure,
    integer_counts,
    require_finite,
    risk_difference,
)
from mfgnn.graphs.base import Dataset
from mfgnn.learners.base import Learner
from mfgnn.measure.base import Measure
from mfgnn.measure.problem import Problem, coded_labels, labelled_part, outputs_of
from mfgnn.model.tasks import evaluate_loss
from mfgnn.randomness import numpy_generator
from mfgnn.status import is_failure


def holdout(problem: Problem, measure: Measure, test: Dataset) -> Estimate:
    """Estimates the gap of one trained measure on a test set.

        gap = R(m, test) − R(m, train)

    The standard error covers the draw of both sets, with the measure held fixed, so its interval
    is one for the expected gap. It is of order 1/√n while the gap is of order 1/n: expect the
    interval to contain zero.

    Args:
        problem: The problem that was trained on.
        measure: The result of any training.
        test: Independent examples from the same population. Those without a label are left out.

    Returns:
        The gap. Its ``terms`` are each test graph's loss minus the training risk, and
        ``unconverged`` is 1 if ``measure.status`` is a failure.

    Examples:
        >>> data = mf.CorePeriphery().sample(jax.random.key(0), 48)
        >>> problem, test = mf.Problem(data[:32], mf.GCN(), alpha=10.0), data[32:]
        >>> cloud = problem.cloud(problem.initial_params(jax.random.key(1), 64))
        >>> gap = mf.gap.holdout(problem, cloud, test)
        >>> bool(abs(gap.value - (problem.risk(cloud, test) - problem.risk(cloud))) < 1e-6)
        True
        >>> gap.terms.shape
        (16,)

    References:
        Aminian, He, Reinert, Szpruch and Cohen, "Generalization error of graph neural networks in
        the mean-field regime", ICML 2024, for the definition of the gap.
    """
    counts = integer_counts(problem)
    check_single_measure(problem, measure)
    if not isinstance(test := labelled_part(test), Dataset) or len(test) < 2:
        raise InputError(f"test must be a data set of at least 2 labelled examples, not {test!r}.")
    predictions = require_finite(outputs_of(problem, measure, test))
    labels = coded_labels(problem, test)
    tested = Estimate.from_terms(evaluate_loss(problem.loss, predictions, labels))
    losses = evaluate_loss(problem.loss, outputs_of(problem, measure), problem.labels)
    unconverged = int(is_failure(measure.status))
    trained = Estimate.from_terms(np.repeat(np.asarray(losses), counts), unconverged=unconverged)
    return risk_difference(tested, trained)


def k_fold(
    problem: Problem,
    learner: Learner,
    *,
    key: jax.Array,
    num_folds: int = 10,
    **options: Unpack[Options],
) -> Estimate:
    """Estimates the gap by k-fold cross-validation on the problem's own sample.

    With m_j fitted without the fold F_j, and all fits sharing their noise,

        gap = (1/k) Σ_j [R(m_j, F_j) − mean_{i≠j} R(m_i, F_j)].

    It is unbiased for the expected gap at n·(k − 1)/k graphs, which is about k/(k − 1) times that
    at n. The standard error is a heuristic: it treats the k terms as independent, although their
    training sets overlap.

    Args:
        problem: The sample and the model. Copies of a graph may fall into different folds.
        learner: `Exact`, `Particles`, `Langevin`, `SGD` or your own.
        key: Draws the folds and the learner's noise.
        num_folds: k. With n folds this is leave-one-out.
        **options: ``batch_size`` is how many fits each device vmaps at once; the default suits its
            memory. ``mesh`` has devices that share the fits. ``progress=False`` hides the bar.
            With ``history=True``, `Langevin` and `SGD` also give the gap along training, from the
            same fits, in the result's ``history``.

    Returns:
        The gap, with one term for each fold.

    References:
        Bengio and Grandvalet, "No unbiased estimator of the variance of k-fold cross-validation",
        Journal of Machine Learning Research, 2004.
    """
    counts, refits = integer_counts(problem), Refits(**options)
    num_folds = checked_folds(num_folds, int(counts.sum()))
    fold_key, tune_key, noise_key = jax.random.split(random_key(key), 3)
    sample = np.repeat(np.arange(len(counts)), counts)
    folds = np.array_split(numpy_generator(fold_key).permutation(sample), num_folds)
    learner = tuned(learner, problem, tune_key)
    prepared = learner.prepare(problem)
    # Each graph's loss, summed over the fits: storing them all would take k × n numbers.
    total_losses = np.zeros(())

    def make_batch(indices: Sequence[int]) -> Batch:
        removed = [np.bincount(folds[index], minlength=len(counts)) for index in indices]
        samples = Sample((counts - np.stack(removed)).astype(np.float32))
        return Batch(learner, prepared, samples, jnp.stack([noise_key] * len(indices)), indices)

    def fold_risks(batch: Batch, fit: Refit) -> Iterator[Tensor]:
        nonlocal total_losses
        for index, losses in zip(batch.indices, batch.map(_losses_along, fit), strict=False):
            total_losses = total_losses + losses.astype(float)
            yield losses[:, folds[index]].mean(axis=1, dtype=float)

    left_out, log = refits.run("k-fold", learner, num_folds, make_batch, fold_risks)
    totals = np.array([total_losses[:, fold].mean(axis=1) for fold in folds])
    left_in = (totals - left_out) / (num_folds - 1)
    return log.estimate(left_out - left_in, left_in)


def _losses_along(problem: Problem, fit: Refit) -> jax.Array:
    return along_training(functools.partial(losses_of, problem), fit)


def checked_folds(num_folds: int, n: int) -> int:
    """The number of folds, if n graphs can fill them."""
    if (size := count("The number of folds", num_folds, least=2)) > n:
        raise InputError(f"{n:,} graphs cannot make {size:,} folds. Choose fewer folds.")
    return size


def losses_of(problem: Problem, measure: Measure) -> jax.Array:
    """The measure's loss on each graph. It can be traced."""
    return problem.loss(measure.predict(problem.embedding), problem.labels)


def risk_of(problem: Problem, measure: Measure) -> jax.Array:
    """The measure's mean loss over the sample. It can be traced."""
    return jnp.sum(problem.counts * losses_of(problem, measure)) / problem.sample_size
