"""EnvPool: Atari, MuJoCo, classic control and the rest of its C++ simulators."""

import contextlib
import dataclasses
import functools
import math
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.backend.tuning import HostFunction
from jaxrl_e2e.core import conversion, masks, spaces
from jaxrl_e2e.core.info import refuse_missing
from jaxrl_e2e.core.types import Array, TimeStep
from jaxrl_e2e.envs.host.bridge import HostBridge, HostState
from jaxrl_e2e.envs.host.buffers import Buffers, Column, Layout
from jaxrl_e2e.envs.host.handle import PoolRequest
from jaxrl_e2e.envs.host.repeat import Repeat
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.envs.suites.robot_video import NO_OPENGL
from jaxrl_e2e.system.errors import UsageError, refuse_unknown, require

_SET_BY_FLAGS = ("num_envs", "batch_size", "num_threads", "seed", "env_seed")
_ELAPSED = "elapsed_step"
_MASK_KEYS = (spaces.MASK_KEY, "legal_action_mask")
_SMALLEST_FLOATS = [np.finfo(kind).tiny for kind in (np.float32, np.float64)]


def names() -> list[str]:
    return list(require("envpool", "envpool").list_all_envs())


def suite(name: str) -> str:
    """What an env is a port of, as `atari`, `jumanji` or `mujoco.dmc`."""
    module = require("envpool", "envpool").registration.registry.specs[name][0]
    return module.removeprefix("envpool.")


def family(name: str) -> str | None:
    """The family of presets that an env belongs to, if it has its own."""
    families = {"atari": "atari", "playground": "robot"}  # By part of the suite.
    return next((family for part, family in families.items() if part in suite(name)), None)


@contextlib.contextmanager
def _without_precision_warnings() -> Iterator[None]:
    """Gymnasium warns of the bounds in EnvPool's own spaces."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Box (low|high)'s precision lowered")
        yield


@_without_precision_warnings()
def make(name: str, options: EnvOptions) -> HostBridge:
    envpool, atari = require("envpool", "envpool"), family(name) == "atari"
    corrected, info_keys = options.correct_spaces, options.info_keys
    if corrected and "AutoReset" in name:
        raise UsageError(
            f"envpool/{name} resets in the step that ends an episode, which hides the final "
            f"observation. Use --env=envpool/{name.replace('-AutoReset', '')}."
        )
    known = [key for key in envpool.make_spec(name).config._fields if key not in _SET_BY_FLAGS]
    refuse_unknown("env argument", options.kwargs, [*known, "render_mode"])
    if "render_mode" in options.kwargs and "mujoco" in suite(name):
        _check_opengl(name)
    kwargs = {"reward_clip": True, **options.kwargs} if atari else dict(options.kwargs)
    if (
        corrected
        and suite(name) == "vizdoom"
        and not kwargs.setdefault("use_combined_action", True)
    ):
        raise UsageError(
            "Without use_combined_action, ViZDoom takes a real number for each button, and holds "
            "it down unless that is exactly 0. Leave use_combined_action out of --env_kwargs."
        )
    spec = envpool.make_spec(name, **kwargs)
    if spec.config.max_num_players > 1:
        raise UsageError(f"{name} has several players, which is not supported for EnvPool.")
    available = [key[5:] for key in spec.state_array_spec if key.startswith("info:")]
    refuse_missing(info_keys, available)
    observed = conversion.convert(spec.observation_space)
    action_space = conversion.convert_action(spec.action_space)
    offered = [*available, *(observed if isinstance(observed, dict) else ())]
    mask_key = next((k for k in _MASK_KEYS[: 2 if corrected else 1] if k in offered), None)
    joint: tuple[int, ...] = ()
    if corrected:
        observed = spaces.map_leaves(lambda _, part: _with_true_bounds(part), observed)
        action_space, joint = _true_actions(action_space, observed, mask_key)
    if isinstance(observed, dict):
        observed.pop(mask_key, None)
    masked = mask_key is not None and options.mask_actions
    observed = conversion.convert_observation(observed, options.drop_obs)
    layout = Layout(
        f"envpool/{name}",
        observed,
        action_space,
        info_keys,
        masked,
        action_repeat=options.action_repeat,
    )
    task = Task(name, kwargs, atari, mask_key, joint)
    if atari and options.action_repeat > 1:
        raise UsageError(
            "Atari repeats each action by itself, for 4 frames. In place of --action_repeat, "
            f"""use --env_kwargs='{{"frame_skip": {4 * options.action_repeat}}}'."""
        )
    if atari:
        bridge: HostBridge = AtariBridge(
            layout, task, options, spec.config.stack_num, spec.config.frame_skip
        )
    else:
        bridge = HostBridge(layout, functools.partial(EnvPoolPool, layout, task), options)
    bridge.time_limit = spec.config.max_episode_steps
    return bridge


def _with_true_bounds(space: spaces.Leaf) -> spaces.Leaf:
    """For "no lower bound" EnvPool writes C++'s least float, which is positive."""
    if not isinstance(space, spaces.Box):
        return space
    low = np.where(np.isin(space.low, _SMALLEST_FLOATS), -np.inf, space.low)
    return spaces.Box(low, space.high, space.shape, space.dtype)


def _true_actions(
    space: spaces.ActionSpace, observed: spaces.Space, mask_key: str | None
) -> tuple[spaces.ActionSpace, tuple[int, ...]]:
    """The action space, and the sizes of the choices if a mask over combinations joins them.

    EnvPool declares several discrete choices as a box of integers.
    """
    if isinstance(space, spaces.Composite):
        raise UsageError("EnvPool's envs with a dict of actions are not supported.")
    if not isinstance(space, spaces.Box) or space.dtype.kind == "f":
        return _with_true_bounds(space), ()
    sizes = (space.high - space.low + 1).astype(int)
    mask = observed.get(mask_key) if isinstance(observed, dict) else None
    if isinstance(mask, spaces.Box) and sizes.size > 1 and mask.shape == tuple(sizes.ravel()):
        return spaces.Discrete(math.prod(mask.shape), dtype=space.dtype), mask.shape
    return spaces.Discrete(sizes, space.low, space.dtype), ()


@dataclasses.dataclass(frozen=True)
class Task:
    """One of EnvPool's envs, and how to read it."""

    name: str
    kwargs: dict[str, object]
    atari: bool
    mask_key: str | None
    joint: tuple[int, ...]  # The sizes of the choices that one discrete action stands for.


def _check_opengl(name: str) -> None:
    """Without it MuJoCo ends the whole process, so another process tries first."""
    code = f"import envpool; e = envpool.make({name!r}, 'gymnasium', render_mode='rgb_array')"
    with tempfile.TemporaryDirectory() as folder:  # For the log that MuJoCo leaves.
        command = [sys.executable, "-c", f"{code}; e.reset(); e.render()"]
        if subprocess.run(command, cwd=folder, capture_output=True).returncode:
            raise UsageError(NO_OPENGL)


class EnvPoolPool:
    """EnvPool already resets on the step after an episode ends, and steps on its own threads."""

    def __init__(self, layout: Layout, task: Task, request: PoolRequest):
        self._layout, self._task, seeds = layout, task, request.seeds
        self.buffers = Buffers(layout, len(seeds))
        sizes = dict(num_envs=len(seeds), num_threads=min(max(request.workers, 1), len(seeds)))
        make = require("envpool", "envpool").make
        self._make = functools.partial(make, task.name, "gymnasium", **sizes, **task.kwargs)
        self._start(seeds)

    @_without_precision_warnings()
    def _start(self, seeds: list[int]) -> None:
        self.buffers.scalars[:, Column.TERMINATED] = 1  # So that the reset counts as first.
        self._envs = self._make(seed=seeds)  # From a single seed, nearby pools would share envs.
        _ = self._envs.observation_space, self._envs.action_space  # Else made in the first step.
        self._rows: np.ndarray | None = None  # Of the envs that are stepping, unless all are.
        self._repeat: Repeat | None = None
        self._envs.async_reset()

    def reset(self, seeds: list[int]) -> None:
        self.close()  # EnvPool takes seeds only when it is made.
        self._start(seeds)

    def send(self) -> None:
        is_idle = self.buffers.is_idle
        rows = np.flatnonzero(~is_idle)
        if self._layout.action_repeat > 1:
            self._repeat = Repeat(self._layout, self.buffers, rows)
        self._send(rows if len(rows) < len(is_idle) else None)

    def recv(self) -> None:
        def step(rows: np.ndarray) -> None:
            self._send(rows)
            self._receive()

        self._receive()
        if self._repeat is not None:
            self._repeat.complete(step)

    def _send(self, rows: np.ndarray | None) -> None:
        action, self._rows = self.buffers.action, rows
        if self._task.joint:
            action = np.stack(np.unravel_index(action, self._task.joint), 1).astype(action.dtype)
        if rows is None:
            self._envs.send(action.copy())
        else:
            self._envs.send(action[rows], rows.astype(np.int32))

    def _receive(self) -> None:
        observation, reward, terminated, truncated, info = self._envs.recv()
        layout, buffers = self._layout, self.buffers
        rows = slice(None) if self._rows is None else info["env_id"]
        spaces.map_leaves(
            lambda _, space, into, x: into.__setitem__(rows, x),
            layout.observation_space,
            buffers.observation,
            observation,
        )
        if buffers.mask is not None:
            source = info if self._task.mask_key in info else observation
            buffers.mask[rows] = source[self._task.mask_key].reshape(len(reward), -1)
            # A player with no legal move still has to make the one that ends its game.
            buffers.mask[masks.leaves_no_choice(layout.action_space, buffers.mask)] = True
        scalars = buffers.scalars[rows]
        first = scalars[:, [Column.TERMINATED, Column.TRUNCATED]].any(1)
        reward = np.where(first, 0, reward)  # After a reset, dm_control's is uninitialised memory.
        scalars[:, Column.FIRST] = first
        scalars[:, Column.REWARD] = reward
        scalars[:, Column.TERMINATED], scalars[:, Column.TRUNCATED] = terminated, truncated
        # On Atari `terminated` may be a lost life, and `reward` is clipped.
        scalars[:, Column.SCORE] = info["reward"] if self._task.atari else reward
        ended = info["terminated"] > 0 if self._task.atari else terminated
        scalars[:, Column.GAME_OVER] = ended | truncated
        for i, key in enumerate(layout.info_keys):
            scalars[:, Column.INFO + i] = info[key].reshape(len(scalars), -1).mean(1)
        buffers.scalars[rows] = scalars

    def call(self, method: str, *arguments: object) -> list[object]:
        raise NotImplementedError("EnvPool's simulators cannot be saved")

    def kill(self) -> None:
        """Its threads cannot be interrupted."""

    def render(self) -> np.ndarray:
        return self._envs.render()[0]

    def close(self) -> None:
        self._envs.close()


class AtariBridge(HostBridge):
    """Only the newest frame crosses to the device, which keeps the stack."""

    def __init__(self, layout: Layout, task: Task, options: EnvOptions, depth: int, skip: int):
        stack = layout.observation_space
        assert isinstance(stack, spaces.Box)
        frame = spaces.Box(0, 255, (stack.shape[0] // depth, *stack.shape[1:]), "uint8")
        keys = tuple(dict.fromkeys([*layout.info_keys, _ELAPSED]))
        single = dataclasses.replace(layout, observation_space=frame, info_keys=keys)
        task = dataclasses.replace(task, kwargs={**task.kwargs, "stack_num": 1})
        super().__init__(single, functools.partial(EnvPoolPool, single, task), options)
        self.observation_space, self.info_keys = stack, layout.info_keys
        self.frames_per_step, self.frame_rate, self.stack_depth = skip, 60 / skip, depth

    def _receive(
        self, state: HostState, receive: HostFunction, *arguments: Array
    ) -> tuple[HostState, TimeStep]:
        state, timestep = super()._receive(state, receive, *arguments)
        frame = timestep.observation
        stack = jnp.tile(frame, (1, self.stack_depth, 1, 1))
        if state.frames is not None:
            pushed = jnp.concatenate([state.frames[:, frame.shape[1] :], frame], 1)
            is_new_game = timestep.info[_ELAPSED] == 0  # A lost life keeps the stack.
            stack = jnp.where(is_new_game[:, None, None, None], stack, pushed)
        return state._replace(frames=stack), timestep._replace(observation=stack)
