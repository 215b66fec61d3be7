"""Resuming a sweep from its folder: changed settings, damaged files, concurrent jobs and kills."""

import dataclasses
import os
import random
import runpy
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
import xarray

import mfgnn as mf
from mfgnn.studies.sweeps import open_sweep, sweep
from tests.studies.sweep_functions import AXES, draw, never, spy


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": {"fit": {"steps": 6}}}, "fit.steps was 5 and is now 6"),
        ({"settings": None}, "fit.steps was 5 and is now not set"),
        ({"key": "other"}, r"key was \[0, 0\] and is now \[0, 1\]"),
        ({"axes": {"alpha": [1], "n": [2]}}, "axes were alpha, seed and are now alpha, n"),
    ],
)
def test_resuming_another_experiment_is_refused(tmp_path, change, message):
    first = sweep(draw, AXES, out=tmp_path, settings={"fit": {"steps": 5}})
    same = {"axes": AXES, "settings": {"fit": {"steps": 5.0}}}
    sweep(never, out=tmp_path, **same)
    change = {"key": jax.random.key(1)} if "key" in change else change
    with pytest.raises(ValueError, match=message):
        sweep(never, out=tmp_path, **{**same, **change})
    xarray.testing.assert_identical(first, open_sweep(tmp_path))


@pytest.mark.parametrize(
    "describe",
    [
        repr,
        dataclasses.asdict,
        lambda model: [1, dataclasses.asdict(model)],
        lambda model: f"Problem(12 graphs, {model}, prior={mf.Gaussian()})",
    ],
)
def test_a_new_option_at_its_default_is_the_same_setting(tmp_path, describe):
    def resume(fn, model):
        return sweep(fn, {"alpha": [1], "seed": [0]}, out=tmp_path, settings={"m": describe(model)})

    resume(draw, mf.GCN(readout="sum"))

    added = [("depths", tuple, dataclasses.field(default=(1,))), ("scale", float, 1.0)]
    later = dataclasses.make_dataclass("GCN", added, bases=(mf.GCN,), frozen=True, kw_only=True)
    assert describe(later(readout="sum")) != describe(mf.GCN(readout="sum"))
    resume(never, later(readout="sum"))
    for other in (later(), later(readout="sum", depths=(1, 2)), mf.MPGNN(readout="sum")):
        with pytest.raises(ValueError, match="started differently: m"):
            resume(never, other)


def test_a_smaller_grid_loses_nothing(tmp_path):
    whole = sweep(draw, AXES, out=tmp_path)
    assert sweep(never, {"alpha": [10], "seed": [1]}, out=tmp_path)["product"].shape == (1, 1)
    xarray.testing.assert_identical(whole, open_sweep(tmp_path))
    xarray.testing.assert_identical(whole, xarray.load_dataset(tmp_path / "results.nc"))


def test_foreign_damaged_and_newer_files(tmp_path):
    (tmp_path / "results.nc").write_text("mine")
    with pytest.raises(ValueError, match="not a sweep's"):
        sweep(draw, AXES, out=tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        sweep(draw, AXES, out=tmp_path / "results.nc")
    with pytest.raises(ValueError, match=r"holds no sweep\.json"):
        open_sweep(tmp_path)
    assert (tmp_path / "results.nc").read_text() == "mine"

    out, calls = tmp_path / "out", []
    whole = sweep(draw, AXES, out=out)
    os.truncate(next((out / "cells").iterdir()), 50)
    with pytest.warns(UserWarning, match="count as missing"):
        xarray.testing.assert_identical(whole, sweep(spy(draw, calls), AXES, out=out))
    assert len(calls) == 1
    for text, message in (('{"format_version": 2}', "Upgrade"), ("{", "damaged")):
        (out / "sweep.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            sweep(never, AXES, out=out)


def test_concurrent_shards_compute_each_cell_once(tmp_path):
    axes, calls = {"alpha": range(5), "seed": range(4)}, []

    def job(index):
        sweep(spy(draw, calls), axes, out=tmp_path / "a", share=(index, 4), progress=False)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(job, range(3)))
    assert (open_sweep(tmp_path / "a")["cell_status"] == "missing").sum() == 5
    assert not (tmp_path / "a" / "results.nc").exists()
    job(3)
    assert len(calls) == len(set(calls)) == 20
    alone = sweep(draw, axes, out=tmp_path / "b")
    xarray.testing.assert_identical(alone, xarray.load_dataset(tmp_path / "a" / "results.nc"))


def test_ctrl_c_keeps_the_finished_cells(tmp_path):
    def interrupted(key, alpha, seed):
        if alpha == 10:
            raise KeyboardInterrupt
        return draw(key, alpha, seed)

    with pytest.raises(KeyboardInterrupt):
        sweep(interrupted, AXES, out=tmp_path)
    assert open_sweep(tmp_path)["cell_status"].values.tolist() == [["done"] * 3, ["missing"] * 3]


FULL_DISK = """
import errno, resource, sys
import mfgnn as mf

resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
try:
    mf.sweep(lambda x: {"y": x}, {"x": [1, 2, 3]}, out=sys.argv[1], progress=False)
except OSError as error:
    sys.exit(error.errno != errno.EFBIG or "results.nc" not in str(error))
sys.exit("The limit was not reached.")
"""


@pytest.mark.skipif(os.name != "posix", reason="needs RLIMIT_FSIZE")
def test_a_full_disk_raises_and_loses_nothing(tmp_path):
    first = sweep(lambda x: {"y": x}, {"x": [1]}, out=tmp_path)
    # A GPU's compiler writes files too.
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-B", "-c", FULL_DISK, tmp_path], env=environment, check=True)
    assert {path.name for path in tmp_path.iterdir()} == {"cells", "results.nc", "sweep.json"}
    xarray.testing.assert_identical(first, xarray.load_dataset(tmp_path / "results.nc"))
    assert sweep(never, {"x": [1, 2, 3]}, out=tmp_path)["y"].values.tolist() == [1, 2, 3]


SCRIPT = """
import sys
import jax
import mfgnn as mf

uniform = jax.jit(jax.vmap(jax.random.uniform))

def fn(key, alpha, seed):
    if __name__ == "__main__" and alpha == 29:
        sys.stdin.read()  # waits, so that even a late kill finds work undone
    noise = uniform(key)
    # The sum would expose a batch that a kill had split.
    return {"noise": noise, "batch": seed.sum(), "trace": ("step", seed[:, None] * [1, alpha])}

def main(out):
    axes = {"alpha": range(30), "seed": range(6)}
    return mf.sweep(fn, axes, out=out, batch="seed", batch_size=3)

if __name__ == "__main__":
    main(sys.argv[1])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in (1, 2, 3))])
def test_a_sweep_killed_at_a_random_moment_gives_the_same_numbers(tmp_path, seed):
    script, out, chance = tmp_path / "script.py", tmp_path / "killed", random.Random(seed)
    script.write_text(SCRIPT)
    files_at_kill = chance.randrange(1, 30)
    with subprocess.Popen([sys.executable, script, out], stdin=subprocess.PIPE) as process:
        while not out.exists() and process.poll() is None:
            time.sleep(0.02)
        while len(list(out.glob("cells/*"))) < files_at_kill and process.poll() is None:
            time.sleep(chance.uniform(0, 0.002))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert (open_sweep(out)["cell_status"] == "missing").any()
    main = runpy.run_path(str(script))["main"]
    xarray.testing.assert_identical(main(out), main(tmp_path / "alone"))


def test_cells_from_before_an_edit_of_the_function_are_not_reused_unasked(tmp_path):
    def run(body, **options):
        script = tmp_path / f"{len(body)}.py"
        script.write_text(f"def measure(a):\n    {body}\n")
        function = runpy.run_path(str(script))["measure"]
        return sweep(function, {"a": [1]}, out=tmp_path / "out", **options)["b"].item()

    assert run("return {'b': a}") == run('return {"b": a}  # the same') == 1
    with pytest.raises(ValueError, match="measure has been edited"):
        run("return {'b': 2 * a}")
    assert run("return {'b': 2 * a}", retry_failed=True) == run("return {'b': 2 * a}") == 1
