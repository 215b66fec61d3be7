"""What data sets of graphs and of nodes share: labels, subsets, splits and summaries."""

import abc
import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, Self

import jax
import jraph
import numpy as np
from numpy.typing import ArrayLike

from mfgnn.arguments import count
from mfgnn.errors import InputError
from mfgnn.graphs import batches, targets
from mfgnn.graphs.scaling import Data, Unscaled, for_training, scaled_like, with_fixed_scaling
from mfgnn.graphs.schema import Schema, Symbol, format_values
from mfgnn.graphs.splits import Splits, fold_indices, reindex, split_indices
from mfgnn.randomness import numpy_generator

Sampling = Literal["random", "stratified", "given"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset(abc.ABC):
    """An immutable sequence of examples and their labels. An example is a graph or a node.

    The subclasses describe the other fields.

    Attributes:
        positions: The position of each example in the source, from 0, or None.
        skipped: The SMILES that did not parse, by their positions in the source. A subset has none.
        sampling: ``"stratified"`` for a part of a stratified split, and ``"given"`` for the
            training part of a split in the source. The bounds take neither as an i.i.d. sample.
        unscaled: The attributes of all nodes before ``scale=True``.
    """

    example_name: ClassVar[str]

    graphs: jraph.GraphsTuple
    labels: np.ndarray
    raw_labels: np.ndarray
    schema: Schema
    name: str = "graphs"
    _: dataclasses.KW_ONLY
    splits: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    ids: np.ndarray | None = None
    positions: np.ndarray | None = None
    skipped: Mapping[int, str] = dataclasses.field(default_factory=dict)
    sampling: Sampling = "random"
    unscaled: Unscaled | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.splits, Splits):
            vars(self).update(splits=Splits(self.splits))
        for array in (self.labels, self.raw_labels, self.ids):
            if array is not None:
                array.flags.writeable = False

    def __repr__(self) -> str:
        unit = "graphs" if self.example_name == "graph" else "examples"
        return (
            f"{type(self).__name__}({self.name!r}, {unit}={len(self)}, nodes={self.num_nodes}, "
            f"edges={self.num_edges}, features={self.num_features}, "
            f"{self.schema.describe_targets()})"
        )

    def __len__(self) -> int:
        """Counts the examples.

        Returns:
            The number of examples, labelled or not.
        """
        return len(self.labels)

    def __getitem__(self, selection: ArrayLike | slice) -> Self:
        """Selects examples.

        Args:
            selection: An integer, a slice, a list of indices (which may repeat) or a boolean mask.

        Returns:
            A data set of the selected examples, with no ``splits``. An integer gives a data set of
            one example.

        Raises:
            IndexError: If an index is out of range.
            ValueError: If the selection is empty.
        """
        indices = _as_indices(selection, len(self), self.example_name)
        unscaled, sampling = self.unscaled, self.sampling
        if unscaled is not None and not self.schema.node_task:
            rows = batches.node_rows(self.graphs, indices)
            unscaled = unscaled._replace(attributes=unscaled.attributes[rows])
        if len(train := self.splits.get("train", ())) < len(self) and np.isin(indices, train).all():
            sampling = "given"
        return dataclasses.replace(
            self,
            labels=self.labels[indices],
            raw_labels=self.raw_labels[indices],
            splits={},
            ids=None if self.ids is None else self.ids[indices],
            positions=None if self.positions is None else self.positions[indices],
            skipped={},
            sampling=sampling,
            unscaled=unscaled,
            **self._select(indices),
        )

    @abc.abstractmethod
    def _select(self, indices: np.ndarray) -> dict[str, Any]:
        """The fields that say which graphs or nodes the examples at these indices are."""

    @classmethod
    @abc.abstractmethod
    def _join(cls, parts: list[Self], schema: Schema) -> dict[str, Any]:
        """The schema and the fields of `_select` for the concatenation of these parts."""

    @property
    @abc.abstractmethod
    def example_sizes(self) -> np.ndarray:
        """The number of nodes that each example pools."""

    @property
    def num_features(self) -> int:
        """The number of feature columns."""
        return self.graphs.nodes.shape[1]

    @property
    def num_nodes(self) -> int:
        """The number of nodes in ``graphs``."""
        return self.graphs.nodes.shape[0]

    @property
    def num_edges(self) -> int:
        """The number of undirected edges in ``graphs``."""
        return len(self.graphs.senders) // 2

    @property
    def classes(self) -> tuple[Symbol, ...] | None:
        """The raw classes in the order of their labels, or None for real-valued targets."""
        return self.schema.classes

    @property
    def is_labelled(self) -> np.ndarray:
        """Whether each example has at least one label."""
        return ~np.isnan(self.labels).reshape(len(self), -1).all(axis=1)

    def describe(self) -> dict[str, Any]:
        """Computes summary statistics.

        Returns:
            A dict of JSON values: the numbers of graphs, examples, labelled examples, nodes, edges,
            features and isolated nodes; the minimum, mean and maximum of the graph sizes, degrees
            and edge weights; the sizes of the splits; and the class counts or the range of the
            targets. Degrees count neighbours, and ``max_degree_ratio`` is the largest value over
            the graphs of (maximum degree + 1) / (minimum degree + 1).
        """
        graphs, labels, schema = self.graphs, self.labels, self.schema
        degrees = np.bincount(graphs.senders, minlength=self.num_nodes)
        first = batches.offsets(graphs.n_node)
        ratios = np.maximum.reduceat(degrees + 1, first) / np.minimum.reduceat(degrees + 1, first)
        known = labels[~np.isnan(labels)]
        classes, weights = schema.classes, batches.edge_weights(graphs)
        counts = [int(np.sum(known == label)) for label in targets.class_labels(classes or ())]
        return {
            "name": self.name,
            "example": self.example_name,
            "num_examples": len(self),
            "num_labelled": int(self.is_labelled.sum()),
            "num_graphs": len(graphs.n_node),
            "num_nodes": self.num_nodes,
            "num_edges": self.num_edges,
            "nodes_per_graph": _min_mean_max(graphs.n_node),
            "degree": _min_mean_max(degrees),
            "max_degree_ratio": float(ratios.max()),
            "isolated_nodes": int(np.sum(degrees == 0)),
            "edgeless_graphs": int(np.sum(graphs.n_edge == 0)),
            "edge_weights": None if weights is None else _min_mean_max(weights),
            "num_edge_features": schema.num_edge_features,
            "num_features": schema.num_features,
            "features": schema.describe_features(),
            "max_feature_norm": float(np.sqrt(batches.squared_norms(graphs.nodes).max())),
            "classes": None if classes is None else list(classes),
            "class_counts": None if classes is None else counts,
            "targets": _min_mean_max(known) if schema.has_real_targets and known.size else None,
            "target_names": list(schema.targets),
            "splits": {name: len(part) for name, part in self.splits.items()},
        }

    def fingerprint(self) -> str:
        """Hashes the graphs, edge weights, node features, examples and labels, in their order.

        Returns:
            A SHA-256 digest in hexadecimal. Edge features, splits, ids, and the names of the data
            set, its columns and its classes do not affect it.
        """
        digest = hashlib.sha256()
        for array in self._hashed_arrays():
            digest.update(str(array.shape).encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def split(
        self, fraction: float, *, key: jax.Array, stratify: bool = False
    ) -> tuple[Self, Self]:
        """Splits the examples at random into a training set and a test set.

        Args:
            fraction: The share of the training set, which has ``round(fraction * len(self))``
                examples.
            key: A JAX random key. The draw is made on the host, so not inside ``jit`` or ``vmap``.
            stratify: Whether to keep the proportions of the classes, and of missing labels, in both
                parts. The parts are then not i.i.d. samples.

        Returns:
            The training set and the test set, both shuffled. Under ``scale=True`` both have the
            scaling of the training set.

        Raises:
            ValueError: If one part would be empty.

        Examples:
            >>> data = mf.CorePeriphery().sample(jax.random.key(0), 20)
            >>> train, test = data.split(0.7, key=jax.random.key(1))
            >>> len(train), len(test)
            (14, 6)
        """
        train, test = split_indices(self._strata(stratify), fraction, key, self.example_name)
        return self._parts(train, test, stratify)

    def folds(self, k: int, *, key: jax.Array, stratify: bool = False) -> list[tuple[Self, Self]]:
        """Splits the examples at random for k-fold cross-validation.

        Args:
            k: The number of folds, from 2 to the number of examples.
            key: A JAX random key.
            stratify: Whether to spread every class evenly over the folds.

        Returns:
            k pairs ``(train, test)``. Every example is in exactly one test set.
        """
        folds = fold_indices(self._strata(stratify), k, key, self.example_name)
        return [self._parts(train, test, stratify) for train, test in folds]

    def sample(self, key: jax.Array, n: int) -> Self:
        """Draws examples uniformly with replacement, so that a data set can serve as a population.

        Args:
            key: A JAX random key.
            n: The number of examples.

        Returns:
            A data set of n examples.
        """
        size = count(f"The number of {self.example_name}s", n)
        drawn = with_fixed_scaling(self)[numpy_generator(key).integers(len(self), size=size)]
        return dataclasses.replace(drawn, sampling="random")

    def with_labels(self, labels: targets.Labels, *, regression: bool | None = None) -> Self:
        """Replaces the labels.

        Args:
            labels: One raw class, real target or row of real targets for each example. NaN, None,
                pandas' NA and masked entries are missing labels.
            regression: Whether integer labels are real targets and not classes, as in `load`.

        Returns:
            The same examples with these labels, and with the classes found among them.
        """
        raw = targets.check_targets(labels, len(self), self.name, self.example_name)
        names = targets.column_names(labels)
        schema = targets.fit_classes(self.schema, raw, regression=regression, names=names)
        return self._relabel(raw, schema)

    def select_classes(self, first: Symbol, second: Symbol) -> Self:
        """Makes a binary task from two of the classes.

        Args:
            first: A raw class.
            second: Another raw class.

        Returns:
            The examples of these two classes, and any unlabelled ones. The larger class has the
            label +1, the other −1.

        Raises:
            ValueError: If no example has one of the classes, or the targets are real-valued.
        """
        classes = tuple(sorted({self._find_class(first), self._find_class(second)}))
        if len(classes) != 2:
            raise InputError(f"Choose two different classes, not {first!r} twice.")
        return self._relabel(self.raw_labels, targets.with_classes(self.schema, classes, "dropped"))

    def one_vs_rest(self, positive: Symbol) -> Self:
        """Makes a binary task of one class against all the others.

        Args:
            positive: A raw class.

        Returns:
            All examples, with the label +1 if they have this class and −1 if they have another.

        Raises:
            ValueError: If no example has the class, or the targets are real-valued.
        """
        found = self._find_class(positive)
        classes = ("not rest" if found == "rest" else "rest", found)
        schema = targets.with_classes(self.schema, classes, "negative")
        return self._relabel(self.raw_labels, schema)

    @classmethod
    def concatenate(cls, datasets: Iterable[Self]) -> Self:
        """Concatenates data sets.

        Args:
            datasets: Data sets of this kind, with the same feature columns and classes. Sets of
                nodes must be on the same graph.

        Returns:
            All their examples in order, under the name of the first data set and with no
            ``splits``.

        Raises:
            ValueError: If the columns or classes differ. Load the later sets with ``like=``.
        """
        parts = list(datasets)
        if not parts:
            raise InputError("There is no data set to concatenate.")
        if others := [type(part).__name__ for part in parts if not isinstance(part, cls)]:
            raise InputError(f"{cls.__name__}.concatenate cannot take a {others[0]}.")
        schema = next((part.schema for part in parts if not part.schema.is_plain), parts[0].schema)
        if any(part.schema.weighted for part in parts):
            schema = dataclasses.replace(schema, weighted=True)
        parts = [scaled_like(part, schema) for part in parts]
        for part in parts:
            schema.check_compatible(dataclasses.replace(part.schema, weighted=None))
        ids = [part.ids for part in parts if part.ids is not None]
        unscaled = None
        if len(kept := [part.unscaled for part in parts if part.unscaled]) == len(parts):
            attributes, are_borrowed = zip(*kept, strict=True)
            joined = attributes[0] if schema.node_task else np.concatenate(attributes)
            unscaled = Unscaled(joined, all(are_borrowed))
        return cls(
            labels=np.concatenate([part.labels for part in parts]),
            raw_labels=targets.concatenate_raw([part.raw_labels for part in parts]),
            name=parts[0].name,
            ids=np.concatenate(ids) if len(ids) == len(parts) else None,
            sampling=next((x.sampling for x in parts if x.sampling != "random"), "random"),
            unscaled=unscaled,
            **cls._join(parts, schema),
        )

    def _parts(self, train: np.ndarray, test: np.ndarray, stratify: bool) -> tuple[Self, Self]:
        whole = dataclasses.replace(self, sampling="stratified") if stratify else self
        first = for_training(whole[train])
        return first, scaled_like(with_fixed_scaling(whole[test]), first.schema)

    def _find_class(self, value: Symbol) -> Symbol:
        if self.classes is None:
            described = self.schema.describe_targets()
            raise InputError(f"This data set has {described}, so there is no class to choose.")
        present = np.unique(targets.known_labels(self.raw_labels)).tolist()
        if value in present:
            return present[present.index(value)]
        for candidate in present:
            # A command line gives every class as text.
            names = {str(candidate)}
            if isinstance(candidate, bool):
                names |= {str(candidate).lower(), str(int(candidate))}
            if str(value).strip() in names:
                return candidate
        choices = format_values(present, 30)
        raise InputError(f"No {self.example_name} has the class {value!r}. Choose from {choices}.")

    def _relabel(self, raw: np.ndarray, schema: Schema) -> Self:
        labels = targets.encode_targets(schema, raw, self.name)
        relabelled = dataclasses.replace(self, labels=labels, raw_labels=raw, schema=schema)
        return relabelled._without_dropped_classes()

    def _without_dropped_classes(self) -> Self:
        if self.schema.other_classes != "dropped":
            return self
        kept = self.is_labelled | targets.is_missing(self.raw_labels)
        if kept.all():
            return self
        parts = reindex(self.splits, kept)
        return dataclasses.replace(
            self[kept], splits=parts, skipped=self.skipped, sampling=self.sampling
        )

    @property
    def _own_nodes(self) -> np.ndarray | slice:
        """The nodes that belong to the examples."""
        return slice(None)

    def _hashed_arrays(self) -> list[np.ndarray]:
        return [*batches.defining_arrays(self.graphs), self.labels]

    def _strata(self, stratify: bool) -> np.ndarray:
        return self.labels if stratify else np.zeros(len(self))


def with_numeric_targets(data: Data) -> Data:
    """The same examples, with their numeric raw classes as real-valued targets."""
    labels, schema = data.raw_labels.astype(np.float32), targets.as_regression(data.schema)
    return dataclasses.replace(data, labels=labels, schema=schema)


def _as_indices(selection: ArrayLike | slice, size: int, example: str) -> np.ndarray:
    if isinstance(selection, slice):
        indices = np.arange(*selection.indices(size))
    else:
        indices = np.atleast_1d(np.asarray(selection))
    if indices.dtype == bool:
        if indices.shape != (size,):
            raise InputError(f"A mask over {size:,} {example}s cannot have shape {indices.shape}.")
        indices = np.flatnonzero(indices)
    if not indices.size:
        raise InputError(f"The selection holds no {example}, and a data set needs at least one.")
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise InputError(
            f"Select {example}s with an integer, a slice, a list of integers or a mask."
        )
    if (outside := indices[(indices < -size) | (indices >= size)]).size:
        raise IndexError(
            f"There is no {example} {outside[0]} in a data set of {size:,} {example}s."
        )
    return indices


def _min_mean_max(values: np.ndarray) -> dict[str, float]:
    return {"min": values.min().item(), "mean": values.mean().item(), "max": values.max().item()}
