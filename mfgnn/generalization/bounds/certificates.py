"""Lower bounds on v·f_i(m⁻ⁱ) by duality, where m⁻ⁱ is the Gibbs measure without example i.

Dual variables are in units of α/n here, so that a measure is m ∝ π·exp((α/n)·θ·Φ). With c the
counts less one copy of example i, take any measure m' with predictions f', any predictions f̃ and
any λ > 0, and let m̃ have θ̃ = −c·ℓ'(f̃) − λ·v·e_i. Then

    λ·(v·f'_i − v·f_i(m⁻ⁱ)) ≤ (n/α)·KL(m'‖m̃) + Σ_j c_j·B(f'_j, f̃_j),

where B is the Bregman divergence of the loss. Only this inequality has to be evaluated accurately.
The points m' and f̃ come from a *local model*, which keeps the loss but takes the predictions as
linear in θ, and a poor model gives only a loose bound.

Each function is written for one example, and compiled for a tile of them. Arrays of predictions are
examples × outputs. Products with the features are in float32, and all else is in float64.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arrays import Scalar, Tensor, pytree, static
from mfgnn.compilation import Program
from mfgnn.embedding.base import expand_outputs, squeeze_outputs, sum_outputs
from mfgnn.linalg import blocks
from mfgnn.linalg.features import FeatureMatrix
from mfgnn.linalg.leave_one_out import LowRankResponse
from mfgnn.measure.density import Density, PointMasses
from mfgnn.model.losses import Loss

# The local model is solved until its residual would add this share to the right-hand side.
_ACCURACY, _MAX_STEPS, _MIN_LENGTH = 0.01, 30, 1e-4
_INVERSE_STEPS = 3
_MAX_EXPONENT, _MIN_EXPONENT = 600.0, 20.0


Result = TypeVar("Result")


class Point(NamedTuple):
    """θ, and the predictions that belong to it."""

    dual_variables: Tensor
    predictions: Tensor


class Primal(NamedTuple):
    """The measure m', integrated on the rule."""

    point: Point
    natural_params: Tensor
    log_partitions: Tensor
    """ψ(s) at each point."""
    mass: Tensor
    first_moments: Tensor
    kl: Tensor
    """To the prior."""


class _Search(NamedTuple):
    """The state of nonlinear conjugate gradients."""

    at: Point
    value: Tensor
    residual: Tensor
    last_residual: Tensor
    direction: Point
    norm: Tensor
    steps: int


class Certificate(NamedTuple):
    lower: Tensor
    """The lower bound on v·f_i(m⁻ⁱ)."""
    deviations: Tensor
    """How far the points of each mask move it, to first order."""
    effective_sample_size: Tensor
    """That of m̃."""


@pytree
class Losses:
    """The loss of every example, and the sample without one copy of an example."""

    labels: Tensor
    counts: Tensor
    loss: Loss = static()

    def counts_without(self, index: Tensor) -> Tensor:
        return jnp.asarray(self.counts).at[index].add(-1)[:, None]

    def values(self, predictions: Tensor) -> Tensor:
        return self.loss(squeeze_outputs(predictions), self.labels)[:, None]

    def slopes(self, predictions: Tensor) -> Tensor:
        return expand_outputs(self.loss.slope(squeeze_outputs(predictions), self.labels))

    def curvatures(self, predictions: Tensor) -> Tensor:
        return blocks.as_blocks(self.loss.curvature(squeeze_outputs(predictions), self.labels))

    def curvature_products(self, predictions: Tensor, vectors: Tensor) -> Tensor:
        at, along = squeeze_outputs(predictions), squeeze_outputs(vectors)
        return expand_outputs(self.loss.curvature_product(at, self.labels, along))


@pytree
class LocalModel:
    """f = f' + K·(θ − θ'), with the K of the full sample."""

    losses: Losses
    matrix: LowRankResponse
    curvatures: Tensor
    """The ℓ'' in that matrix."""
    own_responses: Tensor
    """The block H_ii of the sample without example i, for each i."""
    compliances: Tensor
    """(W + 1/tr K)⁻¹, which prices a residual as `_invert_slopes` will."""

    @classmethod
    def of(cls, losses: Losses, matrix: LowRankResponse) -> "LocalModel":
        weights, diagonal = matrix.weights, matrix.diagonal()
        curvatures = weights / np.maximum(losses.counts, 1)[:, None, None]
        identity = blocks.identity_like(weights)
        gains = blocks.inverse(identity - blocks.compose(diagonal, curvatures))
        matrix = matrix._replace(covariance_trace=max(matrix.covariance_trace, 1e-30))
        compliances = blocks.inverse(weights + identity / matrix.covariance_trace)
        return cls(losses, matrix, curvatures, blocks.compose(gains, diagonal), compliances)

    def newton_step(self, index: Tensor) -> Callable[[Tensor], Point]:
        """The map from a residual to its step, with the curvature of example i taken out."""
        matrix, curvature = self.matrix, self.curvatures[index]
        column = jnp.matmul(matrix.left, matrix.right[index].T).at[index].add(matrix.own[index])
        coupling = curvature + curvature @ self.own_responses[index] @ curvature

        def step(residual: Tensor) -> Point:
            shift = matrix.multiply(residual)
            shift += (column * (coupling @ shift[index])).sum(axis=-1)
            restoring = _by_block(matrix.weights, shift).at[index].add(-curvature @ shift[index])
            return Point(restoring - residual, -shift)

        return step


@pytree
class Integrals:
    """The rule that the measure was solved on, and the solution as a `Primal`."""

    features: FeatureMatrix
    log_weights: Tensor
    masks: Tensor
    deviations: Tensor
    """Of the predictions, as masks × examples × outputs."""
    unit: float
    """α/n."""
    solution: Primal
    density: Density = static()

    def change(self, start: Primal, dual_variables: Tensor) -> Tensor:
        """How far s moves on the way to θ. A small change keeps its relative precision."""
        step = self.unit * (dual_variables - start.point.dual_variables)
        return self.features.rmatvec(step.ravel().astype("float32")).astype(float)


def _for_tiles(function: Callable[..., Result], num_shared: int = 1) -> Callable[..., Result]:
    """Compiles a function, with a leading axis of examples on all but its first arguments."""

    @functools.wraps(function)
    def mapped(*arguments: object) -> Result:
        each = functools.partial(function, *arguments[:num_shared])
        return jax.vmap(each)(*arguments[num_shared:])

    return Program(mapped)


@functools.partial(_for_tiles, num_shared=2)
def integrate(
    integrals: Integrals, losses: Losses, index: Tensor, dual_variables: Tensor
) -> tuple[Primal, Tensor]:
    """The measure at θ, and its objective without the example, less that of the solution."""
    solution = integrals.solution
    natural_params = solution.natural_params + integrals.change(solution, dual_variables)
    cumulants = integrals.density.cumulants(natural_params)
    masses = PointMasses.of(integrals.log_weights, natural_params, cumulants)
    moments = masses.first_moments
    shift = integrals.features.matvec((moments - solution.first_moments).astype("float32"))
    point = Point(dual_variables, solution.point.predictions + shift.reshape(dual_variables.shape))
    log_partitions = sum_outputs(cumulants[0])
    primal = Primal(point, natural_params, log_partitions, masses.mass, moments, masses.kl)
    rises = losses.values(point.predictions) - losses.values(solution.point.predictions)
    risk = (losses.counts_without(index) * rises).sum()
    return primal, risk + (masses.kl - solution.kl) / integrals.unit


@_for_tiles
def minimise(model: LocalModel, index: Tensor, start: Point, tilt: Tensor) -> tuple[Point, Tensor]:
    """Minimises Σ_j c_j·ℓ(f_j) + (n/α)·KL + tilt·f_i in the local model around ``start``.

    It takes one step of Newton's method, and then nonlinear conjugate gradients (Polak–Ribière).

    Returns:
        The minimiser, and the decrease in the objective.
    """
    losses, counts = model.losses, model.losses.counts_without(index)
    step_for, initial = model.newton_step(index), losses.values(start.predictions)

    def residual_at(at: Point) -> Tensor:
        return (at.dual_variables + counts * losses.slopes(at.predictions)).at[index].add(tilt)

    def objective(at: Point) -> jax.Array:
        shift, mean = at.predictions - start.predictions, (at[0] + start[0]) / 2
        risk = jnp.sum(counts * (losses.values(at.predictions) - initial))
        return risk + (mean * shift).sum() + tilt @ shift[index]

    def line_search(
        at: Point, direction: Point, value: Tensor, slope: Tensor
    ) -> tuple[Point, Tensor]:
        along = direction.predictions
        curved = counts * losses.curvature_products(at.predictions, along)
        newton = -slope / jnp.maximum(((curved + direction.dual_variables) * along).sum(), 1e-300)

        def attempt(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            return carry[0] / 2, objective(_along(at, direction, newton * carry[0] / 2))

        def is_too_long(carry: tuple[jax.Array, jax.Array]) -> Tensor:
            return ~(carry[1] <= value + 0.1 * carry[0] * newton * slope) & (carry[0] > _MIN_LENGTH)

        length, new = jax.lax.while_loop(
            is_too_long, attempt, (jnp.full((), 2.0), jnp.full((), jnp.inf))
        )
        return _along(at, direction, newton * length), new

    def iterate(carry: _Search) -> _Search:
        at, value, residual, before, direction, norm, steps = carry
        step = step_for(residual)
        ratio = jnp.maximum(((before - residual) * step.predictions).sum() / norm, 0)
        is_descent = (residual * _along(step, direction, ratio).predictions).sum() < 0
        direction = _along(step, direction, jnp.where(is_descent, ratio, 0))
        at, value = line_search(at, direction, value, (residual * direction.predictions).sum())
        norm = -(residual * step.predictions).sum() + 1e-300
        return _Search(at, value, residual_at(at), residual, direction, norm, steps + 1)

    def is_unfinished(carry: _Search) -> Tensor:
        _, value, residual, *_, steps = carry
        cost = (residual * _by_block(model.compliances, residual)).sum() / 2
        return (cost > _ACCURACY * -value) & (steps < _MAX_STEPS)

    # A whole first step leaves no residual where the count is zero, and the later ones add none.
    first = _along(start, step_for(residual_at(start)), 1.0)
    residual, still = residual_at(first), jax.tree.map(jnp.zeros_like, first)
    carry = _Search(first, objective(first), residual, residual, still, jnp.ones(()), 0)
    found, value, *_ = jax.lax.while_loop(is_unfinished, iterate, carry)
    return found, -value


@functools.partial(_for_tiles, num_shared=2)
def certify(
    integrals: Integrals,
    model: LocalModel,
    index: Tensor,
    primal: Primal,
    near: Point,
    tilt: Tensor,
) -> Certificate:
    """The inequality of this module, for tilt = λ·v. The result is λ times the lower bound.

    ``near`` is about the minimiser with that tilt.
    """
    losses, counts, own = model.losses, model.losses.counts_without(index), primal.point.predictions
    predictions = _invert_slopes(
        model, counts, near._replace(dual_variables=jnp.asarray(near[0]).at[index].add(tilt))
    )
    slopes = losses.slopes(predictions)
    change = integrals.change(primal, (-counts * slopes).at[index].add(-tilt))
    log_ratios = integrals.density.log_partition(primal.natural_params + change)
    log_ratios -= primal.log_partitions
    # In this form a KL far below the rounding error of log Z is still accurate. The limits
    # prevent an overflow and a sum of −1, and can only raise it.
    offset = jnp.maximum(log_ratios.max() - _MAX_EXPONENT, 0)
    gains = primal.mass * jnp.expm1(jnp.maximum(log_ratios - offset, -_MIN_EXPONENT))
    kl = offset + jnp.log1p(gains.sum()) - (primal.first_moments * change).sum()
    moved = (gains - gains.sum() * primal.mass) / (1 + gains.sum())
    rise = (counts * (losses.values(own) - losses.values(predictions))).sum()
    bregman = rise - (counts * slopes * (own - predictions)).sum()

    # At fixed θ̃ the dual value moves with log Z. The primal moves with the solution itself.
    residual = primal.point.dual_variables + counts * losses.slopes(own)
    deviations = -integrals.masks @ moved / integrals.unit
    deviations -= jnp.tensordot(integrals.deviations, residual)
    lower = tilt @ own[index] - kl / integrals.unit - bregman
    return Certificate(lower, deviations, 1 / jnp.square(primal.mass + moved).sum())


def _invert_slopes(model: LocalModel, counts: Tensor, near: Point) -> Tensor:
    """Predictions at which −c·ℓ' is θ. On a stiff problem, K would amplify any mismatch.

    Each example takes Newton steps of its own. A small ridge keeps them finite where θ is outside
    the range of the slope, or the loss is flat.
    """
    losses, ridge = model.losses, 1 / model.matrix.covariance_trace

    def residual_at(at: Tensor) -> Tensor:
        return near.dual_variables + counts * losses.slopes(at) + ridge * (at - near.predictions)

    def step(_: int, carry: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        at, residual, length = carry
        curvatures = counts[..., None] * losses.curvatures(at)
        inverse = blocks.inverse(curvatures + ridge * blocks.identity_like(curvatures))
        trial = at - length * _by_block(inverse, residual)
        new = residual_at(trial)
        is_better = (new**2 - residual**2).sum(axis=1, keepdims=True) < 0
        kept = jnp.where(is_better, trial, at), jnp.where(is_better, new, residual)
        return *kept, jnp.where(is_better, 1, length / 4)

    start = near.predictions, residual_at(near.predictions), jnp.ones_like(counts)
    return jax.lax.fori_loop(0, _INVERSE_STEPS, step, start)[0]


def _along(start: Point, direction: Point, length: Scalar) -> Point:
    return jax.tree.map(lambda at, step: at + length * step, start, direction)


def _by_block(matrices: Tensor, vectors: Tensor) -> jax.Array:
    return jnp.sum(matrices * vectors[:, None], axis=-1)
