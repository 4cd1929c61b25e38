"""Envs with a known best score, for cost limits, sets and memories."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from gymnax.environments.classic_control import CartPole

import jaxrl_e2e as rl


class Orders(rl.DeviceEnv):
    """Each step offers an order worth 0 to 1. Taking it costs 1.

    A free policy takes all. At half that cost, the best takes those worth over 0.5.
    """

    observation_space, action_space = rl.Box(0, 1, (1,)), rl.Discrete(2)

    def __init__(self, steps=100):
        self.time_limit = steps
        self.limit, self.best_allowed = steps / 2, steps * 0.375

    def reset_one(self, key):
        worth = jax.random.uniform(key, (1,))
        return worth, rl.TimeStep(worth)

    def step_one(self, worth, action, key):
        following, timestep = self.reset_one(key)
        return following, timestep._replace(reward=action * worth[0], info={"cost": action})


class Road(rl.DeviceEnv):
    """Speed follows the throttle with a lag. It earns a price that rises and falls, and costs its
    square. A free policy keeps to full speed, at a cost of about 196.
    """

    observation_space, action_space = rl.Box(-1, 1, (3,)), rl.Box(0, 1, (1,))
    time_limit, limit, period = 200, 98.0, 50

    @property
    def best_allowed(self):
        """An upper bound: without the lag, the best speed is proportional to the price, up to 1."""
        price = 0.5 + 0.5 * np.sin(2 * np.pi * np.arange(self.time_limit) / self.period)
        speeds = np.minimum(np.linspace(0, 10, 10_000)[:, None] * price, 1)
        return float((speeds @ price)[(speeds**2).sum(1) <= self.limit].max())

    def _show(self, phase, speed):
        return (phase, speed), rl.TimeStep(jnp.array([jnp.sin(phase), jnp.cos(phase), speed]))

    def reset_one(self, key):
        return self._show(2 * jnp.pi * jax.random.uniform(key), 0.0)

    def step_one(self, state, action, key):
        phase, speed = state
        speed += 0.3 * (action[0] - speed)
        state, timestep = self._show(phase + 2 * jnp.pi / self.period, speed)
        reward = (0.5 + 0.5 * jnp.sin(phase)) * speed
        return state, timestep._replace(reward=reward, info={"cost": speed**2})


class Nearest(rl.DeviceEnv):
    """Each step shows a position and some points. It pays the cosine between the action and the way
    to the nearest point, so the best return is 20 and random play gets 0.

    Args:
        items: There are from 1 to so many points, in random rows.
        as_set: If not, the same arrays are plain boxes, with zeros for absent points.
        fewest: The least number of points.
    """

    action_space, time_limit = rl.Box(-1, 1, (2,)), 20

    def __init__(self, items=16, as_set=True, fewest=1):
        self.items, self.fewest = items, fewest
        padded = {"items": rl.Box(-1, 1, (items, 2)), "present": rl.Box(0, 1, (items,), bool)}
        points = rl.Set(rl.Box(-1, 1, (2,)), items) if as_set else padded
        self.observation_space = {"own": rl.Box(-1, 1, (2,)), "points": points}

    def reset_one(self, key):
        place_key, count_key, order_key = jax.random.split(key, 3)
        places = jax.random.uniform(place_key, (1 + self.items, 2), minval=-1)
        count = jax.random.randint(count_key, (), self.fewest, self.items + 1)
        present = jax.random.permutation(order_key, self.items) < count
        ways = places[1:] - places[0]
        way = ways[jnp.where(present, (ways**2).sum(1), jnp.inf).argmin()]
        points = {"items": places[1:] * present[:, None], "present": present}
        return way, rl.TimeStep({"own": places[0], "points": points})

    def step_one(self, way, action, key):
        cosine = action @ way / (jnp.linalg.norm(action) * jnp.linalg.norm(way) + 1e-9)
        way, timestep = self.reset_one(key)
        return way, timestep._replace(reward=cosine)


class Cue(rl.DeviceEnv):
    """The first step shows one of two cues. After `delay` steps of noise, naming it pays 1."""

    observation_space, action_space = rl.Box(-1, 1, (3,)), rl.Discrete(2)

    def __init__(self, delay=100):
        self.delay, self.time_limit = delay, delay + 1

    def _show(self, cue, time, key):
        shown = [
            (2 * cue - 1) * (time == 0),
            time == self.delay,
            jax.random.uniform(key, minval=-1),
        ]
        return (cue, time), rl.TimeStep(jnp.array(shown, jnp.float32))

    def reset_one(self, key):
        cue_key, noise_key = jax.random.split(key)
        return self._show(jax.random.randint(cue_key, (), 0, 2), 0, noise_key)

    def step_one(self, state, action, key):
        cue, time = state
        state, timestep = self._show(cue, time + 1, key)
        is_asked = time == self.delay
        return state, timestep._replace(reward=is_asked & (action == cue), terminated=is_asked)


class CartPolePositions(CartPole):
    """Without the velocities."""

    def get_obs(self, state, params=None, key=None):
        return super().get_obs(state, params)[::2]

    def observation_space(self, params):
        return spaces.Box(-jnp.inf, jnp.inf, (2,), jnp.float32)
