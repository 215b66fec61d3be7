"""How much memory this process may use, on the host and on an accelerator."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import jax
import psutil

from mfgnn.arrays import backend
from mfgnn.errors import InputError

# What the compiler and its programs take on the host.
COMPILER_BYTES = 1.4e8
_OWN_GROUPS, _ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def host_limit() -> int:
    """The machine's memory in bytes, or the lower limit that Slurm or a container has set."""
    return min([psutil.virtual_memory().total, *_cgroup_limits()])


def accelerator_limit() -> int | None:
    """The bytes that JAX may use on one accelerator, or None if a CPU computes."""
    if backend() == "cpu":
        return None
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def require_memory(what: str, advice: str, *, host: float, accelerator: float = 0) -> None:
    """Raises an `InputError` if ``what`` needs more bytes than there are."""
    places = {"": (host, host_limit()), " on each accelerator": (accelerator, accelerator_limit())}
    for place, (needed, limit) in places.items():
        if limit is not None and needed > limit:
            raise InputError(
                f"{what} need about {needed / 1e9:,.1f} GB{place}, and there are "
                f"{limit / 1e9:,.1f} GB. {advice}"
            )


def _cgroup_limits() -> Iterator[int]:
    """The limits of this process's control groups and their parents, in versions 1 and 2."""
    for line in _read(_OWN_GROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        # A container sees its own group as the root, whatever the path says.
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            if (limit := _read(_ALL_GROUPS / controllers / folder / name).strip()).isdigit():
                yield int(limit)


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
