"""The weights of an ordinary one-hidden-layer network as a cloud."""

import numpy as np
from numpy.typing import ArrayLike

from mfgnn.errors import InputError
from mfgnn.measure.cloud import ParticleCloud
from mfgnn.model.networks import Network


def from_weights(
    model: Network, hidden: ArrayLike, output: ArrayLike, *, divided_by_width: bool
) -> ParticleCloud:
    """The cloud that predicts as Σ_p output_p·pool φ(hidden_p·z) does.

    Args:
        model: The `GCN` or `MPGNN` whose filter, readout and activation the network had.
        hidden: Width × dim, as PyTorch stores a linear layer. Transpose a Flax kernel.
        output: One weight for each hidden unit. The network has no biases.
        divided_by_width: Whether the network divided its output by its width.
    """
    if not isinstance(model, Network):
        raise InputError("For a neuron of your own, stack its parameters into a ParticleCloud.")
    inner, outer = np.asarray(hidden, np.float64), np.asarray(output, np.float64)
    if inner.ndim != 2 or outer.size != len(inner):
        raise InputError(
            f"hidden must have one row for each of the {outer.size} output weights, "
            f"not shape {inner.shape}."
        )
    outer = outer.ravel() * (1 if divided_by_width else outer.size)
    if (bound := model.output_bound) is not None:
        if (largest := np.abs(outer).max()) >= bound:
            raise InputError(
                f"An output weight of {largest:.3g} is beyond the model's bound of {bound:g}. "
                "Use output_bound=None."
            )
        outer = bound * np.arctanh(outer / bound)
    return ParticleCloud(model, np.column_stack([inner, outer]))
