"""The lazy limit: its kernel, its solution, its error, and what its measure feeds."""

import dataclasses
import warnings

import jax
import numpy as np
import pytest
import scipy.special
from sklearn.kernel_ridge import KernelRidge
from verdicts import paths, rms

import mfgnn as mf
from mfgnn.embedding import kernel, kernel_factor
from mfgnn.embedding.embed import host_factors
from mfgnn.solvers import solve
from tests.gibbs.test_particles import scaled_problem

KEY = jax.random.key(0)
COINS, OTHERS = (paths(np.random.default_rng(seed), 1.0, 2) for seed in (1, 2))
ACTIVATIONS = {
    "tanh": np.tanh,
    "sigmoid": scipy.special.expit,
    "relu": lambda x: x.clip(0),
    "linear": lambda x: x,
    "erf": scipy.special.erf,
}


def lazy(problem, **options):
    return mf.solve_gibbs(problem, method="lazy", progress=False, **options)


def problem_at(scale, stiffness=30.0, data=COINS, **options):
    arguments = {name: options.pop(name) for name in ("loss", "prior", "counts") if name in options}
    model = mf.GCN(**{"output_bound": None, "intercept": 0.5} | options, output_scale=scale)
    return mf.Problem(data, model, stiffness / scale**2, **arguments)


def grid_kernel(model, rows, columns, std=(1.0, 1.0)):
    """E H·H' by a trapezoid rule in two dimensions."""
    axis = np.linspace(-6, 6, 301)
    points = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    weights = scipy.special.softmax(-np.square(points).sum(axis=1) / 2)

    def features(data):
        nodes = ACTIVATIONS[model.activation](model.node_embeddings(data.graphs) @ (points * std).T)
        return model.output_scale * (nodes.reshape(len(data), 4, -1).mean(axis=1) + model.intercept)

    return features(rows) * weights @ features(columns).T


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_kernel_is_the_integral(activation, on_device, monkeypatch):
    monkeypatch.setattr(kernel, "_TILE", 20)
    monkeypatch.setattr(kernel, "_MAX_ON_HOST", 0 if on_device else np.inf)
    model = mf.GCN(activation=activation, intercept=0.5, input_scale=2.0, output_scale=3.0)
    rows, columns = (host_factors(model, data) for data in (COINS, OTHERS))
    rows, columns = (dataclasses.replace(x, types=np.float64(x.types)) for x in (rows, columns))
    for other, data in (None, COINS), (columns, OTHERS):
        means = np.outer(kernel.feature_means(rows), kernel.feature_means(other or rows))
        found = kernel.feature_covariance(rows, other) + means
        np.testing.assert_allclose(found, grid_kernel(model, COINS, data), atol=3e-3)


def test_a_stiff_fit_predicts_many_examples_as_it_does_few(monkeypatch):
    nodes = mf.ContextualSBM(300, num_features=2).generate(KEY)
    problem = problem_at(1e5, 1e7, nodes[:200], activation="erf", bias=True, loss="squared")
    with warnings.catch_warnings(action="ignore"):
        measure = lazy(problem).measure
    expected = measure.predict(nodes)
    monkeypatch.setattr(kernel, "_MAX_ON_HOST", 0)
    np.testing.assert_allclose(measure.predict(nodes), expected, atol=1e-6)
    monkeypatch.setattr(kernel, "_MAX_ROUNDING", np.inf)
    assert np.abs(measure.predict(nodes) - expected).max() > 0.01


def test_the_arcsine_of_the_device_is_exact_in_float32():
    values = np.float32([*np.linspace(-1, 1, 20_001), *np.geomspace(1e-20, 1, 100)])
    found = jax.jit(kernel._arcsine)(values)
    np.testing.assert_allclose(found, np.arcsin(np.float64(values)), rtol=3e-7)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_squared_loss_gives_kernel_ridge_regression(activation):
    counts, std = np.arange(12) % 3, (0.5, 2.0)
    options = {"loss": "squared", "prior": mf.Gaussian([*std, 3.0]), "counts": counts}
    problem = problem_at(1e4, activation=activation, **options)
    found, model = lazy(problem), dataclasses.replace(problem.model, output_scale=3.0)
    penalty = counts.sum() / (30.0 * float(problem.loss.curvature(0.0, 1.0)))
    ridge = KernelRidge(alpha=penalty, kernel="precomputed")
    ridge.fit(grid_kernel(model, COINS, COINS, std), COINS.labels, sample_weight=counts)
    assert found.converged and found.method == "lazy"
    for data, predictions in (COINS, found.predictions), (OTHERS, found.measure.predict(OTHERS)):
        expected = ridge.predict(grid_kernel(model, data, COINS, std))
        np.testing.assert_allclose(predictions, expected, atol=2e-3)


@pytest.mark.parametrize("index", [0, 1, pytest.param(2, marks=pytest.mark.slow)])
def test_matches_the_outside_reference(index, reference, data_folder):
    case = reference("lazy.json")[index]
    case |= {"output_scale": 1e4, "alpha": case["stiffness"] / 1e8}
    problem = scaled_problem(case, mf.load(data_folder / case["data"]))
    found = lazy(problem)
    gap = mf.gap.linear_response(problem, found.measure)
    assert found.converged and rms(found.predictions - case["predictions"]) < 1e-3
    assert found.risk == pytest.approx(case["risk"], abs=1e-4)
    # The reference leaves out the term −(H·g)/n of the shifts, which is worth 2e-4 on MUTAG.
    margins = np.asarray(problem.labels) * found.predictions
    left_out = margins - gap.leverages / (1 - gap.leverages) / scipy.special.expit(margins)
    risk = np.logaddexp(0, -left_out).mean()
    assert risk == pytest.approx(case["leave_one_out_risk"], abs=1e-4)
    assert gap.risk == pytest.approx(risk, abs=0.1 / len(margins))
    assert gap.leverages.sum() == pytest.approx(case["effective_parameters"], rel=2e-3)


TASKS = {
    "two classes": {},
    "a bounded weight": {"output_bound": 1.0, "activation": "sigmoid"},
    "three classes": {"data": COINS.with_labels(list("abc") * 4)},
    "two targets": {
        "data": COINS.with_labels(np.random.default_rng(0).normal(size=(12, 2))),
        "loss": "squared",
    },
}


@pytest.mark.filterwarnings("ignore::mfgnn.ConvergenceWarning")
@pytest.mark.parametrize("task", TASKS)
def test_the_error_covers_the_distance_from_the_gibbs_measure(task):
    for scale, is_lazy in (1.0, False), (300.0, True):
        problem = problem_at(scale, 100.0, **TASKS[task])
        found = lazy(problem)
        exact = mf.solve_gibbs(problem, method="quadrature", tolerance=1e-4, progress=False)
        assert exact.converged and found.converged == is_lazy
        assert abs(found.predictions - exact.predictions).max() <= found.error
        assert abs(found.objective - exact.objective) <= found.error
        assert abs(found.kl - exact.kl) <= found.kl_error


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::mfgnn.ConvergenceWarning")
def test_the_error_covers_the_true_one_on_random_problems():
    num_converged = 0
    for seed in range(100, 160):
        generator = np.random.default_rng(seed)
        scale, stiffness, size = 10 ** generator.uniform([0.5, 0, -1], [4, 5, 0.7])
        choices = {"activation": list(ACTIVATIONS), "output_bound": [None, 1.0]}
        choices |= {"readout": ["sum", "mean"], "loss": ["logistic", "squared"]}
        options = {name: each[generator.integers(len(each))] for name, each in choices.items()}
        problem = problem_at(scale, stiffness, paths(generator, size, 2), **options)
        if (found := lazy(problem)).converged:
            exact = mf.solve_gibbs(problem, max_points=2**16, progress=False)
            assert abs(found.predictions - exact.predictions).max() < found.error + exact.error
            assert abs(found.kl - exact.kl) < 2 * (found.kl_error + exact.kl_error)
            num_converged += 1
    assert num_converged >= 40


def test_a_small_output_scale_is_refused_with_advice():
    with pytest.warns(mf.ConvergenceWarning, match="Raise output_scale"):
        found = lazy(problem_at(1.0))
    assert not found.converged and not found.measure.converged


def test_a_low_rank_reports_its_error(monkeypatch):
    data = mf.CorePeriphery(num_nodes=6, num_features=3).sample(KEY, 300)
    exact = lazy(problem_at(1e4, 1e4, data))
    monkeypatch.setattr(kernel_factor, "MAX_EXACT_EXAMPLES", 100)
    monkeypatch.setattr(kernel_factor, "_MAX_ENTRIES", 0)
    monkeypatch.setattr(kernel_factor, "_MIN_RANK", 12)
    problem = problem_at(1e4, 1e4, data[:])
    with pytest.warns(mf.ConvergenceWarning, match="not precise enough"):
        rough = lazy(problem)
    assert exact.error < abs(rough.predictions - exact.predictions).max() < rough.error
    np.testing.assert_allclose(rough.measure.predict(data), rough.predictions, atol=1e-6)
    assert "low rank" in str(mf.bounds.leave_one_out(problem, rough.measure, progress=False))


def test_auto_takes_the_lazy_limit_only_where_it_meets_the_tolerance(monkeypatch):
    data = mf.CorePeriphery(num_nodes=6, num_features=8).sample(KEY, 24)
    problem = problem_at(1e4, 1e7, data, loss="squared")
    assert mf.solve_gibbs(problem, progress=False).method == "lazy"
    monkeypatch.setattr(solve, "suits_quadrature", lambda *_: False)
    assert mf.solve_gibbs(problem_at(1.0), progress=False).method == "particles"


@pytest.mark.parametrize("task", ["two classes", "three classes"])
def test_the_measure_agrees_with_that_of_the_quadrature(task, tmp_path):
    problem = problem_at(100.0, **TASKS[task])
    mf.save(tmp_path / "lazy.npz", lazy(problem))
    found = mf.restore(tmp_path / "lazy.npz").measure
    exact, colder = (
        mf.solve_gibbs(problem.replace(alpha=factor * problem.alpha), progress=False).measure
        for factor in (1, 4)
    )
    expected = exact.predict(OTHERS)
    np.testing.assert_allclose(found.predict(OTHERS), expected, atol=2e-3)
    traced = jax.jit(lambda measure: measure.predict(OTHERS))(found)
    np.testing.assert_allclose(traced, expected, atol=2e-3)
    covariance = exact.covariance(OTHERS).todense()
    np.testing.assert_allclose(found.covariance(OTHERS).todense(), covariance, atol=10)
    np.testing.assert_allclose(found.covariance(OTHERS).diagonal(), np.diag(covariance), rtol=3e-3)
    traced = jax.jit(lambda measure: measure.covariance(OTHERS).diagonal())(found)
    np.testing.assert_allclose(traced, np.diag(covariance), rtol=0.1)
    params = np.asarray(found.sample(KEY, 200_000))
    np.testing.assert_allclose(
        found.log_density(params[:9]), exact.log_density(params[:9]), atol=1e-3
    )
    assert found.kl_to_prior == pytest.approx(exact.kl_to_prior, rel=0.01)
    assert found.kl(colder) == pytest.approx(exact.kl(colder), rel=0.06)
    assert colder.symmetrised_kl(found) == pytest.approx(exact.symmetrised_kl(colder), rel=0.06)


def test_its_draws_predict_as_it_does():
    problem = problem_at(5.0)
    found = lazy(problem, tolerance=1.0)
    cloud = problem.cloud(found.measure.sample(KEY, 400_000))
    assert rms(problem.predict(cloud) - found.predictions) < 0.02 < rms(found.predictions) / 10


@pytest.mark.parametrize(
    "task",
    [
        "two classes",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("three classes", "two targets")),
    ],
)
def test_the_leave_one_out_bound_holds_against_refits(task):
    problem, n = problem_at(1e4, 100.0, **TASKS[task]), len(COINS)
    found = lazy(problem)
    bound = mf.bounds.leave_one_out(problem, found.measure, progress=False)
    rises = []
    for index in range(n):
        refit = lazy(
            problem.replace(counts=np.arange(n) != index, alpha=problem.alpha * (n - 1) / n)
        )
        before, after = (problem.loss(x.predictions, problem.labels)[index] for x in (found, refit))
        rises.append(after - before)
    assert bound.status == "proved" and bound.integration_error == 0
    assert np.all(rises <= bound.terms + 1e-6) and bound.value < 2 * np.mean(rises)


@pytest.mark.slow
def test_the_dynamics_starts_from_it_and_is_judged_by_it():
    problem = problem_at(300.0)
    found = lazy(problem)
    run = mf.simulate(problem, init=found, key=KEY, progress=False)
    assert run.converged and rms(problem.predict(run.averaged) - found.predictions) < 0.01
    assert mf.diagnostics.diagnose(problem, run.measure, found, key=KEY).verdict == "at equilibrium"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prior": mf.Uniform()}, "a Gaussian prior"),
        ({"activation": jax.nn.gelu}, "built-in activ"),
    ],
)
def test_a_kernel_without_a_closed_form_is_refused(options, cause):
    with pytest.raises(ValueError, match=f"The lazy limit needs .*{cause}"):
        lazy(problem_at(100.0, **options))


def test_a_limit_on_work_stops_it():
    with pytest.warns(mf.ConvergenceWarning, match="max_work"):
        found = lazy(problem_at(100.0, data=COINS[:]), max_work=10)
    assert found.status == "unfinished" and not found.measure.predict(OTHERS).any()


@pytest.mark.parametrize("intercept", [0.0, 1.0])
def test_features_of_zero_leave_the_intercept(intercept):
    data = paths(np.random.default_rng(0), 0.0, 1).with_labels([1, 1, 1, -1] * 3)
    found = lazy(problem_at(1e5, 1e5, data, intercept=intercept))
    np.testing.assert_allclose(found.predictions, intercept * np.log(3), atol=1e-3)
    np.testing.assert_allclose(found.measure.predict(data), found.predictions, atol=1e-9)
