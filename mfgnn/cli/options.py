"""The flags that several commands share. JAX is imported only once a command runs."""

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

import mfgnn as mf
from mfgnn.arguments import choose, count, positive
from mfgnn.cli.console import CommonOptions
from mfgnn.errors import InputError

if TYPE_CHECKING:
    import jax

    from mfgnn.graphs.base import Dataset
    from mfgnn.report.splits import Split


_LOADING_FLAGS = ("attributes", "scale", "classes", "one_vs_rest")


def shown_default(value: object) -> object:
    """Annotates a flag that is None unless given, and then usually acts as this value."""
    return tyro.conf.arg(help_behavior_hint=f"(default: {value})")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CommandOptions(CommonOptions):
    """The flags of every command."""

    no_compilation_cache: bool = False
    """Neither read nor store compiled programs in the cache folder."""

    def choose_cache(self) -> None:
        """A cache that cannot be used only costs time, so the command goes on without it."""
        import jax

        if self.no_compilation_cache:
            jax.config.update("jax_enable_compilation_cache", False)
            return
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
        with contextlib.suppress(OSError):
            mf.use_compilation_cache()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadingOptions(CommandOptions):
    """How to read the files of a data set. Each flag is the option of `load` with that name."""

    drop_empty: bool = False
    """Leave out graphs with no nodes."""
    ignore_edge_weights: bool = False
    """Give every edge the weight 1."""
    split: str | None = None
    """Which split of the files to use: an OGB split's name, an npz split's number, or a column."""
    label: tuple[str, ...] | None = None
    """The column of the classes or targets, or several columns of real-valued targets."""
    features: tuple[str, ...] | None = None
    """The columns of real-valued features; by default all unused numeric ones of a node table, and
    none of a table of SMILES."""
    node_labels: tuple[str, ...] | None = None
    """The columns of categories, which become one-hot features."""
    id_column: str | None = None
    """The column of the node ids; by default id, node or name."""
    graph_column: str | None = None
    """The column that says which graph a node is in; by default graph, if there is one."""
    source_column: str | None = None
    """The column of one end of each edge; by default source or from."""
    target_column: str | None = None
    """The column of the other end of each edge; by default target or to."""
    weight_column: str | None = None
    """The column of the edge weights; by default weight, if there is one."""
    smiles_column: str | None = None
    """The column of the molecules; by default the one with SMILES in its name."""
    pair_columns: tuple[str, ...] | None = None
    """The columns of the node, the feature and optionally the value in the feature pairs."""
    nodes: str | None = None
    """The node table, if its name does not follow from that of DATA."""
    edges: str | None = None
    """The edge table, if its name does not follow from that of DATA."""
    graphs: str | None = None
    """A table with one row for each graph, if its name does not follow from that of DATA."""
    feature_pairs: str | None = None
    """A table of (node, feature) pairs, if its name does not follow from that of DATA."""

    def reading_arguments(self) -> dict[str, Any]:
        """These flags as arguments of `load`."""
        names = ReadingOptions.__annotations__
        return {name: getattr(self, name) for name in names}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions(ReadingOptions):
    """Which data to read, and which model to embed them with."""

    data: tyro.conf.Positional[str] = "learnable"
    """A TU or OGB folder or zip; CSV tables; a SMILES, npz, GraphML, GML or DGCNN file; a name."""
    attributes: bool = False
    """Use the node attributes as features, in addition to the node labels."""
    scale: bool = False
    """Standardise the attributes, and shrink every feature row to norm at most 1."""
    classes: tuple[str, str] | None = None
    """Keep only these two classes."""
    one_vs_rest: str | None = None
    """Classify this class against all the others."""
    regression: tyro.conf.FlagCreatePairsOff[bool] = False
    """Read integer labels as real-valued targets, not as classes."""
    no_regression: bool = False
    """Read integer labels as classes, however many there are."""
    model: str = "gcn"
    """The architecture: gcn (graph convolutional network) or mpgnn (message passing)."""
    filter: str | None = None
    """The graph filter; by default sym for gcn and laplacian for mpgnn. mfgnn info lists all."""
    hops: tuple[str, ...] = ("1",)
    """The powers of the filter that a neuron sees, such as 0 1 2. Hop 0 is the node itself."""
    bias: bool = False
    """Give each neuron a bias."""
    bias_scale: float | None = None
    """The factor on the bias; by default the input scale."""
    input_scale: float = 1.0
    """The factor on the node embeddings."""
    degree_bins: int = 0
    """Add this many one-hot feature columns for a node's degree: 0, 1, and so on."""
    fingerprint_depth: int | None = None
    """Let each neuron see a graph's fingerprint, from this many rounds of colour refinement."""
    fingerprint_size: Annotated[int | None, shown_default(4096)] = None
    """The length of the fingerprint."""
    fingerprint_scale: Annotated[float | None, shown_default(1)] = None
    """The factor on the fingerprint."""
    fingerprint_weight: Annotated[float | None, shown_default(1)] = None
    """The factor on the fingerprint's part of a neuron."""
    standardise: bool = False
    """Let the model scale each real-valued feature and the edge weights, so that units vanish."""
    standardise_targets: bool = False
    """Train on real targets with mean 0 and variance 1. Predictions keep the targets' units."""

    def load(self) -> "mf.GraphDataset | mf.NodeDataset":
        self.refuse_both("regression")
        return mf.load(
            self.data,
            regression=self.regression if self.regression or self.no_regression else None,
            **{name: getattr(self, name) for name in _LOADING_FLAGS},
            **self.reading_arguments(),
        )

    def refuse_both(self, flag: str) -> None:
        """Raises an `InputError` if a flag is given with its opposite."""
        if getattr(self, flag) and getattr(self, f"no_{flag}"):
            raise InputError(f"--{flag} and --no-{flag} exclude each other. Give only one.")

    def network_arguments(self) -> dict[str, Any]:
        """Those that the flags give."""
        hops = _parse_numbers("--hops", self.hops) or None
        names = ("filter", "bias", "bias_scale", "input_scale", "degree_bins")
        given = {name: getattr(self, name) for name in names} | {"hops": hops}
        given["fingerprint"] = self._fingerprint()
        return {name: value for name, value in given.items() if value is not None}

    def _fingerprint(self) -> "mf.Fingerprint | None":
        names = "depth", "size", "scale", "weight"
        given = {
            x: value for x in names if (value := getattr(self, f"fingerprint_{x}")) is not None
        }
        return mf.Fingerprint(**given) if given else None

    def loading_flags(self) -> list[str]:
        """The words of those flags that were given and decide what `load` returns."""
        words = []
        for name in (
            *_LOADING_FLAGS,
            "regression",
            "no_regression",
            *ReadingOptions.__annotations__,
        ):
            if (value := getattr(self, name)) not in (None, False):
                values = () if value is True else value if isinstance(value, tuple) else (value,)
                words += [f"--{name.replace('_', '-')}", *values]
        return words

    def network(self, data: "Dataset") -> "mf.GCN | mf.MPGNN":
        from mfgnn.model.networks import NETWORKS
        from mfgnn.model.standardisation import fit_targets

        model = NETWORKS[choose("model", self.model, NETWORKS)](**self.network_arguments())
        if self.standardise_targets:
            model = dataclasses.replace(model, target_scaling=fit_targets(data))
        return model.standardised(data) if self.standardise else model


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProblemOptions(DataOptions):
    """The learning problem, the seed, and where results go."""

    readout: str = "mean"
    """How the outputs of a graph's nodes are pooled: mean or sum."""
    output_bound: str = "1"
    """The bound B on the output weight B·tanh(b/B), or none for an unbounded weight b."""
    activation: str = "tanh"
    """The activation function, such as tanh, erf or relu."""
    intercept: float = 0.0
    """A constant added to each neuron's pooled activation, so that it can shift all predictions."""
    output_scale: float = 1.0
    """The factor γ on each neuron's output. α·γ² sets how closely the data are fitted."""
    alpha: float = 100.0
    """The inverse temperature α. Training minimises risk + KL/α, with the KL to the prior."""
    num_candidates: int = 0
    """If the model was chosen on these data, among how many. The bounds then allow for that."""
    prior: str = "gaussian"
    """The prior on each particle's weights: gaussian or uniform."""
    prior_scale: float = 1.0
    """The standard deviation of the Gaussian prior, or the half-width of the uniform one."""
    prior_scales: tuple[str, ...] = ()
    """Factors on --prior-scale: one for each hidden weight, and then one for each output."""
    loss: Annotated[str | None, shown_default("logistic")] = None
    """The loss: logistic, softmax or squared. Unless it is given, more than two classes get softmax
    and real targets squared."""
    seed: int = 0
    """The random seed."""
    split_seed: int | None = None
    """Draw a random split as mfgnn fit does with this seed, whatever --seed is."""
    stratify: bool = False
    """Give both parts of a random split the same proportions of the classes."""
    out: Path | None = None
    """The folder for summary.json and the other results; by default nothing is saved."""
    overwrite: bool = False
    """Replace results that are already there."""
    quiet: bool = False
    """Show no progress bars."""
    devices: int | None = None
    """How many CPU devices to use; by default one for each core."""

    def network_arguments(self) -> dict[str, Any]:
        names = ("readout", "activation", "intercept", "output_scale", "num_candidates")
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        return (
            super().network_arguments() | given | {"output_bound": _parse_bound(self.output_bound)}
        )

    def chosen_prior(self) -> "mf.Prior":
        scale = positive("--prior-scale", self.prior_scale, squared=True)
        factors = _parse_numbers("--prior-scales", self.prior_scales)
        scales = [scale * positive("--prior-scales", factor) for factor in factors]
        if choose("prior", self.prior, ("gaussian", "uniform")) == "gaussian":
            return mf.Gaussian(scales or scale)
        return mf.Uniform([-each for each in scales] or -scale, scales or scale)

    def problem(self, data: "Dataset") -> "mf.Problem":
        from mfgnn.model.tasks import default_loss

        loss = self.loss or default_loss(data.schema)
        return mf.Problem(
            data, self.network(data), self.alpha, prior=self.chosen_prior(), loss=loss
        )

    def keys(self, number: int) -> list["jax.Array"]:
        """Independent keys from the seed."""
        return _keys("--seed", self.seed, number)

    def split_key(self, own: "jax.Array") -> "jax.Array":
        """The command's own key for its split, unless --split-seed gives that of ``fit``."""
        return own if self.split_seed is None else _keys("--split-seed", self.split_seed, 3)[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TestSetOptions(ProblemOptions):
    """A test set in files of its own."""

    test: str | None = None
    """Another data set to test on; all of DATA is then trained on."""
    ignore_unknown_node_labels: bool = False
    """In --test, give no label to nodes whose label is not in DATA, with a warning."""

    def split_with_test(self, data: "Dataset") -> "Split":
        from mfgnn.report.splits import split_with_test_data

        # These name the files and the split of DATA. The columns have the same names in both.
        options = self.reading_arguments()
        options.update(dict.fromkeys(("nodes", "edges", "graphs", "feature_pairs", "split")))
        options["ignore_unknown_node_labels"] = self.ignore_unknown_node_labels
        return split_with_test_data(data, mf.load(str(self.test), like=data, **options))


def _keys(flag: str, seed: int, number: int) -> list["jax.Array"]:
    import jax

    if count(flag, seed, least=0) >= 2**32:
        raise InputError(f"{flag} must be below 2^32, not {seed}.")
    return list(jax.random.split(jax.random.key(seed), number))


def _parse_bound(text: str) -> float | None:
    try:
        return None if text.lower() == "none" else float(text)
    except ValueError:
        raise InputError(
            f"--output-bound must be a positive number or none, not {text!r}."
        ) from None


def _parse_numbers(flag: str, words: Sequence[str]) -> tuple[float, ...]:
    """Numbers that are separated by spaces or commas."""
    try:
        return tuple(map(float, " ".join(words).replace(",", " ").split()))
    except ValueError:
        raise InputError(
            f"{flag} takes numbers, not {' '.join(words)!r}. Put the data set before the flags."
        ) from None
