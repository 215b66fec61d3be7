"""H(u) = P·φ(Z u) + γ·c for the hidden weights of a cloud, which change at every step.

A step takes many products with H. So it stores a value for each type or for each example, whichever
is quicker, unless there are too many. Each device holds the columns of its own particles.
"""

import jax
import jax.numpy as jnp

from mfgnn.arrays import Tensor, blocked_matmul, matmul, pytree, static
from mfgnn.embedding.base import Embedding
from mfgnn.embedding.devices import map_particles, unshard
from mfgnn.embedding.factors import Factors, features, transposed
from mfgnn.embedding.matrices import HOST_TILE, TiledMatrix, capacity, output_rows, unit_weight
from mfgnn.embedding.tiles import map_tiles, pad_particles
from mfgnn.linalg.features import FeatureMatrix, StoredMatrix
from mfgnn.model.networks import (
    Network,
    constant_feature,
    join,
    split,
    with_output_weights,
)

# Pooling every particle costs more than the products with up to so many types for each example.
_TYPES_PER_EXAMPLE = 2


def stored_size(embedding: Embedding, num_particles: int) -> int:
    """How many values `hidden_features` stores for each particle, which may be none."""
    size = embedding.cost if _is_by_type(embedding) else embedding.num_examples
    return size if num_particles <= capacity(size) else 0


def _is_by_type(embedding: Embedding) -> bool:
    network = unshard(embedding)[0].network
    has_dense_types = network is not None and not network.fingerprint
    return has_dense_types and embedding.cost <= _TYPES_PER_EXAMPLE * embedding.num_examples


def hidden_features(embedding: Embedding, hidden: Tensor) -> FeatureMatrix:
    """H at the rows of ``hidden``, for a model with output weights, in JAX."""
    local, mesh = unshard(embedding)
    model, by_type = local.head, _is_by_type(embedding)
    assert model is not None
    if not stored_size(embedding, len(hidden)):
        return ComputedFeatures(embedding, hidden, model)

    def evaluate(local: Embedding, hidden: jax.Array) -> jax.Array:
        if by_type:
            return features(model, hidden, local.require_factors().types)
        tile = max(local.tile, HOST_TILE if local.network else 1)
        rows = map_tiles(lambda each: output_rows(local, each), join(hidden, 1.0), tile)
        return rows / unit_weight(model)

    padded = pad_particles(hidden, len(hidden) + -len(hidden) % (mesh.size if mesh else 1))
    values = map_particles(evaluate, local, padded, mesh)[: len(hidden)]
    return _TypeFeatures(values, local.require_factors()) if by_type else StoredMatrix((values,))


@pytree
class _TypeFeatures(FeatureMatrix):
    """H from φ(U Zᵀ), which is particles × types."""

    values: jax.Array
    factors: Factors

    @property
    def shape(self) -> tuple[int, int]:
        return self.factors.pooling.num_examples, len(self.values)

    def matvec(self, weights: Tensor) -> Tensor:
        sums = blocked_matmul(jnp.atleast_2d(weights), self.values)
        pooled = self.factors.pooling.pool(transposed(sums)).T.reshape(*weights.shape[:-1], -1)
        return pooled + self._intercept_term(weights)

    def rmatvec(self, coefficients: Tensor) -> Tensor:
        on_types = self.factors.pooling.unpool(jnp.atleast_2d(coefficients).T)
        sums = matmul(self.values, on_types).T.reshape(*coefficients.shape[:-1], -1)
        return sums + self._intercept_term(coefficients)

    def squares(self, weights: Tensor) -> Tensor:
        pooled = self.factors.pooling.pool(self.values.T) + constant_feature(self.factors.model)
        return matmul(pooled**2, weights)

    def _intercept_term(self, vectors: Tensor) -> Tensor:
        return constant_feature(self.factors.model) * vectors.sum(axis=-1, keepdims=True)


@pytree
class ComputedFeatures(FeatureMatrix):
    """H without storage. A product is one pass of the network, with an output for each vector."""

    embedding: Embedding
    hidden: Tensor
    model: Network = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.embedding.num_examples, len(self.hidden)

    def matvec(self, weights: Tensor) -> Tensor:
        params, masses = with_output_weights(self.model, self.hidden, jnp.atleast_2d(weights).T)
        sums = self.embedding.weighted_sum(params, jnp.asarray(masses))
        return sums.T.reshape(*weights.shape[:-1], -1)

    def rmatvec(self, coefficients: Tensor) -> Tensor:
        # Since a'(0) = 1, the gradient in b at b = 0 is Hᵀ·coefficients.
        cotangent = jnp.atleast_2d(coefficients).T
        size = cotangent.shape[1]
        at_zero = join(self.hidden, jnp.zeros((len(self.hidden), size))).astype("float32")
        sums = split(self.embedding.pullback(at_zero, cotangent), size)[1]
        return sums.T.reshape(*coefficients.shape[:-1], -1)

    def squares(self, weights: Tensor) -> Tensor:
        params, scale = join(self.hidden, 1.0), 1 / unit_weight(self.model)
        return TiledMatrix(self.embedding, params, None, scale, self.shape[0]).squares(weights)
