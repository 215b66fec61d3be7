import csv
import importlib
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tyro

import mfgnn as mf
from mfgnn.cli.commands import Gap, Gibbs, Run
from mfgnn.report.splits import choose_split
from tests.selection.test_select import chains

FIXED = "--hops 0,1 --filter sum --readout sum --input-scale 0.5 --output-scale 10000"


def command(*words):
    arguments = [sys.executable, "-m", "mfgnn", *" ".join(map(str, words)).split()]
    return subprocess.run(arguments, capture_output=True, text=True)


def write_tu(folder, data, labels, kinds=("C", "N")):
    folder.mkdir()
    parts = {
        "A": [
            f"{a + 1}, {b + 1}"
            for a, b in zip(data.graphs.senders, data.graphs.receivers, strict=True)
        ],
        "graph_indicator": np.repeat(np.arange(len(data)) + 1, data.graphs.n_node),
        "node_labels": np.array(kinds)[data.graphs.nodes.argmax(axis=1)],
        "graph_labels": labels,
    }
    for name, lines in parts.items():
        if lines is not None:
            (folder / f"chains_{name}.txt").write_text("".join(f"{line}\n" for line in lines))
    return folder


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder, (data, _) = tmp_path_factory.mktemp("fit"), chains(0, 100)
    labels = np.char.replace(data.raw_labels, "rough", "=rough")
    source = write_tu(folder / "chains", data, labels)
    done = command("fit", source, FIXED, "--no-stratify --quiet --out", folder / "out")
    assert done.returncode == 0, done.stderr
    return source, folder / "out", done.stdout


def test_the_summary_the_predictions_and_the_model_agree(fitted):
    source, out, printed = fitted
    summary = json.loads((out / "summary.json").read_text())
    assert set(summary["files"]) == {"model.npz", "predictions.csv", "report.png", "report.pdf"}
    table = rows((out / "predictions.csv").read_text())
    tested = [row["prediction"] == row["label"] for row in table if row["set"] == "test"]
    assert len(tested) == 20 and summary["test_accuracy"] == np.mean(tested) > 0.85
    assert {row["label"] for row in table} == {"'=rough", "smooth"}
    scores = mf.restore(out / "model.npz").measure.predict(mf.load(source))
    for row in table:
        assert float(row["score"]) == pytest.approx(scores[int(row["graph"]) - 1], abs=2e-3)
    assert printed.splitlines()[6].startswith("accuracy") and len(printed.splitlines()) < 40
    assert summary["converged"] and summary["regime"] == "lazy"
    covered = [
        row[f"in set: {row['label'].lstrip(chr(39))}"] for row in table if row["set"] == "test"
    ]
    assert summary["test_coverage"] == np.mean(np.array(covered, int))


def test_the_bounds_stand_beside_what_was_measured(fitted):
    summary, printed = json.loads((fitted[1] / "summary.json").read_text()), fitted[2]
    names = "leave-one-out", "PAC-Bayes", "functional derivative"
    first, second, paper = (summary["bounds"][name] for name in names)
    assert (first["status"], first["vacuous"], paper["vacuous"]) == ("heuristic", False, True)
    assert summary["leave_one_out_risk"] < first["risk"] < summary["train_zero_risk"]
    assert second["status"] == "proved" and second["num_priors"] == 256
    assert second["test_error"] < second["value"]
    assert "PAC-Bayes" in printed and "functional derivative" not in printed
    detailed = command("fit", fitted[0], FIXED, "--details --quiet --train-fraction 0.2").stdout
    assert all(x in detailed for x in ("functional derivative", "Not proved", "Candidate models"))


def test_the_printed_flags_give_the_same_problem(fitted):
    source, out, _ = fitted
    words = [str(source), *json.loads((out / "summary.json").read_text())["flags"].split()]
    problem = tyro.cli(Gibbs, args=words).problem(mf.load(source))
    saved = mf.restore(out / "model.npz")
    assert (problem.model, problem.alpha) == (saved.measure.model, saved.alpha)
    assert problem.model.num_candidates == saved.measure.model.num_candidates > 0


def test_the_printed_flags_give_the_same_split(tmp_path, monkeypatch):
    data, counts = chains(0, 40)
    source, out = write_tu(tmp_path / "chains", data, counts), tmp_path / "out"
    command("fit", source, FIXED, "--one-vs-rest 2 --seed 5 --no-bounds --out", out)
    words = [str(source), *json.loads((out / "summary.json").read_text())["flags"].split()]
    trained = [row["set"] == "train" for row in rows((out / "predictions.csv").read_text())]

    def stop(*arguments, **options):
        raise StopIteration(choose_split(*arguments, **options))

    monkeypatch.setattr(mf, "use_cpu_cores", lambda devices: None)
    for kind in (Run, Gibbs, Gap):
        module = importlib.import_module(f"mfgnn.cli.{kind.__name__.lower()}")
        monkeypatch.setattr(module, "choose_split", stop)
        with pytest.raises(StopIteration) as stopped:
            module.execute(tyro.cli(kind, args=[*words, "--out", str(tmp_path / kind.__name__)]))
        assert sorted(stopped.value.value.parts["train"]) == np.flatnonzero(trained).tolist()


def test_an_interrupted_fit_is_saved_and_knows_what_it_was_trained_on(tmp_path):
    data, counts = chains(0, 60)
    source, out = write_tu(tmp_path / "chains", data, counts), tmp_path / "out"
    interrupted = (
        "import sys, signal, mfgnn.cli.fit as fit, mfgnn.cli.main as cli;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"  # A background job ignores it.
        "fit.leave_one_out_within_limit = lambda *_, **__: signal.raise_signal(signal.SIGINT);"
        "sys.exit(cli.main())"
    )
    words = f"fit {source} {FIXED} --alpha 1e-6 --classes 2 3 --train-fraction 0.5 --out {out}"
    done = subprocess.run([sys.executable, "-c", interrupted, *words.split()], capture_output=True)
    assert done.returncode == 130 and b"bounds did not finish" in done.stderr
    summary = json.loads((out / "summary.json").read_text())
    assert summary["bounds"] == {} and b"Features: 2 columns" in done.stdout
    saved, printed = rows((out / "predictions.csv").read_text()), command("predict", out, source)
    assert [int(row["graph"]) - 1 for row in saved] == np.flatnonzero(counts // 2 == 1).tolist()
    parts = {row["graph"]: row["set"] for row in rows(printed.stdout) if row["set"]}
    assert parts == {row["graph"]: row["set"] for row in saved}
    # Some test graphs are training graphs read backwards, or the very same.
    kinds = data.graphs.nodes.argmax(axis=1).reshape(-1, 6)[counts // 2 == 1].tolist()
    paths = [min(each, each[::-1]) for each in kinds]
    trained = [path for path, row in zip(paths, saved, strict=True) if row["set"] == "train"]
    new = [row for path, row in zip(paths, saved, strict=True) if path not in trained]
    assert 0 < summary["test_repeated"] == summary["split"]["test"] - len(new)
    assert summary["test_unseen_accuracy"] == np.mean([x["prediction"] == x["label"] for x in new])
    assert b"accuracy without them" in done.stdout


def test_new_graphs_need_no_labels(fitted, tmp_path):
    new, _ = chains(1, 30)
    done = command("predict", fitted[1] / "model.npz", write_tu(tmp_path / "new", new, None))
    assert (done.returncode, done.stderr) == (0, "")
    table = rows(done.stdout)
    assert [row["graph"] for row in table] == [str(number) for number in range(1, 31)]
    is_smooth = np.array([row["prediction"] == "smooth" for row in table])
    assert np.mean(is_smooth == (new.raw_labels == "smooth")) > 0.85
    for row in table:
        assert float(row["probability of smooth"]) == pytest.approx(
            1 / (1 + np.exp(-float(row["score"])))
        )


def test_unseen_node_labels_are_refused_unless_ignored(fitted, tmp_path):
    new = write_tu(tmp_path / "new", chains(1, 5)[0], [7] * 5, kinds=("C", "Xe"))
    refused = command("predict", fitted[1], new)
    assert refused.returncode == 2 and "--ignore-unknown-node-labels" in refused.stderr
    done = command("predict", fitted[1], new, "--ignore-unknown-node-labels")
    assert len(rows(done.stdout)) == 5 and "did not see: 'Xe'" in done.stderr


def test_fitting_needs_labels(fitted, tmp_path):
    shutil.copytree(fitted[0], tmp_path / "new", ignore=shutil.ignore_patterns("*graph_labels*"))
    done = command("fit", tmp_path / "new")
    assert done.returncode == 2 and "no file chains_graph_labels.txt" in done.stderr


def test_folds_predict_every_graph_once_with_a_real_target(tmp_path):
    data, counts = chains(0, 60)
    source, out = write_tu(tmp_path / "chains", data, counts), tmp_path / "out"
    done = command("fit", source, FIXED, "--regression --folds 3 --train-fraction 0.5 --out", out)
    assert done.returncode == 0, done.stderr
    assert "--train-fraction is not used, because --folds sets the split" in done.stderr
    summary, table = (
        json.loads((out / "summary.json").read_text()),
        rows((out / "predictions.csv").read_text()),
    )
    errors = [float(row["prediction"]) - float(row["label"]) for row in table]
    assert [int(row["label"]) for row in table] == counts.tolist()
    assert summary["test_rmse"] == pytest.approx(np.sqrt(np.mean(np.square(errors))))
    assert summary["test_rmse"] < 0.1 and summary["test_accuracy"] is None
    assert "leave-one-out" in summary["bounds"]
    inside = [float(x["lower"]) <= float(x["label"]) <= float(x["upper"]) for x in table]
    assert summary["test_coverage"] == np.mean(inside) > 0.7
    wide, narrow = (rows(command("predict", out, source, "--level", x).stdout) for x in (0.95, 0.5))
    assert float(wide[0]["lower"]) < float(narrow[0]["lower"]) < float(wide[0]["prediction"])
    assert sorted(row["fold"] for row in table) == ["1"] * 20 + ["2"] * 20 + ["3"] * 20
