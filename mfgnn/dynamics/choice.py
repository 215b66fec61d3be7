"""The built-in integrators by name, and the one that suits a problem."""

import numpy as np

from mfgnn.dynamics.integrators import BAOAB, MALA, EulerMaruyama, Integrator, LeimkuhlerMatthews
from mfgnn.dynamics.two_timescale import TwoTimescale, why_unsupported
from mfgnn.embedding.one_off import pooled_outputs
from mfgnn.linalg import blocks
from mfgnn.measure.problem import Problem, label_scale
from mfgnn.model.networks import Network, output_weight_on_host, split
from mfgnn.model.neuron import head_of, template_for
from mfgnn.model.priors import scattered_values
from mfgnn.model.tasks import evaluate_loss

INTEGRATORS: dict[str, type[Integrator]] = {
    "baoab": BAOAB,
    "two-timescale": TwoTimescale,
    "leimkuhler-matthews": LeimkuhlerMatthews,
    "euler-maruyama": EulerMaruyama,
    "mala": MALA,
}
# At this coupling BAOAB takes six times as many steps, which is what a solve adds to a step.
_MAX_COUPLING = 500
# A fluctuation of this share of the labels biases the predictions by about half its square, 2%.
_MAX_FLUCTUATION = 0.2
_NUM_DRAWS = 64


def integrator_name(integrator: Integrator | None) -> str | None:
    """Its key in `INTEGRATORS`, or None for a user's own."""
    return next((name for name, kind in INTEGRATORS.items() if type(integrator) is kind), None)


def choose_integrator(problem: Problem, num_particles: int) -> Integrator:
    """`BAOAB`, unless the coupling through the predictions makes it slow or its width too small."""
    if (head := head_of(problem.model)) is None:
        return BAOAB()
    coupling, variance = _coupling(problem, head)
    fluctuation = (variance / (1 + coupling) / num_particles) ** 0.5
    is_needed = coupling > _MAX_COUPLING or fluctuation > _MAX_FLUCTUATION * label_scale(problem)
    return TwoTimescale() if is_needed and not why_unsupported(problem) else BAOAB()


def skeleton_tolerance(
    problem: Problem, integrator: Integrator, given: float | None
) -> float | None:
    """The given one, or less where a solve would resolve the directions that a skeleton omits."""
    if not (given and integrator.solves_output_weights and isinstance(problem.model, Network)):
        return given
    # Their eigenvalues in D·K add up to about tolerance²·coupling.
    return min(given, (1 + _coupling(problem, problem.model)[0]) ** -0.5)


@np.errstate(all="ignore")
def _coupling(problem: Problem, head: Network) -> tuple[float, float]:
    """α·mean ℓ''·Var Φ at the prior and at f = 0, and the mean of Var Φ.

    If all neurons' outputs lay along one direction, the first would be the eigenvalue of D·K.
    """
    size = problem.num_outputs
    generator, shape = np.random.default_rng(0), template_for(problem.model, problem.schema).shape
    draws = scattered_values(problem.prior, generator, np.ones(_NUM_DRAWS), shape)
    if problem.prior.walls:
        draws = generator.uniform(*problem.prior.walls, draws.shape)
    hidden, raw = split(draws.astype(np.float32), size)
    spread = output_weight_on_host(head, raw).var(axis=0).max()
    features = pooled_outputs(problem.embedding, hidden, once=True)
    variances = spread * np.square(features).mean(axis=1)

    labels, weights = np.asarray(problem.labels), np.asarray(problem.weights)
    silent = np.zeros((len(labels), size) if size > 1 else len(labels), np.float32)
    curvatures = blocks.as_blocks(evaluate_loss(problem.loss, silent, labels, "curvature"))
    coupling = problem.alpha * (weights * variances) @ curvatures.max(axis=(1, 2))
    return float(coupling), float(weights @ variances)
