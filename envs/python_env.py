"""From one instance of a Gymnasium or multi-agent env to a bridge that runs many."""

import functools
import traceback
from typing import Any

import cloudpickle

from jaxrl_e2e import spaces
from jaxrl_e2e.envs import multiagent, pools, simulators
from jaxrl_e2e.envs.buffers import Buffers, Layout
from jaxrl_e2e.envs.host import HostBridge
from jaxrl_e2e.envs.simulators import Factory
from jaxrl_e2e.errors import RunError, UsageError

_LIMITS = ("max_episode_steps", "max_cycles")


class PythonBridge(HostBridge):
    def __init__(self, layout: Layout, factory: Factory):
        super().__init__(layout, functools.partial(pools.open_pool, factory, layout))
        self.factory = factory

    def check_portable(self) -> None:
        try:
            cloudpickle.dumps(self.factory)
        except Exception as error:
            raise UsageError(
                f"The env's factory cannot be sent to worker processes ({error}). Open files, "
                "locks and connections inside the factory, or use --env_workers=0."
            ) from error


def bridge(name: str, sample: Any, factory: Factory, info_keys: tuple[str, ...]) -> PythonBridge:
    """Resets `sample`, which is the only way to learn of masks and agents."""
    if hasattr(sample, "agent_iter"):
        raise UsageError(f"{name} is a turn-based PettingZoo env. Use its parallel_env instead.")
    if hasattr(sample, "single_observation_space"):
        raise UsageError(f"{name} is a vector env. Give one env; --num_envs makes the copies.")
    try:
        observation, info = simulators.reset(sample, 0)
        agents = multiagent.agents_of(sample, observation)
        if agents is None:
            seen = spaces.convert(sample.observation_space)
            taken = spaces.convert(sample.action_space, "action")
        else:
            seen, taken = (
                multiagent.shared_space(sample, agents, r) for r in ("observation", "action")
            )
            first = next(iter(observation))
            observation, info = observation[first], info.get(first)
        masked = spaces.find_mask(observation, info) is not None
        layout = Layout(name, spaces.without_mask(seen), taken, info_keys, masked, agents)
        simulators.Writer(layout, Buffers(layout, 1)).observe(0, observation, info, False)
    except UsageError as error:
        raise UsageError(f"The env {name} cannot be used. {error}") from error
    except Exception as error:
        raise RunError(f"The env {name} failed.\n{traceback.format_exc().rstrip()}") from error
    made = PythonBridge(layout, factory)
    limits = (getattr(o, n, None) for o in (getattr(sample, "spec", None), sample) for n in _LIMITS)
    made.time_limit = next((limit for limit in limits if isinstance(limit, int)), None)
    made.frame_rate = (getattr(sample, "metadata", None) or {}).get("render_fps")
    return made
