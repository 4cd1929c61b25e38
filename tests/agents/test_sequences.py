"""Replay with memory and with hindsight, against plain lists of steps."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from replays import SLOTS, made_up_rollouts
from support import EXAMPLES, Compiled, config_of, make_env, probe

import jaxrl_e2e as rl
from jaxrl_e2e.agents.parts import transitions
from jaxrl_e2e.core.goals import Goals
from jaxrl_e2e.core.trees import index_tree
from jaxrl_e2e.core.types import Clock

UPDATES, LENGTH, ROLLOUTS = 9, 4, 5
BIT_FLIP = f"{EXAMPLES}/bit_flip.py:BitFlip"


def with_goals(inputs):
    pairs = inputs.observation["pairs"]
    parts = {"achieved_goal": pairs[..., 0], "desired_goal": -pairs[..., 1]}
    return inputs._replace(observation=parts)


def sampled(repeats=1, depth=1, goals=None, **settings):
    """A plain list of steps, and the batch that starts at each of their ages in a wrapped ring."""
    env = make_env("CartPole-v1")
    sizes = dict(num_envs=SLOTS, rollout_length=LENGTH, replay_size=SLOTS * LENGTH * ROLLOUTS)
    hindsight = settings.pop("hindsight", None)
    agent = rl.DQN(gamma=0.5, **sizes, **settings).resolve(env)
    agent = agent.replace(goals=goals, hindsight=hindsight, hindsight_share=1.0)
    agent = agent.replace(stack_depth=depth, tracks_episodes=True)
    model, ring = agent.model(env.observation_space, env.action_space, "cpu"), agent._ring
    rollouts = [
        x._replace(inputs=with_goals(x.inputs), final=with_goals(x.final))
        for x in made_up_rollouts(ring, UPDATES)
    ]
    replay, add = ring.empty(rollouts[0]), jax.jit(ring.add)
    for update, rollout in enumerate(rollouts):
        replay = add(replay, rollout, np.int32(update))
    shard = dict(keys=jax.random.split(jax.random.key(0), SLOTS), replay=replay)
    shard = rl.Shard(**dict.fromkeys(rl.Shard._fields) | shard | dict(clock=Clock.finished(update)))
    ages = jnp.tile(jnp.arange(LENGTH * ROLLOUTS)[:, None], (repeats, SLOTS))
    read = jax.jit(lambda: agent.read_transitions(model, shard, agent.reader(shard), ages))
    every = jax.tree.map(lambda *x: np.concatenate(x), *rollouts)
    seen = np.concatenate([x.observation["achieved_goal"] for x in (every.inputs, rollout.final)])
    return every, seen[..., -1], jax.device_get(read())


def test_a_sequence_forgets_at_each_episodes_start_and_bootstraps_within_it():
    every, seen, batch = sampled(memory="gru", burn_in=2, sequence_length=3, n_step=2)
    newest, length = len(every.valid) - 1, 2 + 3 + 1
    oldest = newest + 1 - LENGTH * ROLLOUTS
    for age, slot in np.ndindex(LENGTH * ROLLOUTS, SLOTS):
        own = index_tree(batch, (slice(age * length, (age + 1) * length), slot))
        steps = own.origin._replace(steps=own.origin.steps[:, None])
        after = own.next_inputs.observation["achieved_goal"]
        after = transitions.at_bootstrap(own._replace(origin=steps), jnp.asarray(after))[:, 0]
        for i, row in enumerate(range(newest - age - 2, min(newest - age + 4, newest + 1))):
            assert own.valid[i] == (2 <= i < 5 and every.valid[row, slot])
            if row < oldest:
                continue
            assert own.inputs.observation["achieved_goal"][i] == seen[row, slot]
            assert own.inputs.first[i] == (row == oldest or not every.valid[row - 1, slot])
            assert own.next_inputs.first[i] == (not every.valid[row, slot])
            if own.valid[i]:
                taken = [*every.valid[row : row + 2, slot], False].index(False)
                assert after[i] == seen[row + taken, slot]


@pytest.mark.parametrize(("strategy", "depth"), [("future", 1), ("final", 3)])
def test_hindsight_takes_goals_from_later_in_the_episode(strategy, depth):
    def is_met(achieved, desired):
        return (achieved == desired).all(-1)

    goals = Goals(lambda *pair: jnp.float32(is_met(*pair)), is_met)
    every, seen, batch = sampled(200, depth, goals, hindsight=strategy, n_step=2)
    for age, slot in np.ndindex(LENGTH * ROLLOUTS, SLOTS):
        row = len(every.valid) - 1 - age
        if not (left := [*every.valid[row:, slot], False].index(False)):
            continue
        own = index_tree(batch, (slice(age, None, LENGTH * ROLLOUTS), slot))
        later, goal = seen[row + 1 : row + 1 + left, slot], own.inputs.observation["desired_goal"]
        assert set(goal.ravel()) == set(later if strategy == "future" else later[-1:])
        assert (goal == goal[:, :1]).all()
        assert (own.next_inputs.observation["desired_goal"] == goal).all()
        away = (goal[:, :1] == later).argmax(1)  # The steps before the one that reaches it.
        np.testing.assert_array_equal(own.reward, np.where(away < 2, 0.5**away, 0))
        np.testing.assert_array_equal(own.discount, np.where(away < 2, 0, 0.25))


def test_an_ending_at_the_old_goal_is_undone_and_another_is_kept():
    def is_met(achieved, desired):  # Every real goal is negative. The even ones count as met.
        return ((desired < 0) & (desired % 2 == 0)).all(-1)

    goals = Goals(lambda *pair: jnp.float32(is_met(*pair)), is_met)
    every, _, batch = sampled(goals=goals, hindsight="final", n_step=1)
    stored = jax.tree.map(lambda x: x[::-1][: LENGTH * ROLLOUTS], every._replace(final=None))
    was_met = stored.inputs.observation["desired_goal"][..., 0] % 2 == 0
    assert (stored.terminated & was_met).any()
    assert (stored.terminated & ~was_met).any()
    assert ((batch.discount == 0) == (stored.terminated & ~was_met))[batch.valid].all()


def test_in_a_sequence_each_episode_has_one_goal_of_its_own():
    goals = Goals(lambda achieved, desired: achieved[..., 0], None)
    settings = dict(memory="gru", burn_in=2, sequence_length=3, n_step=1, hindsight="future")
    _, _, batch = sampled(4, goals=goals, **settings)
    goal, next_goal, first, valid = (
        x.reshape(-1, 5, SLOTS)
        for x in (
            batch.inputs.observation["desired_goal"],
            batch.next_inputs.observation["desired_goal"],
            batch.inputs.first,
            batch.valid,
        )
    )
    assert (next_goal[:, :-1] == goal[:, 1:]).all()
    is_whole = batch.origin.age.reshape(goal.shape)[:, :1] < LENGTH * ROLLOUTS
    assert ((goal[:, 1:] != goal[:, :-1]) == first[:, 1:])[valid[:, 1:] & is_whole].all()


class Point(gym.Env):
    """As Gymnasium-Robotics' mazes: its reward takes batches, and its ending only seems to."""

    action_space = gym.spaces.Box(-1, 1, (2,))
    observation_space = gym.spaces.Dict(
        dict.fromkeys(("achieved_goal", "desired_goal"), gym.spaces.Box(-9, 9, (2,), np.float64))
    )

    def compute_reward(self, achieved, desired, info):
        return -np.linalg.norm(achieved - desired, axis=-1)

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < 1)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, True, {}


def test_a_python_envs_methods_see_every_pair():
    goals = make_env(lambda: gym.wrappers.TimeLimit(Point(), 5)).goals()
    achieved, desired = np.random.default_rng(0).normal(size=(2, 2, 9001, 2)).astype("f4")
    distance = np.linalg.norm(achieved - desired, axis=-1)
    np.testing.assert_allclose(jax.vmap(goals.reward)(achieved, desired), -distance, rtol=1e-5)
    np.testing.assert_array_equal(jax.jit(goals.is_ending)(achieved, desired), distance < 1)


class NeedsInfo(Point):
    def compute_reward(self, achieved, desired, info):
        return info["effort"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(env="CartPole-v1"), "dict observation with the arrays achieved_goal"),
        (dict(env=NeedsInfo), "compute_reward.*with an empty info.*effort"),
        (dict(env=lambda: gym.wrappers.ClipReward(Point(), -1, 0)), "ClipReward changes"),
        (dict(env=BIT_FLIP, action_repeat=2), "cannot be used with --action_repeat"),
        (dict(env=BIT_FLIP, normalize_reward=True), "Leave out --normalize_reward"),
        (dict(env=BIT_FLIP, num_atoms=51), "Leave out --num_atoms"),
        (dict(env=BIT_FLIP, burn_in=4), "--burn_in needs --memory"),
        (dict(env=BIT_FLIP, memory="gru", replay_size=200, burn_in=50), "must hold a sequence"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    with pytest.raises(rl.UsageError, match=message):
        config_of(dict(agent="sac", hindsight="future", env_workers=0) | flags)


class FixedGoal(rl.DeviceEnv):
    observation_space = dict.fromkeys(("achieved_goal", "desired_goal"), rl.Box(-99, 99, (1,)))
    action_space, time_limit = rl.Discrete(2), 4

    def compute_reward(self, achieved, desired, info):
        return (abs(achieved - desired) < 1).all()

    def reset_one(self, key):
        achieved = 10 * jax.random.normal(key, (1,))
        return 0, rl.TimeStep({"achieved_goal": achieved, "desired_goal": jnp.zeros(1)})

    def step_one(self, state, action, key):
        return self.reset_one(key)


def test_the_normaliser_of_a_goal_that_never_changes_covers_those_from_hindsight():
    run = Compiled(env=FixedGoal, agent="dqn", hindsight="final", hidden_sizes="4", mesh="1x1")
    moments = run.advance(2).team.learner.moments["observation['desired_goal']"]
    assert moments.variance.high.item() == pytest.approx(100 / 2, rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "is_continuous"), [("dqn", False), ("sac", True)])
def test_memory_recalls_a_cue_from_the_first_step(agent, is_continuous):
    flags = dict(env_kwargs={"is_continuous": is_continuous}, total_steps=6000, quiet=True)
    flags |= dict(memory="gru", hidden_sizes="64", mesh="1x1", gradient_steps=0.125)
    run = rl.train(probe("Recall"), agent, **flags)
    assert rl.evaluate(run, episodes=50, greedy=True)["iqm"] > 0.9
    assert run.policy().export("policy.onnx").exists()  # It is kept only if it acts alike.


@pytest.mark.slow
def test_hindsight_learns_to_flip_bits():
    flags = dict(env_kwargs={"bits": 8}, total_steps=24_000, gradient_steps=0.125, mesh="1x1")
    run = rl.train(BIT_FLIP, "dqn", hindsight="future", **flags)
    assert rl.evaluate(run, greedy=True)["iqm"] > -4  # The best is about -3, and failing -8.
