"""``mfgnn gibbs``: the exact Gibbs measure, and how Langevin dynamics converges to it."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

import mfgnn as mf
from mfgnn.arguments import count, optional, positive
from mfgnn.cli import results
from mfgnn.cli.commands import Gibbs, integrator_named
from mfgnn.diagnostics import Diagnosis, Observer
from mfgnn.diagnostics.diagnosis import diagnose_with
from mfgnn.diagnostics.observer import restricted
from mfgnn.diagnostics.verdicts import ALLOWED_SPREADS, CANNOT_TELL, NO, NOT_COMPUTED, YES
from mfgnn.dynamics.choice import integrator_name
from mfgnn.errors import InputError
from mfgnn.measure.cloud import with_output_prior
from mfgnn.model.neuron import template_for
from mfgnn.progress import Progress
from mfgnn.report.plots import CONTOUR_COLORS
from mfgnn.report.scores import Scores, score
from mfgnn.report.sections import (
    Report,
    Section,
    accuracy_notes,
    attributes,
    convergence_note,
    data_notes,
    problem_title,
    run_title,
    score_rows,
    with_flags,
)
from mfgnn.report.splits import Split, choose_split
from mfgnn.report.style import COLORS, GREY, figure_files, new_figure, plain
from mfgnn.selection import TOLERANCE

# Clouds are recorded at even intervals, and measured at geometrically spaced records.
_MAX_RECORDED_VALUES, _MAX_RECORDS, _NUM_MEASUREMENTS = 2**26, 2048, 24

LABELS = {
    "prediction_error": "prediction error",
    "kl_lower_bound": "KL, lower bound",
    "objective_gap": "objective gap",
    "sliced_wasserstein": "sliced Wasserstein",
    "fixed_point_residual": "fixed-point residual",
    "duality_gap": "duality gap",
    "kernel_stein": "kernel Stein discrepancy",
}
_DESCRIPTIONS = {
    "prediction_error": "the rms difference from the predictions of the Gibbs measure",
    "kl_lower_bound": "a bound on the KL to the Gibbs measure, from the predictions alone",
    "objective_gap": "the objective minus its minimum; its estimated entropy can make it negative",
    "sliced_wasserstein": "the Wasserstein distance to the Gibbs measure, rms over directions",
    "fixed_point_residual": "the rms difference from the predictions of the induced measure",
    "duality_gap": "a bound on how far the induced measure's objective is above the minimum",
    "kernel_stein": "from the particles to the induced measure",
}


class Convergence(NamedTuple):
    """A run from the prior, and its distances from equilibrium.

    Attributes:
        run: The run.
        times: τ at each measurement.
        traces: Each distance at those times, after the axis of replicas if there is one. Those
            that could not be computed for the final particles are left out.
        distances: Each distance of the final particles, with its value at equilibrium.
    """

    run: mf.Run
    times: np.ndarray
    traces: dict[str, np.ndarray]
    distances: Diagnosis


def execute(flags: Gibbs) -> None:
    with results.reserve(flags.out, ["report.png", "report.pdf"], overwrite=flags.overwrite):
        # These would otherwise be refused only after the solve.
        integrator_named(flags.integrator)
        count("--particles", flags.particles, least=2)
        count("--steps", flags.steps)
        optional(count)("--replicas", flags.replicas)
        optional(positive)("--step-size", flags.step_size)
        mesh = mf.use_cpu_cores(flags.devices)
        run_key, figure_key = flags.keys(2)
        split_key = flags.split_key(jax.random.fold_in(run_key, 3))
        split = choose_split(
            flags.load(), flags.train_fraction, default=1.0, key=split_key, stratify=flags.stratify
        )
        problem = flags.problem(split.train)
        # A failed solve is an error, and the table says whether the run converged.
        with warnings.catch_warnings(action="ignore", category=mf.ConvergenceWarning):
            exact = _solve(flags, problem, jax.random.fold_in(run_key, 2), mesh)
            measured = _measure(flags, problem, exact, run_key, mesh)
        results.publish(flags, _report(problem, split, exact, measured, figure_key))


def _solve(flags: Gibbs, problem: mf.Problem, key: jax.Array, mesh: Mesh) -> mf.GibbsSolution:
    solve = functools.partial(
        mf.solve_gibbs,
        problem,
        key=key,
        max_points=flags.max_points,
        max_moves=flags.max_moves,
        max_work=flags.max_work,
        mesh=mesh,
        progress=not flags.quiet,
    )
    exact = solve(method=flags.method, tolerance=flags.tolerance)
    if flags.tolerance is None and exact.method == "particles" and exact.status == "imprecise":
        # `mfgnn fit` chooses models as stiff as particles can resolve at this tolerance.
        exact = solve(method="particles", tolerance=TOLERANCE)
    if not exact.converged:
        raise InputError(with_flags(exact.message))
    return exact


def _measure(
    flags: Gibbs, problem: mf.Problem, exact: mf.GibbsSolution, key: jax.Array, mesh: Mesh
) -> Convergence:
    """Simulates from the prior, and measures the distances over time."""
    run_key, measure_key = jax.random.split(key)
    total_particles = flags.particles * (flags.replicas or 1)
    size = total_particles * template_for(problem.model, problem.schema).size
    num_records = np.clip(_MAX_RECORDED_VALUES // size, _NUM_MEASUREMENTS, _MAX_RECORDS)
    run = mf.simulate(
        problem,
        key=run_key,
        num_particles=flags.particles,
        num_replicas=flags.replicas,
        num_steps=flags.steps,
        step_size=flags.step_size,
        integrator=integrator_named(flags.integrator),
        observe=lambda cloud: cloud.params,
        record_every=-(-flags.steps // num_records),
        max_averaged=total_particles,
        mesh=mesh,
        progress=not flags.quiet,
    )
    if run.status == "diverged":
        raise InputError(with_flags(run.message))
    last = len(run.history.time) - 1
    chosen = np.union1d(0, np.geomspace(1, last, _NUM_MEASUREMENTS).round().astype(int))
    recorded = run.history.observed if flags.replicas else run.history.observed[None]
    # The first cloud is untrained, whatever the integrator does to the output weights later.
    clouds = [
        with_output_prior(
            problem.cloud(replica[index]), run.measure.output_prior if index else None
        )
        for replica in recorded
        for index in chosen
    ]
    measured = []
    with Progress("Measuring distances", len(clouds) + 1, enabled=not flags.quiet) as bar:
        observer = Observer(problem, exact, key=measure_key)
        distances = diagnose_with(observer, run.measure)
        names = [name for name, each in distances.items() if each.verdict != NOT_COMPUTED]
        observer = restricted(observer, names)
        for cloud in clouds:
            measured.append(jax.device_get(observer(cloud)))
            bar.update(len(measured) + 1)
    shape = (flags.replicas, -1) if flags.replicas else (-1,)
    traces = {
        name: np.array([each[name] for each in measured], float).reshape(shape) for name in names
    }
    return Convergence(run, run.history.time[chosen], traces, distances)


def _report(
    problem: mf.Problem,
    split: Split,
    exact: mf.GibbsSolution,
    measured: Convergence,
    key: jax.Array,
) -> Report:
    run, labels = measured.run, problem.labels_of(problem.data)
    exact_scores = score(problem, exact.predictions, labels)
    run_scores = score(problem, problem.predict(run.measure.pooled()), labels)
    rows = [
        *score_rows(exact_scores, run_scores),
        ("KL to the prior", f"{exact.kl:.4g}", ""),
        ("objective, risk + KL/α", f"{exact.objective:.5g}", ""),
    ]
    notes = [
        *data_notes(problem, split),
        f"Exact solver: {with_flags(exact.message)}",
        convergence_note(run),
        "That test is of the run's time average. The next table tests its final particles.",
        *accuracy_notes(exact_scores),
    ]
    header = "on the training set", "Gibbs measure", "final particles"
    of_scores = "accuracy", "majority", "predicts_one_class", "auc", "rmse"
    of_both = "converged", "error", "effective_sample_size"
    of_run = "status", "message", "num_steps", "step_size", "r_hat", "autocorrelation"
    entries: dict[str, object] = {
        "exact": attributes(exact, *of_both, "risk", "kl", "objective", "method")
        | attributes(exact_scores, *of_scores),
        "run": attributes(run, *of_both, *of_run)
        | attributes(run_scores, "risk", *of_scores)
        | {"integrator": integrator_name(run.integrator)},
    }
    table = mf.Table(problem_title(problem, run.measure), header, rows, notes)
    sections = {"scores": Section(table, entries), "distances": _distance_section(measured)}

    def files() -> dict[str, bytes]:
        figure = _figure(problem, exact, measured, exact_scores, run_scores, key)
        return figure_files(figure, "report")

    return Report(problem, split, sections, files)


def _distance_section(measured: Convergence) -> Section:
    """With replicas, the entries ``value`` and ``over_time`` are means."""
    cloud, distances = measured.run.measure, measured.distances
    meanings = {
        YES: f"at most {ALLOWED_SPREADS:g} standard deviations above that mean, while untrained "
        "particles are further.",
        NO: f"more than {ALLOWED_SPREADS:g} standard deviations above that mean.",
        CANNOT_TELL: f"at most {ALLOWED_SPREADS:g} standard deviations above that mean, but so "
        "are untrained particles.",
        NOT_COMPUTED: max(distance.why_missing for distance in distances.values()),
    }
    verdicts = {distance.verdict for distance in distances.values()}
    notes = [
        f"Verdict on the final particles: {distances.verdict}.",
        f"value at equilibrium: mean ± standard deviation for {cloud.num_particles:,} interacting "
        "particles.",
        *(f"{verdict}: {meaning}" for verdict, meaning in meanings.items() if verdict in verdicts),
        *(f"{LABELS[name]}: {_DESCRIPTIONS[name]}." for name in distances),
        "induced measure: the prior tilted by the potential of the particles. It is their own "
        "distribution only at equilibrium.",
    ]
    statistics: dict[str, Callable] = {"final particles": np.mean}
    if (cloud.num_replicas or 1) > 1:
        statistics = {"mean of replicas": np.mean, "largest": np.max}
        notes.insert(1, "The test is applied to the mean of the replicas.")
    rows, final = [], {}
    for name, distance in distances.items():
        values = [statistic(distance.value) for statistic in statistics.values()]
        numbers = [*values, mf.Estimate(distance.floor, distance.spread)]
        shown = numbers if name in measured.traces else [None] * len(numbers)
        rows.append([LABELS[name], *shown, distance.verdict])
        final[name] = dataclasses.asdict(distance) | {"value": values[0]}
        final[name] |= attributes(distance, "at_floor", "verdict")
    means = {name: np.atleast_2d(trace).mean(axis=0) for name, trace in measured.traces.items()}
    entries: dict[str, object] = {
        "verdict": distances.verdict,
        "distances": final,
        "over_time": {"time": measured.times} | dict.fromkeys(distances) | means,
        "over_time_by_replica": measured.traces if cloud.num_replicas else None,
    }
    header = ["distance", *statistics, "value at equilibrium", "verdict"]
    return Section(mf.Table("Distance from the Gibbs measure", header, rows, notes), entries)


def _figure(
    problem: mf.Problem,
    exact: mf.GibbsSolution,
    measured: Convergence,
    exact_scores: Scores,
    run_scores: Scores,
    key: jax.Array,
) -> Figure:
    """The final particles and predictions against the exact ones, and the distances in time."""
    run, num_panels = measured.run, 2 + len(measured.traces)
    figure, grid = new_figure(*(3, 3) if num_panels > 8 else (2, 4), panel_size=(3.3, 2.9))
    axes = grid.ravel()
    figure.suptitle(plain(run_title(problem, run, exact_scores)))
    mf.plot_density(run.measure, exact, key=key, ax=axes[0])
    solved, final = exact_scores.predictions, run_scores.predictions
    axes[1].axline((solved.mean(),) * 2, slope=1, color=GREY, linewidth=0.8)
    axes[1].scatter(solved.ravel(), final.ravel(), s=4, color=COLORS[1], rasterized=True)
    axes[1].set(xlabel="Gibbs measure", ylabel="final particles")
    dot = exact_scores.example_name if problem.num_outputs == 1 else "output"
    titles = ["parameters", f"predictions, one dot per {dot}"]

    for ax, (name, values) in zip(axes[2:], measured.traces.items(), strict=False):
        distance, label = measured.distances[name], LABELS[name]
        if name == "objective_gap":
            # In many dimensions the bias of the entropy would dwarf the curve.
            values, label = values - distance.floor, f"{label}, centred"
            distance = dataclasses.replace(distance, floor=0.0)
        mf.plot_distance(measured.times, values, distance, label=label, ax=ax)
        titles.append(f"final verdict: {measured.distances[name].verdict}")
    for ax, letter, title in zip(axes, "abcdefghi", titles, strict=False):
        ax.set_title(f"({letter}) {title}", fontsize=10, loc="left")
    for ax in axes[num_panels:]:
        ax.remove()

    contours = "Gibbs measure: 25, 50, 75, 90 and 99% of its mass"
    trace = "the run" if run.measure.num_replicas is None else "each replica"
    handles = [
        Patch(facecolor=CONTOUR_COLORS[2], edgecolor=COLORS[0], label=contours),
        Line2D([], [], color=COLORS[1], marker=".", linestyle="", label="final particles"),
        *axes[2].get_legend_handles_labels()[0],
        Line2D([], [], color=COLORS[0], label=f"{trace} ({integrator_name(run.integrator)})"),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    return figure
