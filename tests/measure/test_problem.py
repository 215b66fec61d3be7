import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import mfgnn as mf
from mfgnn.cli.main import main
from mfgnn.report.plots import plot_margins
from tests import own_parts
from tests.generalization import ridge


@pytest.fixture(scope="module")
def problem(small):
    return mf.Problem(small, mf.GCN(), 10.0)


@pytest.fixture(scope="module")
def cloud(problem):
    return problem.cloud(np.random.default_rng(0).normal(size=(20, 4)))


@pytest.fixture(scope="module")
def outputs(cloud, small):
    """Φ as particles × graphs, from the plain neuron."""
    return np.float64(jax.jit(jax.vmap(cloud.model.apply, (0, None)))(cloud.params, small.graphs))


def test_the_functional_derivative_is_the_risk_s_slope_towards_a_point_mass(
    problem, cloud, outputs
):
    def risk(mass):
        mixed = outputs.mean(axis=0) + mass * outputs
        return np.logaddexp(0, -problem.data.labels * mixed).mean(axis=1)

    slopes = (risk(1e-5) - risk(-1e-5)) / 2e-5
    np.testing.assert_allclose(
        problem.functional_derivative(cloud, cloud.params), slopes, atol=1e-6
    )
    assert problem.risk(cloud) == pytest.approx(risk(0)[0], rel=1e-6)
    hits = np.sign(outputs.mean(axis=0)) == problem.data.labels
    assert problem.accuracy(cloud) == pytest.approx(hits.mean())


def test_the_force_is_the_gradient_of_the_joint_log_density(problem, cloud):
    target, params = problem.target, cloud.params
    gradient = jax.jit(jax.grad(target.log_density))(params)
    np.testing.assert_allclose(jax.jit(target.force)(params), gradient, atol=1e-5)
    expected = -10 * 20 * (problem.risk(cloud) - np.log(2)) - np.sum(params**2) / 2
    assert jax.jit(target.log_ratio)(params, 0 * params) == pytest.approx(float(expected), rel=1e-5)


def test_counts_act_as_repeated_graphs(problem, cloud, small):
    counts = np.arange(12) % 3
    repeated = small[np.repeat(np.arange(12), counts)]
    counted = problem.replace(counts=counts)
    assert counted.sample_size == len(repeated)
    assert counted.risk(cloud) == pytest.approx(float(problem.risk(cloud, repeated)), rel=1e-6)


def test_the_covariance_is_that_of_the_particles(cloud, small, outputs):
    covariance, expected = cloud.covariance(small), np.cov(outputs.T, bias=True)
    np.testing.assert_allclose(covariance.todense(), expected, atol=1e-7)
    np.testing.assert_allclose(covariance.diagonal(), np.diag(expected), atol=1e-7)


def test_replicas_are_a_leading_axis(problem, cloud, small, outputs):
    replicated = problem.cloud(cloud.params.reshape(2, 10, 4))
    expected = outputs.reshape(2, 10, 12).mean(axis=1)
    np.testing.assert_allclose(replicated.predict(small), expected, atol=1e-6)
    np.testing.assert_allclose(replicated[1].predict(small), expected[1], atol=1e-6)
    np.testing.assert_array_equal(replicated.pooled().params, cloud.params)
    assert problem.risk(replicated).shape == (2,)
    assert repr(replicated) == "ParticleCloud(2 replicas of 10 GCN particles)"
    with pytest.raises(IndexError):
        replicated[2]


def test_remembered_predictions_survive_tracing_and_pickling(problem, cloud, small):
    fresh = problem.cloud(cloud.params)
    traced = jax.jit(lambda: fresh.predict(small))()
    np.testing.assert_allclose(fresh.predict(small), traced, atol=1e-7)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fresh)).predict(small), traced, atol=1e-7)


@pytest.mark.parametrize("alpha", [0, -1, float("inf"), float("nan"), "100", None])
def test_alpha_must_be_positive_and_finite(small, alpha):
    with pytest.raises(ValueError, match="alpha must be a positive, finite number"):
        mf.Problem(small, mf.GCN(), alpha)


def test_bad_problems_are_refused(problem, cloud, small):
    with pytest.raises(ValueError, match=r"numbers or two classes.*softmax.*one_vs_rest"):
        mf.Problem(small.with_labels(list("abc" * 4)), mf.GCN(), 1.0, loss="squared")
    with pytest.raises(ValueError, match="feature columns differ"):
        problem.risk(cloud, mf.ErdosRenyi(4, 0.5, num_features=2).sample(jax.random.key(0), 4))
    with pytest.raises(ValueError, match="The measure is over GCN"):
        problem.replace(model=mf.GCN(filter="rw")).risk(cloud)
    with pytest.raises(ValueError, match="at least one particle"):
        problem.cloud(np.zeros((0, 4)))
    with pytest.raises(ValueError, match="need particles of shape"):
        problem.cloud(np.zeros((3, 5)))
    with pytest.raises(ValueError, match="counts must be finite and not negative"):
        problem.replace(counts=-np.ones(12))


def single_nodes(labels, **options):
    """One node with the feature 1 for each label, on which `LINEAR` predicts its weight."""
    graphs = {"edges": [[]] * len(labels), "features": [[1.0]] * len(labels)}
    return mf.GraphDataset.from_arrays(**graphs, labels=labels, **options)


def linear(data, loss="squared", **options):
    return mf.Problem(data, own_parts.LINEAR, 6.0, loss=loss, **options)


def absolute(prediction, label):
    return abs(prediction - label)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("loss", "formula"), [("squared", lambda y: y**2 / 2), (absolute, np.abs)], ids=["named", "own"]
)
def test_numeric_labels_are_trained_and_tested_on_as_given(loss, formula):
    train = single_nodes([10, 20, 350])
    problem = linear(train, loss)
    zero = problem.cloud({"weights": np.zeros((1, 1))})
    assert problem.labels.tolist() == problem.data.labels.tolist() == [10, 20, 350]
    assert train.labels.tolist() == [0, 1, 2]
    trained = formula(np.array([10, 20, 350])).mean()
    assert problem.risk(zero) == pytest.approx(trained)
    for labels, like in [([350, 20], train), ([7, 9], None), ([1, 2, 4], None), ([7, 0.5], zero)]:
        test, expected = single_nodes(labels, like=like), formula(np.array(labels)).mean()
        assert problem.labels_of(test).tolist() == labels
        assert problem.risk(zero, test) == pytest.approx(expected)
        assert mf.gap.holdout(problem, zero, test).value == pytest.approx(expected - trained)


def test_the_residuals_of_a_test_set_are_plotted_against_its_numbers():
    problem = linear(single_nodes([10, 20, 30]))
    zero = problem.cloud({"weights": np.zeros((1, 1))})
    axes = plot_margins(problem, zero, single_nodes([10, 20, 350]), ax=Figure().subplots())
    assert axes.get_xlim()[0] <= -350


def test_fresh_samples_of_numeric_labels_give_the_gap_of_regression():
    labels, key = [10, 20, 350, 20], jax.random.key(0)
    options = {"n": 3, "num_replicates": 4, "num_test": 5, "key": key, "progress": False}
    found, expected = (
        mf.gap.expected_holdout(linear(data), ridge.Ridge(), data, **options).terms
        for data in (single_nodes(labels), single_nodes(labels, regression=True))
    )
    np.testing.assert_array_equal(found, expected)


@pytest.mark.filterwarnings("ignore")
def test_the_command_line_scores_numeric_labels_as_given(tmp_path, monkeypatch):
    monkeypatch.setattr(mf, "use_cpu_cores", lambda _: None)
    for name, labels in (("train", [10, 20, 350]), ("test", [350, 20])):
        graphs = "".join(f"2 {label}\n0 1 1\n1 1 0\n" for label in labels)
        (tmp_path / f"{name}.txt").write_text(f"{len(labels)}\n{graphs}")
    files = [tmp_path / "train.txt", "--test", tmp_path / "test.txt", "--out", tmp_path]
    options = "--loss squared --alpha 0.001 --particles 16 --steps 8 --quiet"
    main(["run", *map(str, files), *options.split()])
    summary = json.loads((tmp_path / "summary.json").read_text())
    # The default model predicts between −1 and 1.
    for name, labels in (
        ("train_risk", np.array([10, 20, 350])),
        ("test_risk", np.array([350, 20])),
    ):
        assert np.mean((labels - 1) ** 2) / 2 < summary[name] < np.mean((labels + 1) ** 2) / 2


@pytest.mark.parametrize("loss", ["squared", absolute])
def test_class_names_are_not_taken_for_numbers(loss):
    with pytest.raises(ValueError, match=r"needs numbers or two classes.*'high', 'low', 'mid'"):
        linear(single_nodes(["low", "mid", "high"]), loss)


def test_classes_are_not_compared_with_targets_that_were_loaded_as_real():
    with pytest.raises(ValueError, match="expected real-valued targets"):
        linear(single_nodes([1, 2, 3], regression=True)).labels_of(single_nodes([1, 2, 3]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loss", ["squared", absolute])
def test_a_loss_of_the_residual_trains_on_two_numbers_unless_they_are_declared_classes(loss):
    data = single_nodes([10, 350])
    for problem in (linear(data, loss), linear(data, "logistic").replace(loss=loss)):
        assert problem.labels.tolist() == problem.labels_of(data).tolist() == [10, 350]
    clear = [single_nodes([-1, 1]), single_nodes(["no", "yes"]), single_nodes([False, True])]
    for classes in (*clear, data.select_classes(10, 350), data.one_vs_rest(350)):
        assert linear(classes, loss).labels.tolist() == [-1, 1]


def test_a_loss_of_the_margin_takes_two_numbers_as_classes():
    with pytest.warns(UserWarning, match="10 and 350 .* two classes.*regression=True"):
        problem = linear(single_nodes([10, 350]), lambda f, y: jnp.exp(-y * f))
    assert problem.labels.tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda data: linear(data[:2]), "graph has the label no,"),
        (lambda data: linear(data).replace(data=data[2]), "graph has the label yes,"),
        (lambda data: linear(data, counts=[0, 0, 2]), "positive count has the label yes,"),
        (lambda data: linear(data).replace(counts=[1, 1, 0]), "positive count has the label no,"),
        (lambda data: linear(data.with_labels([1, 1, 1]), "logistic"), "the label 1,"),
        (lambda data: linear(data.with_labels([5, 5, 5])), "the label 5,"),
    ],
)
def test_training_on_one_class_warns_once(build, message):
    with pytest.warns(UserWarning, match=message) as caught:
        build(single_nodes(["no", "no", "yes"])).replace(alpha=2.0).replace(loss=absolute)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_test_sets_and_resamples_of_one_class_do_not_warn():
    data = single_nodes([-1, -1, 1])
    problem = linear(data)
    assert problem.risk(problem.cloud({"weights": np.zeros((1, 1))}), data[:2]) == 0.5

    class OneClass:
        def sample(self, key, n):
            return data[[0] * n]

    options = {"n": 2, "num_replicates": 2, "key": jax.random.key(0), "progress": False}
    gap = mf.gap.expected_holdout(problem, ridge.Ridge(), OneClass(), **options)
    assert gap.value == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("labels", "message"), [([0, 0], "every graph has the class 0"), (None, "have no label")]
)
def test_the_logistic_loss_names_what_the_labels_lack(labels, message):
    data = mf.GraphDataset.from_arrays(edges=[[], []], features=[[1], [2]], labels=labels)
    with pytest.raises(ValueError, match=message):
        mf.Problem(data, mf.GCN(), 1.0)
