"""Rejax, with the settings in its repository. Its evaluation is off, and runs may go on longer."""

import gymnax
import jax
import jax.numpy as jnp
import rejax
from finish_line import AGENT, ENV, SEED, record
from gymnax.wrappers.purerl import GymnaxWrapper

MOST_STEPS, STEPS_PER_LOOK = 10_000_000, 1000
SMALL_PPO = dict(num_envs=5, num_steps=100, num_epochs=5, num_minibatches=5, learning_rate=7.5e-4)
SMALL_PPO |= dict(agent_kwargs={"activation": "tanh"}, max_grad_norm=0.5, ent_coef=0.01)
SWISH = dict(agent_kwargs={"activation": "swish"}, normalize_observations=True)
SETTINGS = {
    ("ppo", "CartPole-v1"): SMALL_PPO,
    ("ppo", "Acrobot-v1"): SMALL_PPO | dict(normalize_observations=True),
    ("ppo", "Pendulum-v1"): SWISH
    | dict(num_envs=100, num_steps=100, num_epochs=10, num_minibatches=10, learning_rate=1e-3)
    | dict(max_grad_norm=10, gamma=0.995, ent_coef=0.0),
    ("sac", "Pendulum-v1"): SWISH
    | dict(num_envs=1, buffer_size=10_000, fill_buffer=256, batch_size=256, learning_rate=0.01)
    | dict(polyak=0.98),
}


class Counted(GymnaxWrapper):
    """Its state also has the running return, the number of ended episodes, and their returns."""

    def __deepcopy__(self, _):  # Rejax copies its settings, which no wrapper of gymnax's survives.
        return self

    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return observation, (state, jnp.zeros(3))

    def step(self, key, state, action, params=None):
        observation, inner, reward, done, info = self._env.step(key, state[0], action, params)
        running, count, total = state[1] + jnp.array([reward.squeeze(), 0, 0])
        sums = jnp.array([~done * running, count + done, total + done * running])
        return observation, (inner, sums), reward, done, info


env, params = gymnax.make(ENV)
algorithm = rejax.get_algo(AGENT).create(
    env=Counted(env), env_params=params, **SETTINGS[AGENT, ENV]
)
steps = algorithm.num_envs * getattr(algorithm, "num_steps", 1)


@jax.jit
def advance(state):
    iterations = max(STEPS_PER_LOOK // steps, 1)
    return jax.lax.fori_loop(0, iterations, lambda _, x: algorithm.train_iteration(x), state)


state, before = jax.jit(algorithm.init_state)(jax.random.PRNGKey(SEED)), 0
state = jax.tree.map(lambda x: jnp.asarray(x, x.dtype), state)  # Weak types would compile twice.
for _ in range(MOST_STEPS // max(steps, STEPS_PER_LOOK)):
    state = advance(state)
    sums = jax.device_get(state.env_state[1]).astype(float).sum(0)[1:]
    (count, total), before = sums - before, sums
    record(count, total / max(count, 1))
