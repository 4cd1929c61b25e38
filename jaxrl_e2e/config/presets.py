"""Presets: flagfiles of tuned settings that ship with the package."""

from importlib import resources
from pathlib import Path

from jaxrl_e2e.agents.registry import AGENTS
from jaxrl_e2e.config import flagfiles
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Values
from jaxrl_e2e.system.errors import unknown

AUTO, NONE = "auto", "none"


def _folder() -> Path:
    return Path(str(resources.files("jaxrl_e2e.experiments"))) / "presets"


def names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.flags"))


def load(name: str) -> Values:
    """A preset's checked values. Each file names the agent that it is for."""
    if name in (AUTO, NONE):
        return {}
    if name not in names():
        raise unknown("preset", name, [AUTO, *names(), NONE])
    arguments = flagfiles.read(_folder() / f"{name}.flags")
    options, rest = flagfiles.parse(arguments, settings.describe(Options))
    agent = AGENTS[options["agent"]]
    fields, rest = flagfiles.parse(rest, settings.describe(agent))
    assert not rest, f"the preset {name} has unknown flags: {rest}"
    return settings.read_all(Options, options) | settings.read_all(agent, fields)
