"""Playing an env at random, to test it against the contract."""

import functools
import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core import masks, sets, spaces
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.trees import index_tree
from jaxrl_e2e.core.types import SOLE_TEAM, Array, TimeStep
from jaxrl_e2e.networks import images
from jaxrl_e2e.program import faults as env_faults
from jaxrl_e2e.program.acting.actors import RandomActor, random_actors
from jaxrl_e2e.program.acting.blocks import BLOCK, Blocks
from jaxrl_e2e.program.state import Lineup

_LARGEST_PIXEL = 32  # Convolutions barely learn from larger inputs.
_MOST_KEPT = 64  # Observations of each kind that are compared.


class Findings(NamedTuple):
    """What random play showed."""

    faults: list[str]  # These break training.
    warnings: list[str]
    returns: list[float]
    reward_per_step: float
    steps_per_second: float


class RandomPlayer:
    """Uniform legal actions, in a batch of envs. It shows the timesteps of one team."""

    def __init__(self, env: ProgramEnv, envs: int, team: str = SOLE_TEAM):
        def actors(lineup: Lineup, env_index: Array) -> dict[str, RandomActor]:
            return random_actors(env, lineup.seed)

        self._envs = envs
        self._blocks = Blocks(env, actors, lambda played: index_tree(played.timesteps(team), 0))

    def play(self, seed: int, steps: int) -> Iterator[tuple[float, TimeStep]]:
        """For each block, its seconds and its timesteps [T + 1, N, ...], from the one before it."""
        lineup = Lineup(jnp.array([seed], jnp.int32), hyper={}, learners={})
        blocks = self._blocks.play(lineup, np.arange(self._envs, dtype=np.int32))
        for _ in range(-(-steps // BLOCK)):
            began, timesteps = time.perf_counter(), next(blocks)
            yield time.perf_counter() - began, timesteps


def check(whole: ProgramEnv, envs: int, steps: int, seed: int, team: str = SOLE_TEAM) -> Findings:
    """Play this many steps in each of some envs, and the first of them again."""
    env, player = whole.teams[team], RandomPlayer(whole, envs, team)
    faults: dict[str, str] = {}
    warnings = _inspect_actions(env.action_space) | _inspect_sets(env)
    endings = _Endings(env, envs)
    running, returns, score, played = np.zeros(envs), [], 0.0, 0
    times: list[float] = []
    for seconds, timesteps in player.play(seed, steps):
        if not times:
            first_block = timesteps
        times.append(seconds)
        _inspect(env, timesteps, faults, warnings)
        endings.add(timesteps)
        over = (timesteps.done if timesteps.game_over is None else timesteps.game_over)[
            :, :: env.num_agents
        ]
        rewards = (
            np.where(timesteps.done[:-1], 0, timesteps.reward[1:])
            if timesteps.score is None
            else timesteps.score[1:]
        )
        if timesteps.player is not None:  # Those of the first player.
            rewards = rewards * (1 - 2 * timesteps.player[:-1])
        rewards = rewards.reshape(BLOCK, envs, -1).mean(2, np.float64) * ~over[:-1]
        score, played = score + rewards.sum(), played + _stepped(timesteps, envs).sum()
        for reward, ended in zip(rewards, over[1:], strict=True):
            running += reward
            returns += running[ended].tolist()
            running[ended] = 0
    endings.report(faults, warnings)
    whole.close()  # A new run would build new simulators.
    again = next(player.play(seed, BLOCK))[1]
    if not jax.tree.all(
        jax.tree.map(functools.partial(np.array_equal, equal_nan=True), first_block, again)
    ):
        warnings["seed"] = (
            "The same seed gave different steps, so runs will not repeat. Draw all randomness from "
            "the seed that reset is given."
        )
    if not returns:
        warnings["end"] = (
            f"No episode ended in {steps:,} steps. Until one does, watch reward_per_step."
        )
    timed = times[1:] or times  # The first block compiles.
    rate = len(timed) * BLOCK * envs / sum(timed)
    return Findings(
        list(faults.values()), list(warnings.values()), returns, score / max(played, 1), rate
    )


def _stepped(timesteps: TimeStep, envs: int) -> spaces.AnyArray:
    """[T, envs] Where some agent took an action."""
    return ~np.asarray(timesteps.done[:-1]).reshape(BLOCK, envs, -1).all(-1)


class _Endings:
    """Watches for episodes that outlast their limit, stand still, or hide their final step."""

    def __init__(self, env: ProgramEnv, envs: int):
        self._limit, self._envs = env.time_limit, envs
        self._lengths, self._longest = np.zeros(envs, int), 0
        self._kept: dict[str, list[np.ndarray]] = {"first": [], "before": [], "final": []}
        self._has_moved = False

    def add(self, timesteps: TimeStep) -> None:
        for stepped in _stepped(timesteps, self._envs):
            self._lengths = (self._lengths + 1) * stepped
            self._longest = max(self._longest, self._lengths.max())
        parts = [x.reshape(*x.shape[:2], -1) for x in jax.tree.leaves(timesteps.observation)]
        self._has_moved |= any((x[1:] != x[:-1])[~timesteps.first[1:]].any() for x in parts)
        cut = (timesteps.truncated & ~timesteps.terminated)[1:] & ~timesteps.done[:-1]
        places = {"first": (1, timesteps.first[1:]), "before": (0, cut), "final": (1, cut)}
        for kind, (shift, where) in places.items():
            rows = np.hstack([x[shift : shift + BLOCK][where] for x in parts], dtype=np.float32)
            self._kept[kind] = [*self._kept[kind], *rows][:_MOST_KEPT]

    def report(self, faults: dict[str, str], warnings: dict[str, str]) -> None:
        if self._limit and self._longest > self._limit:
            faults["limit"] = (
                f"An episode went on for {self._longest:,} steps, past the time limit of "
                f"{self._limit:,}. Set `truncated` at the limit."
            )
        first, before, final = map(np.array, self._kept.values())
        if not self._has_moved and self._longest >= 10 and len(np.unique(first, axis=0)) > 1:
            warnings["still"] = (
                "The observation never changed within an episode. Unless that is meant, the step "
                "drops the action, or returns the reset's observation in place of the new one."
            )
        if not self._has_moved or len(first) < 4 or len(final) < 4:
            return
        margin = np.ptp(first, axis=0) * 8 / len(first) + 1e-6
        low, high = first.min(0) - margin, first.max(0) + margin
        like_first = [((low <= x) & (x <= high)).all(1).mean() for x in (before, final)]
        if like_first[0] <= 0.25 and like_first[1] == 1:
            warnings["reset"] = (
                "Truncated episodes end on what looks like a first observation, so the env seems "
                "to reset itself, and values would bootstrap from the wrong state. Remove its "
                "auto-reset wrapper, or give the real one as info['final_observation']."
            )


def _inspect_actions(space: spaces.ActionSpace) -> dict[str, str]:
    if not isinstance(space, spaces.Box):
        return {}
    if space.dtype.kind != "f":
        return {
            "action": f"The actions are integers in {space}, so they are rounded from a Gaussian. "
            "If they are choices, declare them as Discrete or MultiDiscrete."
        }
    if ((space.low > 0) & (space.low < 1e-30)).any():
        return {
            "action": f"The lower bound of {space} is just above 0, so no action is ever 0 or "
            "negative. Declare the true bound, or MultiBinary for buttons."
        }
    return {}


def _inspect_sets(env: ProgramEnv) -> dict[str, str]:
    choices = spaces.choices_of(env.action_space)
    if choices is None or not np.isin(choices.n, sets.sizes(env.observation_space)).any():
        return {}
    return {
        "set": "An action has as many values as a set has items. The policy cannot see an item's "
        "position in a set. If the action picks one by that, show the items as a Box."
    }


def _inspect(
    env: ProgramEnv, timesteps: TimeStep, faults: dict[str, str], warnings: dict[str, str]
) -> None:
    def observation(path: str, space: spaces.Leaf, x: np.ndarray) -> None:
        x = x[~timesteps.terminated]
        if not x.size:
            return
        low, high = (
            np.where(np.abs(b) < 1e30, b, np.copysign(np.inf, b)) for b in (space.low, space.high)
        )
        if images.is_image(space) and x.max() / images.input_divisor(space) > _LARGEST_PIXEL:
            warnings[f"scale of {path}"] = (
                f"The {path} looks like an image with values up to {x.max():.4g}, which is not "
                "scaled. Declare its bounds as 0 and 255, or use --normalize_obs."
            )
        if not np.isfinite(x).all():
            faults[path] = f"The {path} holds NaN or infinity."
            return
        outside = f"The {path} runs from {x.min():.4g} to {x.max():.4g}, outside {space}."
        if isinstance(space, spaces.Discrete):
            if spaces.out_of_range(space, x).any():
                faults[path] = outside
        elif ((x < low - 1e-5 * abs(low)) | (x > high + 1e-5 * abs(high))).any():
            warnings[path] = outside

    spaces.map_leaves(observation, env.observation_space, timesteps.observation)
    if not np.isfinite(timesteps.reward[1:][~timesteps.done[:-1]]).all():
        faults["reward"] = "A reward is NaN or infinite."
    was_done, starts = timesteps.done[:-1], timesteps.first[1:]
    starts = starts if timesteps.waiting is None else starts & (was_done | ~timesteps.waiting[1:])
    if (was_done & ~timesteps.done[1:] & ~starts).any() or (starts & ~was_done).any():
        faults["first"] = "`first` must be set on the step after an episode's end, and on no other."
    is_paid_late = timesteps.done[:-1] & ~timesteps.first[1:] & (abs(timesteps.reward[1:]) > 0)
    if is_paid_late.any() and (env.num_agents > 1 or env.agent_names):
        faults["late"] = env_faults.message(env_faults.LATE_REWARD, env)
    for key, x in (timesteps.info or {}).items():
        if key.startswith(env_faults.INFO_PREFIX) and (x > 0).any():
            faults[key] = env_faults.message(key.removeprefix(env_faults.INFO_PREFIX), env)
    mask = timesteps.action_mask
    if (
        mask is not None
        and (masks.leaves_no_choice(env.action_space, mask) & ~timesteps.done).any()
    ):
        faults["mask"] = masks.EMPTY_MESSAGE
