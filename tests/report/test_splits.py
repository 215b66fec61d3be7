"""Which examples the commands train and test on."""

import jax
import numpy as np
import pytest

from mfgnn.errors import InputError
from mfgnn.report.splits import choose_split, split_into_folds, split_with_test_data
from tests.report.examples import nodes

# The last three have no label.
LABELS = ["a", "b"] * 5 + [None] * 3
FULL = {"train": [3, 0, 1, 10], "valid": [4, 5], "test": [6, 7, 11]}


def chosen(splits, fraction=None, **options):
    data = nodes(LABELS, splits=splits)
    return choose_split(data, fraction, default=0.6, key=jax.random.key(0), **options)


def parts(split):
    return [split.labelled(name).tolist() for name in ("train", "valid", "test")]


@pytest.mark.parametrize(
    ("splits", "needs_test", "expected", "words"),
    [
        (FULL, True, [[0, 1, 3], [4, 5], [6, 7]], "that of the files."),
        ({"train": range(7)}, True, [[*range(7)], [], [7, 8, 9]], 'nodes outside "train"'),
        ({"test": [0, 1, 2]}, True, [[*range(3, 10)], [], [0, 1, 2]], "nodes outside it"),
        ({"train": range(10)}, False, [[*range(10)], [], []], 'every labelled node is in "train"'),
        (FULL | {"test": [11]}, False, [[0, 1, 3], [4, 5], []], 'no labels in "test"'),
        (FULL | {"test": [11]}, True, [[0, 1, 3], [], [4, 5]], '"valid" serves as the test set'),
    ],
)
def test_the_split_of_the_files_is_used(splits, needs_test, expected, words):
    split = chosen(splits, needs_test=needs_test)
    assert split.source == "files" and parts(split) == expected
    assert words in split.note() and "not counted: 3 nodes" in split.note()


def test_without_labels_to_test_on_the_gap_splits_the_training_part():
    train, valid, test = parts(chosen({"train": range(5), "test": [11]}, needs_test=True))
    assert (len(train), valid, sorted(train + test)) == (3, [], [0, 1, 2, 3, 4])


@pytest.mark.parametrize(
    ("splits", "fraction", "size"), [({}, None, 6), (FULL, 0.8, 8), (FULL, 1, 10)]
)
def test_a_random_split_covers_the_labelled_examples(splits, fraction, size):
    split = chosen(splits, fraction, stratify=True)
    train, valid, test = (split.parts.get(name, []) for name in ("train", "valid", "test"))
    assert sorted([*train, *test]) == list(range(10)) and not valid
    assert split.train.raw_labels.tolist().count("a") == size // 2 == len(train) // 2
    assert split.summary()["source"] == ("none" if fraction == 1 else "random")


def test_folds_cover_the_labelled_examples():
    data = nodes(LABELS[::-1], splits=FULL)
    folds = split_into_folds(data, 5, jax.random.key(0)).folds
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(3, 13))
    for train, test in folds:
        assert sorted([*train, *test]) == list(range(3, 13))
        assert sorted(data.raw_labels[test]) == ["a", "b"]


@pytest.mark.parametrize(
    ("splits", "fraction", "cause"),
    [
        ({"train": [10, 11], "test": [0, 1]}, None, "no labelled node to train on"),
        ({"test": range(10)}, None, "no labelled node to train on"),
        ({"train": [0, 1], "test": [2, 10]}, None, "not 2 and 1. Replace the split of the files"),
        ({}, 1, "of 10 labelled nodes leaves one part empty"),
    ],
)
def test_a_split_that_cannot_be_used_is_refused(splits, fraction, cause):
    with pytest.raises(InputError, match=cause):
        chosen(splits, fraction, needs_test=True)


def test_a_test_set_of_another_kind_is_refused(small):
    with pytest.raises(InputError, match="are nodes, but those of --test are graphs"):
        split_with_test_data(nodes(LABELS), small)
