"""A bound on the leave-one-out risk from one fit. certificates.py has the inequality behind it."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from mfgnn.arguments import count, optional, positive_finite, random_key
from mfgnn.arrays import float64, next_power_of_two, take, to_host
from mfgnn.embedding.base import by_example
from mfgnn.errors import InputError
from mfgnn.estimate import Estimate
from mfgnn.generalization import certificates
from mfgnn.generalization.assumptions import (
    Bound,
    assess,
    why_chosen,
    why_not_a_sample,
    why_not_convex,
    why_unconverged,
)
from mfgnn.generalization.certificates import Integrals, LocalModel, Losses, Point, Primal
from mfgnn.generalization.constants import Constants, constants, fitted_features
from mfgnn.generalization.linear_response import response_on_host
from mfgnn.generalization.training_sample import check_prior, check_single_measure
from mfgnn.generalization.worst_case import WorstCase, worst_case_for
from mfgnn.gibbs.density import MarginalDensity
from mfgnn.gibbs.measure import GibbsMeasure, numpy_generator
from mfgnn.gibbs.newton import STANDARD_ERRORS, prediction_scale
from mfgnn.gibbs.own_rule import OwnRule
from mfgnn.gibbs.sampled_measure import particle_sample_size
from mfgnn.measure.base import Measure
from mfgnn.measure.problem import Problem, check_host_problem
from mfgnn.progress import Progress
from mfgnn.status import Status

# Entries of examples × points in one tile, and the most examples in it.
_TILE_ENTRIES, _MAX_TILE = 2**23, 128
_MAX_ROUNDS, _MIN_POINTS = 12, 1024
# A tighter bound would leave no margin for errors that are only estimated. So its slack is kept
# near this share of the tolerance, relative to the shift of the prediction.
_SLACK_SHARE = 0.25
# A tilt moves the measure by at most this KL, so that it stays where the points are.
_MAX_TILT_KL = 1.0
# The relative rounding error of a sum in float64. A tabulated ψ is rounded as if of this size.
_ROUNDING, _TABLE_SCALE = 4e-15, 1e-3
# An integral is trusted if it keeps this many effective points, or this share of the solution's.
_MIN_SAMPLE_SIZE, _MIN_SAMPLE_SHARE = 100, 0.25
# Fewer effective particles can all miss a part of the measure, and then agree with each other.
_MIN_PARTICLES = 2048
# A measure is not optimal if a prediction is this far from the optimum's, beyond its error.
_MAX_MISMATCH = 0.02

_NOT_GIBBS = (
    "The measure is a cloud of particles, and the proof needs the integrals of a Gibbs measure. "
    "Use solve_gibbs."
)
_NO_WORST_CASE = (
    "The loss couples the outputs, and its largest value is known only for the softmax."
)
_DIVERGED = "The fit did not converge: the measure diverged."
_NO_CERTIFICATE = "No finite bound was found for some examples. Raise the budget, or lower α."
_TOO_FEW = "Leaving one out needs at least 2 examples."
_OTHER_PROBLEM = (
    "The measure is not the solution of this problem: check α, the loss and the counts."
)
_FEW_PARTICLES = "The measure has too few particles to estimate its errors. Solve with more."
_NO_GROUPS = "The measure was saved without what its errors are estimated from. Solve it again."
_HEAVY_TAILS = "The neuron is unbounded in its hidden weights, so an integral may miss a tail."
_UNVERIFIED = "The loss was found convex only on a grid."


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class LeaveOneOutBound(Bound):
    """The result of `leave_one_out`: a `Bound` on the gap, whose ``stderr`` is over the examples.

    Each array has one entry for each example of the problem, or is None if the bound is not
    applicable. An entry is NaN for an example that is not in the sample or was not examined.

    Attributes:
        risk: The bound on the leave-one-out risk.
        error: The bound on the leave-one-out 0-1 error; None for real targets.
        estimate: An estimate of the leave-one-out gap itself, which shows how tight the bound is.
        integration_error: The part of ``value`` that allows for the error of the integrals.
        num_examined: n, or ``max_examples`` if that is smaller.
        num_refinements: How much of the budget was spent.
        terms: The most that an example's loss can rise if one copy of it is left out.
        shares: Each example's part of ``value``. They add up to it, and are 0 in place of NaN.
        predictions: The prediction of the largest loss that the example can then get. For the
            softmax, only the differences between its entries mean anything.
    """

    risk: float = math.inf
    error: float | None = None
    estimate: float = math.nan
    integration_error: float = math.nan
    num_examined: int = 0
    num_refinements: int = 0
    terms: np.ndarray | None = None
    shares: np.ndarray | None = None
    predictions: np.ndarray | None = None

    @property
    def failed(self) -> tuple[str, ...]:
        """``("convex loss",)`` if that fails: the bound needs none of the other assumptions."""
        return () if self.constants.convex else ("convex loss",)

    def _details(self) -> list[str]:
        error = "" if self.error is None else f", and 0-1 error ≤ {self.error:.1%}"
        return [f"Leave-one-out risk ≤ {self.risk:.4g}{error}."] * math.isfinite(self.value)


def leave_one_out(
    problem: Problem,
    measure: Measure,
    *,
    tolerance: float = 0.5,
    budget: int = 1024,
    max_points: int = 2**16,
    max_examples: int | None = None,
    key: jax.Array | None = None,
    progress: bool = True,
) -> LeaveOneOutBound:
    """Bounds the leave-one-out risk of a Gibbs measure by duality, without refitting.

    Let m_n be the Gibbs measure of n examples at α, and m⁻ⁱ that of the others at α·(n − 1)/n. For
    this sample, ``risk`` is at least the mean of ℓ(m⁻ⁱ, Z_i), and ``value`` is at least that mean
    less the training risk of m_n; with ``max_examples``, on average over the examples that are
    drawn. In expectation over the sample, therefore,

        E R(m_{n−1}) − E R_train(m_n) ≤ E value,    E R(m_{n−1}) ≤ E risk,

    where R is the population risk. Likewise ``error`` bounds the expected 0-1 error of m_{n−1}.
    The value is one draw of a quantity of order 1/n whose mean is a bound. It is no bound on the
    test risk of this one fit.

    It assumes a convex loss, and no bound on the neuron. The first pass gives about twice the
    true gap. The examples with the most slack are then refined, and the bound is valid at every
    stage. Each example's part includes 2.5 standard errors of its numerical integrals, so it holds
    up to that statistical allowance.

    Args:
        problem: The problem that was solved. Its loss has one output, is a sum of such losses, or
            is the softmax.
        measure: Its `GibbsMeasure`, from either solver.
        tolerance: Refinement stops once the bound, apart from the error of the integrals, exceeds
            the estimated gap by no more than this share.
        budget: The most refinements, over all examples. One costs about three times an example's
            first pass.
        max_points: A measure with more integration points or particles is thinned to this many.
            More give a smaller ``integration_error``, at a cost in proportion.
        max_examples: If the sample is larger, only this many of its examples are examined, drawn
            at random. The expectation stays the same, and the cost falls in proportion.
        key: Draws those examples.
        progress: Whether to show progress on stderr.

    Returns:
        An upper bound in expectation on the gap, with those on the risk and the 0-1 error, and
        each example's part. It is not proved if the measure did not converge, the loss is not
        convex, the counts are not whole numbers, or `select_model` chose the model.

    Examples:
        >>> data = mf.CorePeriphery(num_nodes=6, num_features=1).sample(jax.random.key(0), 32)
        >>> problem = mf.Problem(data, mf.GCN(output_bound=None), alpha=10.0)
        >>> measure = mf.solve_gibbs(problem, progress=False).measure
        >>> bound = mf.bounds.leave_one_out(problem, measure, progress=False)
        >>> bound.status, 1 < bound.value / mf.gap.linear_response(problem, measure).value < 2
        ('proved', True)

    References:
        Aminian, He, Reinert, Szpruch and Cohen, "Generalization error of graph neural networks in
        the mean-field regime", ICML 2024, for the Gibbs measure and its gap. This bound is not in
        the paper: the manual has its proof.
    """
    check_host_problem(problem)
    check_single_measure(problem, measure)
    if isinstance(measure, GibbsMeasure):
        check_prior(problem, measure)
    tolerance, budget = positive_finite("tolerance", tolerance), count("budget", budget, least=0)
    max_points = count("max_points", max_points, least=_MIN_POINTS)
    max_examples = optional(count)("max_examples", max_examples)
    if max_examples is not None and (key is None or max_examples < 2):
        raise InputError("max_examples must be at least 2, and needs a key to draw the examples.")
    known = dataclasses.replace(constants(problem), from_sample=fitted_features(problem))
    counts = np.asarray(problem.counts, float)
    bound = LeaveOneOutBound(name="leave-one-out", value=math.inf, n=counts.sum(), constants=known)
    worst_case = worst_case_for(problem)
    violated = (
        why_not_convex(known),
        why_not_a_sample(problem, None),
        _TOO_FEW * bool(counts.sum() < 2),
        _NO_WORST_CASE * (worst_case is None),
        _NOT_GIBBS * (not isinstance(measure, GibbsMeasure)),
        _DIVERGED * (isinstance(measure, GibbsMeasure) and _has_diverged(measure)),
    )
    if any(violated):
        return assess(bound, violated=violated)
    assert worst_case is not None and isinstance(measure, GibbsMeasure)

    examined = counts.astype(int)
    if max_examples is not None and max_examples < counts.sum():
        generator = numpy_generator(random_key(key))
        examined = generator.multivariate_hypergeometric(examined, max_examples)
    with jax.set_mesh(None), np.errstate(over="ignore", invalid="ignore"):
        search = _Search(problem, measure, worst_case, examined, tolerance, max_points)
        with Progress("Leave-one-out bound", enabled=progress) as bar:
            search.run(budget, bar)
        found = search.summarise(bound)
    if not math.isfinite(found.value):
        return assess(bound, violated=[_NO_CERTIFICATE])
    return assess(
        found,
        unsupported=[why_chosen(problem), _OTHER_PROBLEM * (search.mismatch > _MAX_MISMATCH)],
        approximate=[why_unconverged(measure), *_doubts(search, known, problem, measure)],
    )


class _Bounds(NamedTuple):
    """The best certificates so far, as examples × directions."""

    lower: np.ndarray
    deviations: np.ndarray
    """With a last axis of masks."""
    is_trusted: np.ndarray

    def score(self) -> np.ndarray:
        return np.nan_to_num(self.lower - _error(self.deviations), nan=-np.inf, neginf=-np.inf)


class _Descent:
    """The primal points of one example: damped steps to the minimisers of its local models.

    On a stiff problem a good step can raise the objective, which the next step corrects. So only a
    second rise in a row returns to the best point, as in the watchdog technique.
    """

    def __init__(self, start: np.ndarray, target: np.ndarray) -> None:
        self.trial, self._best = target, (start, target)
        self._objective, self._length, self._has_risen = 0.0, 1.0, False

    def update(self, objective: float, target: np.ndarray) -> None:
        """Chooses the next trial, given the objective at this one and its model's minimiser."""
        if objective < self._objective:
            self._best, self._objective = (self.trial, target), objective
            self._length = min(2 * self._length, 1)
        elif not self._has_risen and np.isfinite(target).all():
            self.trial, self._has_risen = target, True
            return
        else:
            self._length /= 4
        start, end = self._best
        self.trial, self._has_risen = start + self._length * (end - start), False


class _Search:
    """The certificates of the examined examples, and the loop that improves them."""

    def __init__(
        self,
        problem: Problem,
        measure: GibbsMeasure,
        worst_case: WorstCase,
        examined: np.ndarray,
        tolerance: float,
        max_points: int,
    ) -> None:
        self.tolerance = tolerance
        self.rule = rule = OwnRule.of(problem, measure, max_points)
        state, counts = rule.state, np.asarray(problem.counts, float)
        predictions = by_example(state.predictions, len(counts))
        response, matrix = response_on_host(problem, predictions, rule.covariance)
        mismatch = rule.mismatch - 2 * _error(rule.deviations.T)
        self.mismatch = float(mismatch.max() / prediction_scale(state))
        # Examples of like leverage need as many iterations, so they share a tile.
        self.indices = np.flatnonzero(examined)[np.argsort(-response.leverages[examined > 0])]
        self.counts, self.worst_case = examined[self.indices], worst_case.select(self.indices)
        self.weights, self.num_refinements = self.counts / self.counts.sum(), 0

        shape, unit = matrix.own.shape[:2], float(problem.alpha) / counts.sum()
        self.unit = unit
        point = Point(state.dual_variables.reshape(shape) / unit, state.predictions.reshape(shape))
        masses, masks = state.masses, rule.masks.astype(float)
        log_partitions = rule.density.log_partition(state.natural_params)
        on_rule = state.natural_params, log_partitions, masses.mass, masses.first_moments
        solution = Primal(point, *on_rule, masses.kl)
        largest = (masses.mass @ abs(log_partitions) + _TABLE_SCALE) / unit
        self.rounding = _ROUNDING * (largest + counts.sum() * abs(state.risk))
        """The rounding error of the right-hand side of a certificate."""
        self.point, self.deviations = point, rule.deviations.reshape(-1, *shape)
        model = LocalModel.of(
            Losses(np.asarray(problem.labels, float), counts, problem.loss), matrix
        )
        self.own_responses = model.own_responses[self.indices]
        entries = max(state.natural_params.size, 8 * math.prod(matrix.own.shape))
        self.tile = min(max(_TILE_ENTRIES // entries, 1), _MAX_TILE, next_power_of_two(len(counts)))
        parts = rule.features, rule.log_weights, masks, self.deviations, unit, solution
        tiled = jax.tree.map(lambda x: np.broadcast_to(x, (self.tile, *np.shape(x))), solution)
        with float64():
            on_device = jax.device_put((model, Integrals(*parts, rule.density), tiled))
        self.model, self.integrals, self.start = on_device

        size = len(self.indices), self.worst_case.directions.shape[1]
        deviations = np.zeros((*size, len(masks)))
        self.bounds = _Bounds(np.full(size, -np.inf), deviations, np.zeros(size, bool))
        self.estimates = np.zeros(size)
        """The local model's values of what is bounded."""
        self.rounds = np.zeros(len(self.indices), int)
        self.descents: dict[int, _Descent] = {}

    def run(self, budget: int, bar: Progress) -> None:
        """The first pass, and then refinements of the examples with the most slack."""
        for start in range(0, len(self.indices), self.tile):
            self._certify(np.arange(start, min(start + self.tile, len(self.indices))), self.start)
            bar.update(start, detail=f"first pass over {len(self.indices):,} examples")
        while self.num_refinements < budget:
            losses, fitted = self.worst_case.losses, self._fitted()
            estimates = losses(self.estimates)
            slack = np.nan_to_num(losses(self.bounds.lower) - estimates, nan=np.inf, posinf=np.inf)
            slack = self.weights * np.where(self.bounds.is_trusted.all(axis=1), slack, np.inf)
            gap = self.weights @ (estimates - losses(fitted))
            bar.update(len(self.indices) + self.num_refinements, detail="refining")
            slack[self.rounds >= _MAX_ROUNDS] = 0
            if not slack.sum() > self.tolerance * abs(gap) or not slack.max() > 0:
                return
            size = min(self.tile, budget - self.num_refinements)
            chosen = np.argsort(-slack, kind="stable")[:size]
            self._refine(chosen[slack[chosen] > 0])

    def _refine(self, rows: np.ndarray) -> None:
        """Takes one step of each example's descent, and certifies at the new primal points."""
        padded = np.resize(rows, self.tile)
        if not self.descents.keys() >= set(rows):
            first = np.asarray(self._minimise(padded, self.start.point)[0].dual_variables)
            for row, target in zip(rows, first, strict=False):
                self.descents.setdefault(row, _Descent(self.point.dual_variables, target.copy()))
        trials = np.stack([self.descents[row].trial for row in padded])
        with float64():
            arguments = self.integrals, self.model.losses, self.indices[padded], trials
            primal, objectives = certificates.integrate(*arguments)
        targets = self._certify(rows, primal)
        for row, objective, target in zip(rows, np.asarray(objectives), targets, strict=False):
            self.descents[row].update(objective, target.copy())
        self.rounds[rows] += 1
        self.num_refinements += len(rows)

    def _minimise(self, rows: np.ndarray, start: Point, tilts: Any = None) -> tuple[Point, Any]:
        tilts = np.zeros(self.own_responses[rows].shape[:2]) if tilts is None else tilts
        with float64():
            return certificates.minimise(self.model, self.indices[rows], start, tilts)

    def _certify(self, rows: np.ndarray, primal: Primal) -> np.ndarray:
        """Keeps any better certificates at these primal points. Returns the local minimisers."""
        padded = np.resize(rows, self.tile)
        indices, directions = self.indices[padded], self.worst_case.directions[padded]
        optimum, decrease = self._minimise(padded, primal.point)
        # The slack is ε/λ + λ·v·H·v/2 for a primal point whose objective is ε above the least.
        responses = np.einsum("ikc,icd,ikd->ik", directions, self.own_responses[padded], directions)
        responses = np.maximum(responses, 1e-9 * self.own_responses.max() + 1e-30)
        slack = np.sqrt(2 * (np.fmax(decrease, 0)[:, None] + self.rounding) * responses)
        own = np.asarray(optimum.predictions)[np.arange(self.tile), indices]
        estimates = np.einsum("ikc,ic->ik", directions, own)
        shifts = abs(estimates - self._fitted()[padded])
        strengths = np.fmax(slack, _SLACK_SHARE * self.tolerance * shifts) / responses
        strengths = np.minimum(strengths, np.sqrt(2 * _MAX_TILT_KL / (self.unit * responses)))
        found = []
        for tilts in (strengths[..., None] * directions).swapaxes(0, 1):
            near = self._minimise(padded, optimum, tilts)[0]
            with float64():
                arguments = self.integrals, self.model, indices, primal, near, tilts
                found.append(to_host(certificates.certify(*arguments)))
        lower, deviations, sizes = (np.stack(each, axis=1) for each in zip(*found, strict=True))
        needed = _MIN_SAMPLE_SHARE * self.rule.state.masses.effective_sample_size
        is_trusted = sizes >= min(needed, _MIN_SAMPLE_SIZE)
        new = _Bounds(
            (lower - self.rounding) / strengths, deviations / strengths[..., None], is_trusted
        )
        new, old = take(new, slice(len(rows))), take(self.bounds, rows)
        is_better = np.where(
            new.is_trusted == old.is_trusted, new.score() > old.score(), new.is_trusted
        )
        row, direction = np.nonzero(is_better)
        for kept, candidate in zip(self.bounds, new, strict=True):
            kept[rows[row], direction] = candidate[row, direction]
        self.estimates[rows[row]] = estimates[row]
        return np.asarray(optimum.dual_variables)

    def _fitted(self, predictions: np.ndarray | None = None) -> np.ndarray:
        """v·f_i for each example and direction: of the solution, or of other predictions."""
        predictions = self.point.predictions if predictions is None else predictions
        return np.einsum(
            "ikc,...ic->ik...", self.worst_case.directions, predictions[..., self.indices, :]
        )

    def summarise(self, bound: LeaveOneOutBound) -> LeaveOneOutBound:
        """The bound with its figures."""
        worst_case, bounds, fitted = self.worst_case, self.bounds, self._fitted()
        before = worst_case.losses(fitted)
        # The errors of a loss with and without the example nearly cancel.
        deviations = worst_case.loss_deviations(bounds.lower, bounds.deviations)
        own = worst_case.loss_deviations(fitted, self._fitted(self.deviations))
        errors = _error(deviations - own)
        terms = np.nan_to_num(
            worst_case.losses(bounds.lower) - before + errors, nan=np.inf, posinf=np.inf
        )
        gap, state = Estimate.from_terms(np.repeat(terms, self.counts)), self.rule.state
        risk = float(state.risk + _error(self.rule.deviations @ state.slopes)) + gap.value
        is_wrong, size = worst_case.may_be_wrong(bounds.score()), len(self.point.predictions)

        def for_all(values: np.ndarray, missing: float = math.nan) -> np.ndarray:
            result = np.full((size, *values.shape[1:]), missing)
            result[self.indices] = values
            return result

        return dataclasses.replace(
            bound,
            value=gap.value,
            stderr=gap.stderr,
            risk=risk,
            error=None if is_wrong is None else float(self.weights @ is_wrong),
            estimate=float(self.weights @ (worst_case.losses(self.estimates) - before)),
            integration_error=float(self.weights @ errors),
            num_examined=int(self.counts.sum()),
            num_refinements=self.num_refinements,
            terms=for_all(terms),
            shares=for_all(self.weights * terms, 0.0),
            predictions=for_all(worst_case.predictions(bounds.score())),
        )


def _has_diverged(measure: GibbsMeasure) -> bool:
    return measure.status == str(Status.DIVERGED) or not np.isfinite(measure.kl_to_prior)


def _error(deviations: np.ndarray) -> np.ndarray:
    """The part of the boundary, and some standard errors of the sum over the groups."""
    boundary, groups = deviations[..., 0], deviations[..., 1:]
    return abs(boundary) + STANDARD_ERRORS * np.sqrt(groups.shape[-1] * groups.var(axis=-1, ddof=1))


def _doubts(
    search: _Search, known: Constants, problem: Problem, measure: GibbsMeasure
) -> list[str]:
    """Why the integrals, or the convexity of the loss, may not be as they were found."""
    density, untrusted = search.rule.density, int(np.sum(~search.bounds.is_trusted.all(axis=1)))
    is_unbounded = problem.prior.walls is None and math.isinf(known.output_bound)
    may_diverge = (
        density.family.may_diverge if isinstance(density, MarginalDensity) else is_unbounded
    )
    few_points = (
        f"For {untrusted} of the examples, the measure without it lies where there are few "
        "integration points. Solve with more, or at a smaller α."
    )
    return [
        few_points * bool(untrusted),
        _FEW_PARTICLES * (particle_sample_size(measure) < _MIN_PARTICLES),
        _NO_GROUPS * (not search.rule.has_groups),
        _HEAVY_TAILS * may_diverge,
        _UNVERIFIED * ("loss" in known.unverified),
    ]
