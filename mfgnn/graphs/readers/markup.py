"""One graph in GraphML or GML. Its attributes serve as columns.

networkx is not used: it reads 2e-06 in GML as 2, and skips nested graphs and some defaults.
"""

import collections
import dataclasses
import html
import re
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from mfgnn.errors import InputError
from mfgnn.graphs.options import Options
from mfgnn.graphs.raw import RawGraphs
from mfgnn.graphs.readers import files, tables
from mfgnn.graphs.readers.delimited import is_number

DESCRIPTION = "a .graphml or .gml file"
OPTIONS = ("label", "features", "node_labels", "split", "graph_column", "weight_column")
# The parsed file takes many times its size in memory.
MAX_BYTES = 128 * 2**20
# The columns of the ids have names that attributes are unlikely to have.
_ID, _SOURCE, _TARGET = "(id)", "(source)", "(target)"
_GML_TOKEN = re.compile(r'#[^\r\n]*|"[^"]*"|[^\s\[\]"]+|\S')
_GML_KEY = re.compile(r"[^\W\d]\w*")
_BOOLEANS = {"0": "false", "1": "true"}

_Row = dict[str, str]
_Pairs = list[tuple[str, "str | _Pairs"]]


class _Graph(NamedTuple):
    """The attributes as they are written, and the names of those that belong to yEd's drawing."""

    nodes: list[_Row]
    edges: list[_Row]
    directed: bool
    drawing: tuple[str, ...]


def accepts(path: Path) -> bool:
    """Whether the path has the suffix of GraphML or GML."""
    return path.is_file() and files.format_suffix(path) in (".graphml", ".gml")


def read(path: Path, options: Options) -> RawGraphs:
    """Reads the graph as its tables of nodes and edges would be read."""
    import pandas as pd

    from mfgnn.graphs.readers import columns, frames, relations

    def frame(kind: str, keys: list[str], rows: list[_Row]) -> frames.Frame:
        return frames.Frame.of(
            str(path),
            pd.DataFrame(rows or {key: [] for key in keys}, dtype=object),
            lambda row: f"{kind} " + " to ".join(repr(rows[row][key]) for key in keys),
        )

    graph = _parse(path)
    nodes = dataclasses.replace(frame("node", [_ID], graph.nodes), drawing=graph.drawing)
    edges = frame("edge", [_SOURCE, _TARGET], graph.edges)
    if (weight := columns.find(edges, "weight_column", options)) is not None:
        # As in networkx, an edge without the attribute has the weight 1.
        edges = frame("edge", [_SOURCE, _TARGET], [{weight: "1"} | row for row in graph.edges])
    return relations.join(
        relations.Tables(nodes, edges),
        dataclasses.replace(options, id_column=_ID, source_column=_SOURCE, target_column=_TARGET),
        source=str(path),
        name=tables.stem(path),
        directed=graph.directed,
    )


def _parse(path: Path) -> _Graph:
    files.check_size(path, MAX_BYTES)
    is_gml = files.format_suffix(path) == ".gml"
    # An XML file states its own encoding.
    with (files.open_text if is_gml else files.open_bytes)(path) as stream:
        content = stream.read()
    try:
        if isinstance(content, str):
            return _parse_gml(content)
        return _parse_graphml(ElementTree.fromstring(content))
    except (ValueError, LookupError, ElementTree.ParseError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        kind = "GML" if is_gml else "GraphML"
        raise InputError(f"{path} is not valid {kind}: {problem}.") from None


def _check_one_graph(number: int) -> None:
    if number != 1:
        raise ValueError(
            f"it holds {number} graphs, and must hold one. Pass several to "
            "GraphDataset.from_networkx"
        )


def _parse_graphml(root: ElementTree.Element) -> _Graph:
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    _check_one_graph(len(root.findall("graph")))
    if root.find(".//hyperedge") is not None:
        raise ValueError("hyperedges are not read")
    nodes, edges = list(root.iter("node")), list(root.iter("edge"))
    ends = [{_SOURCE: edge.attrib["source"], _TARGET: edge.attrib["target"]} for edge in edges]
    linked = {node for pair in ends for node in pair.values()}
    # A group in yEd is a frame around nodes, unless it has edges itself.
    nodes = [
        node for node in nodes if not node.get("yfiles.foldertype") or node.get("id") in linked
    ]
    rows = _graphml_rows(root, "node", nodes)
    declared = {name for row in rows for name in row}
    drawing: set[str] = set()
    for node, row in zip(nodes, rows, strict=True):
        shown = {name: value for name, value in _yed_drawing(node).items() if name not in declared}
        row |= shown
        drawing |= shown.keys()
    return _Graph(
        nodes=[{_ID: node.attrib["id"], **row} for node, row in zip(nodes, rows, strict=True)],
        edges=[a | b for a, b in zip(ends, _graphml_rows(root, "edge", edges), strict=True)],
        directed=any(graph.get("edgedefault") == "directed" for graph in root.iter("graph"))
        or any(edge.get("directed") == "true" for edge in edges),
        drawing=tuple(drawing - {"label"}),
    )


def _graphml_rows(
    root: ElementTree.Element, kind: str, elements: list[ElementTree.Element]
) -> list[_Row]:
    """The attributes of the nodes or of the edges, with the defaults of their keys."""
    # Cytoscape gives one id to a key of the nodes and to a key of the edges.
    declared = sorted(root.findall("key"), key=lambda key: key.get("for") == kind)
    keys = {key.attrib["id"]: key for key in declared}
    on_nodes = {data.get("key") for data in root.iterfind(".//node/data")}
    on_edges = {data.get("key") for data in root.iterfind(".//edge/data")}

    def entry(name: str, value: ElementTree.Element) -> tuple[str, str]:
        key, word = keys[name], (value.text or "").strip()
        if key.get("attr.type") in ("int", "long", "float", "double") and word:
            float(word)
        is_boolean = key.get("attr.type") == "boolean"
        return key.get("attr.name", name), _BOOLEANS.get(word, word) if is_boolean else word

    def applies(name: str) -> bool:
        if (owner := keys[name].get("for", "all")) != "all":
            return owner == kind
        # The default weight of a key for all would otherwise be a constant feature of the nodes.
        return name in on_nodes if kind == "node" else name in on_edges or name not in on_nodes

    defaults = dict(
        entry(name, default)
        for name, key in keys.items()
        if (default := key.find("default")) is not None and applies(name)
    )
    return [
        defaults
        | dict(entry(data.attrib["key"], data) for data in element.findall("data") if not len(data))
        for element in elements
    ]


def _yed_drawing(node: ElementTree.Element) -> _Row:
    drawing: _Row = {}
    if (geometry := node.find("data//Geometry")) is not None:
        drawing |= {"x": geometry.get("x", ""), "y": geometry.get("y", "")}
    if (shape := node.find("data//Shape")) is not None:
        drawing["shape_type"] = shape.get("type", "")
    if (label := node.findtext("data//NodeLabel")) is not None:
        drawing["label"] = label
    return drawing


def _parse_gml(content: str) -> _Graph:
    graphs = _gml_lists(_gml_pairs(content), "graph")
    _check_one_graph(len(graphs))
    nodes, edges = ([*map(_gml_row, _gml_lists(graphs[0], kind))] for kind in ("node", "edge"))
    edges = [{_SOURCE: row.pop("source"), _TARGET: row.pop("target"), **row} for row in edges]
    linked = {row[end] for row in edges for end in (_SOURCE, _TARGET)}
    nodes = [row for row in nodes if row.get("isGroup") != "1" or row["id"] in linked]
    nodes = [{_ID: row.pop("id"), **row} for row in nodes]
    drawing = tuple(name for name in ("isGroup", "gid") if any(name in row for row in nodes))
    return _Graph(nodes, edges, ("directed", "1") in graphs[0], drawing)


def _gml_pairs(content: str) -> _Pairs:
    """The keys and values of a GML file. A value is a word, or a list of such pairs."""
    stack: list[_Pairs] = [[]]
    key = None
    for match in _GML_TOKEN.finditer(content):
        if (token := match[0]).startswith("#"):
            continue
        if key is None and token == "]" and len(stack) > 1:
            stack.pop()
        elif key is None and _GML_KEY.fullmatch(token):
            key = token
        elif key is not None and token == "[":
            inner: _Pairs = []
            stack[-1].append((key, inner))
            stack.append(inner)
            key = None
        elif key is not None and _is_gml_value(key, token):
            stack[-1].append((key, html.unescape(token.strip('"'))))
            key = None
        else:
            line = content.count("\n", 0, match.start()) + 1
            wanted = "a key" if key is None else f"a number or a quoted string for {key!r}"
            raise ValueError(f"line {line} has {token[:40]!r} in place of {wanted}")
    if key is not None or len(stack) > 1:
        raise ValueError("it ends inside a list")
    return stack[0]


def _is_gml_value(key: str, token: str) -> bool:
    is_name = key in ("id", "label", "source", "target") and bool(_GML_KEY.fullmatch(token))
    return (len(token) > 1 and token[0] == '"') or is_number(token) or is_name


def _gml_lists(pairs: _Pairs, name: str) -> list[_Pairs]:
    return [value for key, value in pairs if key == name and isinstance(value, list)]


def _gml_row(pairs: _Pairs) -> _Row:
    """The attributes, but for nested ones such as ``graphics``. A repeated key is a vector."""
    values = collections.defaultdict(list)
    for key, value in pairs:
        if isinstance(value, str):
            values[key].append(value)
    return {key: f"[{', '.join(each)}]" if each[1:] else each[0] for key, each in values.items()}
