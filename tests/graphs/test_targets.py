import types

import jax
import numpy as np
import pandas as pd
import pytest

from mfgnn.graphs.base import with_numeric_targets
from mfgnn.graphs.dataset import GraphDataset
from mfgnn.graphs.loading import load


@pytest.mark.parametrize("classes", [(-1, 1), (1, 2), (0, 2), (9, 10), ("not toxic", "toxic")])
def test_the_larger_of_two_classes_is_positive(write_tu, classes):
    low, high = classes
    data = load(write_tu(graph_labels=f"{high}|{low}|{low}|{high}"))
    assert data.labels.tolist() == [1, -1, -1, 1]
    assert (data.classes, data.raw_labels.tolist()) == (classes, [high, low, low, high])


def test_more_classes_are_indices_and_fractions_are_targets(write_tu):
    folder = write_tu(graph_labels="5|-3|8|5")
    assert load(folder).labels.tolist() == [1, 0, 2, 1]
    assert load(folder, regression=True).labels.tolist() == [5, -3, 8, 5]
    real = load(write_tu(graph_labels="0.5|1|2|3"))
    assert (real.classes, real.labels.tolist()) == (None, [0.5, 1, 2, 3])


def test_two_classes_can_be_chosen(write_tu):
    folder = write_tu(graph_labels="5|-3|8|5")
    data = load(folder, classes=("8", 5))
    assert (data.classes, data.labels.tolist()) == ((5, 8), [-1, 1, -1])
    np.testing.assert_array_equal(data.graphs.nodes, load(folder)[[0, 2, 3]].graphs.nodes)
    assert load(folder, like=data).fingerprint() == data.fingerprint()


def test_one_class_against_the_rest(write_tu):
    data = load(write_tu(graph_labels="5|-3|8|5"), one_vs_rest=-3)
    assert (data.labels.tolist(), data.raw_labels.tolist()) == ([-1, 1, -1, -1], [5, -3, 8, 5])
    assert load(write_tu(graph_labels="-3|1|5|8"), like=data).labels.tolist() == [1, -1, -1, -1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": (1, 3)}, "No graph has the class 3. Choose from 1, 2"),
        ({"classes": (1, 1)}, "two different"),
        ({"classes": (1, 2, 3)}, "two raw classes"),
        ({"classes": (1, 2), "one_vs_rest": 1}, "only one"),
        ({"one_vs_rest": 1, "regression": True}, "real-valued"),
        ({"like": "train"}, "like= takes a data set"),
    ],
)
def test_bad_choices_are_refused(write_tu, options, message):
    with pytest.raises(ValueError, match=message):
        load(write_tu(), **options)


def test_with_labels_makes_a_new_class_map(write_tu):
    data = load(write_tu())
    assert data.with_labels([True, False, False, False]).labels.tolist() == [1, -1, -1, -1]
    assert data.with_labels(-np.ones(4)).labels.tolist() == [-1] * 4
    assert data.with_labels([1, 2, 2, 1], regression=True).labels.tolist() == [1, 2, 2, 1]
    with pytest.warns(UserWarning, match="letter case"):
        data.with_labels(["a", "A", "b", "b"])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 2], "4 graphs need one label each"),
        ([1, None, np.inf, 1], "entry 2 is inf"),
        ([1, 2, [1, 2], 1], "not lists of them"),
        (["a", "b", 1, "a"], "all numbers or all strings"),
        ([["a", "b"]] * 4, "several targets must be numbers"),
    ],
)
def test_bad_labels_are_refused(write_tu, labels, message):
    with pytest.raises(ValueError, match=message):
        load(write_tu()).with_labels(labels)


def test_new_numbers_under_like_are_real_targets_unless_there_are_two_classes(write_tu):
    folder = write_tu(graph_labels="10|40|20|10")
    with pytest.warns(UserWarning, match="labels 40, .* read as real-valued"):
        test = load(folder, like=load(write_tu(graph_labels="10|20|350|10")))
    assert (test.classes, test.labels.tolist()) == (None, [10, 40, 20, 10])
    with pytest.raises(ValueError, match=r"classes 40, .*regression=True"):
        load(folder, like=load(write_tu(graph_labels="10|20|20|10")))


def test_targets_from_class_labels_are_not_swapped_for_graph_attributes(write_tu):
    folder = write_tu(graph_labels="10|20|350|10", graph_attributes="0.5|1|4|1")
    assert load(folder, like=with_numeric_targets(load(folder))).labels.tolist() == [
        10,
        20,
        350,
        10,
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "names",
    [
        ("carbon", "Carbon"),
        ("C", "C "),
        ("carbon", "carbon."),
        ("not toxic", "not\xa0 toxic"),
        ("caf\xe9", "cafe\u0301"),
    ],
)
def test_names_that_look_alike_stay_apart_with_a_warning(names):
    two = {"edges": [[], []], "node_labels": [["C"], ["N"]]}
    with pytest.warns(UserWarning, match="node labels .* differ only in letter case, spaces"):
        data = GraphDataset.from_arrays(edges=[[]], node_labels=[[*names, "O"]])
    assert data.num_features == 3
    with pytest.warns(UserWarning, match="classes .* differ only in letter case, spaces"):
        data = GraphDataset.from_arrays(**two, labels=names)
    assert data.one_vs_rest(names[1]).labels.tolist() == [-1, 1]
    train = GraphDataset.from_arrays(**two, labels=[names[0], "other"]).one_vs_rest(names[0])
    with pytest.warns(UserWarning, match="classes .* differ only in letter case, spaces"):
        assert GraphDataset.from_arrays(**two, labels=names, like=train).labels.tolist() == [1, -1]


@pytest.mark.parametrize("cell", ['""', "NA", "#N/A"])
def test_a_missing_value_among_words_gets_a_warning(write_tu, cell):
    with pytest.warns(UserWarning, match="classes .* look like missing values"):
        load(write_tu(graph_labels=f"a|b|{cell}|a"))
    with pytest.warns(UserWarning, match="node labels '[^']*' look like missing values"):
        load(write_tu(node_labels=f"O|{cell}|" + "C|" * 9))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([3, np.nan, 5, 3], (3, 5)),
        ([3, None, 5, 3], (3, 5)),
        ([3, pd.NA, 5, 3], (3, 5)),
        (pd.Series([3, None, 5, 3], dtype="Int64"), (3, 5)),
        (np.ma.masked_equal([3, 9, 5, 3], 9), (3, 5)),
        (list(np.ma.masked_equal([3, 9, 5, 3], 9)), (3, 5)),
        ([[3], [np.nan], [5], [3]], (3, 5)),
        (["a", np.nan, "b", "a"], ("a", "b")),
        (pd.Series(["a", None, "b", "a"], dtype="string"), ("a", "b")),
        (pd.Categorical(["a", None, "b", "a"]), ("a", "b")),
        (np.ma.masked_equal(["a", "?", "b", "a"], "?"), ("a", "b")),
    ],
)
def test_a_missing_label_is_no_class(write_tu, labels, classes):
    data = load(write_tu()).with_labels(labels)
    assert repr(data.classes) == repr(classes)
    assert data.is_labelled.tolist() == [True, False, True, True]
    np.testing.assert_array_equal(data.labels, [-1, np.nan, 1, -1])
    np.testing.assert_array_equal(data.one_vs_rest(classes[0]).labels, [1, np.nan, -1, 1])
    assert data.with_labels(data.raw_labels).fingerprint() == data.fingerprint()
    again = GraphDataset.from_networkx(data.to_networkx(), like=data)
    assert again.fingerprint() == data.fingerprint()


def test_missing_labels_survive_other_tasks_and_concatenation(write_tu):
    data = load(write_tu()).with_labels([7, None, 5, 3])
    np.testing.assert_array_equal(with_numeric_targets(data).labels, [7, np.nan, 5, 3])
    np.testing.assert_array_equal(data.select_classes(3, 7).labels, [1, np.nan, -1])
    words = data.with_labels(list("abab"))
    both = GraphDataset.concatenate([words, load(write_tu(), like=words, ignore_labels=True)])
    assert both.raw_labels.tolist() == [*"abab", *[None] * 4]


TARGETS = np.array([[1, 2, 3], [4, np.nan, 6], [np.nan] * 3, [1, 2, 0]])


def test_rows_of_labels_are_several_real_targets(write_tu):
    data = load(write_tu()).with_labels(TARGETS)
    np.testing.assert_array_equal(data.labels, TARGETS.astype(np.float32), strict=True)
    assert (data.classes, data.schema.targets) == (None, ("target 1", "target 2", "target 3"))
    assert data.is_labelled.tolist() == [True, True, False, True]
    assert data.with_labels(pd.DataFrame(TARGETS, columns=[*"xyz"])).schema.targets == (*"xyz",)
    assert data.with_labels([1, 2, 2, 1]).schema.num_outputs == 1
    assert GraphDataset.from_jraph(data.to_jraph()).fingerprint() == data.fingerprint()
    assert GraphDataset.from_networkx(data.to_networkx()).fingerprint() == data.fingerprint()
    items = [types.SimpleNamespace(edge_index=None, x=[0.5], y=row[None]) for row in TARGETS]
    np.testing.assert_array_equal(GraphDataset.from_pyg(items).labels, TARGETS)
    folder = write_tu(graph_labels=None, graph_attributes="1, 2|3, 4|5, 6|7, 8")
    assert load(folder).labels.tolist() == [[1, 2], [3, 4], [5, 6], [7, 8]]


def test_like_fixes_the_number_and_the_order_of_the_targets(write_tu):
    frame = pd.DataFrame(TARGETS, columns=[*"xyz"])
    data = load(write_tu()).with_labels(frame)
    assert load(write_tu(), like=data, ignore_labels=True).labels.shape == (4, 3)
    again = GraphDataset.from_networkx(data.to_networkx(), frame[[*"zxy"]], like=data)
    np.testing.assert_array_equal(again.labels, TARGETS)
    with pytest.raises(ValueError, match="expected 3, found 1"):
        load(write_tu(), like=data)
    with pytest.raises(ValueError, match="expected 3, found 2"):
        data.schema.check_compatible(data.with_labels(TARGETS[:, :2]).schema)


@pytest.mark.parametrize("columns", [1, 2])
def test_missing_labels_are_a_stratum(columns):
    labels = np.random.default_rng(0).integers(2, size=(40, columns)).astype(float)
    labels[::4, -1] = np.nan
    data = GraphDataset.from_arrays(edges=[[]] * 40, features=[[1.0]] * 40, labels=labels)
    for key in jax.random.split(jax.random.key(0), 5):
        folds = data.folds(5, key=key, stratify=True)
        assert [np.isnan(test.labels).sum() for _, test in folds] == [2] * 5
