"""Keeps what a release promises: ``python tests/store_release.py tests/stored/NAME``.

Run from the root of that release, it writes the examples of its manual, small data sets, a model
of each kind, and what each model predicts for new data.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd

import mfgnn as mf

FIT = "--no-bounds --particles 256 --max-points 256 --tolerance 0.5 --alpha 30 --output-scale 2"
# The command of each model. `train` in the name of its data becomes `new` for the predictions.
COMMANDS = {
    "graphs": f"fit train.txt {FIT}",
    "scaled": f"fit train.txt --attributes --scale --hops 0 1 {FIT}",
    "standardised": f"fit train.txt --attributes --standardise --degree-bins 4 {FIT}",
    "squared-loss": f"fit train.txt --loss squared {FIT}",
    "degrees": f"fit train-plain-nodes.csv --filter sum --readout sum {FIT}",
    "weighted": f"fit train-sites-nodes.csv --label soil --filter sum --hops 1 {FIT}",
    "one-target": f"fit train-sites-nodes.csv --label rain --node-labels kind {FIT}",
    "two-targets": f"fit train-sites-nodes.csv --label rain wind --model mpgnn {FIT}",
    "nodes": f"fit train-club-nodes.csv --label sport --features age income {FIT}",
    "node-targets": f"fit train-club-nodes.csv --label age income --node-labels sport {FIT}",
    "sparse-nodes": f"fit train-papers-nodes.csv --scale {FIT}",
    "run": "run train.txt --attributes --scale --particles 16 --steps 60 --max-averaged 64",
}


def store_manual(folder):
    """The blocks of Python that run, and the lines that call the command."""
    for page in [Path("README.md"), *Path("docs").rglob("*.md")]:
        blocks = re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", page.read_text(encoding="utf-8"))
        kept = [
            f"```{kind}\n{code}```\n"
            for kind, code in blocks
            if kind == "python" or re.search(r"\bmfgnn \w", code)
        ]
        if kept:
            (folder / page).parent.mkdir(parents=True, exist_ok=True)
            (folder / page).write_text("\n".join(kept), encoding="utf-8")


def write_data(name, num_graphs, size, rng):
    """A larger ``size`` gives larger degrees and attributes."""

    def write(table, word):
        pd.DataFrame(table).round(2).to_csv(f"{name}-{word}.csv", index=False)

    lines, nodes, edges, graphs = [num_graphs], [], [], []
    for index in range(num_graphs):
        graph = nx.wheel_graph(size) if index % 2 else nx.path_graph(rng.integers(3, size))
        lines.append(f"{len(graph)} {['safe', 'toxic'][index % 2]}")
        for node, neighbours in graph.adj.items():
            kind, mass = rng.integers(2) + index % 2, round(rng.normal(20 + index % 3, size), 2)
            lines.append(" ".join(map(str, [kind, len(neighbours), *neighbours, mass])))
            nodes.append({"graph": index, "id": node, "kind": "abc"[kind], "height": mass / 20})
        edges += [{"graph": index, "source": a, "target": b} for a, b in graph.edges]
        graphs.append({"graph": index, "soil": ["clay", "loam", "sand"][index % 3]})
    Path(f"{name}.txt").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    nodes, edges, graphs = map(pd.DataFrame, (nodes, edges, graphs))
    write(nodes[["graph", "id"]], "plain-nodes")
    write(edges, "plain-edges")
    write({"graph": graphs.graph, "label": graphs.graph % 2}, "plain-graphs")
    write(nodes, "sites-nodes")
    write(edges.assign(weight=rng.uniform(0.1, 1 + edges.graph % 3)), "sites-edges")
    rain = 5 + graphs.graph % 2 + rng.normal(0, 0.1, num_graphs)
    wind = (graphs.graph % 3 - rng.random(num_graphs)).where(graphs.graph != 2)
    write(graphs.assign(rain=rain, wind=wind), "sites-graphs")

    ids = np.arange(2 * num_graphs)
    links = {"source": ids, "target": (ids + 6 * rng.integers(1, 2 + num_graphs // 8, len(ids)))}
    links["target"] %= len(ids)
    people = {"id": ids, "sport": np.array(["chess", "golf", "judo"])[ids % 3]}
    people |= {"age": rng.normal(ids % 3, 0.5), "income": rng.normal(ids % 2, 0.5)}
    write(people | {"split": np.where(ids % 4, "train", "test")}, "club-nodes")
    write(links, "club-edges")
    write({"id": ids, "label": ids % 2}, "papers-nodes")
    write(links, "papers-edges")
    words = [(node, f"w{(4 * node + 2 * k + node % 2) % 96}") for node in ids for k in range(4)]
    write(pd.DataFrame(words, columns=["node", "feature"]), "papers-features")


def command(words):
    words = [sys.executable, "-m", "mfgnn", *words.split()]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout


def store_models():
    """Paths are relative, so that no file names a folder of this machine."""
    predictions = {}
    for name, words in COMMANDS.items():
        with tempfile.TemporaryDirectory() as out:
            command(f"{words} --quiet --devices 1 --out {out}")
            shutil.copy(*Path(out).glob("*.npz"), f"{name}.npz")
        source = words.split()[1].replace("train", "new")
        Path(f"{name}.printed").write_bytes(command(f"predict {name}.npz {source}"))
        saved = mf.restore(f"{name}.npz")
        measure = saved.averaged if isinstance(saved, mf.Run) else saved.measure
        values = measure.predict(mf.load(source, like=saved))
        predictions[name] = {"data": source, "values": values.tolist()}
    Path("predictions.json").write_text(json.dumps(predictions) + "\n", encoding="utf-8")


def store_checkpoint():
    """A command's checkpoint after 30 of the 60 steps of ``run.npz``."""
    words = COMMANDS["run"].replace("--steps 60", "--steps 30")
    command(f"{words} --quiet --devices 1 --checkpoint checkpoint.npz")
    Path("run.command").write_text(f"{COMMANDS['run']} --quiet --devices 1\n", encoding="utf-8")


if __name__ == "__main__":
    store_manual((release := Path(sys.argv[1])) / "manual")
    (release / "models").mkdir()
    os.chdir(release / "models")
    write_data("train", 12, 5, np.random.default_rng(0))
    write_data("new", 4, 8, np.random.default_rng(1))
    store_models()
    store_checkpoint()
