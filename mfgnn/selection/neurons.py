"""Chooses α and γ for a user's neuron, whose kernel has no closed form.

Its lazy limit is fitted on random features: fixed draws of the hidden weights from the prior. With
their best output weights, those draws are a cloud. Clouds that are trained at a small γ then
challenge it.
"""

import dataclasses
import functools
import math

import numpy as np

from mfgnn.arrays import max_norm
from mfgnn.dynamics.two_timescale import why_unsupported
from mfgnn.embedding.base import by_example, expand_outputs
from mfgnn.errors import InputError
from mfgnn.measure.cloud import with_output_prior, with_status
from mfgnn.measure.output_weight import OutputWeights
from mfgnn.measure.problem import Problem, in_target_units
from mfgnn.measure.weighted_points import STANDARD_ERRORS
from mfgnn.model.networks import join
from mfgnn.model.neuron import Neuron
from mfgnn.model.tasks import loss_name
from mfgnn.progress import Progress
from mfgnn.selection.candidates import Candidate, rounded
from mfgnn.selection.feature_learning import OUTPUT_SCALE, CloudSearch
from mfgnn.selection.fitted import Finalist
from mfgnn.selection.stiffness import PathPoint, at_scales, lazy_scale, path_kernel, search_alpha
from mfgnn.solvers.lazy import LazyProblem, prior_neurons
from mfgnn.solvers.solution import GibbsSolution
from mfgnn.status import Status

# The search starts at this α·γ², times n over the variance of the kernel between examples.
_FIRST_STIFFNESS = 3.0


def search_neuron(
    base: Problem, search: CloudSearch, alpha: float | None, scale: float | None, tolerance: float
) -> tuple[Finalist, list[Candidate]]:
    """The best fit, and those that were tried. ``base`` has the neuron at γ = 1."""
    if reason := why_unsupported(base):
        raise InputError(f"For a Neuron, select_model needs {reason}.")

    at = functools.partial(at_scales, base, base.model)
    rows, valid_rows = path_kernel(base, search.valid)
    if not np.isfinite(rows).all() or not (variance := rows.var(axis=0).sum()):
        raise InputError(
            f"Under the prior, {base.model} is not finite, or the same on all examples."
        )
    stiffness = _FIRST_STIFFNESS * len(rows) / variance
    gamma = lazy_scale(stiffness)
    start = at(rounded(stiffness / gamma**2), gamma)
    with Progress("Choosing α", enabled=search.progress) as bar:
        scaled = gamma * rows, None if valid_rows is None else gamma * valid_rows
        point, path = search_alpha(start, search.valid, bar, kernel=scaled)
    path = [each._replace(method="random features") for each in path]
    best = point.candidate.stiffness
    if alpha or scale:
        alpha = alpha or rounded(best / (scale or 1) ** 2)
        if not (cloud := search.fit(at(alpha, scale or rounded(math.sqrt(best / alpha))))):
            raise InputError("Training diverged. Lower alpha or output_scale, or bound the neuron.")
        return search.cross_validated(cloud), path
    lazy = _on_random_features(
        start.replace(alpha=point.candidate.alpha), scaled[0], point, tolerance
    )
    size = math.sqrt(np.square(rows).sum(axis=1).mean())
    small = dataclasses.replace(base.model, output_scale=rounded(OUTPUT_SCALE / size))
    chosen, clouds = search.challenge(lazy, small)
    return chosen, clouds + path


def _on_random_features(
    problem: Problem, rows: np.ndarray, point: PathPoint, tolerance: float
) -> Finalist:
    """The cloud whose predictions are those of a point of the path."""
    assert isinstance(problem.model, Neuron)
    (hidden, law), dual = prior_neurons(problem), LazyProblem.of(rows, problem)
    state = dual.at(point.dual_variables)
    means = expand_outputs(state.natural_params) * math.sqrt(law.variance * len(hidden))
    cloud = problem.cloud(join(hidden, OutputWeights(law.model, law.prior).raw(means)))
    # Fits to the two halves of the features differ by twice the noise of the whole.
    halves = (LazyProblem.of(2**0.5 * rows[:, half::2], problem) for half in (0, 1))
    first, second = (each.optimum(point.dual_variables)[0].predictions for each in halves)
    error = STANDARD_ERRORS * float(max_norm(first - second)) / 2
    status = Status.CONVERGED if error <= tolerance * state.scale else Status.IMPRECISE
    solution = GibbsSolution(
        measure=with_status(with_output_prior(cloud, problem.prior), status),  # type: ignore[arg-type]
        predictions=in_target_units(problem, by_example(state.predictions, len(rows))),
        dual_variables=by_example(state.dual_variables, len(rows)),
        alpha=float(problem.alpha),
        risk=float(state.risk),
        kl=float(state.masses.kl),
        objective=float(dual.objective(state)),
        error=error,
        kl_error=math.nan,
        effective_sample_size=len(hidden),
        duality_gap=float(dual.duality_gap(state)),
        num_points=len(hidden),
        converged=status == Status.CONVERGED,
        message=f"{len(hidden):,} random features, within {error:.2g} of the lazy limit.",
        method="random features",
        loss=loss_name(problem.loss),
    )
    response = dataclasses.replace(point.response, unconverged=int(not solution.converged))
    return Finalist(problem, solution, response, point.candidate.valid_risk)
