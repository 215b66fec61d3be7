"""How h interacting particles fluctuate at equilibrium, to first order in h^-½.

Their joint law is ∏π(w_p)·exp(−α·h·R). With C = Cov(Φ) under the Gibbs measure and D = α·∇²R,
their predictions f have the covariance (C⁻¹ + D)⁻¹/h. Independent draws have C/h, which on a model
that learns is larger than all that it has learned. A draw is made by perturbing and solving:

    f − f* = (I + C·D)⁻¹·(ε + C·η),    ε ~ N(0, C/h),    η ~ N(0, D/h).

The bracket is a draw of f − f̂, for the predictions f̂ of the measure that the particles induce. So
that measure is as noisy as if the particles were independent and θ were perturbed by η.

Under two timescales only the hidden weights fluctuate. Split C into C_u = Cov(E[Φ | u]) and
C_b = E Cov(Φ | u). The bracket then has C_u in place of C, and (D⁻¹ + C_b)⁻¹ in place of D.
"""

import functools
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mfgnn.arrays import Tensor
from mfgnn.compilation import NestableProgram
from mfgnn.embedding.base import squeeze_outputs
from mfgnn.embedding.matrices import BlockMatrix, output_matrix
from mfgnn.linalg import blocks
from mfgnn.linalg.covariance import Covariance
from mfgnn.linalg.features import FeatureMatrix, for_outputs
from mfgnn.linalg.response import Product, Response, probe_predictions, varying_directions
from mfgnn.measure.density import Density, MarginalDensity, Points
from mfgnn.measure.problem import Problem
from mfgnn.measure.target import risk_slopes

Draws: TypeAlias = Float[np.ndarray, "draws examples*outputs"]

# D is inverted, so no curvature is taken to be below this share of the largest.
_MIN_CURVATURE = 1e-3
# The rank of the preconditioner. Up to a hundred effective parameters, a solve takes 20 steps.
_SKETCH_RANK = 512
# The residual that a solve may leave, in standard deviations of the noise in one direction.
_RESIDUAL = 0.01


class Fluctuations:
    """Draws of the noise of a cloud at equilibrium, on the host.

    Args:
        problem: The problem.
        density: A marginal one for two timescales, and otherwise a joint one.
        points: Equally weighted points of that density, which stand in for the Gibbs measure.
        predictions: Those of that measure.
        dual_variables: Its θ.
        num_particles: h.
        num_draws: How many draws to make.
        generator: Their source.

    Attributes:
        tilts: η.
        num_solved: The effective number of parameters among output weights that are solved for.
    """

    def __init__(
        self,
        problem: Problem,
        density: Density,
        points: Points,
        predictions: Tensor,
        dual_variables: Tensor,
        num_particles: int,
        num_draws: int,
        generator: np.random.Generator,
    ) -> None:
        self._num_draws, self._generator = num_draws, generator
        self._scale = num_particles**-0.5
        self._is_marginal = isinstance(density, MarginalDensity)
        self._problem, self._density, self._points = problem, density, points
        curvatures, self._means, self._variances = (
            np.asarray(each, float)
            for each in _linearised(problem, density, points, predictions, dual_variables)
        )
        floor = _MIN_CURVATURE * curvatures.max() + 1e-30
        varying = np.asarray(loss_directions(problem), float)

        def power(exponent: float) -> Tensor:
            full = blocks.map_eigenvalues(lambda values: values.clip(floor) ** exponent, curvatures)
            return blocks.compose(varying, full)

        self._curvatures, self._inverse, self._root = power(1), power(-1), power(0.5)
        normal = generator.standard_normal((num_draws, np.size(predictions)))
        # D⁻¹·η under the joint law. It is a perturbation of the labels.
        self._goals = self._scale * blocks.multiply(power(-0.5), normal)
        if self._is_marginal:
            shifts = self._goals + self._scale * self._draw(of_output=True)
            response = self._response(of_output=True)
            self.tilts, self.num_solved = self._gain(response, shifts), response.num_parameters
        else:
            self.tilts = np.asarray(blocks.multiply(self._curvatures, self._goals))
            self.num_solved = 0

    @functools.cached_property
    def tilt_variance(self) -> float:
        """The variance of η·Φ over the points: twice the KL that η moves the measure by."""
        return float(np.mean(np.sum(self.tilts * self._tilt_shifts, axis=1)))

    def residuals(self) -> Draws:
        """f − f̂."""
        return self._scale * self._draw(of_output=False) + self._tilt_shifts

    def errors(self) -> Draws:
        """f − f* under the joint law, in the directions that the loss sees.

        It comes from θ, since as a difference of predictions it would be lost in rounding.
        """
        assert not self._is_marginal
        shifts = self._scale * self._draw(of_output=False) - self._goals
        gain = self._gain(self._response(of_output=False), shifts)
        return np.asarray(self._goals + blocks.multiply(self._inverse, gain))

    @functools.cached_property
    def _tilt_shifts(self) -> Draws:
        """C·η, or C_u·η."""
        return np.asarray(self._covariance(of_output=False)(self.tilts))

    @functools.cached_property
    def _features(self) -> FeatureMatrix:
        density = self._density
        shared = output_matrix(self._problem.embedding, density.params(self._points), density.scale)
        return for_outputs(BlockMatrix([shared]), density.num_copies)

    def _covariance(self, *, of_output: bool) -> Product:
        """Products with C_b, or with C_u. The latter is C for a joint density."""
        means, size = self._means * (not of_output), len(self._means)
        second = self._variances if of_output else means**2
        several = None if means.ndim == 1 else means
        return Covariance(self._features, means / size, second / size, several).apply

    def _draw(self, *, of_output: bool) -> Draws:
        """Gaussian vectors with that covariance."""
        means, normal, size = self._means, self._generator.standard_normal, len(self._means)
        if of_output:
            weights = self._variances**0.5 * normal((self._num_draws, *means.shape))
        else:
            of_points = normal((self._num_draws, size, 1)[: 1 + means.ndim])
            weights = means * (of_points - of_points.mean(axis=1, keepdims=True))
        return np.asarray(self._features.matvec(weights / size**0.5))

    def _response(self, *, of_output: bool) -> Response:
        """For that covariance, preconditioned by the sample covariance of some draws."""
        num_batches = -(-min(_SKETCH_RANK, 2 * self._goals.shape[1]) // self._num_draws)
        sketch = np.vstack([self._draw(of_output=of_output) for _ in range(num_batches)]).T
        covariance = self._covariance(of_output=of_output)
        return Response(covariance, self._curvatures, sketch / sketch.shape[1] ** 0.5)

    def _gain(self, response: Response, shifts: Draws) -> Draws:
        """(D⁻¹ + its covariance)⁻¹·shifts."""
        size = np.linalg.norm(blocks.multiply(self._root, shifts), axis=1).max() / self._scale
        return np.asarray(response.gain(shifts, _RESIDUAL / max(size, 1)))


@NestableProgram
def loss_directions(problem: Problem) -> Tensor:
    """For each example, the projector that drops what the risk ignores, as a softmax's shift."""
    probes = probe_predictions(problem.num_outputs).astype(np.float32)

    def slopes(probe: Tensor) -> jax.Array:
        predictions = squeeze_outputs(jnp.tile(probe, (len(problem.labels), 1)))
        return risk_slopes(problem.loss, predictions, problem.labels, problem.weights)

    return varying_directions(jax.vmap(slopes)(probes))


@functools.partial(NestableProgram, static_argnames="density")
def _linearised(
    problem: Problem, density: Density, points: Points, predictions: Tensor, dual_variables: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """D, and E[a | u] and Var[a | u] at each point."""
    curvatures = blocks.as_blocks(problem.loss.curvature(predictions, problem.labels))
    natural_params = density.natural_params(problem.embedding, dual_variables, points)
    weights = problem.alpha * problem.weights[:, None, None]
    return weights * curvatures, *density.cumulants(natural_params)[1:]
