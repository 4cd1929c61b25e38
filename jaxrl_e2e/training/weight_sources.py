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
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.storage import directory, npz_notes, teams, weights
from jaxrl_e2e.storage.bucket.objects import Objects
from jaxrl_e2e.system import locations, usercode
from jaxrl_e2e.system.errors import UsageError


class Source(NamedTuple):
    """One member.

    Attributes:
        arrays: Its weights and normalisers. With teams, those of all, each under its name.
        notes: As `npz_notes.of_weights` gives them.
        is_trusted: Whether the code that they name may be imported without `--trust_code`.
        config: That of its run, if it has teams.
    """

    arrays: weights.Weights
    notes: Json
    is_trusted: bool | None = None
    config: Json = {}

    def of_team(self, name: str, team: str | None) -> "Source":
        """Only this team, if the source, which is called `name`, has several."""
        if not (names := teams.names_of(self.config)):
            return self
        if team not in names:
            raise UsageError(
                f"--init_from={name} has the teams {', '.join(names)}. Choose one with "
                "`jaxrl-e2e export --team=NAME --out=FILE.npz`, and give that file."
            )
        divisors = weights.input_divisors(teams.config_of(self.config, team))
        return Source(teams.arrays_of(self.arrays, team), self.notes | {"divisors": divisors})


def is_npz(name: str) -> bool:
    return name.lower().endswith(".npz") and not Path(name).is_dir()


def read(name: str) -> Source:
    """From DIR, DIR@MEMBER or FILE.npz."""
    if name.startswith(usercode.IN_MEMORY):
        raise UsageError("The run was to start from a Policy. Give that again, as init_from=.")
    if is_npz(name):
        try:
            is_remote = locations.is_in_bucket(name)
            file = io.BytesIO(Objects(name).read("")) if is_remote else name
            return Source(*weights.read_npz(file))
        except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(f"--init_from={name} cannot be read: {error}.") from error
    folder, member = weights.split_member(name)
    config = directory.read_config(run_dir := directory.absolute(folder))
    arrays = weights.of_run(run_dir, "last", teams=teams.names_of(config))
    number = weights.check_member(arrays, member)
    return Source(
        arrays={n: x[number] for n, x in arrays.items() if n.startswith("learner.")},
        notes=npz_notes.of_weights(config, arrays, number),
        is_trusted=directory.trusts(run_dir, config, None),
        config=config if teams.names_of(config) else {},
    )


def read_request(request: resolve.Request, stored: Json | None = None) -> resolve.Given:
    """`resolve.read`, where a new run inherits what decides what its first weights compute."""
    options = settings.make(Options, request.values)
    frozen = resolve.frozen_sources(options.frozen_teams or {}).values()
    names = [*map(locations.absolute, options.init_from), *frozen]
    if stored or not names:
        return resolve.read(request, stored)

    def read_all() -> list[tuple[str, Json, bool | None]]:
        found = []
        for name in names:  # A frozen team's fault is reported later, with the team's name.
            with contextlib.suppress(*[UsageError] * (name in frozen)):
                source = request.weights.get(name) or read(name)
                found.append((name, _inheritable(source), source.is_trusted))
        return found

    (first, flags, is_trusted), *others = cluster.by_leader(read_all) or [("", {}, None)]
    is_trusted = is_trusted if options.trust_code is None else options.trust_code
    is_chosen = request.values.get("agent") or presets.load(options.preset or presets.NONE)
    trust.require({} if is_chosen else {"agent": flags.get("agent")}, (), first, is_trusted)
    given = resolve.read(request._replace(inherited=flags))
    trust.require({"network": given.inherited.get("network")}, (), first, is_trusted)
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
    if not source.config:
        flags.pop("teams", None)
    return {
        name: x
        for name, x in flags.items()
        if not str(x).startswith(usercode.IN_MEMORY) and (x is not None or name != "agent")
    }
