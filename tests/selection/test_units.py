"""Units and offsets do not change what `select_model` predicts."""

import jax
import numpy as np
import pytest
import scipy.sparse

import mfgnn as mf
from mfgnn.model.tasks import as_loss
from mfgnn.selection.select import _without_units
from mfgnn.solvers.solve import induced_measure

SIZE, NUM_TRAIN, KEY = 90, 60, jax.random.key(0)
QUICK = {"filter": "sum", "hops": (0, 1), "input_scale": 0.3, "degree_bins": 0}


def columns(rng, size):
    """A measurement, a flag, a count that is mostly 0, a constant, and one that training lacks."""
    counts = rng.integers(1, 5, size) * (rng.random(size) < 0.3)
    rare = np.arange(size) == size - 1
    return np.column_stack([rng.normal(size=size), rng.random(size) < 0.4, counts, rare**0, rare])


def task(kind, seed, *, change_units):
    """Training set, test set and the map back to the first units, for two real targets."""
    rng, size = np.random.default_rng(seed), 3 * SIZE if kind == "graphs" else SIZE
    features, weights = columns(rng, size), rng.uniform(0.5, 2, 2 * SIZE)
    edges = np.column_stack([np.arange(2 * SIZE) % SIZE, (np.arange(2 * SIZE) + 1) % SIZE])
    edges[SIZE:, 1] = (edges[SIZE:, 1] + 6) % SIZE
    means = features.reshape(SIZE, -1, 5).mean(axis=1)
    targets = np.column_stack([means[:, 0] + means[:, 1], means[:, 2]])
    targets += 0.1 * rng.normal(size=targets.shape)
    targets[::7, 1] = np.nan
    scale, shift = np.ones(2), np.zeros(2)
    if change_units:
        units, scale = 10 ** rng.uniform(-6, 6, 5), 10 ** rng.uniform(-6, 6, 2)
        shift = scale * [1e6, -3e3]
        features = units * (features + rng.permutation([1.7e9, 5e4, -7, 0.1, 0]))
        weights, targets = weights * 10 ** rng.uniform(-6, 6), scale * targets + shift
    if kind == "graphs":
        data = mf.GraphDataset.from_arrays(
            edges=[[(0, 1), (1, 2)]] * SIZE,
            weights=weights.reshape(SIZE, 2),
            features=features.reshape(SIZE, 3, 5),
            labels=targets,
        )
    else:
        features = scipy.sparse.csr_array(features) if kind == "sparse nodes" else features
        data = mf.NodeDataset.from_arrays(
            edges=edges, weights=weights, features=features, labels=targets
        )
    return data[:NUM_TRAIN], data[NUM_TRAIN:], lambda values: (values - shift) / scale


def check_units(kind, seed, **options):
    found = []
    for change_units in (False, True):
        train, test, restore_units = task(kind, seed, change_units=change_units)
        chosen = mf.select_model(train, key=KEY, progress=False, **options)
        assert chosen.solution.converged
        on_test = chosen.measure.predict(test)
        np.testing.assert_array_equal(chosen.problem.predict(chosen.measure, test), on_test)
        parts = on_test, chosen.solution.predictions, chosen.response.predictions
        deviations = np.nanstd(restore_units(train.raw_labels), axis=0)
        found.append((restore_units(np.concatenate(parts)), chosen.solution.error * deviations))
        errors = restore_units(on_test) - restore_units(test.raw_labels)
        assert np.all(np.sqrt(np.nanmean(errors**2, axis=0)) < 0.7 * deviations)
    (first, first_error), (second, second_error) = found
    assert np.all(np.abs(first - second) <= np.maximum(first_error, second_error))


@pytest.mark.filterwarnings("ignore:The linear response")
@pytest.mark.parametrize("kind", ["graphs", "sparse nodes"])
def test_the_predictions_are_the_same_in_any_units(kind):
    check_units(kind, 0, readout="mean", output_scale=100, **QUICK)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["graphs", "dense nodes", "sparse nodes"])
def test_the_whole_search_is_the_same_in_any_units(kind, seed):
    check_units(kind, seed)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("network", [mf.GCN, mf.MPGNN])
def test_standardised_embeddings_depend_neither_on_units_nor_on_sparsity(network, seed):
    def embeddings(kind, change_units):
        train, test, _ = task(kind, seed, change_units=change_units)
        return network(filter="sum", hops=(0, 2)).standardised(train).node_embeddings(test.graphs)

    for first, second in ("graphs", "graphs"), ("dense nodes", "sparse nodes"):
        np.testing.assert_allclose(embeddings(first, False), embeddings(second, True), atol=1e-3)


def test_each_kind_of_column_is_standardised_as_documented():
    given = [
        [1, 2, 3] * 4,
        [5] * 3 + [7] * 9,
        [0] * 11 + [-2],
        [4] * 10 + [1, 8],
        [9] * 12,
        [3] * 12,
    ]
    expected = [
        np.sqrt(1.5) * np.array([-1, 0, 1] * 4),
        [0] * 3 + [1] * 9,
        [0] * 11 + [-1],
        np.array([0] * 10 + [-3, 4]) / np.sqrt(12.5),
        [1] * 12,
        [0] * 12,
    ]
    for store in (np.array, scipy.sparse.csr_array):
        data = mf.NodeDataset.from_arrays(edges=[(0, 1)], features=store(np.transpose(given)))
        found = mf.GCN(hops=(0,)).standardised(data).node_embeddings(data.graphs)
        np.testing.assert_allclose(found.T, expected, atol=1e-12)


def test_every_way_to_predict_gives_the_targets_units(tmp_path):
    train, test, restore_units = task("graphs", 0, change_units=True)
    model = mf.GCN(output_bound=None).standardised(train, targets=True)
    problem = mf.Problem(train, model, 1.0, loss="squared")
    cloud = problem.cloud(problem.initial_params(KEY, 8))
    plain_train, plain_test, _ = task("graphs", 0, change_units=False)
    mean, deviation = np.nanmean(plain_train.labels, 0), np.nanstd(plain_train.labels, 0)
    plain = mf.GCN(output_bound=None).standardised(plain_train)
    outputs = mf.ParticleCloud(plain, cloud.params).predict(plain_test)
    mf.save(tmp_path / "cloud.npz", cloud)
    found = restore_units(mf.restore(tmp_path / "cloud.npz").predict(test))
    np.testing.assert_allclose(found, mean + deviation * outputs, atol=1e-4)
    np.testing.assert_allclose(
        np.asarray(mf.CloudModule(cloud)(test.graphs)), cloud.predict(test), rtol=3e-7
    )
    risk = np.nansum(((found - plain_test.labels) / deviation) ** 2, axis=1).mean() / 2
    assert float(problem.risk(cloud, test)) == pytest.approx(risk, rel=1e-3)
    gap = mf.gap.holdout(problem, cloud, test).value
    assert gap == pytest.approx(risk - float(problem.risk(cloud)), abs=1e-3)


def test_one_heavy_edge_does_not_shrink_the_others():
    weights, edges = [*np.linspace(1, 2, 20), 1e6], [(i, i + 1) for i in range(21)]
    data = mf.NodeDataset.from_arrays(edges=edges, weights=weights, features=np.arange(22))
    assert mf.GCN().standardised(data).weight_scale == pytest.approx(1.5)


@pytest.mark.parametrize("store", [np.array, scipy.sparse.csr_array])
def test_time_stamps_stay_apart_beside_a_missing_date(store):
    stamps = np.append(1.7e9 + np.arange(20), 0)[:, None]
    data = mf.NodeDataset.from_arrays(edges=[(0, 1)], features=store(stamps))
    found = mf.GCN(hops=(0,)).standardised(data).node_embeddings(data.graphs)
    np.testing.assert_allclose(np.diff(found[:20, 0]), 1 / np.arange(20).std())


def test_a_rare_flag_survives_an_offset_that_float32_holds_exactly():
    data = mf.NodeDataset.from_arrays(edges=[(0, 1)], features=2.0**30 + (np.arange(9) == 4))
    found = mf.GCN(hops=(0,)).standardised(data).node_embeddings(data.graphs)
    assert found[:, 0].tolist() == [0, 0, 0, 0, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (mf.Squared(), [(2, 1), (20, 10)]),
        (lambda f, y: jax.numpy.hypot(1, f - y), [(2, 1), (20, 1)]),
        (lambda f, y: jax.numpy.exp(f) - y * f, []),
        (lambda f, y: (f[0] - y[1]) ** 2, []),
    ],
)
def test_targets_are_changed_only_as_far_as_the_loss_allows(loss, expected):
    data = mf.NodeDataset.from_arrays(edges=[(0, 1)], features=[0, 1], labels=[[1, 10], [3, 30]])
    assert list(_without_units(mf.GCN(), data, as_loss(loss), ()).target_scaling) == expected


def test_equal_weights_are_standardised_to_none_in_the_network_and_its_bounds():
    options = {
        "edges": [[(0, 1), (1, 2)]] * 2,
        "node_labels": [[0, 1, 1], [1, 0, 1]],
        "labels": [0, 1],
    }
    found = []
    for weights in (None, [[1e-3] * 2] * 2):
        data = mf.GraphDataset.from_arrays(weights=weights, **options)
        model = mf.GCN(filter="sum").standardised(data)
        problem = mf.Problem(data, model, 1.0, prior=mf.Uniform(-0.1, 0.1))
        cloud = problem.cloud(problem.initial_params(KEY, 4))
        bound = mf.bounds.functional_derivative(problem).value
        found.append([*cloud.predict(data), *mf.CloudModule(cloud)(data.graphs), bound])
    np.testing.assert_allclose(*found, rtol=1e-5)


def test_one_wild_node_does_not_shrink_the_features_of_the_others():
    features = np.append(np.random.default_rng(0).normal(3, 2, 50), 1e9)
    data = mf.NodeDataset.from_arrays(edges=[(0, 1)], features=features)
    [scaling] = mf.GCN().standardised(data).feature_scaling
    assert scaling == pytest.approx((features[:-1].mean(), features[:-1].std()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_a_target_scaling_is_the_problem_of_the_standardised_targets():
    graphs = mf.CorePeriphery(num_nodes=4, num_features=1).sample(KEY, 16)
    targets = np.random.default_rng(0).normal(size=16)

    def figures(centre, divisor, scaling):
        data = graphs.with_labels(centre + divisor * targets)
        problem = mf.Problem(data[:12], mf.GCN(target_scaling=scaling), 5.0, loss="squared")
        exact = mf.solve_gibbs(problem, progress=False)
        cloud = mf.simulate(problem, init=exact, num_particles=64, num_steps=10, key=KEY).measure
        induced = induced_measure(problem, cloud)
        distances = mf.diagnostics.diagnose(problem, cloud, exact, key=KEY, only="prediction_error")
        return [
            *(np.r_[exact.predictions, induced.predictions] - centre) / divisor,
            *(exact.objective, induced.objective, distances["prediction_error"].value),
            mf.gap.holdout(problem, exact.measure, data[12:]).value,
            mf.bounds.rademacher_kl(problem, cloud).value,
            mf.bounds.leave_one_out(problem, exact.measure, progress=False).value,
        ]

    np.testing.assert_allclose(figures(1e6, 30, [(1e6, 30)]), figures(0, 1, ()), atol=1e-4)
