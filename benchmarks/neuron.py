"""A step of a GIN of one's own: on colours, on whole graphs, and in PyTorch Geometric."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from timing import in_new_process, median_seconds
from workloads import gin

import mfgnn as mf
from mfgnn.compilation import Program

ALPHA, STEP_SIZE = 100.0, 0.01
FORMS: dict[str, dict[str, Any]] = {
    "depth=2, mf.aggregate": {"helpers": True, "depth": 2},
    "depth=2, jraph": {"depth": 2},
    "whole graphs, mf.aggregate": {"helpers": True},
    "whole graphs, jraph": {},
}
BASELINE = "whole graphs, jraph"


def measure(source: str, quick: bool) -> list[dict[str, Any]]:
    """A row for each way to write the GIN."""
    return in_new_process(compare, source, 4 if quick else 64, 1 if quick else 5)


@functools.partial(Program, autotune=True)
def step(target: mf.Target, params: Any, velocity: Any) -> tuple[Any, Any]:
    """The particles after a step, and its force, which the compiler computes once."""
    state = mf.BAOAB().init(jax.random.key(1), params)._replace(velocity=velocity)
    moved = mf.BAOAB().step(jax.random.key(2), state, target, STEP_SIZE)[0]
    return moved.params, target.force(params)


def compare(source: str, num_particles: int, rounds: int) -> list[dict[str, Any]]:
    data, methods = mf.load(source), dict[str, Callable[[], Any]]()
    for name, options in FORMS.items():
        problem = mf.Problem(data, gin(**options), ALPHA)
        params = problem.initial_params(jax.random.key(0), num_particles)
        methods[name] = functools.partial(step, problem.target, params, params)
    if importlib.util.find_spec("torch_geometric") and data.schema.num_outputs == 1:
        methods["PyTorch Geometric"] = torch_step(data, params)
    forces = {
        name: np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(method()[1])])
        for name, method in methods.items()
    }
    seconds, size = median_seconds(methods, rounds), np.abs(forces[BASELINE]).max()
    return [
        {
            "method": name,
            "ms": 1e3 * each,
            "× jraph": seconds[BASELINE] / each,
            "error of the force": float(np.abs(forces[name] - forces[BASELINE]).max() / size),
        }
        for name, each in seconds.items()
    ]


def torch_step(data: mf.GraphDataset, params: Any) -> Callable[[], tuple[Any, Any]]:
    """The same cloud as one wide network, whose dense layers have a block for each particle."""
    import torch
    from torch_geometric.nn import GINConv, global_mean_pool
    from torch_geometric.utils import to_torch_csr_tensor

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    graphs, tensor = data.graphs, functools.partial(torch.tensor, device=device)
    weights = jax.tree.map(lambda leaf: tensor(np.asarray(leaf), requires_grad=True), params)
    leaves, width = jax.tree.leaves(weights), len(params["output"]["bias"])
    nodes, labels = tensor(graphs.nodes, dtype=torch.float32), tensor(data.labels)
    edges = tensor(np.stack([graphs.receivers, graphs.senders]), dtype=torch.long)
    adjacency = to_torch_csr_tensor(edges, size=len(nodes))
    owners = tensor(np.repeat(np.arange(len(data)), graphs.n_node))
    convolve = GINConv(torch.nn.Identity()).to(device)

    def dense(layer: dict[str, Any], values: Any) -> Any:
        return torch.tanh(values @ layer["kernel"] + layer["bias"][:, None])

    def perceptron(layer: dict[str, Any], values: Any) -> Any:
        return dense(layer["outer"], dense(layer["inner"], values))

    def take_step() -> tuple[Any, Any]:
        hidden = perceptron(weights["first"], convolve(nodes, adjacency))
        summed = convolve(hidden.transpose(0, 1).reshape(len(nodes), -1), adjacency)
        hidden = perceptron(weights["second"], summed.view(len(nodes), width, -1).transpose(0, 1))
        outputs = global_mean_pool(dense(weights["output"], hidden).mean(dim=0), owners)[:, 0]
        risk = torch.nn.functional.softplus(-labels * outputs).mean()
        pairs = zip(leaves, torch.autograd.grad(ALPHA * width * risk, leaves), strict=True)
        forces = [(-leaf - gradient).detach() for leaf, gradient in pairs]
        moved = [
            x + STEP_SIZE * (f + torch.randn_like(f)) for x, f in zip(leaves, forces, strict=True)
        ]
        return moved, [force.cpu().numpy() for force in forces]

    return take_step
