"""The response of response.py from a factor of K, which also gives its diagonal blocks.

Leaving out an example needs those. `LowRankResponse` approximates any K, and `KernelResponse` takes
one that all outputs share.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from mfgnn.arrays import Scalar, Tensor, frozen, is_traced, max_norm, namespace, variation
from mfgnn.linalg import blocks
from mfgnn.linalg.covariance import Covariance
from mfgnn.linalg.features import StoredMatrix
from mfgnn.linalg.response import ROUNDING_ERRORS, Woodbury

# A `KernelResponse` is exact up to the first number of unknowns, which takes a few seconds. Beyond,
# it has at most the second, and the third for each output.
_MAX_EXACT_UNKNOWNS, _MAX_UNKNOWNS, _MAX_RANK = 4200, 3072, 1536


class LowRankResponse(NamedTuple):
    """H = (I + K·W)⁻¹·K = diag(own) + left·rightᵀ, in NumPy or JAX, for K ≈ U·Uᵀ + diag(r).

    Here K = (α/n)·Cov(Φ) and W = counts·ℓ''. The factors are examples × outputs × rank.
    """

    own: Tensor
    left: Tensor
    right: Tensor
    weights: Tensor
    """W."""
    covariance_trace: Scalar
    """tr K."""
    omitted: Scalar
    """tr |W|·diag(r): the part of the leverages that the low rank leaves to the diagonal."""

    @classmethod
    def of(
        cls,
        covariance: "Covariance | KernelSketch",
        alpha: Scalar,
        counts: Tensor,
        curvatures: Tensor,
        rank: int,
    ) -> "LowRankResponse":
        """``rank`` is that of all outputs together. A kernel has its own."""
        numpy, shape, scale = namespace(curvatures), curvatures.shape[:2], alpha / counts.sum()
        factor: Tensor
        residual: Tensor
        if isinstance(covariance, KernelSketch):
            factor = np.kron(covariance.factor, np.eye(shape[1]))
            residual = np.repeat(covariance.residual, shape[1])
        else:
            factor, residual = _nystrom(covariance, numpy.repeat(counts, shape[1]), rank)
        factor = numpy.sqrt(scale) * factor.reshape(*shape, -1)
        residual = scale * residual.reshape(*shape, 1)
        weights, damping, omitted = _damped(counts, curvatures, residual)
        factors = _woodbury_factors(factor, blocks.compose(weights, damping))
        left, right = (blocks.compose(damping, each) for each in factors)
        trace = numpy.square(factor).sum() + residual.sum()
        return cls(damping * residual.mT, left, right, weights, trace, omitted)

    def diagonal(self) -> Tensor:
        """The blocks H_ii."""
        return self.own + blocks.compose(self.left, self.right.mT)

    def multiply(self, vectors: Tensor) -> Tensor:
        """The product with an array of examples × outputs."""
        flat = vectors.ravel()
        left, right = (each.reshape(len(flat), -1) for each in (self.left, self.right))
        return (blocks.multiply(self.own, flat) + left @ (flat @ right)).reshape(vectors.shape)


class KernelSketch(NamedTuple):
    """A kernel as U·Uᵀ + diag(r) on the host, with a rank that a `KernelResponse` can afford."""

    factor: np.ndarray
    residual: np.ndarray

    @classmethod
    def of(
        cls,
        factor: np.ndarray,
        counts: np.ndarray,
        num_outputs: int,
        max_unknowns: int | None = None,
    ) -> "KernelSketch":
        """From an exact factor. The unknowns are the rank times the outputs."""
        size, rank = factor.shape
        if rank > 2 * size:
            factor, rank = scipy.linalg.qr(factor.T, mode="r")[0][:size].T, size
        if rank * num_outputs <= (max_unknowns or _MAX_EXACT_UNKNOWNS):
            return cls(factor, np.zeros(size))
        kernel = Covariance(StoredMatrix((factor.T,)), np.zeros(rank), np.ones(rank))
        rank = min(max((max_unknowns or _MAX_UNKNOWNS) // num_outputs, 1), _MAX_RANK)
        return cls(*map(np.asarray, _nystrom(kernel, counts, rank)))


class KernelResponse:
    """`LowRankResponse` on the host, for Cov(Φ) = kernel ⊗ I, which it never forms."""

    def __init__(
        self, kernel: KernelSketch, alpha: float, counts: Tensor, curvatures: Tensor
    ) -> None:
        self._factor, self._scale = kernel.factor, alpha / counts.sum()
        residual = self._scale * kernel.residual[:, None, None]
        weights, self._damping, self.omitted = _damped(counts, curvatures, residual)
        self._own = self._damping * residual
        root = blocks.square_root(self._scale * blocks.compose(weights, self._damping))
        self._inverse_root = Woodbury(kernel.factor, root, by_columns=True).inverse_root

    def diagonal(self) -> Tensor:
        """The blocks H_ii."""
        root, (size, rank) = self._inverse_root, self._factor.shape
        inner = np.empty_like(self._own)
        if len(root) == rank:
            rows = scipy.linalg.blas.dtrmm(1.0, root, self._factor.T, lower=True)
            inner[:, 0, 0] = np.einsum("ki,ki->i", rows, rows)
        else:
            inverse = root.T @ root
            for row, column in zip(*np.triu_indices(len(root) // rank), strict=True):
                block = inverse[row * rank :, column * rank :][:rank, :rank]
                # The outputs of a sum over targets are independent.
                rows = self._factor @ block if block.any() else np.zeros((size, 1))
                inner[:, row, column] = inner[:, column, row] = (rows * self._factor).sum(axis=1)
        damped = blocks.compose(blocks.compose(self._damping, inner), self._damping)
        return self._own + self._scale * damped

    def multiply(self, vectors: Tensor) -> Tensor:
        """The product with an array of examples × outputs."""
        flat, root = vectors.ravel(), self._inverse_root
        weights = blocks.multiply(self._damping, flat).reshape(vectors.shape).T @ self._factor
        weights = (root @ weights.ravel() @ root).reshape(weights.shape)
        shared = blocks.multiply(self._damping, (self._factor @ weights.T).ravel())
        return (blocks.multiply(self._own, flat) + self._scale * shared).reshape(vectors.shape)


def leave_one_out_shifts(
    h_diagonal: Tensor, h_slopes: Tensor, slopes: Tensor, curvatures: Tensor, size: Scalar
) -> tuple[Tensor, Tensor]:
    """How far leaving out each example moves its prediction, and the blocks H_ii·ℓ''_i.

    The shift is (I − H_ii·ℓ''_i)⁻¹·(H_ii·g_i − (H·g)_i/n) for the slopes g of the loss. The vectors
    are examples × outputs, also for one output.
    """
    influence = blocks.compose(h_diagonal, curvatures)
    pushes = blocks.multiply(h_diagonal, slopes.ravel()) - h_slopes.ravel() / size
    shifts = blocks.multiply(blocks.inverse(blocks.identity_like(influence) - influence), pushes)
    return shifts.reshape(slopes.shape), influence


def _damped(counts: Tensor, curvatures: Tensor, residual: Tensor) -> tuple[Tensor, Tensor, Scalar]:
    """The blocks W and (I + diag(r)·W)⁻¹, and tr |W|·diag(r)."""
    weights = counts[:, None, None] * curvatures
    damping = blocks.inverse(blocks.identity_like(weights) + residual * weights)
    return weights, damping, blocks.traces(abs(weights) * residual).sum()


def _nystrom(covariance: Covariance, weights: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """U and r in a randomised Nyström approximation, Cov ≈ U Uᵀ + diag(r), exact on the diagonal.

    It is most accurate on the examples of large weight. The first product with the covariance finds
    the leading directions. The second, with each direction on its own, keeps the eigenvalues that
    float32 would lose beside the largest one.
    """
    numpy, size = namespace(weights), len(weights)
    roots = numpy.sqrt(frozen(weights))[:, None]
    # A fixed sketch: the result depends on it only within the tolerance.
    sketch = np.random.default_rng(0).standard_normal((size, min(rank, size)), np.float32)
    basis = roots * numpy.linalg.qr(roots * numpy.asarray(frozen(covariance) @ (roots * sketch)))[0]
    images, variances = numpy.asarray(covariance @ basis), numpy.asarray(covariance.diagonal())
    noise = ROUNDING_ERRORS * float(np.finfo(images.dtype).eps)

    def inverse_root(values: Tensor, cutoff: float) -> Tensor:
        kept = values > cutoff * values.max()
        return kept / numpy.sqrt(numpy.where(kept, values, 1))

    # The lower triangle is less accurate: it has the rounding errors of the largest images.
    upper = numpy.triu(basis.T @ frozen(images))
    scales = inverse_root(numpy.diag(upper), noise**2)
    values, vectors = numpy.linalg.eigh(scales[:, None] * (upper + numpy.triu(upper, 1).T) * scales)
    whitening = vectors * inverse_root(values, noise)
    factor = (images * scales) @ whitening
    if is_traced(factor):
        # Repeated eigenvalues have no derivative. So the decomposition is held fixed, and the
        # inverse root of the matrix that it makes the identity is expanded to second order.
        change = variation(whitening.T @ ((basis * scales).T @ factor))
        change = (change + change.T) / 2
        factor += factor @ (3 * change @ change / 8 - change / 2)
    residual = variances - numpy.square(factor).sum(axis=1)
    return factor, numpy.where(residual > noise * variances, residual, 0)


def _woodbury_factors(factor: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Two arrays like U with left·rightᵀ = U (I + Uᵀ W U)⁻¹ Uᵀ, for the blocks W.

    U is examples × outputs × rank. A QR factorisation avoids squaring the condition number. The
    correction is the identity unless a loss that is not convex gives W negative eigenvalues. It
    carries the derivatives, which the roots of W lack.
    """
    numpy, rank = namespace(factor), factor.shape[-1]
    identity = numpy.eye(rank, dtype=factor.dtype)
    roots = blocks.map_eigenvalues(lambda values: numpy.abs(values) ** 0.5, frozen(weights))
    stacked = numpy.concatenate([blocks.compose(roots, frozen(factor)).reshape(-1, rank), identity])
    whitened = factor.reshape(-1, rank) @ numpy.linalg.inv(numpy.linalg.qr(stacked, mode="r"))
    negative = blocks.map_eigenvalues(lambda values: values.clip(None, 0), frozen(weights))
    left = whitened.reshape(factor.shape)
    if numpy is np and negative.min() >= -1e-6 * max_norm(weights):
        return left, left

    def gram(middle: Tensor) -> Tensor:
        return whitened.T @ blocks.compose(middle, left).reshape(-1, rank)

    correction = identity + 2 * frozen(gram(negative)) + variation(gram(weights))
    return left, (whitened @ numpy.linalg.inv(correction)).reshape(factor.shape)
