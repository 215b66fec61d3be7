"""The interface of an integrator, and the noise and walls that all of them share."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mfgnn.measure.target import Target
from mfgnn.model.neuron import Params


class StepInfo(NamedTuple):
    """What a step reports: the probability with which its move was accepted."""

    acceptance: ArrayLike = 1.0


class Integrator(abc.ABC):
    """A scheme for dw = F(w) dτ + √2 dB, or for other dynamics with the same stationary law.

    Subclass it as a frozen dataclass to write your own. Its state is any pytree with the attribute
    ``params``. `init` and `step` are pure, so they work under ``jit``, ``vmap`` and ``scan``.

    Attributes:
        order: Stationary averages are off by O(step_size^order).
        force_evaluations: How many forces one step takes.
        target_acceptance: For a Metropolis scheme, the rate at which the automatic step aims.
    """

    order: ClassVar[float] = 1
    force_evaluations: ClassVar[int] = 1
    target_acceptance: ClassVar[float | None] = None

    @abc.abstractmethod
    def init(self, key: jax.Array, params: Params) -> Any:
        """The state of a cloud with these parameters."""

    @abc.abstractmethod
    def step(
        self, key: jax.Array, state: Any, target: Target, step_size: ArrayLike
    ) -> tuple[Any, StepInfo]:
        """The next state. All its randomness comes from ``key``."""

    def stable_step(self, stiffness: Any) -> Any:
        """The step at which the scheme blows up on a Gaussian of variance 1/stiffness."""
        return 2 / stiffness

    def relaxation_time(self, stiffness: float) -> float:
        """About how long the dynamics takes to forget its start on that Gaussian."""
        return 1 / stiffness

    def temperature(self, state: Any) -> ArrayLike:
        """A statistic whose mean at equilibrium is 1, and more if the step heats the cloud."""
        return 1.0


def standard_normal(key: jax.Array, like: Params) -> Params:
    """Independent N(0, 1) noise for every entry of a pytree."""
    leaves, structure = jax.tree.flatten(like)
    keys = jax.random.split(key, len(leaves))
    return jax.tree.map(
        lambda key, leaf: jax.random.normal(key, leaf.shape, leaf.dtype),
        jax.tree.unflatten(structure, list(keys)),
        like,
    )


def moved(start: Params, *terms: tuple[ArrayLike, Params]) -> Params:
    """start + Σ scale·direction, leaf by leaf and in the precision of ``start``."""

    def add(leaf: jax.Array, *directions: jax.Array) -> jax.Array:
        for (scale, _), direction in zip(terms, directions, strict=True):
            leaf = leaf + jnp.asarray(scale, leaf.dtype) * direction
        return leaf

    return jax.tree.map(add, start, *(direction for _, direction in terms))


def reflect(
    params: Params, velocity: Params, walls: tuple[float, float] | None
) -> tuple[Params, Params]:
    """Folds parameters back between the walls, and reverses the velocity at each bounce."""
    if walls is None:
        return params, velocity
    low, high = walls
    width = high - low

    def bounces(values: jax.Array) -> jax.Array:
        return jnp.floor((values - low) / width)

    def fold(values: jax.Array) -> jax.Array:
        unrolled = values - bounces(values) * width
        return jnp.clip(jnp.where(bounces(values) % 2, low + high - unrolled, unrolled), low, high)

    def turn(values: jax.Array, speeds: jax.Array) -> jax.Array:
        return jnp.where(bounces(values) % 2, -speeds, speeds)

    return jax.tree.map(fold, params), jax.tree.map(turn, params, velocity)
