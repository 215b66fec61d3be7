"""Does the particle solver's reported error cover its true error?"""

import warnings
from typing import Any

import jax
import numpy as np
import verdicts
import xarray
from harness import Options, report, run

import mfgnn as mf
from mfgnn.report.style import new_figure

QUICK_SEEDS = (2, 3, 11)
# A solve with so few moves cannot be checked for lag.
TOO_FEW_MOVES = 1
FACTORS = (1, 3, 10)


def measure(key: jax.Array, seed: int) -> dict[str, Any]:
    problem, scale = verdicts.random_problem(seed)
    setting = {"alpha": problem.alpha, "scale": scale}
    with warnings.catch_warnings(action="ignore"):
        exact = verdicts.solve_exactly(problem, verdicts.FULL["max_points"])
        if not exact.converged:
            return setting | {"outcome": "not resolved"}
        options: dict[str, Any] = {"method": "particles", "key": key, "progress": False}
        found = mf.solve_gibbs(problem, **options)
        capped = mf.solve_gibbs(problem, max_moves=TOO_FEW_MOVES, **options)
    return setting | {
        "outcome": found.status,
        "reported": found.error,
        "true": true_error(found, exact),
        "kl_ratio": abs(found.kl - exact.kl) / (found.kl_error + exact.kl_error),
        "capped_ratio": true_error(capped, exact) / capped.error if capped.converged else np.nan,
    }


def true_error(found: mf.GibbsSolution, exact: mf.GibbsSolution) -> float:
    """Of the worst prediction or of the objective, as ``error`` is."""
    worst = np.abs(found.predictions - exact.predictions).max()
    return float(max(worst, abs(found.objective - exact.objective)))


def measure_all(options: Options, share: tuple[int, int] | None = None) -> xarray.Dataset:
    axes = {"seed": QUICK_SEEDS if options.quick else range(verdicts.FULL["problems"])}
    return mf.sweep(measure, axes, out=options.folder("particle_accuracy") / "sweep", share=share)


def main(options: Options) -> xarray.Dataset:
    results = measure_all(options)
    outcomes = results["outcome"].values
    names = sorted(set(outcomes) - {"not resolved"})
    groups = {name: results.isel(seed=outcomes == name) for name in names}
    converged = groups["converged"]
    ratios = {
        "predictions and objective": (converged["true"] / converged["reported"]).values,
        "KL": converged["kl_ratio"].values,
        f"with max_moves={TOO_FEW_MOVES}": results["capped_ratio"].dropna("seed").values,
    }
    header = ["", "converged", *(f"within {factor} ×" for factor in FACTORS), "median", "largest"]
    rows = [
        [name, len(each), *(int(np.sum(each <= x)) for x in FACTORS), np.median(each), each.max()]
        for name, each in ratios.items()
    ]
    table = mf.Table("True over reported error", header, rows)
    findings = [
        f"The quadrature resolved {np.sum(outcomes != 'not resolved')} of {len(outcomes)} problems",
        *(f"{name}: {group.sizes['seed']}" for name, group in groups.items()),
    ]

    figure, (where, errors) = new_figure(1, 2, panel_size=(4.6, 3.8))
    verdicts.draw_outcomes(where, groups)
    verdicts.draw_errors(errors, converged, FACTORS[1])
    errors.set(xlabel="solution.error", ylabel="true error")
    errors.set_title("Converged solves", fontsize=10)
    report(options.folder("particle_accuracy"), {"errors": table}, findings, figure)
    return results


if __name__ == "__main__":
    run(main)
