"""How does the gap of a node task depend on the number of labelled nodes, and on the filter?"""

import functools
from typing import Any

import jax
import xarray
from gap_learning import OUTPUT_SCALE, SOLVER, sample_gaps
from harness import Options, report, run

import mfgnn as mf
from mfgnn.report.style import new_figure, series

FULL: dict[str, Any] = {
    "nodes": 2000,
    "n": [16, 64, 256, 1024, 4096],
    "filter": ["none", "sym", "rw", "sum", "laplacian"],
    "seeds": 8,
}
QUICK: dict[str, Any] = {"nodes": 200, "n": [256, 1024, 4096], "filter": ["none", "rw"], "seeds": 3}
GRAPH: dict[str, Any] = {"num_features": 8, "degree": 10, "homophily": 0.75, "signal": 0.5}
STIFFNESS, INPUT_SCALE = 300.0, 2.0
# The rate is fitted from this n.
FIRST_N = 256


def measure_all(options: Options) -> xarray.Dataset:
    """The nodes of one graph of the contextual stochastic block model are the population."""
    sizes = QUICK if options.quick else FULL
    data = mf.ContextualSBM(sizes["nodes"], **GRAPH).generate(jax.random.key(0))

    @functools.cache
    def gaps_of(name: str) -> Any:
        structure: Any = {"hops": (0,)} if name == "none" else {"filter": name}
        scales: Any = {"input_scale": INPUT_SCALE, "output_scale": OUTPUT_SCALE, "intercept": 1.0}
        model = mf.GCN(bias=True, output_bound=None, **structure, **scales)
        return sample_gaps(mf.Problem(data, model, STIFFNESS / OUTPUT_SCALE**2))

    def measure(key: jax.Array, filter: str, n: int) -> dict[str, Any]:
        return gaps_of(filter)(key, n)

    axes = {"filter": sizes["filter"], "n": sizes["n"], "seed": range(sizes["seeds"])}
    settings = {"data": data.fingerprint(), "model": [STIFFNESS, INPUT_SCALE], "solver": SOLVER}
    return mf.sweep(measure, axes, out=options.folder("gap_nodes") / "sweep", settings=settings)


def main(options: Options) -> xarray.Dataset:
    results = measure_all(options)
    numbers, n = results.drop_vars(["cell_status", "cell_failure"]), results["n"].values
    means, errors = numbers.mean("seed"), numbers.std("seed", ddof=1) / results.sizes["seed"] ** 0.5
    figure, (left, middle, right) = new_figure(1, 3, panel_size=(3.9, 3.5))
    rows, findings = [], []
    for index, name in enumerate(results["filter"].values):
        mean, error, style = means.sel(filter=name), errors.sel(filter=name), series(index)
        gaps = [x["held_out"].values for x in (mean, error)]
        large = (each[n >= FIRST_N] for each in (n, *gaps))
        findings.append(mf.fit_power_law(*large, predicted=-1, name=f"held-out, {name}"))
        for ax, factor in ((left, 1), (middle, n)):
            ax.errorbar(n, factor * gaps[0], 1.96 * factor * gaps[1], **style | {"linestyle": ""})
            ax.plot(n, factor * mean["linear_response"].values, color=style["color"], linewidth=1)
        right.plot(n, 100 * mean["accuracy"].values, label=name, **style)
        for size in n:
            at, spread = mean.sel(n=size), error.sel(n=size)
            scaled = [
                mf.Estimate(size * float(at[x]), size * float(spread[x]))
                for x in ("held_out", "linear_response")
            ]
            failed = int(results["unconverged"].sel(filter=name, n=size).sum())
            others = round(float(at["parameters"])), f"{float(at['accuracy']):.1%}", failed
            rows.append([name, size, *scaled, *others])
    left.set(ylabel="gap", yscale="log")
    middle.set(ylabel="n × gap, with 95% intervals", ylim=(0, None))
    right.set(ylabel="accuracy on all nodes, %")
    for ax in (left, middle, right):
        ax.set(xlabel="labelled nodes n", xscale="log")
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    header = ["filter", "n", "held-out", "linear response", "parameters", "accuracy", "unconverged"]
    table = mf.Table("n × gap", header, rows)
    report(options.folder("gap_nodes"), {"gaps": table}, findings, figure)
    return results


if __name__ == "__main__":
    run(main)
