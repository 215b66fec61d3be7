"""The distances of a run from equilibrium, as a table."""

from collections.abc import Callable, Mapping

import numpy as np

from mfgnn.dynamics.run import Run
from mfgnn.estimate import Estimate
from mfgnn.gibbs.diagnostics import Distance
from mfgnn.gibbs.solution import GibbsSolution
from mfgnn.report.tables import Table

LABELS = {
    "prediction_error": "prediction error",
    "objective_gap": "objective gap",
    "sliced_wasserstein": "sliced Wasserstein",
    "fixed_point_residual": "fixed-point residual",
    "duality_gap": "duality gap",
    "kernel_stein": "kernel Stein discrepancy",
}


def gibbs_table(exact: GibbsSolution, run: Run, distances: Mapping[str, Distance]) -> Table:
    """Each distance of the last cloud beside its floor, and the state of the solver and the run."""
    replicas = run.measure.num_replicas or 1
    statistics: dict[str, Callable] = {"last cloud": np.mean}
    if replicas > 1:
        statistics = {"mean": np.mean, "largest": np.max}
    rows = [
        [
            LABELS[name],
            *(statistic(distance.value) for statistic in statistics.values()),
            Estimate(distance.floor, distance.spread),
            _verdict(distance),
        ]
        for name, distance in distances.items()
    ]
    notes = [
        f"Floor: the mean ± standard deviation for {run.measure.num_particles:,} exact samples.",
        f"Exact: risk {exact.risk:.5g}, KL {exact.kl:.4g}, objective {exact.objective:.5g}. "
        + exact.message,
        f"Langevin: {run.message}",
    ]
    if replicas > 1:
        notes.insert(
            0, f"Over the last clouds of {replicas:,} replicas. The verdict is on the mean."
        )
    header = ["distance", *statistics, "floor", "verdict"]
    return Table("Distance from the Gibbs measure", header, rows, notes)


def _verdict(distance: Distance) -> str:
    if np.isnan(distance.value + distance.floor).any():
        return "not resolved"
    return "at the floor" if distance.at_floor else "above the floor"
