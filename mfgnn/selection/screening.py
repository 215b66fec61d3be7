"""Searches the structure and the scales of a network in the lazy limit, by least squares.

It is greedy: a few structures for the nodes; then fingerprints, and their share of the kernel; and
then, unless the nodes matter little, one option of the nodes at a time. Cheaper networks come
first, and a later one must be clearly better.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from mfgnn.arrays import Tensor, next_power_of_two
from mfgnn.embedding.embed import fingerprints_of, host_factors
from mfgnn.embedding.factors import Factors, stacked
from mfgnn.embedding.kernel import (
    activation_covariance,
    activation_means,
    feature_covariance,
    feature_means,
    scaled,
)
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.nodes import NodeDataset
from mfgnn.measure.density import MarginalDensity
from mfgnn.measure.lazy import why_no_kernel
from mfgnn.measure.problem import Problem
from mfgnn.model.fingerprints import Fingerprint
from mfgnn.model.networks import Network, column_scales, without_fingerprint
from mfgnn.model.node_embeddings import MAX_DENSE_ENTRIES
from mfgnn.progress import Progress
from mfgnn.selection.candidates import Candidate, rounded
from mfgnn.selection.least_squares import LeastSquares, RidgeFit
from mfgnn.solvers.lazy import random_features

GRAPH_STRUCTURES = {"filter": ("sum", "sym"), "hops": ((0, 1),), "readout": ("sum", "mean")}
NODE_STRUCTURES = {"filter": ("sym", "rw"), "hops": ((1,), (0,), (2,), (0, 1), (0, 1, 2))}
# The hops that are tried next, for as long as that helps.
_DEEPER: dict[tuple[int, ...], tuple[int, ...]] = {
    (0, 1): (0, 1, 2),
    (0, 1, 2): (0, 1, 2, 3),
    (1,): (2,),
    (2,): (4,),
    (4,): (8,),
    (8,): (16,),
}
_DEPTHS = (1, 2, 3, 6)
# The nodes' shares of the kernel's variance. The depth of the fingerprint is chosen at the first.
_SHARES = (0.9, 0.5, 0.1)
# The rms norms of z and of a fingerprint, and the most doublings or halvings of the former.
_NODE_NORM, _FINGERPRINT_NORM, _MAX_DOUBLINGS = 4.0, 3.0, 4
# A fingerprint has n²/256 entries, within these limits. Collisions are noise, which matters more
# where more graphs resolve finer differences: NCI1 loses three points of accuracy at 4,096.
_PAIRS_PER_ENTRY, _MIN_SIZE, _MAX_SIZE = 256, 2**10, 2**15
_MAX_DEGREE_BINS = 32
# What makes a network dearer must lower the risk by this share: a fingerprint that is so many times
# as long, or more than the least share of the nodes, whose options are then searched further.
_MIN_GAIN, _LONGER = 0.02, 8
# Beyond this many types, random neurons estimate a kernel in a tenth of the time.
_MAX_TYPES = 2**15
# Edges × features, at which PageRank takes some ten seconds.
_MAX_PAGERANK_WORK = 2**27


class Design(NamedTuple):
    """A network, before its intercept and the weight of its fingerprint follow from its kernel."""

    nodes: Network
    fingerprint: Fingerprint | None = None
    share: float | None = None
    """That of the nodes in the variance, or None to keep the fingerprint's own weight."""


def _lengthened(design: Design) -> Design:
    assert design.fingerprint is not None
    size = min(_LONGER * design.fingerprint.size, _MAX_SIZE)
    return design._replace(fingerprint=dataclasses.replace(design.fingerprint, size=size))


class _Moments(NamedTuple):
    """Those of one part of H under the prior."""

    means: Tensor
    covariance: Tensor


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Screening:
    """The search on one data set.

    Attributes:
        problem: The whole training set, with the prior, the loss, and a network whose other options
            every candidate shares.
        fixed: The names of those of its options that are not searched.
        samples: Some training examples, and then any validation examples.
        least_squares: The fit to their labels.
    """

    problem: Problem
    fixed: frozenset[str]
    samples: tuple[Dataset, ...]
    least_squares: LeastSquares
    _found: dict[Design, tuple[Network, RidgeFit]] = dataclasses.field(default_factory=dict)
    _factors: dict[Network, Factors] = dataclasses.field(default_factory=dict)
    _known: dict[Network | Fingerprint, _Moments] = dataclasses.field(default_factory=dict)

    def run(self, bar: Progress) -> list[Candidate]:
        """All candidates, with the best one first."""

        def best_of(designs: Iterable[Design], best: Design | None = None) -> Design:
            for design in designs:
                if best is None or self._fit(design).beats(self._fit(best)):
                    best = design
                bar.update(len(self._found), detail=f"risk {self._fit(best).score:.4g}")
            assert best is not None
            return best

        def changed(design: Design, **changes: Any) -> Design:
            return design._replace(nodes=self._scaled(design.nodes, **changes))

        def with_degrees(best: Design) -> Design:
            if "degree_bins" in self.fixed or best.nodes.degree_bins:
                return best
            return best_of([changed(best, degree_bins=self._degree_bins)], best)

        start = Design(without_fingerprint(self._template), self._template.fingerprint)
        best = best_of(changed(start, **changes) for changes in self._structures())
        nodes_matter = True
        if "fingerprint" not in self.fixed:
            mixed = best_of(Design(best.nodes, each, _SHARES[0]) for each in self._fingerprints())
            shared = best_of(mixed._replace(share=share) for share in _SHARES)
            nodes_matter = self._gains(shared, shared._replace(share=_SHARES[-1]))
            longer = _lengthened(shared)
            best = best_of([longer if self._gains(longer, shared) else shared], best)
        if nodes_matter or not best.fingerprint:
            # Other features would have to be filtered through every hop of a whole graph again.
            is_nodes = isinstance(self.samples[0], NodeDataset)
            best = with_degrees(best) if is_nodes else best
            while "hops" not in self.fixed and (hops := _DEEPER.get(best.nodes.hops)):
                if best is (best := best_of([changed(best, hops=hops)], best)):
                    break
            best = best if is_nodes else with_degrees(best)
            for factor in () if "input_scale" in self.fixed else (2, 1 / 2):
                first = best
                for _ in range(_MAX_DOUBLINGS):
                    scale = rounded(factor * best.nodes.input_scale)
                    if best is (best := best_of([changed(best, input_scale=scale)], best)):
                        break
                if best is not first:
                    break
        self._factors.clear()
        self._known.clear()
        ranked = sorted(self._found, key=lambda design: (design != best, self._fit(design).score))
        return [self._candidate(*self._found[design]) for design in ranked]

    @property
    def num_structures(self) -> int:
        """The filters, hops and readouts that `run` can reach on any sample."""
        reached = set()
        for changes in self._structures(every=True):
            hops = changes.pop("hops", ())
            reached.add((hops, *changes.values()))
            while hops := _DEEPER.get(hops, ()):
                reached.add((hops, *changes.values()))
        return len(reached)

    def rms_norm(self, model: Network) -> float:
        """That of the node embeddings of a network, at an input scale of 1."""
        factors = self._unscaled(without_fingerprint(model))
        squares = factors.pooling.sum(axis=0) @ np.square(factors.types, dtype=float).sum(axis=1)
        return math.sqrt(squares / self._sizes.sum()) or 1

    @property
    def _template(self) -> Network:
        assert isinstance(self.problem.model, Network)
        return self.problem.model

    def _structures(self, *, every: bool = False) -> list[dict[str, Any]]:
        """The first candidates; or ``every`` one that other data of this kind could get."""
        data, is_nodes = self.samples[0], isinstance(self.samples[0], NodeDataset)
        options: dict[str, Any] = NODE_STRUCTURES if is_nodes else GRAPH_STRUCTURES
        found = [dict(zip(options, x, strict=True)) for x in itertools.product(*options.values())]
        if not is_nodes and (every or data.schema.attributes):
            found.append({"filter": "sym", "hops": (1,), "readout": "mean"})
        is_small = data.num_edges * data.num_features <= _MAX_PAGERANK_WORK
        is_small &= data.num_nodes * data.num_features <= MAX_DENSE_ENTRIES
        if is_nodes and (every or is_small):
            found.append({"filter": "ppr", "hops": (1,)})
        # Hop 0 alone is the same under every filter.
        found = [x for x in found if x["hops"] != (0,) or x["filter"] == found[0]["filter"]]
        # Graphs without features of their own have little but their degrees.
        bins = {"degree_bins": 0 if data.schema.max_degree is None else self._degree_bins}
        return [{k: v for k, v in (x | bins).items() if k not in self.fixed} for x in found]

    def _fingerprints(self) -> list[Fingerprint]:
        size = next_power_of_two(len(self.problem.labels) ** 2 // _PAIRS_PER_ENTRY + 1)
        scale = rounded(_FINGERPRINT_NORM / math.sqrt(self.samples[0].example_sizes.mean()))
        size = min(max(size, _MIN_SIZE), _MAX_SIZE)
        return [Fingerprint(depth=depth, size=size, scale=scale) for depth in _DEPTHS]

    @property
    def _degree_bins(self) -> int:
        degrees = np.bincount(self.samples[0].graphs.receivers, minlength=1)
        return min(int(degrees.max()) + 1, _MAX_DEGREE_BINS)

    def _scaled(self, model: Network, **changes: Any) -> Network:
        """The network with these changes, and with a first input scale unless it has its own."""
        model = dataclasses.replace(model, **changes)
        if "input_scale" in {*self.fixed, *changes}:
            return model
        return dataclasses.replace(model, input_scale=rounded(_NODE_NORM / self.rms_norm(model)))

    def _fit(self, design: Design) -> RidgeFit:
        if design not in self._found:
            model, kernel = self._with_kernel(design)
            self._found[design] = model, self.least_squares.fit(kernel)
        return self._found[design][1]

    def _gains(self, design: Design, other: Design) -> bool:
        return self._fit(design).score < (1 - _MIN_GAIN) * self._fit(other).score

    def _with_kernel(self, design: Design) -> tuple[Network, Tensor]:
        model, (means, covariance) = design.nodes, self._node_moments(design.nodes)
        if fingerprint := design.fingerprint:
            own, weight = self._fingerprint_moments(fingerprint), fingerprint.weight
            if design.share is not None:
                ratio = (self._variance(covariance) or 1) / (self._variance(own.covariance) or 1)
                weight = rounded(math.sqrt(ratio * (1 - design.share) / design.share))
            fingerprint = dataclasses.replace(fingerprint, weight=weight)
            model = dataclasses.replace(model, fingerprint=fingerprint)
            means, covariance = means + weight * own.means, covariance + weight**2 * own.covariance
        if "intercept" not in self.fixed:
            size = math.sqrt(np.mean(covariance.diagonal() + means**2)) or 1
            model = dataclasses.replace(model, intercept=rounded(size * self._relative_offset))
        means = means + model.intercept
        return model, self._density(model, 0).output.variance * (
            covariance + np.outer(means, means)
        )

    def _variance(self, covariance: Tensor) -> float:
        """The part of the kernel's diagonal that tells examples apart."""
        own = float(covariance.diagonal().mean())
        return max(own - float(covariance.mean()), 1e-6 * own)

    @functools.cached_property
    def _relative_offset(self) -> float:
        """1, or more if the mean of real targets is far above their spread."""
        labels = np.ma.masked_invalid(self.least_squares.labels.astype(float))
        offset = np.linalg.norm(labels.mean(0)) / (np.linalg.norm(labels.std(0)) or 1)
        return float(np.clip(offset, 1, 100)) if self.problem.schema.has_real_targets else 1.0

    def _node_moments(self, model: Network) -> _Moments:
        summed = dataclasses.replace(model, readout="sum", intercept=0)
        if summed not in self._known:
            factors = self._unscaled(model)
            types = factors.types * column_scales(model, factors.types.shape[1])
            self._known[summed] = self._moments(Factors(types, factors.pooling, summed))
        means, covariance = self._known[summed]
        if model.readout == "sum":
            return _Moments(means, covariance)
        return _Moments(means / self._sizes, covariance / np.outer(self._sizes, self._sizes))

    def _fingerprint_moments(self, fingerprint: Fingerprint) -> _Moments:
        if fingerprint not in self._known:
            model = dataclasses.replace(self._template, fingerprint=fingerprint, intercept=0)
            types = scipy.sparse.vstack([fingerprints_of(model, each) for each in self.samples])
            factors = Factors(types, scipy.sparse.eye_array(types.shape[0], format="csr"), model)
            self._known[fingerprint] = self._moments(factors)
        return self._known[fingerprint]

    def _moments(self, factors: Factors) -> _Moments:
        problem, model, (num_types, dimension) = self.problem, factors.model, factors.types.shape
        density = self._density(model, dimension)
        if num_types > _MAX_TYPES or why_no_kernel(model, problem.prior, problem.num_outputs):
            features = random_features(problem, factors) / math.sqrt(density.output.variance)
            centred = features - features.mean(axis=1, keepdims=True)
            return _Moments(features.sum(axis=1) / features.shape[1] ** 0.5, centred @ centred.T)
        factors = scaled(factors, density.prior_scale)
        if scipy.sparse.issparse(types := factors.types):
            return _Moments(
                activation_means(model, types), activation_covariance(model, types, types)
            )
        return _Moments(feature_means(factors), feature_covariance(factors))

    def _density(self, model: Network, dimension: int) -> MarginalDensity:
        return MarginalDensity.of(model, self.problem.prior, self.problem.num_outputs, dimension)

    def _unscaled(self, model: Network) -> Factors:
        """The factors of all the examples, with the sum readout and scales of 1."""
        plain = dataclasses.replace(
            model, readout="sum", input_scale=1, bias_scale=None, intercept=0, output_scale=1
        )
        if plain not in self._factors:
            parts = (host_factors(plain, each) for each in self.samples)
            self._factors[plain] = functools.reduce(stacked, parts)
        return self._factors[plain]

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        return np.concatenate([each.example_sizes for each in self.samples]).astype(float)

    def _candidate(self, model: Network, fit: RidgeFit) -> Candidate:
        problem, size, accuracy = self.problem, self.least_squares.size, None
        if problem.schema.classes is not None:
            is_right = (
                problem.loss.predicted_label(fit.predictions) == self.least_squares.labels[:size]
            )
            accuracy = float(np.average(is_right, weights=self.least_squares.weights[:size]))
        return Candidate(
            model=model,
            alpha=fit.stiffness * len(problem.labels),
            risk=fit.risk,
            valid_risk=fit.valid_risk,
            accuracy=accuracy,
            num_parameters=fit.num_parameters,
            method="least squares",
        )
