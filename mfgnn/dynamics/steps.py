"""The compiled parts of a run: its first state, a chunk of steps, and the checks between chunks.

Functions named for replicas take an integrator's state with a leading axis of replicas. Noise
depends only on the key, the replica and the absolute step, so neither the length of a chunk nor the
number of devices changes a run. Keys come from the host as data, which saves compiling their hash.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike
from jaxtyping import PyTree

from mfgnn.arrays import Tensor, Tree, take
from mfgnn.compilation import Program
from mfgnn.dynamics.forces import Forces
from mfgnn.dynamics.integrators import Integrator, IntegratorState
from mfgnn.dynamics.step_size import measure_stiffness, measure_wall_force
from mfgnn.embedding.devices import SPLIT, WHOLE, fills_cores, gather, map_particles
from mfgnn.embedding.tiles import map_tiles, pad_particles, particles_per_tile
from mfgnn.measure.target import unsaturated
from mfgnn.model.neuron import Initialiser, Params, count_particles
from mfgnn.model.priors import Gaussian, like, reflect
from mfgnn.model.user_code import is_user_defined
from mfgnn.randomness import as_key, fold_in, is_threefry, normal_on_host

# NumPy draws this many normal numbers in about 20 ms. A call costs about as much as 2¹³ of them.
_MAX_HOST_DRAWS, _HOST_CALL_COST = 2**18, 2**13


class Schedule(NamedTuple):
    """The steps of one chunk. Inactive ones pad a short chunk to the compiled length."""

    keys: Tensor
    """From `step_keys`."""
    active: Tensor
    alphas: Tensor


class Chunk(NamedTuple):
    """The state after a chunk of steps, and what was measured on it."""

    state: IntegratorState
    midpoint: Params
    """Between the last two clouds. An oscillating run is stiffest there, not at either end."""
    acceptance: jax.Array
    """For each step."""
    risk: jax.Array
    predictions: jax.Array
    """On the recorded examples."""
    temperature: jax.Array


def step_keys(key_data: Tensor, steps: Tensor) -> Tensor:
    """The key data of each step's noise and minibatch: … × steps × 2 × 2."""
    return fold_in(fold_in(key_data[..., None, :], steps)[..., None, :], np.arange(2))


def init_state(
    initialiser: Initialiser, integrator: Integrator, keys: Tensor, params: Params, width: int
) -> IntegratorState:
    """The state of one replica, at these parameters or, if they are None, at random ones.

    ``keys`` is the key data for the particles, and for the rest of the state.
    """
    if params is None:
        params = initialiser(as_key(keys[0]), width)
        params = reflect(params, params, initialiser.prior.walls)[0]
    return integrator.init(as_key(keys[1]), params)


def take_steps(
    integrator: Integrator,
    forces: Forces,
    state: IntegratorState,
    schedule: Schedule,
    step_size: ArrayLike,
    recorded: ArrayLike,
) -> Chunk:
    """One chunk of one replica."""
    num_particles = count_particles(state.params)

    def step(carry: tuple, entry: Schedule) -> tuple[tuple, jax.Array]:
        state, _ = carry
        noise_key, batch_key = map(as_key, entry.keys)
        new, info = integrator.step(noise_key, state, forces.at(batch_key, entry.alphas), step_size)
        carry = optax.tree.where(entry.active, (new, state.params), carry)
        acceptance = jnp.asarray(getattr(info, "acceptance", 1.0), jnp.float32)
        return _shard_particles(carry, num_particles, forces.mesh), acceptance

    carry = _shard_particles((state, state.params), num_particles, forces.mesh)
    (state, previous), acceptance = jax.lax.scan(step, carry, schedule)
    monitored = forces.monitored()
    predictions = monitored.embedding.predict(state.params)
    return Chunk(
        state=state,
        midpoint=jax.tree.map(lambda new, old: (new + old) / 2, state.params, previous),
        acceptance=acceptance,
        risk=monitored.risk(predictions),
        predictions=predictions.at[recorded].get(mode="promise_in_bounds").ravel(),
        temperature=jnp.asarray(integrator.temperature(state)),
    )


def init_replicas(
    initialiser: Initialiser, integrator: Integrator, keys: Tensor, params: Params, width: int
) -> IntegratorState:
    """`init_state` of every replica.

    NumPy draws a small Gaussian start. Compiling that adds a tenth to a first ``mfgnn run``.
    """
    prior, shape = initialiser.prior, (width, initialiser.size)
    is_plain = initialiser.init is None and is_threefry(as_key(keys[0, 0]))
    is_small = len(keys) * max(math.prod(shape), _HOST_CALL_COST) <= _MAX_HOST_DRAWS
    if is_user_defined(integrator) or not (type(prior) is Gaussian and is_plain and is_small):
        return _init_on_device(initialiser, integrator, keys, params, width)
    if params is None:
        draws = np.stack([normal_on_host(own[0], shape) for own in keys])
        params = like(prior.std, draws) * draws
    states = [integrator.init(as_key(own[1]), params[index]) for index, own in enumerate(keys)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *states)


@functools.partial(Program, level=0, static_argnums=(0, 1, 4))
def _init_on_device(
    initialiser: Initialiser, integrator: Integrator, keys: Tensor, params: Params, width: int
) -> IntegratorState:
    init = functools.partial(init_state, initialiser, integrator, width=width)
    return jax.vmap(init)(keys, params)


_replica_program = functools.partial(
    Program,
    static_argnames="integrator",
    fills_cores=lambda _, forces, *__: fills_cores(forces.mesh),
)


@functools.partial(_replica_program, autotune=True)
def advance_replicas(
    integrator: Integrator,
    forces: Forces,
    state: IntegratorState,
    schedule: Schedule,
    step_size: ArrayLike,
    recorded: ArrayLike,
) -> Chunk:
    """`take_steps` of every replica. Only the keys of the schedule have an axis of replicas."""

    def advance(forces: Forces, keys: Tensor, state: IntegratorState, *shared: Tensor) -> Chunk:
        active, alphas, *rest = shared
        return take_steps(integrator, forces, state, Schedule(keys, active, alphas), *rest)

    shared = schedule.active, schedule.alphas, step_size, recorded
    return _map_replicas(advance, forces, (schedule.keys, state), state.params, *shared)


def inspect_cloud(
    integrator: Integrator,
    forces: Forces,
    keys: Tensor,
    state: IntegratorState,
    params: Params,
    alpha: ArrayLike,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """What limits the step: the stiffness, the wall force, and the variance of a minibatch's force.

    They are measured at ``params``, which lie near the state's. ``keys`` is the data of three keys:
    for the Lanczos iteration, and for two minibatches.
    """
    start_key, *batch_keys = map(as_key, keys)
    first, second = (forces.at(key, alpha) for key in batch_keys)
    params = _shard_particles(params, count_particles(params), forces.mesh)
    force = functools.partial(integrator.effective_force, state, unsaturated(first, params))
    stiffness = measure_stiffness(start_key, force, first.prior, params)
    wall_force = measure_wall_force(force, first.prior, params)
    if forces.batch_size is None:
        return stiffness, wall_force, jnp.zeros(())
    difference = optax.tree.sub(first.force(params), second.force(params))
    variance = optax.tree.norm(difference, squared=True) / (2 * optax.tree.size(params))
    return stiffness, wall_force, variance


@_replica_program
def inspect_replicas(
    integrator: Integrator,
    forces: Forces,
    keys: Tensor,
    state: IntegratorState,
    params: Params,
    alpha: ArrayLike,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`inspect_cloud` of every replica."""
    inspect = functools.partial(inspect_cloud, integrator)
    return _map_replicas(inspect, forces, (keys, state, params), params, alpha)


def _map_replicas(
    function: Callable[..., Tree],
    forces: Forces,
    entries: tuple,
    params: Params,
    *arguments: PyTree,
) -> Tree:
    """``function(forces, *entry, *arguments)`` for each replica's entry of ``entries``.

    The mesh shards either the replicas, or the particles of one replica at a time.
    """
    mesh = forces.mesh
    num_replicas, num_particles = jax.tree.leaves(params)[0].shape[:2]
    # Replicas exchange nothing, so they are sharded if that leaves no device mostly idle.
    by_replica = mesh is not None and 4 * (-num_replicas % mesh.size) <= num_replicas
    if by_replica:
        forces = dataclasses.replace(forces, mesh=None)
    # Small clouds are vmapped together until they fill a tile.
    batch = particles_per_tile(num_particles * forces.target.embedding.peak_size, minimum=1)

    def map_local(shared: tuple, entries: tuple) -> Tree:
        forces, arguments = shared

        def apply(entry: tuple) -> Tree:
            return function(forces, *entry, *arguments)

        if count_particles(entries) == 1:
            return take(apply(take(entries, 0)), None)
        if forces.mesh is not None or batch == 1:
            return jax.lax.map(apply, entries)
        return map_tiles(jax.vmap(apply), entries, batch)

    shared = forces, arguments
    if mesh is None or not by_replica:
        return gather(map_local(shared, entries), mesh)
    padded = pad_particles(entries, num_replicas + -num_replicas % mesh.size)
    results = map_particles(map_local, shared, padded, mesh)
    return gather(jax.tree.map(lambda leaf: leaf[:num_replicas], results), mesh)


def _shard_particles(state: Tree, num_particles: int, mesh: Mesh | None) -> Tree:
    """Gives each device its share of every array that has a particle axis."""
    if mesh is None:
        return state

    def constrain(leaf: jax.Array) -> jax.Array:
        layout = SPLIT if leaf.shape[:1] == (num_particles,) else WHOLE
        return jax.lax.with_sharding_constraint(leaf, NamedSharding(mesh, layout))

    return jax.tree.map(constrain, state)
