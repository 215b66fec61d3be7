"""Langevin dynamics of the hidden weights, with the output weights at their optimum."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mfgnn.arguments import overridden
from mfgnn.arrays import Tensor, is_traced, is_tracing
from mfgnn.compilation import NestableProgram
from mfgnn.dynamics.integrators import KineticIntegrator, KineticState, StepInfo
from mfgnn.embedding.matrices import count_rows
from mfgnn.errors import InputError
from mfgnn.measure.problem import Problem
from mfgnn.measure.target import Target
from mfgnn.model.networks import Network, join, split
from mfgnn.model.neuron import head_of
from mfgnn.model.priors import Gaussian, Uniform, marginal_prior, prior_score
from mfgnn.model.tasks import evaluate_loss
from mfgnn.model.user_code import is_user_defined
from mfgnn.model.vector_losses import lines_of_predictions
from mfgnn.randomness import normal_like
from mfgnn.solvers.output_layer import OutputLayer, WarmStart, cold_start


class TwoTimescaleState(NamedTuple):
    params: Tensor
    velocity: Tensor
    """That of the hidden weights."""
    solver: WarmStart | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwoTimescale(KineticIntegrator[TwoTimescaleState]):
    """Two-timescale dynamics, whose step does not shrink as α·γ² grows.

    The stiff part of Langevin dynamics is linear in the output weights, so they follow the hidden
    weights at once (variable projection). Write Φ = a(b)·H(u) and Λ(s) = log E_π exp(s·a(b)). Each
    step moves every u_p by `BAOAB`, and then solves for θ:

        du_p = v_p dτ,    dv_p = (∇log π(u_p) + Λ'(s_p)·∇s_p − friction·v_p) dτ + noise

        θ = −(α/n)·ℓ'(f),    f = (1/h)·Σ_p Λ'(s_p)·H(u_p),    s_p = θ·H(u_p)

    The particles get the output weights a(b_p) = Λ'(s_p), so the cloud is a network that predicts
    f. As h grows, it tends to the same Gibbs measure as the other integrators, with b integrated
    out. Its path in time is another, and so is its law at a finite width: the bias is of order
    (effective parameters)/h, whatever α is.

    It needs a `GCN`, an `MPGNN` or a `Neuron` with an ``output_scale``; a `Gaussian` or a `Uniform`
    prior; and a convex loss with a continuous slope. Its ``acceptance`` is the share of the solves
    that reached their accuracy.

    Args:
        friction: As in `BAOAB`.

    Examples:
        >>> data = mf.CorePeriphery().sample(jax.random.key(0), 32)
        >>> model = mf.GCN(bias=True, output_bound=None, output_scale=1000.0)
        >>> problem, key = mf.Problem(data, model, alpha=0.01), jax.random.key(1)
        >>> run = mf.simulate(problem, integrator=mf.TwoTimescale(), key=key, progress=False)
        >>> run.status, run.num_steps < 2000
        ('converged', True)

    References:
        Takakura and Suzuki, Mean-field analysis on two-layer neural networks from a kernel
        perspective, ICML, 2024.

        Wang, Mousavi-Hosseini and Chizat, Mean-field Langevin dynamics for signed measures via a
        bilevel approach, NeurIPS, 2024.
    """

    solves_output_weights = True

    def check(self, problem: Problem) -> None:
        if reason := why_unsupported(problem):
            raise InputError(f"TwoTimescale needs {reason}. Use BAOAB.")

    def init(self, key: jax.Array, params: Tensor) -> TwoTimescaleState:
        return TwoTimescaleState(params, normal_like(key, params))

    def prepare(self, state: TwoTimescaleState, target: Target) -> TwoTimescaleState:
        (width, size), num_outputs = state.params.shape, _num_outputs(target, state.params)
        velocity = state.velocity[:, : size - num_outputs]
        return TwoTimescaleState(state.params, velocity, cold_start(target, width, num_outputs))

    def step(
        self, key: jax.Array, state: TwoTimescaleState, target: Target, step_size: ArrayLike
    ) -> tuple[TwoTimescaleState, StepInfo]:
        params, velocity, solver = state if state.solver else self.prepare(state, target)
        assert solver is not None
        num_outputs = params.shape[1] - velocity.shape[1]
        force = split(_force(target, params, solver.dual_variables), num_outputs)[0]
        walls = None
        if isinstance(target.prior, Uniform):
            walls = marginal_prior(target.prior, slice(-num_outputs)).walls
        moving = KineticState(split(params, num_outputs)[0], velocity)
        hidden, velocity = self._move(key, moving, force, walls, step_size)

        layer = OutputLayer.of(target, hidden, num_outputs)
        optimum, solver, is_solved = layer.track(solver)
        params = join(hidden, layer.output_weights(optimum))
        return TwoTimescaleState(params, velocity, solver), StepInfo(is_solved)

    def effective_force(self, state: TwoTimescaleState, target: Target, params: Tensor) -> Tensor:
        """The force on the hidden weights, where θ answers to their move by its linear response.

        Args:
            state: The state after a step.
            target: The density to sample.
            params: Particles near those of the state.

        Returns:
            The force on each, which is zero on b.
        """
        assert state.solver is not None
        num_outputs = params.shape[1] - state.velocity.shape[1]
        hidden = split(params, num_outputs)[0]
        layer = OutputLayer.of(target, hidden, num_outputs)
        near = layer.linear_response(state.solver)
        force = _force(target, join(hidden, layer.output_weights(near)), near.dual_variables)
        return force.at[:, -num_outputs:].set(0)


def _force(target: Target, params: Tensor, dual_variables: Tensor) -> jax.Array:
    """∇(log π + θ·Φ). In u it is the gradient of log π + Λ(s), since a(b) = Λ'(s)."""
    cotangent = jnp.reshape(dual_variables, (target.embedding.num_examples, -1))
    return prior_score(target.prior, params) + target.embedding.pullback(params, cotangent)


@NestableProgram
def fit_output_weights(target: Target, params: Tensor) -> jax.Array:
    """These particles with the output weights that `TwoTimescale` would give them."""
    num_outputs = _num_outputs(target, params)
    hidden, start = split(params, num_outputs)[0], cold_start(target, len(params), num_outputs)
    layer = OutputLayer.of(target, hidden, num_outputs)
    return join(hidden, layer.output_weights(layer.track(start, exactly=True)[0]))


def _num_outputs(target: Target, params: Tensor) -> int:
    return count_rows(target.embedding, params) // target.embedding.num_examples


def why_unsupported(problem: Problem) -> str:
    """What the scheme needs and the problem lacks, or "" if nothing."""
    head, prior = head_of(problem.model), problem.prior
    if head is None or "output_weight" in overridden(head, Network):
        return (
            "an output weight to solve for, as of a GCN or of a Neuron with an output_scale, and "
            "this neuron has none"
        )
    kind = Gaussian if isinstance(prior, Gaussian) else Uniform
    if not isinstance(prior, kind) or overridden(prior, kind):
        return f"a Gaussian or a Uniform prior to integrate the output weight, not {prior!r}"
    if not is_user_defined(problem.loss) or is_traced(problem) or is_tracing():
        return ""
    # The loss along lines through its predictions, on a grid that is finest near zero.
    labels, size = np.asarray(problem.labels), problem.num_outputs
    reach = 1 if problem.schema.classes else max(float(np.nanmax(np.abs(labels))), 1)
    grid = reach * np.sinh(np.linspace(-4, 4, 1001))
    points, targets, directions = lines_of_predictions(labels, size, grid)
    slopes = evaluate_loss(problem.loss, points.astype(np.float32), targets, "slope")
    along = np.asarray(slopes) if size == 1 else (slopes * directions).sum(axis=-1)
    rises, total = np.diff(along), np.ptp(along, axis=1, keepdims=True)
    if (rises < -1e-4 * total).any():
        return f"a convex loss, and {problem.loss} is not convex"
    # A jump is far larger than the rises on both sides of it.
    beside = np.maximum(rises[:, :-4], rises[:, 4:])
    if (rises[:, 2:-2] > 0.2 * total + 100 * beside).any():
        return f"a loss with a continuous slope, and {problem.loss} has a kink"
    return ""
