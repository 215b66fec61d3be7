"""Mean-field Langevin dynamics: the entry point, and the main loop over driver.py.

A *cloud* is the h particles at one step, and so one state of the Markov chain. *Replicas* are
independent chains. Φ(w, X) is the output of the neuron w on the graph X, and a *kernel* is a
routine that evaluates it, not a transition kernel: that is an `Integrator`.
"""

import contextlib
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from mfgnn.arguments import random_key
from mfgnn.arrays import is_traced, is_tracing, single_threaded_blas
from mfgnn.dynamics.checkpoints import Checkpoints
from mfgnn.dynamics.driver import Simulation
from mfgnn.dynamics.forecast import Forecast
from mfgnn.dynamics.integrators import BAOAB, Integrator
from mfgnn.dynamics.interrupts import deferred_signals, on_first_process, reraise_signal
from mfgnn.dynamics.run import Run
from mfgnn.dynamics.settings import (
    MAX_AVERAGED_BYTES,
    SAMPLE_INTERVAL,
    Settings,
    plan_start,
)
from mfgnn.embedding.devices import flatten_mesh
from mfgnn.errors import InputError
from mfgnn.measure.base import HasMeasure, Measure
from mfgnn.measure.cloud import ParticleCloud
from mfgnn.measure.problem import Problem, check_problem
from mfgnn.progress import Progress
from mfgnn.status import ConvergenceWarning, Status
from mfgnn.storage.atomic import check_target, file_lock


def simulate(
    problem: Problem,
    *,
    key: jax.Array,
    num_particles: int | None = None,
    num_steps: int | None = None,
    tolerance: float | None = None,
    step_size: float | None = None,
    integrator: Integrator = BAOAB(),  # noqa: B008
    num_replicas: int | None = None,
    init: Measure | HasMeasure | None = None,
    observe: Callable[[ParticleCloud], Any] | None = None,
    record_every: int = SAMPLE_INTERVAL,
    burn_in: int | None = None,
    anneal: Callable[[Any], Any] | None = None,
    batch_size: int | None = None,
    skeleton_tolerance: float | None = 1e-4,
    max_steps: int = 200_000,
    max_averaged: int = 2**19,
    max_averaged_bytes: int = MAX_AVERAGED_BYTES,
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_every: float = 60.0,
    overwrite: bool = False,
    progress: bool = True,
) -> Run:
    """Runs mean-field Langevin dynamics on h particles until it has converged.

        dw_p = (∇log π(w_p) − α·h·∇_p R) dτ + √2 dB_p

    As h and τ grow, the law of a particle approaches the Gibbs measure, which minimises
    R(m) + KL(m‖π)/α. The step size and the length are chosen as the run goes on.

    Args:
        problem: The data, model, prior, loss and α.
        key: The source of all randomness.
        num_particles: h; by default 1024, or as many as ``init`` has.
        num_steps: By default the run goes on until it has converged or is found to be trapped.
        tolerance: The ``run.error`` to reach, in the units of the predictions. By default a run
            aims at 1/(3√h) times their rms (or times 0.5, if that is more), and missing that aim
            does not count against its convergence.
        step_size: By default it follows the measured stiffness. A given one is never changed.
        integrator: `BAOAB`, `LeimkuhlerMatthews`, `EulerMaruyama`, `MALA` or your own.
        num_replicas: Independent clouds. They add a leading axis to predictions and history.
        init: A cloud to start from, a run to continue, or a result of `solve_gibbs`, to start at
            equilibrium. By default, draws from the prior.
        observe: A pure JAX function of one cloud that gives an array or a dict of arrays, for
            ``history.observed``.
        record_every: Steps between records of the history. It has no effect on the run.
        burn_in: Steps to leave out of the average; by default the first third. Steps before a
            reduction of an unstable automatic step are always left out.
        anneal: α as a function of the step, such as an optax schedule that ends at the problem's.
        batch_size: About how many graphs each step draws; by default it uses all.
        skeleton_tolerance: The relative rms error allowed in a low-rank approximation of the
            neurons' outputs Φ, or None to compute them exactly.
        max_steps: The cap on a run without ``num_steps``.
        max_averaged: The most particles in ``averaged``, though four clouds are always allowed.
        max_averaged_bytes: The most bytes that they may take, by default 512 MiB. A run needs up
            to three times as much for a moment.
        mesh: Devices that share the particles or the replicas.
        checkpoint: A file that the run is saved to, also on Ctrl-C and SIGTERM. If it holds an
            earlier part of the same run, that is resumed.
        checkpoint_every: Seconds between checkpoints.
        overwrite: Whether to replace a ``checkpoint`` file that holds something else.
        progress: Whether to show progress on stderr.

    Returns:
        A `Run`. Predict with ``run.averaged``, after a look at ``run.converged``.

    Warns:
        ConvergenceWarning: If the run diverged, the step was too large, the cloud was trapped, the
            width was too small, the tolerance was missed, or the run reached ``max_steps``
            without converging.

    Examples:
        >>> data = mf.CorePeriphery().sample(jax.random.key(0), 32)
        >>> problem = mf.Problem(data, mf.GCN(), alpha=10.0)
        >>> run = mf.simulate(problem, num_particles=128, key=jax.random.key(1), progress=False)
        >>> run.status
        'converged'
        >>> run.averaged.predict(data).shape
        (32,)

    References:
        Aminian et al., Generalization error of graph neural networks in the mean-field regime,
        ICML, 2024.

        Hu, Ren, Šiška and Szpruch, Mean-field Langevin dynamics and energy landscape of neural
        networks, Annales de l'Institut Henri Poincaré, 2021.
    """
    check_problem(problem)
    if is_tracing() or is_traced(problem, key, init, step_size, tolerance):
        raise InputError(
            "simulate chooses its steps on the host, so it cannot run under jit, vmap or grad. "
            "Use num_replicas for independent runs, or the fit of a tuned Langevin."
        )
    settings = Settings(
        alpha=float(problem.alpha),
        integrator=integrator,
        num_steps=num_steps,
        max_steps=max_steps,
        tolerance=tolerance,
        step_size=step_size,
        record_every=record_every,
        burn_in=burn_in,
        anneal=anneal,
        batch_size=batch_size,
        skeleton_tolerance=skeleton_tolerance,
        max_averaged=max_averaged,
        max_averaged_bytes=max_averaged_bytes,
    )
    key, mesh = random_key(key), flatten_mesh(mesh)
    with jax.set_mesh(None), contextlib.ExitStack() as stack, single_threaded_blas():
        start = plan_start(problem, init, num_particles, num_replicas, key)
        if checkpoint is not None:
            lock = file_lock(check_target(checkpoint, overwrite=True))
            stack.enter_context(on_first_process(lock))
        simulation = Simulation(problem, settings, start, key, observe, mesh)
        files = None
        if checkpoint is not None:
            files = Checkpoints(simulation, checkpoint, checkpoint_every)
        resumed = files is not None and files.resume(overwrite=overwrite)
        shown = progress and jax.process_index() == 0
        with Progress("Langevin", num_steps, enabled=shown, completed=simulation.step) as bar:
            if resumed:
                bar.note(f"Resuming {checkpoint} at step {simulation.step:,}.")
            _run_to_end(simulation, files, bar)
        run = simulation.result()
    # A user who asks for a short run expects it to end before it is stationary.
    is_short = num_steps and run.status == str(Status.NOT_STATIONARY)
    if not (run.converged or (is_short and not simulation.controller.last_unstable)):
        warnings.warn(run.message, ConvergenceWarning, stacklevel=2)
    return run


def _run_to_end(simulation: Simulation, files: Checkpoints | None, bar: Progress) -> None:
    """The main loop. With a checkpoint, a signal takes effect only after the run is saved."""
    with deferred_signals() if files else contextlib.nullcontext(lambda: 0) as pending_signal:
        if not simulation.controller.checks:
            simulation.begin()
        forecast = Forecast(simulation, bar)
        while not simulation.done:
            simulation.advance()
            forecast.update()
            signal = pending_signal()
            saved = files and (signal or files.is_due or simulation.done) and files.save()
            if signal:
                if saved:
                    bar.note(f"Saved at step {simulation.step:,}. Run the same again to resume.")
                reraise_signal(signal)
