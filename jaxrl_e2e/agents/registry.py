"""Finding an agent by its name, or by a reference to the user's subclass."""

from collections.abc import Sequence

from jaxrl_e2e.agents.alphazero import AlphaZero
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.agents.dqn import DQN
from jaxrl_e2e.agents.impala import IMPALA
from jaxrl_e2e.agents.ppo import PPO
from jaxrl_e2e.agents.pqn import PQN
from jaxrl_e2e.agents.sac import SAC
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Values
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError, unknown

AGENTS: dict[str, type[Agent]] = {
    agent.name: agent for agent in (PPO, IMPALA, SAC, PQN, DQN, AlphaZero)
}
OTHER = "other"  # What a run stores as the base of an agent that extends none of those.


def find(agent: object) -> tuple[type[Agent], Values]:
    """The class behind a name, a reference, a class or an instance, and the values that it sets.

    Those are an instance's arguments and a subclass's own defaults, which outrank a preset.
    """
    found = agent
    if isinstance(agent, str):
        found = usercode.load(agent) if usercode.is_users(agent) else AGENTS.get(agent.lower())
        if found is None:
            raise unknown("agent", agent, AGENTS)
    cls = found if isinstance(found, type) else type(found)
    if not issubclass(cls, Agent):
        raise UsageError(
            f"The agent {agent} must be a subclass of rl.OnPolicyAgent, of rl.OffPolicyAgent, or "
            "of a built-in agent such as rl.PPO."
        )
    fields = settings.describe(cls)
    if found is cls and (missing := [name for name in fields if not fields[name].has_default]):
        raise UsageError(f"Give the field {cls.__name__}.{missing[0]} a default value.")
    inherited = settings.describe(AGENTS.get(base_of(cls), Agent))
    users = [c for c in cls.__mro__ if not c.__module__.startswith("jaxrl_e2e.")]
    overridden = [name for name in inherited if any(name in vars(c) for c in users)]
    values = {name: getattr(cls, name) for name in overridden}
    if isinstance(found, Agent):
        values |= {name: getattr(found, name) for name in found.given}
    return cls, values


def base_of(cls: type[Agent]) -> str:
    """The built-in agent that a class is or extends, whatever `name` it has given itself."""
    return next((name for name, base in AGENTS.items() if issubclass(cls, base)), OTHER)


def has_own_network(cls: type[Agent]) -> bool:
    """Whether its policy differs from that of any built-in agent."""
    base, methods = AGENTS.get(base_of(cls)), ("model", "build_network", "act", "noise")
    return base is None or any(getattr(cls, name) is not getattr(base, name) for name in methods)


def name_of(agent: object, cls: type[Agent]) -> str:
    """The name that a run stores for an agent that was given as `agent`."""
    if cls in AGENTS.values():
        return cls.name
    return usercode.name_of(agent if isinstance(agent, str) else cls)


def unknown_flag(name: str, cls: type[Agent], known: Sequence[str]) -> UsageError:
    """The error for a flag that this agent does not take."""
    names = {name, name.removeprefix("no")}
    users = [other.name for other in AGENTS.values() if settings.describe(other).keys() & names]
    if not users:
        return unknown("flag", name, known, "--")
    agent = name_of(cls, cls) if base_of(cls) == OTHER else base_of(cls)
    return UsageError(
        f"{cls.__name__} does not use --{name}; it belongs to --agent={' or '.join(users)}. "
        f"For this agent's flags, see: jaxrl-e2e train --agent={agent} --help"
    )
