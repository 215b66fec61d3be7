"""How does the gap grow along training, and does stopping early beat equilibrium?"""

import functools
from typing import Any

import jax
import xarray
from harness import Options, report, run

import mfgnn as mf
from mfgnn.report.style import new_figure, series

FULL: dict[str, Any] = {"alpha": [10, 100, 1000], "replicates": 24, "steps": 480, "long": 9600}
QUICK: dict[str, Any] = {"alpha": [1000], "replicates": 4, "steps": 96, "long": 96}
N, NUM_TEST, NUM_FEATURES, NUM_PARTICLES = 64, 512, 8, 256
MODEL = mf.GCN(bias=True, input_scale=0.5, output_bound=None, output_scale=2.0)
# Short steps resolve the start of training. The longer ones, over √α, reach equilibrium.
SHORT_STEP, LONG_STEP = 0.02, 1.0


def measure_all(options: Options) -> xarray.Dataset:
    sizes, source = QUICK if options.quick else FULL, mf.XORMixture(num_features=NUM_FEATURES)
    problem = mf.Problem(source.sample(jax.random.key(0), N), MODEL, 1.0)

    def history(alpha: float, key: jax.Array, num_steps: int, step_size: float) -> mf.Estimate:
        langevin = functools.partial(mf.Langevin, integrator=mf.BAOAB(), skeleton_tolerance=None)
        learner = langevin(num_particles=NUM_PARTICLES, num_steps=num_steps, step_size=step_size)
        counts = {"n": N, "num_replicates": sizes["replicates"], "num_test": NUM_TEST}
        at = problem.replace(alpha=alpha)
        return mf.gap.expected_holdout(
            at, learner, source, key=key, history=True, progress=False, **counts
        )

    def measure(key: jax.Array, alpha: float) -> dict[str, Any]:
        early = history(alpha, key, sizes["steps"], SHORT_STEP).history
        late = history(alpha, key, sizes["long"], min(LONG_STEP / alpha**0.5, 0.1))
        assert early and late.history
        # Single clouds, as in the early part, and not their time average.
        stationary = late.history.step > sizes["long"] / 3
        return {
            "time": SHORT_STEP * early.step[1:],
            "gap": early.value[1:],
            "error": early.stderr[1:],
            "risk": early.risk[1:],
            "final gap": late.history.value[stationary].mean(),
            "final risk": late.history.risk[stationary].mean(),
            "unconverged": late.unconverged,
        }

    settings = {"model": repr(MODEL), "sizes": [N, NUM_TEST, NUM_PARTICLES], "run": sizes}
    folder = options.folder("gap_training") / "sweep"
    return mf.sweep(measure, {"alpha": sizes["alpha"]}, out=folder, settings=settings)


def main(options: Options) -> xarray.Dataset:
    results, rows = measure_all(options), []
    figure, (left, right) = new_figure(1, 2, panel_size=(4.4, 3.6))
    for index, alpha in enumerate(results["alpha"].values):
        cell, color = results.sel(alpha=alpha), series(index)["color"]
        time, gap, error, risk = (cell[x].values for x in ("time", "gap", "error", "risk"))
        final_gap, final_risk = float(cell["final gap"]), float(cell["final risk"])
        left.plot(time, gap, color=color, label=f"α = {alpha:,}")
        band = gap - 1.96 * error, gap + 1.96 * error
        left.fill_between(time, *band, color=color, alpha=0.2, linewidth=0)
        right.plot(time, risk + gap, color=color)
        left.axhline(final_gap, color=color, linestyle=":")
        right.axhline(final_risk + final_gap, color=color, linestyle=":")
        best = (risk + gap).argmin()
        figures = gap[best], risk[best] + gap[best], final_gap, final_risk + final_gap
        rows.append([alpha, time[best], *figures, int(cell["unconverged"])])
    left.set(xlabel="time τ", xscale="log", ylabel="gap, with 95% intervals")
    right.set(xlabel="time τ", xscale="log", ylabel="risk on new graphs")
    left.plot([], ":", color="black", label="at the end of a long run")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    header = ["α", "best τ", "its gap", "its risk", "final gap", "final risk", "unconverged"]
    table = mf.Table("Stopping early against equilibrium, on new graphs", header, rows)
    report(options.folder("gap_training"), {"stopping": table}, [], figure)
    return results


if __name__ == "__main__":
    run(main)
