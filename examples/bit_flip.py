"""An on-device env with goals. Without hindsight, no episode ever reaches one.

jaxrl-e2e train --env=examples/bit_flip.py:BitFlip --agent=dqn --hindsight=future
"""

import jax
import jax.numpy as jnp

import jaxrl_e2e as rl


class BitFlip(rl.DeviceEnv):
    """Flip one bit in each step, until all equal the goal's (Andrychowicz et al. 2017)."""

    def __init__(self, bits=20):
        pattern = rl.Box(0, 1, (bits,), "bool")
        self.observation_space = {"achieved_goal": pattern, "desired_goal": pattern}
        self.action_space, self.time_limit = rl.Discrete(bits), bits

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all()

    def compute_reward(self, achieved, desired, info):
        return jnp.where(self.compute_terminated(achieved, desired, info), 0.0, -1.0)

    def reset_one(self, key):
        achieved, desired = jax.random.bernoulli(key, shape=(2, self.action_space.size))
        state = {"achieved_goal": achieved, "desired_goal": desired}
        return state, rl.TimeStep(state)

    def step_one(self, state, action, key):
        achieved = state["achieved_goal"] ^ (jnp.arange(self.action_space.size) == action)
        state, pair = state | {"achieved_goal": achieved}, (achieved, state["desired_goal"], {})
        return state, rl.TimeStep(state, self.compute_reward(*pair), self.compute_terminated(*pair))
