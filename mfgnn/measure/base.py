"""The interface that a cloud, a time average and the exact Gibbs measure share."""

import abc
from collections.abc import Callable
from typing import Protocol

import jax
import numpy as np

from mfgnn.arrays import Tensor, is_traced, namespace
from mfgnn.embedding.base import Embedding
from mfgnn.embedding.embed import embed, embed_in_parts
from mfgnn.errors import InputError
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.scaling import Values, scaled_like
from mfgnn.graphs.schema import Schema
from mfgnn.graphs.targets import class_names
from mfgnn.linalg.covariance import Covariance
from mfgnn.model.fingerprints import check_edge_labels
from mfgnn.model.losses import Loss
from mfgnn.model.networks import Network
from mfgnn.model.neuron import Model, Params
from mfgnn.model.standardisation import to_target_units
from mfgnn.model.tasks import LOSSES, as_loss, for_schema
from mfgnn.status import Status


class Measure(abc.ABC):
    """A probability measure m over the neurons of a model: a network of any width.

    Its prediction on a graph X is the mean output of its neurons:

        f_m(X) = E_{w~m} Φ(w, X)

    Attributes:
        model: The neuron.
        schema: The feature columns, classes and loss that it was trained on, if they are known.
        status: How the computation that gave it ended: ``"converged"``, a failure such as
            ``"trapped"`` (see `Run`), or ``"unknown"`` if nothing tested it. Estimators and bounds
            report a failure.
    """

    model: Model
    schema: Schema | None
    status: str = str(Status.UNKNOWN)

    @property
    def num_replicas(self) -> int | None:
        """The length of the leading axis of predictions, or None if there is none."""
        return None

    @abc.abstractmethod
    def predict(self, data: Dataset | Embedding) -> Tensor:
        """Computes the predictions f_m.

        Args:
            data: Graphs or nodes with the feature columns of the training data.

        Returns:
            One prediction for each example, after the axis of replicas if there is one. For more
            than two classes, or several targets, a last axis holds the outputs. Real targets are
            in their own units.
        """

    def predict_classes(self, data: Dataset, *, loss: Loss | str | None = None) -> np.ndarray:
        """Predicts classes, under the names that they had in the training data.

        Args:
            data: Examples with the feature columns of the training data. They need no labels.
            loss: A loss of your own that the measure was trained with, if it has its own rule.

        Returns:
            One of ``schema.classes`` for each example. For several tasks of two classes, examples ×
            tasks.
        """
        schema = self._schema_with_classes()
        outputs = np.asarray(self.predict(data))
        return predicted_classes(outputs, schema, as_loss(loss or "logistic"))

    def predict_proba(self, data: Dataset, *, loss: Loss | str | None = None) -> np.ndarray:
        """Predicts the probability of each class, by the loss that the measure was trained with.

        Args:
            data: Examples with the feature columns of the training data. They need no labels.
            loss: That loss, if it is your own or an older file does not record it. A cloud that was
                built by hand takes the logistic loss.

        Returns:
            Examples × classes, in the order of ``schema.classes``. For several tasks of two
            classes, examples × tasks, with the probability of the second class.

        Raises:
            ValueError: If the loss defines no probabilities, as the squared loss does not.
        """
        schema = self._schema_with_classes()
        if (given := loss or LOSSES.get(schema.loss or "logistic")) is None:
            raise InputError(
                "This measure does not hold the loss that it was trained with. Give it as loss=, "
                'such as loss="logistic".'
            )
        outputs = np.asarray(self.predict(data), np.float64)
        return for_schema(as_loss(given), schema).probabilities(outputs)

    def _schema_with_classes(self) -> Schema:
        if self.schema is None or self.schema.has_real_targets:
            raise InputError("This measure was not trained on classes. Use predict.")
        return self.schema

    @abc.abstractmethod
    def covariance(self, data: Dataset | Embedding) -> Covariance:
        """The covariance Cov_m(Φ(w, X_i), Φ(w, X_j)) between graphs, as an operator.

        Args:
            data: Graphs or nodes with the feature columns of the training data.

        Returns:
            An operator with ``shape``, ``@``, ``diagonal()`` and ``todense()``. With C outputs,
            row i·C + c is output c of example i.
        """

    @abc.abstractmethod
    def sample(self, key: jax.Array, n: int) -> Params:
        """Draws independent neurons.

        Args:
            key: A random key.
            n: How many.

        Returns:
            Their parameters, as `ParticleCloud` takes them.
        """


class HasMeasure(Protocol):
    """A run, a solution or a selection."""

    @property
    def measure(self) -> Measure: ...


def predicted_classes(outputs: np.ndarray, schema: Schema, loss: Loss) -> np.ndarray:
    """The raw class that each prediction stands for."""
    labels = np.asarray(for_schema(loss, schema).predicted_label(outputs))
    return class_names(schema.classes or schema.binary_targets, labels)


def embedding_for(measure: Measure, data: Dataset | Embedding) -> Embedding:
    """The measure's model on these examples, if they are like its training data."""
    if isinstance(data, Embedding):
        return data
    return embed(measure.model, checked_data(measure, data))


def predict_in_parts(
    measure: Measure,
    data: Dataset | Embedding,
    predict: Callable[[Embedding], Values],
    part_size: int | None = None,
) -> Values:
    """``predict`` of `embedding_for`, for a part of a large node task at a time.

    An embedding gives f as the loss takes it, and a data set gives it in the targets' units.
    """
    if isinstance(data, Embedding):
        return predict(data)
    parts = list(
        map(predict, embed_in_parts(measure.model, checked_data(measure, data), part_size))
    )
    return to_target_units(measure.model.target_scaling, _joined(measure, parts, len(data)))


def _joined(measure: Measure, parts: list[Values], size: int) -> Values:
    if len(parts) == 1:
        return parts[0]
    numpy, axis = namespace(parts), 0 if measure.num_replicas is None else 1
    # NumPy joins them, since each number of parts would be a compilation.
    joined = numpy.concatenate(parts, axis) if is_traced(parts) else np.concatenate(parts, axis)
    return numpy.asarray(joined.take(np.arange(size), axis))


def checked_data(measure: Measure, data: Dataset) -> Dataset:
    """The data under the measure's scaling. Raises if they are unlike its training data."""
    if not isinstance(data, Dataset):
        raise InputError(f"Expected a GraphDataset or a NodeDataset, not {type(data).__name__}.")
    if measure.schema is not None:
        data = scaled_like(data, measure.schema)
        measure.schema.check_compatible(data.schema, targets=False)
        if isinstance(measure.model, Network) and measure.model.fingerprint:
            check_edge_labels(measure.schema, data)
    return data
