"""The linear response inside compiled code, its derivatives, and the gap along training."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mfgnn as mf
from tests.generalization import ridge
from tests.tasks.grid import random_graphs

KEY = jax.random.key(0)
DATA = mf.CorePeriphery(num_nodes=6, num_features=1).sample(KEY, 24)


def test_it_is_the_hosts_under_jit_and_vmap_and_knows_where_it_is_poor():
    problem = mf.Problem(DATA, mf.GCN(output_scale=3.0), 10.0, counts=np.arange(24) % 3)
    cloud, alphas = problem.cloud(problem.initial_params(KEY, 256)), np.float32([10, 1e6, np.nan])

    def at(alpha):
        return mf.gap.linear_response(problem.replace(alpha=alpha), cloud)

    found, expected = jax.jit(jax.vmap(at))(alphas), at(10.0)
    for name in ("value", "stderr", "risk", "accuracy", "shares", "predictions", "leverages"):
        np.testing.assert_allclose(getattr(found, name)[0], getattr(expected, name), 2e-3, 1e-6)
    with pytest.warns(UserWarning, match="poor approximation"):
        assert (expected.reliable, at(1e6).reliable) == (True, False)
    assert found.reliable.tolist() == [True, False, False]


def test_a_run_observes_it():
    problem = mf.Problem(DATA, mf.GCN(), 10.0)
    run = mf.simulate(
        problem,
        key=KEY,
        num_particles=64,
        num_steps=20,
        observe=lambda cloud: mf.gap.linear_response(problem, cloud).value,
        progress=False,
    )
    expected = mf.gap.linear_response(problem, run.measure).value
    assert run.history.observed[-1] == pytest.approx(expected, rel=2e-3)


THREE_CLASSES = pytest.param(random_graphs(0, 18), marks=pytest.mark.slow)


@pytest.mark.parametrize("data", [DATA, THREE_CLASSES])
def test_the_gradient_through_the_solver_is_that_of_finite_differences(data):
    model = mf.GCN(bias=True, bias_scale=0.5, intercept=0.3, output_scale=2.0)
    problem, counts = mf.Problem(data, model, 12.0), np.ones(len(data), np.float32)
    counts[1] = 0
    learner = mf.Exact().tune(problem, KEY)

    def gap(point):
        alpha, count, input_scale, output_scale = point
        changed = problem.replace(alpha=alpha, counts=jnp.asarray(counts).at[0].set(count))
        fit = learner.fit(changed, KEY, input_scale=input_scale, output_scale=output_scale)
        response = mf.gap.linear_response(changed, fit.measure)
        return response.value, response.unconverged

    point = np.float32([10.0, 2.0, 0.8, 1.5])
    with jax.enable_x64():
        compiled = jax.jit(jax.value_and_grad(gap, has_aux=True))
        (value, unconverged), gradient = compiled(point)
        steps = np.diag(point / 128)
        rises = [compiled(point + step)[0][0] - compiled(point - step)[0][0] for step in steps]
    np.testing.assert_allclose(gradient, np.array(rises) / (2 * steps.diagonal()), rtol=1e-3)

    counts[0], model = 2, dataclasses.replace(model, input_scale=0.8, output_scale=1.5)
    rebuilt = mf.Problem(data, model, 10.0, counts=counts)
    expected = mf.gap.linear_response(rebuilt, mf.solve_gibbs(rebuilt, progress=False).measure)
    assert not unconverged and value == pytest.approx(expected.value, rel=3e-3)


def descent(num_epochs):
    return mf.SGD(optax.sgd(0.5), num_particles=4, num_epochs=num_epochs)


@pytest.mark.parametrize("estimator", [mf.gap.k_fold, mf.gap.expected_holdout, mf.gap.replace_one])
def test_the_history_at_an_epoch_is_the_estimate_of_a_fit_that_ends_there(estimator):
    problem, options = ridge.ridge_problem(), {"key": KEY, "progress": False}
    if estimator is not mf.gap.k_fold:
        options |= {"source": problem.data, "n": 10, "num_replicates": 4}
    whole = estimator(problem, descent(6), history=True, **options)
    short = estimator(problem, descent(2), **options)
    assert short.history is None and whole.history.step.tolist() == list(range(7))
    np.testing.assert_allclose(whole.history.terms[:, 2], short.terms, atol=1e-6)
    assert whole.history.stderr[2] == pytest.approx(short.stderr, rel=1e-3)
    assert whole.history.value[-1] == pytest.approx(whole.value, abs=1e-6)
    assert np.all(np.diff(whole.history.risk) < 0)


def test_the_history_of_langevin_runs_from_the_start_to_the_last_cloud():
    problem = mf.Problem(DATA, mf.GCN(), 10.0)
    learner = mf.Langevin(num_particles=8, num_steps=3, step_size=1e-6, average=False)
    fit, (steps, clouds) = jax.jit(learner.fit_with_history)(problem, KEY)
    assert steps.tolist() == [0, 1, 2, 3] and clouds.num_replicas == 4
    np.testing.assert_array_equal(clouds[-1].params, fit.measure.params)
    assert 0 < np.abs(np.diff(clouds.params, axis=0)).max(axis=(1, 2)).min() < 1e-4


def test_a_learner_without_a_history_says_so():
    with pytest.raises(ValueError, match="Ridge has no history"):
        mf.gap.k_fold(ridge.ridge_problem(), ridge.Ridge(), key=KEY, history=True, progress=False)
