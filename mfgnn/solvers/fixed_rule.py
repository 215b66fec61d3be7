"""The quadrature on one rule that is chosen in advance, so that a solve can be compiled."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arrays import (
    Scalar,
    Tensor,
    frozen,
    max_norm,
    only_if,
    pytree,
    single_threaded_blas,
    static,
    variation,
)
from mfgnn.compilation import NestableProgram
from mfgnn.embedding.base import Embedding, squeeze_outputs
from mfgnn.embedding.matrices import pooled_features
from mfgnn.errors import InputError, warn
from mfgnn.linalg.features import for_outputs
from mfgnn.linalg.response import Product
from mfgnn.measure.density import LARGE_SCALE, MarginalDensity
from mfgnn.measure.gibbs import GibbsMeasure
from mfgnn.measure.problem import Problem
from mfgnn.measure.weighted_points import Marginal, Rule
from mfgnn.solvers import modes
from mfgnn.solvers.newton import (
    Risk,
    RuleProblem,
    State,
    host_risk,
    risk_and_derivatives,
)
from mfgnn.solvers.options import check_convex
from mfgnn.solvers.quadrature.adaptation import RuleBuilder
from mfgnn.solvers.quadrature.solver import MIN_EFFECTIVE_SAMPLE_SIZE, AdaptiveSolver, compress_near
from mfgnn.status import ConvergenceWarning, Status, first_failure
from mfgnn.work import Work

_NUM_RESAMPLES, _INITIAL_SIZE = 7, 512
# Among thousands of fits, the worst error is a few times the worst among the resamples.
_SAFETY_FACTOR = 2
_DERIVATIVE_ACCURACY = 1e-7


@pytree
class FixedRule:
    """A rule for problems of one model, prior and dimension."""

    rule: Rule
    density: MarginalDensity = static()
    checks_narrow_modes: bool = static()
    """That check is slow to compile, so it is left out if the features are far from large."""

    def skeleton(self, embedding: Embedding, tolerance: float) -> Embedding:
        """The embedding, compressed where that is cheaper and keeps the tolerance."""
        if self.density.has_large_features(embedding.require_factors().on_host().types):
            # A skeleton is fitted where the rule has its weight, and would hide narrow modes.
            return embedding
        log_weights = np.asarray(self.rule.log_weights, np.float64)
        # Between the prior, which the weights describe, and an even spread over the rule's points.
        weights = np.exp((log_weights - log_weights.max()) / 2)
        sample = np.random.default_rng(0).choice(self.rule.points, 2048, p=weights / weights.sum())
        return compress_near(embedding, self.density.to_hidden(sample), tolerance)


@functools.partial(NestableProgram, static_argnames="tolerance")
def solve_on_rule(
    fixed: FixedRule, problem: Problem, output_factor: Scalar = 1.0, *, tolerance: float
) -> GibbsMeasure:
    """Newton's method from the prior, and the tests of its result. JAX can differentiate it.

    The loss takes the measure's predictions times ``output_factor``.
    """
    return _solution(tolerance, fixed, problem, output_factor)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solution(tolerance: float, fixed: FixedRule, problem: Problem, factor: Scalar) -> GibbsMeasure:
    dual = _dual_problem(fixed, problem, factor)
    state, status = _solve(dual, fixed, problem.embedding, tolerance, factor)
    return _measure(dual, problem, state, status)


@_solution.defjvp
def _solution_jvp(tolerance: float, primals: tuple, tangents: tuple) -> tuple:
    """By the implicit function theorem: θ moves so that Newton's residual stays zero."""
    fixed, problem, factor = frozen(primals)
    at_optimum = _dual_problem(fixed, problem, factor)
    state, status = _solve(at_optimum, fixed, problem.embedding, tolerance, factor)
    response = at_optimum.response(state)

    def invert(jacobian: Product, change: Tensor) -> Tensor:
        """The Jacobian is I + D·K, and its transpose I + K·D."""
        return jax.lax.custom_linear_solve(
            jacobian,
            change,
            lambda _, right: -response.step(right, _DERIVATIVE_ACCURACY),
            lambda _, right: response.damped(right, _DERIVATIVE_ACCURACY),
        )

    def implicit(problem: Problem, factor: Scalar) -> GibbsMeasure:
        dual = _dual_problem(fixed, problem, factor)

        def at(dual_variables: Tensor) -> State:
            change = variation(dual.features.rmatvec(dual_variables))
            return dual.at(dual_variables, state.natural_params + change)

        root = jax.lax.custom_root(
            lambda x: dual.residual(at(x)), state.dual_variables, lambda _, x: x, invert
        )
        return _measure(dual, problem, at(root), status)

    return jax.jvp(implicit, primals[1:], tangents[1:])


def _dual_problem(fixed: FixedRule, problem: Problem, factor: Scalar) -> RuleProblem:
    density, (points, log_weights, masks) = fixed.density, fixed.rule
    rule = Rule(jnp.asarray(points, float), jnp.asarray(log_weights, float), masks)
    shared = pooled_features(density.model, problem.embedding, density.to_hidden(rule.points))
    features = for_outputs(shared, density.num_outputs)

    def risk(predictions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        arguments = problem.loss, problem.labels, problem.counts, factor * predictions
        value, slopes, curvatures = risk_and_derivatives(*arguments)
        return value, factor * slopes, factor**2 * curvatures

    return RuleProblem(features, risk, jnp.asarray(problem.alpha, float), density, rule)


def _measure(dual: RuleProblem, problem: Problem, state: State, status: Tensor) -> GibbsMeasure:
    marginal = dual.marginal(state, problem.embedding.require_factors())
    return GibbsMeasure(marginal, problem.model, problem.prior, problem.schema, status)


def _solve(
    dual: RuleProblem, fixed: FixedRule, embedding: Embedding, tolerance: float, factor: Scalar
) -> tuple[State, Tensor]:
    """The optimum, and the code of its `Status`."""
    density, rule = fixed.density, dual.rule
    natural_params = squeeze_outputs(jnp.zeros((len(rule.points), density.num_outputs)))
    start = dual.at(jnp.zeros(dual.features.shape[0]), natural_params)
    precision = 1e-7 if rule.points.dtype == jnp.float64 else tolerance / 10
    state, solved = dual.solve(start, precision=precision, gap=math.inf)
    if rule.points.dtype != jnp.float64:
        # On a stiff problem rounding stops the line search first. The error covers the step left.
        solved |= abs(dual.alpha * dual.duality_gap(state)) <= precision
    error, factors = jnp.abs(factor) * dual.errors(state).predictions, embedding.require_factors()

    missed: Tensor
    if fixed.checks_narrow_modes:
        induced, generator = dual.marginal(dual.induced(state), factors), np.random.default_rng(0)
        missed = only_if(
            density.has_large_features(factors.types),
            lambda: modes.find_narrow_modes(induced, tolerance / 3, 64, generator).missed.any(),
            jnp.asarray(False),
        )
    else:
        # The rule was tuned for much smaller features, and cannot be trusted to cover these.
        missed = density.has_large_features(factors.types, 2 * LARGE_SCALE)

    marginal = dual.marginal(state, factors)
    status = first_failure(
        (Status.DIVERGED, ~jnp.isfinite(error) | modes.diverges_on_rule(marginal)),
        (Status.IMPRECISE, state.masses.effective_sample_size < MIN_EFFECTIVE_SAMPLE_SIZE / 4),
        (Status.NOT_STATIONARY, ~solved),
        (Status.TRAPPED, missed | modes.has_mode_outside_rule(marginal, tolerance / 30)),
        (Status.IMPRECISE, ~(tolerance * max_norm(factor * state.predictions).clip(1) >= error)),
    )
    return state, status


@single_threaded_blas()
@np.errstate(over="ignore", invalid="ignore")
def tune_rule(
    problem: Problem, generator: np.random.Generator, tolerance: float, max_points: int
) -> FixedRule:
    """The smallest rule that resolves the problem and resamples of it. It warns if none does."""
    counts = np.asarray(problem.counts, np.float64)
    sample_size = max(round(counts.sum()), 1)
    resamples = generator.multinomial(sample_size, counts / counts.sum(), _NUM_RESAMPLES)
    risks = [
        host_risk(problem.loss, problem.labels, sample.astype(np.float32))
        for sample in (counts, *resamples)
    ]
    solver = AdaptiveSolver(problem, risks[0], tolerance, max_points)
    check_convex(problem)
    negligible = min(tolerance, 1e-2) / 300
    builder = RuleBuilder(solver.density, solver.exact_factors, negligible, generator)

    def checked_marginals(dual: RuleProblem, states: Sequence[State]) -> list[Marginal]:
        marginals = [solver.marginal(dual, state) for state in states]
        if not all(modes.tail_growth(marginal, generator) < 1 for marginal in marginals):
            raise InputError(
                "With an unbounded activation and output_bound=None, some samples of this problem "
                "have no Gibbs measure that Exact can find. Set output_bound, or lower alpha."
            )
        return marginals

    dual, state = solver.continuation(None, Work())
    states, _ = _solve_each(dual, risks, [state] * len(risks), tolerance)
    marginals = checked_marginals(dual, states)
    # The search for modes is expensive, and a resample near the prior has those of the problem.
    searched = [marginals[0], *(each for each in marginals[1:] if each.masses.kl > 1)]
    summits = np.concatenate([modes.find_modes(each, generator)[0] for each in searched])
    size = _INITIAL_SIZE
    while True:
        # Two rules can agree by chance where large features leave few points on each mode.
        num_rules = 2 if builder.uses_grids and not builder.has_large_features else 4
        rule, at_limit, _ = builder.build(
            marginals, size, max_points, modes=summits, num_rules=num_rules
        )
        dual = solver.dual_problem(rule)
        states, error = _solve_each(dual, risks, states, tolerance)
        if builder.has_large_features and error <= tolerance:
            for state in states:
                induced = solver.marginal(dual, dual.induced(state))
                if builder.add_missed_modes(induced, tolerance / 10):
                    error = math.inf
        if error <= tolerance / _SAFETY_FACTOR or at_limit:
            break
        if len(rule.points) >= len(marginals[0].points):
            marginals = checked_marginals(dual, states)
        size *= 2

    rule = rule.take(*rule.padding(min(_round_up(len(rule.points)), max_points)))
    if not error <= tolerance:
        warn(
            f"An integration rule of {len(rule.points):,} points leaves an error of {error:.1e}, "
            "so fits will not converge. Raise max_points or tolerance, lower alpha, or use "
            f"Particles.{solver.scaling_advice}",
            ConvergenceWarning,
        )
    is_large = solver.density.has_large_features(solver.exact_factors.types, LARGE_SCALE / 2)
    return FixedRule(rule, solver.density, bool(is_large))


def _solve_each(
    dual: RuleProblem, risks: Sequence[Risk], starts: Sequence[State], tolerance: float
) -> tuple[list[State], float]:
    """The solution for each risk on one rule, and the worst relative error."""
    states, errors = [], []
    for risk, start in zip(risks, starts, strict=True):
        dual = dataclasses.replace(dual, risk=risk)
        initial = dual.at(start.dual_variables)
        state, solved = dual.solve(initial, precision=tolerance / 30, gap=math.inf)
        solved &= state.masses.effective_sample_size >= MIN_EFFECTIVE_SAMPLE_SIZE / 2
        states.append(state)
        error = dual.errors(state).predictions / state.scale
        errors.append(float(error) if solved else np.inf)
    return states, float(np.max(errors))


def _round_up(size: int) -> int:
    """The next of 4, 5, 6, 7, 8, 10, 12, …, because each size is a compilation."""
    step = 1 << max((size - 1).bit_length() - 3, 0)
    return -(-size // step) * step
