"""Runs that `test_devices` starts in processes of their own."""

import re
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import mfgnn as mf
from mfgnn.dynamics import steps
from mfgnn.dynamics.forces import Forces
from mfgnn.embedding import devices, matrices
from mfgnn.embedding.devices import SPLIT, replicate
from mfgnn.generalization.gap import refits
from tests import own_parts
from tests.generalization import ridge


def case(name):
    data = mf.CorePeriphery().sample(jax.random.key(0), 12)
    options = {"key": jax.random.key(0), "num_steps": 30, "step_size": 0.1, "progress": False}
    if name == "particles":
        problem = mf.Problem(data, mf.GCN(), 100.0)
        return problem, {**options, "init": problem.cloud(np.ones((64, 4)))}
    if name == "two timescales":
        model = mf.GCN(bias=True, output_bound=None, output_scale=100.0)
        scheme = {"integrator": mf.TwoTimescale(), "num_particles": 100}
        return mf.Problem(data, model, 0.1), {**options, **scheme}
    problem = mf.Problem(data, own_parts.LINEAR, 50.0, loss="squared")
    if name == "replicas":
        return problem, {**options, "num_particles": 4, "num_replicas": 32}
    return problem, {**options, "num_particles": 5, "batch_size": 6}


def run(name, folder, mesh):
    problem, options = case(name)
    mf.simulate(problem, mesh=mesh, checkpoint=folder / name, **options)


def check_exchanges(mesh):
    """The steps of a chunk communicate only by summing one number for each graph."""
    problem, integrator = case("particles")[0], mf.BAOAB()
    key, numbers = jax.random.key(0), np.arange(10)
    keys = steps.step_keys(np.zeros(2, np.uint32), numbers)
    forces, schedule = Forces(problem.target, mesh), steps.Schedule(keys, numbers < 5, numbers)
    state = integrator.init(key, np.ones((300, 4), np.float32))
    state = jax.device_put(state, jax.NamedSharding(mesh, SPLIT))

    @jax.jit
    def chunk(state):
        # The temperature is one more sum, at the end of a chunk and not in its steps.
        end = steps.take_steps(integrator, forces, state, schedule, 0.1, numbers)
        return end._replace(temperature=None)

    collectives = r"(\S+) (all-reduce|all-gather|all-to-all|collective-permute)[-a-z]*\("
    found = set(re.findall(collectives, chunk.lower(state).compile().as_text()))
    assert {(shape[:6], name) for shape, name in found} == {("f32[12", "all-reduce")}, found


def solve(mesh):
    problem = case("particles")[0].replace(model=mf.GCN(output_bound=None), alpha=300.0)
    options = {"num_particles": 384, "max_moves": 8, "tolerance": 0.1, "progress": False}
    return mf.solve_gibbs(problem, method="particles", mesh=mesh, **options)


def check_products(mesh):
    """The devices exchange the result of a product with the features, and not the features."""
    embedding = replicate(case("particles")[0].embedding, mesh)
    block = matrices.output_matrix(embedding, np.ones((384, 4), np.float32), mesh=mesh)
    for method, size in {"rmatvec": 12, "matvec": 384}.items():
        lowered = matrices._block_product.lower(block, np.ones(size, np.float32), method, mesh)
        shapes = re.findall(r"f32\[([\d,]*)\]\S* all-", lowered.compile().as_text())
        assert shapes and not any("," in shape for shape in shapes), shapes


def gaps(mesh):
    """Five replicates and five folds, which leave the last batch short."""
    problem, options = ridge.ridge_problem(), {"key": jax.random.key(0), "progress": False}
    learner = ridge.Ridge(noise=0.01)
    sizes = {"n": 20, "num_replicates": 5, "mesh": mesh}
    fresh = mf.gap.compare(problem, learner, problem.data, **sizes, **options)
    folds = mf.gap.k_fold(problem, learner, num_folds=5, mesh=mesh, **options)
    return np.concatenate([estimate.terms for estimate in (*fresh, folds)])


def check_gaps(mesh):
    fit, placed = refits.Batch.fit, []
    with mock.patch.object(refits.Batch, "fit", lambda at: placed.append(fit(at)) or placed[-1]):
        found = gaps(mesh)
    shards = jax.tree.leaves(placed[0].measure)[0].addressable_shards
    assert len(shards) == mesh.size
    assert sum(len(shard.data) for shard in shards) == len(jax.tree.leaves(placed[0].measure)[0])
    np.testing.assert_allclose(found, gaps(None), atol=1e-5)


def check_no_deadlock(mesh):
    """Both kinds of work that block XLA's threads, on as many devices as mfgnn would use."""
    mesh = devices.flatten_mesh(mesh)

    @jax.jit
    def largest(matrices):
        values = devices.map_particles(lambda _, x: jnp.linalg.eigvalsh(x), (), matrices, mesh)
        return devices.gather(values.max(), mesh)

    # More programs than XLA queues for a device, each with a factorisation and a collective.
    identities = np.tile(np.eye(8, dtype=np.float32), (2**12 * mesh.size, 1, 1))
    identities = jax.device_put(identities, jax.NamedSharding(mesh, SPLIT))
    assert jax.device_get([largest(identities) for _ in range(200)]) == [1] * 200


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    if sys.argv[1] == "use_cpu_cores":
        mesh = mf.use_cpu_cores(max(devices.usable_cores(), 2))
        assert devices.flatten_mesh(mesh).size == mesh.size
        check_no_deadlock(mesh)
    elif sys.argv[1] == "own mesh":
        jax.config.update("jax_num_cpu_devices", max(devices.usable_cores(), 4))
        mesh = jax.make_mesh((jax.device_count(),), ("all",))
        # Too late to add threads.
        mf.use_cpu_cores(mesh.size)
        check_no_deadlock(mesh)
    elif sys.argv[1] == "hosts":
        address = f"127.0.0.1:{sys.argv[3]}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(sys.argv[4]),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        run("particles", folder, mesh := mf.use_cpu_cores(1))
        np.testing.assert_allclose(gaps(mesh), gaps(None), atol=1e-5)
    else:
        mesh = mf.use_cpu_cores(3)
        check_exchanges(mesh)
        check_products(mesh)
        check_gaps(mesh)
        mf.save(folder / "solution", solve(mesh))
        run("replicas", folder, mesh)
        run("two timescales", folder, mesh)
        run("minibatches", folder, jax.make_mesh((3, 1), ("rows", "columns")))
        with jax.set_mesh(explicit := jax.make_mesh((3,), ("particles",))):
            run("particles", folder, explicit)
