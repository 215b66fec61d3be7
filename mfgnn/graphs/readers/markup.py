"""One graph in GraphML or GML, which networkx parses. Its attributes serve as columns."""

import collections
import dataclasses
import io
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from xml.etree import ElementTree

from mfgnn.errors import InputError
from mfgnn.graphs.raw import RawGraphs
from mfgnn.graphs.readers import files
from mfgnn.graphs.readers.options import VALUE_COLUMNS, ReadOptions

if TYPE_CHECKING:
    import networkx as nx

DESCRIPTION = "a .graphml or .gml file"
OPTIONS = (*VALUE_COLUMNS, "graph_column")
# networkx needs some twenty times the size of the file in memory.
MAX_BYTES = 128 * 2**20
# The columns of the ids have names that attributes are unlikely to have.
_KEYS = {"id_column": "(id)", "source_column": "(source)", "target_column": "(target)"}


def accepts(path: Path) -> bool:
    """Whether the path has the suffix of GraphML or GML."""
    return path.is_file() and files.format_suffix(path) in (".graphml", ".gml")


def read(path: Path, options: ReadOptions) -> RawGraphs:
    """Reads the graph as its tables of nodes and edges would be read."""
    import pandas as pd

    from mfgnn.graphs.readers import columns, frames, relations

    graph = _parse(path)
    nodes, edges = list(graph.nodes(data=True)), list(graph.edges(data=True))

    def frame(kind: str, keys: dict[str, list[Any]], rows: list[dict[str, Any]]) -> frames.Frame:
        defaults = graph.graph.get(f"{kind}_default", {})
        cells = pd.DataFrame([_scalars(defaults | row) for row in rows])
        ids = pd.DataFrame({_KEYS[key]: list(map(str, each)) for key, each in keys.items()})
        return frames.Frame.clean(
            str(path),
            pd.concat([ids.astype(object), cells], axis=1),
            lambda row: f"{kind} " + " to ".join(map(repr, ids.iloc[row])),
        )

    ends = {"source_column": [e[0] for e in edges], "target_column": [e[1] for e in edges]}
    edge_table = frame("edge", ends, [row for *_, row in edges])
    weight = columns.find(edge_table, "weight_column", options)
    if weight is not None and edge_table.cells[weight].dtype.kind == "f":
        # As in networkx, an edge without the attribute has the weight 1.
        edge_table = dataclasses.replace(edge_table, cells=edge_table.cells.fillna({weight: 1}))
    node_table = frame("node", {"id_column": list(graph)}, [row for _, row in nodes])
    raw = relations.join(
        relations.Tables(node_table, edge_table),
        dataclasses.replace(options, **_KEYS),  # type: ignore[arg-type]
        source=str(path),
        name=Path(path.name.removesuffix(".gz")).stem,
        directed=graph.is_directed(),
    )
    return dataclasses.replace(raw, key_columns=options.key_columns)


def _scalars(attributes: dict[str, Any]) -> dict[str, Any]:
    """Nested values, such as GML's ``graphics``, become text."""
    return {
        str(name): value if isinstance(value, int | float) else str(value)
        for name, value in attributes.items()
    }


def _parse(path: Path) -> "nx.Graph":
    import networkx as nx

    files.check_size(path, MAX_BYTES)
    is_gml = files.format_suffix(path) == ".gml"
    # networkx reports a wrong value or structure through whichever error it leads to.
    faults = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
    with files.open_bytes(path) as stream:
        try:
            if is_gml:
                return nx.parse_gml(io.TextIOWrapper(stream, "utf-8-sig"), label=None)
            return _parse_graphml(path, stream)
        except (InputError, UnicodeDecodeError):
            raise
        except (nx.NetworkXError, ElementTree.ParseError, *faults) as error:
            raise InputError(
                f"{path} is not valid {'GML' if is_gml else 'GraphML'}: {str(error).rstrip('.')}."
            ) from None


def _parse_graphml(path: Path, stream: IO[bytes]) -> "nx.Graph":
    import networkx as nx

    # `read_graphml` would return the first of several graphs and drop the others.
    reader = nx.GraphMLReader()
    graphs = list(reader(path=stream))
    if len(graphs) != 1:
        raise InputError(
            f"{path} holds {len(graphs)} graphs in the namespace {reader.NS_GRAPHML}, and must "
            "hold one. Pass several to GraphDataset.from_networkx."
        )
    # networkx merges the nodes of one id, and adds those that only an edge names.
    elements = reader.xml.iter(f"{{{reader.NS_GRAPHML}}}node")
    declared = collections.Counter(node.get("id") for node in elements)
    for node in graphs[0]:
        if declared[node] != 1:
            raise InputError(
                f"{path}: the node {node!r} is declared {declared[node]} times. Declare each node "
                "once, including every end of an edge."
            )
    return graphs[0]
