"""The test of a whole model selection: on held-out examples, or by nested cross-validation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mfgnn.graphs.base import Dataset
from mfgnn.graphs.digests import occur_in
from mfgnn.progress import Progress
from mfgnn.report.scores import Scores, held_out_scores, score, with_uncertainty
from mfgnn.report.splits import Split
from mfgnn.selection.result import Selection


class Fold(NamedTuple):
    """What is kept of one fold. Its model is not, to save memory."""

    scores: Scores
    regions: np.ndarray
    flags: str | None
    regime: str
    status: str


class Evaluation(NamedTuple):
    """A selection, and its scores.

    Attributes:
        selection: The model.
        predictions: f for each example, and then for each of a test set in files of its own. After
            cross-validation, those of the labelled examples are out of fold.
        regions: Their intervals or sets, as `FittedModel.regions` gives them.
        train: The scores on the training set.
        valid: Those on the validation set, or None.
        test: Those on the test set, those of the out-of-fold predictions, or None.
        folds: The folds, after cross-validation.
    """

    selection: Selection
    predictions: np.ndarray
    regions: np.ndarray
    train: Scores
    valid: Scores | None
    test: Scores | None
    folds: list[Fold]


def evaluate(
    select: Callable[..., Selection], split: Split, *, level: float, progress: bool
) -> Evaluation:
    """Selects a model without the test part, and predicts every example.

    ``select`` takes the training set and ``valid=``. With folds it runs on the training set of
    each, and then on all the labelled examples.
    """
    data, folds, is_repeated = split.data, list[Fold](), np.zeros(len(split.data), bool)
    with Progress("Folds", len(split.folds) + 1, enabled=progress and bool(split.folds)) as bar:
        for train, test in split.folds:
            selection, held_out = select(data[train]), data[test]
            is_repeated[test] = occur_in(split.digests[test], split.digests[train])
            outputs = np.asarray(selection.problem.predict(selection.measure, held_out))
            scores = held_out_scores(selection.problem, outputs, held_out, is_repeated[test])
            model = selection.solution
            regions = model.regions(outputs, level)
            folds.append(Fold(scores, regions, selection.flags, model.regime, model.status))
            bar.update(len(folds), detail=f"test risk {scores.risk:.4g}")
        train, valid = np.sort(split.labelled("train")), split.labelled("valid")
        selection = select(split.examples(train), valid=data[valid] if valid.size else None)
        bar.update(len(folds) + 1)

    problem, fitted = selection.problem, selection.solution.predictions
    predictions = np.empty((len(data), *fitted.shape[1:]))
    predictions[train] = fitted
    if (others := np.delete(np.arange(len(data)), train)).size:
        predictions[others] = problem.predict(selection.measure, data[others])
    if split.test_data is not None:
        outputs = np.asarray(problem.predict(selection.measure, split.test_data))
        predictions = np.concatenate([predictions, outputs])
    regions, parts = selection.solution.regions(predictions, level), {}

    def test_on(part: str, rows: np.ndarray, examples: Dataset, is_repeated: np.ndarray) -> None:
        scores = held_out_scores(problem, predictions[rows], examples, is_repeated)
        parts[part] = with_uncertainty(scores, regions[rows][examples.is_labelled], problem.loss)

    for part in ("valid", "test"):
        if (rows := split.labelled(part)).size:
            test_on(part, rows, data[rows], split.is_repeated(part))
    if folds:
        for (_, test), fold in zip(split.folds, folds, strict=True):
            predictions[test], regions[test] = fold.scores.predictions, fold.regions
        test_on("test", np.arange(len(data)), data, is_repeated)
    elif split.test_data is not None and split.size("test"):
        rows = len(data) + np.flatnonzero(split.test_data.is_labelled)
        test_on("test", rows, split.test, split.is_repeated("test"))
    trained = score(problem, fitted, problem.labels_of(problem.data))
    return Evaluation(
        selection, predictions, regions, trained, parts.get("valid"), parts.get("test"), folds
    )
