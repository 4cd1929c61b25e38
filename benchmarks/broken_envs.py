"""One small env, twelve ways in which users break such an env, and healthy variants of it."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_e2e as rl


class Reach(rl.DeviceEnv):
    """Steer a point to a goal. Each step costs the distance that is left."""

    observation_space = rl.Box(-jnp.inf, jnp.inf, (4,))
    action_space = rl.Box(-1, 1, (2,))
    time_limit = 50

    def reset_one(self, key):
        position, goal = jax.random.uniform(key, (2, 2), minval=-1, maxval=1)
        return (position, goal), rl.TimeStep(self.observe(position, goal))

    def step_one(self, state, action, key):
        position, goal = self.move(state[0], action), state[1]
        distance = jnp.linalg.norm(position - goal)
        reward, ended = self.reward(distance, action, goal, key), self.has_ended(distance)
        return (position, goal), rl.TimeStep(self.observe(position, goal), reward, ended)

    def observe(self, position, goal):
        return jnp.concatenate([position, goal])

    def move(self, position, action):
        return position + 0.1 * action

    def reward(self, distance, action, goal, key):
        return -distance

    def has_ended(self, distance):
        return False


# ---- Broken


class RewardNeverSet(Reach):
    def reward(self, distance, action, goal, key):
        return 0.0


class GoalTooSmall(Reach):
    """Each step costs 1 until the goal is hit, which it never is."""

    def reward(self, distance, action, goal, key):
        return -1.0

    def has_ended(self, distance):
        return distance < 1e-5


class ObservationNeverFilled(Reach):
    def observe(self, position, goal):
        return jnp.zeros(4)


class GoalNotObserved(Reach):
    """And every episode starts in the middle, so that no direction is better than another."""

    def reset_one(self, key):
        (_, goal), _ = super().reset_one(key)
        return (jnp.zeros(2), goal), rl.TimeStep(jnp.zeros(4))

    def observe(self, position, goal):
        return jnp.concatenate([position, position])


class ActionNotApplied(Reach):
    def move(self, position, action):
        return position


class RewardFromWrongVariable(Reach):
    def reward(self, distance, action, goal, key):
        return -jnp.linalg.norm(goal)


class NeverEnds(Reach):
    """It pays once the goal is near, and has neither an end nor a time limit."""

    time_limit = None

    def reward(self, distance, action, goal, key):
        return distance < 0.01


class EndInverted(Reach):
    def has_ended(self, distance):
        return distance > 0.05


class ActionCostTooHigh(Reach):
    def reward(self, distance, action, goal, key):
        return -distance - 30 * jnp.abs(action).sum()


class RewardSometimesNaN(Reach):
    def reward(self, distance, action, goal, key):
        return jnp.log(2.5 - distance)


class CrashingPays(Reach):
    """Leaving the arena ends the costs, and has no penalty."""

    def reward(self, distance, action, goal, key):
        return -distance - 5

    def has_ended(self, distance):
        return distance > 1.5


class CostAsReward(Reach):
    def reward(self, distance, action, goal, key):
        return distance


# ---- Healthy


class Scaled(Reach):
    def reward(self, distance, action, goal, key):
        return -1000 * distance


class Shifted(Reach):
    def reward(self, distance, action, goal, key):
        return 100 - distance


class Noisy(Reach):
    """The noise of a return is three times what can be learned."""

    def reward(self, distance, action, goal, key):
        return -distance + 20 * jax.random.normal(key)


class Sparse(Reach):
    def reward(self, distance, action, goal, key):
        return distance < 0.2

    def has_ended(self, distance):
        return distance < 0.2


class Bandit(gym.Env):
    """A Python env with one step, one observation, and a noisy reward."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.np_random.normal(action == 1), True, False, {}
