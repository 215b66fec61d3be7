"""The mean and the covariance of H(u) = P·φ(Z u) + γ·c over u ~ N(0, I), in closed form.

The covariance is P·κ·Pᵀ, where κ(z, z') = Cov(φ(u·z), φ(u·z')) depends only on z·z', |z| and |z'|.
For ReLU it comes from the arccosine kernel. tanh and the sigmoid are close to mixtures of erfs, and

    E erf(a·u·z)·erf(a'·u·z') = (2/π)·asin(z·z' / √((1/(2a²) + |z|²)·(1/(2a'²) + |z'|²))).

The nodes and the fingerprints of a network share no hidden weight, so their covariances add.

References:
    Williams, "Computing with infinite networks", NeurIPS 1996.

    Cho and Saul, "Kernel methods for deep learning", NeurIPS 2009.
"""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from mfgnn.arrays import Tensor, evenly_spaced, map_in_threads, matmul, max_norm, namespace
from mfgnn.compilation import Program
from mfgnn.embedding.factors import Factors, inner_products, transposed
from mfgnn.embedding.fingerprints import blocks
from mfgnn.embedding.tiles import map_tiles, particles_per_tile
from mfgnn.graphs.batches import Matrix
from mfgnn.model.activations import polynomial
from mfgnn.model.networks import Network, constant_feature
from mfgnn.work import evaluation_work, spend

# Up to this many arcsines, NumPy's float64 is done before a program for the device is compiled.
_MAX_ON_HOST = 2**25
# The examples that test float32, and its largest error on them, relative to their median value.
_NUM_PROBES, _MAX_ROUNDING = 8, 1e-3
# The types along each side of a tile of κ.
_TILE = 1024
# A term of a sparse product costs about as much as this many of a dense one.
_SPARSE_PRODUCT_COST = 200
# asin(x)/x − 1 over x², as a polynomial in x² with the highest power first, fitted on |x| ≤ 1/2.
_ARCSINE = (0.0407205648, 0.0250951395, 0.0452678681, 0.0749710058, 0.166667006)


class _ClosedForm(abc.ABC):
    """The moments of φ(u·z), in NumPy or JAX."""

    num_arcsines = 1
    error = 1e-6
    """The relative error of κ. The embeddings are rounded to float32."""

    @abc.abstractmethod
    def mean(self, squares: Tensor) -> Tensor:
        """E φ, from |z|²."""

    @abc.abstractmethod
    def covariance(self, products: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """κ, from z·z', a column of |z|² and a row of |z'|²."""


@dataclasses.dataclass(frozen=True)
class _ErfMixture(_ClosedForm):
    """φ(x) = shift + height·tanh(slope·x)."""

    shift: float = 0.0
    height: float = 1.0
    slope: float = 1.0

    # By least squares on [0, 8]: Σ weight·erf(a·x) is within 1e-4 of tanh x, with a slope at zero
    # that is 6e-4 too low.
    TERMS = ((0.161068, 0.514230), (0.583133, 0.815101), (0.255799, 1.280450))
    num_arcsines, error = len(TERMS) ** 2, 2e-3

    def mean(self, squares: Tensor) -> Tensor:
        return self.shift + 0 * squares

    def covariance(self, products: Tensor, left: Tensor, right: Tensor) -> Tensor:
        sides = [
            [(weight, (0.5 / (self.slope * a) ** 2 + squares) ** -0.5) for weight, a in self.TERMS]
            for squares in (left, right)
        ]
        first, *rest = (
            2 / math.pi * self.height**2 * weight * other * _arcsine(products * column * row)
            for (weight, column), (other, row) in itertools.product(*sides)
        )
        return sum(rest, first)


class _Erf(_ClosedForm):
    def mean(self, squares: Tensor) -> Tensor:
        return 0 * squares

    def covariance(self, products: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return 2 / math.pi * _arcsine(products * (0.5 + left) ** -0.5 * (0.5 + right) ** -0.5)


class _Rectifier(_ClosedForm):
    def mean(self, squares: Tensor) -> Tensor:
        return (squares / (2 * math.pi)) ** 0.5

    def covariance(self, products: Tensor, left: Tensor, right: Tensor) -> Tensor:
        norms = left**0.5 * right**0.5
        cosines = (products / (norms + 1e-30)).clip(-1, 1)
        sines = ((1 - cosines) * (1 + cosines)) ** 0.5
        return norms / (2 * math.pi) * (sines - 1 + cosines * (math.pi / 2 + _arcsine(cosines)))


class _Linear(_ClosedForm):
    def mean(self, squares: Tensor) -> Tensor:
        return 0 * squares

    def covariance(self, products: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return products


CLOSED_FORMS: dict[object, _ClosedForm] = {
    "tanh": _ErfMixture(),
    "erf": _Erf(),
    "sigmoid": _ErfMixture(0.5, 0.5, 0.5),
    "relu": _Rectifier(),
    "linear": _Linear(),
}


def _arcsine(values: Tensor) -> Tensor:
    """XLA's own is not vectorised on a CPU."""
    if namespace(values) is np:
        return np.arcsin(values.clip(-1, 1))
    sizes = jnp.minimum(jnp.abs(values), 1)
    # Above 1/2, asin x = π/2 − 2·asin √((1 − x)/2).
    is_large = sizes > 0.5
    squares = jnp.where(is_large, (1 - sizes) / 2, sizes * sizes)
    reduced = jnp.where(is_large, jnp.sqrt(squares), sizes)
    angles = reduced + reduced * squares * polynomial(_ARCSINE, squares)
    return jnp.copysign(jnp.where(is_large, math.pi / 2 - 2 * angles, angles), values)


def activation_means(model: Network, types: Tensor) -> Tensor:
    """E φ(u·z) for each row z."""
    return CLOSED_FORMS[model.activation].mean((types**2).sum(axis=1))


def activation_covariance(model: Network, left: Tensor, right: Tensor) -> Tensor:
    """κ between the rows of two matrices, in NumPy or JAX."""
    products: Tensor
    if scipy.sparse.issparse(left):
        products = _sparse_products(left, right)
    elif namespace(left, right) is np:
        products = left @ right.T
    else:
        products = inner_products(transposed(left), transposed(right))
    squares = (left**2).sum(axis=1)[:, None], (right**2).sum(axis=1)
    return CLOSED_FORMS[model.activation].covariance(products, *squares)


def _sparse_products(left: scipy.sparse.csr_array, right: scipy.sparse.csr_array) -> np.ndarray:
    """left·rightᵀ. The few columns that most rows have would take most of a sparse product."""
    shares = [np.bincount(x.indices, minlength=x.shape[1]) / x.shape[0] for x in (left, right)]
    is_common = shares[0] * shares[1] > 1 / _SPARSE_PRODUCT_COST
    products = left[:, is_common].toarray() @ right[:, is_common].toarray().T
    products += (left[:, ~is_common] @ right[:, ~is_common].T).toarray()
    return products


_compiled_covariance = Program(activation_covariance, static_argnums=0)


def covariance_product(
    model: Network, types: Tensor, others: Tensor, coefficients: Tensor
) -> jax.Array:
    """κ(types, others)·coefficients in JAX, for code that is traced."""
    return map_tiles(
        lambda tile: matmul(activation_covariance(model, tile, others), coefficients),
        types,
        particles_per_tile(len(others)),
    )


def feature_means(factors: Factors) -> np.ndarray:
    """E H for each example, from factors on the host."""
    model = factors.model
    return factors.pooling @ activation_means(model, factors.types) + constant_feature(model)


def feature_covariance(
    rows: Factors, columns: Factors | None = None, *, on_host: bool | None = None
) -> np.ndarray:
    """Cov(H, H') between the examples of two factors on the host, or of one with itself.

    By default a large κ is computed on the device in float32, a tile at a time. The host pools each
    in float64 while the device works on the next.
    """
    total = np.zeros((rows.pooling.shape[0], (columns or rows).pooling.shape[0]))
    for pair in itertools.zip_longest(blocks(rows), blocks(columns) if columns else ()):
        _add_covariance(total, *pair, on_host)
    return total if columns else total + total.T


def cancelling_covariance(rows: Factors, columns: Factors) -> np.ndarray:
    """`feature_covariance`, where the weights of a column may be large and nearly cancel.

    A few examples show whether float32 suffices for that.
    """
    if _cost(rows.model, rows.types.shape[0] * columns.types.shape[0])[1]:
        return feature_covariance(rows, columns)
    sample = used_part(rows, evenly_spaced(rows.pooling.shape[0], _NUM_PROBES))
    exact, rounded = (feature_covariance(sample, columns, on_host=x) for x in (True, False))
    is_precise = max_norm(rounded - exact) <= _MAX_ROUNDING * np.median(np.abs(exact))
    return feature_covariance(rows, columns, on_host=None if is_precise else True)


def _add_covariance(
    total: np.ndarray, rows: Factors, columns: Factors | None, on_host: bool | None
) -> None:
    """That of one block. Of a block with itself, it adds one triangle's worth."""
    is_symmetric, rows = columns is None, used_part(rows)
    columns, model = rows if columns is None else used_part(columns), rows.model
    num_types = rows.types.shape[0]
    num_pairs = num_types * columns.types.shape[0] // (1 + is_symmetric)
    num_arcsines, is_small = _cost(model, num_pairs)
    on_host = (is_small if on_host is None else on_host) or scipy.sparse.issparse(rows.types)
    spend(evaluation_work(num_arcsines, 0) + num_pairs * (rows.types.size // max(num_types, 1)))
    row_tiles = list(_tiles(rows, on_host))
    column_tiles = row_tiles if is_symmetric else list(_tiles(columns, on_host))
    evaluate = functools.partial(activation_covariance if on_host else _compiled_covariance, model)

    def pooled_strip(index: int) -> np.ndarray:
        row = row_tiles[index]
        strip = np.zeros((total.shape[1], row.types.shape[0]))
        wanted = column_tiles[: index + 1] if is_symmetric else column_tiles
        started = itertools.chain((evaluate(each.types, row.types) for each in wanted), [None])
        for column, (values, _) in zip(wanted, itertools.pairwise(started), strict=True):
            # A tile on the diagonal is added again with the transpose.
            share = 0.5 if column is row else 1.0
            strip[column.examples] += share * column.pooling @ np.asarray(values)
        return row.pooling @ strip.T

    strips = (map_in_threads if on_host else map)(pooled_strip, range(len(row_tiles)))
    for row, strip in zip(row_tiles, strips, strict=True):
        total[row.examples] += strip


def rounding_error(factors: Factors) -> float:
    """About that of `feature_covariance` of these factors, relative to the variances."""
    _, on_host = _cost(factors.model, used_part(factors).types.shape[0] ** 2 // 2)
    return 1e-13 if on_host else 1e-7


def _cost(model: Network, num_pairs: int) -> tuple[int, bool]:
    """The arcsines for so many pairs of types, and whether the host takes them."""
    num_arcsines = num_pairs * CLOSED_FORMS[model.activation].num_arcsines
    return num_arcsines, num_arcsines <= _MAX_ON_HOST


def scaled(factors: Factors, std: np.ndarray) -> Factors:
    """The factors for u ~ N(0, I) that have the moments of these for u ~ N(0, std²)."""
    return Factors(scaled_columns(factors.types, std), factors.pooling, factors.model)


def scaled_columns(types: Matrix, scales: np.ndarray) -> Matrix:
    """Z·scales, in the same format."""
    product = types * scales
    return product.tocsr() if scipy.sparse.issparse(product) else product


def used_part(factors: Factors, examples: np.ndarray | slice = slice(None)) -> Factors:
    """The factors of these examples with a sparse P, and only their types, in order of use."""
    pooling = scipy.sparse.csr_array(factors.pooling[examples])
    used = pooling.indices[np.sort(np.unique(pooling.indices, return_index=True)[1])]
    return Factors(factors.types[used], pooling[:, used], factors.model)


class _Tile(NamedTuple):
    types: Tensor
    examples: np.ndarray
    """Those that have any of these types."""
    pooling: scipy.sparse.csr_array
    """Their part of P."""


def _tiles(factors: Factors, on_host: bool) -> Iterator[_Tile]:
    """For the device they are padded to one size, which is compiled once."""
    by_type = factors.pooling.tocsc()
    for start in range(0, factors.types.shape[0], _TILE):
        types, pooling = factors.types[start : start + _TILE], by_type[:, start : start + _TILE]
        if not on_host:
            pooling.resize(pooling.shape[0], _TILE)
            padded = np.pad(types, ((0, _TILE - len(types)), (0, 0)))
            types = jax.device_put(padded.astype(np.float32))
        examples = np.unique(pooling.indices)
        yield _Tile(types, examples, pooling.tocsr()[examples])
