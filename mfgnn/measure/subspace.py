"""Reduces a problem with few node types to the span of their embeddings.

The density of u depends on the data only through Z·u. Under an isotropic Gaussian prior, the part
of u outside the span of Z's rows therefore keeps its prior, and is independent of the rest. A point
then holds its coordinates x in an orthonormal basis B of the span. For any other z, u·z has the law
of x·Bz + ξ·|z − BᵀBz| with one standard normal ξ, which is all that a prediction needs.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arrays import Tensor, matmul, namespace
from mfgnn.compilation import NestableProgram
from mfgnn.embedding.base import Embedding
from mfgnn.embedding.embed import from_factors, with_types
from mfgnn.embedding.factors import Factors
from mfgnn.measure.density import Density, MarginalDensity
from mfgnn.model.priors import Gaussian, num_coordinates

# In fewer dimensions, or unless they are at least halved, nothing is gained.
_MIN_DIMENSION = 64


def reduced(density: Density, embedding: Embedding) -> tuple[Density, Embedding, np.ndarray | None]:
    """Both in the coordinates of B, and B as rank × dimension; or as they were, and None."""
    if not isinstance(density, MarginalDensity) or (factors := embedding.factors()) is None:
        return density, embedding, None
    rank, dimension = factors.types.shape
    is_isotropic = isinstance(density.prior, Gaussian) and num_coordinates(density.prior) is None
    if not is_isotropic or dimension < max(2 * rank, _MIN_DIMENSION):
        return density, embedding, None
    factors = factors.on_host()
    basis, coordinates = np.linalg.qr(factors.types.T)
    embedding = from_factors(Factors(coordinates.T, factors.pooling, factors.model))
    return dataclasses.replace(density, dimension=rank), embedding, basis.T.astype(np.float32)


def project(factors: Factors, basis: Tensor) -> Embedding:
    """The embedding on which the points (x, ξ) predict, from factors on the device."""
    inside = matmul(factors.types, basis.T)
    outside = jnp.linalg.norm(factors.types - matmul(inside, basis), axis=1, keepdims=True)
    return with_types(factors, jnp.hstack([inside, outside]))


def complete(points: Tensor, basis: Tensor | None) -> Tensor:
    """The points (x, ξ) in all dimensions, with the same draws from the prior in every call."""
    if basis is None:
        return points
    return namespace(points).asarray(_complete(points, basis))


@NestableProgram
def _complete(points: jax.Array, basis: jax.Array) -> jax.Array:
    draws = jax.random.normal(jax.random.key(0), (len(points), basis.shape[1]), points.dtype)
    return draws + matmul(points[:, :-1] - matmul(draws, basis.T), basis)
