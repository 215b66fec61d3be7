"""Several devices, several processes, and accelerators that are not there."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import mfgnn as mf
from mfgnn.dynamics import steps
from mfgnn.dynamics.forces import Forces, with_minibatches
from mfgnn.embedding import tiles
from tests import own_parts
from tests.compilations import has_full_precision
from tests.dynamics import on_devices

ROOT = Path(__file__).parents[2]


def start(*arguments):
    """The devices of a process are fixed once, so each arrangement needs a new one."""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-m", on_devices.__name__, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=environment)


def assert_agrees(path, name, devices, atol=1e-4):
    problem, options = on_devices.case(name)
    alone, shared = mf.simulate(problem, **options), mf.restore(path, model=problem.model)
    assert shared.kernel.devices == devices
    pairs = [(run.measure, run.averaged, run.history.risk) for run in (shared, alone)]
    for found, expected in zip(*map(jax.tree.leaves, pairs), strict=True):
        np.testing.assert_allclose(found, expected, atol=atol)
    return shared


@pytest.mark.slow
def test_three_devices_agree_with_one_and_share_no_noise(tmp_path):
    assert start("devices", tmp_path).wait(600) == 0
    shared, alone = mf.restore(tmp_path / "solution"), on_devices.solve(None)
    assert shared.converged and "moves a stage" in shared.message
    assert np.abs(shared.predictions - alone.predictions).max() < 3 * alone.error
    assert_agrees(tmp_path / "replicas", "replicas", 3)
    # Each solve may stop an iteration sooner or later.
    assert_agrees(tmp_path / "two timescales", "two timescales", 3, atol=2e-3)
    assert_agrees(tmp_path / "minibatches", "minibatches", 3)
    run = assert_agrees(tmp_path / "particles", "particles", 3)
    # All particles start at one point, so only their noise can set them apart.
    assert len(np.unique(run.measure.params, axis=0)) == 64

    problem, options = on_devices.case("particles")
    options["num_steps"] = 60
    resumed = mf.simulate(problem, checkpoint=tmp_path / "particles", **options)
    whole = mf.simulate(problem, **options)
    np.testing.assert_allclose(resumed.measure.params, whole.measure.params, atol=1e-4)


@pytest.mark.parametrize("source", ["use_cpu_cores", "own mesh"])
def test_a_device_on_every_core_does_not_deadlock(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PJRT_NPROC", raising=False)
    process = start(source, tmp_path)
    try:
        assert process.wait(300) == 0
    finally:
        process.kill()


def test_two_processes_agree_with_one(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    processes = [start("hosts", tmp_path, port, index) for index in range(2)]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert_agrees(tmp_path / "particles", "particles", 2)


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize("model", [mf.GCN(), own_parts.TWO_LAYERS], ids=["gcn", "own"])
def test_a_chunk_and_its_check_lower_for_accelerators_without_callbacks(
    small, model, platform, monkeypatch
):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    assert tiles.tile_sizes().tile > 2**20
    problem, integrator = mf.Problem(small, model, 1.0), mf.BAOAB()
    whole = Forces(problem.target)
    drawn = with_minibatches(problem, 3, None)
    key, numbers = np.zeros(2, np.uint32), np.arange(10)
    schedule = steps.Schedule(steps.step_keys(key, numbers)[None], numbers < 5, np.ones(10))

    def program():
        params = jax.tree.map(lambda leaf: leaf[None], problem.initial_params(key, 24))
        state = integrator.init(key, params)
        for forces in (whole, drawn):
            state = steps.advance_replicas.__wrapped__(
                integrator, forces, state, schedule, 0.1, numbers[:3]
            ).state
        keys = np.zeros((1, 3, 2), np.uint32)
        return steps.inspect_replicas.__wrapped__(integrator, whole, keys, state, state.params, 1.0)

    name = platform.replace("gpu", "cuda")
    text = jax.export.export(jax.jit(program), platforms=[name])().mlir_module()
    assert "stablehlo.while" in text and has_full_precision(text)
    assert not re.search(r"custom_call @\w*callback|stablehlo\.(send|recv)", text)
