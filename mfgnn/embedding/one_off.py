"""Evaluates a network for work that is done once, outside compiled code.

Compiling an embedding takes as long as NumPy needs for tens of millions of activations. So smaller
jobs run on the host, where they also need no compilation for each new shape.
"""

import dataclasses
import functools
import weakref

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arrays import Tensor, backend, is_traced, is_tracing, single_threaded_blas, take
from mfgnn.compilation import Program
from mfgnn.embedding.base import Embedding, squeeze_outputs
from mfgnn.embedding.factors import Factors, feature_tiles
from mfgnn.embedding.matrices import (
    HOST_TILE,
    HostMatrix,
    TiledMatrix,
    capacity,
    count_rows,
    output_rows,
    unit_weight,
)
from mfgnn.embedding.tiles import map_tiles
from mfgnn.linalg.features import FeatureMatrix, StoredMatrix
from mfgnn.model.networks import (
    constant_feature,
    is_built_in,
    join,
    output_weight_on_host,
    split,
)
from mfgnn.model.neuron import Params, count_particles

# In activations: about 0.2 s in NumPy.
_MAX_HOST_WORK = 2**26
# A product with this many features costs about as much as an activation.
_FEATURES_PER_ACTIVATION = 32
_TYPICAL_OUTPUTS = 4096

_ON_HOST: weakref.WeakKeyDictionary[Embedding, Factors] = weakref.WeakKeyDictionary()


def one_off(
    embedding: Embedding, params: Params, num_evaluations: int | None = None
) -> "Embedding | _OnHost | _Compiled":
    """The quickest way to do a job. Unless anything is traced, its results are on the host.

    Only a prediction may come as a JAX array, so that the caller need not wait for it.

    Args:
        embedding: The examples.
        params: The particles, or some like them.
        num_evaluations: How many particles the job evaluates in all; by default these, once.

    Returns:
        An object with the methods ``predict``, ``outputs`` and ``potential``.
    """
    if is_traced(embedding, params) or is_tracing():
        return embedding
    work = (num_evaluations or count_particles(params)) * embedding.cost
    if not ((network := embedding.network) and is_built_in(network)):
        return _Compiled(embedding)
    # On a CPU, SciPy's sparse products are many times as fast as XLA's.
    if network.fingerprint and backend() == "cpu":
        return _OnHost(_host_factors(embedding))
    if work <= _MAX_HOST_WORK:
        products = (factors := _host_factors(embedding)).types.shape[1] / _FEATURES_PER_ACTIVATION
        if work * products <= _MAX_HOST_WORK:
            return _OnHost(factors)
    return _Compiled(embedding)


def host_outputs(embedding: Embedding, params: Params, *, once: bool = False) -> np.ndarray:
    """`Embedding.outputs` for any number of particles, on the host. It may be read-only."""
    # Unless they say otherwise, callers come back with further tiles.
    num_evaluations = None if once else max(count_particles(params), _TYPICAL_OUTPUTS)
    return np.asarray(one_off(embedding, params, num_evaluations).outputs(params))


def pooled_outputs(embedding: Embedding, hidden: Tensor, *, once: bool = False) -> np.ndarray:
    """H(u) as examples × particles in float64, for a model with output weights."""
    assert embedding.head is not None
    outputs = host_outputs(embedding, join(np.asarray(hidden), 1.0), once=once)[:, 0]
    return outputs.astype(float) / unit_weight(embedding.head)


def centred_outputs(embedding: Embedding, params: Params) -> FeatureMatrix:
    """Φ(w_p, X_i) minus its mean over the particles. It is stored unless it is too large."""
    size, rows = count_particles(params), count_rows(embedding, params)
    traced = is_traced(embedding, params) or is_tracing()
    # On the host it takes a quarter of the usual room, since a run may hold its clouds too.
    if size > (capacity(rows, traced=True) if traced else capacity(4 * rows)):
        mean = jnp.ravel(one_off(embedding, params).predict(params))
        return TiledMatrix(embedding, params, mean, 1.0, rows)
    matrix: Tensor
    if traced:
        matrix = map_tiles(functools.partial(output_rows, embedding), params, embedding.tile)
    else:
        matrix = np.require(host_outputs(embedding, params), requirements="W").reshape(-1, size).T
    matrix -= matrix.mean(axis=0)
    return StoredMatrix((matrix,))


def _host_factors(embedding: Embedding) -> Factors:
    if embedding not in _ON_HOST:
        _ON_HOST[embedding] = embedding.host_factors(np.float32)
    return _ON_HOST[embedding]


@dataclasses.dataclass(frozen=True)
class _OnHost:
    """f = (P·φ(Z Uᵀ) + γ·c)·A/h in NumPy."""

    factors: Factors

    @single_threaded_blas()
    def predict(self, params: Params) -> np.ndarray:
        hidden, output = self._weights(params)
        total = HostMatrix(self.factors, hidden, store=False).matvec(output.T).T
        return np.asarray(squeeze_outputs(total / len(hidden)), hidden.dtype)

    def outputs(self, params: Params) -> np.ndarray:
        (hidden, output), factors = self._weights(params), self.factors
        outputs = np.empty((factors.pooling.shape[0], *output.T.shape), hidden.dtype)
        for tile, values in feature_tiles(factors.model, factors.types, hidden, min_size=32):
            pooled = factors.pooling @ values + constant_feature(factors.model)
            np.multiply(pooled[:, None], output[tile].T, out=outputs[..., tile])
        return outputs

    def potential(self, params: Params, cotangent: Tensor) -> np.ndarray:
        hidden, output = self._weights(params)
        sums = HostMatrix(self.factors, hidden, store=False).rmatvec(np.asarray(cotangent).T)
        return np.sum(output * sums.T, axis=1)

    def _weights(self, params: Params) -> tuple[np.ndarray, np.ndarray]:
        params = np.asarray(params)
        params = params.astype(np.promote_types(params.dtype, np.float32), copy=False)
        hidden, raw = split(params, params.shape[1] - self.factors.types.shape[1])
        return hidden, output_weight_on_host(self.factors.model, raw)


@dataclasses.dataclass(frozen=True)
class _Compiled:
    embedding: Embedding

    def predict(self, params: Params) -> jax.Array:
        return _compiled("predict", self.embedding, params)

    def outputs(self, params: Params) -> np.ndarray:
        """For any number of particles. The result may be read-only."""
        size, params = count_particles(params), jax.device_get(params)
        tile = HOST_TILE if self.embedding.network else min(self.embedding.tile, size)
        if size == tile:
            return self._call("outputs", params)
        for start in range(0, size, tile):
            indices = np.minimum(np.arange(start, start + tile), size - 1)
            values = self._call("outputs", take(params, indices))
            if start == 0:
                outputs = np.empty((*values.shape[:2], size), values.dtype)
            outputs[..., start : start + tile] = values[..., : size - start]
        return outputs

    def potential(self, params: Params, cotangent: Tensor) -> np.ndarray:
        return self._call("potential", params, cotangent)

    def _call(self, method: str, *arguments: Params) -> np.ndarray:
        return jax.device_get(_compiled(method, self.embedding, *arguments))


@functools.partial(Program, static_argnums=0)
def _compiled(method: str, embedding: Embedding, *arguments: Params) -> jax.Array:
    return getattr(embedding, method)(*arguments)
