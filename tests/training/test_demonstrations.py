"""Logs: reading them in every form, refusing those that do not fit, and learning from them."""

import os
from pathlib import Path

import combined
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Compiled, config_of, finish, hashes, launch, probe, rows, summary

import jaxrl_e2e as rl
from jaxrl_e2e.api import requests
from jaxrl_e2e.config import resolve
from jaxrl_e2e.program.sharded import ShardedProgram
from jaxrl_e2e.storage import checkpoints
from jaxrl_e2e.training import loop
from jaxrl_e2e.training.demonstrations import replay
from jaxrl_e2e.training.output.console import Console

SMALL = dict(hidden_sizes="16", num_envs=4, rollout_length=4, quiet=True)


class Parts(rl.DeviceEnv):
    observation_space = {"x": rl.Box(0, 9, (1,)), "pair": (rl.Discrete(3), rl.Box(0, 1, (2,)))}
    action_space = rl.Box(0, 4, (1,))

    def reset_one(self, key):
        return 0, rl.TimeStep({"x": jnp.zeros(1), "pair": (0, jnp.zeros(2))})

    def step_one(self, state, action, key):
        return self.reset_one(key)


def seen(x):
    x = np.array(x, np.float32)[:, None]
    return {"x": x, "pair": (np.zeros(len(x), np.int32), np.zeros((len(x), 2), np.float32))}


def logs(**changes):
    """An episode of two steps that terminates, one of two that is cut short, and one step more."""
    return (
        dict(
            observation=seen([0, 1, 3, 4, 6]),
            action=np.array([[0], [1], [2], [3], [4]], np.float32),
            reward=np.array([1, 2, 3, 4, 5], np.float32),
            terminated=np.array([0, 1, 0, 0, 0], bool),
            truncated=np.array([0, 0, 0, 1, 0], bool),
            next_observation=seen([1, 2, 4, 5, 7]),
            action_mask=None,
            valid=None,
        )
        | changes
    )


def reader(source, env=Parts, agent="sac", **flags):
    request = requests.of(env=env, agent=agent, demonstrations=source, **flags)
    return replay.load(resolve.resolve(resolve.read(request)))


def test_logs_on_paper():
    read = reader(logs(), frame_stack=2)
    read = rl.ReplayReader(jax.tree.map(jnp.asarray, read.replay), read.newest_row, read.size, 2)
    age = jnp.arange(read.size)[::-1, None]
    steps = read.steps(age, 2)
    is_step = steps.is_taken[:, 0, 0]
    assert is_step.tolist() == [1, 1, 0, 1, 1, 0, 1]
    steps = jax.tree.map(lambda x: x[is_step, 0].tolist(), steps)
    assert steps.inputs.observation["x"] == [[0, 0], [0, 1], [3, 3], [3, 4], [6, 6]]
    assert steps.next_inputs.observation["x"] == [[1, 2], [1, 2], [4, 5], [4, 5], [6, 7]]
    assert steps.action == [[-1], [-0.5], [0], [0.5], [1]]
    assert [x[0] for x in steps.reward] == [1, 2, 3, 4, 5]
    assert [x[0] for x in steps.terminated] == [0, 1, 0, 0, 0]
    assert read.steps_left(age)[:, 0].tolist() == [2, 1, 0, 2, 1, 0, 1]


def saved(save, arrays):
    save("logs.npz", **arrays)
    return "logs.npz"


def dotted(arrays):
    flat = {name: x for name, x in arrays.items() if isinstance(x, np.ndarray)}
    for name in ("observation", "next_observation"):
        x, (first, second) = arrays[name].values()
        flat |= {f"{name}.x": x, f"{name}.pair.0": first, f"{name}.pair.1": second}
    return flat


def by_step(observation):
    return [jax.tree.map(lambda x, row=row: x[row], observation) for row in range(5)]


FORMS = {
    "savez": lambda: saved(np.savez, logs()),
    "compressed, flat": lambda: saved(np.savez_compressed, dotted(logs()) | {"note": "text"}),
    "no truncated": lambda: logs(truncated=None),
    "float64": lambda: jax.tree.map(np.float64, logs()),
    "lists": lambda: jax.tree.map(np.ndarray.tolist, logs()),
    "JAX": lambda: jax.tree.map(jnp.asarray, logs()),
    "other axes": lambda: logs(action=np.arange(5), reward=np.arange(1, 6)[:, None]),
    "a dict for each step": lambda: logs(observation=by_step(logs()["observation"])),
}


@pytest.mark.parametrize("form", FORMS)
def test_logs_as_people_keep_them_are_the_same(form):
    ours, clean = (jax.tree.leaves(reader(x).replay) for x in (FORMS[form](), logs()))
    for x, y in zip(ours, clean, strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


def test_without_next_observations_only_steps_that_need_none_are_lost():
    valid = reader(logs(next_observation=None)).replay.valid[:, 0]
    assert valid.tolist() == [1, 1, 0, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(action=np.array([0, 1, 2, 4.5, 4])), "row 3, action holds 4.5, outside .*Box"),
        (dict(observation=seen([0, 1, 300, 4, 6])), "row 2, observation.x holds 300, outside"),
        (dict(reward=np.array([1, np.nan, 3, 4, 5])), "row 1, reward is not a finite"),
        (dict(terminated=np.array([0, 2, 0, 0, 0])), "row 1, terminated is 2"),
        (dict(truncated=np.zeros(5)), "row 3, no episode ends, but next_observation"),
        (dict(action=np.zeros((5, 2))), r"action has shape \(5, 2\), but 5 rows .* \(5, 1\)"),
        (dict(reward=np.zeros(4)), r"reward has shape \(4,\)"),
        (dict(reward=None), "no array reward"),
        (dict(observation=np.zeros(5)), "no array observation.pair.0"),
        (dict(action=["a"] * 5), "must be an array of numbers"),
        (dict(reward=np.broadcast_to(0.0, 10**13)), "too large for memory"),
    ],
)
def test_logs_that_do_not_fit_are_refused_with_the_row_and_the_cause(changes, message):
    with pytest.raises(rl.UsageError, match=message):
        rl.train(Parts, "sac", demonstrations=logs(**changes), run_dir="run")
    assert not os.path.exists("run/config.json")


def switches(**changes):
    """The best actions at the first step."""
    cue = np.arange(40) % 2
    mask = np.tile(np.arange(6) < 5, (40, 1))
    steps = dict(observation=np.stack([cue, 0 * cue], 1), action_mask=mask, reward=1.2 + 0 * cue)
    return steps | dict(action=np.stack([5 + cue, 2 + 0 * cue], 1), terminated=cue < 2) | changes


def test_an_illegal_action_is_refused():
    action = switches()["action"]
    action[7, 1] = 3
    with pytest.raises(rl.UsageError, match="row 7, the action is not legal"):
        reader(switches(action=action), probe("Switches"))


class Planted:
    def __reduce__(self):
        return os.mkdir, ("planted",)


def test_a_file_cannot_run_code():
    with pytest.raises(rl.UsageError, match="not only NumPy's arrays"):
        reader(saved(np.savez, logs(observation={"x": Planted()})))
    assert not os.path.exists("planted")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(total_steps=0), "--total_steps=0 needs --demonstrations"),
        (dict(pretrain_steps=5), "--pretrain_steps needs --demonstrations"),
        (dict(demonstrations="a.npz", pretrain_steps=0), "only SAC and DQN"),
        (dict(demonstrations="a.npz", action_repeat=2), "single env steps"),
        (dict(demonstrations="a.npz"), "a.npz cannot be used. They cannot be read"),
        (dict(demonstrations="minari/none/absent-v0"), "cannot be read"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "minari")
    with pytest.raises(rl.UsageError, match=message):
        rl.train("CartPole-v1", **flags)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_is_read_as_the_raw_env_played(monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", os.path.abspath("minari"))
    env, episodes, played = gym.make("CartPole-v1", max_episode_steps=14), [], []
    for seed in range(2):
        episode = minari.data_collector.EpisodeBuffer(observations=env.reset(seed=seed)[0])
        while not (len(episode) and (episode.terminations[-1] or episode.truncations[-1])):
            action = len(episode) % 2 * seed
            names = "observation", "reward", "terminated", "truncated", "info"
            step = dict(zip(names, env.step(action), strict=True))
            episode = episode.add_step_data(step | {"action": action})
        episodes.append(episode)
        played += list(episode.observations)
    minari.create_dataset_from_buffers("ours/cartpole-v0", episodes, env)
    read = reader("minari/ours/cartpole-v0", "CartPole-v1", "dqn").replay
    np.testing.assert_array_equal(read.frames.newest[:, 0], played)
    assert read.valid.sum() == sum(map(len, episodes))
    assert read.terminated.sum() == sum(x.terminations[-1] for x in episodes) == 1


class Marked(rl.SAC):
    def loss(self, model, params, batch):
        is_logged = batch.reward > 0  # The env pays nothing.
        marks = {"logged": is_logged, "wrong": is_logged != batch.origin.is_logged}
        return super().loss(model, params, batch)[0], marks


def test_training_keeps_drawing_its_share_from_the_logs():
    flags = dict(preset="none", warmup_steps=0, pretrain_steps=0, demonstration_share=0.3)
    path = saved(np.savez, logs())
    run = Compiled(env=Parts, agent=Marked, demonstrations=path, mesh="1x2", **flags | SMALL)
    metrics, logged = run.advance(3).metrics(), 0.3 * 5 / 7  # Two of its seven rows are no steps.
    assert metrics["logged"] == pytest.approx(logged / (logged + 0.7), abs=0.02)
    assert metrics["wrong"] == 0


@pytest.mark.slow
def test_pretraining_stops_and_resumes_exactly_and_training_can_follow(monkeypatch):
    flags = dict(demonstrations=switches(), pretrain_steps=70, **SMALL)
    flags |= dict(env=probe("Switches"), agent="dqn", mesh="1x1", warmup_steps=0)
    rl.train(**flags, total_steps=0, run_dir="whole")
    assert (summary("whole")["status"], summary("whole")["steps"]) == ("finished", 0)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "CHUNK_SECONDS", 0)
        patch.setattr(Console, "pretraining", lambda *_: os.kill(os.getpid(), 15))
        with pytest.raises(rl.RunError, match="SIGTERM stopped the run"):
            rl.train(**flags, total_steps=0, run_dir="resumed")
    assert summary("resumed")["status"] == "stopped"
    assert hashes("resumed") != hashes("whole")
    with pytest.raises(rl.UsageError, match="Give them again"):
        rl.train(run_dir="resumed", quiet=True)
    starts, pretrain = [], ShardedProgram.pretrain
    monkeypatch.setattr(ShardedProgram, "pretrain", lambda *a: starts.append(a[2]) or pretrain(*a))
    rl.train(**flags, run_dir="resumed")
    assert starts[0] == 1
    assert hashes("resumed") == hashes("whole")
    with pytest.raises(rl.UsageError, match="learned from logs alone"):
        rl.load_runs("whole").to_pandas()
    Path("resumed/checkpoints/0").rename("lost")
    rl.train(**flags, run_dir="resumed")
    assert hashes("resumed") == hashes("whole")
    moved = dict(demonstrations=saved(np.savez, switches()), total_steps=3200)
    rl.train(**flags | moved, run_dir="whole")
    assert [row["step"] for row in rows("whole")] == list(range(32, 3201, 32))
    assert len(rl.load_runs("whole", "resumed").to_pandas()) == 100


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "impala", "pqn", "sac", "dqn"])
def test_every_agent_learns_the_logged_actions_with_no_env_step(agent):
    flags = dict(demonstrations=switches(), total_steps=0, pretrain_steps=400, num_seeds=2)
    run = rl.train(probe("Switches"), agent, **flags, **SMALL)
    for member in range(2):
        action = run.policy(member).act([[0, 0], [1, 0]], action_mask=switches()["action_mask"][:2])
        assert action.tolist() == [[5, 2], [6, 2]]


@pytest.mark.slow
def test_a_memory_is_cloned_from_a_rollout_file_by_the_command():
    cue = np.random.default_rng(0).choice([-1, 1], 100).repeat(5)
    time = np.arange(500) % 5
    observation = np.stack([cue * (time == 0), time], 1)
    np.savez("logs.npz", observation=observation, action=0.8 * cue, terminated=time == 4)
    flags = dict(env=probe("Recall"), env_kwargs={"is_continuous": True}, memory="gru")
    flags |= dict(demonstrations="logs.npz", total_steps=0, pretrain_steps=300, run_dir="run")
    status, output = finish(launch(**flags, hidden_sizes=16, memory_size=16))
    assert status == 0, output
    assert "500 steps in 100 episodes" in output
    assert rl.evaluate("run", episodes=20, greedy=True)["iqm"] == 1


@pytest.mark.slow
def test_pretraining_does_not_depend_on_the_mesh():
    flags = dict(demonstrations=logs(), total_steps=0, pretrain_steps=30, optimizer="sgd", **SMALL)
    one, two = (rl.train(Parts, "sac", mesh=x, **flags).policy().params for x in ("1x1", "1x2"))
    for x, y in zip(*map(jax.tree.leaves, (one, two)), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-5)


def test_each_agent_of_a_team_has_its_own_episodes():
    x = np.arange(3 * 3 * 3, dtype=np.float32).reshape(3, 3, 3) / 3  # [steps, agents, ...]
    valid = np.array([[1, 1, 1], [1, 0, 1], [1, 0, 1]], bool)
    steps = dict(observation=x, action=np.zeros((3, 3)), valid=valid)
    kwargs = dict(masks=False, teams=True, turns=False)
    read = reader(steps, combined.OnDevice, "ppo", env_kwargs=kwargs, agent_index=True).replay
    seen = jax.tree.map(lambda x: x[read.valid][:, 0].tolist(), read.frames.newest)
    assert seen == {"agent_index": [0, 0, 0, 1, 2, 2, 2], "observation": [0, 3, 6, 1, 2, 5, 8]}


def test_hindsight_needs_the_last_observations():
    steps = combined.demonstrations(masks=False, goals=True, choices=False)
    flags = dict(env_kwargs=dict(masks=False, teams=False, turns=False, goals=True))
    with pytest.raises(rl.UsageError, match="no array next_observation"):
        reader(steps | dict(next_observation=None), combined.OnDevice, hindsight="final", **flags)


def test_a_run_on_logs_alone_uses_the_given_rate_and_refuses_an_idle_sweep():
    flags = dict(env=probe("Switches"), agent="dqn", total_steps=0, **SMALL)
    flags |= dict(demonstrations=saved(np.savez, switches()))
    assert config_of(flags | dict(learning_rate=0.1)).agent.pretrain_learning_rate is None
    with pytest.raises(rl.UsageError, match="never reads --epsilon_end"):
        rl.train(**flags, epsilon_end=[0.1, 0.2])


def test_a_subclass_that_cannot_pretrain_is_told_what_to_define():
    class Hurried(rl.DQN):
        def pretraining_loss(self, model, params, batch):
            return batch.bonus, {}

    with pytest.raises(rl.UsageError, match="(?s)bonus.*pretraining_minibatches"):
        rl.train(probe("Switches"), Hurried, demonstrations=switches(), **SMALL)


def test_auto_keeps_a_clone():
    assert config_of(dict(env="Pendulum-v1", demonstrations="a.npz")).agent.critic_warmup


@pytest.mark.parametrize("has_moments", [False, True])
def test_the_logs_rewards_count_once_beside_those_of_a_source(has_moments):
    flags = dict(total_steps=0, pretrain_steps=1, preset="none", demonstrations=logs(), **SMALL)
    rl.train(Parts, "sac", normalize_reward=has_moments, run_dir="source", **flags)
    rl.train(Parts, "sac", normalize_reward=True, init_from="source", run_dir="run", **flags)
    moments = checkpoints.newest_good(Path("run")).on_host(("learner.moments.reward",))
    count = sum(x.sum() for name, x in moments.items() if ".samples." in name)
    assert count == 5 * (1 + has_moments)
