"""Do births and deaths free a run that is trapped?"""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import verdicts
import xarray
from harness import Options, report, run
from jax.scipy.special import logsumexp

import mfgnn as mf
from mfgnn.report.style import GREY, new_figure, series

FULL: dict[str, Any] = {"seeds": range(48), "particles": 256, "steps": 4000}
QUICK: dict[str, Any] = {"seeds": range(1), "particles": 32, "steps": 100}
# A run is free if its predictions are within this share of the exact ones' rms.
SHARE = 0.05


@dataclasses.dataclass(frozen=True, kw_only=True)
class BirthDeath(mf.BAOAB):
    """Particles multiply where the cloud is thinner than π·exp(−α·δR/δm), and die elsewhere.

    References:
        Lu, Lu and Nolen, Accelerating Langevin sampling with birth-death, arXiv:1905.09863.
    """

    bandwidth: float = 0.3

    def step(self, key: jax.Array, state: Any, target: mf.Target, step_size: Any) -> Any:
        move_key, birth_key = jax.random.split(key)
        state, info = super().step(move_key, state, target, step_size)
        params = state.params
        distances = jnp.square(params[:, None] - params).sum(axis=-1) / (2 * self.bandwidth**2)
        wanted = target.prior.log_density(params).sum(axis=1)
        wanted -= target.alpha * target.potential(params)
        rates = wanted - logsumexp(-distances, axis=1)
        # No particle is replaced more than about once in a unit of time.
        parents = mf.resample(birth_key, jnp.exp(step_size * jnp.tanh(rates - rates.mean())))
        return jax.tree.map(lambda leaf: leaf[parents], state), info


SCHEMES = ("BAOAB", "births and deaths", "then BAOAB")


def measure_all(options: Options) -> xarray.Dataset:
    sizes = QUICK if options.quick else FULL

    def measure(key: jax.Array, seed: int) -> dict[str, Any]:
        jax.clear_caches()
        problem = verdicts.random_problem(seed)[0]
        found: dict[str, Any] = {"alpha": problem.alpha}
        options: dict[str, Any] = {"key": key, "num_steps": sizes["steps"], "progress": False}
        simulate = functools.partial(
            mf.simulate, problem, num_particles=sizes["particles"], **options
        )
        with warnings.catch_warnings(action="ignore"):
            exact = verdicts.solve_exactly(problem, verdicts.QUICK["max_points"])
            if not exact.converged:
                return found
            plain, born = simulate(integrator=mf.BAOAB()), simulate(integrator=BirthDeath())
            runs = plain, born, simulate(integrator=mf.BAOAB(), init=born)
        for name, result in zip(SCHEMES, runs, strict=True):
            error = verdicts.rms(problem.predict(result.averaged) - exact.predictions)
            found[f"{name} error"] = error / verdicts.rms(exact.predictions)
            found[f"{name} over reported"] = error / result.error
            found[f"{name} status"] = result.status
        return found

    settings = {name: sizes[name] for name in ("particles", "steps")}
    folder = options.folder("birth_death") / "sweep"
    return mf.sweep(measure, {"seed": sizes["seeds"]}, out=folder, settings=settings)


def main(options: Options) -> xarray.Dataset:
    results, rows = measure_all(options), []
    figure, axes = new_figure(1, 2, panel_size=(4.2, 3.8))
    panels, plain = dict(zip(SCHEMES[1:], axes, strict=True)), results["BAOAB error"].values
    for index, status in enumerate(("trapped", "converged")):
        group = results["BAOAB status"].values == status
        for name in SCHEMES if group.any() else ():
            errors, ratios = (
                results[f"{name} {x}"].values[group] for x in ("error", "over reported")
            )
            is_converged = results[f"{name} status"].values[group] == "converged"
            counts = errors <= SHARE, is_converged, is_converged & (ratios > verdicts.ERRORS)
            rows.append(
                [status, name, len(errors), f"{np.median(errors):.1%}", *map(np.sum, counts)]
            )
            if ax := panels.get(name):
                style = series(index) | {"linestyle": ""}
                ax.loglog(plain[group], errors, label=f"{status} under BAOAB", **style)
    for name, ax in panels.items():
        ax.axline((0.01, 0.01), (0.1, 0.1), color=GREY, linewidth=1)
        ax.set(xlabel="relative error, BAOAB", ylabel=f"relative error, {name}")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False
    )
    header = [
        "under BAOAB",
        "scheme",
        "runs",
        "median error",
        f"within {SHARE:.0%}",
        "converged",
        "wrongly",
    ]
    table = mf.Table("Births and deaths", header, rows)
    report(options.folder("birth_death"), {"runs": table}, [], figure)
    return results


if __name__ == "__main__":
    run(main)
