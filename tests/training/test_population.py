import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from support import TINY, Compiled, arguments, hashes, lines, probe, rows, simulator, summary

import jaxrl_e2e as rl
from jaxrl_e2e.core import ranges
from jaxrl_e2e.experiments import evolve, report, train
from jaxrl_e2e.program.breeding import breed
from jaxrl_e2e.program.sharded import ShardedProgram
from jaxrl_e2e.storage import weights
from jaxrl_e2e.training.population import selection

FLAGS = dict(env=probe("Drift"), population=4, generations=4, total_steps=384, log_every=32, **TINY)
FLAGS |= dict(learning_rate="loguniform(1e-4,1e-1)", lr_schedule="constant", checkpoint_secs=0)


@pytest.mark.slow
def test_the_worst_follows_the_best_with_logged_mutations_and_resumes_exactly(monkeypatch):
    compiles, trace = [], ShardedProgram.trace_chunk
    monkeypatch.setattr(ShardedProgram, "trace_chunk", lambda *a: compiles.append(1) or trace(*a))
    assert evolve.main(arguments(FLAGS | dict(run_dir="p", keep_checkpoints=20))) == 0
    lineage, run = lines("p/lineage.jsonl"), rl.load_run("p")
    score, parent = (
        np.reshape([row[key] for row in lineage], (4, 4)) for key in ("score", "parent")
    )
    rates = np.reshape([row["hyper"]["learning_rate"] for row in lineage], (4, 4))
    assert len(compiles) == 1
    assert list(parent[0]) == [None] * 4
    assert sorted(np.floor(4 * np.log10(rates[0] / 1e-4) / 3)) == [0, 1, 2, 3]
    for generation in (1, 2, 3):
        worst, best = score[generation - 1].argmin(), score[generation - 1].argmax()
        assert list(parent[generation]) == [best if m == worst else m for m in range(4)]
        assert list(rates[generation] != rates[generation - 1]) == [m == worst for m in range(4)]
    assert ((rates >= 1e-4) & (rates <= 1e-1)).all()
    np.testing.assert_allclose(run.metrics["learning_rate"], rates.T.repeat(3, 1), 1e-6)
    assert [m["hyper"]["learning_rate"] for m in run.summary["members"]] == list(rates[-1])

    for step in (96, 160):  # At the end of a generation, and inside one.
        shutil.copytree("p", cut := Path(f"cut{step}"))
        for later in range(step + 32, 385, 32):
            shutil.rmtree(cut / "checkpoints" / str(later))
        (cut / "newest_checkpoint.json").write_text(str(step))
        assert evolve.main([f"--run_dir={cut}"]) == 0
        assert (hashes(cut), rows(cut), lines(cut / "lineage.jsonl")) == (
            hashes("p"),
            rows("p"),
            lineage,
        )
    with pytest.raises(rl.UsageError, match="jaxrl-e2e evolve --run_dir"):
        train.main(["--run_dir=p"])
    with pytest.raises(rl.UsageError, match="--merge cannot change"):
        evolve.main(["--run_dir=p", "--merge=average"])
    assert report.main(["p", "--csv=p.csv"]) == 0
    assert Path("p.csv").read_text().count("\nlineage,") == 16


def test_averaging_starts_alike_and_replaces_a_diverged_member_on_a_host_env():
    Path("faults").write_text("nan")
    flags = dict(env=simulator("Scripted"), env_workers=0, merge="average", learning_rate=0)
    assert evolve.main(arguments(FLAGS | flags | dict(run_dir="p", generations=2))) == 0
    first, *_, heir = lines("p/lineage.jsonl")[:5]
    assert first["score"] is None
    assert heir["parent"] in heir["averaged"]
    assert 0 not in heir["averaged"]
    assert summary("p")["members"][0]["diverged_step"] == 192 + 32  # Its env is still broken.
    kernels = weights.of_run(Path("p"), "last")["learner.params.policy.kernel"]
    assert np.abs(kernels).max() > 0
    assert (kernels == kernels[0]).all()


@pytest.mark.slow
def test_breeding_moves_the_whole_learner_or_averages_it():
    flags = dict(env=probe("Drift"), agent="sac", policy_lag=1, num_seeds=4, warmup_steps=0)
    flags |= dict(gradient_steps=1 / 32, minibatch_size=4, replay_size=64, normalize_obs=True)
    state = Compiled(**flags, **TINY).advance(3).state
    source, nobody = np.array([0, 3, 2, 3]), np.zeros(4, bool)
    bred = jax.jit(breed, static_argnums=4)
    old, new = jax.device_get((state, bred(state, source, nobody, {}, False)))
    parts = [state.teams for state in (old, new)]
    assert jax.tree.all(jax.tree.map(lambda a, b: np.array_equal(a[source], b), *parts))
    assert list(new.members.seed) == [0, 1, 2, 3]

    mixed = jax.device_get(bred(state, np.arange(4), source == 3, {}, False)).learners[""]
    for a, b in zip(*map(jax.tree.leaves, (old.learners[""].params, mixed.params)), strict=True):
        np.testing.assert_allclose(b, np.broadcast_to((a[1] + a[3]) / 2, a.shape), atol=1e-7)
    _, mean, variance = (
        total.high[[1, 3]] for total in old.learners[""].moments["observation"][:3]
    )
    whole = (variance + mean**2).mean(0) - mean.mean(0) ** 2
    np.testing.assert_allclose(mixed.moments["observation"].variance.high[0], whole, 1e-5)


def test_selection_replaces_every_diverged_member_and_mutates_within_range():
    random = np.random.default_rng(0)
    scores = np.array([np.nan, 5, np.nan, 1, np.nan, np.nan, np.nan, 3])
    parent = selection.choose(scores, False, random).parent
    assert set(parent[np.isnan(scores)]) <= {1, 7}
    assert list(parent[[1, 3, 7]]) == [1, 3, 7]
    assert list(selection.choose(np.ones(4), False, random).parent) == [0, 1, 2, 3]
    edge = ranges.Range("gamma", "uniform", (0.9, 0.99))
    values = selection.mutate(edge, [0.99] * 200, np.zeros(200, int), random)[1:]
    assert 0.9 < min(values) < 0.97
    assert max(values) < 0.99


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(hidden_sizes="choice(8,16)"), "cannot vary in a population"),
        (dict(gamma="uniform(1,1)"), "empty"),
        (dict(gamma="0.9,0.99"), "takes no sweep"),
        (dict(num_seeds=2), "--population"),
        (dict(generations=13), "12 updates"),
    ],
)
def test_bad_input_is_refused_before_any_work(flags, message):
    with pytest.raises(rl.UsageError, match=message):
        evolve.main(arguments(FLAGS | flags))
    assert not list(Path().iterdir())
