import math

import numpy as np
import pytest

import mfgnn as mf
from mfgnn.gibbs.diagnostics import Distance
from mfgnn.report.plots import draw_margins, plot_distance
from mfgnn.report.style import new_figure, render_figure


def test_a_distance_that_was_never_resolved_can_be_drawn():
    figure, ax = new_figure()
    plot_distance([0, 1, 2], [math.nan] * 3, Distance(math.nan, math.nan, math.nan), ax=ax)
    assert render_figure(figure)["png"]


def test_particles_are_projected_on_the_direction_that_covaries_with_the_output_weight():
    # The second hidden weight follows b. The first has a larger spread, and a large mean.
    params = np.array([[13, -1, 1], [7, -1, 1], [13, 1, 3], [7, 1, 3]])
    ax = mf.plot_cloud(mf.ParticleCloud(mf.GCN(), params), ax=new_figure()[1])
    np.testing.assert_allclose(ax.collections[0].get_offsets(), params[:, 1:])
    ax = mf.plot_cloud(mf.ParticleCloud(mf.GCN(), params[:1]), ax=new_figure()[1])
    assert np.isfinite(ax.collections[0].get_offsets().data).all()


def test_the_area_right_of_a_zero_margin_is_the_accuracy(small):
    predictions = np.array([-0.45, -0.01, 0.01, 0.02, 30.0])
    pairs = {"test": (predictions, np.ones(5))}
    ax = draw_margins(new_figure()[1], mf.Problem(small, mf.GCN(), 1.0), pairs)
    x, y = ax.patches[0].get_xy().T
    assert np.trapezoid(y, np.maximum(x, 0)) == pytest.approx(3 / 5)
