"""`select_model` as scikit-learn estimators."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from mfgnn.errors import InputError
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.dataset import GraphDataset
from mfgnn.graphs.readers.pyg import data_objects
from mfgnn.graphs.targets import (
    as_regression,
    check_targets,
    class_labels,
    class_names,
    is_missing,
    known_labels,
)
from mfgnn.model.filters import Filter
from mfgnn.model.fingerprints import Fingerprint
from mfgnn.model.networks import Network
from mfgnn.model.neuron import Neuron
from mfgnn.selection import TOLERANCE
from mfgnn.selection.select import select_model

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.metrics import r2_score
    from sklearn.utils.validation import check_is_fitted, check_random_state
except ImportError:
    # The classes must exist all the same, or ``from mfgnn import *`` would fail.
    BaseEstimator, ClassifierMixin, RegressorMixin = (type(name, (), {}) for name in "ECR")
    check_is_fitted = None

Graphs = Dataset | Iterable[object]
_SEARCHED = ("hops", "filter", "readout", "input_scale", "output_scale", "intercept", "degree_bins")


class _GibbsEstimator:
    def __init__(
        self,
        *,
        alpha: float | None = None,
        hops: Sequence[int] | None = None,
        filter: str | Filter | None = None,
        readout: str | None = None,
        input_scale: float | None = None,
        output_scale: float | None = None,
        intercept: float | None = None,
        degree_bins: int | None = None,
        bias_scale: float | None = None,
        network: type[Network] | str | Neuron = "gcn",
        activation: str | Callable[[jax.Array], jax.Array] = "erf",
        fingerprint: Fingerprint | Literal["auto"] | None = "auto",
        class_weight: Mapping[Any, float] | str | None = None,
        tolerance: float = TOLERANCE,
        features: str | Sequence[str] = (),
        node_labels: str | Sequence[str] = (),
        categorical: bool | Sequence[int] | None = None,
        ignore_edge_weights: bool = False,
        random_state: int | np.random.RandomState | None = 0,
        progress: bool = False,
    ) -> None:
        """Keeps the arguments for `fit`.

        Args:
            alpha: The inverse temperature α.
            hops: As in `GCN`.
            filter: As in `GCN`.
            readout: As in `GCN`.
            input_scale: As in `GCN`.
            output_scale: As in `GCN`.
            intercept: As in `GCN`.
            degree_bins: As in `GCN`.
            bias_scale: As in `GCN`. It is not searched: None keeps it at the input scale.
            network: ``"gcn"``, ``"mpgnn"`` or a `Neuron`, as in `select_model`.
            activation: As in `GCN`.
            fingerprint: As in `GCN`, or ``"auto"`` to choose it.
            class_weight: For a classifier, as for `select_model`.
            tolerance: As for `select_model`.
            features: For networkx graphs, the node attributes that hold numbers.
            node_labels: For networkx graphs, the node attributes that hold categories.
            categorical: For PyTorch Geometric graphs, the columns of ``x`` that hold categories,
                or True for all.
            ignore_edge_weights: For graphs of either library, whether to give every edge weight 1.
            random_state: A seed, a NumPy ``RandomState``, or None for NumPy's global one.
            progress: Whether to show progress on stderr.
        """
        if check_is_fitted is None:
            raise ImportError(
                f'{type(self).__name__} needs scikit-learn: install "mfgnn[sklearn]".'
            )
        self.alpha, self.hops, self.filter, self.readout = alpha, hops, filter, readout
        self.input_scale, self.output_scale, self.intercept = input_scale, output_scale, intercept
        self.network, self.activation, self.tolerance = network, activation, tolerance
        self.degree_bins, self.features, self.node_labels = degree_bins, features, node_labels
        self.categorical, self.ignore_edge_weights = categorical, ignore_edge_weights
        self.bias_scale, self.random_state, self.progress = bias_scale, random_state, progress
        self.fingerprint, self.class_weight = fingerprint, class_weight

    def fit(
        self, X: Graphs, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Chooses whatever was left as None, and fits the model.

        Args:
            X: A `GraphDataset` or a `NodeDataset`; or a list of them, of SMILES, of networkx
                graphs, or of PyTorch Geometric ``Data``, also as a ``Batch`` or a ``DataLoader``.
            y: The class or the targets of each example; by default their own.
            sample_weight: The weight of each example in the risk.

        Returns:
            The estimator.
        """
        regression = isinstance(self, RegressorMixin)
        data = self._as_dataset(X, y, regression=regression)
        if regression or y is not None:
            data = data.with_labels(data.raw_labels if y is None else y, regression=regression)
        if data.schema.has_real_targets and not regression:
            raise InputError("A classifier needs classes. For real targets use GibbsRegressor.")
        seed = check_random_state(self.random_state).randint(2**31)
        fixed = {name: value for name in _SEARCHED if (value := getattr(self, name)) is not None}
        if not isinstance(self.network, Neuron):
            fixed |= {"activation": self.activation, "bias_scale": self.bias_scale}
        if self.fingerprint != "auto":
            fixed["fingerprint"] = self.fingerprint
        self.selection_ = select_model(
            data,
            key=jax.random.key(seed),
            network=self.network,
            alpha=self.alpha,
            sample_weight=sample_weight,
            class_weight=self.class_weight,
            tolerance=self.tolerance,
            progress=self.progress,
            **fixed,
        )
        return self

    def predict(self, X: Graphs) -> np.ndarray:
        """Predicts the classes with a classifier, and the targets with a regressor.

        Args:
            X: Graphs, as for `fit`.

        Returns:
            One for each example, or examples × targets if there are several.
        """
        graphs, measure = self._new_graphs(X), self.selection_.measure
        if isinstance(self, RegressorMixin):
            return np.asarray(measure.predict(graphs))
        return measure.predict_classes(graphs)

    def score(
        self, X: Graphs, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """The accuracy of a classifier, or the coefficient of determination R² of a regressor.

        Missing labels are left out. With several targets it is the mean of their scores.

        Args:
            X: Graphs, as for `fit`.
            y: Their targets; by default their own.
            sample_weight: A weight for each graph.

        Returns:
            The score.
        """
        regression = isinstance(self, RegressorMixin)
        if y is None:
            check_is_fitted(self, "selection_")
            X = self._as_dataset(X, None, like=self.selection_, ignore_unknown_node_labels=True)
            y = X.raw_labels
            if X.classes is not None and not regression:
                # Under one_vs_rest, the raw labels are not the classes.
                names = class_names(X.classes, np.nan_to_num(X.labels))
                y = np.ma.array(names, mask=~X.is_labelled)
        predictions = self.predict(X)
        size = len(predictions)
        targets = check_targets(y, size, "y", "example").reshape(size, -1)
        weights = np.ones(size) if sample_weight is None else np.asarray(sample_weight)
        metric = r2_score if regression else _accuracy
        scores = [
            metric(known_labels(true), predicted[known], sample_weight=weights[known])
            for true, predicted in zip(targets.T, predictions.reshape(size, -1).T, strict=True)
            if (known := ~is_missing(true)).any()
        ]
        if not scores:
            raise InputError("No example has a label, so there is nothing to score.")
        # One label has no R².
        return float(np.nanmean(scores))

    def _new_graphs(self, graphs: Graphs) -> Dataset:
        check_is_fitted(self, "selection_")
        graphs = _listed(graphs)
        # Zeros take the place of any labels that the graphs carry.
        like = dataclasses.replace(as_regression(self.selection_.problem.schema), targets=())
        # A fold can hold a rare node label that its training set lacks.
        return self._as_dataset(
            graphs, np.zeros(len(graphs)), like=like, ignore_unknown_node_labels=True
        )

    def _as_dataset(self, graphs: Graphs, labels: ArrayLike | None, **options: Any) -> Dataset:
        if isinstance(graphs := _listed(graphs), Dataset):
            return graphs
        first = next(iter(graphs), None)
        if isinstance(first, Dataset):
            return type(first).concatenate(graphs)
        options["ignore_edge_weights"] = self.ignore_edge_weights
        if isinstance(first, str):
            return GraphDataset.from_smiles(graphs, labels, **options)
        if hasattr(first, "edge_index"):
            return GraphDataset.from_pyg(graphs, labels, categorical=self.categorical, **options)
        if hasattr(first, "nodes"):
            options.update(features=self.features, node_labels=self.node_labels)
            return GraphDataset.from_networkx(graphs, labels, **options)
        raise InputError(
            "X must be a GraphDataset, or a list of SMILES or of networkx or PyTorch Geometric "
            f"graphs, but it holds {first!r:.40}."
        )


def _accuracy(true: np.ndarray, predicted: np.ndarray, *, sample_weight: np.ndarray) -> float:
    return float(np.average(true.astype(object) == predicted, weights=sample_weight))


def _listed(graphs: Graphs) -> Dataset | list[Any]:
    """A data set as it is, and anything else as a list with an entry for each graph."""
    if isinstance(graphs, Dataset):
        return graphs
    if hasattr(graphs, "edge_index") or hasattr(graphs, "sampler"):
        return data_objects(graphs)
    # The letters of one SMILES may each be a molecule too.
    graphs = [graphs] if isinstance(graphs, str) else list(graphs)
    return data_objects(graphs) if graphs and hasattr(graphs[0], "edge_index") else graphs


class GibbsClassifier(_GibbsEstimator, ClassifierMixin, BaseEstimator):
    """A classifier of graphs or nodes, for scikit-learn. It needs ``mfgnn[sklearn]``.

    `fit` calls `select_model`, which chooses each of the first eight arguments that is None.

    Attributes:
        selection_: The `Selection` that `fit` made.

    Examples:
        >>> from sklearn.model_selection import cross_val_score
        >>> data = mf.load("learnable")[:90]
        >>> model = mf.GibbsClassifier(hops=(0, 1), filter="sym", readout="mean", output_scale=100)
        >>> bool(cross_val_score(model, data, data.raw_labels, cv=2).mean() > 0.6)
        True
    """

    @property
    def classes_(self) -> np.ndarray:
        """The classes, in the order of the columns of `predict_proba`."""
        check_is_fitted(self, "selection_")
        schema = self.selection_.problem.schema
        classes = schema.classes or schema.binary_targets
        return class_names(classes, class_labels(classes))

    def decision_function(self, X: Graphs) -> np.ndarray:
        """The log odds of the second class of two, or else the logit of each class.

        Args:
            X: Graphs, as for `fit`.

        Returns:
            One number for each example, or examples × classes.
        """
        graphs = self._new_graphs(X)
        return np.asarray(self.selection_.measure.predict(graphs))

    def predict_proba(self, X: Graphs) -> np.ndarray:
        """Predicts the probability of each class.

        Args:
            X: Graphs, as for `fit`.

        Returns:
            Graphs × classes. For several tasks, graphs × tasks, with that of the second class.
        """
        graphs = self._new_graphs(X)
        return self.selection_.measure.predict_proba(graphs)

    def predict_set(self, X: Graphs, level: float = 0.9) -> np.ndarray:
        """Predicts the plausible classes of each example. `FittedModel` says what that assumes.

        Args:
            X: Graphs, as for `fit`.
            level: The share of the sets that are to hold the true class.

        Returns:
            Booleans, as graphs × classes; for several tasks, graphs × tasks × 2.
        """
        graphs = self._new_graphs(X)
        return self.selection_.predict_set(graphs, level)


class GibbsRegressor(_GibbsEstimator, RegressorMixin, BaseEstimator):
    """A regressor on graphs or nodes, for scikit-learn. It needs ``mfgnn[sklearn]``.

    `fit` calls `select_model`, which chooses each of the first eight arguments that is None.

    Attributes:
        selection_: The `Selection` that `fit` made.
    """

    def predict_interval(self, X: Graphs, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Predicts an interval for each target. `FittedModel` says what that assumes.

        Args:
            X: Graphs, as for `fit`.
            level: The share of the targets that the intervals are to cover.

        Returns:
            The lower and the upper ends, each in the shape of the predictions.
        """
        graphs = self._new_graphs(X)
        return self.selection_.predict_interval(graphs, level)
