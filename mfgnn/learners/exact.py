"""The exact Gibbs measure as a learner: Newton's method in JAX, on one fixed integration rule."""

import dataclasses
import functools
from typing import ClassVar, Self

import jax

from mfgnn.arguments import count
from mfgnn.arrays import Scalar, static
from mfgnn.errors import InputError
from mfgnn.learners.base import Fit, FitKind, Learner
from mfgnn.measure.density import marginal_density
from mfgnn.measure.problem import Problem, check_host_problem, with_embedding
from mfgnn.measure.rescaled import RescaledMeasure, Scales
from mfgnn.randomness import numpy_generator
from mfgnn.solvers.fixed_rule import FixedRule, solve_on_rule, tune_rule
from mfgnn.solvers.options import checked_tolerance


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Exact(Learner):
    """Solves for the Gibbs measure on one fixed integration rule, under ``jit`` and ``vmap``.

    As in `solve_gibbs`, Newton's method finds the dual variables θ of

        m ∝ π·exp(θ·Φ),    θ_i = −α·(counts_i/n)·∂ℓ/∂f(f_m(X_i), y_i).

    `tune` picks the smallest rule that resolves the problem and several bootstrap resamples of it.
    All fits share that rule, so its error largely cancels in the difference between two of them.
    Each fit estimates its own error, and has converged only if that is within the tolerance and a
    search finds no mass outside the rule. To vmap over α, tune at the largest.

    Args:
        tolerance: The error allowed in each prediction, relative to the largest if that is above 1.
        max_points: A limit on the size of the rule.

    Examples:
        >>> key = jax.random.key(0)
        >>> problem = mf.Problem(mf.CorePeriphery().sample(key, 16), mf.GCN(), alpha=10.0)
        >>> learner = mf.Exact().tune(problem, key)
        >>> fit = lambda alpha: learner.fit(problem.replace(alpha=alpha), key)
        >>> fits = jax.vmap(fit)(jnp.array([1.0, 10.0]))
        >>> fits.converged.tolist(), fits.measure.status
        ([True, True], 'converged')

    References:
        Nitanda, Wu and Suzuki, "Convex analysis of the mean field Langevin dynamics", AISTATS 2022.
    """

    tolerance: float = static(default=1e-3)
    max_points: int = static(default=2**16)
    _fixed: FixedRule | None = None

    float64: ClassVar[bool] = True
    _fit_kind = FitKind.EXACT
    _tunes_on_resamples = True

    def __post_init__(self) -> None:
        vars(self).update(
            tolerance=checked_tolerance(self.tolerance),
            max_points=count("max_points", self.max_points, least=1024),
        )

    def tune(self, problem: Problem, key: jax.Array) -> Self:
        """Chooses the integration rule, on the host.

        Args:
            problem: A problem of the sample size that will be fitted, at the largest α.
            key: The source of the resamples and of the rule's randomisation.

        Returns:
            A copy of the learner with the rule fixed.

        Warns:
            ConvergenceWarning: If no rule of at most ``max_points`` reaches the tolerance.
        """
        check_host_problem(problem)
        fixed = tune_rule(problem, numpy_generator(key), self.tolerance, self.max_points)
        return dataclasses.replace(self, _fixed=fixed)

    def prepare(self, problem: Problem) -> Problem:
        """Compresses the node embeddings, where that is cheaper and keeps the tolerance.

        Args:
            problem: The problem that `tune` saw.

        Returns:
            The problem to give to `fit`. Its counts and α may be replaced first.
        """
        skeleton = self._rule_for(problem).skeleton(problem.embedding, self.tolerance)
        return with_embedding(problem, skeleton)

    def fit(
        self,
        problem: Problem,
        key: jax.Array,
        *,
        input_scale: Scalar | None = None,
        output_scale: Scalar | None = None,
    ) -> Fit:
        """Runs Newton's method from the prior.

        It runs in float64 under ``jax.enable_x64``, which divergences between two close fits need,
        and otherwise in float32. JAX can differentiate the result in α, the counts and both scales,
        by the implicit function theorem.

        Args:
            problem: A problem with the model and prior that `tune` saw. It may be traced.
            key: Not used: the fit is deterministic.
            input_scale: In place of the network's. It may be traced, which that cannot. The rule
                suits scales near the network's or below.
            output_scale: Likewise.

        Returns:
            A `GibbsMeasure`, whose ``status`` names any failure, and whether it converged. With
            a scale, the measure has only ``predict``, ``covariance`` and ``kl_to_prior``.
        """
        fixed = self._rule_for(problem)
        solve = functools.partial(solve_on_rule, fixed, tolerance=self.tolerance)
        if input_scale is None and output_scale is None:
            return Fit(measure := solve(problem), measure.converged)
        scales = Scales.of(fixed.density.model, fixed.density.dimension, input_scale, output_scale)
        measure = solve(with_embedding(problem, scales.embedding(problem.embedding)), scales.output)
        return Fit(RescaledMeasure(measure, scales), measure.converged)

    def __repr__(self) -> str:
        points = f", {self._fixed.rule.log_weights.shape[-1]:,} points" if self._fixed else ""
        return f"Exact(tolerance={self.tolerance:g}{points})"

    def _rule_for(self, problem: Problem) -> FixedRule:
        density = marginal_density(problem.model, problem.prior, problem.schema)
        if self._fixed is None:
            raise InputError("Exact has no rule yet: use learner = Exact().tune(problem, key).")
        if density != self._fixed.density:
            raise InputError(
                "This Exact was tuned for another model, prior or shape of data. Tune it again."
            )
        return self._fixed
