"""One team of a stored run, in the form of a run without teams."""

import re

from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.storage.array_names import Arrays
from jaxrl_e2e.system.errors import UsageError, refuse_unknown


def names_of(config: Json) -> list[str]:
    """Empty if the run has only one."""
    return list(config.get("team_spaces", ()))


def choose(config: Json, team: str | None) -> str | None:
    """The team that was asked for, which a run needs if and only if it has several."""
    names = names_of(config)
    if names and team is None:
        raise UsageError(
            f"The run has a policy for each of the teams {', '.join(names)}. Choose one with "
            f"--team={names[0]}, or in Python team='{names[0]}'."
        )
    if team is not None and not names:
        raise UsageError("The run has one policy for all agents, so leave out the team.")
    refuse_unknown("team", filter(None, [team]), names)
    return team


def config_of(config: Json, team: str | None) -> Json:
    return (
        config if team is None else config | {"team": team, "spaces": config["team_spaces"][team]}
    )


def array_name(name: str, team: str | None) -> str:
    """The stored name of a team's array, from its name in a run without teams."""
    return name if team is None else name.replace("learner.", f"learner.{team}.", 1)


def arrays_of(arrays: Arrays, team: str | None) -> Arrays:
    """`learner.TEAM.…` becomes `learner.…`, and the other teams' arrays are left out."""
    if team is None:
        return arrays
    prefix = f"learner.{team}."
    kept = (name for name in arrays if name.startswith(prefix) or not name.startswith("learner."))
    return {re.sub(f"^{re.escape(prefix)}", "learner.", name): arrays[name] for name in kept}
