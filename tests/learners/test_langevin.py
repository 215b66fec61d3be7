import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mfgnn as mf
from tests import own_parts


def test_tuned_fits_vmap_over_alpha_reach_the_ridge_solution_and_flag_an_unstable_step(small):
    problem = mf.Problem(small, own_parts.LINEAR, 50.0, loss="squared")
    learner = mf.Langevin(num_particles=32).tune(problem, jax.random.key(0))

    def fit(learner, alpha):
        return learner.fit(learner.prepare(problem).replace(alpha=alpha), jax.random.key(1))

    fits = jax.jit(jax.vmap(fit, (None, 0)))(learner, jnp.array([50.0, 20.0, 5000.0]))
    assert list(fits.converged) == [True, True, False]
    features = np.float64(small.graphs.nodes).reshape(12, -1, 3).mean(axis=1)
    for alpha, weights in zip((50, 20), fits.measure.params["weights"], strict=False):
        precision = np.eye(3) + alpha * features.T @ features / 12
        expected = np.linalg.solve(precision, features.T @ small.labels * alpha / 12)
        means = weights.reshape(64, 32, 3).mean(axis=1)
        assert np.all(np.abs(means.mean(axis=0) - expected) < 4 * means.std(axis=0) / 8)


@pytest.mark.slow
def test_a_short_fit_returns_its_last_cloud_on_request_and_is_not_converged(small):
    problem = mf.Problem(small, mf.GCN(), 100.0)
    learner = mf.Langevin(num_particles=8, num_steps=97, step_size=0.01, average=False)
    fit = jax.jit(mf.Langevin.fit)(learner, problem, jax.random.key(0))
    assert type(fit.measure) is mf.ParticleCloud and fit.measure.num_particles == 8
    assert not fit.converged
    assert learner.fit(problem, jax.random.key(0)).measure.status == "not stationary"
    with pytest.raises(ValueError, match="Call tune first"):
        mf.Langevin().fit(problem, jax.random.key(0))


def test_a_skeleton_serves_only_the_problem_that_it_was_fitted_to():
    data = mf.load("learnable")
    problem = mf.Problem(data[:40], mf.GCN(), 10.0)
    learner = mf.Langevin(num_particles=64, num_steps=96, skeleton_tolerance=1e-2)
    learner = learner.tune(problem, jax.random.key(0))
    same = mf.Problem(data[:40], mf.GCN(), 20.0, counts=np.arange(40))
    assert learner.prepare(same).embedding.cost < same.embedding.cost
    for other in (
        problem.replace(data=data[40:80]),
        problem.replace(model=mf.GCN(filter="rw")),
        problem.replace(prior=mf.Gaussian(10.0)),
    ):
        assert learner.prepare(other).embedding is other.embedding


def test_a_fit_whose_width_is_too_small_is_not_converged(small):
    model = mf.GCN(output_bound=None, intercept=1.0, output_scale=30.0)
    problem, key = mf.Problem(small, model, 0.001), jax.random.key(0)
    learner = mf.Langevin(num_particles=16, integrator=mf.BAOAB())
    with pytest.warns(mf.ConvergenceWarning, match="width is too small"):
        learner = learner.tune(problem, key)
    fit = learner.fit(problem, key)
    assert not fit.converged and fit.measure.status == "imprecise"
