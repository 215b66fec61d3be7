"""A cloud's distances from the Gibbs measure, as a pure JAX function."""

import copy
from collections.abc import Iterable

import jax
import numpy as np

from mfgnn.arguments import choose, random_key
from mfgnn.arrays import Tensor, single_threaded_blas
from mfgnn.diagnostics.distances import (
    BY_SMC,
    MAX_STEIN_POINTS,
    OF_PARTICLES,
    TO_EXACT,
    TO_INDUCED,
    Fit,
    Values,
    fit_of,
    induced_residuals,
    kernel_stein,
    of_residuals,
    points_of,
    reference_of,
    solved_fit,
    to_exact,
    with_solved_dual,
)
from mfgnn.diagnostics.tempering import MAX_STAGES
from mfgnn.errors import InputError
from mfgnn.measure.cloud import ParticleCloud, drawn_params
from mfgnn.measure.density import Density, joint_density, marginal_density
from mfgnn.measure.problem import Problem, check_problem
from mfgnn.model.neuron import template_for
from mfgnn.solvers.solution import GibbsSolution

# Tempering stops early for the untrained clouds of a comparison. They then look nearer.
_UNTRAINED_STAGES = 3


class Observer:
    """A pure JAX function from one cloud to a dict of distances, for ``simulate(observe=...)``.

    `diagnose` describes the distances, and also gives their values at equilibrium. The
    residual and the duality gap are NaN for a cloud whose induced measure cannot be sampled.

    Args:
        problem: The problem that the clouds are trained on.
        exact: The result of ``solve_gibbs(problem)``, if there is one.
        key: The source of the samples and directions, which are the same in every call.
        only: The name of the one distance to measure, or several. By default, all that can be.
    """

    def __init__(
        self,
        problem: Problem,
        exact: GibbsSolution | None = None,
        *,
        key: jax.Array,
        only: str | Iterable[str] | None = None,
    ) -> None:
        check_problem(problem)
        self._names = _chosen_names(only, has_exact=exact is not None)
        reference_key, self._key, self._draw_key, self._noise_key = jax.random.split(
            random_key(key), 4
        )
        self._problem, self._exact = problem, exact
        reference = None if exact is None else reference_of(problem, exact, reference_key)
        self._reference = jax.device_put(reference)

    def __call__(self, cloud: ParticleCloud) -> dict[str, jax.Array]:
        """Measures the distances.

        Args:
            cloud: One cloud, without replicas. It may be traced.

        Returns:
            A scalar for each name.
        """
        check_cloud(self._problem, cloud)
        if cloud.num_replicas is not None:
            raise InputError("An observer takes one cloud: select cloud[r], or use diagnose.")
        with single_threaded_blas():
            return jax.block_until_ready(self._measure(cloud, self._names)[0])

    def __repr__(self) -> str:
        return f"Observer({', '.join(self._names)})"

    def _measure(
        self, cloud: ParticleCloud, names: tuple[str, ...], *, like: ParticleCloud | None = None
    ) -> tuple[Values, jax.Array | None]:
        """The distances, and f̂ − f from each run of sequential Monte Carlo.

        With ``like``, the cloud is an untrained one that is compared with that one.
        """
        problem, key, residuals = self._problem, self._key, None
        fit = (
            fit_of_cloud(problem, cloud)
            if set(TO_INDUCED) & set(names)
            else fit_of(problem, cloud.params)
        )
        values = self._to_exact(cloud, fit.predictions, names)
        if set(BY_SMC) & set(names):
            limits = (MAX_STAGES, True) if like is None else (_UNTRAINED_STAGES, False)
            residuals = induced_residuals(problem, fit, key, *limits)
            mean = of_residuals(problem, fit.predictions, residuals.mean(axis=0, keepdims=True))
            values |= {name: each[0] for name, each in mean.items()}
        if "kernel_stein" in names:
            density = density_for(problem, cloud if like is None else like)
            points = points_of(density, cloud.params, key, MAX_STEIN_POINTS)
            plain = np.ones(len(points), np.float32), np.zeros(fit.predictions.size, np.float32)
            values["kernel_stein"] = kernel_stein(
                problem, density, points, fit.dual_variables, *plain
            )
        return {name: values[name] for name in names}, residuals

    def _to_exact(
        self, cloud: ParticleCloud, predictions: Tensor, names: tuple[str, ...]
    ) -> Values:
        if not (own := tuple(name for name in TO_EXACT if name in names)):
            return {}
        drawn = (
            drawn_params(cloud, self._draw_key) if set(OF_PARTICLES) & set(own) else cloud.params
        )
        return to_exact(self._problem, self._reference, predictions, drawn, self._key, own)


def restricted(observer: Observer, names: Iterable[str]) -> Observer:
    """An observer of some of its distances, which shares its exact samples."""
    narrow = copy.copy(observer)
    narrow._names = tuple(names)
    return narrow


def fit_of_cloud(problem: Problem, cloud: ParticleCloud) -> Fit:
    """With the θ that its output weights were solved for, if they were."""
    fit = fit_of(problem, cloud.params)
    if cloud.output_prior is None:
        return fit
    return with_solved_dual(fit, solved_fit(problem, cloud.params))


def density_for(problem: Problem, cloud: ParticleCloud) -> Density:
    """Under two timescales the output weights follow the hidden ones, and are integrated out."""
    if cloud.output_prior is None:
        return joint_density(template_for(problem.model, problem.schema), problem.prior)
    return marginal_density(problem.model, problem.prior, problem.schema)


def check_cloud(problem: Problem, cloud: ParticleCloud) -> None:
    """Raises an `InputError` unless the distances can be measured on this cloud."""
    if not isinstance(cloud, ParticleCloud):
        raise InputError(f"Expected a cloud of particles, such as run.measure, not {cloud!r}.")
    problem.check_measure(cloud)
    if cloud.num_particles < 2:
        raise InputError("The distances need at least 2 particles. Pool replicas with .pooled().")


def _chosen_names(only: str | Iterable[str] | None, *, has_exact: bool) -> tuple[str, ...]:
    if only is None:
        return (*TO_EXACT, *TO_INDUCED) if has_exact else TO_INDUCED
    asked = [only] if isinstance(only, str) else only
    names = tuple(choose("distance", name, (*TO_EXACT, *TO_INDUCED)) for name in asked)
    if not names:
        raise InputError("only names no distance. Leave it out to get all of them.")
    if not has_exact and (missing := [name for name in names if name in TO_EXACT]):
        raise InputError(f"{missing[0]} needs the exact solution. Pass exact=solve_gibbs(problem).")
    return names
