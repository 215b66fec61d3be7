"""``mfgnn gap``: every estimate of the generalization gap beside every bound."""

import dataclasses
import math
import textwrap
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import mfgnn as mf
from mfgnn import bounds, gap
from mfgnn.arguments import choose, count, optional
from mfgnn.cli import results
from mfgnn.cli.commands import GAP_TRAIN_FRACTION, Gap
from mfgnn.generalization.gap.held_out import checked_folds
from mfgnn.generalization.gap.refits import Tuned, fit_once, tuned
from mfgnn.graphs.base import Dataset
from mfgnn.report.bounds import (
    bound_sections,
    is_vacuous,
    leave_one_out_within_limit,
    sampling_notes,
)
from mfgnn.report.scores import Scores, score
from mfgnn.report.sections import (
    Report,
    accuracy_notes,
    attributes,
    data_notes,
    problem_title,
    score_section,
)
from mfgnn.report.splits import choose_split
from mfgnn.report.style import COLORS, GREY, add_legend, figure_files, new_figure, plain, series
from mfgnn.solvers.solve import suits_quadrature
from mfgnn.storage.atomic import encode

# The 97.5% quantile of the normal distribution.
_Z_95 = 1.96


def execute(flags: Gap) -> None:
    with results.reserve(flags.out, ["gap.csv", "gap.png", "gap.pdf"], overwrite=flags.overwrite):
        mesh = mf.use_cpu_cores(flags.devices)
        steps = optional(count)("--steps", flags.steps)
        langevin = mf.Langevin(num_particles=count("--particles", flags.particles), num_steps=steps)
        learners = {"exact": mf.Exact(), "particles": mf.Particles(), "langevin": langevin}
        name = choose("learner", flags.learner, ("auto", *learners))
        population = flags.problem(data := flags.load())
        if name == "auto":
            name = "exact" if suits_quadrature(population) else "particles"
        results.publish(flags, _measure(flags, data, population, learners[name], mesh))


def _measure(
    flags: Gap, loaded: Dataset, population: mf.Problem, learner: mf.Learner, mesh: Mesh
) -> Report:
    """Computes every estimate and every bound, on one split and on fresh samples of its size."""
    (key,) = flags.keys(1)
    split_key, tune_key, fit_key, fold_key, fresh_key, bound_key = jax.random.split(key, 6)
    split = choose_split(
        loaded,
        flags.train_fraction,
        default=GAP_TRAIN_FRACTION,
        key=flags.split_key(split_key),
        stratify=flags.stratify,
        needs_test=True,
    )
    # The population holds only the labelled examples.
    data, position = population.data, np.cumsum(loaded.is_labelled) - 1
    train, test = position[split.labelled("train")], position[split.labelled("test")]
    # As counts over all examples, the split has the constants and the shapes of the fresh samples.
    counts, n = np.bincount(train, minlength=len(data)), len(train)
    problem = population.replace(counts=counts)
    if split.sampling != data.sampling:
        # New data are embedded again, which a random split need not pay for.
        sampled = dataclasses.replace(data, sampling=split.sampling)
        problem = population.replace(data=sampled, counts=counts)
    # The checks, and the bounds that check their own flags, come before any training.
    count("The number of replicates", flags.replicates, least=2)
    checked_folds(flags.folds, n)
    delta, form, progress = flags.delta, flags.form, not flags.quiet
    functional_derivative = bounds.functional_derivative(population, n=n, form=form)
    rademacher = bounds.rademacher(population, delta=delta, n=n, form=form)

    title = f"{problem_title(problem)}, learner {type(learner).__name__.lower()}"
    learner = Tuned(tuned(learner, problem, tune_key))
    measure, converged, _ = fit_once(learner, problem, fit_key)
    outputs, labels = np.asarray(problem.predict(measure)), problem.labels_of(data)
    trained, repeated = score(problem, outputs[train], labels[train]), split.is_repeated("test")
    tested = score(
        problem, outputs[test], labels[test], train_labels=labels[train], is_repeated=repeated
    )
    one_sample = {
        "held-out": gap.holdout(problem, measure, data[test]),
        "k-fold": gap.k_fold(
            problem, learner, key=fold_key, num_folds=flags.folds, mesh=mesh, progress=progress
        ),
        "linear response": gap.linear_response(problem, measure),
    }
    for name in ("held-out", "linear response"):
        one_sample[name] = dataclasses.replace(one_sample[name], unconverged=int(not converged))
    fresh = gap.compare(
        population,
        learner,
        data,
        n=n,
        num_replicates=flags.replicates,
        key=fresh_key,
        mesh=mesh,
        progress=progress,
    )
    fresh_samples = dict(zip(("held-out", "replace-one", "linear response"), fresh, strict=True))
    sample_key, layer_key = jax.random.split(bound_key)
    on_gap = (
        bounds.kl_lower(population, fresh.replace_one),
        bounds.kl_upper(population, fresh.replace_one, form=form),
        functional_derivative,
        bounds.rademacher_kl(problem, measure, delta=delta, form=form),
        rademacher,
        leave_one_out_within_limit(problem, measure, key=sample_key, progress=progress),
    )
    certified = bounds.pac_bayes(problem, key=layer_key, delta=delta)

    groups = {"one sample": one_sample, "fresh samples": fresh_samples}
    estimates = {f"{name}, {group}": e for group in groups for name, e in groups[group].items()}
    notes = [
        f"one sample: one split of the {data.example_name}s into a training set and a test set.",
        f"fresh samples: the mean over {flags.replicates:,} training sets, drawn from all "
        f"labelled {data.example_name}s with replacement.",
        "The bounds assume that the model and α were not chosen on these examples.",
        *sampling_notes(split),
    ]
    found = bound_sections(estimates, on_gap, certified, trained, tested, data[test], notes)
    found["gap"].entries.update(n=n, constants=dataclasses.asdict(on_gap[0].constants))
    for group, members in groups.items():
        found["gap"].entries[group.replace(" ", "_")] = {
            name: attributes(e, "value", "stderr", "unconverged") for name, e in members.items()
        }
    notes = [*accuracy_notes(trained), *data_notes(problem, split)]
    scores = score_section(title, "one sample", {"train": trained, "test": tested}, notes)

    def files() -> dict[str, bytes]:
        figure = gap_figure(title, groups, flags.replicates, on_gap, trained, tested, certified)
        return {"gap.csv": encode(report.tables()["gap"].to_csv()), **figure_files(figure, "gap")}

    sections = {"scores": scores, "error": found["error"], "gap": found["gap"]}
    report = Report(problem, split, sections, files)
    return report


def gap_figure(
    title: str,
    groups: dict[str, dict[str, mf.Estimate]],
    num_replicates: int,
    on_gap: Sequence[bounds.Bound],
    train: Scores,
    test: Scores,
    certified: bounds.Bound,
) -> Figure:
    """The estimates of one sample and of fresh samples above the bounds, on one axis."""
    heights = [sum(map(len, groups.values())), len(on_gap)]
    size = (9.0, 1.3 + 0.15 * sum(heights))
    figure, (top, bottom) = new_figure(2, 1, panel_size=size, sharex=True, height_ratios=heights)
    if train.only_class is not None:
        outcome = "The model predicts one class only"
    elif math.isnan(test.accuracy):
        outcome = f"test rms error {test.rmse:.3g}"
    else:
        outcome = f"test accuracy {test.accuracy:.1%}, majority class {test.majority:.1%}"
        if not is_vacuous(certified, 1 - train.majority):
            outcome += f"; PAC-Bayes network: accuracy ≥ {1 - certified.value:.1%}"
    figure.suptitle(plain(f"{title}, n = {len(train.labels):,}\n{outcome}"), fontsize=11)
    meanings = "one train/test split", f"mean over {num_replicates:,} training sets"
    names: list[str] = []
    for index, (group, estimates) in enumerate(groups.items()):
        style = series(index) | {"label": f"{group}: {meanings[index]}", "linestyle": ""}
        for name, estimate in estimates.items():
            top.errorbar(estimate.value, len(names), xerr=_Z_95 * estimate.stderr, **style)
            names.append(f"{name}, {group}" + (" (not converged)" if estimate.unconverged else ""))
    _label_rows(top, "Estimates, with 95% confidence intervals", names)
    _draw_bounds(bottom, on_gap, train.baseline_risk)
    # Held-out intervals include negative values, and the bounds span several decades. Error bars
    # drawn after the scale is set would not count towards the limits.
    scale = abs(groups["fresh samples"]["linear response"].value)
    linear_range = 10 ** math.floor(math.log10(scale)) if 0 < scale < math.inf else 1
    bottom.set_xscale("symlog", linthresh=linear_range)
    bottom.set_xlabel(
        "generalization gap: population risk − training risk\n"
        f"(logarithmic axis, linear between ±{linear_range:g})"
    )
    # The shading starts inside the axes and runs to their edge.
    bottom.update_datalim([(3 * train.baseline_risk, 0)])
    bottom.autoscale_view()
    left, right = bottom.get_xlim()
    label = f"vacuous: at least the risk of {train.baseline} ({train.baseline_risk:.3g})"
    bottom.axvspan(train.baseline_risk, right, color=GREY, alpha=0.15, linewidth=0, label=label)
    bottom.set_xlim(left, right)
    reference = groups["fresh samples"]["replace-one"].value
    for ax in (top, bottom):
        ax.axvline(0, color=GREY, linewidth=0.8)
        ax.axvline(reference, color=COLORS[1], linestyle=":", label="replace-one estimate")
    add_legend(figure, ncols=2, fontsize=9)
    return figure


def _draw_bounds(ax: Axes, on_gap: Sequence[bounds.Bound], threshold: float) -> None:
    names = []
    for row, bound in enumerate(on_gap):
        remarks: list[str] = [] if bound.status == "proved" else [bound.status]
        if is_vacuous(bound, threshold):
            remarks.append("vacuous")
        names.append(f"{bound.name} ({', '.join(remarks)})" if remarks else bound.name)
        color = COLORS[2 if bound.delta is None else 3]
        if math.isfinite(bound.value):
            marker, spread = "<" if bound.side == "upper" else ">", _Z_95 * bound.stderr or None
            label = f"{bound.side} bound, {bound.holds}"
            ax.errorbar(bound.value, row, xerr=spread, fmt=marker, ms=7, color=color, label=label)
        else:
            text, edge = ("+∞", 0.96) if bound.value > 0 else ("−∞", 0.04)
            position = ax.get_yaxis_transform()
            ax.text(edge, row, text, color=color, ha="center", va="center", transform=position)
    # The first sentence names the population, and the table gives the caveats.
    population = on_gap[0].population.partition(". ")[0]
    _label_rows(ax, textwrap.fill(f"Bounds. Population: {population}", width=66), names)


def _label_rows(ax: Axes, title: str, names: Sequence[str]) -> None:
    ax.set_title(title, fontsize=10, loc="left")
    ax.set_yticks(range(len(names)), names)
    ax.set_ylim(len(names) - 0.5, -0.5)
