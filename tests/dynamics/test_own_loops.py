"""The callback of a run, and what an integrator needs to weigh or resample its particles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mfgnn as mf

KEY = jax.random.key(0)
PROBLEM = mf.Problem(mf.CorePeriphery().sample(KEY, 16), mf.GCN(), 10.0)


def simulate(**options):
    return mf.simulate(PROBLEM, key=KEY, num_particles=64, progress=False, **options)


@pytest.mark.parametrize("last", [0, 10, 30, 700])
def test_a_run_that_is_stopped_is_the_run_of_that_length_and_resumes(last, tmp_path):
    seen, options = [], {"num_steps": 800, "checkpoint": tmp_path / "run.npz"}
    stopped = simulate(callback=lambda info: seen.append(info) or info.step == last, **options)
    assert [info.step for info in seen] == stopped.history.step.tolist()
    assert [info.risk for info in seen] == stopped.history.risk.tolist()
    np.testing.assert_array_equal(seen[-1].cloud.params, stopped.measure.params)
    assert stopped.num_steps == last and ("callback" in stopped.message) == (last < 700)
    if last:
        short = simulate(num_steps=last)
        assert (stopped.status, stopped.error) == (short.status, short.error)
    resumed, whole = simulate(**options), simulate(num_steps=800)
    np.testing.assert_array_equal(resumed.averaged.params, whole.averaged.params)


def test_only_a_boolean_stops_a_run():
    assert simulate(num_steps=20, callback=lambda info: [info]).num_steps == 20
    assert simulate(num_steps=20, callback=lambda info: info.risk).num_steps == 20
    assert simulate(num_steps=20, callback=lambda info: info.risk > 0).num_steps == 0
    with pytest.raises(ValueError, match="callback must be a function"):
        simulate(callback=3)


def test_the_potential_is_the_derivative_in_the_masses_and_masses_act_as_copies():
    target, params = PROBLEM.target, PROBLEM.initial_params(KEY, 3)
    masses, copies = jnp.array([0.5, 0.25, 0.25]), params[np.array([0, 1, 2, 0])]
    outputs = jax.vmap(PROBLEM.model.apply, (0, None))(params, PROBLEM.data.graphs)
    expected = jax.grad(lambda masses: target.risk(masses @ outputs))(masses)
    np.testing.assert_allclose(target.potential(params, masses), expected, atol=1e-6)
    np.testing.assert_allclose(target.potential(copies)[:3], expected, atol=1e-6)
    np.testing.assert_allclose(target.force(params, masses), target.force(copies)[:3], atol=1e-5)


def test_resampling_is_unbiased_and_leaves_survivors_in_place():
    masses = np.random.default_rng(0).gamma(1, size=12).astype(np.float32)
    parents = jax.jit(jax.vmap(mf.resample, (0, None)))(jax.random.split(KEY, 4000), masses)
    children = np.array([np.bincount(row, minlength=12) for row in np.asarray(parents)])
    shares = 12 * masses / masses.sum()
    assert np.abs(children - shares).max() < 1
    np.testing.assert_allclose(children.mean(axis=0), shares, atol=4 * 0.5 / 4000**0.5)
    np.testing.assert_array_equal(parents == np.arange(12), children > 0)
