"""What a GPU gains when XLA autotunes a force, and what it pays in compile time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from timing import in_new_process, median_seconds, timed
from workloads import gin

import mfgnn as mf
from mfgnn.compilation import Program


def measure(source: str, quick: bool) -> list[dict[str, Any]]:
    """A row for each model. On other devices the two programs are the same."""
    return in_new_process(compare, source, quick)


def compare(source: str, quick: bool) -> list[dict[str, Any]]:
    data, key, rows = mf.load(source), jax.random.key(0), []
    cases = {
        "default GCN": (mf.GCN(), 65_536),
        "GCN of three hops": (mf.GCN(hops=(0, 1, 2), bias=True), 4096),
        "GIN": (gin(helpers=True), 64),
    }
    for name, (model, num_particles) in list(cases.items())[: 1 if quick else None]:
        problem = mf.Problem(data, model, 100.0)
        params = problem.initial_params(key, num_particles := 16 if quick else num_particles)
        row: dict[str, Any] = {"model": name, "particles": num_particles}
        functions = {}
        for label, autotune in (("untuned", False), ("autotuned", True)):
            lowered = Program(mf.Target.force, autotune=autotune).lower(problem.target, params)
            row[f"{label}: compile s"], compiled = timed(lowered.compile)
            functions[label] = functools.partial(compiled, problem.target, params)
        if isinstance(model, mf.GCN):
            sides = jax.random.normal(key, (2, max(problem.embedding.cost, num_particles)))
            sides = sides[0, : problem.embedding.cost], sides[1, :num_particles]
            functions["tanh alone"] = functools.partial(_sum_of_tanh, *sides)
        jax.block_until_ready([function() for function in functions.values()])
        seconds = median_seconds(functions, 1 if quick else 3)
        rows.append(row | {f"{label}: ms": 1e3 * value for label, value in seconds.items()})
    return rows


@Program
def _sum_of_tanh(types: jax.Array, particles: jax.Array) -> jax.Array:
    """One evaluation of each activation, which no force can do without."""
    return jnp.tanh(particles[:, None] * types).sum(axis=1)
