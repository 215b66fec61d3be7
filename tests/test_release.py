"""The examples of each release's manual keep working, and the files that it stored open whole.

``tests/stored/RELEASE`` holds both, as ``tests/store_release.py`` wrote them.
"""

import dataclasses
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import xarray

import mfgnn as mf
from mfgnn.cli import main as cli
from tests.manual import PAGES, blocks, program, run_examples

STORED = Path(__file__).with_name("stored")
FIRST = STORED / "0.1.0"
RELEASED_PAGES = sorted(STORED.glob("*/manual/**/*.md"))
MODELS = sorted(path.with_suffix(".npz") for path in STORED.glob("*/models/*.printed"))


def stored_id(path):
    return path.relative_to(STORED).as_posix()


def changed_pages():
    """Those with examples that no current page starts with. test_docs.py runs the others."""
    current = [*map(program, PAGES)]
    pages = {program(page): page for page in RELEASED_PAGES}
    return [page for old, page in pages.items() if not any(new.startswith(old) for new in current)]


@pytest.mark.parametrize("page", changed_pages(), ids=stored_id)
def test_the_examples_of_a_released_manual_run(page, tmp_path):
    run_examples(page, tmp_path)


def test_the_commands_of_a_released_manual_are_accepted():
    scripts = "".join(block for page in RELEASED_PAGES for block in blocks(page, "sh"))
    commands = re.findall(r"\bmfgnn (\w.*)", scripts)
    assert commands
    for command in commands:
        cli._parse(*shlex.split(command, comments=True))


# Stored models. Their data are new to them, with larger degrees and attributes than in training.


def prediction(model):
    return json.loads(model.with_name("predictions.json").read_bytes())[model.stem]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("model", MODELS, ids=stored_id)
def test_a_stored_model_predicts_what_it_did_also_when_saved_again(model, tmp_path):
    expected = prediction(model)
    mf.save(tmp_path / "again.npz", mf.restore(model))
    for saved in map(mf.restore, (model, tmp_path / "again.npz")):
        measure = saved.averaged if isinstance(saved, mf.Run) else saved.measure
        found = measure.predict(mf.load(model.with_name(expected["data"]), like=saved))
        np.testing.assert_allclose(found, expected["values"], atol=2e-5)


@pytest.mark.parametrize("model", MODELS, ids=stored_id)
def test_the_command_prints_for_a_stored_model_what_it_did(model, capsys):
    data = model.with_name(prediction(model)["data"])
    assert cli.main(["predict", str(model), str(data), "--no-compilation-cache"]) == 0
    found = pd.read_csv(io.StringIO(capsys.readouterr().out))
    # The parts of a split belong to the training data, and not to these.
    expected = pd.read_csv(model.with_suffix(".printed")).drop(columns="set", errors="ignore")
    pd.testing.assert_frame_equal(found[expected.columns], expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("path", sorted(STORED.glob("*/models/checkpoint.npz")), ids=stored_id)
def test_the_checkpoint_of_a_command_resumes_to_the_stored_run(path, tmp_path):
    checkpoint = shutil.copy(path, tmp_path)
    words = path.with_name("run.command").read_text(encoding="utf-8").split()
    run_command(*words, "--checkpoint", checkpoint, folder=path.parent)
    before, resumed, expected = map(mf.restore, (path, checkpoint, path.with_name("run.npz")))
    assert before.num_steps < resumed.num_steps == expected.num_steps
    np.testing.assert_allclose(resumed.measure.params, expected.measure.params, atol=1e-4)


# Other stored files.


def measure(key, a, name):
    """The function of the stored sweep."""
    return {
        "noise": jax.random.uniform(key),
        "gap": mf.Estimate(a, 0.5),
        "text": name.upper(),
        "trace": ("step", a * np.arange(3)),
    }


AXES = {"a": np.arange(0.1, 0.45, 0.1), "name": ["x", "é"]}


def sweep_settings():
    return {"steps": 5, "model": repr(mf.GCN()), "prior": dataclasses.asdict(mf.Gaussian())}


def test_a_partly_finished_sweep_opens_and_resumes(tmp_path):
    folder = shutil.copytree(FIRST / "sweep", tmp_path / "sweep")
    before = mf.open_sweep(folder)
    status = [["done", "done"], ["done", "failed"], ["done", "done"], ["missing", "missing"]]
    assert before["cell_status"].values.tolist() == status
    assert before["cell_failure"].values[1, 1] == "MemoryError: too large"
    assert before["trace"].sel(a=0.3, name="é").values == pytest.approx([0, 0.3, 0.6])
    # results.nc is from a call with the first value alone.
    xarray.testing.assert_equal(xarray.load_dataset(folder / "results.nc"), before.isel(a=[0]))

    calls = []

    def spy(key, a, name):
        calls.append((a, name))
        return measure(key, a, name)

    options = {"settings": sweep_settings(), "retry_failed": True, "progress": False}
    resumed = mf.sweep(spy, AXES, out=folder, **options)
    assert calls == [(0.2, "é"), (0.4, "x"), (0.4, "é")]
    xarray.testing.assert_allclose(
        resumed, mf.sweep(measure, AXES, out=tmp_path / "new", **options)
    )


def run_command(*words, folder):
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    subprocess.run([sys.executable, "-m", "mfgnn", *words], cwd=folder, env=environment, check=True)


@pytest.mark.slow
def test_a_folder_of_reproduce_resumes_without_training(tmp_path):
    folder = shutil.copytree(FIRST / "reproduce", tmp_path / "reproduce")
    cells = {path: path.read_bytes() for path in (folder / "cells").iterdir()}
    words = "reproduce --quick --models GCN --widths 4 --seeds 2 --quiet --out reproduce"
    run_command(*words.split(), folder=tmp_path)
    assert {path: path.read_bytes() for path in (folder / "cells").iterdir()} == cells
    stored = xarray.load_dataset(FIRST / "reproduce" / "results.nc")
    xarray.testing.assert_equal(mf.open_sweep(folder), stored)
    assert len((folder / "tables" / "fits.csv").read_bytes().splitlines()) == 3


def stored_summary(command):
    return json.loads((FIRST / command / "summary.json").read_bytes())


def as_flag(setting):
    return f"--{setting.replace('_', '-')}"


def key_paths(summary, prefix=""):
    for name, value in summary.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from key_paths(value, f"{prefix}{name}/")


def stored_command(command):
    settings = stored_summary(command)["settings"]
    words = [command, settings.pop("data")]
    for name, value in settings.items():
        if value is not False:
            words += [as_flag(name)] if value is True else [as_flag(name), str(value)]
    return words


@pytest.mark.parametrize("command", ["run", "gibbs", "gap"])
def test_the_settings_of_a_stored_summary_are_still_flags(command):
    cli._parse(*stored_command(command))


@pytest.mark.parametrize(
    "command", ["run", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gibbs", "gap"))]
)
def test_the_settings_of_a_stored_summary_give_a_summary_with_all_its_keys(tmp_path, command):
    stored = stored_summary(command)
    run_command(*stored_command(command), folder=tmp_path)
    summary = json.loads((tmp_path / stored["settings"]["out"] / "summary.json").read_bytes())
    assert set(key_paths(stored)) - set(key_paths(summary)) == set()
    assert stored["settings"].items() <= summary["settings"].items()
    assert stored["data"].items() <= summary["data"].items()


def test_stored_benchmarks_are_tabulated_and_drawn_without_measuring(tmp_path, monkeypatch):
    import run as benchmarks

    path = Path(shutil.copy(FIRST / "benchmarks" / "results.json", tmp_path))
    stored = json.loads(path.read_bytes())
    monkeypatch.setattr(benchmarks, "in_new_process", lambda _: stored["hardware"])
    monkeypatch.setattr(benchmarks, "library_versions", lambda: stored["versions"])
    sections = tuple(stored["sections"])
    benchmarks.main(benchmarks.Options(data="learnable", only=sections, quick=True, out=tmp_path))
    assert json.loads(path.read_bytes()) == stored
    text = (tmp_path / "results.md").read_text(encoding="utf-8")
    rows = [row for section in stored["sections"].values() for row in section]
    assert len(re.findall(r"(?m)^\|", text)) == len(rows) + 2 * len(sections)
    assert (tmp_path / "figure.png").exists()
