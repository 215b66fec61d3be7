"""The state of a run on the host, and its work between two compiled chunks of steps.

After a chunk (steps.py, integrators.py) the driver adds the cloud to the time average (average.py).
At growing intervals it makes a check, which

1. refits the skeleton, a low-rank approximation of Φ, if it has become inaccurate (forces.py),
2. measures the stiffness, the largest curvature of the potential, and adapts the step size to it
   (step_size.py),
3. tests for convergence, and decides whether to stop (convergence.py, from the measurements of
   stationarity.py and trapping.py).

Between two checks the host changes nothing, so it queues chunks before it reads their results.
"""

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from mfgnn import randomness
from mfgnn.arrays import count_bytes, take, to_host
from mfgnn.dynamics import steps, trapping, width
from mfgnn.dynamics.average import Average
from mfgnn.dynamics.convergence import FIRST_COMPARED_STEP, Assessment, may_be_heated
from mfgnn.dynamics.forces import KernelControl
from mfgnn.dynamics.memory import QUEUED_BYTES, averaged_capacity, check_memory
from mfgnn.dynamics.run import Recorder, Run
from mfgnn.dynamics.settings import SAMPLE_INTERVAL, Settings, Start
from mfgnn.dynamics.step_size import (
    LANCZOS_ITERATIONS,
    Check,
    StepSizeController,
    next_check,
)
from mfgnn.embedding.devices import replicate
from mfgnn.embedding.tiles import tile_sizes
from mfgnn.measure.cloud import ParticleCloud, TimeAverage
from mfgnn.measure.problem import Problem
from mfgnn.model.neuron import Initialiser, Params
from mfgnn.status import Status
from mfgnn.storage.settings import describe, is_described

# No run can stop before this step, so earlier checks do not measure the autocorrelation.
_FIRST_AUTOCORRELATION = 200
# Keys are derived for this many steps at once, over all replicas.
_KEY_BLOCK = 2048
# JAX blocks when more programs than about 32 are waiting.
_MAX_QUEUED = 24


class Simulation:
    """A run in progress, with everything that it needs to go on.

    Attributes:
        state: The integrator's state, with a leading axis of replicas.
        step: The steps taken since this run's own start.
        next_check: The step of the next scheduled check.
        time: τ, the sum of all step sizes.
        accepted: The sum of the acceptance probabilities since the latest check.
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
        check_memory(problem, settings, start, mesh)
        self.average = Average(averaged_capacity(problem, settings, start))
        start_key, noise_key = randomness.split(key)
        self.noise_key, self._check_key = np.asarray(randomness.bits(noise_key, 4)).reshape(2, 2)
        self._replicas = np.arange(start.num_replicas or 1)
        self._keys: tuple[int, np.ndarray] = 0, np.empty((1, 0))
        self._queue: collections.deque[tuple[int, steps.Chunk]] = collections.deque()
        self.kernel = KernelControl(problem, settings, start.total_particles, mesh)
        self._recorded = steps.recorded_examples(len(self.kernel.monitored), len(self._replicas))
        padded = steps.recorded_examples(self.kernel.forces.num_monitored, len(self._replicas))
        self._padded_recorded = np.resize(self._recorded, len(padded))
        self.controller = StepSizeController(settings, problem.prior)
        self.recorder = Recorder(observe)
        self.state = self._initial_state(start_key)
        self.step, self.next_check, self.time, self.accepted = 0, 0, start.offset("time"), 0.0
        self.is_finite, self._is_stopped = True, False
        self._assessment: Assessment | None = None

    @property
    def done(self) -> bool:
        return self._is_stopped or not self.is_finite or self.step >= self.settings.limit

    @property
    def assessment(self) -> Assessment:
        """The result of the latest check. One that decides nothing is computed on demand."""
        if self._assessment is None:
            self._assessment = self._assessed()
        return self._assessment

    def begin(self) -> None:
        """Fits the kernel and the step size to the first cloud, and records it."""
        self.kernel.update(self.state.params, 0)
        self.state = replicate(self.state, self.kernel.forces.mesh)
        self._check(self.state.params)
        risk = np.asarray(self._take_steps(self.state, 0, 0).risk)
        if not (np.isfinite(risk).all() and math.isfinite(self.controller.checks[0].stiffness)):
            self.is_finite = False
            self.assess()
        self._record(risk, self.controller.step_size)

    def advance(self) -> None:
        """Takes the steps up to the next one at which something is sampled or recorded."""
        settings, controller, before = self.settings, self.controller, self.step
        self._continue_after_check()
        step_size = controller.step_size
        self._fill_queue(least=1)
        step, chunk = self._queue.popleft()
        chunk = chunk._replace(predictions=self._without_padding(chunk.predictions))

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
        keys = self._replica_keys(self._check_key + np.uint32(step), 3)
        measured = to_host(steps.inspect_replicas(self.kernel.forces, keys, midpoint, alpha))
        # A quantile, because among many small clouds a few are always briefly very stiff.
        quantiles = np.quantile(np.nan_to_num(measured, nan=1e38), 0.9, axis=1)
        stiffness, wall_force, minibatch_variance = quantiles.tolist()
        if step == 0 and not np.isfinite(measured).all():
            stiffness = math.inf
        acceptance = self.accepted / (step - controller.checks[-1].step) if step else 1.0
        check = Check(step, controller.step_size, stiffness, acceptance, wall_force=wall_force)
        controller.checks.append(check)
        is_decisive = self.settings.num_steps is None or self.done or self._may_be_heated()
        is_needed = is_decisive or step >= FIRST_COMPARED_STEP
        outputs, self.accepted = self._lagged_outputs() if is_needed else None, 0.0
        if is_scheduled:
            controller.adapt(minibatch_variance)
            self.next_check = next_check(step)
            # The assessment seldom changes the next steps, so the device starts on them.
            self._fill_queue(least=0)
        controller.checks[-1] = check._replace(autocorrelation=_autocorrelation(outputs))
        self._assessment = None
        if is_decisive:
            self.assess()

    def assess(self) -> None:
        """Tests the run for convergence, and decides whether one without ``num_steps`` stops."""
        settings, average = self.settings, self.average
        self._assessment = assessment = self._assessed()
        may_stop = settings.num_steps is None and self._is_at_scheduled_check
        self._is_stopped = may_stop and assessment.should_stop()
        # The search for modes is expensive, so it runs only at the end.
        if self.done and self.is_finite and assessment.test.has_mixed:
            # The search is not sharded, since every host holds the whole target and the clouds.
            target, exact = to_host(self.kernel.forces.target), self.problem.embedding
            found = bool(trapping.has_empty_mode(target, exact, *average.spaced_clouds()))
            assessment.test = dataclasses.replace(assessment.test, has_empty_mode=found)

    @np.errstate(all="ignore")
    def _assessed(self) -> Assessment:
        average, check = self.average, self.controller.checks[-1]
        examples = self.kernel.monitored[self._recorded]
        is_too_narrow = bool(average.trace.values) and bool(
            width.is_too_narrow(self.problem, examples, average.trace.stacked("predictions"))
        )
        return Assessment(
            self.controller,
            self.step,
            is_finite=self.is_finite,
            mixing=average.mixing(),
            temperatures=average.temperatures(),
            error=average.error(check.nominal_bias(self.settings.integrator, self.problem.prior)),
            scale=average.scale(),
            fluctuation=average.fluctuation(),
            is_too_narrow=is_too_narrow,
            num_particles=self.start.num_particles,
        )

    def _may_be_heated(self) -> bool:
        """Whether the assessment could lower the automatic step."""
        return may_be_heated(self.settings, self.average.temperatures())

    def autocorrelation(self) -> float:
        """The slowest autocorrelation of the particles after the burn-in, or NaN if too early."""
        return _autocorrelation(self._lagged_outputs())

    def _lagged_outputs(self) -> tuple[jax.Array, int, int] | None:
        """Outputs that the device may still be computing, and their real columns and pairs."""
        too_early = self.step < min(_FIRST_AUTOCORRELATION, self.settings.limit)
        if too_early or len(self.average.clouds.values) < 2:
            return None
        particles, num_pairs = self.average.lagged_particles()
        examples = trapping.sampled_examples(len(self.kernel.monitored))
        forces, columns = self.kernel.forces, len(examples) * self.problem.num_outputs
        padded = np.resize(examples, len(trapping.sampled_examples(forces.num_monitored)))
        return steps.monitored_outputs(forces, particles, padded), columns, num_pairs

    def evaluate(self, params: Params) -> tuple[np.ndarray, np.ndarray]:
        """The risk and the sampled predictions of other clouds of the same shape."""
        state = jax.vmap(self.settings.integrator.init, (None, 0))(jax.random.key(0), params)
        chunk = self._take_steps(replicate(state, self.kernel.forces.mesh), self.step, 0)
        return np.asarray(chunk.risk), self._without_padding(chunk.predictions)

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
        problem, keys = self.problem, self._replica_keys(randomness.data_of(key), 2)
        initialiser = Initialiser.of(problem.model, problem.prior, problem.schema)
        state = steps.init_replicas(initialiser, integrator, keys, params, self.start.num_particles)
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
            if self._may_be_heated() and self.assessment.excess_heating > 1:
                controller.reduce_heating(self.assessment.excess_heating)
                self._queue.clear()
        elif controller.checks[-1].step == self.step:
            # A resumed run forgets the check that was made only because it had ended here.
            acceptance = controller.checks.pop().acceptance
            self.accepted = acceptance * (self.step - controller.checks[-1].step)

    def _fill_queue(self, *, least: int) -> None:
        """Starts the chunks that follow, up to the next check and a limit on work and memory."""
        settings, queue = self.settings, self._queue
        work = (
            SAMPLE_INTERVAL * self.start.total_particles * self.kernel.forces.target.embedding.cost
        )
        size = count_bytes(self.state)
        length = min(tile_sizes().dispatched // work, QUEUED_BYTES // size, _MAX_QUEUED)
        step, state = (queue[-1][0], queue[-1][1].state) if queue else (self.step, self.state)
        last = min(self.next_check, settings.limit)
        while len(queue) < least or (len(queue) < length and step < last):
            intervals = SAMPLE_INTERVAL, settings.record_every
            end = min(*(step + every - step % every for every in intervals), settings.limit)
            chunk = self._take_steps(state, step, end - step)
            for leaf in (chunk.acceptance, chunk.risk, chunk.predictions, chunk.temperature):
                leaf.copy_to_host_async()
            queue.append((end, chunk))
            step, state = end, chunk.state

    def _take_steps(self, state: Any, first: int, num_steps: int) -> steps.Chunk:
        # The compiler would inline a loop of one step, and round it differently.
        length = max(min(self.settings.record_every, SAMPLE_INTERVAL), 2)
        keys, alphas = self._step_keys(first, length), self.settings.alphas(first, length)
        schedule = steps.Schedule(keys, np.arange(length) < num_steps, alphas)
        forces, step_size = self.kernel.forces, np.float32(self.controller.step_size)
        arguments = state, schedule, step_size, self._padded_recorded
        return steps.advance_replicas(self.settings.integrator, forces, *arguments)

    def _without_padding(self, predictions: jax.Array) -> np.ndarray:
        return np.asarray(predictions)[:, : len(self._recorded) * self.problem.num_outputs]

    def _step_keys(self, first: int, length: int) -> np.ndarray:
        start, keys = self._keys
        if not start <= first <= start + keys.shape[1] - length:
            size = max(_KEY_BLOCK // len(self._replicas), length)
            numbers = self.start.offset("step") + first + np.arange(size)
            own = randomness.fold_in(self.noise_key, self._replicas)
            self._keys = start, keys = first, steps.step_keys(own, numbers)
        return keys[:, first - start : first - start + length]

    def _replica_keys(self, key_data: np.ndarray, size: int) -> np.ndarray:
        """The data of so many keys for each replica."""
        own = randomness.fold_in(key_data, self._replicas)
        return randomness.fold_in(own[:, None], np.arange(size))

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


def _autocorrelation(lagged: tuple[jax.Array, int, int] | None) -> float:
    if lagged is None:
        return math.nan
    padded, columns, num_pairs = lagged
    if not np.isfinite(outputs := np.asarray(padded, np.float64)[:, :columns]).all():
        return math.nan
    return float(trapping.slowest_autocorrelation(outputs, num_pairs))
