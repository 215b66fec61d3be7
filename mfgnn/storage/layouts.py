"""The settings and arrays that each kind of archive holds, in every format version.

A layout is one of these:

- a type, of which the value is an instance;
- a dict of layouts. A key that ends in ``?`` may be absent, ``*`` stands for every key, and keys
  that are not named are allowed;
- a list of one layout for every item, or of several for the items in turn;
- a tuple of alternatives.

A setting that a later version adds needs no entry, or an optional one to have its type checked.
"""

from collections.abc import Iterator, Mapping
from types import NoneType
from typing import Any

import numpy as np

_NUMBER, _SYMBOL = int | float, int | float | str
_SCALE = (_NUMBER, [_NUMBER])
_MODEL = (
    {
        **dict.fromkeys(("name", "filter", "readout", "activation"), str),
        **dict.fromkeys(("intercept?", "input_scale?", "output_scale?"), _NUMBER),
        "output_bound": _NUMBER | None,
        "hops?": [int],
        "bias?": bool,
        "degree_bins?": int,
        "feature_scaling?": [[_NUMBER, _NUMBER]],
        "target_scaling?": [[_NUMBER, _NUMBER]],
        "weight_scale?": _NUMBER,
        "num_candidates?": int,
    },
    {"name": str, "description": str},
)
_SCHEMA = {
    "version": int,
    "attributes": [str],
    "node_labels": [[_SYMBOL]],
    "scaling": ([[_NUMBER, _NUMBER]], NoneType),
    "max_degree": int | None,
    "classes": ([_SYMBOL], NoneType),
    "other_classes": str,
    "from_classes?": bool,
    "targets?": [str],
    "output_per_class?": bool,
    "unit_rows?": bool,
    "edge_attributes?": int,
    "edge_labels?": [[_SYMBOL]],
    "clips_degrees?": bool,
    "weighted?": bool | None,
    "double_precision?": bool,
    "binary_targets?": [_SYMBOL],
    "loss?": str | None,
}
_CLOUD = {
    "model": _MODEL,
    "schema": (_SCHEMA, NoneType),
    "averaged": bool,
    "parameters": [str],
    "num_outputs?": int,
    "status?": str,
}
_RESUME = {
    "identity": dict.fromkeys(("data set", "model", "prior", "loss", "integrator", "anneal"), str),
    **dict.fromkeys(("step", "due"), int),
    **dict.fromkeys(("time", "accepted", "step_size"), _NUMBER),
    "trace": [int, [int]],
    "clouds": [int, [int]],
    "checks": [[_NUMBER]],
    "errors": [[int, _NUMBER]],
    "last_unstable?": int,
    "ceiling?": _NUMBER,
    "chosen?": [bool],
}
_RUN = {
    **dict.fromkeys(("status", "message", "integrator"), str),
    **dict.fromkeys(("r_hat", "effective_sample_size", "stiffness", "acceptance"), _NUMBER),
    **dict.fromkeys(("error?", "autocorrelation?"), _NUMBER),
    "burn_in": int,
    "kernel": {"name": str, "size": int, "error": _NUMBER, "worst_error": _NUMBER, "devices": int},
    "measure": _CLOUD,
    "averaged": _CLOUD,
    "observed": ([_SYMBOL], NoneType),
    "resume?": _RESUME,
}
_GIBBS_MEASURE = {"version": int, "converged?": bool, "status?": str, "method?": str}
_GIBBS_SOLUTION = {
    **dict.fromkeys(("alpha", "risk", "kl", "objective", "error", "kl_error"), _NUMBER),
    **dict.fromkeys(("effective_sample_size", "num_points", "duality_gap"), _NUMBER),
    "measure": _GIBBS_MEASURE,
    "converged": bool,
    "status?": str,
    "message": str,
    "method?": str,
    "loss?": str | None,
}
_EXACT = {
    "model": _MODEL,
    "prior": (
        {"name": str, "std": _SCALE},
        {"name": str, "low": _SCALE, "high": _SCALE},
        {"name": str, "description": str},
    ),
    "schema": (_SCHEMA, NoneType),
}
_OUTPUT: Any = ({"dims": [str], "value": str}, {"dims": [], "value": _SYMBOL | None})
_CELL = {"point": {"*": _SYMBOL | None}, "outputs": {"*": _OUTPUT}, "failure": str}

HEADER_LAYOUT = {"format_version": int, "kind": str, "settings": dict, "arrays": [str]}
_SETTINGS = {
    "cloud": _CLOUD,
    "run": _RUN,
    "gibbs measure": {**_EXACT, "result": _GIBBS_MEASURE},
    "gibbs solution": {**_EXACT, "result": _GIBBS_SOLUTION},
    "sweep cells": {"cells": [_CELL], "versions": {"*": str}, "time": _NUMBER},
}
_HISTORY = ("step", "time", "force_evaluations", "step_size", "alpha", "risk")


def validate(
    kind: str, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> Iterator[str]:
    """Yields a message for each entry of an archive that is missing or has a wrong type."""
    if kind not in _SETTINGS:
        return
    if found := list(layout_errors(settings, _SETTINGS[kind], "settings")):
        yield from found
    elif kind == "sweep cells":
        for output in (each for cell in settings["cells"] for each in cell["outputs"].values()):
            if output["dims"] and np.ndim(arrays.get(output["value"], 0)) != len(output["dims"]):
                yield f"arrays/{output['value']} is missing or has a wrong shape"
    else:
        for name in _array_names(kind, settings):
            if name not in arrays:
                yield f"arrays/{name} is missing"
        for name, array in arrays.items():
            if array.dtype.kind not in "biufc":
                yield f"arrays/{name} has a wrong type"


def layout_errors(value: Any, layout: Any, where: str) -> Iterator[str]:
    """Yields the differences of JSON data from a layout, or from its closest alternative."""
    if isinstance(layout, tuple):
        yield from min((list(layout_errors(value, each, where)) for each in layout), key=len)
    elif not isinstance(value, type(layout) if isinstance(layout, dict | list) else layout):
        yield f"{where} has a wrong type"
    elif isinstance(layout, dict):
        for key, inner in layout.items():
            for name in value if key == "*" else [key.removesuffix("?")]:
                if name in value:
                    yield from layout_errors(value[name], inner, f"{where}/{name}")
                elif name == key:
                    yield f"{where}/{name} is missing"
    elif isinstance(layout, list):
        item_layouts = layout * len(value) if len(layout) == 1 else layout
        if len(item_layouts) != len(value):
            yield f"{where} has a wrong length"
        for index, (item, inner) in enumerate(zip(value, item_layouts, strict=False)):
            yield from layout_errors(item, inner, f"{where}/{index}")


def _array_names(kind: str, settings: Mapping[str, Any]) -> Iterator[str]:
    """The arrays that these settings require. The others are checked on access."""
    if kind == "cloud":
        yield from map(str, range(len(settings["parameters"])))
    elif kind == "run":
        for cloud in ("measure", "averaged"):
            yield from (f"{cloud}/{name}" for name in _array_names("cloud", settings[cloud]))
        yield from (f"observed/{index}" for index in range(len(settings["observed"] or ())))
        yield from ("state/0", *(f"history/{name}" for name in _HISTORY))
        if "resume" in settings and settings["resume"]["trace"][1]:
            yield "trace"
