"""A wrong run is not called converged, and a converged one knows its error."""

import jax
import numpy as np
import pytest
import verdicts
from harness import Options
from verdicts import paths, rms

import mfgnn as mf

KEY = jax.random.key(0)


def simulate(problem, **options):
    return mf.simulate(problem, **{"key": KEY, "progress": False, **options})


@pytest.fixture(scope="module")
def coins():
    """Labels on which the Gibbs measure has several modes at a large α."""
    return paths(np.random.default_rng(1), 1.0, 2)


@pytest.fixture(scope="module")
def easy(coins):
    problem = mf.Problem(coins, mf.GCN(), 30.0)
    return problem, mf.solve_gibbs(problem, progress=False).predictions


@pytest.mark.parametrize(
    ("options", "alpha"),
    [
        ({}, 1e4),
        pytest.param({"readout": "sum"}, 1e3, marks=pytest.mark.slow),
        pytest.param({"output_bound": None}, 1e3, marks=pytest.mark.slow),
    ],
)
def test_a_trapped_run_says_so_soon(coins, options, alpha):
    problem = mf.Problem(coins, mf.GCN(**options), alpha)
    with pytest.warns(mf.ConvergenceWarning, match="Trapped after.*solve_gibbs"):
        run = simulate(problem)
    assert run.status == "trapped" and run.num_steps < 2000
    assert run.autocorrelation > 0.9 and run.error == np.inf
    exact = mf.solve_gibbs(problem, tolerance=1e-2, progress=False)
    assert exact.converged
    assert rms(problem.predict(run.averaged) - exact.predictions) > 0.03 * rms(exact.predictions)
    with pytest.warns(mf.ConvergenceWarning, match="Trapped after 3,000"):
        simulate(problem, num_steps=3000)


def test_a_mode_that_holds_no_particle_is_found():
    """All particles rush into one mode, and mix there. Another holds an eighth of the mass."""
    problem = verdicts.random_problem(31)[0]
    with pytest.warns(mf.ConvergenceWarning, match="a far higher mode"):
        run = simulate(problem, num_particles=256)
    assert run.status == "trapped" and run.autocorrelation < 0.2 and run.error == np.inf
    # The exact risk is 0.6154.
    assert problem.risk(run.averaged) > 0.618
    with pytest.warns(mf.ConvergenceWarning, match="as the pilot run did not"):
        learner = mf.Langevin(num_particles=256).tune(problem, KEY)
    assert not jax.jit(learner.fit)(problem, KEY).converged


@pytest.mark.filterwarnings("ignore::mfgnn.ConvergenceWarning")
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 13, 51))]
)
def test_a_narrow_cloud_that_misses_a_light_mode_does_not_understate_its_error(seed):
    """These problems have modes far out in the prior, which few particles reach or none."""
    problem, width = verdicts.scaled_problem(seed)
    exact = verdicts.solve_exactly(problem, 2**18)
    run = simulate(problem, num_particles=width, integrator=mf.TwoTimescale(), max_steps=20_000)
    assert exact.converged
    assert rms(problem.predict(run.averaged) - exact.predictions) < verdicts.ERRORS * run.error


@pytest.mark.slow
def test_a_mode_is_empty_although_every_particle_can_climb_to_one_like_it():
    """With this key, the noise of four particles leads all of them far out. The run is 0.4 off."""
    problem, width = verdicts.scaled_problem(105)
    key = jax.random.wrap_key_data(np.uint32([2536988449, 3722853911]))
    with pytest.warns(mf.ConvergenceWarning, match="a far higher mode"):
        simulate(problem, num_particles=width, integrator=mf.BAOAB(), key=key)


def test_a_narrow_cloud_runs_until_its_particles_could_have_changed_their_mode(coins):
    problem = mf.Problem(coins, mf.GCN(), 0.1)
    narrow, wide = (simulate(problem, num_particles=h, tolerance=1.0) for h in (2, 256))
    assert narrow.converged and wide.converged and narrow.num_steps > wide.num_steps


@pytest.mark.filterwarnings("ignore::mfgnn.ConvergenceWarning")
def test_a_start_inside_one_mode_does_not_converge(coins):
    problem = mf.Problem(coins, mf.GCN(), 1e4)
    particle = simulate(problem).measure.params[0]
    assert simulate(problem, init=problem.cloud(np.tile(particle, (1024, 1)))).status == "trapped"


@pytest.mark.parametrize("tolerance", [None, 10.0])
def test_a_width_that_is_too_small_for_the_output_scale_is_not_converged(coins, tolerance):
    def problem(scale):
        return mf.Problem(coins, mf.GCN(output_bound=None, output_scale=scale), 10 / scale**2)

    exact = mf.solve_gibbs(problem(100.0), tolerance=1e-2, progress=False).predictions
    with pytest.warns(mf.ConvergenceWarning, match="width is too small.*num_particles"):
        run = simulate(problem(100.0), num_particles=64, tolerance=tolerance, integrator=mf.BAOAB())
    assert run.status == "imprecise" and run.error == np.inf
    assert rms(problem(100.0).predict(run.averaged) - exact) > rms(exact) / 2
    assert simulate(problem(3.0), num_particles=64, tolerance=tolerance).converged


@pytest.mark.filterwarnings("ignore::mfgnn.ConvergenceWarning")
@pytest.mark.parametrize(("loss", "is_biased"), [(mf.Logistic(), True), (mf.Squared(), False)])
def test_a_fluctuation_below_the_labels_counts_where_it_biases(coins, loss, is_biased):
    model = mf.GCN(output_bound=None, output_scale=28.0)
    problem = mf.Problem(coins, model, 100 / 28**2, loss=loss)
    exact = mf.solve_gibbs(problem, tolerance=1e-2, progress=False).predictions
    run = simulate(problem, num_particles=64, num_steps=60_000, integrator=mf.BAOAB())
    assert (rms(problem.predict(run.averaged) - exact) > 0.05 * rms(exact)) == is_biased
    assert run.status == ("imprecise" if is_biased else "converged")
    assert ("width is too small" in run.message) == is_biased


def test_the_bias_of_euler_s_step_counts_as_error(easy):
    problem, exact = easy
    options = {"integrator": mf.EulerMaruyama(), "num_particles": 4096, "num_steps": 3000}
    with pytest.warns(mf.ConvergenceWarning, match="may bias the predictions by 15%"):
        run = simulate(problem, step_size=0.3, **options)
    assert run.status == "imprecise"
    assert run.error / 2 < rms(problem.predict(run.averaged) - exact) < 2 * run.error


def test_the_learner_has_the_same_verdict(coins):
    problem = mf.Problem(coins, mf.GCN(), 1e4)
    learner = mf.Langevin(num_particles=256, num_steps=4800, step_size=0.03)

    def converged(alpha):
        return learner.fit(problem.replace(alpha=alpha), KEY).converged

    assert list(jax.jit(jax.vmap(converged))(np.float32([30, 1e4]))) == [True, False]


def test_real_problems_that_are_trapped(mutag, proteins):
    stiff = mf.GCN(filter="sum", readout="sum", output_bound=None)
    for data, model in (mutag, stiff), (proteins, mf.GCN(filter="rw", output_bound=None)):
        with pytest.warns(mf.ConvergenceWarning, match="Trapped"):
            assert simulate(mf.Problem(data, model, 1000.0)).num_steps < 5000


def test_the_error_matches_the_spread_of_replicas(easy):
    """With few clouds kept, and with all. Over 16 replicas, an rms is good to 1/√32."""
    problem, exact = easy
    for max_averaged in (16 * 256 * 8, 2**20):
        options = {"num_particles": 256, "num_replicas": 16, "num_steps": 1500}
        run = simulate(problem, max_averaged=max_averaged, **options)
        assert run.converged
        true = rms(problem.predict(run.averaged) - exact)
        assert true == pytest.approx(run.error, rel=3 / 32**0.5)


def test_a_tolerance_sets_the_length(easy):
    problem, exact = easy
    loose, default, tight = (simulate(problem, tolerance=each) for each in (1e-2, None, 4e-4))
    assert loose.num_steps < default.num_steps < tight.num_steps
    assert tight.converged and tight.error <= 4e-4 < default.error
    assert rms(problem.predict(tight.averaged) - exact) < 4 * tight.error


def test_a_tolerance_that_is_missed_is_not_converged(easy):
    with pytest.warns(mf.ConvergenceWarning, match="not within the tolerance.*Raise num_steps"):
        run = simulate(easy[0], tolerance=1e-5, num_steps=1000)
    assert run.status == "imprecise" and 1e-5 < run.error < 1e-2
    with pytest.warns(mf.ConvergenceWarning, match="Raise max_averaged"):
        assert simulate(easy[0], tolerance=6e-4, max_averaged=1).num_steps < 50_000


@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in (1, 2, 3))])
def test_a_sum_readout_with_a_linear_weight_has_under_one_percent_of_noise(proteins, seed):
    problem = mf.Problem(proteins, mf.GCN(filter="rw", readout="sum", output_bound=None), 1.0)
    exact = mf.solve_gibbs(problem, progress=False).predictions
    run = simulate(problem, key=jax.random.key(seed), num_particles=4096, max_averaged=2**17)
    assert run.converged and f"{run.error:.1e}" in run.message
    assert max(run.error, rms(problem.predict(run.averaged) - exact)) < 0.01 * rms(exact)


def test_the_step_resolves_the_layer_at_a_wall():
    """One node and f = b·u: the box presses both weights against its walls, at zero curvature."""
    data = mf.GraphDataset.from_arrays(
        edges=[np.zeros((0, 2), int)] * 2, features=[[0.01], [0.01]], labels=[10.5, 11.5]
    )
    model = mf.GCN(activation="linear", output_bound=None)
    problem = mf.Problem(data, model, 60.0, loss="squared", prior=mf.Uniform())
    exact = mf.solve_gibbs(problem, progress=False).predictions
    run = simulate(problem, num_particles=256)
    assert run.converged and rms(problem.predict(run.averaged) - exact) < 0.01 * rms(exact)
    with pytest.warns(mf.ConvergenceWarning, match="raises the temperature.*Leave step_size out"):
        heated = simulate(problem, num_particles=256, step_size=0.1)
    assert heated.status == "unstable"
    assert rms(problem.predict(heated.averaged) - exact) > 0.03 * rms(exact)
    learner = mf.Langevin(num_particles=256, num_steps=1920, step_size=0.1)
    assert not jax.jit(learner.fit)(problem, KEY).converged


def test_the_error_counts_the_bias_of_reflections_that_heat_nothing():
    problem, width = verdicts.scaled_problem(97)
    exact = mf.solve_gibbs(problem, progress=False).predictions
    run = simulate(problem, num_particles=width, integrator=mf.TwoTimescale())
    assert run.converged and rms(problem.predict(run.averaged) - exact) < 3 * run.error


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::mfgnn.ConvergenceWarning")
@pytest.mark.parametrize("one_vs_rest", range(1, 7))
def test_the_automatic_step_follows_a_stiffness_that_fluctuates(data_folder, one_vs_rest):
    path = data_folder / "tu" / "ENZYMES.zip"
    data = mf.load(path, one_vs_rest=one_vs_rest, attributes=True, scale=True)
    run = simulate(mf.Problem(data, mf.GCN(readout="sum"), 300.0), num_particles=64, max_steps=2000)
    assert run.status not in ("unstable", "diverged")


def test_messages_name_the_cause(easy):
    problem = easy[0]
    tiny = simulate(problem, step_size=1e-9, num_steps=300)
    assert "step size is too small" in tiny.message and "nan" not in tiny.message
    assert "too few steps" in simulate(problem, num_steps=30).message
    huge = mf.Problem(paths(np.random.default_rng(0), 1e30, 2), mf.GCN(activation="relu"), 30.0)
    with pytest.warns(mf.ConvergenceWarning, match="overflows float32.*Scale the features"):
        run = simulate(huge)
    assert (run.status, run.num_steps) == ("diverged", 0)


def test_under_a_transformation_it_points_to_replicas(easy):
    problem = easy[0]
    for call in (
        lambda: jax.vmap(lambda key: simulate(problem, key=key))(jax.random.split(KEY)),
        lambda: jax.grad(lambda alpha: simulate(problem.replace(alpha=alpha)))(1.0),
        jax.jit(lambda: simulate(problem)),
    ):
        with pytest.raises(ValueError, match=r"under jit, vmap or grad.*Use num_replicas"):
            call()


@pytest.mark.slow
def test_no_run_that_is_called_converged_is_wrong(tmp_path):
    results = verdicts.main(Options(out=tmp_path))
    assert (results["cell_status"] == "done").all()
    converged = results["outcome"] == "converged"
    assert (converged.sum("seed") >= results.sizes["seed"] / 4).all()
    assert not (converged & ~(results["true"] <= verdicts.ERRORS * results["reported"])).any()
    assert ((results["outcome"] != "not resolved").sum("seed") >= 100).all()
