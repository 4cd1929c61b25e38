"""Drawn envs: what reaches the learner equals a plain tally of the game, through any API.

In the game, a position starts at 1 and moves by the action, 0 to 2, which pays the new position.
"""

import dataclasses
import random

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment
from gymnax.environments import spaces as gymnax_spaces
from gymnax.wrappers import purerl
from support import Compiled

import jaxrl_e2e as rl

SHAPES = {"vector": (2,), "image": (5, 5, 1), "stack": (2, 5, 5, 3), "discrete": ()}


@dataclasses.dataclass(frozen=True)
class Game:
    space: str
    goal: int  # Reaching it terminates.
    limit: int  # Steps of the game, after which it is truncated.
    repeat: int = 1  # By a wrapper: steps of the game in one of the agent's.
    own_limit: int = 99  # By a wrapper: steps of the agent.
    scale: int = 1  # By a wrapper, of the observation.

    def show(self, position, xp):
        return xp.full(SHAPES[self.space], position, "int32" if self.space == "discrete" else "f4")

    def space_in(self, library):
        if self.space == "discrete":
            return library.Discrete(256)
        return library.Box(0, 255, SHAPES[self.space], np.float32)

    def tally(self, actions):
        """For each action: the observation, whether it is acted on, the reward and termination."""
        position, time, is_over, rows, episodes, total = 1, 0, False, [], [], 0
        for action in actions:
            if is_over:
                rows.append((self.scale * position, False, 0, False))
                position, time, is_over, total = 1, 0, False, 0
                continue
            before, reward = position, 0
            for _ in range(self.repeat):
                if position < self.goal and time < self.limit:
                    position, time = position + action, time + 1
                    reward += position
            steps, total = -(-time // self.repeat), total + reward
            is_over = position >= self.goal or time >= self.limit or steps >= self.own_limit
            rows.append((self.scale * before, True, reward, position >= self.goal))
            episodes += [(total, steps)] * is_over
        return rows, episodes


def device_env(game):
    class Device(rl.DeviceEnv):
        observation_space, action_space, time_limit = game.space_in(rl), rl.Discrete(3), game.limit

        def reset_one(self, key):
            return 1, rl.TimeStep(game.show(1, jnp))

        def step_one(self, position, action, key):
            position += action
            return position, rl.TimeStep(game.show(position, jnp), position, position >= game.goal)

    return Device


@struct.dataclass
class Position(environment.EnvState):
    position: int


@struct.dataclass
class Limit(environment.EnvParams):
    max_steps_in_episode: int = 1


def gymnax_env(game, folds_limit_into_done=False):
    class Gymnax(environment.Environment):
        default_params = Limit(game.limit)

        def reset_env(self, key, params):
            return game.show(1, jnp), Position(jnp.int32(0), jnp.int32(1))

        def step_env(self, key, state, action, params):
            state = Position(state.time + 1, state.position + action)
            done = state.position >= game.goal
            done |= folds_limit_into_done & (state.time >= params.max_steps_in_episode)
            return game.show(state.position, jnp), state, jnp.float32(state.position), done, {}

        def observation_space(self, params):
            return game.space_in(gymnax_spaces)

        def action_space(self, params):
            return gymnax_spaces.Discrete(3)

    return Gymnax()


class Repeat(purerl.GymnaxWrapper):
    def step(self, key, state, action, params=None):
        first = self._env.step(key, state, action, params)
        second = self._env.step(key, first[1], action, params)
        second = *second[:2], first[2] + second[2], *second[3:]
        return jax.tree.map(lambda a, b: jnp.where(first[3] | first[4], a, b), first, second)


class Double(purerl.GymnaxWrapper):
    """As many do, it leaves the final observation in `info` as it was."""

    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return 2 * observation, state

    def step(self, key, state, action, params=None):
        observation, *rest = self._env.step(key, state, action, params)
        return 2 * observation, *rest


class ThreeSteps(purerl.GymnaxWrapper):
    def __init__(self, env, resets):
        super().__init__(env)
        self.resets = resets

    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return observation, (state, jnp.int32(0))

    def step(self, key, state, action, params=None):
        observation, inner, reward, ended, cut, info = self._env.step(key, state[0], action, params)
        shown, is_over = (observation, (inner, state[1] + 1)), state[1] + 1 >= 3
        if self.resets:
            shown = jax.tree.map(
                lambda a, b: jnp.where(is_over, a, b), self.reset(key, params), shown
            )
        return *shown, reward, ended, cut | is_over, info


class Python(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, game):
        self.game, self.observation_space = game, game.space_in(gymnasium.spaces)

    def reset(self, *, seed=None, options=None):
        self.position = 1
        return self.game.show(1, np), {}

    def step(self, action):
        self.position += int(action)
        shown = self.game.show(self.position, np)
        return shown, self.position, self.position >= self.game.goal, False, {}


class SameStepReset(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, ended, cut, info = self.env.step(action)
        if ended or cut:
            observation, info = self.env.reset()[0], {"final_observation": observation}
        return observation, reward, ended, cut, info


def limited(game):
    return gymnasium.wrappers.TimeLimit(Python(game), game.limit)


APIS = {  # What each adds to the game, and its env.
    "DeviceEnv": ({}, device_env),
    "gymnax": ({}, gymnax_env),
    "older gymnax": ({}, lambda g: gymnax_env(g, True)),
    "logged older gymnax": ({}, lambda g: purerl.LogWrapper(gymnax_env(g, True))),
    "repeated": (dict(repeat=2), lambda g: purerl.LogWrapper(Repeat(gymnax_env(g)))),
    "scaled, repeated": (dict(repeat=2, scale=2), lambda g: Double(Repeat(gymnax_env(g)))),
    "own limit": (dict(own_limit=3), lambda g: ThreeSteps(gymnax_env(g), resets=False)),
    "own reset": (dict(own_limit=3), lambda g: ThreeSteps(gymnax_env(g), resets=True)),
    "scaled, own limit": (
        dict(own_limit=3, scale=2),
        lambda g: ThreeSteps(Double(gymnax_env(g)), resets=False),
    ),
    "Gymnasium": ({}, lambda g: lambda: limited(g)),
    "next-step reset": ({}, lambda g: lambda: gymnasium.wrappers.Autoreset(limited(g))),
    "same-step reset": ({}, lambda g: lambda: SameStepReset(limited(g))),
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(APIS)), ids=list(APIS))
def test_the_learner_sees_what_the_game_did(seed):
    draw, (changes, build) = random.Random(seed), list(APIS.values())[seed]
    limit = draw.choice([4, 6])
    goal = 1 + min(limit, changes.get("own_limit", limit)) + draw.choice([0, 1])
    game = Game(draw.choice(list(SHAPES)), goal, limit, **changes)
    flags = dict(num_envs=4, rollout_length=draw.choice([5, 8]), policy_lag=1, hidden_sizes="2")
    flags |= dict(agent=draw.choice(["ppo", "impala"]), mesh=draw.choice(["1x1", "1x2"]))
    with Compiled(env=build(game), network="mlp", env_workers=0, **flags) as run:
        seen, metrics = run.rollouts(5), run.metrics()
    episodes, endings = [], set()
    for slot in range(4):
        rows, ended = game.tally(seen.action[:, slot].tolist())
        observation, valid, reward, terminated = map(np.array, zip(*rows, strict=True))
        is_needed = ~np.append(False, terminated[:-1])  # Nothing bootstraps from the others.
        shown = seen.inputs.observation[:, slot].reshape(len(rows), -1)
        assert (shown == observation[:, None])[is_needed].all()
        assert seen.valid[:, slot].tolist() == valid.tolist()
        assert seen.reward[:, slot].tolist() == reward.tolist()
        assert seen.terminated[:, slot].tolist() == terminated.tolist()
        episodes, endings = episodes + ended, endings | set(terminated[:-1][~valid[1:]])
    assert endings == {True, False}
    assert metrics["episodes"] == len(episodes)
    logged = metrics["episode_return"], metrics["episode_length"]
    assert logged == pytest.approx(np.mean(episodes, 0))
