"""The smaller public functions, with several outputs, missing targets and node tasks."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from matplotlib.figure import Figure

import mfgnn as mf
from tests.tasks.grid import random_nodes

MODEL = mf.GCN(output_bound=None)


def converted(dimension, num_outputs):
    generator = np.random.default_rng(0)
    hidden, output = generator.normal(size=(5, dimension)), generator.normal(size=(num_outputs, 5))
    return mf.from_weights(MODEL, hidden, output, divided_by_width=False), hidden, output


def test_converted_weights_keep_their_outputs_whatever_the_labels(tmp_path):
    (cloud, hidden, output), data = converted(1, 3), random_nodes(0, num_classes=2)
    expected = np.tanh(MODEL.node_embeddings(data.graphs) @ hidden.T) @ output.T
    mf.save(tmp_path / "cloud.npz", cloud)
    restored = mf.restore(tmp_path / "cloud.npz")
    by_module = mf.CloudModule(cloud)(data.to_jraph(), per_node=True)
    for predictions in (cloud.predict(data), restored.predict(data), by_module):
        np.testing.assert_allclose(predictions, expected, atol=1e-5)
    assert mf.plot_cloud(cloud, ax=Figure().subplots()).get_ylabel() == "output weights b·w"


def test_converted_hidden_weights_are_not_taken_for_output_weights():
    cloud, data = converted(3, 1)[0], random_nodes(0, num_features=1, num_classes=3)
    with pytest.raises(ValueError, match="need particles of shape"):
        cloud.predict(data)
    with pytest.raises(ValueError, match="need particles of shape"):
        mf.Problem(data, MODEL, 1.0).risk(cloud)


def test_a_cloud_module_takes_sparse_features():
    features = scipy.sparse.random_array((24, 3), density=0.5, rng=np.random.default_rng(0))
    data = random_nodes(0, features=features)
    cloud = mf.Problem(data, MODEL, 1.0).cloud(jnp.linspace(-1, 1, 12).reshape(2, 6))
    predictions = mf.CloudModule(cloud)(data.to_jraph(), per_node=True)
    np.testing.assert_allclose(predictions, cloud.predict(data), atol=1e-5)


def test_a_regressor_is_scored_on_the_targets_that_are_known(monkeypatch):
    pytest.importorskip("sklearn")
    targets, errors = np.random.default_rng(0).normal(size=(2, 24, 2))
    predictions = targets + errors / 2
    targets[::5, 1] = targets[3] = np.nan
    monkeypatch.setattr(mf.GibbsRegressor, "predict", lambda self, data: predictions)
    expected = 1 - np.nanmean((predictions - targets) ** 2, axis=0) / np.nanvar(targets, axis=0)
    assert mf.GibbsRegressor().score(random_nodes(0), targets) == pytest.approx(expected.mean())
