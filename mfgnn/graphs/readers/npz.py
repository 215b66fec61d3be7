"""One graph with node labels in a NumPy archive, in the layout of Shchur or of Platonov et al."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from mfgnn.errors import InputError, warn
from mfgnn.graphs.preprocessing import numbered_attributes
from mfgnn.graphs.raw import RawGraphs
from mfgnn.graphs.readers import files
from mfgnn.graphs.readers.conventions import IGNORE_INDEX, mask_unlabelled, read_split
from mfgnn.graphs.readers.options import ReadOptions, spell
from mfgnn.graphs.schema import format_values

DESCRIPTION = "an .npz file of one graph"
OPTIONS = ("split",)
MAX_COLUMNS = 1_000_000


def accepts(path: Path) -> bool:
    """Whether the path is a NumPy archive."""
    return path.is_file() and path.suffix.lower() == ".npz"


def read(path: Path, options: ReadOptions) -> RawGraphs:
    """Reads the graph as a node task."""
    advice = "Pass its arrays to NodeDataset.from_arrays."
    with files.open_zip(path, files.MAX_FILE_BYTES, advice) as archive:
        arrays = _Arrays(path, archive)
        if "adj_indptr" in arrays.members:
            fields = _read_csr_layout(arrays, options)
        elif "edges" in arrays.members:
            fields = _read_edge_list_layout(arrays, options)
        else:
            raise files.UnknownFormatError(
                f"{path} has neither the array 'adj_indptr' nor 'edges', but "
                f"{format_values(arrays.members) or 'none at all'}."
            )
        splits = _read_split(arrays, int(fields["n_node"][0]), options.split)
    width = 0 if fields["attributes"] is None else fields["attributes"].shape[1]
    if width > MAX_COLUMNS:
        raise InputError(f"{path} has {width:,} features, over the limit of {MAX_COLUMNS:,}.")
    if fields["targets"] is not None and not options.regression:
        fields["targets"] = mask_unlabelled(fields["targets"], options.schema)
    return RawGraphs(
        source=str(path),
        name=path.stem,
        node_task=True,
        attribute_names=numbered_attributes(width),
        splits=splits,
        **fields,
    )


class _Arrays:
    """The arrays of an archive, each read only when it is asked for."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path, self._archive = path, archive
        # Some copies of the CSR layout spell "adj_data" as "adj_matrix.data".
        self.members = {
            member.removesuffix(".npy").replace("_matrix.", "_"): member
            for member in archive.namelist()
        }

    def get(self, name: str, kinds: str = "biuf", *, needed: bool = True) -> Any:
        """An array with a dtype of these kinds, or None if it is absent or an unneeded pickle."""
        if name not in self.members:
            return None
        with files.reading(self.path), self._archive.open(self.members[name]) as stream:
            try:
                array = np.lib.format.read_array(stream, allow_pickle=False)
            except (ValueError, MemoryError) as error:
                if "allow_pickle" not in str(error):
                    raise self.error(name, f"is damaged: {error}.") from None
                problem = (
                    "holds pickled Python objects, which are never read since they can run code."
                )
                if needed:
                    raise self.error(name, f"{problem} Save it as numbers or strings.") from None
                warn(f"{self.path}: the array {name!r} {problem} It is left out.")
                return None
        if array.dtype.kind not in kinds:
            wanted = "numbers" if "f" in kinds else "integers"
            raise self.error(name, f"must hold {wanted}, not {array.dtype}.")
        return array.astype(str) if array.dtype.kind == "S" else array

    def per_node(self, name: str, num_nodes: int, kinds: str = "biuf", needed: bool = True) -> Any:
        """As `get`, for an array with one row for each node."""
        array = self.get(name, kinds, needed=needed)
        if array is not None and (array.shape[:1] != (num_nodes,) or array.ndim > 2):
            raise self.error(name, f"has shape {array.shape}, and there are {num_nodes:,} nodes.")
        return array

    def matrix(self, prefix: str) -> scipy.sparse.csr_array:
        """The sparse matrix whose CSR parts have this prefix."""
        parts = {}
        for part in ("data", "indices", "indptr", "shape"):
            parts[part] = self.get(f"{prefix}_{part}", "biuf" if part == "data" else "iu")
            if parts[part] is None:
                raise self.error(f"{prefix}_{part}", "is missing.")
        shape = tuple(parts.pop("shape").ravel().tolist())
        try:
            matrix = scipy.sparse.csr_array(tuple(parts.values()), shape=shape)
            matrix.check_format(full_check=True)
            if matrix.ndim != 2 or matrix.nnz != len(parts["data"]):
                raise ValueError("the shape and the index pointer must cover all entries")
        except ValueError as error:
            raise InputError(
                f"{self.path}: the arrays {prefix}_* are not a matrix in CSR form: {error}."
            ) from None
        return matrix

    def error(self, name: str, problem: str) -> InputError:
        return InputError(f"{self.path}: the array {name!r} {problem}")


def _read_csr_layout(arrays: _Arrays, options: ReadOptions) -> dict[str, Any]:
    adjacency = arrays.matrix("adj")
    num_nodes = adjacency.shape[0]
    if adjacency.shape[1] != num_nodes:
        raise arrays.error("adj_shape", f"is {adjacency.shape}, which is not square.")
    features = _as_columns(arrays.per_node("attr_matrix", num_nodes))
    if "attr_indptr" in arrays.members:
        features = arrays.matrix("attr")
        if features.shape[0] != num_nodes:
            raise arrays.error("attr_shape", f"is {features.shape}, for {num_nodes:,} nodes.")
    entries = adjacency.tocoo()
    return {
        "n_node": np.array([num_nodes]),
        "senders": entries.row,
        "receivers": entries.col,
        "edge_weights": entries.data,
        "directed": True,
        "attributes": features,
        "targets": None if options.ignore_labels else _read_named_labels(arrays, num_nodes),
        "ids": arrays.per_node("node_names", num_nodes, "iufUS", needed=False),
    }


def _read_named_labels(arrays: _Arrays, num_nodes: int) -> np.ndarray | None:
    labels = arrays.per_node("labels", num_nodes, "biufUS")
    if labels is None or labels.dtype.kind not in "iu" or labels.ndim > 1:
        return labels
    if (names := arrays.get("class_names", "iufUS", needed=False)) is None:
        return labels
    labels = np.where(labels == IGNORE_INDEX, -1, labels.astype(np.int64))
    if (unnamed := labels[(labels < -1) | (labels >= names.size)]).size:
        raise arrays.error("class_names", f"has no name for the label {unnamed[0]}.")
    # The label −1 takes the last entry, and so is missing.
    return np.array([*names.ravel().tolist(), None], object)[labels]


def _read_edge_list_layout(arrays: _Arrays, options: ReadOptions) -> dict[str, Any]:
    features = arrays.get("node_features")
    per_node = arrays.get("node_labels", "biufUS") if features is None else features
    if per_node is None or per_node.ndim not in (1, 2):
        raise InputError(
            f"{arrays.path} needs the array 'node_features' or 'node_labels', with one row for "
            "each node."
        )
    num_nodes, edges = len(per_node), arrays.get("edges", "iu")
    if edges.ndim != 2 or edges.shape[1] != 2:
        raise arrays.error("edges", f"has shape {edges.shape}. Give one row of two nodes an edge.")
    if (outside := np.argwhere((edges < 0) | (edges >= num_nodes))).size:
        row, side = outside[0]
        problem = f"has node {edges[row, side]} in row {row}. The nodes are 0 to {num_nodes - 1}."
        raise arrays.error("edges", problem)
    labels = None if options.ignore_labels else arrays.per_node("node_labels", num_nodes, "biufUS")
    weights = arrays.get("edge_weights" if "edge_weights" in arrays.members else "edge_weight")
    return {
        "n_node": np.array([num_nodes]),
        "senders": edges[:, 0].astype(np.int64),
        "receivers": edges[:, 1].astype(np.int64),
        "directed": None,
        "edge_weights": None if weights is None else weights.ravel(),
        "edge_attributes": _as_columns(arrays.get("edge_features", needed=False)),
        "attributes": _as_columns(features),
        "targets": labels,
    }


def _as_columns(features: np.ndarray | None) -> np.ndarray | None:
    if features is None or features.ndim == 2:
        return features
    return features.reshape(*features.shape[:1] or (1,), int(np.prod(features.shape[1:])))


def _read_split(arrays: _Arrays, num_nodes: int, split: str | None) -> dict[str, np.ndarray]:
    if split is not None and not split.isdecimal():
        raise InputError(f"{arrays.path} has no split {split}. Its splits are numbered from 0.")
    splits = read_split(arrays.get, num_nodes, int(split or 0), str(arrays.path), node_axis=1)
    if split is not None and not splits:
        raise InputError(f"{arrays.path} holds no split. Leave out {spell('split')}.")
    return splits
