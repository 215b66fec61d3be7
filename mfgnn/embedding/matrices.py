"""The features of fixed particles on all examples, as a linear operator.

A covariance and a Newton step take many products with one matrix H of examples × points. The
classes here differ in how much of it they store.
"""

import abc
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mfgnn.arrays import blocked_matmul, is_traced, is_tracing, matmul, namespace, pytree, static
from mfgnn.compilation import NestableProgram, Program
from mfgnn.embedding.base import Embedding, squeeze_outputs
from mfgnn.embedding.devices import gather, map_particles, shard
from mfgnn.embedding.factors import DensePooling, Factors, feature_tiles, features
from mfgnn.embedding.one_off import HOST_TILE, host_outputs
from mfgnn.embedding.tiles import map_tiles, sum_tiles
from mfgnn.errors import InputError
from mfgnn.model.networks import (
    Network,
    constant_feature,
    join,
    output_weight_on_host,
    with_output_weights,
)
from mfgnn.model.neuron import Params, count_particles
from mfgnn.work import evaluation_work, spend

# Entries of a matrix that are stored: in float64 (1 GB), in float32, and for each vmapped copy.
_MAX_STORED, _MAX_STORED_OUTPUTS, _MAX_TRACED_OUTPUTS = 2**27, 2**26, 2**23


class FeatureMatrix(abc.ABC):
    """H, with a row for each output of each example and a column for each point.

    Products act on the last axis of their argument, and leading axes are carried along.
    """

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def matvec(self, weights: Any) -> Any:
        """H·weights: Σ_p weight_p·H_ip for each row."""

    @abc.abstractmethod
    def rmatvec(self, coefficients: Any) -> Any:
        """Hᵀ·coefficients: Σ_i coefficient_i·H_ip at each point."""

    @abc.abstractmethod
    def squares(self, weights: Any) -> Any:
        """Σ_p weight_p·H_ip² for each row, for one vector of weights."""


def require_factors(embedding: Embedding) -> Factors:
    """The factors of a kernel that must have them."""
    if (factors := embedding.factors()) is None:
        raise InputError("A Gibbs measure needs the graphs, or the embedding of a new Problem.")
    return factors


def centred_outputs(embedding: Embedding, params: Params) -> FeatureMatrix:
    """Φ(w_p, X_i) minus its mean over the particles. It is stored unless it is too large."""
    size, traced = count_particles(params), is_traced(embedding, params) or is_tracing()
    rows = embedding.num_examples * embedding.num_outputs(jax.tree.map(_one_particle, params))
    if rows * size > (_MAX_TRACED_OUTPUTS if traced else _MAX_STORED_OUTPUTS):
        return _TiledMatrix(embedding, params, _predict(embedding, params))
    if traced:
        matrix = map_tiles(functools.partial(_output_rows, embedding), params, embedding.tile)
    else:
        matrix = np.require(host_outputs(embedding, params), requirements="W").reshape(-1, size).T
    matrix -= matrix.mean(axis=0)
    return _StoredMatrix((matrix.T,), (matrix,))


def output_matrix(
    embedding: Embedding, params: Params, *, store: bool, mesh: Mesh | None = None
) -> "DeviceMatrix":
    """Φ(w_p, X_i) on the device: stored, or else computed again in every product."""
    if store:
        return _Rows(_all_output_rows(embedding, params, mesh))
    shape = jax.eval_shape(type(embedding).predict, embedding, params).shape
    return _KernelMatrix(shard(embedding, mesh), params, jnp.zeros(shape))


@functools.partial(NestableProgram, static_argnames="model")
def pooled_features(model: Network, embedding: Embedding, hidden: jax.Array) -> FeatureMatrix:
    """H(u) = P·φ(Z u) + γ·c at the rows of ``hidden``, stored in JAX.

    Activations come from the float32 kernels of the dynamics. Sums have the type of ``hidden``.
    """
    factors, single = embedding.factors(), hidden.astype(jnp.float32)
    is_dense = factors is not None and isinstance(factors.pooling, DensePooling)
    if factors is not None and is_dense and embedding.cost < embedding.num_examples:
        parts = [features(model, single, factors.types), factors.pooling.matrix.T]
        if model.intercept:
            ones = jnp.pad(parts[0], ((0, 0), (0, 1)), constant_values=1)
            column = jnp.pad(parts[1], ((0, 1), (0, 0)), constant_values=constant_feature(model))
            parts = [ones, column]
    else:
        rows = functools.partial(_output_rows, embedding)
        outputs = map_tiles(rows, join(single, 1.0), embedding.tile)
        parts = [outputs.astype(hidden.dtype) / float(output_weight_on_host(model, 1.0))]
    from_points = tuple(part.astype(hidden.dtype) for part in parts)
    # Real copies: a transpose that is folded into a product halves its speed on a CPU.
    to_points = jax.lax.optimization_barrier(tuple(part.T for part in from_points[::-1]))
    return _StoredMatrix(to_points, from_points)


@functools.partial(NestableProgram, static_argnames="model")
def pooled_sum(
    model: Network, embedding: Embedding, hidden: jax.Array, weights: jax.Array
) -> jax.Array:
    """Σ_p weight_p·H(u_p), for weights of one output or several, without storing the matrix."""
    if weights.ndim > 1:
        return embedding.weighted_sum(*with_output_weights(model, hidden, weights))
    masses = weights / float(output_weight_on_host(model, 1.0))
    return squeeze_outputs(embedding.weighted_sum(join(hidden.astype(jnp.float32), 1.0), masses))


def for_outputs(features: FeatureMatrix, num_outputs: int) -> FeatureMatrix:
    """The matrix of a neuron whose outputs all share these features, each with its own weight."""
    return features if num_outputs == 1 else SharedFeatures(features, num_outputs)


@pytree
class SharedFeatures(FeatureMatrix):
    """H ⊗ I. Values at the points have two last axes: the point, and the output."""

    shared: FeatureMatrix
    num_outputs: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.shared.shape[0] * self.num_outputs, self.shared.shape[1]

    def matvec(self, weights: Any) -> Any:
        return self._each(self.shared.matvec, weights).reshape(*weights.shape[:-2], -1)

    def rmatvec(self, coefficients: Any) -> Any:
        columns = coefficients.reshape(*coefficients.shape[:-1], -1, self.num_outputs)
        return self._each(self.shared.rmatvec, columns)

    def squares(self, weights: Any) -> Any:
        sums = [self.shared.squares(column) for column in weights.T]
        return namespace(sums).stack(sums, axis=1).ravel()

    def _each(self, product: Callable[[Any], Any], columns: Any) -> Any:
        rows = columns.mT
        return product(rows.reshape(-1, rows.shape[-1])).reshape(*rows.shape[:-1], -1).mT


class HostMatrix(FeatureMatrix):
    """H(u) = P·φ(Z u) + γ·c at the rows of ``hidden``, for factors on the host.

    It stores a value for each example or for each type, whichever are fewer, at as many points as
    fit in memory. The other points are computed again at each use.
    """

    def __init__(self, factors: Factors, hidden: np.ndarray, *, store: bool = True) -> None:
        self.factors, self.hidden = factors, hidden
        self._is_pooled = factors.pooling.shape[0] < len(factors.types)
        self._stored = self._evaluate(hidden[: self.capacity(factors) if store else 0])

    @property
    def shape(self) -> tuple[int, int]:
        return self.factors.pooling.shape[0], len(self.hidden)

    @staticmethod
    def capacity(factors: Factors) -> int:
        """How many points are stored at most."""
        return _MAX_STORED // min(factors.pooling.shape)

    @property
    def point_size(self) -> int:
        """How many values are stored for one point."""
        return min(self.factors.pooling.shape)

    def matvec(self, weights: np.ndarray) -> np.ndarray:
        return self._pooled_sum(weights) + self._intercept_term(weights)

    def _intercept_term(self, vectors: np.ndarray) -> Any:
        constant = constant_feature(self.factors.model)
        return constant and constant * vectors.sum(axis=-1, keepdims=True)

    def _pooled_sum(self, weights: np.ndarray) -> np.ndarray:
        spend(_product_work(self._stored, weights))
        stored = weights[..., : len(self._stored)] @ self._stored
        if self._is_pooled and len(self._stored) == len(self.hidden):
            return stored
        on_types = np.zeros((*weights.shape[:-1], len(self.factors.types)))
        for tile, values in self._unstored():
            on_types += weights[..., len(self._stored) :][..., tile] @ values.T
        if self._is_pooled:
            return stored + on_types @ self.factors.pooling.T
        return (stored + on_types) @ self.factors.pooling.T

    def rmatvec(self, coefficients: np.ndarray) -> np.ndarray:
        spend(_product_work(self._stored, coefficients))
        on_types = coefficients @ self.factors.pooling
        stored = (coefficients if self._is_pooled else on_types) @ self._stored.T
        sums = np.concatenate([stored, *(on_types @ x for _, x in self._unstored())], axis=-1)
        sums += self._intercept_term(coefficients)
        return sums

    def squares(self, weights: np.ndarray) -> np.ndarray:
        total = np.zeros(self.shape[0])
        size = max(2**20 // len(total), 8)
        for start in range(0, len(self.hidden), size):
            points = np.arange(start, min(start + size, len(self.hidden)))
            values = self._at(points).T
            pooled = values if self._is_pooled else self.factors.pooling @ values
            total += np.square(pooled + constant_feature(self.factors.model)) @ weights[points]
        return total

    def columns(self, points: np.ndarray) -> "HostMatrix":
        """The matrix on these points alone, given in increasing order, with all of it stored."""
        matrix = HostMatrix(self.factors, self.hidden[points], store=False)
        matrix._stored = self._at(points)
        return matrix

    def _at(self, points: np.ndarray) -> np.ndarray:
        is_stored = points < len(self._stored)
        if is_stored.all():
            return self._stored[points]
        others = self._evaluate(self.hidden[points[~is_stored]])
        return np.concatenate([self._stored[points[is_stored]], others])

    def _evaluate(self, hidden: np.ndarray) -> np.ndarray:
        rows = np.empty((len(hidden), self.point_size))
        for tile, values in feature_tiles(self.factors.model, self.factors.types, hidden):
            rows[tile] = (self.factors.pooling @ values if self._is_pooled else values).T
        return rows

    def _unstored(self) -> Iterator[tuple[slice, np.ndarray]]:
        rest = self.hidden[len(self._stored) :]
        return feature_tiles(self.factors.model, self.factors.types, rest)


@pytree
class _StoredMatrix(FeatureMatrix):
    """H and Hᵀ, each as a product of one or two matrices, in NumPy or JAX."""

    to_points: tuple[Any, ...]
    from_points: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.from_points[-1].shape[-1], self.from_points[0].shape[-2]

    def matvec(self, weights: Any) -> Any:
        return functools.reduce(blocked_matmul, self.from_points, weights)

    def rmatvec(self, coefficients: Any) -> Any:
        return functools.reduce(matmul, self.to_points, coefficients)

    def squares(self, weights: Any) -> Any:
        if len(self.from_points) == 2:
            values, pooling = self.from_points
            moments = blocked_matmul(self.to_points[-1] * weights, values)
            return (pooling * matmul(moments, pooling)).sum(axis=0)
        (matrix,) = self.from_points
        if namespace(matrix, weights) is np:
            return np.einsum("p,pi,pi->i", weights, matrix, matrix)
        return blocked_matmul(weights, matrix**2)


@pytree
class _TiledMatrix(FeatureMatrix):
    """Φ − mean, computed again in every product."""

    embedding: Embedding
    params: Params
    mean: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.mean.size, count_particles(self.params)

    def matvec(self, weights: jax.Array) -> jax.Array:
        return self._sum(lambda rows, weights: blocked_matmul(weights.T, rows), weights.T)

    def rmatvec(self, coefficients: jax.Array) -> jax.Array:
        return map_tiles(lambda x: matmul(self._rows(x), coefficients.T), self.params, self._tile).T

    def squares(self, weights: jax.Array) -> jax.Array:
        return self._sum(lambda rows, weights: blocked_matmul(weights, rows**2), weights)

    @property
    def _tile(self) -> int:
        return max(self.embedding.tile, HOST_TILE)

    def _rows(self, tile: Params) -> jax.Array:
        return _output_rows(self.embedding, tile) - self.mean.ravel()

    def _sum(self, function: Any, weights: jax.Array) -> jax.Array:
        return sum_tiles(lambda x, w: function(self._rows(x), w), self.params, weights, self._tile)


@pytree
class _KernelMatrix(_TiledMatrix):
    """Φ with a mean of zero. A single vector takes the kernel's own sums, which pool only once."""

    def matvec(self, weights: jax.Array) -> jax.Array:
        if weights.ndim > 1:
            return super().matvec(weights)
        return self.embedding.weighted_sum(self.params, weights).ravel()

    def rmatvec(self, coefficients: jax.Array) -> jax.Array:
        if coefficients.ndim > 1:
            return super().rmatvec(coefficients)
        cotangent = coefficients.reshape(self.embedding.num_examples, -1)
        return self.embedding.potential(self.params, cotangent)

    def work(self, vectors: np.ndarray) -> int:
        size = sum(leaf.size for leaf in jax.tree.leaves(self.params)) // self.shape[1]
        return self.shape[1] * evaluation_work(self.embedding.cost, size)


@pytree
class _Rows(FeatureMatrix):
    """Hᵀ, stored once."""

    rows: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.shape[-1], self.rows.shape[-2]

    def matvec(self, weights: jax.Array) -> jax.Array:
        return blocked_matmul(weights, self.rows)

    def rmatvec(self, coefficients: jax.Array) -> jax.Array:
        return matmul(self.rows, coefficients.T).T

    def squares(self, weights: jax.Array) -> jax.Array:
        return (weights[:, None] * self.rows**2).sum(axis=0)

    def work(self, vectors: np.ndarray) -> int:
        return _product_work(self.rows, vectors)


DeviceMatrix = _Rows | _KernelMatrix
"""A block of a `BlockMatrix`. Its method ``work`` counts the multiplications of a product."""


class BlockMatrix(FeatureMatrix):
    """Matrices on the device, side by side, for a caller that works in NumPy float64.

    Each block is multiplied in float32, so blocks of one shape share a compilation.
    """

    def __init__(self, blocks: Sequence[DeviceMatrix], mesh: Mesh | None = None) -> None:
        self.blocks, self._mesh = tuple(blocks), mesh
        self._ends = np.cumsum([block.shape[1] for block in blocks])

    @property
    def shape(self) -> tuple[int, int]:
        return self.blocks[0].shape[0], int(self._ends[-1])

    def matvec(self, weights: np.ndarray) -> np.ndarray:
        return np.sum(self._each("matvec", np.split(weights, self._ends[:-1], axis=-1)), axis=0)

    def rmatvec(self, coefficients: np.ndarray) -> np.ndarray:
        return np.concatenate(self._each("rmatvec", [coefficients] * len(self.blocks)), axis=-1)

    def squares(self, weights: np.ndarray) -> np.ndarray:
        return np.sum(self._each("squares", np.split(weights, self._ends[:-1])), axis=0)

    def _each(self, method: str, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        spend(sum(block.work(each) for block, each in zip(self.blocks, arguments, strict=True)))
        # A common scale keeps the arguments within the range of float32.
        scale = max(float(np.abs(argument).max()) for argument in arguments) or 1.0
        results = [
            _block_product(block, (argument / scale).astype(np.float32), method, self._mesh)
            for block, argument in zip(self.blocks, arguments, strict=True)
        ]
        return [scale * np.asarray(result, np.float64) for result in results]


def _product_work(stored: np.ndarray | jax.Array, vectors: np.ndarray) -> int:
    """Reading a byte of the matrix takes about as long as a multiplication."""
    return stored.nbytes + stored.size * math.prod(vectors.shape[:-1])


@functools.partial(Program, static_argnums=(2, 3))
def _block_product(block: FeatureMatrix, argument: Any, method: str, mesh: Mesh | None) -> Any:
    return gather(getattr(block, method)(argument), mesh)


@functools.partial(NestableProgram, static_argnums=2)
def _all_output_rows(embedding: Embedding, params: Params, mesh: Mesh | None) -> jax.Array:
    def rows(embedding: Embedding, params: Params) -> jax.Array:
        # A product with few particles at a time would be limited by memory traffic.
        size = max(embedding.tile, HOST_TILE if embedding.has_factors else 1)
        return map_tiles(functools.partial(_output_rows, embedding), params, size)

    return map_particles(rows, embedding, params, mesh)


@NestableProgram
def _predict(embedding: Embedding, params: Params) -> jax.Array:
    return embedding.predict(params)


def _one_particle(leaf: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype)


def _output_rows(embedding: Embedding, tile: Params) -> jax.Array:
    """Φ with one row for each particle."""
    return embedding.outputs(tile).reshape(-1, count_particles(tile)).T
