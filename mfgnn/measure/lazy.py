"""The Gibbs measure in the lazy limit, where its integrals have closed forms.

As γ → ∞ at a fixed α·γ², s(u) = θ·H(u) falls as 1/γ. To first order in s, the hidden weights keep
their prior and the output weight has the mean σ²·s(u), where σ² is its variance under the prior. So

    f = σ²·E_π H·s,    Cov(Φ) = σ²·E_π H·Hᵀ,    KL(m‖π) = σ²·E_π |s|²/2.

References:
    Chizat, Oyallon and Bach, "On lazy training in differentiable programming", NeurIPS 2019.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from mfgnn.arguments import overridden
from mfgnn.arrays import Tensor, is_traced, is_tracing, namespace, pytree, static, to_host
from mfgnn.embedding.base import Embedding, expand_outputs, squeeze_outputs
from mfgnn.embedding.factors import Factors, TraceableMatrix, as_matrix, traceable
from mfgnn.embedding.kernel import (
    CLOSED_FORMS,
    activation_means,
    cancelling_covariance,
    covariance_product,
    feature_means,
    scaled,
)
from mfgnn.embedding.kernel_factor import kernel_factor
from mfgnn.embedding.matrices import pooled_features
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.schema import Schema
from mfgnn.linalg.covariance import Covariance
from mfgnn.linalg.features import FeatureMatrix, StoredMatrix, for_outputs
from mfgnn.measure.base import embedding_for, predict_in_parts
from mfgnn.measure.density import MarginalDensity, why_unsupported
from mfgnn.measure.gibbs import FORMAT_VERSION, GibbsMeasure, check_version
from mfgnn.measure.weighted_points import RidgeSum
from mfgnn.model.networks import Network, constant_feature
from mfgnn.model.neuron import Model, Params
from mfgnn.model.priors import Gaussian, Prior
from mfgnn.status import Status

# A traced embedding has no factor of its kernel. So many draws from the prior stand in for it.
_NUM_DRAWS = 4096
# The nodes that are predicted together: enough for their kernel to go to the device.
_PART_NODES = 2**16


def why_no_kernel(model: Model, prior: Prior, num_outputs: int) -> str:
    """What the closed forms need and these lack, or "" if nothing."""
    if not isinstance(model, Network) or model.activation not in CLOSED_FORMS:
        return f"a GCN or an MPGNN with a built-in activation, not {model!r}"
    if not isinstance(prior, Gaussian) or overridden(prior, Gaussian):
        return f"a Gaussian prior, not {prior!r}"
    if why_unsupported(model, prior, num_outputs):
        return "the built-in activation and output weight, and one prior for all outputs"
    return ""


@pytree
class Expansion:
    """s as a sum over types, and the predictions that it gives in the lazy limit."""

    density: MarginalDensity = static()
    types: TraceableMatrix
    coefficients: Tensor
    offset: Tensor
    kl: Tensor

    @classmethod
    def of(cls, density: MarginalDensity, ridges: RidgeSum, kl: Tensor) -> "Expansion":
        """From a sum on the host. Sparse types take a form that JAX can trace."""
        return cls(density, traceable(ridges.types), ridges.coefficients, ridges.offset, kl)

    def ridges(self, *, on_host: bool) -> RidgeSum:
        """s. Sparse types are in SciPy on the host, and dense in JAX."""
        return RidgeSum(as_matrix(self.types, on_host=on_host), self.coefficients, self.offset)

    def natural_params_of(self, hidden: Tensor) -> Tensor:
        """s at hidden weights u."""
        return self.ridges(on_host=namespace(self, hidden) is np).at(self.density.model, hidden)

    def predict(
        self,
        factors: Factors,
        covariance: Callable[[Factors, Factors], np.ndarray] = cancelling_covariance,
    ) -> np.ndarray:
        """f as examples × outputs, for factors on the host."""
        (types, coefficients, _), std = self.ridges(on_host=True), self.density.prior_scale
        own = scaled(Factors(types, expand_outputs(coefficients).T, factors.model), std)
        factors, mean = scaled(factors, std), self._mean(own.types)
        sums = covariance(factors, own) + feature_means(factors)[:, None] * mean
        return self.density.output.variance * sums

    def predict_in_jax(self, factors: Factors) -> jax.Array:
        model, sides = factors.model, (factors, self.ridges(on_host=False))
        types, others = (self.density.scaled_types(jnp.float32(each.types)) for each in sides)
        coefficients, mean = jnp.float32(expand_outputs(self.coefficients)), self._mean(others)
        values = covariance_product(model, types, others, coefficients)
        values += activation_means(model, types)[:, None] * mean
        sums = factors.pooling.pool(values) + constant_feature(model) * mean
        return self.density.output.variance * sums

    def in_float64(self) -> "Expansion":
        return jax.tree.map(lambda x: x if x.dtype.kind == "i" else x.astype(float), to_host(self))

    def _mean(self, scaled_types: Tensor) -> Tensor:
        """E_π s."""
        return self.offset + activation_means(self.density.model, scaled_types) @ self.coefficients


@pytree
class LazyMeasure(GibbsMeasure):
    """A Gibbs measure in which u has its prior, and b given u is tilted by exp(s(u)·a(b))."""

    _law: Expansion  # type: ignore[assignment]

    @property
    def log_normaliser(self) -> Tensor:
        return self._law.kl

    @property
    def kl_to_prior(self) -> Tensor:
        return self._law.kl

    def predict(self, data: Dataset | Embedding) -> Tensor:
        law = self._law

        def on_part(embedding: Embedding) -> Tensor:
            if is_traced(law, embedding) or is_tracing():
                return squeeze_outputs(law.predict_in_jax(embedding.require_factors()))
            return squeeze_outputs(law.in_float64().predict(embedding.host_factors()))

        return predict_in_parts(self, data, on_part, _PART_NODES)

    def covariance(self, data: Dataset | Embedding) -> Covariance:
        embedding, density = embedding_for(self, data), self._law.density
        features: FeatureMatrix
        if is_traced(embedding) or is_tracing():
            shape = _NUM_DRAWS, density.dimension
            latent = np.random.default_rng(0).standard_normal(shape, np.float32)
            features = pooled_features(density.model, embedding, density.to_hidden(latent))
            variance = density.output.variance / _NUM_DRAWS
        else:
            features = StoredMatrix((kernel_factor(embedding, density.prior_scale).matrix.T,))
            variance = density.output.variance
        size = density.num_outputs
        zeros = squeeze_outputs(namespace(features).zeros((features.shape[1], size)))
        means = zeros if size > 1 else None
        return Covariance(for_outputs(features, size), zeros, zeros + variance, means)

    def _draws(self, size: int, generator: np.random.Generator) -> Params:
        law = self._law.in_float64()
        latent = generator.standard_normal((size, law.density.dimension))
        natural_params = np.asarray(law.natural_params_of(law.density.to_hidden(latent)))
        return law.density.complete(latent, natural_params, generator)

    def _log_ratio(self, params: Params) -> Tensor:
        density = self._law.density
        hidden, output = density.weights_of(params)
        natural_params = self._law.natural_params_of(hidden)
        exponent = (output * expand_outputs(natural_params)).sum(axis=1)
        return exponent - density.log_partition(natural_params)

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings: dict[str, Any] = {
            "version": FORMAT_VERSION,
            "status": self.status,
            "method": "lazy",
        }
        law = self._law.in_float64()
        arrays: dict[str, Any] = law.ridges(on_host=True)._asdict() | {"kl": law.kl}
        if scipy.sparse.issparse(types := arrays["types"]):
            settings["dimension"] = types.shape[1]
            arrays |= {"types": types.data, "columns": types.indices, "row starts": types.indptr}
        return settings, to_host(arrays)

    @classmethod
    def from_stored(
        cls,
        settings: Mapping[str, Any],
        arrays: Mapping[str, np.ndarray],
        *,
        model: Model,
        prior: Prior,
        schema: Schema | None,
    ) -> "LazyMeasure":
        check_version(settings)
        ridges = RidgeSum._make(arrays[name] for name in RidgeSum._fields)
        if "dimension" in settings:
            parts = ridges.types, arrays["columns"], arrays["row starts"]
            shape = len(ridges.coefficients), settings["dimension"]
            ridges = ridges._replace(types=scipy.sparse.csr_array(parts, shape))
        density = MarginalDensity.of(model, prior, ridges.offset.size, ridges.types.shape[1])
        status = int(Status.parse(settings["status"]))
        return cls(Expansion.of(density, ridges, arrays["kl"][()]), model, prior, schema, status)

    def __repr__(self) -> str:
        return f"GibbsMeasure({type(self.model).__name__}, lazy limit)"


def measure_class(settings: Mapping[str, Any]) -> type[GibbsMeasure]:
    """The class whose ``to_stored`` gave these settings."""
    return LazyMeasure if settings.get("method") == "lazy" else GibbsMeasure
