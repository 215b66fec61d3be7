"""The figure of ``mfgnn run``."""

from matplotlib.figure import Figure

from mfgnn.dynamics.run import Run
from mfgnn.measure.problem import Problem
from mfgnn.report.run_plots import draw_margins, plot_cloud, plot_history
from mfgnn.report.run_table import Assessment, run_title
from mfgnn.report.style import new_figure, plain


def run_figure(problem: Problem, run: Run, assessment: Assessment) -> Figure:
    """Risk over time, the particle cloud, and the margins."""
    figure, (history, cloud, margins) = new_figure(1, 3, panel_size=(4.0, 3.3))
    plot_history(run, ax=history)
    plot_cloud(run.measure, ax=cloud)
    parts = {"train": assessment.train, "test": assessment.test}
    pairs = {name: (scores.predictions, scores.labels) for name, scores in parts.items()}
    draw_margins(margins, pairs, binary=len(problem.data.classes or ()) == 2)
    figure.suptitle(plain(f"{run_title(problem, run)}, {run.status}"))
    return figure
