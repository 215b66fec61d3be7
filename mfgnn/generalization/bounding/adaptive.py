"""A Rademacher bound that pays for the measured KL to the prior. docs/bounds.md has the proof."""

import math
import numbers

from mfgnn.errors import InputError
from mfgnn.generalization.bounding.bound import Bound, checked_delta, sample_size
from mfgnn.generalization.bounding.constants import constants
from mfgnn.generalization.bounding.theorems import why_unbounded
from mfgnn.gibbs.induced import induced_measure
from mfgnn.gibbs.measure import GibbsMeasure
from mfgnn.measure.base import Measure
from mfgnn.measure.problem import Problem

# Not an option: the union bound is void if the levels are chosen after seeing the data.
FIRST_LEVEL = 1 / 16


def rademacher_kl(
    problem: Problem,
    measure: Measure | float,
    *,
    delta: float = 0.05,
    n: int | None = None,
    form: str = "pooled",
) -> Bound:
    """With probability 1 − δ, for every measure m at once, however it was trained:

        gap ≤ 2κ·√(2K_j/n) + M_ℓ·√(log((j + 1)(j + 2)/δ)/(2n))

    Here K_j = 2^j/16 is the first of the levels j = 0, 1, … that is at least KL(m‖π).

    Args:
        problem: The model, prior, loss and graphs.
        measure: An exact Gibbs measure, or KL(m‖π) as a number. A cloud's own KL is infinite, so
            that of the Gibbs measure that it induces is used, and the bound is approximate.
            That needs a model and a prior that `solve_gibbs` takes.
        delta: δ, the probability of a sample on which the bound fails.
        n: The sample size; by default the problem's own.
        form: ``"pooled"``, or the paper's ``"filter_norm"`` or ``"degree_ratio"``; see `constants`.
    """
    delta = checked_delta(delta)
    known, size = constants(problem, form=form), sample_size(problem, n)
    reason = why_unbounded(problem, known)
    value, doubt = math.inf, ""
    if not reason:
        kl, doubt = _kl_to_prior(problem, measure)
        level = math.ceil(math.log2(max(kl / FIRST_LEVEL, 1)))
        complexity = 2 * known.lipschitz * math.sqrt(2 * FIRST_LEVEL * 2**level / size)
        confidence = math.log((level + 1) * (level + 2) / delta)
        value = complexity + known.loss_bound * math.sqrt(confidence / (2 * size))
    return Bound(
        name="Rademacher with measured KL",
        value=value,
        delta=delta,
        status="approximate" if doubt else "proved",
        n=size,
        constants=known,
        reason=reason or doubt,
    )


def _kl_to_prior(problem: Problem, measure: Measure | float) -> tuple[float, str]:
    """KL(m‖π), and why it is only approximate, if it is."""
    if isinstance(measure, numbers.Real) and 0 <= float(measure) < math.inf:
        return float(measure), ""
    if isinstance(measure, GibbsMeasure):
        problem.check_measure(measure)
        if measure.prior != problem.prior:
            raise InputError(f"The measure has {measure.prior}, and the problem {problem.prior}.")
        return float(measure.kl_to_prior), ""
    if isinstance(measure, Measure):
        induced = induced_measure(problem, measure)
        doubt = "The KL is that of the Gibbs measure that the cloud induces."
        doubt += "" if induced.converged else f" {induced.message}"
        return float(induced.measure.kl_to_prior), doubt
    raise InputError(f"Expected a measure, or its KL as a finite number ≥ 0, not {measure!r}.")
