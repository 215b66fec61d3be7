"""Clouds, runs, exact solutions and fitted models in files."""

import dataclasses
import os
from typing import Any

from mfgnn.dynamics.run import Run, decode_run, encode_run
from mfgnn.errors import InputError
from mfgnn.graphs.schema import Schema
from mfgnn.measure.cloud import ParticleCloud
from mfgnn.measure.encoding import (
    Arrays,
    decode_cloud,
    decode_model,
    decode_prior,
    encode_cloud,
    encode_model,
    encode_prior,
    nest,
    part,
)
from mfgnn.measure.gibbs import GibbsMeasure
from mfgnn.measure.lazy import measure_class
from mfgnn.model.neuron import Model
from mfgnn.model.priors import Prior
from mfgnn.selection.fitted import FittedModel
from mfgnn.selection.result import Selection
from mfgnn.solvers.solution import GibbsSolution
from mfgnn.storage.archive import Archive, decoding, read_archive, write_archive
from mfgnn.storage.settings import from_stored

Result = ParticleCloud | Run | GibbsSolution | GibbsMeasure
_FITTED_ARRAYS = ("predictions", "dual_variables", "misfits")


def save(path: str | os.PathLike, result: Result | Selection, *, overwrite: bool = False) -> None:
    """Writes a cloud, a run, a solution or its measure to one file, atomically.

    The file holds arrays and JSON with a format version, and no code.

    Args:
        path: The file, by convention with the suffix ``.npz``.
        result: What to save. Of a `Selection`, it is the ``solution``.
        overwrite: Whether to replace an existing file.

    Examples:
        >>> data = mf.CorePeriphery().sample(jax.random.key(0), 8)
        >>> problem = mf.Problem(data, mf.GCN(), alpha=10.0)
        >>> cloud = problem.cloud(problem.initial_params(jax.random.key(1), 16))
        >>> mf.save("cloud.npz", cloud)
        >>> mf.restore("cloud.npz")
        ParticleCloud(16 GCN particles)
    """
    result = result.solution if isinstance(result, Selection) else result
    write_archive(path, *encode(result), overwrite=overwrite)


def encode(result: Result) -> tuple[str, dict[str, object], Arrays]:
    """The kind, the settings and the arrays of a result's file."""
    if isinstance(result, Run):
        return "run", *encode_run(result)
    if isinstance(result, ParticleCloud):
        return "cloud", *encode_cloud(result)
    if isinstance(result, FittedModel):
        kind, settings, arrays = encode(result.measure)
        fields = {name: value for name, value in vars(result).items() if name != "measure"}
        own = {name: fields.pop(name) for name in _FITTED_ARRAYS}
        settings = {"kind": kind, "measure": settings, "fit": fields}
        return "fitted model", settings, nest("measure", arrays) | own
    if isinstance(result, GibbsSolution):
        return "gibbs solution", *_encode_exact(result, result.measure)
    if isinstance(result, GibbsMeasure):
        return "gibbs measure", *_encode_exact(result, result)
    raise InputError(
        "save(path, result) takes a cloud, a run, a selection, a solution or its measure, "
        f"not a {type(result).__name__}."
    )


def restore(
    path: str | os.PathLike, *, model: Model | None = None, prior: Prior | None = None
) -> Any:
    """Reads what `save` wrote. A checkpoint is read as the run so far.

    Args:
        path: The file.
        model: The `Neuron` of your own that it was trained with. Built-in networks are stored.
        prior: The `Prior` of your own that a Gibbs measure was solved with.

    Returns:
        A `ParticleCloud`, `TimeAverage`, `Run`, `GibbsSolution`, `FittedModel` or `GibbsMeasure`.

    Raises:
        ValueError: If the file is damaged, is of a later format, or needs ``model``.
    """
    return decode(read_archive(path), path, model, prior)


def decode(
    archive: Archive,
    path: str | os.PathLike,
    model: Model | None = None,
    prior: Prior | None = None,
) -> Result:
    """`restore`, once the file is read."""
    with decoding(path):
        kind, settings, arrays = archive.kind, archive.settings, archive.arrays
        if kind == "run":
            return decode_run(settings, arrays, model)
        if kind == "cloud":
            return decode_cloud(settings, arrays, model)
        if kind == "fitted model":
            inner = Archive(
                settings["kind"], settings["measure"], part("measure", arrays), archive.version
            )
            own = {name: arrays[name] for name in _FITTED_ARRAYS}
            measure = decode(inner, path, model, prior)
            return from_stored(FittedModel, settings["fit"] | own | {"measure": measure})
        if kind not in ("gibbs solution", "gibbs measure"):
            raise InputError(f"{path} holds a {kind}, which this mfgnn cannot read. Upgrade mfgnn.")
        stored = GibbsSolution if kind == "gibbs solution" else measure_class(settings["result"])
        schema = settings["schema"] and Schema.from_dict(settings["schema"])
        if schema and (loss := settings["result"].get("loss")):
            # Beside version 1 of the schema, only a solution records its loss.
            schema = dataclasses.replace(schema, loss=loss)
        return stored.from_stored(
            settings["result"],
            arrays,
            model=decode_model(settings["model"], model),
            prior=decode_prior(settings["prior"], prior),
            schema=schema,
        )


def _encode_exact(
    result: GibbsSolution | GibbsMeasure, measure: GibbsMeasure
) -> tuple[dict[str, object], Arrays]:
    settings, arrays = result.to_stored()
    return {
        "result": settings,
        "model": encode_model(measure.model),
        "prior": encode_prior(measure.prior),
        "schema": measure.schema and measure.schema.to_dict(),
    }, arrays
