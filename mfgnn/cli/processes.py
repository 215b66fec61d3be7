"""A job of several processes, of which the first writes the results."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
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


@contextlib.contextmanager
def on_first_process(reservation: contextlib.AbstractContextManager) -> Iterator[None]:
    """Only the first process reserves the output. If it fails, the others do not wait for it."""
    with contextlib.ExitStack() as stack:
        failed = True
        try:
            if jax.process_index() == 0:
                stack.enter_context(reservation)
            failed = False
        finally:
            if jax.process_count() > 1:
                failed = bool(multihost_utils.process_allgather(np.int32(failed)).any())
        if failed:
            raise InputError("The first process cannot use --out. Its message says why.")
        yield


def leave_job() -> None:
    """Disconnects all processes together, after which each can go on alone for any time.

    JAX otherwise does so at exit, and aborts the job if one process is 300 s behind the others.
    """
    multihost_utils.sync_global_devices("leave_job")
    jax.distributed.shutdown()
