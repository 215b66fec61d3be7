"""A run as settings and arrays, for a file."""

import dataclasses
import math
from typing import Any

import numpy as np

from mfgnn.dynamics.recording import Recorder
from mfgnn.dynamics.run import History, KernelReport, Run
from mfgnn.measure.encoding import Arrays, decode_cloud, encode_cloud, nest, part
from mfgnn.model.neuron import Model
from mfgnn.storage.settings import from_stored

_PLAIN = (
    *("status", "message", "r_hat", "effective_sample_size", "burn_in", "stiffness", "acceptance"),
    *("error", "autocorrelation", "_integrator"),
)


def encode_run(run: Run) -> tuple[dict[str, Any], Arrays]:
    settings = {name.lstrip("_"): getattr(run, name) for name in _PLAIN}
    settings["kernel"] = dataclasses.asdict(run.kernel)
    arrays = nest("state", {str(index): leaf for index, leaf in enumerate(run._state)})
    for name in ("measure", "averaged"):
        settings[name], cloud = encode_cloud(getattr(run, name))
        arrays |= nest(name, cloud)
    columns = {name: getattr(run.history, name) for name in (*Recorder.SCALARS, "risk")}
    observed = run.history.observed
    settings["observed"] = list(observed) if isinstance(observed, dict) else None
    values = (
        observed.values() if isinstance(observed, dict) else [observed] * (observed is not None)
    )
    arrays |= nest("observed", {str(index): value for index, value in enumerate(values)})
    return settings, arrays | nest("history", columns)


def decode_run(settings: dict[str, Any], arrays: Arrays, model: Model | None) -> Run:
    settings = settings.copy()
    # Format 1 has neither.
    settings.setdefault("error", math.nan)
    settings.setdefault("autocorrelation", math.nan)
    values: list[np.ndarray] = list(part("observed", arrays).values())
    names = settings["observed"]
    observed = next(iter(values), None) if names is None else dict(zip(names, values, strict=True))
    clouds: dict[str, Any] = {
        name: decode_cloud(settings[name], part(name, arrays), model)
        for name in ("measure", "averaged")
    }
    return Run(
        **clouds,
        **{name: settings[name.lstrip("_")] for name in _PLAIN},
        history=History(**part("history", arrays), observed=observed),
        kernel=from_stored(KernelReport, settings["kernel"]),
        _state=list(part("state", arrays).values()),
    )
