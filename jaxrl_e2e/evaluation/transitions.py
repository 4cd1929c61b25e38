"""A policy's consecutive steps in one env, as arrays."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.trees import index_tree
from jaxrl_e2e.core.types import Array, Clock, EnvAction, Noise, Observation, Params, TimeStep
from jaxrl_e2e.envs.wrappers import StandardEnv
from jaxrl_e2e.evaluation import episodes
from jaxrl_e2e.evaluation.acting import Acting, PolicyInput
from jaxrl_e2e.evaluation.trained import Trained
from jaxrl_e2e.program.acting import rollout
from jaxrl_e2e.program.acting.actors import Actor, Decision, draw_by_slot, inputs_of
from jaxrl_e2e.program.acting.blocks import Blocks
from jaxrl_e2e.program.state import ActorState, Lineup


@chex.dataclass(frozen=True)
class Rollout:
    """Arrays [steps, ...], by attribute or by key. With several agents, [steps, agents, ...].

    Attributes:
        observation: Before the step, as `policy.step` takes it.
        action: As the env takes it.
        reward: The raw one.
        terminated: The step ended its episode.
        truncated: The episode was cut short there.
        next_observation: After the step. At an episode's end, its final one.
        action_mask: Before the step. None if the env has none.
        valid: With several agents, False for one that was not in the episode. Otherwise None.
    """

    observation: Observation
    action: EnvAction
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_observation: Observation
    action_mask: np.ndarray | None
    valid: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class _DeployedActor(Actor):
    """One member as `policy.step` runs it: it stacks frames and repeats actions by itself."""

    acting: Acting
    params: Params
    seed: Array
    greedy: bool

    def start(self, timestep: TimeStep) -> ActorState:
        carry = jnp.zeros((*timestep.reward.shape, self.acting.carry_width), jnp.float32)
        return ActorState(timestep, carry if carry.size else None)

    def draw_noise(self, clock: Clock, slot_index: Array, length: int) -> Noise:
        return draw_by_slot(lambda key: jax.random.split(key, length), self.seed, clock, slot_index)

    def act(self, state: ActorState, noise: Noise) -> tuple[Decision, ActorState]:
        inputs = index_tree(inputs_of(index_tree(state, 0)), 0)
        carry = (
            None if inputs.first is None else jnp.where(inputs.first[:, None], 0.0, inputs.memory)
        )
        given = PolicyInput(inputs.observation, inputs.action_mask, carry)
        stepped = self.acting.step(self.params, given, None if self.greedy else noise[0, 0])
        action, carry = index_tree(stepped, None)
        return Decision(action), state._replace(memory=carry)

    def to_env(self, action: Array) -> Array:
        return action


def collect(
    run: Trained, member: int, env: StandardEnv, steps: int, greedy: bool, seed: int
) -> Rollout:
    """The steps of the run's chosen team. Any others play with the same member's policies.

    The policies repeat actions and stack frames, so `env` must not. Resets are left out.
    """
    team = env.teams[run.team]

    def actors(lineup: Lineup, env_index: Array) -> dict[str, Actor]:
        return {
            name: _DeployedActor(
                acting=Acting.of(x, member),
                params=index_tree(lineup.learners[name].params, 0),
                seed=x.as_team.seed(lineup.seed),
                greedy=greedy,
            )
            for name, x in run.everyone.items()
        }

    def summarize(played: rollout.Rollout[None]) -> tuple[TimeStep, Array]:
        action = played.steps.teams[run.team].decision.action[:, 0]
        return index_tree(played.timesteps(run.team), 0), action

    lineup = episodes.with_unused_seeds(index_tree(run.lineup, [member]), seed)
    blocks = Blocks(env, actors, summarize).play(lineup, np.zeros(1, np.int32))
    parts: list[tuple[TimeStep, Array, TimeStep]] = []
    while sum(len(action) for _, action, _ in parts) < steps:
        timesteps, action = next(blocks)
        before, after = index_tree(timesteps, slice(-1)), index_tree(timesteps, slice(1, None))
        spaces.check_in_range(team.frame_space, index_tree(before.observation, ~before.done))
        is_real = ~before.done if after.waiting is None else ~before.done & ~after.waiting
        parts.append(index_tree((before, action, after), is_real.any(1)))
    agent = 0 if team.num_agents == 1 else slice(None)
    before, action, after = jax.tree.map(lambda *x: np.concatenate(x)[:steps, agent], *parts)
    observation, next_observation = (
        x.observation["observation"] if run.stored.flags["agent_index"] else x.observation
        for x in (before, after)
    )
    fields = dict(
        observation=observation,
        action=spaces.as_host_action(team.action_space, action),
        reward=after.reward if after.score is None else after.score,
        terminated=after.terminated,
        truncated=after.truncated,
        next_observation=next_observation,
        action_mask=before.action_mask,
        valid=None if team.num_agents == 1 else ~before.done,
    )
    return Rollout(**fields)
