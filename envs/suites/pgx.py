"""Pgx's board, card and one-player games."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.types import Array, TimeStep
from jaxrl_e2e.envs.device import DeviceEnv, State
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.program import faults
from jaxrl_e2e.system.errors import UsageError, refuse_unknown, require

RawState: TypeAlias = Any  # A `pgx.State`.
_CARD_GAMES = ("kuhn_poker", "leduc_holdem")
_MORE_PLAYERS = (
    "has more than two players. Turns need two, with opposite rewards, since one player's value "
    "is taken to be minus the other's."
)


def names() -> list[str]:
    return [*require("pgx", "games").available_envs(), "bridge_bidding"]


def make(name: str, options: EnvOptions) -> "PgxEnv":
    refuse_unknown("env argument", options.kwargs, [])
    if name == "bridge_bidding":  # Building it would download its tables.
        raise UsageError(f"pgx/{name} {_MORE_PLAYERS}")
    return PgxEnv(require("pgx", "games").make(name), options)


class PgxEnv(DeviceEnv):
    """Its state is Pgx's, and the id of the player who moved first, which Pgx draws at random."""

    def __init__(self, env: Any, options: EnvOptions):
        if env.num_players > 2:
            raise UsageError(f"pgx/{env.id} {_MORE_PLAYERS}")
        self.env, self._faults = env, (faults.NOT_ZERO_SUM,) if env.num_players == 2 else ()
        self.has_hidden_information = getattr(env, "has_hidden_information", env.id in _CARD_GAMES)
        seen = jax.eval_shape(env.init, jax.random.key(0))
        self.action_space = spaces.Discrete(len(seen.legal_action_mask))
        low, high = (0, 1) if seen.observation.dtype == bool else (-np.inf, np.inf)
        box = spaces.Box(low, high, seen.observation.shape, seen.observation.dtype)
        self.observation_space = (
            spaces.with_world_state(box, box) if self.has_hidden_information else box
        )

    def _show(self, state: RawState, first: Array) -> TimeStep:
        observation = state.observation
        if self.has_hidden_information:
            opponent = self.env.observe(state.replace(current_player=1 - state.current_player))
            observation = spaces.with_world_state(observation, opponent)
        player = jnp.int32(state.current_player != first) if self.env.num_players == 2 else None
        return TimeStep(observation, action_mask=state.legal_action_mask, player=player)

    def reset_one(self, key: Array) -> tuple[State, TimeStep]:
        state = self.env.init(key)
        return (state, state.current_player), self._show(state, state.current_player)

    def step_one(self, state: State, action: Array, key: Array) -> tuple[State, TimeStep]:
        before, first = state
        after = self.env.step(before, action, key)
        is_unbalanced = abs(after.rewards.sum()) > 1e-6 * abs(after.rewards).max()
        return (after, first), self._show(after, first)._replace(
            reward=after.rewards[before.current_player],
            terminated=after.terminated,
            truncated=after.truncated,
            info={faults.INFO_PREFIX + faults.NOT_ZERO_SUM: is_unbalanced},
        )
