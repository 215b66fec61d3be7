"""The lazy limit as kernel regression, and its distance from the Gibbs measure at the problem's γ.

With σ²·E_π H·Hᵀ = U·Uᵀ, the measures of measure/lazy.py are those of standard Gaussian weights
with a mean β for each output. The solution is

    f = U·β,    β = argmin R(U·β) + |β|²/(2α),    KL(m‖π) = |β|²/2.
"""

import dataclasses
import math

import jax
import numpy as np

from mfgnn.arrays import Tensor, evenly_spaced, max_norm
from mfgnn.embedding.base import expand_outputs, squeeze_outputs, sum_outputs
from mfgnn.embedding.embed import embed, host_factors
from mfgnn.embedding.factors import Factors, feature_tiles, ridge_sum_and_gradient
from mfgnn.embedding.kernel import (
    CLOSED_FORMS,
    feature_covariance,
    scaled,
    scaled_columns,
    used_part,
)
from mfgnn.embedding.kernel_factor import MAX_EXACT_EXAMPLES, MAX_PAIRS, KernelFactor, kernel_factor
from mfgnn.embedding.matrices import HostMatrix
from mfgnn.embedding.one_off import pooled_outputs
from mfgnn.errors import InputError
from mfgnn.graphs.base import Dataset
from mfgnn.linalg.features import StoredMatrix, for_outputs
from mfgnn.linalg.response import Product, Response
from mfgnn.measure.density import MarginalDensity, PointMasses, marginal_density
from mfgnn.measure.lazy import Expansion, why_no_kernel
from mfgnn.measure.output_weight import OutputWeight
from mfgnn.measure.problem import Problem
from mfgnn.measure.weighted_points import RidgeSum
from mfgnn.model.networks import constant_feature, split
from mfgnn.model.neuron import Neuron, head_of, template_for
from mfgnn.model.priors import Gaussian, Uniform, marginal_prior
from mfgnn.solvers.modes import gradient_ascent
from mfgnn.solvers.newton import ACCURACY, DualProblem, Errors, State, host_risk
from mfgnn.solvers.solution import (
    CONVERGED,
    OVERFLOW,
    GibbsSolution,
    Outcome,
    solution_of,
    unfinished,
)
from mfgnn.status import Status
from mfgnn.work import OutOfWork, Work

DEFAULT_TOLERANCE = 0.01
# Newton's last step changes no prediction by more. The error left is about its square.
_PRECISION = 1e-4
# The preconditioner takes the columns of U that add this much to its trace, up to so many unknowns.
_MIN_GAIN, _MAX_UNKNOWNS = 0.1, 640
# The draws that estimate the effect of a finite γ, and a factor on estimates of first order.
_NUM_DRAWS, _MARGIN = 1024, 2
# The draws that stand in for a kernel without a closed form. Its error is about 2%.
_NUM_NEURONS = 2048
# The most rows of the exact kernel that test its factor.
_NUM_ROWS = 256
# A mode forms in the prior's tail where log(m/π) reaches |x|²/2. It must stay under this share.
_MAX_TAIL_SHARE = 0.25
_NUM_STARTS, _ASCENT_STEPS = 32, 30

_RAISE_SCALE = 'Raise output_scale and lower alpha, at a fixed α·γ², or use method="particles".'
_NOT_LAZY = Outcome(
    Status.IMPRECISE, "The Gibbs measure is not near its lazy limit", _RAISE_SCALE, has_errors=True
)
_FAR_MODE = Outcome(
    Status.TRAPPED,
    "The Gibbs measure may have a mode far out in the prior, which its lazy limit lacks",
    _RAISE_SCALE,
)
_INEXACT_KERNEL = Outcome(
    Status.IMPRECISE,
    "The kernel is not precise enough for so stiff a problem",
    f"Raise tolerance, or lower alpha. It has a low rank above {MAX_EXACT_EXAMPLES:,} examples, "
    "and for very large graphs.",
    has_errors=True,
)
_UNSOLVED = Outcome(
    Status.NOT_STATIONARY, "Newton's method did not converge", "Use a smooth loss, or lower alpha."
)


@dataclasses.dataclass(frozen=True)
class LazyProblem(DualProblem):
    """The problem whose natural parameters are β = Uᵀ·θ."""

    factor: np.ndarray

    @classmethod
    def of(cls, factor: np.ndarray, problem: Problem) -> "LazyProblem":
        features = for_outputs(StoredMatrix((factor.T,)), problem.num_outputs)
        risk = host_risk(problem.loss, problem.labels, problem.counts)
        return cls(features, risk, float(problem.alpha), factor)

    def point_masses(self, natural_params: Tensor) -> PointMasses:
        kl = (natural_params**2).sum() / 2
        return PointMasses(np.ones(1), natural_params, 1 + natural_params**2, kl, kl)

    def covariance(self, state: State) -> Product:
        return lambda vectors: self.features.matvec(self.features.rmatvec(vectors))

    def response(self, state: State) -> Response:
        curvatures = self.alpha * state.curvatures
        leading = self.factor[:, : _MAX_UNKNOWNS // curvatures.shape[1] + 1]
        gains = np.einsum("i,ik,ik->k", curvatures.max(axis=(1, 2)), leading, leading)
        return Response(
            self.covariance(state), curvatures, leading[:, gains >= min(_MIN_GAIN, gains.max())]
        )

    def optimum(self, start: Tensor | None = None) -> tuple[State, bool, float]:
        """The solution from a θ, whether Newton's method reached it, and its last step's size."""
        state = self.at(np.zeros(self.features.shape[0]) if start is None else start.ravel())
        state, ending = self.solve_by_steps(state, self.response, _PRECISION)
        return state, ending.solved, ending.remainder


def lazy_problem(problem: Problem) -> tuple[LazyProblem, KernelFactor, MarginalDensity]:
    """Raises an `InputError` if the kernel has no closed form."""
    if reason := why_no_kernel(problem.model, problem.prior, problem.num_outputs):
        raise InputError(f'The lazy limit needs {reason}. Use method="particles".')
    density = marginal_density(problem.model, problem.prior, problem.schema)
    factor = kernel_factor(problem.embedding, density.prior_scale)
    # A copy would be large.
    matrix = factor.matrix if (std := density.output.variance**0.5) == 1 else std * factor.matrix
    return LazyProblem.of(matrix, problem), factor, density


def kernel_rows(problem: Problem, data: Dataset | None = None) -> np.ndarray:
    """U for the problem's examples, or for others. Without a closed form, from random neurons."""
    if isinstance(model := problem.model, Neuron):
        hidden, law = prior_neurons(problem)
        pooled = pooled_outputs(problem.embedding if data is None else embed(model, data), hidden)
        return pooled * math.sqrt(law.variance / len(hidden))
    factors = None if data is None else host_factors(model, data)
    if why_no_kernel(model, problem.prior, problem.num_outputs):
        return random_features(problem, factors or problem.embedding.host_factors())
    dual, factor, density = lazy_problem(problem)
    if factors is None:
        return dual.factor
    return density.output.variance**0.5 * factor.rows(scaled(factors, density.prior_scale))


def prior_neurons(problem: Problem) -> tuple[np.ndarray, OutputWeight]:
    """Fixed draws of the hidden weights of a `Neuron` from the prior, and the law of its b."""
    (size,), prior = template_for(problem.model, problem.schema).shape, problem.prior
    head = head_of(problem.model)
    assert head is not None and isinstance(prior, Gaussian | Uniform)
    draws = np.asarray(prior.sample(jax.random.key(0), (_NUM_NEURONS, size)))
    law = _centred(OutputWeight(head, marginal_prior(prior, -1)))
    return split(draws, problem.num_outputs)[0], law


def _centred(law: OutputWeight) -> OutputWeight:
    _, (mean,), (variance,) = law.cumulants(np.zeros(1))
    if abs(mean) > 1e-6 * math.sqrt(variance):
        raise InputError("The lazy limit needs a prior on the output weight that is centred at 0.")
    return law


def random_features(problem: Problem, factors: Factors) -> np.ndarray:
    """σ·H/√N at N draws from the problem's prior, which are the same for any factors."""
    density = MarginalDensity.of(
        factors.model, problem.prior, problem.num_outputs, factors.types.shape[1]
    )
    variance = _centred(density.output).variance
    latent = np.random.default_rng(0).standard_normal((density.dimension, _NUM_NEURONS)).T
    hidden = np.asarray(density.to_hidden(latent), factors.types.dtype)
    pooled = np.full((factors.pooling.shape[0], _NUM_NEURONS), constant_feature(factors.model))
    for tile, values in feature_tiles(factors.model, factors.types, hidden, min_size=64):
        pooled[:, tile] += factors.pooling @ values
    return pooled * math.sqrt(variance / _NUM_NEURONS)


def solve_lazily(
    problem: Problem, tolerance: float, work: Work, start: Tensor | None = None
) -> GibbsSolution:
    """The lazy limit, from the θ ``start``. Its error is the distance from the Gibbs measure."""
    try:
        with work.counting():
            work.report("the kernel")
            dual, factor, density = lazy_problem(problem)
    except OutOfWork:
        return _at_prior(problem, unfinished(work.limit, 0))
    with np.errstate(over="ignore", invalid="ignore"):
        if not all(np.isfinite(each).all() for each in dual.risk(np.zeros(dual.features.shape[0]))):
            return _at_prior(problem, OVERFLOW)
        state, is_solved, remainder = dual.optimum(start)
    weights = expand_outputs(state.natural_params) / density.output.variance**0.5
    coefficients, offset = factor.expansion(weights)
    offset = offset.reshape(state.natural_params.shape[1:])
    types = scaled_columns(factor.landmarks.types, 1 / density.prior_scale)
    ridges = RidgeSum(types, squeeze_outputs(coefficients), offset)
    law = Expansion.of(density, ridges, state.masses.kl)

    factors = problem.embedding.host_factors()
    shift, excess = _higher_orders(factors, density, state)
    of_scale = _MARGIN * float(max_norm(dual.response(state).damped(shift, ACCURACY**3)))
    of_kernel = remainder + _kernel_error(factors, factor, law, state)
    error, kl = of_kernel + of_scale, state.masses.kl
    relative = error / max(max_norm(state.predictions), 1e-300)
    errors = Errors(
        error,
        (_MARGIN * excess + relative * kl) / dual.alpha,
        3 * _MARGIN * excess + 2 * relative * kl,
    )
    outcome = CONVERGED
    if not is_solved:
        outcome = _UNSOLVED
    elif not errors.largest <= tolerance * state.scale:
        outcome = _INEXACT_KERNEL if of_kernel > of_scale else _NOT_LAZY
    if outcome.has_errors and _tail_share(density, ridges) > _MAX_TAIL_SHARE:
        outcome = _FAR_MODE
    kind = "exact" if factor.is_exact else "approximate"
    details = f"{kind} kernel of rank {factor.matrix.shape[1]:,}"
    return solution_of(
        problem, law, state, outcome, errors, float(dual.duality_gap(state)), details
    )


def _at_prior(problem: Problem, outcome: Outcome) -> GibbsSolution:
    density = marginal_density(problem.model, problem.prior, problem.schema)
    dual = LazyProblem.of(np.zeros((len(problem.labels), 1)), problem.replace(alpha=1.0))
    state = dual.at(np.zeros(dual.features.shape[0]))
    zeros = state.natural_params
    types = problem.embedding.host_factors().types[:1]
    law = Expansion.of(density, RidgeSum(types, zeros, zeros[0]), state.masses.kl)
    return solution_of(problem, law, state, outcome, Errors(), math.inf, "no kernel")


def _kernel_error(factors: Factors, factor: KernelFactor, law: Expansion, state: State) -> float:
    """How far rounding, a low rank and the closed form of κ move the worst prediction.

    Some rows of the exact kernel show the first two: half of them where θ weighs most.
    """
    size, num_outputs = len(factor.matrix), law.density.num_outputs
    sizes = np.abs(state.dual_variables.reshape(size, -1)).max(axis=1)
    heaviest = np.argsort(-sizes * np.einsum("ik,ik->i", factor.matrix, factor.matrix))
    affordable = size * MAX_PAIRS // (8 * factors.types.shape[0] ** 2)
    half = int(np.clip(affordable, 2, _NUM_ROWS)) // 2
    rows = np.union1d(heaviest[:half], evenly_spaced(size, half))
    whole = Expansion.of(
        law.density, RidgeSum.of(factors, state.dual_variables, num_outputs), law.kl
    )
    exact = whole.predict(used_part(factors, rows), feature_covariance)
    fitted = state.predictions.reshape(size, -1)
    of_form = CLOSED_FORMS[factors.model.activation].error * max_norm(fitted)
    return float(max_norm(exact - fitted[rows]) + of_form)


def _higher_orders(
    factors: Factors, density: MarginalDensity, state: State
) -> tuple[Tensor, float]:
    """What the terms above the first order in s add to the predictions and to log Z, at a fixed θ.

    Both fall as 1/γ² relative to the lazy values. Their noise only raises them.
    """
    latent = np.random.default_rng(0).standard_normal((_NUM_DRAWS, density.dimension))
    features = for_outputs(HostMatrix(factors, density.to_hidden(latent)), density.num_outputs)
    natural_params, variance = features.rmatvec(state.dual_variables), density.output.variance
    masses = density.point_masses(np.full(_NUM_DRAWS, -math.log(_NUM_DRAWS)), natural_params)
    shift = features.matvec(masses.first_moments - variance * natural_params / _NUM_DRAWS)
    excess = masses.log_normaliser - variance * np.square(natural_params).sum() / (2 * _NUM_DRAWS)
    return shift, abs(float(excess))


def _tail_share(density: MarginalDensity, ridges: RidgeSum) -> float:
    """The largest σ²·|s(u)|²/(|x|² + 1) that a search finds, for u at latent points x.

    A small KL does not make a measure lazy. θ is nearly orthogonal to the features of typical
    neurons, but not to those of neurons far in the prior's tail, which form modes of their own once
    this share nears 1.
    """
    # s may be too small for float32.
    size = float(max_norm(ridges.coefficients) + max_norm(ridges.offset)) or 1.0
    types, coefficients = (x.astype(np.float32) for x in (ridges.types, ridges.coefficients / size))
    offset = ridges.offset / size

    def squared_norm(sums: Tensor) -> Tensor:
        return sum_outputs(np.square(sums + offset, dtype=float)) + 1e-60

    def log_ratio(latent: Tensor) -> tuple[Tensor, Tensor]:
        """log ‖s(u)‖/‖x‖, and its gradient."""
        sums, gradient = ridge_sum_and_gradient(
            density.model,
            types,
            coefficients,
            density.to_hidden(latent).astype(np.float32),
            lambda sums: ((sums + offset).T / squared_norm(sums)).T,
        )
        squares = np.square(latent).sum(axis=1) + 1
        slope = gradient * density.jacobian(latent) - latent / squares[:, None]
        return np.log(squared_norm(sums) / squares) / 2, slope

    starts = np.random.default_rng(0).standard_normal((_NUM_STARTS, density.dimension))
    starts *= np.geomspace(1, 16, _NUM_STARTS)[:, None]
    # Steps of the size of a start, and not of 1.
    unit = 2 * math.sqrt(density.dimension)
    values = gradient_ascent(lambda at: log_ratio(unit * at), starts / unit, _ASCENT_STEPS)[1]
    return density.output.variance * (size * math.exp(values.max())) ** 2
