"""The constants in the bounds: limits on the graphs, the neuron and the loss."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from mfgnn.arguments import choose, overridden
from mfgnn.arrays import float64
from mfgnn.embedding.one_off import host_outputs
from mfgnn.errors import InputError
from mfgnn.graphs import batches
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.nodes import NodeDataset
from mfgnn.measure.problem import Problem, check_problem
from mfgnn.model.activations import BuiltInActivation
from mfgnn.model.filters import (
    Degrees,
    Filter,
    NormLimit,
    filter_matrix,
    filter_of,
    host_product,
    is_local,
    row_sum_limit,
)
from mfgnn.model.losses import Loss, LossLimits
from mfgnn.model.networks import (
    GCN,
    MPGNN,
    Network,
    activation_of,
    column_scales,
    fingerprint_size,
    split,
)
from mfgnn.model.neuron import Model, Neuron, Params, template_for
from mfgnn.model.standardisation import Scaling, scaled_features, scaled_weights
from mfgnn.model.vector_losses import VectorLoss, limits_of, lines_of_predictions

FORMS = ("pooled", "filter_norm", "degree_ratio")
FITTED_FEATURES = ("feature_scaling", "weight_scale", "node_labels", "target_scaling")
GRAPHS = "graphs, drawn independently from one distribution"
NODES = (
    "the nodes of this one graph that can be labelled, drawn uniformly with replacement. A "
    "class-balanced split is not such a sample, and nothing follows for another graph"
)

# Checks at draws from the prior can only refute, and a gross error shows in a few.
_NUM_PRIOR_DRAWS = 32
# A neuron may exceed its stated bound by this factor through rounding.
_ROUNDING = 1 + 1e-4
# The grid has 0 and both ends. For this many labels it takes 8 MiB.
_GRID_POINTS, _LABELS_AT_ONCE = 1025, 1024
# A slope that still grows by this factor on the finest of the nested grids is taken as unbounded.
_REFINEMENTS, _REFINED_POINTS, _MAX_GROWTH = 3, 17, 1.3


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Constants:
    """The constants of a problem that enter the bounds.

    Attributes:
        loss_bound: M_ℓ, the supremum of ℓ over |f| ≤ M.
        slope_bound: M_ℓ', the supremum of |∂ℓ/∂f| there, summed over the outputs.
        convex: Whether ℓ is convex in f there.
        neuron_bound: M_φ, a limit on one neuron's output for each node, on average over a graph.
        output_bound: M, a limit on each output |Φ|: M_φ for the mean readout, and for the sum
            N_max·M_φ with the intercept counted once.
        feature_norm: B_f, the largest Euclidean norm of a node's features.
        filter_norm: G_max, the largest absolute row sum of the filter; None for a `Neuron`.
        min_degree: d̃_min, the smallest degree plus one. A degree adds up the edges' weights.
        max_degree: d̃_max, the largest degree plus one.
        largest_graph: N_max, the most nodes in one graph; 1 for a node task.
        form: How the filter entered M_φ; see `constants`.
        from_sample: The limits and features that were taken from the problem's graphs. A bound
            has them as hypotheses; see `Bound.from_sample`.
        unverified: ``"loss"`` if its constants were estimated on a grid, and ``"model"`` for a
            subclass that changes the neuron. A bound that uses them is not proved.
        num_outputs: C.
        euclidean_slope_bound: For C > 1, the supremum of the Euclidean norm of ∂ℓ/∂f.
        population: What the sample is assumed to be drawn from, in words.
    """

    loss_bound: float
    slope_bound: float
    convex: bool
    neuron_bound: float
    output_bound: float
    feature_norm: float
    filter_norm: float | None
    min_degree: float
    max_degree: float
    largest_graph: int
    form: str
    from_sample: tuple[str, ...]
    unverified: tuple[str, ...] = ()
    num_outputs: int = 1
    euclidean_slope_bound: float | None = None
    population: str = GRAPHS

    @property
    def lipschitz(self) -> float:
        """κ = M·M_ℓ': how far the loss can move for each unit of ‖m − m'‖₁."""
        return self.output_bound * self.slope_bound

    @property
    def contraction(self) -> float:
        """κ_R, which takes κ's place in the Rademacher complexity. For one output it is κ.

        For C outputs, the vector contraction inequality gives √(2C)·M·sup ‖∂ℓ/∂f‖₂.
        """
        if self.num_outputs == 1:
            return self.lipschitz
        slope = self.euclidean_slope_bound or self.slope_bound
        return math.sqrt(2 * self.num_outputs) * self.output_bound * slope

    @property
    def degree_ratio(self) -> float:
        """d̃_max/d̃_min."""
        return self.max_degree / self.min_degree

    @property
    def failed(self) -> tuple[str, ...]:
        """Those of the paper's five assumptions that do not hold."""
        holds = {
            "bounded loss": math.isfinite(self.loss_bound),
            "bounded loss gradient": math.isfinite(self.slope_bound),
            "convex loss": self.convex,
            "bounded neuron": math.isfinite(self.output_bound),
            "bounded features": math.isfinite(self.feature_norm),
        }
        return tuple(name for name, held in holds.items() if not held)

    def __repr__(self) -> str:
        symbols = {
            "M_ℓ": self.loss_bound,
            "M_ℓ'": self.slope_bound,
            "M_φ": self.neuron_bound,
            "M": self.output_bound,
            "B_f": self.feature_norm,
            "G_max": self.filter_norm,
            "d̃_min": self.min_degree,
            "d̃_max": self.max_degree,
            "N_max": self.largest_graph,
        }
        shown = (f"{name}={value:.4g}" for name, value in symbols.items() if value is not None)
        return f"Constants({', '.join(shown)})"


def constants(problem: Problem, *, form: str = "pooled") -> Constants:
    """Computes the constants of the bounds, from all graphs of the problem, whatever their counts.

    Under a Gaussian prior M_φ = γ·sup|a|·(sup|φ| + |c|), and neither features nor degrees enter.
    Under a box prior whose farther wall is at w, a node whose row of the filter has the absolute
    sum g has

        |u·z| ≤ w√k·g·B_f  (GCN),    |u·z| ≤ w√k·(B_f + min(√k, g·B_f))  (MPGNN)

    for k features, and M_φ follows from that. Each hop j adds such a term with gʲ for g, and the
    input scale multiplies their sum. A bias adds w times its scale. Degree bins count in k, and add
    1 to B_f².

    Args:
        problem: The model, prior, loss and graphs.
        form: What stands for g. ``"filter_norm"`` uses G_max and ``"degree_ratio"`` its limit from
            the degrees, √(d̃_max/d̃_min) for ``"sym"``: these are the paper's forms. ``"pooled"``
            averages over the nodes first, which removes the degrees for a normalised filter. A
            node task has no such average, and takes G_max for it.

    Returns:
        The constants. One that has no finite limit is infinite.

    References:
        Aminian, He, Reinert, Szpruch and Cohen, "Generalization error of graph neural networks in
        the mean-field regime", ICML 2024.
    """
    check_problem(problem)
    form = choose("form", form, FORMS)
    model, is_node_task = problem.model, isinstance(problem.data, NodeDataset)
    graph_filter = filter_of(model) if isinstance(model, GCN | MPGNN) else None
    graphs = graph_limits(problem, graph_filter)
    largest_graph = int(problem.data.example_sizes.max())
    from_sample: list[str] = []
    output_limit: Callable[[int], float] = model.output_limit

    if isinstance(model, GCN | MPGNN):
        if problem.prior.walls is not None:
            per_node = "filter_norm" if is_node_task and form == "pooled" else form
            row_sum, depends_on = _row_sum_limit(graphs, filter_of(model), per_node)
            output_limit = _output_limit_in_box(problem, model, graphs.feature_norm, row_sum, form)
            from_sample += ["feature_norm", *depends_on]
    elif form != "pooled":
        raise InputError(f"The form {form!r} needs a GCN or an MPGNN, not {model!r}.")
    neuron_bound = output_bound = output_limit(1)
    if model.readout == "sum":
        output_bound = output_limit(largest_graph)
        from_sample.append("largest_graph")
    is_built_in = _has_built_in_neuron(model)
    is_stated = not (is_built_in and isinstance(getattr(model, "activation", None), str))
    if is_stated and output_bound < math.inf and _exceeds(problem, output_bound):
        neuron_bound = output_bound = math.inf

    arguments = problem.loss, np.asarray(problem.labels), problem.num_outputs, output_bound
    closed_form = limits_of(*arguments)
    on_grid = functools.partial(_estimated_limits, outputs=problem.num_outputs, radius=output_bound)
    limits = closed_form or limits_of(*arguments, on_grid)
    assert limits is not None
    # A node task's graph is its whole population, so its limits hold by inspection.
    from_sample = [] if is_node_task else from_sample
    if limits.depends_on_labels:
        from_sample.append("labels")
    # The bound that a user states for a Neuron or an Activation is a hypothesis of the theorems.
    verified = {"loss": closed_form is not None, "model": is_built_in or isinstance(model, Neuron)}
    return Constants(
        loss_bound=limits.value,
        slope_bound=limits.slope,
        convex=limits.convex,
        neuron_bound=neuron_bound,
        output_bound=output_bound,
        feature_norm=graphs.feature_norm,
        filter_norm=None if graph_filter is None else graphs.row_sum,
        min_degree=graphs.degrees.smallest,
        max_degree=graphs.degrees.largest,
        largest_graph=largest_graph,
        form=form,
        from_sample=(*from_sample, *fitted_features(problem)),
        unverified=tuple(name for name, holds in verified.items() if not holds),
        num_outputs=problem.num_outputs,
        euclidean_slope_bound=limits.euclidean_slope,
        population=NODES if is_node_task else GRAPHS,
    )


# The graphs.


def fitted_features(problem: Problem) -> tuple[str, ...]:
    """The features and scalings that were fitted to examples. The proofs take them as fixed."""
    schema, model = problem.schema, problem.model
    # The graph of a node task is fixed, with all its features.
    has_graphs = not isinstance(problem.data, NodeDataset)
    feature_scaling, weight_scale = _scalings(model) if has_graphs else ((), 1)
    # A built-in network ignores a column that is zero, but a box prior's M counts the columns.
    counts_columns = problem.prior.walls is not None or not _has_built_in_neuron(model)
    fitted = (
        schema.scaling or feature_scaling,
        weight_scale != 1,
        has_graphs and schema.node_labels and counts_columns,
        model.target_scaling,
    )
    return tuple(itertools.compress(FITTED_FEATURES, fitted))


def _scalings(model: Model) -> tuple[Scaling, float]:
    return (model.feature_scaling, model.weight_scale) if isinstance(model, Network) else ((), 1)


class GraphLimits(NamedTuple):
    """The largest norms in a data set, with the features and weights that the model sees."""

    feature_norm: float
    degrees: Degrees
    row_sum: float = math.nan
    """Of the absolute values of the filter."""
    frobenius_norm: float = math.nan
    """Of one graph's filter."""


# A pass takes about 0.1 s on PROTEINS, and the reproduction asks for three after each short fit.
_KNOWN_LIMITS: WeakKeyDictionary[Dataset, dict[tuple, GraphLimits]] = WeakKeyDictionary()


def graph_limits(problem: Problem, graph_filter: Filter | None) -> GraphLimits:
    """The limits of the problem's graphs, which are kept for as long as its data set lives."""
    known = _KNOWN_LIMITS.setdefault(problem.data, {})
    if (options := (*_scalings(problem.model), graph_filter)) not in known:
        known[options] = _measure_graphs(problem.data, *options)
    return known[options]


def _measure_graphs(
    data: Dataset, feature_scaling: Scaling, weight_scale: float, graph_filter: Filter | None
) -> GraphLimits:
    graphs = scaled_weights(weight_scale, data.graphs)
    features = scaled_features(feature_scaling, graphs.nodes.astype(np.float64))
    feature_norm = math.sqrt((features * features).sum(axis=1).max())
    degrees = batches.degrees(graphs)
    if batches.edge_weights(graphs) is None:
        extremes = Degrees(int(degrees.min()) + 1, int(degrees.max()) + 1, max(degrees.min(), 1))
    else:
        smallest = degrees.min(where=degrees > 0, initial=degrees.max() or 1)
        extremes = Degrees(float(degrees.min()) + 1, float(degrees.max()) + 1, smallest)
    if graph_filter is None:
        return GraphLimits(feature_norm, extremes)
    matrix = abs(filter_matrix(graph_filter, graphs))
    if not is_local(graph_filter):
        # PageRank has no negative entry.
        row_sums = host_product(graph_filter, matrix)(np.ones(len(degrees)))
        return GraphLimits(feature_norm, extremes, _ROUNDING * float(row_sums.max()))
    owners = np.repeat(np.arange(len(graphs.n_node)), graphs.n_node)
    frobenius_norm = math.sqrt(np.bincount(owners, matrix.power(2).sum(axis=1)).max())
    return GraphLimits(feature_norm, extremes, float(matrix.sum(axis=1).max()), frobenius_norm)


def _row_sum_limit(graphs: GraphLimits, graph_filter: Filter, form: str) -> NormLimit:
    """The limit g on the filter's absolute row sums that this form uses.

    Where the degrees give none, as for a user's filter, it is the largest row sum in the data.
    """
    limit = row_sum_limit(graph_filter, graphs.degrees, pooled=form == "pooled")
    if form != "filter_norm" and math.isfinite(limit.value):
        return limit
    is_constant = math.isfinite(limit.value) and not limit.depends_on
    return NormLimit(graphs.row_sum, () if is_constant else ("filter_norm",))


# The neuron.


def _has_built_in_neuron(model: Model) -> bool:
    """Whether it is a `GCN` or an `MPGNN`, or a subclass that overrides none of their methods."""
    return any(isinstance(model, base) and not overridden(model, base) for base in (GCN, MPGNN))


def _output_limit_in_box(
    problem: Problem, model: Network, feature_norm: float, row_sum: float, form: str
) -> Callable[[int], float]:
    """`Network.output_limit` between the walls, through the limit on |u·z| in `constants`."""
    shape = template_for(model, problem.schema).shape
    size = problem.data.num_features + model.degree_bins
    feature_norm = math.hypot(feature_norm, bool(model.degree_bins))
    farther = np.maximum(*np.abs(np.asarray(problem.prior.walls, float)))
    hidden, raw = split(np.broadcast_to(farther, shape), problem.num_outputs)
    hidden = hidden[: len(hidden) - fingerprint_size(model)]
    norms = [row_sum**hop * feature_norm for hop in model.hops]
    if isinstance(model, MPGNN):
        norms = [feature_norm, *(min(math.sqrt(size), norm) for norm in norms)]
    blocks, bias = np.split(hidden * column_scales(model, len(hidden)), [len(norms) * size])
    block_walls = np.linalg.norm(blocks.reshape(len(norms), size), axis=1)
    radius = float(block_walls @ norms + bias.sum())

    activation = activation_of(model)
    with float64():
        weight = model.output_scale * float(model.output_weight(jnp.asarray(raw.max())))
        at_zero, at_radius = map(float, activation.function(jnp.asarray([0.0, radius])))
    # Either limit is concave in |u·z|, so Jensen's inequality lets the pooled form use the mean.
    per_node = at_radius
    if form != "pooled" or not isinstance(activation, BuiltInActivation):
        per_node = min(activation.bound, abs(at_zero) + (radius and activation.lipschitz * radius))
    constant = abs(model.intercept)
    if model.fingerprint:
        # Its entries grow with the graph, so the walls do not limit v·x.
        constant += model.fingerprint.weight * activation.bound
    return lambda num_nodes: weight * (num_nodes * per_node + constant)


def _exceeds(problem: Problem, bound: float) -> bool:
    """Whether |Φ| is above the bound at some draws from the prior. It can only refute a bound."""
    # Without walls, the Gibbs measure can reach far into the prior's tails.
    scales = (1,) if problem.prior.walls else (1, 8)
    outputs = (outputs_at_prior_draws(problem, scale)[1] for scale in scales)
    return any(np.any(np.abs(values) > bound * _ROUNDING) for values in outputs)


def outputs_at_prior_draws(problem: Problem, scale: float = 1) -> tuple[Params, np.ndarray]:
    """Fixed draws from the prior times ``scale``, and Φ at them as draws × (examples·outputs)."""
    shapes, tree = jax.tree.flatten(template_for(problem.model, problem.schema))
    keys = jax.random.split(jax.random.key(0), len(shapes))
    leaves = (
        (scale * problem.prior.sample(key, (_NUM_PRIOR_DRAWS, *each.shape))).astype(each.dtype)
        for key, each in zip(keys, shapes, strict=True)
    )
    params = jax.tree.unflatten(tree, leaves)
    outputs = host_outputs(problem.embedding, params).reshape(-1, _NUM_PRIOR_DRAWS)
    return params, outputs.T.astype(np.float64)


# A loss whose limits have no closed form.


def _estimated_limits(loss: Loss, labels: np.ndarray, outputs: int, radius: float) -> LossLimits:
    if not isinstance(loss, VectorLoss):
        return _loss_limits_on_grid(loss, labels, radius)
    grid = np.linspace(-1, 1, _REFINED_POINTS) * (radius if math.isfinite(radius) else 10)
    points, targets, directions = lines_of_predictions(labels.astype(float), outputs, grid)
    with float64():
        at = jnp.asarray(points), jnp.asarray(targets)
        values, slopes = np.asarray(loss(*at)), np.asarray(loss.slope(*at))
    along = (slopes * directions).sum(axis=-1)
    convex = bool((np.diff(along) >= -1e-7 * np.abs(along).max()).all())
    if not (math.isfinite(radius) and np.isfinite(values.sum() + slopes.sum())):
        return LossLimits(math.inf, math.inf, convex)
    norms = [float(np.linalg.norm(slopes, order, axis=-1).max()) for order in (1, 2)]
    return LossLimits(float(values.max() - min(values.min(), 0)), norms[0], convex, True, norms[1])


def _loss_limits_on_grid(loss: Loss, labels: np.ndarray, radius: float) -> LossLimits:
    """Estimates of the limits over |f| ≤ radius. For an infinite radius, only of convexity."""
    is_bounded, grid = math.isfinite(radius), np.sinh(np.linspace(-5, 5, _GRID_POINTS))
    if is_bounded:
        grid = np.linspace(-radius, radius, _GRID_POINTS)
    distinct = np.unique(labels).astype(np.float64)[:, None]
    highest, lowest, slope, convex = 0.0, 0.0, 0.0, True
    for start in range(0, len(distinct), _LABELS_AT_ONCE):
        targets = distinct[start : start + _LABELS_AT_ONCE]
        points = np.tile(grid, (len(targets), 1))
        values, slopes, secants, _ = _evaluate_loss(loss, points, targets)
        if not np.isfinite(values).all():
            return LossLimits(math.inf, math.inf, False)
        highest, lowest = max(highest, values.max()), min(lowest, values.min())
        convex &= bool((np.diff(secants) >= -1e-7 * np.abs(secants).max()).all())
        slope = max(slope, _largest_slope(loss, points, targets, slopes, secants))
    if not is_bounded:
        return LossLimits(math.inf, math.inf, convex)
    # Adding a constant changes neither the measure nor the gap, so a negative loss is shifted up.
    return LossLimits(float(highest - lowest), slope, convex)


def _largest_slope(
    loss: Loss, points: np.ndarray, targets: np.ndarray, slopes: np.ndarray, secants: np.ndarray
) -> float:
    """The largest slope, or infinity at a jump or a cusp.

    The grid is refined where a secant differs most from the derivative. The secants of a Lipschitz
    loss then converge, and those across a jump keep growing.
    """
    candidates, rows = [np.abs(secants).max(), np.abs(slopes).max()], np.arange(len(points))
    for _ in range(_REFINEMENTS):
        worst = np.abs(secants - (slopes[:, 1:] + slopes[:, :-1]) / 2).argmax(axis=1)
        left, right = (rows, worst), (rows, worst + 1)
        # At a kink the secant is an average, so the slopes on both sides count too.
        coarse = np.abs([secants[left], slopes[left], slopes[right]]).max(axis=0)
        points = np.linspace(points[left], points[right], _REFINED_POINTS, axis=1)
        _, slopes, secants, rounding = _evaluate_loss(loss, points, targets)
        fine = np.abs(secants).max(axis=1) - rounding
        candidates += [fine.max(), np.abs(slopes).max()]
    largest = float(np.max(candidates))
    return math.inf if np.any(fine > _MAX_GROWTH * coarse) or math.isnan(largest) else largest


def _evaluate_loss(loss: Loss, points: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each row of points: ℓ, ∂ℓ/∂f, the slopes of the secants, and their rounding error."""
    with float64():
        predictions, labels = jnp.broadcast_arrays(jnp.asarray(points), jnp.asarray(targets))
        values = np.asarray(loss(predictions, labels))
        # A loss with boolean or integer values has no derivative.
        is_real = jnp.issubdtype(values.dtype, jnp.floating)
        slopes = np.asarray(loss.slope(predictions, labels)) if is_real else np.zeros(values.shape)
    precision = float(jnp.finfo(values.dtype).eps) if is_real else 0.0
    values, widths = values.astype(np.float64), np.maximum(np.diff(points), np.finfo(float).tiny)
    with np.errstate(invalid="ignore", over="ignore"):
        rounding = 4 * precision * np.abs(values).max(axis=1) / widths.min(axis=1)
        return values, slopes, np.diff(values) / widths, rounding
