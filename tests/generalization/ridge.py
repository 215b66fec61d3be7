"""A learner whose fits, and so whose gaps, NumPy can give in closed form.

With a linear neuron, the squared loss and the prior N(0, I), the Gibbs measure is N(w, I) around
the ridge solution w. The cloud w ± √k·e_j has that mean and that covariance.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import mfgnn as mf
from tests import own_parts

ALPHA = 6.0


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Ridge(mf.Learner):
    noise: float = 0.0
    converges: bool = True

    def tune(self, problem, key):
        return self

    def fit(self, problem, key):
        size = problem.schema.num_features
        identity = jnp.eye(size)
        features = problem.embedding.outputs({"weights": identity})[:, 0]
        weighted = problem.alpha * features.T * problem.weights
        with jax.default_matmul_precision("highest"):
            mean = jnp.linalg.solve(identity + weighted @ features, weighted @ problem.labels)
        if self.noise:
            mean += self.noise * jax.random.normal(key, mean.shape)
        params = {"weights": mean + size**0.5 * jnp.concatenate([identity, -identity])}
        return mf.Fit(problem.cloud(params), jnp.asarray(self.converges))


def as_graphs(features, labels):
    """Each row of features as a graph of one node."""
    return mf.GraphDataset.from_arrays(
        adjacency=[[[0]]] * len(labels), features=features[:, None], labels=labels, regression=True
    )


def draw(rng, *shape):
    """Bounded features and labels of a linear law with noise."""
    features = rng.uniform(-1, 1, (*shape, 3))
    return features, features[..., 0] + rng.uniform(-1, 1, shape)


class Generator:
    """A user's own source, of that law."""

    def sample(self, key, n):
        return as_graphs(*draw(np.random.default_rng(np.asarray(jax.random.key_data(key))), n))


def ridge_problem(size=30):
    data = as_graphs(*draw(np.random.default_rng(0), size))
    return mf.Problem(data, own_parts.LINEAR, ALPHA, loss="squared")


def arrays(problem):
    return np.float64(problem.data.graphs.nodes), np.float64(problem.data.labels)


def solve(features, labels):
    """The ridge weights of each sample along the leading axes."""
    scaled = ALPHA * features.mT / labels.shape[-1]
    return np.linalg.solve(np.eye(3) + scaled @ features, scaled @ labels[..., None])


def losses(weights, features, labels):
    return ((features @ weights)[..., 0] - labels) ** 2 / 2


def expected_gap(problem, n, replicates=40_000):
    """On samples of the problem's graphs, or of `Generator` if there is no problem."""
    rng = np.random.default_rng(1)
    if problem is None:
        train, test = draw(rng, replicates, n), draw(rng, replicates, 4 * n)
    else:
        test = arrays(problem)
        chosen = rng.integers(len(test[1]), size=(replicates, n))
        train = test[0][chosen], test[1][chosen]
    weights = solve(*train)
    # The gap of fixed weights has mean zero, and taking it off removes most of the noise.
    fixed = weights.mean(axis=0)
    tested, trained = (losses(weights, *part) - losses(fixed, *part) for part in (test, train))
    return mf.Estimate.from_terms(tested.mean(axis=1) - trained.mean(axis=1))


def agree(first, second):
    """Whether two independent estimates are within four standard errors."""
    return abs(first.value - second.value) < 4 * np.hypot(first.stderr, second.stderr)
