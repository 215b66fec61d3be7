import json
import os
import re
import subprocess
import sys
from unittest import mock

import matplotlib.image
import numpy as np
import pytest

import mfgnn as mf
from mfgnn.cli import gibbs
from mfgnn.cli.main import main
from mfgnn.errors import InputError
from mfgnn.solvers.particles import solver as particles
from tests.gibbs.triangles import write_triangles


@pytest.fixture
def triangles(tmp_path):
    return write_triangles(tmp_path)


def command(*words):
    arguments = [sys.executable, "-m", "mfgnn", "gibbs", "--quiet", *map(str, words)]
    quick_to_compile = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    return subprocess.run(arguments, capture_output=True, text=True, env=quick_to_compile)


@pytest.mark.slow
def test_a_run_from_the_prior_reaches_the_values_at_equilibrium(triangles, tmp_path):
    out = tmp_path / "out"
    done = command(triangles, "--out", out, "--particles", 512, "--steps", 200)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"± \S+ +at equilibrium", done.stdout)) == 7 and not done.stderr
    assert "Verdict on the final particles: at equilibrium" in done.stdout
    summary = json.loads((out / "summary.json").read_text())
    exact = mf.solve_gibbs(mf.Problem(mf.load(triangles), mf.GCN(), 100.0), progress=False)
    assert summary["exact"]["objective"] == pytest.approx(exact.objective, abs=1e-6)
    assert summary["over_time"]["time"][0] == 0 and summary["run"]["num_steps"] == 200
    for name, distance in summary["distances"].items():
        first, *_, last = summary["over_time"][name]
        assert last == pytest.approx(distance["value"])
        assert first > distance["floor"] + 5 * distance["spread"], name
    assert matplotlib.image.imread(out / "report.png").std() > 0.05
    assert (out / "report.pdf").read_bytes().startswith(b"%PDF")

    labels = mf.load(triangles).labels
    accuracy = np.mean(np.sign(exact.predictions) == labels)
    assert summary["exact"]["accuracy"] == accuracy > summary["exact"]["majority"] == 9 / 16
    assert f"{accuracy:.1%}" in done.stdout and "one class only" not in done.stdout
    assert summary["exact"]["predicts_one_class"] is summary["run"]["predicts_one_class"] is False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("integrator", "used", "verdict"),
    [("auto", "two-timescale", "at equilibrium"), ("baoab", "baoab", "not at equilibrium")],
)
def test_a_stiff_model_needs_two_timescales(integrator, used, verdict, triangles, tmp_path):
    model = [
        "--bias",
        "--intercept",
        "1",
        "--output-scale",
        "300",
        "--output-bound",
        "none",
        "--alpha",
        "0.3",
    ]
    sizes = ["--particles", 256, "--steps", 40, "--integrator", integrator]
    done = command(triangles, "--out", tmp_path, *model, *sizes)
    assert done.returncode == 0, done.stderr
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["run"]["integrator"], summary["verdict"]) == (used, verdict)
    assert f"({used})" in done.stdout and "nan" not in done.stdout.split()
    assert summary["distances"]["sliced_wasserstein"]["verdict"] == "cannot tell"
    error = summary["distances"]["prediction_error"]
    assert summary["over_time"]["prediction_error"][0] > error["floor"] + 5 * error["spread"]


@pytest.mark.slow
def test_each_replica_is_measured_on_its_own(triangles, tmp_path):
    done = command(triangles, "--out", tmp_path, "--particles", 64, "--steps", 30, "--replicas", 3)
    assert done.returncode == 0, done.stderr
    summary = json.loads((tmp_path / "summary.json").read_text())
    for name, distance in summary["distances"].items():
        traces = np.array(summary["over_time_by_replica"][name])
        assert traces.shape == (3, len(summary["over_time"]["time"]))
        assert len(set(traces[:, -1])) == 3
        np.testing.assert_allclose(summary["over_time"][name], traces.mean(axis=0))
        assert distance["value"] == pytest.approx(traces[:, -1].mean())
        assert f"{traces[:, -1].max():.4g}" in done.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--particles", "1"], "--particles"),
        (["--replicas", "0"], "--replicas"),
        (["--steps", "0"], "--steps"),
        (["--step-size", "-1"], "--step-size"),
        (["--integrator", "baob"], "baoab"),
    ],
)
def test_bad_flags_are_refused(flags, message, tmp_path, capsys):
    assert main(["gibbs", "--out", str(tmp_path), *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("flags", "tolerance"), [([], None), (["--tolerance", "1e-4"], 1e-4)])
def test_a_tolerance_that_is_given_reaches_the_particles(flags, tolerance, triangles, monkeypatch):
    monkeypatch.setattr(mf, "use_cpu_cores", lambda _: None)
    monkeypatch.setattr(particles, "ParticleSolver", made := mock.Mock(side_effect=InputError))
    out = ["--out", str(triangles.parent / "out")]
    assert main(["gibbs", str(triangles), "--method", "particles", *out, *flags]) == 2
    assert made.call_args.args[2].tolerance == tolerance


@pytest.mark.parametrize("flags", [[], ["--tolerance", "0.01"]])
def test_only_the_default_tolerance_gives_way_on_a_stiff_model(flags, triangles, monkeypatch):
    monkeypatch.setattr(mf, "use_cpu_cores", lambda _: None)
    monkeypatch.setattr(gibbs, "_measure", run := mock.Mock(side_effect=InputError))
    stiff = ["--output-scale", "1000", "--alpha", "0.01", "--max-points", "1024"]
    out = ["--out", str(triangles.parent / "out"), "--method", "particles"]
    assert main(["gibbs", str(triangles), *out, *stiff, *flags]) == 2
    assert [call.args[2].converged for call in run.call_args_list] == ([] if flags else [True])


def test_results_are_not_replaced(tmp_path, capsys):
    (tmp_path / "summary.json").write_text("mine")
    assert main(["gibbs", "--out", str(tmp_path)]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "summary.json").read_text() == "mine"


@pytest.mark.slow
def test_an_unresolved_measure_is_an_error(triangles, tmp_path):
    coarse = ["--max-points", 1024, "--tolerance", 1e-6, "--alpha", 1000, "--readout", "sum"]
    done = command(triangles, "--out", tmp_path / "out", *coarse)
    assert done.returncode == 2 and "effective sample size" in done.stderr
    assert not (tmp_path / "out" / "summary.json").exists()
