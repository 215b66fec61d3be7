"""The gap from one fit, by approximate leave-one-out: no test set and no retraining.

The linear algebra runs in JAX in compiled code, and in NumPy for one fit, where it takes far less
time than compiling it would.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arguments import count, optional
from mfgnn.arrays import (
    Tensor,
    is_traced,
    is_tracing,
    namespace,
    single_threaded_blas,
    static,
    take,
    to_host,
)
from mfgnn.compilation import NestableProgram
from mfgnn.embedding.base import expand_outputs, squeeze_outputs
from mfgnn.embedding.skeleton import compress
from mfgnn.errors import warn
from mfgnn.estimate import Estimate
from mfgnn.generalization.training_sample import (
    check_single_measure,
    integer_counts,
    loss_change,
    require_finite,
)
from mfgnn.linalg import blocks
from mfgnn.linalg.covariance import Covariance
from mfgnn.linalg.leave_one_out import (
    KernelResponse,
    KernelSketch,
    LowRankResponse,
    leave_one_out_shifts,
)
from mfgnn.measure.base import Measure
from mfgnn.measure.cloud import ParticleCloud
from mfgnn.measure.gibbs import GibbsMeasure, has_points, is_sampled, law_of, with_law
from mfgnn.measure.lazy import LazyMeasure
from mfgnn.measure.problem import (
    Problem,
    check_problem,
    in_standard_units,
    in_target_units,
    outputs_of,
)
from mfgnn.measure.rescaled import RescaledMeasure
from mfgnn.model.tasks import evaluate_loss
from mfgnn.solvers.lazy import kernel_rows
from mfgnn.status import is_failure

# The ranks to try for the covariance. There are few, because each one is a compilation.
RANKS, _RANK_TOLERANCE = (64, 256, 1024), 2e-3
# One more for a single fit of several outputs, each of which takes its own share of the rank.
_LARGEST_RANK = 4096
# Particles used for the covariance. They add about 0.5% of noise to one fit's gap, and 1% to that
# of a replicate, where it averages out.
_FIT_PARTICLES, _REPLICATE_PARTICLES = 2**14, 2**12
# The same for the points of a Gibbs measure.
_FIT_POINTS = 2**17
# The outputs of one particle on every graph cost about as much as predicting with this many.
_OUTPUT_COST = 16
_SKELETON_TOLERANCE = 1e-4
# Beyond any of these limits, exact leave-one-out can differ by more than about 10%.
_MIN_GRAPHS, _MAX_LEVERAGE, _MAX_DIVERGENCE, _MAX_TRUNCATION_ERROR = 10, 0.3, 1.0, 0.1
_REASONS = (
    "some of its terms are not finite",
    "its relative error is of order 1/n, and n is {:.0f}",
    "it is dominated by examples of high leverage ({:.2f} on average)",
    "leaving out one example moves the measure far (a KL of {:.1f} on average)",
    "the low-rank approximation of the covariance may cause an error of {:.0%}",
)
ADVICE = "Check it with k_fold or replace_one."

Matrix = TypeVar("Matrix", LowRankResponse, KernelResponse)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class LinearResponse(Estimate):
    """The linear-response gap. Each array has one entry for each graph of the problem.

    It is a pytree. From compiled code, its numbers are JAX arrays.

    Attributes:
        value: The estimate of the gap.
        stderr: Its standard error.
        terms: How much a graph's loss would rise if one copy of it were left out.
        unconverged: 1 if the ``status`` of the measure is a failure, and else 0.
        shares: Each graph's part of ``value``; they add up to it.
        shifts: How far a graph's prediction would move if one copy of it were left out. Under a
            ``target_scaling`` it is in standard units, as the risk is.
        leverages: d_i·H_ii, between 0 and 1: how much of its own prediction a graph decides. For
            several outputs it is the trace of that block, and adds up over them.
        reliable: Whether the approximation is good here.
        warning: Why it is not, or None. Compiled code always gives None.
        predictions: Each graph's prediction if one copy of it were left out.
        risk: The mean loss of those predictions, which is the training risk plus ``value``.
        accuracy: The share of them that give the right class; None for real targets.
    """

    shares: np.ndarray
    shifts: np.ndarray
    leverages: np.ndarray
    reliable: bool
    warning: str | None = static(default=None)
    predictions: np.ndarray
    risk: float
    accuracy: float | None

    def __str__(self) -> str:
        is_number = np.ndim(self.value) == 0 and not is_traced(self.value)
        return super().__str__() if is_number else f"{self.value} ± {self.stderr}"


@single_threaded_blas()
def linear_response(
    problem: Problem, measure: Measure, *, rank: int | None = None
) -> LinearResponse:
    """Estimates the leave-one-out gap of a Gibbs measure, to first order in one graph's weight.

    With g and d the slope and curvature of the loss, K = (α/n)·Cov_m(Φ_i, Φ_j) and
    H = (I + K·diag(d))⁻¹ K, leaving out graph i moves its prediction by δ_i, and

        δ_i = (H_ii·g_i − (H g)_i/n) / (1 − d_i·H_ii),
        gap = (1/n) Σ_i [ℓ(f_i + δ_i, y_i) − ℓ(f_i, y_i)].

    With several outputs, g_i and δ_i are vectors, and d_i and H_ii are blocks.

    This estimates the expected gap over samples of this size. The standard error, from the spread
    of the terms, covers the draw of the sample. It covers neither the error of the approximation
    nor the test risk of this one fit, which varies far more.

    It works under ``jit``, ``vmap`` and ``grad``, and in the ``observe`` of a run. It cannot warn
    there, so look at ``reliable``.

    Args:
        problem: The problem that was trained on.
        measure: Its Gibbs measure: exact, or a cloud or time average at stationarity. If its
            ``status`` is a failure, the result counts it in ``unconverged``.
        rank: That of the approximation of the covariance. By default it is the lowest that
            suffices, or 256 in compiled code. Outside that, the lazy limit uses its own kernel.

    Returns:
        The gap, with each graph's term, share, shift and leverage, and the leave-one-out
        predictions, risk and accuracy.

    Warns:
        UserWarning: If the approximation is poor: for fewer than 10 graphs, or where single graphs
            have a large influence.

    Examples:
        >>> data = mf.CorePeriphery(num_nodes=6, num_features=1).sample(jax.random.key(0), 32)
        >>> problem = mf.Problem(data, mf.GCN(), alpha=10.0)
        >>> measure = mf.solve_gibbs(problem, progress=False).measure
        >>> gap = mf.gap.linear_response(problem, measure)
        >>> 0 < gap.value < mf.bounds.functional_derivative(problem).value
        True
        >>> gap.shares.shape, gap.unconverged
        ((32,), 0)

    References:
        Opper and Winther, "Gaussian processes for classification: mean-field algorithms", Neural
        Computation, 2000, for leave-one-out by linear response.

        Aminian, He, Reinert, Szpruch and Cohen, "Generalization error of graph neural networks in
        the mean-field regime", ICML 2024, for the Gibbs measure and its gap.
    """
    check_problem(problem)
    if not is_traced(problem.counts):
        integer_counts(problem)
    check_single_measure(problem, measure)
    is_compiled = is_traced(problem, measure) or is_tracing()
    if not is_compiled and (rank is None or isinstance(measure, LazyMeasure)):
        response = response_at(problem, measure)
    else:
        rank = optional(count)("rank", rank) or RANKS[1]
        predictions, found = _compiled_response(problem, measure, rank, _FIT_PARTICLES)
        predictions = predictions if is_compiled else require_finite(predictions)
        response = _summary(problem, predictions, found, whole=False)
        response = dataclasses.replace(response, unconverged=_count_failure(measure))
    if response.warning:
        warn(response.warning)
    return response


def response_at(problem: Problem, measure: Measure, *, whole: bool = False) -> LinearResponse:
    """`linear_response`, unchecked. With ``whole``, each example loses all its weight."""
    # Without a mesh, as in `simulate`, so that the compilations of a run are reused.
    with jax.set_mesh(None):
        if isinstance(measure, LazyMeasure):
            predictions = require_finite(outputs_of(problem, measure))
            kernel = kernel_sketch(problem, kernel_rows(problem))
            response = kernel_response(problem, predictions, kernel, whole=whole)
        else:
            predictions, covariance = _moments(problem, measure)
            found = response_on_host(problem, predictions, covariance, whole=whole)[0]
            response = _summary(problem, predictions, found, whole)
    return dataclasses.replace(response, unconverged=_count_failure(measure))


def _count_failure(measure: Measure) -> Any:
    if isinstance(measure, GibbsMeasure | RescaledMeasure) and is_traced(measure.converged):
        return 1 - jnp.int32(measure.converged)
    return int(is_failure(measure.status))


def kernel_sketch(problem: Problem, factor: np.ndarray) -> KernelSketch:
    """From U with U·Uᵀ = Cov(Φ) for each output."""
    return KernelSketch.of(factor, np.asarray(problem.counts, float), problem.num_outputs)


def kernel_response(
    problem: Problem, predictions: np.ndarray, kernel: KernelSketch, *, whole: bool
) -> LinearResponse:
    """`response_at` the solution of a lazy limit."""
    matrix_of = functools.partial(KernelResponse, kernel)
    return _summary(
        problem, predictions, _leave_one_out(problem, predictions, matrix_of, whole)[0], whole
    )


def fitted_outputs(problem: Problem, response: LinearResponse) -> np.ndarray:
    """The predictions before any example is left out, as the loss takes them."""
    return in_standard_units(problem, response.predictions) - response.shifts


def with_predictions(
    problem: Problem, response: LinearResponse, left_out: np.ndarray
) -> LinearResponse:
    """The response of `response_at` with ``whole``, corrected by predictions from real refits."""
    fitted = fitted_outputs(problem, response)
    shifts, zeros = left_out - fitted, np.zeros(len(fitted))
    terms = loss_change(problem.loss, fitted, shifts, problem.labels)
    refitted = LeaveOneOut(terms, shifts, response.leverages, zeros, zeros, zeros[0])
    summary = _summary(problem, fitted, refitted, whole=True)
    return dataclasses.replace(summary, unconverged=response.unconverged)


def _summary(
    problem: Problem, predictions: Tensor, response: "LeaveOneOut", whole: bool
) -> LinearResponse:
    """In JAX if anything is traced, and else on the host."""
    arrays = predictions, response, problem.counts, problem.labels
    traced = is_traced(arrays)
    predictions, response, counts, labels = arrays if traced else to_host(arrays)
    numpy = jnp if traced else np
    counts = numpy.asarray(counts, float)
    number: Any = jnp.asarray if traced else float

    def mean(values: Tensor) -> float:
        return number(numpy.average(values, weights=counts))

    terms, shifts, leverages = map(numpy.asarray, response[:3])
    left_out = predictions + shifts
    shares, value = terms * counts / counts.sum(), mean(terms)
    if whole:
        variance = numpy.var(len(shares) * shares) / (len(shares) - 1)
    else:
        variance = mean((terms - value) ** 2) / (counts.sum() - 1)
    accuracy, reason = None, None if traced else why_inaccurate(response, counts)
    if problem.schema.classes is not None:
        accuracy = mean(problem.loss.predicted_label(left_out) == labels)
    return LinearResponse(
        value=value,
        stderr=number(variance**0.5),
        terms=terms,
        shares=shares,
        shifts=shifts,
        leverages=leverages,
        reliable=~jnp.any(jnp.array(_doubts(response, counts)[0])) if traced else not reason,  # type: ignore[arg-type]
        warning=reason and f"The linear response is a poor approximation here: {reason}. {ADVICE}",
        predictions=in_target_units(problem, left_out),
        risk=mean(evaluate_loss(problem.loss, predictions, labels) + terms),
        accuracy=accuracy,
    )


class LeaveOneOut(NamedTuple):
    """The effect of leaving out each graph. It is zero for a graph that is not in the sample."""

    terms: Tensor
    """ℓ(f_i + δ_i, y_i) − ℓ(f_i, y_i)."""
    shifts: Tensor
    """δ_i."""
    leverages: Tensor
    """tr d_i·H_ii."""
    mean_leverages: Tensor
    """The mean of the eigenvalues of d_i·H_ii, weighted by themselves."""
    divergences: Tensor
    """(α/n)·|g_i·δ_i|: the symmetrised KL between the measures with and without the graph."""
    truncation_error: Tensor
    """One number: about the largest relative error that the covariance's low rank can cause."""


def response_of(problem: Problem, measure: Measure, rank: int) -> LeaveOneOut:
    """The response of one replicate's fit. It can be traced."""
    return _compiled_response(problem, measure, rank, _REPLICATE_PARTICLES)[1]


@functools.partial(NestableProgram, static_argnums=(2, 3))
def _compiled_response(
    problem: Problem, measure: Measure, rank: int, max_particles: int
) -> tuple[Tensor, LeaveOneOut]:
    """The predictions, and the response at this rank."""
    with jax.default_matmul_precision("highest"):
        covariance = _thinned(measure, max_particles).covariance(problem.embedding)
        matrix_of = functools.partial(LowRankResponse.of, covariance, rank=rank)
        predictions = measure.predict(problem.embedding)
        return predictions, _leave_one_out(problem, predictions, matrix_of)[0]


def response_on_host(
    problem: Problem,
    predictions: np.ndarray,
    covariance: Covariance | KernelSketch,
    *,
    whole: bool = False,
) -> tuple[LeaveOneOut, LowRankResponse]:
    """The response of one fit, at the lowest rank that suffices."""
    for rank in RANKS + (_LARGEST_RANK,) * (problem.num_outputs > 1):
        matrix_of = functools.partial(LowRankResponse.of, covariance, rank=rank)
        response, matrix = _leave_one_out(problem, predictions, matrix_of, whole)
        # Another rank than the one asked for is the only one that the covariance has.
        if matrix.left.shape[-1] != rank or not needs_higher_rank(response, rank):
            break
    return response, matrix


def _moments(problem: Problem, measure: Measure) -> tuple[np.ndarray, Covariance]:
    """The predictions on the host, and the covariance: on a skeleton if that is quicker."""
    embedding, on_host = problem.embedding, measure
    if isinstance(measure, ParticleCloud):
        on_host = cloud = jax.tree.map(require_finite, measure)
        work = _OUTPUT_COST * min(cloud.num_particles, _FIT_PARTICLES)
        embedding = compress(embedding, cloud.params, _SKELETON_TOLERANCE, num_evaluations=work)
    elif isinstance(measure, GibbsMeasure) and has_points(measure):
        size = _FIT_PARTICLES if is_sampled(measure) and problem.num_outputs > 1 else _FIT_POINTS
        on_host = with_law(measure, law_of(measure).thinned(size))
    predictions = require_finite(outputs_of(problem, measure))
    return predictions, _thinned(on_host, _FIT_PARTICLES).covariance(embedding)


def _thinned(measure: Measure, size: int) -> Measure:
    """At most this many particles of a cloud: the covariance needs fewer than the mean does."""
    if not isinstance(measure, ParticleCloud) or measure.num_particles <= size:
        return measure
    # At random, since a regular stride could follow the same few particles through time.
    chosen = np.random.default_rng(0).choice(measure.num_particles, size, replace=False)
    return take(measure, chosen)


def _leave_one_out(
    problem: Problem, predictions: Tensor, matrix_of: Callable[..., Matrix], whole: bool = False
) -> tuple[LeaveOneOut, Matrix]:
    numpy, loss, labels = namespace(predictions), problem.loss, problem.labels
    counts = numpy.asarray(problem.counts, float)
    size, present = counts.sum(), counts > 0
    scale = problem.alpha / size
    slopes = expand_outputs(evaluate_loss(loss, predictions, labels, "slope"))
    curvatures = blocks.as_blocks(evaluate_loss(loss, predictions, labels, "curvature"))
    matrix = matrix_of(problem.alpha, counts, curvatures)
    h_diagonal = numpy.where(present[:, None, None], matrix.diagonal(), 0)
    h_slopes = numpy.where(present[:, None], matrix.multiply(counts[:, None] * slopes), 0)
    if whole:
        h_diagonal, h_slopes = counts[:, None, None] * h_diagonal, counts[:, None] * h_slopes
    shifts, influence = leave_one_out_shifts(h_diagonal, h_slopes, slopes, curvatures, size)
    divergences, shifts = scale * numpy.abs((slopes * shifts).sum(axis=1)), squeeze_outputs(shifts)
    terms = numpy.asarray(loss_change(loss, predictions, shifts, labels), float)
    leverages = blocks.traces(influence)
    typical = blocks.traces(blocks.compose(influence, influence)) / (numpy.abs(leverages) + 1e-30)

    # The diagonal residual is exact to first order, so the error is of the order of its square.
    total = numpy.maximum(numpy.sum(counts * numpy.abs(leverages)), 1e-30)
    truncation_error = numpy.minimum(matrix.omitted, matrix.omitted**2) / total
    return LeaveOneOut(terms, shifts, leverages, typical, divergences, truncation_error), matrix


def needs_higher_rank(response: LeaveOneOut, rank: int) -> bool:
    return rank < response.shifts.size and bool(response.truncation_error > _RANK_TOLERANCE)


def why_inaccurate(response: LeaveOneOut, counts: Tensor) -> str | None:
    """Why the approximation is poor, or None."""
    for reason, applies, figure in zip(_REASONS, *_doubts(response, counts), strict=True):
        if applies:
            return reason.format(figure)
    return None


def _doubts(response: LeaveOneOut, counts: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Whether each of `_REASONS` applies, and its figure. A graph weighs by its part of the gap."""
    sizes = abs(counts * response.terms)
    shares, size = sizes / sizes.sum().clip(1e-30), counts.sum()
    leverage = (shares * namespace(shares).abs(response.mean_leverages)).sum()
    divergence = (shares * response.divergences).sum()
    error = response.truncation_error
    applies = [
        ~namespace(sizes).isfinite(sizes).all(),
        size < _MIN_GRAPHS,
        leverage > _MAX_LEVERAGE,
        divergence > _MAX_DIVERGENCE,
        error > _MAX_TRUNCATION_ERROR,
    ]
    return applies, [size, size, leverage, divergence, error]
