import math

from mfgnn.gibbs.diagnostics import Distance
from mfgnn.report.gibbs_figure import plot_distance
from mfgnn.report.style import new_figure, render_figure


def test_a_distance_that_was_never_resolved_can_be_drawn():
    figure, ax = new_figure()
    plot_distance([0, 1, 2], [math.nan] * 3, Distance(math.nan, math.nan, math.nan), ax=ax)
    assert render_figure(figure, "png")
