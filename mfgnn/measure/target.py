"""The joint law of h particles, as an integrator sees it."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mfgnn.arrays import Tensor, pytree, static
from mfgnn.embedding.base import (
    Embedding,
    Masses,
    Potential,
    equal_masses,
    expand_outputs,
    squeeze_outputs,
)
from mfgnn.linalg import blocks
from mfgnn.model.losses import Loss
from mfgnn.model.neuron import Params, count_particles
from mfgnn.model.priors import Prior, Walls, log_prior, prior_score


@pytree
class Target:
    """The joint density of h particles, which Langevin dynamics leaves invariant.

        p(w_1, …, w_h) ∝ ∏ π(w_p)·exp(−α·h·R(cloud))

    It is a pytree, and every method is pure. Get one from ``problem.target``.

    Attributes:
        embedding: The model on the training graphs.
        labels: y for each graph.
        weights: Each graph's share of the sample.
        alpha: The inverse temperature α.
        prior: π.
        loss: ℓ.
    """

    embedding: Embedding
    labels: Float[Array, " examples"]
    weights: Float[Array, " examples"]
    alpha: ArrayLike
    prior: Prior = static()
    loss: Loss = static()

    @property
    def walls(self) -> Walls | None:
        """The interval that holds every parameter, or None."""
        return self.prior.walls

    def risk(self, predictions: Float[Array, "... examples"]) -> Float[Array, "..."]:
        """The empirical risk R = Σ_i weight_i·ℓ(f_i, y_i).

        Args:
            predictions: f for each graph, after any leading axes.

        Returns:
            R, with the leading axes.
        """
        return jnp.sum(self.weights * self.loss(predictions, self.labels), axis=-1)

    def potential(self, params: Params, masses: Masses | None = None) -> Potential:
        """The functional derivative δR/δm at each particle, for m the cloud itself.

        At equilibrium a particle has the density π·exp(−α·potential), up to a factor.

        Args:
            params: The particles.
            masses: Their shares of m, which add up to 1. By default they are equal.

        Returns:
            One number for each particle.
        """
        sums = self.embedding.weighted_sum(
            params, equal_masses(params) if masses is None else masses
        )
        slopes = risk_slopes(self.loss, squeeze_outputs(sums), self.labels, self.weights)
        return self.embedding.potential(params, slopes)

    def risk_gradient(self, params: Params, masses: Masses | None = None) -> Params:
        """The gradient of the `potential` at each particle.

        Args:
            params: The particles.
            masses: As for `potential`.

        Returns:
            h·∇R if the masses are equal, in the structure of ``params``.
        """

        def slope(predictions: jax.Array, labels: jax.Array, weights: jax.Array) -> jax.Array:
            return risk_slopes(self.loss, squeeze_outputs(predictions), labels, weights)

        masses = equal_masses(params) if masses is None else masses
        return self.embedding.gradient(params, masses, slope, self.labels, self.weights)

    def force(self, params: Params, masses: Masses | None = None) -> Params:
        """The gradient of `log_density`, F(w_p) = ∇log π(w_p) − α·h·∇R.

        Args:
            params: The particles.
            masses: As for `potential`.

        Returns:
            The force on each, in the structure of ``params``.
        """
        return jax.tree.map(
            lambda score, gradient: (score - self.alpha * gradient).astype(score.dtype),
            prior_score(self.prior, params),
            self.risk_gradient(params, masses),
        )

    def log_density(self, params: Params) -> Float[Array, ""]:
        """The log density of the whole cloud.

        Args:
            params: The particles.

        Returns:
            Σ log π(w_p) − α·h·R, which is log p up to a constant.
        """
        risk = self.risk(self.embedding.predict(params))
        return log_prior(self.prior, params) - self.alpha * count_particles(params) * risk

    def log_ratio(self, params: Params, other: Params) -> Float[Array, ""]:
        """The difference of two log densities, for a Metropolis test.

        It subtracts term by term, since the totals are too large to subtract in float32.

        Args:
            params: The proposed particles.
            other: The current ones.

        Returns:
            ``log_density(params) - log_density(other)``.
        """
        prior = self.prior.log_density
        priors = jax.tree.map(lambda new, old: prior(new) - prior(old), params, other)
        new, old = (self.loss(self.embedding.predict(at), self.labels) for at in (params, other))
        risk = jnp.sum(self.weights * (new - old))
        return optax.tree.sum(priors) - self.alpha * count_particles(params) * risk

    def __repr__(self) -> str:
        return f"Target({self.embedding.num_examples} graphs, alpha={self.alpha})"


@pytree
class _Shifted(Target):
    """A target whose force takes the slopes of the loss at f − shift, plus an offset."""

    shifts: Float[Array, "examples outputs"]
    offsets: Float[Array, "examples outputs"]

    def risk_gradient(self, params: Params, masses: Masses | None = None) -> Params:
        def slope(
            predictions: jax.Array, shifts: jax.Array, offsets: jax.Array, *rows: jax.Array
        ) -> jax.Array:
            return risk_slopes(self.loss, squeeze_outputs(predictions - shifts), *rows) + offsets

        rows = self.shifts, self.offsets, self.labels, self.weights
        masses = equal_masses(params) if masses is None else masses
        return self.embedding.gradient(params, masses, slope, *rows)


def unsaturated(target: Target, params: Params) -> Target:
    """A target with the same force on this cloud, whose stiffness is the one that lies ahead.

    A cloud that predicts far off is where a loss such as the logistic one is flat, and will soon
    cross to where it is not. That shows in slopes whose mean square exceeds the mean curvature,
    which it equals for calibrated predictions. The curvature is then taken at f = 0.
    """
    loss, labels, weights = target.loss, target.labels, target.weights
    predictions = target.embedding.predict(params)
    present, at_zero = (
        jnp.sum(weights * blocks.traces(blocks.as_blocks(loss.curvature(at, labels))))
        for at in (predictions, 0 * predictions)
    )
    squares = jnp.sum(weights[:, None] * expand_outputs(loss.slope(predictions, labels)) ** 2)
    shifts = jnp.where((squares > 2 * present) & (at_zero > present), predictions, 0)
    own, shifted = (
        risk_slopes(loss, at, labels, weights) for at in (predictions, predictions - shifts)
    )
    return _Shifted(**vars(target), shifts=expand_outputs(shifts), offsets=own - shifted)


def risk_slopes(
    loss: Loss, predictions: Tensor, labels: Tensor, weights: Tensor
) -> Float[Array, "examples outputs"]:
    """∂R/∂f = weight·∂ℓ/∂f with its axis of outputs: the cotangent that gives δR/δm."""
    return weights[:, None] * expand_outputs(loss.slope(predictions, labels))


def minibatch(
    target: Target, examples: jax.Array, total: int | Tensor, count: int | Tensor | None = None
) -> Target:
    """The target on a uniform sample of its examples, weighted so that its risk is unbiased.

    Args:
        target: The target on all examples.
        examples: Distinct indices.
        total: The number of examples that they were drawn from.
        count: How many of them are used, if the last ones only fill a fixed shape.
    """
    size = len(examples) if count is None else count
    weights = jnp.where(jnp.arange(len(examples)) < size, target.weights[examples], 0)
    return dataclasses.replace(
        target,
        embedding=target.embedding.select(examples, count),
        labels=target.labels[examples],
        weights=weights * jnp.asarray(total / size, weights.dtype),
    )
