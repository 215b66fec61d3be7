"""The columns of the table that ``mfgnn fit`` saves and ``mfgnn predict`` prints."""

from typing import Any

import numpy as np

from mfgnn.graphs.base import Dataset
from mfgnn.graphs.schema import Schema
from mfgnn.graphs.targets import class_names, is_missing, known_labels
from mfgnn.model.losses import Logistic, Loss
from mfgnn.model.tasks import for_schema

# Names may repeat, since some come from the user's files. A masked entry is an empty cell.
Columns = list[tuple[str, Any]]


def id_columns(data: Dataset, *, with_ids: bool = False) -> Columns:
    """The position of each graph from 1, and the ids. ``with_ids`` keeps their column if empty."""
    columns: Columns = []
    if data.example_name == "graph":
        columns.append(("graph", np.arange(1, len(data) + 1)))
    if data.ids is not None or with_ids:
        columns.append(("id", np.full(len(data), None) if data.ids is None else data.ids))
    return columns


def label_columns(data: Dataset, schema: Schema) -> Columns:
    """The labels as they were given."""
    raw = data.raw_labels
    if schema.targets:
        raw = np.broadcast_to(raw.reshape(len(data), -1), (len(data), len(schema.targets)))
        pairs = zip(schema.targets, raw.T, strict=True)
        return [(f"label of {name}", np.ma.masked_invalid(column)) for name, column in pairs]
    # Missing labels have turned integer classes into floats.
    missing, known = is_missing(raw), known_labels(raw)
    labels = np.zeros(len(raw), known.dtype)
    labels[~missing] = known
    return [("label", np.ma.array(labels, mask=missing))]


def prediction_columns(outputs: np.ndarray, schema: Schema, loss: Loss | None) -> Columns:
    """The predicted class with its scores and probabilities, or the predicted targets.

    Args:
        outputs: The model's f for each example.
        schema: That of the model.
        loss: The loss of training. Probabilities are left out if it is unknown or defines none.
    """

    def one_for_each(prefix: str, names: Any, values: np.ndarray) -> Columns:
        return [(f"{prefix} of {name}", each) for name, each in zip(names, values.T, strict=True)]

    if (classes := schema.classes) is None:
        if schema.targets:
            return one_for_each("prediction", schema.targets, outputs)
        return [("prediction", outputs)]
    rule = for_schema(loss or Logistic(), schema)
    columns: Columns = [
        ("prediction", class_names(classes, np.asarray(rule.predicted_label(outputs))))
    ]
    if outputs.ndim == 1:
        columns.append(("score", outputs))
    if loss is not None and type(rule).probabilities is not Loss.probabilities:
        columns += one_for_each("probability", classes, rule.probabilities(outputs))
    elif outputs.ndim > 1:
        columns += one_for_each("score", classes, outputs)
    return columns
