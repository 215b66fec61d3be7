"""The constants and bounds for several outputs, edge weights and nodes."""

import itertools

import numpy as np
import pytest

import mfgnn as mf
from tests import dense_network
from tests.tasks.grid import Grid, random_graphs, random_nodes

TARGETS = np.array([[1.0, -2.0], [np.nan, 0.5], [-0.5, 1.0]])


def tiny_problem(seed):
    generator = np.random.default_rng(seed)
    data = (random_graphs if seed % 2 else random_nodes)(seed, 3)
    model = mf.GCN(output_bound=generator.uniform(0.2, 2), intercept=generator.uniform(0, 1))
    if seed % 3:
        return mf.Problem(data, model, 10 ** generator.uniform(-1, 1))
    return mf.Problem(
        data.with_labels(TARGETS), model, 10 ** generator.uniform(-1, 1), loss="squared"
    )


@pytest.mark.parametrize("seed", range(6))
def test_the_loss_limits_are_attained_at_the_corners(seed):
    problem = tiny_problem(seed)
    found, grid = mf.bounds.constants(problem), Grid(problem, 3)
    corners = itertools.product(
        [-found.output_bound, 0, found.output_bound], repeat=grid.num_outputs
    )
    values, slopes, _ = zip(*(grid.loss(np.tile(each, (3, 1))) for each in corners), strict=True)
    assert found.loss_bound == pytest.approx(np.max(values)) and not found.unverified
    assert found.slope_bound == pytest.approx(np.abs(slopes).sum(axis=-1).max())
    largest = np.linalg.norm(slopes, axis=-1).max()
    assert largest - 1e-9 <= found.euclidean_slope_bound < 1.3 * largest


@pytest.mark.parametrize("seed", range(9))
def test_the_expected_gap_is_under_the_theorem(seed):
    problem, n = tiny_problem(seed), 1 + seed % 2
    grid, gaps = Grid(problem, 15), []
    for sample in itertools.product(range(3), repeat=n):
        fit = grid.fit(np.bincount(sample, minlength=3))
        gaps.append(fit.losses.mean() - fit.weights @ fit.losses)
    theorem = mf.bounds.functional_derivative(problem, n=n)
    assert theorem.status == "proved" and 0 < np.mean(gaps) <= theorem.value
    assert ("nodes of this one graph" in theorem.population) == (seed % 2 == 0)


@pytest.mark.parametrize("seed", range(3))
def test_the_realised_gap_is_under_the_rademacher_bound(seed):
    problem, n = tiny_problem(seed), 3000
    grid, samples = Grid(problem, 15), np.random.default_rng(seed).multinomial(n, [1 / 3] * 3, 5)
    for fit in map(grid.fit, samples):
        bound = mf.bounds.rademacher_kl(problem, max(fit.kl, 0), delta=0.05, n=n)
        assert fit.losses.mean() - fit.weights @ fit.losses <= bound.value < np.inf


@pytest.mark.parametrize("seed", range(16))
def test_no_corner_of_the_box_exceeds_the_bound_of_a_weighted_graph(seed):
    data = (random_graphs if seed % 2 else random_nodes)(seed, 6)
    name = ("sym", "rw", "sum", "laplacian")[seed // 2 % 4]
    model = mf.GCN(
        filter=name, hops=(1, 2), activation="linear", readout=("mean", "sum")[seed // 8]
    )
    problem = mf.Problem(data, model, 1.0, prior=mf.Uniform(-0.5, 0.5))
    nodes, pooling = dense_network.factors(model, data)
    largest = np.tanh(0.5) * 0.5 * np.abs(pooling @ nodes).sum(axis=1).max()
    for form in ("pooled", "filter_norm", "degree_ratio"):
        found = mf.bounds.constants(problem, form=form)
        assert largest <= found.output_bound * (1 + 1e-6) < np.inf
    degrees = np.bincount(data.graphs.senders, data.graphs.edges["weights"], data.num_nodes) + 1
    assert (found.min_degree, found.max_degree) == pytest.approx((degrees.min(), degrees.max()))


def test_a_linear_output_weight_proves_nothing_for_the_softmax():
    problem = mf.Problem(random_nodes(0), mf.GCN(output_bound=None), 1.0)
    assert mf.bounds.functional_derivative(problem).status != "proved"


def test_a_target_that_is_always_missing_is_a_hypothesis():
    signs = np.array([[1, -1], [-1, 1], [1, np.nan]])
    for labels, listed in ((signs, ()), (signs * [1, np.nan], ("labels",))):
        problem = mf.Problem(random_nodes(0, 3).with_labels(labels), mf.GCN(), 1.0)
        assert mf.bounds.constants(problem).from_sample == listed
