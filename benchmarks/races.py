"""The time until a method predicts within a goal of the Gibbs measure, with compilation.

Each setting gets a trial of twice the leader's time. If none arrives, the best gets forty
times. A method's estimate at any time is the mean over the last two thirds of its run. If that
arrives, a run of the length that it needed is timed, with its compilation.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import sgld
from timing import timed

import mfgnn as mf
from mfgnn.dynamics.state import rms
from mfgnn.embedding.factors import embed_nodes

PATIENCE, TRIAL = 40, 2
# The steps of the shortest runs. Longer ones take a multiple.
SOLVED_LENGTH, BAOAB_LENGTH, SGLD_LENGTH = 10, 100, 768


class Course(NamedTuple):
    """A run: the predictions of clouds at equal intervals, and its seconds."""

    predictions: np.ndarray
    seconds: float


class Outcome(NamedTuple):
    seconds: float
    error: float
    stride: int


class Method(Protocol):
    def __call__(self, stride: int, *, only_result: bool = False) -> Course:
        """Runs for this multiple of its shortest length. It may leave out all but its result."""


class Race(NamedTuple):
    """The exact predictions, and the rms error to reach."""

    exact: np.ndarray
    goal: float
    quick: bool

    def row(self, name: str, methods: dict[str, Method], seconds: float) -> dict[str, Any]:
        """The result of a method's best settings, against a leader who took so many seconds."""
        trial, found = seconds * (0.01 if self.quick else TRIAL), {}
        for settings, method in list(methods.items())[: 1 if self.quick else None]:
            found[settings] = self._arrival(method, _stride(method, trial))
        best = min(found, key=lambda each: (max(found[each].error, self.goal), found[each]))
        if (result := found[best]).error > self.goal and not self.quick:
            longest = math.ceil(result.stride * PATIENCE * seconds / result.seconds)
            result = self._arrival(methods[best], longest)
        row = {"method": name, "settings": best, "seconds": result.seconds, "error": result.error}
        return row | {"arrived": result.error <= self.goal}

    def _arrival(self, method: Method, longest: int) -> Outcome:
        """A run that just meets the goal, or else the longest."""
        course = method(longest)
        errors = self._errors(course)
        if errors.min() <= self.goal:
            stride = math.ceil(longest * (np.argmax(errors <= self.goal) + 1) / len(errors))
            while stride <= 2 * longest:
                jax.clear_caches()
                result = method(stride, only_result=True)
                if (error := float(self._errors(result)[-1])) <= self.goal:
                    return Outcome(result.seconds, error, stride)
                stride = math.ceil(1.2 * stride)
        return Outcome(course.seconds, float(errors[-1]), longest)

    def _errors(self, course: Course) -> np.ndarray:
        sums = np.cumsum(np.insert(course.predictions, 0, 0, axis=0), 0, float)
        means = ((sums[end] - sums[end // 3]) / (end - end // 3) for end in range(1, len(sums)))
        return np.nan_to_num([rms(mean - self.exact) for mean in means], nan=math.inf)


def _stride(method: Method, seconds: float) -> int:
    """The multiple of the shortest run that takes this long once it is compiled."""
    method(1)
    short, long = (method(stride).seconds for stride in (1, 3))
    return max(round(seconds / max((long - short) / 2, short / 4)), 1)


def simulations(
    problem: mf.Problem, integrator: mf.Integrator, widths: Iterable[int]
) -> dict[str, Method]:
    """`mf.simulate` with its automatic step."""
    length = SOLVED_LENGTH if integrator.solves_output_weights else BAOAB_LENGTH
    options = {"integrator": integrator, "key": jax.random.key(0), "progress": False}

    def observe(cloud: mf.ParticleCloud) -> jax.Array:
        return cloud.predict(problem.embedding)

    def run(width: int, stride: int, *, only_result: bool = False) -> Course:
        sizes = {"num_particles": width, "num_steps": length * stride}
        simulate = functools.partial(mf.simulate, problem, **sizes, **options)
        if only_result:
            seconds, predictions = timed(lambda: problem.predict(simulate().averaged)[None])
        else:
            seconds, predictions = timed(lambda: simulate(observe=observe).history.observed)
        return Course(np.asarray(predictions), seconds)

    return {f"h = {width}": functools.partial(run, width) for width in widths}


def sgld_chains(
    problem: mf.Problem, widths: Iterable[int], steps: Iterable[float], batch_nodes: Iterable[int]
) -> dict[str, Method]:
    """BlackJAX's SGLD on minibatches, for a sum readout and a linear output weight."""
    data: Any = problem.data
    embedded, losses = (
        embed_nodes(problem.model, data),
        functools.partial(sum_losses, problem.model),
    )

    def run(
        width: int, step: float, nodes: int, stride: int, *, only_result: bool = False
    ) -> Course:
        batches, shape = (
            sgld.real(data, nodes, embedded),
            (SGLD_LENGTH, width, embedded.shape[1] + 1),
        )
        order = sgld.epochs(batches, shape[0] * stride, 0)
        course = jax.random.key(0), problem.alpha, step, stride, shape
        seconds, clouds = timed(lambda: sgld.chain(losses, batches, order, *course))
        return Course(np.array([problem.predict(problem.cloud(x)) for x in clouds]), seconds)

    return {
        f"h = {width}, step {step:g}, {nodes} nodes a batch": functools.partial(
            run, width, step, nodes
        )
        for width, step, nodes in itertools.product(widths, steps, batch_nodes)
    }


def sum_losses(
    model: Any, params: Any, embedded: Any, owners: Any, sizes: Any, labels: Any
) -> jax.Array:
    nodes = jnp.tanh(embedded @ params[:, :-1].T) @ params[:, -1] / len(params)
    pooled = jax.ops.segment_sum(nodes, owners, len(labels))
    predictions = model.output_scale * (pooled + model.intercept * params[:, -1].mean())
    return jax.nn.softplus(-labels * predictions)
