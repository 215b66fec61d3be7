"""The results of the default device, against those of the CPU."""

import concurrent.futures
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import hard_case
import jax
import numpy as np
from timing import in_new_process
from workloads import gin

import mfgnn as mf
from mfgnn.compilation import Program

# The same sums in another order, and the same noise through some steps of the dynamics.
ROUNDING, TRAJECTORY = 1e-4, 1e-3
# A gap from two samples of one measure.
SAMPLED = 1e-2
# A solver's result may differ by this many of its own estimated errors.
ERRORS = 4


class Result(NamedTuple):
    values: np.ndarray
    tolerance: float
    """For the largest difference from the other device."""


def measure(source: str, quick: bool) -> list[dict[str, Any]]:
    """A row for each check."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        on = functools.partial(in_new_process, compute, source, quick)
        device, cpu = pool.map(on, (False, True))
    return [{"check": name, **compare(device[name], cpu[name])} for name in cpu]


def compare(found: Result | str, expected: Result | str) -> dict[str, Any]:
    """A result that is not finite disagrees, and so does a failure, which is given as text."""
    if isinstance(found, str) or isinstance(expected, str):
        return {"agrees": False, "failure": found if isinstance(found, str) else expected}
    difference = float(np.abs(found.values - expected.values).max())
    agrees = bool(difference <= expected.tolerance)
    return {"difference": difference, "tolerance": expected.tolerance, "agrees": agrees}


def compute(source: str, quick: bool, on_cpu: bool) -> dict[str, Result | str]:
    if on_cpu:
        jax.config.update("jax_platforms", "cpu")
    warnings.simplefilter("ignore")
    results: dict[str, Result | str] = {}
    for name, check in list(checks(mf.load(source)))[: 1 if quick else None]:
        try:
            results[name] = check()
        except Exception as error:
            # The other checks still say what does work on this device.
            results[name] = f"{type(error).__name__}: {str(error)[:200]}"
    return results


def checks(data: mf.GraphDataset) -> Iterator[tuple[str, Callable[[], Result]]]:
    key, problem = jax.random.key(0), mf.Problem(data, mf.GCN(), 100.0)
    wide = problem.replace(model=mf.MPGNN(hops=(0, 1, 2), bias=True, intercept=3.0))
    few = mf.Problem(data[:: max(len(data) // 64, 1)], mf.GCN(), 100.0)

    def relative(values: Any, tolerance: float) -> Result:
        flat = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(values)])
        return Result(flat, tolerance * float(np.abs(flat).max()))

    def gradient(problem: mf.Problem, num_particles: int) -> Result:
        params = problem.initial_params(key, num_particles)
        return relative(Program(mf.Target.risk_gradient)(problem.target, params), ROUNDING)

    def steps(**options: Any) -> Result:
        options |= {"num_particles": 512, "num_steps": 30, "skeleton_tolerance": None}
        run = mf.simulate(problem, key=key, step_size=0.1, progress=False, **options)
        return relative(run.measure.params, TRAJECTORY)

    def solved(method: str) -> Result:
        solution = mf.solve_gibbs(problem, method=method, key=key, progress=False)
        if not solution.converged:
            raise RuntimeError(solution.message)
        return Result(np.asarray(solution.predictions), ERRORS * max(solution.error, ROUNDING))

    def solved_steps() -> Result:
        options = {"num_particles": 512, "num_steps": 30, "step_size": 0.1, "progress": False}
        stiff = hard_case.hard_problem(data)
        run = mf.simulate(stiff, integrator=mf.TwoTimescale(), key=key, **options)
        # Its solves stop at an accuracy, which rounding can reach an iteration sooner.
        return relative(stiff.predict(run.measure), SAMPLED)

    def lazy_limit() -> Result:
        model = dataclasses.replace(hard_case.MODEL, output_scale=1e4)
        solution = mf.solve_gibbs(mf.Problem(data, model, 1e-4), method="lazy", progress=False)
        return relative(solution.measure.predict(data), TRAJECTORY)

    def response() -> Result:
        cloud = few.cloud(few.initial_params(key, 4096))
        return relative(mf.gap.linear_response(few, cloud).terms, 10 * TRAJECTORY)

    def stiff_response() -> Result:
        # Its covariance is a small difference of long sums.
        stiff = mf.Problem(data, dataclasses.replace(hard_case.MODEL, intercept=300.0), 10.0)
        solution = mf.solve_gibbs(stiff, method="particles", key=key, progress=False)
        return relative(mf.gap.linear_response(stiff, solution.measure).value, SAMPLED)

    def replicates(few: mf.Problem) -> Result:
        learner = mf.Langevin(
            num_particles=64, num_steps=30, step_size=0.1, skeleton_tolerance=None
        )
        options = {"n": 32, "num_replicates": 4, "key": key, "progress": False}
        gap = mf.gap.expected_holdout(few, learner, few.data, **options)
        return relative(gap.terms, 10 * TRAJECTORY)

    yield "gradient, few features", lambda: gradient(problem, 20_000)
    yield "gradient, many features", lambda: gradient(wide, 2048)
    yield "gradient, GIN", lambda: gradient(problem.replace(model=gin(helpers=True)), 64)
    yield "gradient, GIN on colours", lambda: gradient(problem.replace(model=gin(8, True, 2)), 64)
    yield "30 steps", steps
    yield "30 steps of two timescales", solved_steps
    yield "lazy limit", lazy_limit
    yield "30 steps on minibatches", lambda: steps(batch_size=32)
    yield "quadrature", lambda: solved("quadrature")
    yield "particle solver", lambda: solved("particles")
    yield "linear response", response
    yield "linear response, stiff", stiff_response
    yield "vmapped replicates", lambda: replicates(few)
    yield "vmapped replicates, GIN", lambda: replicates(few.replace(model=gin(4, helpers=True)))
