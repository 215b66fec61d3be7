"""Whether the width is too small for the time average to be near the Gibbs measure.

The force sees the slope of the loss averaged over the fluctuation of one cloud's predictions.
Unless the slope is linear, that differs from the slope at their mean, however long the run is.
"""

from typing import Any

import numpy as np

from mfgnn.arrays import evenly_spaced, namespace
from mfgnn.dynamics.average import rms
from mfgnn.dynamics.convergence import MIN_SCALE
from mfgnn.dynamics.step_size import MAX_BIAS
from mfgnn.measure.problem import Problem
from mfgnn.model.losses import Loss
from mfgnn.model.tasks import evaluate_loss

_NUM_DRAWS = 256


def is_too_narrow(problem: Problem, examples: np.ndarray, draws: Any) -> Any:
    """Whether the fluctuation exceeds the labels, or biases the predictions by over `MAX_BIAS`.

    ``draws`` are the predictions on ``examples`` as replicas × time × entries, on the host or
    traced.
    """
    numpy = namespace(draws)
    scale, fluctuation = (rms(each(draws, axis=1)) for each in (numpy.mean, numpy.std))
    labels = numpy.asarray(problem.labels)
    label_scale = 1 if problem.schema.classes else numpy.sqrt(numpy.nanmean(labels**2)).clip(1)
    allowed = MAX_BIAS * numpy.maximum(scale, MIN_SCALE)
    may_be_biased = (fluctuation > allowed) & (scale > 0)
    draws = numpy.concatenate(draws)
    if numpy is np:
        if fluctuation > label_scale or not may_be_biased:
            return bool(fluctuation > label_scale)
        draws = draws[np.resize(evenly_spaced(len(draws), _NUM_DRAWS), _NUM_DRAWS)]
    draws = draws.reshape(len(draws), len(examples), -1) if problem.num_outputs > 1 else draws
    is_biased = _noise_outweighs(problem.loss, labels[examples], draws, allowed / scale)
    return (fluctuation > label_scale) | (may_be_biased & is_biased)


def _noise_outweighs(loss: Loss, labels: Any, draws: Any, bias: Any) -> Any:
    """Whether the fluctuation moves the mean slopes further than this relative bias would."""

    def mean_slope(predictions: Any) -> Any:
        return evaluate_loss(loss, predictions, labels, "slope").mean(axis=0)

    mean = draws.mean(axis=0, keepdims=True)
    by_noise = mean_slope(draws) - mean_slope(mean)
    by_bias = mean_slope(draws + bias / 2 * mean) - mean_slope(draws - bias / 2 * mean)
    norm = namespace(draws).linalg.norm
    return norm(by_noise) > norm(by_bias)
