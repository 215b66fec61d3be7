"""Nothing of a test set reaches training, and a model knows what it was trained on."""

import dataclasses

import jax
import networkx
import numpy as np
import pytest

import mfgnn as mf
from mfgnn.graphs.digests import example_digests

KEY, SIZE = jax.random.key(0), 20
pytestmark = pytest.mark.filterwarnings("ignore:.*no node features")


def pairs(last=0.0, **options):
    """Graphs of two nodes. ``last`` is added to the features of the last one."""
    features = np.random.default_rng(0).normal(size=(SIZE, 2, 2))
    features[-1] += last
    labels = np.arange(SIZE) % 2
    return mf.GraphDataset.from_arrays(
        edges=[[(0, 1)]] * SIZE, features=features, labels=labels, **options
    )


def stars(*sizes, **options):
    return mf.GraphDataset.from_networkx(map(networkx.star_graph, sizes), sizes, **options)


def cloud_of(data):
    problem = mf.Problem(data, mf.GCN(), 1.0)
    return problem, problem.cloud(problem.initial_params(KEY, 8))


def test_an_outlier_among_the_test_graphs_changes_no_other_prediction(tmp_path):
    found = []
    for data in (pairs(scale=True), pairs(1e9, scale=True)):
        problem, cloud = cloud_of(data[:12])
        mf.save(tmp_path / "cloud.npz", cloud, overwrite=True)
        found += [
            problem.predict(cloud, data[12:-1]),
            mf.restore(tmp_path / "cloud.npz").predict(pairs(like=data)[12:-1]),
            cloud.predict(pairs(like=cloud)[12:-1]),
            cloud.predict(mf.GraphDataset.concatenate(data[index] for index in range(12, 19))),
        ]
        assert np.linalg.norm(problem.data.graphs.nodes, axis=1).max() == pytest.approx(1)
    assert np.ptp(found[0]) > 0.01
    np.testing.assert_array_equal(found, [found[0]] * 8)


def test_an_outlier_among_the_test_nodes_changes_no_distant_prediction():
    found = []
    for last in (0, 1e10):
        features = np.append(np.random.default_rng(0).normal(size=SIZE - 1), last)
        options = {"features": features, "labels": np.arange(SIZE) % 2, "scale": True}
        data = mf.NodeDataset.from_arrays(edges=[(0, 12)], **options)
        joined = mf.NodeDataset.concatenate([data[:5], data[5:12]])
        found.append(cloud_of(joined)[1].predict(data[12:-1]))
    assert len(np.unique(found[0])) == 7
    np.testing.assert_array_equal(*found)


def test_a_node_is_recognised_by_its_id_in_any_order_of_the_rows():
    def digests(order, edges):
        graph = networkx.Graph()
        graph.add_nodes_from((name, {"features": ord(name) % 2}) for name in order)
        graph.add_edges_from(edges)
        data = mf.NodeDataset.from_networkx(graph)
        return dict(zip(data.ids, example_digests(data), strict=True))

    first = digests("abcd", ["ab", "bc"])
    assert first == digests("dcba", ["cb", "ab"]) and len(set(first.values())) == 4
    assert not set(first.values()) & set(digests("abcd", ["ab"]).values())


def test_both_parts_of_a_split_have_the_scaling_of_its_training_set():
    for train, test in pairs(1e9, scale=True).folds(2, key=KEY):
        np.testing.assert_allclose(train.graphs.nodes.mean(axis=0), 0, atol=1e-6)
        assert test.schema == train.schema == cloud_of(test)[0].data.schema


def test_degree_features_depend_on_no_other_graph_and_are_not_clipped():
    small = stars(2, 3)
    np.testing.assert_array_equal(small.graphs.nodes, stars(2, 3, 500)[:2].graphs.nodes)
    large = mf.GraphDataset.from_networkx(map(networkx.star_graph, (20, 100, 400)), like=small)
    assert np.all(np.diff(large.graphs.nodes[[0, 21, 122], 1]) > 0.2)


def test_data_of_another_kind_than_in_training_is_refused():
    weights = {"weights": [[2.0]] * SIZE}
    cases = [
        (pairs(**weights), {}, "had edge weights"),
        (pairs(), weights, "had no edge weights"),
        (stars(2, 3), {}, "feature columns differ"),
    ]
    for train, options, message in cases:
        cloud = cloud_of(train)[1]
        with pytest.raises(ValueError, match=message):
            cloud.predict(pairs(**options))
        with pytest.raises(ValueError, match=message):
            pairs(like=cloud, **options)
    with pytest.raises(ValueError, match="feature columns differ"):
        cloud_of(pairs(scale=True))[1].predict(pairs())
    weighted = cloud_of(pairs(**weights))[1]
    ones = weighted.predict(pairs(like=weighted, weights=[[1.0]] * SIZE))
    ignored = weighted.predict(pairs(like=weighted, ignore_edge_weights=True))
    np.testing.assert_array_equal(ones, ignored)


def test_digests_are_equal_exactly_for_isomorphic_graphs():
    rng, graphs = np.random.default_rng(0), []
    for seed in range(80):
        graph = networkx.gnp_random_graph(4, 0.4, seed=seed)
        networkx.set_node_attributes(graph, dict(enumerate(rng.random(4) < 0.15)), "features")
        networkx.set_edge_attributes(
            graph, {e: 1 + (rng.random() < 0.15) for e in graph.edges}, "weight"
        )
        graphs.append(graph)
    digests = example_digests(mf.GraphDataset.from_networkx(graphs))
    expected = [
        [networkx.is_isomorphic(a, b, dict.__eq__, dict.__eq__) for a in graphs] for b in graphs
    ]
    assert np.sum(expected) > 2 * len(graphs)
    np.testing.assert_array_equal(digests == digests[:, None], expected)


def test_a_bound_is_proved_only_for_a_fixed_model_and_a_random_sample(tmp_path):
    data, model = pairs(), mf.GCN()
    stratified = data.split(0.7, key=KEY, stratify=True)[0]
    given = dataclasses.replace(data, splits={"train": np.arange(12)})
    chosen = dataclasses.replace(model, num_candidates=12)
    mf.save(tmp_path / "chosen.npz", mf.ParticleCloud(chosen, np.ones((2, 3))))
    cases = [
        (data.split(0.7, key=KEY)[0], model, ""),
        (stratified.sample(KEY, 10), model, ""),
        (data[:12], model.standardised(data[12:]), ""),
        (pairs(like=pairs(scale=True)[12:])[:12], model, ""),
        (stratified, model, "stratified"),
        (data.folds(2, key=KEY, stratify=True)[0][0][:8], model, "stratified"),
        (given[given.splits["train"]], model, "split of the files"),
        (data, mf.restore(tmp_path / "chosen.npz").model, "chosen on the same"),
        (data[::-1], model.standardised(data), "standardised by the sample"),
        (pairs(scale=True)[:12], model, "standardised by the sample"),
    ]
    for train, network, reason in cases:
        problem = mf.Problem(train, network, 1.0)
        for bound in (mf.bounds.functional_derivative, mf.bounds.rademacher):
            assert bound(problem).status == ("heuristic" if reason else "proved")
            assert reason in bound(problem).reason and bound(problem, n=50).status == "proved"
    assert "stratified" in mf.bounds.pac_bayes(cloud_of(stratified)[0], key=KEY, width=8).reason
