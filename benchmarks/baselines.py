"""The same network and risk, as a competent user would write them without mfgnn.

Each function takes the data and returns a function of the particles, u first and b last.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import scipy.sparse

import mfgnn as mf


def precomputed(data: mf.GraphDataset) -> tuple[np.ndarray, np.ndarray]:
    """G F for the symmetric filter, and the graph of each node."""
    graphs, size = data.graphs, data.num_nodes
    edges = (np.ones(len(graphs.senders)), (graphs.receivers, graphs.senders))
    looped = scipy.sparse.csr_array(edges, (size, size)) + scipy.sparse.eye_array(size)
    scale = looped.sum(axis=1)[:, None] ** -0.5
    embedded = scale * (looped @ (scale * graphs.nodes))
    return embedded.astype(np.float32), np.repeat(np.arange(len(data)), graphs.n_node)


def losses(params: Any, embedded: Any, owners: Any, sizes: Any, labels: Any) -> jax.Array:
    """The loss of each graph. Particles are summed before nodes are pooled, which is faster."""
    nodes = jnp.tanh(embedded @ params[:, :-1].T) @ jnp.tanh(params[:, -1]) / len(params)
    pooled = jax.ops.segment_sum(nodes, owners, len(labels))
    return jax.nn.softplus(-labels * pooled / sizes)


def autodiff_gradient(data: mf.GraphDataset) -> Callable[[Any], Any]:
    """Precomputed G F, and ``jax.grad``."""
    arrays = jax.device_put((*precomputed(data), data.graphs.n_node, data.labels))
    gradient = jax.jit(jax.grad(lambda params, *arrays: losses(params, *arrays).mean()))
    return lambda params: gradient(params, *arrays)


def jraph_gradient(data: mf.GraphDataset) -> Callable[[Any], Any]:
    """One neuron from jraph's ``GraphConvolution``, with ``vmap`` and ``grad``."""

    def risk(params: jax.Array, graphs: jraph.GraphsTuple, owners: jax.Array) -> jax.Array:
        def neuron(particle: jax.Array) -> jax.Array:
            layer = jraph.GraphConvolution(lambda x: x @ particle[:-1, None], add_self_edges=True)
            hidden = jnp.tanh(layer(graphs).nodes[:, 0])
            return jnp.tanh(particle[-1]) * jraph.segment_mean(hidden, owners, len(data))

        return jax.nn.softplus(-data.labels * jax.vmap(neuron)(params).mean(axis=0)).mean()

    arrays = jax.device_put((data.graphs, np.repeat(np.arange(len(data)), data.graphs.n_node)))
    gradient = jax.jit(jax.grad(risk))
    return lambda params: gradient(params, *arrays)


def torch_gradient(data: mf.GraphDataset, num_particles: int) -> Callable[[Any], Any]:
    """PyTorch Geometric's ``GCNConv``, with its normalisation cached."""
    import torch
    from torch_geometric.nn import GCNConv, global_mean_pool

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    graphs = data.graphs
    owners = np.repeat(np.arange(len(data)), graphs.n_node)
    edges = np.int64([graphs.senders, graphs.receivers])
    nodes, edges, owners, labels = (
        torch.tensor(array, device=device) for array in (graphs.nodes, edges, owners, data.labels)
    )
    layer = GCNConv(data.num_features, num_particles, bias=False, cached=True).to(device)

    def gradient(params: Any) -> np.ndarray:
        weights = torch.tensor(np.asarray(params), device=device)
        layer.lin.weight.data, outer = weights[:, :-1], weights[:, -1].clone().requires_grad_()
        hidden = torch.tanh(layer(nodes, edges)) @ torch.tanh(outer)[:, None] / num_particles
        risk = torch.nn.functional.softplus(-labels * global_mean_pool(hidden, owners)[:, 0]).mean()
        return (
            torch.column_stack(torch.autograd.grad(risk, [layer.lin.weight, outer])).cpu().numpy()
        )

    return gradient
