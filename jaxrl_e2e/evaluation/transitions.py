"""A policy's consecutive steps in one env, as arrays."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.backend.rewrites import with_cpu_rewrites
from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.types import Array, Tree
from jaxrl_e2e.envs.wrappers import StandardEnv
from jaxrl_e2e.evaluation import episodes
from jaxrl_e2e.evaluation.acting import Acting, PolicyInput
from jaxrl_e2e.evaluation.trained import Trained
from jaxrl_e2e.program.members import index_tree
from jaxrl_e2e.program.rollout import inputs_of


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

    observation: Tree
    action: Tree
    reward: Tree
    terminated: Tree
    truncated: Tree
    next_observation: Tree
    action_mask: Tree
    valid: Tree


def collect(
    run: Trained, member: int, env: StandardEnv, steps: int, greedy: bool, seed: int
) -> Rollout:
    """The policy repeats actions and stacks frames, so `env` must not. Resets are left out."""
    acting, params = Acting.of(run, member), run.member(member).params
    members = episodes.with_unused_seeds(index_tree(run.members, [member]), seed)

    def step(carry: Tree, key: Array) -> tuple[Tree, Tree]:
        (state, before, memory), keys = carry, jax.random.split(key)
        observation, mask, _, _ = index_tree(inputs_of(before, None), 0)
        memory = None if memory is None else jnp.where(before.first[:, None], 0.0, memory)
        action, memory = acting.step(
            params, PolicyInput(observation, mask, memory), None if greedy else keys[0]
        )
        state, after = env.step(state, action, keys[1:])
        return (state, after, memory), (before, action, after)

    reset = jax.jit(
        with_cpu_rewrites(lambda: episodes.start(env, members, jnp.zeros(1, jnp.int32)))
    )
    block = jax.jit(
        with_cpu_rewrites(
            lambda carry, key: jax.lax.scan(step, carry, jax.random.split(key, episodes.BLOCK))
        )
    )
    memory = np.zeros((env.num_agents, acting.carry_width), np.float32)
    parts: list[Tree] = []
    carry, count = (*env.host.run_checked(reset), memory if memory.size else None), 0
    while count < steps:
        key = jax.random.fold_in(jax.random.key(members.seed[0]), len(parts))
        carry, rows = env.host.run_checked(block, carry, key)
        rows = jax.device_get(rows)
        spaces.check_in_range(env.frame_space, index_tree(rows[0].observation, ~rows[0].done))
        is_real = ~rows[0].done.all(1)
        parts.append(index_tree(rows, is_real))
        count += is_real.sum()
    agent = 0 if env.num_agents == 1 else slice(None)
    before, action, after = jax.tree.map(lambda *x: np.concatenate(x)[:steps, agent], *parts)
    observations = [
        x.observation["observation"] if run.stored.flags["agent_index"] else x.observation
        for x in (before, after)
    ]
    fields = dict(
        observation=observations[0],
        action=spaces.as_host_action(env.action_space, action),
        reward=after.reward if after.score is None else after.score,
        terminated=after.terminated,
        truncated=after.truncated,
        next_observation=observations[1],
        action_mask=before.action_mask,
        valid=None if env.num_agents == 1 else ~before.done,
    )
    return Rollout(**fields)
