"""How far leaving out each training example would move the prediction for a new one.

In the notation of `linear_response`, leaving out example i moves the prediction at x by

    H(x, i)·counts_i·(g_i + d_i·δ_i),

where H is that of the training and the new examples together, and the new ones have no weight.

References:
    Koh and Liang, "Understanding black-box predictions via influence functions", ICML 2017.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from mfgnn.arrays import evenly_spaced, take
from mfgnn.embedding.base import Embedding, expand_outputs, squeeze_outputs
from mfgnn.embedding.embed import embed, from_factors
from mfgnn.embedding.factors import stacked
from mfgnn.embedding.one_off import pooled_outputs
from mfgnn.generalization.gap.linear_response import RANKS, LinearResponse, fitted_outputs
from mfgnn.graphs.base import Dataset
from mfgnn.linalg import blocks
from mfgnn.linalg.covariance import Covariance
from mfgnn.linalg.features import StoredMatrix, for_outputs
from mfgnn.linalg.leave_one_out import KernelResponse, KernelSketch, LowRankResponse
from mfgnn.measure.base import Measure, checked_data
from mfgnn.measure.cloud import ParticleCloud, num_outputs_of
from mfgnn.measure.lazy import LazyMeasure
from mfgnn.measure.problem import Problem, in_target_units
from mfgnn.model.networks import split
from mfgnn.model.tasks import evaluate_loss
from mfgnn.solvers.lazy import kernel_rows

_MAX_PARTICLES = 4096


def influences(
    problem: Problem, measure: Measure, response: LinearResponse, data: Dataset
) -> Iterator[np.ndarray]:
    """For each new example, the shifts of its prediction: training examples × outputs."""
    data, size = checked_data(measure, data), len(problem.labels)
    fitted = fitted_outputs(problem, response)
    at = problem.loss, fitted, problem.labels
    slopes = expand_outputs(evaluate_loss(*at, "slope")).astype(float)
    curvatures = blocks.as_blocks(evaluate_loss(*at, "curvature")).astype(float)
    slopes += blocks.multiply(curvatures, response.shifts.ravel()).reshape(slopes.shape)
    counts = np.pad(np.asarray(problem.counts, float), (0, len(data)))
    weighted = problem.alpha, counts, np.pad(curvatures, ((0, len(data)), (0, 0), (0, 0)))
    matrix: KernelResponse | LowRankResponse
    if isinstance(measure, LazyMeasure):
        factor = np.vstack([kernel_rows(problem), kernel_rows(problem, data)])
        kernel = KernelSketch.of(factor, np.ones(len(factor)), problem.num_outputs)
        matrix = KernelResponse(kernel, *weighted)
    else:
        covariance = _joint_covariance(measure, problem.embedding, embed(problem.model, data))
        matrix = LowRankResponse.of(covariance, *weighted, RANKS[-1])
    pushes, zero = counts[:size, None] * slopes, in_target_units(problem, 0 * fitted[:1])
    for index in range(size, len(counts)):
        shifts = np.empty_like(slopes)
        for output in range(problem.num_outputs):
            unit = np.zeros((len(counts), problem.num_outputs))
            unit[index, output] = 1
            shifts[:, output] = (matrix.multiply(unit)[:size] * pushes).sum(axis=1)
        yield expand_outputs(in_target_units(problem, squeeze_outputs(shifts)) - zero)


def _joint_covariance(measure: Measure, *embeddings: Embedding) -> Covariance:
    """That of the examples of two embeddings together."""
    if embeddings[0].network:
        parts = (each.require_factors().on_host() for each in embeddings)
        return measure.covariance(from_factors(stacked(*parts)))
    assert isinstance(measure, ParticleCloud)
    cloud = take(measure, evenly_spaced(measure.num_particles, _MAX_PARTICLES))
    hidden = split(cloud.params, size := num_outputs_of(cloud) or 1)[0]
    pooled = np.vstack([pooled_outputs(each, hidden) for each in embeddings], dtype=np.float32)
    features = for_outputs(StoredMatrix((pooled.T,)), size)
    return dataclasses.replace(cloud.covariance(embeddings[1]), features=features)
