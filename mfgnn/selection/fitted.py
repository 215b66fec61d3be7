"""The model that a selection fitted, with what its intervals and sets need."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from mfgnn.dynamics.run import Run
from mfgnn.errors import InputError
from mfgnn.generalization.conformal import misfits, regions
from mfgnn.generalization.gap.linear_response import LinearResponse
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.schema import Schema
from mfgnn.measure.cloud import ParticleCloud
from mfgnn.measure.gibbs import GibbsMeasure
from mfgnn.measure.problem import Problem
from mfgnn.model.tasks import loss_name
from mfgnn.selection.candidates import Candidate
from mfgnn.solvers.solution import GibbsSolution

# Up to this KL to the prior, the neurons have hardly moved.
_MAX_LAZY_KL = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FittedModel(GibbsSolution):
    """A `GibbsSolution` that gives prediction intervals and sets. `save` keeps all of it.

    They come from the leave-one-out predictions, as in the jackknife. So they assume that new
    examples are drawn as the training examples were, and that leaving one out changes the fit
    little. They cover on average over such examples, and not for each class or kind.

    If a trained cloud won, ``method`` is ``"dynamics"``, and the measure is its `TimeAverage`, with
    the status, the error and the message of the run. Its left-out predictions are from
    cross-validation. The KL and the other figures that only a solver has are NaN. For a `Neuron` in
    the lazy limit, ``method`` is ``"random features"``, and the measure is a `ParticleCloud`.

    Attributes:
        misfits: How badly each training label fits its leave-one-out prediction f: |y − f| for a
            real target, and −log softmax(f)_y for a class.
    """

    measure: GibbsMeasure | ParticleCloud  # type: ignore[assignment]
    misfits: np.ndarray

    @property
    def regime(self) -> str:
        """``"lazy"`` if the neurons stay near the prior, and else ``"feature learning"``."""
        is_lazy = self.method in ("lazy", "random features") or self.kl <= _MAX_LAZY_KL
        return "lazy" if is_lazy else "feature learning"

    def predict_interval(self, data: Dataset, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Predicts an interval for each real target.

        Args:
            data: Examples like the training set. They need no labels.
            level: The share of the targets that the intervals are to cover.

        Returns:
            The lower and the upper ends, each in the shape of the predictions. They are infinite
            with fewer than level/(1 − level) training examples.
        """
        if not self._schema.has_real_targets:
            raise InputError("This model predicts classes. Use predict_set.")
        ends = self.regions(np.asarray(self.measure.predict(data)), level)
        return ends[..., 0], ends[..., 1]

    def predict_set(self, data: Dataset, level: float = 0.9) -> np.ndarray:
        """Predicts a set of plausible classes for each example.

        Args:
            data: Examples like the training set. They need no labels.
            level: The share of the sets that are to hold the true class.

        Returns:
            Booleans, as examples × classes in the order of ``schema.classes``; for several tasks of
            two classes, examples × tasks × 2. If the model is more accurate than the level, its
            least certain examples get an empty set.
        """
        if self._schema.has_real_targets:
            raise InputError("This model predicts real targets. Use predict_interval.")
        return self.regions(np.asarray(self.measure.predict(data)), level)

    def regions(self, predictions: np.ndarray, level: float = 0.9) -> np.ndarray:
        """The intervals or the sets around predictions that are already known.

        Args:
            predictions: From ``measure.predict``.
            level: The share of the labels to cover.

        Returns:
            The result of `predict_set`, or that of `predict_interval` along a last axis.
        """
        return regions(self._schema, predictions, self.misfits, level)

    @property
    def _schema(self) -> Schema:
        assert self.measure.schema is not None
        return self.measure.schema

    def __repr__(self) -> str:
        return f"FittedModel({self.regime}, risk={self.risk:.6g}, status={self.status!r})"


class Finalist(NamedTuple):
    """A fit to all the training examples."""

    problem: Problem
    result: GibbsSolution | Run
    response: LinearResponse
    valid_risk: float

    @property
    def measure(self) -> GibbsMeasure | ParticleCloud:
        return self.result.averaged if isinstance(self.result, Run) else self.result.measure

    @property
    def candidate(self) -> Candidate:
        method = "dynamics" if isinstance(self.result, Run) else self.result.method
        name = "lazy limit" if method == "lazy" else method
        return Candidate.of(self.problem, self.response, self.valid_risk, name)


def fitted_model(finalist: Finalist) -> FittedModel:
    problem, result, response, _ = finalist
    left_out = misfits(problem.schema, response.predictions, problem.labels_of(problem.data))
    if isinstance(result, GibbsSolution):
        return FittedModel(**vars(result), misfits=left_out)
    predictions = np.asarray(problem.predict(result.averaged), float)
    unknown = "kl", "objective", "kl_error", "effective_sample_size", "duality_gap"
    return FittedModel(
        measure=result.averaged,
        predictions=predictions,
        dual_variables=np.full_like(predictions, math.nan),
        alpha=float(problem.alpha),
        risk=response.risk - response.value,
        error=result.error,
        num_points=result.averaged.num_particles,
        converged=result.converged,
        message=result.message,
        method="dynamics",
        loss=loss_name(problem.loss),
        misfits=left_out,
        **dict.fromkeys(unknown, math.nan),  # type: ignore[arg-type]
    )
