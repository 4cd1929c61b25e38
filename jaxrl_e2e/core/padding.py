"""Agents with different spaces, as slots that all have the same. NumPy only, for env workers.

An observation has a part for each kind of agent, and an agent fills only its kind's. An action
is a vector of floats, of which an agent reads the first.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrl_e2e.core import conversion, spaces
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.core.spaces import AnyArray, Nest

OBSERVATION, LEGAL = "observation", "legal"


class AgentSpaces(NamedTuple):
    observation: spaces.Space
    action: spaces.ActionSpace
    is_masked: bool

    def to_json(self) -> list[Json]:
        return [conversion.to_json(self.observation), conversion.to_json(self.action)]


class Padding:
    """The common spaces of some agents.

    Attributes:
        kinds: For each agent, the key of its part of the observation.
        spaces_of: The spaces of each kind of agent, by that key.
    """

    def __init__(self, agents: Sequence[AgentSpaces]):
        described = [agent.to_json() for agent in agents]
        self.kinds = [str(described.index(x)) for x in described]
        masked = {kind for kind, x in zip(self.kinds, agents, strict=True) if x.is_masked}
        self.spaces_of = {
            kind: agents[int(kind)]._replace(is_masked=kind in masked) for kind in self.kinds
        }
        self.observation_space: spaces.Space = {
            kind: {OBSERVATION: x.observation}
            | ({LEGAL: spaces.Box(0, 1, (x.action.size,), "uint8")} if x.is_masked else {})
            for kind, x in self.spaces_of.items()
        }
        width = max(math.prod(agent.action.shape) for agent in agents)
        self.action_space = spaces.Box(-np.inf, np.inf, (width,))
        self._blank = spaces.map_leaves(
            lambda _, x: np.clip(0, x.low, x.high).astype(x.stored_dtype), self.observation_space
        )

    @classmethod
    def if_needed(cls, agents: Sequence[AgentSpaces]) -> "Padding | None":
        return cls(agents) if any(x.to_json() != agents[0].to_json() for x in agents) else None

    def spaces_of_agent(self, agent: int) -> AgentSpaces:
        return self.spaces_of[self.kinds[agent]]

    def pad(self, agent: int, observation: Nest, mask: AnyArray) -> Nest:
        """An agent's observation and flat mask in the common space. No mask allows all."""
        kind = self.kinds[agent]
        of_kind, parts = self.spaces_of[kind], {OBSERVATION: observation}
        if of_kind.is_masked:
            parts[LEGAL] = np.ones(of_kind.action.size, bool) if mask is None else mask
        return self._blank | {kind: parts}

    def action_of(self, agent: int, padded: AnyArray) -> AnyArray:
        """An agent's action, still as floats."""
        shape = self.spaces_of_agent(agent).action.shape
        return padded[: math.prod(shape)].reshape(shape)
