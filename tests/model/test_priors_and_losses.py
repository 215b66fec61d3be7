import jax
import numpy as np
import pytest
import scipy.stats

import mfgnn as mf
from mfgnn.model.tasks import as_loss


@pytest.mark.parametrize(
    ("prior", "law"),
    [(mf.Gaussian(2.0), scipy.stats.norm(0, 2)), (mf.Uniform(-1, 3), scipy.stats.uniform(-1, 4))],
)
def test_a_prior_is_its_law(prior, law):
    points = np.float32([-2, -0.5, 0, 2.9, 3.5])
    np.testing.assert_allclose(prior.log_density(points), law.logpdf(points), rtol=1e-6)
    assert scipy.stats.kstest(prior.sample(jax.random.key(0), (5000,)), law.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        ("Logistic", lambda f, y: np.logaddexp(0, -y * f)),
        ("squared", lambda f, y: (f - y) ** 2 / 2),
        (lambda f, y: (f - y) ** 4, lambda f, y: (f - y) ** 4),
    ],
)
def test_a_loss_and_its_derivatives_follow_the_formula(loss, formula):
    loss, step = as_loss(loss), 1e-4
    values, labels = np.array([-90, -1.5, 0, 0.3, 4]), np.array([1.0, -1, 1, -1, 1])
    below, at, above = (formula(values + shift, labels) for shift in (-step, 0, step))
    np.testing.assert_allclose(loss(values, labels), at, rtol=1e-5)
    np.testing.assert_allclose(loss.slope(values, labels), (above - below) / (2 * step), rtol=1e-4)
    curvature = (above - 2 * at + below) / step**2
    np.testing.assert_allclose(loss.curvature(values, labels), curvature, rtol=1e-3, atol=1e-4)
