"""An env written straight against the `Env` protocol: recall a cue some steps after seeing it.

    jaxrl-e2e train --env=examples/native_env.py:Recall --memory=gru --total_steps=100k

An `Env` handles a whole batch and its own resets. `rl.DeviceEnv` does both for you; see
constellation/on_device.py.
"""

import jax
import jax.numpy as jnp

import jaxrl_e2e as rl


class Recall(rl.Env):
    observation_space = rl.Box(-1, 1, (2,))  # The cue, shown only at first, and "answer now".
    action_space = rl.Discrete(2)

    def __init__(self, delay=8):
        self.delay = delay

    def reset(self, keys):
        cue, time = jax.vmap(jax.random.bernoulli)(keys), jnp.zeros(len(keys), int)
        return self.recv({"cue": cue, "time": time, "right": jnp.zeros(len(keys), bool)})

    def send(self, state, action, keys):
        ended = state["time"] > self.delay  # Then this step resets, and ignores its action.
        return {
            "cue": jnp.where(ended, jax.vmap(jax.random.bernoulli)(keys), state["cue"]),
            "time": jnp.where(ended, 0, state["time"] + 1),
            "right": action == state["cue"],
        }

    def recv(self, state):
        first, ended = state["time"] == 0, state["time"] > self.delay
        observation = jnp.stack([first * (2.0 * state["cue"] - 1), state["time"] == self.delay], 1)
        return state, rl.TimeStep(observation, ended & state["right"], ended, first=first)
