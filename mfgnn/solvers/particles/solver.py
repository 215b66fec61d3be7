"""Computes the Gibbs measure on particles, and decides how far the result can be trusted.

The measure is m ∝ π·exp(θ·Φ), for the prior π and a neuron's output Φ on each example. The dual
variables solve θ = −α·w·ℓ'(f), where f = E_m Φ and w holds the examples' shares of the sample. A
*cloud* is the particles after one set of moves, its size is the *width*, and a *pool* is several
clouds at one θ.

For each α, `ParticleSolver.solve` takes these steps:

1. Reach α by sequential Monte Carlo (sampler.py).
2. Pool clouds at that α until the Monte Carlo error is small, and solve for θ on the pool.
3. Search for modes that the pool misses (missed_modes.py). If they matter, go back to 2 with them.
4. Compare with an independent run that made a quarter of the moves. With too few moves the
   particles lag behind α, and two runs with equally few agree on a wrong answer.
5. If the two differ, or more moves may mend another failure, start a run with four times the moves,
   up to ``max_moves``; and with twice the width if this one is noisy.

Near the prior, weighted draws from the prior suffice. They have no lag, so 4 and 5 are left out.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mfgnn.arrays import Scalar
from mfgnn.embedding.devices import replicate
from mfgnn.measure.density import density_of
from mfgnn.measure.problem import Problem
from mfgnn.measure.subspace import reduced
from mfgnn.measure.weighted_points import WeightedParticles, integration_error
from mfgnn.solvers.modes import tail_growth
from mfgnn.solvers.newton import Convergence, Errors, host_risk
from mfgnn.solvers.options import MIN_PARTICLES, SolverOptions, default_max_points
from mfgnn.solvers.particles.sampler import Reweighter, Sample, Sampler
from mfgnn.solvers.solution import (
    CONVERGED,
    INFINITE_MASS,
    OVERFLOW,
    GibbsSolution,
    Outcome,
    solution_of,
    unfinished,
)
from mfgnn.status import Status
from mfgnn.work import OutOfWork, Work

DEFAULT_TOLERANCE = 1e-2
# The particles that are moved: at first, and at most. A pool has this many clouds of them.
_PARTICLES, _MAX_PARTICLES, _MIN_CLOUDS, _MAX_CLOUDS = 4096, 16384, 2, 64
_FIRST_MOVES, _MOVE_RATIO = 2, 4
# The shares of the tolerance for the Monte Carlo error, for missed modes and for Newton's method.
_NOISE_SHARE, _MODE_SHARE, _NEWTON_SHARE = 0.5, 0.25, 1 / 30
_SETTLING_STAGES, _MODE_ROUNDS = 2, 3
# The error is estimated to first order, which needs this many particles for each parameter.
_MIN_WIDTH_RATIO, _MIN_EFFECTIVE_SAMPLE_SIZE = 4, 100

_TOO_NOISY = Outcome(
    Status.IMPRECISE,
    "The Monte Carlo error is above the tolerance",
    "Raise max_points, num_particles or tolerance.",
    has_errors=True,
)
_TOO_NARROW = Outcome(
    Status.IMPRECISE,
    "The width is too small: the particles must far outnumber the effective parameters",
    "Raise num_particles and max_points, or lower alpha.",
)
_LAGGING = Outcome(
    Status.NOT_STATIONARY,
    "The particles lag behind α: a run with a quarter of the moves gives another result",
    "Raise max_moves or num_particles, or lower alpha.",
)
_UNCHECKED = Outcome(
    Status.NOT_STATIONARY,
    "The moves are too few to tell whether the particles lag behind α",
    f"Raise max_moves to at least {_MOVE_RATIO}.",
)
_MISSED_MODE = Outcome(
    Status.TRAPPED,
    "The measure has modes that the moves do not reach",
    "Raise max_moves or num_particles, lower alpha, or scale large features.",
)
_STALLED = Outcome(
    Status.TRAPPED,
    "The moves cannot reach the measure: α could not be raised without losing the particles",
    "Raise num_particles, lower alpha, scale large features, or bound the neuron.",
)
_NEWTON_FAILED = Outcome(
    Status.NOT_STATIONARY,
    "Newton's method did not converge",
    "Lower alpha, scale large features, or check that the loss is smooth.",
)


class _Estimate(NamedTuple):
    """The result of one run at one α, and its errors apart from the lag."""

    sample: Sample
    noise: Errors = Errors()
    mode_shift: float = 0.0
    """How far the last search for modes moved a prediction."""
    failure: Outcome | None = None


class _Values(NamedTuple):
    """What two runs are compared by."""

    predictions: Scalar = math.inf
    objective: float = math.inf
    kl: float = math.inf


class ParticleSolver:
    """Solves one problem at growing values of α, each from the particles of the last."""

    def __init__(
        self,
        problem: Problem,
        generator: np.random.Generator,
        options: SolverOptions,
        min_points: int = 0,
    ) -> None:
        self.problem, self.generator, self.min_points = problem, generator, min_points
        self.tolerance, self.max_moves = options.tolerance or DEFAULT_TOLERANCE, options.max_moves
        self._density, mesh = density_of(problem.model, problem.prior, problem.schema), options.mesh
        density, embedding, self._basis = reduced(self._density, problem.embedding)
        rows = len(problem.labels) * problem.num_outputs // density.num_copies
        self.max_points = options.max_points or default_max_points(rows, density.dimension)
        self._chooses_width, devices = options.num_particles is None, mesh.size if mesh else 1
        size = options.num_particles or max(min(_PARTICLES, self._max_width), MIN_PARTICLES)
        size += -size % devices
        risk = host_risk(problem.loss, problem.labels, problem.counts)
        embedding = embedding if mesh is None else replicate(embedding, mesh)
        self.reweighter = Reweighter(density, embedding, risk, problem.num_outputs, mesh)
        moves = min(_FIRST_MOVES, self.max_moves // _MOVE_RATIO) or self.max_moves
        self._sampler = Sampler(self.reweighter, generator, size, moves)
        self._earlier: Sampler | None = None
        """The run before, with fewer moves."""
        self._precision = _NEWTON_SHARE * self.tolerance

    @np.errstate(over="ignore", invalid="ignore")
    def solve(self, alpha: float, work: Work) -> GibbsSolution:
        """Takes the steps of this module's docstring, at an α no smaller than the last."""
        try:
            with work.counting():
                return self._solve(alpha, work)
        except OutOfWork:
            furthest = max(self._sampler, self._earlier or self._sampler, key=lambda x: x.alpha)
            sample = furthest.sample._replace(convergence=Convergence(decrement=math.inf))
            failure = unfinished(work.limit, furthest.alpha)
            return self._solution(alpha, _Estimate(sample, failure=failure), None)[0]

    def _solve(self, alpha: float, work: Work) -> GibbsSolution:
        """Step 5: runs with more and more moves, each of which is the check of the next."""
        check = (
            _values_to_check(self._estimate(self._earlier, alpha, work)) if self._earlier else None
        )
        while True:
            sampler = self._sampler
            estimate = self._estimate(sampler, alpha, work)
            if not sampler.has_moved:
                # Draws from the prior cannot lag, so they are their own check.
                check = _values_to_check(estimate)
            solution, outcome = self._solution(alpha, estimate, check)
            if not (width := self._next_width(estimate, outcome)):
                return solution
            self._earlier, check = sampler, _values_to_check(estimate)
            del estimate
            moves = _MOVE_RATIO * sampler.num_moves
            self._sampler = Sampler(self.reweighter, self.generator, width, moves)

    def _next_width(self, estimate: _Estimate, outcome: Outcome) -> int | None:
        """The particles of a run with more moves, or None if it could not mend this outcome."""
        sampler, sample = self._sampler, estimate.sample
        is_noisy = estimate.noise.predictions > _NOISE_SHARE * self._allowed(sample)
        widens = is_noisy and self._chooses_width and 2 * sampler.num_particles <= self._max_width
        if outcome is _TOO_NARROW:
            may_help = widens and sampler.has_moved
        elif outcome is _TOO_NOISY:
            may_help = sampler.has_moved and (sample.size < self.max_points or not self._earlier)
        else:
            may_help = outcome in (_LAGGING, _UNCHECKED, _MISSED_MODE, _STALLED)
        if not may_help or _MOVE_RATIO * sampler.num_moves > self.max_moves:
            return None
        return 2 * sampler.num_particles if widens else sampler.num_particles

    @property
    def _max_width(self) -> int:
        return min(_MAX_PARTICLES, self.max_points // _MIN_CLOUDS)

    def _allowed(self, sample: Sample) -> float:
        return self.tolerance * float(sample.state.scale)

    def _estimate(self, sampler: Sampler, alpha: float, work: Work) -> _Estimate:
        """Steps 1 to 3."""

        def report(sampler: Sampler, detail: str = "") -> None:
            work.report(f"alpha {sampler.alpha:.3g}, {sampler}{detail}")

        if not np.isfinite(sampler.sample.state.risk + sampler.sample.state.slopes.sum()):
            return _Estimate(sampler.sample, failure=OVERFLOW)
        if not sampler.advance_to(alpha, report):
            # The result is at the wanted α all the same, on the particles that got furthest.
            sample = self.reweighter.solve(sampler.sample, alpha, self.tolerance)
            is_narrow = 2 * self._needed_width(sampler.sample) > sampler.num_particles
            failure = self._divergence(sampler.sample) or (_TOO_NARROW if is_narrow else _STALLED)
            return _Estimate(sample, failure=failure)

        start = None
        for _ in range(_MODE_ROUNDS):
            # Moved particles, and draws from a missed mode, first settle at this α.
            for _ in range(_SETTLING_STAGES if sampler.has_moved or start else 0):
                sampler.refresh(start)
                start = None
                report(sampler)
            pool = self._pool(sampler, report)
            # None if the search fails, the same sample if no mode is missed, or else a new sample.
            start = sampler.with_missed_modes(pool.sample, self._precision)
            if start is None:
                sampler.release_pool()
                return pool._replace(failure=self._divergence(pool.sample) or _MISSED_MODE)
            if start is pool.sample:
                break
            shift = float(np.abs(start.state.predictions - pool.sample.state.predictions).max())
            pool = self._with_errors(sampler, start)._replace(mode_shift=shift)
            if shift <= max(_MODE_SHARE * self._allowed(start), pool.noise.predictions / 4):
                break
        sampler.release_pool()
        return pool._replace(failure=self._failure(sampler, pool.sample))

    def _pool(self, sampler: Sampler, report: Callable[[Sampler, str], None]) -> _Estimate:
        """Step 2. It stops when more clouds do not lower the error, as with shared ancestors."""
        limit = int(np.clip(self.max_points // sampler.num_particles, 1, _MAX_CLOUDS))
        clouds, last = min(max(self.min_points // sampler.num_particles, _MIN_CLOUDS), limit), None
        while True:
            sample = sampler.pooled(clouds, self._precision, last and last.sample)
            pool = self._with_errors(sampler, sample)
            noise = float(pool.noise.predictions)
            report(sampler, f", {sample.size:,} particles, error {noise:.1e}")
            excess = noise / (_NOISE_SHARE * self._allowed(sample))
            if self._is_narrow(sample):
                # About √2, so that the pool at least doubles.
                excess = max(excess, 1.4)
            stagnates = sampler.has_moved and last and noise > 0.9 * last.noise.predictions
            if not excess > 1 or clouds == limit or stagnates:
                return pool
            clouds, last = math.ceil(clouds * np.clip(1.1 * excess**2, 2, 8)), pool
            # A last, small increase would hardly lower the error.
            clouds = limit if 1.5 * clouds > limit else clouds

    def _with_errors(self, sampler: Sampler, sample: Sample) -> _Estimate:
        predictions, log_normaliser = self.reweighter.deviations(sample)
        earlier, kl = sampler.log_normaliser_variance, predictions @ sample.state.dual_variables
        noise = Errors(
            predictions=integration_error(predictions).max() + sample.convergence.remainder,
            objective=integration_error(log_normaliser, earlier) / sample.alpha,
            kl=integration_error(kl - log_normaliser, earlier),
        )
        return _Estimate(sample, noise)

    def _is_narrow(self, sample: Sample) -> bool:
        needed = max(self._needed_width(sample), _MIN_EFFECTIVE_SAMPLE_SIZE)
        return sample.effective_sample_size < needed

    def _needed_width(self, sample: Sample) -> float:
        """A particle whose output weights are integrated out serves each output on its own."""
        return _MIN_WIDTH_RATIO * sample.num_parameters / self.reweighter.density.num_copies

    def _failure(self, sampler: Sampler, sample: Sample) -> Outcome | None:
        if divergence := self._divergence(sample):
            return divergence
        too_few = self._needed_width(sample) > sampler.num_particles
        if self._is_narrow(sample) or (sampler.has_moved and too_few):
            return _TOO_NARROW
        return None if sample.convergence.solved else _NEWTON_FAILED

    def _divergence(self, sample: Sample) -> Outcome | None:
        if not np.isfinite(sample.state.predictions).all():
            return OVERFLOW
        marginal = self.reweighter.marginal(sample)
        return INFINITE_MASS if marginal and tail_growth(marginal, self.generator) >= 1 else None

    def _solution(
        self, alpha: float, estimate: _Estimate, check: _Values | None
    ) -> tuple[GibbsSolution, Outcome]:
        """Step 4."""
        sample, noise, allowed = estimate.sample, estimate.noise, self._allowed(estimate.sample)
        own, other = _values(sample, alpha), check or _Values()
        lag = np.max(np.abs(own.predictions - other.predictions))
        # Two values of the KL can agree by chance, but not all predictions at once. They show by
        # what factor the noise is underestimated.
        understated = lag / noise.predictions if 0 < noise.predictions < lag < math.inf else 1.0
        errors = Errors(
            predictions=max(noise.predictions, lag) + estimate.mode_shift,
            objective=max(noise.objective, abs(own.objective - other.objective)),
            kl=max(understated * noise.kl, abs(own.kl - other.kl)),
        )
        objective_allowed = max(allowed, self.tolerance * abs(own.objective))
        if estimate.failure or check is None:
            outcome = estimate.failure or _UNCHECKED
        elif errors.predictions <= allowed and errors.objective <= objective_allowed:
            outcome = CONVERGED
        elif estimate.mode_shift > max(noise.predictions, lag) / 2:
            outcome = _MISSED_MODE
        else:
            outcome = _TOO_NOISY if lag <= 3 * noise.predictions else _LAGGING
        details = f"{self._sampler}, {sample.num_parameters:.0f} effective parameters"
        problem, law = self.problem.replace(alpha=alpha), self._law(sample)
        gap = sample.convergence.decrement
        return solution_of(problem, law, sample.state, outcome, errors, gap, details), outcome

    def _law(self, sample: Sample) -> WeightedParticles:
        """The sample as a law on the problem's own examples and coordinates."""
        rule, state = sample.cloud.rule, sample.state
        if self._basis is not None:
            # One standard normal stands for all directions outside the basis (measure/subspace.py).
            outside = self.generator.standard_normal((sample.size, 1), np.float32)
            rule = rule._replace(points=np.hstack([rule.points, outside]))
        fields = self.problem.embedding, state.dual_variables, self._basis
        return WeightedParticles(self._density, rule, state.natural_params, state.masses, *fields)


def _values(sample: Sample, alpha: float) -> _Values:
    kl = float(sample.state.masses.kl)
    return _Values(sample.state.predictions, float(sample.state.risk) + kl / alpha, kl)


def _values_to_check(estimate: _Estimate) -> _Values:
    """A run that failed agrees with nothing."""
    return _Values() if estimate.failure else _values(estimate.sample, estimate.sample.alpha)
