"""Vacuous bounds, in the table and in the figure of `mfgnn gap`."""

import dataclasses
import math

import jax
import numpy as np
import pytest

import mfgnn as mf
from mfgnn.report.bounds import LearningBounds, is_vacuous
from mfgnn.report.gap import GapReport
from mfgnn.report.scores import score
from mfgnn.report.splits import choose_split
from mfgnn.report.style import render_figure


@pytest.fixture(scope="module")
def problem(small):
    return mf.Problem(small, mf.GCN(), 1.0)


@pytest.fixture(scope="module")
def bound(problem):
    return mf.bounds.functional_derivative(problem)


@pytest.mark.parametrize(
    ("side", "value", "vacuous"),
    [
        ("upper", 0.49, False),
        ("upper", 0.5, True),
        ("upper", math.inf, True),
        ("lower", 0.6, False),
        ("lower", -math.inf, True),
    ],
)
def test_a_bound_is_vacuous_from_the_risk_of_predicting_zero(bound, side, value, vacuous):
    assert is_vacuous(dataclasses.replace(bound, side=side, value=value), 0.5) is vacuous


def learning_bounds(bound, leave_one_out_error, certified):
    shared = {"n": 12, "constants": bound.constants}
    first = mf.bounds.LeaveOneOutBound(
        name="leave-one-out", value=0.1, error=leave_one_out_error, **shared
    )
    second = mf.bounds.PacBayesBound(
        name="PAC-Bayes", value=certified, delta=0.05, quantity="0-1 error", **shared
    )
    return LearningBounds(first, second, math.nan)


@pytest.mark.parametrize(
    ("errors", "verdicts"),
    [((0.24, 0.25), ["no", "yes"]), ((0.3, 0.2), ["yes", "no"]), ((None, math.inf), ["yes"] * 2)],
)
def test_a_bound_on_the_error_is_vacuous_from_the_majority_class(problem, bound, errors, verdicts):
    train = score(problem, np.ones(12), np.repeat([1.0, -1.0], [9, 3]))
    learning = learning_bounds(bound, *errors)
    (table,) = learning.error_tables(train, None)
    assert table.rows[0][1] == "25.0%" and [row[-1] for row in table.rows[1:]] == verdicts
    assert learning.summary(train)["PAC-Bayes"]["vacuous"] is (verdicts[1] == "yes")


def test_the_table_and_the_figure_mark_the_same_bounds(problem, bound):
    scores = score(problem, np.ones(12, np.float32), problem.data.labels)
    trivial = dataclasses.replace(bound, name="trivial", value=bound.constants.loss_bound)
    infinite = dataclasses.replace(bound, name="new", value=math.inf, status="not applicable")
    report = GapReport(
        problem=problem,
        split=choose_split(problem.data, 0.5, default=0.5, key=jax.random.key(0)),
        learner="Exact",
        train=scores,
        test=scores,
        one_sample={"held-out": mf.Estimate(-0.02, 0.03, unconverged=1)},
        fresh_samples=dict.fromkeys(["replace-one", "linear response"], mf.Estimate(0.0, 0.0)),
        num_replicates=2,
        bounds=(bound, trivial, infinite),
        learning=learning_bounds(bound, 0.1, 0.9),
    )
    accuracy, _, gap = report.tables()
    assert "one class only" in accuracy.notes[0] and report.summary()["predicts_one_class"]
    assert [row[-1] for row in gap.rows[3:]] == ["no", "yes", "yes"]
    assert any(note.startswith("vacuous") and "0.6931" in note for note in gap.notes)
    assert not any("must be below" in note for note in gap.notes)
    learnt = dataclasses.replace(report, train=dataclasses.replace(scores, risk=0.5))
    assert any("must be below 0.193" in note for note in learnt.gap_table().notes)
    assert any("uses 1 fit that did not converge" in note for note in gap.notes)

    assert f"Population of the bounds: {bound.population}." in gap.notes
    assert report.summary()["bounds"]["new"]["population"] == bound.population

    figure = report.figure()
    top, bottom = figure.axes
    assert top.get_shared_x_axes().joined(top, bottom)
    names = [label.get_text() for label in bottom.get_yticklabels()]
    assert names == [bound.name, "trivial (vacuous)", "new (not applicable, vacuous)"]
    assert any("vacuous" in text.get_text() for text in figure.legends[0].get_texts())
    assert "one class only" in figure.get_suptitle() and render_figure(figure)
