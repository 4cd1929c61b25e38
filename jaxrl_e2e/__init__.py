"""Reinforcement learning as one compiled JAX program.

The names in `__all__` are public. They load on first use, so that importing the package starts
no JAX backend, and env workers never import JAX.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxrl_e2e.agents.alphazero import AlphaZero
    from jaxrl_e2e.agents.base import Agent
    from jaxrl_e2e.agents.dqn import DQN
    from jaxrl_e2e.agents.impala import IMPALA
    from jaxrl_e2e.agents.off_policy import OffPolicyAgent
    from jaxrl_e2e.agents.on_policy import OnPolicyAgent
    from jaxrl_e2e.agents.parts.replay import ReplayReader
    from jaxrl_e2e.agents.parts.returns import gae
    from jaxrl_e2e.agents.parts.transitions import Origin, Transitions
    from jaxrl_e2e.agents.ppo import PPO
    from jaxrl_e2e.agents.pqn import PQN
    from jaxrl_e2e.agents.sac import SAC
    from jaxrl_e2e.api.contract import check_agent
    from jaxrl_e2e.api.playing import evaluate, rollout
    from jaxrl_e2e.api.program import Program
    from jaxrl_e2e.api.runs import Run, load_run, load_runs
    from jaxrl_e2e.api.training import evolve, search, train
    from jaxrl_e2e.core.conversion import Set
    from jaxrl_e2e.core.schedules import linear
    from jaxrl_e2e.core.settings import setting
    from jaxrl_e2e.core.spaces import Box, Discrete
    from jaxrl_e2e.core.types import Env, Inputs, Plan, Prediction, Shard, TimeStep, Trajectory
    from jaxrl_e2e.envs.device import DeviceEnv
    from jaxrl_e2e.evaluation.policy import Policy, load_policy
    from jaxrl_e2e.networks.model import Model
    from jaxrl_e2e.networks.torsos import Torso
    from jaxrl_e2e.program.statistics.moments import Moments
    from jaxrl_e2e.system.errors import RunError, UsageError

__version__ = "0.2.0"
__all__ = [
    "DQN",
    "IMPALA",
    "PPO",
    "PQN",
    "SAC",
    "Agent",
    "AlphaZero",
    "Box",
    "DeviceEnv",
    "Discrete",
    "Env",
    "Inputs",
    "Model",
    "Moments",
    "OffPolicyAgent",
    "OnPolicyAgent",
    "Origin",
    "Plan",
    "Policy",
    "Prediction",
    "Program",
    "ReplayReader",
    "Run",
    "RunError",
    "Set",
    "Shard",
    "TimeStep",
    "Torso",
    "Trajectory",
    "Transitions",
    "UsageError",
    "check_agent",
    "evaluate",
    "evolve",
    "gae",
    "linear",
    "load_policy",
    "load_run",
    "load_runs",
    "rollout",
    "search",
    "setting",
    "train",
]

_MODULES = {
    "agents.alphazero": ["AlphaZero"],
    "agents.base": ["Agent"],
    "agents.dqn": ["DQN"],
    "agents.impala": ["IMPALA"],
    "agents.off_policy": ["OffPolicyAgent"],
    "agents.parts.replay": ["ReplayReader"],
    "agents.parts.transitions": ["Origin", "Transitions"],
    "agents.on_policy": ["OnPolicyAgent"],
    "agents.ppo": ["PPO"],
    "agents.pqn": ["PQN"],
    "agents.parts.returns": ["gae"],
    "agents.sac": ["SAC"],
    "api.contract": ["check_agent"],
    "api.playing": ["evaluate", "rollout"],
    "api.program": ["Program"],
    "api.runs": ["Run", "load_run", "load_runs"],
    "api.training": ["evolve", "search", "train"],
    "envs.device": ["DeviceEnv"],
    "system.errors": ["RunError", "UsageError"],
    "evaluation.policy": ["Policy", "load_policy"],
    "networks.model": ["Model"],
    "networks.torsos": ["Torso"],
    "program.statistics.moments": ["Moments"],
    "core.conversion": ["Set"],
    "core.schedules": ["linear"],
    "core.settings": ["setting"],
    "core.spaces": ["Box", "Discrete"],
    "core.types": ["Env", "Inputs", "Plan", "Prediction", "Shard", "TimeStep", "Trajectory"],
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
