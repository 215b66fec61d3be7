"""The ``mfgnn`` command."""

import gc
import sys
from collections.abc import Sequence
from typing import Any

import tyro

from mfgnn import __version__
from mfgnn.arguments import choose
from mfgnn.cli.commands import Gap, Gibbs, Info, Reproduce, Run
from mfgnn.cli.console import run_command
from mfgnn.cli.fit import Fit, Predict

COMMANDS: dict[str, Any] = {
    "fit": Fit,
    "predict": Predict,
    "run": Run,
    "gibbs": Gibbs,
    "gap": Gap,
    "reproduce": Reproduce,
    "info": Info,
}
_FULL_COLLECTION_INTERVAL = 200


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if words == ["--version"]:
        print(f"mfgnn {__version__}")
        return 0
    # Importing JAX and matplotlib sets off several full garbage collections, which free nothing and
    # take about 0.1 s each. The young generations are collected as usual.
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _FULL_COLLECTION_INTERVAL)
    try:
        return run_command(lambda: _parse(*words), _execute)
    finally:
        gc.set_threshold(*thresholds)
        if arguments is None:
            # The process is about to exit, and would collect several times more.
            gc.freeze()


def _execute(command: Any) -> None:
    from mfgnn.arrays import single_threaded_blas

    command.choose_cache()
    with single_threaded_blas():
        command.execute()


def _parse(first: str, *others: str) -> Any:
    return tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="mfgnn",
        description="Graph neural networks in the mean-field regime.",
        args=[first if first.startswith("-") else choose("command", first, COMMANDS), *others],
        config=(tyro.conf.FlagCreatePairsOff,),
    )
