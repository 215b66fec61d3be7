import math

import pytest

from mfgnn.gibbs.diagnostics import Distance
from mfgnn.report.gibbs_figure import plot_distance
from mfgnn.report.style import new_figure, render_figure


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_distance_that_was_never_resolved_can_be_drawn(value):
    figure, ax = new_figure()
    plot_distance([0, 1, 2], [value] * 3, Distance(value, value, math.nan), ax=ax)
    assert render_figure(figure, "png")
