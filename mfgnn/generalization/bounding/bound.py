"""A bound on the gap, with what it claims and what it rests on."""

import dataclasses
import numbers
from typing import Any, Literal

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
        status: ``"proved"``; ``"approximate"`` if a cloud stood in for the Gibbs measure or a fit
            did not converge; or ``"heuristic"`` if no theorem backs the number.
        n: The sample size.
        constants: The constants of the problem.
        reason: Why the value is not finite, or why it is not proved; otherwise empty.
    """

    name: str
    value: float
    stderr: float = 0.0
    side: Literal["upper", "lower"] = "upper"
    delta: float | None = None
    status: Literal["proved", "approximate", "heuristic"] = "proved"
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
        """The constants that were read off the data, and so are assumed of the population."""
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
