"""What `select_model` returns."""

import dataclasses

import numpy as np

from mfgnn.arguments import count
from mfgnn.embedding.base import squeeze_outputs
from mfgnn.generalization.gap.linear_response import LinearResponse
from mfgnn.generalization.influence import influences
from mfgnn.graphs.base import Dataset
from mfgnn.measure.base import Measure
from mfgnn.measure.problem import Problem
from mfgnn.report.tables import Table
from mfgnn.selection.candidates import Candidate, command_flags
from mfgnn.selection.fitted import FittedModel

VALIDATED = "The validation set helped to choose, so its scores are a little optimistic."


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Selection:
    """The result of `select_model`.

    Attributes:
        problem: The training examples with the chosen model and α.
        solution: The fitted model, with its error and status. `save` stores it.
        response: The linear response of its measure, with its leave-one-out risk and accuracy.
            Having been minimised over the candidates, the risk is a little optimistic. For a
            trained cloud, its predictions and all that follows from them are cross-validated.
        table: Every candidate, with the chosen one first.
    """

    problem: Problem
    solution: FittedModel
    response: LinearResponse
    table: Table
    _candidates: tuple[Candidate, ...]
    _indices: np.ndarray
    """The place of each example of the problem in the data that was given."""

    @property
    def measure(self) -> Measure:
        """That of the fitted model: a `GibbsMeasure`, or a `ParticleCloud`."""
        return self.solution.measure

    @property
    def regime(self) -> str:
        """The one that won: ``"lazy"`` or ``"feature learning"``."""
        return self.solution.regime

    @property
    def flags(self) -> str | None:
        """The flags that give any command this problem. Weights or code of yours give None."""
        return command_flags(self.problem)

    def predict_interval(self, data: Dataset, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Predicts an interval for each real target. `FittedModel` says what that assumes.

        Args:
            data: Examples like the training set. They need no labels.
            level: The share of the targets that the intervals are to cover.

        Returns:
            The lower and the upper ends, each in the shape of the predictions.
        """
        return self.solution.predict_interval(data, level)

    def predict_set(self, data: Dataset, level: float = 0.9) -> np.ndarray:
        """Predicts the plausible classes of each example. `FittedModel` says what that assumes.

        Args:
            data: Examples like the training set. They need no labels.
            level: The share of the sets that are to hold the true class.

        Returns:
            Booleans, as examples × classes; for several tasks, examples × tasks × 2.
        """
        return self.solution.predict_set(data, level)

    def influential_examples(self, data: Dataset, number: int = 5) -> tuple[np.ndarray, np.ndarray]:
        """Finds the training examples whose removal would move each prediction most.

        It is an estimate by linear response, which takes a pass over the kernel for each example.

        Args:
            data: Examples like the training set. They need no labels.
            number: How many to find for each.

        Returns:
            Their indices in the data that `select_model` was given, as examples × number with the
            most influential first; and how far the prediction would move without each, with a last
            axis for several outputs.
        """
        number, indices, shifts = count("number", number), [], []
        for each in influences(self.problem, self.measure, self.response, data):
            indices.append(np.argsort(-np.linalg.norm(each, axis=1), kind="stable")[:number])
            shifts.append(squeeze_outputs(each[indices[-1]]))
        return self._indices[np.array(indices)], np.array(shifts)

    def __repr__(self) -> str:
        return f"Selection({self.problem.model}, alpha={self.problem.alpha:g})"


def candidates_of(selection: Selection) -> tuple[Candidate, ...]:
    """The rows of the table."""
    return selection._candidates
