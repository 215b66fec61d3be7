"""The arguments of `simulate`, checked: its options, its start, and the memory that they need."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from mfgnn.arguments import count, optional, positive, positive_finite
from mfgnn.arrays import backend, count_bytes
from mfgnn.dynamics.equilibrium import equilibrium_cloud
from mfgnn.dynamics.integrators import Integrator, check_integrator
from mfgnn.dynamics.run import Observe, Run
from mfgnn.embedding.devices import count_devices
from mfgnn.embedding.hidden_layer import stored_size
from mfgnn.embedding.skeleton import fit_bytes
from mfgnn.embedding.tiles import BYTES_PER_ACTIVATION
from mfgnn.errors import InputError
from mfgnn.measure.base import HasMeasure, Measure
from mfgnn.measure.cloud import ParticleCloud
from mfgnn.measure.problem import Problem
from mfgnn.memory_limits import COMPILER_BYTES, accelerator_limit, require_memory
from mfgnn.model.networks import Network
from mfgnn.model.neuron import template_for
from mfgnn.model.priors import in_support
from mfgnn.solvers.output_layer import preconditioner_rank

# Predictions and clouds are sampled, and checks made, only at multiples of this many steps.
SAMPLE_INTERVAL = 10
MAX_CHECK_INTERVAL = 500
MAX_AVERAGED_BYTES = 2**29


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `simulate` that shape a run. Steps count from the run's own start.

    A new field needs a default, which is then its value in checkpoints that lack it.
    """

    alpha: float
    integrator: Integrator
    num_steps: int | None
    max_steps: int
    record_every: int
    skeleton_tolerance: float | None
    max_averaged: int
    observe: Observe | None
    tolerance: float | None = None
    step_size: float | None = None
    burn_in: int | None = None
    anneal: Callable[[jax.Array], ArrayLike] | None = None
    batch_size: int | None = None
    max_averaged_bytes: int = MAX_AVERAGED_BYTES

    def __post_init__(self) -> None:
        checks: dict[str, Callable[..., float | None]] = {
            **dict.fromkeys(("num_steps", "batch_size"), optional(count)),
            **dict.fromkeys(
                ("max_steps", "record_every", "max_averaged", "max_averaged_bytes"), count
            ),
            **dict.fromkeys(("tolerance", "skeleton_tolerance"), optional(positive_finite)),
            "step_size": optional(positive),
            "burn_in": optional(functools.partial(count, least=0)),
        }
        for name, check in checks.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))
        check_integrator(self.integrator)
        if self.observe is not None and not callable(self.observe):
            raise InputError(f"observe must be a function of a cloud, not {self.observe!r}.")
        if self.burn_in is not None and self.burn_in >= self.limit:
            raise InputError(f"burn_in={self.burn_in} leaves none of the {self.limit} steps.")
        if self.batch_size is not None and self.integrator.target_acceptance is not None:
            raise InputError("A Metropolis step needs all graphs. Leave batch_size out.")
        if self.batch_size is not None and self.integrator.solves_output_weights:
            raise InputError("TwoTimescale solves on all graphs. Leave batch_size out.")
        if self.num_steps is None and self.annealed >= self.limit:
            raise InputError(
                f"anneal ends at {self.alphas(self.limit - 1, 1)[0]:.6g}, not at the problem's "
                f"alpha={self.alpha:g}, so the run cannot converge. Change it, or give num_steps."
            )

    @property
    def limit(self) -> int:
        """The most steps that the run takes."""
        return self.num_steps or self.max_steps

    @property
    def expected_steps(self) -> int:
        """The length for which a skeleton is priced. An easy run converges in about 1,000."""
        return self.num_steps or 1000

    def alphas(self, first: int, length: int) -> np.ndarray:
        """α for some consecutive steps."""
        return self._alphas[np.minimum(np.arange(first, first + length), len(self._alphas) - 1)]

    @functools.cached_property
    def annealed(self) -> int:
        """The step from which α stays at the problem's."""
        away = np.flatnonzero(np.abs(self._alphas[: self.limit] - self.alpha) > 1e-4 * self.alpha)
        return int(away[-1]) + 1 if away.size else 0

    @functools.cached_property
    def _alphas(self) -> np.ndarray:
        if self.anneal is None:
            return np.array([self.alpha], np.float32)
        if not callable(self.anneal):
            raise InputError("anneal must map a step to α, as an optax schedule does.")
        # The last check looks ahead as that of a longer run does, so that one can resume the other.
        steps = jnp.arange(self.limit + MAX_CHECK_INTERVAL)
        table = np.asarray(jax.vmap(self.anneal)(steps), np.float32)
        valid = np.isfinite(table) & (table >= 0)
        if table.ndim != 1 or not valid[: self.limit].all():
            raise InputError("anneal must give one finite α, not negative, for every step.")
        return table if valid.all() else table[: self.limit]


class Start(NamedTuple):
    """The size of a run, and what it starts from."""

    num_particles: int
    num_replicas: int | None
    cloud: ParticleCloud | None
    run: Run | None

    @property
    def total_particles(self) -> int:
        return self.num_particles * (self.num_replicas or 1)

    def offset(self, name: str) -> int:
        """Where a column of the history stood at the end of the earlier run."""
        return 0 if self.run is None else getattr(self.run.history, name)[-1].item()


def plan_start(
    problem: Problem,
    init: Measure | HasMeasure | None,
    num_particles: int | None,
    num_replicas: int | None,
    key: jax.Array,
) -> Start:
    """Checks that ``init`` suits the problem and the sizes that were asked for."""
    particles = optional(count)("num_particles", num_particles)
    replicas = optional(count)("num_replicas", num_replicas)
    width = particles or 1024
    if init is None:
        return Start(width, replicas, None, None)
    run = init if isinstance(init, Run) else None
    cloud = getattr(init, "measure", init)
    if isinstance(cloud, Measure) and not isinstance(cloud, ParticleCloud):
        cloud = equilibrium_cloud(problem, cloud, jax.random.fold_in(key, 2), width, replicas)
    if not isinstance(cloud, ParticleCloud):
        raise InputError(
            f"init must be a run, a solution or a ParticleCloud, not {type(init).__name__}. "
            "problem.cloud(params) makes a cloud of parameters."
        )
    problem.check_measure(cloud)
    if particles not in (None, cloud.num_particles):
        raise InputError(f"init has {cloud.num_particles} particles, not {particles}.")
    if cloud.num_replicas is not None and replicas not in (None, cloud.num_replicas):
        raise InputError(f"init has {cloud.num_replicas} replicas, not {replicas}.")
    if not in_support(problem.prior, cloud.params):
        raise InputError(
            f"init has parameters that are not finite or that {problem.prior} rules out."
        )
    return Start(cloud.num_particles, replicas or cloud.num_replicas, cloud, run)


def averaged_capacity(problem: Problem, settings: Settings, start: Start) -> int:
    """How many clouds the time average may hold."""
    allowed = min(settings.max_averaged, settings.max_averaged_bytes // _particle_bytes(problem))
    return max(allowed // start.total_particles, 4)


def check_memory(problem: Problem, settings: Settings, start: Start, mesh: Mesh | None) -> None:
    """Raises an `InputError` if the peak cannot fit. benchmarks/peak_memory.py tests the sum."""
    devices, local_devices = count_devices(mesh)
    cloud = start.total_particles * _particle_bytes(problem)
    stored = min(averaged_capacity(problem, settings, start), settings.limit // SAMPLE_INTERVAL + 1)
    embedding, model = problem.embedding, problem.model
    tile = min(embedding.tile, math.ceil(start.total_particles / devices))
    # Every device holds the state before and after a chunk and the midpoint: 7 clouds. They share
    # the force, the noise and the vectors of the stiffness check: 3 more.
    device = cloud * (7 + 3 / devices) + count_bytes(embedding)
    device += BYTES_PER_ACTIVATION * tile * embedding.peak_size
    if settings.integrator.solves_output_weights:
        # The stored features, and a copy while they are evaluated, for one replica at a time.
        device += 8 * start.num_particles * stored_size(embedding, start.num_particles) / devices
        # A preconditioner before and after a chunk, and two more copies while it is renewed.
        rank = preconditioner_rank(embedding, start.num_particles, problem.num_outputs)
        device += 8 * (1 + (start.num_replicas or 1)) * rank * embedding.num_examples
    # The averaged clouds exist in the state, pooled, and as the result.
    host = COMPILER_BYTES + 3 * stored * cloud
    if settings.skeleton_tolerance and not settings.batch_size and isinstance(model, Network):
        dimension = model.dimension(problem.schema.num_features)
        host += fit_bytes(embedding, dimension, start.total_particles * settings.expected_steps)

    what = f"{start.total_particles:,} particles"
    advice = "Use fewer particles or replicas, or a lower max_averaged."
    if mesh is not None and backend() == "cpu":
        advice += " Each CPU device holds the whole cloud, so fewer of them need less."
    if accelerator_limit() is None:
        require_memory(what, advice, host=host + local_devices * device)
    else:
        require_memory(what, advice, host=host, accelerator=device + stored * cloud)


def _particle_bytes(problem: Problem) -> int:
    return count_bytes(template_for(problem.model, problem.schema))
