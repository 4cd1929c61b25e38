"""The settings below the user's flags: a named preset, or those that `--preset=auto` chooses."""

import math
from typing import NamedTuple

from jaxrl_e2e.agents import registry as agents
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.config import accelerator, auto, presets
from jaxrl_e2e.config.auto import Choice
from jaxrl_e2e.config.config import hyper_of
from jaxrl_e2e.config.options import Options, env_options, platform_of
from jaxrl_e2e.config.task import Task
from jaxrl_e2e.core import settings, spaces
from jaxrl_e2e.core.settings import Values
from jaxrl_e2e.envs import registry as envs
from jaxrl_e2e.envs.wrappers import StandardEnv
from jaxrl_e2e.system.errors import UsageError

_SMALL_BOARD = 64  # The most numbers in its observation.
_PONG = "On a CPU, --preset=ppo_pong_small learns Pong in minutes, from frames of 42 x 42."


class Defaults(NamedTuple):
    """What a new run has where the user gave nothing.

    Attributes:
        preset: The name that the run stores.
        choices: A later one wins.
        env: The run's, if it had to be opened to choose them.
    """

    preset: str
    choices: list[Choice]
    env: StandardEnv | None = None

    @property
    def values(self) -> Values:
        return auto.merged(self.choices) | {"preset": self.preset}


def choose(given: Values, cls: type[Agent], fills_accelerator: bool) -> Defaults:
    """For a new run with these flags. With `fills_accelerator`, `auto` may grow it for one."""
    name, agent = given.get("preset", presets.AUTO), agents.base_of(cls)
    if name != presets.AUTO:
        return _named(name, cls)
    if agent == agents.OTHER:
        return Defaults(presets.NONE, [])
    defaults = _for_any_platform(given, cls)
    assert defaults.env is not None
    options = settings.select(Options, given)
    if not fills_accelerator:
        return defaults
    if platform_of(options) == "cpu":
        is_pong = (defaults.preset, envs.full_name(options.env)) == ("ppo_atari", "envpool/Pong-v5")
        return defaults._replace(choices=defaults.choices + [Choice(_PONG, {})] * is_pong)
    sweeps = [*hyper_of(settings.select(cls, given)).values(), *defaults.env.member_params.values()]
    run = accelerator.Run(
        values=defaults.values,
        given=given,
        env=defaults.env,
        members=options.num_seeds * math.prod(map(len, sweeps)),
        keeps_steps=defaults.preset == "ppo_craftax",
    )
    return defaults._replace(choices=defaults.choices + accelerator.grown(run))


def _named(name: str, cls: type[Agent]) -> Defaults:
    values, base = presets.load(name), agents.base_of(cls)
    if values.get("agent", base) != base:
        ours = cls.__name__ if base == agents.OTHER else base
        raise UsageError(
            f"--preset={name} is for --agent={values['agent']}, not {ours}. Leave out one of them."
        )
    return Defaults(name, [Choice("", values)])


def _for_any_platform(given: Values, cls: type[Agent]) -> Defaults:
    """A suite's own preset or one for self-play, where the agent has it; or else the rules'."""
    agent = agents.base_of(cls)
    name = f"{agent}_{envs.family(envs.full_name(require_env(given)))}"
    if name in presets.names():
        values = presets.load(name)
        return Defaults(name, [Choice("the suite's own", values)], open_env(cls, values, given))
    env = open_env(cls, {}, given)
    chosen = auto.choices(cls, Task.of(env.scored, given))
    if not env.has_turns:
        return Defaults(presets.AUTO, chosen, env)
    if game := _for_self_play(agent, env):
        return Defaults(game, [Choice("for self-play in such a game", presets.load(game))], env)
    zero_sum = auto.because("a win counts the same whenever it comes", gamma=1.0, noise_hold=None)
    return Defaults(presets.AUTO, [*chosen, zero_sum], env)


def _for_self_play(agent: str, env: StandardEnv) -> str | None:
    is_small = spaces.size(env.observation_space) <= _SMALL_BOARD
    kind = "cards" if env.has_hidden_information else "board" if is_small else "connect_four"
    return next((n for n in (f"{agent}_{kind}", f"{agent}_board") if n in presets.names()), None)


def require_env(values: Values) -> object:
    if values.get("env") is None:
        there = f" {values['run_dir']} holds no run to resume." if "run_dir" in values else ""
        raise UsageError(f"Name an env, such as --env=CartPole-v1.{there}")
    return values["env"]


def layered(below: Values, given: Values) -> Values:
    """The given flags over those below them. Env arguments add to those below."""
    return (
        below
        | given
        | {"env_kwargs": (below.get("env_kwargs") or {}) | given.get("env_kwargs", {})}
    )


def open_env(cls: type[Agent], below: Values, given: Values) -> StandardEnv:
    """The env of a new run."""
    values = layered(below, given)
    options, agent = settings.select(Options, values), settings.select(cls, values)
    return envs.make(require_env(given), env_options(options, options, agent.info_keys))
