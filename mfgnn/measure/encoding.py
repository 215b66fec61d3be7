"""Models, priors and clouds as settings and arrays, for a file."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from mfgnn.arguments import overridden
from mfgnn.errors import InputError
from mfgnn.graphs.schema import Schema
from mfgnn.measure.cloud import (
    ParticleCloud,
    TimeAverage,
    num_outputs_of,
    with_num_outputs,
    with_output_prior,
    with_status,
)
from mfgnn.model.networks import NETWORKS, Network, is_built_in
from mfgnn.model.neuron import STORED_OPTIONS, Model, Neuron, Params, particle_template
from mfgnn.model.priors import Gaussian, Prior, Uniform
from mfgnn.storage.settings import describe, from_stored, is_described

Arrays: TypeAlias = dict[str, np.ndarray]
_PRIORS: dict[str, type[Gaussian | Uniform]] = {"gaussian": Gaussian, "uniform": Uniform}


def nest(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def part(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    """The inverse of `nest`."""
    start = f"{prefix}/"
    return {name[len(start) :]: array for name, array in arrays.items() if name.startswith(start)}


def encode_model(model: Model) -> dict[str, Any]:
    """A built-in network's arguments. Of one with a user's code, only a description."""
    names = {kind: name for name, kind in NETWORKS.items()}
    if is_built_in(model):
        return {"name": names[type(model)], **dataclasses.asdict(model)}  # type: ignore[index]
    stored: dict[str, Any] = {"name": "own", "description": repr(model)}
    if isinstance(model, Neuron):
        stored["options"] = {name: getattr(model, name) for name in STORED_OPTIONS}
    return stored


def decode_model(stored: dict[str, Any], given: Model | None) -> Model:
    arguments = dict(stored)
    if (name := arguments.pop("name")) != "own":
        model = from_stored(NETWORKS[name], arguments)
        if given not in (None, model):
            raise InputError(f"The file holds {model}, not {given}.")
        return model
    description = stored["description"]
    if isinstance(given, Neuron):
        # A selection chooses some of them, so the user's own neuron may lack them.
        return dataclasses.replace(given, **stored.get("options", {}))
    # A repr that names an address cannot be compared.
    if not (
        isinstance(given, Network) and (" at 0x" in description or is_described(given, description))
    ):
        instead = "" if given is None else f", not {given}"
        raise InputError(
            f"The file holds particles of {description}, and no code is stored. "
            f"Pass that neuron as model={instead}."
        )
    return given


def encode_prior(prior: Prior) -> dict[str, Any]:
    """A built-in prior's arguments. Of one with a user's code, only a description."""
    for name, kind in _PRIORS.items():
        if isinstance(prior, kind) and not overridden(prior, kind):
            fields = dataclasses.fields(kind)
            return {"name": name, **{each.name: getattr(prior, each.name) for each in fields}}
    return {"name": "own", "description": describe(prior)}


def decode_prior(stored: dict[str, Any], given: Prior | None) -> Prior:
    arguments = dict(stored)
    if (name := arguments.pop("name")) != "own":
        return from_stored(_PRIORS[name], arguments)
    if not (isinstance(given, Prior) and is_described(given, stored["description"])):
        raise InputError(
            f"The file holds a measure for the prior {stored['description']}, and no code is "
            "stored. Pass that prior as prior=."
        )
    return given


def encode_cloud(cloud: ParticleCloud) -> tuple[dict[str, Any], Arrays]:
    leaves = jax.tree.leaves(cloud.params)
    settings: dict[str, Any] = {
        "model": encode_model(cloud.model),
        "schema": cloud.schema and cloud.schema.to_dict(),
        "averaged": isinstance(cloud, TimeAverage),
        "status": cloud.status,
        "parameters": _names(cloud.params),
    }
    if cloud.schema is None and (num_outputs := num_outputs_of(cloud)):
        settings["num_outputs"] = num_outputs
    if cloud.output_prior is not None:
        settings["output_prior"] = encode_prior(cloud.output_prior)
    return settings, {str(index): np.asarray(leaf) for index, leaf in enumerate(leaves)}


def decode_cloud(settings: dict[str, Any], arrays: Arrays, given: Model | None) -> ParticleCloud:
    model = decode_model(settings["model"], given)
    schema = settings["schema"] and Schema.from_dict(settings["schema"])
    template = particle_template(model, schema.num_features if schema else 1)
    if _names(template) != settings["parameters"]:
        raise InputError(
            f"The file's particles have the parameters {settings['parameters']}, but this "
            f"neuron's are {_names(template)}."
        )
    params = jax.tree.unflatten(jax.tree.structure(template), list(arrays.values()))
    cloud = (TimeAverage if settings["averaged"] else ParticleCloud)(model, params, schema=schema)
    cloud = with_num_outputs(cloud, settings.get("num_outputs"))
    if "output_prior" in settings:
        with_output_prior(cloud, decode_prior(settings["output_prior"], None))
    if schema:
        cloud.check_features(schema.num_features)
    return with_status(cloud, settings.get("status", cloud.status))


def _names(params: Params) -> list[str]:
    paths = jax.tree.leaves_with_path(params)
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in paths]
