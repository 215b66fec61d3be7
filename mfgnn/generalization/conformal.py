"""Prediction intervals and sets from leave-one-out predictions: the jackknife.

A label is plausible if it would fit the prediction no worse than most training labels fit their
own leave-one-out predictions. The misfit is |y − f| for a real target, and −log softmax(f)_y for a
class. Each of several targets has its own threshold.

References:
    Barber, Candès, Ramdas and Tibshirani, "Predictive inference with the jackknife+", Annals of
    Statistics, 2021, for when the jackknife covers.

    Sadinle, Lei and Wasserman, "Least ambiguous set-valued classifiers with bounded error levels",
    Journal of the American Statistical Association, 2019, for the sets.
"""

import numbers

import numpy as np
import scipy.special

from mfgnn.errors import InputError
from mfgnn.graphs.schema import Schema
from mfgnn.graphs.targets import class_indices


def misfits(schema: Schema, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """That of each label, or NaN where it is missing. Both are as in `Problem.labels_of`."""
    if schema.has_real_targets:
        return np.abs(predictions - labels)
    return _at_labels(_class_misfits(schema, predictions), labels)


def regions(
    schema: Schema, predictions: np.ndarray, left_out: np.ndarray, level: float
) -> np.ndarray:
    """With a last axis of the two ends of each interval, or of whether each class is in the set.

    ``left_out`` holds the `misfits` of the leave-one-out predictions.
    """
    known = np.sum(~np.isnan(left_out), axis=0, keepdims=True)
    # With too few examples for the level, every label is plausible.
    ordered = np.sort(np.nan_to_num(left_out, nan=np.inf, posinf=np.inf), axis=0)
    ordered = np.concatenate([ordered, np.full(known.shape, np.inf)])
    ranks = np.ceil(checked_level(level) * (known + 1) - 1e-9).astype(int)
    thresholds = np.take_along_axis(ordered, ranks.clip(1) - 1, axis=0)[..., None]
    if schema.has_real_targets:
        return predictions[..., None] + thresholds * [-1, 1]
    return _class_misfits(schema, predictions) <= thresholds


def is_covered(regions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """1 where a label is in its region, 0 where it is not, and NaN where it is missing."""
    if regions.dtype == bool:
        return _at_labels(regions, labels)
    is_inside = (regions[..., 0] <= labels) & (labels <= regions[..., 1])
    return np.where(np.isnan(labels), np.nan, is_inside)


def checked_level(level: float) -> float:
    if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
        raise InputError(f"level must lie strictly between 0 and 1, such as 0.9, not {level!r}.")
    return float(level)


def _class_misfits(schema: Schema, predictions: np.ndarray) -> np.ndarray:
    logits = np.asarray(predictions, float)
    if schema.classes is None or logits.ndim == 1:
        logits = np.stack([np.zeros_like(logits), logits], axis=-1)
    return -scipy.special.log_softmax(logits, axis=-1)


def _at_labels(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    indices = class_indices(labels)[..., None]
    return np.where(np.isnan(labels), np.nan, np.take_along_axis(values, indices, -1)[..., 0])
