"""How predictions respond to a change in the slopes of the loss: the matrix (I + K·D)⁻¹.

K is the covariance of a neuron's output between examples. D = S² is α times the curvature of the
risk, and has a block for each example (blocks.py). Newton's method, the solvers' errors, the start
of a run at equilibrium, the linear response and the leave-one-out bound all ask about this matrix.

`Response` applies it by conjugate gradients, from products with K. A compiled loop keeps a
`Preconditioner` over many solves in which K and D change a little. Leaving out an example needs its
diagonal too, which leave_one_out.py takes from a factor of K.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy.linalg

from mfgnn.arrays import Scalar, Tensor, matmul, max_norm, namespace, while_loop
from mfgnn.linalg import blocks

Product: TypeAlias = Callable[[Tensor], Tensor]
"""Multiplies a matrix with each vector along the last axis."""

# Where S is inverted, it takes no curvature below this share of the largest.
_MIN_CURVATURE = 1e-3
# A value within this many rounding errors of zero is taken to be zero.
ROUNDING_ERRORS = 32
# Keeps a Gram matrix of about unit norm positive definite in float32.
_JITTER = 1e-5


class Response:
    """Solves systems in the symmetric matrix M = I + S·K·S, in NumPy or JAX.

    Args:
        covariance: Products with K.
        curvatures: D.
        sketch: A factor U with U·Uᵀ ≈ K, for a preconditioner on the host.
        varying: For each example, the projector onto the directions in which the risk ever
            changes. S is inverted on those, so that no result is a small difference of large
            terms. Products in float32 then suffice where M has eigenvalues of 10⁹.
    """

    def __init__(
        self,
        covariance: Product,
        curvatures: Tensor,
        sketch: np.ndarray | None = None,
        varying: np.ndarray | None = None,
    ) -> None:
        self.covariance, self._varying = covariance, varying
        if varying is None:
            self._root = blocks.square_root(curvatures)
        else:
            floor = _MIN_CURVATURE * curvatures.max() + 1e-30
            root = blocks.map_eigenvalues(lambda values: values.clip(floor) ** 0.5, curvatures)
            self._root = blocks.compose(varying, root)
            self._inverse_root = blocks.compose(varying, blocks.inverse(root))
        self._woodbury = None if sketch is None else Woodbury(sketch, self._root)

    @property
    def num_parameters(self) -> float:
        """The effective number of parameters, tr (I − M⁻¹), by the sketch."""
        return self._woodbury.num_parameters if self._woodbury else math.nan

    def gain(self, shifts: Tensor, accuracy: Scalar, max_steps: int = 200) -> Tensor:
        """(I + D·K)⁻¹·D·shifts: how far θ falls in answer to shifts of the predictions."""
        return self._scaled(self._solve(self._scaled(shifts), accuracy, max_steps))

    def damped(self, shifts: Tensor, accuracy: Scalar) -> Tensor:
        """(I + K·D)⁻¹·shifts: what is left of those shifts once θ has adapted."""
        if self._varying is None:
            return shifts - self.covariance(self.gain(shifts, accuracy))
        solution = self._solve(self._scaled(shifts), accuracy)
        damped = blocks.multiply(self._inverse_root, solution)
        if not (constant := blocks.identity_like(self._varying) - self._varying).any():
            return damped
        return damped + blocks.multiply(constant, shifts - self.covariance(self._scaled(solution)))

    def step(self, residual: Tensor, accuracy: Scalar, shift: Tensor | None = None) -> Tensor:
        """Newton's step −(I + D·K)⁻¹·residual. Pass K·residual as ``shift`` if it is known."""
        if self._varying is not None:
            right = blocks.multiply(self._inverse_root, residual)
            return -self._scaled(self._solve(right, accuracy))
        shift = self.covariance(residual) if shift is None else shift
        # On a stiff problem the step is a small difference of two large terms.
        ratio = max_norm(residual) / (max_norm(self._scaled(self._scaled(shift))) + 1e-30)
        return self.gain(shift, accuracy * ratio.clip(None, 1)) - residual

    def _scaled(self, vectors: Tensor) -> Tensor:
        return blocks.multiply(self._root, vectors)

    def _solve(self, right: Tensor, accuracy: Scalar, max_steps: int = 200) -> Tensor:
        def matrix(vectors: Tensor) -> Tensor:
            return vectors + self._scaled(self.covariance(self._scaled(vectors)))

        precondition = self._woodbury.solve if self._woodbury else lambda x: x
        goal = accuracy**2 * _dot(right, right).max()

        def is_large(residual: Tensor) -> Tensor:
            return _dot(residual, residual).max() > goal

        return conjugate_gradients(matrix, right, is_large, precondition, max_steps)[0]


class Preconditioner(NamedTuple):
    """`Response.gain`, (D⁻¹ + K)⁻¹, for K = U·Uᵀ ⊗ I in JAX. Float32 suffices up to ‖D·K‖ = 10¹².

    With F = S·U, (I + F·Fᵀ)⁻¹ is the top left block of the projector onto the complement of the
    columns of [F; I]. Unlike Woodbury's formula, projecting twice squares the rounding error.
    """

    root: Tensor
    """S, as examples × outputs × outputs."""
    basis: Tensor
    """Orthonormal columns that span [s·U; I], where s is the rms of each block of S."""
    inverse_root: Tensor
    """For several outputs, the inverse Cholesky factor that makes those columns span [F; I]."""

    @classmethod
    def of(cls, factor: Tensor, root: Tensor) -> "Preconditioner":
        rank, num_outputs = factor.shape[1], root.shape[1]
        stacked = jnp.concatenate(
            [_block_rms(root)[:, 0] * factor, jnp.eye(rank, dtype=root.dtype)]
        )
        partial = cls(root, jnp.linalg.qr(stacked)[0], jnp.zeros((0, 0), root.dtype))
        if num_outputs == 1:
            return partial
        basis, shapes = partial.basis, partial._shapes()
        weights = blocks.compose(shapes, shapes).reshape(len(basis), -1).T
        gram = jax.lax.map(lambda each: matmul(basis.T * each, basis), weights)
        gram = gram.reshape(num_outputs, num_outputs, rank, rank).transpose(2, 0, 3, 1)
        identity = jnp.eye(rank * num_outputs, dtype=root.dtype)
        lower = jnp.linalg.cholesky(gram.reshape(identity.shape) + _JITTER * identity)
        return cls(root, basis, jax.scipy.linalg.solve_triangular(lower, identity, lower=True))

    def gain(self, shifts: Tensor) -> Tensor:
        """The product with a flat vector."""
        (size, num_outputs), shapes = self.root.shape[:2], self._shapes()

        def scaled(rows: Tensor) -> Tensor:
            return blocks.multiply(shapes, rows.ravel()).reshape(rows.shape)

        rows = blocks.multiply(self.root, shifts).reshape(size, num_outputs)
        rows = jnp.pad(rows, ((0, self.basis.shape[1]), (0, 0)))
        for _ in range(2):
            weights = matmul(scaled(rows).T, self.basis).T
            if num_outputs > 1:
                whitened = matmul(self.inverse_root, weights.ravel())
                weights = matmul(whitened, self.inverse_root).reshape(weights.shape)
            rows -= scaled(matmul(self.basis, weights))
        return blocks.multiply(self.root, rows[:size].ravel())

    def newton_step(
        self,
        covariance: Product,
        inverse_curvatures: Tensor,
        residual: Tensor,
        is_large: Product,
        max_steps: int,
    ) -> tuple[Tensor, Tensor]:
        """`Response.step` for the present K and D⁻¹, and the steps of conjugate gradients it took.

        They go on while ``is_large`` holds for their residual, which is an error in f.
        """

        def matrix(vector: Tensor) -> Tensor:
            return blocks.multiply(inverse_curvatures, vector) + covariance(vector)

        right = -blocks.multiply(inverse_curvatures, residual)
        step, count = conjugate_gradients(matrix, right, is_large, self.gain, max_steps)
        return jnp.where(jnp.isfinite(step).all(), step, 0), count

    def _shapes(self) -> Tensor:
        """S/s, and then a unit block for each further row of the basis."""
        rank, num_outputs = self.basis.shape[1], self.root.shape[1]
        if num_outputs == 1:
            return np.ones((1, 1, 1), self.root.dtype)
        units = jnp.broadcast_to(blocks.identity_like(self.root), (rank, num_outputs, num_outputs))
        return jnp.concatenate([self.root / (_block_rms(self.root) + 1e-30), units])


def _block_rms(root: Tensor) -> Tensor:
    return ((root**2).sum(axis=(1, 2), keepdims=True) / root.shape[1]) ** 0.5


def probe_predictions(num_outputs: int) -> np.ndarray:
    """Zero, and then points at which to sample a loss for `varying_directions`."""
    scales = np.geomspace(0.1, 100, 4 * num_outputs + 12)
    points = scales[:, None] * np.random.default_rng(0).standard_normal((len(scales), num_outputs))
    return np.vstack([np.zeros(num_outputs), points])


def varying_directions(slopes: Tensor) -> Tensor:
    """For each example, the projector onto the directions of f in which the risk ever changes.

    It leaves out a count of zero, a missing target, and the common shift of a softmax. There θ
    stays zero, and a floor on the curvature would tie f to its first value.

    Args:
        slopes: Those of the risk at `probe_predictions`, as probes × examples × outputs.
    """
    numpy = namespace(slopes)
    norms = numpy.linalg.norm(slopes, axis=2, keepdims=True)
    with np.errstate(invalid="ignore"):
        scaled = numpy.nan_to_num(slopes / numpy.maximum(norms, norms[0])).transpose(1, 2, 0)
    noise = ROUNDING_ERRORS * len(slopes) * numpy.finfo(slopes.dtype).eps
    spread = matmul(scaled, scaled.mT)
    return blocks.map_eigenvalues(lambda values: (values > noise).astype(values.dtype), spread)


class Woodbury:
    """(I + F·Fᵀ)⁻¹ for F = S·U on the host, from the smaller of F·Fᵀ and Fᵀ·F.

    If U has one row for each example and there are several outputs, they share it: K = U·Uᵀ ⊗ I.
    ``by_columns`` takes Fᵀ·F in any case.

    Attributes:
        inverse_root: The inverse of the Cholesky factor of I plus that smaller matrix. The rows of
            Fᵀ·F are ordered by output.
        num_parameters: The effective number of parameters, tr F·Fᵀ·(I + F·Fᵀ)⁻¹.
    """

    def __init__(self, factor: np.ndarray, root: Tensor, *, by_columns: bool = False) -> None:
        self._factor, self._root = factor, np.asarray(root)
        self._copies = root.shape[0] * root.shape[1] // len(factor)
        self._is_wide = factor.shape[1] > len(factor) and not by_columns
        gram = self._gram()
        # The second term keeps the matrix positive definite in spite of rounding.
        gram[np.diag_indices_from(gram)] += 1 + 1e-14 * gram.trace()
        self.inverse_root = scipy.linalg.lapack.dtrtri(np.linalg.cholesky(gram), lower=True)[0]
        self.num_parameters = float(len(gram) - np.square(self.inverse_root).sum())

    def solve(self, vectors: Tensor) -> Tensor:
        """The product with each vector along the last axis."""
        inverse_root, factor = self.inverse_root, self._factor
        if self._is_wide:
            return vectors @ inverse_root.T @ inverse_root
        rows = blocks.multiply(self._root, vectors).reshape(-1, len(factor), self._copies).mT
        weights = (rows.reshape(-1, len(factor)) @ factor).reshape(len(rows), -1)
        weights = (weights @ inverse_root.T @ inverse_root).reshape(-1, factor.shape[1])
        fitted = (weights @ factor.T).reshape(rows.shape).mT.reshape(vectors.shape)
        return vectors - blocks.multiply(self._root, fitted)

    def _gram(self) -> np.ndarray:
        root, factor, copies = self._root, self._factor, self._copies
        if copies == 1:
            scaled = np.asarray(blocks.multiply(root, factor.T))
            return scaled.T @ scaled if self._is_wide else scaled @ scaled.T
        if self._is_wide:
            rows = root.reshape(-1, copies)
            return rows @ rows.T * np.repeat(np.repeat(factor @ factor.T, copies, 0), copies, 1)
        curvatures, size = root @ root, factor.shape[1]
        gram = np.zeros((copies, size, copies, size))
        for row in range(copies):
            scaled = np.sqrt(curvatures[:, row, row, None].clip(0)) * factor
            gram[row, :, row] = scaled.T @ scaled
            for column in np.flatnonzero(curvatures[:, row, :row].any(axis=0)):
                coupled = curvatures[:, row, column, None] * factor
                gram[row, :, column] = gram[column, :, row] = factor.T @ coupled
        return gram.reshape(copies * size, -1)


def pivoted_cholesky(matrix: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """U with U·Uᵀ ≈ matrix, and the rows in which it is lower triangular. It overwrites the matrix.

    It stops once less than this share is left of every diagonal entry.
    """
    scales = np.sqrt(matrix.diagonal().clip(1e-300))[:, None]
    matrix /= scales
    matrix /= scales.T
    # A matrix of zeros also gets one column.
    matrix[0, 0] = 1
    lower, order, rank, _ = scipy.linalg.lapack.dpstrf(matrix.T, tolerance, True, overwrite_a=True)
    return scales * np.tril(lower[:, :rank])[np.argsort(order)], order[:rank] - 1


def dense_gain(covariance: np.ndarray, curvatures: Tensor) -> np.ndarray:
    """(D⁻¹ + K)⁻¹ as a matrix, for a few examples on the host. D may be singular."""
    identity = np.eye(len(covariance))
    scaled = blocks.multiply(curvatures, covariance).T
    return np.linalg.solve(identity + scaled, blocks.multiply(curvatures, identity))


def conjugate_gradients(
    matrix: Product, right: Tensor, is_large: Product, precondition: Product, max_steps: int
) -> tuple[Tensor, Tensor]:
    """Solves one positive definite system for each vector along the last axis.

    It goes on while ``is_large(residual)``, and returns the solutions and the number of steps.
    """
    numpy = namespace(right)
    tiny = numpy.finfo(right.dtype).tiny

    def step(carry: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        solution, residual, direction, norm, steps = carry
        preconditioned = precondition(residual)
        new_norm = _dot(residual, preconditioned)
        direction = preconditioned + new_norm / (norm + tiny) * direction
        product = matrix(direction)
        length = new_norm / (_dot(direction, product) + tiny)
        solution, residual = solution + length * direction, residual - length * product
        return solution, residual, direction, new_norm, steps + 1

    zero = numpy.zeros_like(right)
    start: tuple[Tensor, ...] = zero, right, zero, numpy.ones_like(right[..., :1]), np.asarray(0)
    end = while_loop(lambda carry: is_large(carry[1]) & (carry[4] < max_steps), step, start)
    return end[0], end[4]


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(axis=-1, keepdims=True)
