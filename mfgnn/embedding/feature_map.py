"""The built-in networks as f = P·φ(Z Uᵀ)·A/h, one tile of particles at a time."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mfgnn.arrays import Tensor, backend, is_traced, materialised, matmul, pytree, static
from mfgnn.embedding.base import (
    Count,
    Embedding,
    Masses,
    Outputs,
    PerExample,
    Potential,
    Slope,
    squeeze_outputs,
)
from mfgnn.embedding.factors import (
    FUSED_DIMENSION,
    WRITTEN_OUT_DIMENSION,
    DensePooling,
    Factors,
    Pooling,
    inner_products,
    transposed,
)
from mfgnn.embedding.tiles import map_tiles, particles_per_sum, sum_tiles, tile_sizes
from mfgnn.model.activations import with_slopes
from mfgnn.model.networks import Network, constant_feature, join, split

Particles: TypeAlias = Float[Array, "particles size"]
Hidden: TypeAlias = Float[Array, "particles dim"]
PerParticle: TypeAlias = Float[Array, "particles outputs"]
# The types are last, because a loop over a last axis of length one is not vectorised.
PerType: TypeAlias = Float[Array, "outputs types"]


@pytree
class FeatureMap(Embedding):
    """Distinct node embeddings Z, stored transposed, and the matrix P that pools them.

    An intercept is one more column of P, on which φ is 1. It is constant, so it is not stored.
    """

    types: Float[Tensor, "dim types"]
    pooling: Pooling
    model: Network = static()
    fused: bool | None = static(default=None)
    """Whether to use `_FusedActivations`. By default a GPU does, for few features."""

    @property
    def num_examples(self) -> int:
        return self.pooling.num_examples

    @property
    def cost(self) -> int:
        return self.types.shape[-1]

    def outputs(self, params: Particles) -> Outputs:
        hidden, output = self._weights(params)
        pooled = self.pooling.pool(self._stored_activations(hidden, particles_last=True).values)
        return self._with_intercept(pooled, 1)[:, None] * output.T

    def num_outputs(self, template: jax.ShapeDtypeStruct) -> int:
        return template.shape[-1] - self.types.shape[-2]

    def weighted_sum(self, params: Particles, masses: Masses) -> PerExample:
        def on_tile(tile: tuple[Hidden, PerParticle], masses: Masses) -> PerType:
            return self._activations(*tile).sum_over_particles(masses[:, None] * tile[1])

        weights, size = self._weights(params), particles_per_sum(self.cost)
        pooled = self._pool(sum_tiles(on_tile, weights, masses, size))
        return self._with_intercept(pooled, masses[:, None] * weights[1])

    def potential_and_pullback(
        self, params: Particles, cotangent: PerExample
    ) -> tuple[Potential, Particles]:
        weights, on_types = self._weights(params), self._unpool(cotangent)
        in_output, in_hidden = map_tiles(
            lambda tile: self._activations(*tile).gradients(self.types, tile[1], on_types),
            weights,
            particles_per_sum(self.cost),
        )
        in_output = self._with_intercept(in_output, cotangent)
        # The potential is linear in A.
        return jnp.sum(weights[1] * in_output, 1), self._chain_rule(params, in_output, in_hidden)

    def gradient(
        self, params: Particles, masses: Masses, slope: Slope, *rows: jax.Array
    ) -> Particles:
        if len(params) * self.cost > tile_sizes().stored:
            return super().gradient(params, masses, slope, *rows)
        hidden, output = self._weights(params)
        activations = self._activations(hidden, output)
        weighted = masses[:, None] * output
        pooled = self._pool(activations.sum_over_particles(weighted))
        cotangent = slope(self._with_intercept(pooled, weighted), *rows)
        in_output, in_hidden = activations.gradients(self.types, output, self._unpool(cotangent))
        return self._chain_rule(params, self._with_intercept(in_output, cotangent), in_hidden)

    def select(self, examples: Int[Array, " selected"], count: Count = None) -> Embedding:
        if count is not None or not isinstance(self.pooling, DensePooling):
            return super().select(examples, count)
        return FeatureMap(self.types, DensePooling(self.pooling.matrix[examples]), self.model)

    @property
    def network(self) -> Network:
        return self.model

    def factors(self) -> Factors:
        # A view on the host compiles nothing.
        types = self.types if is_traced(self.types) else np.asarray(self.types)
        return Factors(types.T, self.pooling, self.model)

    def _pool(self, values: PerType) -> PerExample:
        return self.pooling.pool(transposed(values))

    def _unpool(self, values: PerExample) -> Float[Array, "... types"]:
        """Pᵀ·values. One output gives a vector, or each tile would make its own copy of one."""
        return transposed(squeeze_outputs(self.pooling.unpool(values)))

    def _with_intercept(self, values: jax.Array, terms: int | jax.Array) -> jax.Array:
        """A product with P or Pᵀ plus the part of the constant column, which sums ``terms``."""
        if not self.model.intercept:
            return values
        return values + constant_feature(self.model) * jnp.atleast_1d(terms).sum(axis=0)

    def _split(self, params: Particles) -> tuple[Hidden, PerParticle]:
        return split(params, num_outputs=params.shape[-1] - len(self.types))

    def _weights(self, params: Particles) -> tuple[Hidden, PerParticle]:
        """U and A."""
        hidden, raw = self._split(params)
        return hidden, self.model.output_weight(raw)

    def _activations(
        self, hidden: Hidden, output: PerParticle
    ) -> "_Activations | _FusedActivations":
        fused = backend() == "gpu" if self.fused is None else self.fused
        if fused and len(self.types) <= FUSED_DIMENSION and output.shape[1] == 1:
            return _FusedActivations(self.types, hidden, self.model)
        return self._stored_activations(hidden)

    def _stored_activations(self, hidden: Hidden, particles_last: bool = False) -> "_Activations":
        # The vector units run along the last axis. With the types there, the sums over them have
        # short rows and take up to twice as long, so that layout is only for few particles.
        particles_last |= len(hidden) >= min(self.cost, tile_sizes().particles_last)
        sides = [self.types, transposed(hidden)]
        if particles_last and len(self.types) <= WRITTEN_OUT_DIMENSION:
            # Or every type would read the particles with a stride, 1.8 times as slowly.
            sides[1] = materialised(transposed(hidden))
        inputs = inner_products(*(sides if particles_last else sides[::-1]))
        return _Activations(*with_slopes(self.model.activate, inputs), particles_last)

    def _chain_rule(self, params: Particles, output: PerParticle, hidden: Hidden) -> Particles:
        """The gradient in (u, b), from those in a(b) and in u."""
        raw = self._split(params)[1]
        return join(hidden, output * with_slopes(self.model.output_weight, raw)[1])


class _Activations(NamedTuple):
    """φ(u·z) and φ'(u·z) on one tile, as types × particles or as particles × types."""

    values: jax.Array
    slopes: jax.Array
    particles_last: bool

    def sum_over_particles(self, weights: PerParticle) -> PerType:
        """Σ_p weight_p·φ(u_p·z)."""
        if self.particles_last:
            return transposed(matmul(self.values, weights))
        return matmul(transposed(weights), self.values)

    def gradients(
        self, types: Float[Tensor, "dim types"], output: PerParticle, cotangent: jax.Array
    ) -> tuple[PerParticle, Hidden]:
        """The gradients of Σ_t (cotangent_t·a)·φ(u·z_t) in a and in u.

        In this order, the compiler lets the slopes overwrite the values in the cache.
        """
        in_output = self._sum_over_types(cotangent, self.values)
        if cotangent.ndim > 1:
            sides = (cotangent, transposed(output))
            coupling = inner_products(*(sides if self.particles_last else sides[::-1]))
            return in_output, self._sum_over_types(types, coupling * self.slopes)
        # With one output, cotangent·a is an outer product, and needs no pass over the tile.
        if self.particles_last or len(types) > FUSED_DIMENSION:
            sums = self._sum_over_types(types * cotangent, self.slopes)
        else:
            # A sum for each entry of u saves an eighth of the force. With the particles last, JAX
            # 0.10.1 would take it with a stride, and the force up to 14 times as long.
            each = [self._sum_over_types(z * cotangent, self.slopes) for z in types]
            sums = jnp.stack(each, axis=1)
        return in_output[:, None], output * sums

    def _sum_over_types(
        self, rows: Float[Tensor, "... types"], tile: jax.Array
    ) -> Float[Array, "particles ..."]:
        if self.particles_last:
            return transposed(matmul(rows, tile))
        return matmul(tile, transposed(rows))


class _FusedActivations(NamedTuple):
    """The same sums for one output, each of which computes the activations again.

    A GPU then keeps them in registers. XLA writes them to memory if they enter a matrix product, or
    more than one sum. The two methods lay the tile out differently for that reason too.
    """

    types: Float[Tensor, "dim types"]
    hidden: Hidden
    model: Network

    def sum_over_particles(self, weights: PerParticle) -> PerType:
        values = self.model.activate(inner_products(self.types, self.hidden.T))
        return jnp.sum(values * weights.T, axis=1)[None]

    def gradients(
        self, types: Float[Tensor, "dim types"], output: PerParticle, cotangent: jax.Array
    ) -> tuple[PerParticle, Hidden]:
        def sum_over_types(row: Tensor, derivative: int) -> jax.Array:
            # The barrier hides that all sums have the same activations.
            hidden, row = jax.lax.optimization_barrier((self.hidden, row))
            tiles = with_slopes(self.model.activate, inner_products(hidden.T, types))
            return jnp.sum(tiles[derivative] * row, axis=1)

        in_output = sum_over_types(cotangent, 0)
        in_hidden = [sum_over_types(z * cotangent, 1) for z in types]
        return in_output[:, None], output * jnp.stack(in_hidden, axis=1)
