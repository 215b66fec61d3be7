"""The table of the models that a selection compared, and the flags that repeat one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from mfgnn.generalization.gap.linear_response import LinearResponse
from mfgnn.measure.problem import Problem
from mfgnn.model.networks import NETWORKS, Network
from mfgnn.model.neuron import Model
from mfgnn.model.priors import Uniform
from mfgnn.model.standardisation import fit_targets
from mfgnn.model.tasks import loss_name
from mfgnn.report.tables import Table


class Candidate(NamedTuple):
    """One model that was compared, with its leave-one-out figures and its validation risk."""

    model: Model
    alpha: float
    risk: float
    valid_risk: float
    accuracy: float | None
    num_parameters: float
    method: str
    """``least squares``, ``lazy limit``, ``random features``, ``particles`` or ``dynamics``."""

    @classmethod
    def of(
        cls, problem: Problem, response: LinearResponse, valid_risk: float, method: str
    ) -> "Candidate":
        return cls(
            model=problem.model,
            alpha=problem.alpha,
            risk=response.risk,
            valid_risk=valid_risk,
            accuracy=response.accuracy,
            num_parameters=float(response.leverages.sum()),
            method=method,
        )

    @property
    def score(self) -> float:
        """The validation risk if there is one, and else the leave-one-out risk."""
        risk = self.risk if math.isnan(self.valid_risk) else self.valid_risk
        return math.inf if math.isnan(risk) else risk

    @property
    def stiffness(self) -> float:
        return rounded(self.alpha * (self.model.output_scale or 1) ** 2)


def rounded(value: SupportsFloat) -> float:
    """To two significant digits, so that the flags that repeat a choice are short and exact."""
    return float(f"{float(value):.2g}")


def candidate_table(candidates: Sequence[Candidate], remarks: Sequence[str | None]) -> Table:
    """A row for each candidate, of which the first was chosen."""
    of_network: dict[str, Callable[[Network], object]] = {
        "filter": lambda x: str(x.filter),
        "hops": lambda x: " ".join(map(str, x.hops)),
        "readout": lambda x: x.readout,
        "degrees": lambda x: x.degree_bins,
        "scale": lambda x: x.input_scale,
        "depth": lambda x: x.fingerprint and x.fingerprint.depth,
        "size": lambda x: x.fingerprint and x.fingerprint.size,
        "weight": lambda x: x.fingerprint and x.fingerprint.weight,
    }
    networks = [each.model for each in candidates if isinstance(each.model, Network)]
    columns: dict[str, Callable[[Candidate], object]] = {
        "α·γ²": lambda x: x.stiffness,
        "γ": lambda x: x.model.output_scale if x.method in ("particles", "dynamics") else "∞",
        "parameters": lambda x: round(x.num_parameters) if x.num_parameters >= 0 else None,
        "risk": lambda x: x.risk,
        "valid risk": lambda x: None if math.isnan(x.valid_risk) else x.valid_risk,
        "accuracy": lambda x: x.accuracy and f"{x.accuracy:.1%}",
        "fit": lambda x: x.method,
    }
    cells = {name: list(map(cell, networks)) for name, cell in of_network.items()}
    cells |= {name: list(map(cell, candidates)) for name, cell in columns.items()}
    cells = {name: each for name, each in cells.items() if each.count(None) < len(each)}
    notes = [
        "The first row was chosen.",
        "least squares: a quick fit to a sample, to rank the networks." if networks else None,
        "risk, and any accuracy: leave-one-out estimates on the training set.",
        "degrees: one-hot columns for the degree. scale: the input scale." if networks else None,
        "depth, size and weight: those of the fingerprint." if "depth" in cells else None,
        "α·γ²: how closely the data are fitted. γ: the output scale; the smaller, the further the "
        "neurons move. parameters: their effective number.",
        *remarks,
    ]
    rows = list(zip(*cells.values(), strict=True))
    return Table("Candidate models", list(cells), rows, list(filter(None, notes)))


def describe_network(model: Network, *, is_pooled: bool) -> str:
    """Such as ``filter sym, hops 0 1, sum readout, fingerprint of depth 3``."""
    words = [f"filter {model.filter}", f"hops {' '.join(map(str, model.hops))}"]
    if is_pooled:
        words.append(f"{model.readout} readout")
    if model.degree_bins:
        words.append(f"{model.degree_bins} degree bins")
    if model.fingerprint:
        words.append(f"fingerprint of depth {model.fingerprint.depth}")
    return ", ".join(words)


def command_flags(problem: Problem) -> str | None:
    """The flags that give this model and α, or None if the command line cannot express them."""
    if not isinstance(problem.model, Network):
        return None
    model: Any = problem.model
    prior: Any = problem.prior
    kind = next((name for name, each in NETWORKS.items() if type(model) is each), None)
    scale: Any = prior.high if type(prior) is Uniform else getattr(prior, "std", None)
    names = kind, model.filter, model.activation, loss_name(problem.loss)
    if not all(isinstance(name, str) for name in names) or np.ndim(scale):
        return None
    if np.any(np.asarray(problem.counts) != 1):
        return None
    fingerprint = vars(model.fingerprint) if model.fingerprint else {}
    is_standardised = model.feature_scaling or model.weight_scale != 1
    if is_standardised and model != model.standardised(problem.data):
        return None
    if model.target_scaling and model.target_scaling != fit_targets(problem.data):
        return None
    always = {
        "filter": model.filter,
        "hops": " ".join(map(str, model.hops)),
        **({"bias": ""} if model.bias else {}),
        **({"standardise": ""} if is_standardised else {}),
        **({"standardise_targets": ""} if model.target_scaling else {}),
        **{x: getattr(model, x) for x in ("readout", "intercept", "input_scale", "output_scale")},
        **{f"fingerprint_{name}": value for name, value in fingerprint.items()},
        "output_bound": model.output_bound or "none",
        "alpha": problem.alpha,
    }
    unless_default = {
        "model": (kind, "gcn"),
        "bias_scale": (model.bias_scale, None),
        "degree_bins": (model.degree_bins, 0),
        "activation": (model.activation, "tanh"),
        "loss": (names[-1], "softmax" if len(problem.schema.classes or ()) > 2 else "logistic"),
        "prior": (type(prior).__name__.lower(), "gaussian"),
        "prior_scale": (scale, 1),
        "num_candidates": (model.num_candidates, 0),
    }
    always |= {name: value for name, (value, usual) in unless_default.items() if value != usual}
    texts = {k: f"{v:.12g}" if isinstance(v, float) else v for k, v in always.items()}
    return " ".join(f"--{name.replace('_', '-')} {text}".strip() for name, text in texts.items())
