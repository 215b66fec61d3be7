"""Training by any optax optimiser, on minibatches of graphs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mfgnn.arguments import count, optional
from mfgnn.arrays import take
from mfgnn.compilation import NestableProgram
from mfgnn.embedding.embed import embed
from mfgnn.errors import InputError
from mfgnn.learners.base import Fit, FitKind, Learner, Trajectory
from mfgnn.measure.cloud import ParticleCloud
from mfgnn.measure.problem import Problem, host_data, with_embedding
from mfgnn.measure.target import Target, minibatch
from mfgnn.model.networks import GCN, Network, join
from mfgnn.model.neuron import Params, count_particles
from mfgnn.model.priors import log_prior

Initializer = Callable[[Problem, jax.Array, int], Params]
_State = tuple[Params, optax.OptState]

_MAX_RECORDS = 100
# One object, because optimisers compare by identity and each new one is a new compilation.
_PAPER_OPTIMIZER = optax.sgd(0.005, momentum=0.9)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, repr=False)
class SGD(Learner):
    """Minimises R(cloud) − Σ_p log π(w_p)/(αh) with an optax optimiser. It adds no noise.

    The gradient is that of an ordinary network whose output is divided by h, so it is of order
    1/h at each particle. For the default prior the second term is a weight decay of 1/(αh). On a
    box prior, every step ends by clipping to the box.

    The result is one network, not a sample of the Gibbs measure. The number of epochs is fixed,
    and ``converged`` says only that the weights stayed finite.

    Args:
        optimizer: Any optax optimiser. Those that ask for them get the minibatch's ``value``,
            ``grad`` and ``value_fn``.
        num_particles: The width h.
        num_epochs: Passes over the graphs whose count is not zero.
        batch_size: Graphs in one step; by default all. The last step of an epoch takes those that
            are left. A graph appears once in an epoch, with a weight in proportion to its count.
        shuffle: Whether each epoch takes the graphs in a new random order, or in that of the data.
        penalty: Whether the objective has the prior's term.
        init: A `ParticleCloud` to start from, or ``init(problem, key, num_particles)``, which
            draws the parameters. By default they come from the prior, or from a `Neuron`'s init.

    Examples:
        >>> import optax
        >>> data = mf.CorePeriphery().sample(jax.random.key(0), 32)
        >>> problem = mf.Problem(data, mf.GCN(), alpha=1000.0)
        >>> learner = mf.SGD(optax.adam(0.05), num_particles=32, num_epochs=100)
        >>> fit = learner.fit(problem, jax.random.key(1))
        >>> bool(problem.risk(fit.measure) < np.log(2))
        True
    """

    optimizer: optax.GradientTransformation
    _: dataclasses.KW_ONLY
    num_particles: int
    num_epochs: int
    batch_size: int | None = None
    shuffle: bool = True
    penalty: bool = True
    init: ParticleCloud | Initializer = Problem.initial_params

    _fit_kind = FitKind.OPTIMISED

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, optax.GradientTransformation | optax.MultiSteps):
            raise InputError(
                f"Expected an optax optimiser, such as optax.adam(0.01), not {self.optimizer!r}."
            )
        vars(self).update(
            num_particles=count("num_particles", self.num_particles),
            num_epochs=count("num_epochs", self.num_epochs, least=0),
            batch_size=optional(count)("batch_size", self.batch_size),
        )
        if isinstance(self.init, ParticleCloud):
            if (self.init.num_replicas, self.init.num_particles) != (None, self.num_particles):
                raise InputError(
                    f"init must be one cloud of {self.num_particles} particles, not {self.init}."
                )
        elif not callable(self.init):
            raise InputError(
                "init must be a ParticleCloud, such as problem.cloud(params), or a function "
                f"init(problem, key, num_particles), not {type(self.init).__name__}."
            )

    @classmethod
    def paper(cls, *, num_particles: int, num_epochs: int = 200) -> Self:
        """The protocol of Aminian et al. (2024): rate 0.005, momentum 0.9, 128 graphs a step.

        The weights start uniform. `GCN`: u in ±√(6/(k + h)) for k features, and b in ±1/√h.
        `MPGNN`: u in ±1/√h, and b in ±1. The paper pairs this with ``output_bound=None`` and
        ``alpha=100``, and trains for 50 epochs on PROTEINS.

        Args:
            num_particles: The width h.
            num_epochs: Passes over the graphs.

        Returns:
            The learner.

        References:
            Aminian et al., Generalization error of graph neural networks in the mean-field
            regime, ICML, 2024.
        """
        return cls(
            _PAPER_OPTIMIZER,
            num_particles=num_particles,
            num_epochs=num_epochs,
            batch_size=128,
            init=_paper_init,
        )

    def tune(self, problem: Problem, key: jax.Array) -> Self:
        return self

    def prepare(self, problem: Problem) -> Problem:
        """Switches a problem to an embedding that evaluates only the graphs of each minibatch.

        `fit` does this itself if it can. Call it before passing a problem into ``jit`` or ``vmap``
        as an argument, or each step there costs as much as the whole data set.

        Args:
            problem: The problem to fit.

        Returns:
            That problem, on that embedding if the steps use minibatches.
        """
        data = host_data(problem)
        if data is None or problem.embedding is not embed(problem.model, data):
            return problem
        if self._batch_size(len(data)) == len(data):
            return problem
        return with_embedding(problem, embed(problem.model, data, minibatches=True))

    def fit(self, problem: Problem, key: jax.Array) -> Fit:
        """Trains one network.

        Args:
            problem: The problem to fit.
            key: The source of the first weights and of the order of the graphs.

        Returns:
            A `Fit` whose measure is a `ParticleCloud`.
        """
        return self._fit(problem, key, 1)[0]

    def fit_with_history(self, problem: Problem, key: jax.Array) -> tuple[Fit, Trajectory]:
        return self._fit(problem, key, _MAX_RECORDS)

    def _fit(self, problem: Problem, key: jax.Array, max_records: int) -> tuple[Fit, Trajectory]:
        init_key, order_key = jax.random.split(key)
        if isinstance(self.init, ParticleCloud):
            problem.check_measure(self.init)
            start = self.init
        else:
            start = problem.cloud(self.init(problem, init_key, self.num_particles))
        recorded, epochs = take(start.params, None), np.zeros(1, int)
        if self.num_epochs:
            stride, target = -(-self.num_epochs // max_records), self.prepare(problem).target
            recorded = _train(self, target, start.params, order_key, stride)
            epochs = np.append(0, np.arange(self.num_epochs, stride - 1, -stride)[::-1])
        params = take(recorded, -1)
        finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params)]
        fit = Fit(problem.cloud(params), jnp.stack(finite).all())
        return fit, Trajectory(epochs, problem.cloud(recorded))

    def __repr__(self) -> str:
        return (
            f"SGD(num_particles={self.num_particles}, num_epochs={self.num_epochs}, "
            f"batch_size={self.batch_size})"
        )

    def tree_flatten(self) -> tuple[tuple[ParticleCloud | None], Hashable]:
        fields = dict(vars(self))
        cloud = None if callable(self.init) else fields.pop("init")
        return (cloud,), tuple(sorted(fields.items()))

    @classmethod
    def tree_unflatten(cls, fields: tuple, children: tuple[ParticleCloud | None]) -> Self:
        learner = object.__new__(cls)
        vars(learner).update({"init": children[0]}, **dict(fields))
        return learner

    def _batch_size(self, num_graphs: int) -> int:
        return min(self.batch_size or num_graphs, num_graphs)


@functools.partial(NestableProgram, autotune=True, static_argnums=4)
def _train(learner: SGD, target: Target, params: Params, key: jax.Array, stride: int) -> Params:
    """The particles at the start, and at intervals of so many epochs that end with the last."""
    optimizer = optax.with_extra_args_support(learner.optimizer)
    num_graphs = len(target.labels)
    size = learner._batch_size(num_graphs)
    present = target.weights > 0
    num_present = present.sum(dtype=jnp.int32)

    def step(batch: Target, state: _State) -> _State:
        params, optimizer_state = state
        objective = functools.partial(_objective, batch, penalty=learner.penalty)
        value, gradient = jax.value_and_grad(objective)(params)
        updates, optimizer_state = optimizer.update(
            gradient, optimizer_state, params, value=value, grad=gradient, value_fn=objective
        )
        params = optax.apply_updates(params, updates)
        if (walls := target.walls) is not None:
            params = jax.tree.map(lambda leaf: jnp.clip(leaf, *walls), params)
        return params, optimizer_state

    def epoch(index: jax.Array, state: _State) -> _State:
        if size == num_graphs:
            return step(target, state)
        ranks = jnp.zeros(num_graphs, jnp.uint32)
        if learner.shuffle:
            ranks = jax.random.bits(jax.random.fold_in(key, index), (num_graphs,), jnp.uint32) >> 1
        order = jnp.argsort(jnp.where(present, ranks, jnp.uint32(2**31)), stable=True)
        order = jnp.pad(order, (0, -num_graphs % size)).reshape(-1, size)

        def step_on_batch(number: jax.Array, state: _State) -> _State:
            filled = jnp.minimum(num_present - number * size, size)
            return step(minibatch(target, order[number], num_present, filled), state)

        return jax.lax.fori_loop(jnp.int32(0), -(-num_present // size), step_on_batch, state)

    def record(state: _State, first: jax.Array) -> tuple[_State, Params]:
        state = jax.lax.fori_loop(0, stride, lambda index, at: epoch(first + index, at), state)
        return state, state[0]

    state, spare = (params, optimizer.init(params)), learner.num_epochs % stride
    state = jax.lax.fori_loop(0, spare, epoch, state) if spare else state
    recorded = jax.lax.scan(record, state, jnp.arange(spare, learner.num_epochs, stride))[1]
    return jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), params, recorded)


def _objective(batch: Target, params: Params, *, penalty: bool) -> jax.Array:
    """What one step descends. The compiler drops the value unless the optimiser uses it."""
    # An embedding may loop, which JAX cannot differentiate, so its own gradient is attached.
    fixed, width = jax.lax.stop_gradient(params), count_particles(params)
    total = optax.tree.vdot(batch.risk_gradient(fixed), optax.tree.sub(params, fixed))
    if penalty:
        total -= log_prior(batch.prior, params) / batch.alpha
    return batch.risk(batch.embedding.predict(fixed)) + total / width


def _paper_init(problem: Problem, key: jax.Array, num_particles: int) -> jax.Array:
    model = problem.model
    if not isinstance(model, Network):
        raise InputError("The paper's protocol is for GCN and MPGNN. For a Neuron, use SGD(...).")
    dimension = model.dimension(problem.schema.num_features)
    hidden, output = num_particles**-0.5, 1.0
    if isinstance(model, GCN):
        hidden, output = math.sqrt(6 / (dimension + num_particles)), num_particles**-0.5
    limits = jnp.asarray(
        join(np.full(dimension, hidden), np.full(problem.num_outputs, output)), "float32"
    )
    return limits * jax.random.uniform(key, (num_particles, len(limits)), jnp.float32, -1, 1)
