"""A bound on the gap, with what it claims and what it rests on."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from mfgnn.arguments import count
from mfgnn.errors import InputError
from mfgnn.generalization.bounding.constants import Constants
from mfgnn.measure.problem import Problem


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Bound:
    """A bound on the gap between the population risk and the training risk.

    Attributes:
        name: What tables and figures call it.
        value: The bound. It is infinite where an assumption that its proof needs fails.
        stderr: The Monte Carlo standard error, for a bound that averages over replicates.
        side: Whether it is an ``"upper"`` or a ``"lower"`` bound.
        delta: None for a bound on the expected gap. Otherwise it bounds the gap of one sample,
            with probability at least 1 − δ.
        status: ``"proved"`` if the proof applies. ``"approximate"`` if something in it was only
            estimated: a cloud stood in for the Gibbs measure, a fit did not converge, or a
            constant was read off a grid. ``"heuristic"`` if no theorem backs the number.
            ``"not applicable"`` if an assumption of the proof fails; the value is then infinite.
        n: The sample size.
        constants: The constants of the problem.
        reason: Why it is not proved; otherwise empty.
    """

    name: str
    value: float
    stderr: float = 0.0
    side: Literal["upper", "lower"] = "upper"
    delta: float | None = None
    status: Literal["proved", "approximate", "heuristic", "not applicable"] = "proved"
    n: float
    constants: Constants
    reason: str = ""

    @property
    def holds(self) -> str:
        """``"in expectation"``, or ``"with probability 0.95"`` for δ = 0.05."""
        return "in expectation" if self.delta is None else f"with probability {1 - self.delta:.12g}"

    @property
    def failed(self) -> tuple[str, ...]:
        """Those of the paper's five assumptions that fail; not every bound needs them all."""
        return self.constants.failed

    @property
    def from_sample(self) -> tuple[str, ...]:
        """The constants and features that were taken from the data; see `Constants`."""
        return self.constants.from_sample

    def __str__(self) -> str:
        lines = [self._claim()]
        if self.reason:
            lines.append(self.reason)
        if self.failed:
            lines.append(f"Assumptions that fail: {', '.join(self.failed)}.")
        if self.from_sample:
            lines.append(f"Read off the sample: {', '.join(self.from_sample)}.")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Bound({self._claim()})"

    def _claim(self) -> str:
        relation = "≤" if self.side == "upper" else "≥"
        error = f" ± {self.stderr:.2g}" if self.stderr else ""
        return f"{self.name}: gap {relation} {self.value:.4g}{error} {self.holds}, {self.status}"


def judged(
    bound: Bound,
    *,
    failures: Sequence[str] = (),
    guesses: Sequence[str] = (),
    doubts: Sequence[str] = (),
) -> Bound:
    """The bound with its status and reason. Empty strings are ignored.

    Args:
        bound: The value of the formula.
        failures: The assumptions that fail, which make it not applicable.
        guesses: The assumptions that nothing supports, which make it a heuristic.
        doubts: The assumptions that hold only approximately.
    """
    if not any(failures) and not math.isfinite(bound.value):
        failures = ["The value is not finite: a fit diverged, or a constant overflowed."]
    if any(failures):
        value = math.inf if bound.side == "upper" else -math.inf
        reason = " ".join(filter(None, failures))
        return dataclasses.replace(
            bound, value=value, stderr=0.0, status="not applicable", reason=reason
        )
    status: Any = "heuristic" if any(guesses) else "approximate" if any(doubts) else "proved"
    reason = " ".join(filter(None, [*guesses, *doubts]))
    return dataclasses.replace(bound, status=status, reason=reason)


def why_not_a_sample(problem: Problem, n: int | None) -> str:
    """The proofs take n independent graphs of equal weight. With ``n=`` the counts are not used."""
    if n is None and np.any(np.asarray(problem.counts) % 1):
        return "The counts are not whole numbers, so they are weights and not a sample."
    return ""


def sample_size(problem: Problem, n: int | None) -> float:
    """``n`` if it is given, and else the sum of the problem's counts."""
    return float(problem.sample_size) if n is None else float(count("n", n))


def checked_delta(delta: Any) -> float:
    """δ as a float, if it is a probability strictly between 0 and 1."""
    if not (isinstance(delta, numbers.Real) and 0 < float(delta) < 1):
        raise InputError(
            f"delta must lie strictly between 0 and 1 (0.05 for 95% confidence), not {delta!r}."
        )
    return float(delta)
