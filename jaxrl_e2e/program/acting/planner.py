"""Choosing each move by a tree search, with the env as its own model (Danihelka et al. 2022).

mctx keeps one outcome for each move. So in a random env the simulations are divided among several
trees, each with a future of its own, and the values of the first moves are averaged over them.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.agents.base import PRIOR_TEMPERATURE
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.trees import flatten, index_tree
from jaxrl_e2e.core.types import Array, Clock, EnvState, Noise, Plan, TimeStep
from jaxrl_e2e.networks.heads import ILLEGAL
from jaxrl_e2e.program.acting.actors import Actor, Decision, PolicyActor, draw_by_slot, inputs_of
from jaxrl_e2e.program.acting.teams import ByTeam, with_timestep
from jaxrl_e2e.program.members import map_members
from jaxrl_e2e.program.state import ActorState, Lineup
from jaxrl_e2e.program.team import Team, TeamMember
from jaxrl_e2e.system.errors import require

_MOST_CONSIDERED = 16  # Of the actions at the root.
# Action values, scaled from 0 to 1, are added to the logits with a weight that grows with visits.
_VALUE_WEIGHT, _FIRST_VISITS = 0.1, 50
# Values that differ by less are not stretched to that scale, which would mostly magnify noise.
_LEAST_SPREAD = 1.0


class _Node(NamedTuple):
    """[trees, ...] A position: the env's state, the actor's after it has looked, and a key."""

    env: EnvState
    actor: ActorState
    key: Array


class _Predictor(PolicyActor):
    """Takes no action. Its record is the prior logits of all actions, and the value."""

    def act(self, state: ActorState, noise: Noise) -> tuple[Decision, ActorState]:
        def of_member(member: TeamMember, state: ActorState) -> tuple:
            agent, model = self.team.bind(member)
            logits, value, memory = model(member.learner.params, inputs_of(state))[:3]
            prior = jnp.where(logits > ILLEGAL, agent.prior_logits(logits), ILLEGAL)
            prior = _joint(model.head.space, jax.nn.log_softmax(prior))
            return index_tree(((prior, value), memory), 0)

        record, memory = map_members(of_member, self.members, state)
        return Decision(jnp.zeros(()), record), state._replace(memory=memory)


@dataclasses.dataclass(frozen=True)
class Planner(Actor):
    """A policy's network guides the search. Its record of a step is a `Plan`.

    Attributes:
        policy: Has the network and its weights. If it is greedy, the search adds no noise.
        env: The one that is played.
        simulations: For each move.
        noise_scale: Of the Gumbel noise on the first move's logits. Training explores with 1. The
            default undoes that of `Agent.prior_logits`, so a search that finds no difference
            between the moves samples them as the policy would.
    """

    policy: PolicyActor
    env: ProgramEnv
    simulations: int
    noise_scale: float = 1 / PRIOR_TEMPERATURE

    @property
    def plans(self) -> bool:
        return True

    def by_seat(self) -> Actor:
        return self  # The search needs both players' memories.

    def _predictor(self, members: TeamMember) -> Actor:
        predictor = _Predictor(self.policy.team, members)
        return predictor.by_seat() if self.env.has_turns else predictor

    def start(self, timestep: TimeStep) -> ActorState:
        return self._predictor(self.policy.members).start(timestep)

    def draw_noise(self, clock: Clock, slot_index: Array, length: int) -> Noise:
        seed = self.policy.members.seed
        return draw_by_slot(lambda key: jax.random.split(key, length), seed, clock, slot_index)

    def act(self, state: ActorState, noise: Noise) -> tuple[Decision, ActorState]:
        return map_members(
            self._plan, self.policy.members, state, noise, in_turn=self.policy.in_turn
        )

    def to_env(self, action: Array) -> Array:
        return self.policy.to_env(action)

    def _predict(self, member: TeamMember, state: ActorState) -> tuple[Array, Array, ActorState]:
        """[N, ...] The prior logits, the value, and the state with the next memory."""
        decision, state = self._predictor(index_tree(member, None)).act(
            index_tree(state, None), None
        )
        (prior, value), state = index_tree((decision.record, state), 0)
        return prior, value, state

    def _plan(
        self, member: TeamMember, state: ActorState, keys: Array
    ) -> tuple[Decision, ActorState]:
        mctx, space = require("mctx", "planning"), self.policy.team.model.head.space
        prior, value, after = self._predict(member, state._replace(env=None))
        (slots, actions), is_illegal = prior.shape, prior < ILLEGAL / 2
        considered = min(actions, _MOST_CONSIDERED)
        is_random = self.env.as_model().is_random
        trees = max(math.isqrt(2 * self.simulations // considered), 1) if is_random else 1
        keys = jax.vmap(lambda key: jax.random.split(key, 1 + trees))(keys)
        gumbel = jax.vmap(lambda key: jax.random.gumbel(key, (actions,), jnp.float32))(keys[:, 0])
        noisy = prior if self.policy.greedy else prior + self.noise_scale * gumbel

        # mctx would draw its noise for the whole batch, which would make it depend on the mesh.
        for_each_tree = functools.partial(jax.tree.map, lambda x: x.repeat(trees, 0))
        root = _Node(for_each_tree(state.env), for_each_tree(after), flatten(keys[:, 1:]))
        tree = mctx.gumbel_muzero_policy(
            params=member,
            rng_key=jax.random.key(0),
            root=mctx.RootFnOutput(
                prior_logits=for_each_tree(noisy), value=for_each_tree(value), embedding=root
            ),
            recurrent_fn=self._expand,
            num_simulations=self.simulations // trees,
            invalid_actions=for_each_tree(is_illegal),
            qtransform=functools.partial(
                mctx.qtransform_completed_by_mix_value,
                value_scale=_VALUE_WEIGHT,
                maxvisit_init=_FIRST_VISITS,
                epsilon=_LEAST_SPREAD,
            ),
            max_num_considered_actions=considered,
            gumbel_scale=0.0,
        ).search_tree.summary()
        visits, q = (x.reshape(slots, trees, actions) for x in (tree.visit_counts, tree.qvalues))
        is_finalist = (visits == visits.max(2, keepdims=True)).any(1)
        q, bonus = _action_values(prior, value, visits.sum(1), (visits * q).sum(1))
        policy = jax.nn.softmax(prior + bonus)
        action = jnp.where(is_finalist, noisy + bonus, -jnp.inf).argmax(1)
        # Nothing is searched beyond an episode's end, but a time limit bootstraps from there.
        value = jnp.where(state.timestep.done, value, (policy * q).sum(1))
        plan = Plan(policy=_marginals(space, policy), value=value)
        return Decision(_choices(space, action), plan), after

    def _expand(
        self, member: TeamMember, _: Array, action: Array, node: _Node
    ) -> tuple[Any, _Node]:
        """One simulated step, in the network's units of value. An episode's end is never left."""
        agent, model = self.policy.team.bind(member)
        action, before = _choices(model.head.space, action), node.actor.timestep
        # All moves at one depth share a key, so that luck does not decide between them.
        step_key, key = jax.vmap(jax.random.split, out_axes=1)(node.key)
        env_state, timestep = self.env.as_model().step(node.env, self.to_env(action), step_key)
        prior, value, actor = self._predict(member, with_timestep(self.env, node.actor, timestep))
        reward = timestep.reward
        if model.reward_scaler is not None:
            reward = model.reward_scaler.center(reward, timestep.terminated, agent.gamma)
        discount = agent.gamma * jnp.ones_like(reward)
        if timestep.player is not None:
            discount = jnp.where(timestep.player == before.player, discount, -discount)
        is_cut = timestep.truncated & ~timestep.terminated
        reward = model.scale_reward(reward) + jnp.where(is_cut, discount * value, 0.0)
        is_over = before.done | timestep.done
        output = require("mctx", "planning").RecurrentFnOutput(
            reward=jnp.where(before.done, 0.0, reward),
            discount=jnp.where(is_over, 0.0, discount),
            prior_logits=jnp.where(is_over[:, None], 0.0, prior),
            value=jnp.where(is_over, 0.0, value),
        )
        actor = actor._replace(timestep=actor.timestep._replace(terminated=is_over))
        return output, _Node(env_state, actor, key)


def _action_values(prior: Array, value: Array, visits: Array, total: Array) -> tuple[Array, Array]:
    """[N, actions] Each action's value, and what that adds to its logit (equations 8 and 33).

    One that was not tried gets a mixture of the network's value and those of the others.
    """
    q, count = total / jnp.maximum(visits, 1), visits.sum(1, keepdims=True)
    of_tried = (jax.nn.softmax(prior, where=visits > 0) * q).sum(1, keepdims=True)
    q = jnp.where(visits > 0, q, (value[:, None] + count * of_tried) / (1 + count))
    gain = q - q.min(1, keepdims=True)
    scaled = gain / jnp.maximum(gain.max(1, keepdims=True), _LEAST_SPREAD)
    return q, _VALUE_WEIGHT * (_FIRST_VISITS + visits.max(1, keepdims=True)) * scaled


def _choices(space: Any, action: Array) -> Array:
    """The numbers [N] of combinations as actions, which may have several choices."""
    action = jnp.stack(jnp.unravel_index(action, space.n.ravel()), 1) if space.shape else action
    return action.astype(jnp.int32)


def _combinations(space: Any) -> np.ndarray:
    """[choices, actions] The value of each choice in every combination."""
    return np.indices(space.n.ravel()).reshape(space.n.size, -1)


def _joint(space: Any, log_prob: Array) -> Array:
    """[..., actions] For every combination of several choices, the sum of theirs."""
    if not space.shape:
        return log_prob
    return log_prob[..., np.arange(space.n.size)[:, None], _combinations(space)].sum(-2)


def _marginals(space: Any, policy: Array) -> Array:
    """Probabilities of combinations [N, actions] as those of each choice, shaped as its logits."""
    if not space.shape:
        return policy
    codes = jax.nn.one_hot(_combinations(space), space.n.max(), dtype=jnp.float32)
    return jnp.einsum("na,cav->ncv", policy, codes, precision="highest")


def in_training(
    env: ProgramEnv, teams: Mapping[str, Team], lineup: Lineup, in_turn: bool = False
) -> ByTeam:
    """Each team's policy, within a search if its agent asks for one."""

    def actor(team: Team) -> Actor:
        policy = PolicyActor(team, team.members(lineup), in_turn)
        simulations = team.agent.search_simulations
        return Planner(policy, env, simulations, noise_scale=1.0) if simulations else policy

    return ByTeam.of(env, lineup.seed, {name: actor(team) for name, team in teams.items()})
