"""PettingZoo's turn-based (AEC) envs, as one slot that plays for whoever is to move. No JAX."""

import math
import re
from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxrl_e2e.core import conversion, masks, spaces
from jaxrl_e2e.envs.host.simulators import Info, PythonEnv, Reset
from jaxrl_e2e.system.errors import UsageError

PLAYER = "jaxrl_e2e.player"  # The key of `TimeStep.player` in the info.
# Nothing in the API says what kind of game an env is, so PettingZoo's games are known by name.
_PERFECT_INFORMATION = r"(chess|connect_four|go|tictactoe)_v\d+"
_COOPERATIVE = ("hanabi",)
_SCORED_BY_MARGIN = ("gin_rummy",)
_TRIAL_GAMES = 8  # A game is refused if this many in a row are cut off at their first move.


def _open_spiel_games(env: PythonEnv) -> list[Any]:
    """Shimmy's adapter of OpenSpiel, if this env is one or, as Hanabi, holds one."""
    return [
        part
        for part in (env, *getattr(env, "__dict__", {}).values())
        if any(cls.__name__.startswith("OpenSpielCompatibility") for cls in type(part).__mro__)
    ]


class TurnBased:
    """Gymnasium's API. Unless both players see all, the observation also has the others' views.

    Attributes:
        is_zero_sum: If not, all players share one reward, and the game is like one of one player.
        has_hidden_information: Whether a player knows what another does not.
    """

    def __init__(self, env: PythonEnv):
        self.env, self._agents = env, list(env.possible_agents)
        metadata = getattr(env, "metadata", {})
        self._name = str(metadata.get("name"))
        self.is_zero_sum = not self._name.startswith(_COOPERATIVE)
        is_known = re.fullmatch(_PERFECT_INFORMATION, self._name) is not None
        inner = getattr(env, "unwrapped", env)
        self.has_hidden_information = getattr(inner, "has_hidden_information", not is_known)
        self._open_spiel_games, self._is_tried = _open_spiel_games(inner), False
        if self.is_zero_sum and len(self._agents) != 2:
            raise UsageError(
                f"It has {len(self._agents)} players. Turns need two, with opposite rewards, since "
                "one player's value is taken to be minus the other's. If they can act at the same "
                "time, use its parallel_env."
            )
        observed, actions = (
            [get(agent) for agent in self._agents]
            for get in (env.observation_space, env.action_space)
        )
        if any(str(x) != str(same[0]) for same in (observed, actions) for x in same):
            raise UsageError("One policy plays both sides, so the players need the same spaces.")
        self.observation_space, self.action_space = observed[0], actions[0]
        if self.has_hidden_information:
            mask = {spaces.MASK_KEY} & {*spaces.part_names(observed[0])}
            others = (spaces.without(observed[0], mask),) * (len(self._agents) - 1)
            self.observation_space = spaces.with_world_state(observed[0], others)

    def __getattr__(self, name: str) -> Any:
        if name in ("env", "possible_agents", "agents", "observation_spaces", "get_state"):
            raise AttributeError(name)  # It is not an env of several slots.
        return getattr(self.env, name)

    def reset(self, seed: int | None = None) -> Reset:
        if not self._is_tried:
            self._is_tried = True
            if all(map(self._is_cut_at_once, [seed] + [None] * (_TRIAL_GAMES - 1))):
                raise UsageError(
                    "It truncates every game at the first move, so the second player never moves. "
                    "Raise its limit on a game's length, which may be counting chance events too."
                )
        return self._start(seed)

    def _start(self, seed: int | None) -> Reset:
        self.env.reset(seed=seed)
        for game in self._open_spiel_games:
            # Shimmy counts chance events against OpenSpiel's bound on the players' moves, and so
            # truncates games before their result. They all end within that bound by themselves.
            game.game_length = -math.inf
        self._first = self.env.agent_selection
        return self._show()

    def _is_cut_at_once(self, seed: int | None) -> bool:
        """Whether a legal first move truncates a game."""
        env, mask = self.env, masks.find(*self._start(seed))
        space = conversion.convert_action(self.action_space)
        if not isinstance(space, spaces.Discrete) or space.shape:
            return False
        legal = np.ones(1) if mask is None else masks.flat(space, mask)
        env.step(int(space.start + np.argmax(legal)))
        return any(env.truncations.values()) and not any(env.terminations.values())

    def step(self, action: Any) -> tuple[spaces.Nest, float, bool, bool, Info]:
        env, mover = self.env, self.env.agent_selection
        env.step(action.item() if action.ndim == 0 else action)
        observation, info = self._show()
        ends = any(env.terminations.values()), any(env.truncations.values())
        return observation, self._reward_of(mover), *ends, info

    def _others(self, agent: Hashable) -> list[Hashable]:
        """The other players, in the order in which they follow this one."""
        position = self._agents.index(agent)
        return self._agents[position + 1 :] + self._agents[:position]

    def _show(self) -> Reset:
        agent = self.env.agent_selection
        observation = self.env.observe(agent)
        if self.has_hidden_information:
            others = tuple(map(self.env.observe, self._others(agent)))
            observation = spaces.with_world_state(observation, others)
        return observation, {**self.env.infos.get(agent, {}), PLAYER: agent != self._first}

    def _reward_of(self, mover: Hashable) -> float:
        gain, other = (float(self.env.rewards[x]) for x in (mover, self._others(mover)[0]))
        if not self.is_zero_sum:
            return gain
        if abs(gain + other) > 1e-6 * abs(gain) and not self._name.startswith(_SCORED_BY_MARGIN):
            raise UsageError(
                f"A move paid {gain:g} to {mover!r} and {other:g} to the opponent. Self-play takes "
                "one player's value to be minus the other's, so their rewards must sum to zero."
            )
        return (gain - other) / 2
