"""Playing an env at random, to test it against the contract."""

import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl_e2e import spaces
from jaxrl_e2e.envs.standard import Standard
from jaxrl_e2e.errors import RunError
from jaxrl_e2e.networks.heads import DiscreteHead, head_for
from jaxrl_e2e.program.linalg import in_small_batches
from jaxrl_e2e.types import Array, TimeStep, Tree

_BLOCK = 32  # Steps per call; memory does not grow with the length of the check.


class Findings(NamedTuple):
    faults: list[str]  # These break training.
    warnings: list[str]
    returns: list[float]
    reward_per_step: float
    steps_per_second: float


class RandomPlayer:
    """Uniform legal actions, in a batch of envs."""

    def __init__(self, env: Standard, envs: int):
        self._env, self._envs, self._head = env, envs, head_for(env.action_space)
        self._reset = jax.jit(in_small_batches(self._start))
        self._block = jax.jit(in_small_batches(self._steps))

    def _start(self, key: Array) -> Tree:
        return self._env.reset(jax.random.split(key, self._envs))

    def _steps(self, carry: Tree, key: Array) -> Tree:
        return lax.scan(self._step, carry, jax.random.split(key, _BLOCK))

    def _step(self, carry: Tree, key: Array) -> Tree:
        (state, timestep), head, keys = carry, self._head, jax.random.split(key, self._envs + 1)
        logits = jnp.zeros((len(timestep.reward), head.size))
        if isinstance(head, DiscreteHead):
            logits = head.arrange(logits, timestep.action_mask)
        action = head.to_env(head.uniform(logits, head.noise(keys[0], len(logits))))
        carry = self._env.recv(self._env.send(state, action, keys[1:]))
        return carry, (action, carry[1])

    def play(self, seed: int, steps: int) -> Any:
        """Yields seconds, actions [T, N, ...] and timesteps [T + 1, N, ...], block by block."""
        carry = self._reset(jax.random.key(seed))
        for block in range(-(-steps // _BLOCK)):
            before = jax.device_get(carry[1])
            key = jax.random.fold_in(jax.random.key(seed), block + 1)
            began = time.perf_counter()
            carry, outputs = jax.block_until_ready(self._block(carry, key))
            seconds, (actions, after) = time.perf_counter() - began, jax.device_get(outputs)
            if fault := getattr(self._env.inner, "fault", None):
                raise RunError(fault)
            yield (
                seconds,
                actions,
                jax.tree.map(lambda a, b: np.concatenate([a[None], b]), before, after),
            )


def check(env: Standard, envs: int, steps: int, seed: int) -> Findings:
    player = RandomPlayer(env, envs)
    faults: dict[str, str] = {}
    warnings: dict[str, str] = {}
    running, returns, score, played = np.zeros(envs), [], 0.0, 0
    times: list[float] = []
    for seconds, _, seen in player.play(seed, steps):
        if not times:
            opening = seen
        times.append(seconds)
        _inspect(env, seen, faults, warnings)
        over = (seen.done if seen.game_over is None else seen.game_over)[:, :: env.num_agents]
        rewards = (
            np.where(seen.done[:-1], 0, seen.reward[1:]) if seen.score is None else seen.score[1:]
        )
        rewards = rewards.reshape(_BLOCK, envs, -1).mean(2, np.float64) * ~over[:-1]
        score, played = score + rewards.sum(), played + (~over[:-1]).sum()
        for reward, ended in zip(rewards, over[1:], strict=True):
            running += reward
            returns += running[ended].tolist()
            running[ended] = 0
    env.close()  # A new run would build new simulators.
    again = next(player.play(seed, _BLOCK))[2]
    if not jax.tree.all(
        jax.tree.map(functools.partial(np.array_equal, equal_nan=True), opening, again)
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
    rate = len(timed) * _BLOCK * envs / sum(timed)
    return Findings(
        list(faults.values()), list(warnings.values()), returns, score / max(played, 1), rate
    )


def _inspect(
    env: Standard, seen: TimeStep, faults: dict[str, str], warnings: dict[str, str]
) -> None:
    def observation(path: str, space: Any, x: np.ndarray) -> None:
        x = x[~seen.terminated]
        if not np.isfinite(x).all():
            faults[path] = f"The {path} holds NaN or infinity."
        elif (
            (x < space.low - 1e-5 * abs(space.low)) | (x > space.high + 1e-5 * abs(space.high))
        ).any():
            found = faults if isinstance(space, spaces.Discrete) else warnings
            found[path] = f"The {path} runs from {x.min():.4g} to {x.max():.4g}, outside {space}."

    spaces.map_leaves(observation, env.observation_space, seen.observation)
    if not np.isfinite(seen.reward[1:][~seen.done[:-1]]).all():
        faults["reward"] = "A reward is NaN or infinite."
    if ((seen.done[:-1] & ~seen.done[1:]) & ~seen.first[1:]).any() or (
        seen.first[1:] & ~seen.done[:-1]
    ).any():
        faults["first"] = "`first` must be set on the step after an episode's end, and on no other."
    if seen.action_mask is not None:
        assert isinstance(env.action_space, spaces.Discrete)
        if (spaces.leaves_no_choice(env.action_space, seen.action_mask) & ~seen.done).any():
            faults["mask"] = spaces.NO_LEGAL_ACTION
