"""Lets one piece of mathematics run in NumPy on the host, and in JAX under a transformation."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

State = TypeVar("State")


def namespace(*trees: Any) -> Any:
    """``jax.numpy`` if any leaf is a JAX array, else ``numpy``."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def while_loop(
    going: Callable[[State], Any], step: Callable[[State], State], state: State
) -> State:
    """`jax.lax.while_loop`, or Python's own loop if the state is on the host."""
    if namespace(state) is jnp:
        return jax.lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state


def only_if(needed: Any, compute: Callable[[], State], otherwise: State) -> State:
    """A branch that, unlike `jax.lax.cond`, is skipped under ``vmap`` when no entry needs it."""
    finished = namespace(needed).zeros_like(needed)
    start = needed, otherwise
    return while_loop(lambda carry: carry[0], lambda _: (finished, compute()), start)[1]


def log_sum_exp(values: Any) -> Any:
    """Along the first axis."""
    numpy, largest = namespace(values), values.max(axis=0)
    return largest + numpy.log(numpy.exp(values - largest).sum(axis=0))


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """JAX in float64, which a TPU lacks, and evaluated at once even inside a user's ``jit``."""
    device = jax.devices("cpu")[0] if jax.default_backend() == "tpu" else None
    with jax.enable_x64(True), jax.default_device(device), jax.ensure_compile_time_eval():
        yield
