"""Builds the kind of data set that the output of a reader describes."""

from typing import Unpack

from mfgnn.graphs.dataset import GraphDataset
from mfgnn.graphs.nodes import NodeDataset
from mfgnn.graphs.preprocessing import Options
from mfgnn.graphs.raw import RawGraphs


def build_dataset(
    raw: RawGraphs, *, attributes: bool, **options: Unpack[Options]
) -> GraphDataset | NodeDataset:
    """A `NodeDataset` for a node task, and otherwise a `GraphDataset`, named ``raw.name``.

    Args:
        raw: The output of a reader.
        attributes: Whether to use node attributes in addition to node labels.
        **options: As in `load`.
    """
    kind = NodeDataset if raw.node_task else GraphDataset
    return kind._from_raw(raw, raw.name, options, attributes=attributes)
