"""The scaling of ``scale=True``, which is fitted to the training examples and to no others."""

from typing import NamedTuple

import numpy as np

from mfgnn.graphs.schema import Scaling, Schema


class Unscaled(NamedTuple):
    """What a data set keeps, so that it can take the scaling of any training set."""

    attributes: np.ndarray
    """One row for each node, as it was given."""
    is_borrowed: bool
    """Whether the present scaling is that of other examples, and is to be kept in training."""


def fit_scaling(attributes: np.ndarray) -> Scaling:
    """Standardises each column, then rescales them together to a largest row norm of 1."""
    values = attributes.astype(np.float64)
    # The models have no bias term, so a constant column is worth keeping.
    constant = np.ptp(values, axis=0) == 0
    centre = np.where(constant, 0, values.mean(axis=0))
    divisor = np.where(constant, np.abs(values[0]), values.std(axis=0))
    divisor[divisor == 0] = 1
    divisor *= np.linalg.norm((values - centre) / divisor, axis=1).max() or 1
    return tuple(zip(centre.tolist(), divisor.tolist(), strict=True))


def apply_scaling(attributes: np.ndarray, schema: Schema) -> np.ndarray:
    """The first feature columns, whose share of a row's norm is that of one block of labels."""
    if not schema.scaling:
        return attributes
    centre, divisor = np.transpose(schema.scaling)
    values = (attributes - centre) / divisor
    # Rows of new graphs may be longer than any that the scaling was fitted to.
    values /= np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1)
    return values.astype(np.float32) / np.sqrt(len(schema.node_labels) + 1)
