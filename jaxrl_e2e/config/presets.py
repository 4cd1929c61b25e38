"""Presets: flagfiles of tuned settings that ship with the package."""

import math
from importlib import resources
from pathlib import Path

from jaxrl_e2e.agents.registry import AGENTS
from jaxrl_e2e.config import flagfiles
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.core import settings, spaces
from jaxrl_e2e.core.settings import Values
from jaxrl_e2e.core.types import Env
from jaxrl_e2e.networks import torsos
from jaxrl_e2e.system.errors import unknown

NONE = "none"
# For default presets that would leave most of a GPU or TPU idle: a larger one, and whether its envs
# run on the host.
_LARGER = {
    "ppo_classic": ("ppo_accelerator", False),
    "ppo_minatar": ("ppo_minatar_accelerator", False),
    "ppo_minatar_breakout": ("ppo_minatar_accelerator", False),
    "ppo_playground": ("ppo_playground_accelerator", False),
    "ppo_robot": ("ppo_robot_accelerator", False),
    "ppo_brax": ("ppo_playground_accelerator", False),
    "ppo_atari": ("ppo_atari_accelerator", True),
}
_SHAPE_FLAGS = {"num_envs", "rollout_length", "batch_size", "num_minibatches", "minibatch_size"}


def _folder() -> Path:
    return Path(str(resources.files("jaxrl_e2e.experiments"))) / "presets"


def names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.flags"))


def load(name: str) -> Values:
    """A preset's checked values. Each names the agent that it is for."""
    if name == NONE:
        return {}
    if name not in names():
        raise unknown("preset", name, [*names(), NONE])
    arguments = flagfiles.read(_folder() / f"{name}.flags")
    options, rest = flagfiles.parse(arguments, settings.describe(Options))
    agent = AGENTS[options["agent"]]
    fields, rest = flagfiles.parse(rest, settings.describe(agent))
    assert not rest, f"the preset {name} has unknown flags: {rest}"
    return settings.read_all(Options, options) | settings.read_all(agent, fields)


def family_of(env: Env) -> str:
    """The family of an env whose name does not tell."""
    if env.has_turns:
        return "cards" if env.has_hidden_information else "board"
    network = torsos.fitting_network(env.observation_space)
    if network != "mlp":
        return "pixels" if network == "nature" else "grid"
    return "continuous" if isinstance(env.action_space, spaces.Box) else "classic"


def default(agent: str, family: str) -> str:
    """The preset of a built-in agent for a family of envs, or for the nearest that has one."""
    nearest = {"mujoco": "continuous", "atari": "pixels", "minatar": "grid", "pixels": "grid"}
    nearest |= dict.fromkeys(("playground", "robot", "brax", "halfcheetah"), "mujoco")
    nearest |= dict.fromkeys(("cards", "connect_four"), "board")
    nearest |= {"minatar_breakout": "minatar"}
    while family != "classic" and f"{agent}_{family}" not in names():
        family = nearest.get(family, "classic")
    return f"{agent}_{family}"


def faster_on_cpu(name: str, env: str) -> str:
    """What to say if another preset than this default learns the env far sooner on a CPU."""
    if (name, env) != ("ppo_atari", "envpool/Pong-v5"):
        return ""
    return "On a CPU, --preset=ppo_pong_small learns Pong in minutes, from frames of 42 x 42."


def has_larger(name: str) -> bool:
    return name in _LARGER


def for_accelerator(name: str, given: Values, members: int, is_hosted: bool) -> str:
    """A larger preset in place of this default, if the run is small and the given flags allow it.

    A larger batch needs more steps, so a shorter run than that preset's own keeps the default.
    """
    larger, is_for_host = _LARGER.get(name, (name, is_hosted))
    if larger == name or is_for_host != is_hosted or given.keys() & _SHAPE_FLAGS:
        return name
    small, large = load(name), load(larger)
    is_idle = 4 * members * small["num_envs"] < large["num_envs"]
    is_long = given.get("total_steps", math.inf) >= large["total_steps"]
    return larger if is_idle and is_long else name
