"""Checks an accelerator against the CPU, and measures it. It writes a table for the manual."""

import dataclasses
import os
import sys
from pathlib import Path

import run
import tyro

from mfgnn.cli.console import run_command


@dataclasses.dataclass(frozen=True)
class Options(run.Options):
    only: tuple[run.Section, ...] = ("agreement", "force", "autotuning", "job")
    """The sections to measure. Those that --out already holds are kept."""
    out: Path = Path("results/accelerator")
    """The folder for results.json, results.md and the figure."""


if __name__ == "__main__":
    # JAX would take most of the card at once, and leave PyTorch too little.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    sys.exit(run_command(lambda: tyro.cli(Options, description=__doc__), run.main))
