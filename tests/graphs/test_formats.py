"""What holds for every file format, on one graph that other libraries write in each."""

import gzip
import pickle
import zipfile

import jax
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import mfgnn as mf
from mfgnn.cli.main import main
from mfgnn.errors import InputError
from mfgnn.graphs.readers import files, markup

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
EDGES = np.array([(0, 1), (0, 2), (1, 2), (2, 3)])
WEIGHTS = np.array([0.5, 2.0, 1.0, 3.5])
X = np.array([[0.5, 0], [0, -1.5], [2.5, 0.25], [1, 4], [0, 0.75]])
LABELS = np.array([0, 1, 2, 0, 1])


def write_tables(folder, x, weights, labels):
    nodes = pd.DataFrame({"id": range(len(x)), "a": x[:, 0], "b": x[:, 1], "label": labels})
    nodes.dropna(axis=1).to_csv(folder / "nodes.csv", index=False)
    edges = pd.DataFrame(EDGES, columns=["source", "target"]).assign(weight=weights)
    edges.to_csv(folder / "edges.csv.gz", index=False)
    return folder


def write_ogb(folder, x, weights, labels):
    (folder / "raw").mkdir()
    parts = {"num-node-list": [len(x)], "num-edge-list": [len(EDGES)], "edge": EDGES}
    for name, values in (parts | {"node-feat": x, "edge_weight": weights}).items():
        pd.DataFrame(values).to_csv(folder / f"raw/{name}.csv.gz", header=False, index=False)
    if labels is not None:
        np.savetxt(folder / "raw/node-label.csv.gz", labels, "%d")
    return folder


def write_edge_list(folder, x, weights, labels):
    known = {} if labels is None else {"node_labels": labels}
    np.savez(folder / "graph.npz", edges=EDGES, edge_weights=weights, node_features=x, **known)
    return folder / "graph.npz"


def write_csr(folder, x, weights, labels):
    both = np.tile(weights, 2), (EDGES.T.ravel(), EDGES[:, ::-1].T.ravel())
    matrices = {"adj": scipy.sparse.csr_array(both, (5, 5)), "attr": scipy.sparse.csr_array(x)}
    parts = {
        f"{name}_{part}": getattr(matrix, part)
        for name, matrix in matrices.items()
        for part in ("data", "indices", "indptr", "shape")
    }
    np.savez(folder / "graph.npz", **parts, **({} if labels is None else {"labels": labels}))
    return folder / "graph.npz"


def as_networkx(x, weights, labels):
    graph = nx.Graph()
    graph.add_nodes_from((node, {"a": a, "b": b}) for node, (a, b) in enumerate(x.tolist()))
    graph.add_weighted_edges_from(zip(*EDGES.T.tolist(), weights.tolist(), strict=True))
    if labels is not None:
        nx.set_node_attributes(graph, dict(enumerate(labels.tolist())), "class")
    return graph


def write_graphml(folder, *arrays):
    nx.write_graphml(as_networkx(*arrays), folder / "graph.graphml")
    return folder / "graph.graphml"


def write_gml(folder, *arrays):
    nx.write_gml(as_networkx(*arrays), folder / "graph.gml.gz")
    return folder / "graph.gml.gz"


WRITERS = [write_tables, write_ogb, write_edge_list, write_csr, write_graphml, write_gml]


@pytest.fixture(params=WRITERS)
def write(request, tmp_path_factory):
    def write(x=X, weights=WEIGHTS, labels=LABELS):
        return request.param(tmp_path_factory.mktemp("graph"), x, weights, labels)

    return write


def dense(data):
    return scipy.sparse.csr_array(data.graphs.nodes).toarray()


def test_the_graph_is_read_as_it_was_written(write, weighted_edges):
    data = mf.load(write())
    assert isinstance(data, mf.NodeDataset)
    assert weighted_edges(data) == {(0, 1): 0.5, (0, 2): 2, (1, 2): 1, (2, 3): 3.5}
    np.testing.assert_array_equal(dense(data), X)
    np.testing.assert_array_equal(data.labels, LABELS)


def test_a_negative_weight_is_refused_unless_weights_are_ignored(write, weighted_edges):
    path = write(weights=np.array([0.5, 0, 1, -3.5]))
    with pytest.raises(InputError, match=r"(line 5|'?2'? (and|to) '?3'?).* -3\.5.* negative"):
        mf.load(path)
    data = mf.load(path, ignore_edge_weights=True)
    assert weighted_edges(data) == {(0, 1): 1, (1, 2): 1, (2, 3): 1}
    assert weighted_edges(mf.load(write(), like=data)) == dict.fromkeys(map(tuple, EDGES), 1)


def test_a_saved_model_predicts_a_file_without_labels(write, tmp_path):
    problem = mf.Problem(mf.load(write()), mf.GCN(output_bound=None), alpha=1.0)
    params = np.random.default_rng(0).normal(size=(4, 2 + 3)).astype(np.float32)
    mf.save(tmp_path / "model.npz", problem.cloud(params))
    model = mf.restore(tmp_path / "model.npz")
    new = mf.load(write(x=X[::-1], labels=None), like=model)
    assert not new.is_labelled.any() and new.classes == (0, 1, 2)
    looped = nx.to_numpy_array(as_networkx(X, WEIGHTS, None)) + np.eye(5)
    degrees = looped.sum(axis=1)
    z = looped / np.sqrt(np.outer(degrees, degrees)) @ X[::-1]
    expected = np.tanh(z @ params[:, :2].T) @ params[:, 2:] / 4
    np.testing.assert_allclose(model.predict(new), expected, atol=1e-5)
    assert not mf.load(write(labels=LABELS + 7), like=model, ignore_labels=True).is_labelled.any()


def test_info_describes_the_file(write, capsys):
    assert main(["info", str(write())]) == 0
    printed = " ".join(capsys.readouterr().out.replace("│", " ").split())
    for row in ("nodes 5", "edges 4", "weights 0.5 to 3.5", "0 (2), 1 (2), 2 (1)"):
        assert row in printed


def test_nodes_and_graphs_are_not_mixed_up_by_like(write_tu, tmp_path):
    path = write_edge_list(tmp_path, X, WEIGHTS, LABELS)
    graphs = mf.GraphDataset.from_arrays(edges=[EDGES], features=[X], labels=[1])
    with pytest.raises(InputError, match=r"are nodes, and those of training .* were graphs"):
        mf.load(path, like=graphs)
    with pytest.raises(InputError, match=r"are graphs, and those of training .* were nodes"):
        mf.load(write_tu(), like=mf.load(path))
    generated = mf.ContextualSBM(20, num_classes=3, num_features=2, degree=2)
    like = generated.generate(jax.random.key(0))
    assert len(mf.load(path, like=like, ignore_edge_weights=True)) == 5


@pytest.mark.parametrize("writer", [write_tables, write_ogb, write_csr, write_graphml, write_gml])
def test_the_size_limit_counts_unpacked_bytes(writer, tmp_path, monkeypatch):
    path = writer(tmp_path, X, WEIGHTS, LABELS)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2**20)
    monkeypatch.setattr(markup, "MAX_BYTES", 2**20)
    file = min(path.rglob("edge*.gz")) if path.is_dir() else path
    padding = b"\n" * 2**20
    if file.suffix == ".npz":
        with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("unused.npy", padding)
    else:
        extra = gzip.compress(padding) if file.suffix == ".gz" else padding
        file.write_bytes(file.read_bytes() + extra)
    with pytest.raises(InputError, match=f"{file.name} .* limit of 1 MiB"):
        mf.load(path)


@pytest.mark.parametrize("name", ["data.pt", "graph.pkl.gz", "ind.cora.graph", "raw/ind.cora.x"])
def test_a_pickle_is_refused_by_name(name, tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / name).write_bytes(pickle.dumps({0: [1]}))
    with pytest.raises(InputError, match=f"{name} is a Python pickle"):
        mf.load(tmp_path if "raw" in name else tmp_path / name)


@pytest.mark.parametrize("name", ["graph.gexf", "graph.json", "graph.xlsx"])
def test_another_format_gets_the_list_of_formats(name, write_files):
    with pytest.raises(
        InputError, match=r"TU folder.*OGB.*\.npz.*\.csv.*\.graphml or \.gml.*DGCNN"
    ):
        mf.load(write_files({name: "<nodes/>"}) / name)


def test_an_option_of_another_format_is_refused(write_tu, tmp_path):
    with pytest.raises(InputError, match=r"split= \(--split\) does not apply to a TU folder"):
        mf.load(write_tu(), split=0)
    with pytest.raises(InputError, match=r"label= \(--label\) does not apply to an \.npz"):
        mf.load(write_csr(tmp_path, X, WEIGHTS, LABELS), label="y")
