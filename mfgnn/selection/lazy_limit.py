"""The lazy limit of a network, in which fitting and leave-one-out take a fraction of a second.

As γ → ∞ at a fixed stiffness α·γ², the neurons stay at the prior, and the predictions tend to those
of kernel regression with the kernel K = Cov_π(Φ, Φ). With K = U·Uᵀ from one draw at γ = 1,

    f = U·β,    β = argmin R(U·β) + |β|²/(2·α·γ²),    KL(m‖π) = |β|²/(2·γ²).

It runs in NumPy, because each candidate model has other shapes and would be a compilation.

References:
    Chizat, Oyallon and Bach, "On lazy training in differentiable programming", NeurIPS 2019.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.linalg

from mfgnn.embedding.factors import Factors, features, ridge_sum_and_gradient
from mfgnn.errors import InputError
from mfgnn.generalization.linear_response import leave_one_out_shifts
from mfgnn.gibbs.marginal import ExponentialFamily
from mfgnn.gibbs.modes import gradient_ascent
from mfgnn.gibbs.newton import host_risk
from mfgnn.model.losses import Loss
from mfgnn.model.networks import constant_feature
from mfgnn.model.priors import Prior

# Components whose variance, times the curvature of the risk, is below this change no prediction.
_NEGLIGIBLE = 0.01
_MAX_NEWTON_STEPS, _MIN_DECREMENT = 30, 1e-6
# A path raises the stiffness by this factor, until so many fits in a row have not improved.
_PATH_RATIO, _PATIENCE, _MAX_PATH_LENGTH = math.sqrt(10), 2, 24
# The largest condition number of Newton's matrix that the particle solver can handle in float32.
_MAX_CONDITION = 1e10
# Near the lazy limit, the KL and the ratio of log(m/π) to |x|²/2 are at most these.
_MAX_KL, _MAX_TAIL_SHARE = 0.1, 0.1
_NUM_STARTS, _ASCENT_STEPS = 32, 30
_NEURONS_AT_ONCE, _TYPES_AT_ONCE = 256, 2**14


class LazyFit(NamedTuple):
    """The solution at one stiffness."""

    stiffness: float
    """α·γ²."""
    risk: float
    """The leave-one-out risk."""
    predictions: np.ndarray
    """The leave-one-out predictions."""
    num_parameters: float
    """The effective number of parameters."""
    unit_kl: float
    """γ²·KL(m‖π)."""
    unit_dual_variables: np.ndarray
    """γ²·θ."""
    noise: float
    """√N times the standard error of the worst prediction from N neurons, relative to the largest
    prediction if that is above 1."""


class LazyLimit:
    """Kernel regression with the kernel of one network, estimated from ``num_neurons`` draws.

    Args:
        factors: The network on the training graphs, on the host and with γ = 1.
        prior: π.
        loss: ℓ.
        labels: y for each graph.
        num_neurons: The number of draws.
        seed: Candidates that share it share their draws, so that less noise enters a comparison.
    """

    def __init__(
        self,
        factors: Factors,
        prior: Prior,
        loss: Loss,
        labels: np.ndarray,
        num_neurons: int,
        seed: int,
    ) -> None:
        self._risk, self._size = host_risk(loss, labels, np.ones(len(labels))), len(labels)
        self._num_neurons = num_neurons
        pooled = _random_features(factors, prior, num_neurons, seed)
        is_wide = num_neurons >= len(labels)
        gram = pooled @ pooled.T if is_wide else pooled.T @ pooled
        variances, axes = scipy.linalg.eigh(gram, driver="evd", overwrite_a=True)
        # The features were rounded to float32.
        kept = np.flatnonzero(variances > 1e-14 * variances[-1])[::-1]
        self._variances, axes = variances[kept], axes[:, kept]
        self._factor = axes * np.sqrt(self._variances) if is_wide else pooled @ axes
        self._curvature = float(self._risk(np.zeros(len(labels)))[2].max()) or 1 / len(labels)
        self._weights = np.zeros(len(kept))

    def path(self, max_noise: float = math.inf) -> Iterator[LazyFit]:
        """Fits of growing stiffness, from one parameter to past the least leave-one-out risk.

        It ends earlier at the stiffness where the noise reaches ``max_noise``.
        """
        stiffness = 10 ** (math.ceil(-2 * math.log10(self._curvature * self._variances[0])) / 2)
        best, worse, last = math.inf, 0, None
        for _ in range(_MAX_PATH_LENGTH):
            fit = self.fit(stiffness)
            if last is not None and fit.noise > max_noise:
                if last.noise < max_noise and not worse:
                    share = math.log(max_noise / last.noise) / math.log(fit.noise / last.noise)
                    yield self.fit(last.stiffness * _PATH_RATIO**share)._replace(noise=max_noise)
                return
            yield (last := fit)
            # The risk can stay level until the weaker components enter.
            is_early = fit.num_parameters < min(8, len(self._variances) / 2, self._size / 8)
            best, worse = min(best, fit.risk), 0 if fit.risk < best or is_early else worse + 1
            stiffness *= _PATH_RATIO
            is_extreme = stiffness * self._curvature * self._variances[0] > _MAX_CONDITION
            if worse == _PATIENCE or 2 * fit.num_parameters > self._num_neurons or is_extreme:
                return

    def fit(self, stiffness: float) -> LazyFit:
        """Newton's method, from the weights of the previous fit."""
        rank = max(int(np.sum(stiffness * self._curvature * self._variances > _NEGLIGIBLE)), 1)
        factor, weights = np.ascontiguousarray(self._factor[:, :rank]), self._weights[:rank]

        def objective(weights: np.ndarray) -> float:
            return float(self._risk(factor @ weights)[0]) + weights @ weights / (2 * stiffness)

        for _ in range(_MAX_NEWTON_STEPS):
            risk, slopes, curvatures = self._risk(factor @ weights)
            scaled = np.sqrt(np.maximum(curvatures, 0))[:, None] * factor
            hessian = scaled.T @ scaled
            hessian[np.diag_indices(rank)] += 1 / stiffness
            root = np.linalg.cholesky(hessian)
            gradient = slopes @ factor + weights / stiffness
            step = scipy.linalg.cho_solve((root, True), gradient)
            if (decrement := gradient @ step) <= _MIN_DECREMENT * abs(risk):
                break
            start, length = objective(weights), 1.0
            while (
                length > 1e-6
                and not objective(weights - length * step) <= start - length * decrement / 10
            ):
                length /= 2
            weights = weights - length * step
        self._weights[:rank] = weights

        size, whitened = self._size, scipy.linalg.solve_triangular(root, factor.T, lower=True)
        diagonal, on_slopes = np.square(whitened).sum(axis=0) / size, whitened @ slopes @ whitened
        shifts, leverages = leave_one_out_shifts(
            diagonal, on_slopes, size * slopes, size * curvatures, size
        )
        fitted, num_parameters = factor @ weights, float(leverages.sum())
        risk = float(self._risk(fitted + shifts)[0])

        # One neuron with the features h adds M·h·(h·γ²θ) to f, where M = (I + α·γ²·K·diag ℓ'')⁻¹.
        # The two factors are taken as independent. Fitted neurons understate the variance of each.
        damped = scipy.linalg.solve_triangular(root, whitened, lower=True, trans="T") / stiffness
        variances = np.square(damped).sum(axis=0) + np.square(self._factor[:, rank:]).sum(axis=1)
        noise = math.sqrt(variances.max() * (weights @ weights))
        noise /= max(1 - num_parameters / self._num_neurons, 0.1) * max(np.abs(fitted).max(), 1)
        figures = num_parameters, float(weights @ weights / 2), -stiffness * slopes, noise
        return LazyFit(stiffness, risk, fitted + shifts, *figures)


def lazy_output_scale(factors: Factors, prior: Prior, fit: LazyFit, seed: int) -> float:
    """A γ at which the Gibbs measure is near this lazy limit.

    A small KL is not enough. θ is nearly orthogonal to the features of typical neurons, but not to
    those of neurons far in the prior's tail, which then form modes of their own. So γ also keeps
    log(m/π) under a share of |x|²/2 wherever a search looks, for u in latent coordinates x.
    """
    family, types = ExponentialFamily.of(factors.model, prior), factors.types
    coefficients = (fit.unit_dual_variables @ factors.pooling).astype(np.float32)
    offset = constant_feature(factors.model) * fit.unit_dual_variables.sum()
    size = types.shape[1]

    def log_ratio(latent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        hidden = family.to_hidden(latent).astype(np.float32)
        sums, gradient = ridge_sum_and_gradient(factors.model, types, coefficients, hidden)
        sums, squares = (
            (sums + offset + 1e-30)[:, None],
            np.square(latent).sum(1, keepdims=True) + 1,
        )
        slope = gradient * family.jacobian(latent) / sums - latent / squares
        return np.log(np.abs(sums) / np.sqrt(squares))[:, 0], slope

    starts = np.random.default_rng(seed).standard_normal((_NUM_STARTS, size))
    starts *= np.geomspace(1, 16, _NUM_STARTS)[:, None]
    # Steps of the size of a start, and not of 1.
    unit = 2 * math.sqrt(size)
    values = gradient_ascent(lambda at: log_ratio(unit * at), starts / unit, _ASCENT_STEPS)[1]
    variance = float(family.output.cumulants(np.zeros(1))[2][0])
    for_tails = math.exp(values.max()) * math.sqrt(variance / _MAX_TAIL_SHARE)
    return max(for_tails, math.sqrt(fit.unit_kl / _MAX_KL))


def _random_features(factors: Factors, prior: Prior, num_neurons: int, seed: int) -> np.ndarray:
    """H as graphs × neurons, scaled so that H·Hᵀ estimates the kernel."""
    family, types = ExponentialFamily.of(factors.model, prior), factors.types
    _, (mean,), (variance,) = family.output.cumulants(np.zeros(1))
    if abs(mean) > 1e-6 * math.sqrt(variance):
        raise InputError("The lazy limit needs a prior on the output weight that is centred at 0.")
    latent = np.random.default_rng(seed).standard_normal((types.shape[1], num_neurons)).T
    hidden = family.to_hidden(latent).astype(np.float32)
    pooling = factors.pooling.astype(np.float32).tocsc()
    pooled = np.full((pooling.shape[0], num_neurons), constant_feature(factors.model))
    for first in range(0, len(types), _TYPES_AT_ONCE):
        some = slice(first, first + _TYPES_AT_ONCE)
        columns = pooling[:, some]
        for start in range(0, num_neurons, _NEURONS_AT_ONCE):
            tile = slice(start, start + _NEURONS_AT_ONCE)
            pooled[:, tile] += columns @ features(factors.model, types[some], hidden[tile])
    pooled *= math.sqrt(variance / num_neurons)
    return pooled
