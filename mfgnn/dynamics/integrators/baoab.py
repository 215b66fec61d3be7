"""The BAOAB splitting of kinetic Langevin dynamics."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mfgnn.arguments import positive
from mfgnn.dynamics.integrators.base import Integrator, StepInfo, moved, reflect, standard_normal
from mfgnn.measure.target import Target
from mfgnn.model.neuron import Params


class State(NamedTuple):
    params: Params
    velocity: Params


@dataclasses.dataclass(frozen=True, kw_only=True)
class BAOAB(Integrator):
    """dw = v dτ, dv = F dτ − γv dτ + √(2γ) dB, split as kick, drift, refresh, drift.

    It is of second order, exact on a Gaussian, and its stable step shrinks only as the square
    root of the stiffness. The closing half kick is merged with the next step's opening one.

    Args:
        friction: γ. The default suits a prior of about unit scale; use 1.5/std for another.
    """

    friction: float = 1.5

    order = 2

    def __post_init__(self) -> None:
        object.__setattr__(self, "friction", positive("friction", self.friction))

    def init(self, key: jax.Array, params: Params) -> State:
        return State(params, standard_normal(key, params))

    def step(
        self, key: jax.Array, state: State, target: Target, step_size: ArrayLike
    ) -> tuple[State, StepInfo]:
        def drift(params: Params, velocity: Params) -> tuple[Params, Params]:
            return reflect(moved(params, (step_size / 2, velocity)), velocity, target.walls)

        velocity = moved(state.velocity, (step_size, target.force(state.params)))
        params, velocity = drift(state.params, velocity)
        damping = jnp.expm1(-self.friction * step_size)
        spread = jnp.sqrt(-jnp.expm1(-2 * self.friction * step_size))
        velocity = moved(velocity, (damping, velocity), (spread, standard_normal(key, velocity)))
        return State(*drift(params, velocity)), StepInfo()

    def stable_step(self, stiffness: Any) -> Any:
        return 2 / stiffness**0.5

    def relaxation_time(self, stiffness: float) -> float:
        return max(self.friction / stiffness, 2 / self.friction)

    def temperature(self, state: State) -> jax.Array:
        """The mean squared velocity, which is exactly 1 on a Gaussian at any stable step."""
        leaves = jax.tree.leaves(state.velocity)
        squares = sum(jnp.square(leaf).sum(dtype=jnp.float32) for leaf in leaves)
        return jnp.asarray(squares / sum(leaf.size for leaf in leaves))
