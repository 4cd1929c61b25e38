"""Python envs for the tests. No JAX, since workers import this."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Walk(gym.Env):
    """Seeded noise, an array that is reused, and a fault on request."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, fault=None, at=20, pause=0.0, notes=None, env_index=None):
        self.fault, self.at, self.pause, self.notes, self.index = fault, at, pause, notes, env_index
        self.x, self.steps = np.zeros(2), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.notes and seed is not None:
            threads = os.environ.get("OMP_NUM_THREADS")
            with Path(self.notes).open("a") as file:
                print(self.index, seed, os.getpid(), threads, file=file)
        self.x[:], self.time = self.np_random.normal(size=2), 0
        return self.x, {}

    def step(self, action):
        assert action.dtype == np.int64
        assert self.action_space.contains(action)
        self.steps, self.time = self.steps + 1, self.time + 1
        time.sleep(self.pause * self.np_random.random())
        self.x += action + self.np_random.normal(size=2)
        ended = bool(abs(self.x[0]) > 3)
        result = (
            self.x,
            -abs(self.x[0]),
            ended,
            self.time == 6,
            {"is_success": ended} if ended else {},
        )
        if self.index != 1 or self.steps < self.at:
            return result
        if self.fault == "raise":
            raise ZeroDivisionError("the simulator broke")
        if self.fault == "die":
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.fault == "hang":
            Path("hanging").touch()
            time.sleep(600)
        wrong = {"shape": np.zeros(3), "dtype": np.array(["a", "b"])}
        if self.fault in wrong:
            return wrong[self.fault], *result[1:]
        return result[:3] if self.fault == "three" else result


class Strict(gym.Env):
    """Raises on any action that its space or its mask does not allow."""

    ACTIONS = {
        "box": spaces.Box(
            np.array([[0.1, -5], [2, -np.inf]]), np.array([[0.3, 5], [2.1, 0]]), dtype=float
        ),
        "bounded": spaces.Box(0.1, 0.3, (2,), np.float64),
        "several": spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[1, -1], [0, 7]], dtype=np.int16),
        "binary": spaces.MultiBinary(3),
        "masked": spaces.Discrete(4, start=10),
        "text": spaces.Dict(a=spaces.Text(2)),
    }

    def __init__(self, actions="masked", stuck=False):
        self.action_space, self.masked, self.stuck = (
            self.ACTIONS[actions],
            actions == "masked",
            stuck,
        )
        self.observation_space = spaces.Dict(
            z=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]),
            a=spaces.Box(0, 255, (6, 6, 3), np.uint8),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.time = 0
        return self._show()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert action.dtype == self.action_space.dtype, action
        assert not self.masked or self.mask[action - 10], "illegal action"
        self.time += 1
        observation, info = self._show()
        return observation, 1, self.time == 5, False, info

    def _show(self):
        self.mask = np.arange(4) == self.np_random.integers(4)
        self.mask &= not (self.time == 5 or (self.stuck and self.time == 2))
        observation = dict(reversed(self.observation_space.sample().items()))
        return observation, {"action_mask": self.mask} if self.masked else {}


class Team:
    """PettingZoo's parallel API. Agent i earns i + 1 a step, and leaves after i + 2 steps."""

    possible_agents = ["a", "b", "c"]

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return {agent: np.zeros(1) for agent in self.agents}, {}

    def step(self, actions):
        assert sorted(actions) == self.agents, f"actions for {sorted(actions)}"
        self.time += 1
        rank = {agent: self.possible_agents.index(agent) for agent in self.agents}
        done = {agent: self.time == i + 2 for agent, i in rank.items()}
        self.agents = [agent for agent in self.agents if not done[agent]]
        return (
            {agent: np.full(1, self.time) for agent in rank},
            {agent: i + 1 for agent, i in rank.items()},
            {agent: done[agent] and agent != "b" for agent in rank},
            {agent: done[agent] and agent == "b" for agent in rank},
            {},
        )


class RllibTeam(Team):
    """The same game in RLlib's style, where the last agent is ended by "__all__" alone."""

    observation_space = action_space = None

    def __init__(self, config):
        self.observation_spaces = dict.fromkeys(
            self.possible_agents, spaces.Box(0, config["high"], (1,))
        )
        self.action_spaces = dict.fromkeys(self.possible_agents, spaces.Discrete(2))

    def step(self, actions):
        observations, rewards, ended, cut, infos = super().step(actions)
        ended = {**ended, "c": False, "__all__": not self.agents}
        return observations, rewards, ended, {**cut, "__all__": False}, infos


class OldGym:
    """Its episodes of two steps are cut short and terminate in turn."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def seed(self, seed):
        self.steps = 0

    def reset(self):
        return np.zeros(1)

    def step(self, action):
        self.steps += 1
        return np.ones(1), 1.0, self.steps % 2 == 0, {"TimeLimit.truncated": self.steps % 4 == 2}


class Scripted(gym.Env):
    """Pays 1 for action 1. Each run takes its fault from the file `faults`."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, length=2, env_index=None):
        self.max_episode_steps, self.index, self.fault = length, env_index, None

    def reset(self, *, seed=None, options=None):
        if seed:  # The copy that is only inspected has seed 0.
            with Path("seen").open("a") as file:
                print(os.getpid(), self.index, *os.sched_getaffinity(0), file=file)
            if self.index == 0 and Path("faults").exists():
                self.fault, *rest = Path("faults").read_text().split() or [None]
                Path("faults").write_text(" ".join(rest))
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        if self.fault == "raise":
            raise ZeroDivisionError("the simulator broke")
        if self.fault == "die":
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.fault == "hang":
            Path("hanging").touch()
            time.sleep(600)
        reward = np.nan if self.fault == "nan" else float(action)
        return 0, reward, self.time == self.max_episode_steps, False, {}


class Uneven(gym.Env):
    """Episodes of 2 steps, or one time in four of 42, that pay 1 a step: a mean of 12."""

    observation_space, action_space = spaces.Box(0, 255, (5, 5), np.uint8), spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 42 if self.np_random.random() < 0.25 else 2
        return np.zeros((5, 5), np.uint8), {}

    def step(self, action):
        self.left -= 1
        return np.zeros((5, 5), np.uint8), 1, self.left == 0, False, {}

    def render(self):
        return np.full((7, 9, 3), (5 * self.left, 0, 200), np.uint8)


class Steady(gym.Env):
    """Episodes of one step that show `value`, in any space."""

    action_space = spaces.Discrete(2)

    def __init__(self, pay=1.0, space=None, value=1, **unused):
        self.pay, self.observation_space = pay, space or spaces.Box(0, 9, (1,))
        self.value = np.full(self.observation_space.shape, value, self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        return self.value, {}

    def step(self, action):
        return self.value, self.pay, False, True, {}


class Picky(Steady):
    """Prints at every step, and will not start in training while there is a file `refuse`."""

    def reset(self, *, seed=None, options=None):
        if seed and Path("refuse").exists():
            raise OSError("the simulator will not start")
        return super().reset()

    def step(self, action):
        print("a step", flush=True)
        return super().step(action)


class Stubborn(Steady):
    """Hangs or exits in its `constructor`, or in the `reset` of the env with this index."""

    def __init__(self, place, index=0, exits=False, env_index=0):
        super().__init__()
        self.place, self.exits = place if index == env_index else None, exits
        self._fail_in("constructor")

    def reset(self, *, seed=None, options=None):
        self._fail_in("reset")
        return super().reset()

    def _fail_in(self, place):
        if place == self.place:
            Path("hanging").touch()
            sys.exit(0) if self.exits else time.sleep(600)


class OneThread(Steady):
    """Like an OpenGL context or a database connection, it works only on the main thread."""

    def __getattribute__(self, name):
        assert threading.current_thread() is threading.main_thread(), name
        return super().__getattribute__(name)


class Leaky(Steady):
    """Prints its token, and then fails with it."""

    def __init__(self, api_token, url=None, fails=True):
        super().__init__()
        self.secrets, self.fails, self.steps = (api_token, url), fails, 0

    def step(self, action):
        self.steps += 1
        print("Sending", *self.secrets)
        if self.fails and self.steps > 10:
            raise ConnectionError(f"{self.secrets} was refused")
        return super().step(action)


class Day(gym.Env):
    """Shows and pays the time, up to a limit of 20. With `note`, it has a part that is text."""

    observation_space, action_space = spaces.Box(0, 20, (1,)), spaces.Discrete(2)
    max_episode_steps = 20

    def __init__(self, note=False):
        self.note = note
        if note:
            self.observation_space = spaces.Dict(time=self.observation_space, note=spaces.Text(4))

    def _show(self):
        time = np.full(1, self.time, np.float32)
        return {"time": time, "note": "text"} if self.note else time

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._show(), {}

    def step(self, action):
        self.time += 1
        return self._show(), self.time, False, self.time == 20, {}


class Unlike:
    """PettingZoo's parallel API, with different spaces. It raises on an illegal action."""

    possible_agents = ["pilot_0", "radio", "pilot_1"]

    def observation_space(self, agent):
        return spaces.Discrete(3, start=1) if agent == "radio" else spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(4, start=7) if agent == "radio" else spaces.Box(2, 3, (2, 2))

    def _show(self):
        seen = {"pilot_0": np.zeros(2), "radio": self.time + 1, "pilot_1": np.ones(2), "common": 0}
        return seen, {"radio": {"action_mask": np.arange(4) > self.time}, "common": {}}

    def state(self):
        return np.full(5, self.time)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, self.possible_agents
        return self._show()

    def step(self, actions):
        assert all(self.action_space(agent).contains(x) for agent, x in actions.items())
        assert actions["radio"] > 7 + self.time
        self.time += 1
        (seen, info), over = self._show(), dict.fromkeys(self.agents, self.time == 2)
        return seen, {"pilot_0": 1, "radio": 10, "pilot_1": 3}, over, {}, info


class Hybrid(gym.Env):
    """One step, which pays for the gear that matches the cue, and for a force of 2 or 6."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Dict(
        force=spaces.Box(0, 8, (1,)),
        rest=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(1)]),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue, {"action_mask": {"force": None, "rest": ([1, 1, 0], [1, 1])}}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert action["rest"][0] != 3, action
        reward = (action["rest"][0] == 1 + self.cue) - abs(
            action["force"][0] - 2 - 4 * self.cue
        ) / 4
        return self.cue, reward, True, False, {}


class Saved(Walk):
    def get_state(self):
        if self.fault == "state" and self.steps:
            return {1, 2}
        return {"x": self.x, "time": self.time, "random": self.np_random.bit_generator.state}

    def set_state(self, state):
        self.x, self.time, self.np_random.bit_generator.state = state.values()


def cartpoles(num_envs, mode="NextStep"):
    if mode == "NextStep":
        return gym.make_vec("CartPole-v1", num_envs, max_episode_steps=12)
    return gym.vector.SyncVectorEnv([Steady] * num_envs, autoreset_mode=mode)


def three_walks():
    return gym.vector.SyncVectorEnv([Walk] * 3)


class Irregular:
    """A vector env whose env i gets each result after i + 1 steps. Episodes have three decisions.

    It shows their number, and pays ten times that, plus the action that was decided on.
    """

    single_observation_space, single_action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(9)

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, seed=None):
        self.count, self.waited, self.action = np.zeros((3, self.num_envs))
        return self.count[:, None], {"jaxrl_e2e.waiting": self.waited > 0}

    def step(self, action):
        self.action, restarts = np.where(self.waited, self.action, action), self.count == 3
        self.waited = (self.waited + ~restarts) % np.arange(1, self.num_envs + 1)
        arrives = (self.waited == 0) & ~restarts
        reward = arrives * (10 * self.count + self.action)
        self.count = (self.count + arrives) * ~restarts
        ends = self.count == 3, self.count > 3
        return self.count[:, None], reward, *ends, {"jaxrl_e2e.waiting": self.waited > 0}


class IrregularRecall(Irregular):
    """As `Irregular`, but the first decision shows a coin, and naming it at the third pays 1."""

    single_observation_space, single_action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, seed=None):
        self.random = np.random.default_rng(seed)
        self.coin = self.random.integers(2, size=self.num_envs)
        info = super().reset()[1]
        return self._show(), info

    def _show(self):
        return np.where(self.count == 0, 2.0 * self.coin - 1, 0)[:, None]

    def step(self, action):
        tossed = self.random.integers(2, size=self.num_envs)
        self.coin = np.where(self.count == 3, tossed, self.coin)
        _, _, ended, cut, info = super().step(action)
        return self._show(), 1.0 * (ended & (self.action == self.coin)), ended, cut, info


class Pairs:
    """PettingZoo's parallel API. Each agent is paid for naming its coin; `right` for the other."""

    possible_agents = ["left_0", "right_0", "left_1"]

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def _toss(self):
        self.coins = dict(zip(self.agents, self.random.integers(2, size=3).tolist(), strict=True))
        return self.coins

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.time, self.agents = 0, self.possible_agents
        return self._toss(), {}

    def step(self, actions):
        self.time += 1
        paid = {x: (actions[x] == self.coins[x]) != (x == "right_0") for x in self.agents}
        rewards = {agent: float(is_paid) for agent, is_paid in paid.items()}
        return self._toss(), rewards, dict.fromkeys(self.agents, self.time == 3), {}, {}
