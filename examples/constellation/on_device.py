"""The constellation as an on-device env.

jaxrl-e2e train --env=examples/constellation/on_device.py:Constellation --gamma=0.9

With --env_kwargs='{"observers": 20}', `evaluate` runs the same policy in a larger fleet.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import physics

import jaxrl_e2e as rl


class State(NamedTuple):
    phases: jax.Array
    time: jax.Array
    staleness: jax.Array


class Constellation(rl.DeviceEnv):
    action_space = rl.Discrete(physics.TARGETS)

    def __init__(self, seconds=physics.DAY, observers=physics.OBSERVERS):
        self.time_limit, self.num_agents = seconds, observers
        self.observation_space = {
            "own": rl.Box(0, 1, (physics.FEATURES,)),
            "others": rl.Set(rl.Box(0, 1, (physics.TARGETS,)), observers - 1),
        }

    def reset_one(self, key):
        phases = jax.random.uniform(key, (self.num_agents + physics.TARGETS,))
        state = State(phases, jnp.int32(0), jnp.ones(physics.TARGETS))
        return state, rl.TimeStep(physics.observe(jnp, *state))

    def step_one(self, state, action, key):
        staleness, rewards = physics.advance(jnp, *state, action)
        state = State(state.phases, state.time + 1, staleness)
        return state, rl.TimeStep(physics.observe(jnp, *state), rewards)
