"""Model selection, and the estimators."""

import pickle

import jax
import numpy as np
import pytest
import tyro
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score

import mfgnn as mf
from mfgnn.cli.commands import Gibbs
from mfgnn.selection.result import candidates_of

KEY = jax.random.key(0)
FIXED = {"hops": (0, 1), "filter": "sum", "readout": "sum", "input_scale": 0.5}


def chains(seed, size):
    """Paths of six nodes of two kinds. The target counts the edges between equal kinds."""
    kinds = np.random.default_rng(seed).integers(2, size=(size, 6))
    edges = np.column_stack([np.arange(5), np.arange(1, 6)])
    equal = (kinds[:, 1:] == kinds[:, :-1]).sum(axis=1)
    names = np.where(equal > 2, "smooth", "rough")
    return mf.GraphDataset.from_arrays(edges=[edges] * size, node_labels=kinds, labels=names), equal


TRAIN, TEST = chains(0, 80), chains(1, 200)


def select(data, **options):
    return mf.select_model(data, key=KEY, progress=False, **options)


def test_a_lazy_fit_that_misses_its_tolerance_says_so_in_its_response():
    assert select(TRAIN[0], **FIXED).response.unconverged == 0
    with pytest.warns(mf.ConvergenceWarning):
        chosen = select(TRAIN[0], tolerance=1e-12, **FIXED)
    assert (chosen.solution.method, chosen.response.unconverged) == ("lazy", 1)


def test_a_trained_cloud_wins_where_one_direction_of_many_matters(tmp_path):
    data = mf.XORMixture(num_features=32).sample(KEY, 1240)
    train, test = data[:240], data[240:]
    chosen, lazy = select(train), select(train, output_scale=1e4)
    assert (chosen.regime, lazy.regime) == ("feature learning", "lazy")
    risks = [float(each.problem.risk(each.measure, test)) for each in (chosen, lazy)]
    assert risks[0] < risks[1] - 0.05
    # The linear response alone would promise a risk that is a quarter too low.
    assert chosen.response.risk > risks[0] - 0.05
    covered = chosen.predict_set(test)[np.arange(1000), (test.labels > 0).astype(int)]
    assert 0.86 < covered.mean() < 0.97
    assert mf.bounds.leave_one_out(chosen.problem, chosen.measure).status == "not applicable"
    assert mf.bounds.rademacher_kl(chosen.problem, chosen.measure).status != "proved"
    mf.save(tmp_path / "model.npz", chosen)
    restored = mf.restore(tmp_path / "model.npz")
    assert (restored.regime, restored.status) == (chosen.regime, chosen.measure.status)
    np.testing.assert_array_equal(restored.predict_set(test), chosen.predict_set(test))
    indices, shifts = chosen.influential_examples(test[:2], 3)
    assert indices.shape == shifts.shape == (2, 3) and np.all(np.diff(np.abs(shifts)) <= 0)


def test_a_cloud_does_not_win_on_a_linear_task():
    features = np.random.default_rng(0).standard_normal((120, 1, 3))
    targets = features.sum(axis=(1, 2)) + np.random.default_rng(1).normal(0, 0.5, 120)
    chosen = select(
        mf.GraphDataset.from_arrays(edges=[[]] * 120, features=features, labels=targets)
    )
    assert chosen.regime == "lazy" and "dynamics" in {x.method for x in candidates_of(chosen)}


def test_a_fingerprint_is_chosen_where_only_the_bond_types_differ():
    data = mf.GraphDataset.from_arrays(
        edges=[[(0, 1), (1, 2)]] * 40,
        node_labels=[[0, 1, 0]] * 40,
        edge_features=[np.eye(2)[[0, index % 2]] for index in range(40)],
        labels=np.arange(40) % 2,
    )
    chosen = select(data)
    assert chosen.response.accuracy == 1 and select(data, fingerprint=None).response.risk > 0.69
    assert tyro.cli(Gibbs, args=chosen.flags.split()).problem(data).model == chosen.problem.model


@pytest.mark.parametrize("options", [{"activation": jax.numpy.sin}, {"prior": mf.Uniform(-1, 1)}])
def test_a_kernel_without_a_closed_form_is_solved_by_particles(options):
    flipped = np.random.default_rng(0).random(80) < 0.15
    chosen = select(TRAIN[0].with_labels((TRAIN[1] > 2) ^ flipped), **FIXED, **options)
    assert chosen.solution.converged and (chosen.solution.method, chosen.regime) == (
        "particles",
        "lazy",
    )
    assert np.mean(chosen.measure.predict_classes(TEST[0]) == (TEST[1] > 2)) > 0.85


def test_graphs_without_features_get_degree_bins():
    generator = np.random.default_rng(0)
    edges = [[(0, 1), (1, 2), (2, 3), (generator.integers(2, 4), 4)] for _ in range(40)]
    labels = [each[-1][0] for each in edges]
    with pytest.warns(UserWarning, match="no node features"):
        data = mf.GraphDataset.from_arrays(edges=edges, labels=labels, num_nodes=[5] * 40)
    chosen = select(data, output_scale=300.0, **FIXED)
    assert chosen.problem.model.degree_bins == 4 and "--degree-bins 4" in chosen.flags
    assert chosen.response.accuracy == 1


def test_the_chosen_model_learns_what_the_default_cannot():
    chosen = select(TRAIN[0])
    assert chosen.solution.converged and chosen.problem.accuracy(chosen.measure, TEST[0]) > 0.95
    assert chosen.response.accuracy > 0.95 and len(chosen.table.rows) > 12
    assert np.mean(chosen.measure.predict_classes(TEST[0]) == TEST[0].raw_labels) > 0.95
    default = mf.Problem(TRAIN[0], mf.GCN(), 100.0)
    assert default.accuracy(mf.solve_gibbs(default, progress=False).measure, TEST[0]) < 0.7


def test_random_labels_give_a_model_that_claims_little():
    noise = TRAIN[0].with_labels(np.random.default_rng(0).integers(2, size=80))
    chosen = select(noise, **FIXED)
    assert chosen.response.risk > 0.62 and np.abs(chosen.solution.predictions).mean() < 0.6


@pytest.mark.parametrize(("unit", "mean"), [(1e-4, 0), (1e3, 2e4)])
def test_regression_does_not_depend_on_the_units(unit, mean):
    chosen = select(TRAIN[0].with_labels(mean + unit * TRAIN[1], regression=True), **FIXED)
    errors = (chosen.measure.predict(TEST[0]) - mean) / unit - TEST[1]
    assert chosen.solution.converged and np.sqrt(np.mean(errors**2)) < 0.05
    assert chosen.response.accuracy is None and "--loss squared" in chosen.flags


def test_the_screening_keeps_a_bias_scale_apart_from_the_input_scale():
    fixed = {"hops": (0, 1), "filter": "sum", "readout": "sum", "degree_bins": 0}
    data = TRAIN[0].with_labels(TRAIN[1], regression=True)
    chosen = select(data, bias_scale=3.0, alpha=1e-6, output_scale=1e4, **fixed)
    final, screened, *others = candidates_of(chosen)
    # For the squared loss both are exact, so they agree only if they have the same kernel.
    assert others and final.num_parameters == pytest.approx(screened.num_parameters, rel=1e-3)
    repeated = tyro.cli(Gibbs, args=chosen.flags.split()).problem(data).model
    assert repeated == chosen.problem.model and repeated.bias_scale == 3


@pytest.mark.parametrize("given", [{"alpha": 3.0}, {"alpha": 3.0, "output_scale": 20.0}])
def test_what_is_given_is_kept(given):
    chosen = select(TRAIN[0], network="mpgnn", bias=False, **FIXED, **given)
    model = chosen.problem.model
    assert isinstance(model, mf.MPGNN) and not model.bias and "--bias" not in chosen.flags
    kept = vars(model) | {"alpha": chosen.problem.alpha}
    assert all(kept[name] == value for name, value in (FIXED | given).items())


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (TRAIN[0][:3], {}, "4 or more"),
        (TRAIN[0], {"hop": 1}, "Unknown argument 'hop'"),
        (TRAIN[0], {"num_particles": 3}, "num_particles"),
        (TRAIN[0], {"network": mf.GCN()}, "class GCN"),
        (TRAIN[0], {"prior": mf.Uniform(0, 1)}, "centred"),
        (TRAIN[0], {"loss": lambda f, y: jax.numpy.tanh(-f * y)}, "convex"),
        (TRAIN[0].with_labels(TRAIN[1], regression=True), {"loss": "softmax"}, "needs classes"),
        (TRAIN[0], {"sample_weight": [1, 2]}, "needs 80 numbers"),
        (TRAIN[0], {"sample_weight": -np.ones(80)}, "not negative"),
        (TRAIN[0], {"sample_weight": np.arange(80) < 3}, "with a weight"),
        (TRAIN[0], {"class_weight": {"soft": 2}}, "names 'soft'"),
        (TRAIN[0], {"class_weight": "even"}, "a dict or"),
    ],
)
def test_bad_input_is_refused(data, options, cause):
    with pytest.raises(ValueError, match=cause):
        select(data, **options)


def test_the_classifier_works_in_a_grid_search():
    (data, _), model = TRAIN, mf.GibbsClassifier(**FIXED, output_scale=300.0)
    assert is_classifier(model) and clone(model).get_params() == model.get_params()
    with pytest.raises(NotFittedError):
        model.predict(data)
    search = GridSearchCV(model, {"alpha": [1e-8, 0.1]}, cv=2, scoring="neg_log_loss")
    best = search.fit(data, data.raw_labels).best_estimator_
    assert best.alpha == 0.1 and best.classes_.tolist() == ["rough", "smooth"]
    assert best.score(TEST[0]) == np.mean(best.predict(TEST[0]) == TEST[0].raw_labels) > 0.9
    assert best.predict_set(TEST[0]).shape == (200, 2)
    odds = np.log(np.divide(*best.predict_proba(TEST[0]).T[::-1]))
    np.testing.assert_allclose(odds, pickle.loads(pickle.dumps(best)).decision_function(TEST[0]))


def test_the_regressor_cross_validates_networkx_graphs():
    model = mf.GibbsRegressor(**FIXED, output_scale=300.0)
    scores = cross_val_score(model, TRAIN[0].to_networkx(), TRAIN[1], cv=2)
    assert is_regressor(model) and scores.min() > 0.99
    low, high = model.fit(TRAIN[0], TRAIN[1]).predict_interval(TEST[0])
    np.testing.assert_allclose((low + high) / 2, model.predict(TEST[0]))
