"""From the keywords of a Python call to what a command would have been given."""

import os
from collections.abc import Mapping

from jaxrl_e2e.agents import registry as agents
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.config.resolve import Request
from jaxrl_e2e.core import ranges, settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.evaluation.policy import Policy
from jaxrl_e2e.storage import weights
from jaxrl_e2e.system import usercode
from jaxrl_e2e.training.demonstrations import reading
from jaxrl_e2e.training.weight_sources import Source


def of(**flags: object) -> Request:
    """A `Run` in `init_from` becomes its path, and a `Policy` a name with a hash of its weights.

    So do arrays in `demonstrations`.
    """
    values = {name: x for name, x in flags.items() if x is not None}
    given, named = values.get("init_from"), {}

    def source(x: object) -> object:
        if not isinstance(x, Policy):
            return os.fspath(x) if isinstance(x, os.PathLike) else x
        run = x._current()
        arrays = weights.of_member(run.arrays, x._member)
        name = f"{usercode.IN_MEMORY}Policy {weights.digest(arrays)}"
        notes = weights.notes_of(run.stored, run.team, run.arrays, x._member)
        is_own = run.stored.is_own if run.code.trust is None else run.code.trust
        named[name] = Source(arrays, notes, is_own=is_own)
        return name

    if given is not None and not isinstance(given, str):
        values["init_from"] = tuple(
            map(source, given if isinstance(given, list | tuple) else [given])
        )
    logs = None
    if isinstance(arrays := values.get("demonstrations"), Mapping):
        logs = reading.of_mapping(arrays)
        values["demonstrations"] = f"{usercode.IN_MEMORY}arrays {reading.digest(logs)}"
    return Request(values, weights=named, logs=logs)


def with_ranges(command: type, flags: Mapping[str, object]) -> tuple[Request, Json, dict[str, str]]:
    """The request of a run, the flags of a `command` such as `Search`, and the texts of ranges."""
    flags = dict(flags)
    if isinstance(agent := flags.get("agent"), Agent):  # Its arguments may be ranges too.
        flags = {name: getattr(agent, name) for name in agent.given} | flags
        flags["agent"] = type(agent)
    if flags.get("agent") in agents.AGENTS.values():
        flags["agent"] = getattr(flags["agent"], "name", None)
    texts, _ = ranges.split([f"--{name}={x}" for name, x in flags.items() if isinstance(x, str)])
    command_flags = {name: flags[name] for name in settings.describe(command) if name in flags}
    request = of(**{name: x for name, x in flags.items() if name not in {*texts, *command_flags}})
    return request._replace(other_flags=list(settings.describe(command))), command_flags, texts
