"""The time average of a run in bounded memory, and its error."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from mfgnn.arrays import namespace, to_host
from mfgnn.dynamics.run import stack_in_time
from mfgnn.dynamics.settings import SAMPLE_INTERVAL
from mfgnn.dynamics.stationarity import FEWEST_DRAWS, Mixing, heating, mixing, standard_error
from mfgnn.dynamics.steps import Chunk
from mfgnn.dynamics.trapping import NUM_CLOUDS, NUM_PAIRS, lagged_pairs
from mfgnn.model.neuron import Params

_TRACE_LENGTH = 512
_MAX_DROPPED_FRACTION = 1 / 4


@dataclasses.dataclass
class Thinned:
    """Values at evenly spaced steps. When there are too many, every other one is dropped."""

    capacity: int
    stride: int = SAMPLE_INTERVAL
    values: dict[int, Any] = dataclasses.field(default_factory=dict)

    def add(self, step: int, value: Callable[[], Any], burn_in: int) -> None:
        """Keeps ``value()`` if this step is due, and forgets what lies in the burn-in."""
        self.discard(burn_in)
        if step <= burn_in or step % self.stride:
            return
        self.values[step] = value()
        if len(self.values) > self.capacity:
            self.stride *= 2
            self.values = {at: kept for at, kept in self.values.items() if at % self.stride == 0}

    def discard(self, burn_in: int) -> None:
        while self.values and (oldest := next(iter(self.values))) <= burn_in:
            del self.values[oldest]
        if not self.values:
            self.stride = SAMPLE_INTERVAL

    def stacked(self, field: str) -> Any:
        """One field of the values along a new axis of time, after that of the replicas."""
        return stack_in_time([getattr(value, field) for value in self.values.values()])


class Draw(NamedTuple):
    predictions: np.ndarray
    total: np.ndarray
    """The running sum of all draws, which thinning does not change."""
    temperature: np.ndarray


class Snapshot(NamedTuple):
    params: Params
    predictions: np.ndarray


class Error(NamedTuple):
    """The parts of the rms error of the averaged clouds' predictions."""

    sampling: float = math.inf
    """The Monte Carlo error of the mean over all draws. It falls as the run goes on."""
    thinning: float = 0.0
    """The distance from that mean to the mean over the clouds that are kept."""
    heating: float = 0.0
    """The bias from a step that heats the cloud. Predictions change by about the same share."""

    @property
    def noise(self) -> float:
        return math.hypot(self.sampling, self.thinning)

    @property
    def total(self) -> float:
        return math.hypot(*self)


class Average:
    """Predictions (replicas × graphs) and clouds after the burn-in."""

    def __init__(self, num_clouds: int) -> None:
        self.trace, self.clouds = Thinned(_TRACE_LENGTH), Thinned(num_clouds)
        self.total = np.zeros(1)

    def add(self, step: int, chunk: Chunk, burn_in: int) -> None:
        """Samples the end of a chunk of steps, and forgets what now lies in the burn-in."""
        if step % SAMPLE_INTERVAL:
            return self.discard(burn_in)
        predictions, temperature = to_host((chunk.predictions, chunk.temperature))
        self.total = self.total + predictions
        self.trace.add(step, lambda: Draw(predictions, self.total, temperature), burn_in)
        self.clouds.add(step, lambda: Snapshot(to_host(chunk.state.params), predictions), burn_in)

    def discard(self, burn_in: int) -> None:
        """Forgets all up to this step."""
        self.trace.discard(burn_in)
        self.clouds.discard(burn_in)

    def mixing(self) -> Mixing:
        if not self.trace.values:
            return Mixing(math.nan, 0.0)
        return Mixing(*map(float, mixing(self.trace.stacked("predictions").astype(np.float64))))

    def temperatures(self) -> np.ndarray:
        return self.trace.stacked("temperature") if self.trace.values else np.ones((1, 1))

    def error(self, nominal_bias: float) -> Error:
        if len(self.trace.values) <= FEWEST_DRAWS or not self.clouds.values:
            return Error()
        blocks = self._block_means()
        kept = self.clouds.stacked("predictions")[:, self.chosen()].mean(axis=1, dtype=np.float64)
        bias = max(float(heating(self.temperatures())), nominal_bias) * self.scale()
        return Error(standard_error(blocks), rms(kept - blocks.mean(axis=1)), bias)

    def scale(self) -> float:
        """The rms of the mean predictions."""
        return rms(self.trace.stacked("predictions").mean(axis=1)) if self.trace.values else 0.0

    def fluctuation(self) -> float:
        """The rms distance of one cloud's predictions from their mean over time."""
        return rms(self.trace.stacked("predictions").std(axis=1)) if self.trace.values else 0.0

    def chosen(self) -> np.ndarray:
        """Which of the kept clouds to average.

        Thinning alone would leave the noise of a few clouds however long the run is. So clouds are
        left out greedily while that brings their mean closer to the mean over all draws.
        """
        chosen = np.ones(len(self.clouds.values), bool)
        if (
            self.clouds.stride == SAMPLE_INTERVAL
            or len(self.trace.values) <= FEWEST_DRAWS
            or not chosen.any()
        ):
            return chosen
        offsets = self.clouds.stacked("predictions") - self._block_means().mean(1, keepdims=True)
        offsets = offsets.swapaxes(0, 1).reshape(len(chosen), -1)
        for _ in range(int(_MAX_DROPPED_FRACTION * len(chosen))):
            total, count = offsets[chosen].sum(axis=0), chosen.sum()
            without = np.where(chosen, np.linalg.norm(total - offsets, axis=1), np.inf)
            if not without.min() / (count - 1) < np.linalg.norm(total) / count:
                break
            chosen[without.argmin()] = False
        return chosen

    def params(self, chosen: np.ndarray) -> Params:
        """These clouds, pooled in order of time: replicas × particles × ..."""
        clouds = [each.params for each in self.clouds.values.values()]
        wanted = (clouds[index] for index in np.flatnonzero(chosen))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=1), *wanted)

    def lagged_particles(self) -> tuple[Params, int]:
        """Particles for `slowest_autocorrelation` in a fixed shape, and how many are distinct."""
        clouds = [each.params for each in self.clouds.values.values()]
        shape = jax.tree.leaves(clouds[0])[0].shape[:2]
        pairs = lagged_pairs(len(clouds), math.prod(shape))
        repeats = np.sort(np.resize(np.arange(len(pairs[0])), NUM_PAIRS))
        particles, earlier, later = (indices[repeats] for indices in pairs)

        def at(times: np.ndarray) -> Params:
            places = {t: np.unravel_index(particles[times == t], shape) for t in np.unique(times)}
            return jax.tree.map(
                lambda *leaves: np.concatenate([leaves[t][place] for t, place in places.items()]),
                *clouds,
            )

        both = jax.tree.map(lambda *leaves: np.concatenate(leaves), at(earlier), at(later))
        return both, len(pairs[0])

    def spaced_clouds(self) -> tuple[Params, int]:
        """Clouds for `has_empty_mode` in a fixed shape, and how many are distinct."""
        clouds = [each.params for each in self.clouds.values.values()]
        replicas = len(jax.tree.leaves(clouds[0])[0])
        size, total = min(NUM_CLOUDS, self.clouds.capacity * replicas), len(clouds) * replicas
        indices = np.arange(size) * total // size
        # Regular strides through the replicas could always meet the same one.
        places = [(at // replicas, (at + at // replicas) % replicas) for at in indices]
        stacked = jax.tree.map(lambda *leaves: np.stack([leaves[t][r] for t, r in places]), *clouds)
        return stacked, min(size, total)

    def _block_means(self) -> np.ndarray:
        return np.diff(self.trace.stacked("total"), axis=1) * SAMPLE_INTERVAL / self.trace.stride


def rms(values: Any) -> Any:
    """The root mean square of all entries: a float on the host, and an array under ``jit``."""
    if namespace(values) is np:
        return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
    return (values**2).mean() ** 0.5
