"""Chooses α for one network in the lazy limit, with the problem's own loss and all its examples."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from mfgnn.arrays import Tensor
from mfgnn.embedding.base import by_example
from mfgnn.generalization.gap.linear_response import LinearResponse, kernel_response, kernel_sketch
from mfgnn.graphs.base import Dataset
from mfgnn.measure.problem import Problem, coded_labels, resample
from mfgnn.model.neuron import Model
from mfgnn.model.tasks import evaluate_loss
from mfgnn.progress import Progress
from mfgnn.selection.candidates import Candidate, rounded
from mfgnn.solvers.lazy import LazyProblem, kernel_rows

# α changes in steps of this factor, and by at most so many in one direction.
_RATIO, _MAX_STEPS = math.sqrt(10), 7
# A step must lower the risk by this share. Where the classes can be separated, it never stops
# falling, so it must also fall by this share of the risk of predicting zero.
_MARGIN = 1e-3
# The KL is at most α times the risk of predicting zero. So from a first α below this, the measure
# stays lazy if the search raises α a thousandfold.
_LAZY_ALPHA = 1e-4


class PathPoint(NamedTuple):
    """The lazy limit at one α."""

    candidate: Candidate
    response: LinearResponse
    dual_variables: Tensor


def lazy_scale(stiffness: float) -> float:
    """The γ, a power of ten, at which a search from this α·γ² stays in the lazy limit."""
    return 10.0 ** math.ceil(math.log10(stiffness / _LAZY_ALPHA) / 2)


def at_scales(base: Problem, model: Model, alpha: float, gamma: float) -> Problem:
    """The problem with this model at the output scale γ, and with this α."""
    return resample(base, model=dataclasses.replace(model, output_scale=gamma), alpha=alpha)


def path_kernel(problem: Problem, valid: Dataset | None) -> tuple[np.ndarray, np.ndarray | None]:
    """The `kernel_rows` of the problem, and of any validation set."""
    return kernel_rows(problem), None if valid is None else kernel_rows(problem, valid)


def search_alpha(
    problem: Problem,
    valid: Dataset | None,
    bar: Progress,
    *,
    is_fixed: bool = False,
    kernel: tuple[np.ndarray, np.ndarray | None] | None = None,
) -> tuple[PathPoint, list[Candidate]]:
    """Goes downhill from the problem's α. Returns the best point, and all of them as candidates.

    ``kernel`` is the `path_kernel`, if that is known.
    """
    factor, rows = kernel or path_kernel(problem, valid)
    sketch, size, path = kernel_sketch(problem, factor), len(factor), list[PathPoint]()
    if valid is not None:
        labels = coded_labels(problem, valid)

    def solve(steps: int, start: Tensor | None) -> PathPoint:
        at = problem.replace(alpha=rounded(problem.alpha * _RATIO**steps)) if steps else problem
        state, valid_risk = LazyProblem.of(factor, at).optimum(start)[0], math.nan
        if rows is not None:
            valid_risk = float(evaluate_loss(at.loss, rows @ state.natural_params, labels).mean())
        response = kernel_response(at, by_example(state.predictions, size), sketch, whole=True)
        candidate = Candidate.of(at, response, valid_risk, "lazy limit")
        path.append(PathPoint(candidate, response, state.dual_variables))
        bar.update(len(path), detail=f"risk {min(each.candidate.score for each in path):.4g}")
        return path[-1]

    first = best = solve(0, None)
    zero_risk = LazyProblem.of(factor, problem).risk(np.zeros_like(first.dual_variables))[0]
    floor = _MARGIN * zero_risk * (not problem.schema.has_real_targets)
    for direction in () if is_fixed else (1, -1):
        for steps in range(1, _MAX_STEPS + 1):
            point = solve(direction * steps, best.dual_variables)
            score = point.candidate.score
            if not score < best.candidate.score - max(_MARGIN * abs(score), floor):
                break
            best = point
        if best is not first:
            break
    return best, sorted((each.candidate for each in path), key=lambda each: each.score)
