"""Pytree utilities, and control flow that runs in NumPy on the host or in JAX under a trace."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl
from jax.typing import ArrayLike
from jaxtyping import PyTree

from mfgnn.errors import InputError

Tensor: TypeAlias = jax.Array | np.ndarray
"""An array on a device or on the host, for code that runs in both JAX and NumPy."""
Scalar: TypeAlias = float | Tensor
"""A number, which may be traced."""
Class = TypeVar("Class", bound=type)
Tree = TypeVar("Tree")
Item = TypeVar("Item")

# For `blocked_matmul`: the terms of a block, unless the sums of all blocks would be too many.
_BLOCK_LENGTH, _MAX_PARTIAL_SUMS = 256, 2**26
# Each holds a tile of its own.
_MAX_THREADS = 8


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A field that is part of a pytree's structure and not one of its leaves."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
def pytree(cls: Class) -> Class:
    """Makes a class a frozen dataclass that JAX can trace."""
    dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    return jax.tree_util.register_dataclass(cls)


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf belongs to a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_tracing() -> bool:
    """Whether this runs under ``jit``, where even an operation on constants gives a tracer."""
    return is_traced(jax.device_put(0))


def to_host(tree: PyTree[ArrayLike]) -> PyTree[np.ndarray]:
    """The pytree with NumPy arrays as its leaves."""
    return jax.tree.map(np.asarray, tree)


def eagerly(function: Callable[..., jax.Array], *arrays: ArrayLike) -> jax.Array:
    """A little arithmetic in NumPy, which compiles nothing, or in JAX if an argument is traced."""
    if is_traced(arrays):
        return function(*map(jnp.asarray, arrays))
    with np.errstate(all="ignore"):
        return jax.device_put(function(*to_host(arrays)))


def take(tree: Tree, index: ArrayLike | slice | tuple | None) -> Tree:
    """``leaf[index]`` for every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def count_bytes(tree: PyTree) -> int:
    """The size of all leaves, which may be arrays or only their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def evenly_spaced(size: int, limit: int) -> np.ndarray:
    """At most ``limit`` indices, spread over ``range(size)``."""
    return np.linspace(0, size - 1, min(limit, size)).astype(int)


def next_power_of_two(size: int) -> int:
    """The smallest one that is at least ``size``."""
    return 1 << max(size - 1, 0).bit_length()


def namespace(*trees: PyTree) -> ModuleType:
    """``jax.numpy`` if any leaf is a JAX array, else ``numpy``."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def max_norm(values: Tensor) -> Tensor:
    """The largest absolute value."""
    return namespace(values).abs(values).max()


def while_loop(
    condition: Callable[[Tree], ArrayLike], body: Callable[[Tree], Tree], state: Tree
) -> Tree:
    """`jax.lax.while_loop`, or Python's own loop if the state is on the host."""
    if namespace(state) is jnp:
        return jax.lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def only_if(needed: ArrayLike, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """A branch that, unlike `jax.lax.cond`, is skipped under ``vmap`` when no entry needs it."""
    finished = namespace(needed).zeros_like(needed)
    start = needed, otherwise
    return while_loop(lambda carry: carry[0], lambda _: (finished, compute()), start)[1]


def backend() -> str:
    """The platform that computes, which ``jax.default_device`` can change."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def frozen(tree: Tree) -> Tree:
    """The same values without a derivative, in NumPy or JAX."""
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def variation(values: Tensor) -> Tensor:
    """Zero, with the derivatives of these values."""
    return values - frozen(values)


def materialised(values: jax.Array) -> jax.Array:
    """The same floating-point values, which a CPU computes once and stores.

    There XLA repeats cheap operations for every use, across a barrier too, but not a division.
    """
    if backend() != "cpu":
        return values
    return values / jax.lax.optimization_barrier(jnp.ones_like(values))


def matmul_precision() -> str:
    """Full precision, unless the user asked otherwise with ``jax.default_matmul_precision``."""
    return jax.config.jax_default_matmul_precision or "highest"  # type: ignore[attr-defined]


def matmul(left: Any, right: Any) -> Any:
    """``left @ right`` in NumPy, or in JAX at `matmul_precision`."""
    if namespace(left, right) is np:
        return left @ right
    # XLA's CPU products are faster for a vector than for a matrix of one row or column.
    if right.ndim == 2 and right.shape[1] == 1:
        return matmul(left, right[:, 0])[..., None]
    if left.ndim == 2 and right.ndim <= 2 and len(left) == 1:
        return matmul(left[0], right)[None]
    return jnp.matmul(left, right, precision=matmul_precision())


def blocked_matmul(left: Tensor, right: Tensor) -> Tensor:
    """`matmul` with a matrix of very many rows, accurate on every device.

    A GPU may add all terms to one float32 total in turn, and then loses hundreds of times more to
    rounding than a CPU, which adds them in blocks. A stiff covariance needs those digits.
    """
    size, columns = right.shape
    count = min(size // _BLOCK_LENGTH, _MAX_PARTIAL_SUMS * size // max(left.size * columns, 1))
    if count < 2 or namespace(left, right) is np or backend() == "cpu":
        return matmul(left, right)
    count = next_power_of_two(count + 1) // 2
    end = size - size % count
    rows = left[..., :end].reshape(-1, count, end // count).swapaxes(0, 1)
    sums = matmul(rows, right[:end].reshape(count, -1, columns))
    # Without the barrier, XLA would join the blocks into one product again.
    total = jax.lax.optimization_barrier(sums).sum(axis=0).reshape(*left.shape[:-1], columns)
    return total if end == size else total + matmul(left[..., end:], right[end:])


def usable_cores() -> int:
    usable = getattr(os, "sched_getaffinity", None)
    return len(usable(0)) if usable else os.cpu_count() or 1


def map_in_threads(function: Callable[[Item], Tree], items: Iterable[Item]) -> Iterator[Tree]:
    """`map`, for work in NumPy or SciPy that takes one core."""
    # NumPy's handling of overflow is set for each thread.
    guarded = np.errstate(**np.geterr())(function)
    pool = ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS))
    try:
        yield from pool.map(guarded, items)
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    """A block or a decorator. The threads of a BLAS spin while they wait, on cores that XLA needs.

    Beside other work they also wait for one another, which makes a fit six times dearer.
    """
    with _thread_pools().limit(limits=1, user_api="blas"):
        yield


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    # SciPy has a BLAS of its own, and a controller finds only those that are loaded.
    import scipy.linalg  # noqa: F401

    return threadpoolctl.ThreadpoolController()


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """JAX in float64, which a TPU lacks, and evaluated at once even inside a user's ``jit``."""
    with jax.enable_x64(True), jax.default_device(float64_device()), jax.ensure_compile_time_eval():
        yield


def float64_device() -> jax.Device | str | None:
    """This process's CPU in place of a TPU, and otherwise the setting of the default device."""
    if backend() != "tpu":
        return jax.config.jax_default_device  # type: ignore[attr-defined]
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise InputError(
            "A TPU lacks float64, so mfgnn needs the CPU too. Import mfgnn before JAX's first "
            "operation, or set JAX_PLATFORMS=tpu,cpu."
        ) from None
