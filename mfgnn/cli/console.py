"""How every command and script uses the standard streams, reports errors and exits."""

import contextlib
import dataclasses
import errno
import io
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from mfgnn.errors import InputError
from mfgnn.progress import notify

if TYPE_CHECKING:
    from mfgnn.report.tables import Table

# The last two are what a shell reports after SIGINT and SIGPIPE.
BAD_INPUT, INTERRUPTED, BROKEN_PIPE = 2, 130, 141


@dataclasses.dataclass(frozen=True, kw_only=True)
class CommonOptions:
    """The flags of every command and script."""

    traceback: bool = False
    """Show the traceback of an error in the input, and of Ctrl-C."""


Options = TypeVar("Options", bound=CommonOptions)


def run_command(parse: Callable[[], Options], execute: Callable[[Options], object]) -> int:
    """Parses the flags, executes them and returns the exit status.

    Bad input gets a one-line message. Any other exception is a bug, and propagates.
    """
    options = None
    with _standard_streams(), warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            options = parse()
            execute(options)
            sys.stdout.flush()
            return 0
        except BrokenPipeError:
            return BROKEN_PIPE
        except (InputError, OSError, KeyboardInterrupt) as error:
            if isinstance(error, OSError) and not _concerns_a_file(error):
                raise
            if options is not None and options.traceback:
                notify(traceback.format_exc().rstrip())
            interrupted = isinstance(error, KeyboardInterrupt)
            notify("Stopped." if interrupted else f"error: {error}")
            return INTERRUPTED if interrupted else BAD_INPUT


def warn_of_unused(**flags: object) -> None:
    """Of these flags, each of which sets the split, the first that is given overrides the rest."""
    given = [f"--{name.replace('_', '-')}" for name, value in flags.items() if value is not None]
    for flag in given[1:]:
        notify(f"warning: {flag} is not used, because {given[0]} sets the split.")


@contextlib.contextmanager
def printed_after_saving(tables: Sequence["Table"], text: str = "") -> Iterator[None]:
    """Prints the results after the block that saves them, so that one failure cannot lose both."""

    def show() -> None:
        for table in tables:
            table.print()
        print(text, end="")

    try:
        yield
    except Exception:
        with contextlib.suppress(OSError):
            show()
        raise
    show()


@contextlib.contextmanager
def _standard_streams() -> Iterator[None]:
    """Makes stdout and stderr UTF-8, and keeps a closed one from failing the program."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        yield
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:
                # Python flushes once more at exit, and would then change the status to 120.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _concerns_a_file(error: OSError) -> bool:
    return error.filename is not None or error.errno in (errno.ENOSPC, errno.EDQUOT)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    notify(f"warning: {message}")
