"""Both solvers, the linear response and the dynamics on several outputs and on nodes."""

import functools

import jax
import numpy as np
import optax
import pytest
import scipy.sparse

import mfgnn as mf
from mfgnn.measure import subspace
from tests.gibbs.test_particles import rms, scaled_problem
from tests.tasks.grid import Grid, random_graphs, random_nodes

KEY = jax.random.key(0)
LINEAR = mf.GCN(bias=True, intercept=0.5, output_bound=None)
TARGETS = np.random.default_rng(0).standard_normal((24, 2)) / 2 + random_nodes(0).graphs.nodes
TARGETS[[1, 2, 3, 3], [0, 1, 0, 1]] = np.nan
PROBLEMS = {
    "classes of graphs": mf.Problem(random_graphs(0), LINEAR, 10.0),
    "classes of nodes": mf.Problem(random_nodes(0), mf.GCN(hops=(0, 2), output_scale=2), 10.0),
    "two classes of nodes": mf.Problem(random_nodes(0, num_classes=2), LINEAR, 10.0),
    "missing targets": mf.Problem(random_nodes(0, labels=TARGETS), LINEAR, 5.0, loss="squared"),
}


@functools.cache
def solve(name, method="quadrature"):
    return mf.solve_gibbs(PROBLEMS[name], method=method, key=KEY, progress=False)


@functools.cache
def truth(name):
    return Grid(PROBLEMS[name], 81).fit()


@pytest.mark.parametrize("method", ["quadrature", "particles"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_the_solvers_agree_with_a_grid(name, method):
    found, exact = solve(name, method), truth(name)
    allowed = 3 * found.error + 1e-6
    assert found.converged and rms(exact.predictions) > 10 * allowed
    assert np.abs(found.predictions - exact.predictions).max() <= allowed
    assert abs(found.objective - exact.objective) <= allowed
    assert abs(found.kl - exact.kl) <= 3 * found.kl_error + 1e-5
    np.testing.assert_allclose(PROBLEMS[name].predict(found.measure), found.predictions, atol=1e-4)


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_linear_response_agrees_with_refits(name):
    shifts, terms = Grid(PROBLEMS[name], 31).leave_one_out()
    found = mf.gap.linear_response(PROBLEMS[name], solve(name).measure)
    assert found.value == pytest.approx(terms.mean(), rel=0.05)
    assert rms(found.shifts - shifts) < 0.05 * rms(shifts)


def test_two_classes_under_the_softmax_are_logistic_at_root_two_times_the_scale():
    problem = PROBLEMS["two classes of nodes"]
    model = mf.GCN(bias=True, intercept=0.5, output_bound=None, output_scale=0.5**0.5)
    both = mf.solve_gibbs(problem.replace(model=model, loss="softmax"), progress=False)
    one = solve("two classes of nodes")
    np.testing.assert_allclose(both.predictions @ [-1, 1], one.predictions, atol=3e-4)
    assert both.kl == pytest.approx(one.kl, abs=1e-3)
    expected = one.measure.predict_proba(problem.data)
    np.testing.assert_allclose(both.measure.predict_proba(problem.data), expected, atol=1e-4)


def test_the_quadrature_hands_over_where_the_output_weights_differ_in_their_priors():
    prior = mf.Gaussian(np.array([1, 1, 1, 1, 1 + 1e-6]))
    problem = PROBLEMS["classes of graphs"].replace(prior=prior)
    with pytest.raises(ValueError, match="one prior for all entries of the output weight"):
        mf.solve_gibbs(problem, method="quadrature", progress=False)
    found = mf.solve_gibbs(problem, tolerance=0.05, progress=False)
    assert found.method == "particles" and found.converged
    assert (
        np.abs(found.predictions - truth("classes of graphs").predictions).max() < found.error * 3
    )


def test_unlabelled_nodes_count_for_nothing():
    data = random_nodes(0)
    partly = data.with_labels(np.where(np.arange(24) % 3, data.raw_labels, None))
    problems = mf.Problem(partly, LINEAR, 10.0), mf.Problem(data, LINEAR, 10.0)
    found = mf.solve_gibbs(problems[0], progress=False).measure
    exact = Grid(problems[1]).fit(1.0 * (np.arange(24) % 3 > 0))
    np.testing.assert_allclose(found.predict(partly), exact.predictions, atol=1e-3)
    assert problems[0].risk(found, partly) == pytest.approx(exact.weights @ exact.losses, abs=1e-4)


@pytest.mark.parametrize("method", ["quadrature", "particles"])
def test_a_solution_of_several_outputs_is_saved_and_sampled(method, tmp_path):
    problem, found = PROBLEMS["classes of graphs"], solve("classes of graphs", method)
    mf.save(tmp_path / "model.npz", found)
    restored, others = mf.restore(tmp_path / "model.npz"), random_graphs(1)
    np.testing.assert_array_equal(restored.predictions, found.predictions)
    np.testing.assert_allclose(restored.measure.predict(others), found.measure.predict(others))
    draws = problem.predict(problem.cloud(restored.measure.sample(KEY, 4096)))
    errors = np.sqrt(np.asarray(found.measure.covariance(problem.data).diagonal()) / 4096)
    assert np.all(np.abs(draws - found.predictions).ravel() < 5 * errors)


@pytest.mark.slow
def test_few_nodes_of_many_features_are_solved_in_their_span(monkeypatch, tmp_path):
    features = scipy.sparse.random_array((24, 80), density=0.2, rng=np.random.default_rng(0))
    data = random_nodes(0, features=features.tocsr())
    problem = mf.Problem(data[:12], mf.GCN(output_bound=None, output_scale=20), 0.1)
    options = {"method": "particles", "tolerance": 0.02, "progress": False}
    reduced = mf.solve_gibbs(problem, **options)
    monkeypatch.setattr(subspace, "_MIN_DIMENSION", 100)
    whole = mf.solve_gibbs(problem, **options)
    for name, solution in (("reduced", reduced), ("whole", whole)):
        mf.save(tmp_path / f"{name}.npz", solution)
    sizes = [(tmp_path / f"{name}.npz").stat().st_size for name in ("reduced", "whole")]
    assert sizes[0] / reduced.num_points < sizes[1] / whole.num_points / 3

    measure, allowed = mf.restore(tmp_path / "reduced.npz").measure, 3 * whole.error
    expected = whole.measure.predict(data)
    assert rms(expected[12:]) > allowed > np.abs(measure.predict(data) - expected).max()
    found, expected = (x.covariance(data).todense() for x in (measure, whole.measure))
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)
    assert measure.sample(KEY, 1024)[:, :80].var(axis=0).min() > 0.8


def test_the_dynamics_reach_the_measure_of_several_classes():
    name = "classes of nodes"
    run = mf.simulate(PROBLEMS[name], key=KEY, num_particles=512, tolerance=0.01, progress=False)
    assert run.converged
    assert rms(PROBLEMS[name].predict(run.averaged) - truth(name).predictions) < 3 * run.error


def test_the_time_average_keeps_to_its_bytes():
    problem, options = PROBLEMS["classes of nodes"], {"num_particles": 512, "num_steps": 400}
    run = mf.simulate(problem, key=KEY, max_averaged_bytes=10**5, progress=False, **options)
    assert 10**5 / 3 < run.averaged.params.nbytes <= 10**5


def test_the_exact_learner_is_vmapped_over_counts():
    problem, counts = PROBLEMS["classes of graphs"], 1 - np.eye(2, 24)
    learner = mf.Exact().tune(problem, KEY)
    fit = jax.vmap(lambda each: problem.predict(learner.fit(problem.replace(counts=each), KEY)[0]))
    expected = [Grid(problem).fit(each).predictions for each in counts]
    np.testing.assert_allclose(jax.jit(fit)(counts), expected, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [mf.Exact(), mf.Particles(), mf.Langevin(num_particles=256)],
    ids=lambda learner: type(learner).__name__,
)
def test_the_estimators_agree_on_a_population_of_nodes(learner):
    problem = PROBLEMS["classes of nodes"]
    grid, generator = Grid(problem, 21), np.random.default_rng(0)
    gaps = [grid.exchange(generator, 20) for _ in range(200)]
    expected = mf.Estimate.from_terms(gaps)
    options = {"n": 20, "num_replicates": 32, "key": KEY, "progress": False}
    for estimator in (mf.gap.replace_one, mf.gap.expected_linear_response):
        found = estimator(problem, learner, problem.data, **options)
        assert abs(found.value - expected.value) < 4 * np.hypot(found.stderr, expected.stderr)
        assert found.value > 4 * found.stderr


def test_minibatch_sgd_learns_several_classes_of_nodes():
    data = mf.ContextualSBM(90, num_classes=3, num_features=2, signal=3).generate(KEY)
    problem = mf.Problem(data[:60], mf.GCN(hops=(0, 1), output_scale=5), 1e3)
    learner = mf.SGD(optax.adam(0.05), num_particles=32, batch_size=20, num_epochs=20)
    assert problem.accuracy(learner.tune(problem, KEY).fit(problem, KEY).measure, data[60:]) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("method", ["quadrature", "particles"])
@pytest.mark.parametrize("index", [3, 4], ids=["six classes", "nodes"])
def test_matches_the_outside_reference(index, method, reference, data_folder):
    case = reference("gibbs_scaled.json")[index]
    problem = scaled_problem(case, mf.load(data_folder / case["data"])[:: case["every"]])
    tolerance = 0.01 if method == "quadrature" else 0.02
    found = mf.solve_gibbs(problem, method=method, key=KEY, tolerance=tolerance, progress=False)
    assert found.converged and rms(found.predictions - case["predictions"]) <= 0.02
    assert found.objective == pytest.approx(case["objective"], abs=2e-3)
    gap = mf.gap.linear_response(problem, found.measure)
    assert gap.value == pytest.approx(case["linear_response_gap"], rel=0.05)
    kl = case["kl"]
    if index == 3:
        # This reference is not the minimiser, and its KL is 7% low. A grid has a lower objective.
        exact = Grid(problem, 25).fit()
        assert exact.objective < case["objective"] - 2e-4
        kl = exact.kl
    assert found.kl == pytest.approx(kl, abs=0.02 + 0.05 * kl)
