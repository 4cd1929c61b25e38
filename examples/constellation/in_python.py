"""The constellation as a PettingZoo parallel env.

jaxrl-e2e train --env=examples/constellation/in_python.py:Constellation --gamma=0.9
"""

import numpy as np
import physics
from gymnasium import spaces
from pettingzoo import ParallelEnv

import jaxrl_e2e as rl


class Constellation(ParallelEnv):
    metadata = {"name": "constellation"}

    def __init__(self, seconds=physics.DAY, observers=physics.OBSERVERS):
        self.max_cycles = seconds
        self.possible_agents = [f"observer_{i}" for i in range(observers)]
        self.random = np.random.default_rng()

    def observation_space(self, agent):
        others = rl.Set(spaces.Box(0, 1, (physics.TARGETS,)), len(self.possible_agents) - 1)
        return {"own": spaces.Box(0, 1, (physics.FEATURES,)), "others": others}

    def action_space(self, agent):
        return spaces.Discrete(physics.TARGETS)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.phases = self.random.random(len(self.possible_agents) + physics.TARGETS)
        self.time, self.staleness = 0, np.ones(physics.TARGETS)
        self.agents = list(self.possible_agents)
        return self._observe(), self._for_all({})

    def step(self, actions):
        choices = np.array([actions[agent] for agent in self.agents])
        self.staleness, rewards = physics.advance(
            np, self.phases, self.time, self.staleness, choices
        )
        self.time += 1
        over = self.time >= self.max_cycles
        self.agents = [] if over else self.agents
        rewards = dict(zip(self.possible_agents, rewards.tolist(), strict=True))
        return (
            self._observe(),
            rewards,
            self._for_all(False),
            self._for_all(over),
            self._for_all({}),
        )

    def get_state(self):
        """With this and `set_state`, a resumed run equals an unbroken one."""
        names = "phases", "time", "staleness", "agents"
        return {name: getattr(self, name) for name in names} | {
            "random": self.random.bit_generator.state
        }

    def set_state(self, state):
        self.random.bit_generator.state = state.pop("random")
        vars(self).update(state)

    def _observe(self):
        own, others = physics.observe(np, self.phases, self.time, self.staleness).values()
        return {
            agent: {"own": own[i], "others": {name: x[i] for name, x in others.items()}}
            for i, agent in enumerate(self.possible_agents)
        }

    def _for_all(self, value):
        return dict.fromkeys(self.possible_agents, value)
