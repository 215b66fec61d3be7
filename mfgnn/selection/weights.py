"""The weight of each training example, from scikit-learn's two arguments."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mfgnn.errors import InputError
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.schema import format_values
from mfgnn.graphs.targets import class_indices


def example_weights(
    data: Dataset, sample_weight: ArrayLike | None, class_weight: Mapping[Any, float] | str | None
) -> np.ndarray:
    """The product of both. An example without a label has the weight 0."""
    given = np.ones(len(data)) if sample_weight is None else sample_weight
    weights = _checked("sample_weight", given, len(data)) * data.is_labelled
    if class_weight is None:
        return weights
    if (classes := data.classes) is None:
        raise InputError("class_weight needs one column of classes. Use sample_weight.")
    indices = class_indices(data.labels)
    if isinstance(class_weight, Mapping):
        for name in class_weight.keys() - set(classes):
            raise InputError(
                f"class_weight names {name!r}, but the classes are {format_values(classes)}."
            )
        factors = [class_weight.get(name, 1) for name in classes]
        return weights * _checked("class_weight", factors, len(classes))[indices]
    if not (isinstance(class_weight, str) and class_weight == "balanced"):
        raise InputError(f'class_weight must be a dict or "balanced", not {class_weight!r}.')
    totals = np.bincount(indices, weights)[indices]
    return np.divide(weights, totals, out=np.zeros_like(weights), where=weights > 0)


def _checked(name: str, values: ArrayLike, size: int) -> np.ndarray:
    array = np.asarray(values)
    if array.shape != (size,):
        raise InputError(f"{name} needs {size:,} numbers, not an array of shape {array.shape}.")
    if array.dtype.kind not in "biuf" or not np.all(np.isfinite(array) & (array >= 0)):
        raise InputError(f"{name} must hold finite numbers that are not negative.")
    return array.astype(float)
