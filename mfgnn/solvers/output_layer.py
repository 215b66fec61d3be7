"""The best output weights for given hidden weights, in compiled code and in float32.

For the hidden weights u_1 … u_h it solves

    θ = −α·w·ℓ'(f),    f = (1/h)·Σ_p ψ'(s_p)·H(u_p),    s_p = θ·H(u_p),

where ψ'(s) is the mean of the output weight given u (output_weight.py). That is the problem of
newton.py on points of fixed, equal mass. Dynamics solves it at every step, so each solve starts
from the last one's result and keeps its preconditioner.

Errors are changes δf of the predictions, measured by δfᵀ·D·δf with D = α·w·ℓ''.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arrays import Tensor, max_norm, only_if
from mfgnn.embedding.base import Embedding, expand_outputs, squeeze_outputs
from mfgnn.embedding.hidden_layer import hidden_features
from mfgnn.errors import InputError
from mfgnn.linalg import blocks
from mfgnn.linalg.features import FeatureMatrix, for_outputs
from mfgnn.linalg.response import Preconditioner, Product, probe_predictions, varying_directions
from mfgnn.measure.density import PointMasses
from mfgnn.measure.output_weight import OutputWeights
from mfgnn.measure.target import Target
from mfgnn.model.priors import Gaussian, Uniform
from mfgnn.solvers.newton import (
    DualProblem,
    State,
    quadratic_risk,
    risk_and_derivatives,
    risk_rounding,
)

# The error allowed in the predictions: a share of their change since the last solve, or a smaller
# one of their scale. A solve that ends over `_FAILURE` times further off has failed.
_ACCURACY, PRECISION, _FAILURE = 0.02, 3e-5, 10
_MAX_NEWTON_STEPS, _MAX_CG_STEPS = 60, 48
# The least curvature in a step, as a share of the largest. It bounds a step where the loss is flat.
_MIN_CURVATURE = 1e-4
# Limits on the preconditioner's rank, on that times the outputs, and on that times the examples.
_MAX_RANK, _MAX_ORDER, _MAX_ENTRIES = 256, 2048, 2**26
# It is renewed once this share of the curvature has moved to other examples, or after this many
# steps of conjugate gradients for each of its columns, which cost several times as much as it does.
_MAX_DRIFT, _STEPS_PER_COLUMN = 0.4, 2
# A schedule may start from α = 0, and the objective divides by α.
_MIN_ALPHA = 1e-15


class WarmStart(NamedTuple):
    """What one solve passes to the next."""

    dual_variables: Tensor
    """θ."""
    predictions: Tensor
    change: Tensor
    """The size of their latest change."""
    varying: Tensor
    """The `varying_directions` of the risk."""
    preconditioner: Preconditioner
    steps_left: Tensor
    """The steps of conjugate gradients until it is renewed."""


def preconditioner_rank(embedding: Embedding, num_particles: int, num_outputs: int) -> int:
    """The size of the smallest space: of the examples, the particles, or the types and intercept.

    The preconditioner is then exact. Beyond a limit it is not, and solves take more iterations.
    """
    size = embedding.num_examples
    limit = max(min(_MAX_RANK, _MAX_ORDER // num_outputs, _MAX_ENTRIES // size), 1)
    return min(size, num_particles, embedding.cost + 1, limit)


def cold_start(target: Target, num_particles: int, num_outputs: int) -> WarmStart:
    """θ = 0, and a preconditioner that is due for renewal. It compiles nothing."""
    size = target.embedding.num_examples
    rank = preconditioner_rank(target.embedding, num_particles, num_outputs)
    order = rank * num_outputs if num_outputs > 1 else 0
    zeros = functools.partial(np.zeros, dtype=np.float32)
    basis = np.random.default_rng(0).standard_normal((size + rank, rank), np.float32)
    flat, matrices = zeros(size * num_outputs), zeros((size, num_outputs, num_outputs))
    preconditioner = Preconditioner(matrices, basis, zeros((order, order)))
    return WarmStart(flat, flat, zeros(()), matrices, preconditioner, np.zeros((), np.int32))


class _Iterate(NamedTuple):
    state: State
    warm: WarmStart
    is_near: Tensor
    """Whether the steps have turned from the loss's expansion to the loss itself."""
    excess: Tensor
    """The error, in multiples of the allowed one."""
    is_stuck: Tensor
    steps: Tensor


@dataclasses.dataclass(frozen=True)
class OutputLayer(DualProblem):
    """The problem for one cloud."""

    shared: FeatureMatrix
    """H, of which ``features`` has a copy for each output."""
    law: OutputWeights

    @classmethod
    def of(cls, target: Target, hidden: Tensor, num_outputs: int) -> "OutputLayer":
        model, prior = target.embedding.head, target.prior
        if model is None or not isinstance(prior, Gaussian | Uniform):
            raise InputError("Solving for output weights needs some, and a built-in prior.")
        shared, law = hidden_features(target.embedding, hidden), OutputWeights(model, prior)
        risk = functools.partial(risk_and_derivatives, target.loss, target.labels, target.weights)
        alpha = jnp.maximum(target.alpha, _MIN_ALPHA).astype(jnp.float32)
        return cls(for_outputs(shared, num_outputs), risk, alpha, shared, law)

    def point_masses(self, natural_params: Tensor) -> PointMasses:
        log_partition, mean, variance = self._cumulants(natural_params)
        mass = 1 / len(mean)
        kl = mass * (mean * natural_params - log_partition).sum()
        moments = mass * mean, mass * (variance + mean**2)
        return PointMasses(jnp.full(len(mean), mass), *moments, mass * log_partition.sum(), kl)

    def covariance(self, state: State) -> Product:
        """The masses are fixed, so only the variance of a given u counts."""
        variances = self._cumulants(state.natural_params)[2] / self.shared.shape[1]
        return lambda vector: self.features.matvec(variances * self.features.rmatvec(vector))

    def output_weights(self, state: State) -> Tensor:
        """b for each particle and output, such that the cloud predicts as the state does."""
        return self.law.raw(expand_outputs(self._cumulants(state.natural_params)[1]))

    def linear_response(self, start: WarmStart) -> State:
        """The state after one step with the kept preconditioner. It is smooth in the cloud."""
        state = self.at(start.dual_variables)
        change = start.preconditioner.gain(start.predictions - state.predictions)
        natural_params = state.natural_params + self.features.rmatvec(change)
        return self.at(state.dual_variables + change, natural_params)

    def track(self, start: WarmStart, *, exactly: bool = False) -> tuple[State, WarmStart, Tensor]:
        """The optimum, the next warm start, and whether the optimum was reached.

        Once the particles have moved, the old θ predicts far off, where the loss says little about
        its minimum. So the first steps minimise its expansion around the old predictions.
        """

        def unfinished(at: _Iterate) -> Tensor:
            return (at.excess > 1) & ~at.is_stuck & (at.steps < _MAX_NEWTON_STEPS)

        no, state = jnp.asarray(False), self.at(start.dual_variables)
        first = _Iterate(state, start, no, jnp.float32(jnp.inf), no, jnp.int32(0))
        step = functools.partial(self._newton_step, accuracy=0 if exactly else _ACCURACY)
        last = jax.lax.while_loop(unfinished, step, first)
        dual_variables, predictions = last.state.dual_variables, last.state.predictions
        warm = last.warm._replace(dual_variables=dual_variables, predictions=predictions)
        return last.state, warm, last.excess <= _FAILURE

    def _newton_step(self, at: _Iterate, accuracy: float) -> _Iterate:
        old = at.warm.predictions
        around = jnp.where(at.is_near, at.state.predictions, old)
        value, slopes, curvatures = self.risk(around)
        # The slopes give a scale where the loss is linear at every example.
        largest = jnp.maximum(curvatures.max(), max_norm(slopes) / max_norm(around).clip(1))
        floor = _MIN_CURVATURE * largest + 1e-20
        warm = self._refreshed(at.warm, at.state, curvatures, floor)
        curvatures += floor * warm.varying
        expansion = quadratic_risk(around, value, slopes, curvatures)

        def risk(predictions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            expanded, slopes, curvatures = expansion(predictions)
            return jnp.where(at.is_near, self.risk(predictions)[0], expanded), slopes, curvatures

        constant = blocks.identity_like(curvatures) - warm.varying
        inverse = blocks.inverse(curvatures + largest * constant) / self.alpha
        size = functools.partial(blocks.norm, self.alpha * curvatures)
        dual_size = functools.partial(blocks.norm, inverse)
        precision = PRECISION * (size(around) + dual_size(self.alpha * slopes))

        model = dataclasses.replace(self, risk=risk)
        state = model._with_risk(at.state)
        goal = jnp.maximum(accuracy * warm.change, precision)
        system = self.covariance(state), inverse, model.residual(state)
        direction, steps = warm.preconditioner.newton_step(
            *system, lambda error: size(error) > goal / 2, _MAX_CG_STEPS
        )
        state, length = model._line_search(state, direction, 0.0, risk_rounding(state))

        change = size(state.predictions - old)
        is_near = at.is_near | (dual_size(model.residual(state)) <= change / 4) | (length == 0)
        state = self._with_risk(state)
        excess = dual_size(self.residual(state)) / jnp.maximum(accuracy * change, precision)
        # A full step that does not lower a small error has met the limit of float32.
        is_rounding = (length == 1) & (at.excess < excess) & (excess < _FAILURE)
        is_exact = steps < _MAX_CG_STEPS
        is_stuck = at.is_near & is_exact & ((length == 0) | is_rounding)
        warm = warm._replace(change=change, steps_left=is_exact * (warm.steps_left - steps))
        return _Iterate(state, warm, is_near, excess, is_stuck, at.steps + 1)

    def _refreshed(
        self, warm: WarmStart, state: State, curvatures: Tensor, floor: Tensor
    ) -> WarmStart:
        """With a new preconditioner if one is due: by subspace iteration from the old basis."""
        (size, num_outputs), kept = curvatures.shape[:2], warm.preconditioner

        def renewed() -> WarmStart:
            probes = probe_predictions(num_outputs).astype(np.float32)
            slopes = jax.vmap(lambda probe: self.risk(jnp.tile(probe, size))[1])(probes)
            varying = varying_directions(slopes.reshape(len(probes), size, -1))
            root = blocks.square_root(self.alpha * (curvatures + floor * varying))
            root = blocks.compose(varying, blocks.compose(root, varying))

            variances = expand_outputs(self._cumulants(state.natural_params)[2]).mean(axis=1)
            deviations = jnp.sqrt(variances / len(variances))
            directions = blocks.traces(root) * kept.basis[:size].T
            leading = jnp.linalg.qr((deviations * self.shared.rmatvec(directions)).T)[0]
            factor = self.shared.matvec(deviations * leading.T).T
            preconditioner = Preconditioner.of(factor, root)
            steps = jnp.int32(_STEPS_PER_COLUMN * factor.shape[1])
            return warm._replace(varying=varying, preconditioner=preconditioner, steps_left=steps)

        present = self.alpha * (curvatures + floor * warm.varying)
        drift = abs(blocks.compose(kept.root, kept.root) - present).sum() / abs(present).sum()
        return only_if((warm.steps_left <= 0) | (drift > _MAX_DRIFT), renewed, warm)

    def _cumulants(self, natural_params: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(squeeze_outputs, self.law.cumulants(expand_outputs(natural_params))))

    def _objective_size(self, state: State) -> Tensor:
        return jnp.abs(state.risk) + jnp.abs(state.masses.log_normaliser) / self.alpha
