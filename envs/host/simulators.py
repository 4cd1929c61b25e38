"""Python envs, stepped one at a time into buffers. No JAX: this runs in workers."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxrl_e2e.core import conversion, masks, sets, spaces
from jaxrl_e2e.core.info import COST
from jaxrl_e2e.envs.host import wire
from jaxrl_e2e.envs.host.buffers import Buffers, Layout
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.signals import Limit

PythonEnv: TypeAlias = Any  # Gymnasium's API, or a multi-agent one. It need not subclass anything.
Info: TypeAlias = Mapping[str, Any]
Reset: TypeAlias = tuple[spaces.Nest, Info]  # What a reset returns.
# "I/N": worker I of a search's N gives its envs every Nth index, so that no two ports collide.
INDEX_SHARE = "JAXRL_E2E_INDEX_SHARE"
FINAL_KEYS = ("final_observation", "final_obs", "terminal_observation")
MASK_NOT_IN_RESET = f"Its step gives an {spaces.MASK_KEY}, so its reset must too."
ONE_REWARD = (
    "Combine several objectives in a wrapper, and give several agents PettingZoo's parallel API."
)
_BUILD_SECONDS = 30.0  # A constructor may take this long under any timeout: it may start a program.


@dataclasses.dataclass(frozen=True)
class Factory:
    """How any process builds one of the user's envs."""

    target: str | Callable[..., PythonEnv]  # A reference is imported anew in each worker.
    kwargs: Mapping[str, object]
    first_index: int | None = None  # None if the env takes no `env_index`.
    takes_num_envs: bool = False
    wrapper: Callable[[PythonEnv], PythonEnv] | None = None

    def __call__(self, index: int, **more: object) -> PythonEnv:
        build = usercode.load(self.target) if isinstance(self.target, str) else self.target
        if self.first_index is not None:
            worker, workers = map(int, os.environ.get(INDEX_SHARE, "0/1").split("/"))
            more["env_index"] = (self.first_index + index) * workers + worker
        env = build(**{**self.kwargs, **more})
        return self.wrapper(env) if self.wrapper else env


def limit_of(what: str, timeout: float) -> Limit:
    """The limit on an env's "constructor", "reset" or "step"."""
    seconds = max(timeout, _BUILD_SECONDS) if what == "constructor" else timeout
    return Limit(seconds, f"Its {what} took longer than --env_timeout={timeout:g} seconds.")


def reset(env: PythonEnv, seed: int | None) -> Reset:
    """Reset an env of either API. The old gym's has `seed` as a method, and gives no info."""
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        if "unexpected keyword argument 'seed'" not in str(error):
            raise
        if seed is not None and callable(getattr(env, "seed", None)):
            env.seed(seed)
        result = env.reset()
    has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    return result if has_info else (result, {})


def step(env: PythonEnv, action: object) -> tuple[Any, ...]:
    """Step an env of any API: the observation, reward, terminated, truncated and info."""
    result = with_cost_in_info(env.step(action))
    if len(result) == 5:
        return result
    if len(result) != 4 or not isinstance(result[3], Mapping):
        raise UsageError("Its step must return (observation, reward, terminated, truncated, info).")
    observation, reward, done, info = result  # The old gym API.
    if isinstance(done, Mapping):
        cut = {agent: True for agent, agent_info in info.items() if _is_cut(agent_info)}
        return observation, reward, {k: x and k not in cut for k, x in done.items()}, cut, info
    return observation, reward, done and not _is_cut(info), _is_cut(info), info


def with_cost_in_info(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """Safety-Gymnasium's step gives six values, of which the third is the cost."""
    if len(result) != 6:
        return result
    observation, reward, cost, terminated, truncated, info = result
    if isinstance(cost, Mapping):
        info = {**info, **{agent: {**info.get(agent, {}), COST: x} for agent, x in cost.items()}}
    else:
        info = {**info, COST: cost}
    return observation, reward, terminated, truncated, info


def _is_cut(info: object) -> bool:
    return isinstance(info, Mapping) and bool(info.get("TimeLimit.truncated"))


def layout_of(
    name: str, env: PythonEnv, first: Reset, options: EnvOptions, prefix: str = ""
) -> Layout:
    """The layout of an env with one agent. A vector env's spaces have the `prefix` "single_"."""
    is_given = masks.find(*first) is not None
    has_method = options.mask_actions and not is_given and wire.mask_method(env) is not None
    observed = getattr(env, f"{prefix}observation_space")
    return Layout(
        name,
        conversion.convert_observation(observed, options.drop_obs, options.max_items),
        conversion.convert_action(getattr(env, f"{prefix}action_space")),
        options.info_keys,
        masked=options.mask_actions and (is_given or has_method),
        ignores_mask=not options.mask_actions,
        has_mask_method=has_method,
        action_repeat=options.action_repeat,
    )


class Simulator:
    """A Python env in the buffers: a Gymnasium env in one slot, or in a subclass, several slots.

    What it returns is checked and copied, so the env may reuse its arrays.

    Attributes:
        is_over: Whether its episode has ended, so that it must be reset instead of stepped.
        progress: What a resume needs beside the env's state, as JSON.
    """

    def __init__(self, env: PythonEnv, layout: Layout, buffers: Buffers, slots: slice):
        self.env, self.layout, self.buffers, self.slots = env, layout, buffers, slots
        self.mask_method = wire.mask_method(env) if layout.has_mask_method else None
        self.is_over, self.has_sets = False, bool(sets.sizes(layout.observation_space))

    @property
    def progress(self) -> Any:
        return self.is_over

    @progress.setter
    def progress(self, progress: Any) -> None:
        self.is_over = progress

    def reset(self, seed: int | None) -> None:
        self.show(*reset(self.env, seed))

    def show(self, observation: spaces.Nest, info: Info) -> None:
        """Write the results of a reset."""
        self.observe(self.slots.start, observation, self._with_mask(info), done=False)
        self.is_over = False
        self.record(self.slots.start, first=True)

    def step(self) -> None:
        """Take the action in the buffers, and write the results."""
        slot = self.slots.start
        observation, reward, terminated, truncated, info = step(self.env, self.action(slot))
        terminated, truncated = bool(terminated), bool(truncated)
        self.is_over = terminated or truncated
        if self.is_over:  # An env that has reset itself leaves its final observation here.
            finals = (info[key] for key in FINAL_KEYS if (info or {}).get(key) is not None)
            observation = next(finals, observation)
        self.observe(slot, observation, info if terminated else self._with_mask(info), self.is_over)
        self.record(slot, reward, terminated, truncated, info=info)

    def _with_mask(self, info: Info) -> Info:
        return info if self.mask_method is None else {spaces.MASK_KEY: self.mask_method()}

    def action(self, slot: int) -> spaces.Nest:
        action = self.buffers.action[slot]
        if isinstance(self.layout.action_space, spaces.Composite):
            return spaces.as_host_action(self.layout.action_space, action)
        return action.copy() if action.ndim else action

    def observe(self, slot: int, observation: spaces.Nest, info: Info | None, done: bool) -> None:
        layout, buffers = self.layout, self.buffers
        into = buffers.observation
        is_array = type(observation) is type(into) is np.ndarray  # The usual case, kept short.
        if is_array and observation.dtype == into.dtype and observation.shape == into.shape[1:]:
            into[slot] = observation
            mask = info.get(spaces.MASK_KEY) if info else None
        else:
            space, mask = layout.observation_space, masks.find(observation, info)
            if self.has_sets:
                observation = sets.map_sets(sets.padded, space, observation)
            spaces.map_leaves(functools.partial(copy_part, slot), space, into, observation)
        if buffers.mask is None:
            if mask is not None and not layout.ignores_mask:
                raise UsageError(MASK_NOT_IN_RESET)
        elif mask is None:
            if not done:
                raise UsageError(f"Its reset gives an {spaces.MASK_KEY}, so every step must too.")
            buffers.mask[slot] = True
        else:
            buffers.mask[slot] = masks.flat(layout.action_space, mask)
            if not done and masks.leaves_no_choice(layout.action_space, buffers.mask[slot]):
                raise UsageError(masks.EMPTY_MESSAGE)

    def record(
        self,
        slot: int,
        reward: object = 0.0,
        terminated: bool = False,
        truncated: bool = False,
        first: bool = False,
        info: Info | None = None,
    ) -> None:
        reward = reward if type(reward) is float else _number("reward", reward)
        info = info or {}
        extra = [_number(f"info[{key!r}]", info.get(key, np.nan)) for key in self.layout.info_keys]
        row = reward, terminated, truncated, first, reward, self.is_over, *extra  # By `Column`.
        self.buffers.scalars[slot] = row


def copy_part(
    slot: int | slice, path: str, space: spaces.Leaf, into: np.ndarray, value: spaces.Nest
) -> None:
    value = np.asarray(value)
    if value.shape != into[slot].shape:
        raise UsageError(f"Its {path} has shape {value.shape}, but its space is {space}.")
    if value.dtype != into.dtype and not _fits(value, into.dtype):
        raise UsageError(f"Its {path} has dtype {value.dtype}, but its space is {space}.")
    into[slot] = value


def _fits(value: np.ndarray, dtype: np.dtype) -> bool:
    if dtype.kind == "f":
        return value.dtype.kind in "biuf"
    return value.dtype.kind in "biuf" and bool((np.nan_to_num(value).astype(dtype) == value).all())


def _number(field: str, value: object) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        remedy = f" {ONE_REWARD}" if field == "reward" else ""
        raise UsageError(f"Its {field} must be one number, but it is {value!r:.80}.{remedy}")
    return float(array.item())
