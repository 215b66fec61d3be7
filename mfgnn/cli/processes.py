"""Joins and leaves a job of several processes."""

import jax
from jax.experimental import multihost_utils

from mfgnn.errors import InputError


def join_job() -> None:
    """Connects to the other processes. Call it before JAX's first operation."""
    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise InputError(
            f"--distributed found no Slurm, MPI or TPU job ({error}). Start the command with srun "
            "or mpirun, or leave the flag out."
        ) from error


def leave_job() -> None:
    """Disconnects all processes together, after which each can go on alone for any time.

    JAX otherwise does so at exit, and aborts the job if one process is 300 s behind the others.
    """
    multihost_utils.sync_global_devices("leave_job")
    jax.distributed.shutdown()
