"""The two bounds through the divergence between the fits of a replace-one pair."""

import dataclasses
import math
from typing import Any, Protocol, runtime_checkable

import numpy as np

from mfgnn.errors import InputError
from mfgnn.estimate import Estimate
from mfgnn.generalization.bounding.bound import Bound, judged
from mfgnn.generalization.bounding.constants import Constants, constants
from mfgnn.generalization.bounding.theorems import (
    UNVERIFIED,
    why_not_convex,
    why_unbounded,
    why_unverified,
)
from mfgnn.generalization.estimating.pairs import Origin, ReplaceOne
from mfgnn.learners.exact import Exact
from mfgnn.learners.langevin import Langevin
from mfgnn.learners.sgd import SGD
from mfgnn.measure.problem import Problem

_NO_KL = (
    "The fits are single networks, whose KL is infinite. Only Gibbs measures have a KL that their "
    "predictions imply: train with Exact or Langevin."
)
_UNKNOWN_LEARNER = "It is not known whether this learner's fits are the problem's Gibbs measures."
_CLOUDS = "The divergences treat each fit as the Gibbs measure of its sample."
# The bound can be attained, so a cloud's noise may put it a little under the gap.
_SLACK = 0.9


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

    Clouds have no KL. For those of `Langevin` it is κ·E √KL_sym, which Pinsker's inequality gives
    as well, with the approximate KL_sym of their predictions. It does not apply to `SGD`.

    Args:
        problem: The problem that was given to `gap.replace_one`.
        pairs: What that returned. The standard error covers its replicates.
        form: ``"pooled"``, or the paper's ``"filter_norm"`` or ``"degree_ratio"``; see `constants`.
    """
    known, origin = _checked(problem, pairs, form)
    squares = pairs.symmetrised_kl if pairs.kl is None else 2 * np.asarray(pairs.kl)
    # Rounding, and the noise of a cloud, can leave a tiny divergence below zero.
    distance = Estimate.from_terms(np.sqrt(np.maximum(squares, 0)))
    value, stderr = known.lipschitz * distance.value, known.lipschitz * distance.stderr
    failures, guesses = [why_unbounded(problem, known)], []
    if isinstance(pairs, ReplaceOne) and origin and not pairs.exact:
        # For Gibbs measures the bound holds pair by pair, so the pairs themselves can refute it.
        change = np.abs(pairs.terms).mean()
        if origin.is_from(SGD):
            failures.append(_NO_KL)
        elif value < _SLACK * change:
            failures.append(
                f"The fits are not Gibbs measures: their losses change by {change:.2g}, and the "
                f"KL that their predictions imply allows only {value:.2g}."
            )
        elif not origin.is_from(Langevin):
            guesses.append(_UNKNOWN_LEARNER)
    name, n = "upper bound through √KL", float(pairs.n)
    return judged(
        Bound(name=name, value=value, stderr=stderr, n=n, constants=known),
        failures=failures,
        guesses=guesses,
        doubts=[*_doubts(pairs), *why_unverified(known)],
    )


def kl_lower(problem: Problem, pairs: Pairs) -> Bound:
    """The paper's lower bound on the expected gap: n/(2α)·E KL_sym(m(μ_n), m(μ_n,(1))).

    It holds for the Gibbs measure of a convex loss, and needs no bounded neuron.

    Args:
        problem: The problem that was given to `gap.replace_one`.
        pairs: What that returned. The standard error covers its replicates.
    """
    known, origin = _checked(problem, pairs, "pooled")
    lower = Estimate.from_terms(pairs.n / (2 * pairs.alpha) * np.asarray(pairs.symmetrised_kl))
    # A true KL is tied to the gap only at the problem's own α and loss.
    is_unknown = pairs.exact and origin and not origin.is_from(Exact)
    name, n = "lower bound through symmetrised KL", float(pairs.n)
    return judged(
        Bound(
            name=name, value=lower.value, stderr=lower.stderr, side="lower", n=n, constants=known
        ),
        failures=[why_not_convex(known)],
        guesses=[_UNKNOWN_LEARNER if is_unknown else ""],
        doubts=[*_doubts(pairs), UNVERIFIED["loss"] if "loss" in known.unverified else ""],
    )


def _doubts(pairs: Pairs) -> list[str]:
    return [
        "" if pairs.exact else _CLOUDS,
        f"{pairs.unconverged} fits did not converge." if pairs.unconverged else "",
    ]


def _checked(problem: Problem, pairs: Pairs, form: str) -> tuple[Constants, Origin | None]:
    """The constants for these pairs, and their origin unless they were built by hand."""
    known = constants(problem, form=form)
    if not isinstance(pairs, Pairs):
        raise InputError(f"This bound takes the result of gap.replace_one, not {pairs!r}.")
    if not math.isclose(pairs.alpha, problem.alpha, rel_tol=1e-6):
        raise InputError(
            f"The pairs were fitted at alpha={pairs.alpha:g} and the problem has "
            f"alpha={problem.alpha:g}: pass the problem that gap.replace_one was given."
        )
    origin = pairs._origin if isinstance(pairs, ReplaceOne) else None
    if origin is None:
        return known, None
    for name in ("model", "prior", "loss"):
        if (fitted := getattr(origin.problem, name)) != (given := getattr(problem, name)):
            raise InputError(
                f"The pairs were fitted with the {name} {fitted} and the problem has {given}: "
                "pass the problem that gap.replace_one was given."
            )
    # The source's graphs may be larger than the problem's own.
    both = known, constants(origin.problem, form=form)
    worst = max(both, key=lambda each: (not each.convex, each.lipschitz))
    from_sample = tuple(dict.fromkeys(name for each in both for name in each.from_sample))
    return dataclasses.replace(worst, from_sample=from_sample), origin
