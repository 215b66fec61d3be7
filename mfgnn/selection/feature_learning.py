"""Trains a cloud at a small γ, whose neurons turn towards the directions that matter.

That beats every kernel where a few directions among many real-valued features carry the signal.
The cloud has a fixed budget and seldom mixes between its modes: it is a network, and need not be
the Gibbs measure.
"""

import dataclasses
import math
import warnings

import jax
import numpy as np
import optax
import scipy.sparse
from jax.sharding import Mesh

from mfgnn.dynamics.run import Run
from mfgnn.dynamics.simulate import simulate
from mfgnn.dynamics.two_timescale import TwoTimescale
from mfgnn.generalization.gap.linear_response import response_at, with_predictions
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.splits import fold_indices
from mfgnn.measure.problem import Problem, outputs_of, resample
from mfgnn.model.networks import Network
from mfgnn.model.neuron import Model, template_for
from mfgnn.selection.candidates import Candidate, rounded
from mfgnn.selection.fitted import Finalist
from mfgnn.selection.screening import Screening
from mfgnn.status import Status
from mfgnn.work import evaluation_work

# On the XOR mixture, the risk is level within a factor of two of each of these.
_NUM_PARTICLES, _NUM_STEPS, OUTPUT_SCALE, _BIAS_SCALE = 256, 300, 2.0, 0.7
# α/n. The next is tried while the gap is under this share of the risk.
_ALPHAS, _MAX_GAP = (1.0, 10.0, 100.0), 0.2
# α rises by this factor over this share of the steps, so that the neurons turn before they fit.
_ANNEALING, _ANNEALED_SHARE = 100, 0.25
# The multiplications of one neuron on all examples at which a run takes about half a minute. No
# built-in network's is longer, and no further α is tried after half of that.
_MAX_WORK = 2**22
# The linear response flatters a cloud that has not mixed, by up to a third of its risk. So one
# that seems to win by this share is cross-validated.
_MARGIN, _NUM_FOLDS = 0.03, 5


def has_real_features(data: Dataset) -> bool:
    """Whether some attribute has more than two values."""
    values = data.graphs.nodes[:, : len(data.schema.attributes)]
    if scipy.sparse.issparse(values):
        largest = values.max(axis=0).toarray().ravel()
        return bool(np.any(values.data != largest[values.indices]))
    return bool(np.any((values != values.min(axis=0)) & (values != values.max(axis=0))))


def small_scale_network(lazy: Problem, screening: Screening) -> Network | None:
    """The nodes' part of a network, with inputs, a bias and a pooled activation of order 1.

    It is None if training it would be over the budget.
    """
    model = lazy.model
    assert isinstance(model, Network)
    size = lazy.data.example_sizes.mean() if model.readout == "sum" else 1
    changes: dict = {
        "fingerprint": None,
        "input_scale": rounded(1 / screening.rms_norm(model)),
        "bias_scale": _BIAS_SCALE if model.bias else None,
        "intercept": rounded(size),
        "output_scale": rounded(OUTPUT_SCALE / size),
    }
    model = dataclasses.replace(model, **{x: changes[x] for x in changes.keys() - screening.fixed})
    return model if _work(model, lazy) <= _MAX_WORK else None


def _work(model: Model, problem: Problem) -> int:
    (size,) = template_for(model, problem.schema).shape
    is_network = isinstance(model, Network)
    cost = int(problem.data.example_sizes.sum()) if is_network else problem.embedding.cost
    return evaluation_work(cost, size - problem.num_outputs)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class CloudSearch:
    """Trains clouds within a fixed budget."""

    valid: Dataset | None
    key: jax.Array
    mesh: Mesh | None
    progress: bool

    def challenge(self, lazy: Finalist, model: Model) -> tuple[Finalist, list[Candidate]]:
        """The better of the lazy limit and the best cloud, and the clouds that were tried."""
        size, to_beat = len(lazy.problem.labels), (1 - _MARGIN) * lazy.candidate.score
        start, clouds = resample(lazy.problem, model=model), list[Finalist]()
        for alpha in _ALPHAS[: max(_MAX_WORK // (2 * _work(model, start)), 1)]:
            if not (cloud := self.fit(start.replace(alpha=rounded(alpha * size)))):
                break
            clouds.append(cloud)
            if cloud.response.value > _MAX_GAP * cloud.response.risk:
                break
        clouds.sort(key=lambda each: each.candidate.score)
        winner = lazy
        if clouds and clouds[0].candidate.score < to_beat:
            clouds[0] = self.cross_validated(clouds[0])
            if clouds[0].candidate.score < to_beat:
                winner = clouds[0]
        return winner, [each.candidate for each in clouds]

    def fit(self, problem: Problem) -> Finalist | None:
        """One cloud, or None if it diverges."""
        if (run := self._train(problem)).status == str(Status.DIVERGED):
            return None
        response, valid_risk = response_at(problem, run.averaged, whole=True), math.nan
        if self.valid is not None:
            valid_risk = float(problem.risk(run.averaged, self.valid))
        return Finalist(problem, run, response, valid_risk)

    def _train(self, problem: Problem) -> Run:
        alpha, steps = problem.alpha, int(_ANNEALED_SHARE * _NUM_STEPS)
        anneal = optax.exponential_decay(alpha / _ANNEALING, steps, _ANNEALING, end_value=alpha)
        # The result has the status.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return simulate(
                problem,
                key=self.key,
                integrator=TwoTimescale(),
                num_particles=_NUM_PARTICLES,
                num_steps=_NUM_STEPS,
                anneal=anneal,
                burn_in=_NUM_STEPS // 2,
                mesh=self.mesh,
                progress=self.progress,
            )

    def cross_validated(self, cloud: Finalist) -> Finalist:
        """Each fold keeps α/n. It only changes the counts, and so compiles nothing."""
        problem, left_out = cloud.problem, np.empty_like(cloud.response.shifts)
        size = len(left_out)
        for _, test in fold_indices(np.zeros(size), min(_NUM_FOLDS, size), self.key):
            counts = np.array(problem.counts)
            counts[test] = 0
            fold = resample(problem, counts=counts, alpha=problem.alpha * counts.mean())
            left_out[test] = np.asarray(outputs_of(fold, self._train(fold).averaged))[test]
        return cloud._replace(response=with_predictions(problem, cloud.response, left_out))
