"""A run's resolved settings, and what follows from them."""

import dataclasses
import functools
import importlib.metadata
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import jaxrl_e2e
from jaxrl_e2e.agents import registry
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.agents.on_policy import OnPolicyAgent
from jaxrl_e2e.agents.ppo import PPO
from jaxrl_e2e.config import inheritance
from jaxrl_e2e.config.auto import Choice
from jaxrl_e2e.config.demonstrations import Logs
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.config.sources import SourceFiles, digest, edited
from jaxrl_e2e.config.stored import FORMAT, StoredRun
from jaxrl_e2e.core import conversion, schedules, settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.core.types import ENV_PREFIX
from jaxrl_e2e.envs.registry import SUITES
from jaxrl_e2e.envs.wrappers import StandardEnv
from jaxrl_e2e.networks import selection
from jaxrl_e2e.program.initial import MemberSettings
from jaxrl_e2e.system.errors import UsageError, refuse_unknown

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "distrax", "gymnax", "orbax-checkpoint", "numpy")


@dataclasses.dataclass(frozen=True)
class Config:
    """All that decides a run.

    Attributes:
        options: Its flags that are not the agent's.
        agent: A field that is swept holds a tuple.
        env: Open, but not yet started.
        flags: Every flag's value, as JSON.
        from_preset: The flags whose values the preset set.
        stored: The run that is being resumed, or None.
        sources: Hashes of the user's code and objects.
        source_files: For each of those, the hashes of the user's files that it is made of.
        original_note: What to say if the env's name has chosen a reimplementation.
        choices: The settings of the preset, with the reasons for them.
        evolution: For a population, its settings, as JSON.
        initial_hyper: For a population, each member's first value of the floats that have a range.
        given_weights: The sources of its first weights that have been read, by name.
        given_logs: Its demonstrations, if they were passed from Python.
        inherited: The values that come from the source of its first weights.
        extension: The timeline of its schedules, once `--total_steps` has been raised.
    """

    options: Options
    agent: Agent
    env: StandardEnv
    flags: Json
    from_preset: Sequence[str]
    stored: StoredRun | None
    sources: Mapping[str, str]
    source_files: SourceFiles
    original_note: str
    choices: Sequence[Choice] = ()
    evolution: Json | None = None
    initial_hyper: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    given_weights: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    given_logs: Logs | None = None
    inherited: Json = dataclasses.field(default_factory=dict)
    extension: schedules.Timeline | None = None

    def for_team(self, name: str) -> "Config":
        """The run as if that team were its whole env.

        All teams have the scored team's settings, but for those in `--team_settings`. Only a
        minibatch grows with a team's size.
        """
        env, agent = self.env.teams[name], self.agent
        try:
            floats = self.own_floats(name)
            if name != self.env.scored_team:
                if isinstance(agent, OnPolicyAgent):
                    agent = agent.replace(minibatch_size=None)
                agent = agent.resolve(env)
                if "critic_obs" not in agent.given and not self.stored:
                    _check_privileged(agent, env)
            if floats:
                agent.with_floats(floats).resolve(env)
        except UsageError as error:
            raise UsageError(f"For the team {name}: {error}") from error
        flags = self.flags | floats | {"team": name or None}
        return dataclasses.replace(self, env=env, agent=agent, flags=flags)

    def own_floats(self, team: str) -> dict[str, float]:
        """A team's entry in `--team_settings`, checked."""
        given, common = (self.options.team_settings or {}).get(team, {}), hyper_of(self.agent)
        if not isinstance(given, dict):
            raise UsageError("""--team_settings takes a dict for each, as {"gamma": 0.9}.""")
        described = settings.describe(type(self.agent))
        refuse_unknown("setting", given, described)
        for name, x in given.items():
            if name not in common:
                fix = (
                    "Set it for the run, and a team can then differ."
                    if described[name].sweepable
                    else ""
                )
                raise UsageError(
                    f"Teams can differ only in the float settings that the run has, and --{name} "
                    f"is not one. {fix}".rstrip()
                )
            if name in inheritance.names(type(self.agent)):
                raise UsageError(
                    f"--{name} decides what weights compute, so all teams must have the same."
                )
            if isinstance(x, bool) or not isinstance(x, int | float):
                raise UsageError(f"--team_settings takes one number for {name}, not {x!r:.40}.")
            described[name].read(x)
        return {name: float(x) for name, x in given.items()}

    @property
    def has_cost_limit(self) -> bool:
        return isinstance(self.agent, PPO) and self.agent.cost_limit is not None

    @property
    def rates_by_matches(self) -> bool:
        """Whether its members are ranked by their rating."""
        return self.env.has_turns and self.options.eval_every != 0

    @property
    def command(self) -> str:
        return "evolve" if self.evolution else "train"

    @property
    def batch_size(self) -> int:
        """Env steps of one member in one update."""
        assert self.agent.batch_size is not None
        return self.agent.batch_size

    @property
    def num_updates(self) -> int:
        return -(-self.options.total_steps // self.batch_size)

    @property
    def timeline(self) -> schedules.Timeline:
        return self.timeline_for(self.options.total_steps)

    def timeline_for(self, total_steps: int) -> schedules.Timeline:
        """That of the schedules, for a run of this length unless it has been extended."""
        end = -(-(self.agent.schedule_steps or total_steps or 1) // self.batch_size)
        return self.extension or schedules.Timeline(end, end)

    def next_multiple(self, update: int, steps: int) -> int:
        """The first later update that reaches a multiple of these steps, or else the last."""
        step = (update * self.batch_size // steps + 1) * steps
        return min(-(-step // self.batch_size), self.num_updates)

    @property
    def hyper(self) -> dict[str, tuple[schedules.Float, ...]]:
        """The values of the agent's traced fields and the env's. More than one makes a sweep."""
        return hyper_of(self.agent) | {ENV_PREFIX + n: x for n, x in self.env.member_params.items()}

    @property
    def num_members(self) -> int:
        return math.prod(map(len, self.hyper.values())) * self.options.num_seeds

    def members(self) -> list[Json]:
        """Each member's number, seed and floats: every combination, with seeds varying fastest."""
        floats, first = self.hyper, self.options.seed
        product = itertools.product(*floats.values(), range(first, first + self.options.num_seeds))
        members = []
        for number, (*values, seed) in enumerate(product):
            hyper = dict(zip(floats, values, strict=True))
            hyper |= {name: by_member[number] for name, by_member in self.initial_hyper.items()}
            members.append({"member": number, "seed": seed, "hyper": hyper})
        return members

    @functools.cached_property
    def member_settings(self) -> MemberSettings:
        """`members`, as the program's arrays."""
        members = self.members()
        return MemberSettings(
            number=np.arange(len(members), dtype=np.int32),
            seed=np.array([member["seed"] for member in members], np.int32),
            hyper=schedules.to_arrays({n: [m["hyper"][n] for m in members] for n in self.hyper}),
        )

    @functools.cached_property
    def as_json(self) -> Json:
        """The contents of config.json, but for the hardware that the run gets."""
        env, cls = self.env, type(self.agent)
        packages = [*_PACKAGES, *{self.flags["env"].partition("/")[0]} & SUITES.keys()]
        metadata = {
            "format": FORMAT,
            "versions": {"jaxrl-e2e": jaxrl_e2e.__version__}
            | {name: importlib.metadata.version(name) for name in packages},
            "spaces": self._spaces_of(env.scored),
            "sources": dict(self.sources),
            "source_files": self.source_files,
            "base_agent": registry.base_of(cls),
            "own_network": registry.has_own_network(cls),
        }
        if earlier := self._earlier_sources():
            metadata["earlier_sources"] = earlier
        if self.stored and self.stored.descent:
            metadata["descent"] = self.stored.descent
        if self.extension:
            metadata["extended_timeline"] = self.extension._asdict()
        if env.member_params:
            metadata["swept_params"] = list(env.member_params)
        if env.named_teams:
            metadata["team_spaces"] = {name: self._spaces_of(x) for name, x in env.teams.items()}
        if self.evolution:
            metadata |= {"command": self.command, "evolution": self.evolution}
        return metadata | self.flags

    @functools.cached_property
    def as_stored(self) -> StoredRun:
        """The run as it would be read back, but with no folder."""
        return StoredRun.of(self.as_json)

    def _earlier_sources(self) -> list[str]:
        """A digest of each version of the user's code that the run has since left behind."""
        if self.stored is None:
            return []
        before = self.stored.source_files
        is_edited = bool(edited(before, self.source_files))
        return [*self.stored.earlier_sources, *[digest(before)] * is_edited]

    def _spaces_of(self, env: Any) -> Json:
        stored = {
            "observation": conversion.to_json(env.observation_space),
            "action": conversion.to_json(env.action_space),
            "num_agents": env.num_agents,
            "masked": env.is_masked,
        }
        stored |= (
            {"frame": conversion.to_json(env.frame_space)} if self.options.frame_stack > 1 else {}
        )
        return stored | ({"turns": True} if env.has_turns else {})


def hyper_of(agent: Agent) -> dict[str, tuple[schedules.Float, ...]]:
    described = settings.describe(type(agent))
    values = {name: getattr(agent, name) for name in described if described[name].sweepable}
    return {name: settings.swept(x) for name, x in values.items() if x is not None}


def _check_privileged(agent: Agent, env: StandardEnv) -> None:
    """All teams hide the same parts from their actors."""
    own = selection.choose_critic_obs(None, env.observation_space)
    if shown := [key for key in own if key not in (agent.critic_obs or ())]:
        raise UsageError(
            f"Only this team's observation has {shown[0]}, so its actor would see that. Give every "
            "agent that part, or allow it with --critic_obs=."
        )
