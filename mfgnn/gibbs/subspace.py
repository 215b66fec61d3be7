"""Reduces a problem with few node types to the span of their embeddings.

The density of u depends on the data only through Z·u. Under an isotropic Gaussian prior, the part
of u outside the span of Z's rows therefore keeps its prior, and is independent of the rest.
"""

from typing import NamedTuple

import numpy as np

from mfgnn.embedding.base import Embedding
from mfgnn.embedding.embed import from_factors
from mfgnn.embedding.factors import Factors
from mfgnn.gibbs.density import Density, MarginalDensity
from mfgnn.model.priors import Gaussian, num_coordinates

# In fewer dimensions, nothing is gained.
_MIN_DIMENSION = 64
_POINTS_AT_ONCE = 1024


class Subspace(NamedTuple):
    """The density and the kernel in the coordinates of an orthonormal basis, or as they were."""

    density: Density
    embedding: Embedding
    basis: np.ndarray | None = None
    """Rank × dimension."""

    @classmethod
    def of(cls, density: Density, embedding: Embedding) -> "Subspace":
        """The span of the types, if that at least halves the dimension."""
        if not isinstance(density, MarginalDensity) or (factors := embedding.factors()) is None:
            return cls(density, embedding)
        prior, num_types = density.family.prior, len(factors.types)
        is_isotropic = isinstance(prior, Gaussian) and num_coordinates(prior) is None
        if not is_isotropic or density.dimension < max(2 * num_types, _MIN_DIMENSION):
            return cls(density, embedding)
        factors = factors.on_host()
        basis, coordinates = np.linalg.qr(factors.types.T)
        reduced = from_factors(Factors(coordinates.T, factors.pooling, factors.model))
        return cls(MarginalDensity(density.family, num_types), reduced, basis.T.astype(np.float32))

    def complete(self, points: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """The points in all dimensions, with the others drawn from the prior."""
        if self.basis is None:
            return points
        whole = generator.standard_normal((len(points), self.basis.shape[1]), np.float32)
        for start in range(0, len(points), _POINTS_AT_ONCE):
            some = slice(start, start + _POINTS_AT_ONCE)
            whole[some] += (points[some] - whole[some] @ self.basis.T) @ self.basis
        return whole
