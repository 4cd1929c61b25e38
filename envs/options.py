"""How an env is to be opened."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

_SECONDS_PER_WORKER = 100e-6  # Twice what each adds to a step, as first steps are twice as slow.


@dataclasses.dataclass(frozen=True)
class EnvOptions:
    """Everything but the env's name.

    Attributes:
        kwargs: For its constructor; with gymnax, also for its parameters.
        params: Some of an on-device env's parameters by name, or gymnax's own object.
        given_kwargs: The names of the `kwargs` that the user has just given, and no run stored.
        given_params: The part of `params` that the user has just given. It outranks `kwargs`.
        logged_info: The keys of its `info` to log.
        agent_info: Those that the agent asks for.
        agent_index: Whether each agent observes its own index.
        mask_actions: Whether its action mask is used, if it has one.
        action_repeat: The most steps for which an action is held.
        frame_stack: How many of the latest observations are shown.
        drop_obs: Parts of the observation to leave out.
        max_items: With it, a Gymnasium `Sequence` in the observation is a set of up to so many.
        stagger_starts: Whether training spreads the envs over their time limit.
        central_critic: Whether the observation gets a part with all that the agents see.
        teams: Team names, by patterns of agents' names.
        team: The one whose returns are the run's. Default: the first that is not frozen.
        frozen_teams: Those that do not learn.
        named_teams: All that the flags other than `teams` speak of. The env must have them.
        first_index: The `env_index` of its first copy.
        workers: The most threads or processes that step a host env, for all of this process's
            devices. With 0, a Python env runs in this process.
        are_workers_given: If not, they follow from a Python env's kind and the cost of its step.
        step_seconds: That cost, where it is to limit the workers.
        python: The interpreter under which a Python env runs, if not this one.
        seed: The run's, for a simulator that takes one only as it starts.
        platform: Where the program runs that the env joins.
        timeout: Seconds that a step or a reset of a Python env may take.
        correct_spaces: Whether mistakes in the spaces of Navix and EnvPool are corrected.
        enforce_time_limit: Whether `DeviceEnv.time_limit` truncates episodes.
    """

    kwargs: Mapping[str, object] = dataclasses.field(default_factory=dict)
    params: Any = None
    given_kwargs: tuple[str, ...] = ()
    given_params: Any = None
    logged_info: tuple[str, ...] = ()
    agent_info: tuple[str, ...] = ()
    agent_index: bool = False
    mask_actions: bool = True
    action_repeat: int = 1
    frame_stack: int = 1
    drop_obs: tuple[str, ...] = ()
    max_items: int | None = None
    stagger_starts: bool = False
    central_critic: bool = False
    teams: Mapping[str, object] = dataclasses.field(default_factory=dict)
    team: str | None = None
    frozen_teams: tuple[str, ...] = ()
    named_teams: tuple[str, ...] = ()
    first_index: int = 0
    workers: int = 1
    are_workers_given: bool = True
    step_seconds: float = math.inf
    python: str | None = None
    seed: int = 0
    platform: str = "cpu"
    timeout: float = 300.0
    correct_spaces: bool = True
    enforce_time_limit: bool = True

    def workers_per_pool(self, num_pools: int, num_envs: int) -> int:
        """For pools of so many envs. The root balances the time that workers save and add."""
        worthwhile = math.sqrt(num_envs * self.step_seconds / _SECONDS_PER_WORKER)
        return self.workers and max(round(min(self.workers // num_pools, worthwhile)), 1)

    @property
    def info_keys(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.logged_info + self.agent_info))

    @property
    def overriding_params(self) -> tuple[str, ...]:
        """The names of the parameters that outrank `kwargs`."""
        return tuple(self.given_params) if isinstance(self.given_params, Mapping) else ()
