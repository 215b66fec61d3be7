"""One run on its way to the exact Gibbs measure."""

import dataclasses
from typing import Any

import jax
import numpy as np

from mfgnn.arguments import count
from mfgnn.dynamics.run import Run
from mfgnn.dynamics.simulate import simulate
from mfgnn.errors import InputError
from mfgnn.gibbs.diagnostics import Distance, Observer
from mfgnn.gibbs.distances.diagnosis import diagnose_with
from mfgnn.gibbs.solution import GibbsSolution
from mfgnn.measure.problem import Problem
from mfgnn.model.neuron import particle_template
from mfgnn.progress import Progress

# Clouds are recorded evenly, within this many numbers, and measured at geometrically spaced steps.
_RECORDED_NUMBERS, _MOST_RECORDS, _MEASURED = 2**24, 1000, 24


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Equilibration:
    """A run, and its distances from equilibrium.

    Attributes:
        run: The run.
        times: τ at each measurement.
        traces: Each distance at those times, after the axis of replicas if there is one.
        distances: Those of the last cloud, with their floors.
    """

    run: Run
    times: np.ndarray
    traces: dict[str, np.ndarray]
    distances: dict[str, Distance]

    def summary(self, exact: GibbsSolution) -> dict[str, Any]:
        """The numbers, for JSON. Distances are means over replicas, then given for each."""
        means = {name: np.atleast_2d(trace).mean(axis=0) for name, trace in self.traces.items()}
        of_exact = "risk", "kl", "objective", "error", "effective_sample_size", "converged"
        of_run = "converged", "message", "num_steps", "step_size", "r_hat", "effective_sample_size"
        verdict = "status", "error", "autocorrelation"
        return {
            "exact": {name: getattr(exact, name) for name in of_exact},
            "run": {name: getattr(self.run, name) for name in (*of_run, *verdict)},
            "distances": {
                name: dataclasses.asdict(distance)
                | {"value": np.mean(distance.value), "at_floor": distance.at_floor}
                for name, distance in self.distances.items()
            },
            "over_time": {"time": self.times, **means},
            "over_time_by_replica": self.traces if self.run.measure.num_replicas else None,
        }


def equilibrate(
    problem: Problem,
    exact: GibbsSolution,
    *,
    key: jax.Array,
    num_particles: int,
    num_steps: int,
    progress: bool,
    num_replicas: int | None = None,
    **dynamics: Any,
) -> Equilibration:
    """Runs from the prior with these arguments of `simulate`, and measures along the way."""
    run_key, measure_key = jax.random.split(key)
    observer = Observer(problem, exact, key=measure_key)
    total_particles = num_particles * (num_replicas or 1)
    size = total_particles * particle_template(problem.model, problem.schema.num_features).size
    num_records = np.clip(_RECORDED_NUMBERS // size, _MEASURED, _MOST_RECORDS)
    run = simulate(
        problem,
        key=run_key,
        num_particles=num_particles,
        num_replicas=num_replicas,
        num_steps=num_steps,
        observe=lambda cloud: cloud.params,
        record_every=-(-count("num_steps", num_steps) // num_records),
        max_averaged=total_particles,
        progress=progress,
        **dynamics,
    )
    if run.status == "diverged":
        raise InputError(run.message)
    last = len(run.history.time) - 1
    chosen = np.union1d(0, np.geomspace(1, last, _MEASURED).round().astype(int))
    recorded = run.history.observed if num_replicas else run.history.observed[None]
    clouds = [replica[index] for replica in recorded for index in chosen]
    measured = []
    with Progress("Measuring", len(clouds) + 1, enabled=progress) as bar:
        for params in clouds:
            measured.append(jax.device_get(observer(problem.cloud(params))))
            bar.update(len(measured))
        distances = diagnose_with(observer, run.measure)
        bar.update(len(clouds) + 1)
    shape = (num_replicas, -1) if num_replicas else (-1,)
    traces = {
        name: np.array([each[name] for each in measured], float).reshape(shape)
        for name in distances
    }
    return Equilibration(run, run.history.time[chosen], traces, distances)
