"""A bound with its status, and the checks of the assumptions that decide that status.

Each ``why_*`` function returns a sentence for `Bound.reason`, or "" if its assumption holds.
"""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from mfgnn.arguments import count
from mfgnn.errors import InputError
from mfgnn.generalization.bounds.constants import FITTED_FEATURES, GRAPHS, Constants
from mfgnn.graphs.nodes import NodeDataset
from mfgnn.measure.base import Measure
from mfgnn.measure.problem import Problem
from mfgnn.model.networks import Network, activation_of
from mfgnn.model.neuron import Neuron
from mfgnn.model.standardisation import fit_features, fit_targets, fit_weights
from mfgnn.status import is_failure

_NOT_RANDOM = {
    "stratified": "A stratified split is not an i.i.d. sample: use stratify=False (--no-stratify).",
    "given": "The split of the files need not be a random sample; --train-fraction draws one.",
}
_CHOSEN = "The model was chosen on the same examples, which the proof does not allow for."
_FITTED = "The data are standardised by the sample itself, so the model is not independent of it."
_UNVERIFIED = {
    "loss": "The loss was examined only on a grid, which proves neither its limits nor convexity.",
    "model": "The model overrides a method of its base class, whose constants were used.",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Bound:
    """A bound on the gap between the population risk and the training risk, or on the 0-1 error.

    A proved bound is a theorem whose hypotheses hold as far as a sample can show. Those about the
    population cannot be checked, and so do not change the status: that the source's graphs are
    independent, and those named in `from_sample`. Printing a bound states the latter.

    Attributes:
        name: The name of the bound in every table and figure.
        value: The bound. It is infinite where an assumption that its proof needs fails.
        stderr: The Monte Carlo standard error, for a bound that averages over replicates.
        side: Whether it is an ``"upper"`` or a ``"lower"`` bound.
        delta: None for a bound on the expected gap. Otherwise it bounds the gap of one sample,
            with probability at least 1 − δ.
        status: ``"proved"`` if the proof applies. ``"approximate"`` if something in it was only
            estimated: a cloud replaced the Gibbs measure, a fit did not converge, or a constant
            came from a grid. ``"heuristic"`` if no theorem supports the number.
            ``"not applicable"`` if an assumption of the proof fails; the value is then infinite.
        n: The sample size.
        constants: The constants of the problem.
        reason: Why it is not proved; otherwise empty.
        quantity: What is bounded: the ``"gap"``, or for `pac_bayes` the ``"0-1 error"``.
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
    quantity: Literal["gap", "0-1 error"] = "gap"

    @property
    def holds(self) -> str:
        """``"in expectation"``, or ``"with probability 0.95"`` for δ = 0.05."""
        return "in expectation" if self.delta is None else f"with probability {1 - self.delta:.12g}"

    @property
    def population(self) -> str:
        """What the sample is assumed to be drawn from: graphs, or the nodes of one graph."""
        return self.constants.population

    @property
    def failed(self) -> tuple[str, ...]:
        """Those of the paper's five assumptions that fail; not every bound needs them all."""
        return self.constants.failed

    @property
    def from_sample(self) -> tuple[str, ...]:
        """The limits and features that were taken from the problem's graphs.

        The bound assumes that the population stays within each limit, such as ``largest_graph``,
        and that each feature, such as ``feature_scaling``, was fixed before the sample was drawn.
        Both are true if the problem holds the whole population and ``n=`` gives the sample size.
        A scaling that was fitted to the training sample itself makes the bound a heuristic.
        """
        return self.constants.from_sample

    def __str__(self) -> str:
        features = [name for name in self.from_sample if name in FITTED_FEATURES]
        limits = [name for name in self.from_sample if name not in features]
        notes = {
            "Population": [] if self.population == GRAPHS else [self.population],
            "Assumptions that fail": self.failed,
            "Assumes that the population stays within these limits of the data": limits,
            "Assumes that these features were not fitted to the training sample": features,
        }
        reason = self.reason and f"It is not proved. {self.reason}"
        lines = (f"{note}: {', '.join(names)}." for note, names in notes.items() if names)
        return "\n".join(filter(None, [self._statement(), *self._details(), reason, *lines]))

    def __repr__(self) -> str:
        return f"Bound({self._statement()})"

    def _statement(self) -> str:
        relation = "≤" if self.side == "upper" else "≥"
        error = f" ± {self.stderr:.2g}" if self.stderr else ""
        claim = f"{self.quantity} {relation} {self.value:.4g}{error} {self.holds}"
        return f"{self.name}: {claim}, {self.status}"

    def _details(self) -> list[str]:
        """Further lines of `str`."""
        return []


AnyBound = TypeVar("AnyBound", bound=Bound)


def assess(
    bound: AnyBound,
    *,
    violated: Sequence[str] = (),
    unsupported: Sequence[str] = (),
    approximate: Sequence[str] = (),
) -> AnyBound:
    """The bound with its status and reason. Empty strings are ignored.

    Args:
        bound: The value of the formula.
        violated: The assumptions that fail, which make it not applicable.
        unsupported: The assumptions that nothing supports, which make it a heuristic.
        approximate: The assumptions that hold only approximately.
    """
    if not any(violated) and not math.isfinite(bound.value):
        violated = ["The value is not finite: a fit diverged, or a constant overflowed."]
    if any(violated):
        value, reason = math.inf if bound.side == "upper" else -math.inf, _joined(violated)
        return replace(bound, status="not applicable", value=value, stderr=0.0, reason=reason)
    if not (reason := _joined([*unsupported, *approximate])):
        return bound
    return replace(bound, status="heuristic" if any(unsupported) else "approximate", reason=reason)


def assess_with_constants(
    bound: Bound,
    problem: Problem,
    n: int | None,
    *,
    violated: str = "",
    unsupported: str = "",
    approximate: Sequence[str] = (),
) -> Bound:
    """`assess`, for a proof that also needs a finite κ and an independent sample."""
    return assess(
        bound,
        violated=[why_unbounded(problem, bound.constants), violated, why_not_a_sample(problem, n)],
        unsupported=[unsupported, why_dependent(problem, n)],
        approximate=[*approximate, why_unverified(bound.constants)],
    )


def _joined(sentences: Sequence[str]) -> str:
    return " ".join(filter(None, sentences))


def why_unbounded(problem: Problem, known: Constants) -> str:
    """What makes κ infinite, and what to change."""
    model = problem.model
    if math.isfinite(known.output_bound):
        if not math.isfinite(known.loss_bound):
            return "The loss is not finite for some prediction that the model can make."
        if not math.isfinite(known.slope_bound):
            return "The loss is not Lipschitz: it has a jump or an infinite slope."
        return ""
    if isinstance(model, Network) and not isinstance(model.activation, str):
        needed = "sup |φ| or sup |φ'|" if problem.prior.walls else "sup |φ|"
        if model.output_bound is not None or problem.prior.walls:
            return (
                "The activation has no known bound, or exceeds it: state the true "
                f"{needed} in Activation(..., bound=, lipschitz=)."
            )
    if math.isfinite(model.output_limit(1)) or (isinstance(model, Network) and problem.prior.walls):
        return (
            "The neuron exceeds its bound on a draw from the prior: state the true sup |Φ| as "
            "Neuron(..., bound=)."
        )
    if isinstance(model, Neuron) and model.bound:
        return "The neuron is unbounded, because its output weight is: set output_bound."
    if isinstance(model, Neuron):
        return "The neuron has no known bound: state sup |Φ| as Neuron(..., bound=)."
    if math.isinf(activation_of(model).bound):
        return f"The neuron is unbounded, because {model.activation} is: use a box prior (Uniform)."
    return "The neuron is unbounded, because its output weight is: set output_bound or a box prior."


def why_not_convex(known: Constants) -> str:
    return "" if known.convex else "The loss is not convex in the prediction, as the proof needs."


def why_unverified(known: Constants, parts: Sequence[str] = ("loss", "model")) -> str:
    return " ".join(_UNVERIFIED[name] for name in parts if name in known.unverified)


def why_not_a_sample(problem: Problem, n: int | None) -> str:
    """The proofs take n independent graphs of equal weight. With ``n=`` the counts are not used."""
    if n is None and np.any(np.asarray(problem.counts) % 1):
        return "The counts are not whole numbers, so they are weights and not a sample."
    return ""


def why_dependent(problem: Problem, n: int | None = None, *, pays_for_choice: bool = False) -> str:
    """The proofs fix the model, and then draw an i.i.d. sample. With ``n=`` that is another one."""
    if n is not None:
        return ""
    reason = ""
    if problem.model.num_candidates and not pays_for_choice:
        reason = _CHOSEN
    elif _is_fitted_to_sample(problem):
        reason = _FITTED
    return _joined([reason, _NOT_RANDOM.get(problem.data.sampling, "")])


def _is_fitted_to_sample(problem: Problem) -> bool:
    """Whether a scaling is that of the problem's examples, and they are not a wider population."""
    model, data = problem.model, problem.data
    if not np.all(np.asarray(problem.counts) > 0):
        return False
    if data.unscaled is not None and not data.unscaled.is_borrowed:
        return True

    def agree(given: ArrayLike, fitted: ArrayLike) -> bool:
        same_shape = np.shape(given) == np.shape(fitted)
        return bool(model.num_candidates or (same_shape and np.allclose(given, fitted, 1e-6, 0)))

    if model.target_scaling and agree(model.target_scaling, fit_targets(data)):
        return True
    # The graph of a node task is fixed, with all its features.
    if isinstance(data, NodeDataset) or not isinstance(model, Network):
        return False
    return bool(
        (model.feature_scaling and agree(model.feature_scaling, fit_features(data)))
        or (model.weight_scale != 1 and agree(model.weight_scale, fit_weights(data)))
    )


def why_unconverged(measure: Measure) -> str:
    reason = f"The fit did not converge: the status of the measure is {measure.status!r}."
    return reason if is_failure(measure.status) else ""


def sample_size(problem: Problem, n: int | None) -> float:
    """``n`` if it is given, and else the sum of the problem's counts."""
    return float(problem.sample_size) if n is None else float(count("n", n))


def checked_delta(delta: float) -> float:
    """δ as a float, if it is a probability strictly between 0 and 1."""
    if not (isinstance(delta, numbers.Real) and 0 < float(delta) < 1):
        raise InputError(
            f"delta must lie strictly between 0 and 1 (0.05 for 95% confidence), not {delta!r}."
        )
    return float(delta)
