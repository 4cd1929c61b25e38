"""A Unity ML-Agents scene as a vector env, with one env for each agent of a behaviour.

It runs under the Python of `mlagents-envs`, so it imports nothing of this package.
"""

from __future__ import annotations

import collections
import socket
import sys
from typing import Any, NamedTuple

import numpy as np

_COUNTING_STEPS = 32  # In which every agent is expected to ask for a decision.
# The game time of a frame is then fixed, however long the trainer takes. mlagents-learn's value.
_FRAMES_PER_SECOND = 60
_PLAYER_SECONDS = 60  # The client's default.
_EDITOR_SECONDS = 7 * 24 * 3600  # A person presses Play and Pause, so only --env_timeout applies.


class SceneError(Exception):
    """Shown to the user as it is."""


class Space:
    def __init__(self, **fields: Any):
        vars(self).update(fields)


Box, Discrete, MultiDiscrete, Dict = (
    type(name, (Space,), {}) for name in ("Box", "Discrete", "MultiDiscrete", "Dict")
)


class _Event(NamedTuple):
    """What Unity has said of one agent: that it needs a decision, or that its episode has ended."""

    observations: list[np.ndarray]
    reward: float
    mask: np.ndarray | None = None
    terminated: bool = False
    truncated: bool = False


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Scene:
    """A step gives each env its next event, if it has one. Unity goes on once none is left.

    Args:
        path: Of a built player; None for the editor.
        behavior: The one to train, if the scene has several. The others get empty actions.
        arenas: Its agents. Default: the most that are seen at once in the first steps.
        time_scale: Of Unity's clock.
        graphics: Whether a player renders, which camera sensors need.
        parameters: Unity's environment parameters.
        env_index: Seeds the scene.
    """

    metadata = {"autoreset_mode": "NextStep"}

    def __init__(
        self,
        path: str | None,
        behavior: str | None = None,
        arenas: int | None = None,
        time_scale: float = 20.0,
        graphics: bool = False,
        parameters: dict[str, float] | None = None,
        env_index: int = 0,
    ):
        from mlagents_envs.environment import UnityEnvironment
        from mlagents_envs.side_channel import engine_configuration_channel as engine
        from mlagents_envs.side_channel import environment_parameters_channel as named

        clock, values = engine.EngineConfigurationChannel(), named.EnvironmentParametersChannel()
        clock.set_configuration_parameters(
            time_scale=time_scale, capture_frame_rate=_FRAMES_PER_SECOND
        )
        for name, value in (parameters or {}).items():
            values.set_float_parameter(name, value)
        if not path:  # The client's own prompt is a log message that is not shown.
            print("Waiting for the Unity editor: press Play.", file=sys.stderr, flush=True)
        self._unity = UnityEnvironment(
            path,
            base_port=_free_port() if path else None,
            seed=env_index % 2**31,
            no_graphics=not graphics,
            timeout_wait=_PLAYER_SECONDS if path else _EDITOR_SECONDS,
            side_channels=[clock, values],
        )
        try:
            self._unity.reset()
            self._behavior = self._choose(behavior)
            self._describe(self._unity.behavior_specs[self._behavior])
            self.num_envs = arenas or self._count()
        except BaseException:
            self.close()
            raise

    def _choose(self, wanted: str | None) -> str:
        for _ in range(_COUNTING_STEPS):  # A behaviour is known once one of its agents decides.
            names = list(self._unity.behavior_specs)
            if fitting := [x for x in names if wanted in (None, x, x.partition("?")[0])]:
                break
            self._unity.step()
        if len(fitting) != 1:
            raise SceneError(
                f"The scene has the behaviours {', '.join(names) or '(none)'}. Choose one, as in "
                """--env_kwargs='{"behavior": "NAME"}'."""
            )
        return fitting[0]

    def _count(self) -> int:
        live: set[int] = set()
        most = 1
        for _ in range(_COUNTING_STEPS):
            decisions, ends = self._unity.get_steps(self._behavior)
            live = (live - set(ends.agent_id)) | set(decisions.agent_id)
            most = max(most, len(live))
            self._unity.step()
        return most

    def _describe(self, spec: Any) -> None:
        self._actions, self._shapes = spec.action_spec, [x.shape for x in spec.observation_specs]
        names = [x.name or str(i) for i, x in enumerate(spec.observation_specs)]
        self._names = names if len(set(names)) == len(names) else list(map(str, range(len(names))))
        parts = [  # Pictures run from 0 to 1.
            Box(
                low=0 if len(shape) == 3 else -np.inf,
                high=1 if len(shape) == 3 else np.inf,
                shape=shape,
                dtype="float32",
            )
            for shape in self._shapes
        ]
        self.single_observation_space = self._nest(parts, lambda x: Dict(spaces=x))
        branches, actions = self._actions.discrete_branches, {}
        if size := self._actions.continuous_size:
            actions["continuous"] = Box(low=-1, high=1, shape=(size,), dtype="float32")
        if len(branches) == 1:
            actions["discrete"] = Discrete(n=int(branches[0]), dtype="int32")
        elif branches:
            actions["discrete"] = MultiDiscrete(nvec=np.array(branches), dtype="int32")
        self._kinds = list(actions)
        self.single_action_space = (
            Dict(spaces=actions) if len(actions) > 1 else actions[self._kinds[0]]
        )

    def _nest(self, parts: list[Any], wrap: Any = dict) -> Any:
        return parts[0] if len(parts) == 1 else wrap(dict(zip(self._names, parts)))

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        self._unity.reset()
        count = self.num_envs
        self._rows: dict[int, int] = {}  # By the id of a live agent.
        self._events: list[collections.deque[_Event]] = [collections.deque() for _ in range(count)]
        self._answers: dict[int, dict[str, np.ndarray]] = {}  # By row.
        self._asks = np.zeros(count, bool)
        self._seen = [np.zeros((count, *shape), np.float32) for shape in self._shapes]
        self._mask = np.ones((count, sum(self._actions.discrete_branches)), bool)
        self._ends = np.tile([[True], [False]], count)  # An env has ended until its agent appears.
        self._collect()
        observation, *_, info = self._show()
        return observation, {**info, "jaxrl_e2e.absent": self._ends[0]}

    def step(self, action: Any) -> tuple[Any, ...]:
        parts = action if isinstance(action, dict) else {self._kinds[0]: action}
        for row in np.flatnonzero(self._asks):
            self._answers[int(row)] = {kind: x[row] for kind, x in parts.items()}
        while not any(self._events):
            decisions = self._unity.get_steps(self._behavior)[0]
            answer = self._actions.empty_action(len(decisions))
            for position, agent in enumerate(decisions.agent_id):
                for kind, x in self._answers.get(self._rows.get(agent, -1), {}).items():
                    getattr(answer, kind)[position] = x
            self._unity.set_actions(self._behavior, answer)
            self._unity.step()
            self._collect()
        return self._show()

    def _collect(self) -> None:
        """An agent may end one episode and ask for the next one's first decision at once."""
        decisions, ends = self._unity.get_steps(self._behavior)
        for agent in ends.agent_id:
            if (row := self._rows.pop(agent, None)) is not None:
                end, is_cut = ends[agent], bool(ends[agent].interrupted)
                self._events[row].append(
                    _Event(end.obs, end.reward + end.group_reward, None, not is_cut, is_cut)
                )
        free = sorted(set(range(self.num_envs)) - set(self._rows.values()), reverse=True)
        for agent in decisions.agent_id:
            if agent not in self._rows and free:
                self._rows[agent] = free.pop()
            if agent in self._rows:
                step = decisions[agent]
                mask = ~np.concatenate(step.action_mask) if step.action_mask else None
                self._events[self._rows[agent]].append(
                    _Event(step.obs, step.reward + step.group_reward, mask)
                )

    def _show(self) -> tuple[Any, ...]:
        reward, had_ended = np.zeros(self.num_envs, np.float32), self._ends[0] | self._ends[1]
        has_event = np.array([bool(queue) for queue in self._events])
        for row in np.flatnonzero(has_event):
            event = self._events[row].popleft()
            for into, x in zip(self._seen, event.observations):
                into[row] = x
            self._mask[row] = True if event.mask is None else event.mask
            self._ends[:, row] = event.terminated, event.truncated
            reward[row] = 0 if had_ended[row] else event.reward
        self._asks = has_event & ~self._ends.any(0)
        info = {"jaxrl_e2e.waiting": ~has_event & ~had_ended}
        info.update({"action_mask": self._mask} if self._mask.size else {})
        return self._nest(self._seen), reward, *self._ends, info

    def close(self) -> None:
        self._unity.close()
