"""Solves a problem again on the points of a measure, for the integrals of measures near it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arrays import Tensor, max_norm, pytree, static, to_host
from mfgnn.compilation import NestableProgram
from mfgnn.embedding.base import Embedding
from mfgnn.linalg.covariance import Covariance
from mfgnn.linalg.features import FeatureMatrix, StoredMatrix, for_outputs
from mfgnn.linalg.leave_one_out import KernelSketch
from mfgnn.measure.density import Density, MarginalDensity
from mfgnn.measure.gibbs import GibbsMeasure, law_of
from mfgnn.measure.problem import Problem
from mfgnn.measure.subspace import project
from mfgnn.measure.weighted_points import NUM_GROUPS, Rule, WeightedParticles, integration_error
from mfgnn.model.networks import GCN
from mfgnn.model.priors import Gaussian
from mfgnn.solvers.lazy import lazy_problem
from mfgnn.solvers.newton import State, host_risk
from mfgnn.solvers.particles.sampler import Reweighter, Sample

# As precise as features in float32 allow.
_PRECISION = 1e-6
# The rank of the lazy limit's covariance, over all outputs. A lower one loosens the bound.
_MAX_RANK = 768


class OwnSolution(NamedTuple):
    """The result of `solve_on_own_points`."""

    reweighter: Reweighter
    sample: Sample
    deviations: Tensor
    """How far the points of each mask move the predictions, to first order."""
    mismatch: float
    """How far a prediction is from the measure's beyond its error, relative to the largest."""

    @property
    def state(self) -> State:
        return self.sample.state

    @property
    def rule(self) -> Rule:
        return self.sample.cloud.rule

    @property
    def density(self) -> Density:
        return self.reweighter.density

    @property
    def features(self) -> FeatureMatrix:
        return self.covariance.features

    @property
    def covariance(self) -> Covariance:
        """Cov(Φ), with features on the device that compiled code can take."""
        (matrix,), masses = self.sample.cloud.matrices, self.state.masses
        # The type of a covariance tells its users how far it is rounded.
        masses = jax.tree.map(lambda each: jnp.asarray(each, jnp.float32), masses)
        return masses.covariance(for_outputs(matrix, self.reweighter.density.num_copies))


class LazySolution(NamedTuple):
    """The same for the lazy limit, whose Gaussian integrals need only one point.

    All its weights β are the outputs of that point, so its ψ is their whole log Z.
    """

    state: State
    rule: Rule
    density: Density
    features: FeatureMatrix
    covariance: KernelSketch
    deviations: Tensor
    mismatch: float
    is_exact: bool
    """Whether the kernel has its full rank."""


def solve_in_closed_form(problem: Problem, measure: GibbsMeasure) -> LazySolution:
    """Solves the lazy limit of the problem again, and compares it with the measure."""
    dual, factor, _ = lazy_problem(problem)
    state, weights = dual.optimum()[0], dual.features.shape[1] * problem.num_outputs
    # Without a bound and under the standard prior, each has the cumulants of N(0, 1).
    density = MarginalDensity.of(GCN(output_bound=None), Gaussian(), 1, 0)
    rule = Rule(np.zeros((1, 0)), np.zeros(1), np.zeros((1 + NUM_GROUPS, 1), bool))
    natural_params = state.natural_params.reshape(1, weights)
    masses = density.point_masses(rule.log_weights, natural_params)
    single = for_outputs(StoredMatrix((dual.factor.T.astype(np.float32),)), problem.num_outputs)
    given = np.ravel(measure.predict(problem.embedding))
    return LazySolution(
        state._replace(natural_params=natural_params, masses=masses),
        rule,
        density,
        _OnePoint(single, state.natural_params.shape),
        KernelSketch.of(dual.factor, np.asarray(problem.counts), problem.num_outputs, _MAX_RANK),
        np.zeros((len(rule.masks), given.size)),
        float(max_norm(state.predictions - given) / state.scale),
        factor.is_exact,
    )


@pytree
class _OnePoint(FeatureMatrix):
    """A matrix whose values at all points and outputs are the outputs of one point."""

    whole: FeatureMatrix
    layout: tuple[int, ...] = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.whole.shape[0], 1

    def matvec(self, weights: Tensor) -> Tensor:
        return self.whole.matvec(weights.reshape(*weights.shape[:-2], *self.layout))

    def rmatvec(self, coefficients: Tensor) -> Tensor:
        return self.whole.rmatvec(coefficients).reshape(*coefficients.shape[:-1], 1, -1)

    def squares(self, weights: Tensor) -> Tensor:
        return self.whole.squares(weights.reshape(self.layout))


def solve_on_own_points(problem: Problem, measure: GibbsMeasure, max_points: int) -> OwnSolution:
    """Solves the problem on at most this many of the measure's points."""
    risk, alpha = host_risk(problem.loss, problem.labels, problem.counts), float(problem.alpha)
    # On the device, which is far quicker for a large rule, and precise enough for a start.
    given = np.asarray(_predict(measure, problem.embedding), float).ravel()
    law, embedding = law_of(measure).thinned(max_points), problem.embedding
    start = -alpha * risk(given)[1]
    if isinstance(law, WeightedParticles):
        if law.basis is not None:
            embedding = project(embedding.require_factors(), law.basis)
        # On a stiff problem, the slopes give θ far less accurately.
        if law.dual_variables.shape == start.shape:
            start = np.asarray(law.dual_variables, float)
    points, log_weights, masks = to_host(law.rule)
    reweighter = Reweighter(law.density, embedding, risk, problem.num_outputs)
    cloud = reweighter.cloud(Rule(points.astype(np.float32), log_weights.astype(float), masks))
    dual = reweighter.dual_problem(cloud, alpha)
    sample = reweighter.solve(Sample(cloud, dual, dual.at(start)), alpha, _PRECISION, near=given)
    deviations = reweighter.deviations(sample)[0]
    mismatch = abs(sample.state.predictions - given) - 2 * integration_error(deviations)
    return OwnSolution(reweighter, sample, deviations, float(mismatch.max() / sample.state.scale))


@NestableProgram
def _predict(measure: GibbsMeasure, embedding: Embedding) -> Tensor:
    return measure.predict(embedding)
