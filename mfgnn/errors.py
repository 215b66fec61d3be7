"""The exception for bad input, and warnings that point at the user's code."""

import contextlib
import os
import sys
import warnings


class InputError(ValueError):
    """An argument, a file or a setting is wrong. The message names the cause and what to change.

    The command line prints only its message. Any other exception is a fault of the program, and
    keeps its traceback.
    """


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issues a warning, attributed to the first caller outside the package."""
    # A context manager that decorates a function adds a frame of contextlib's.
    inside = os.path.dirname(__file__) + os.sep, contextlib.__file__
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(inside):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
