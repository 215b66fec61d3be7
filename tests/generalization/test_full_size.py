"""The estimators at full size. With ``-s`` each test prints what it measured."""

import jax
import numpy as np
import pytest

import mfgnn as mf
from mfgnn.generalization.gap.refits import Tuned
from mfgnn.generalization.gap.replicates import Replicates

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
# n × (value, standard error) from a separate NumPy solver: held-out, replace-one, linear response
# and the lower bound.
EXPECTED = {
    25: [(1.00, 0.05), (0.97, 0.04), (1.024, 0.009), (0.50, 0.02)],
    100: [(1.26, 0.08), (1.03, 0.05), (1.080, 0.004), (0.51, 0.02)],
    400: [(1.08, 0.28), (1.18, 0.11), (1.101, 0.003), (0.56, 0.05)],
}


@pytest.fixture(scope="module")
def problem(proteins):
    return mf.Problem(proteins, mf.GCN(), 100.0)


@pytest.mark.parametrize("index", range(7))
def test_the_linear_response_of_each_reference_case(index, reference, proteins, mutag):
    case = reference("gibbs.json")[index]
    network = {"gcn": mf.GCN, "mpgnn": mf.MPGNN}[case["model"]]
    model = network(**{name: case[name] for name in ("filter", "readout", "output_bound")})
    problem = mf.Problem({"PROTEINS": proteins, "MUTAG": mutag}[case["data"]], model, case["alpha"])
    exact = mf.solve_gibbs(problem, tolerance=1e-3, progress=False).measure
    cloud = mf.simulate(problem, num_particles=4096, key=KEY, progress=False).measure
    gaps = [mf.gap.linear_response(problem, measure).value for measure in (exact, cloud)]
    errors = np.divide(gaps, case["linear_response_gap"]) - 1
    print(f"{case['data']}, {model}, α = {case['alpha']}: {errors[0]:.3%}, {errors[1]:.2%}")
    assert np.all(np.abs(errors) < ((0.05, 0.1) if case["alpha"] == 1000 else (0.01, 0.05)))


@pytest.mark.filterwarnings("ignore:The linear response is a poor approximation")
@pytest.mark.parametrize("n", EXPECTED)
def test_the_expected_gap_and_the_spread_of_one_replicate(problem, n):
    gaps = mf.gap.compare(
        problem, mf.Exact(), problem.data, n=n, num_replicates=200, key=KEY, progress=False
    )
    lower = mf.bounds.kl_lower(problem, gaps.replace_one)
    for found, (value, stderr) in zip((*gaps, lower), EXPECTED[n], strict=True):
        assert abs(n * found.value - value) < 3 * np.hypot(n * found.stderr, stderr)
    assert n < 400 or gaps.holdout.stderr > 50 * gaps.linear_response.stderr


def test_the_intervals_are_calibrated(problem):
    repeats, n, pairs_in_one = 1000, 400, 32
    data, learner = problem.data, mf.Exact(tolerance=0.01)
    pairs = mf.gap.replace_one(
        problem, learner, data, n=n, num_replicates=repeats * pairs_in_one, key=KEY, progress=False
    )
    groups = [mf.Estimate.from_terms(terms) for terms in np.split(pairs.terms, repeats)]

    held, responses, samples = [], [], Replicates(problem, learner, data, n, repeats, KEY)
    for start in range(0, repeats, 4):
        with jax.enable_x64():
            batch = samples.batch(range(start, start + 4))
            fits = batch.unstack(batch.fit().measure)
        for row, (counts, measure) in enumerate(zip(batch.samples.counts, fits, strict=True)):
            sample, test = batch.problem.replace(counts=counts), jax.random.key(1 + start + row)
            held.append(mf.gap.holdout(sample, measure, data.sample(test, n)))
            responses.append(mf.gap.linear_response(sample, measure))

    own_mean = np.mean([response.value for response in responses])
    checks = {
        "held-out": (held, pairs.value),
        "replace-one": (groups, pairs.value),
        "linear response": (responses, own_mean),
    }
    covered = {
        name: np.mean([abs(each.value - target) < 1.96 * each.stderr for each in estimates])
        for name, (estimates, target) in checks.items()
    }
    print(f"replace-one {pairs}, linear response {own_mean:.4g}, covered {covered}")
    assert all(0.9 <= share <= 0.99 for share in covered.values())


def test_skeletons_do_not_change_the_terms_on_a_generator():
    source, options = (
        mf.CorePeriphery(),
        {"n": 200, "num_replicates": 4, "key": KEY, "progress": False},
    )
    problem = mf.Problem(source.sample(KEY, 2), mf.GCN(), 100.0)
    fixed = {"num_particles": 256, "num_steps": 960, "step_size": 0.2}
    replicates = Replicates(problem, mf.Langevin(**fixed), source, 200, 4, KEY)
    assert replicates._compressor
    assert Replicates(problem, Tuned(replicates.learner), source, 200, 4, KEY)._compressor
    fast, exact = (
        mf.gap.compare(
            problem, mf.Langevin(**fixed, skeleton_tolerance=tolerance), source, **options
        )
        for tolerance in (1e-4, None)
    )
    for first, second in zip(fast, exact, strict=True):
        assert np.linalg.norm(first.terms - second.terms) < 0.02 * np.linalg.norm(second.terms)
