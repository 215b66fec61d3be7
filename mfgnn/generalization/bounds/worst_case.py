"""The largest loss of an example, given lower bounds on v·f for a few directions v.

The logistic loss and the softmax fall as the margins grow, so their directions are the margins. Any
other convex loss of one output is largest at an end of an interval, which takes v = ±1.
"""

import dataclasses
import functools

import jax
import numpy as np

from mfgnn.arrays import float64
from mfgnn.embedding.base import expand_outputs, squeeze_outputs
from mfgnn.measure.problem import Problem
from mfgnn.model.losses import Logistic, Loss
from mfgnn.model.vector_losses import Softmax, SumOverTargets, VectorLoss


@dataclasses.dataclass(frozen=True, eq=False)
class WorstCase:
    """The directions of some examples. Lower bounds are examples × directions."""

    loss: Loss
    labels: np.ndarray
    has_classes: bool
    directions: np.ndarray
    """Examples × directions × outputs."""

    def select(self, indices: np.ndarray) -> "WorstCase":
        return dataclasses.replace(
            self, labels=self.labels[indices], directions=self.directions[indices]
        )

    def predictions(self, lower: np.ndarray) -> np.ndarray:
        """The f of the largest loss, in the shape that the loss takes."""
        return self._map(lower, lower)

    def losses(self, lower: np.ndarray) -> np.ndarray:
        """That loss."""
        return _evaluate(self.loss, self.predictions(lower), self.labels)[0]

    def loss_deviations(self, lower: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """Its change to first order, for each change of the bounds along a last axis."""
        slopes = expand_outputs(_evaluate(self.loss, self.predictions(lower), self.labels)[1])
        moves = [expand_outputs(self._map(lower, each)) for each in np.moveaxis(deviations, -1, 0)]
        return np.einsum("ic,gic->ig", slopes, moves)

    def may_be_wrong(self, lower: np.ndarray) -> np.ndarray | None:
        """Whether the bounds allow another class than the label; None for real targets."""
        if not self.has_classes:
            return None
        if type(self.loss) in (Logistic, Softmax):
            return ~(lower.min(axis=1) > 0)
        return ~(np.where(self.labels > 0, lower[:, 0], lower[:, 1]) > 0)

    def _map(self, lower: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Applies the linear map that takes ``lower`` to its worst prediction."""
        if type(self.loss) is Logistic:
            return self.labels * values[:, 0]
        if type(self.loss) is Softmax:
            return np.where(self.directions < 0, -values[..., None], 0).sum(axis=1)
        scalar = self.loss.loss if isinstance(self.loss, SumOverTargets) else self.loss
        (low, high), labels = _ends(lower), np.nan_to_num(self.labels, nan=1)
        is_low = _evaluate(scalar, low, labels)[0] >= _evaluate(scalar, high, labels)[0]
        return np.where(is_low, *_ends(values))


def worst_case_for(problem: Problem) -> WorstCase | None:
    """That of the problem's examples, or None for a loss that couples the outputs otherwise."""
    loss, labels, size = problem.loss, np.asarray(problem.labels, float), problem.num_outputs
    units = np.eye(size)
    if type(loss) is Logistic:
        directions = labels[:, None, None]
    elif type(loss) is Softmax:
        own = labels.clip(0).astype(int)[:, None]
        directions = units[own] - units[(own + np.arange(1, size)) % size]
    elif type(loss) is SumOverTargets or not isinstance(loss, VectorLoss):
        directions = np.broadcast_to(np.vstack([units, -units]), (len(labels), 2 * size, size))
    else:
        return None
    return WorstCase(loss, labels, problem.schema.classes is not None, directions)


def _ends(lower: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, negated = np.split(lower, 2, axis=1)
    return squeeze_outputs(low), squeeze_outputs(-negated)


def _evaluate(
    loss: Loss, predictions: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    with float64():
        return jax.tree.map(np.asarray, _loss_and_slope(loss, predictions, labels))


@functools.partial(jax.jit, static_argnums=0)
def _loss_and_slope(
    loss: Loss, predictions: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return loss(predictions, labels), loss.slope(predictions, labels)
