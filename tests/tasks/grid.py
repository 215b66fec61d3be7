"""Gibbs measures of several outputs on a grid. It uses none of the package's kernels or losses."""

import itertools
from types import SimpleNamespace

import numpy as np
import scipy.linalg
import scipy.special

import mfgnn as mf
from tests import dense_network


def random_nodes(seed, size=24, num_features=1, num_classes=3, **options):
    """A weighted graph whose classes depend on the first feature."""
    generator = np.random.default_rng(seed)
    upper = np.triu(generator.random((size, size)) < 3 / size, 1) * generator.gamma(2, 1, (size,))
    features = generator.standard_normal((size, num_features))
    ranks = np.argsort(np.argsort(features[:, 0] + generator.standard_normal(size)))
    arguments = {"features": features, "labels": ranks * num_classes // size} | options
    return mf.NodeDataset.from_arrays(adjacency=upper + upper.T, **arguments)


def random_graphs(seed, size=24, num_features=1, num_classes=3):
    """Weighted graphs of one to five nodes, likewise."""
    generator = np.random.default_rng(seed)
    sizes, means = generator.integers(1, 6, size), generator.standard_normal(size)
    upper = [
        np.triu(generator.gamma(1, 1, (k, k)) * (generator.random((k, k)) < 0.6), 1) for k in sizes
    ]
    ranks = np.argsort(np.argsort(means + generator.standard_normal(size)))
    return mf.GraphDataset.from_arrays(
        adjacency=[half + half.T for half in upper],
        features=[
            generator.normal(m, 0.5, (k, num_features)) for m, k in zip(means, sizes, strict=True)
        ],
        labels=ranks * num_classes // size,
    )


class Grid:
    """A problem with tanh and the prior N(0, I), with u on a grid in the span of Z."""

    def __init__(self, problem, points=41, reach=7.0):
        model, self.alpha, self.num_outputs = problem.model, problem.alpha, problem.num_outputs
        nodes, pooling = dense_network.factors(model, problem.data)
        types, inverse = np.unique(nodes.round(12), axis=0, return_inverse=True)
        pooling = np.transpose([np.bincount(inverse.ravel(), row) for row in pooling]).T
        types = types @ scipy.linalg.orth(types.T, 1e-9)
        hidden = np.array(
            list(itertools.product(np.linspace(-reach, reach, points), repeat=types.shape[1]))
        )
        self.log_prior = scipy.special.log_softmax(-np.square(hidden).sum(axis=1) / 2)
        self.features = model.output_scale * (pooling @ np.tanh(types @ hidden.T) + model.intercept)
        self.bound, self.labels = model.output_bound, problem.data.labels.astype(float)
        self.has_classes = problem.data.classes is not None

    def output_moments(self, natural):
        """log E exp(s·a), and the mean and variance of a under that tilt, for each s."""
        if self.bound is None:
            return natural**2 / 2, natural, np.ones_like(natural)
        raw = np.linspace(-7, 7, 57)
        weight = self.bound * np.tanh(raw / self.bound)
        exponents = natural[..., None] * weight + scipy.special.log_softmax(-(raw**2) / 2)
        masses = scipy.special.softmax(exponents, axis=-1)
        mean = masses @ weight
        return scipy.special.logsumexp(exponents, axis=-1), mean, masses @ weight**2 - mean**2

    def loss(self, f):
        """ℓ, its gradient and its Hessian for each example."""
        y, identity = self.labels.reshape(len(f), -1), np.eye(self.num_outputs)
        if not self.has_classes:
            residual = np.nan_to_num(f - y)
            return np.square(residual).sum(1) / 2, residual, ~np.isnan(y)[:, None] * identity
        if self.num_outputs == 1:
            wrong = scipy.special.expit(-y * f)
            return np.logaddexp(0, -y * f)[:, 0], -y * wrong, (wrong - wrong**2)[:, None]
        p, one_hot = scipy.special.softmax(f, axis=1), identity[y[:, 0].clip(0).astype(int)]
        values = scipy.special.logsumexp(f, axis=1) - (f * one_hot).sum(axis=1)
        return values, p - one_hot, p[:, None] * identity - p[:, None] * p[:, :, None]

    def at(self, theta, weights):
        log_partition, mean, variance = self.output_moments(self.features.T @ theta)
        exponents = self.log_prior + log_partition.sum(axis=1)
        mass = scipy.special.softmax(exponents)
        f = self.features @ (mass[:, None] * mean)
        kl, losses = np.vdot(theta, f) - scipy.special.logsumexp(exponents), self.loss(f)[0]
        objective = weights @ losses + kl / self.alpha
        return SimpleNamespace(**locals(), predictions=f.squeeze())

    def covariance(self, state):
        root = (self.features[:, None] * (state.mean.T * state.mass**0.5)).reshape(state.f.size, -1)
        total = root @ root.T - np.outer(state.f, state.f)
        for output, variance in enumerate(state.variance.T):
            own = slice(output, None, self.num_outputs)
            total[own, own] += (self.features * (state.mass * variance)) @ self.features.T
        return total

    def fit(self, counts=None):
        """Damped Newton steps on θ + α·w·ℓ'(f) = 0."""
        counts = np.ones(len(self.labels)) if counts is None else counts
        weights = counts / counts.sum()
        state = self.at(np.zeros((len(weights), self.num_outputs)), weights)
        for _ in range(100):
            _, slopes, curvatures = self.loss(state.f)
            residual = state.theta + self.alpha * weights[:, None] * slopes
            if np.abs(residual).max() < 1e-9:
                return state
            scaled = scipy.linalg.block_diag(*(self.alpha * weights[:, None, None] * curvatures))
            matrix = np.eye(residual.size) + scaled @ self.covariance(state)
            step = np.linalg.solve(matrix, residual.ravel()).reshape(residual.shape)
            while (new := self.at(state.theta - step, weights)).objective > state.objective + 1e-12:
                step /= 2
            state = new
        raise AssertionError("The grid solver did not converge.")

    def leave_one_out(self):
        """How far each example's prediction and loss move when it is left out."""
        full, refits = self.fit(), [self.fit(1 - row) for row in np.eye(len(self.labels))]
        shifts = [each.predictions[i] - full.predictions[i] for i, each in enumerate(refits)]
        terms = [each.losses[i] - full.losses[i] for i, each in enumerate(refits)]
        return np.array(shifts), np.array(terms)

    def exchange(self, generator, n):
        """An unbiased estimate of the expected gap, from samples that differ in one example."""
        old, new, *shared = generator.integers(len(self.labels), size=n + 1)
        first, second = (
            self.fit(np.bincount([*shared, last], minlength=len(self.labels))).losses
            for last in (old, new)
        )
        return (first[new] - second[new] + second[old] - first[old]) / 2
