"""The bounds that need only the problem. docs/bounds.md has the proofs."""

import math

from mfgnn.generalization.bounding.bound import (
    Bound,
    checked_delta,
    judged,
    sample_size,
    why_not_a_sample,
)
from mfgnn.generalization.bounding.constants import Constants, constants
from mfgnn.measure.problem import Problem
from mfgnn.model.activations import ACTIVATIONS
from mfgnn.model.networks import Network
from mfgnn.model.neuron import Neuron

UNVERIFIED = {
    "loss": "The loss was examined only on a grid, which proves neither its limits nor convexity.",
    "model": "The model overrides a method of its base class, whose constants were used.",
}


def functional_derivative(problem: Problem, *, n: int | None = None, form: str = "pooled") -> Bound:
    """The paper's theorem: the expected gap of the Gibbs measure is at most 2ακ²/n, κ = M·M_ℓ'.

    Args:
        problem: The model, prior, loss, α and graphs.
        n: The sample size; by default the problem's own.
        form: ``"pooled"``, or the paper's ``"filter_norm"`` or ``"degree_ratio"``; see `constants`.
    """
    known, size = constants(problem, form=form), sample_size(problem, n)
    value = 2 * problem.alpha * known.lipschitz * known.lipschitz / size
    return judged(
        Bound(name="functional derivative", value=value, n=size, constants=known),
        failures=[
            why_unbounded(problem, known),
            why_not_convex(known),
            why_not_a_sample(problem, n),
        ],
        doubts=why_unverified(known),
    )


def rademacher(
    problem: Problem, *, delta: float = 0.05, n: int | None = None, form: str = "pooled"
) -> Bound:
    """The paper's Rademacher bound on the gap of the Gibbs measure, with probability 1 − δ:

        gap ≤ 4κ·√(ακ/n) + 3M_ℓ·√(log(2/δ)/(2n))

    Args:
        problem: The model, prior, loss, α and graphs.
        delta: δ, the probability of a sample on which the bound fails.
        n: The sample size; by default the problem's own.
        form: ``"pooled"``, or the paper's ``"filter_norm"`` or ``"degree_ratio"``; see `constants`.
    """
    delta = checked_delta(delta)
    known, size = constants(problem, form=form), sample_size(problem, n)
    value = rademacher_formula(known.lipschitz, known.loss_bound, problem.alpha, size, delta)
    return judged(
        Bound(name="Rademacher", value=value, delta=delta, n=size, constants=known),
        failures=[why_unbounded(problem, known), why_not_a_sample(problem, n)],
        doubts=why_unverified(known),
    )


def rademacher_formula(
    lipschitz: float, loss_bound: float, alpha: float, n: float, delta: float
) -> float:
    """4κ·√(ακ/n) + 3M_ℓ·√(log(2/δ)/(2n))."""
    complexity = 4 * lipschitz * math.sqrt(alpha * lipschitz / n)
    return complexity + 3 * loss_bound * math.sqrt(math.log(2 / delta) / (2 * n))


def why_not_convex(known: Constants) -> str:
    return "" if known.convex else "The loss is not convex in the prediction, as the proof needs."


def why_unverified(known: Constants) -> list[str]:
    return [UNVERIFIED[name] for name in known.unverified]


def why_unbounded(problem: Problem, known: Constants) -> str:
    """What makes κ infinite and what to change, or nothing if it is finite."""
    model = problem.model
    if math.isfinite(known.output_bound):
        if not math.isfinite(known.loss_bound):
            return "The loss is not finite for some |f| ≤ M."
        if not math.isfinite(known.slope_bound):
            return "The loss is not Lipschitz: it jumps, or has no finite slope, at some |f| ≤ M."
        return ""
    if math.isfinite(model.output_limit(1)) or (isinstance(model, Network) and problem.prior.walls):
        return (
            "The neuron exceeds its bound on a draw from the prior: state the true sup |Φ| as "
            "Neuron(..., bound=)."
        )
    if isinstance(model, Neuron):
        return "The neuron has no known bound: state sup |Φ| as Neuron(..., bound=)."
    if math.isinf(ACTIVATIONS[model.activation].bound):
        return f"The neuron is unbounded, because {model.activation} is: use a box prior (Uniform)."
    return "The neuron is unbounded, because its output weight is: set output_bound or a box prior."
