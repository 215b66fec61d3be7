"""How often the package compiles, and the cache of compiled programs."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import mfgnn as mf
from mfgnn import compilation
from mfgnn.dynamics import driver
from tests.compilations import compilations

KEY = jax.random.key(0)

pytestmark = pytest.mark.filterwarnings("ignore::mfgnn.ConvergenceWarning")


def simulate(problem, **options):
    options = {"num_particles": 40, "num_steps": 250} | options
    return mf.simulate(problem, key=KEY, progress=False, **options)


def test_the_first_run_of_each_method_compiles_a_few_programs_and_another_alpha_none(small):
    # These are all that a new process would compile.
    jax.clear_caches()
    methods = {
        simulate: 6,
        lambda problem: mf.solve_gibbs(problem, method="quadrature", progress=False): 2,
        lambda problem: mf.solve_gibbs(problem, method="particles", progress=False): 12,
    }
    for method, limit in methods.items():
        with compilations() as first:
            method(mf.Problem(small, mf.GCN(), 10.0))
        with compilations() as second:
            method(mf.Problem(small, mf.GCN(), 11.0))
        assert len(first) <= limit and not second


def test_folds_filters_and_readouts_share_their_programs():
    # The folds have 114 or 120 nodes, which are padded alike.
    data = mf.CorePeriphery(num_nodes=6).sample(KEY, 24)
    models = mf.GCN(), mf.GCN(readout="sum"), mf.GCN(filter="sum", output_scale=0.5)
    problems = [
        (mf.Problem(train, model, alpha), test)
        for train, test in data.folds(5, key=KEY)
        for model, alpha in zip(models, (1.0, 10.0, 3.0), strict=True)
    ]
    assert len({problem.embedding.cost for problem, _ in problems}) > 1
    with compilations() as seen:
        for problem, test in problems:
            problem.accuracy(simulate(problem).averaged, test)
    # The loss is compiled for each power of two that its arguments have.
    programs = [name for name in seen if "loss" not in name]
    assert "jit(advance_replicas)" in programs and len(programs) == len(set(programs))
    assert len(seen) <= 8


def test_queueing_chunks_changes_no_run(small, monkeypatch):
    problem = mf.Problem(small, mf.GCN(), 100.0)
    queued = simulate(problem)
    monkeypatch.setattr(driver, "QUEUED_BYTES", 0)
    for found, expected in zip(
        *(
            (run.averaged.params, run.history.risk, run.history.step_size)
            for run in (queued, simulate(problem))
        ),
        strict=True,
    ):
        np.testing.assert_array_equal(found, expected)


def test_padded_sizes_are_few_and_waste_little():
    sizes = np.arange(129, 2**14 + 1)
    padded = np.array([compilation.padded_size(int(size)) for size in sizes])
    assert len(set(padded)) == 7 * 8 and (sizes <= padded).all() and (padded < sizes * 9 / 8).all()


def test_a_command_fills_the_cache_unless_it_is_told_not_to(tmp_path):
    environment = os.environ | {"MFGNN_CACHE": str(tmp_path), "JAX_ENABLE_COMPILATION_CACHE": "1"}
    program = (
        "import sys, jax; from mfgnn.cli.main import main; main(sys.argv[1:]); jax.numpy.ones(3)"
    )

    def stored(*flags):
        words = [sys.executable, "-c", program, "info", "learnable", *flags]
        subprocess.run(words, env=environment, check=True, capture_output=True)
        return list(tmp_path.glob("compiled/*-cache"))

    assert not stored("--no-compilation-cache")
    assert stored()


def test_the_least_recently_used_programs_leave_a_full_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation, "_MAX_CACHE_BYTES", 25)
    for name, used in {"a-cache": 3, "b-cache": 1, "c-cache": 2, "notes": 0}.items():
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (used, 0))
    compilation._prune(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a-cache", "c-cache", "notes"]
