"""The interface that a cloud, a time average and the exact Gibbs measure share."""

import abc
from typing import Any

import jax
import numpy as np

from mfgnn.embedding.base import Embedding
from mfgnn.embedding.embed import embed
from mfgnn.errors import InputError
from mfgnn.graphs.dataset import GraphDataset
from mfgnn.graphs.schema import Schema
from mfgnn.model.neuron import Model, Params


class Covariance(abc.ABC):
    """Cov_m(Φ(w, X_i), Φ(w, X_j)) as an operator: the graphs × graphs matrix is never formed."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def __matmul__(self, vectors: Any) -> Any:
        """The product with a vector, or with a matrix of graphs × columns."""

    @abc.abstractmethod
    def diagonal(self) -> Any:
        """The variance of Φ on each graph."""

    def todense(self) -> Any:
        """The whole matrix, for a small data set."""
        return self @ np.eye(self.shape[0], dtype=np.float32)

    def __repr__(self) -> str:
        return f"Covariance(shape={self.shape})"


class Measure(abc.ABC):
    """A probability measure m over the neurons of a model.

    Attributes:
        model: The neuron.
        schema: The feature columns and classes that it was trained on, if they are known.
    """

    model: Model
    schema: Schema | None

    @property
    def num_replicas(self) -> int | None:
        """The length of the leading axis of predictions, or None if there is none."""
        return None

    @abc.abstractmethod
    def predict(self, data: GraphDataset | Embedding) -> Any:
        """f(X) = E_m Φ(w, X) for each graph."""

    @abc.abstractmethod
    def covariance(self, data: GraphDataset | Embedding) -> Covariance:
        """The covariance of Φ between graphs."""

    @abc.abstractmethod
    def sample(self, key: jax.Array, n: int) -> Params:
        """The parameters of ``n`` independent neurons, as `ParticleCloud` takes them."""

    def _embedded(self, data: GraphDataset | Embedding) -> Embedding:
        if isinstance(data, Embedding):
            return data
        if not isinstance(data, GraphDataset):
            raise InputError(f"Expected a GraphDataset, not {type(data).__name__}.")
        if self.schema is not None:
            self.schema.check_compatible(data.schema, targets=False)
        return embed(self.model, data)
