"""Counts the work of a solve, to limit it and to show its progress.

Work is counted in multiplications, from the sizes of the arrays, so a limit stops a solve at the
same place on every machine. The routines that take the time call `spend` before they do their work.
"""

import contextlib
import contextvars
import math
from collections.abc import Iterator

from mfgnn.progress import Progress

# An activation takes about as long as this many multiplications.
_ACTIVATION = 32

_active: contextvars.ContextVar["Work | None"] = contextvars.ContextVar("work", default=None)


class OutOfWork(Exception):
    """The next piece of work would pass the limit."""


class Work:
    """The multiplications that a solve has done, and may do."""

    def __init__(self, limit: float = math.inf, bar: Progress | None = None) -> None:
        self.limit, self.done = limit, 0.0
        self._bar, self._stage = bar or Progress("", enabled=False), ""

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Within it, `spend` adds to this count, and raises `OutOfWork` at the limit."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def report(self, stage: str) -> None:
        """Says where the solve stands."""
        self._stage = stage
        self.add(0)

    def add(self, multiplications: float) -> None:
        if self.done + multiplications > self.limit:
            raise OutOfWork
        self.done += multiplications
        share = f"{self.done / self.limit:.0%} of the limit on work"
        self._bar.update(self.done / 1e9, detail=f"{share}, {self._stage}".rstrip(", "))


def spend(multiplications: float) -> None:
    """Counts work that is about to be done, if a solve is counting."""
    if (work := _active.get()) is not None:
        work.add(multiplications)


def evaluation_work(num_activations: int, dimension: int) -> int:
    """The work of this many activations of inner products of this length."""
    return num_activations * (dimension + _ACTIVATION)
