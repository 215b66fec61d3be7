"""The columns of the table that ``mfgnn fit`` saves and ``mfgnn predict`` prints."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from mfgnn.arguments import overridden
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.digests import combine, example_digests, occur_in
from mfgnn.graphs.scaling import scaled_like
from mfgnn.graphs.schema import Schema
from mfgnn.graphs.splits import PARTS
from mfgnn.graphs.targets import is_missing, known_labels
from mfgnn.measure.base import predicted_classes
from mfgnn.model.losses import Logistic, Loss
from mfgnn.model.tasks import LOSSES, for_schema
from mfgnn.report.splits import Split
from mfgnn.report.tables import csv_chunks

# Names may repeat, since some come from the user's files. A masked entry is an empty cell.
Columns = list[tuple[str, np.ndarray]]


def predictions_csv(
    split: Split, schema: Schema, outputs: np.ndarray, regions: np.ndarray
) -> Iterator[str]:
    """The text of ``predictions.csv`` in chunks. The rows of any test files follow the data's."""
    data, test = split.data, split.test_data
    with_ids = any(each is not None and each.ids is not None for each in (data, test))

    def columns(examples: Dataset, part: tuple[str, np.ndarray], rows: slice) -> Columns:
        results = [part, *label_columns(examples, schema)]
        results += prediction_columns(outputs[rows], schema) + region_columns(regions[rows], schema)
        return with_id_columns(examples, results, with_ids=with_ids)

    if split.folds:
        part = "fold", np.ma.masked_all(len(data), int)
        for number, (_, indices) in enumerate(split.folds, 1):
            part[1][indices] = number
    else:
        part = "set", np.full(len(data), "", object)
        for name, indices in split.parts.items():
            part[1][indices] = name
    yield from csv_chunks(columns(data, part, slice(len(data))))
    if test is not None:
        tested = columns(test, ("set", np.full(len(test), "test")), slice(len(data), None))
        yield from csv_chunks(tested, header=False)


def with_id_columns(data: Dataset, results: Columns, *, with_ids: bool = False) -> Columns:
    """Each graph's place in its file from 1, the ids, and the results for each example.

    ``with_ids`` enforces the column of ids. A row that the reader skipped has empty results.
    """
    positions = _positions(data)
    ids = np.full(len(data), None) if data.ids is None else data.ids
    if data.skipped:
        before = np.searchsorted(positions, [*data.skipped])
        positions = np.insert(positions, before, [*data.skipped])
        ids = np.insert(ids, before, [*data.skipped.values()])
        results = [
            (name, np.insert(np.array(values.tolist(), object), before, np.array(None)))
            for name, values in results
        ]
    columns: Columns = [("graph", positions + 1)] if data.example_name == "graph" else []
    if data.ids is not None or with_ids:
        columns.append(("smiles" if data.schema.is_molecular else "id", ids))
    return columns + results


def label_columns(data: Dataset, schema: Schema) -> Columns:
    """The labels as they were given."""
    raw = data.raw_labels
    # Missing labels have turned integer classes into floats.
    missing, known = is_missing(raw), known_labels(raw)
    labels = np.ma.array(np.zeros(raw.shape, known.dtype), mask=True)
    labels[~missing] = known
    if not schema.targets:
        return [("label", labels)]
    return [(f"label of {name}", each) for name, each in zip(schema.targets, labels.T, strict=True)]


def prediction_columns(outputs: np.ndarray, schema: Schema) -> Columns:
    """The predicted class with its scores and probabilities, or the predicted targets.

    Args:
        outputs: The model's f for each example.
        schema: That of the model. Probabilities are left out if its loss is unknown or has none.
    """

    def one_for_each(prefix: str, names: Iterable[object], values: np.ndarray) -> Columns:
        return [(f"{prefix} of {name}", each) for name, each in zip(names, values.T, strict=True)]

    loss, predicted = LOSSES.get(schema.loss or ""), outputs
    if not schema.has_real_targets:
        predicted = predicted_classes(outputs, schema, loss or Logistic())
    columns: Columns = [("prediction", predicted)]
    if schema.targets:
        columns = one_for_each("prediction", schema.targets, predicted)
    if schema.has_real_targets:
        return columns
    if outputs.ndim == 1:
        columns.append(("score", outputs))
    names = schema.classes or schema.targets
    if loss is not None and "probabilities" in overridden(loss, Loss):
        columns += one_for_each(
            "probability", names, for_schema(loss, schema).probabilities(outputs)
        )
    elif outputs.ndim > 1:
        columns += one_for_each("score", names, outputs)
    return columns


def region_columns(regions: np.ndarray, schema: Schema) -> Columns:
    """The ends of the intervals, or for each class 1 if it is in the set and else 0."""
    names = [f"in set: {each}" for each in schema.classes or schema.binary_targets]
    names = names or ["lower", "upper"]
    if schema.targets:
        names = [f"{name} of {target}" for target in schema.targets for name in names]
    values = regions.reshape(len(regions), -1).T
    return list(zip(names, values.astype(int) if values.dtype == bool else values, strict=True))


def split_record(split: Split, schema: Schema) -> dict[str, np.ndarray]:
    """For the file of a model with this schema: the digests and the positions of each part."""
    data, test = scaled_like(split.data, schema), split.test_data
    digests = split.digests if data is split.data else example_digests(data)
    rows = np.stack([digests, _positions(data)])
    parts = {name: rows[:, indices] for name, indices in split.parts.items()}
    if test is not None:
        parts["test"] = np.stack([example_digests(scaled_like(test, schema)), _positions(test)])
    return {f"split/{name}": part for name, part in parts.items()}


def set_columns(data: Dataset, arrays: Mapping[str, np.ndarray]) -> Columns:
    """The part that each example had in a `split_record`, unless none had any."""
    if "split/train" not in arrays:
        return []
    digests = example_digests(data)
    # A graph that was trained on is recognised anywhere, and one that was held out in its place.
    names = np.where(occur_in(digests, arrays["split/train"][0]), "train", "")
    placed = combine(digests, _positions(data))
    for name in reversed(PARTS):
        if (part := arrays.get(f"split/{name}")) is not None:
            names[occur_in(placed, combine(*part))] = name
    return [("set", names)] if any(names) else []


def _positions(data: Dataset) -> np.ndarray:
    return np.asarray(range(len(data)) if data.positions is None else data.positions, np.uint64)
