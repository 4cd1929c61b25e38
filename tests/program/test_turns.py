"""Self-play in games of turns."""

import subprocess
import sys
from pathlib import Path

import games
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import EXAMPLES, TINY, Compiled, hashes, rows

import jaxrl_e2e as rl
from jaxrl_e2e.agents.parts import returns
from jaxrl_e2e.evaluation import matches
from jaxrl_e2e.experiments import evaluate, report

NIM = dict(env=games.Nim, num_envs=16, rollout_length=8, hidden_sizes="16", learning_rate=0.02)
NIM |= dict(total_steps=8192, log_every=2048, eval_episodes=64)


def test_returns_are_a_negamax_through_a_double_move_and_a_time_limit():
    """With gamma 0.5 and a last value of 32 for player 1, the returns are, from the end:

    8 - 16 = -8, then 4 + 4 = 8, then for the same player 2 + 4 = 6, and 1 - 3 = -2.
    """
    run = Compiled(env=games.Script, policy_lag=1, agent_index=True, **TINY)
    rollout = run.rollouts(1)
    assert rollout.inputs.observation["agent_index"][:5, 0].tolist() == [0, 1, 1, 0, 1]
    values = jnp.array([3.0, 1, 4, 1, 32, 99, 99, 99, 99])[:, None] + jnp.zeros(4)
    given = values, rollout.reward, rl.PPO(gamma=0.5).discount(rollout), rollout.valid
    by_gae = values[:-1] + rl.gae(*given, 1.0)
    by_vtrace = returns.vtrace(*given, jnp.ones((8, 4)))[0]
    np.testing.assert_allclose([by_gae[:4, 0], by_vtrace[:4, 0]], [[-2, 6, 8, -8]] * 2)
    assert run.metrics()["episode_return"] == 1 - 2 - 4 + 8  # The first player's.


@pytest.mark.parametrize(
    ("n_step", "rewards", "discounts"),
    [
        (1, [1, 2, 4, 8], [-1 / 2, 1 / 2, -1 / 2, -1 / 2]),
        (3, [1 - 1 - 1, 2 + 2 - 2, 4 - 4, 8], [1 / 8, 1 / 8, 1 / 4, -1 / 2]),
    ],
)
def test_replayed_steps_are_a_negamax_too(n_step, rewards, discounts):
    """By the time of the first step. The moves pay players 0, 1, 1 and 0, and then 1 is to move."""

    class Audited(rl.DQN):
        def loss(self, model, params, batch):
            time = batch.inputs.observation
            is_right = batch.reward == jnp.array(rewards)[time]
            is_right &= batch.discount == jnp.array(discounts)[time]
            checks = {"wrong": ~is_right} | {f"at_{t}": time == t for t in range(4)}
            return super().loss(model, params, batch)[0], checks

    flags = dict(n_step=n_step, gamma=0.5, warmup_steps=0, replay_size=80, normalize_reward=False)
    flags |= TINY | dict(gradient_steps=0.25, rollout_length=5)  # One game: no return is cut short.
    metrics = Compiled(env=games.Script, agent=Audited, **flags).advance(6).metrics()
    assert metrics["wrong"] == 0
    assert min(metrics[f"at_{t}"] for t in range(4)) > 0.2


@pytest.mark.parametrize(
    "flags",
    [
        dict(agent="dqn", n_step=1),
        dict(agent="sac", entropy_fraction=0.1, initial_temperature=0.05),
        pytest.param(dict(agent="dqn", n_step=3, num_atoms=21), marks=pytest.mark.slow),
        pytest.param(
            dict(agent="sac", num_atoms=21, entropy_fraction=0.1, initial_temperature=0.05),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["dqn", "sac", "categorical dqn", "categorical sac"],
)
def test_self_play_from_a_replay_solves_nim(flags):
    small = dict(num_envs=16, rollout_length=8, hidden_sizes="16", learning_rate=0.003)
    small |= dict(total_steps=8192, warmup_steps=512, replay_size=2048, minibatch_size=32)
    program = rl.Program(games.Nim, gradient_steps=0.25, **small, **flags)
    state, update = program.init(), jax.jit(program.update)
    for _ in range(64):
        state, _ = update(state)
    policy, legal = program.policy(state), np.ones((2, 2), bool)
    assert policy.act([4, 2], action_mask=legal).tolist() == [1, 2]
    np.testing.assert_allclose(policy.value([4, 3], action_mask=legal), [1, -1], atol=0.3)


@pytest.mark.parametrize(
    ("agent", "flags"),
    [
        ("ppo", dict(entropy_coef=0.01)),
        pytest.param("impala", dict(entropy_coef=0.01), marks=pytest.mark.slow),
        pytest.param("pqn", dict(q_lambda=0), marks=pytest.mark.slow),
    ],
)
def test_self_play_solves_nim_and_is_scored_by_matches(agent, flags, capsys):
    run = rl.train(agent=agent, **NIM, **flags, run_dir="r")
    policy, legal = run.policy(checkpoint="last"), np.ones((2, 2), bool)
    assert policy.act([4, 2], action_mask=legal).tolist() == [1, 2]
    np.testing.assert_allclose(policy.value([4, 3], action_mask=legal), [1, -1], atol=0.3)
    assert run.summary["members"][0]["rating"] > 100
    assert "against random" in capsys.readouterr().out
    assert np.isnan(run.metrics["win_rate_earlier"][0]).tolist() == [True, False, False, False]
    best = rl.evaluate(run, checkpoint="best", episodes=400, greedy=True)["members"][0]
    assert best["step"] == run.metrics["step"][0, ::-1][run.metrics["rating"][0, ::-1].argmax()]
    # Moving second, it wins unless the random player takes one stone, and then does not miss.
    first, second = np.reshape(
        rl.evaluate(run, episodes=400, greedy=True)["members"][0]["returns"], (-1, 2)
    ).T
    assert (first == 1).all()
    assert 0.5 < (second == 1).mean() < 0.9
    mirror = rl.evaluate(run, against=run, episodes=9, greedy=True)["members"][0]
    assert (mirror["wins"], mirror["draws"], mirror["losses"]) == (5, 0, 5)
    assert report.main(["r", "--table=t.md"]) == 0
    assert "rating" in Path("t.md").read_text()


RECALL = dict(num_envs=16, rollout_length=10, hidden_sizes="16", eval_every=0, total_steps=16_000)
WITH_A_PAST = {
    "memory": dict(memory="gru", memory_size=8, learning_rate=0.02, entropy_coef=0),
    "frames": dict(frame_stack=2, learning_rate=0.02, entropy_coef=0),
    "frames in a replay": dict(
        agent="dqn", frame_stack=2, warmup_steps=320, replay_size=2000, gradient_steps=0.05
    ),
}


def share_named(policy):
    """How often the greedy policy names the coin that it is asked for."""
    return rl.rollout(policy, steps=400).reward.reshape(-1, 4)[:, 2:].mean()


@pytest.mark.slow
@pytest.mark.parametrize("past", WITH_A_PAST)
def test_each_player_learns_from_its_own_past(past):
    policy = rl.train(games.Recall, **RECALL, **WITH_A_PAST[past]).policy()
    assert share_named(policy) == 1
    for coin in (0, 1):  # As a user plays one side: with a carry of its own.
        _, carry = policy.step(coin)
        assert policy.step(games.Recall.BLANK, carry)[0] == coin
    (against_random,) = rl.evaluate(policy, episodes=64, greedy=True)["members"]
    assert against_random["losses"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("past", ["memory", "frames"])
def test_nothing_passes_from_one_player_to_the_other(past):
    """The critic could otherwise foresee the rewards, and the policy name the other's coin."""
    flags = RECALL | WITH_A_PAST[past] | dict(env_kwargs={"asks": "other"})
    run = rl.train(games.Recall, **flags)
    assert np.nanmean(run.metrics["value_loss"][0, -10:]) > 0.5 * run.metrics["value_loss"][0, 5]
    assert 0.35 < share_named(run.policy()) < 0.65


def test_the_loss_sees_the_memory_with_which_each_player_moved():
    """Fixed weights give the same values again, also through a double move and across rollouts."""

    class Audited(rl.PPO):
        def loss(self, model, params, batch):
            gap = abs(model(params, batch.inputs).value - batch.value)
            return super().loss(model, params, batch)[0], {"gap": gap}

    flags = TINY | dict(
        rollout_length=7, memory="lstm", memory_size=4, learning_rate=0, value_clip=1
    )
    assert Compiled(env=games.Script, agent=Audited, **flags).advance(4).metrics()["gap"] < 1e-6


def test_each_player_has_a_stack_of_its_own_frames():
    """The moves are by players 0, 1, 1 and 0, and then 1 is shown the end."""
    stacks = Compiled(env=games.Script, policy_lag=1, frame_stack=2, **TINY).rollouts(1)
    expected = [[0, 0], [1, 1], [1, 2], [0, 3], [2, 4], [0, 0], [1, 1]]
    assert stacks.inputs.observation[:7, 0].tolist() == expected


def test_ratings_on_paper():
    def rating(points, *opponents):
        return matches.rating(np.array(points)[:, None], 100, np.array(opponents)[:, None])[0]

    assert rating([50, 50], 0.0, 400.0) == pytest.approx(200)
    assert rating([100], 30.0) == pytest.approx(30 + 400 * np.log10(100.5 / 0.5))


@pytest.mark.slow
def test_self_play_resumes_exactly_and_is_the_same_on_any_mesh():
    flags = NIM | dict(total_steps=640, log_every=128, policy_lag=1, optimizer="sgd", num_seeds=2)
    flags |= dict(normalize_reward=True, mesh="2x2")
    rl.train(**flags, run_dir="resumed", callback=lambda rows: rows[0]["step"] > 200)
    run, _ = (rl.train(**flags, run_dir=name) for name in ("resumed", "whole"))
    assert hashes("whole") == hashes("resumed")
    assert rows("whole") == rows("resumed")
    single = rl.train(**flags | dict(mesh="1x1")).metrics
    np.testing.assert_allclose(single["value_loss"], run.metrics["value_loss"], rtol=1e-3)


@pytest.mark.slow
def test_search_and_evolve_rank_by_rating():
    flags = NIM | dict(
        env=f"{games.__file__}:Nim", learning_rate="choice(0,0.02)", total_steps=4096
    )
    best = rl.search(grid=True, workers=1, **flags).best
    assert best["flags"]["learning_rate"] == 0.02
    assert best["score"] > 100
    with pytest.raises(rl.UsageError, match="every generation needs a rating"):
        rl.evolve(population=2, generations=2, eval_every=4096, **flags)
    rl.evolve(population=2, generations=2, run_dir="e", **flags)
    assert Path("e/lineage.jsonl").read_text().count('"rating"') == 4
    assert evaluate.main(["--run_dir=e", f"--against={best['run_dir']}@0", "--episodes=2"]) == 0


class OneSided(rl.DQN):
    takes_turns = False


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(agent=OneSided), "do not change their sign"),
        (dict(env_kwargs={"hidden": True}, agent="dqn"), "DQN bootstraps from it"),
        (dict(env_kwargs={"hidden": True}, agent="sac"), "SAC bootstraps from it"),
        (dict(action_repeat=2), "one player's move for the other"),
        (dict(env_kwargs={"hidden": True}), "--gae_lambda=1"),
        (dict(env_kwargs={"hidden": True}, agent="pqn"), "--q_lambda=1"),
    ],
)
def test_what_cannot_work_is_refused_with_its_reason(flags, message):
    with pytest.raises(rl.UsageError, match=message):
        rl.train(games.Script, **flags)


@pytest.mark.slow
def test_a_card_policy_takes_the_raw_observation_and_its_seat():
    flags = dict(env="pgx/kuhn_poker", agent_index=True, total_steps=32, eval_episodes=2, **TINY)
    policy = rl.train(**flags).policy()
    assert policy.act(np.eye(7)[0], action_mask=[0, 1], agent_index=1) == 1
    assert rl.train(**flags, dry_run=True) is None


def test_exploitability_on_paper():
    assert games.kuhn_exploitability([0.5] * 3, [0.5] * 3) == pytest.approx(11 / 24)


@pytest.mark.slow
def test_the_example_plays_connect_four_to_the_end():
    command = [sys.executable, EXAMPLES / "connect_four.py", "8k"]
    moves = "x\n9\n" + "1\n2\n3\n4\n5\n6\n7\n" * 21
    result = subprocess.run(command, input=moves, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] in ("You win.", "You lose.", "A draw.")
