"""Empirical measures: one cloud of particles, and clouds pooled over time."""

import functools
import math
import weakref
from typing import Self, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from mfgnn.arguments import count
from mfgnn.arrays import Tensor, is_traced, namespace, take, to_host
from mfgnn.compilation import NestableProgram
from mfgnn.embedding.base import Embedding, squeeze_outputs
from mfgnn.embedding.matrices import output_matrix, unit_weight
from mfgnn.embedding.one_off import centred_outputs, one_off
from mfgnn.errors import InputError
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.schema import Schema
from mfgnn.linalg.covariance import Covariance
from mfgnn.linalg.features import for_outputs
from mfgnn.measure.base import Measure, checked_data, embedding_for, predict_in_parts
from mfgnn.measure.output_weight import OutputWeights
from mfgnn.model.networks import Network, canonical_network, join, raw_output_weight, split
from mfgnn.model.neuron import Model, Params, as_params, head_of, particle_template
from mfgnn.model.priors import Gaussian, Prior, Uniform, marginal_prior
from mfgnn.status import Status

Cloud = TypeVar("Cloud", bound="ParticleCloud")


@jax.tree_util.register_pytree_node_class
class ParticleCloud(Measure):
    """A network of width h, seen as the measure that gives each neuron the mass 1/h.

        f(X) = (1/h) Σ_p Φ(w_p, X)

    A cloud is a pytree whose leaves are those of ``params``. A JAX transformation gives another
    measure, so its result has the ``status`` ``"unknown"``.

    Args:
        model: The neuron.
        params: For `GCN` and `MPGNN`, an array of particles × (dim + outputs) with u first and b
            last; and so for a `Neuron` with an ``output_scale``. For any other, its pytree with a
            leading axis of particles. A further leading axis holds replicas.
        schema: The ``schema`` of the training data; other data is then checked against it.

    Attributes:
        output_prior: None, unless the cloud is from `TwoTimescale`. Each a(b) is then the mean of
            the output weight given u, under this prior of b. `covariance` and `sample` include its
            spread, which predictions do not need.

    Examples:
        >>> data = mf.CorePeriphery().sample(jax.random.key(0), 8)
        >>> params = jax.random.normal(jax.random.key(1), (32, data.num_features + 1))
        >>> cloud = mf.ParticleCloud(mf.GCN(), params)
        >>> cloud.num_particles, cloud.predict(data).shape
        (32, (8,))
    """

    # Set by `with_num_outputs`. Without it or a schema, a particle's length does not tell u from b.
    _num_outputs: int | None = None
    output_prior: Gaussian | Uniform | None = None

    def __init__(self, model: Model, params: Params, *, schema: Schema | None = None) -> None:
        self.model, self.schema = model, schema
        self._params = as_params(model, params)
        template = particle_template(model, schema.num_features if schema else 1)
        if len({jax.tree.structure(template), jax.tree.structure(self.params)}) > 1:
            raise InputError(
                "The parameters do not have the structure that the model's init gives."
            )
        self._rank = jax.tree.leaves(template)[0].ndim
        if len(self._leading) not in (1, 2) or 0 in self._leading:
            raise InputError(
                "A cloud needs at least one particle, along a leading axis (after the replicas, "
                f"if there are any), but its parameters have shape {self._first.shape}."
            )

    @property
    def params(self) -> Params:
        """The particles, along a leading axis that follows that of the replicas."""
        return self._params

    @property
    def num_particles(self) -> int:
        """The width h."""
        return self._leading[-1]

    @property
    def num_replicas(self) -> int | None:
        return self._leading[0] if len(self._leading) == 2 else None

    def predict(self, data: Dataset | Embedding) -> jax.Array:
        return predict_in_parts(self, self._checked(data), self._predict)

    def _predict(self, embedding: Embedding) -> jax.Array:
        # Risk, accuracy and gap each ask for the same predictions, which can take seconds.
        known = vars(self).setdefault("_predictions", weakref.WeakKeyDictionary())
        if embedding in known:
            return known[embedding]
        quickest = one_off(embedding, self.params, math.prod(self._leading))
        if quickest is embedding:
            predictions = _predict(embedding, self.params, self.num_replicas is not None)
        elif self.num_replicas is None:
            predictions = jax.device_put(quickest.predict(self.params))
        else:
            params = to_host(self.params)
            each = [quickest.predict(take(params, index)) for index in range(self.num_replicas)]
            predictions = jax.device_put(np.stack(each))
        if not isinstance(predictions, jax.core.Tracer):
            known[embedding] = predictions
        return predictions

    def covariance(self, data: Dataset | Embedding) -> Covariance:
        self._require_single("covariance")
        embedding, size = embedding_for(self, self._checked(data)), self.num_particles
        if law := output_law(self):
            return _marginal_covariance(
                law, embedding, *split(self.params, num_outputs_of(self) or 1)
            )
        features, dtype = centred_outputs(embedding, self.params), self._first.dtype
        masses = namespace(features).full(size, 1 / size, dtype)
        return Covariance(features, masses, masses)

    def sample(self, key: jax.Array, n: int) -> Params:
        self._require_single("sample")
        chosen = take(self, jax.random.randint(key, (count("n", n),), 0, self.num_particles))
        return drawn_params(chosen, jax.random.fold_in(key, 1))

    def __getitem__(self, replica: int | slice) -> Self:
        """Selects replicas.

        Args:
            replica: The index of one, or a slice.

        Returns:
            The cloud of that replica, or the clouds of the slice.
        """
        if self.num_replicas is None:
            raise InputError("This measure has no replicas to select from.")
        range(self.num_replicas)[replica]  # JAX would clamp an index that is out of range.
        return with_status(take(self, replica), self.status)

    def pooled(self) -> Self:
        """Merges all replicas.

        Returns:
            One cloud with the particles of them all.
        """
        if self.num_replicas is None:
            return self
        merged = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), self)
        return with_status(merged, self.status)

    def __repr__(self) -> str:
        replicas = "" if self.num_replicas is None else f"{self.num_replicas} replicas of "
        model = type(self.model).__name__
        return f"{type(self).__name__}({replicas}{self.num_particles} {model} particles)"

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_predictions"}

    def tree_flatten(self) -> tuple[tuple[Params], tuple]:
        structure = self.model, self.schema, self._rank, self._num_outputs, self.output_prior
        return (self.params,), structure

    @classmethod
    def tree_unflatten(cls, structure: tuple, children: tuple[Params]) -> Self:
        cloud = object.__new__(cls)
        cloud.model, cloud.schema, cloud._rank, cloud._num_outputs, cloud.output_prior = structure
        (cloud._params,) = children
        return cloud

    @property
    def _first(self) -> jax.Array:
        return jax.tree.leaves(self.params)[0]

    @property
    def _leading(self) -> tuple[int, ...]:
        return self._first.shape[: max(self._first.ndim - self._rank, 0)]

    def _require_single(self, action: str) -> None:
        if self.num_replicas is not None:
            raise InputError(f"{action} needs one measure: select measure[r] or use .pooled().")

    def _checked(self, data: Dataset | Embedding) -> Dataset | Embedding:
        if isinstance(data, Dataset):
            data = checked_data(self, data)
            self._check_shapes(data.num_features, *self._possible_outputs(data.schema.num_outputs))
        return data

    def check_features(self, num_features: int, *, num_outputs: int | None = None) -> None:
        """Checks that the particles have the shape that some graphs need.

        Args:
            num_features: The number of feature columns of the graphs.
            num_outputs: The number of outputs; by default the cloud's own if it is known, or one.

        Raises:
            ValueError: If they do not.
        """
        if num_outputs:
            self._check_shapes(num_features, num_outputs)
        self._check_shapes(num_features, *self._possible_outputs(num_outputs or 1))

    def _possible_outputs(self, if_unknown: int) -> tuple[int, ...]:
        if self._num_outputs:
            return (self._num_outputs,)
        return self.schema.num_outputs if self.schema else if_unknown, 1

    def _check_shapes(self, num_features: int, *numbers_of_outputs: int) -> None:
        templates = (particle_template(self.model, num_features, n) for n in numbers_of_outputs)
        needed = [[leaf.shape for leaf in jax.tree.leaves(each)] for each in templates]
        given = [leaf.shape[len(self._leading) :] for leaf in jax.tree.leaves(self.params)]
        if given not in needed:
            outputs = f" and {numbers_of_outputs[0]} outputs" if numbers_of_outputs[0] > 1 else ""
            raise InputError(
                f"Graphs with {num_features} feature columns{outputs} need particles of shape "
                f"{', '.join(map(str, needed[0]))}, but these have {', '.join(map(str, given))}."
            )


@jax.tree_util.register_pytree_node_class
class TimeAverage(ParticleCloud):
    """The particles of many moments of a run, pooled in order of time.

    It is an ensemble: its predictions are far less noisy than those of any network of width h.

    Args:
        model: The neuron.
        params: The pooled particles, as for `ParticleCloud`.
        schema: The ``schema`` of the training data.
    """


def from_weights(
    model: Network, hidden: ArrayLike, output: ArrayLike, *, divided_by_width: bool
) -> ParticleCloud:
    """Converts the weights of an ordinary network with one hidden layer to a cloud.

    Args:
        model: The `GCN` or `MPGNN` whose filter, readout and activation the network had.
        hidden: Width × dim, as PyTorch stores a linear layer. Transpose a Flax kernel.
        output: One weight for each hidden unit, or outputs × width for several. The network has no
            biases.
        divided_by_width: Whether the network divided its output by its width.

    Returns:
        The cloud that predicts as Σ_p output_p·pool φ(hidden_p·z) does.
    """
    if not isinstance(model, Network):
        raise InputError("For a neuron of your own, stack its parameters into a ParticleCloud.")
    hidden, output = np.asarray(hidden, np.float64), np.asarray(output, np.float64)
    raw = output.T if output.ndim == 2 and output.size != len(hidden) else output.reshape(-1, 1)
    if hidden.ndim != 2 or len(raw) != len(hidden):
        raise InputError(
            f"hidden must have one row for each of the {len(raw)} output weights, "
            f"not shape {hidden.shape}."
        )
    raw = raw * (1 if divided_by_width else len(raw))
    if (bound := model.output_bound) is not None and (largest := np.abs(raw).max()) >= bound:
        raise InputError(
            f"An output weight of {largest:.3g} is beyond the model's bound of {bound:g}. "
            "Use output_bound=None."
        )
    cloud = ParticleCloud(model, join(hidden, raw_output_weight(model, raw)))
    return with_num_outputs(cloud, raw.shape[1])


def with_num_outputs(cloud: Cloud, num_outputs: int | None) -> Cloud:
    """Records the number of outputs in a new cloud that has no schema."""
    cloud._num_outputs = num_outputs
    return cloud


def num_outputs_of(cloud: ParticleCloud) -> int | None:
    """The number of outputs, if the cloud knows it."""
    return cloud.schema.num_outputs if cloud.schema else cloud._num_outputs


def with_output_prior(cloud: Cloud, prior: Prior | None) -> Cloud:
    """Records on a new cloud that its output weights are means, under this prior of a particle."""
    if isinstance(prior, Gaussian | Uniform):
        cloud.output_prior = marginal_prior(prior, slice(-(num_outputs_of(cloud) or 1), None))
    return cloud


def output_law(cloud: ParticleCloud) -> OutputWeights | None:
    """The law of b given u, if the cloud holds only its mean."""
    if cloud.output_prior is None or (head := head_of(cloud.model)) is None:
        return None
    return OutputWeights(canonical_network(head), cloud.output_prior)


def drawn_params(cloud: ParticleCloud, key: jax.Array) -> Params:
    """The particles as samples of the measure: with b drawn given u, if they hold only its mean."""
    if (law := output_law(cloud)) is None:
        return cloud.params
    hidden, raw = split(cloud.params, num_outputs_of(cloud) or 1)

    def draw(raw: Tensor, seed: Tensor) -> np.ndarray:
        natural = law.natural_params(np.asarray(raw, float).reshape(-1, raw.shape[-1]))
        drawn = law.sample(natural, np.random.default_rng(np.asarray(seed)))
        return drawn.reshape(raw.shape).astype(raw.dtype)

    # The exact sampler is by rejection, on the host.
    seed, shape = jax.random.bits(key, (2,)), jax.ShapeDtypeStruct(raw.shape, raw.dtype)
    if not is_traced(raw, seed):
        return join(hidden, draw(raw, seed))
    return join(hidden, jax.pure_callback(draw, shape, raw, seed, vmap_method="sequential"))


def _marginal_covariance(
    law: OutputWeights, embedding: Embedding, hidden: Tensor, raw: Tensor
) -> Covariance:
    """That of Φ = a·H(u), where a has the mean a(raw) and the variance of the law."""
    shared = output_matrix(embedding, join(hidden, 1.0), 1 / unit_weight(law.model))
    raw = raw if is_traced(raw) else np.asarray(raw)
    _, means, variances = law.cumulants(law.natural_params(raw))
    first, second = (squeeze_outputs(x) / len(raw) for x in (means, variances + means**2))
    moments = jax.device_put((first, second, means if raw.shape[1] > 1 else None))
    return Covariance(for_outputs(shared, raw.shape[1]), *moments)


def with_status(cloud: Cloud, status: Status | str) -> Cloud:
    """Records on a new cloud how the computation that gave it ended."""
    cloud.status = str(status)
    return cloud


@functools.partial(NestableProgram, static_argnames="replicated")
def _predict(embedding: Embedding, params: Params, replicated: bool) -> jax.Array:
    return jax.lax.map(embedding.predict, params) if replicated else embedding.predict(params)
