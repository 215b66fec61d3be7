"""Predictions with edge weights, hops, nodes and several outputs, against dense formulas."""

import dataclasses

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
import scipy.sparse
import scipy.stats

import mfgnn as mf
from mfgnn.embedding import embed as embedding
from mfgnn.embedding.factors import embed_nodes
from mfgnn.model import filters, node_embeddings
from tests import dense_network
from tests.own_parts import LazyWalk
from tests.tasks.grid import random_graphs, random_nodes

KEY = jax.random.key(0)
OPTIONS = {"hops": (0, 1, 3), "bias": True, "intercept": 0.5, "input_scale": 0.3, "output_scale": 2}
NODES, GRAPHS = random_nodes(0, num_features=3), random_graphs(0, 8, num_features=3)
SPARSE = random_nodes(0, features=scipy.sparse.csr_array(NODES.graphs.nodes.clip(0)))
SOME = [5, 2, 2, 17, 9]


def cloud_and_formula(model, data, size=7):
    shape = size, model.dimension(data.num_features) + data.schema.num_outputs
    params = np.random.default_rng(0).standard_normal(shape, np.float32)
    cloud = mf.ParticleCloud(model, params, schema=data.schema)
    return cloud, dense_network.outputs(model, data, params).mean(axis=-1)


@pytest.mark.parametrize("network", [mf.GCN, mf.MPGNN])
@pytest.mark.parametrize("graph_filter", ["sym", "rw", "sum", "laplacian", LazyWalk()])
def test_weighted_node_embeddings_follow_the_dense_formula(network, graph_filter):
    model = network(filter=graph_filter, **OPTIONS)
    for data in (GRAPHS, NODES, SPARSE):
        expected = dense_network.factors(model, data)[0]
        np.testing.assert_allclose(model.node_embeddings(data.graphs), expected, 1e-6, 1e-9)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (mf.GCN(readout="sum", **OPTIONS), GRAPHS),
        (mf.GCN(filter="rw", output_bound=None, **OPTIONS), NODES[SOME]),
        (mf.MPGNN(**OPTIONS), SPARSE[SOME]),
    ],
)
def test_predictions_follow_the_dense_formula(model, data):
    cloud, expected = cloud_and_formula(model, data)
    np.testing.assert_allclose(cloud.predict(data), expected, atol=1e-5, rtol=0)
    assert cloud.predict_classes(data).tolist() == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose(cloud.predict_proba(data), jax.nn.softmax(expected), atol=1e-5)


@pytest.mark.parametrize("data", [GRAPHS, NODES])
def test_message_passing_gives_the_same_predictions(data):
    cloud, expected = cloud_and_formula(mf.GCN(**OPTIONS), data)
    found = mf.CloudModule(cloud)(data.to_jraph(), per_node=data is NODES)
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=0)


def test_weighted_hops_agree_with_pytorch_geometric():
    torch, geometric = pytest.importorskip("torch"), pytest.importorskip("torch_geometric")
    model, graphs = mf.GCN(hops=(3,), output_bound=None), NODES.graphs
    cloud, _ = cloud_and_formula(model, NODES)
    hidden, output = (torch.tensor(np.array(x)) for x in np.split(cloud.params, [3], axis=1))
    layer = geometric.nn.SGConv(3, len(hidden), K=3, bias=False)
    layer.lin.weight.data = hidden
    edges = torch.tensor(np.stack([graphs.senders, graphs.receivers]), dtype=torch.long)
    inputs = layer(torch.tensor(graphs.nodes), edges, torch.tensor(graphs.edges["weights"]))
    expected = (torch.tanh(inputs) @ output).detach().numpy() / len(hidden)
    np.testing.assert_allclose(cloud.predict(NODES), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("data", [NODES, SPARSE])
def test_a_large_node_task_is_predicted_in_parts(data, monkeypatch):
    monkeypatch.setattr(embedding, "PART_ENTRIES", 50)
    monkeypatch.setattr(node_embeddings, "_MAX_SPARSE_ENTRIES", 16)
    data = data[::-1]
    cloud, expected = cloud_and_formula(mf.GCN(**OPTIONS), data)
    parts = list(embedding.embed_in_parts(cloud.model, data))
    assert [part.num_examples for part in parts] == [5] * 5
    np.testing.assert_allclose(cloud.predict(data), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("data", [NODES, SPARSE])
def test_networks_in_turn_share_their_filtering_and_no_wrong_part_of_it(data, monkeypatch):
    monkeypatch.setattr(filters, "_THREAD_ROWS", 7)
    models = [mf.GCN(hops=hops) for hops in [(2,), (4,), (0, 3), (1,)]]
    models += [mf.GCN(filter="rw"), mf.MPGNN(filter="rw"), mf.GCN(filter="ppr"), mf.GCN(hops=(3,))]
    for model in models:
        expected = dense_network.factors(model, data)[0][data.indices]
        np.testing.assert_allclose(embed_nodes(model, data), expected, atol=1e-4)


def test_the_force_of_several_outputs_is_the_gradient_of_the_dense_risk():
    problem = mf.Problem(NODES, mf.GCN(**OPTIONS), 3.0)
    params = cloud_and_formula(problem.model, NODES)[0].params

    def log_density(params):
        logits = jax.nn.log_softmax(dense_network.outputs(problem.model, NODES, params).mean(-1))
        mean = logits[np.arange(len(NODES)), NODES.labels.astype(int)].mean()
        return 3.0 * len(params) * mean - jnp.sum(params**2) / 2

    expected = jax.jit(jax.grad(log_density))(params)
    np.testing.assert_allclose(problem.target.force(params), expected, atol=1e-5)


def test_a_standardised_network_sees_the_z_scores_of_its_training_set(tmp_path):
    measured = np.random.default_rng(0).normal(50, [1e3, 1], (24, 2))
    columns = np.column_stack([measured, np.arange(24) % 2])
    raw, plain = random_nodes(0, features=columns), mf.GCN(**OPTIONS)
    columns[:, :2] = scipy.stats.zscore(columns[:, :2])
    cloud, expected = cloud_and_formula(plain, random_nodes(0, features=columns))
    model = dataclasses.replace(plain.standardised(raw), weight_scale=1)
    scaled = mf.ParticleCloud(model, cloud.params, schema=raw.schema)
    mf.save(tmp_path / "cloud.npz", scaled)
    restored = mf.restore(tmp_path / "cloud.npz")
    assert restored.model == scaled.model and scaled.model.feature_scaling[2] == (0, 1)
    np.testing.assert_allclose(restored.predict(raw), expected, atol=1e-5)
    np.testing.assert_allclose(
        mf.CloudModule(scaled)(raw.to_jraph(), per_node=True), expected, atol=1e-5
    )
    largest = np.linalg.norm(columns, axis=1).max()
    found = mf.bounds.constants(mf.Problem(raw, scaled.model, 1.0)).feature_norm
    assert found == pytest.approx(largest, rel=1e-5)


@pytest.mark.parametrize(
    ("scaling", "data", "cause"),
    [
        ([(0, 0)], NODES, "positive divisor"),
        ([1, 2], NODES, "positive divisor"),
        ([(0, 1)] * 4, NODES, "4 entries, but the nodes have 3"),
    ],
)
def test_a_bad_feature_scaling_is_refused(scaling, data, cause):
    with pytest.raises(ValueError, match=cause):
        mf.Problem(data, mf.GCN(feature_scaling=scaling), 1.0)


def edge_sums(params, graphs):
    messages = graphs.edges["weights"][:, None] * graphs.edges["features"] @ params
    return jraph.segment_sum(messages, graphs.receivers, len(graphs.nodes))


def test_a_users_neuron_gets_edge_weights_and_features_and_has_several_outputs():
    edges = {"edges": [(0, 1), (1, 2)], "weights": [2.0, 3.0], "edge_features": [[1, 0], [1, 1.0]]}
    data = mf.NodeDataset.from_arrays(**edges, features=np.ones(4), labels=["a", "b", "c", None])
    neuron = mf.Neuron(edge_sums, lambda key, size: jax.random.normal(key, (2, 3)))
    problem = mf.Problem(data, neuron, 1.0)
    params = problem.initial_params(KEY, 4)
    expected = np.array([[2, 0], [5, 3], [3, 3], [0, 0]]) @ params.mean(axis=0)
    np.testing.assert_allclose(problem.cloud(params).predict(data), expected, atol=1e-5)
    np.testing.assert_allclose(problem.predict(problem.cloud(params)), expected[:3], atol=1e-5)
    with pytest.raises(ValueError, match="has 3 outputs, but this loss needs 1"):
        problem.replace(data=data.with_labels([0, 1, 0, 1]))


@dataclasses.dataclass(frozen=True)
class Unmasked(mf.VectorLoss):
    def __call__(self, predictions, labels):
        return jnp.square(predictions - labels).sum(axis=-1)


def test_a_users_loss_may_take_all_outputs():
    problem = mf.Problem(NODES, mf.GCN(**OPTIONS), 1.0)
    cloud, _ = cloud_and_formula(problem.model, NODES)
    own = problem.replace(loss=lambda f, y: jax.nn.logsumexp(f) - f[y])
    np.testing.assert_allclose(own.risk(cloud), problem.risk(cloud), rtol=1e-6)
    targets = np.where(np.eye(24, 2), np.nan, 0.5)
    with pytest.raises(ValueError, match="NaN where a target is missing"):
        mf.Problem(NODES.with_labels(targets), mf.GCN(), 1.0, loss=Unmasked())


def test_a_subset_of_weighted_graphs_keeps_its_weights():
    edges = {"edges": [[(0, 1)], [(0, 1)], []], "weights": [[2.0], [1.0], []]}
    data = mf.GraphDataset.from_arrays(**edges, features=[[1, 2]] * 3, labels=[0, 1, 0])
    assert [data[i].graphs.edges["weights"].tolist() for i in range(3)] == [[2, 2], [1, 1], []]
    problem = mf.Problem(data.with_labels([0.5] * 3)[2], mf.GCN(), 1.0, loss="squared")
    assert mf.bounds.constants(problem).max_degree == 1
