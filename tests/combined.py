"""One small env in every form: on the device and in Python, with masks, teams, turns and goals."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import jaxrl_e2e as rl

AGENTS = ["left_0", "right_0", "left_1"]
LIMIT = 5
ITEM = spaces.Box(-9, 9, (1,))


class Regularized(nn.Module):
    @nn.compact
    def __call__(self, observation, train):
        x = jnp.hstack([x.reshape(len(x), -1) for x in jax.tree.leaves(observation)])
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(4)(x))
        return nn.Dropout(0.25, deterministic=not train)(x)


class _Forms:
    """With `goals`, x is what has been achieved. With `choices`, a second one has no effect. With
    `sets`, the positive elements of x are also shown as items.
    """

    def _choose_form(self, goals=False, choices=False, sets=False):
        self.goals, self.choices, self.sets, box = goals, choices, sets, spaces.Box(-9, 9, (3,))
        self.observed = spaces.Dict(achieved_goal=box, desired_goal=box) if goals else box
        if sets:
            self.observed = {**(self.observed if goals else {"x": box}), "set": self._set_space()}
        self.actions = spaces.MultiDiscrete([3, 2]) if choices else spaces.Discrete(3)

    def _seen(self, x):
        seen = {"achieved_goal": x, "desired_goal": 0 * x} if self.goals else x
        return {**(seen if self.goals else {"x": x}), "set": self._set(x)} if self.sets else seen

    def _set_space(self):
        return rl.Set(ITEM, 3)

    def _set(self, x):
        return {"items": x[..., None], "present": x > 0}

    def _legal(self, x, numpy=np):
        mask = x > x.min(-1, keepdims=True)
        return numpy.concatenate([mask, x[..., :2] < np.inf], -1) if self.choices else mask

    def compute_reward(self, achieved, desired, info):
        return -abs(achieved - desired).sum(-1)


def demonstrations(masks, goals, choices, sets=False):
    """Ten episodes of one step."""
    env, random = _Forms(), np.random.default_rng(0)
    env._choose_form(goals, choices, sets)
    x, after = random.normal(size=(2, 10, 3))
    action = np.stack([x.argmax(-1), x.argmin(-1) % 2], -1) if choices else x.argmax(-1)
    steps = dict(observation=env._seen(x), next_observation=env._seen(after), action=action)
    mask = env._legal(x) if masks else None
    return steps | dict(reward=x.max(-1), terminated=x[..., 0] > -1, action_mask=mask)


class OnDevice(_Forms, rl.DeviceEnv):
    """Action i pays x[i]. With masks, the action with the lowest x is illegal, and pays NaN."""

    time_limit = LIMIT

    def __init__(self, masks, teams, turns, **form):
        self._choose_form(**form)
        self.observation_space, self.action_space = self.observed, self.actions
        self.masks, self.turns, self.shape = masks, turns, (len(AGENTS), 3) if teams else (3,)
        if teams:
            self.num_agents, self.agent_names = len(AGENTS), tuple(AGENTS)

    def _show(self, x, player):
        mask = self._legal(x, jnp) if self.masks else None
        return rl.TimeStep(self._seen(x), action_mask=mask, player=player if self.turns else None)

    def reset_one(self, key):
        x = jax.random.normal(key, self.shape)
        return (x, 0), self._show(x, 0)

    def step_one(self, state, action, key):
        x, player = state
        reward = jnp.take_along_axis(x, action[..., :1] if self.choices else action[..., None], -1)[
            ..., 0
        ]
        reward = jnp.where(self.masks & (reward == x.min(-1)), jnp.nan, reward)
        x = jax.random.normal(key, self.shape)
        player = jnp.where(x.ravel()[1] > 1, player, 1 - player)  # Sometimes it moves again.
        shown = self._show(x, player)._replace(info={"cost": abs(x[..., 0])})
        return (x, player), shown._replace(reward=reward, terminated=x.ravel()[0] > 1)


class _InPython(_Forms):
    """The same game. It raises on an illegal action."""

    def __init__(self, masks, **form):
        self._choose_form(**form)
        self.masks, self.random = masks, np.random.default_rng(0)
        self._begin(None)

    def _begin(self, seed):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.time, self.x = 0, self.random.normal(size=(len(AGENTS), 3))

    def _advance(self, actions):
        """The rewards, and whether the episode terminated or was cut."""
        rewards = [
            float(x[np.ravel(action)[0]]) for x, action in zip(self.x, actions, strict=False)
        ]
        assert not (self.masks and np.isin(rewards, self.x.min(1)).any())
        self.time, self.x = self.time + 1, self.random.normal(size=self.x.shape)
        return rewards, bool(self.x[0, 0] > 1), self.time == LIMIT

    def _info(self, agent):
        mask = {"action_mask": self._legal(self.x[agent])} if self.masks else {}
        return mask | {"cost": abs(self.x[agent, 0])}

    def _set_space(self):
        return spaces.Sequence(ITEM)

    def _set(self, x):
        return tuple(x[x > 0, None])

    def get_state(self):
        return [self.time, self.x, self.random.bit_generator.state]

    def set_state(self, state):
        self.time, self.x, self.random.bit_generator.state = state


class Single(_InPython):
    """Gymnasium's API."""

    observation_space = property(lambda self: self.observed)
    action_space = property(lambda self: self.actions)

    def reset(self, *, seed=None, options=None):
        self._begin(seed)
        return self._seen(self.x[0]), self._info(0)

    def step(self, action):
        (reward,), *ends = self._advance([action])
        return self._seen(self.x[0]), reward, *ends, self._info(0)


class _Several(_InPython):
    def observation_space(self, agent):
        return self.observed

    def action_space(self, agent):
        return self.actions


class Parallel(_Several):
    """PettingZoo's parallel API."""

    possible_agents = agents = AGENTS

    def _by_agent(self):
        infos = {agent: self._info(number) for number, agent in enumerate(AGENTS)}
        return dict(zip(AGENTS, map(self._seen, self.x), strict=True)), infos

    def reset(self, seed=None, options=None):
        self._begin(seed)
        return self._by_agent()

    def step(self, actions):
        rewards, *ends = self._advance([actions[agent] for agent in AGENTS])
        (seen, infos), ends = self._by_agent(), (dict.fromkeys(AGENTS, x) for x in ends)
        return seen, dict(zip(AGENTS, rewards, strict=True)), *ends, infos


class InTurns(_Several):
    """PettingZoo's turn-based API."""

    possible_agents = agents = AGENTS[:2]
    has_hidden_information = False

    def _publish(self, reward, terminated, truncated):
        mover, self.agent_selection = self.agents[(self.time - 1) % 2], self.agents[self.time % 2]
        self.rewards = {agent: reward if agent == mover else -reward for agent in self.agents}
        self.terminations = dict.fromkeys(self.agents, terminated)
        self.truncations = dict.fromkeys(self.agents, truncated)
        self.infos = dict.fromkeys(self.agents, self._info(0))

    def reset(self, seed=None, options=None):
        self._begin(seed)
        self._publish(0.0, False, False)

    def step(self, action):
        (reward,), *ends = self._advance([action])
        self._publish(reward, *ends)

    def observe(self, agent):
        return self._seen(self.x[0])

    def last(self):
        raise NotImplementedError  # It only marks the API.

    agent_iter = last
