"""On-device envs whose answers are known."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_e2e as rl


class Scenes(rl.DeviceEnv):
    """Five states, one of which each episode starts in.

    0, 1: one step, which pays 1 for the action that matches the state.
    2: leads to 3, which pays 1 and terminates. So their values are gamma and 1.
    4: pays 1 for ever, under a time limit of three steps. Its value is 1 / (1 - gamma).
    """

    observation_space = rl.Discrete(5)

    def __init__(self, continuous=False):
        self.continuous = continuous
        self.action_space = rl.Box(0, 4, (1,)) if continuous else rl.Discrete(2, start=5)

    def reset_one(self, key):
        scene = jax.random.randint(key, (), 0, 5)
        return (scene, 0), rl.TimeStep(scene)

    def step_one(self, state, action, key):
        scene, time = state
        if self.continuous:  # The best actions are 1 and 3.
            match = 1 - 0.5 * jnp.abs(action[0] - (1 + 2 * scene))
        else:
            match = action - 5 == scene
        reward, following = jnp.where(scene < 2, match, scene > 2), scene + (scene == 2)
        ended = (scene < 2) | (scene == 3)
        return (following, time + 1), rl.TimeStep(following, reward, ended, time == 2)


class Drift(rl.DeviceEnv):
    """Noisy steps, and episodes of uneven length. `poison` spoils a step in some envs."""

    observation_space = rl.Box(-jnp.inf, jnp.inf, (3,))
    action_space = rl.Discrete(3)

    def __init__(self, poison=None, chance=1.0):
        self.poison, self.chance = poison, chance

    def reset_one(self, key):
        x = jax.random.normal(key, (3,))
        return (x, 0), rl.TimeStep(x)

    def step_one(self, state, action, key):
        noise, (x, time) = jax.random.uniform(key, (5,)), state
        reward, x = x[action], 0.8 * x + noise[:3] - 0.5
        ended, spoilt = noise[3] < 0.15, noise[4] < self.chance
        bad = {"observation": spoilt & ~ended, "reward": spoilt, "final": ended}
        seen = (
            jnp.where(bad[self.poison], jnp.nan, x)
            if self.poison in ("observation", "final")
            else x
        )
        reward = jnp.where(bad["reward"], jnp.inf, reward) if self.poison == "reward" else reward
        info = {"is_success": ended, "age": time}
        return (x, time + 1), rl.TimeStep(seen, reward, ended, time == 6, info=info)


class Kitchen(rl.DeviceEnv):
    """Three agents that leave at different steps, with every kind of observation, and a mask.

    A legal action pays 1 and an illegal one NaN.
    """

    num_agents = 3
    observation_space = {
        "vector": rl.Box(-1, 1, (2,)),
        "image": rl.Box(0, 255, (2, 6, 6), "uint8"),
        "nested": (rl.Discrete(3, start=-1), {"pair": rl.Discrete([2, 4])}),
    }

    def __init__(self, several=False, stuck=False):
        self.action_space = rl.Discrete([2, 3], start=[1, -1]) if several else rl.Discrete(5)
        self.several, self.stuck = several, stuck

    def _show(self, time, key):
        noise = jax.random.uniform(key, (3, 79))
        mask = (noise[:, :5] < 0.5).at[:, jnp.array([1, 3])].set(True) & (not self.stuck)
        observation = {
            "vector": noise[:, 5:7],
            "image": (255 * noise[:, 7:]).reshape(3, 2, 6, 6),
            "nested": (
                jnp.full(3, time % 3 - 1),
                {"pair": jnp.tile(jnp.array([1, time % 4]), (3, 1))},
            ),
        }
        return (time, mask), rl.TimeStep(observation, action_mask=mask)

    def reset_one(self, key):
        return self._show(0, key)

    def step_one(self, state, action, key):
        time, mask = state
        place = action + jnp.array([-1, 3]) if self.several else action[:, None]
        legal = jnp.take_along_axis(mask, place, 1).all(1) | self.stuck
        state, shown = self._show(time + 1, key)
        done = time + 1 >= jnp.array([2, 3, 5])
        cut = jnp.array([False, True, False])
        reward = jnp.where(legal, time < jnp.array([2, 3, 5]), jnp.nan)  # 0 once it has left.
        return state, shown._replace(reward=reward, terminated=done & ~cut, truncated=done & cut)


class Uneven(rl.DeviceEnv):
    """Episodes of 2 steps, or one time in four of `long`, that pay 1 a step, with a clock."""

    observation_space, action_space = rl.Box(0, 255, (5, 5), "uint8"), rl.Discrete(2)

    def __init__(self, long=42):
        self.long = long

    def reset_one(self, key):
        left = jnp.where(jax.random.uniform(key) < 0.25, self.long, 2)
        return left, rl.TimeStep(jnp.full((5, 5), 5 * left))

    def step_one(self, left, action, key):
        return left - 1, rl.TimeStep(jnp.full((5, 5), 5 * (left - 1)), 1.0, left == 1)


class Solver(rl.DeviceEnv):
    """Pays the solution of 2 x = 1, from a system large enough for jaxlib to share out."""

    observation_space = rl.Discrete(2)
    action_space = rl.Discrete(2)

    def reset_one(self, key):
        return 2 * jnp.eye(64), rl.TimeStep(0)

    def step_one(self, state, action, key):
        return state, rl.TimeStep(action, jnp.linalg.solve(state, jnp.ones(64))[action])


class Maze(rl.DeviceEnv):
    """Its reset has a loop of unknown length. It shows its start's number, and the steps left."""

    observation_space = rl.Box(0, 100, (2,))
    action_space = rl.Discrete(2)
    drawn = []

    def __init__(self, shortest=1, counts=False):
        self.shortest, self.counts = shortest, counts

    def reset_one(self, key):
        if self.counts:
            jax.debug.callback(lambda: self.drawn.append(1))
        number = jax.random.uniform(key)
        steps = jax.lax.while_loop(lambda n: n < self.shortest + 4 * number, lambda n: n + 1, 0.0)
        state = jnp.array([number, steps])
        return state, rl.TimeStep(state)

    def step_one(self, state, action, key):
        state = state - jnp.array([0, 1])
        return state, rl.TimeStep(state, 1.0, terminated=state[1] <= 0)


class Counter(rl.DeviceEnv):
    """Shows the time and the episode's length, and pays the time. Those of 9 are cut short at 5."""

    observation_space, action_space = rl.Box(0, 9, (2,)), rl.Discrete(2)
    time_limit = 5

    def reset_one(self, key):
        state = jnp.array([0, jnp.where(jax.random.bernoulli(key), 4, 9)])
        return state, rl.TimeStep(state)

    def step_one(self, state, action, key):
        state = state + jnp.array([1, 0])
        return state, rl.TimeStep(state, state[0], state[0] == state[1])


class Hungry(rl.DeviceEnv):
    """Each env's state takes half a gigabyte."""

    observation_space, action_space = rl.Box(0, 9, (1,)), rl.Discrete(2)
    time_limit = 5

    def reset_one(self, key):
        return jax.random.uniform(key, (2**27,)), rl.TimeStep(jnp.zeros(1))

    def step_one(self, state, action, key):
        return state + action, rl.TimeStep(state.mean()[None], 1.0)


class PythonWithJax(gym.Env):
    """A host env that computes with `jnp`, and must be given the CPU for it."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        observation = jnp.cos(jnp.full(1, action, jnp.float32))
        return np.asarray(observation), 1.0, False, True, {}


class Hidden(rl.DeviceEnv):
    """One step. A cue that only the privileged part shows pays 2, and guessing it pays 1 more."""

    observation_space = {"state": rl.Box(-1, 1, (1,)), "privileged_state": rl.Box(0, 1, (1,))}
    action_space = rl.Discrete(2)

    def _show(self, cue):
        return rl.TimeStep({"state": jnp.ones(1), "privileged_state": cue[None]})

    def reset_one(self, key):
        cue = jax.random.randint(key, (), 0, 2)
        return cue, self._show(cue)

    def step_one(self, cue, action, key):
        return cue, self._show(cue)._replace(reward=2 * cue + (action == cue), terminated=True)


class Dial(rl.DeviceEnv):
    """Shows and pays its parameter `pay`, in episodes of `steps`."""

    observation_space, action_space = rl.Box(-99, 99, (1,)), rl.Discrete(2)
    default_params = {"pay": 1.0, "steps": 2, "width": 1}

    def reset_one(self, key):
        return 0, rl.TimeStep(self.params["pay"] * jnp.ones(self.params["width"]))

    def step_one(self, time, action, key):
        pay = self.params["pay"]
        return time + 1, rl.TimeStep(pay * jnp.ones(1), pay, time + 1 >= self.params["steps"])


class Day(rl.DeviceEnv):
    """Shows and pays the time, up to a limit of 20."""

    observation_space, action_space = rl.Box(0, 20, (1,)), rl.Discrete(2)
    time_limit = 20

    def reset_one(self, key):
        return 0, rl.TimeStep(jnp.zeros(1))

    def step_one(self, time, action, key):
        return time + 1, rl.TimeStep(jnp.full(1, time + 1), time + 1)


class Hybrid(rl.DeviceEnv):
    """As `simulators.Hybrid`, without a mask."""

    observation_space = rl.Discrete(2)
    action_space = {
        "force": rl.Box(0, 8, (1,)),
        "rest": (rl.Discrete(3, start=1), rl.Discrete([2])),
    }

    def reset_one(self, key):
        cue = jax.random.randint(key, (), 0, 2)
        return cue, rl.TimeStep(cue)

    def step_one(self, cue, action, key):
        reward = (action["rest"][0] == 1 + cue) - jnp.abs(action["force"][0] - 2 - 4 * cue) / 4
        return cue, rl.TimeStep(cue, reward, True)


class Recall(rl.DeviceEnv):
    """Shows a cue in the first of five steps. The last pays 1 for its sign, and else -1."""

    observation_space = rl.Box(-1, 4, (2,))

    def __init__(self, is_continuous=False):
        self.action_space = rl.Box(-1, 1, ()) if is_continuous else rl.Discrete(2)

    def reset_one(self, key):
        cue = jax.random.rademacher(key, ())
        return (cue, 0), rl.TimeStep(jnp.array([cue, 0]))

    def step_one(self, state, action, key):
        cue, time = state
        reward = (time == 4) * jnp.where(action > 0, cue, -cue)
        return (cue, time + 1), rl.TimeStep(jnp.array([0, time + 1]), reward, time == 4)


class Switches(rl.DeviceEnv):
    """Two steps. Each pays 1 for matching the cue in one choice, and a tenth of the other."""

    observation_space, action_space = rl.Discrete([2, 3]), rl.Discrete([2, 4], start=[5, 0])

    def _show(self, cue, time):  # The value 3 is illegal.
        return rl.TimeStep(jnp.array([cue, time]), action_mask=jnp.arange(6) < 5)

    def reset_one(self, key):
        cue = jax.random.randint(key, (), 0, 2)
        return (cue, 0), self._show(cue, 0)

    def step_one(self, state, action, key):
        cue, time = state
        reward = jnp.where(action[1] == 3, jnp.nan, (action[0] - 5 == cue) + action[1] / 10)
        return (cue, time + 1), self._show(cue, time + 1)._replace(
            reward=reward, terminated=time == 1
        )
