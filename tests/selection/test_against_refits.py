"""What a selection estimates without refitting, against scikit-learn's refits."""

import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

import mfgnn as mf
from mfgnn.linalg.leave_one_out import KernelResponse, KernelSketch
from mfgnn.selection.least_squares import LeastSquares
from mfgnn.selection.result import candidates_of
from tests.tasks.grid import random_nodes

KEY = jax.random.key(0)
FIXED = {
    "hops": (0, 1),
    "filter": "sym",
    "input_scale": 0.7,
    "degree_bins": 0,
    "target_scaling": (),
}
STIFFNESS, SIZE = 100.0, 50


def task(kind):
    data = random_nodes(0, SIZE + 10, num_features=2, num_classes=2 + (kind == "softmax"))
    return data.with_labels(np.sin(data.graphs.nodes[:, 0])) if kind == "squared" else data


def select(data, **options):
    options = {"alpha": STIFFNESS / 1e8, "output_scale": 1e4} | FIXED | options
    return mf.select_model(data, key=KEY, progress=False, **options)


def refit(chosen, data, weights):
    """The predictions for all the data of a linear model on a root of the kernel."""
    outputs = chosen.problem.num_outputs
    kernel = chosen.measure.covariance(data).todense()[::outputs, ::outputs] / 1e8
    values, vectors = np.linalg.eigh(kernel)
    features, scale = vectors * np.sqrt(values.clip(0)), STIFFNESS / weights.sum()
    if data.classes is None:
        model = Ridge(1 / scale, fit_intercept=False)
    else:
        model = LogisticRegression(C=scale, fit_intercept=False, tol=1e-9, solver="newton-cg")
    model.fit(features[:SIZE], data.labels[:SIZE], sample_weight=weights)
    return getattr(model, "decision_function", model.predict)(features)


@pytest.mark.parametrize("kind", ["squared", "logistic", "softmax"])
def test_weighted_fits_left_out_predictions_and_influences(kind):
    data, weights = task(kind), np.random.default_rng(0).gamma(3, 1, SIZE)
    chosen, full = (
        (chosen := select(data[:SIZE], sample_weight=weights)),
        refit(chosen, data, weights),
    )
    np.testing.assert_allclose(chosen.measure.predict(data), full, atol=2e-3)
    moves = np.array(
        [refit(chosen, data, weights * (np.arange(SIZE) != i)) - full for i in range(SIZE)]
    )
    own = moves[np.arange(SIZE), np.arange(SIZE)]
    assert np.linalg.norm(chosen.response.shifts - own) < 0.1 * np.linalg.norm(own)
    indices, shifts = chosen.influential_examples(data[SIZE:], 3)
    expected = moves[indices, SIZE + np.arange(10)[:, None]]
    assert np.linalg.norm(shifts - expected) < 0.15 * np.linalg.norm(expected)
    sizes = np.linalg.norm(moves[:, SIZE:].reshape(SIZE, 10, -1), axis=2)
    assert np.all(sizes[indices[:, 0], np.arange(10)] > 0.8 * sizes.max(axis=0))
    assert chosen.flags is None


def test_class_weights_are_scikit_learns_and_a_zero_weight_leaves_an_example_out():
    from sklearn.utils.class_weight import compute_sample_weight

    data = task("softmax")[:40]
    for class_weight in ("balanced", {0: 3, 2: 0.5}):
        weights = compute_sample_weight(class_weight, data.raw_labels)
        found = select(data, class_weight=class_weight).problem.counts
        np.testing.assert_allclose(found, weights / weights.mean(), rtol=1e-6)
    some, rest = select(data, sample_weight=np.arange(40) >= 10), select(data[10:])
    np.testing.assert_allclose(some.measure.predict(data), rest.measure.predict(data))
    found, expected = (each.influential_examples(data[:3])[0] for each in (some, rest))
    np.testing.assert_array_equal(found, expected + 10)


def test_the_validation_risk_is_that_of_the_model():
    data = task("softmax")
    chosen = mf.select_model(data[:40], valid=data[40:], key=KEY, progress=False, output_scale=1e4)
    path = [each for each in candidates_of(chosen) if each.method == "lazy limit"]
    assert len(path) > 2 and path[0].valid_risk < 1.01 * min(each.valid_risk for each in path)
    assert path[0].valid_risk == pytest.approx(
        float(chosen.problem.risk(chosen.measure, data[40:])), 1e-4
    )


def test_least_squares_gives_the_predictions_of_weighted_ridge_regression():
    generator = np.random.default_rng(0)
    features, weights = (
        generator.standard_normal((40, 6)),
        np.r_[generator.gamma(3, 1, 30), [1] * 10],
    )
    targets = features[:, 0] + generator.standard_normal(40) / 9
    task = {"labels": targets, "weights": weights, "size": 30, "num_outputs": 1, "stiffness": 2.0}
    fit = LeastSquares(loss=mf.Squared(), **task).fit(features @ features.T)

    def ridge(weights):
        return (
            Ridge(0.5, fit_intercept=False)
            .fit(features[:30], targets[:30], weights)
            .predict(features)
        )

    expected = [ridge(weights[:30] * (np.arange(30) != i))[i] for i in range(30)]
    np.testing.assert_allclose(fit.predictions, expected, atol=1e-5)
    errors = (ridge(weights[:30]) - targets)[30:]
    assert fit.valid_risk == pytest.approx(np.mean(errors**2) / 2, rel=1e-4)


@pytest.mark.parametrize("num_outputs", [1, 3])
def test_the_response_of_a_kernel_with_a_diagonal_is_that_of_the_dense_matrix(num_outputs):
    generator = np.random.default_rng(num_outputs)
    factor, residual, counts = (
        generator.standard_normal((9, 4)),
        generator.random(9),
        np.arange(9.0),
    )
    roots = generator.standard_normal((9, num_outputs, num_outputs))
    response = KernelResponse(KernelSketch(factor, residual), 70.0, counts, roots @ roots.mT)
    kernel = 70 / 36 * np.kron(factor @ factor.T + np.diag(residual), np.eye(num_outputs))
    weights = np.einsum("ij,icd->icjd", np.diag(counts), roots @ roots.mT).reshape(kernel.shape)
    dense = np.linalg.solve(np.eye(len(kernel)) + kernel @ weights, kernel)
    blocks = np.einsum("icid->icd", dense.reshape(9, num_outputs, 9, num_outputs))
    np.testing.assert_allclose(response.diagonal(), blocks, atol=1e-8)
    np.testing.assert_allclose(response.multiply(roots[:, 0]).ravel(), dense @ roots[:, 0].ravel())
