"""Gibbs measures for features of any size in one or two dimensions, by Gauss–Legendre panels.

The panels are in polar coordinates, and shrink towards the origin and towards each line u·z = 0.
Of the solver it uses only the integral over the output weight, which has a test of its own.
"""

from typing import NamedTuple

import numpy as np
import scipy.special

import mfgnn as mf
from mfgnn.gibbs.output_weight import OutputWeight
from tests.gibbs.brute_force import pooled


class Truth(NamedTuple):
    inner: np.ndarray
    mass: np.ndarray
    first: np.ndarray
    """mass·E[a | u]."""
    predictions: np.ndarray
    risk: float
    kl: float
    objective: float


def paths(features, labels):
    """Path graphs, from features of graphs × nodes × columns."""
    graphs, nodes, _ = np.shape(features)
    adjacency = np.tile(np.eye(nodes, k=1) + np.eye(nodes, k=-1), (graphs, 1, 1))
    return mf.GraphDataset.from_arrays(adjacency=adjacency, features=features, labels=labels)


def panels(edges, order):
    nodes, weights = np.polynomial.legendre.leggauss(order)
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (1 + nodes)).ravel(), (half * weights).ravel()


def directions(types, walls, finest, order):
    if types.shape[1] == 1:
        return np.array([[1.0], [-1.0]]), np.ones(2)
    lines = np.arctan2(types[:, 0], -types[:, 1])
    corners = [np.arctan2(y, x) for x in walls or () for y in walls]
    breaks = np.unique(np.concatenate([lines, lines + np.pi, corners]) % (2 * np.pi))
    edges = [np.linspace(breaks[0], breaks[0] + 2 * np.pi, 49), breaks]
    for start, stop in zip(breaks, [*breaks[1:], breaks[0] + 2 * np.pi], strict=True):
        steps = finest * 3.0 ** np.arange(30)
        steps = steps[steps < (stop - start) / 2]
        edges += [start + steps, stop - steps]
    angles, weights = panels(np.unique(np.concatenate(edges)), order)
    return np.column_stack([np.cos(angles), np.sin(angles)]), weights


def rule(problem, order, reach):
    """Points u and the logarithms of their prior masses. A box must hold the origin."""
    types, walls = problem.model.node_embeddings(problem.data.graphs), problem.prior.walls
    size = np.ptp(walls) / 4 if walls else problem.prior.std
    finest = min(0.3 / (size * np.linalg.norm(types, axis=1).max()), 0.1)
    units, weights = directions(types, walls, finest, order)
    if walls:
        lengths = np.maximum(walls[0] / units.T, walls[1] / units.T).min(axis=0)
        outer = np.concatenate([np.linspace(0, 1, 9), 1 - 3.0 ** -np.arange(3, 8)])
    else:
        lengths, outer = np.full(len(units), size * reach), np.linspace(0, 1, int(reach) + 1)
    graded = 2.0 ** np.arange(np.log2(finest / reach / 8), -3)
    shares, along = panels(np.unique(np.concatenate([graded, outer])), order)
    radii, dimension = np.outer(lengths, shares), types.shape[1]
    volumes = np.outer(weights * lengths, along) * radii ** (dimension - 1)
    log_prior = np.log(volumes) - (0 if walls else (radii / size) ** 2 / 2)
    inner = (radii[..., None] * units[:, None]).reshape(-1, dimension)
    return inner, scipy.special.log_softmax(log_prior.ravel())


def solve(problem, start, *, order=10, reach=9.0):
    """Damped Newton steps from the dual variables ``start``, which cannot change the optimum."""
    inner, log_prior = rule(problem, order, reach)
    blocks = np.array_split(inner, 1 + len(inner) // 2**14)
    table = np.hstack([pooled(problem.model, problem.data, block) for block in blocks])
    output, alpha = OutputWeight(problem.prior, problem.model.output_bound), problem.alpha
    labels = np.asarray(problem.data.labels, float)
    shares = np.asarray(problem.counts, float)
    shares = shares / shares.sum()

    def loss(values):
        if isinstance(problem.loss, mf.Squared):
            return (values - labels) ** 2 / 2, values - labels, np.ones_like(values)
        wrong = scipy.special.expit(-labels * values)
        return np.logaddexp(0, -labels * values), -labels * wrong, wrong * (1 - wrong)

    def at(theta):
        tilt, mean, variance = output.cumulants(theta @ table)
        log_normaliser = scipy.special.logsumexp(log_prior + tilt)
        mass = np.exp(log_prior + tilt - log_normaliser)
        predictions = table @ (mass * mean)
        risk, kl = shares @ loss(predictions)[0], theta @ predictions - log_normaliser
        truth = Truth(inner, mass, mass * mean, predictions, risk, kl, risk + kl / alpha)
        second = table * (mass * (variance + mean**2)) @ table.T
        return truth, second - np.outer(predictions, predictions)

    theta = np.asarray(start, float)
    truth, covariance = at(theta)
    for _ in range(30):
        _, slopes, curvatures = loss(truth.predictions)
        residual = theta + alpha * shares * slopes
        jacobian = (alpha * shares * curvatures)[:, None] * covariance
        step = np.linalg.solve(np.eye(len(theta)) + jacobian, -residual)
        if step @ covariance @ step < 1e-13 and np.abs(residual).max() < 1e-6 * alpha:
            return truth
        for _ in range(20):
            if (trial := at(theta + step))[0].objective <= truth.objective + 1e-11:
                break
            step /= 2
        else:
            break
        theta, (truth, covariance) = theta + step, trial
    raise AssertionError("The polar-grid solver did not converge.")


def random_problem(seed):
    """Eight small graphs in one or two dimensions, with every other choice drawn as well."""
    generator = np.random.default_rng(seed)

    def pick(*options):
        return options[generator.integers(len(options))]

    network, columns = pick((mf.GCN, 1), (mf.GCN, 2), (mf.GCN, 2), (mf.MPGNN, 1))
    features = generator.normal(0, 0.5**0.5, (8, pick(1, 3), columns))
    features = pick(features, np.abs(features))
    features[..., : pick(1, 2, 2)] *= 10 ** generator.uniform(-2, 4)
    model = network(
        readout=pick("mean", "sum"),
        output_bound=pick(1.0, None),
        activation=pick("tanh", "tanh", "tanh", "tanh", "sigmoid", "relu"),
    )
    return mf.Problem(
        paths(features, generator.permutation([-1, 1] * 4)),
        model,
        10 ** generator.uniform(0, 5),
        loss=pick("logistic", "squared"),
        prior=pick(mf.Gaussian(), mf.Gaussian(), mf.Uniform(), mf.Uniform(-0.5, 2.0)),
    )
