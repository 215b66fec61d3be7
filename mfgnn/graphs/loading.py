"""Loads a data set from a path or a name, and downloads the known TU data sets."""

import dataclasses
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from mfgnn.arguments import choose
from mfgnn.errors import InputError, warn
from mfgnn.graphs.building import build_dataset
from mfgnn.graphs.dataset import GraphDataset
from mfgnn.graphs.generators import NUM_GRAPHS, SOURCES
from mfgnn.graphs.preprocessing import RawGraphs, schema_of
from mfgnn.graphs.readers import dgcnn, text, tu
from mfgnn.graphs.schema import Symbol

# The first reader that accepts a path reads it.
READERS = (tu, dgcnn)

_TU_URL = "https://www.chrsmrrs.com/graphkerneldatasets"
_TIMEOUT_SECONDS = 30
# The collection publishes no checksums. These SHA-256 values are those that GraphDatasets.jl pins.
CHECKSUMS: dict[str, str | None] = {
    "PROTEINS": "2da8de15284b88edabca2888ce5444d62f364ed41159260977088c4e53d4d848",
    "MUTAG": "c419bdc853c367d2d83da4973c45100954ae15e10f5ae2cddde6ca431f8207f6",
    "IMDB-BINARY": "b291ec8b26d85c70faa2ba0a2433e1f407ed2ef5d0fc072d36b9a95e49a1bb27",
    "Fingerprint": "6c53fc4e71a26b192681375b7a860afd49a24367cb1a15bda6b57067c467154d",
    **dict.fromkeys(["AIDS", "Cuneiform", "DD", "ENZYMES", "IMDB-MULTI", "Mutagenicity"]),
    **dict.fromkeys(["NCI1", "NCI109", "PROTEINS_full", "PTC_MR", "REDDIT-BINARY"]),
}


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
    ignore_unknown_node_labels: bool = False,
    ignore_labels: bool = False,
    key: jax.Array | None = None,
) -> GraphDataset:
    """Loads a data set of graphs from a path or by name.

    Edges are made undirected, duplicates are merged and self-loops are dropped. Node labels are
    one-hot encoded.

    Args:
        source: A TU folder or zip file, a text file in the format of DGCNN, or a name in any
            letter case: ``"learnable"`` (1,000 graphs of `CorePeriphery`); the synthetic sets
            ``"SBM-1"``, ``"SBM-2"``, ``"SBM-3"``, ``"ER-4"`` and ``"ER-5"`` of Aminian et al.; or a
            known TU data set such as ``"PROTEINS"``, which is downloaded once. An existing path
            takes precedence over a name.
        like: A data set or a trained model whose feature columns, scaling and classes to use.
        attributes: Whether to use node attributes in addition to node labels. Without node labels
            they are always used.
        scale: Whether to standardise the attributes and rescale every feature row to norm ≤ 1.
        classes: Two raw classes to keep, of which the larger becomes +1.
        one_vs_rest: A raw class that becomes +1, while all others become −1.
        regression: Whether integer labels are real-valued targets and not classes.
        drop_empty: Whether to drop graphs with no nodes, which are otherwise an error.
        ignore_edge_weights: Whether to give every edge the weight 1. Other weights are otherwise
            an error.
        ignore_unknown_node_labels: Whether a node label that ``like`` has no column for gives zeros
            in all those columns, with a warning. It is otherwise an error.
        ignore_labels: Whether to leave the graphs' own labels out, for prediction. A TU data set
            may also have none.
        key: A JAX random key, to draw another sample of a synthetic set. Without it a name always
            gives the same data set.

    Returns:
        A `GraphDataset`.

    Raises:
        ValueError: If the source is not found, cannot be downloaded, or is malformed. For a bad
            line the message gives the file and the line number.

    Warns:
        UserWarning: If there are no node features, so that they are made from the degrees; if edge
            attributes are left out; or if the files look truncated or mistyped.

    Examples:
        >>> data = mf.load("ER-5")
        >>> len(data), data.num_nodes, data.num_features
        (200, 4000, 16)

        New graphs get the feature columns and classes of the training set through ``like``:

        >>> new = mf.load("ER-5", like=data, key=jax.random.key(1))
        >>> new.schema == data.schema
        True

    References:
        Morris, Kriege, Bause, Kersting, Mutzel and Neumann, "TUDataset: A collection of benchmark
        datasets for learning with graphs", 2020.

        Zhang, Cui, Neumann and Chen, "An end-to-end deep learning architecture for graph
        classification", 2018.

        Aminian, He, Reinert, Szpruch and Cohen, "Generalization error of graph neural networks in
        the mean-field regime", 2024.
    """
    if sum(option is not None for option in (like, classes, one_vs_rest)) > 1:
        raise InputError("like, classes and one_vs_rest each fix the classes. Give only one.")
    if classes is not None and (isinstance(classes, str | int) or len(classes) != 2):
        raise InputError(f"classes must be two raw classes, such as (1, 2), not {classes!r}.")
    found = _locate(source)
    if isinstance(found, Path):
        if key is not None:
            raise InputError(f"key only applies to a synthetic data set, and {source} is not one.")
        schema = None if like is None else schema_of(like)
        read_attributes = attributes or bool(getattr(schema, "attributes", ()))
        real_targets = not schema.from_classes if schema and schema.classes is None else regression
        raw = _read(found, attributes=read_attributes, regression=real_targets)
    else:
        raw = _generate(found, jax.random.key(0) if key is None else key)
    if ignore_labels:
        raw = dataclasses.replace(raw, targets=None)
    elif raw.targets is None and like is None:
        warn(f"{source} has no file {raw.name}_graph_labels.txt, so it serves only for prediction.")
    data = build_dataset(
        raw,
        like=like,
        attributes=attributes,
        scale=scale,
        regression=regression,
        drop_empty=drop_empty,
        ignore_edge_weights=ignore_edge_weights,
        ignore_unknown_node_labels=ignore_unknown_node_labels,
    )
    assert isinstance(data, GraphDataset)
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
    given = os.fspath(source)
    path = Path(os.path.expanduser(given))
    names = [*SOURCES, *CHECKSUMS]
    # A folder of results that is named after a data set must not hide that data set.
    is_name = given.lower() in map(str.lower, names)
    if os.path.exists(path) and not (is_name and path.is_dir() and not tu.find_sets(path)):
        return path
    if path.name != given or path.suffix:
        raise InputError(f"There is no file or folder {given}. Check the path.")
    name = choose("file, folder or data set", given, names)
    return name if name in SOURCES else _download(name)


def _read(path: Path, *, attributes: bool, regression: bool) -> RawGraphs:
    reader = next(reader for reader in READERS if reader.accepts(path))
    try:
        return reader.read(path, attributes=attributes, regression=regression)
    except text.UnknownFormatError as error:
        formats = ", or ".join(each.DESCRIPTION for each in READERS)
        raise InputError(
            f"{error} Give {formats}. Unpack any other archive first. Read other formats in "
            "Python, and pass the graphs to GraphDataset.from_arrays or from_networkx."
        ) from None


def _generate(name: str, key: jax.Array) -> RawGraphs:
    data = SOURCES[name].sample(key, NUM_GRAPHS[name])
    return RawGraphs(
        source=name,
        name=name,
        n_node=data.graphs.n_node,
        senders=data.graphs.senders,
        receivers=data.graphs.receivers,
        targets=data.raw_labels,
        attributes=data.graphs.nodes,
    )


def _download(name: str) -> Path:
    """The cached zip of a known data set, downloaded first if it is not there.

    ``MFGNN_CACHE`` sets the cache folder, and ``MFGNN_DATA_URL`` the address of a mirror.
    """
    import pooch

    folder = Path(os.environ.get("MFGNN_CACHE") or pooch.os_cache("mfgnn")).expanduser()
    path = folder / f"{name}.zip"
    # A copy that the user put here may be repacked, so only downloads are verified.
    if path.exists():
        return path
    url = f"{(os.environ.get('MFGNN_DATA_URL') or _TU_URL).rstrip('/')}/{name}.zip"

    def downloader(url: str, target: str, registry: object) -> None:
        pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)(url, target, registry)
        if not zipfile.is_zipfile(target):
            raise OSError("the reply is not a zip file")

    try:
        pooch.retrieve(url, CHECKSUMS[name], fname=path.name, path=folder, downloader=downloader)
    except OSError as error:
        raise InputError(
            f"Could not download {name} ({_failure_reason(error)}). Fetch {url} yourself and save "
            f"it as {path}, or give the path of a copy."
        ) from None
    except ValueError:
        raise InputError(
            f"The download of {url} does not have the known checksum, so it was discarded. If you "
            f"trust it, fetch it yourself and save it as {path}."
        ) from None
    return path


def _failure_reason(error: OSError) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP status {response.status_code}"
    return "no connection" if hasattr(error, "request") else str(error)
