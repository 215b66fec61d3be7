"""``mfgnn gibbs``."""

import dataclasses
import warnings
from pathlib import Path

import mfgnn as mf
from mfgnn.arguments import choose, count, positive
from mfgnn.cli.options import ProblemOptions
from mfgnn.cli.run import INTEGRATORS
from mfgnn.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gibbs(ProblemOptions):
    """Solve for the exact Gibbs measure, and watch Langevin dynamics converge to it."""

    out: Path = Path("results/gibbs")
    """The folder for the numbers and the figure."""
    particles: int = 2048
    """The width h."""
    replicas: int | None = None
    """Independent clouds of that width. Each is measured on its own."""
    steps: int = 2000
    """The length of the run, which starts from the prior."""
    step_size: float | None = None
    """By default it follows the measured stiffness."""
    integrator: str = "baoab"
    """baoab, leimkuhler-matthews, euler-maruyama or mala."""
    tolerance: float = 1e-4
    """The error allowed in the exact predictions."""
    max_points: int | None = None
    """A limit on the size of the exact solver's integration rule."""
    devices: int | None = None
    """How many CPU devices to use; by default one for each core."""

    def execute(self) -> None:
        with self.reserve_output("report.png"):
            self._measure()

    def _measure(self) -> None:
        from mfgnn.report.gibbs_figure import gibbs_figure
        from mfgnn.report.gibbs_table import gibbs_table
        from mfgnn.report.style import render_figure
        from mfgnn.studies.equilibration import equilibrate

        integrator = getattr(mf, INTEGRATORS[choose("integrator", self.integrator, INTEGRATORS)])
        count("--particles", self.particles, least=2)
        count("--steps", self.steps)
        if self.replicas is not None:
            count("--replicas", self.replicas)
        if self.step_size is not None:
            positive("--step-size", self.step_size)
        mesh = mf.use_cpu_cores(self.devices)
        run_key, figure_key = self.keys(2)
        data = self.load()
        problem = self.problem(data)
        # The solver's warning becomes the error below, and the run's goes into the table.
        with warnings.catch_warnings(action="ignore"):
            exact = mf.solve_gibbs(
                problem,
                tolerance=self.tolerance,
                max_points=self.max_points,
                progress=not self.quiet,
            )
            if not exact.converged:
                raise InputError(exact.message)
            study = equilibrate(
                problem,
                exact,
                key=run_key,
                num_particles=self.particles,
                num_replicas=self.replicas,
                num_steps=self.steps,
                step_size=self.step_size,
                integrator=integrator(),
                mesh=mesh,
                progress=not self.quiet,
            )

        def files() -> dict[str, bytes]:
            measured = study.run.measure, study.times, study.traces, study.distances
            figure = gibbs_figure(problem, exact, *measured, key=figure_key)
            return {"report.png": render_figure(figure, "png")}

        table = gibbs_table(exact, study.run, study.distances)
        self.report(table, data, study.summary(exact), files)
