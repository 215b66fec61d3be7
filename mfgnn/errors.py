"""The exception for bad input."""


class InputError(ValueError):
    """An argument, a file or a setting is wrong. The message names the cause and what to change.

    The command line prints only its message. Any other exception is a fault of the program, and
    keeps its traceback.
    """
