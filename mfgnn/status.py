"""The outcome of computing a measure, by dynamics, by a solver or by a learner."""

import enum
from typing import Any

from mfgnn.arrays import namespace


class ConvergenceWarning(UserWarning, RuntimeWarning):
    """A run or a solve did not converge, so its result is not to be trusted.

    The message names the cause and what to change. To make it an error, call
    ``warnings.simplefilter("error", mf.ConvergenceWarning)``.
    """


class Status(enum.IntEnum):
    """An integer, so that compiled code can return it. Users see its `str`, such as "trapped"."""

    CONVERGED = 0
    NOT_STATIONARY = 1
    """The iteration had not reached its fixed point or its stationary law when it stopped."""
    TRAPPED = 2
    """The particles, or the points of an integration rule, miss a mode of the measure."""
    IMPRECISE = 3
    """The error is above the tolerance."""
    UNSTABLE = 4
    """The step size is too large."""
    DIVERGED = 5
    """A value is not finite, or no Gibbs measure exists."""
    UNFINISHED = 6
    """A checkpoint of a run that goes on, or a solve that stopped at its limit on work."""
    UNKNOWN = 7
    """Nothing tested the measure, as for particles that the user gave."""

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")

    def __format__(self, specification: str) -> str:
        return format(str(self), specification)

    @classmethod
    def parse(cls, text: str) -> "Status":
        """The inverse of `str`. A status from a later version is unknown."""
        return next((status for status in cls if str(status) == text), cls.UNKNOWN)


def first_failure(*tests: tuple[Status, Any]) -> Any:
    """The status of the first pair (status, failed) that failed, as a NumPy or JAX integer."""
    numpy = namespace(tests)
    code = numpy.asarray(int(Status.CONVERGED), "int32")
    for status, failed in reversed(tests):
        code = numpy.where(failed, numpy.int32(status), code)
    return code


def is_failure(status: str) -> bool:
    """Whether a measure with this status is known not to have converged."""
    return status not in (str(Status.CONVERGED), str(Status.UNKNOWN))
