"""Is a run that is called converged as close to the Gibbs measure as its error says?"""

import warnings
from typing import Any

import jax
import numpy as np
import xarray
from harness import Options, report, run

import mfgnn as mf
from mfgnn.report.style import GREY, new_figure, series

FULL: dict[str, Any] = {"problems": 130, "max_steps": 200_000, "max_points": 2**18}
QUICK: dict[str, Any] = {"problems": 5, "max_steps": 4000, "max_points": 2**14}
NUM_PARTICLES, NUM_GRAPHS, NUM_NODES = 1024, 12, 4
# A converged run may be this many times its error off, or this share of the rms prediction.
ERRORS, SHARE = 4, 0.01
OUTCOMES = ("converged", "trapped", "unfinished")


def paths(generator: np.random.Generator, scale: float, num_features: int) -> mf.GraphDataset:
    """Short paths with features of the law N(0, scale²/2), and coin flips as labels."""
    edges = np.column_stack([np.arange(NUM_NODES - 1), np.arange(1, NUM_NODES)])
    features = generator.normal(0, scale / 2**0.5, (NUM_GRAPHS, NUM_NODES, num_features))
    labels = [-1, 1, *generator.choice([-1, 1], NUM_GRAPHS - 2)]
    return mf.GraphDataset.from_arrays(edges=[edges] * NUM_GRAPHS, features=features, labels=labels)


def random_problem(seed: int) -> tuple[mf.Problem, float]:
    """A problem, and the scale of its features. That and α are uniform in the logarithm."""
    generator = np.random.default_rng(seed)

    def either(*options: Any) -> Any:
        return options[generator.integers(len(options))]

    alpha, scale = 10 ** generator.uniform(0, 5), 10 ** generator.uniform(-2, 3)
    network = either(mf.GCN, mf.MPGNN)
    model = network(readout=either("mean", "sum"), output_bound=either(1.0, None))
    loss, prior = either("logistic", "squared"), either(mf.Gaussian(), mf.Uniform())
    data = paths(generator, scale, either(1, 2))
    return mf.Problem(data, model, alpha, loss=loss, prior=prior), scale


def solve_exactly(problem: mf.Problem, max_points: int) -> mf.GibbsSolution:
    return mf.solve_gibbs(problem, tolerance=1e-3, max_points=max_points, progress=False)


def measure_all(options: Options, share: tuple[int, int] | None = None) -> xarray.Dataset:
    sizes = QUICK if options.quick else FULL

    def measure(key: jax.Array, seed: int) -> dict[str, Any]:
        problem, scale = random_problem(seed)
        setting = {"alpha": problem.alpha, "scale": scale}
        with warnings.catch_warnings(action="ignore"):
            exact = solve_exactly(problem, sizes["max_points"])
            if not exact.converged:
                return setting | {"outcome": "not resolved"}
            result = mf.simulate(
                problem, key=key, num_particles=NUM_PARTICLES, max_steps=sizes["max_steps"]
            )
        return setting | {
            "outcome": result.status if result.status in OUTCOMES else "unfinished",
            "steps": result.num_steps,
            "reported": result.error,
            "true": rms(problem.predict(result.averaged) - exact.predictions),
            "rms": rms(exact.predictions),
        }

    settings = {name: sizes[name] for name in ("max_steps", "max_points")}
    axes, folder = {"seed": range(sizes["problems"])}, options.folder("verdicts") / "sweep"
    return mf.sweep(measure, axes, out=folder, settings=settings, share=share)


def main(options: Options) -> xarray.Dataset:
    results = measure_all(options)
    results["allowed"] = np.maximum(ERRORS * results["reported"], SHARE * results["rms"])
    groups = {name: results.isel(seed=results["outcome"].values == name) for name in OUTCOMES}
    rows = [
        [
            name,
            group.sizes["seed"],
            int((group["true"] > SHARE * group["rms"]).sum()),
            round(float(group["steps"].median())) if group.sizes["seed"] else None,
        ]
        for name, group in groups.items()
    ]
    header = ["verdict", "runs", f"over {SHARE:.0%} off", "median steps"]
    table = mf.Table("Verdicts on problems that the exact solver resolves", header, rows)
    converged = groups["converged"]
    ratios = (converged["true"] / converged["reported"]).values
    findings = [
        f"{sum(row[1] for row in rows)} of {results.sizes['seed']} problems were resolved",
        f"{int((converged['true'] > converged['allowed']).sum())} converged runs were off by more "
        f"than both {ERRORS} × run.error and {SHARE:.0%} of the rms prediction",
        f"True over reported error: median {np.median(ratios):.2f}, largest {ratios.max():.2f}",
    ]
    report(options.folder("verdicts"), {"verdicts": table}, findings, draw(groups))
    return results


def draw(groups: dict[str, xarray.Dataset]) -> Any:
    figure, (where, errors) = new_figure(1, 2, panel_size=(4.6, 3.8))
    draw_outcomes(where, groups)
    draw_errors(errors, groups["converged"], ERRORS)
    errors.set(xlabel="run.error", ylabel="rms distance from the exact predictions")
    errors.set_title("Converged runs", fontsize=10)
    return figure


def draw_outcomes(ax: Any, groups: dict[str, xarray.Dataset]) -> None:
    """Where the problems of each outcome lie."""
    for index, (name, group) in enumerate(groups.items()):
        ax.loglog(group["alpha"], group["scale"], label=name, **series(index) | {"linestyle": ""})
    ax.set(xlabel="α", ylabel="scale of the features")
    ax.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))


def draw_errors(ax: Any, results: xarray.Dataset, factor: float) -> None:
    """The true error against the reported one."""
    reported, true = results["reported"], results["true"]
    span = np.array([reported.min() / 2, reported.max() * 2])
    ax.loglog(span, span, color=GREY, linewidth=1, label="equal")
    ax.loglog(span, factor * span, "--", color=GREY, linewidth=1, label=f"{factor} times")
    ax.loglog(reported, true, **series(0) | {"linestyle": ""})
    ax.legend(frameon=False)


def rms(values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


if __name__ == "__main__":
    run(main)
