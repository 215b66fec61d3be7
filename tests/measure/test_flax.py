"""Flax modules as neurons, clouds as Flax modules, and weights from elsewhere."""

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
from flax import nnx

import mfgnn as mf
from tests.compilations import has_full_precision
from tests.own_parts import TWO_LAYERS, mean_over_graphs


class Attention(nnx.Module):
    def __init__(self, num_features, *, rngs):
        self.score = nnx.Linear(num_features, 1, use_bias=False, rngs=rngs)
        self.value = nnx.Linear(num_features, 1, rngs=rngs)

    def __call__(self, graphs):
        size, nodes = len(graphs.nodes), graphs.nodes
        weights = jraph.segment_softmax(
            self.score(nodes)[graphs.senders, 0], graphs.receivers, size
        )
        messages = weights * self.value(nodes)[graphs.senders, 0]
        return mean_over_graphs(
            jnp.tanh(jraph.segment_sum(messages, graphs.receivers, size)), graphs
        )


def test_an_attention_module_trains_and_is_the_mean_of_its_particles(small, tmp_path):
    neuron = mf.flax_neuron(Attention, bound=1.0)
    problem = mf.Problem(small, neuron, 100.0)
    run = mf.simulate(problem, num_particles=4, num_steps=100, key=jax.random.key(0))
    assert run.history.risk[-5:].mean() < run.history.risk[0] - 0.05

    graphs = jax.tree.map(jnp.asarray, small.graphs)
    module, outputs = Attention(3, rngs=nnx.Rngs(0)), []
    for index in range(4):
        nnx.update(module, jax.tree.map(lambda leaf, at=index: leaf[at], run.measure.params))
        with jax.default_matmul_precision("highest"):
            outputs.append(nnx.jit(Attention.__call__)(module, graphs))
    np.testing.assert_allclose(run.measure.predict(small), np.mean(outputs, axis=0), atol=1e-6)
    mf.save(tmp_path / "cloud", run.measure)
    restored = mf.restore(tmp_path / "cloud", model=neuron)
    np.testing.assert_array_equal(restored.predict(small), run.measure.predict(small))


def test_a_module_with_other_state_is_refused(small):
    neuron = mf.flax_neuron(lambda size, rngs: nnx.BatchNorm(size, rngs=rngs))
    with pytest.raises(ValueError, match="other state"):
        mf.simulate(mf.Problem(small, neuron, 1.0), key=jax.random.key(0))


@pytest.mark.parametrize("model", [mf.MPGNN(), TWO_LAYERS])
def test_an_exported_cloud_predicts_on_padded_graphs_and_has_the_risk_s_gradient(small, model):
    problem = mf.Problem(small, model, 1.0)
    cloud = problem.cloud(problem.initial_params(jax.random.key(0), 5))
    module = mf.CloudModule(cloud)
    padded = jraph.pad_with_graphs(small.to_jraph(), 256, 2048, 16)

    def risk(module):
        predictions = module(padded)[:12]
        return problem.loss(predictions, small.labels).mean(), predictions

    gradient, predictions = nnx.jit(nnx.grad(risk, has_aux=True))(module)
    np.testing.assert_allclose(predictions, cloud.predict(small), atol=1e-6)
    assert has_full_precision(jax.jit(lambda: module(padded)).lower().as_text())
    expected = jax.jit(problem.target.risk_gradient)(cloud.params)
    for found, wanted in zip(jax.tree.leaves(gradient), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(5 * found, wanted, atol=1e-6)
    np.testing.assert_array_equal(module.to_cloud().predict(small), cloud.predict(small))


@pytest.mark.parametrize(("bound", "divided"), [(None, False), (2.0, True)])
def test_weights_of_a_jraph_network_import_as_a_cloud(small, bound, divided):
    generator = np.random.default_rng(0)
    hidden, output = generator.normal(size=(6, 3)), generator.uniform(-1.9, 1.9, 6)
    graphs = jax.tree.map(jnp.asarray, small.graphs)
    layer = jraph.GraphConvolution(lambda nodes: nodes @ hidden.T, add_self_edges=True)
    expected = jax.jit(lambda: mean_over_graphs(jnp.tanh(layer(graphs).nodes) @ output, graphs))()
    cloud = mf.from_weights(mf.GCN(output_bound=bound), hidden, output, divided_by_width=divided)
    np.testing.assert_allclose(cloud.predict(small), expected / (6 if divided else 1), atol=2e-6)
    with pytest.raises(ValueError, match="beyond the model's bound"):
        mf.from_weights(mf.GCN(), hidden, output, divided_by_width=False)
