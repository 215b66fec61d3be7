"""A measured value with its standard error."""

import dataclasses
import math
import statistics
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mfgnn.errors import InputError


class GapHistory(NamedTuple):
    """An estimate of the gap along training, with a last axis of the recorded steps.

    Attributes:
        step: The steps of `Langevin`, or the epochs of `SGD`.
        value: The gap of the cloud at that step.
        stderr: Its standard error.
        terms: The numbers that were averaged, with a row for each replicate or fold.
        risk: The mean training risk. With ``value`` it adds up to the risk on new examples.
    """

    step: np.ndarray
    value: np.ndarray
    stderr: np.ndarray
    terms: np.ndarray
    risk: np.ndarray


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Estimate:
    """A value with its standard error.

    The function that returns it documents which sources of randomness the error covers.

    Attributes:
        value: The estimate.
        stderr: Its standard error.
        terms: The numbers that were averaged: one for each replicate, fold or graph.
        unconverged: How many of the underlying fits did not converge.
        history: The same along training, if a refitting estimator was given ``history=True``.

    Examples:
        >>> estimate = mf.Estimate.from_terms([1.0, 2.0, 3.0])
        >>> print(estimate)
        2 ± 0.58
        >>> [round(end, 2) for end in estimate.interval()]
        [0.87, 3.13]
    """

    value: float
    stderr: float
    terms: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0), kw_only=True)
    unconverged: int = dataclasses.field(default=0, kw_only=True)
    history: GapHistory | None = dataclasses.field(default=None, kw_only=True)

    @classmethod
    def from_terms(cls, terms: ArrayLike, *, unconverged: int = 0) -> "Estimate":
        """Estimates a mean from n independent terms with sample standard deviation s.

            value = Σᵢ termᵢ / n,    stderr = s / √n

        Args:
            terms: At least two numbers.
            unconverged: How many of the underlying fits did not converge.

        Returns:
            The mean and its standard error.

        Raises:
            ValueError: If there are fewer than two terms.
        """
        terms = np.asarray(terms, dtype=np.float64)
        if terms.size < 2:
            raise InputError(f"A standard error needs at least 2 terms, not {terms.size}.")
        stderr = float(terms.std(ddof=1)) / math.sqrt(terms.size)
        return cls(float(terms.mean()), stderr, terms=terms, unconverged=unconverged)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Computes a confidence interval in the normal approximation.

            value ± Φ⁻¹((1 + level) / 2) · stderr

        Args:
            level: The confidence level, between 0 and 1.

        Returns:
            The lower and the upper end.
        """
        if not 0 < level < 1:
            raise InputError(f"level must lie between 0 and 1, not {level!r}.")
        half_width = statistics.NormalDist().inv_cdf((1 + level) / 2) * self.stderr
        return self.value - half_width, self.value + half_width

    def __str__(self) -> str:
        failed = f" ({self.unconverged} fits did not converge)" if self.unconverged else ""
        return f"{self.value:.4g} ± {self.stderr:.2g}{failed}"

    def __repr__(self) -> str:
        return f"Estimate({self})"
