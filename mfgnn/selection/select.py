"""Model selection by the leave-one-out risk: in the lazy limit, and against a trained cloud."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from mfgnn.arguments import choose, optional, positive, random_key
from mfgnn.arrays import single_threaded_blas
from mfgnn.errors import InputError, warn
from mfgnn.generalization.gap.linear_response import response_at
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.nodes import NodeDataset
from mfgnn.measure.lazy import why_no_kernel
from mfgnn.measure.problem import (
    Problem,
    coded_labels,
    labelled_part,
    matched_data,
)
from mfgnn.model.losses import Loss, Squared
from mfgnn.model.networks import GCN, NETWORKS, Network
from mfgnn.model.neuron import Model, Neuron
from mfgnn.model.priors import Gaussian, Prior, num_coordinates
from mfgnn.model.standardisation import fit_targets
from mfgnn.model.tasks import as_loss, default_loss, is_residual_loss, task_of
from mfgnn.progress import Progress
from mfgnn.randomness import numpy_generator
from mfgnn.selection import TOLERANCE
from mfgnn.selection.candidates import Candidate, candidate_table, command_flags, rounded
from mfgnn.selection.feature_learning import CloudSearch, has_real_features, small_scale_network
from mfgnn.selection.fitted import Finalist, fitted_model
from mfgnn.selection.least_squares import LeastSquares
from mfgnn.selection.neurons import search_neuron
from mfgnn.selection.result import VALIDATED, Selection
from mfgnn.selection.screening import Screening
from mfgnn.selection.stiffness import PathPoint, at_scales, lazy_scale, search_alpha
from mfgnn.selection.weights import example_weights
from mfgnn.solvers.lazy import solve_lazily
from mfgnn.solvers.options import SolverOptions, check_convex
from mfgnn.solvers.solve import solve_gibbs
from mfgnn.status import ConvergenceWarning, Status
from mfgnn.work import Work

MIN_EXAMPLES = 4
# Networks are screened on a third of the examples, within these limits, and α is chosen on all. A
# validation set counts with at most so many examples in each stage.
_MIN_SCREENED, _MAX_SCREENED = 800, 1536
_MAX_VALID_SCREENED, _MAX_VALID = 1024, 8192
_MAX_MOVES = 32
_CLOUDS = "dynamics: a trained cloud. Only the best is cross-validated, if it seems to win."


@single_threaded_blas()
def select_model(
    data: Dataset,
    *,
    key: jax.Array,
    valid: Dataset | None = None,
    loss: Loss | str | Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    prior: Prior = Gaussian(),  # noqa: B008
    network: type[Network] | str | Neuron = GCN,
    alpha: float | None = None,
    sample_weight: ArrayLike | None = None,
    class_weight: Mapping[Any, float] | str | None = None,
    tolerance: float = TOLERANCE,
    max_points: int | None = None,
    num_particles: int | None = None,
    max_moves: int = _MAX_MOVES,
    max_work: float | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
    **fixed: Any,
) -> Selection:
    """Chooses a network and α by the leave-one-out risk on a training set, and fits them.

    The risk comes from the linear response, so no example is held out and nothing is refitted.
    Features, edge weights and real targets are standardised, so their units and offsets do not
    matter. Predictions are in the targets' own units, and risks in standard ones.

    1. About twenty networks, with and without fingerprints, are ranked by their exact kernels.
    2. The best is fitted in the lazy limit, along a path of the stiffness α·γ².
    3. If there are real-valued features, a cloud with a small γ is trained by `TwoTimescale` for
       300 steps. It is kept if it is better in cross-validation, or on the validation set.

    If α or γ is given, there is no cloud and no fingerprint is tried. Where the Gibbs measure is
    then far from lazy, or where the kernel has no closed form, particles solve for it.

    Args:
        data: The training graphs or nodes, with classes or real targets.
        key: The source of all randomness.
        valid: A validation set. Its risk then chooses the stiffness and the regime, and counts
            beside the leave-one-out risk in the ranking. Give one if new examples will differ from
            the training set, as in a scaffold split: the leave-one-out risk cannot see that, and
            favours too close a fit.
        loss: A smooth convex loss. By default logistic for two classes, softmax for more, and
            squared for real targets.
        prior: A `Gaussian` or `Uniform` prior that is centred at 0.
        network: `GCN` or `MPGNN`; or a `Neuron` that gives one number for each node or graph. That
            gains output weights, and only α and γ are chosen: on 2,048 random features in place of
            the kernel, and against a trained cloud. Its features and edge weights are not scaled.
        alpha: α, if it is not to be chosen.
        sample_weight: The weight of each example in the risk. One of weight 0 is left out.
        class_weight: A factor on that weight for each class, such as ``{"active": 5}``; or
            ``"balanced"``, which gives every class the same total.
        tolerance: The error that the solver may leave in a prediction, relative to the largest.
        max_points: As for `solve_gibbs`. Like the next three, it counts only if particles solve.
        num_particles: As for `solve_gibbs`.
        max_moves: As for `solve_gibbs`.
        max_work: As for `solve_gibbs`.
        mesh: Devices that share the particles.
        progress: Whether to show progress on stderr.
        **fixed: Arguments of the network that are not to be chosen, such as ``hops=(0, 1)``. Unless
            given, ``bias`` is True, ``output_bound`` None, and the activation erf.

    Returns:
        The chosen problem, its measure, and a table of the candidates.

    Warns:
        ConvergenceWarning: If the solver did not converge. A cloud's status is only reported.

    Examples:
        >>> train, test = mf.load("learnable")[:100].split(0.7, key=jax.random.key(0))
        >>> options = {"hops": (0, 1), "filter": "sym", "progress": False}
        >>> chosen = mf.select_model(train, key=jax.random.key(1), **options)
        >>> bool(chosen.problem.accuracy(chosen.measure, test) > 0.6)
        True
    """
    data, indices, weights = _training_examples(data, sample_weight, class_weight)
    if not isinstance(valid, Dataset | None):
        raise InputError(f"valid must be a GraphDataset or a NodeDataset, not {valid!r}.")
    template, alpha = _template(network, fixed), optional(positive)("alpha", alpha)
    scale = template.output_scale if "output_scale" in fixed else None
    loss = as_loss(loss or default_loss(data.schema))
    template = _without_units(dataclasses.replace(template, output_scale=1.0), data, loss, fixed)
    base = Problem(data, template, 1.0, prior=prior, loss=loss, counts=weights)
    check_convex(base)
    # The solver's tolerance is absolute for predictions under 1.
    unit = min(float(np.nanmax(np.abs(base.labels))) or 1, 1)
    tolerance = unit * positive("tolerance", tolerance)
    options = SolverOptions(tolerance, max_points, num_particles, max_moves, max_work, mesh)
    generator = numpy_generator(random_key(key))
    if valid is not None:
        valid = matched_data(base, labelled_part(valid))
        valid = valid[generator.permutation(len(valid))[:_MAX_VALID]]

    search = CloudSearch(valid=valid, key=key, mesh=options.mesh, progress=progress)
    if isinstance(template, Neuron):
        chosen, tried = search_neuron(base, search, alpha, scale, tolerance)
    else:
        screening = _screening(base, valid, frozenset(fixed), alpha, scale, generator)
        chosen, tried = _search_networks(screening, search, alpha, scale, options)

    first = chosen.candidate
    others = (x for x in tried if (x.method, x.stiffness) != (first.method, first.stiffness))
    candidates, flags = (first, *others), command_flags(chosen.problem)
    notes = [
        _CLOUDS if any(each.method == "dynamics" for each in tried) else None,
        VALIDATED if valid is not None else None,
        flags and f"To repeat this model in any command: {flags}",
    ]
    return Selection(
        problem=chosen.problem,
        solution=fitted_model(chosen),
        response=chosen.response,
        table=candidate_table(candidates, notes),
        _candidates=candidates,
        _indices=indices,
    )


def _search_networks(
    screening: Screening,
    search: CloudSearch,
    alpha: float | None,
    scale: float | None,
    options: SolverOptions,
) -> tuple[Finalist, list[Candidate]]:
    """The best fit of a built-in network, and those that were tried."""
    base, progress, is_free = screening.problem, search.progress, not (alpha or scale)
    with Progress("Screening models", enabled=progress) as bar:
        screened = screening.run(bar)
    compared = max(base.model.num_candidates, screening.num_structures)
    best = screened[0]._replace(
        model=dataclasses.replace(screened[0].model, num_candidates=compared)
    )
    with Progress("Choosing α", enabled=progress) as bar:
        problem, point, path = _with_stiffness(base, best, search.valid, alpha, scale, bar)
    chosen = gibbs = _solve(problem, point, options, search.key, progress, is_lazy=is_free)
    clouds: list[Candidate] = []
    may_learn = is_free and has_real_features(base.data)
    if may_learn and (small := small_scale_network(problem, screening)):
        chosen, clouds = search.challenge(gibbs, small)
    if chosen is gibbs and not chosen.result.converged:
        warn(chosen.result.message, ConvergenceWarning)
    return chosen, [*clouds, *path, *screened]


def _training_examples(
    data: Dataset, sample_weight: ArrayLike | None, class_weight: Mapping[Any, float] | str | None
) -> tuple[Dataset, np.ndarray, np.ndarray]:
    """Those with a label and a weight, their indices, and their weights with the mean 1."""
    weights = np.zeros(0)
    if isinstance(data, Dataset):
        weights = example_weights(data, sample_weight, class_weight)
    if len(indices := np.flatnonzero(weights)) < MIN_EXAMPLES:
        raise InputError(
            f"select_model needs a GraphDataset or NodeDataset of {MIN_EXAMPLES} or more labelled "
            f"examples{'' if sample_weight is class_weight else ' with a weight'}, not {data!r}."
        )
    kept = data if len(indices) == len(data) else data[indices]
    return kept, indices, weights[indices] / weights[indices].mean()


def _template(network: type[Network] | str | Neuron, fixed: dict[str, Any]) -> Model:
    if isinstance(network, Neuron):
        for name in fixed.keys() - {"output_scale", "target_scaling"}:
            raise InputError(f"Unknown argument {name!r}. Of a Neuron, only α and γ are chosen.")
        return dataclasses.replace(network, num_candidates=network.num_candidates or 1, **fixed)
    kind = NETWORKS[choose("network", network, NETWORKS)] if isinstance(network, str) else network
    if not (isinstance(kind, type) and issubclass(kind, Network)):
        raise InputError(f"network must be the class GCN or MPGNN, or a Neuron, not {network!r}.")
    names = [field.name for field in dataclasses.fields(kind)]
    for name in fixed.keys() - set(names):
        raise InputError(f"Unknown argument {name!r}. A network takes {', '.join(names)}.")
    defaults: dict[str, Any] = {"bias": True, "output_bound": None, "activation": "erf"}
    return kind(**defaults | fixed)


def _without_units(template: Model, data: Dataset, loss: Loss, fixed: Container[str]) -> Model:
    """The network with the scalings that are not fixed."""
    scalings: dict[str, Any] = {}
    if isinstance(template, Network):
        fitted = template.standardised(data)
        scalings = {x: getattr(fitted, x) for x in ("feature_scaling", "weight_scale")}
    task = task_of(loss, data)
    if task.schema.has_real_targets and is_residual_loss(task.loss):
        # Another loss may hold a constant in the targets' units, as Huber's does.
        is_squared = type(loss) is Squared
        scalings["target_scaling"] = [(c, d if is_squared else 1) for c, d in fit_targets(data)]
    return dataclasses.replace(template, **{k: v for k, v in scalings.items() if k not in fixed})


def _screening(
    base: Problem,
    valid: Dataset | None,
    fixed: frozenset[str],
    alpha: float | None,
    scale: float | None,
    generator: np.random.Generator,
) -> Screening:
    data, size = base.data, len(base.labels)
    limit = np.clip(size // 3, _MIN_SCREENED, _MAX_SCREENED)
    chosen = np.sort(generator.permutation(size)[:limit])
    samples = [matched_data(base, data[chosen])]
    if valid is not None:
        samples.append(valid[:_MAX_VALID_SCREENED])
    labels = np.concatenate([coded_labels(base, each) for each in samples])
    weights = np.ones(len(labels))
    weights[: len(chosen)] = np.asarray(base.counts)[chosen]
    # The thousands of hidden weights of a fingerprint are too many for the particle solver.
    may_need_particles = alpha or scale or why_no_kernel(base.model, base.prior, base.num_outputs)
    if may_need_particles or isinstance(data, NodeDataset) or num_coordinates(base.prior):
        fixed |= {"fingerprint"}
    least_squares = LeastSquares(
        loss=base.loss,
        labels=labels,
        weights=weights,
        size=len(chosen),
        num_outputs=base.num_outputs,
        stiffness=alpha * scale**2 / size if alpha and scale else None,
    )
    return Screening(problem=base, fixed=fixed, samples=tuple(samples), least_squares=least_squares)


def _with_stiffness(
    base: Problem,
    best: Candidate,
    valid: Dataset | None,
    alpha: float | None,
    scale: float | None,
    bar: Progress,
) -> tuple[Problem, PathPoint, list[Candidate]]:
    """The problem with whichever of α and γ was not given, its lazy limit, and the others tried."""
    gamma = scale or lazy_scale(best.stiffness)
    first = alpha if alpha and scale else rounded(best.stiffness / gamma**2)
    start = at_scales(base, best.model, first, gamma)
    point, path = search_alpha(start, valid, bar, is_fixed=bool(alpha and scale))
    if scale or not alpha:
        return start.replace(alpha=point.candidate.alpha), point, path
    scale = rounded(math.sqrt(point.candidate.stiffness / alpha))
    return *_with_stiffness(base, best, valid, alpha, scale, bar)[:2], path


def _solve(
    problem: Problem,
    point: PathPoint,
    options: SolverOptions,
    key: jax.Array,
    progress: bool,
    *,
    is_lazy: bool,
) -> Finalist:
    """The Gibbs measure: its lazy limit if γ was chosen for that, or if that is near enough."""
    assert options.tolerance
    solution = None
    if not why_no_kernel(problem.model, problem.prior, problem.num_outputs):
        solution = solve_lazily(problem, options.tolerance, Work(), point.dual_variables)
    if solution is None or not (is_lazy or solution.converged):
        # The caller warns.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            solution = solve_gibbs(
                problem, method="particles", key=key, progress=progress, **vars(options)
            )
    if solution.status == str(Status.DIVERGED) or not np.isfinite(solution.predictions).all():
        raise InputError(solution.message)
    if solution.method == "lazy":
        response = dataclasses.replace(point.response, unconverged=int(not solution.converged))
    else:
        response = response_at(problem, solution.measure, whole=True)
    return Finalist(problem, solution, response, point.candidate.valid_risk)
