"""The estimators with the library's learners, with a user's own parts, and for other back ends."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

import mfgnn as mf
from mfgnn.generalization.gap import expected, held_out, linear_response, refits, replace_one
from mfgnn.generalization.gap.replicates import Compressor, Replicates
from mfgnn.status import Status
from tests import own_parts
from tests.generalization.small_worlds import World, divergence, random_graphs

KEY, N = jax.random.key(0), 30
OPTIONS = {"n": N, "num_replicates": 4, "key": KEY, "progress": False}


@pytest.fixture(scope="module")
def problem():
    data = random_graphs(np.random.default_rng(0), 6, 1, np.array([-1, 1] * 3))
    return mf.Problem(data, mf.GCN(), 30.0)


@pytest.fixture(scope="module")
def truth(problem):
    """Held-out, replace-one, KL and symmetrised KL of the four pairs, from a fine grid."""
    world, rows = World(problem, points=61), []
    batch = Replicates(
        problem, mf.SGD(optax.sgd(1), num_particles=1, num_epochs=0), problem.data, N, 4, KEY
    ).batch(range(4))
    for counts, (old, new) in zip(batch.samples.counts, batch.exchanged, strict=True):
        first, second = world.fit(counts), world.fit(counts - np.eye(6)[old] + np.eye(6)[new])
        change = second.losses - first.losses
        there = divergence(first.log_mass, second.log_mass)
        back = divergence(second.log_mass, first.log_mass)
        rows.append((world.gap(counts), (change[old] - change[new]) / 2, there, there + back))
    return np.transpose(rows)


def test_the_exact_learner_against_a_separate_solver(problem, truth):
    held, gap, _ = mf.gap.compare(problem, mf.Exact(), problem.data, **OPTIONS)
    assert truth[1].mean() > 1e-3 and gap.exact and not gap.unconverged
    assert held.terms == pytest.approx(truth[0], abs=1e-4)
    for found, exact in zip((gap.terms, gap.kl, gap.symmetrised_kl), truth[1:], strict=True):
        assert found == pytest.approx(exact, rel=5e-3, abs=1e-8)
    assert mf.bounds.kl_upper(problem, gap).status == "proved"
    assert mf.bounds.kl_lower(problem, gap).status == "proved"


def test_a_measure_that_did_not_converge_counts_whatever_its_learner_says(problem):
    measure = mf.solve_gibbs(problem, tolerance=1e-2, progress=False).measure
    stacked = dataclasses.replace(measure, _status=np.array([0, int(Status.IMPRECISE), 0]))
    batch = refits.Batch(mf.Exact(), problem, {}, KEY, range(3))
    assert batch.failed(mf.Fit(stacked, np.array([True, True, False]))) == [False, True, True]


def test_a_users_own_neuron_loss_prior_and_integrator(problem):
    own = problem.replace(
        model=own_parts.TWO_LAYERS,
        alpha=10.0,
        prior=own_parts.LogisticPrior(),
        loss=own_parts.log_cosh,
    )
    learner = mf.Langevin(
        num_particles=8, num_steps=192, step_size=0.25, integrator=own_parts.Heun()
    )
    _, gap, predicted = mf.gap.compare(
        own, refits.Tuned(learner), own.data, **OPTIONS | {"num_replicates": 48}
    )
    assert abs(gap.value - predicted.value) < 4 * gap.stderr < gap.value


@pytest.mark.parametrize(
    "learner",
    [
        mf.Exact(),
        mf.Langevin(num_particles=8, num_steps=96, step_size=0.1),
        mf.SGD(optax.adam(0.1), num_particles=8, num_epochs=2),
    ],
    ids=["Exact", "Langevin", "SGD"],
)
def test_the_estimators_lower_for_gpu_and_tpu(problem, learner):
    if isinstance(learner, mf.Exact):
        learner = learner.tune(problem, KEY)
    counts = np.ones((2, 6), np.float32)
    batch = refits.Batch(learner, problem, refits.Sample(counts), jax.random.split(KEY), range(2))

    def export(function, *arguments):
        exported = jax.export.export(jax.jit(function), platforms=("cuda", "tpu"))(*arguments)
        assert exported.platforms == ("cuda", "tpu") and "callback" not in exported.mlir_module()
        return jax.tree.unflatten(
            exported.out_tree,
            [jax.ShapeDtypeStruct(at.shape, at.dtype) for at in exported.out_avals],
        )

    def read(function, *more, **static):
        mapped = functools.partial(refits.map_samples.__wrapped__, static=static.items())
        return export(mapped, jax.tree_util.Partial(function), problem, batch.samples, fits, *more)

    with jax.enable_x64(learner.float64):
        fits = export(refits.map_samples.__wrapped__, *batch.fit_arguments())
        pairs = read(replace_one.compare_fits, fits, counts, np.zeros((2, 2), int))
        assert pairs.term.shape == (2, 1)
        fits = fits.measure
        assert read(expected.risk_of).shape == (2,)
        assert read(held_out.losses_of).shape == (2, 6)
        assert read(linear_response.response_of, rank=64).terms.shape == (2, 6)


def test_each_fresh_sample_gets_an_accurate_skeleton():
    samples = [mf.CorePeriphery(num_features=2).sample(key, 40) for key in jax.random.split(KEY)]
    problem = mf.Problem(samples[0], mf.GCN(), 1.0)
    pilot, unseen = (
        problem.cloud(part) for part in np.random.default_rng(0).normal(size=(2, 512, 3))
    )
    stacked = Compressor(pilot, 1e-4, 0).skeletons(samples)
    assert stacked.cost < problem.embedding.cost / 4
    for index, sample in enumerate(samples):
        own = jax.tree.map(lambda leaf, index=index: leaf[index], stacked)
        assert np.abs(unseen.predict(own) - unseen.predict(sample)).max() < 1e-4
    assert Compressor(pilot, 1e-9, 0).skeletons(samples) is None


@pytest.mark.slow
def test_langevin_pairs_match_the_exact_ones_term_by_term(problem, truth):
    gap = mf.gap.replace_one(problem, mf.Langevin(num_particles=1024), problem.data, **OPTIONS)
    assert np.linalg.norm(gap.terms - truth[1]) < 0.03 * np.linalg.norm(truth[1])
