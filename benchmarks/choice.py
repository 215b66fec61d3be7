"""The time of the default solver, as a multiple of the faster method that converges.

Each method has its own default tolerance. Every solve runs in a new process, with its compilation.
"""

import os
import statistics
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import hard_case
import numpy as np
from timing import in_new_process, timed

import mfgnn as mf
from mfgnn.errors import InputError

ROUNDS, METHODS = 3, ("auto", "quadrature", "particles")
# A method that takes this many times as long as another is not timed again.
SLOW = 3
# The data set under $MFGNN_DATA/tu, the model, and α.
CASES = {
    "stiff": ("PROTEINS", hard_case.MODEL, hard_case.ALPHA),
    "sym": ("PROTEINS", mf.GCN(), 100.0),
    "sym, unbounded": ("PROTEINS", mf.GCN(output_bound=None), 100.0),
    "rw": ("PROTEINS", mf.GCN(filter="rw"), 100.0),
    "rw, unbounded": ("PROTEINS", mf.GCN(filter="rw", output_bound=None), 1000.0),
    "rw, sum readout": ("PROTEINS", mf.GCN(filter="rw", readout="sum"), 1.0),
    "GCN": ("MUTAG", mf.GCN(), 100.0),
    "MPGNN": ("MUTAG", mf.MPGNN(), 100.0),
}


class Solve(NamedTuple):
    seconds: float
    method: str
    converged: bool
    error: float
    predictions: np.ndarray


def measure(source: str, quick: bool) -> list[dict[str, Any]]:
    """A row for each case. Their data are fixed, so only the quick one uses ``source``."""
    if quick:
        return [{"case": "GCN"} | compare(source, mf.GCN(), 1.0, rounds=1)]
    folder = Path(os.environ.get("MFGNN_DATA", ""), "tu")
    if not all((folder / data).exists() for data, *_ in CASES.values()):
        raise InputError("Set MFGNN_DATA to a folder that holds tu/PROTEINS and tu/MUTAG.")
    return [
        {"data": data, "case": name} | compare(str(folder / data), model, alpha, ROUNDS)
        for name, (data, model, alpha) in CASES.items()
    ]


def compare(source: str, model: mf.GCN | mf.MPGNN, alpha: float, rounds: int) -> dict[str, Any]:
    """Times the methods in turns. ``off by`` is the default's distance from the quadrature."""
    runs: dict[str, list[Solve]] = {method: [] for method in METHODS}
    for _ in range(rounds):
        for method, own in runs.items():
            if method == "auto" or not own or own[0].seconds < SLOW * runs["auto"][0].seconds:
                own.append(in_new_process(solve, source, model, alpha, method))
    seconds = {name: statistics.median(run.seconds for run in own) for name, own in runs.items()}
    fastest = min(seconds[method] for method in METHODS[1:] if runs[method][0].converged)
    default, quadrature = runs["auto"][0], runs["quadrature"][0]
    return {f"{method}, s": value for method, value in seconds.items()} | {
        "× fastest": seconds["auto"] / fastest,
        "chosen": default.method if default.converged else "failed",
        "error": default.error,
        "off by": float(np.abs(default.predictions - quadrature.predictions).max()),
    }


def solve(source: str, model: mf.GCN | mf.MPGNN, alpha: float, method: str) -> Solve:
    warnings.simplefilter("ignore")
    data, solver = mf.load(source), mf.solve_gibbs
    seconds, found = timed(
        lambda: solver(mf.Problem(data, model, alpha), method=method, progress=False)
    )
    return Solve(seconds, found.method, found.converged, found.error, found.predictions)
