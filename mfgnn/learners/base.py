"""The interface of a learner."""

import abc
import enum
from typing import ClassVar, NamedTuple, Self

import jax

from mfgnn.arrays import Tensor
from mfgnn.errors import InputError
from mfgnn.measure.base import Measure
from mfgnn.measure.cloud import ParticleCloud
from mfgnn.measure.problem import Problem


class Fit(NamedTuple):
    """The result of `Learner.fit`. It is a pytree.

    Attributes:
        measure: The trained measure.
        converged: A boolean array. The estimators count the fits for which it is false.
    """

    measure: Measure
    converged: bool | Tensor


class Trajectory(NamedTuple):
    """The clouds along one fit, from `Learner.fit_with_history`.

    Attributes:
        step: When each was recorded.
        clouds: A `ParticleCloud` whose axis of replicas is that of the records.
    """

    step: Tensor
    clouds: ParticleCloud


class FitKind(enum.Enum):
    """How a learner's fits relate to the Gibbs measure, which decides the bounds that apply."""

    EXACT = "the Gibbs measure"
    SAMPLED = "particles that sample the Gibbs measure"
    OPTIMISED = "one network, found by optimisation"
    UNKNOWN = "unknown"


class Learner(abc.ABC):
    """The base class of training algorithms, which the estimators in `mf.gap` run many times.

    To write your own, subclass it as a frozen pytree with `tune` and `fit`. A learner is passed
    into compiled code as an argument, so tuning it again compiles nothing unless a shape changes.

    Attributes:
        float64: Whether compiled code that calls `fit` should run under ``jax.enable_x64``.
    """

    float64: ClassVar[bool] = False
    _fit_kind: ClassVar[FitKind] = FitKind.UNKNOWN
    _tunes_on_resamples: ClassVar[bool] = False
    _runs_on_host: ClassVar[bool] = False

    @abc.abstractmethod
    def tune(self, problem: Problem, key: jax.Array) -> Self:
        """Chooses the settings that all fits share, such as a step size. It runs on the host.

        Args:
            problem: A problem like those that will be fitted, with the same sample size.
            key: A random key.

        Returns:
            A copy of the learner with those settings fixed.
        """

    @abc.abstractmethod
    def fit(self, problem: Problem, key: jax.Array) -> Fit:
        """Trains on one problem. It can be jitted, and vmapped over keys, counts and α.

        Args:
            problem: The problem.
            key: A random key, for the start and the noise.

        Returns:
            The trained measure, and whether training converged.
        """

    def fit_with_history(self, problem: Problem, key: jax.Array) -> tuple[Fit, Trajectory]:
        """`fit`, which also records the clouds on its way. `Langevin` and `SGD` have it.

        Args:
            problem: The problem.
            key: As for `fit`.

        Returns:
            The result of `fit`, and a `Trajectory` from the first cloud to the last.
        """
        raise InputError(f"{type(self).__name__} has no history. Use Langevin or SGD.")

    def prepare(self, problem: Problem) -> Problem:
        """Chooses the fastest form of Φ that keeps the learner's accuracy. It runs on the host.

        Args:
            problem: The problem that `tune` saw.

        Returns:
            The problem in that form. Its counts and α may be replaced before `fit`.
        """
        return problem

    def _compression(self) -> tuple[float, int] | None:
        return None


def fit_kind(learner: type[Learner]) -> FitKind:
    """The kind declared by the class that defines `fit`: an override does not inherit it."""
    owner = next(base for base in learner.__mro__ if "fit" in vars(base))
    return vars(owner).get("_fit_kind", FitKind.UNKNOWN)


def tunes_on_resamples(learner: Learner) -> bool:
    """Whether `tune` draws samples from the counts, and so can be given a whole population."""
    return learner._tunes_on_resamples


def runs_on_host(learner: Learner) -> bool:
    """Whether `fit` cannot be traced, so that the estimators call it for one problem at a time."""
    return learner._runs_on_host


def compression(learner: Learner) -> tuple[float, int] | None:
    """The ``tolerance`` and ``num_evaluations`` of `compress` for one fit, if it may compress."""
    return learner._compression()
