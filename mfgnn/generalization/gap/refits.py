"""Many fits of one learner, vmapped in batches that fit in memory and split over devices.

Training is compiled separately from the statistics of its results, so that all estimators share
that compilation.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self, TypedDict, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from mfgnn.arguments import count, optional
from mfgnn.arrays import (
    Tensor,
    backend,
    float64_device,
    pytree,
    single_threaded_blas,
    take,
    to_host,
)
from mfgnn.compilation import Program
from mfgnn.embedding.base import Embedding
from mfgnn.embedding.devices import count_devices, flatten_mesh, gather, map_particles
from mfgnn.errors import InputError
from mfgnn.estimate import Estimate, GapHistory
from mfgnn.learners.base import Fit, Learner, Trajectory, runs_on_host
from mfgnn.measure.base import Measure
from mfgnn.measure.gibbs import GibbsMeasure
from mfgnn.measure.problem import Problem, with_examples
from mfgnn.memory_limits import COMPILER_BYTES, accelerator_limit, host_limit, require_memory
from mfgnn.progress import Progress

# A CPU gains nothing from a larger batch, and a batch iterates until its slowest fit is done.
_CPU_BATCH, _ACCELERATOR_BATCH = 4, 128
# The most that a batch of the default size takes of the host's memory, which others share.
_HOST_BYTES = 2**30

Result = TypeVar("Result")


class Sample(NamedTuple):
    """Counts over the examples of a problem, or over fresh ones that replace them."""

    counts: np.ndarray
    fresh: tuple[Embedding, np.ndarray] | None = None
    """The embedding and the labels."""

    def apply_to(self, problem: Problem) -> Problem:
        embedding, labels = self.fresh or (problem.embedding, problem.labels)
        return with_examples(problem, embedding, labels, self.counts)


class Refit(NamedTuple):
    """A `Fit`, with its trajectory if one was asked for."""

    measure: Measure
    converged: bool | Tensor
    trajectory: Trajectory | None = None


def _refit(learner: Learner, problem: Problem, key: jax.Array) -> Refit:
    return Refit(*learner.fit(problem, key))


def _refit_with_history(learner: Learner, problem: Problem, key: jax.Array) -> Refit:
    fit, trajectory = learner.fit_with_history(problem, key)
    return Refit(*fit, trajectory)


def along_training(function: Callable[..., Result], *fits: Refit) -> Result:
    """``function(*measures)`` at each record of these fits, and last at their results.

    Every leaf gains a leading axis. It can be traced.
    """
    last = take(function(*(fit.measure for fit in fits)), None)
    if not (clouds := [fit.trajectory.clouds for fit in fits if fit.trajectory]):
        return last
    recorded = jax.lax.map(lambda each: function(*each), clouds)
    return jax.tree.map(lambda *each: jnp.concatenate(each), recorded, last)


class Batch(NamedTuple):
    """Samples of one problem, to be fitted at once. A short batch repeats its last sample.

    Attributes:
        learner: A tuned learner.
        problem: What the samples share.
        samples: The samples, along a leading axis.
        keys: The learner's key for each sample.
        indices: The number of each sample: its replicate or its fold.
        exchanged: Samples × 2: a graph of the sample, and an independent one to replace it.
        mesh: Devices that take equal shares of the samples.
        history: Whether the fits record their trajectories.
    """

    learner: Learner
    problem: Problem
    samples: Sample
    keys: jax.Array
    indices: Sequence[int]
    exchanged: np.ndarray | None = None
    mesh: Mesh | None = None
    history: bool = False

    def fit(self) -> Refit:
        """The fits, along a leading axis. A learner that runs on the host gets batches of one."""
        refit, problem, samples, keys = self.fit_arguments()
        if not runs_on_host(untuned(self.learner)):
            return map_samples(refit, problem, samples, keys, mesh=self.mesh)
        fit = refit(take(samples, 0).apply_to(problem), keys[0])
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], fit)

    def fit_arguments(self) -> tuple[Partial, Problem, Sample, jax.Array]:
        """The arguments with which `map_samples` fits the batch."""
        refit = _refit_with_history if self.history else _refit
        return Partial(refit, self.learner), self.problem, self.samples, self.keys

    def map(self, function: Callable[..., Result], *rows: PyTree, **static: int) -> list[Result]:
        """``function(problem, *row, **static)`` on each sample, compiled for all at once."""
        arguments = Partial(function), self.problem, self.samples, *rows
        return self.unstack(map_samples(*arguments, static=tuple(static.items()), mesh=self.mesh))

    def unstack(self, stacked: PyTree) -> list[PyTree]:
        """One result on the host for each sample, without the repeats."""
        stacked = to_host(stacked)
        return [take(stacked, row) for row in range(len(set(self.indices)))]

    def failed(self, fit: Refit) -> list[bool]:
        """Whether each fit failed to converge, according to its learner or its measure."""
        solved = fit.measure.converged if isinstance(fit.measure, GibbsMeasure) else True
        return self.unstack(~np.logical_and(fit.converged, solved))


# Not autotuned: most of a fit's hundreds of kernels are checks that run once.
@functools.partial(Program, static_argnames=("static", "mesh"))
def map_samples(
    function: Partial,
    problem: Problem,
    *stacked: PyTree,
    static: tuple[tuple[str, int], ...] = (),
    mesh: Mesh | None = None,
) -> PyTree:
    """``function(problem, *row, **static)`` for each row, which begins with its `Sample`."""

    def apply(shared: tuple[Partial, Problem], row: tuple[PyTree, ...]) -> PyTree:
        (function, problem), (sample, *arguments) = shared, row
        return function(sample.apply_to(problem), *arguments, **dict(static))

    results = map_particles(jax.vmap(apply, (None, 0)), (function, problem), stacked, mesh)
    return gather(results, mesh) if jax.process_count() > 1 else results


class Options(TypedDict, total=False):
    """The keywords that every refitting estimator passes on to `Refits`."""

    batch_size: int | None
    mesh: Mesh | None
    progress: bool
    history: bool


class FitLog(NamedTuple):
    """How many fits failed, and the steps of their trajectories if they recorded any."""

    unconverged: int
    steps: np.ndarray | None

    def estimate(self, terms: ArrayLike, risks: ArrayLike) -> Estimate:
        """From the terms and training risks of these fits, as fits × `along_training`."""
        terms, risks = np.asarray(terms, float), np.asarray(risks, float)
        final = Estimate.from_terms(terms[:, -1], unconverged=self.unconverged)
        if self.steps is None:
            return final
        terms, risk = terms[:, :-1], risks[:, :-1].mean(axis=0)
        stderr = terms.std(axis=0, ddof=1) / math.sqrt(len(terms))
        history = GapHistory(self.steps, terms.mean(axis=0), stderr, terms, risk)
        return dataclasses.replace(final, history=history)


class Refits:
    """How the fits are run. `k_fold` describes the arguments."""

    def __init__(
        self,
        *,
        batch_size: int | None = None,
        mesh: Mesh | None = None,
        progress: bool = True,
        history: bool = False,
    ) -> None:
        self._batch_size = optional(count)("batch_size", batch_size)
        self._mesh, self._progress = flatten_mesh(mesh), progress
        self._history = history

    @single_threaded_blas()
    def run(
        self,
        label: str,
        learner: Learner,
        num_fits: int,
        make_batch: Callable[[Sequence[int]], Batch],
        statistic: Callable[[Batch, Refit], Iterable[Result]],
    ) -> tuple[list[Result], FitLog]:
        """Fits all samples. Returns the statistic of each fit, and the log of them all."""
        on_host, mesh = runs_on_host(untuned(learner)), self._mesh
        if on_host or (learner.float64 and backend() == "tpu"):
            mesh = None

        def batch_at(start: int, size: int) -> Batch:
            indices = [min(index, num_fits - 1) for index in range(start, start + size)]
            return make_batch(indices)._replace(mesh=mesh, history=self._history)

        results: list[Result] = []
        steps: np.ndarray | None = None
        unconverged = 0
        with Progress(label, num_fits, enabled=self._progress) as bar, _setting_for(learner):
            first = functools.partial(batch_at, 0)
            size = 1 if on_host else _batch_size(first, num_fits, self._batch_size, mesh)
            for start in range(0, num_fits, size):
                batch = batch_at(start, size)
                if (fit := batch.fit()).trajectory:
                    steps = np.asarray(fit.trajectory.step)[0]
                results.extend(statistic(batch, fit))
                unconverged += int(sum(batch.failed(fit)))
                bar.update(len(results))
        return results, FitLog(unconverged, steps)


def fit_once(learner: Learner, problem: Problem, key: jax.Array) -> Refit:
    """One fit on the host, by a learner that was tuned on this problem."""
    sample = Sample(np.asarray(problem.counts)[None])
    batch = Batch(learner, learner.prepare(problem), sample, key[None], [0])
    with _setting_for(learner):
        return batch.unstack(batch.fit())[0]


@contextlib.contextmanager
def _setting_for(learner: Learner) -> Iterator[None]:
    """No mesh of the user's, and float64 if the learner asks for it: on the CPU, if on a TPU."""
    with jax.set_mesh(None), contextlib.ExitStack() as stack:
        if learner.float64:
            stack.enter_context(jax.enable_x64())
            stack.enter_context(jax.default_device(float64_device()))
        yield


def _batch_size(
    make_batch: Callable[[int], Batch], num_fits: int, given: int | None, mesh: Mesh | None
) -> int:
    """How many fits all devices take at once. Raises an `InputError` if they cannot fit in memory.

    The usual size is reduced until the compiled fit needs at most a quarter of the memory.
    """
    devices, local_devices = count_devices(mesh)
    usual = max(_CPU_BATCH // devices, 1) if backend() == "cpu" else _ACCELERATOR_BATCH
    size = min(given or usual, math.ceil(num_fits / devices))
    program = map_samples.lower(*make_batch(size * devices).fit_arguments(), mesh=mesh).compile()
    usage = program.memory_analysis()
    assert usage is not None
    # Replace-one holds the results of two fits.
    per_fit = (usage.temp_size_in_bytes + 2 * usage.output_size_in_bytes) / size
    limit = accelerator_limit()
    if given is None:
        allowed = limit / 4 if limit else min(_HOST_BYTES, host_limit() / 4) / local_devices
        size = min(size, max(int(allowed / per_fit), 1))
    require_memory(
        "The fits of one batch",
        "Use fewer particles or devices" + (", or a lower batch_size." if size > 1 else "."),
        host=COMPILER_BYTES + (0 if limit else size * per_fit * local_devices),
        accelerator=size * per_fit,
    )
    return size * devices


@single_threaded_blas()
def tuned(learner: Learner, problem: Problem, key: jax.Array) -> Learner:
    """`Learner.tune`, for a learner that a user gave."""
    if not isinstance(learner, Learner):
        raise InputError(
            f"learner must be a Learner, such as Exact() or Langevin(), not {learner!r}."
        )
    return learner.tune(problem, key)


@pytree
class Tuned(Learner):
    """A learner that is not tuned again, so that several estimates share its compilation."""

    learner: Learner

    @property
    def float64(self) -> bool:  # type: ignore[override]
        return self.learner.float64

    def tune(self, problem: Problem, key: jax.Array) -> Self:
        return self

    def prepare(self, problem: Problem) -> Problem:
        return self.learner.prepare(problem)

    def fit(self, problem: Problem, key: jax.Array) -> Fit:
        return self.learner.fit(problem, key)

    def fit_with_history(self, problem: Problem, key: jax.Array) -> tuple[Fit, Trajectory]:
        return self.learner.fit_with_history(problem, key)


def untuned(learner: Learner) -> Learner:
    """The learner inside any `Tuned`."""
    return untuned(learner.learner) if isinstance(learner, Tuned) else learner
