"""Sequential Monte Carlo along the path of Gibbs measures, from the prior to larger α.

Given θ, particles are independent draws from π·exp(θ·Φ), so the stiff coupling of Langevin dynamics
is left to Newton's method. One stage of the `Sampler`

1. raises α as far as keeps 40% of the sample effective, and solves for θ there, which changes only
   the weights (`Reweighter`),
2. searches for modes without particles, and adds draws from them (missed_modes.py). If one has
   already outgrown the rest by far, it goes back to 1 with a smaller rise,
3. resamples, and moves each particle at that θ by Hamiltonian Monte Carlo.

References:
    Del Moral, Doucet and Jasra, "Sequential Monte Carlo samplers", Journal of the Royal
    Statistical Society B, 2006.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from mfgnn.arrays import Tensor, next_power_of_two
from mfgnn.embedding.base import Embedding, sum_outputs
from mfgnn.embedding.factors import Factors
from mfgnn.embedding.matrices import BlockMatrix, DeviceMatrix, output_matrix
from mfgnn.embedding.one_off import host_outputs
from mfgnn.linalg.features import for_outputs
from mfgnn.linalg.response import Response, probe_predictions, varying_directions
from mfgnn.measure.density import Density, MarginalDensity
from mfgnn.measure.hmc import AdaptiveHMC
from mfgnn.measure.weighted_points import (
    NUM_GROUPS,
    Marginal,
    Rule,
    WeightedParticles,
    systematic_resample,
)
from mfgnn.model.priors import Gaussian
from mfgnn.randomness import random_key_from
from mfgnn.solvers.newton import Convergence, Risk, RuleProblem, State
from mfgnn.solvers.particles.missed_modes import draws_from_missed_modes
from mfgnn.work import spend

# The share of the sample that a stage keeps effective at least, and the share that it aims at.
_MIN_EFFECTIVE_SHARE, _TARGET_SHARE = 0.4, 0.55
# The precision of a stage's predictions.
_STAGE_PRECISION = 0.02
_MAX_STAGES, _MAX_STALLED = 300, 12
# A rise of α by less than this in the logarithm is not tried.
_MIN_LOG_RISE = 0.01
# Newton's method recovers from missed modes of up to this log mass.
_MAX_MISSED_LOG_MASS = 10.0
# Newton's system is preconditioned by a *sketch*: the features of a subsample, of this many
# particles for each effective parameter, within these limits.
_SKETCH_RATIO, _MIN_SKETCH, _MAX_SKETCH, _MAX_SKETCH_ENTRIES = 3, 128, 2048, 2**25
# The most rows of the preconditioner's matrix, where several outputs share the sketch.
_MAX_ORDER = 4096


class Cloud(NamedTuple):
    """Particles with weights that integrate over the prior, and their features on the device."""

    rule: Rule
    matrices: tuple[DeviceMatrix, ...]

    def reweighted(self, log_factors: float | Tensor) -> "Cloud":
        rule = self.rule._replace(log_weights=self.rule.log_weights + log_factors)
        return Cloud(rule, self.matrices)


def _union(clouds: Sequence[Cloud]) -> Cloud:
    points, log_weights, masks = zip(*(cloud.rule for cloud in clouds), strict=True)
    rule = Rule(np.vstack(points), np.hstack(log_weights), np.hstack(masks))
    return Cloud(rule, tuple(matrix for cloud in clouds for matrix in cloud.matrices))


class Sample(NamedTuple):
    """A cloud, with the θ that solves the problem on it at one α."""

    cloud: Cloud
    dual: RuleProblem
    state: State
    num_parameters: float = 0.0
    """The effective number of parameters."""
    convergence: Convergence = Convergence()

    @property
    def alpha(self) -> float:
        return float(self.dual.alpha)

    @property
    def size(self) -> int:
        return len(self.cloud.rule.points)

    @property
    def effective_sample_size(self) -> float:
        return float(self.state.masses.effective_sample_size)


@dataclasses.dataclass(frozen=True)
class Reweighter:
    """Solves for θ on fixed particles.

    The products with their features run on the device in float32. The vectors between those, of one
    entry for each example or particle, are in float64 on the host.
    """

    density: Density
    embedding: Embedding
    risk: Risk
    num_outputs: int
    mesh: Mesh | None = None

    def cloud(self, rule: Rule, num_beside: int = 0) -> Cloud:
        """Computes the features, and stores them if they fit beside those of so many particles."""
        spend(len(rule.points) * self.density.work(self.embedding))
        params, scale = self.density.params(rule.points), self.density.scale
        matrix = output_matrix(self.embedding, params, scale, num_beside=num_beside, mesh=self.mesh)
        return Cloud(rule, (matrix,))

    def dual_problem(self, cloud: Cloud, alpha: float) -> RuleProblem:
        features = for_outputs(BlockMatrix(cloud.matrices, self.mesh), self.density.num_copies)
        return RuleProblem(features, self.risk, alpha, self.density, cloud.rule)

    def weigh(self, cloud: Cloud, before: Sample) -> Sample:
        """The cloud at the θ and α of another sample. Nothing is solved."""
        dual = self.dual_problem(cloud, before.alpha)
        return Sample(cloud, dual, dual.at(before.state.dual_variables), before.num_parameters)

    def solve(
        self,
        sample: Sample,
        alpha: float,
        precision: float,
        *,
        near: Tensor | None = None,
        min_sample_size: float = 0.0,
    ) -> Sample:
        """`DualProblem.solve_by_steps` from the θ of a sample."""
        dual, num_parameters = self.dual_problem(sample.cloud, alpha), sample.num_parameters
        sketch = np.empty((0, 0))

        def response_at(state: State) -> Response:
            nonlocal sketch, num_parameters
            if sketch.shape[1] < (size := self._sketch_size(num_parameters, sample.size)):
                sketch = self._sketch(dual.rule, state, size)
            response = self._response(dual, state, sketch)
            num_parameters = response.num_parameters
            return response

        state, convergence = dual.solve_by_steps(
            sample.state, response_at, precision, near=near, min_sample_size=min_sample_size
        )
        return Sample(sample.cloud, dual, state, num_parameters, convergence)

    def deviations(self, sample: Sample) -> tuple[Tensor, Tensor]:
        """How far each group of particles moves the solution's predictions and log Z.

        A group is a run of neighbours in every cloud of a pool. Resampling keeps the order of the
        particles, so the spread between groups includes the effects of common ancestors and of the
        autocorrelation between clouds.
        """
        dual, state = sample.dual, sample.state
        sketch = self._sketch(
            dual.rule, state, self._sketch_size(sample.num_parameters, sample.size)
        )
        shifts, log_normaliser = dual.deviations(state)
        return self._response(dual, state, sketch).damped(shifts, 1e-5), log_normaliser

    def marginal(self, sample: Sample) -> Marginal | None:
        """The sample in the form that the searches of modes.py take, if it has that form."""
        if not isinstance(self.density, MarginalDensity):
            return None
        return sample.dual.marginal(sample.state, self._factors)

    def _response(self, dual: RuleProblem, state: State, sketch: np.ndarray) -> Response:
        curvatures = dual.alpha * state.curvatures
        return Response(dual.covariance(state), curvatures, sketch, self._varying)

    def _sketch_size(self, num_parameters: float, num_points: int) -> int:
        """A sketch of 4·√N particles costs only a few products with N, and may save dozens."""
        order, copies = self.embedding.num_examples * self.num_outputs, self.density.num_copies
        largest = min(_MAX_SKETCH, _MAX_SKETCH_ENTRIES * copies // order)
        if order > _MAX_ORDER:
            largest = min(largest, _MAX_ORDER // copies)
        wanted = max(np.nan_to_num(_SKETCH_RATIO * num_parameters / copies), 4 * num_points**0.5)
        return max(min(next_power_of_two(int(wanted)), largest), _MIN_SKETCH)

    def _sketch(self, rule: Rule, state: State, size: int) -> np.ndarray:
        """U with U·Uᵀ ≈ E Φ·Φᵀ, from a subsample of the particles."""
        moments = sum_outputs(state.masses.second_moments) / self.density.num_copies
        chosen = systematic_resample(np.nan_to_num(moments) + 1e-300, size, 0.5)
        outputs = host_outputs(self.embedding, self.density.params(rule.points[chosen]))
        columns = outputs.reshape(-1, size).astype(np.float64)
        return np.nan_to_num(columns * self.density.scale * np.sqrt(moments.sum() / size))

    @functools.cached_property
    def _factors(self) -> Factors:
        return self.embedding.require_factors().on_host()

    @functools.cached_property
    def _varying(self) -> np.ndarray:
        size, probes = self.embedding.num_examples, probe_predictions(self.num_outputs)
        slopes = np.stack([self.risk(np.tile(probe, size))[1] for probe in probes])
        return np.asarray(varying_directions(slopes.reshape(len(probes), size, -1)))


class Sampler:
    """One run of sequential Monte Carlo.

    Attributes:
        sample: The particles, with the weights that solve the problem at the α reached so far.
        log_normaliser_variance: The Monte Carlo variance of log Z from the earlier stages.
    """

    def __init__(
        self,
        reweighter: Reweighter,
        generator: np.random.Generator,
        num_particles: int,
        num_moves: int,
    ) -> None:
        self.reweighter, self.generator = reweighter, generator
        self.num_particles, self.num_moves = num_particles, num_moves
        self.hmc = AdaptiveHMC(reweighter.density, reweighter.embedding, generator, reweighter.mesh)
        self.log_normaliser_variance, self._log_rise = 0.0, math.inf
        self._source: State | None = None
        """The measure that the latest moves left invariant, or None for the prior."""
        self._clouds = [self._draws(self._prior_draws())]
        dual = reweighter.dual_problem(self._clouds[0], 0.0)
        self.sample = Sample(self._clouds[0], dual, dual.at(np.zeros(dual.features.shape[0])))

    @property
    def alpha(self) -> float:
        return self.sample.alpha

    @property
    def has_moved(self) -> bool:
        """Whether the particles are no longer draws from the prior."""
        return self._source is not None

    def __str__(self) -> str:
        return f"{self.num_moves} moves a stage" if self.has_moved else "no moves"

    def advance_to(self, alpha: float, report: Callable[["Sampler"], None]) -> bool:
        """Takes stages up to this α, and returns whether it got there."""
        stalled = 0
        for _ in range(_MAX_STAGES):
            before = self.alpha
            self._raise_alpha(alpha)
            report(self)
            if self.alpha == alpha:
                return True
            stalled = stalled + 1 if self.alpha == before else 0
            if stalled == _MAX_STALLED or not self.alpha:
                break
            self.refresh()
        return False

    def refresh(self, start: Sample | None = None) -> None:
        """Resamples and moves the particles, or those of ``start``, and solves at the same α."""
        start = start or self.sample
        rule, mass = start.cloud.rule, start.state.masses.mass
        # The spread between the masses of the groups is this stage's variance of log Z.
        self.log_normaliser_variance += NUM_GROUPS * float((rule.masks[1:] @ mass).var(ddof=1))
        # In the order of the groups, which `Reweighter.deviations` relies on.
        order = np.argsort(rule.groups, kind="stable")
        chosen = systematic_resample(mass[order], self.num_particles, self.generator.random())
        points = self.hmc.move(
            rule.points[order[chosen]], start.state.dual_variables, self.num_moves
        )
        self._source = start.state
        self._clouds = [self._draws(points)]
        self.sample = self._solve(self._clouds[0], start, _STAGE_PRECISION)

    def pooled(self, num_clouds: int, precision: float, before: Sample | None = None) -> Sample:
        """The solution on this many clouds: more draws from the prior, or moves of the latest."""
        while len(self._clouds) < num_clouds:
            if self._source is None:
                points = self._prior_draws()
            else:
                latest, moves = self._clouds[-1].rule.points, min(self.num_moves, 2)
                points = self.hmc.move(latest, self._source.dual_variables, moves)
            self._clouds.append(self._draws(points, len(self._clouds) * self.num_particles))
        pool = _union(self._clouds[:num_clouds]).reweighted(-math.log(num_clouds))
        return self._solve(pool, before or self.sample, precision)

    def release_pool(self) -> None:
        """Frees the clouds of `pooled`, unless they are from the prior and serve the next α too."""
        if self.has_moved:
            del self._clouds[1:]

    def with_missed_modes(self, sample: Sample, precision: float) -> Sample | None:
        """The solution with draws from the modes that it misses, or ``sample`` itself if none.

        It is None if they are too heavy, or if Newton's method fails.
        """
        reweighter, state = self.reweighter, sample.state
        on_rule = sample.cloud.rule, state.natural_params, state.masses
        law = WeightedParticles(
            reweighter.density, *on_rule, reweighter.embedding, state.dual_variables
        )
        found = draws_from_missed_modes(
            law, reweighter.marginal(sample), self.num_particles, self.generator
        )
        if found is None:
            return sample
        draws, is_replaced = found
        kept = sample.cloud.reweighted(np.where(is_replaced, -np.inf, 0))
        start = reweighter.weigh(_union([kept, reweighter.cloud(draws, sample.size)]), sample)
        log_mass = start.state.masses.log_normaliser - state.masses.log_normaliser
        if not log_mass <= _MAX_MISSED_LOG_MASS:
            return None
        solved = reweighter.solve(start, sample.alpha, precision, near=state.predictions)
        return solved if solved.convergence.solved else None

    def _draws(self, points: Tensor, num_beside: int = 0) -> Cloud:
        """N draws from the source m, weighted by π/(N·m) so that sums over them estimate E_π."""
        cloud = self.reweighter.cloud(Rule.of(points, -math.log(len(points))), num_beside)
        if self._source is None:
            return cloud
        dual = self.reweighter.dual_problem(cloud, 0.0)
        log_partition = dual.density.log_partition(
            dual.features.rmatvec(self._source.dual_variables)
        )
        return cloud.reweighted(self._source.masses.log_normaliser - log_partition)

    def _solve(self, cloud: Cloud, before: Sample, precision: float) -> Sample:
        start, near = self.reweighter.weigh(cloud, before), before.state.predictions
        return self.reweighter.solve(start, before.alpha, precision, near=near)

    def _raise_alpha(self, goal: float) -> None:
        """Solves at the largest α up to the goal that the present particles serve.

        An α that they do not serve is bisected in the logarithm.
        """
        size, current, was_refused = self.num_particles, self.alpha, False
        needed = _MIN_EFFECTIVE_SHARE * min(size, 1.5 * self.sample.effective_sample_size)
        alpha = min(goal, current * math.exp(min(self._log_rise, 50))) if current else goal
        while alpha > max(current * math.exp(_MIN_LOG_RISE), 1e-30 * goal) or alpha == goal:
            trial = self.reweighter.solve(
                self.sample, alpha, _STAGE_PRECISION, min_sample_size=needed / 2
            )
            is_near = trial.convergence.solved and trial.effective_sample_size >= needed
            if is_near and (complete := self.with_missed_modes(trial, _STAGE_PRECISION)):
                # −log(share) is about the square of the distance between the two measures.
                lost = math.log(self.sample.effective_sample_size / trial.effective_sample_size)
                factor = min(math.sqrt(-math.log(_TARGET_SHARE) / max(lost, 1e-3)), 3)
                self._log_rise = factor * math.log(alpha / current) if current else 1.0
                if alpha == goal:
                    self._log_rise = max(self._log_rise, 1.0)
                elif current and was_refused:
                    self._log_rise = min(self._log_rise, 1.5 * math.log(alpha / current))
                self.sample = complete
                return
            if alpha == goal and goal <= current * math.exp(_MIN_LOG_RISE):
                return
            alpha, was_refused = math.sqrt(alpha * current) if current else alpha / 6, True
        # A mode may have grown at the present α, since θ changes with each new sample.
        if current:
            self.sample = self.with_missed_modes(self.sample, _STAGE_PRECISION) or self.sample

    def _prior_draws(self) -> Tensor:
        density = self.reweighter.density
        shape = self.num_particles, density.dimension
        if density.point_prior == Gaussian():
            # JAX's generator takes long to compile.
            return self.generator.standard_normal(shape, np.float32)
        key = random_key_from(self.generator)
        return np.asarray(_sample_prior(density, key, shape), np.float32)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _sample_prior(density: Density, key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    return density.point_prior.sample(key, shape)
