"""EnvPool: Atari, MuJoCo, classic control and the rest of its C++ simulators."""

import dataclasses
import functools
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl_e2e import spaces
from jaxrl_e2e.envs import buffers as column
from jaxrl_e2e.envs.buffers import Buffers, Layout
from jaxrl_e2e.envs.host import HostBridge
from jaxrl_e2e.errors import UsageError, require, unknown
from jaxrl_e2e.types import Array, Hosted, TimeStep

_OURS = ("num_envs", "batch_size", "num_threads", "seed", "env_seed")  # Set by flags.
_AGE = "elapsed_step"


def names() -> list[str]:
    return list(require("envpool", "envpool").list_all_envs())


def family(name: str) -> str | None:
    module = require("envpool", "envpool").registration.registry.specs[name][0]
    return "atari" if "atari" in module else "mujoco" if "mujoco" in module else None


def make(name: str, kwargs: Mapping[str, Any], info_keys: tuple[str, ...]) -> HostBridge:
    envpool, atari = require("envpool", "envpool"), family(name) == "atari"
    known = [key for key in envpool.make_spec(name).config._fields if key not in _OURS]
    for key in kwargs.keys() - {*known, "render_mode"}:
        raise unknown("env argument", key, known)
    if "render_mode" in kwargs and family(name) == "mujoco":
        _check_opengl(name)
    kwargs = {"reward_clip": True, **kwargs} if atari else dict(kwargs)
    warnings.filterwarnings("ignore", ".*Box (low|high)'s precision lowered")  # In its own spaces.
    spec = envpool.make_spec(name, **kwargs)
    seen = spaces.convert(spec.observation_space)
    taken = spaces.convert(spec.action_space, "action")
    if spec.config.max_num_players > 1:
        raise UsageError(f"{name} has several players, which is not supported for EnvPool.")
    available = [key[5:] for key in spec.state_array_spec if key.startswith("info:")]
    for key in set(info_keys) - set(available):
        raise unknown("--log_info key", key, available)
    masked = isinstance(seen, dict) and spaces.MASK_KEY in seen or spaces.MASK_KEY in available
    layout = Layout(f"envpool/{name}", spaces.without_mask(seen), taken, info_keys, masked)
    bridge = HostBridge(layout, functools.partial(EnvPoolPool, layout, name, kwargs, False))
    if atari:
        bridge = AtariBridge(layout, name, kwargs, spec.config.stack_num, spec.config.frame_skip)
    bridge.time_limit = spec.config.max_episode_steps
    return bridge


def _check_opengl(name: str) -> None:
    """Without it MuJoCo ends the whole process, so another process tries first."""
    code = f"import envpool; e = envpool.make({name!r}, 'gymnasium', render_mode='rgb_array')"
    with tempfile.TemporaryDirectory() as folder:  # For the log that MuJoCo leaves.
        command = [sys.executable, "-c", f"{code}; e.reset(); e.render()"]
        if subprocess.run(command, cwd=folder, capture_output=True).returncode:
            raise UsageError(
                "MuJoCo cannot draw here. It needs OpenGL: on a machine without a screen, install "
                "EGL (on Debian, libegl1 and libgl1)."
            )


class EnvPoolPool:
    """EnvPool already resets on the step after an episode ends, and steps on its own threads."""

    def __init__(
        self,
        layout: Layout,
        name: str,
        kwargs: dict[str, Any],
        atari: bool,
        numbers: list[int],
        seeds: list[int],
        workers: int,
        timeout: float,
    ):
        self._layout, self._atari = layout, atari
        self.buffers = Buffers(layout, len(seeds))
        sizes = dict(num_envs=len(seeds), num_threads=min(max(workers, 1), len(seeds)))
        make = require("envpool", "envpool").make
        self._make = functools.partial(make, name, "gymnasium", **sizes, **kwargs)
        self._start(seeds)

    def _start(self, seeds: list[int]) -> None:
        self.buffers.signals[:, column.TERMINATED] = 1  # So that the reset counts as first.
        self._envs = self._make(seed=seeds)  # From a single seed, nearby pools would share envs.
        self._envs.async_reset()

    def reset(self, seeds: list[int]) -> None:
        self.close()  # EnvPool takes seeds only when it is made.
        self._start(seeds)

    def send(self) -> None:
        self._envs.send(self.buffers.action.copy())

    def recv(self) -> None:
        observation, reward, terminated, truncated, info = self._envs.recv()
        layout, buffers, signals = self._layout, self.buffers, self.buffers.signals
        spaces.map_leaves(
            lambda _, space, into, x: np.copyto(into, x, "unsafe"),
            layout.observation_space,
            buffers.observation,
            observation,
        )
        if buffers.mask is not None:
            buffers.mask[...] = spaces.find_mask(observation, info).reshape(buffers.mask.shape)
        signals[:, column.FIRST] = signals[:, [column.TERMINATED, column.TRUNCATED]].any(1)
        signals[:, column.REWARD] = reward
        signals[:, column.TERMINATED], signals[:, column.TRUNCATED] = terminated, truncated
        # On Atari `terminated` may be a lost life, and `reward` is clipped.
        signals[:, column.SCORE] = info["reward"] if self._atari else reward
        ended = info["terminated"] > 0 if self._atari else terminated
        signals[:, column.GAME_OVER] = ended | truncated
        for i, key in enumerate(layout.info_keys):
            signals[:, column.INFO + i] = info[key].reshape(len(signals), -1).mean(1)

    def render(self) -> Any:
        return self._envs.render()[0]

    def close(self) -> None:
        self._envs.close()


class AtariBridge(HostBridge):
    """Only the newest frame crosses to the device, which keeps the stack."""

    def __init__(self, layout: Layout, name: str, kwargs: dict[str, Any], depth: int, skip: int):
        stack = layout.observation_space
        frame = spaces.Box(0, 255, (stack.shape[0] // depth, *stack.shape[1:]), "uint8")
        keys = tuple(dict.fromkeys([*layout.info_keys, _AGE]))
        single = dataclasses.replace(layout, observation_space=frame, info_keys=keys)
        pool = functools.partial(EnvPoolPool, single, name, {**kwargs, "stack_num": 1}, True)
        super().__init__(single, pool)
        self.observation_space, self.info_keys = stack, layout.info_keys
        self.frames_per_step, self.frame_rate, self._depth = skip, 60 / skip, depth

    def reset(self, keys: Array, index: Array | None = None) -> tuple[Hosted, TimeStep]:
        state, timestep = super().reset(keys, index)
        stack = jnp.tile(timestep.observation, (1, self._depth, 1, 1))
        return state._replace(rest=stack), timestep._replace(observation=stack)

    def recv(self, state: Hosted) -> tuple[Hosted, TimeStep]:
        state, timestep = super().recv(state)
        frame = timestep.observation
        pushed = jnp.concatenate([state.rest[:, frame.shape[1] :], frame], 1)
        new_game = (timestep.info[_AGE] == 0)[:, None, None, None]  # A lost life keeps the stack.
        stack = jnp.where(new_game, jnp.tile(frame, (1, self._depth, 1, 1)), pushed)
        return state._replace(rest=stack), timestep._replace(observation=stack)
