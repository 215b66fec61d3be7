"""The driver of Langevin dynamics.

`simulate` alternates between compiled chunks of steps (steps.py, integrators.py) and work on the
host. After a chunk it adds the cloud to the time average (average.py). At growing intervals it
makes a check, which

1. refits the skeleton, a low-rank approximation of Φ, if it has become inaccurate (forces.py),
2. measures the stiffness, the largest curvature of the potential, and adapts the step size to it
   (step_size.py),
3. tests for convergence, and decides whether to stop (convergence.py, from the measurements of
   stationarity.py and trapping.py).

A *cloud* is the h particles at one step, and so one state of the Markov chain. *Replicas* are
independent chains. Φ(w, X) is the output of the neuron w on the graph X, and a *kernel* is a
routine that evaluates it, not a transition kernel: that is an `Integrator`.

`simulate_fixed` takes the same steps and applies the same burn-in and test, but adapts nothing, so
that it runs under ``jit`` and ``vmap``.
"""

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mfgnn.arguments import random_key
from mfgnn.arrays import evenly_spaced, is_traced, is_tracing, take, to_host
from mfgnn.dynamics import stationarity, steps, trapping, width
from mfgnn.dynamics.average import Average
from mfgnn.dynamics.checkpoints import Checkpoints
from mfgnn.dynamics.convergence import Assessment, ConvergenceTest
from mfgnn.dynamics.forces import Forces, KernelControl
from mfgnn.dynamics.forecast import Forecast
from mfgnn.dynamics.integrators import BAOAB, Integrator
from mfgnn.dynamics.interrupts import deferred_signals, on_first_process, reraise_signal
from mfgnn.dynamics.run import Recorder, Run
from mfgnn.dynamics.settings import (
    MAX_AVERAGED_BYTES,
    SAMPLE_INTERVAL,
    Settings,
    Start,
    plan_average,
    plan_start,
)
from mfgnn.dynamics.step_size import (
    LANCZOS_ITERATIONS,
    Check,
    StepSizeController,
    default_burn_in,
    measure_stiffness,
    measure_wall_force,
    next_check,
)
from mfgnn.embedding.devices import flatten_mesh, replicate
from mfgnn.errors import InputError
from mfgnn.measure.base import HasMeasure, Measure
from mfgnn.measure.cloud import ParticleCloud, TimeAverage
from mfgnn.measure.problem import Problem, check_problem
from mfgnn.model.neuron import Params
from mfgnn.model.priors import relaxation_rate
from mfgnn.progress import Progress
from mfgnn.status import ConvergenceWarning, Status
from mfgnn.storage.atomic import check_target, file_lock
from mfgnn.storage.settings import describe, is_described

# `simulate_fixed` cuts a run into at most this many chunks, and samples the end of each.
FIXED_CHUNKS = 96
# No run can stop before this step, so earlier checks do not measure the autocorrelation.
_FIRST_AUTOCORRELATION = 200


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
    with jax.set_mesh(None), contextlib.ExitStack() as stack:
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


def _run_to_end(simulation: "Simulation", files: Checkpoints | None, bar: Progress) -> None:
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


class Simulation:
    """A run in progress, with everything that it needs to go on.

    Attributes:
        state: The integrator's state, with a leading axis of replicas.
        step: The steps taken since this run's own start.
        next_check: The step of the next scheduled check.
        time: τ, the sum of all step sizes.
        accepted: The sum of the acceptance probabilities since the latest check.
        assessment: The result of the latest check.
    """

    def __init__(
        self,
        problem: Problem,
        settings: Settings,
        start: Start,
        key: jax.Array,
        observe: Callable[[ParticleCloud], Any] | None,
        mesh: Mesh | None,
    ) -> None:
        self.problem, self.settings, self.start = problem, settings, start
        self.average = Average(plan_average(problem, settings, start))
        start_key, seeds = steps.split_key(key)
        self.noise_key, self._check_key = np.asarray(seeds)
        self.kernel = KernelControl(problem, settings, start.total_particles, mesh)
        self.controller = StepSizeController(settings, problem.prior)
        self.recorder = Recorder(observe)
        self.state = self._initial_state(start_key)
        self.step, self.next_check, self.time, self.accepted = 0, 0, start.offset("time"), 0.0
        self.is_finite, self._is_stopped = True, False
        self.assessment: Assessment

    @property
    def done(self) -> bool:
        return self._is_stopped or not self.is_finite or self.step >= self.settings.limit

    def begin(self) -> None:
        """Fits the kernel and the step size to the first cloud, and records it."""
        self.kernel.update(self.state.params, 0)
        self.state = replicate(self.state, self.kernel.forces.mesh)
        self._check(self.state.params)
        risk = np.asarray(self._take_steps(self.state, 0).risk)
        if not (np.isfinite(risk).all() and math.isfinite(self.controller.checks[0].stiffness)):
            self.is_finite = False
            self.assess()
        self._record(risk, self.controller.step_size)

    def advance(self) -> None:
        """Takes the steps up to the next one at which something is sampled or recorded."""
        settings, controller, before = self.settings, self.controller, self.step
        self._continue_after_check()
        step_size = controller.step_size
        stops = [
            before + every - before % every for every in (SAMPLE_INTERVAL, settings.record_every)
        ]
        step = min(*stops, settings.limit)
        chunk = self._take_steps(self.state, step - before)

        acceptance, risk = np.asarray(chunk.acceptance).mean(axis=0), np.asarray(chunk.risk)
        # One step at a time, so that rounding does not depend on the length of a chunk.
        for accepted in acceptance[: step - before].tolist():
            self.time += step_size
            self.accepted += accepted
        self.state, self.step, self.is_finite = chunk.state, step, bool(np.isfinite(risk).all())
        self.average.add(step, chunk, controller.burn_in(step))
        if not self.is_finite:
            self.assess()
        elif step in (self.next_check, settings.limit):
            self._check(chunk.midpoint)
        if step % settings.record_every == 0 or self.done:
            self._record(risk, step_size)

    def _check(self, midpoint: Params) -> None:
        """Updates the kernel and the step size, and assesses the run.

        A run also makes a check at its last step. That one only measures, so that a longer run
        that resumes this one takes the same course as if it had never stopped.
        """
        step, controller, is_scheduled = self.step, self.controller, self.step == self.next_check
        if not is_scheduled:
            self.kernel.check(self.state.params, step)
        elif step > 0 and self.kernel.update(self.state.params, step):
            self.state, midpoint = replicate((self.state, midpoint), self.kernel.forces.mesh)

        # The step size has to suit the largest α before the next check.
        alpha = self.settings.alphas(step, next_check(step) - step).max()
        key = self._check_key + np.uint32(step)
        measured = to_host(steps.inspect_replicas(self.kernel.forces, key, midpoint, alpha))
        # A quantile, because among many small clouds a few are always briefly very stiff.
        quantiles = np.quantile(np.nan_to_num(measured, nan=1e38), 0.9, axis=1)
        stiffness, wall_force, minibatch_variance = quantiles.tolist()
        if step == 0 and not np.isfinite(measured).all():
            stiffness = math.inf
        acceptance = self.accepted / (step - controller.checks[-1].step) if step else 1.0
        autocorrelation, self.accepted = self.autocorrelation(), 0.0
        controller.checks.append(
            Check(step, controller.step_size, stiffness, acceptance, autocorrelation, wall_force)
        )
        if is_scheduled:
            controller.adapt(minibatch_variance)
            self.next_check = next_check(step)
        self.assess()

    def assess(self) -> None:
        """Tests the run for convergence, and decides whether one without ``num_steps`` stops."""
        settings, average, check = self.settings, self.average, self.controller.checks[-1]
        with np.errstate(all="ignore"):
            is_too_narrow = bool(average.trace.values) and bool(
                width.is_too_narrow(
                    self.problem, self.kernel.forces, average.trace.stacked("predictions")
                )
            )
            self.assessment = assessment = Assessment(
                self.controller,
                self.step,
                is_finite=self.is_finite,
                mixing=average.mixing(),
                temperatures=average.temperatures(),
                error=average.error(check.nominal_bias(settings.integrator, self.problem.prior)),
                scale=average.scale(),
                fluctuation=average.fluctuation(),
                is_too_narrow=is_too_narrow,
                num_particles=self.start.num_particles,
            )
        may_stop = settings.num_steps is None and self._is_at_scheduled_check
        self._is_stopped = may_stop and assessment.should_stop()
        # The search for modes is expensive, so it runs only at the end.
        if self.done and self.is_finite and assessment.test.has_mixed:
            # The search is not sharded, since every host holds the whole target and the clouds.
            target, exact = to_host(self.kernel.forces.target), self.problem.embedding
            found = bool(trapping.has_empty_mode(target, exact, *average.spaced_clouds()))
            assessment.test = dataclasses.replace(assessment.test, has_empty_mode=found)

    def autocorrelation(self) -> float:
        """The slowest autocorrelation of the particles after the burn-in, or NaN if too early."""
        too_early = self.step < min(_FIRST_AUTOCORRELATION, self.settings.limit)
        if too_early or len(self.average.clouds.values) < 2:
            return math.nan
        particles, num_pairs = self.average.lagged_particles()
        outputs = np.asarray(steps.monitored_outputs(self.kernel.forces, particles), np.float64)
        if not np.isfinite(outputs).all():
            return math.nan
        return float(trapping.slowest_autocorrelation(outputs, num_pairs))

    def evaluate(self, params: Params) -> tuple[np.ndarray, np.ndarray]:
        """The risk and the sampled predictions of other clouds of the same shape."""
        state = jax.vmap(self.settings.integrator.init, (None, 0))(jax.random.key(0), params)
        chunk = self._take_steps(replicate(state, self.kernel.forces.mesh), 0)
        return np.asarray(chunk.risk), np.asarray(chunk.predictions)

    def result(self) -> Run:
        """The run so far."""
        assessment, check, average = self.assessment, self.controller.checks[-1], self.average
        status, message, error = assessment.status, assessment.message(), assessment.reported_error
        if not self.done:
            status, error = Status.UNFINISHED, math.inf
            message = f"A checkpoint at step {self.step:,}. Resume the run."
        last = to_host(self.state.params)
        pooled = average.params(average.chosen()) if average.clouds.values else last
        burn_in, mixing = self.controller.burn_in(self.step), assessment.test.mixing
        return Run(
            measure=self._as_measure(ParticleCloud, last),
            averaged=self._as_measure(TimeAverage, pooled),
            history=self.recorder.history(replicated=self.start.num_replicas is not None),
            status=str(status),
            message=message,
            error=error,
            autocorrelation=check.autocorrelation,
            r_hat=mixing.r_hat,
            effective_sample_size=mixing.ess * (self.start.num_replicas or 1),
            burn_in=burn_in,
            stiffness=check.stiffness,
            acceptance=check.acceptance,
            kernel=self.kernel.report(burn_in),
            _integrator=describe(self.settings.integrator),
            _state=jax.tree.leaves(to_host(self.state)),
        )

    def _initial_state(self, key: jax.Array) -> Any:
        """A run that continues another with the same integrator also keeps its velocities."""
        cloud, run, integrator = self.start.cloud, self.start.run, self.settings.integrator
        num_replicas = self.start.num_replicas or 1
        params = None if cloud is None else to_host(cloud.params)
        if cloud is not None and cloud.num_replicas is None:
            params = jax.tree.map(lambda x: np.broadcast_to(x, (num_replicas, *x.shape)), params)
        sizes = self.start.num_particles, num_replicas
        state = steps.init_replicas(self.problem, integrator, key, params, *sizes)
        same_shape = run and run.measure.num_replicas == self.start.num_replicas
        if run and same_shape and is_described(integrator, run._integrator):
            return jax.tree.unflatten(jax.tree.structure(state), run._state)
        return state

    @property
    def _is_at_scheduled_check(self) -> bool:
        is_at_check = self.controller.checks[-1].step == self.step
        return is_at_check and next_check(self.step) == self.next_check

    def _continue_after_check(self) -> None:
        """Before more steps: acts on a scheduled check, or undoes one made only to end a run."""
        controller = self.controller
        if self._is_at_scheduled_check:
            if self.settings.step_size is None and self.assessment.excess_heating > 1:
                controller.reduce_heating(self.assessment.excess_heating)
        elif controller.checks[-1].step == self.step:
            # A resumed run forgets the check that was made only because it had ended here.
            acceptance = controller.checks.pop().acceptance
            self.accepted = acceptance * (self.step - controller.checks[-1].step)

    def _take_steps(self, state: Any, num_steps: int) -> steps.Chunk:
        # The compiler would inline a loop of one step, and round it differently.
        length = max(min(self.settings.record_every, SAMPLE_INTERVAL), 2)
        schedule = steps.Schedule(
            steps=self.start.offset("step") + self.step + np.arange(length, dtype=np.uint32),
            active=np.arange(length) < num_steps,
            alphas=self.settings.alphas(self.step, length),
        )
        integrator, step_size = self.settings.integrator, np.float32(self.controller.step_size)
        forces, key = self.kernel.forces, self.noise_key
        return steps.advance_replicas(integrator, forces, key, state, schedule, step_size)

    def _record(self, risk: np.ndarray, step_size: float) -> None:
        problem, start = self.problem, self.start
        evaluations = self.step * self.settings.integrator.force_evaluations
        evaluations += len(self.controller.checks) * (LANCZOS_ITERATIONS + 1)
        self.recorder.record(
            lambda: ParticleCloud(problem.model, to_host(self.state.params), schema=problem.schema),
            step=start.offset("step") + self.step,
            time=float(self.time),
            force_evaluations=start.offset("force_evaluations") + evaluations,
            step_size=step_size,
            alpha=float(self.settings.alphas(max(self.step - 1, 0), 1)[0]),
            risk=risk,
        )

    def _as_measure(self, kind: Any, params: Params) -> Any:
        params = take(params, 0) if self.start.num_replicas is None else params
        return kind(self.problem.model, jax.device_put(params), schema=self.problem.schema)


def simulate_fixed(
    problem: Problem,
    key: jax.Array,
    *,
    integrator: Integrator,
    num_particles: int,
    num_steps: int,
    step_size: Any,
) -> tuple[ParticleCloud, TimeAverage, jax.Array]:
    """One run of fixed length and step size, as a pure function with one check at its end.

    Returns:
        The last cloud, the time average, and the code of its `Status`.
    """
    target, (start_key, noise_key, check_key) = problem.target, jax.random.split(key, 3)
    length = -(-num_steps // FIXED_CHUNKS)
    num_chunks = -(-num_steps // length)

    def advance(state: Any, last_step: jax.Array) -> tuple[Any, steps.Chunk]:
        # The first chunk is the short one, so that the samples are evenly spaced.
        numbers = last_step - jnp.arange(length)[::-1]
        schedule = steps.Schedule(numbers, numbers >= 0, jnp.full(length, target.alpha, "float32"))
        chunk = steps.take_steps(integrator, Forces(target), noise_key, state, schedule, step_size)
        return chunk.state, chunk

    state = steps.init_state(problem, integrator, start_key, None, num_particles)
    last_steps = num_steps - 1 - length * jnp.arange(num_chunks)[::-1]
    state, chunks = jax.lax.scan(advance, state, last_steps)
    samples = take(chunks, slice(default_burn_in(num_chunks), None))
    clouds, num_clouds = samples.state.params, len(samples.risk)

    autocorrelation, has_empty_mode = jnp.nan, False
    if num_clouds > 1:
        particles, *times = trapping.lagged_pairs(num_clouds, num_particles)
        lagged = take(clouds, (np.concatenate(times), np.tile(particles, 2)))
        outputs = trapping.sampled_outputs(target.embedding, lagged)
        autocorrelation = trapping.slowest_autocorrelation(outputs, len(particles))
        spaced = evenly_spaced(num_clouds, trapping.NUM_CLOUDS)
        exact = target.embedding
        has_empty_mode = trapping.has_empty_mode(target, exact, take(clouds, spaced), len(spaced))
    midpoint = take(samples.midpoint, -1)
    check = Check(
        step=num_steps,
        step_size=step_size,
        stiffness=measure_stiffness(check_key, target, midpoint),
        acceptance=samples.acceptance.mean(),
        wall_force=measure_wall_force(target, midpoint),
    )
    relaxation_time = integrator.relaxation_time(relaxation_rate(target.prior))
    test = ConvergenceTest(
        is_finite=jnp.isfinite(samples.risk).all(),
        is_unstable=check.is_unstable(integrator),
        mixing=stationarity.mixing(samples.predictions[None]),
        autocorrelation=autocorrelation,
        temperatures=samples.temperature[None],
        relaxation_times=num_steps * step_size / relaxation_time,
        nominal_bias=check.nominal_bias(integrator, target.prior),
        has_empty_mode=has_empty_mode,
        is_too_narrow=width.is_too_narrow(problem, Forces(target), samples.predictions[None]),
    )
    pooled = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), clouds)
    last = ParticleCloud(problem.model, state.params, schema=problem.schema)
    return last, TimeAverage(problem.model, pooled, schema=problem.schema), test.status
