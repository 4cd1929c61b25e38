"""Shipped flagfiles, and the choice among them."""

from importlib import resources
from pathlib import Path
from typing import Any

from jaxrl_e2e import settings, spaces
from jaxrl_e2e.agents import catalog
from jaxrl_e2e.errors import unknown
from jaxrl_e2e.networks import torsos
from jaxrl_e2e.run import flagfiles
from jaxrl_e2e.run.options import Options
from jaxrl_e2e.types import Env

NONE = "none"


def _folder() -> Path:
    return Path(str(resources.files("jaxrl_e2e.experiments"))) / "presets"


def names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.flags"))


def load(name: str) -> dict[str, Any]:
    """A preset's checked values. Each names the agent that it is for."""
    if name == NONE:
        return {}
    if name not in names():
        raise unknown("preset", name, [*names(), NONE])
    arguments = flagfiles.read(_folder() / f"{name}.flags")
    own, rest = flagfiles.parse(arguments, settings.describe(Options))
    agent = catalog.AGENTS[own["agent"]]
    agents, rest = flagfiles.parse(rest, settings.describe(agent))
    assert not rest, f"the preset {name} has unknown flags: {rest}"
    return settings.read_all(Options, own) | settings.read_all(agent, agents)


def family_of(env: Env) -> str:
    """The family of an env whose name does not tell."""
    network = torsos.fitting_network(env.observation_space)
    if network != "mlp":
        return "pixels" if network == "nature" else "grid"
    return "continuous" if isinstance(env.action_space, spaces.Box) else "classic"


def default(agent: str, family: str) -> str:
    nearest = {"mujoco": "continuous", "atari": "pixels", "minatar": "grid", "pixels": "grid"}
    while family != "classic" and f"{agent}_{family}" not in names():
        family = nearest.get(family, "classic")
    return f"{agent}_{family}"
