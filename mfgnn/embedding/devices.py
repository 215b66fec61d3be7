"""Meshes of devices, and an embedding that shards the particles and exchanges only predictions."""

import contextlib
import os
from collections.abc import Callable

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from mfgnn.arguments import count
from mfgnn.arrays import Tree, pytree, static, take, to_host, usable_cores
from mfgnn.embedding.base import Count, Embedding, Masses, Outputs, PerExample, Potential, Slope
from mfgnn.embedding.tiles import pad_particles, pad_with_masses
from mfgnn.errors import InputError
from mfgnn.model.networks import Network
from mfgnn.model.neuron import Params, count_particles

AXIS = "devices"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()
# XLA gives its CPU pools one thread for each core or device, but their tasks block while they wait
# for other tasks of the same pool. A device can hold two threads: one in a collective or a batched
# factorisation, and one that waits to queue the next program. With fewer, the pool can deadlock.
_THREADS_PER_DEVICE = 2


def use_cpu_cores(num_devices: int | None = None) -> Mesh:
    """Makes each CPU core a JAX device, and returns a mesh over all devices for ``mesh=``.

    JAX fixes its devices at its first operation, so call this before anything else. Where there is
    an accelerator, the mesh holds the accelerators instead. It also gives XLA two threads for each
    CPU device, through the environment variable ``PJRT_NPROC``.

    Args:
        num_devices: How many CPU devices; by default one for each core this process may use.

    Returns:
        A mesh with one axis, over all devices.

    Raises:
        ValueError: If JAX has already run an operation.
    """
    num_devices = usable_cores() if num_devices is None else count("num_devices", num_devices)
    try:
        with contextlib.suppress(RuntimeError):
            # This raises once XLA has started its threads, when it is too late to ask for more.
            jax.config.update("jax_num_cpu_devices", 0)
            os.environ["PJRT_NPROC"] = str(max(_pool_size(), _THREADS_PER_DEVICE * num_devices))
        jax.config.update("jax_num_cpu_devices", num_devices)
    except RuntimeError:
        raise InputError("Call use_cpu_cores before JAX's first operation.") from None
    return Mesh(jax.devices(), (AXIS,))


def flatten_mesh(mesh: Mesh | None) -> Mesh | None:
    """The devices of any mesh along one automatic axis, or None if there is nothing to split.

    Of CPU devices it keeps as many as XLA has threads for, which after `use_cpu_cores` is all.
    """
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise InputError(f"mesh must be a jax.sharding.Mesh, not {mesh!r}.")
    devices = mesh.devices.ravel()
    served = max(max(_pool_size(), jax.local_device_count()) // _THREADS_PER_DEVICE, 1)
    if devices[0].platform == "cpu" and len(mesh.local_devices) > served:
        if jax.process_count() > 1:
            raise InputError("These CPU devices could deadlock. Make the mesh with use_cpu_cores.")
        devices = devices[:served]
    return Mesh(devices, (AXIS,)) if len(devices) > 1 else None


def count_devices(mesh: Mesh | None) -> tuple[int, int]:
    """The number of all devices, and of those of this process."""
    return (1, 1) if mesh is None else (mesh.size, len(mesh.local_devices))


def fills_cores(mesh: Mesh | None) -> bool:
    """Whether the mesh has a CPU device for each core that this process may use."""
    devices = [] if mesh is None else mesh.local_devices
    return sum(device.platform == "cpu" for device in devices) >= usable_cores()


def _pool_size() -> int:
    """The threads in each of XLA's CPU pools, unless there are more devices."""
    return int(os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or usable_cores())


def replicate(tree: Tree, mesh: Mesh | None) -> Tree:
    """Puts a whole copy on every device of the mesh, or on the default device."""
    if mesh is None:
        return jax.device_put(to_host(tree))
    sharding = NamedSharding(mesh, WHOLE)
    return jax.tree.map(
        lambda leaf: jax.make_array_from_process_local_data(sharding, leaf), to_host(tree)
    )


def map_particles(
    function: Callable[..., Tree], shared: PyTree, particles: PyTree, mesh: Mesh | None
) -> Tree:
    """``function(shared, particles)``, with each device on its share of independent particles.

    Their number must be a multiple of the size of the mesh.
    """
    if mesh is None:
        return function(shared, particles)
    return _on_shares(function, mesh, SPLIT)(shared, particles)


def _on_shares(function: Callable, mesh: Mesh, result: PartitionSpec) -> Callable:
    specs = WHOLE, SPLIT
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=result, check_vma=False)


def gather(tree: Tree, mesh: Mesh | None) -> Tree:
    """Gives every device a whole copy, so that every host can read it."""
    if mesh is None:
        return tree
    # Without the barrier, the compiler may gather the large operand of a product, not its result.
    tree = jax.lax.optimization_barrier(tree)
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, WHOLE))


def shard(embedding: Embedding, mesh: Mesh | None) -> Embedding:
    """The embedding with its particles split over the mesh, if there is one."""
    return embedding if mesh is None else _Sharded(embedding, mesh)


def unshard(embedding: Embedding) -> tuple[Embedding, Mesh | None]:
    """The inverse of `shard`."""
    if isinstance(embedding, _Sharded):
        return embedding.local, embedding.mesh
    return embedding, None


@pytree
class _Sharded(Embedding):
    """An embedding that every device holds whole, and evaluates on its share of the particles."""

    local: Embedding
    mesh: Mesh = static()

    @property
    def num_examples(self) -> int:
        return self.local.num_examples

    @property
    def cost(self) -> int:
        return self.local.cost

    @property
    def peak_size(self) -> int:
        return self.local.peak_size

    @property
    def is_deep(self) -> bool:
        return self.local.is_deep

    @property
    def head(self) -> Network | None:
        return self.local.head

    def outputs(self, params: Params) -> Outputs:
        return self.local.outputs(params)

    def weighted_sum(self, params: Params, masses: Masses) -> PerExample:
        def total(local: Embedding, share: tuple[Params, Masses]) -> PerExample:
            return jax.lax.psum(local.weighted_sum(*share), AXIS)

        padded = pad_with_masses(params, masses, self.mesh.size)
        return _on_shares(total, self.mesh, WHOLE)(self.local, padded)

    def potential_and_pullback(
        self, params: Params, cotangent: PerExample
    ) -> tuple[Potential, Params]:
        def on_share(shared: tuple[Embedding, PerExample], share: Params) -> PyTree:
            return shared[0].potential_and_pullback(share, shared[1])

        count = count_particles(params)
        padded = pad_particles(params, count + -count % self.mesh.size)
        both = map_particles(on_share, (self.local, cotangent), padded, self.mesh)
        return take(both, slice(count))

    def gradient(self, params: Params, masses: Masses, slope: Slope, *rows: jax.Array) -> Params:
        def summed_slope(partial_sums: PerExample, *rows: jax.Array) -> PerExample:
            return slope(jax.lax.psum(partial_sums, AXIS), *rows)

        def on_share(shared: tuple, share: tuple[Params, Masses]) -> Params:
            local, *rows = shared
            return local.gradient(*share, summed_slope, *rows)

        padded = pad_with_masses(params, masses, self.mesh.size)
        gradient = map_particles(on_share, (self.local, *rows), padded, self.mesh)
        return take(gradient, slice(len(masses)))

    def select(self, examples: jax.Array, count: Count = None) -> Embedding:
        return _Sharded(self.local.select(examples, count), self.mesh)
