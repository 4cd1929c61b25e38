"""The ranges of a search or a population that was given none."""

import contextlib

import jax

from jaxrl_e2e.agents.epsilon_greedy import EpsilonGreedy
from jaxrl_e2e.agents.policy_gradient import PolicyGradient
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.ranges import Range
from jaxrl_e2e.core.settings import Setting
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.training import build, effects

# The settings that vary in any agent that has them, each up and down by at most this factor.
FACTORS = {
    "learning_rate": 4,
    "gamma": 5,
    # PPO and IMPALA
    "gae_lambda": 4,
    "entropy_coef": 10,
    "entropy_target": 2,
    # SAC
    "critic_learning_rate": 4,
    "entropy_per_dim": 3,
    "entropy_fraction": 1.8,
    # PQN and DQN
    "q_lambda": 4,
    "epsilon_end": 4,
    "epsilon_fraction": 3,
}
_HORIZONS = {"gamma", "gae_lambda", "q_lambda"}  # Their factor applies to 1 / (1 - value).


def around(config: Config) -> dict[str, Range]:
    """A choice of values around the run's own, for each setting of `FACTORS` that is free to vary.

    A setting is not free if the user gave it, it has a schedule, or the program never reads it.
    No factor moves one that is unset or 0, or a discount or a lambda of 1.
    """
    agent, described = config.agent, settings.describe(type(config.agent))
    kept = agent.given.union(*(config.own_floats(team) for team in config.env.teams))
    if isinstance(agent, EpsilonGreedy) and agent.epsilon_start == agent.epsilon_end:
        kept |= {"epsilon_fraction"}
    if isinstance(agent, PolicyGradient) and agent.entropy_target is not None:
        kept |= {"entropy_coef"}  # It follows the target.
    choices = {
        name: _choices(described[name], value)
        for name in sorted(FACTORS.keys() & config.hyper.keys() - kept)
        if isinstance(value := getattr(agent, name), float | int) and value != 0
    }
    free = [name for name, values in choices.items() if len(values) > 1]
    unread = effects.unread(config, build.update(config, jax.default_backend()), free)
    return {name: Range(name, "choice", choices[name]) for name in free if name not in unread}


def _choices(setting: Setting, default: float) -> tuple[float, ...]:
    """The default and two steps to either side on a log scale, without any that is not allowed."""
    values = {float(default)}
    for power in (-1, -0.5, 0.5, 1):
        factor = FACTORS[setting.name] ** power
        if setting.name in _HORIZONS:
            value = round(1 - _two_digits((1 - default) / factor), 12)
        else:
            value = _two_digits(default * factor)
        with contextlib.suppress(UsageError):
            values.add(setting.read(value))
    return tuple(sorted(values))


def _two_digits(x: float) -> float:
    return float(f"{x:.2g}")
