"""Reaching a run's verdict: measuring its baselines within a budget, and reading its logs."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxrl_e2e import backend
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.config.options import env_options
from jaxrl_e2e.core import schedules
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.core.types import ENV_PREFIX
from jaxrl_e2e.envs import adapters
from jaxrl_e2e.envs import registry as envs
from jaxrl_e2e.evaluation import episodes
from jaxrl_e2e.evaluation.baselines import NAMES, Baseline, BaselinePlayer
from jaxrl_e2e.program.acting.blocks import BLOCK
from jaxrl_e2e.program.metrics import team_column
from jaxrl_e2e.program.sharded import ShardedProgram
from jaxrl_e2e.storage import metric_log
from jaxrl_e2e.storage.scores import RETURN
from jaxrl_e2e.system import redaction, usercode
from jaxrl_e2e.system.errors import Stopped
from jaxrl_e2e.system.signals import Stopper
from jaxrl_e2e.system.streams import warn
from jaxrl_e2e.training.hooks.evaluation import rules_of
from jaxrl_e2e.training.verdict import diagnosis
from jaxrl_e2e.training.verdict.commands import Commands
from jaxrl_e2e.training.verdict.headline import FEWEST_STEPS, by_setting

_FEWEST_ENVS, _MOST_ENVS = 4, 256  # That play at once.
_MOST_UNOPTIMISED_STEPS = 200_000  # Up to so many, optimising takes longer than playing.
_USUAL_TIME_LIMIT = 1000  # For an env that states none.
_MOST_EPISODES, _MOST_HOST_EPISODES = 1024, 64  # Of a baseline.


class Judge:
    """Gives the entries of a summary that make up the verdict. Only process 0 calls it.

    A failure in here is a warning, since training is done and its results must not be lost.
    """

    def __init__(self, config: Config, program: ShardedProgram, folder: Path, stopper: Stopper):
        self._config, self._program, self._folder, self._stopper = config, program, folder, stopper
        self._baselines: dict[int, dict[str, Baseline]] = {}  # By the number of a member.

    def verdict(self, summary: Json) -> Json:
        """`baselines`, as far as they have been measured, and `diagnosis`."""
        means = {name: self._mean_return(name) for name in NAMES}
        try:
            commands = Commands.of(self._config, self._folder)
            findings = diagnosis.diagnose(self._evidence(summary), commands)
        except Exception as error:
            warn(f"The run could not be diagnosed: {usercode.summarize(error)}")
            return {"baselines": means}
        findings = [x | {"text": redaction.hide_known(x["text"])} for x in findings]
        return {"baselines": means, "diagnosis": findings}

    def measure_baselines(self, summary: Json) -> bool:
        """Play for at most a tenth of the run's steps, if it may. Returns whether any is known."""
        is_in_hurry = summary["status"] == "failed" or self._stopper.reason
        if not is_in_hurry and summary["steps"] >= FEWEST_STEPS and self._has_spare_envs:
            try:
                self._play(summary)
            except Stopped:
                pass
            except (Exception, SystemExit) as error:
                why = redaction.redact(usercode.summarize(error))
                warn(f"The run is saved, but its baselines could not be measured: {why}")
        return any(self._baselines.values())

    @property
    def _has_spare_envs(self) -> bool:
        """A run's only simulator, or one in another Python, may stand for something unique."""
        config, options = self._config, self._config.options
        is_only = config.num_members * config.agent.num_envs <= config.env.envs_per_simulator == 1
        is_unique = adapters.is_live(options.env) or options.env_python or is_only
        return not (config.env.is_hosted and is_unique)

    @contextlib.contextmanager
    def _spare_env(self) -> Iterator[ProgramEnv]:
        """An on-device env has no state. A host env gets new simulators once the run's are shut."""
        config = self._config
        if not config.env.is_hosted:
            yield config.env
            return
        config.env.close()
        first = config.num_members * config.agent.num_envs
        first += episodes.most_host_envs() if config.options.eval_every else 0
        options = dataclasses.replace(
            env_options(config.options), logged_info=(), first_index=first
        )
        with contextlib.closing(envs.make(config.options.env, options)) as env:
            yield env

    def _play(self, summary: Json) -> None:
        config, members = self._config, self._config.members()
        tasks = by_setting(summary["members"], ENV_PREFIX)
        budget = summary["steps"] * len(members) // (10 * len(NAMES) * len(tasks))
        width = self._width(budget)
        most_episodes = _MOST_HOST_EPISODES if config.env.is_hosted else _MOST_EPISODES
        budget = min(budget, width * config.options.eval_max_steps)
        device = self._program.mesh.local_devices[0]
        with self._spare_env() as env:
            player = BaselinePlayer(env, self._rules(width, budget))
            for task in tasks:
                found: dict[str, Baseline] = {}
                self._baselines |= {member["member"]: found for member in task}
                floats = members[task[0]["member"]]["hyper"].items()
                params = schedules.to_arrays(
                    {n: [x] for n, x in floats if n.startswith(ENV_PREFIX)}
                )
                for name in NAMES:
                    if baseline := player.measure(name, params, most_episodes, budget, device):
                        found[name] = baseline

    def _rules(self, width: int, budget: int) -> episodes.Rules:
        rules = rules_of(self._config, self._program, greedy=False)
        is_brief = budget <= _MOST_UNOPTIMISED_STEPS
        quick = backend.tuning_for(rules.platform).options_for_rare_calls() if is_brief else None
        options = {**(rules.compiler_options or {}), **(quick or {})}
        return dataclasses.replace(rules, width=width, compiler_options=options)

    def _width(self, budget: int) -> int:
        """How many envs play at once: as many as can each play a long episode within the budget."""
        config, env = self._config, self._config.env
        if env.envs_per_simulator > 1:
            return env.envs_per_simulator
        fitting = budget // ((env.time_limit or _USUAL_TIME_LIMIT) + BLOCK)
        width = min(max(fitting, _FEWEST_ENVS), _MOST_ENVS, episodes.default_width(env))
        return min(width, config.num_members * config.agent.num_envs) if env.is_hosted else width

    def _mean_return(self, name: str) -> float | None:
        """Over all members, which may differ in the env's parameters."""
        each = [self._baselines.get(i, {}).get(name) for i in range(self._config.num_members)]
        means = [baseline.returns.mean() if baseline else np.nan for baseline in each]
        return metric_log.rounded(np.mean(means))

    @property
    def _team_columns(self) -> list[str]:
        return [team_column(name, RETURN) for name in self._config.env.named_teams]

    @functools.cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        names = {*diagnosis.COLUMNS, *self._team_columns}
        rows = metric_log.read_rows(self._folder)
        return metric_log.to_columns([{n: row[n] for n in names & row.keys()} for row in rows])

    def _evidence(self, summary: Json) -> diagnosis.Evidence:
        config, env, columns = self._config, self._config.env, self._columns
        teams_differ = bool(columns) and not all(
            np.allclose(columns[name], columns[RETURN], equal_nan=True)
            for name in self._team_columns
        )
        steps_per_env = summary["steps"] // config.agent.num_envs
        return diagnosis.Evidence(
            members=summary["members"],
            columns=columns,
            baselines=self._baselines,
            is_finished=summary["status"] == "finished",
            is_contest=env.has_turns or teams_differ,
            starts_trained=config.agent.starts_trained,
            num_agents=env.scored.num_agents,
            time_limit=env.time_limit,
            is_shorter_than_episode=steps_per_env < (env.time_limit or 0),
            eval_episodes=config.options.eval_episodes,
        )
