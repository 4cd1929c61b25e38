"""The flags that go with `--demonstrations`, and the runs that cannot have any."""

from collections.abc import Mapping

import numpy as np

from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.agents.off_policy import OffPolicyAgent
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.system import locations
from jaxrl_e2e.system.errors import UsageError

Logs = Mapping[str, np.ndarray]  # Arrays [steps, ...] by name, such as `observation.goal`.
MINARI = "minari/"
FLAGS = "pretrain_steps", "pretrain_learning_rate", "demonstration_share", "conservatism"
_STEPS, _STEPS_OFFLINE = 2000, 20_000


def is_minari(source: str) -> bool:
    return source.startswith(MINARI) and not source.lower().endswith(".npz")


def absolute(source: str) -> str:
    return source if is_minari(source) else locations.absolute(source)


def with_pretraining(agent: Agent, options: Options) -> Agent:
    """The agent with its number of `pretrain_steps`, and knowing whether it starts trained."""
    steps = agent.pretrain_steps
    if options.demonstrations is None:
        idle = [name for name in FLAGS if name in agent.given and getattr(agent, name, None)]
        if idle or not options.total_steps:
            flag = idle[0] if idle else "total_steps=0"
            raise UsageError(f"--{flag} needs --demonstrations. Give them, or leave it out.")
    elif steps is None:
        steps = _STEPS if options.total_steps else _STEPS_OFFLINE
    elif not steps and not (options.total_steps and isinstance(agent, OffPolicyAgent)):
        raise UsageError(
            "With --pretrain_steps=0, only SAC and DQN use the demonstrations, as they take env "
            "steps. Raise it, or leave it out."
        )
    return agent.replace(pretrain_steps=steps, starts_trained=bool(options.init_from or steps))


def check_env(agent: Agent, options: Options, env: ProgramEnv) -> None:
    """Refuse demonstrations where the arrays of `rl.rollout` do not say enough."""
    if options.demonstrations is None:
        return
    if options.action_repeat > 1:
        raise UsageError(
            "The rows of --demonstrations are single env steps, so they do not fit a policy with "
            "--action_repeat. Leave that out, or repeat actions inside the env and its logs."
        )
    others = env.teams.keys() - {env.scored_team, *(options.frozen_teams or ())}
    if others and agent.pretrain_steps and not options.init_from:
        raise UsageError(
            f"The --demonstrations are the team {env.scored_team}'s, but all teams get the "
            f"settings of a trained policy. Give {min(others)} weights with --frozen_teams or "
            "--init_from."
        )
    sees_past = options.frame_stack > 1 or getattr(agent, "has_memory", False)
    if env.has_turns and (isinstance(agent, OffPolicyAgent) or sees_past or options.agent_index):
        raise UsageError(
            "The --demonstrations do not say whose turn it was, so a game of turns can only clone "
            "them: with ppo, impala or pqn, and without --memory, --frame_stack or --agent_index."
        )
