"""Options for XLA, shapes that data of similar sizes share, and the cache of compiled programs."""

import functools
from collections.abc import Callable
from typing import Any

import jax


class Program:
    """`jax.jit` with options for XLA's CPU compiler, which JAX allows only at the top level.

    A CPU gets its widest vectors. LLVM's optimisation level 1 compiles a third faster than the
    default, and the kernels run as fast. Level 0 suits a program that does little work.
    """

    def __init__(self, function: Callable[..., Any], *, level: int = 1, **options: Any) -> None:
        functools.update_wrapper(self, function)
        on_cpu = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": level}
        self._on_cpu = jax.jit(function, compiler_options=on_cpu, **options)
        self._on_accelerator = jax.jit(function, **options)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._jitted(*arguments, **keywords)

    def lower(self, *arguments: Any, **keywords: Any) -> jax.stages.Lowered:
        return self._jitted.lower(*arguments, **keywords)

    @property
    def _jitted(self) -> Any:
        return self._on_cpu if jax.default_backend() == "cpu" else self._on_accelerator


def padded_size(size: int) -> int:
    """The next of 16, 32, … 128, and from there of eight sizes in each doubling."""
    unit = max(1 << max(size - 1, 0).bit_length() >> 4, 16)
    return size + -size % unit
