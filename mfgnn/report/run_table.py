"""How well a run did on its training set and on held-out graphs."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from mfgnn.dynamics.run import Run
from mfgnn.estimate import Estimate
from mfgnn.generalization import bounds, gap
from mfgnn.generalization.bounding.bound import Bound
from mfgnn.graphs.dataset import GraphDataset
from mfgnn.measure.cloud import ParticleCloud
from mfgnn.measure.problem import Problem
from mfgnn.report.tables import Table


class Scores(NamedTuple):
    """The time average on one set of graphs. Without two classes, the shares are NaN."""

    predictions: np.ndarray
    labels: np.ndarray
    risk: float
    accuracy: float
    majority: float
    """The accuracy of always naming the training set's larger class."""
    replica_risks: list[float] | None
    """The risk of each replica's own time average. The other fields are of all replicas pooled."""


@dataclasses.dataclass(frozen=True)
class Assessment:
    train: Scores
    test: Scores
    gap: Estimate
    linear_response: Estimate
    bound: Bound

    @property
    def only_majority(self) -> bool:
        """Whether the training accuracy is within a percentage point of the baseline."""
        return self.train.accuracy <= self.train.majority + 0.01

    def summary(self, run: Run) -> dict[str, Any]:
        """The results for ``summary.json``."""
        scores = {
            f"{name}_{field}": getattr(getattr(self, name), field)
            for field in ("risk", "accuracy", "majority", "replica_risks")
            for name in ("train", "test")
        }
        course = ("converged", "status", "message", "num_steps", "step_size", "burn_in")
        evidence = ("error", "autocorrelation", "r_hat", "effective_sample_size")
        return {
            **scores,
            "gap": self.gap.value,
            "gap_stderr": self.gap.stderr,
            "linear_response_gap": self.linear_response.value,
            "linear_response_stderr": self.linear_response.stderr,
            "bound": self.bound.value,
            "bound_status": self.bound.status,
            "bound_from_sample": self.bound.from_sample,
            **{name: getattr(run, name) for name in (*course, *evidence)},
            "kernel": dataclasses.asdict(run.kernel),
        }


def assess(problem: Problem, run: Run, test: GraphDataset) -> Assessment:
    """Scores the run's time average, pooled over its replicas."""
    train, pooled = problem.data, run.averaged.pooled()
    binary = len(train.classes or ()) == 2
    larger = 1 if train.labels.sum() > 0 else -1

    def score(data: GraphDataset) -> Scores:
        predictions, labels = np.asarray(problem.predict(pooled, data)), problem.labels_of(data)
        hits = np.mean((predictions > 0) == (labels > 0)), np.mean(labels == larger)
        risk = float(problem.loss(predictions, labels).mean())
        accuracy, majority = hits if binary else (math.nan, math.nan)
        each = problem.risk(run.averaged, data).tolist() if run.averaged.num_replicas else None
        return Scores(predictions, labels, risk, accuracy, majority, each)

    return Assessment(
        score(train),
        score(test),
        gap.holdout(problem, pooled, test),
        gap.linear_response(problem, pooled),
        bounds.functional_derivative(problem),
    )


def run_table(problem: Problem, run: Run, assessment: Assessment) -> Table:
    """The table of ``mfgnn run``."""
    train, test, bound = assessment.train, assessment.test, assessment.bound
    rows = [
        ("graphs", f"{len(train.labels):,}", f"{len(test.labels):,}"),
        ("risk", f"{train.risk:.4f}", f"{test.risk:.4f}"),
    ]
    if train.replica_risks and test.replica_risks:
        rows.append(("risk of one replica", _span(train.replica_risks), _span(test.replica_risks)))
    if not math.isnan(train.accuracy):
        rows += [
            ("accuracy", f"{train.accuracy:.1%}", f"{test.accuracy:.1%}"),
            ("majority class", f"{train.majority:.1%}", f"{test.majority:.1%}"),
        ]
    rows += [
        ("gap, held out", "", str(assessment.gap)),
        ("gap, linear response", str(assessment.linear_response), ""),
        ("theorem's bound on the gap", f"{bound.value:.4g}", bound.status),
        ("converged", "yes" if run.converged else f"NO ({run.status})", ""),
    ]
    notes = [run.message, f"Kernel: {run.kernel}.", *filter(None, [bound.reason])]
    if bound.status == "proved" and not run.converged:
        notes.append("The bound is about the Gibbs measure, which this run has not reached.")
    if bound.from_sample:
        notes.append(f"The bound takes from the data: {', '.join(bound.from_sample)}.")
    if assessment.only_majority:
        notes.append(f"The model does no better than naming the majority class. {_remedy(problem)}")
    return Table(run_title(problem, run), ("", "train", "test"), rows, notes)


def run_title(problem: Problem, run: Run) -> str:
    """The data, the model, α and the size of a run."""
    model, size = type(problem.model).__name__, cloud_size(run.measure)
    return f"{problem.data.name}: {model}, α = {problem.alpha:g}, {size}"


def cloud_size(cloud: ParticleCloud) -> str:
    """Such as ``4 replicas of 1,024 particles``."""
    replicas = f"{cloud.num_replicas:,} replicas of " if (cloud.num_replicas or 1) > 1 else ""
    return f"{replicas}{cloud.num_particles:,} particles"


def _span(values: list[float]) -> str:
    return f"{min(values):.4f} to {max(values):.4f}"


def _remedy(problem: Problem) -> str:
    flags = []
    if problem.alpha < 300:
        flags.append("--alpha 300")
    if getattr(problem.model, "output_bound", None) is not None:
        flags.append("--output-bound none")
    if flags:
        return (
            f"The prior may hold it back: try {' '.join(flags)}. At a larger α the dynamics is "
            "often trapped; mfgnn gibbs solves such problems exactly."
        )
    return "The features may say little: try another --filter, --readout sum or --attributes."
