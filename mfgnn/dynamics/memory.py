"""The memory that `simulate` needs, estimated before it starts."""

import math
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from mfgnn.arrays import count_bytes
from mfgnn.dynamics.settings import SAMPLE_INTERVAL, Settings, Start
from mfgnn.embedding.devices import count_devices
from mfgnn.embedding.skeleton import fit_bytes
from mfgnn.embedding.tiles import BYTES_PER_ACTIVATION
from mfgnn.measure.problem import Problem
from mfgnn.memory_limits import COMPILER_BYTES, accelerator_limit, require_memory
from mfgnn.model.networks import Network
from mfgnn.model.neuron import template_for

# The states of the chunks that are queued on a device.
QUEUED_BYTES = 2**25
_MIN_AVERAGED_CLOUDS = 4
# Arrays of the cloud's size at the peak. Every device holds the state before and after a chunk and
# the midpoint. Force, noise and the vectors of the stiffness check are shared among the devices.
_WHOLE_COPIES, _SHARED_COPIES = 7, 3
# The averaged clouds exist as a list, stacked, and as the result.
_AVERAGED_COPIES = 3


class Memory(NamedTuple):
    """Bytes at the peak, above those of a process that holds the problem."""

    host: float
    accelerator: float
    """On each of them."""


def averaged_capacity(problem: Problem, settings: Settings, start: Start) -> int:
    """How many clouds the time average may hold."""
    allowed = min(settings.max_averaged, settings.max_averaged_bytes // _particle_bytes(problem))
    return max(allowed // start.total_particles, _MIN_AVERAGED_CLOUDS)


def estimate_memory(
    problem: Problem, settings: Settings, start: Start, mesh: Mesh | None
) -> Memory:
    """The peak memory of one process of a run."""
    devices, local_devices = count_devices(mesh)
    cloud = start.total_particles * _particle_bytes(problem)
    stored = min(averaged_capacity(problem, settings, start), settings.limit // SAMPLE_INTERVAL + 1)
    embedding, model = problem.embedding, problem.model
    tile = min(embedding.tile, math.ceil(start.total_particles / devices))
    device = (
        cloud * (_WHOLE_COPIES + _SHARED_COPIES / devices)
        + count_bytes(embedding)
        + BYTES_PER_ACTIVATION * tile * embedding.peak_size
    )
    host = COMPILER_BYTES + _AVERAGED_COPIES * stored * cloud
    if settings.skeleton_tolerance and not settings.batch_size and isinstance(model, Network):
        dimension = model.dimension(problem.schema.num_features)
        host += fit_bytes(embedding, dimension, start.total_particles * settings.expected_steps)
    if accelerator_limit() is None:
        return Memory(host + local_devices * device, 0)
    return Memory(host, device + stored * cloud)


def check_memory(problem: Problem, settings: Settings, start: Start, mesh: Mesh | None) -> None:
    """Raises an `InputError` if the run cannot fit."""
    advice = "Use fewer particles or replicas, or a lower max_averaged."
    if mesh is not None and jax.default_backend() == "cpu":
        advice += " Each CPU device holds the whole cloud, so fewer of them need less."
    needed = estimate_memory(problem, settings, start, mesh)
    require_memory(f"{start.total_particles:,} particles", advice, **needed._asdict())


def _particle_bytes(problem: Problem) -> int:
    return count_bytes(template_for(problem.model, problem.schema))
