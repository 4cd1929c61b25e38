"""Where a run's first weights come from: another run, an .npz file or a `Policy`."""

import contextlib
import io
import zipfile
from pathlib import Path
from typing import NamedTuple

from jaxrl_e2e.agents import registry as agents
from jaxrl_e2e.backend import cluster
from jaxrl_e2e.config import inheritance, presets, resolve, trust
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.config.stored import StoredRun
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.storage import runs, weights
from jaxrl_e2e.storage.bucket.objects import Objects
from jaxrl_e2e.system import locations, usercode
from jaxrl_e2e.system.errors import UsageError


class Source(NamedTuple):
    """One member's weights.

    Attributes:
        arrays: Its weights and normalisers. With teams, those of all, each under its name.
        notes: As `weights.notes_of` gives them.
        is_own: Whether the code that they name may be imported without `--trust_code`.
    """

    arrays: weights.Weights
    notes: Json
    is_own: bool = False

    @property
    def teams(self) -> dict[str, list[float]]:
        """If it has several: for each, by name, the `divisors` of its notes."""
        teams = self.notes.get("teams")
        return teams if isinstance(teams, dict) else {}

    def of_team(self, name: str, team: str) -> "Source":
        """Only this team, if the source, which is called `name`, has several."""
        if not self.teams:
            return self
        if team not in self.teams:
            raise UsageError(
                f"--init_from={name} has the teams {', '.join(self.teams)}. Choose one with "
                "`jaxrl-e2e export --team=NAME --out=FILE.npz`, and give that file."
            )
        return Source(
            weights.of_team(self.arrays, team), self.notes | {"divisors": self.teams[team]}
        )


def read(name: str) -> Source:
    """From DIR, DIR@MEMBER or FILE.npz."""
    if name.startswith(usercode.IN_MEMORY):
        raise UsageError("The run was to start from a Policy. Give that again, as init_from=.")
    if name.lower().endswith(".npz") and not Path(name).is_dir():
        try:
            is_remote = locations.is_in_bucket(name)
            file = io.BytesIO(Objects(name).read("")) if is_remote else name
            return Source(*weights.read_npz(file))
        except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(f"--init_from={name} cannot be read: {error}.") from error
    folder, member = weights.split_member(name)
    run = runs.open_run(folder)
    arrays = weights.of_run(run.folder, "last", run.teams)
    notes = weights.notes_of(run, None, arrays, weights.check_member(arrays, member))
    return Source(weights.of_member(arrays, member), notes, run.is_own)


def read_request(request: resolve.Request, stored: StoredRun | None = None) -> resolve.Given:
    """`resolve.read`, where a new run inherits what decides what its first weights compute."""
    options = settings.make(Options, request.values)
    frozen = resolve.frozen_sources(options.frozen_teams or {}).values()
    names = [*map(locations.absolute, options.init_from), *frozen]
    if stored or not names:
        return resolve.read(request, stored)

    sources = dict(request.weights)  # Only process 0 reads the others, and later uses them.

    def read_all() -> list[tuple[str, Json, bool]]:
        for name in names:  # A frozen team's fault is reported later, with the team's name.
            with contextlib.suppress(*[UsageError] * (name in frozen)):
                sources[name] = sources.get(name) or read(name)
        return [(n, _inheritable(sources[n]), sources[n].is_own) for n in names if n in sources]

    (first, flags, is_own), *others = cluster.by_leader(read_all) or [("", {}, False)]
    if not (request.values.get("agent") or presets.load(options.preset or presets.AUTO)):
        trust.require({"agent": flags.get("agent")}, (), first, options.trust_code, is_own)
    given = resolve.read(request._replace(inherited=flags, weights=sources))
    trust.require(
        {"network": given.inherited.get("network")}, (), first, options.trust_code, is_own
    )
    for name, other, _ in others:
        theirs = inheritance.select(other, given.agent_class, ())
        for flag in (flag for flag, x in given.inherited.items() if theirs.get(flag, x) != x):
            raise UsageError(
                f"{first} was trained with --{flag}={settings.text_of(flags[flag])}, and {name} "
                f"with {settings.text_of(other[flag])}. One run cannot be true to both, so leave "
                "one out."
            )
    return given


def _inheritable(source: Source) -> Json:
    """Its flags, with the agent that acts as it did, and without what only Python could give."""
    flags = dict(source.notes["flags"])
    agent = source.notes.get("acts_as", flags.get("agent"))
    is_known = "acts_as" in source.notes or agent in agents.AGENTS
    flags["agent"] = agent if is_known and agent != "impala" else None  # That has PPO's network.
    if not source.teams:
        flags.pop("teams", None)
    return {
        name: x
        for name, x in flags.items()
        if not str(x).startswith(usercode.IN_MEMORY) and (x is not None or name != "agent")
    }
