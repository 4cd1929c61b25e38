"""One small env in every form: on the device and in Python, with masks, teams and turns."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import jaxrl_e2e as rl

AGENTS = ["left_0", "right_0", "left_1"]
LIMIT = 5


class OnDevice(rl.DeviceEnv):
    """Action i pays x[i]. With masks, the action with the lowest x is illegal, and pays NaN."""

    observation_space, action_space = rl.Box(-9, 9, (3,)), rl.Discrete(3)
    time_limit = LIMIT

    def __init__(self, masks, teams, turns):
        self.masks, self.turns, self.shape = masks, turns, (len(AGENTS), 3) if teams else (3,)
        if teams:
            self.num_agents, self.agent_names = len(AGENTS), tuple(AGENTS)

    def _show(self, x, player):
        mask = x > x.min(-1, keepdims=True) if self.masks else None
        return rl.TimeStep(x, action_mask=mask, player=player if self.turns else None)

    def reset_one(self, key):
        x = jax.random.normal(key, self.shape)
        return (x, 0), self._show(x, 0)

    def step_one(self, state, action, key):
        x, player = state
        reward = jnp.take_along_axis(x, action[..., None], -1)[..., 0]
        reward = jnp.where(self.masks & (reward == x.min(-1)), jnp.nan, reward)
        x = jax.random.normal(key, self.shape)
        player = jnp.where(x.ravel()[1] > 1, player, 1 - player)  # Sometimes it moves again.
        shown = self._show(x, player)
        return (x, player), shown._replace(reward=reward, terminated=x.ravel()[0] > 1)


class _InPython:
    """The same game. It raises on an illegal action."""

    OBSERVED, ACTIONS = spaces.Box(-9, 9, (3,)), spaces.Discrete(3)

    def __init__(self, masks):
        self.masks, self.random = masks, np.random.default_rng(0)
        self._begin(None)

    def _begin(self, seed):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.time, self.x = 0, self.random.normal(size=(len(AGENTS), 3))

    def _advance(self, actions):
        """The rewards, and whether the episode terminated or was cut."""
        rewards = [float(x[action]) for x, action in zip(self.x, actions, strict=False)]
        assert not (self.masks and np.isin(rewards, self.x.min(1)).any())
        self.time, self.x = self.time + 1, self.random.normal(size=self.x.shape)
        return rewards, bool(self.x[0, 0] > 1), self.time == LIMIT

    def _info(self, agent):
        return {"action_mask": self.x[agent] > self.x[agent].min()} if self.masks else {}

    def get_state(self):
        return [self.time, self.x, self.random.bit_generator.state]

    def set_state(self, state):
        self.time, self.x, self.random.bit_generator.state = state


class Single(_InPython):
    """Gymnasium's API."""

    observation_space, action_space = _InPython.OBSERVED, _InPython.ACTIONS

    def reset(self, *, seed=None, options=None):
        self._begin(seed)
        return self.x[0], self._info(0)

    def step(self, action):
        (reward,), *ends = self._advance([action])
        return self.x[0], reward, *ends, self._info(0)


class _Several(_InPython):
    def observation_space(self, agent):
        return self.OBSERVED

    def action_space(self, agent):
        return self.ACTIONS


class Parallel(_Several):
    """PettingZoo's parallel API."""

    possible_agents = agents = AGENTS

    def _by_agent(self):
        infos = {agent: self._info(number) for number, agent in enumerate(AGENTS)}
        return dict(zip(AGENTS, self.x, strict=True)), infos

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
        return self.x[0]

    def last(self):
        raise NotImplementedError  # It only marks the API.

    agent_iter = last
