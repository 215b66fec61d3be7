"""The time to an answer, in turns with the first release. It needs the repository's history."""

import compileall
import functools
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from timing import timed

RELEASE = "5f3eada"
ROOT = Path(__file__).parents[1]
Figures = dict[str, float]


def measure(source: str, quick: bool) -> list[dict[str, Any]]:
    """A row for each figure. MUTAG is looked for beside the data set."""
    beside = Path(source).with_name("MUTAG")
    small = {"source": source if quick else str(beside) if beside.exists() else "MUTAG"}
    rounds, small = 1 if quick else 3, small | {"quick": quick}
    with tempfile.TemporaryDirectory() as folder:
        old, new = packages(Path(folder))
        flags = ["--particles", "16", "--steps", "20"] if quick else []
        job = functools.partial(command, ["run", source, *flags])
        rows = in_turns(
            2 * rounds - 1,
            lambda: job(old, keep_cache=False),
            {
                "mfgnn run, empty cache": lambda: job(new, keep_cache=False),
                "mfgnn run, warm cache": lambda: job(new, keep_cache=True),
            },
        )
        folds = functools.partial(workload, "folds", **small)
        rows += in_turns(rounds, lambda: folds(old), {"folds": lambda: folds(new)})
        for cores, label in ((False, ""), (True, ", use_cpu_cores"))[: 1 if quick else 2]:
            gin = functools.partial(workload, "neuron", cores=cores, **small)
            ours = {
                f"GIN with {name}{label}": functools.partial(gin, new, helpers=helpers)
                for name, helpers in (("jraph", False), ("helpers", True))
            }
            rows += in_turns(rounds, functools.partial(gin, old), ours)
    return rows


def packages(folder: Path) -> tuple[Path, Path]:
    """Folders with the release and with the present package, both compiled as pip would."""
    old, new = folder / "release", folder / "present"
    archive = subprocess.check_output(
        ["git", "archive", "--format=zip", RELEASE, "mfgnn"], cwd=ROOT
    )
    zipfile.ZipFile(io.BytesIO(archive)).extractall(old)
    shutil.copytree(ROOT / "mfgnn", new / "mfgnn")
    compileall.compile_dir(folder, quiet=1)
    return old, new


def in_turns(
    rounds: int, release: Callable[[], Figures], present: dict[str, Callable[[], Figures]]
) -> list[dict[str, Any]]:
    """The median of each figure, and the median and the range of its ratio within a round."""
    results = [(release(), {name: run() for name, run in present.items()}) for _ in range(rounds)]
    rows = []
    for name in present:
        for figure in results[0][0]:
            pairs = [(old[figure], new[name][figure]) for old, new in results]
            old, new = map(statistics.median, zip(*pairs, strict=True))
            row = {"work": name, "figure": figure, "release": old, "present": new}
            if all(second for _, second in pairs):
                ratios = sorted(first / second for first, second in pairs)
                row |= {"ratio": statistics.median(ratios), "least": ratios[0], "most": ratios[-1]}
            rows.append(row)
    return rows


def command(words: list[str], package: Path, *, keep_cache: bool) -> Figures:
    if not keep_cache:
        shutil.rmtree(package / "cache", ignore_errors=True)
    with tempfile.TemporaryDirectory() as out:
        seconds, _ = timed(lambda: python(package, "-m", "mfgnn", *words, "--quiet", "--out", out))
    return {"seconds": seconds}


def workload(name: str, package: Path, **options: Any) -> Figures:
    script = Path(__file__).with_name("workloads.py")
    return json.loads(python(package, script, name, json.dumps(options)))


def python(package: Path, *arguments: Any) -> bytes:
    """The output of a new interpreter that imports mfgnn from this folder."""
    environment = os.environ | {"PYTHONPATH": str(package), "MFGNN_CACHE": str(package / "cache")}
    # This process may have set the second by importing the present package.
    for name in ("JAX_COMPILATION_CACHE_DIR", "XLA_FLAGS"):
        environment.pop(name, None)
    words = [sys.executable, "-P", "-W", "ignore", *arguments]
    return subprocess.check_output(words, env=environment)
