"""The two bounds through the divergence between the fits of a replace-one pair."""

import math
from typing import Any, Protocol, runtime_checkable

import numpy as np

from mfgnn.errors import InputError
from mfgnn.estimate import Estimate
from mfgnn.generalization.bounding.bound import Bound
from mfgnn.generalization.bounding.constants import constants
from mfgnn.generalization.bounding.theorems import NOT_CONVEX, why_unbounded
from mfgnn.measure.problem import Problem


@runtime_checkable
class Pairs(Protocol):
    """What these bounds read from the result of `gap.replace_one`."""

    @property
    def kl(self) -> Any: ...
    @property
    def symmetrised_kl(self) -> Any: ...
    @property
    def n(self) -> int: ...
    @property
    def alpha(self) -> float: ...
    @property
    def exact(self) -> bool: ...
    @property
    def unconverged(self) -> int: ...


def kl_upper(problem: Problem, pairs: Pairs, *, form: str = "pooled") -> Bound:
    """The paper's upper bound on the expected gap: √2·κ·E √KL(m(μ_n) ‖ m(μ_n,(1))).

    Clouds have no KL. For them it is κ·E √KL_sym, which Pinsker's inequality gives as well, with
    the approximate KL_sym of their predictions.

    Args:
        problem: The problem that was given to `gap.replace_one`.
        pairs: What that returned. The standard error covers its replicates.
        form: ``"pooled"``, or the paper's ``"filter_norm"`` or ``"degree_ratio"``; see `constants`.
    """
    known, doubt = constants(problem, form=form), _doubt(problem, pairs)
    squares = pairs.symmetrised_kl if pairs.kl is None else 2 * np.asarray(pairs.kl)
    # Rounding, and the noise of a cloud, can leave a tiny divergence below zero.
    distance = Estimate.from_terms(np.sqrt(np.maximum(squares, 0)))
    reason = why_unbounded(problem, known)
    return Bound(
        name="upper bound through √KL",
        value=math.inf if reason else known.lipschitz * distance.value,
        stderr=0.0 if reason else known.lipschitz * distance.stderr,
        status="approximate" if doubt else "proved",
        n=float(pairs.n),
        constants=known,
        reason=reason or doubt,
    )


def kl_lower(problem: Problem, pairs: Pairs) -> Bound:
    """The paper's lower bound on the expected gap: n/(2α)·E KL_sym(m(μ_n), m(μ_n,(1))).

    It holds for the Gibbs measure of a convex loss, and needs no bounded neuron.

    Args:
        problem: The problem that was given to `gap.replace_one`.
        pairs: What that returned. The standard error covers its replicates.
    """
    known, doubt = constants(problem), _doubt(problem, pairs)
    lower = Estimate.from_terms(pairs.n / (2 * pairs.alpha) * np.asarray(pairs.symmetrised_kl))
    return Bound(
        name="lower bound through symmetrised KL",
        value=lower.value if known.convex else -math.inf,
        stderr=lower.stderr if known.convex else 0.0,
        side="lower",
        status="approximate" if doubt else "proved",
        n=float(pairs.n),
        constants=known,
        reason=doubt if known.convex else NOT_CONVEX,
    )


def _doubt(problem: Problem, pairs: Pairs) -> str:
    """Why these pairs give only an approximation, if they do."""
    if not isinstance(pairs, Pairs):
        raise InputError(f"This bound takes the result of gap.replace_one, not {pairs!r}.")
    if not math.isclose(pairs.alpha, problem.alpha, rel_tol=1e-6):
        raise InputError(
            f"The pairs were fitted at alpha={pairs.alpha:g} and the problem has "
            f"alpha={problem.alpha:g}: pass the problem that gap.replace_one was given."
        )
    if not pairs.exact:
        return "The divergences treat each fit as the Gibbs measure of its sample."
    return f"{pairs.unconverged} fits did not converge." if pairs.unconverged else ""
