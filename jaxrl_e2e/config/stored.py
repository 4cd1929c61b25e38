"""A run as its config.json describes it, in today's form."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from jaxrl_e2e.config import trust
from jaxrl_e2e.config.options import PER_INVOCATION, Options
from jaxrl_e2e.config.sources import SourceFiles
from jaxrl_e2e.core import conversion, settings, spaces
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.core.types import SOLE_TEAM
from jaxrl_e2e.system.errors import UsageError, refuse_unknown

FORMAT = 1  # Of the run directory.
# The keys of config.json that are fields of `StoredRun` as they stand, and all that are not flags.
_FACTS = {"base_agent", "own_network", "stores_policy", "versions", "hardware", "swept_params"}
_FACTS |= {"sources", "source_files", "earlier_sources", "evolution", "descent"}
_FACTS |= {"extended_timeline"}
METADATA = _FACTS | {"format", "revision", "command", "spaces", "team_spaces", trust.SIGNATURE}


class TeamSpaces(NamedTuple):
    """What one team's policy sees and does.

    Attributes:
        observation: What its network gets, with any stack of frames.
        frame: One observation of the env.
        action: Of one agent.
        is_masked: Whether it was trained with action masks.
        has_turns: Whether it plays both sides of a game of turns.
        as_json: All that, as config.json holds it.
    """

    observation: spaces.Space
    frame: spaces.Space
    action: spaces.ActionSpace
    is_masked: bool
    has_turns: bool
    as_json: Json

    @classmethod
    def of(cls, stored: Json) -> Self:
        return cls(
            observation=conversion.from_json(stored["observation"]),
            frame=conversion.from_json(stored["frame" if "frame" in stored else "observation"]),
            action=conversion.convert_action(conversion.from_json(stored["action"])),
            is_masked=stored["masked"],
            has_turns="turns" in stored,
            as_json=stored,
        )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class StoredRun:
    """A training run or a population. `storage.runs.open_run` reads one.

    Attributes:
        folder: Its run directory.
        is_own: Whether this user trained it, so that what it names is trusted by default.
        record: All of config.json, for showing or copying it.
        flags: Every flag's value, as JSON.
        teams: Each policy's spaces, by the name of its team. A run with one has `SOLE_TEAM`.
        base_agent: The name of the built-in agent that its agent is or extends, or "other".
        own_network: Whether its agent's policy differs from that of any built-in agent.
        versions: Of this package and those that decide its results, by name.
        sources: Hashes of the user's code and objects, by flag.
        source_files: For each of those, the hashes of the user's files that it is made of.
        earlier_sources: A digest of each version of that code which the run has left behind.
        stores_policy: Whether a policy on the user's own network has a file in the folder.
        hardware: The kind and number of devices that it last had.
        swept_params: The names of the env parameters that differ between its members.
        extended_timeline: The fields of its `Timeline`, once `--total_steps` has been raised.
        evolution: For a population, its settings.
        descent: For a job from `breed`, its generation and its parents.
    """

    folder: Path
    is_own: bool
    record: Json
    flags: Json
    teams: Mapping[str, TeamSpaces]
    base_agent: str
    own_network: bool
    versions: Mapping[str, str]
    sources: Mapping[str, str]
    source_files: SourceFiles
    earlier_sources: Sequence[str] = ()
    stores_policy: bool = True
    hardware: Json = dataclasses.field(default_factory=dict)
    swept_params: Sequence[str] = ()
    extended_timeline: Json | None = None
    evolution: Json | None = None
    descent: Json | None = None

    @classmethod
    def of(cls, record: Json, folder: Path = Path(), is_own: bool = True) -> Self:
        """From the contents of a config.json of today."""
        by_team = record.get("team_spaces") or {SOLE_TEAM: record["spaces"]}
        return cls(
            folder=folder,
            is_own=is_own,
            record=record,
            flags={name: x for name, x in record.items() if name not in METADATA},
            teams={name: TeamSpaces.of(x) for name, x in by_team.items()},
            **{name: record[name] for name in record.keys() & _FACTS},
        )

    @functools.cached_property
    def options(self) -> Options:
        """Its flags that are not the agent's, checked. Those of one invocation have defaults."""
        kept = {name: x for name, x in self.flags.items() if name not in PER_INVOCATION}
        return settings.make(Options, kept)

    @property
    def has_cost_limit(self) -> bool:
        return self.base_agent == "ppo" and self.flags.get("cost_limit") is not None

    @property
    def scored_team(self) -> str:
        """The name of the team whose returns are the run's."""
        return self.flags["team"] or SOLE_TEAM

    def choose_team(self, team: str | None) -> str:
        """The team that the user has asked for, which only a run with several needs."""
        if SOLE_TEAM in self.teams and team:
            raise UsageError("The run has one policy for all agents, so leave out the team.")
        if SOLE_TEAM not in self.teams and not team:
            first = next(iter(self.teams))
            raise UsageError(
                f"The run has a policy for each of the teams {', '.join(self.teams)}. Choose one "
                f"with --team={first}, or in Python team='{first}'."
            )
        refuse_unknown("team", [team or SOLE_TEAM], self.teams)
        return team or SOLE_TEAM

    def require_trust(
        self, flags: Json, trust_code: bool | None, given: Collection[str] = ()
    ) -> None:
        """Announce or refuse what some of its flags name, but for those that are `given` too."""
        trust.require(flags, given, self.folder, trust_code, self.is_own)
