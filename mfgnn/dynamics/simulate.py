"""Mean-field Langevin dynamics: `simulate`, and below it its loop, in the order in which it runs.

A *cloud* is the h particles at one step, and so one state of the Markov chain. *Replicas* are
independent chains. Φ(w, X) is the output of the neuron w on the graph X.

The loop takes compiled chunks of ten steps (steps.py, integrators.py), and adds the cloud after
each to the time average (state.py). At growing intervals it makes a check, which

1. refits the skeleton, a low-rank approximation of Φ, if it has become inaccurate (forces.py),
2. measures the stiffness, the largest curvature of the potential, and adapts the step size to it
   (step_size.py),
3. tests for convergence, and decides whether to stop (convergence.py),
4. lowers the step size if it *heats* the cloud, that is, raises its temperature above 1. This
   waits until the run goes on (`_leave_check`).
"""

import collections
import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from mfgnn import randomness
from mfgnn.arguments import random_key
from mfgnn.arrays import (
    Tensor,
    count_bytes,
    is_traced,
    is_tracing,
    single_threaded_blas,
    take,
    to_host,
)
from mfgnn.compilation import Program
from mfgnn.dynamics import steps
from mfgnn.dynamics.checkpoints import Checkpoints, Identity
from mfgnn.dynamics.choice import choose_integrator
from mfgnn.dynamics.convergence import Assessment, may_be_heated, measure_autocorrelation
from mfgnn.dynamics.forces import ForceControl
from mfgnn.dynamics.forecast import Forecast
from mfgnn.dynamics.integrators import BAOAB, Integrator, IntegratorState
from mfgnn.dynamics.interrupts import deferred_signals, on_first_process, reraise_signal
from mfgnn.dynamics.run import Callback, CallbackInfo, Observe, Record, Run, stack_records
from mfgnn.dynamics.settings import (
    MAX_AVERAGED_BYTES,
    SAMPLE_INTERVAL,
    Settings,
    Start,
    averaged_capacity,
    check_memory,
    plan_start,
)
from mfgnn.dynamics.state import Average, RunState
from mfgnn.dynamics.step_size import LANCZOS_ITERATIONS, Check, StepSizeController, next_check
from mfgnn.dynamics.trapping import EmptyMode, find_empty_mode
from mfgnn.dynamics.two_timescale import fit_output_weights
from mfgnn.dynamics.width import width_bias
from mfgnn.embedding.devices import flatten_mesh, replicate
from mfgnn.embedding.tiles import tile_sizes
from mfgnn.errors import InputError
from mfgnn.measure.base import HasMeasure, Measure
from mfgnn.measure.cloud import Cloud, ParticleCloud, TimeAverage, output_law, with_output_prior
from mfgnn.measure.problem import Problem, check_problem
from mfgnn.model.neuron import Initialiser, Params
from mfgnn.progress import Progress
from mfgnn.status import ConvergenceWarning, Status
from mfgnn.storage.atomic import check_target, file_lock
from mfgnn.storage.settings import describe, is_described

# No run stops before step 200, so the autocorrelation is measured from then on. From step 700 it is
# measured at every check, because the test for a trapped cloud compares those values.
_FIRST_AUTOCORRELATION, _FIRST_COMPARED = 200, 700
# Limits on the chunks that wait on a device. JAX blocks when there are more than about 32.
_MAX_QUEUED, _QUEUED_BYTES = 24, 2**25


def simulate(
    problem: Problem,
    *,
    key: jax.Array,
    num_particles: int | None = None,
    num_steps: int | None = None,
    tolerance: float | None = None,
    step_size: float | None = None,
    integrator: Integrator | None = None,
    num_replicas: int | None = None,
    init: Measure | HasMeasure | None = None,
    observe: Observe | None = None,
    callback: Callback | None = None,
    record_every: int = SAMPLE_INTERVAL,
    burn_in: int | None = None,
    anneal: Callable[[jax.Array], ArrayLike] | None = None,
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

    Here π is the prior, R the risk and τ the time. As h and τ grow, the law of a particle
    approaches the Gibbs measure, which minimises R(m) + KL(m‖π)/α. The step size and the length are
    chosen as the run goes on.

    Args:
        problem: The data, model, prior, loss and α.
        key: The source of all randomness.
        num_particles: h; by default 1024, or as many as ``init`` has.
        num_steps: By default the run goes on until it has converged or is found to be trapped.
        tolerance: The ``run.error`` to reach, in the units of the predictions. By default a run
            aims at 1/(3√h) times their rms (or times 0.5, if that is more), and missing that aim
            does not count against its convergence.
        step_size: By default it follows the measured stiffness. A given one is never changed.
        integrator: `BAOAB`, `TwoTimescale`, `LeimkuhlerMatthews`, `EulerMaruyama`, `MALA` or your
            own. By default `TwoTimescale` where `BAOAB` would be slow or its width too small, and
            `BAOAB` elsewhere or with a ``step_size`` or a ``batch_size``. See ``run.integrator``.
        num_replicas: Independent clouds. They add a leading axis to predictions and history.
        init: A cloud to start from, a run to continue, or a result of `solve_gibbs`, to start at
            equilibrium. By default, draws from the prior.
        observe: A pure JAX function of one cloud that gives an array or a dict of arrays, for
            ``history.observed``.
        callback: Any Python function of a `CallbackInfo`, called on the host at each record. If it
            returns True, the run stops there and is tested as at its end.
        record_every: Steps between records of the history. It has no effect on the run.
        burn_in: Steps to leave out of the average; by default the first third. Steps before a
            reduction of an unstable automatic step are always left out.
        anneal: α as a function of the step, such as an optax schedule that ends at the problem's.
        batch_size: How many graphs each step draws; by default it uses all.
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
    if not (callback is None or callable(callback)):
        raise InputError(f"callback must be a function of a CallbackInfo, not {callback!r}.")
    settings = Settings(
        alpha=float(problem.alpha),
        integrator=BAOAB() if integrator is None else integrator,
        num_steps=num_steps,
        max_steps=max_steps,
        tolerance=tolerance,
        step_size=step_size,
        observe=observe,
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
        path = check_target(checkpoint, overwrite=True) if checkpoint else None
        if path:
            stack.enter_context(on_first_process(file_lock(path)))
        if integrator is None:
            settings = _with_default_integrator(problem, settings, start, key, path)
        settings.integrator.check(problem)
        check_memory(problem, settings, start, mesh)
        simulation = Simulation(problem, settings, start, key, mesh, callback)
        files, saved = None, None
        if path:
            identity = Identity(problem, settings, start, simulation.noise_key)
            files = Checkpoints(path, checkpoint_every, identity)
            saved = files.load(simulation.state, simulation.force.examples, overwrite=overwrite)
        state, shown = saved or simulation.state, progress and jax.process_index() == 0
        with Progress("Langevin", num_steps, enabled=shown, completed=state.step) as bar:
            if saved:
                bar.note(f"Resuming {checkpoint} at step {saved.step:,}.")
                simulation.resume(saved)
            simulation.run_to_end(files, bar)
        run = simulation.result()
    # A user who asks for a short run expects it to end before it is stationary.
    is_short = (num_steps or simulation.is_called_off) and run.status == str(Status.NOT_STATIONARY)
    if not (run.converged or (is_short and not state.controller.last_unstable)):
        warnings.warn(run.message, ConvergenceWarning, stacklevel=2)
    return run


def _with_default_integrator(
    problem: Problem, settings: Settings, start: Start, key: jax.Array, checkpoint: Path | None
) -> Settings:
    """Replaces `BAOAB` where another suits better. A run that has begun keeps its own."""
    if settings.step_size is not None or settings.batch_size is not None:
        return settings
    earlier = start.run and start.run.integrator
    is_kept = isinstance(earlier, BAOAB) or (earlier and earlier.solves_output_weights)
    chosen = earlier if earlier and is_kept else choose_integrator(problem, start.num_particles)
    if checkpoint and chosen != settings.integrator:
        under_baoab = Identity(problem, settings, start, _derived_keys(key)[1])
        chosen = settings.integrator if under_baoab.is_in(checkpoint) else chosen
    return dataclasses.replace(settings, integrator=chosen)


def _derived_keys(key: jax.Array) -> tuple[jax.Array, np.ndarray, np.ndarray]:
    """The key of the start, and the key data of the steps' noise and of the checks."""
    start_key, other = randomness.split(key)
    noise, checks = np.asarray(randomness.bits(other, 4)).reshape(2, 2)
    return start_key, noise, checks


class Simulation:
    """Advances a `RunState`. All else that it holds follows from that and from the arguments.

    Attributes:
        noise_key: The key data from which the noise of every step is derived.
        force: How the force is computed, and on which examples predictions are sampled.
        assessment: The latest test of convergence.
        is_called_off: Whether the callback has stopped the run.
    """

    assessment: Assessment

    def __init__(
        self,
        problem: Problem,
        settings: Settings,
        start: Start,
        key: jax.Array,
        mesh: Mesh | None,
        callback: Callback | None = None,
    ) -> None:
        self.problem, self.settings, self.start = problem, settings, start
        self._replicas = np.arange(start.num_replicas or 1)
        start_key, self.noise_key, self._check_key = _derived_keys(key)
        self.force = ForceControl(problem, settings, start, mesh)
        observe = settings.observe
        self._observe = observe and Program(lambda clouds: jax.lax.map(observe, clouds))
        self._queue: collections.deque[tuple[int, steps.Chunk]] = collections.deque()
        self._keys: tuple[int, Tensor] = 0, np.empty((1, 0))
        self._callback, self.is_called_off, self._is_stopped = callback, False, False

        controller = StepSizeController(
            settings.integrator,
            problem.prior,
            given=settings.step_size,
            given_burn_in=settings.burn_in,
            annealed=settings.annealed,
        )
        average = Average.empty(averaged_capacity(problem, settings, start))
        chain = self.force.prepare(settings.integrator, self._first_chain(start_key))
        self.state = RunState(chain, controller, average, time=start.offset("time"))

    def _first_chain(self, key: jax.Array) -> IntegratorState:
        """A run that continues another with the same integrator also keeps its velocities."""
        problem, start, integrator = self.problem, self.start, self.settings.integrator
        params = None if start.cloud is None else to_host(start.cloud.params)
        if start.cloud is not None and start.cloud.num_replicas is None:
            size = len(self._replicas)
            params = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (size, *leaf.shape)), params)
        initialiser = Initialiser.of(problem.model, problem.prior, problem.schema)
        keys = self._replica_keys(randomness.data_of(key), 2)
        chain = steps.init_replicas(initialiser, integrator, keys, params, start.num_particles)
        run = start.run
        has_same_shape = run and run.measure.num_replicas == start.num_replicas
        if run and has_same_shape and is_described(integrator, run._integrator):
            # What `Integrator.prepare` added comes last, and belongs to that run's problem.
            leaves, structure = jax.tree.flatten(chain)
            return jax.tree.unflatten(structure, run._state[: len(leaves)])
        return chain

    def resume(self, state: RunState) -> None:
        """Takes over the state of a checkpoint."""
        self.state = state
        self.force.follow(state)
        if math.isnan(state.controller.checks[-1].autocorrelation):
            self._measure_autocorrelation()
        self._assess()

    @property
    def done(self) -> bool:
        """Whether `_assess` or the callback stopped the run, or it diverged or met its limit."""
        state = self.state
        is_stopped = self._is_stopped or self.is_called_off
        return is_stopped or not state.is_finite or state.step >= self.settings.limit

    def run_to_end(self, files: Checkpoints | None, bar: Progress) -> None:
        """The main loop. With a checkpoint, a signal takes effect only after the run is saved."""
        state = self.state
        with deferred_signals() if files else contextlib.nullcontext(lambda: 0) as pending_signal:
            if not state.records:
                self._begin()
            forecast = Forecast(self.settings, state, bar)
            while not self.done:
                self.advance()
                forecast.update(self.assessment, done=self.done)
                signal = pending_signal()
                is_last = signal or self.done
                is_saved = files and (is_last or files.is_due) and files.save(state, self.result)
                if signal:
                    if is_saved:
                        bar.note(f"Saved at step {state.step:,}. Run the same again to resume.")
                    reraise_signal(signal)

    def _begin(self) -> None:
        """Fits the skeleton and the step size to the first cloud, and records it."""
        state = self.state
        self.force.fit_skeleton(state)
        self.force.follow(state)
        given = state.chain.params
        if self.settings.integrator.solves_output_weights:
            # The step size is still zero, so this moves only the output weights.
            state.chain = self._take_steps(state.chain, 0, 1).state
            self._check(state.chain.params)
            risk = np.asarray(self.problem.risk(self.problem.cloud(to_host(given))))
        else:
            self._check(given)
            risk = np.asarray(self._take_steps(state.chain, 0, 0).risk)
        stiffness = state.controller.checks[0].stiffness
        state.is_finite = bool(np.isfinite(risk).all()) and math.isfinite(stiffness)
        self._assess()
        self._record(given, risk, state.controller.step_size)
        self._call_back(given)

    def advance(self) -> None:
        """Takes the steps up to the next one at which something is sampled or recorded."""
        settings, state = self.settings, self.state
        if state.controller.checks[-1].step == state.step:
            self._leave_check()
        step_size = state.controller.step_size
        self._fill_queue(least=1)
        step, chunk = self._queue.popleft()

        # One step at a time, so that rounding does not depend on the length of a chunk.
        for accepted in np.asarray(chunk.acceptance).mean(axis=0)[: step - state.step].tolist():
            state.time += step_size
            state.accepted += accepted
        risk, temperature = np.asarray(chunk.risk), np.asarray(chunk.temperature)
        state.chain, state.step, state.is_finite = chunk.state, step, bool(np.isfinite(risk).all())
        unpadded = len(self.force.examples) * self.problem.num_outputs
        predictions = np.asarray(chunk.predictions)[:, :unpadded]
        state.average.add(step, state.burn_in, state.chain.params, predictions, temperature)

        if not state.is_finite:
            self._assess()
        elif step in (state.next_check, settings.limit):
            self._check(chunk.midpoint)
        if step % settings.record_every == 0 or self.done:
            self._record(state.chain.params, risk, step_size)
            if self._call_back(state.chain.params):
                self._end_early(chunk.midpoint)

    def _leave_check(self) -> None:
        """Before more steps: acts on a scheduled check, or undoes one made only to end a run."""
        state, controller, test = self.state, self.state.controller, self.assessment
        if not self._is_at_scheduled_check:
            acceptance = float(controller.checks.pop().acceptance)
            state.accepted = acceptance * (state.step - controller.checks[-1].step)
        elif test.step == state.step and controller.given is None and test.excess_heating > 1:
            controller.reduce_heating(test.excess_heating)
            self._queue.clear()

    @property
    def _is_at_scheduled_check(self) -> bool:
        """Whether this step had a check that scheduled the next, unlike one that ends a run."""
        state = self.state
        is_at_check = state.controller.checks[-1].step == state.step
        return is_at_check and next_check(state.step) == state.next_check

    def _fill_queue(self, *, least: int) -> None:
        """Starts the chunks up to the next check, before which the host changes nothing."""
        settings, state, queue = self.settings, self.state, self._queue
        cost = self.force.forces.target.embedding.cost
        by_work = tile_sizes().dispatched // (SAMPLE_INTERVAL * self.start.total_particles * cost)
        length = min(by_work, _QUEUED_BYTES // count_bytes(state.chain), _MAX_QUEUED)
        step, chain = (queue[-1][0], queue[-1][1].state) if queue else (state.step, state.chain)
        last = min(state.next_check, settings.limit)
        while len(queue) < least or (len(queue) < length and step < last):
            intervals = SAMPLE_INTERVAL, settings.record_every
            end = min(*(step + every - step % every for every in intervals), settings.limit)
            chunk = self._take_steps(chain, step, end - step)
            for leaf in (chunk.acceptance, chunk.risk, chunk.predictions, chunk.temperature):
                leaf.copy_to_host_async()
            queue.append((end, chunk))
            step, chain = end, chunk.state

    def _take_steps(self, chain: IntegratorState, first: int, num_steps: int) -> steps.Chunk:
        settings, force = self.settings, self.force
        # The compiler would inline a loop of one step, and round it differently.
        length = max(min(settings.record_every, SAMPLE_INTERVAL), 2)
        keys, alphas = self._step_keys(first, length), settings.alphas(first, length)
        schedule = steps.Schedule(keys, np.arange(length) < num_steps, alphas)
        step_size = np.float32(self.state.controller.step_size)
        arguments = force.forces, chain, schedule, step_size, force.recorded
        return steps.advance_replicas(settings.integrator, *arguments)

    def _step_keys(self, first: int, length: int) -> Tensor:
        """The key data of these steps. NumPy derives many at once, since each call is slow."""
        start, keys = self._keys
        if not start <= first <= start + keys.shape[1] - length:
            size = max(2048 // len(self._replicas), length)
            numbers = self.start.offset("step") + first + np.arange(size)
            own = randomness.fold_in(self.noise_key, self._replicas)
            self._keys = start, keys = first, steps.step_keys(own, numbers)
        return keys[:, first - start : first - start + length]

    def _replica_keys(self, key_data: Tensor, size: int) -> Tensor:
        """The data of so many keys for each replica."""
        own = randomness.fold_in(key_data, self._replicas)
        return randomness.fold_in(own[:, None], np.arange(size))

    def _check(self, midpoint: Params) -> None:
        """Updates the skeleton and the step size, and tests for convergence.

        A run also makes a check at its last step. That one only measures, so that a longer run
        that resumes this one takes the same course as if it had never stopped. ``midpoint`` lies
        between the last two clouds, where an oscillating run is stiffest.
        """
        settings, state = self.settings, self.state
        step, controller = state.step, state.controller
        is_scheduled = step == state.next_check
        if step > 0 and self.force.check_skeleton(state, may_refit=is_scheduled):
            midpoint = replicate(midpoint, self.force.forces.mesh)

        # The step size has to suit the largest α before the next check.
        alpha = settings.alphas(step, next_check(step) - step).max()
        keys = self._replica_keys(self._check_key + np.uint32(step), 3)
        arguments = self.force.forces, keys, state.chain, midpoint, alpha
        measured = to_host(steps.inspect_replicas(settings.integrator, *arguments))
        # A quantile, because among many small clouds a few are always briefly very stiff.
        quantiles = np.quantile(np.nan_to_num(measured, nan=1e38), 0.9, axis=1)
        stiffness, wall_force, minibatch_variance = quantiles.tolist()
        if step == 0 and not np.isfinite(measured).all():
            stiffness = math.inf
        acceptance = state.accepted / (step - controller.checks[-1].step) if step else 1.0
        check = Check(step, controller.step_size, stiffness, acceptance, wall_force=wall_force)
        controller.checks.append(check)
        state.accepted = 0.0

        # Convergence is tested only where that can stop the run or lower the step. A test at every
        # check would add 15% to 1,000 steps on MUTAG.
        is_heated = may_be_heated(settings, state.average)
        is_decisive = settings.num_steps is None or self.done or is_heated
        if is_decisive or step >= _FIRST_COMPARED:
            self._measure_autocorrelation()
        if is_scheduled:
            controller.adapt(minibatch_variance)
            state.next_check = next_check(step)
            # The assessment seldom changes the next steps, so the device starts on them.
            self._fill_queue(least=0)
        if is_decisive:
            self._assess()

    def _measure_autocorrelation(self) -> None:
        state, force, checks = self.state, self.force, self.state.controller.checks
        if state.step >= min(_FIRST_AUTOCORRELATION, self.settings.limit):
            found = measure_autocorrelation(force.forces, state.average, len(force.monitored))
            checks[-1] = checks[-1]._replace(autocorrelation=found)

    def _assess(self) -> None:
        """Tests the run for convergence, and decides whether one without ``num_steps`` stops."""
        problem, settings, state = self.problem, self.settings, self.state
        self.assessment = test = Assessment(problem, settings, state, self.force.examples)
        may_stop = settings.num_steps is None and self._is_at_scheduled_check
        self._is_stopped = may_stop and test.should_stop()
        # The bias of the width and the search for modes are expensive, so they wait for the end.
        bias = None
        if (self.done or settings.tolerance) and test.needs_width_bias:
            law = output_law(self._clouds(state.chain.params, ParticleCloud))
            bias = width_bias(problem, self.force, state.average, law)
            test.add_width_bias(bias.error)
            self._is_stopped = may_stop and (test.should_stop() or not settings.tolerance)
        if self.done and state.is_finite and test.has_mixed:
            mode = self._find_empty_mode()
            test.add_empty_mode(bias.of_empty_mode(mode) if bias else 0.0, traps=bool(mode.traps))

    def _find_empty_mode(self) -> EmptyMode:
        """The search is not sharded, since every host holds the whole target and the clouds."""
        problem, (clouds, count) = self.problem, self.state.average.spaced_clouds()
        is_stiff = choose_integrator(problem, self.start.num_particles).solves_output_weights
        if is_stiff and not self.settings.integrator.solves_output_weights:
            # The noise of sampled output weights would swamp the θ that the predictions induce.
            clouds = np.stack([fit_output_weights(problem.target, cloud) for cloud in clouds])
        return find_empty_mode(to_host(self.force.forces.target), problem.embedding, clouds, count)

    def _record(self, params: Params, risk: np.ndarray, step_size: float) -> None:
        """Adds a row to the history."""
        settings, start, state, observed = self.settings, self.start, self.state, None
        if self._observe:
            observed = jax.device_get(self._observe(self._recorded_clouds(params)))
            values = observed.values() if isinstance(observed, dict) else [observed]
            if not all(isinstance(value, np.ndarray) for value in values):
                raise InputError("observe must return an array, or a dict of arrays.")
        evaluations = state.step * settings.integrator.force_evaluations
        evaluations += len(state.controller.checks) * (LANCZOS_ITERATIONS + 1)
        record = Record(
            step=start.offset("step") + state.step,
            time=float(state.time),
            force_evaluations=start.offset("force_evaluations") + evaluations,
            step_size=step_size,
            alpha=float(settings.alphas(max(state.step - 1, 0), 1)[0]),
            risk=risk,
            observed=observed,
        )
        state.records.append(record)

    def _call_back(self, params: Params) -> bool:
        """Shows the callback the latest record. True if that stops a run that would go on."""
        if self._callback is None:
            return False
        record, cloud = self.state.records[-1], self._recorded_clouds(params)
        rows = record.risk, record.observed, cloud
        rows = rows if self.start.num_replicas else take(rows, 0)
        answer = self._callback(CallbackInfo(record.step, record.time, record.alpha, *rows))
        # What a logger or a plot returns must not stop a run.
        is_true = np.asarray(answer).dtype == bool if hasattr(answer, "dtype") else answer is True
        self.is_called_off = bool(is_true and np.all(answer)) and not self.done
        return self.is_called_off

    def _end_early(self, midpoint: Params) -> None:
        """Makes the check of a last step, unless this step has had one."""
        if self.state.controller.checks[-1].step < self.state.step:
            self._check(midpoint)
        else:
            self._measure_autocorrelation()
            self._assess()

    def _recorded_clouds(self, params: Params) -> ParticleCloud:
        given = self.start.cloud
        is_solved = self.state.step > 0 or (given and given.output_prior)
        return self._clouds(to_host(params), ParticleCloud, is_solved=bool(is_solved))

    def _clouds(self, params: Params, kind: type[Cloud], *, is_solved: bool = True) -> Cloud:
        problem = self.problem
        is_solved &= self.settings.integrator.solves_output_weights
        cloud = kind(problem.model, params, schema=problem.schema)
        return with_output_prior(cloud, problem.prior if is_solved else None)

    def result(self) -> Run:
        """The run so far."""
        problem, state, test = self.problem, self.state, self.assessment
        if self.done:
            status, message, error = test.status, test.message(), test.reported_error
            if self.is_called_off and status == Status.NOT_STATIONARY:
                message = (
                    f"Not stationary when the callback stopped it, after {state.step:,} steps."
                )
        else:
            test = Assessment(problem, self.settings, state, self.force.examples)
            status, error = Status.UNFINISHED, math.inf
            message = f"A checkpoint at step {state.step:,}. Resume the run."
        chain, average, check = to_host(state.chain), state.average, state.controller.checks[-1]
        clouds = chain.params, average.pooled(average.chosen()) if average.clouds else chain.params
        is_replicated = self.start.num_replicas is not None
        last, pooled = jax.device_put(clouds if is_replicated else take(clouds, 0))
        return Run(
            measure=self._clouds(last, ParticleCloud),
            averaged=self._clouds(pooled, TimeAverage),
            integrator=self.settings.integrator,
            history=stack_records(state.records, replicated=is_replicated),
            status=str(status),
            message=message,
            error=error,
            autocorrelation=float(check.autocorrelation),
            r_hat=float(test.mixing.r_hat),
            effective_sample_size=float(test.mixing.ess) * len(self._replicas),
            burn_in=state.burn_in,
            stiffness=float(check.stiffness),
            acceptance=float(check.acceptance),
            kernel=self.force.report(state),
            _integrator=describe(self.settings.integrator),
            _state=jax.tree.leaves(chain),
        )
