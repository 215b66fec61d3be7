"""Splits of a data set: those that come with it, and random ones drawn from a JAX key."""

import itertools
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from numpy.typing import ArrayLike

from mfgnn.arguments import count, positive_finite
from mfgnn.errors import InputError
from mfgnn.graphs.schema import counted
from mfgnn.randomness import numpy_generator

PARTS = ("train", "valid", "test")
_ALIASES = {"val": "valid", "validation": "valid"}


class Splits(Mapping[str, np.ndarray]):
    """A read-only mapping from the parts of a split to indices. Unlike a proxy, it pickles."""

    def __init__(self, parts: Mapping[str, np.ndarray]) -> None:
        self._parts = {name: np.array(part) for name, part in parts.items() if len(part)}
        for indices in self._parts.values():
            indices.flags.writeable = False

    def __getitem__(self, name: str) -> np.ndarray:
        return self._parts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __repr__(self) -> str:
        return repr(self._parts)


def check_splits(given: Mapping[str, ArrayLike], size: int, source: str, example: str) -> Splits:
    """The parts as indices, if they are disjoint sets of indices or masks over the examples."""
    if not isinstance(given, Mapping):
        raise InputError(f"{source}: splits must map 'train', 'valid' and 'test' to indices.")
    parts = {}
    for key, values in given.items():
        name, what = _ALIASES.get(key, key), f"{source}: the split {key!r}"
        if name not in PARTS or name in parts:
            raise InputError(f"{what} is not one of 'train', 'valid' and 'test', each given once.")
        parts[name] = _check_part(np.asarray(values), size, what, example)
    for first, second in itertools.combinations(parts, 2):
        if (shared := np.intersect1d(parts[first], parts[second], assume_unique=True)).size:
            raise InputError(
                f"{source}: the splits {first!r} and {second!r} overlap in "
                f"{counted(len(shared), example)}, the first at index {shared[0]}."
            )
    return Splits({name: parts[name] for name in PARTS if name in parts})


def reindex(splits: Mapping[str, np.ndarray], kept: np.ndarray) -> Splits:
    """The splits of the data set that holds only the examples where ``kept`` is true."""
    position = np.cumsum(kept) - 1
    return Splits({name: position[part[kept[part]]] for name, part in splits.items()})


def _check_part(part: np.ndarray, size: int, what: str, example: str) -> np.ndarray:
    if part.dtype == bool and part.shape == (size,):
        return np.flatnonzero(part)
    if part.ndim != 1 or (part.size and part.dtype.kind not in "iu"):
        raise InputError(
            f"{what} must be a list of integer indices, or a boolean mask over the {size:,} "
            f"{example}s, not {part.dtype} of shape {part.shape}."
        )
    if (outside := part[(part < 0) | (part >= size)]).size:
        raise InputError(
            f"{what} has the index {outside[0]}, but the {size:,} {example}s are numbered from 0."
        )
    part = part.astype(np.int64)
    if (repeated := np.flatnonzero(np.bincount(part) > 1)).size:
        raise InputError(f"{what} has the index {repeated[0]} more than once.")
    return part


def split_indices(
    strata: np.ndarray, fraction: float, key: jax.Array, example: str = "graph"
) -> tuple[np.ndarray, np.ndarray]:
    """Two shuffled parts. The first has that fraction of every stratum, to within one."""
    total = len(strata)
    size = round(positive_finite("The fraction", fraction) * total)
    if not 0 < size < total:
        raise InputError(
            f"A fraction of {fraction} of {total:,} {example}s leaves one part empty. Choose a "
            f"fraction between 0 and 1 that leaves a {example} on each side."
        )
    shuffled, rank = _shuffle(strata, key)
    chosen = (rank + 1) * size // total > rank * size // total
    return shuffled[chosen], shuffled[~chosen]


def fold_indices(
    strata: np.ndarray, k: int, key: jax.Array, example: str = "graph"
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training and test indices of k folds, over which every stratum is spread evenly."""
    k = count("The number of folds", k, least=2)
    if k > len(strata):
        raise InputError(f"{len(strata):,} {example}s cannot make {k:,} folds. Choose fewer folds.")
    shuffled, rank = _shuffle(strata, key)
    return [(shuffled[rank % k != fold], shuffled[rank % k == fold]) for fold in range(k)]


def _shuffle(strata: np.ndarray, key: jax.Array) -> tuple[np.ndarray, np.ndarray]:
    """A random order, and the rank of each of its entries in a list grouped by stratum."""
    rng = numpy_generator(key)
    shuffled = rng.permutation(len(strata))
    # A second shuffle keeps the order within a part independent of its members.
    mixed = rng.permutation(len(strata))
    rank = np.empty_like(shuffled)
    # Missing labels sort last. Several targets sort by which are missing, and then by value.
    columns = strata[shuffled[mixed]].reshape(len(strata), -1).T[::-1]
    rank[mixed[np.lexsort([*columns, *(columns != columns)])]] = np.arange(len(strata))
    return shuffled, rank
