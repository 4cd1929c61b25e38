"""Random and idle play: the returns that a policy must beat, and what the actions change."""

import dataclasses
import hashlib
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.types import Array, Clock, EnvState, Noise, Observation
from jaxrl_e2e.evaluation import episodes
from jaxrl_e2e.program.acting.actors import Actor, RandomActor, random_actors
from jaxrl_e2e.program.acting.blocks import BLOCK
from jaxrl_e2e.program.acting.rollout import Rollout
from jaxrl_e2e.program.state import Lineup
from jaxrl_e2e.system import signals
from jaxrl_e2e.system.errors import Stopped

RANDOM, IDLE = NAMES = "random", "idle"


@dataclasses.dataclass(frozen=True)
class Baseline:
    """What random or idle play showed. An episode with the same number has the same seed in both.

    Attributes:
        returns: [episodes] The scored team's mean, or the first player's.
        observation_varies: Whether any two of the scored team's observations differed.
        first_observations: A hash of those in the first steps of the first episodes.
    """

    returns: np.ndarray
    observation_varies: bool = True
    first_observations: str = ""


@dataclasses.dataclass(frozen=True)
class RandomOrIdleActor(RandomActor):
    """Plays at random, or idles: it takes the first legal choice, and the number nearest zero.

    Attributes:
        is_idle: A traced boolean, so that both kinds of play share one compiled program.
    """

    is_idle: Array

    def draw_noise(self, clock: Clock, slot_index: Array, length: int) -> Noise:
        """Without noise all legal choices tie, and the first wins."""
        return jnp.where(self.is_idle, 0.0, super().draw_noise(clock, slot_index, length))

    def to_env(self, action: Array) -> Array:
        action, space = super().to_env(action), self.head.space
        box = space.box if isinstance(space, spaces.Composite) else space
        if not isinstance(box, spaces.Box):
            return action
        zero = np.clip(0, box.low, box.high).astype(np.float32).ravel()
        idle = action.reshape(len(action), -1).at[:, -zero.size :].set(zero)
        return jnp.where(self.is_idle, idle.reshape(action.shape), action)


class _Watcher:
    """Counts each env's steps, and keeps what a `Baseline` says of the observations."""

    def __init__(self) -> None:
        self.steps, self.observation_varies, self.first_observations = 0, False, ""
        self._first: list[np.ndarray] = []

    def __call__(self, env_states: EnvState, observations: Observation) -> None:
        if signal := signals.received():
            raise Stopped(signal)
        self.steps += BLOCK
        parts = jax.tree.leaves(observations)  # [BLOCK, 1, N, ...]
        if not self._first:
            self._first = [x[0, 0, 0] for x in parts]
            joined = b"".join(x.tobytes() for x in parts)
            self.first_observations = hashlib.sha256(joined).hexdigest()
        self.observation_varies = self.observation_varies or any(
            (x != first).any() for x, first in zip(parts, self._first, strict=True)
        )


class BaselinePlayer(episodes.Player):
    """A `Player` without policies: all teams play at random, or all idle.

    Args:
        env: One that nothing else is stepping.
        rules: `width` episodes play at once. `max_steps` is replaced by what a budget allows.
    """

    def __init__(self, env: ProgramEnv, rules: episodes.Rules):
        super().__init__(env, {}, dataclasses.replace(rules, watch=_Watcher()))

    def measure(
        self,
        name: str,
        env_params: Mapping[str, np.ndarray],
        most_episodes: int,
        budget: int,
        device: jax.Device,
    ) -> Baseline | None:
        """Play waves of whole episodes. None if the first does not end within the budget.

        Args:
            name: `RANDOM` or `IDLE`.
            env_params: [1] The floats that are the env's parameters.
            most_episodes: After so many, no further wave starts.
            budget: The most env steps to take, in all envs together.
            device: On which to play.
        """
        hyper = {**env_params, IDLE: np.array([name == IDLE], np.float32)}
        lineup = Lineup(np.zeros(1, np.int32), hyper, learners={})  # type: ignore[arg-type]
        width, watcher = self._rules.width, _Watcher()
        waves: list[np.ndarray] = []
        while len(waves) * width < most_episodes:
            steps_left = budget // width // BLOCK * BLOCK - watcher.steps
            if steps_left < max(watcher.steps / max(len(waves), 1), BLOCK):  # Too few for a wave.
                break
            self._rules = dataclasses.replace(self._rules, max_steps=steps_left, watch=watcher)
            played = self.play(lineup, width, seed=len(waves), device=device)
            if played.cut.any():
                break
            waves.append(played.returns[0])
        if not waves or not np.isfinite(waves).all():
            return None
        return Baseline(
            returns=np.concatenate(waves),
            observation_varies=watcher.observation_varies,
            first_observations=watcher.first_observations,
        )

    def _actors(self, lineup: Lineup, env_index: Array) -> Mapping[str, Actor]:
        return {
            name: RandomOrIdleActor(actor.head, actor.seed, is_idle=lineup.hyper[IDLE][0] > 0)
            for name, actor in random_actors(self._env, lineup.seed).items()
        }

    def _summarize(self, played: Rollout[None]) -> episodes.Block:
        return super()._summarize(played)._replace(env_states=None)
