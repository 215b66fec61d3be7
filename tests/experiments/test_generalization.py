"""The quick size of each experiment on the gap shows what the full size shows."""

import bounds_width
import degree_ratio
import gap_alpha
import gap_size
import numpy as np
import pytest
from harness import Options

import mfgnn as mf
from tests.generalization.conftest import quick_compilation  # noqa: F401

TRIANGLE = "3 {}\n{} 2 1 2\n{} 2 0 2\n{} 2 0 1\n"


@pytest.fixture
def quick(tmp_path):
    graphs = [(0, 0, 0, 0), (0, 0, 0, 1), (1, 0, 1, 1), (1, 1, 1, 1), (0, 0, 1, 1)]
    data = tmp_path / "triangles.txt"
    data.write_text("5\n" + "".join(TRIANGLE.format(*graph) for graph in graphs))

    def run(experiment):
        results = experiment.main(Options(quick=True, data=str(data), out=tmp_path))
        assert (results["cell_status"] == "done").all() and (tmp_path / "figure.png").exists()
        return results, (tmp_path / "findings.txt").read_text()

    return run


def exponent(results, axis):
    columns = (axis, "linear_response", "linear_response_stderr")
    return mf.fit_power_law(*(results[name] for name in columns)).exponent


@pytest.mark.slow
def test_the_gap_falls_as_one_over_n_between_its_bounds(quick):
    results, findings = quick(gap_size)
    assert exponent(results.sel(learner="exact"), "n") == pytest.approx(-1, abs=0.1)
    assert "upper bounds at 3 of 3 points" in findings


def test_the_gap_grows_as_alpha_only_while_alpha_is_small(quick):
    results, findings = quick(gap_alpha)
    assert exponent(results.isel(alpha=slice(3)), "alpha") == pytest.approx(1, abs=0.1)
    share = (results["linear_response"] / results["theorem"]).values
    assert share[-1] < share[0] / 2 and "upper bounds at 4 of 4 points" in findings


def test_the_degree_ratio_raises_the_papers_bound_but_not_the_gap(quick):
    results, _ = quick(degree_ratio)
    assert (results["gap"] < results["pooled"]).all()
    growth = results["by_degree"].sel(ratio=16) / results["by_degree"].sel(ratio=1)
    assert growth.sel(filter="sym") > 16 and growth.sel(filter="rw") == 1
    gaps = results["gap"].sel(filter="sym")
    assert gaps.sel(ratio=16) < gaps.sel(ratio=1)


@pytest.mark.slow
def test_the_gap_does_not_grow_with_the_width(quick, tmp_path):
    results, _ = quick(bounds_width)
    narrow, wide = results["gap"].values
    assert 0 < wide < narrow + 4 * np.hypot(*results["gap_stderr"].values)
    assert len((tmp_path / "bounds.csv").read_text().splitlines()) == 1 + 7
