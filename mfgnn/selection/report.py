"""What ``mfgnn fit`` measures and reports: the chosen model, and how well it predicts."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mfgnn.estimate import Estimate
from mfgnn.graphs.dataset import GraphDataset
from mfgnn.progress import Progress
from mfgnn.report.predictions import prediction_table
from mfgnn.report.scores import (
    Scores,
    accuracy_notes,
    problem_title,
    score,
    score_rows,
    split_summary,
    with_flags,
)
from mfgnn.report.tables import Table
from mfgnn.selection.select import Selection, candidates_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Select = Callable[[GraphDataset], Selection]
Split = tuple[np.ndarray, np.ndarray]
_NUM_DRAWN = 5
_UNINFORMATIVE = "The features may be uninformative: try --attributes --scale, if there are any."


class Fold(NamedTuple):
    """What is kept of one fold. Its model is not, to save memory."""

    scores: Scores
    flags: str | None
    status: str


def evaluate(
    select: Select,
    data: GraphDataset,
    *,
    split: Split | None = None,
    test: GraphDataset | None = None,
) -> "FitReport":
    """Fits the first part of a split and tests on the second, or else fits all of ``data``."""
    parts: list[np.ndarray] = [np.arange(len(data)), np.arange(len(test or ()))]
    if split is not None:
        parts = [np.sort(part) for part in split]
        data, test = data[parts[0]], data[parts[1]]
    selection = select(data)
    known = {
        "graph": np.concatenate(parts) + 1,
        "set": np.repeat(["train", "test"], [len(part) for part in parts]),
        "label": np.concatenate([each.raw_labels for each in (data, test) if each is not None]),
    }
    return FitReport(selection, None if test is None else _test_scores(selection, test), known)


def cross_validate(
    select: Select, data: GraphDataset, splits: Sequence[Split], *, progress: bool
) -> "FitReport":
    """Runs the whole selection on each training set, and then on all the graphs."""
    folds: list[Fold] = []
    predictions, numbers = np.empty(len(data)), np.empty(len(data), int)
    with Progress("Folds", len(splits) + 1, enabled=progress) as bar:
        for train, test in splits:
            selection = select(data[train])
            scores = _test_scores(selection, data[test])
            folds.append(Fold(scores, selection.flags, selection.solution.status))
            predictions[test], numbers[test] = scores.predictions, len(folds)
            bar.update(len(folds), detail=f"test risk {scores.risk:.4g}")
        selection = select(data)
        bar.update(len(splits) + 1)
    known = {"graph": np.arange(1, len(data) + 1), "fold": numbers, "label": data.raw_labels}
    scores = score(selection.problem, predictions, selection.problem.data.labels)
    return FitReport(selection, scores, known, tuple(folds))


def _test_scores(selection: Selection, test: GraphDataset) -> Scores:
    problem = selection.problem
    predictions, labels = problem.predict(selection.measure, test), problem.labels_of(test)
    return score(problem, predictions, labels, train_labels=problem.data.labels)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitReport:
    """A selection, and its scores.

    Attributes:
        selection: The model.
        test: Its scores on the test set, those of the out-of-fold predictions, or None.
        known: The columns of ``predictions.csv`` that precede the predictions.
        folds: The folds, after cross-validation.
    """

    selection: Selection
    test: Scores | None
    known: dict[str, np.ndarray]
    folds: tuple[Fold, ...] = ()

    @property
    def train(self) -> Scores:
        return self._on_training_set(self.selection.solution.predictions)

    @property
    def leave_one_out(self) -> Scores:
        return self._on_training_set(np.asarray(self.selection.response.predictions))

    def predictions(self) -> Table:
        """Those of the model; after cross-validation, the out-of-fold ones."""
        parts = [self.test] if self.folds else [self.train, self.test]
        scores = np.concatenate([part.predictions for part in parts if part is not None])
        problem = self.selection.problem
        return prediction_table(scores, problem.schema.classes, problem.loss, self.known)

    def summary(self) -> dict[str, Any]:
        """The entries of ``summary.json``."""
        selection, solution = self.selection, self.selection.solution
        missing = Scores(predictions=np.empty(0), labels=np.empty(0), risk=math.nan, zero_risk=0)
        parts = {"train": self.train, "leave_one_out": self.leave_one_out, "test": self.test}
        of_solution = "converged", "status", "message", "error", "kl", "objective"
        return {
            **split_summary(self.train, self.test or missing),
            "leave_one_out_risk": self.leave_one_out.risk,
            "leave_one_out_accuracy": self.leave_one_out.accuracy,
            **{f"{name}_rmse": self._rmse(scores) for name, scores in parts.items()},
            "model": dataclasses.asdict(selection.problem.model),
            "alpha": selection.problem.alpha,
            "flags": selection.flags,
            **{name: getattr(solution, name) for name in of_solution},
            "candidates": [
                candidate._asdict() | {"model": dataclasses.asdict(candidate.model)}
                for candidate in candidates_of(selection)[0]
            ],
            "folds": [
                {"risk": scores.risk, "accuracy": scores.accuracy, "rmse": self._rmse(scores)}
                | {"flags": flags, "status": status}
                for scores, flags, status in self.folds
            ],
        }

    def tables(self) -> list[Table]:
        """The candidates, any folds, and the scores of the chosen model."""
        columns, solution = self._columns(), self.selection.solution
        rows = score_rows(*columns.values())
        if self._is_regression:
            rows.append(("rms error", *(f"{self._rmse(each):.4g}" for each in columns.values())))
        outcome = (
            "Solver:" if solution.converged else f"The solver did NOT converge ({solution.status})."
        )
        notes = [
            f"{outcome} {with_flags(solution.message)}",
            "leave-one-out: by linear response. It chose the model, so it is a little optimistic.",
            *accuracy_notes(self.leave_one_out, _UNINFORMATIVE),
        ]
        scores = Table(problem_title(self.selection.problem), ["", *columns], rows, notes)
        return [self.selection.table, *([self._fold_table()] if self.folds else []), scores]

    def figure(self) -> "Figure":
        """The leave-one-out risk of the best candidates, and the margins or residuals."""
        from mfgnn.report.plots import draw_margins
        from mfgnn.report.style import new_figure, plain, series

        figure, (paths, margins) = new_figure(1, 2, panel_size=(5.4, 4.2))
        (chosen, *_), screened = candidates_of(self.selection)
        for index, (model, path, *_) in enumerate(screened[:_NUM_DRAWN]):
            hops = " ".join(map(str, model.hops))
            label = f"filter {model.filter}, hops {hops}, {model.readout} readout"
            label += f", input scale {model.input_scale:g}"
            label += f", {model.degree_bins} degree bins" * bool(model.degree_bins)
            stiffness, risks = [fit.stiffness for fit in path], [fit.risk for fit in path]
            paths.semilogx(stiffness, risks, label=plain(label), **series(index))
        style: Any = {"color": "black", "markersize": 12, "label": "chosen model, solved in full"}
        paths.plot(chosen.alpha * chosen.model.output_scale**2, chosen.risk, "*", **style)
        paths.set(xlabel="α·γ² (how closely the data are fitted)", ylabel="leave-one-out risk")
        paths.set_title("Best candidates, in the lazy limit", fontsize=10)
        paths.legend(frameon=False, fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.18))

        pairs = {name: (each.predictions, each.labels) for name, each in self._columns().items()}
        del pairs["leave-one-out" if self.test else "train"]
        draw_margins(margins, self.selection.problem, pairs)
        margins.set_title("Chosen model", fontsize=10)
        outcome = "" if self.selection.solution.converged else ", NOT converged"
        figure.suptitle(plain(problem_title(self.selection.problem) + outcome))
        return figure

    @property
    def _is_regression(self) -> bool:
        return self.selection.problem.schema.classes is None

    def _on_training_set(self, predictions: np.ndarray) -> Scores:
        return score(self.selection.problem, predictions, self.selection.problem.data.labels)

    def _rmse(self, scores: Scores | None) -> float:
        if scores is None or not self._is_regression:
            return math.nan
        return float(np.sqrt(np.mean(np.square(scores.predictions - scores.labels))))

    def _columns(self) -> dict[str, Scores]:
        columns = {"train": self.train, "leave-one-out": self.leave_one_out}
        if self.test is not None:
            columns["cross-validation" if self.folds else "test"] = self.test
        return columns

    def _fold_table(self) -> Table:
        name = "rms error" if self._is_regression else "accuracy, %"
        values = [
            self._rmse(fold.scores) if self._is_regression else 100 * fold.scores.accuracy
            for fold in self.folds
        ]
        rows: list[list[Any]] = [
            [number, len(fold.scores.labels), fold.scores.risk, value, fold.status]
            for number, (fold, value) in enumerate(zip(self.folds, values, strict=True), 1)
        ]
        risks = [fold.scores.risk for fold in self.folds]
        rows.append(["mean", None, Estimate.from_terms(risks), Estimate.from_terms(values), ""])
        notes = ["Each fold chooses its own model. ± is the standard error over the folds."]
        return Table(
            "Nested cross-validation", ["fold", "graphs", "risk", name, "solve"], rows, notes
        )
