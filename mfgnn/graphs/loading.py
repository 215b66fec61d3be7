"""The front door: a data set from a path or a name."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from mfgnn.arguments import choose
from mfgnn.errors import InputError
from mfgnn.graphs import download, text, tu
from mfgnn.graphs.assembly import assemble
from mfgnn.graphs.dataset import GraphDataset
from mfgnn.graphs.generators import NUM_GRAPHS, SOURCES
from mfgnn.graphs.raw import RawGraphs
from mfgnn.graphs.schema import Schema, Symbol
from mfgnn.graphs.single_file import FORMATS, read_single_file


def load(
    source: str | os.PathLike[str],
    *,
    like: Any = None,
    attributes: bool = False,
    scale: bool = False,
    classes: Sequence[Symbol] | None = None,
    one_vs_rest: Symbol | None = None,
    regression: bool = False,
    drop_empty: bool = False,
    ignore_edge_weights: bool = False,
    key: jax.Array | None = None,
) -> GraphDataset:
    """Reads a data set.

    Args:
        source: a TU folder or zip, a single-file text set, or a name in any letter case:
            ``"learnable"``, the paper's ``"SBM-1"``, ``"SBM-2"``, ``"SBM-3"``, ``"ER-4"`` and
            ``"ER-5"``, or a known TU set such as ``"PROTEINS"``, which is downloaded once.
            A path that exists comes before a name.
        like: a data set or a trained model whose feature columns, scaling and classes to use.
        attributes: whether to use node attributes that come beside node labels. Without node
            labels they are always used.
        scale: whether to standardise the attributes and shrink every feature row to norm ≤ 1.
        classes: two raw classes to keep, of which the larger becomes +1.
        one_vs_rest: a raw class that becomes +1, while all others become −1.
        regression: whether whole-numbered labels are real-valued targets and not classes.
        drop_empty: whether to leave out graphs with no nodes, which are otherwise refused.
        ignore_edge_weights: whether to count weighted edges as 1, which are otherwise refused.
        key: draws another sample of a synthetic set. Without it a name is one fixed data set.
    """
    if sum(option is not None for option in (like, classes, one_vs_rest)) > 1:
        raise InputError("like, classes and one_vs_rest each fix the classes. Give only one.")
    if classes is not None and (isinstance(classes, str | int) or len(classes) != 2):
        raise InputError(f"classes must be two raw classes, such as (1, 2), not {classes!r}.")
    found = _locate(source)
    if isinstance(found, Path):
        if key is not None:
            raise InputError(f"key only varies a synthetic set, and {source} is not one.")
        schema = getattr(like, "schema", like)
        wanted = attributes or bool(getattr(schema, "attributes", ()))
        like_real = isinstance(schema, Schema) and schema.classes is None
        real = not schema.from_classes if like_real else regression
        name, raw = _read(found, attributes=wanted, regression=real)
    else:
        name, raw = found, _generate(found, jax.random.key(0) if key is None else key)
    parts = assemble(
        raw,
        like=like,
        attributes=attributes,
        scale=scale,
        regression=regression,
        drop_empty=drop_empty,
        ignore_edge_weights=ignore_edge_weights,
    )
    data = GraphDataset(*parts, name)
    if classes is not None:
        return data.select_classes(*classes)
    return data if one_vs_rest is None else data.one_vs_rest(one_vs_rest)


def _locate(source: str | os.PathLike[str]) -> Path | str:
    """The path to read, or the name of a synthetic set."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputError(
            f"load takes a path or a name, not {source!r:.40}. For graphs in memory, use the "
            "from_ methods of GraphDataset."
        )
    typed = os.fspath(source)
    path = Path(os.path.expanduser(typed))
    names = [*SOURCES, *download.CHECKSUMS]
    # A folder of results that is named after a data set must not hide that data set.
    is_name = typed.lower() in map(str.lower, names)
    if os.path.exists(path) and not (is_name and path.is_dir() and not tu.find_sets(path)):
        return path
    if path.name != typed or path.suffix:
        raise InputError(f"There is no file or folder {typed}. Check the path.")
    name = choose("file, folder or data set", typed, names)
    return name if name in SOURCES else download.fetch(name)


def _read(path: Path, *, attributes: bool, regression: bool) -> tuple[str, RawGraphs]:
    if path.is_dir():
        return tu.read_folder(path, attributes=attributes, regression=regression)
    if path.suffix.lower() == ".zip":
        return tu.read_zip(path, attributes=attributes, regression=regression)
    if tu.part_of(path.name):
        return tu.read_part(path, attributes=attributes, regression=regression)
    try:
        return path.stem, read_single_file(path, attributes=attributes)
    except text.NotTextError:
        if path.suffix.lower() == ".txt":
            raise
        raise InputError(f"{path} is not in a format that mfgnn reads. {FORMATS}") from None


def _generate(name: str, key: jax.Array) -> RawGraphs:
    data = SOURCES[name].sample(key, NUM_GRAPHS[name])
    return RawGraphs(
        source=name,
        n_node=data.graphs.n_node,
        senders=data.graphs.senders,
        receivers=data.graphs.receivers,
        targets=data.raw_labels,
        attributes=data.graphs.nodes,
    )
