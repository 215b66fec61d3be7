import dataclasses
import warnings

import jax
import numpy as np
import pytest

import mfgnn as mf
from mfgnn.cli.gibbs import LABELS
from mfgnn.diagnostics import Diagnosis, Distance, Observer, diagnose
from mfgnn.diagnostics.distances import (
    BY_SMC,
    MAX_POINTS,
    MAX_STEIN_POINTS,
    TO_INDUCED,
    of_errors,
    of_residuals,
    points_of,
    reference_of,
)
from mfgnn.diagnostics.fluctuations import Fluctuations
from mfgnn.diagnostics.kl_bound import KLBound
from mfgnn.diagnostics.verdicts import CANNOT_TELL, NO, NOT_COMPUTED, YES
from mfgnn.measure.density import joint_density, marginal_density
from mfgnn.report.plots import plot_density, plot_distance
from mfgnn.report.style import new_figure
from tests.own_parts import LINEAR, TWO_LAYERS, Heun, LogisticPrior, log_cosh

KEY, ALPHA, WIDTH, DRAWS = jax.random.key(0), 100.0, 256, 16


@pytest.fixture(scope="module")
def problem(small):
    return mf.Problem(small[:6], mf.GCN(), alpha=ALPHA, counts=[1, 3, 1, 0, 2, 1])


@pytest.fixture(scope="module")
def exact(problem):
    return mf.solve_gibbs(problem, progress=False)


@pytest.fixture(scope="module")
def from_prior(problem):
    return problem.cloud(problem.initial_params(jax.random.key(1), WIDTH))


@pytest.fixture(scope="module")
def far(problem, exact, from_prior):
    return diagnose(problem, from_prior, exact, key=KEY)


def replicas_of_a_run(problem, exact, width=WIDTH, integrator=None, num_steps=200):
    options = {"num_particles": width, "num_replicas": DRAWS, "num_steps": num_steps}
    with warnings.catch_warnings(action="ignore", category=mf.ConvergenceWarning):
        return mf.simulate(problem, key=KEY, init=exact, integrator=integrator, **options).measure


def assert_floors_are_right(distances):
    for name, distance in distances.items():
        values = mf.Estimate.from_terms(distance.value)
        stderr = np.hypot(values.stderr, distance.spread / DRAWS**0.5)
        assert abs(values.value - distance.floor) < 4 * stderr, name
        assert distance.at_floor, name


@pytest.mark.slow
def test_each_floor_is_what_a_long_run_gives(problem, exact):
    distances = diagnose(problem, replicas_of_a_run(problem, exact), exact, key=KEY)
    assert list(distances) == list(LABELS)
    assert_floors_are_right(distances)
    assert {distance.verdict for distance in distances.values()} == {distances.verdict} == {YES}


def test_a_cloud_from_the_prior_is_above_every_floor(far):
    assert {distance.verdict for distance in far.values()} == {far.verdict} == {NO}


def test_prediction_error_and_its_floor(problem, exact, from_prior, far):
    weights, distance = np.asarray(problem.weights), far["prediction_error"]
    errors = np.asarray(from_prior.predict(problem.data)) - exact.predictions
    assert distance.value == pytest.approx(np.sqrt(weights @ errors**2), rel=1e-4)
    independent = exact.measure.covariance(problem.data).todense()
    curvatures = ALPHA * weights / (2 * np.cosh(exact.predictions / 2)) ** 2
    interacting = np.linalg.solve(np.eye(6) + independent * curvatures, independent)
    expected = np.sqrt(weights @ np.diag(interacting) / WIDTH)
    rms = np.hypot(distance.floor, distance.spread)
    assert abs(rms - expected) < 4 * distance.spread / (4 * DRAWS) ** 0.5


@pytest.fixture(scope="module")
def stiff(small):
    """A linear neuron whose weights hardly move, though its predictions change entirely."""
    graphs = small.graphs._replace(nodes=1000 * small.graphs.nodes)
    problem, _, means, _ = linear_problem(
        mf.GraphDataset.from_jraph(graphs, small.labels), 30.0, mf.Gaussian()
    )
    return problem, mf.solve_gibbs(problem, key=KEY, progress=False), means


def test_floors_and_verdicts_of_a_stiff_problem_whose_joint_law_is_gaussian(stiff):
    problem, exact, means = stiff
    # The mean of the weights has this precision times h, and their deviations are the prior's.
    precision = np.eye(3) + 30 * means.T @ means / len(means)
    centre = np.linalg.solve(precision, 30 * np.asarray(problem.labels) @ means / len(means))
    generator = np.random.default_rng(0)
    prior = generator.normal(size=(DRAWS, WIDTH, 3))
    centres = generator.multivariate_normal(centre, np.linalg.inv(WIDTH * precision), (DRAWS, 1))
    trained = prior - prior.mean(axis=1, keepdims=True) + centres
    results = []
    for weights in (trained, prior):
        with pytest.warns(mf.ConvergenceWarning, match="mostly their noise"):
            cloud = problem.cloud({"weights": np.float32(weights)})
            results.append(diagnose(problem, cloud, exact, key=KEY))
    after, before = results
    assert (before.verdict, after.verdict) == (NO, YES)
    for name in ("prediction_error", "objective_gap", "kernel_stein"):
        assert (before[name].verdict, after[name].verdict) == (NO, YES), name
    for distances in results:
        assert distances["sliced_wasserstein"].verdict == CANNOT_TELL
        for name in BY_SMC:
            missing = distances.pop(name)
            assert np.isnan([missing.value, missing.floor, missing.spread]).all()
            assert missing.verdict == str(missing) == NOT_COMPUTED and missing.why_missing
    # Its floor is for independent particles, whose mean is not held in place.
    sliced = after.pop("sliced_wasserstein")
    assert sliced.value.mean() < sliced.floor
    assert_floors_are_right(after)


@pytest.mark.parametrize("num_classes", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("scale", [1.0, 1e4])
def test_fluctuations_have_the_covariances_of_the_dense_formulas(small, num_classes, scale):
    model = mf.GCN(bias=True, intercept=1.0, output_scale=scale, output_bound=None)
    problem = mf.Problem(small.with_labels(np.arange(12) % num_classes), model, alpha=10.0)
    params, num_draws, generator = problem.initial_params(KEY, 200), 2000, np.random.default_rng(0)
    outputs = np.asarray(problem.embedding.outputs(params), float)
    size, zero = outputs.shape[1], np.zeros(outputs.shape[:2], np.float32).squeeze()
    seen = np.eye(size) - (size > 1) / size
    curvature = np.kron(np.eye(12), 10 / 12 * seen / (4 if size == 1 else size))
    joint = np.cov(outputs.reshape(-1, 200), bias=True)
    features = np.asarray(problem.embedding.outputs(np.c_[params[:, :-size], np.ones(200)]), float)
    of_output = np.kron(features[:, 0] @ features[:, 0].T / 200, np.eye(size))

    def draws(density):
        points = points_of(density, params, KEY, 200)
        return Fluctuations(problem, density, points, zero, zero.ravel(), 50, num_draws, generator)

    def assert_covariance(drawn, expected):
        variances, axes = np.linalg.eigh(expected + expected.T)
        kept = variances > 1e-12 * variances.max()
        ratios = np.mean((drawn @ axes[:, kept]) ** 2, axis=0) / (variances[kept] / 2 / 50)
        np.testing.assert_allclose(ratios, 1, atol=4.5 * (2 / num_draws) ** 0.5)

    def damped(covariance):
        return np.linalg.inv(np.eye(len(covariance)) + covariance @ curvature)

    errors, projector = (
        draws(joint_density(params[0], problem.prior)).errors(),
        np.kron(np.eye(12), seen),
    )
    assert_covariance(errors, projector @ damped(joint) @ joint @ projector)
    tilts = draws(marginal_density(model, problem.prior, problem.schema)).tilts
    assert_covariance(tilts, curvature @ damped(of_output))


def test_nothing_can_be_told_where_training_changes_nothing(problem, from_prior):
    distances = diagnose(problem.replace(alpha=1e-3), from_prior, key=KEY)
    assert all(distance.at_floor for distance in distances.values())
    assert distances.verdict == CANNOT_TELL


@pytest.mark.parametrize("size", [0.03, 1.0, 5.0])
def test_kl_bound_between_gaussians(size):
    # With π = N(0, 1) and m* = N(size, 1), N(size + shift, 1) is shift²/2 away.
    points = np.random.default_rng(0).normal([[0], [size]], 1, (2, 2**14)).ravel()
    bound = KLBound.of(size * points - size**2 / 2, size**2 / 2)
    for shift in (0.5, 0.01, -0.01, -size / 2, -size):
        # Four standard errors of a variance from 2¹⁴ samples, and 1% for the grid.
        assert bound(size * shift) == pytest.approx(shift**2 / 2, rel=4 * 2**-6.5 + 0.01)
    assert bound(0.0) == 0
    # Far beyond the samples it is still a bound.
    assert 1 < bound(size * 10.0) < 50


def test_kl_bound_against_the_kl_of_other_gibbs_measures(problem, exact):
    reference = reference_of(problem, exact, KEY)

    def bound(predictions):
        errors = np.float32(predictions - exact.predictions)
        return of_errors(problem, reference, errors)["kl_lower_bound"]

    # The prior predicts zero, and KL(π‖m*) = log Z.
    assert bound(np.zeros(6)) == pytest.approx(exact.measure.log_normaliser, rel=0.02)
    other = mf.solve_gibbs(
        problem.replace(counts=[3, 1, 1, 2, 0, 1]).replace(alpha=30.0), progress=False
    )
    assert 0 < bound(other.predictions) < other.measure.kl(exact.measure)


def learning_problem(small, num_classes=2):
    model = mf.GCN(bias=True, intercept=1.0, output_scale=300.0, output_bound=None)
    data = small if num_classes == 2 else small.with_labels(np.arange(12) % num_classes)
    problem = mf.Problem(data, model, alpha=0.03)
    return problem, mf.solve_gibbs(problem, key=KEY, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize("num_classes", [2, 3])
def test_two_timescales_have_floors_of_their_own(small, num_classes):
    problem, exact = learning_problem(small, num_classes)
    trained = replicas_of_a_run(problem, exact, integrator=mf.TwoTimescale(), num_steps=60)
    after = diagnose(problem, trained, exact, key=KEY)
    assert after.verdict == after["prediction_error"].verdict == after["duality_gap"].verdict == YES
    # The floors of the other four include the solver's own error.
    assert_floors_are_right({name: after[name] for name in TO_INDUCED})
    only = {"key": KEY, "only": "prediction_error"}
    untrained = problem.cloud(problem.initial_params(KEY, WIDTH))
    (before,) = diagnose(problem, untrained, exact, **only).values()
    assert before.verdict == NO and before.floor > 5 * after["prediction_error"].floor


def test_the_common_shift_of_a_softmax_is_no_error(small):
    data = small.with_labels(np.arange(12) % 3)
    problem = mf.Problem(data, mf.GCN(), alpha=1.0)
    residuals = np.float32([np.tile([5, 5, 5], 12), np.tile([6, 5, 4], 12)])
    values = of_residuals(problem, np.zeros((12, 3), np.float32), residuals)
    np.testing.assert_allclose(values["fixed_point_residual"], [0, (2 / 3) ** 0.5], atol=1e-5)


def test_objective_gap_of_a_gaussian_whose_kl_is_known(problem, exact, from_prior):
    params = np.asarray(from_prior.params)
    cloud = problem.cloud(0.5 + params / 2)
    # The entropy of N(½, ¼) in four dimensions is that of the prior, less 4·log 2.
    cross_entropy = np.mean(np.sum((0.5 + params / 2) ** 2 - params**2, axis=1)) / 2
    rise = problem.risk(cloud) - problem.risk(from_prior) + (cross_entropy + 4 * np.log(2)) / ALPHA
    observer = Observer(problem, exact, key=KEY, only="objective_gap")
    gaps = [observer(each)["objective_gap"] for each in (from_prior, cloud)]
    assert gaps[1] - gaps[0] == pytest.approx(float(rise), abs=1e-5)
    # The prior's own KL is 0, and a term of the entropy estimate has a variance under 4.
    expected = problem.risk(from_prior) - exact.objective
    assert abs(gaps[0] - expected) < 4 * (4 / WIDTH) ** 0.5 / ALPHA < expected / 4


def test_residual_and_duality_gap_against_importance_sampling(problem, from_prior):
    labels, weights = np.asarray(problem.labels), np.asarray(problem.weights)
    predictions = np.asarray(problem.predict(from_prior), float)
    slopes = -labels / (1 + np.exp(labels * predictions))
    params = np.random.default_rng(0).normal(0, 1.5, (2**16, 4))
    outputs = np.asarray(jax.jit(problem.embedding.outputs)(params)[:, 0], float)
    log_prior_ratio = (params**2).sum(axis=1) * (1 / 1.5**2 - 1) / 2 + 4 * np.log(1.5)
    tilt = -ALPHA * (weights * slopes) @ outputs
    masses = np.exp(log_prior_ratio + tilt)
    log_normaliser, masses = np.log(masses.mean()), masses / masses.sum()
    induced = outputs @ masses
    primal = weights @ np.logaddexp(0, -labels * induced) + (masses @ tilt - log_normaliser) / ALPHA
    share = -labels * slopes
    conjugate = share * np.log(share) + (1 - share) * np.log1p(-share)
    dual = -weights @ conjugate - log_normaliser / ALPHA

    expected = {
        "fixed_point_residual": np.sqrt(weights @ (induced - predictions) ** 2),
        "duality_gap": primal - dual,
    }
    keys = jax.random.split(KEY, DRAWS)
    measured = [Observer(problem, key=key, only=expected)(from_prior) for key in keys]
    for name, value in expected.items():
        estimate = mf.Estimate.from_terms([each[name] for each in measured])
        # The two samples are about equally large.
        assert abs(estimate.value - value) < 4 * 2**0.5 * estimate.stderr < value / 10


def test_an_observer_gives_the_same_values_under_jit(problem, exact, from_prior, far):
    names = ["sliced_wasserstein", "kernel_stein"]
    observer = Observer(problem, exact, key=KEY, only=[name.upper() for name in names])
    assert jax.jit(observer)(from_prior) == pytest.approx(
        {name: far[name].value for name in names}, rel=1e-4
    )


@pytest.mark.parametrize("neuron", [LINEAR, pytest.param(TWO_LAYERS, marks=pytest.mark.slow)])
def test_a_run_with_ones_own_neuron_loss_prior_and_integrator_reaches_the_floors(small, neuron):
    problem = mf.Problem(small[:2], neuron, alpha=3.0, prior=LogisticPrior(), loss=log_cosh)
    start = jax.tree.map(lambda leaf: 3 + leaf, problem.initial_params(KEY, WIDTH))
    run = mf.simulate(problem, key=KEY, init=problem.cloud(start), integrator=Heun(), num_steps=400)
    before = Observer(problem, key=KEY)(problem.cloud(start))
    after = diagnose(problem, run.measure, key=KEY, num_draws=8)
    assert list(after) == ["fixed_point_residual", "duality_gap", "kernel_stein"]
    for name, distance in after.items():
        assert distance.at_floor, name
        assert not dataclasses.replace(distance, value=before[name]).at_floor, name


def linear_problem(data, alpha, prior):
    problem = mf.Problem(data, LINEAR, alpha, prior=prior, loss="squared")
    means = data.graphs.nodes.reshape(len(data), -1, data.num_features).mean(axis=1)
    cloud = problem.cloud({"weights": np.zeros((WIDTH, data.num_features), np.float32)})
    return problem, cloud, means, alpha * data.labels @ means / len(data)


@pytest.mark.slow
def test_tempering_reaches_a_measure_far_in_the_tail(small):
    problem, cloud, means, shift = linear_problem(small, 300.0, mf.Gaussian())
    assert np.linalg.norm(shift) > 8
    keys = jax.random.split(KEY, DRAWS)
    residual = mf.Estimate.from_terms(
        [Observer(problem, key=key)(cloud)["fixed_point_residual"] for key in keys]
    )
    expected = np.sqrt(np.mean((means @ shift) ** 2))
    assert abs(residual.value - expected) < 4 * residual.stderr < expected / 50


@pytest.mark.slow
def test_an_induced_measure_of_infinite_mass_is_reported(small):
    problem, cloud, _, shift = linear_problem(small, 300.0, LogisticPrior())
    assert np.abs(shift).max() > 2
    with pytest.warns(mf.ConvergenceWarning, match="may not exist"):
        distances = diagnose(problem, cloud, key=KEY, num_draws=2)
    assert [each.verdict for each in distances.values()] == [NOT_COMPUTED, NOT_COMPUTED, NO]
    assert np.isnan(distances["duality_gap"].floor) and not distances["duality_gap"].at_floor


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "width"),
    [(mf.Uniform(), 501), (mf.Gaussian(), 2 * max(MAX_POINTS, MAX_STEIN_POINTS))],
    ids=["a box and an odd width", "a large cloud"],
)
def test_floors_in_other_settings(problem, prior, width):
    problem = problem.replace(prior=prior)
    exact = mf.solve_gibbs(problem, progress=False)
    assert_floors_are_right(
        diagnose(problem, replicas_of_a_run(problem, exact, width), exact, key=KEY)
    )


def test_bad_input_is_refused(problem, exact, from_prior):
    params = np.asarray(from_prior.params)
    good = {"problem": problem, "cloud": from_prior, "exact": exact, "key": KEY}
    for message, changes in {
        "Expected a Problem": {"problem": problem.data},
        "Expected a cloud": {"cloud": exact.measure},
        "at least 2 particles": {"cloud": problem.cloud(params[:1])},
        "not finite": {"cloud": problem.cloud(params * np.inf)},
        "rules out": {"problem": problem.replace(prior=mf.Uniform()), "exact": None},
        "The measure is over": {"cloud": mf.ParticleCloud(mf.GCN(filter="rw"), params)},
        "result of solve_gibbs": {"exact": exact.measure},
        "no reference": {"exact": dataclasses.replace(exact, converged=False)},
        "another problem": {"problem": problem.replace(alpha=31.0)},
        "solves another": {"problem": problem.replace(counts=np.ones(6))},
        "needs the exact solution": {"exact": None, "only": "objective_gap"},
        "kernel_stein": {"only": "kernel_stien"},
        "names no distance": {"only": []},
        "num_draws": {"num_draws": 1},
        "key": {"key": 0},
    }.items():
        with pytest.raises(ValueError, match=message):
            diagnose(**good | changes)
    with pytest.raises(ValueError, match="one cloud"):
        Observer(problem, key=KEY)(problem.cloud(params[None]))


def test_a_distance_in_words():
    assert repr(Distance(0.5, 0.25, 0.1)) == "Distance(0.5 against 0.25 ± 0.1: at equilibrium)"
    replicas = Distance(np.array([1.0, 2.0]), 0.25, 0.1)
    assert str(replicas) == "1.5 on average against 0.25 ± 0.1: not at equilibrium"
    verdicts = [Distance(value, 0.25, 0.1).at_floor for value in (0.0, 0.7, 0.8, np.nan)]
    assert verdicts == [True, True, False, False]


def test_one_no_outweighs_any_yes_and_a_blind_pass_is_no_yes():
    yes, no, blind = Distance(0, 0, 1), Distance(9, 0, 1, False), Distance(0, 0, 1, False)
    missing = Distance(np.nan, np.nan, np.nan)
    cases = {NO: [yes, no, blind], YES: [blind, missing, yes], CANNOT_TELL: [blind, missing]}
    for verdict, distances in cases.items():
        diagnosis = Diagnosis(zip("abc", distances, strict=False))
        assert diagnosis.verdict == verdict and str(diagnosis).endswith(f"verdict: {verdict}")


def test_plots_draw_on_the_given_axes(exact, from_prior, far):
    left, right = new_figure(1, 2)[1]
    assert plot_density(from_prior, exact, key=KEY, ax=left) is left
    heights = left.collections[-1].get_offsets()[:, 1]
    np.testing.assert_allclose(np.sort(heights), np.sort(np.asarray(from_prior.params)[:, -1]))
    floor = far["objective_gap"]
    assert plot_distance([0, 1, 2], [1.0, 0.1, -0.01], floor, ax=right) is right
    assert right.get_yscale() == "symlog" and right.lines[1].get_ydata()[0] == floor.floor
    with pytest.raises(ValueError, match="one entry for each time"):
        plot_distance([0, 1], [1.0], floor)
    with pytest.raises(ValueError, match="Expected a cloud"):
        plot_density(exact, from_prior, key=KEY)
