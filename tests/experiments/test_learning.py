"""The quick size of each experiment on the particle solver and on models that learn."""

import birth_death
import bounds_path
import gap_learning
import gap_nodes
import gap_training
import numpy as np
import particle_accuracy
import pytest
import regimes
from harness import Options

from tests.generalization.conftest import quick_compilation  # noqa: F401
from tests.gibbs.triangles import write_triangles


@pytest.fixture
def quick(tmp_path):
    def run(experiment):
        options = Options(quick=True, data=str(write_triangles(tmp_path)), out=tmp_path)
        results = experiment.main(options)
        assert (results["cell_status"] == "done").all() and (tmp_path / "figure.png").exists()
        return results

    return run


def test_the_particles_are_within_their_error(quick):
    results = quick(particle_accuracy)
    assert (results["outcome"] == "converged").all()
    assert (results["true"] < 3 * results["reported"]).all()


@pytest.mark.slow
def test_the_kl_falls_as_the_square_of_the_output_scale_and_the_training_risk_with_stiffness(quick):
    results = quick(regimes)
    rich, lazy = (results["kl"] * results["scale"] ** 2).isel(stiffness=0).values
    assert rich == pytest.approx(lazy, rel=0.1)
    assert ((results["risk"] - results["gap"]).diff("stiffness") < 0).all()
    # Each of two folds is fitted best by its own Gibbs measure, so their gaps have a positive sum.
    assert (results["gap"] > 0).all()


def test_both_estimates_of_the_gap_reach_one_over_n(quick):
    results = quick(gap_learning)
    scaled = (results["n"] * results["linear_response"]).mean("seed").values
    assert scaled[-2] == pytest.approx(scaled[-1], rel=0.1)
    held_out = (results["n"] * results["held_out"]).values
    assert abs(held_out.mean() - scaled.mean()) < 4 * held_out.std(ddof=1) / np.sqrt(held_out.size)


def test_the_gap_of_a_node_task_falls_as_one_over_n_and_the_edges_help(quick):
    means = quick(gap_nodes)[["linear_response", "accuracy"]].mean("seed")
    scaled = (means["linear_response"] * means["n"]).transpose("n", "filter").values
    assert scaled[-2] == pytest.approx(scaled[-1], rel=0.1)
    assert (means["accuracy"].sel(filter="rw") > means["accuracy"].sel(filter="none")).all()


@pytest.mark.slow
def test_the_gap_grows_from_the_start_of_training(quick):
    results = quick(gap_training).isel(alpha=0)
    assert results["gap"][-1] - 3 * results["error"][-1] > results["gap"][0]


@pytest.mark.slow
def test_births_and_deaths_keep_an_easy_run_near_the_gibbs_measure(quick):
    assert (quick(birth_death)["then BAOAB error"] < 1).all()


@pytest.mark.slow
def test_the_leave_one_out_bound_stays_near_the_gap_where_the_others_do_not(tmp_path):
    options = bounds_path.TwoSets(quick=True, data=str(write_triangles(tmp_path)), out=tmp_path)
    (results,) = bounds_path.main(options)
    ratios = results["leave_one_out"] / results["linear_response"]
    assert ((ratios > 1) & (ratios < 3)).all() and (tmp_path / "figure.png").exists()
    assert (results["functional_derivative"] > results["leave_one_out"]).all()
    assert (results["pac_bayes"] > results["certified_error"]).all()
