"""The settings that come with trained weights, because they decide what those compute."""

from collections.abc import Collection, Mapping

from jaxrl_e2e.agents import registry as agents
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Values

_WRAPPERS = ("action_repeat", "frame_stack", "drop_obs", "agent_index", "central_critic", "teams")


def names(cls: type[Agent]) -> list[str]:
    """Their names, for this agent."""
    built_in = settings.describe(agents.AGENTS.get(agents.base_of(cls), Agent))
    fields = [
        name
        for name, field in settings.describe(cls).items()
        if field.group in ("Network", "Normalisers")
        or name == "initial_temperature"  # SAC's weight is the logarithm of a factor on it.
        or (name not in built_in and agents.has_own_network(cls))
    ]
    return [*_WRAPPERS, *(name for name in fields if name != "precision")]


def select(flags: Mapping[str, object], cls: type[Agent], given: Collection[str]) -> Values:
    """Those among another run's flags, checked, but for the ones that the user has given."""
    kept = {name: flags[name] for name in names(cls) if name in flags and name not in given}
    return settings.read_all(Options, kept) | settings.read_all(cls, kept)
