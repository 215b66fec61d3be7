"""Neurons that state their depth, against the same functions on whole graphs."""

import dataclasses

import jax
import jax.numpy as jnp
import jraph
import networkx as nx
import numpy as np
import pytest

import mfgnn as mf
from mfgnn.embedding.colours import Colours, refine

KEY = jax.random.key(0)


def trees(seed, size, **options):
    """Small trees with two kinds of node. The class says whether they have many leaves."""
    generator, graphs, leaves = np.random.default_rng(seed), [], []
    for _ in range(size):
        tree = nx.random_labeled_tree(int(generator.integers(1, 8)), seed=generator)
        graphs.append(nx.to_numpy_array(tree))
        leaves.append(sum(degree == 1 for _, degree in tree.degree))
    kinds = [(generator.random(len(each)) < 0.05).astype(int) for each in graphs]
    arguments = {"adjacency": graphs, "node_labels": kinds, "labels": np.greater(leaves, 2)}
    return mf.GraphDataset.from_arrays(**arguments | options)


DATA = trees(0, 60)


def layers(params, graphs):
    hidden = jnp.tanh((graphs.nodes + mf.aggregate(graphs.nodes, graphs)) @ params["first"])
    received = mf.aggregate(hidden, graphs) + mf.aggregate(hidden, graphs, "max")
    return jnp.tanh((hidden + received / 2) @ params["second"])


def init(key, num_features):
    first, second = jax.random.split(key)
    return {
        "first": jax.random.normal(first, (num_features, 2)),
        "second": jax.random.normal(second, (2,)),
    }


DEEP = mf.Neuron(layers, init, bound=1.0, depth=2)


def test_the_colours_are_those_of_networkx():
    graph = nx.Graph(zip(DATA.graphs.senders.tolist(), DATA.graphs.receivers.tolist(), strict=True))
    graph.add_nodes_from((i, {"x": str(row)}) for i, row in enumerate(DATA.graphs.nodes))
    hashes = nx.weisfeiler_lehman_subgraph_hashes(graph, node_attr="x", iterations=3)
    for depth in (1, 2, 3):
        expected = [hashes[node][depth - 1] for node in range(DATA.num_nodes)]
        colours = refine(DATA.graphs, depth)[1]
        assert len(set(expected)) == len({*zip(expected, colours, strict=True)}) == max(colours) + 1


def weighted():
    adjacency = [np.array([[0, w, 0], [w, 0, 1], [0, 1, 0]]) for w in [1.0, 2.0, 3.0] * 6]
    return mf.GraphDataset.from_arrays(adjacency=adjacency, labels=np.arange(18) % 2)


def grid_nodes():
    adjacency = nx.to_numpy_array(nx.grid_2d_graph(7, 7))
    return mf.NodeDataset.from_arrays(adjacency=adjacency, labels=np.arange(49) % 2)[5:30]


@pytest.mark.parametrize(
    ("data", "readout"), [(DATA, "sum"), (weighted(), "mean"), (grid_nodes(), "mean")]
)
def test_predictions_and_forces_are_those_of_the_whole_graphs(data, readout):
    def pooled(params, graphs):
        return mf.pool(layers(params, graphs), graphs, readout)

    whole = mf.Neuron(layers if isinstance(data, mf.NodeDataset) else pooled, init)
    fast, slow = (
        mf.Problem(data, x, 10.0) for x in (dataclasses.replace(DEEP, readout=readout), whole)
    )
    assert isinstance(fast.embedding, Colours)
    params = fast.initial_params(KEY, 5)

    @jax.jit
    def results(target):
        return target.force(params), target.embedding.outputs(params), target.potential(params)

    for found, expected in zip(
        *(jax.tree.leaves(results(x.target)) for x in (fast, slow)), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def by_out_degree(params, graphs):
    sent = jraph.segment_sum(jnp.ones(len(graphs.senders)), graphs.senders, len(graphs.nodes))
    return sent * layers(params, graphs)


def centred(params, graphs):
    return (values := layers(params, graphs)) - values.mean()


def from_zero(key, num_features):
    return jax.tree.map(jnp.zeros_like, init(key, num_features))


@pytest.mark.parametrize(
    "neuron",
    [
        mf.Neuron(layers, from_zero, depth=1),
        mf.Neuron(by_out_degree, init, depth=3),
        mf.Neuron(centred, init, depth=2),
    ],
)
def test_a_neuron_that_sees_more_than_it_says_is_refused_by_name(neuron):
    with pytest.raises(ValueError, match=f"{neuron.apply.__name__}.* depends on more than"):
        mf.Problem(DATA, neuron, 1.0)


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="A readout needs a depth"):
        mf.Neuron(layers, init, readout="sum")
    with pytest.raises(ValueError, match="Give an output_scale"):
        mf.Neuron(layers, init, output_bound=1.0)
    with pytest.raises(ValueError, match="one number for each node"):
        mf.Problem(DATA, mf.Neuron(lambda *x: mf.pool(layers(*x), x[1]), init, depth=2), 1.0)


def one_hop(params, graphs):
    return jnp.tanh((graphs.nodes + mf.aggregate(graphs.nodes, graphs)) @ params)


def like_a_gcn(**options):
    """A neuron with an output weight, and the built-in network that is the same function."""
    neuron = mf.Neuron(
        one_hop, lambda key, n: jax.random.normal(key, (n,)), 1.0, depth=1, **options
    )
    return neuron, mf.GCN(filter="sum", **{"output_bound": None} | options)


def test_with_output_weights_it_is_the_built_in_network(tmp_path):
    data = trees(0, 60, labels=np.arange(60) % 3)
    models = like_a_gcn(readout="sum", output_scale=3.0, output_bound=2.0)
    own, built_in = (mf.Problem(data, model, 5.0) for model in models)
    params = own.initial_params(KEY, 6)
    force = jax.jit(mf.Target.force)
    np.testing.assert_allclose(force(own.target, params), force(built_in.target, params), atol=1e-4)
    assert models[0].output_limit(7) == models[1].output_limit(7) == 42
    expected = built_in.predict(built_in.cloud(params))
    np.testing.assert_allclose(
        mf.CloudModule(own.cloud(params))(data.to_jraph()), expected, atol=1e-5
    )
    mf.save(tmp_path / "cloud.npz", own.cloud(params))
    bare = mf.Neuron(one_hop, models[0].init, 1.0, depth=1)
    restored = mf.restore(tmp_path / "cloud.npz", model=bare)
    np.testing.assert_allclose(restored.predict(data), expected, atol=1e-5)


def test_two_timescales_reach_the_gibbs_measure_of_a_stiff_neuron():
    own, built_in = (mf.Problem(DATA, x, 0.1) for x in like_a_gcn(output_scale=100.0))
    exact = mf.solve_gibbs(built_in, progress=False)
    run = mf.simulate(own, num_particles=256, key=KEY, progress=False)
    assert run.converged and isinstance(run.integrator, mf.TwoTimescale)
    error = np.sqrt(np.mean((run.averaged.predict(DATA) - exact.predictions) ** 2))
    assert error < 4 * run.error < 0.2 * exact.predictions.std()
    gaps = (
        mf.gap.linear_response(own, run.averaged),
        mf.gap.linear_response(built_in, exact.measure),
    )
    assert gaps[0].value == pytest.approx(gaps[1].value, rel=0.05)


def test_a_selection_for_the_neuron_is_that_of_the_built_in_network(tmp_path):
    sizes = DATA.graphs.n_node + np.random.default_rng(0).normal(size=60)
    train, (neuron, _) = (
        trees(0, 60, labels=100 * sizes, regression=True),
        like_a_gcn(readout="sum"),
    )
    chosen = mf.select_model(train, network=neuron, key=KEY, progress=False)
    problem, scaling = chosen.problem, chosen.problem.model.target_scaling
    assert {row[-1] for row in chosen.table.rows} == {"random features", "dynamics"}
    assert (chosen.regime, chosen.flags) == ("lazy", None)
    _, model = like_a_gcn(readout="sum", output_scale=problem.model.output_scale)
    built_in = problem.replace(model=dataclasses.replace(model, target_scaling=scaling))
    exact = mf.solve_gibbs(built_in, method="lazy", progress=False).measure
    found = chosen.measure.predict(train)
    assert np.abs(found - exact.predict(train)).max() < chosen.solution.error * scaling[0][1] < 20
    np.testing.assert_allclose(found, chosen.solution.predictions, rtol=1e-3)
    assert chosen.response.risk == pytest.approx(mf.gap.linear_response(built_in, exact).risk, 0.02)

    mf.save(tmp_path / "model.npz", chosen)
    restored = mf.restore(tmp_path / "model.npz", model=neuron)
    np.testing.assert_allclose(restored.predict_interval(train), chosen.predict_interval(train))
    (index,), (shift,) = (each[0] for each in chosen.influential_examples(train[:1], 1))
    without = built_in.replace(counts=np.arange(60) != index, alpha=problem.alpha * 59 / 60)
    moved = mf.solve_gibbs(without, method="lazy", progress=False).measure.predict(train[:1])
    assert shift == pytest.approx((moved - exact.predict(train[:1]))[0], rel=0.1)


@pytest.mark.slow
def test_a_solution_by_particles_is_saved_with_its_colours(tmp_path):
    problem = mf.Problem(DATA, DEEP, 3.0)
    solution = mf.solve_gibbs(problem, key=KEY, progress=False)
    mf.save(tmp_path / "solution.npz", solution)
    restored, params = (
        mf.restore(tmp_path / "solution.npz", model=DEEP),
        problem.initial_params(KEY, 4),
    )
    found, expected = (x.measure.log_density(params) for x in (restored, solution))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
