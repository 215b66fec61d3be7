import types

import numpy as np
import pytest

from mfgnn.graphs.dataset import GraphDataset
from mfgnn.graphs.loading import load


def test_attributes_come_first_and_only_on_request(write_tu):
    labels, both = load(write_tu()), load(write_tu(), attributes=True)
    alone = load(write_tu(node_labels=None))
    assert alone.graphs.nodes[:, 0].tolist() == [1.5, -2, 30, 4, 5, 6, 7, 8, 9, 10, 11]
    expected = np.hstack([alone.graphs.nodes, labels.graphs.nodes])
    np.testing.assert_array_equal(both.graphs.nodes, expected)
    with pytest.raises(ValueError, match="no node attributes"):
        load(write_tu(node_attributes=None), attributes=True)


def test_each_column_of_labels_gets_a_block(write_tu):
    folder = write_tu(node_labels="10, -1|2, 5|" + "2, -1|" * 9)
    assert load(folder).graphs.nodes[:3].tolist() == [[0, 1, 1, 0], [1, 0, 0, 1], [1, 0, 1, 0]]
    np.testing.assert_allclose(np.linalg.norm(load(folder, scale=True).graphs.nodes, axis=1), 1)
    words = load(write_tu(node_labels="O|" + "C|" * 10))
    assert words.graphs.nodes[:2].tolist() == [[0, 1], [1, 0]]


def test_scaling_standardises_and_holds_the_bound_on_new_graphs(write_tu):
    train = load(write_tu(), attributes=True, scale=True)
    values = load(write_tu(node_labels=None)).graphs.nodes[:, 0]
    centred = values - values.mean()
    expected = centred / np.abs(centred).max() / np.sqrt(2)
    np.testing.assert_allclose(train.graphs.nodes[:, 0], expected, atol=1e-6)
    test = load(write_tu(node_attributes="1.5|-2|30|4|5|6|7|8|9|10|1e6"), like=train)
    np.testing.assert_array_equal(test.graphs.nodes[:-1], train.graphs.nodes[:-1])
    assert np.linalg.norm(test.graphs.nodes, axis=1).max() == pytest.approx(1)


def test_scaling_keeps_a_constant_column():
    data = GraphDataset.from_arrays(edges=[[]], features=[[[5, 0, 1], [5, 0, 3]]], scale=True)
    np.testing.assert_allclose(data.graphs.nodes * np.sqrt(2), [[1, 0, -1], [1, 0, 1]], atol=1e-6)


def test_featureless_graphs_get_degree_features_with_a_warning(write_tu):
    with pytest.warns(UserWarning, match="no node features") as caught:
        data = load(write_tu(node_labels=None, node_attributes=None))
    assert caught[0].filename == __file__
    level = np.log1p([1, 2, 1, 1, 1, 0, 0, 0, 2, 2, 2]) / np.log(101)
    expected = np.stack([np.ones(11), level], axis=1) / np.sqrt(2)
    np.testing.assert_allclose(data.graphs.nodes, expected, atol=1e-6)
    star = GraphDataset.from_arrays(edges=[[(0, 1), (0, 2), (0, 3)]], num_nodes=[4], like=data)
    np.testing.assert_allclose(star.graphs.nodes[0, 1] * np.sqrt(2), np.log(4) / np.log(101), 1e-6)
    again = GraphDataset.from_networkx(data.to_networkx(), like=data)
    assert again.fingerprint() == data.fingerprint()
    with pytest.raises(ValueError, match="Expected 2 columns from the degrees"):
        load(write_tu(), like=data)


@pytest.mark.parametrize(
    ("distinct", "message"), [(30_000, "30,000 distinct node labels"), (5_000, "limit of 2 GiB")]
)
def test_too_many_node_labels_are_refused(distinct, message):
    with pytest.raises(ValueError, match=message):
        GraphDataset.from_arrays(edges=[[]], node_labels=[np.arange(120_000) % distinct])


def test_like_keeps_columns_and_classes_that_the_new_file_lacks(write_tu):
    train = load(write_tu())
    folder = write_tu(node_labels="7|" * 11, graph_labels="1|1|1|1")
    test = load(folder, like=types.SimpleNamespace(schema=train.schema))
    assert test.graphs.nodes.tolist() == [[0, 0, 1]] * 11
    assert (test.labels.tolist(), test.schema) == ([-1] * 4, train.schema)
    with pytest.raises(ValueError, match=r"feature columns differ.*like="):
        train.schema.check_compatible(load(folder).schema)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"node_labels": "0|0|0|4|" + "0|" * 7}, "Graph 2 has the node label 4"),
        ({"node_labels": "0, 0|" * 11}, "feature columns differ"),
        ({"node_labels": None, "node_attributes": "1, 0, 0|" * 11}, "feature columns differ"),
        ({"node_labels": None, "node_attributes": None}, "feature columns differ"),
        ({"graph_labels": "1|2|3|1"}, "classes 3, which are not among the expected 1, 2"),
    ],
)
def test_like_refuses_incompatible_data(write_tu, changes, message):
    with pytest.raises(ValueError, match=message):
        load(write_tu(**changes), like=load(write_tu()))


def test_unnamed_columns_match_any_columns_of_equal_count(write_tu):
    named = load(write_tu())
    plain = GraphDataset.from_jraph(named.to_jraph(), named.raw_labels)
    named.schema.check_compatible(plain.schema)
    plain.schema.check_compatible(named.schema)
    assert load(write_tu(), like=plain).fingerprint() == named.fingerprint()
    again = GraphDataset.from_networkx(named.to_networkx(), like=named)
    assert (again.fingerprint(), again.schema) == (named.fingerprint(), named.schema)
    with pytest.raises(ValueError, match="feature columns differ"):
        plain.schema.check_compatible(load(write_tu(), attributes=True).schema)
