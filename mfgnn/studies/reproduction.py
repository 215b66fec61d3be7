"""The experiment of Aminian et al. (2024): the generalization gap against the width."""

import dataclasses
import functools
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

import jax
import numpy as np
from jax.sharding import Mesh

from mfgnn import bounds
from mfgnn.arguments import choose, count
from mfgnn.arrays import backend
from mfgnn.compilation import Program
from mfgnn.embedding.devices import flatten_mesh, map_particles
from mfgnn.embedding.minibatches import with_shared_shapes
from mfgnn.errors import InputError
from mfgnn.graphs.dataset import GraphDataset
from mfgnn.graphs.generators import NUM_GRAPHS, PAPER_SETS
from mfgnn.graphs.loading import load
from mfgnn.graphs.splits import split_indices
from mfgnn.learners.sgd import SGD
from mfgnn.measure.cloud import ParticleCloud
from mfgnn.measure.problem import Problem, resample, with_embedding
from mfgnn.model.networks import GCN, MPGNN, Network
from mfgnn.studies.sweeps import sweep

ALPHA = 100.0
EPOCHS = dict.fromkeys(PAPER_SETS, 200) | {"PROTEINS": 50}
MODELS: dict[str, Network] = {
    "GCN": GCN(filter="sym", output_bound=None),
    "GCN-RW": GCN(filter="rw", output_bound=None),
    "MPGNN": MPGNN(output_bound=None),
}
SEEDS_PER_BATCH = 10
# The smallest and the largest graph size in the synthetic sets.
_SYNTHETIC_NODES = (20, 100)

# Increase "protocol" whenever a cell's results would change, so that old folders are not resumed.
SETTINGS = {
    "experiment": "gap against width",
    "protocol": 1,
    "alpha": ALPHA,
    # A fixed list, so that adding a data set does not change the settings of existing folders.
    "epochs": {
        name: EPOCHS[name] for name in ("SBM-1", "SBM-2", "SBM-3", "ER-4", "ER-5", "PROTEINS")
    },
}
MAX_WIDTH = 2**16
_PROTEINS_SIZE = (1113, 43471, 81044, 3)


@dataclasses.dataclass(frozen=True)
class Grid:
    """Which cells to run; by default, those of the figure in the authors' slides."""

    datasets: Sequence[str] = tuple(EPOCHS)
    models: Sequence[str] = ("GCN", "MPGNN")
    readouts: Sequence[str] = ("mean",)
    train_fractions: Sequence[float] = (0.7,)
    widths: Sequence[int] = (4, 8, 16, 32, 64, 128, 256)
    num_seeds: int = 10

    def __post_init__(self) -> None:
        vars(self).update(
            datasets=_choose_all("data set", self.datasets, tuple(EPOCHS)),
            models=_choose_all("model", self.models, tuple(MODELS)),
            widths=sorted({count("A width", width) for width in self.widths}),
            num_seeds=count("The number of seeds", self.num_seeds, least=2),
        )
        if self.widths[-1] > MAX_WIDTH:
            raise InputError(f"A width is at most {MAX_WIDTH:,}, not {self.widths[-1]:,}.")


def _choose_all(what: str, names: Sequence[str], options: Sequence[str]) -> list[str]:
    return sorted({choose(what, name, options) for name in names}, key=options.index)


SLIDES = Grid()
FULL = Grid(models=tuple(MODELS), readouts=("mean", "sum"), train_fractions=(0.7, 0.9))
QUICK = Grid(datasets=("ER-5",), widths=(4, 32, 256))


def load_proteins(source: str | os.PathLike[str]) -> GraphDataset:
    """PROTEINS from a path or a name. Any other data set is refused."""
    data = load(source)
    size = len(data), data.num_nodes, data.num_edges, data.num_features
    if not isinstance(data, GraphDataset) or size != _PROTEINS_SIZE:
        template = "{:,} graphs, {:,} nodes, {:,} edges and {} features"
        raise InputError(
            f"{source} is not PROTEINS: it has {template.format(*size)}, not "
            f"{template.format(*_PROTEINS_SIZE)}."
        )
    return data


def train(
    grid: Grid,
    out: Path,
    *,
    proteins: GraphDataset | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> None:
    """Trains the cells of the grid that the sweep in ``out`` does not yet hold."""
    for folder in (out / "figures", out / "tables"):
        if folder.exists() and not (out / "sweep.json").exists():
            raise InputError(f"{folder} exists and is not this experiment's. Use a new folder.")
    # The data set comes first, so that each sample is drawn and embedded once.
    axes = {
        "dataset": grid.datasets,
        "model": grid.models,
        "readout": grid.readouts,
        "train_fraction": grid.train_fractions,
        "width": grid.widths,
        "seed": range(grid.num_seeds),
    }
    sweep(
        Fits(proteins, grid.widths, mesh),
        axes,
        out=out,
        settings=SETTINGS,
        batch="seed",
        batch_size=SEEDS_PER_BATCH,
        retry_failed=True,
        progress=progress,
    )


class Fits:
    """The function that the sweep calls, with several seeds at a time.

    A seed fixes the synthetic graphs and the split for every model and width. The cell's key draws
    the initial weights and the order of the graphs.

    Args:
        proteins: That data set, if any cell needs it.
        widths: The sweep's widths, whose programs are compiled in parallel.
        mesh: The devices over which the seeds are sharded.
    """

    def __init__(
        self, proteins: GraphDataset | None, widths: Sequence[int], mesh: Mesh | None
    ) -> None:
        self._proteins, self._widths, self._mesh = proteins, widths, flatten_mesh(mesh)
        self._data = functools.lru_cache(SEEDS_PER_BATCH)(self._draw)

    def __call__(
        self,
        key: jax.Array,
        dataset: str,
        model: str,
        readout: str,
        train_fraction: float,
        width: int,
        seed: np.ndarray,
    ) -> dict[str, list[float]]:
        network = dataclasses.replace(MODELS[model], readout=readout)
        learners = [
            SGD.paper(num_particles=each, num_epochs=EPOCHS[dataset])
            for each in self._widths[self._widths.index(width) :]
        ]
        problems, splits = [], []
        for each in seed.tolist():
            data = self._data(dataset, each)
            split = split_indices(np.zeros(len(data)), train_fraction, _key(f"split {each}"))
            counts = np.bincount(split[0], minlength=len(data))
            problems.append(Problem(data, network, ALPHA, counts=counts))
            splits.append(split)
        trained = _fit_all(learners, problems, key, self._mesh)
        records = [_record(*parts) for parts in zip(problems, splits, *trained, strict=True)]
        return {name: [record[name] for record in records] for name in records[0]}

    def _draw(self, dataset: str, seed: int) -> GraphDataset:
        if dataset in PAPER_SETS:
            return PAPER_SETS[dataset].sample(_key(f"{dataset} {seed}"), NUM_GRAPHS[dataset])
        assert self._proteins is not None
        return self._proteins


def _key(text: str) -> jax.Array:
    return jax.random.key(np.uint32(zlib.crc32(text.encode())))


def _fit_all(
    learners: list[SGD], problems: list[Problem], keys: jax.Array, mesh: Mesh | None
) -> list[np.ndarray]:
    """For each problem: the initial and the final weights, and the predictions of both.

    Only the first learner trains. The others are compiled in parallel with it, for later cells.
    """
    learner, size = learners[0], len(problems)
    padded = np.minimum(np.arange(size + -size % (mesh.size if mesh else 1)), size - 1)
    prepared = [_with_common_shapes(learner.prepare(problem)) for problem in problems]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves)[padded], *prepared)
    key_data = np.asarray(jax.random.key_data(keys))[padded]
    programs = [_trainer(each, mesh).lower(stacked, key_data) for each in learners]
    with ThreadPoolExecutor(mesh.size if mesh else 1) as pool:
        train, *_ = pool.map(lambda program: program.compile(), programs)
    return [np.asarray(result)[:size] for result in train(stacked, key_data)]


def _with_common_shapes(problem: Problem) -> Problem:
    """An equivalent problem whose static structure lets other cells reuse its compiled program."""
    assert isinstance(problem.model, Network)
    model = dataclasses.replace(problem.model, filter="sym", readout="mean")
    embedding = problem.embedding
    if problem.data.name in PAPER_SETS:
        embedding = with_shared_shapes(embedding, _SYNTHETIC_NODES)
    return with_embedding(resample(problem, model=model), embedding)


@functools.cache
def _trainer(learner: SGD, mesh: Mesh | None) -> Program:
    untrained = dataclasses.replace(learner, num_epochs=0)

    def fit_one(job: tuple[Problem, jax.Array]) -> tuple[jax.Array, ...]:
        problem, key = job[0], jax.random.wrap_key_data(job[1])
        clouds = [each.fit(problem, key).measure for each in (untrained, learner)]
        params = jax.numpy.stack([cast(ParticleCloud, cloud).params for cloud in clouds])
        return params, jax.lax.map(problem.embedding.predict, params)

    def fit_share(_: None, jobs: tuple[Problem, jax.Array]) -> tuple[jax.Array, ...]:
        # One fit fills a CPU's cache, so fits run in sequence there and batched on an accelerator.
        on_cpu = backend() == "cpu"
        return jax.lax.map(fit_one, jobs) if on_cpu else jax.vmap(fit_one)(jobs)

    return Program(lambda *jobs: map_particles(fit_share, None, jobs, mesh), autotune=True)


def _record(
    problem: Problem,
    split: tuple[np.ndarray, np.ndarray],
    params: np.ndarray,
    predictions: np.ndarray,
) -> dict[str, float]:
    train, test = split
    # In float64: the gap can be a millionth of the risk.
    margins = problem.data.labels * predictions.astype(np.float64)
    initial_losses, losses = np.logaddexp(0, -margins)
    correct = problem.loss.predicted_label(predictions[1]) == problem.data.labels
    plug_in = bounds.authors_plug_in(problem, problem.cloud(params[1]))
    assert isinstance(problem.model, Network)
    bounded = resample(problem, model=dataclasses.replace(problem.model, output_bound=1.0))
    return {
        "gap": losses[test].mean() - losses[train].mean(),
        "untrained_gap": initial_losses[test].mean() - initial_losses[train].mean(),
        "gap_of_batch_means": _mean_of_batches(losses[test]) - _mean_of_batches(losses[train]),
        "train_risk": losses[train].mean(),
        "test_risk": losses[test].mean(),
        "test_accuracy": np.mean(correct[test]),
        "output_rms": np.sqrt(np.mean(margins[1, train] ** 2)),
        "movement": float(np.linalg.norm(params[1] - params[0]) / np.linalg.norm(params[0])),
        "plug_in_functional_derivative": plug_in.functional_derivative.value,
        "plug_in_rademacher": plug_in.rademacher.value,
        "proved_functional_derivative": bounds.functional_derivative(bounded).value,
        "proved_rademacher": bounds.rademacher(bounded).value,
    }


def _mean_of_batches(losses: np.ndarray) -> float:
    """The risk as the authors' code takes it: a short last batch counts as much as a full one."""
    return float(np.mean([part.mean() for part in np.split(losses, range(128, len(losses), 128))]))
