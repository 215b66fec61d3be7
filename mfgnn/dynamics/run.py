"""What `simulate` returns, and its form in a file."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from mfgnn.arrays import take
from mfgnn.dynamics.choice import INTEGRATORS, integrator_name
from mfgnn.dynamics.integrators import Integrator
from mfgnn.graphs.schema import Schema
from mfgnn.measure.cloud import ParticleCloud, TimeAverage, with_status
from mfgnn.measure.encoding import Arrays, decode_cloud, encode_cloud, nest, part
from mfgnn.model.neuron import Model
from mfgnn.status import Status
from mfgnn.storage.settings import from_stored, is_described

Observe: TypeAlias = Callable[[ParticleCloud], ArrayLike | dict[str, ArrayLike]]
_RUN_SCALARS = (
    *("status", "message", "r_hat", "effective_sample_size", "burn_in", "stiffness", "acceptance"),
    *("error", "autocorrelation", "_integrator"),
)


class Record(NamedTuple):
    """One row of a `History`. Its last two entries always have an axis of replicas."""

    step: int
    time: float
    force_evaluations: int
    step_size: float
    alpha: float
    risk: np.ndarray
    observed: PyTree[np.ndarray]


class CallbackInfo(NamedTuple):
    """What the ``callback`` of `simulate` is given. The last three have any axis of replicas.

    Attributes:
        step: Steps taken.
        time: τ, the sum of their sizes.
        alpha: α at the latest step.
        risk: The training risk, as in `History`.
        observed: What ``observe`` returned, or None.
        cloud: The particles.
    """

    step: int
    time: float
    alpha: float
    risk: np.ndarray
    observed: PyTree[np.ndarray]
    cloud: ParticleCloud


Callback: TypeAlias = Callable[[CallbackInfo], Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class History:
    """A run at its recorded steps. ``risk`` and ``observed`` start with the axis of replicas.

    Attributes:
        step: Steps taken.
        time: τ, the sum of their sizes.
        force_evaluations: Forces computed for one replica, those of the stiffness checks included.
        step_size: The size of the latest step.
        alpha: α at the latest step.
        risk: The training risk of the cloud; with minibatches, on a fixed sample of the graphs.
        observed: What ``observe`` returned, stacked over the records, or None.
    """

    step: np.ndarray
    time: np.ndarray
    force_evaluations: np.ndarray
    step_size: np.ndarray
    alpha: np.ndarray
    risk: np.ndarray
    observed: PyTree[np.ndarray]

    def __repr__(self) -> str:
        return f"History({len(self.step)} records, steps {self.step[0]} to {self.step[-1]})"


@dataclasses.dataclass(frozen=True)
class KernelReport:
    """How the force was computed at the end of a run.

    Attributes:
        name: ``"exact"``, ``"skeleton"`` or ``"minibatch"``.
        size: Activations for each particle in one step: the rank of a skeleton, or the number of
            distinct node inputs.
        error: The largest relative rms error of Φ that a check saw after the burn-in; 0 without
            a skeleton.
        worst_error: The same over the whole run. While the cloud moves fast, the error can exceed
            the tolerance between two checks.
        devices: How many devices shared the work.
    """

    name: str
    size: int
    error: float
    worst_error: float
    devices: int

    def __str__(self) -> str:
        error = f", error {self.error:.1e}" if self.error else ""
        devices = f", {self.devices} devices" if self.devices > 1 else ""
        size = f"rank {self.size:,}" if self.name == "skeleton" else f"{self.size:,} node inputs"
        return f"{self.name} ({size}{error}{devices})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Run:
    """The result of `simulate`.

    Attributes:
        measure: The last cloud: a network of width h.
        averaged: Clouds after the burn-in, pooled: an ensemble, with far less noise.
        history: The recorded steps.
        integrator: The one that was used. It is None in a restored run if the file cannot say,
            as for your own.
        status: ``"converged"``, ``"not stationary"``, ``"trapped"``, ``"imprecise"``,
            ``"unstable"``, ``"diverged"``, or ``"unfinished"`` for a checkpoint.
        message: The status in words, with what to change.
        error: The estimated rms error of the predictions of ``averaged``, for each replica: their
            noise, the bias of the width, and that of a step that is seen to heat the cloud. It is
            infinite if the run is too far from equilibrium to tell.
        autocorrelation: The slowest autocorrelation of single particles, at a lag of half the steps
            after the burn-in. It is near 1 in a trapped cloud.
        r_hat: Split R-hat of the predictions after the burn-in.
        effective_sample_size: That of the predictions after the burn-in, summed over replicas.
        burn_in: How many of the run's steps are left out of the average.
        stiffness: The largest curvature of the target at the last check.
        acceptance: The mean acceptance probability since the check before it.
        kernel: How the force was computed.
    """

    measure: ParticleCloud
    averaged: TimeAverage
    history: History
    integrator: Integrator | None = None
    status: str
    message: str
    error: float = math.nan
    autocorrelation: float = math.nan
    r_hat: float
    effective_sample_size: float
    burn_in: int
    stiffness: float
    acceptance: float
    kernel: KernelReport
    _integrator: str
    _state: list[np.ndarray]

    def __post_init__(self) -> None:
        for cloud in (self.measure, self.averaged):
            with_status(cloud, self.status)

    @property
    def converged(self) -> bool:
        """Whether the step was stable, the particles mixed and the predictions were stationary."""
        return self.status == str(Status.CONVERGED)

    @property
    def num_steps(self) -> int:
        """The steps of this run, without those of a run that it continues."""
        return int(self.history.step[-1] - self.history.step[0])

    @property
    def step_size(self) -> float:
        """The size of the last step."""
        return float(self.history.step_size[-1])

    @property
    def schema(self) -> Schema | None:
        """The feature columns and classes of the training data, for ``load(like=run)``."""
        return self.measure.schema

    def __repr__(self) -> str:
        return f"Run({self.measure!r}, {self.num_steps} steps, {self.status})"


def stack_records(records: list[Record], *, replicated: bool) -> History:
    """The history of these rows."""
    *scalars, risk, observed = zip(*records, strict=True)
    stacked = [
        jax.tree.map(lambda *leaves: np.stack(leaves, axis=1), *rows) for rows in (risk, observed)
    ]
    return History(*map(np.asarray, scalars), *(stacked if replicated else take(stacked, 0)))


def unstack_records(history: History, *, replicated: bool) -> list[Record]:
    """The inverse of `stack_records`."""
    *scalars, risk, observed = vars(history).values()
    stacked = (risk, observed) if replicated else take((risk, observed), None)
    return [
        Record._make((*row, *take(stacked, np.s_[:, time])))
        for time, row in enumerate(zip(*scalars, strict=True))
    ]


def numbered(tree: PyTree[np.ndarray]) -> Arrays:
    """The leaves under their names in a file."""
    return {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(tree))}


def encode_run(run: Run) -> tuple[dict[str, Any], Arrays]:
    """The run as JSON data and arrays."""
    settings = {name.lstrip("_"): getattr(run, name) for name in _RUN_SCALARS}
    settings["kernel"] = dataclasses.asdict(run.kernel)
    if name := integrator_name(run.integrator):
        settings["scheme"] = {"name": name, **vars(run.integrator)}
    arrays = nest("state", numbered(run._state))
    for name in ("measure", "averaged"):
        settings[name], cloud = encode_cloud(getattr(run, name))
        arrays |= nest(name, cloud)
    columns = vars(run.history).copy()
    observed = columns.pop("observed")
    settings["observed"] = list(observed) if isinstance(observed, dict) else None
    values = list(observed.values()) if isinstance(observed, dict) else jax.tree.leaves(observed)
    arrays |= nest("observed", numbered(values))
    return settings, arrays | nest("history", columns)


def _decode_integrator(settings: dict[str, Any]) -> Integrator | None:
    """Formats 1 and 2 hold only a description, which tells one that has its default settings."""
    if stored := dict(settings.get("scheme", ())):
        return from_stored(INTEGRATORS[stored.pop("name")], stored)  # type: ignore[type-var]
    usual = (kind() for kind in INTEGRATORS.values())
    return next((each for each in usual if is_described(each, settings["integrator"])), None)


def decode_run(settings: dict[str, Any], arrays: Arrays, model: Model | None) -> Run:
    """The inverse of `encode_run`. ``model`` is the user's neuron, if the run had one."""
    # Format 1 has neither.
    settings = {"error": math.nan, "autocorrelation": math.nan} | settings
    values: list[np.ndarray] = list(part("observed", arrays).values())
    names = settings["observed"]
    observed = next(iter(values), None) if names is None else dict(zip(names, values, strict=True))
    clouds: dict[str, Any] = {
        name: decode_cloud(settings[name], part(name, arrays), model)
        for name in ("measure", "averaged")
    }
    return Run(
        **clouds,
        **{name: settings[name.lstrip("_")] for name in _RUN_SCALARS},
        integrator=_decode_integrator(settings),
        history=History(**part("history", arrays), observed=observed),
        kernel=from_stored(KernelReport, settings["kernel"]),
        _state=list(part("state", arrays).values()),
    )
