"""The Gibbs measure of a network at other scales than its own, which may be traced.

A network is static, so its scales cannot be. But the input scale only multiplies Z, and the output
scale only Φ.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mfgnn.arguments import optional, positive
from mfgnn.arrays import Scalar, Tensor, is_traced, pytree
from mfgnn.embedding.base import Embedding
from mfgnn.embedding.embed import with_types
from mfgnn.errors import InputError
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.schema import Schema
from mfgnn.linalg.covariance import Covariance
from mfgnn.measure.base import Measure, embedding_for, predict_in_parts
from mfgnn.measure.gibbs import GibbsMeasure
from mfgnn.model.networks import Network, has_input_scale
from mfgnn.model.neuron import Model, Params


class Scales(NamedTuple):
    """Factors on the columns of Z, and on Φ."""

    columns: Tensor
    output: Scalar

    @classmethod
    def of(
        cls, model: Network, dimension: int, input_scale: Scalar | None, output_scale: Scalar | None
    ) -> "Scales":
        """Those that give the model these scales, where None keeps its own."""
        if model.fingerprint:
            raise InputError("Exact cannot change the scales of a network with a fingerprint.")
        for name, scale in ("input_scale", input_scale), ("output_scale", output_scale):
            if not is_traced(scale):
                optional(positive)(name, scale)
        follows = has_input_scale(model, dimension)
        columns = 1.0 if input_scale is None else input_scale / model.input_scale
        output = 1.0 if output_scale is None else output_scale / model.output_scale
        return cls(jnp.where(follows, columns, 1).astype(jnp.float32), output)

    def embedding(self, embedding: Embedding) -> Embedding:
        factors = embedding.require_factors()
        return with_types(factors, factors.types * self.columns)


@pytree
class RescaledMeasure(Measure):
    """From `Exact.fit` with scales. It predicts and feeds the estimators, but draws no neurons."""

    _inner: GibbsMeasure
    _scales: Scales

    @property
    def model(self) -> Model:  # type: ignore[override]
        return self._inner.model

    @property
    def schema(self) -> Schema | None:  # type: ignore[override]
        return self._inner.schema

    @property
    def status(self) -> str:  # type: ignore[override]
        return self._inner.status

    @property
    def converged(self) -> bool | Tensor:
        return self._inner.converged

    @property
    def kl_to_prior(self) -> Tensor:
        return self._inner.kl_to_prior

    def predict(self, data: Dataset | Embedding) -> Tensor:
        def on_part(embedding: Embedding) -> Tensor:
            return self._scales.output * self._inner.predict(self._scales.embedding(embedding))

        return predict_in_parts(self, data, on_part)

    def covariance(self, data: Dataset | Embedding) -> Covariance:
        inner = self._inner.covariance(self._scales.embedding(embedding_for(self, data)))
        factor = self._scales.output
        moments = factor * inner.first_moments, factor**2 * inner.second_moments
        means = None if inner.means is None else factor * inner.means
        return Covariance(inner.features, *moments, means)

    def sample(self, key: jax.Array, n: int) -> Params:
        raise InputError("To draw neurons, give the network these scales, and solve again.")

    def __repr__(self) -> str:
        return f"RescaledMeasure({self._inner!r})"
