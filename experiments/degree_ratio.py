"""Does the gap grow with d̃_max/d̃_min, as the paper's bounds for the sym filter do?

Every graph is a forest of equal stars on 32 nodes, so only the degrees change. The graphs are
generated, and --data is not used.
"""

from typing import Any

import jax
import numpy as np
import xarray
from gaps import entry
from harness import Options, report, run

import mfgnn as mf
from mfgnn.errors import InputError
from mfgnn.report.style import new_figure, series

NUM_NODES, FILTERS = 32, ("sym", "rw")
FULL, QUICK = (1, 2, 4, 8, 16), (1, 4, 16)
# Degrees enter only under a box prior, and only if it is too narrow for tanh to saturate.
PRIOR, ALPHA = mf.Uniform(-0.15, 0.15), 1000.0
CURVES = {
    "rademacher": "Rademacher (95%), with the degree ratio",
    "by_degree": "theorem, with the degree ratio",
    "by_norm": "theorem, with G_max",
    "pooled": "theorem, pooled",
    "gap": "gap, linear response",
}


def stars(ratio: int, n: int) -> mf.GraphDataset:
    """Stars of 2·ratio nodes. A node has one of two colours, with odds that depend on the class."""
    generator, nodes = np.random.default_rng(0), np.arange(NUM_NODES)
    leaves = nodes[nodes % (2 * ratio) > 0]
    edges = np.column_stack([leaves - leaves % (2 * ratio), leaves])
    labels = generator.choice([-1, 1], n)
    colours = generator.random((n, NUM_NODES)) < 0.5 + 0.2 * labels[:, None]
    return mf.GraphDataset.from_arrays(
        edges=[edges] * n, node_labels=colours.astype(int), labels=labels, name="stars"
    )


def main(options: Options) -> xarray.Dataset:
    ratios, n = (QUICK, 40) if options.quick else (FULL, 1000)
    folder = options.folder("degree_ratio")

    def measure(key: jax.Array, filter: str, ratio: int) -> dict[str, Any]:
        problem = mf.Problem(stars(int(ratio), n), mf.GCN(filter=filter), ALPHA, prior=PRIOR)
        exact = mf.solve_gibbs(problem, progress=False)
        if not exact.converged:
            raise InputError(exact.message)
        gap = mf.gap.linear_response(problem, exact.measure)
        forms = {"by_degree": "degree_ratio", "by_norm": "filter_norm", "pooled": "pooled"}
        return {
            "gap": mf.Estimate(gap.value, gap.stderr),
            "rademacher": mf.bounds.rademacher(problem, form="degree_ratio").value,
            **{
                name: mf.bounds.functional_derivative(problem, form=form).value
                for name, form in forms.items()
            },
        }

    axes = {"filter": list(FILTERS), "ratio": list(ratios)}
    results = mf.sweep(measure, axes, out=folder / "sweep", settings={"n": n})

    figure, panels = new_figure(1, 2, panel_size=(4.4, 3.5), sharey=True)
    findings, rows = [], []
    for ax, name in zip(panels, FILTERS, strict=True):
        own = results.sel(filter=name)
        for index, (curve, label) in enumerate(CURVES.items()):
            error = 1.96 * own["gap_stderr"] if curve == "gap" else None
            ax.errorbar(ratios, own[curve], error, label=label, **series(index))
        ax.set(xscale="log", yscale="log", xlabel="largest degree / smallest degree", title=name)
        ax.set_xticks(ratios, map(str, ratios))
        ax.set_xticks([], minor=True)
        growth = own.isel(ratio=-1)[list(CURVES)] / own.isel(ratio=0)[list(CURVES)]
        findings += [
            f"{name}, {label}: × {float(growth[curve]):.3g} from ratio 1 to {ratios[-1]}"
            for curve, label in CURVES.items()
        ]
        rows += [
            [name, at, *(entry(own.sel(ratio=at), curve) for curve in CURVES)] for at in ratios
        ]
    panels[0].set(ylabel="gap")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, frameon=False, fontsize=8, loc="outside lower center", ncols=3)
    table = mf.Table(f"n = {n}, α = {ALPHA:g}", ["filter", "ratio", *CURVES.values()], rows)
    report(folder, {"gap": table}, findings, figure)
    return results


if __name__ == "__main__":
    run(main)
