"""Programs as users write them. They run on the first release too, and print what they cost."""

import json
import sys
import time
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import jraph

import mfgnn as mf

ALPHAS = (1.0, 10.0, 100.0, 300.0, 1000.0)


def folds(source: str, quick: bool) -> dict[str, Any]:
    """Ten folds by five values of α, each with its test accuracy."""
    compilations, after_fold, accuracies = [], [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append(event.endswith("backend_compile_duration"))
    )
    data, key, start = mf.load(source), jax.random.key(0), time.perf_counter()
    for train, test in data.folds(3 if quick else 10, key=key):
        for alpha in ALPHAS[: 1 if quick else None]:
            problem = mf.Problem(train, mf.GCN(), alpha)
            run = mf.simulate(problem, num_steps=20 if quick else 1000, key=key, progress=False)
            accuracies.append(float(problem.accuracy(run.averaged, test)))
        after_fold.append(sum(compilations))
    return {
        "seconds": time.perf_counter() - start,
        "compilations": after_fold[-1],
        "after the second fold": after_fold[-1] - after_fold[1],
        "accuracy": sum(accuracies) / len(accuracies),
    }


def gin(width: int = 8, helpers: bool = False) -> mf.Neuron:
    """A graph isomorphism network of two layers, each with a perceptron of two."""
    from flax import nnx

    def aggregate(values: jax.Array, graphs: jraph.GraphsTuple) -> jax.Array:
        return jraph.segment_sum(values[graphs.senders], graphs.receivers, len(values))

    def pool(values: jax.Array, graphs: jraph.GraphsTuple) -> jax.Array:
        count = len(graphs.n_node)
        owners = jnp.repeat(jnp.arange(count), graphs.n_node, total_repeat_length=len(values))
        return jraph.segment_mean(values, owners, count)

    neighbours, readout = (mf.aggregate, mf.pool) if helpers else (aggregate, pool)

    class Layer(nnx.Module):
        def __init__(self, size: int, rngs: nnx.Rngs) -> None:
            self.inner = nnx.Linear(size, width, rngs=rngs)
            self.outer = nnx.Linear(width, width, rngs=rngs)

        def __call__(self, values: jax.Array, graphs: jraph.GraphsTuple) -> jax.Array:
            return jnp.tanh(self.outer(jnp.tanh(self.inner(values + neighbours(values, graphs)))))

    class GIN(nnx.Module):
        def __init__(self, num_features: int, *, rngs: nnx.Rngs) -> None:
            self.first, self.second = Layer(num_features, rngs), Layer(width, rngs)
            self.output = nnx.Linear(width, 1, rngs=rngs)

        def __call__(self, graphs: jraph.GraphsTuple) -> jax.Array:
            hidden = self.second(self.first(graphs.nodes, graphs), graphs)
            return jnp.tanh(self.output(readout(hidden, graphs)))[:, 0]

    return mf.flax_neuron(GIN, bound=1.0)


def neuron(source: str, quick: bool, helpers: bool = False, cores: bool = False) -> dict[str, Any]:
    """`gin` on 64 particles. Compiling is what a first run takes more than a second."""
    mesh = mf.use_cpu_cores() if cores else None
    problem = mf.Problem(mf.load(source), gin(helpers=helpers), 100.0)
    options = {"num_particles": 4 if quick else 64, "key": jax.random.key(0), "mesh": mesh}

    def run(num_steps: int) -> tuple[float, float, mf.Run]:
        wall, cpu = time.perf_counter(), time.process_time()
        result = mf.simulate(problem, num_steps=num_steps, progress=False, **options)
        return time.perf_counter() - wall, time.process_time() - cpu, result

    extra = 10 if quick else 100
    first, second, longer = run(30), run(30), run(30 + extra)
    return {
        "ms a step": 1e3 * (longer[0] - second[0]) / extra,
        "CPU s to compile": first[1] - second[1],
        "risk": float(second[2].history.risk[-1]),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    workload = {"folds": folds, "neuron": neuron}[sys.argv[1]]
    print(json.dumps(workload(**json.loads(sys.argv[2]))))
