"""Options for XLA, shapes that data of similar sizes share, and the cache of compiled programs."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax.experimental.compilation_cache import compilation_cache

from mfgnn.arrays import backend, is_traced, is_tracing, next_power_of_two
from mfgnn.storage.folders import cache_folder

_MAX_CACHE_BYTES = 2**28
# Matrix products go to cuBLAS, which unlike Triton has nothing to compile.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_UNTHREADED = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
# The flag that mfgnn/__init__.py sets against wrong sums comes too late if JAX has already run.
_CORRECT_SUMS = (
    {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    if jaxlib.__version__ == "0.10.2"
    else {}
)


class Program:
    """`jax.jit` with options for XLA, which JAX allows only at the top level.

    A CPU gets its widest vectors. LLVM's optimisation level 1 compiles a third faster than the
    default, and the programs run as fast. Level 0 suits a program that does little work.

    Autotuning takes a GPU seconds, which only a program that is run many times wins back. So it is
    off, unless ``autotune`` or the user's ``XLA_FLAGS`` ask for it.

    ``fills_cores`` says of the arguments whether they give each core of a CPU a share of the work.
    Loops are then not split among threads again, which would take up to 1.4 times as long.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        level: int = 1,
        autotune: bool = False,
        fills_cores: Callable[..., bool] | None = None,
        **options: Any,
    ) -> None:
        functools.update_wrapper(self, function)
        jit = functools.partial(jax.jit, function, **options)
        on_cpu: dict[str, int | str] = {"xla_cpu_prefer_vector_width": 512, **_CORRECT_SUMS}
        on_cpu["xla_backend_optimization_level"] = level
        self._plain, self._by_backend = jit(), {"cpu": jit(compiler_options=on_cpu)}
        self._fills_cores = fills_cores
        self._unthreaded = jit(compiler_options=on_cpu | _UNTHREADED)
        if not (autotune or "xla_gpu_autotune_level" in os.environ.get("XLA_FLAGS", "")):
            self._by_backend["gpu"] = jit(compiler_options=_UNTUNED)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._jitted(arguments)(*arguments, **keywords)

    def lower(self, *arguments: Any, **keywords: Any) -> jax.stages.Lowered:
        return self._jitted(arguments).lower(*arguments, **keywords)

    def _jitted(self, arguments: tuple) -> Any:
        if self._fills_cores and self._fills_cores(*arguments):
            return self._unthreaded
        return self._by_backend.get(backend(), self._plain)


class NestableProgram(Program):
    """A `Program` that may also be called under a trace. Finding out takes tens of microseconds."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        is_nested = is_traced(arguments, keywords) or is_tracing()
        return (self._plain if is_nested else self._jitted(arguments))(*arguments, **keywords)


def temporary_bytes(function: Callable[..., Any], *shapes: Any) -> int:
    """The memory that the compiler gives a function beside its arguments and results.

    It may be called while another function is traced.
    """
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        usage: Any = Program(function, level=0).lower(*shapes).compile().memory_analysis()
    return usage.temp_size_in_bytes


def padded_size(size: int) -> int:
    """The next of 16, 32, … 128, and from there of eight sizes in each doubling."""
    unit = max(next_power_of_two(size) // 16, 16)
    return size + -size % unit


def use_compilation_cache(folder: str | os.PathLike | None = None) -> str:
    """Keeps compiled programs on disk, so that later processes need not compile them again.

    It turns on JAX's persistent cache for all programs, however small. The folder may be deleted
    at any time, and a damaged entry is replaced. Whoever can write to the folder can run code in
    your process.

    Args:
        folder: By default the one that JAX has been given, as by ``JAX_COMPILATION_CACHE_DIR``, or
            else ``compiled`` in the cache folder of mfgnn. Only that last one is limited in size:
            each call removes the least recently used programs beyond 256 MiB.

    Returns:
        The folder.

    Raises:
        OSError: If it cannot be created.
    """
    path = os.path.expanduser(folder or jax.config.jax_compilation_cache_dir or "")  # type: ignore[attr-defined]
    if not path:
        (own := cache_folder() / "compiled").mkdir(mode=0o700, parents=True, exist_ok=True)
        _prune(own)
        path = str(own)
    elif folder:
        os.makedirs(path, exist_ok=True)
    compilation_cache.set_cache_dir(path)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # JAX otherwise keeps to what it found at its first compilation.
    compilation_cache.reset_cache()
    _replace_damaged_entries()
    return path


@functools.cache
def _replace_damaged_entries() -> None:
    """JAX compiles a program whose entry it cannot read, but never writes over that entry.

    Only its log tells which entry that is. The log shows no more than it did before.
    """
    logger = logging.getLogger("jax._src.compiler")
    own_level = logger.level

    def remove_if_missed(record: logging.LogRecord) -> bool:
        folder = jax.config.values["jax_compilation_cache_dir"]
        if folder and (miss := re.search("CACHE MISS .* with key '(.*)'", record.getMessage())):
            with contextlib.suppress(OSError):
                Path(folder, f"{miss[1]}-cache").unlink()
        return record.levelno >= (own_level or logging.getLogger("jax._src").getEffectiveLevel())

    logger.setLevel(logging.DEBUG)
    logger.addFilter(remove_if_missed)


def _prune(folder: Path) -> None:
    """JAX's own limit would lock and scan the folder for every program that it stores."""
    # Another process may be pruning too.
    with contextlib.suppress(FileNotFoundError):
        entries, total = {path: path.stat() for path in folder.glob("*-cache")}, 0
        for path in sorted(entries, key=lambda path: -entries[path].st_atime):
            if (total := total + entries[path].st_size) > _MAX_CACHE_BYTES:
                path.unlink()
