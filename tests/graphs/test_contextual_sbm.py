import jax
import numpy as np
import pytest

from mfgnn.errors import InputError
from mfgnn.graphs import contextual_sbm
from mfgnn.graphs.contextual_sbm import ContextualSBM
from mfgnn.graphs.nodes import NodeDataset

KEY = jax.random.key(0)


def test_every_pair_is_joined_with_its_probability():
    model = ContextualSBM(6, num_classes=3, degree=2, homophily=0.6)
    joined, trials = np.zeros((2, 2, 6, 6))
    for key in jax.random.split(KEY, 1500):
        data = model.generate(key)
        same = (data.labels[:, None] == data.labels).astype(int)
        senders, receivers = data.graphs.senders, data.graphs.receivers
        joined[same[senders, receivers], senders, receivers] += 1
        trials += [1 - same, same]
    pairs = ~np.eye(6, dtype=bool)
    expected = np.array([[0.24], [0.72]])
    errors = joined[:, pairs] / trials[:, pairs] - expected
    assert np.all(np.abs(errors) < 4 * np.sqrt(expected * (1 - expected) / trials[:, pairs]))


@pytest.mark.parametrize(("classes", "homophily"), [(2, 0.8), (5, 0.1), (2, 0), (3, 1)])
def test_degree_and_homophily_are_as_stated(classes, homophily, monkeypatch):
    monkeypatch.setattr(contextual_sbm, "_MAX_GAPS_PER_CHUNK", 1000)
    data = ContextualSBM(5000, num_classes=classes, degree=8, homophily=homophily).generate(KEY)
    senders, receivers = data.graphs.senders, data.graphs.receivers
    assert abs(data.num_edges - 20_000) < 4 * np.sqrt(20_000)
    share = np.mean(data.labels[senders] == data.labels[receivers])
    assert abs(share - homophily) <= 4 * np.sqrt(homophily * (1 - homophily) / 20_000)
    again = NodeDataset.from_arrays(
        edges=np.stack([senders, receivers], 1), features=data.graphs.nodes, labels=data.raw_labels
    )
    assert (again.fingerprint(), again.schema) == (data.fingerprint(), data.schema)


@pytest.mark.parametrize(
    "means", [[[-1, 0], [1, 0]], [[-(0.75**0.5), -0.5], [0.75**0.5, -0.5], [0, 1]]]
)
def test_features_are_noise_around_means_that_do_not_depend_on_the_key(means):
    model = ContextualSBM(6000, num_classes=len(means), num_features=2, degree=1, signal=3)
    first, second = map(model.generate, jax.random.split(KEY))
    assert first.fingerprint() != second.fingerprint()
    for data in (first, second):
        noise = data.graphs.nodes * np.sqrt(2) - 3 * np.array(means)[data.raw_labels]
        assert np.all(np.abs(noise.var(axis=0) - 1) < 4 * np.sqrt(2 / 6000))
        for label, size in enumerate(np.bincount(data.raw_labels)):
            assert abs(size - 6000 / len(means)) < 4 * np.sqrt(6000 / 4)
            assert np.all(np.abs(noise[data.raw_labels == label].mean(axis=0)) < 4 / np.sqrt(size))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_nodes": 10**9}, "at most 10,000,000 nodes"),
        ({"num_nodes": 10**6, "degree": 1000}, "at most 50,000,000 edges"),
        ({"num_nodes": 10**6, "num_features": 1000}, "feature values"),
        ({"num_nodes": 9}, "degree of at most 5"),
        ({"num_classes": 1}, "num_classes"),
        ({"num_classes": 18}, "num_features of at least 17"),
        ({"homophily": 80}, "between 0 and 1"),
        ({"signal": float("nan")}, "signal"),
    ],
)
def test_bad_settings_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        ContextualSBM(**{"num_nodes": 100} | changes)
