"""Refuses a run that cannot fit in memory, before anything is allocated."""

import math

import jax
import psutil

from mfgnn.errors import InputError
from mfgnn.measure.problem import Problem
from mfgnn.model.neuron import particle_template

FEWEST_AVERAGED = 4
# Arrays of the cloud's size at the peak: the state before and after a chunk, force, noise, tiles,
# and the vectors of the stiffness check.
_WORKING_COPIES = 16
# The averaged clouds exist as a list, stacked, and as the result.
_AVERAGED_COPIES = 3


def averaged_clouds(total_particles: int, max_averaged: int) -> int:
    """How many moments the time average may hold."""
    return max(max_averaged // total_particles, FEWEST_AVERAGED)


def require_memory(problem: Problem, total_particles: int, moments: int) -> None:
    """Raises a ValueError if a device cannot hold the cloud, its copies and its time average."""
    template = jax.tree.leaves(particle_template(problem.model, problem.schema.num_features))
    particle = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in template)
    needed = total_particles * particle * (_WORKING_COPIES + _AVERAGED_COPIES * moments)
    statistics = jax.local_devices()[0].memory_stats() or {}
    available = statistics.get("bytes_limit", psutil.virtual_memory().total)
    if needed > available:
        raise InputError(
            f"{total_particles:,} particles need about {needed / 1e9:,.1f} GB, and there are "
            f"{available / 1e9:,.1f} GB. Use fewer particles or replicas, or a lower max_averaged."
        )
