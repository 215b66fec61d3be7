"""A Flax NNX module as a neuron."""

from collections.abc import Callable
from typing import Any

import jax
import jraph
from flax import nnx

from mfgnn.errors import InputError
from mfgnn.model.neuron import Neuron, Params


def flax_neuron(build: Callable[..., Any], *, bound: float | None = None) -> Neuron:
    """A `Neuron` whose particle is the parameters of one NNX module, as a nested dict.

    Args:
        build: ``build(num_features, rngs=nnx.Rngs(...))`` makes the module; often it is the class.
            The module is called as `Neuron` describes ``apply``, and holds nothing but parameters.
        bound: sup |Φ|, if it is known.
    """
    if isinstance(build, nnx.Module) or not callable(build):
        raise InputError("Pass the module's class, or a function of (num_features, rngs=).")

    def split(key: jax.Array, num_features: int) -> tuple[Any, Any]:
        module = build(num_features, rngs=nnx.Rngs(key))
        definition, params, *others = nnx.split(module, nnx.Param, ...)
        if jax.tree.leaves(others):
            raise InputError(
                "A neuron is a function of its parameters alone, but this module has other state, "
                "such as dropout keys or batch statistics."
            )
        return definition, params

    def init(key: jax.Array, num_features: int) -> Params:
        return nnx.to_pure_dict(split(key, num_features)[1])

    def apply(params: Params, graphs: jraph.GraphsTuple) -> jax.Array:
        # The fresh weights are replaced at once, so the compiler drops them.
        definition, state = split(jax.random.key(0), graphs.nodes.shape[-1])
        nnx.replace_by_pure_dict(state, params)
        return nnx.merge(definition, state)(graphs)

    apply.__name__ = getattr(build, "__name__", "module")
    return Neuron(apply, init, bound)
