"""Each form of an embedding by name, whichever `embed` would choose."""

import dataclasses

import jax.numpy as jnp

import mfgnn as mf
from mfgnn.embedding.batches import jraph_batches, node_batches, pack
from mfgnn.embedding.embed import embed, from_factors, host_factors
from mfgnn.embedding.factors import embed_nodes


def in_batches(model, data, capacity=64):
    sizes = data.graphs.n_node
    return node_batches(model, embed_nodes(model, data), sizes, pack(sizes, capacity))


def as_neuron(model, data):
    neuron = mf.Neuron(model.apply, lambda _, size: jnp.zeros(model.dimension(size) + 1))
    return jraph_batches(neuron, data.graphs, pack(data.graphs.n_node, 1024))


def in_windows(model, data):
    return embed(model, data, minibatches=True)


def fused(model, data):
    return dataclasses.replace(from_factors(host_factors(model, data)), fused=True)


NETWORK_FORMS = {"default": embed, "batches": in_batches, "windows": in_windows}
FORMS = {**NETWORK_FORMS, "fused": fused, "jraph": as_neuron}
