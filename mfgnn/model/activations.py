"""The activations of the built-in networks, with the constants that the bounds need."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from mfgnn.arguments import choose, hashable, positive_finite
from mfgnn.arrays import backend, float64, to_host
from mfgnn.errors import InputError
from mfgnn.graphs.scaling import Values

# tanh(x)/x as a ratio of polynomials in x², highest power first, fitted on |x| ≤ _SATURATED.
_NUMERATOR = (1.54896345e-08, 2.20669426e-05, 0.00358164334, 0.134528592, 1.0)
_DENOMINATOR = (8.62371849e-07, 0.000342798419, 0.0262023378, 0.467861891, 1.0)
_SATURATED = 7.9
# atanh(erf x)/x as a polynomial in x², highest power first, fitted on |x| ≤ _ERF_SATURATED.
_ERF = (1.604692e-7, -6.009943e-6, 8.98474e-5, -6.260393e-4, -1.840607e-4, 0.10276536, 1.1283797)
_ERF_SATURATED, _ERF_SLOPE = 4.0, 2 / math.sqrt(math.pi)


@jax.custom_jvp
@jax.jit
def tanh(inputs: jax.Array) -> jax.Array:
    """tanh to 4e-7 in float32. With XLA's, a CPU's force on a wide cloud takes a fifth longer."""
    if inputs.dtype != jnp.float32 or backend() != "cpu":
        return jnp.tanh(inputs)
    inputs = jax.lax.clamp(jnp.float32(-_SATURATED), inputs, jnp.float32(_SATURATED))
    square = inputs * inputs
    return inputs * polynomial(_NUMERATOR, square) / polynomial(_DENOMINATOR, square)


@tanh.defjvp
def _tanh_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    values = tanh(*primals)
    return values, (1 - values * values) * tangents[0]


def polynomial(coefficients: tuple[float, ...], inputs: Values) -> Values:
    total = coefficients[0] * inputs + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * inputs + coefficient
    return total


def _host_tanh(inputs: np.ndarray) -> np.ndarray:
    if inputs.dtype != np.float64:
        return np.tanh(inputs, out=inputs)
    # tanh(x) = 2·sigmoid(2x) − 1, and in float64 NumPy's exp is four times as fast as its tanh.
    return np.subtract(_host_sigmoid(inputs, 2.0), 1, out=inputs)


def _host_sigmoid(inputs: np.ndarray, scale: float = 1.0) -> np.ndarray:
    """scale·sigmoid(scale·x), in place."""
    with np.errstate(over="ignore"):
        np.exp(np.multiply(inputs, -scale, out=inputs), out=inputs)
    return np.divide(scale, np.add(inputs, 1, out=inputs), out=inputs)


def _host_erf(inputs: np.ndarray) -> np.ndarray:
    """To 2e-7 in float32, where SciPy's takes five times as long."""
    if inputs.dtype != np.float32:
        return scipy.special.erf(inputs, out=inputs)
    inputs = inputs.clip(-_ERF_SATURATED, _ERF_SATURATED, out=inputs)
    return np.tanh(inputs * polynomial(_ERF, inputs * inputs), out=inputs)


def _with_host_slopes(
    on_host: Callable[[np.ndarray], np.ndarray], from_value: Callable[[np.ndarray], np.ndarray]
) -> dict[str, Any]:
    """For an activation whose slope is a function of its value."""
    return {"on_host": on_host, "with_slopes": lambda x: (y := on_host(x), from_value(y))}


def _erf_with_slopes(inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    slopes = _ERF_SLOPE * np.exp(-inputs * inputs)
    return _host_erf(inputs), slopes


@dataclasses.dataclass(frozen=True, repr=False)
class Activation:
    """An activation φ of your own, with the constants that the bounds need.

        |φ(x)| ≤ min(bound, |φ(0)| + lipschitz·|x|)

    A network also takes a plain function, of which neither constant is then known.

    Args:
        function: φ. It acts on a JAX array entry by entry, and JAX can differentiate it.
        bound: sup |φ|, if it is finite.
        lipschitz: sup |φ'|, if it is finite.

    Examples:
        >>> model = mf.GCN(activation=mf.Activation(jnp.sin, bound=1.0, lipschitz=1.0))
        >>> model.output_limit(largest_graph=20)
        1.0
    """

    function: Callable[[jax.Array], jax.Array]
    _: dataclasses.KW_ONLY
    bound: float = math.inf
    lipschitz: float = math.inf

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"An Activation takes a function, not {self.function!r}.")
        hashable("activation", self.function)
        for name in ("bound", "lipschitz"):
            if getattr(self, name) != math.inf:
                object.__setattr__(self, name, positive_finite(name, getattr(self, name)))

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"Activation({name}, bound={self.bound:g}, lipschitz={self.lipschitz:g})"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class BuiltInActivation(Activation):
    """One with |φ(x)| ≤ φ(|x|) that is concave for x ≥ 0, and homogeneous if it is unbounded."""

    on_host: Callable[[np.ndarray], np.ndarray]
    """φ in NumPy. It may overwrite its argument."""
    with_slopes: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    """φ and φ' likewise."""


ACTIVATIONS = {
    "tanh": BuiltInActivation(
        tanh, bound=1, lipschitz=1, **_with_host_slopes(_host_tanh, lambda y: 1 - y * y)
    ),
    "erf": BuiltInActivation(
        jax.lax.erf, bound=1, lipschitz=_ERF_SLOPE, on_host=_host_erf, with_slopes=_erf_with_slopes
    ),
    "sigmoid": BuiltInActivation(
        jax.nn.sigmoid,
        bound=1,
        lipschitz=0.25,
        **_with_host_slopes(_host_sigmoid, lambda y: y * (1 - y)),
    ),
    "relu": BuiltInActivation(
        jax.nn.relu, lipschitz=1, **_with_host_slopes(lambda x: x.clip(0, out=x), np.sign)
    ),
    "linear": BuiltInActivation(
        lambda x: x, lipschitz=1, **_with_host_slopes(lambda x: x, np.ones_like)
    ),
}
ODD_ACTIVATIONS = ("tanh", "erf", "linear")


def checked_activation(
    activation: str | Activation | Callable[[jax.Array], jax.Array],
) -> str | Activation:
    """The name of a built-in activation, or a user's own as an `Activation`."""
    if not (isinstance(activation, Activation) or callable(activation)):
        return choose("activation", activation, ACTIVATIONS)
    own = activation if isinstance(activation, Activation) else Activation(activation)
    inputs = jax.ShapeDtypeStruct((2, 3), jnp.float32)
    outputs = jax.eval_shape(own.function, inputs)
    if (getattr(outputs, "shape", None), getattr(outputs, "dtype", None)) != ((2, 3), "float32"):
        raise InputError(
            f"An activation must act entry by entry, but {own} maps a float32 array of shape "
            f"(2, 3) to {outputs}."
        )
    return own


def values_and_slopes(activation: Activation, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """φ and φ' on the host. It may overwrite ``inputs``."""
    if isinstance(activation, BuiltInActivation):
        return activation.with_slopes(inputs)
    with float64():
        return to_host(_compiled_with_slopes(activation.function, inputs))


def with_slopes(
    function: Callable[[jax.Array], jax.Array], inputs: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The values and the derivatives of a function that acts entry by entry."""
    return jax.jvp(function, (inputs,), (jnp.ones_like(inputs),))


_compiled_with_slopes = jax.jit(with_slopes, static_argnums=0)
