"""Clocks, peak memory, and measurements in a fresh process."""

import concurrent.futures
import contextlib
import io
import json
import multiprocessing
import re
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds until the result is ready, and the result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def median_seconds(functions: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Times warm functions in turns, so that a slow spell of the machine hits them all."""
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            turn = [timed(function)[0]]
            while sum(turn) < 0.4:
                turn.append(timed(function)[0])
            samples[name].append(statistics.median(turn))
    return {name: statistics.median(values) for name, values in samples.items()}


def peak_gigabytes() -> float:
    """The most memory that the accelerator, or else this process, has held."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"] / 1e9
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    # Linux's ru_maxrss would include the parent's peak.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function where nothing is compiled yet, no device is fixed and no memory is used."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


class Command(NamedTuple):
    """What one command of mfgnn cost, from start to exit, and its ``summary.json``."""

    seconds: float
    gigabytes: float
    summary: dict[str, Any]


def timed_command(*words: Any, out: str | None = None) -> Command:
    """Runs it in a new process, without a cache. Its files are kept only if ``out`` is given."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*map(str, words), "--quiet", "--no-compilation-cache", "--out", out or folder]
        seconds, gigabytes = timed(lambda: in_new_process(_run_command, arguments))
        summary = json.loads(Path(out or folder, "summary.json").read_text())
    return Command(seconds, gigabytes, summary)


def _run_command(arguments: list[str]) -> float:
    from mfgnn.cli.main import main

    with contextlib.redirect_stdout(io.StringIO()):
        if status := main(arguments):
            raise RuntimeError(f"mfgnn {' '.join(arguments)} ended with the status {status}.")
    return peak_gigabytes()
