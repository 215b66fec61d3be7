"""R-hat and the effective sample size of anything that was recorded along replicas."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from mfgnn.dynamics import stationarity
from mfgnn.errors import InputError


class Mixing(NamedTuple):
    """How well chains have mixed.

    Attributes:
        r_hat: Split R-hat. Independent exact draws give 1, and over 1.05 the chains disagree.
        effective_sample_size: How many independent draws all the chains together are worth.
        num_draws: How many they hold, which is the effective sample size of exact draws.
    """

    r_hat: Any
    effective_sample_size: Any
    num_draws: int


def mixing(draws: Any) -> Mixing:
    """Split R-hat and the effective sample size across replicas. It also works under ``jit``.

    Variances are summed over the entries of a draw before any ratio is taken, so for predictions
    the result is about their rms error. ``run.r_hat`` and ``run.effective_sample_size`` are these
    figures for a run's own predictions.

    Args:
        draws: An array of replicas × records × any further axes, without the burn-in, such as
            ``run.history.observed[:, run.history.step > run.burn_in]``.
    """
    shape, fewest = np.shape(draws), stationarity.FEWEST_DRAWS
    if len(shape) < 2 or shape[1] < fewest or 0 in shape:
        found = f"shape {shape}" if shape else f"a {type(draws).__name__}"
        raise InputError(
            f"mixing needs an array of replicas × records, with at least {fewest} records, not "
            f"{found}. For a run without replicas, pass draws[None]."
        )
    if not isinstance(draws, jax.Array):
        draws = np.asarray(draws, np.float64)
    r_hat, samples = stationarity.mixing(draws.reshape(*shape[:2], -1))
    return Mixing(r_hat, samples * shape[0], math.prod(shape[:2]))
