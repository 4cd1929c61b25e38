"""An env of one's own in gymnax's API: walk along a line to a goal.

jaxrl-e2e train --env=examples/gymnax_env.py:Corridor --env_kwargs='{"length": 6}'
"""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class State(environment.EnvState):
    position: jax.Array


@struct.dataclass
class Params(environment.EnvParams):
    length: int = 8
    max_steps_in_episode: int = 50


class Corridor(environment.Environment):
    @property
    def default_params(self):
        return Params()

    def reset_env(self, key, params):
        state = State(time=0, position=jax.random.randint(key, (), 0, params.length // 2))
        return self.get_obs(state, params), state

    def step_env(self, key, state, action, params):
        state = State(time=state.time + 1, position=jnp.maximum(state.position + 2 * action - 1, 0))
        arrived = self.is_terminated(state, params)
        reward = jnp.where(arrived, 1.0, -0.01)
        return self.get_obs(state, params), state, reward, arrived, {"is_success": arrived}

    def get_obs(self, state, params=None, key=None):
        return jnp.array([state.position / params.length])

    def is_terminated(self, state, params):
        return state.position >= params.length

    def observation_space(self, params):
        return spaces.Box(0.0, 1.0, (1,))

    def action_space(self, params):
        return spaces.Discrete(2)
