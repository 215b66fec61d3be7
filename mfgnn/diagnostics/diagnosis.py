"""`diagnose`: each distance of a cloud, beside the value that it has at equilibrium."""

import functools
import math
from collections.abc import Iterable
from typing import TypeAlias

import jax
import numpy as np

from mfgnn.arguments import count
from mfgnn.arrays import Tensor, single_threaded_blas, take, to_host
from mfgnn.compilation import NestableProgram
from mfgnn.diagnostics.distances import (
    BY_SMC,
    MAX_POINTS,
    MAX_STEIN_POINTS,
    OF_PARTICLES,
    TO_EXACT,
    Fit,
    Reference,
    Values,
    fit_of,
    kernel_stein,
    of_errors,
    of_residuals,
    points_of,
    solved_fit,
)
from mfgnn.diagnostics.fluctuations import Fluctuations
from mfgnn.diagnostics.observer import Observer, check_cloud, density_for, fit_of_cloud
from mfgnn.diagnostics.tempering import MAX_STAGES
from mfgnn.diagnostics.verdicts import Diagnosis, Distance, judged
from mfgnn.errors import InputError, warn
from mfgnn.measure.cloud import ParticleCloud, with_output_prior
from mfgnn.measure.problem import Problem
from mfgnn.measure.weighted_points import STANDARD_ERRORS
from mfgnn.model.neuron import Params
from mfgnn.model.priors import in_support
from mfgnn.randomness import numpy_generator
from mfgnn.solvers.solution import GibbsSolution
from mfgnn.status import ConvergenceWarning

_Draws: TypeAlias = dict[str, np.ndarray]

# A standard deviation from this many draws is good to 18%.
NUM_DRAWS = 16
# Noise that needs no exact samples is cheap to draw, and skewed. It gets this many times as many.
_MORE_DRAWS = 4
# If a distance rejects so many untrained clouds, one more passes it 4 times in 100 at worst.
_NUM_UNTRAINED = 8
# Beyond this variance of η·Φ, the induced measure no longer responds linearly to the noise in θ.
_MAX_TILT_VARIANCE = 1.0
# Solved output weights overfit the hidden ones, which hides some of that noise. With 2 particles
# for each effective parameter it was underestimated five times.
_PARTICLES_PER_PARAMETER = 8


@single_threaded_blas()
def diagnose(
    problem: Problem,
    cloud: ParticleCloud,
    exact: GibbsSolution | None = None,
    *,
    key: jax.Array,
    only: str | Iterable[str] | None = None,
    num_draws: int = NUM_DRAWS,
) -> Diagnosis:
    """Measures how far a cloud m of h particles is from the Gibbs measure m*.

    No finite cloud is at distance zero, so each distance comes with its value for h particles at
    equilibrium. These interact, and predict far better than h independent samples from m*.

    With the exact solution:

    - ``prediction_error``: the rms of f_m − f_m* over the training sample.
    - ``kl_lower_bound``: the Donsker–Varadhan bound on KL(m‖m*) for the statistic log(m*/π). It
      needs only f_m, and is exact for the prior.
    - ``objective_gap``: V(m) − V*, with the Kozachenko–Leonenko estimate of the entropy. The value
      at equilibrium includes the bias of that estimate, so subtract it.
    - ``sliced_wasserstein``: the rms over directions of the 2-Wasserstein distance to m*.

    For any neuron, loss and prior, through the induced measure, which equals m only at m*:

        m̂ ∝ π·exp(−α·δR/δm(m, ·))

    - ``fixed_point_residual``: the rms of f_m − f_m̂.
    - ``duality_gap``: V(m̂) − D(∂ℓ/∂f at m). For a convex loss it bounds V(m̂) − V*.
    - ``kernel_stein``: the kernel Stein discrepancy from m to m̂.

    Args:
        problem: The problem that the cloud was trained on.
        cloud: Such as ``run.measure``. The particles of ``run.averaged`` are correlated in time, so
            its distances can stay above their values at equilibrium.
        exact: The result of ``solve_gibbs(problem)``, if there is one.
        key: The source of the samples and directions.
        only: The name of the one distance to measure, or several. By default, all that can be.
        num_draws: How many clouds of exact samples estimate the values at equilibrium. The noise
            that needs no such cloud is drawn four times as often.

    Returns:
        A `Distance` for each name, in a dict that also has their overall ``verdict``.

    Warns:
        ConvergenceWarning: If the residual and the duality gap cannot be computed, because m̂ is
            mostly noise at this width, or too far from the prior to be sampled.

    Examples:
        >>> key = jax.random.key(0)
        >>> problem = mf.Problem(mf.CorePeriphery().sample(key, 16), mf.GCN(), alpha=10.0)
        >>> far = problem.cloud(3 + problem.initial_params(key, 128))
        >>> mf.diagnostics.diagnose(problem, far, key=key, only="kernel_stein").verdict
        'not at equilibrium'

    References:
        Gorham and Mackey, "Measuring sample quality with kernels", ICML 2017.

        Kozachenko and Leonenko, "Sample estimate of the entropy of a random vector", Problems of
        Information Transmission, 1987.

        Nitanda, Wu and Suzuki, "Convex analysis of the mean field Langevin dynamics", AISTATS 2022.
    """
    return diagnose_with(Observer(problem, exact, key=key, only=only), cloud, num_draws)


def diagnose_with(
    observer: Observer, cloud: ParticleCloud, num_draws: int = NUM_DRAWS
) -> Diagnosis:
    """`diagnose` with the distances, and the exact samples, of an observer."""
    problem = observer._problem
    check_cloud(problem, cloud)
    num_draws = count("num_draws", num_draws, least=2)
    if not in_support(problem.prior, cloud.params):
        raise InputError(
            "The cloud has parameters that are not finite, as after a run that diverged, or that "
            f"{problem.prior} rules out."
        )

    replicas = cloud.num_replicas
    clouds = [cloud] if replicas is None else [cloud[index] for index in range(replicas)]
    names, yardstick = observer._names, _Yardstick(observer, clouds[0], num_draws)
    reason = yardstick.why_too_narrow() if set(BY_SMC) & set(names) else ""
    usable = _without_smc(names) if reason else names
    measured = [observer._measure(each, usable) for each in clouds]
    values = _stacked([each for each, _ in measured])
    if any(np.isnan(values[name]).any() for name in usable if name in BY_SMC):
        usable = _without_smc(names)
        reason = (
            f"Sequential Monte Carlo did not reach the induced measure in {MAX_STAGES} stages: it "
            "is far from the prior, or may not exist."
        )
    draws = yardstick.at_equilibrium(usable, measured[0][1])
    untrained = yardstick.untrained(usable)
    results = Diagnosis(dict.fromkeys(names, Distance(math.nan, math.nan, math.nan, False, reason)))
    for name in usable:
        value = float(values[name][0]) if replicas is None else values[name]
        results[name] = judged(value, draws[name], untrained[name])
    if reason:
        missing = " and ".join(name for name in names if name not in usable)
        warn(f"Could not compute {missing}. {reason} Rely on kernel_stein.", ConvergenceWarning)
    return results


class _Yardstick:
    """Draws of an observer's distances for clouds like this one, at equilibrium and untrained."""

    def __init__(self, observer: Observer, cloud: ParticleCloud, num_draws: int) -> None:
        self._observer, self._problem, self._cloud = observer, observer._problem, cloud
        self._sample_key, self._prior_key, key = jax.random.split(observer._noise_key, 3)
        self._generator, self._num_draws = numpy_generator(key), num_draws
        self._density = density_for(self._problem, cloud)

    @functools.cached_property
    def _own_fluctuations(self) -> Fluctuations:
        """Those that the cloud would have if its own law were the Gibbs measure."""
        return self._fluctuations(*self._own_fit)

    def why_too_narrow(self) -> str:
        """Why the noise of the induced measure's predictions is not known, or "" if it is."""
        width, noise = self._cloud.num_particles, self._own_fluctuations
        needed = max(
            width * noise.tilt_variance / _MAX_TILT_VARIANCE,
            noise.num_solved * _PARTICLES_PER_PARAMETER,
        )
        if width >= needed:
            return ""
        return (
            f"On a problem this stiff, the measure that {width:,} particles induce is mostly their "
            f"noise. It would take a width of about {float(f'{needed:.2g}'):,.0f}."
        )

    def at_equilibrium(self, names: tuple[str, ...], residuals: jax.Array | None) -> _Draws:
        """``residuals`` are the cloud's own, from `induced_residuals`."""
        draws = self._to_exact(names) if set(TO_EXACT) & set(names) else {}
        if residuals is not None and set(BY_SMC) & set(names):
            of_smc = self._gaussian_like(np.asarray(residuals)) / len(residuals) ** 0.5
            noise = (self._own_fluctuations.residuals() + of_smc).astype(np.float32)
            draws |= to_host(of_residuals(self._problem, self._own_fit.predictions, noise))
        if "kernel_stein" in names:
            draws["kernel_stein"] = self._kernel_stein()
        return draws

    def untrained(self, names: tuple[str, ...]) -> _Draws:
        """For clouds from the prior."""
        problem, size = self._problem, self._cloud.num_particles
        keys = jax.random.split(self._prior_key, _NUM_UNTRAINED)
        clouds = (problem.cloud(problem.initial_params(key, size)) for key in keys)
        return _stacked([self._observer._measure(x, names, like=self._cloud)[0] for x in clouds])

    @functools.cached_property
    def _own_fit(self) -> Fit:
        return fit_of_cloud(self._problem, self._cloud)

    def _fluctuations(self, params: Params, *at: Tensor) -> Fluctuations:
        problem, density = self._problem, self._density
        points = points_of(density, params, self._observer._key, MAX_POINTS)
        sizes = self._cloud.num_particles, _MORE_DRAWS * self._num_draws
        return Fluctuations(problem, density, points, at[0], at[1], *sizes, self._generator)

    def _to_exact(self, names: tuple[str, ...]) -> _Draws:
        """Interaction sets the noise of the predictions, and hardly that of the parameters."""
        observer = self._observer
        reference, exact = observer._reference, observer._exact
        assert reference is not None and exact is not None
        draws: _Draws = {}
        if set(OF_PARTICLES) & set(names):
            draws = _stacked(
                [observer._to_exact(x, reference.predictions, names) for x in self._samples]
            )
        if set(TO_EXACT) & set(names) != {"sliced_wasserstein"}:
            errors = self._errors(reference)
            # The solver's own error, which it gives for the worst prediction, in the same pattern.
            pattern = self._gaussian_like(errors) / (errors.std(axis=0).max() or 1)
            errors += exact.error / STANDARD_ERRORS * pattern
            of_particles = np.resize(draws.get("objective_gap", 0), len(errors))
            draws |= to_host(_of_each_error(self._problem, reference, errors.astype(np.float32)))
            draws["objective_gap"] = draws["objective_gap"] + of_particles
        return draws

    def _errors(self, reference: Reference) -> np.ndarray:
        """f − f*. Under two timescales its mean is not small beside its noise, so it is sampled."""
        if self._cloud.output_prior is None:
            at = reference.predictions, reference.dual_variables.ravel()
            return self._fluctuations(reference.sample, *at).errors()
        fitted = [fit_of(self._problem, cloud.params).predictions for cloud in self._samples]
        errors = (np.array(fitted, float) - np.asarray(reference.predictions)).reshape(
            len(fitted), -1
        )
        share = self._samples[0].num_particles / self._cloud.num_particles
        return share * errors.mean(axis=0) + share**0.5 * self._gaussian_like(errors)

    @functools.cached_property
    def _samples(self) -> list[ParticleCloud]:
        """Clouds of exact samples, with their output weights solved for if the cloud's are."""
        problem, exact, prior = self._problem, self._observer._exact, self._cloud.output_prior
        assert exact is not None
        size = min(self._cloud.num_particles, MAX_POINTS)
        sample = to_host(exact.measure.sample(self._sample_key, self._num_draws * size))
        parts = [take(sample, slice(i * size, (i + 1) * size)) for i in range(self._num_draws)]
        if prior is not None:
            parts = [solved_fit(problem, params).params for params in parts]
        return [with_output_prior(problem.cloud(params), prior) for params in parts]

    def _kernel_stein(self) -> np.ndarray:
        problem, density, fit = self._problem, self._density, self._own_fit
        points = points_of(density, fit.params, self._observer._key, MAX_STEIN_POINTS)
        signs = np.resize(np.array([1, -1], np.float32), len(points))
        at_cloud = functools.partial(kernel_stein, problem, density, points, fit.dual_variables)
        tilts = self._own_fluctuations.tilts.astype(np.float32)
        return np.array([at_cloud(self._generator.permutation(signs), tilt) for tilt in tilts])

    def _gaussian_like(self, rows: np.ndarray) -> np.ndarray:
        """Centred Gaussian draws with the sample covariance of these rows."""
        weights = self._generator.standard_normal((_MORE_DRAWS * self._num_draws, len(rows)))
        return weights @ (rows - rows.mean(axis=0)) / math.sqrt(len(rows) - 1)


_of_each_error = NestableProgram(jax.vmap(of_errors, (None, None, 0)))


def _stacked(measured: list[Values]) -> _Draws:
    return {name: np.array([each[name] for each in measured], float) for name in measured[0]}


def _without_smc(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in BY_SMC)
