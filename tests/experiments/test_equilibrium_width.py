import numpy as np
import pytest

import mfgnn as mf
from experiments import equilibrium_width, harness
from mfgnn.dynamics.stationarity import MIN_SAMPLES


@pytest.mark.slow
def test_langevin_learns_and_meets_the_limit_where_sgd_does_not(tmp_path, monkeypatch):
    # One width, because each is a compilation.
    size = equilibrium_width.Size((64,), widest_sgd=64, num_partitions=1, least_particles=64)
    monkeypatch.setattr(equilibrium_width, "QUICK", size)
    equilibrium_width.main(harness.Options(quick=True, data="learnable", out=tmp_path))
    sgd, langevin, exact = (mf.open_sweep(tmp_path / name) for name in ("sgd", "langevin", "exact"))
    assert not exact["unconverged"].any() and exact["train_risk"].max() < 0.55
    assert abs(sgd["train_risk"] - np.log(2)).max() < 0.02

    wide = langevin.sel(width=64)
    assert not wide["unconverged"].any()
    stderr = np.sqrt((wide["gap_std"] ** 2).mean() / (MIN_SAMPLES * wide.sizes["fold"]))
    assert abs((wide["gap"] - exact["gap"]).mean()) < 4 * stderr < exact["gap"].mean() / 2
    assert (tmp_path / "figure.pdf").exists() and "limit" in (tmp_path / "findings.txt").read_text()
