"""The options of `load` that choose among the files, the columns and the splits of a source."""

import dataclasses
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from mfgnn.errors import InputError
from mfgnn.graphs.schema import Schema

TABLE_PATHS = ("nodes", "edges", "graphs", "feature_pairs")
KEY_COLUMNS = ("id_column", "graph_column", "source_column", "target_column")
VALUE_COLUMNS = ("label", "features", "node_labels", "weight_column", "split")
_LISTS = ("label", "features", "node_labels", "pair_columns")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What a reader is asked for. `load` describes the fields, and None leaves the choice open.

    Attributes:
        schema: That of ``like``, which names the columns that training used.
    """

    schema: Schema | None = None
    attributes: bool = False
    regression: bool | None = None
    ignore_labels: bool = False
    ignore_edge_weights: bool = False
    split: str | None = None
    label: tuple[str, ...] | None = None
    features: tuple[str, ...] | None = None
    node_labels: tuple[str, ...] | None = None
    id_column: str | None = None
    graph_column: str | None = None
    source_column: str | None = None
    target_column: str | None = None
    weight_column: str | None = None
    pair_columns: tuple[str, ...] | None = None
    nodes: Path | None = None
    edges: Path | None = None
    graphs: Path | None = None
    feature_pairs: Path | None = None

    @property
    def key_columns(self) -> tuple[tuple[str, str], ...]:
        """The columns of ids, weights and pairs that were named, as `Schema` records them."""
        chosen = {option: getattr(self, option) for option in (*KEY_COLUMNS, "weight_column")}
        pairs = [*chosen.items(), *(("pair_columns", name) for name in self.pair_columns or ())]
        return tuple((option, name) for option, name in pairs if name is not None)

    @property
    def expects_graphs(self) -> bool:
        """Whether ``like`` is a graph task, so that a single graph is one example."""
        return self.schema is not None and not self.schema.node_task


def check_choices(**choices: Any) -> dict[str, Any]:
    """The arguments of `load` that were given, in the types of `ReadOptions`."""
    return {name: _convert(name, value) for name, value in choices.items() if value is not None}


def refuse_unused(choices: Collection[str], used: Collection[str], what: str) -> None:
    """Raises an error for a choice that the source has no use for."""
    for name in choices:
        if name not in used:
            raise InputError(f"{spell(name)} does not apply to {what}. Leave it out.")


def spell(option: str) -> str:
    """An option as it is written in Python and on the command line."""
    return f"{option}= (--{option.replace('_', '-')})"


def _convert(name: str, value: Any) -> Any:
    if name in TABLE_PATHS:
        if not isinstance(value, str | os.PathLike):
            raise InputError(f"{name} takes the path of a table, not {value!r:.40}.")
        if not (path := Path(os.path.expanduser(value))).is_file():
            raise InputError(f"There is no file {value}. Check the path of {spell(name)}.")
        return path
    if name == "split":
        return str(value)
    if isinstance(value, str):
        return (value,) if name in _LISTS else value
    if name in _LISTS and isinstance(value, Sequence) and all(isinstance(v, str) for v in value):
        return tuple(value)
    wanted = "the name of a column" + ", or a list of them" * (name in _LISTS)
    raise InputError(f"{name} takes {wanted}, not {value!r:.40}.")
