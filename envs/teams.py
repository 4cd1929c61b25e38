"""Dividing an env's agents into teams, each of which has a policy of its own."""

import dataclasses
import fnmatch
import math
import os
import re
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core import padding, spaces
from jaxrl_e2e.core.types import Array, Env, EnvState, Observation, TimeStep
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.envs.wrappers import StandardEnv, standardize
from jaxrl_e2e.system.errors import UsageError, refuse_unknown

MOST_TEAMS = 32  # Each is compiled on its own.


def with_teams(env: Env, options: EnvOptions) -> StandardEnv:
    """The standard form of any env. If it has several teams, they are its `teams`."""
    names = env.agent_names or tuple(f"agent_{i}" for i in range(env.num_agents))
    if len(names) != env.num_agents:
        raise UsageError(f"The env has {env.num_agents} agents, but {len(names)} agent_names.")
    if env.num_agents == 1 and (options.teams or options.named_teams):
        raise UsageError(
            "This env has one team: a single agent, or a game in which one slot plays both sides. "
            "Leave out the flags for teams."
        )
    kinds = env.padding.kinds if env.padding else [""] * env.num_agents
    rosters = _by_pattern(names, kinds, options.teams) if options.teams else _by_kind(names, kinds)
    if len(rosters) == 1:
        if options.named_teams:
            raise UsageError(
                "This env has one team, so leave out the flags for teams. Several agents can be "
                """divided by their names, as in --teams='{"agent_0": "a", "*": "b"}'."""
            )
        whole = standardize(env, options)
        if options.agent_index and env.num_agents == 1 and not whole.has_turns:
            raise UsageError("--agent_index needs an env with several agents. Leave it out.")
        return whole
    if len(rosters) > MOST_TEAMS:
        raise UsageError(f"That makes {len(rosters)} teams; the limit is {MOST_TEAMS}.")
    refuse_unknown("team", options.named_teams, rosters)
    learning = [name for name in rosters if name not in options.frozen_teams]
    if not learning:
        raise UsageError("Every team is frozen, so nothing would learn.")
    if options.team in options.frozen_teams:
        raise UsageError(
            f"--team={options.team} is frozen. Rank by one that learns: {learning[0]}."
        )
    whole = standardize(env, dataclasses.replace(options, frame_stack=1, agent_index=False))
    whole.named_teams = {
        name: _TeamEnv(_Agents(whole, env.padding, agents, names), options)
        for name, agents in rosters.items()
    }
    whole.scored_team = options.team or learning[0]
    return whole


def _by_kind(names: Sequence[str], kinds: Sequence[str]) -> dict[str, list[int]]:
    """One team for each pair of spaces, named by what its agents' names have in common."""
    groups = [[i for i, x in enumerate(kinds) if x == kind] for kind in dict.fromkeys(kinds)]
    prefixes = [os.path.commonprefix([names[i] for i in group]) for group in groups]
    for chosen in ([x.rstrip("_-0123456789") for x in prefixes], prefixes):
        if len(set(chosen)) == len(groups) and all(map(_is_name, chosen)):
            return dict(zip(chosen, groups, strict=True))
    return {f"team_{number}": group for number, group in enumerate(groups)}


def _by_pattern(
    names: Sequence[str], kinds: Sequence[str], patterns: Mapping[str, object]
) -> dict[str, list[int]]:
    """Each agent goes by the first pattern that it matches."""
    if bad := [team for team in patterns.values() if not _is_name(team)]:
        raise UsageError(
            f"--teams maps patterns of agents to team names, of up to 64 letters, digits, _ and "
            f"-. {bad[0]!r:.80} is not one."
        )
    rosters: dict[str, list[int]] = {str(team): [] for team in patterns.values()}
    listed = f"The agents are {', '.join(names)}."
    for agent, name in enumerate(names):
        matches = (x for x in patterns if x == name or fnmatch.fnmatchcase(name, x))
        if (pattern := next(matches, None)) is None:
            raise UsageError(f"No pattern in --teams matches the agent {name}. {listed}")
        rosters[str(patterns[pattern])].append(agent)
    for team, agents in rosters.items():
        if not agents:
            raise UsageError(f"No agent matches the team {team} in --teams. {listed}")
        if others := [i for i in agents if kinds[i] != kinds[agents[0]]]:
            raise UsageError(
                f"A team shares one policy, but in {team}, {names[agents[0]]} and "
                f"{names[others[0]]} have different spaces. Put them in different teams."
            )
    return rosters


def _is_name(name: object) -> bool:
    """It becomes part of the names of files, arrays and columns."""
    return isinstance(name, str) and re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) is not None


class _Agents(Env):
    """Some agents of an env. Stepping it by itself, which gives the others zeros, finds shapes."""

    def __init__(
        self,
        whole: StandardEnv,
        padded: padding.Padding | None,
        agents: list[int],
        names: Sequence[str],
    ):
        self.whole, self._agents = whole, np.array(agents)
        self.num_agents, self.agent_names = len(agents), tuple(names[i] for i in agents)
        self.observation_space, self.action_space = whole.observation_space, whole.action_space
        self.info_keys, self.time_limit, self._kind = whole.info_keys, whole.time_limit, None
        if padded:
            self._kind = padded.kinds[agents[0]]
            self.observation_space = self._unpadded(whole.observation_space)
            self.action_space = padded.spaces_of[self._kind].action

    def _unpadded(self, observation: Observation) -> Observation:
        own = observation[self._kind][padding.OBSERVATION]
        world = observation.get(spaces.WORLD_KEY)
        return own if world is None else spaces.with_world_state(own, world)

    def take(self, timestep: TimeStep) -> TimeStep:
        def rows(x: Array) -> Array:
            by_env = x.reshape(len(x) // self.whole.num_agents, self.whole.num_agents, *x.shape[1:])
            return by_env[:, self._agents].reshape(len(by_env) * self.num_agents, *x.shape[1:])

        timestep = jax.tree.map(rows, timestep)
        if self._kind is None:
            return timestep
        mask = timestep.observation[self._kind].get(padding.LEGAL)
        return timestep._replace(observation=self._unpadded(timestep.observation), action_mask=mask)

    def place(self, action: Array) -> Array:
        space, envs = self.whole.action_space, len(action) // self.num_agents
        dtype = jnp.int32 if isinstance(space, spaces.Discrete) else jnp.float32
        own = action.reshape(envs, self.num_agents, -1).astype(dtype)
        every = jnp.zeros((envs, self.whole.num_agents, math.prod(space.shape)), dtype)
        return every.at[:, self._agents, : own.shape[2]].set(own).reshape(-1, *space.shape)

    def reset(self, keys: Array) -> tuple[EnvState, TimeStep]:
        state, timestep = self.whole.reset(keys)
        return state, self.take(timestep)

    def send(self, state: EnvState, action: Array, keys: Array) -> EnvState:
        return self.whole.send(state, self.place(action), keys)

    def recv(self, state: EnvState) -> tuple[EnvState, TimeStep]:
        state, timestep = self.whole.recv(state)
        return state, self.take(timestep)


class _TeamEnv(StandardEnv):
    """A team as an env, with its own stack of frames and its own numbering of agents."""

    inner: _Agents

    def __init__(self, inner: _Agents, options: EnvOptions):
        wrappers = EnvOptions(
            frame_stack=options.frame_stack,
            agent_index=options.agent_index,
            mask_actions=options.mask_actions,
            agent_info=options.agent_info,
        )
        super().__init__(inner, wrappers)
        self.agent_names, self.is_hosted = inner.agent_names, inner.whole.is_hosted
        self.host, self.member_params = inner.whole.host, inner.whole.member_params
        self.staggers_starts = inner.whole.staggers_starts

    def take(self, timestep: TimeStep) -> TimeStep:
        return self._conform(None, self.inner.take(timestep))[1]

    def place(self, action: Array) -> Array:
        return self.inner.place(action)
