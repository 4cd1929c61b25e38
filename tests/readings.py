"""One puzzle in each form of space and mask, written in each env API.

The observation is a cue. Its mask leaves one legal value for each choice, and an action earns 1 if
it has those values, and a whole number within bounds for any integer box.
"""

import collections
import dataclasses

import flax.struct
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnax.environments import environment

import jaxrl_e2e as rl

CUE = spaces.Discrete(2, start=5)


def ordered(**parts):
    return spaces.Dict(collections.OrderedDict(parts))


def only(size, value):
    return value == np.arange(size)


@dataclasses.dataclass
class Form:
    """An action space; for a cue of 0 or 1, the mask, and whether an action is the right one."""

    space: spaces.Space
    mask: object
    is_right: object


def verb_and_noun(mask):
    def is_right(cue, action):
        return (action["verb"] == cue) & (action["noun"] == 12 - cue)

    return Form(ordered(verb=spaces.Discrete(2), noun=spaces.Discrete(3, start=10)), mask, is_right)


def is_whole(x):
    return x.dtype.kind == "i" and (x >= -3) & (x <= 9)


FORMS = {
    "one choice": Form(
        spaces.Discrete(3, start=-1),
        lambda xp, cue: only(3, 2 * cue),
        lambda cue, a: a == 2 * cue - 1,
    ),
    "choices, tuple mask": Form(
        spaces.MultiDiscrete([3, 2]),
        lambda xp, cue: (only(3, 2 - cue), only(2, cue)),
        lambda cue, a: (a[0] == 2 - cue) & (a[1] == cue),
    ),
    "dict, flat mask": verb_and_noun(lambda xp, cue: xp.hstack([only(2, cue), only(3, 2 - cue)])),
    "dict, tuple mask": verb_and_noun(lambda xp, cue: (only(2, cue), only(3, 2 - cue))),
    "dict, dict mask": verb_and_noun(
        lambda xp, cue: dict(noun=only(3, 2 - cue), verb=only(2, cue))
    ),
    "nested, flat mask": Form(
        ordered(
            where=ordered(y=spaces.Discrete(2), x=spaces.Discrete(3)),
            count=spaces.Box(-3, 9, (1,), np.int64),
            act=spaces.Discrete(2),
        ),
        lambda xp, cue: xp.hstack([only(2, cue), only(3, 2), only(2, 1 - cue)]),
        lambda cue, a: (
            ((a["where"]["y"] == cue) & (a["where"]["x"] == 2) & (a["act"] == 1 - cue))
            & is_whole(a["count"][0])
        ),
    ),
    "integer box": Form(spaces.Box(-3, 9, (1,), np.int32), None, lambda cue, a: is_whole(a[0])),
}


class OnDevice(rl.DeviceEnv):
    observation_space = CUE

    def __init__(self, form):
        self.form = FORMS[form]
        self.action_space = self.form.space

    def reset_one(self, key):
        cue = jax.random.randint(key, (), 0, 2)
        return cue, rl.TimeStep(cue + 5, action_mask=self.form.mask and self.form.mask(jnp, cue))

    def step_one(self, cue, action, key):
        state, timestep = self.reset_one(key)
        return state, timestep._replace(reward=self.form.is_right(cue, action), terminated=True)


class Batched(rl.Env):
    observation_space = CUE

    def __init__(self, form):
        self.one = OnDevice(form)
        self.action_space = self.one.action_space

    def reset(self, keys):
        return self.recv((keys, jnp.zeros(len(keys)), jnp.zeros(len(keys), bool)))

    def send(self, state, action, keys):
        cue = jax.vmap(self.one.reset_one)(state[0])[0]
        return keys, jax.vmap(self.one.form.is_right)(cue, action) * 1.0 * ~state[2], ~state[2]

    def recv(self, state):
        timestep = jax.vmap(self.one.reset_one)(state[0])[1]
        return state, timestep._replace(reward=state[1], terminated=state[2], first=~state[2])


@flax.struct.dataclass
class CueState(environment.EnvState):
    cue: jax.Array


class InGymnax(environment.Environment):
    def __init__(self, form):
        self.one = OnDevice(form)

    def action_space(self, params=None):
        return self.one.action_space

    def observation_space(self, params):
        return spaces.Dict(cue=CUE)

    def reset_env(self, key, params):
        cue, timestep = self.one.reset_one(key)
        return {"cue": cue + 5, "action_mask": timestep.action_mask}, CueState(0, cue)

    def step_env(self, key, state, action, params):
        reward = self.one.form.is_right(state.cue, action) * 1.0
        return *self.reset_env(key, params), reward, True, {}


class InPython(gym.Env):
    observation_space = CUE

    def __init__(self, form):
        self.form = FORMS[form]
        self.action_space = self.form.space

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue + 5, self.info()

    def info(self):
        return {"action_mask": self.form.mask(np, self.cue)} if self.form.mask else {}

    def step(self, action):
        return self.cue + 5, float(self.form.is_right(self.cue, action)), True, False, self.info()


class WithMethod(InPython):
    def info(self):
        return {}

    def action_masks(self):
        return self.form.mask(np, self.cue)


def with_method(form):
    """Behind a wrapper, which does not pass the method on."""
    return gym.wrappers.TimeLimit((WithMethod if FORMS[form].mask else InPython)(form), 9)


def vector(form, num_envs):
    return gym.vector.SyncVectorEnv([lambda: InPython(form)] * num_envs)


def vector_with_method(form, num_envs):
    copies = gym.vector.SyncVectorEnv([lambda: with_method(form)] * num_envs)
    return gym.vector.VectorWrapper(copies)


class InParallel:
    possible_agents = agents = ["a", "b"]

    def __init__(self, form):
        self.envs = {agent: InPython(form) for agent in self.agents}
        self.observation_spaces = dict.fromkeys(self.agents, CUE)
        self.action_spaces = dict.fromkeys(self.agents, FORMS[form].space)

    def by_field(self, results):
        return tuple(dict(zip(self.agents, x, strict=True)) for x in zip(*results, strict=True))

    def reset(self, seed=None):
        return self.by_field(env.reset(seed=seed) for env in self.envs.values())

    def step(self, actions):
        return self.by_field(self.envs[agent].step(x) for agent, x in actions.items())


KINDS = [OnDevice, Batched, InGymnax, InPython, with_method, vector, vector_with_method, InParallel]
