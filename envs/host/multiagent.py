"""Envs with several agents: PettingZoo's parallel API, and RLlib's style of dicts by agent."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from jaxrl_e2e.core import conversion, masks, spaces
from jaxrl_e2e.core.padding import AgentSpaces, Padding
from jaxrl_e2e.envs.host import simulators
from jaxrl_e2e.envs.host.buffers import Buffers, Layout
from jaxrl_e2e.envs.host.simulators import PythonEnv
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.system.errors import UsageError

ALL = "__all__"  # The key of a flag that ends the episode for every agent.
_COMMON = ("common", "__common__")  # Keys beside the agents', for what concerns them all.
ByAgent = Mapping[Any, Any]


def agents_of(env: PythonEnv, observation: object) -> tuple[Hashable, ...] | None:
    """The ids of all agents that can take part, given the first observation; None for one agent."""
    if not isinstance(observation, Mapping):
        return None
    keys = tuple(key for key in observation if key not in _COMMON)
    for name in ("possible_agents", "observation_spaces", "_agent_ids", "agents"):
        ids = getattr(env, name, None)
        enough = any if name == "possible_agents" else all
        if isinstance(ids, list | tuple | set | Mapping) and enough(key in ids for key in keys):
            return tuple(sorted(ids, key=str) if isinstance(ids, set) else ids)
    is_rllib = any(cls.__name__ == "MultiAgentEnv" for cls in type(env).__mro__)
    return keys if is_rllib else None


def layout_of(
    name: str,
    env: PythonEnv,
    agents: tuple[Hashable, ...],
    observations: ByAgent,
    infos: ByAgent,
    options: EnvOptions,
) -> Layout:
    """The layout of an env with these agents, from what its reset has returned."""
    each = [
        AgentSpaces(
            conversion.convert_observation(
                _space_of(env, agent, "observation"), options.drop_obs, options.max_items
            ),
            conversion.convert_action(_space_of(env, agent, "action")),
            options.mask_actions
            and masks.find(observations.get(agent), infos.get(agent)) is not None,
        )
        for agent in agents
    ]
    padding, state = Padding.if_needed(each), _state_of(env) if options.central_critic else None
    observed = padding.observation_space if padding else each[0].observation
    shows_state = state is not None and spaces.WORLD_KEY not in spaces.part_names(observed)
    if shows_state:
        declared = getattr(env, "state_space", None) or spaces.Box(
            -np.inf, np.inf, np.asarray(state).shape
        )
        observed = spaces.with_world_state(
            observed, conversion.convert(declared, max_items=options.max_items)
        )
    return Layout(
        name,
        observed,
        padding.action_space if padding else each[0].action,
        options.info_keys,
        masked=not padding and any(agent.is_masked for agent in each),
        ignores_mask=not options.mask_actions,
        agents=agents,
        action_repeat=options.action_repeat,
        padding=padding,
        shows_state=shows_state,
    )


def _space_of(env: PythonEnv, agent: Hashable, role: str) -> object:
    """An agent's "observation" or "action" space."""
    single = getattr(env, f"{role}_space", None)
    if callable(single):
        return single(agent)
    for source in (getattr(env, f"{role}_spaces", None), getattr(single, "spaces", single)):
        if isinstance(source, Mapping) and agent in source:
            return source[agent]
    return getattr(env, f"get_{role}_space")(agent) if single is None else single


def _state_of(env: PythonEnv) -> spaces.Nest:
    try:
        return env.state() if callable(getattr(env, "state", None)) else None
    except NotImplementedError:
        return None


class MultiAgent(simulators.Simulator):
    """One slot per agent. An agent that has left, or has yet to join or respawn, is terminated."""

    def __init__(self, env: PythonEnv, layout: Layout, buffers: Buffers, slots: slice):
        super().__init__(env, layout, buffers, slots)
        self._slots = {agent: slot for slot, agent in enumerate(layout.agents or (), slots.start)}
        self._live: list[Hashable] = []
        self._left: set[Hashable] = set()

    @property
    def progress(self) -> Any:
        return [[agent in self._live, agent in self._left] for agent in self._slots]

    @progress.setter
    def progress(self, progress: Any) -> None:
        flags = dict(zip(self._slots, progress, strict=True))
        self._live = [agent for agent, (is_live, _) in flags.items() if is_live]
        self._left = {agent for agent, (_, has_left) in flags.items() if has_left}
        self.is_over = not self._live

    def show(self, observations: ByAgent, infos: ByAgent) -> None:
        self._live, self._left = [], set()
        self._write(observations, {}, {}, {}, dict(infos.items()))

    def step(self) -> None:
        self._write(*simulators.step(self.env, {x: self._action_of(x) for x in self._live}))

    def _action_of(self, agent: Hashable) -> spaces.Nest:
        slot, padding = self._slots[agent], self.layout.padding
        if not padding:
            return self.action(slot)
        number = slot % len(self._slots)
        space = padding.spaces_of_agent(number).action
        return spaces.as_host_action(space, padding.action_of(number, self.action(slot)))

    def _observe(
        self, slot: int, observation: spaces.Nest, info: Any, done: bool, state: object
    ) -> None:
        if padding := self.layout.padding:
            number, mask = slot % len(self._slots), masks.find(observation, info)
            agent = padding.spaces_of_agent(number)
            if mask is not None and not agent.is_masked and not self.layout.ignores_mask:
                raise UsageError(simulators.MASK_NOT_IN_RESET)
            flat = masks.flat(agent.action, mask) if agent.is_masked and mask is not None else None
            observation, info = padding.pad(number, observation, flat), {}
        observation = observation if state is None else spaces.with_world_state(observation, state)
        self.observe(slot, observation, info, done)

    def _write(
        self,
        observations: ByAgent,
        rewards: ByAgent,
        terminations: ByAgent,
        truncations: ByAgent,
        infos: ByAgent,
    ) -> None:
        others = [key for key in observations if key not in self._slots and key not in _COMMON]
        if undeclared := [x for x in others if x in getattr(self.env, "agents", rewards)]:
            raise UsageError(f"The agent {undeclared[0]!r} is not among its possible_agents.")
        rows: dict[int, dict[str, Any]] = {}  # The arguments of `record`, by slot.
        live, state = [], self.env.state() if self.layout.shows_state else None
        for agent, slot in self._slots.items():
            acted, info = agent in self._live, infos.get(agent) or {}
            truncated = bool(truncations.get(agent) or truncations.get(ALL))
            # Some envs raise both "__all__" flags at a time limit; an agent's own flags decide.
            terminated = bool(terminations.get(agent) or (terminations.get(ALL) and not truncated))
            done = terminated or truncated
            # Some envs go on observing an agent that has left, so one that is back must be live.
            is_back = not done and agent in (getattr(self.env, "agents", None) or [agent])
            if not acted and not (agent in observations and (agent not in self._left or is_back)):
                late = rewards.get(agent, 0.0) if agent in self._left else 0.0  # A fault, unless 0.
                rows[slot] = dict(reward=late, terminated=True)
                continue
            if agent in observations:
                self._observe(slot, observations[agent], info, done, state)
            elif not done:
                raise UsageError(
                    f"The agent {agent!r} got no observation although it is not done. "
                    "Every live agent must act at every step. For turns, use PettingZoo's AEC API."
                )
            if done:
                self._left.add(agent)
            else:
                live.append(agent)
            flags = dict(terminated=terminated, truncated=truncated, first=not acted)
            rows[slot] = dict(flags, reward=rewards.get(agent, 0.0), info=info)
        self._live, self.is_over = live, not live
        for slot, row in rows.items():
            self.record(slot, **row)
