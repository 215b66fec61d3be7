"""``mfgnn run``: Langevin dynamics, and the risk, accuracy and gap of its time average."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

import mfgnn as mf
from mfgnn.arguments import count, optional
from mfgnn.cli import results
from mfgnn.cli.commands import (
    FINGERPRINT_PARTICLES,
    GAP_TRAIN_FRACTION,
    RUN_PARTICLES,
    Run,
    integrator_named,
)
from mfgnn.cli.console import warn_of_unused
from mfgnn.dynamics.choice import integrator_name
from mfgnn.dynamics.interrupts import on_first_process
from mfgnn.errors import InputError
from mfgnn.graphs.base import Dataset
from mfgnn.report.bounds import gap_table, is_vacuous, sampling_notes
from mfgnn.report.scores import Scores, held_out_scores, score
from mfgnn.report.sections import (
    Report,
    Section,
    accuracy_notes,
    attributes,
    confusion_table,
    convergence_note,
    data_notes,
    problem_title,
    run_title,
    score_section,
    with_flags,
)
from mfgnn.report.splits import Split, check_sizes, choose_split


def execute(flags: Run) -> None:
    if flags.particles is None:
        is_large = "fingerprint" in flags.network_arguments()
        flags = dataclasses.replace(
            flags, particles=FINGERPRINT_PARTICLES if is_large else RUN_PARTICLES
        )
    count("--particles", flags.particles)
    optional(count)("--replicas", flags.replicas)
    if flags.distributed:
        _join_job()
    mesh = mf.use_cpu_cores(flags.devices)
    checkpoint = flags.checkpoint or (flags.out and flags.out / "run.npz")
    reserved = results.reserve(flags.out, ["report.png", "report.pdf"], overwrite=flags.overwrite)
    with on_first_process(reserved):
        split_key, run_key = flags.keys(2)
        split = _split(flags, _load(flags, checkpoint), split_key)
        problem = flags.problem(split.train)
        # Test labels that do not suit the loss are refused before training.
        problem.labels_of(split.test)
        kernel: dict[str, Any] = {"skeleton_tolerance": None} if flags.exact_kernel else {}
        # The table says whether the run converged.
        with warnings.catch_warnings(action="ignore", category=mf.ConvergenceWarning):
            run = mf.simulate(
                problem,
                key=run_key,
                num_particles=flags.particles,
                num_replicas=flags.replicas,
                num_steps=flags.steps,
                tolerance=flags.tolerance,
                max_steps=flags.max_steps,
                step_size=flags.step_size,
                integrator=integrator_named(flags.integrator),
                batch_size=flags.batch_size,
                max_averaged=flags.max_averaged,
                checkpoint=checkpoint,
                checkpoint_every=flags.checkpoint_every,
                overwrite=flags.overwrite,
                mesh=mesh,
                progress=not flags.quiet,
                **kernel,
            )
        if flags.distributed:
            _leave_job()
        if run.status == "diverged":
            raise InputError(with_flags(run.message))
        if jax.process_index() == 0:
            results.publish(flags, _report(problem, run, split, checkpoint))


def _load(flags: Run, checkpoint: Path | None) -> Dataset:
    """The data, with the derived features of a checkpoint whose schema is of version 1.

    That version fitted the scaling and the degree features to all the graphs.
    """
    data = flags.load()
    may_resume = data.schema.is_derived and not flags.overwrite
    if may_resume and checkpoint and checkpoint.expanduser().is_file():
        schema = getattr(mf.restore(checkpoint), "schema", None)
        if schema and schema.weighted is None and schema.is_derived:
            return mf.load(flags.data, like=schema, **flags.reading_arguments())
    return data


def _split(flags: Run, data: Dataset, key: jax.Array) -> Split:
    warn_of_unused(test=flags.test, train_fraction=flags.train_fraction)
    if flags.test is None:
        return choose_split(
            data,
            flags.train_fraction,
            default=GAP_TRAIN_FRACTION,
            key=flags.split_key(key),
            stratify=flags.stratify,
            needs_test=True,
        )
    check_sizes(split := flags.split_with_test(data))
    return split


def _report(problem: mf.Problem, run: mf.Run, split: Split, checkpoint: Path | None) -> Report:
    """Scores the run's time average, pooled over its replicas, and estimates its gap."""
    pooled, labels = run.averaged.pooled(), problem.labels_of(problem.data)
    parts = {"train": score(problem, problem.predict(pooled), labels)}
    for name in filter(split.size, ("valid", "test")):
        data = split.test if name == "test" else split.data[split.labelled(name)]
        outputs = problem.predict(pooled, data)
        parts[name] = held_out_scores(problem, outputs, data, split.is_repeated(name))

    def files() -> dict[str, bytes]:
        if checkpoint:
            _check_saved(run, checkpoint.expanduser())
        return _figure_files(problem, run, parts)

    outcome = "converged", "status", "message", "num_steps", "step_size", "burn_in"
    diagnostics = "error", "autocorrelation", "r_hat", "effective_sample_size"
    dynamics = attributes(run, *outcome, *diagnostics) | {"kernel": dataclasses.asdict(run.kernel)}
    dynamics["integrator"] = integrator_name(run.integrator)
    sections = {
        "scores": _score_section(problem, run, split, parts),
        "confusion": Section(confusion_table(parts)),
        "gap": _gap_section(problem, pooled, split, parts["train"]),
        "dynamics": Section(None, dynamics),
    }
    return Report(problem, split, sections, files)


def _score_section(
    problem: mf.Problem, run: mf.Run, split: Split, parts: dict[str, Scores]
) -> Section:
    risks, rows = dict[str, list[float]](), []
    if run.averaged.num_replicas is not None:
        for name, data in {"train": None, "test": split.test}.items():
            replicas = np.asarray(problem.predict(run.averaged, data))
            risks[name] = [score(problem, each, parts[name].labels).risk for each in replicas]
        ranges = {name: f"{min(each):.4f} to {max(each):.4f}" for name, each in risks.items()}
        rows.append(["risk of one replica", *(ranges.get(name, "") for name in parts)])
    notes = [
        *data_notes(problem, split),
        convergence_note(run),
        f"Force evaluation: {run.kernel}.",
        *accuracy_notes(parts["train"]),
    ]
    columns = {name: parts.get(name) for name in ("train", "valid", "test")}
    title = problem_title(problem, run.measure)
    section = score_section(title, "time-averaged model", columns, notes, rows)
    section.entries.update({f"{name}_replica_risks": risks.get(name) for name in ("train", "test")})
    return section


def _gap_section(
    problem: mf.Problem, pooled: mf.ParticleCloud, split: Split, train: Scores
) -> Section:
    held_out = mf.gap.holdout(problem, pooled, split.test)
    response = mf.gap.linear_response(problem, pooled)
    bound, notes = mf.bounds.functional_derivative(problem), sampling_notes(split)
    if bound.status == "proved" and pooled.status != "converged":
        notes.append("The bound is for the Gibbs measure, which this run has not reached.")
    entries = {
        "gap": held_out.value,
        "gap_stderr": held_out.stderr,
        "linear_response_gap": response.value,
        "linear_response_stderr": response.stderr,
        "bound": bound.value,
        "bound_vacuous": is_vacuous(bound, train.baseline_risk),
        **attributes(bound, "name", "status", "population", "from_sample", prefix="bound_"),
    }
    estimates = {"held-out": held_out, "linear response": response}
    return Section(gap_table(estimates, [bound], train, notes), entries)


def _figure_files(problem: mf.Problem, run: mf.Run, parts: dict[str, Scores]) -> dict[str, bytes]:
    """The risk over time, the particles, the margins or residuals, and the task's panels."""
    # Without --out, matplotlib is not imported.
    from mfgnn.report.style import figure_files, plain
    from mfgnn.report.task_panels import figure_with_task_panels

    figure, axes = figure_with_task_panels(2, problem, parts, panel_size=(4.0, 3.5))
    mf.plot_history(run, ax=axes[0])
    mf.plot_cloud(run.measure, ax=axes[1])
    for ax, title in zip(axes, ("Risk", "Final particles", "Time-averaged model"), strict=True):
        ax.set_title(title, fontsize=10, y=1)
    figure.suptitle(plain(run_title(problem, run, parts["train"])), wrap=True)
    return figure_files(figure, "report")


def _check_saved(run: mf.Run, checkpoint: Path) -> None:
    """A run goes on when its checkpoint fails, but no summary may stand beside an older model."""
    saved = mf.restore(checkpoint).measure.params if checkpoint.exists() else ()
    if not np.array_equal(saved, run.measure.params):
        raise InputError(
            f"{checkpoint} could not be written, so no results were saved. Make room, and repeat "
            "the command."
        )


def _join_job() -> None:
    """Connects to the other processes. Call it before JAX's first operation."""
    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise InputError(
            f"--distributed found no Slurm, MPI or TPU job ({error}). Start the command with srun "
            "or mpirun, or leave the flag out."
        ) from error


def _leave_job() -> None:
    """Disconnects all processes together, after which each may continue for any time.

    JAX otherwise does so at exit, and aborts the job if one process is 300 s behind the others.
    """
    multihost_utils.sync_global_devices("leave_job")
    jax.distributed.shutdown()
