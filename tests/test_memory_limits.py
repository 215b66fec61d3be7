"""The memory that there is, and the refusal of a run that needs more."""

import os
import subprocess
import sys
import types

import jax
import numpy as np
import psutil
import pytest

import mfgnn as mf
from mfgnn import arrays, memory_limits
from mfgnn.embedding import tiles


@pytest.mark.parametrize(
    ("own", "files", "limit"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "5000\n"}, 5000),
        ("0::/job/step", {"job/step/memory.max": "400", "job/memory.max": "5000"}, 400),
        ("0::/outside/the/container", {"memory.max": "600"}, 600),
        (
            "3:cpu:/a\n2:memory:/b",
            {"memory/b/memory.limit_in_bytes": "70", "a/memory.max": "1"},
            70,
        ),
        ("2:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
        (None, {}, None),
    ],
)
def test_the_limit_is_the_least_of_the_machine_and_the_control_groups(
    tmp_path, monkeypatch, own, files, limit
):
    for name, text in (files | {"own": own} if own else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory_limits, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory_limits, "_ALL_GROUPS", tmp_path)
    assert memory_limits.host_limit() == (limit or psutil.virtual_memory().total)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only CPU devices share their memory")
def test_a_run_that_fits_on_one_device_is_refused_on_many(small, monkeypatch):
    class Started(Exception):
        pass

    def start(*_):
        raise Started

    monkeypatch.setattr(memory_limits, "host_limit", lambda: 1e9)
    monkeypatch.setattr("mfgnn.dynamics.simulate.ForceControl", start)
    problem, options = mf.Problem(small, mf.GCN(), 1.0), {"key": jax.random.key(0)}
    with pytest.raises(Started):
        mf.simulate(problem, num_particles=10**6, **options)
    monkeypatch.setenv("PJRT_NPROC", "32")
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1] * 16), "cores")
    with pytest.raises(ValueError, match=r"there are 1.0 GB.*Each CPU device"):
        mf.simulate(problem, num_particles=10**6, mesh=mesh, **options)


def test_an_accelerator_has_a_limit_of_its_own(monkeypatch):
    monkeypatch.setattr(memory_limits, "accelerator_limit", lambda: 2e9)
    memory_limits.require_memory("These", "", host=1, accelerator=1.9e9)
    with pytest.raises(ValueError, match=r"2.1 GB on each accelerator, and there are 2.0 GB"):
        memory_limits.require_memory("These", "", host=1, accelerator=2.1e9)


def test_work_that_a_tpu_moves_to_the_cpu_takes_its_tiles_and_memory(monkeypatch):
    card = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 48 * 2**30})
    cpus, on_host = jax.local_devices(backend="cpu"), tiles.tile_sizes(on_host=True)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: cpus if backend else [card])
    assert tiles.tile_sizes() != on_host and tiles.particles_per_deep_tile(2**20) == 1024
    with arrays.float64():
        assert tiles.tile_sizes() == on_host and tiles.particles_per_deep_tile(2**20) == 16
        assert memory_limits.accelerator_limit() is None


def test_importing_gives_a_tpu_the_cpu_too():
    code = "import jax, mfgnn; print(jax.config.jax_platforms)"
    environment = os.environ | {"JAX_PLATFORMS": "tpu"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment).strip() == b"tpu,cpu"
    )
