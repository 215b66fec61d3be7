"""``mfgnn fit``: a model chosen without the test set, and how well it predicts."""

import dataclasses
import functools
import shlex
import warnings

import jax
import numpy as np

import mfgnn as mf
from mfgnn import saving
from mfgnn.cli import results
from mfgnn.cli.commands import Fit
from mfgnn.cli.console import warn_of_unused
from mfgnn.cli.evaluation import Evaluation, Fold, evaluate
from mfgnn.errors import InputError
from mfgnn.generalization.bounds.assumptions import checked_delta
from mfgnn.generalization.conformal import checked_level
from mfgnn.generalization.training_sample import risk_difference
from mfgnn.model.networks import Network
from mfgnn.progress import notify
from mfgnn.report.bounds import (
    bound_sections,
    informative_bounds,
    leave_one_out_within_limit,
    sampling_notes,
)
from mfgnn.report.predictions import predictions_csv, split_record
from mfgnn.report.scores import Scores, score
from mfgnn.report.sections import (
    MODEL_METRICS,
    Report,
    Section,
    accuracy_notes,
    attributes,
    confusion_table,
    data_notes,
    problem_title,
    score_section,
    with_flags,
)
from mfgnn.report.splits import Split, choose_split, split_into_folds
from mfgnn.selection.candidates import Candidate, describe_network
from mfgnn.selection.result import VALIDATED, candidates_of
from mfgnn.storage.archive import archive_bytes
from mfgnn.storage.atomic import encode

_UNINFORMATIVE = "The features may be uninformative"
_TRY_ATTRIBUTES = ": try --attributes, if there are any."
# Not every command takes test files, or does without a test set.
_REPEATED_BY = {"test files": "run", "folds": "gibbs", "none": "gibbs"}


def execute(flags: Fit) -> None:
    if flags.folds is not None and flags.test is not None:
        raise InputError("--folds and --test exclude each other. Give only one.")
    for flag in ("bias", "standardise", "stratify"):
        flags.refuse_both(flag)
    names = "model.npz", "predictions.csv", "report.png", "report.pdf"
    with results.reserve(flags.out, names, overwrite=flags.overwrite):
        mesh = mf.use_cpu_cores(flags.devices)
        split_key, fit_key, bound_key = flags.keys(3)
        checked_delta(flags.delta)
        checked_level(flags.level)
        split = _split(flags, flags.split_key(split_key))
        fixed = flags.network_arguments()
        fixed["bias"] = not flags.no_bias
        if flags.no_fingerprint and fixed.setdefault("fingerprint", None):
            raise InputError("--no-fingerprint excludes the other flags of a fingerprint.")
        if flags.no_standardise:
            fixed.update(feature_scaling=(), weight_scale=1.0)
        select = functools.partial(
            mf.select_model,
            key=fit_key,
            loss=flags.loss,
            prior=flags.chosen_prior(),
            network=flags.model,
            alpha=flags.alpha,
            tolerance=flags.tolerance,
            max_points=flags.max_points,
            num_particles=flags.particles,
            max_moves=flags.max_moves,
            max_work=flags.max_work,
            mesh=mesh,
            progress=not flags.quiet,
            **fixed,
        )
        # The tables say whether each solve converged.
        with warnings.catch_warnings(action="ignore", category=mf.ConvergenceWarning):
            fit = evaluate(select, split, level=flags.level, progress=not flags.quiet)
        bounds = {"gap": Section(None, {"bounds": {}})}
        try:
            if not flags.no_bounds:
                bounds = _bound_sections(flags, fit, split, bound_key)
        except BaseException:
            notify("The bounds did not finish. The fit is reported without them.")
            raise
        finally:
            results.publish(flags, _report(flags, fit, split, bounds))


def _split(flags: Fit, key: jax.Array) -> Split:
    data, stratify = flags.load(), not flags.no_stratify
    warn_of_unused(folds=flags.folds, test=flags.test, train_fraction=flags.train_fraction)
    if flags.folds is not None:
        return split_into_folds(data, flags.folds, key)
    if flags.test is not None:
        return flags.split_with_test(data)
    return choose_split(data, flags.train_fraction, default=0.8, key=key, stratify=stratify)


def _bound_sections(
    flags: Fit, fit: Evaluation, split: Split, key: jax.Array
) -> dict[str, Section]:
    """Every bound that needs no refit, beside the estimates of the gap."""
    problem, measure = fit.selection.problem, fit.selection.measure
    sample_key, layer_key = jax.random.split(key)
    on_gap = (
        leave_one_out_within_limit(problem, measure, key=sample_key, progress=not flags.quiet),
        mf.bounds.functional_derivative(problem),
        mf.bounds.rademacher_kl(problem, measure, delta=flags.delta),
        mf.bounds.rademacher(problem, delta=flags.delta),
    )
    certified = mf.bounds.pac_bayes(problem, key=layer_key, delta=flags.delta)
    estimates = {}
    if fit.test is not None and len(fit.test.losses) > 1:
        risks = (mf.Estimate.from_terms(part.losses) for part in (fit.test, fit.train))
        estimates["k-fold" if fit.folds else "held-out"] = risk_difference(*risks)
    estimates["linear response"] = fit.selection.response
    test_data, notes = split.test if split.size("test") else None, sampling_notes(split)
    sections = bound_sections(estimates, on_gap, certified, fit.train, fit.test, test_data, notes)
    if flags.details:
        return sections
    return {
        "gap": Section(informative_bounds(on_gap, certified, fit.train), sections["gap"].entries)
    }


def _report(flags: Fit, fit: Evaluation, split: Split, bounds: dict[str, Section]) -> Report:
    selection, problem, solution = fit.selection, fit.selection.problem, fit.selection.solution
    left_out = score(problem, np.asarray(selection.response.predictions), fit.train.labels)
    columns = {"train": fit.train, "leave-one-out": left_out, "valid": fit.valid}
    columns["cross-validation" if fit.folds else "test"] = fit.test
    parts = {name: scores for name, scores in columns.items() if scores is not None}
    repeated = selection.flags and " ".join([selection.flags, *_data_flags(flags, split)])
    notes = [*_model_notes(selection), *data_notes(problem, split)]
    has_all = flags.attributes or problem.schema.is_molecular
    notes += accuracy_notes(left_out, _UNINFORMATIVE + ("." if has_all else _TRY_ATTRIBUTES))
    if repeated:
        commands = _REPEATED_BY.get(split.source, "run, gibbs or gap")
        notes.append(f"To repeat this model and split in {commands}: {repeated}")
    chosen = {
        "model": dataclasses.asdict(problem.model),
        "alpha": problem.alpha,
        "flags": repeated,
        "level": flags.level,
        **attributes(solution, "regime", "method", "converged", "status", "message", "error"),
        **attributes(solution, "kl", "objective"),
        "candidates": [
            # They all have the scaling of the chosen model, which can be long.
            x._asdict() | {"model": dataclasses.asdict(x.model) | {"feature_scaling": None}}
            for x in candidates_of(selection)
        ],
    }
    sections = {
        "scores": score_section(problem_title(problem), "", columns, notes, level=flags.level),
        "folds": _fold_section(fit.folds),
        "validation": Section(_validation_table(selection) if fit.valid else None),
        **bounds,
        "confusion": Section(confusion_table(parts) if flags.details else None),
        "candidates": Section(selection.table if flags.details else None, chosen),
    }

    def files() -> dict[str, bytes]:
        kind, settings, arrays = saving.encode(solution)
        csv = predictions_csv(split, problem.schema, fit.predictions, fit.regions)
        hidden = "leave-one-out" if fit.test or fit.valid else "train"
        drawn = {name: scores for name, scores in parts.items() if name != hidden}
        return {
            "model.npz": archive_bytes(
                kind, settings, arrays | split_record(split, problem.schema)
            ),
            "predictions.csv": b"".join(map(encode, csv)),
            **_figure_files(selection, drawn),
        }

    return Report(problem, split, sections, files)


def _model_notes(selection: mf.Selection) -> list[str]:
    solution, chosen = selection.solution, candidates_of(selection)[0]
    assert isinstance(chosen.model, Network)
    network = describe_network(chosen.model, is_pooled=not selection.problem.schema.node_task)
    figures = (
        f"α·γ² = {chosen.stiffness:g}, about {chosen.num_parameters:,.0f} effective parameters"
    )
    notes = [f"Model: {network}; {figures}.", f"Regime: {solution.regime}."]
    if solution.method == "dynamics":
        notes[-1] += " A trained cloud beat the lazy limit."
        if not solution.converged:
            notes[-1] += f" It is a network, but not the Gibbs measure ({solution.status})."
    elif solution.converged:
        notes[-1] += f" {solution.message}"
    else:
        outcome = f"The solver did NOT converge ({solution.status})."
        notes.append(f"{outcome} {with_flags(solution.message)}")
    method = "cross-validation" if solution.method == "dynamics" else "linear response"
    return [
        *notes,
        f"leave-one-out: by {method}. It chose the model, so it is a little optimistic.",
    ]


def _data_flags(flags: Fit, split: Split) -> list[str]:
    """Those that load the same data, and train on the same examples."""
    words = flags.loading_flags()
    if split.source == "random":
        seed = flags.seed if flags.split_seed is None else flags.split_seed
        words += ["--train-fraction", f"{split.fraction}", "--split-seed", f"{seed}"]
        words += ["--stratify"] if split.sampling == "stratified" else []
    elif flags.test is not None:
        words += ["--test", flags.test]
        words += ["--ignore-unknown-node-labels"] if flags.ignore_unknown_node_labels else []
    elif split.source != "files":
        words += ["--train-fraction", "1"]
    return list(map(shlex.quote, words))


def _path(selection: mf.Selection) -> list[Candidate]:
    """The fits of the best lazy network, by their stiffness."""
    lazy = (each for each in candidates_of(selection) if each.method == "lazy limit")
    return sorted(lazy, key=lambda each: each.stiffness)


def _validation_table(selection: mf.Selection) -> mf.Table:
    chosen, *others = candidates_of(selection)
    clouds = [each for each in (chosen, *others) if each.method == "dynamics"]
    rows = [
        [x.method, x.stiffness, x.risk, x.valid_risk, "chosen" if x is chosen else ""]
        for x in _path(selection) + clouds
    ]
    header = ["fit", "α·γ²", "leave-one-out risk", "validation risk", ""]
    return mf.Table("Choice by the validation set", header, rows, [VALIDATED])


def _fold_section(folds: list[Fold]) -> Section:
    if not folds:
        return Section(None, {"folds": []})
    scores = [fold.scores for fold in folds]
    columns = {"risk": [each.risk for each in scores]}
    if scores[0].schema.has_real_targets:
        columns["rms error"] = [each.rmse for each in scores]
    else:
        columns["accuracy, %"] = [100 * each.accuracy for each in scores]
    # A fold with one class has no AUC.
    if np.isfinite(areas := [each.auc for each in scores]).all():
        columns["ROC AUC"] = areas
    rows: list[list[object]] = [
        [index + 1, len(fold.scores.labels), *(x[index] for x in columns.values()), fold.status]
        for index, fold in enumerate(folds)
    ]
    rows.append(["mean", None, *map(mf.Estimate.from_terms, columns.values()), ""])
    header = ["fold", f"{scores[0].example_name}s", *columns, "solve"]
    notes = ["Each fold chooses its own model. ± is the standard error over the folds."]
    entries = [
        attributes(fold.scores, *MODEL_METRICS) | attributes(fold, "flags", "regime", "status")
        for fold in folds
    ]
    return Section(mf.Table("Nested cross-validation", header, rows, notes), {"folds": entries})


def _figure_files(selection: mf.Selection, parts: dict[str, Scores]) -> dict[str, bytes]:
    """The risk against the stiffness, the margins or residuals, and the task's panels."""
    # Without --out, matplotlib is not imported.
    from mfgnn.report.style import figure_files, plain, series
    from mfgnn.report.task_panels import figure_with_task_panels

    problem = selection.problem
    figure, (ax, margins) = figure_with_task_panels(1, problem, parts, panel_size=(4.6, 3.8))
    (chosen, *_), path = candidates_of(selection), _path(selection)
    curves = {"lazy limit, leave-one-out": [each.risk for each in path]}
    risk = chosen.risk
    if np.isfinite(chosen.valid_risk):
        curves["lazy limit, validation"], risk = [x.valid_risk for x in path], chosen.valid_risk
    for index, (label, risks) in enumerate(curves.items()):
        ax.semilogx([each.stiffness for each in path], risks, label=label, **series(index))
    label = f"chosen model ({selection.regime})"
    ax.plot(chosen.stiffness, risk, "*", color="black", markersize=12, label=label)
    ax.set(xlabel="α·γ² (how closely the data are fitted)", ylabel="risk")
    # The path may span less than a decade.
    tried = [each.stiffness for each in path]
    ax.set_xticks(tried, [f"{each:.2g}" for each in tried], rotation=45 * (len(tried) > 5))
    ax.set_xticks([], minor=True)
    ax.set_title("Choice of the stiffness", fontsize=10)
    ax.legend(frameon=False, fontsize=8)
    margins.set_title("Chosen model", fontsize=10)
    outcome = "" if selection.solution.converged else f", {selection.solution.status}"
    figure.suptitle(plain(problem_title(problem) + outcome))
    return figure_files(figure, "report")
