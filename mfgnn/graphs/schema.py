"""What the feature columns and the labels of a data set mean."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from mfgnn.errors import InputError
from mfgnn.storage.settings import defaults, from_stored

Symbol = int | float | str
FORMAT_VERSION = 1
# Entry v turns the stored fields of version v into those of version v + 1. A new field with a
# default needs neither an entry nor a new version.
MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}
# Stored only if they differ from their defaults, so that earlier releases read the other files.
_OPTIONAL_FIELDS = (
    *("targets", "output_per_class", "unit_rows", "edge_attributes", "edge_labels"),
    *("label_columns", "node_label_columns", "key_columns", "node_task", "ignore_edge_weights"),
)


def format_values(values: Iterable[Any], limit: int = 8) -> str:
    """The first few values, for a message."""
    words = [repr(value) for value in values]
    rest = f" and {len(words) - limit:,} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Schema:
    """The feature columns and the class map of a data set.

    The columns are the attributes, then one one-hot block per column of node labels. Graphs
    with neither have two columns made from the degrees.

    Attributes:
        attributes: The name of each real-valued column, empty where it has none.
        node_labels: The sorted distinct values of each column of node labels.
        scaling: The centre and the divisor of each attribute, if rows are scaled to norm ≤ 1.
        max_degree: The degree at which degree features saturate, if they are used.
        classes: The sorted raw classes, ``("rest", c)`` for class c against the rest, or None
            for real-valued targets.
        other_classes: How a new graph of any other class is treated: ``"refused"``,
            ``"dropped"`` or ``"negative"``.
        from_classes: Whether the real-valued targets are numbers that were first read as classes.
            New graphs then take their targets from their class labels too.
        targets: The names of the real-valued targets, if there are several.
        output_per_class: Whether two classes have one output each, as under the softmax loss.
        unit_rows: Whether feature rows are divided by their norm, which scales sparse features.
        edge_attributes: The number of real-valued columns of the edge features.
        edge_labels: The sorted distinct values of each column of edge labels, whose one-hot blocks
            follow the real-valued columns.
        label_columns: The columns that held the labels, if the source was a table.
        node_label_columns: Likewise, the column of each block of node labels.
        key_columns: Likewise, pairs of an option such as ``"weight_column"`` and the column that
            it chose.
        node_task: Whether the examples are nodes.
        ignore_edge_weights: Whether the source had edge weights that were ignored.
    """

    attributes: tuple[str, ...] = ()
    node_labels: tuple[tuple[Symbol, ...], ...] = ()
    scaling: tuple[tuple[float, float], ...] | None = None
    max_degree: int | None = None
    classes: tuple[Symbol, ...] | None = None
    other_classes: str = "refused"
    from_classes: bool = False
    targets: tuple[str, ...] = ()
    output_per_class: bool = False
    unit_rows: bool = False
    edge_attributes: int = 0
    edge_labels: tuple[tuple[Symbol, ...], ...] = ()
    label_columns: tuple[str, ...] = ()
    node_label_columns: tuple[str, ...] = ()
    key_columns: tuple[tuple[str, str], ...] = ()
    node_task: bool = False
    ignore_edge_weights: bool = False

    @property
    def num_features(self) -> int:
        """The number of feature columns."""
        if self.max_degree is not None:
            return 2
        return len(self.attributes) + sum(map(len, self.node_labels))

    @property
    def num_edge_features(self) -> int:
        """The number of columns of the edge features."""
        return self.edge_attributes + sum(map(len, self.edge_labels))

    @property
    def num_outputs(self) -> int:
        """The number of outputs of a model for these targets."""
        if self.classes is not None and (len(self.classes) > 2 or self.output_per_class):
            return len(self.classes)
        return len(self.targets) or 1

    @property
    def is_scaled(self) -> bool:
        """Whether the feature rows are scaled to norm ≤ 1."""
        return self.scaling is not None or self.unit_rows

    @property
    def is_plain(self) -> bool:
        """Whether nothing is known about the columns but their number."""
        derived = self.node_labels or self.is_scaled or self.max_degree is not None
        return not derived and not any(self.attributes)

    @property
    def has_numeric_classes(self) -> bool:
        """Whether the classes are numbers, which may therefore be meant as real-valued targets."""
        return self.classes is not None and not any(isinstance(c, str) for c in self.classes)

    def describe_features(self) -> str:
        """A description of the feature columns, for messages."""
        if self.max_degree is not None:
            return f"2 columns from degrees up to {self.max_degree}"
        if self.is_plain:
            return f"{self.num_features} unnamed column{'s' * (self.num_features != 1)}"
        parts = [f"one-hot node labels {format_values(values)}" for values in self.node_labels]
        if len(parts) > 3:
            parts = [f"{len(parts)} one-hot blocks of node labels"]
        if self.attributes:
            names = f" {format_values(self.attributes, 4)}" if any(self.attributes) else ""
            parts.insert(0, f"attributes{names}")
        scaled = "scaled " if self.is_scaled else ""
        plural = "s" * (self.num_features != 1)
        return f"{self.num_features} {scaled}column{plural} ({'; '.join(parts)})"

    def describe_targets(self) -> str:
        """A description of the targets, for messages."""
        if self.classes is not None:
            return f"classes {format_values(self.classes)}"
        return f"{len(self.targets)} real-valued targets" if self.targets else "real-valued targets"

    def check_compatible(self, other: "Schema", *, targets: bool = True) -> None:
        """Checks that new data has the same feature columns and classes.

        Edge features are not compared, since the built-in networks do not use them.

        Args:
            other: The schema of the new data.
            targets: Whether to compare the classes and the number of targets too. Predictions do
                not depend on them.

        Raises:
            ValueError: If they differ.
        """
        advice = "Load the new graphs with like= the first data set or the trained model."
        if self.is_plain or other.is_plain:
            same = self.num_features == other.num_features
        else:
            fields = ("attributes", "node_labels", "scaling", "unit_rows", "max_degree")
            same = all(getattr(self, field) == getattr(other, field) for field in fields)
        if not same:
            expected, found = self.describe_features(), other.describe_features()
            if found == expected:
                found = "as many, with other values or another scaling"
            raise InputError(
                f"The feature columns differ: expected {expected}, found {found}. {advice}"
            )
        if targets and self.classes != other.classes:
            raise InputError(
                f"The classes differ: expected {self.describe_targets()}, "
                f"found {other.describe_targets()}. {advice}"
            )
        if targets and len(self.targets) != len(other.targets):
            raise InputError(
                f"The numbers of targets differ: expected {len(self.targets) or 1}, found "
                f"{len(other.targets) or 1}. Give both sets the same targets."
            )

    def to_dict(self) -> dict[str, Any]:
        """The schema as JSON values, with a format version."""
        default = defaults(Schema)
        fields = {
            name: _convert_sequences(list, value)
            for name, value in vars(self).items()
            if name not in _OPTIONAL_FIELDS or value != default[name]
        }
        return {"version": FORMAT_VERSION, **fields}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Schema":
        """The inverse of `to_dict`, for this format version and every earlier one."""
        fields = dict(stored)
        version = fields.pop("version", None)
        if not isinstance(version, int) or version < 1:
            raise InputError(
                f"The stored feature columns are damaged: their format version is {version!r}."
            )
        if version > FORMAT_VERSION:
            raise InputError(
                f"The stored feature columns have format version {version}, and this mfgnn reads "
                f"versions up to {FORMAT_VERSION}. Upgrade mfgnn."
            )
        for earlier in range(version, FORMAT_VERSION):
            fields = MIGRATIONS[earlier](fields)
        return from_stored(
            cls, {name: _convert_sequences(tuple, value) for name, value in fields.items()}
        )

    def __repr__(self) -> str:
        return f"Schema({self.describe_features()}, {self.describe_targets()})"


def _convert_sequences(kind: type, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return kind(_convert_sequences(kind, item) for item in value)
    return value
