"""Play an env at random: test it against the contract, and show its spaces and speed.

  jaxrl-e2e check_env --env=path/to/orbit.py:Orbit --env_kwargs='{"planets": 3}'

Exits with status 1 if it finds a fault that would break training.
"""

import contextlib
import dataclasses
import statistics

from jaxrl_e2e.backend import devices
from jaxrl_e2e.config.options import Options, env_options
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import setting
from jaxrl_e2e.envs import check
from jaxrl_e2e.envs import registry as envs
from jaxrl_e2e.envs.suites import foreign
from jaxrl_e2e.envs.wrappers import StandardEnv
from jaxrl_e2e.experiments import command
from jaxrl_e2e.networks import torsos
from jaxrl_e2e.system.errors import RunError, UsageError
from jaxrl_e2e.system.formatting import count, number, table
from jaxrl_e2e.system.streams import warn


@dataclasses.dataclass(frozen=True, kw_only=True)
class Check:
    num_envs: int = setting(4, "Copies of the env.", low=1, high=2**16)
    steps: int = setting(1024, "Steps of each copy.", low=1)


_SHARED = "env env_kwargs env_params drop_obs mask_actions log_info seed platform env_workers"
_SHARED += " env_timeout env_python teams max_items"
FLAGS = {name: settings.describe(Options)[name] for name in _SHARED.split()} | settings.describe(
    Check
)


def main(arguments: list[str]) -> int:
    given = command.parse(arguments, FLAGS)
    options, flags = settings.make(Options, given), settings.make(Check, given)
    if options.env is None:
        raise UsageError("Name an env, such as --env=CartPole-v1 or --env=path/to/file.py:MyEnv.")
    if options.env_python:
        options = dataclasses.replace(options, env=foreign.name_under_other_python(options.env))
    with devices.use(options), envs.naming_the_original(options.env):
        return _check(options, flags)


def _check(options: Options, flags: Check) -> int:
    env = envs.make(options.env, env_options(options, given=options))
    with contextlib.closing(env):
        env.check_masks()
        for team in env.teams:
            _check_team(env, team, options, flags)
    print("The env passed.")
    return command.FINISHED


def _check_team(whole: StandardEnv, team: str, options: Options, flags: Check) -> None:
    env = whole.teams[team]
    rows: list[list[object]] = [
        ["Env", f"{envs.full_name(options.env)}, on the {'host' if env.is_hosted else 'device'}"],
        ["Observation", env.observation_space],
        ["Action", f"{env.action_space}{', masked' if env.is_masked else ''}"],
        ["Agents", f"team {team}: {', '.join(env.agent_names)}" if team else env.num_agents],
        ["Network", torsos.fitting_network(env.observation_space)],
    ]
    if env.has_turns:
        rows.append(["Turns", "two players; returns are the first player's"])
    print(f"{table(rows)}\n{envs.original_note(options.env)}".rstrip(), flush=True)
    found = check.check(whole, flags.num_envs, flags.steps, options.seed, team)
    mean = number(statistics.fmean(found.returns) if found.returns else None)
    print(
        f"Random play  return {mean} over {len(found.returns)} episodes, reward per step "
        f"{number(found.reward_per_step)}"
    )
    print(f"Speed        {count(found.steps_per_second)} steps/s with {flags.num_envs} envs")
    for warning in found.warnings:
        warn(warning)
    if found.faults:
        raise RunError("The env has faults. " + " ".join(found.faults))


def run() -> None:
    flags = [dataclasses.replace(flag, group="") for flag in FLAGS.values()]
    command.launch(main, lambda _: command.help_text(__doc__, flags))


if __name__ == "__main__":
    run()
