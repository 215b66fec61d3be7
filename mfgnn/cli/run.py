"""``mfgnn run``."""

import dataclasses
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mfgnn as mf
from mfgnn.arguments import choose, count
from mfgnn.cli.options import ProblemOptions
from mfgnn.errors import InputError

if TYPE_CHECKING:
    from jax.sharding import Mesh

INTEGRATORS = {
    "baoab": "BAOAB",
    "leimkuhler-matthews": "LeimkuhlerMatthews",
    "euler-maruyama": "EulerMaruyama",
    "mala": "MALA",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run(ProblemOptions):
    """Train by Langevin dynamics, and report risk, accuracy, the gap and its bound."""

    particles: int = 4096
    """The width h."""
    replicas: int | None = None
    """Independent clouds of that width. R-hat compares them, and the scores pool them."""
    train_fraction: float = 0.7
    """The share of the graphs to train on; the rest are held out."""
    test: str | None = None
    """Another data set to test on; all of DATA is then trained on."""
    steps: int | None = None
    """By default the run goes on until it has converged or is found to be trapped."""
    tolerance: float | None = None
    """The rms error to reach in the predictions; by default about 1/(3√h) of their rms."""
    max_steps: int = 200_000
    """The cap on a run without --steps."""
    step_size: float | None = None
    """By default it follows the measured stiffness."""
    integrator: str = "baoab"
    """baoab, leimkuhler-matthews, euler-maruyama or mala."""
    batch_size: int | None = None
    """About how many graphs each step draws; by default all."""
    max_averaged: int = 2**17
    """The most particles in the time average. The report's cost grows with it."""
    exact_kernel: bool = False
    """Never use the skeleton, whose relative error is up to 1e-4."""
    checkpoint: Path | None = None
    """Where the run is saved, and resumed from; by default run.npz in --out."""
    checkpoint_every: float = 60.0
    """Seconds between checkpoints."""
    devices: int | None = None
    """How many CPU devices to use; by default one for each core."""
    distributed: bool = False
    """Share the particles with the other processes of a Slurm, MPI or TPU job."""

    def execute(self) -> None:
        from mfgnn.cli.processes import join_job
        from mfgnn.dynamics.interrupts import on_first_process

        count("--particles", self.particles)
        if self.replicas is not None:
            count("--replicas", self.replicas)
        if self.distributed:
            join_job()
        mesh = mf.use_cpu_cores(self.devices)
        with on_first_process(self.reserve_output("report.png")):
            self._train(mesh)

    def _train(self, mesh: "Mesh") -> None:
        import jax

        from mfgnn.cli.processes import leave_job
        from mfgnn.report.run_figure import run_figure
        from mfgnn.report.run_table import assess, run_table
        from mfgnn.report.style import render_figure

        split_key, run_key = self.keys(2)
        data = self.load()
        train, test = self._split(data, split_key)
        problem = self.problem(train)
        problem.loss.check(test)
        # The table says whether the run converged.
        with warnings.catch_warnings(action="ignore", category=mf.ConvergenceWarning):
            run = mf.simulate(problem, key=run_key, mesh=mesh, **self._dynamics())
        if self.distributed:
            leave_job()
        if run.status == "diverged":
            raise InputError(run.message)
        if jax.process_index() > 0:
            return
        assessment = assess(problem, run, test)

        def files() -> dict[str, bytes]:
            return {"report.png": render_figure(run_figure(problem, run, assessment), "png")}

        self.report(run_table(problem, run, assessment), data, assessment.summary(run), files)

    def _split(
        self, data: "mf.GraphDataset", key: Any
    ) -> tuple["mf.GraphDataset", "mf.GraphDataset"]:
        if self.test is None:
            train, test = data.split(self.train_fraction, key=key)
        else:
            lenient = {
                "drop_empty": self.drop_empty,
                "ignore_edge_weights": self.ignore_edge_weights,
            }
            train, test = data, mf.load(self.test, like=data, **lenient)  # type: ignore[arg-type]
        if min(len(train), len(test)) < 2:
            raise InputError(
                f"The gap needs two graphs to train on and two to test on, not {len(train)} and "
                f"{len(test)}. Use more graphs, or another --train-fraction."
            )
        return train, test

    def _dynamics(self) -> dict[str, Any]:
        integrator = INTEGRATORS[choose("integrator", self.integrator, INTEGRATORS)]
        return {
            "num_particles": self.particles,
            "num_replicas": self.replicas,
            "num_steps": self.steps,
            "tolerance": self.tolerance,
            "max_steps": self.max_steps,
            "step_size": self.step_size,
            "integrator": getattr(mf, integrator)(),
            "batch_size": self.batch_size,
            "max_averaged": self.max_averaged,
            "checkpoint": self.checkpoint or (self.out and self.out / "run.npz"),
            "checkpoint_every": self.checkpoint_every,
            "overwrite": self.overwrite,
            "progress": not self.quiet,
            **({"skeleton_tolerance": None} if self.exact_kernel else {}),
        }
