"""Many fits of one learner, vmapped in batches that fit in memory.

Training is compiled separately from the statistics of its results, so that all estimators share
that compilation.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import numpy as np

from mfgnn.arguments import count
from mfgnn.arrays import float64_device, pytree, take, to_host
from mfgnn.compilation import Program
from mfgnn.errors import InputError
from mfgnn.gibbs.measure import GibbsMeasure
from mfgnn.learners.base import Fit, Learner, runs_on_host
from mfgnn.measure.problem import Problem, with_examples
from mfgnn.progress import Progress

# A CPU gains nothing from a larger batch, and a batch iterates until its slowest fit is done.
_CPU_BATCH, _ACCELERATOR_BATCH = 4, 128
_HOST_BYTES = 2**30


class Batch(NamedTuple):
    """Variants of one problem, to be fitted at once. A short batch repeats its last variant.

    Attributes:
        learner: A tuned learner.
        problem: What the variants share.
        fields: What differs, along a leading axis: ``counts``, and for fresh graphs ``embedding``
            and ``labels``.
        keys: The learner's key for each variant.
        indices: The number of each variant: its replicate or its fold.
        exchanged: Variants × 2: a graph of the sample, and an independent one to replace it.
    """

    learner: Learner
    problem: Problem
    fields: dict[str, Any]
    keys: jax.Array
    indices: Sequence[int]
    exchanged: np.ndarray | None = None

    @property
    def counts(self) -> np.ndarray:
        return self.fields["counts"]

    def fit(self) -> Fit:
        """The fits, along a leading axis."""
        return _fit(self.learner, self.problem, self.fields, self.keys)

    def map(self, function: Callable[..., Any], *stacked: Any, options: tuple = ()) -> list[Any]:
        """The results of `map_variants`, unstacked."""
        results = map_variants(function, self.problem, self.fields, *stacked, options=options)
        return self.unstack(results)

    def unstack(self, stacked: Any) -> list[Any]:
        """One result on the host for each variant, without the repeats."""
        stacked = to_host(stacked)
        return [take(stacked, row) for row in range(len(set(self.indices)))]

    def failed(self, fit: Fit) -> list[bool]:
        """Whether each fit failed to converge, according to its learner or its measure."""
        solved = fit.measure.converged if isinstance(fit.measure, GibbsMeasure) else True
        return self.unstack(~np.logical_and(fit.converged, solved))


Statistic: TypeAlias = Callable[[Batch, Fit], Iterable[Any]]
"""What an estimator keeps of a batch of fits: one result for each variant."""


def refit(
    make_batch: Callable[[Sequence[int]], Batch],
    statistics: Sequence[Statistic],
    *,
    learner: Learner,
    num_fits: int,
    label: str,
    batch_size: int | None,
    progress: bool,
) -> tuple[list[list[Any]], int]:
    """Fits all variants. Returns the results of each statistic, and how many fits failed."""
    size = None if batch_size is None else min(count("batch_size", batch_size), num_fits)
    results: list[list[Any]] = [[] for _ in statistics]
    unconverged = 0
    with Progress(label, num_fits, enabled=progress) as bar, _precision(learner):
        size = (
            1
            if runs_on_host(untuned(learner))
            else size or _default_batch_size(make_batch, num_fits)
        )
        for start in range(0, num_fits, size):
            batch = make_batch([min(index, num_fits - 1) for index in range(start, start + size)])
            fit = batch.fit()
            for found, statistic in zip(results, statistics, strict=True):
                found.extend(statistic(batch, fit))
            unconverged += int(sum(batch.failed(fit)))
            bar.update(min(start + size, num_fits))
    return results, unconverged


def fit_once(learner: Learner, problem: Problem, key: jax.Array) -> Fit:
    """One fit on the host, by a learner that was tuned on this problem."""
    prepared, fields = learner.prepare(problem), {"counts": np.asarray(problem.counts)[None]}
    with _precision(learner):
        return take(to_host(_fit(learner, prepared, fields, key[None])), 0)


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


def untuned(learner: Learner) -> Learner:
    """The learner inside any `Tuned`."""
    return untuned(learner.learner) if isinstance(learner, Tuned) else learner


def _fit(learner: Learner, problem: Problem, fields: dict[str, Any], keys: jax.Array) -> Fit:
    """`fit_variants`. A learner that runs on the host is given batches of one."""
    if not runs_on_host(untuned(learner)):
        return fit_variants(learner, problem, fields, keys)
    fit = learner.fit(_variant(problem, take(fields, 0)), keys[0])
    return jax.tree.map(lambda leaf: np.asarray(leaf)[None], fit)


@Program
def fit_variants(
    learner: Learner, problem: Problem, fields: dict[str, Any], keys: jax.Array
) -> Fit:
    """The learner's fit to each variant of the problem."""
    return jax.vmap(lambda own, key: learner.fit(_variant(problem, own), key))(fields, keys)


@functools.partial(Program, static_argnames=("function", "options"))
def map_variants(
    function: Callable[..., Any],
    problem: Problem,
    fields: dict[str, Any],
    *stacked: Any,
    options: tuple = (),
) -> Any:
    """``function(variant, *rows, *options)`` for each variant and its rows of ``stacked``."""
    mapped = jax.vmap(lambda own, *rows: function(_variant(problem, own), *rows, *options))
    return mapped(fields, *stacked)


def _variant(problem: Problem, fields: dict[str, Any]) -> Problem:
    shared: dict[str, Any] = {"embedding": problem.embedding, "labels": problem.labels}
    return with_examples(problem, **shared | fields)


@contextlib.contextmanager
def _precision(learner: Learner) -> Iterator[None]:
    """Enables float64 if the learner asks for it, on the CPU in place of a TPU, which has none."""
    with contextlib.ExitStack() as stack:
        if learner.float64:
            stack.enter_context(jax.enable_x64())
            stack.enter_context(jax.default_device(float64_device()))
        yield


def _default_batch_size(make_batch: Callable[[Sequence[int]], Batch], num_fits: int) -> int:
    """The device's usual size, reduced until the compiled fit needs a quarter of its memory."""
    size = min(num_fits, _CPU_BATCH if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH)
    batch = make_batch(range(size))
    jitted: Any = fit_variants
    compiled = jitted.lower(batch.learner, batch.problem, batch.fields, batch.keys).compile()
    usage = compiled.memory_analysis()
    # Replace-one holds the results of two fits.
    needed = usage.temp_size_in_bytes + 2 * usage.output_size_in_bytes
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    allowed = limit // 4 if limit else _HOST_BYTES
    return size if needed <= allowed else max(size * allowed // needed, 1)
