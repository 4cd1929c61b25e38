"""Gradient steps on a team's demonstrations, before any env step.

They are the usual steps, with the agent's loss for pretraining. They come in blocks, whose random
keys follow from their number, so a run can stop and resume between any two.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.core.trees import index_tree, select
from jaxrl_e2e.core.types import Array, Clock, Shard
from jaxrl_e2e.networks import modes
from jaxrl_e2e.program.learning import optimizers
from jaxrl_e2e.program.learning.gradient_step import GradientStep, Layout, LearnerCarry
from jaxrl_e2e.program.learning.learn import any_not_finite
from jaxrl_e2e.program.members import Stream, member_key, slot_keys
from jaxrl_e2e.program.metrics import Mean
from jaxrl_e2e.program.state import LearnerState
from jaxrl_e2e.program.team import Team, TeamMember

BLOCK = 20  # Gradient steps.


class Pretrained(NamedTuple):
    """One member after a block. If its weights are not finite, they are not to be kept."""

    learner: LearnerState
    loss: Mean
    is_finite: Array


def num_blocks(agent: Agent) -> int:
    return math.ceil((agent.pretrain_steps or 0) / BLOCK)


def run_block(team: Team, layout: Layout, block: Array, member: TeamMember) -> Pretrained:
    """`layout` is that of the team's training. After the last block the optimiser starts anew."""
    agent, model = team.bind(member)
    blocks, axes = num_blocks(agent), layout.axes
    clock = Clock(block, jnp.float32(0), jnp.float32(0), decay=jnp.float32(block / blocks))
    index, key = (
        axes.local_indices(layout.total_slots),
        member_key(member.seed, Stream.LOSS, ~block),
    )
    shard = Shard(
        keys=slot_keys(member.seed, Stream.PRETRAIN, block, index),
        member_key=key,
        first_slot=index[0],
        total_slots=layout.total_slots,
        psum=axes.psum,
        clock=clock,
        replay=None,
        logs=team.read_logs(),
    )
    model = dataclasses.replace(model, clock=clock, key=key)
    data, indices = agent.pretraining_minibatches(model, shard, BLOCK)
    is_wanted = block * BLOCK + jnp.arange(BLOCK) < (agent.pretrain_steps or 0)

    agent, learner = _for_pretraining(agent), member.learner._replace(rate_factor=None)
    layout = layout._replace(steps_per_update=BLOCK, diagnostics=[], feedback=None)
    step = GradientStep(agent, model, learner, data, clock, layout)
    carry = LearnerCarry.start(agent, learner, data, layout)
    batch = index_tree(data, (slice(None), indices[0]))
    names = list(jax.eval_shape(lambda: step.loss(carry, learner.params, batch, indices[0])))
    step = dataclasses.replace(step, layout=layout._replace(diagnostics=names))
    carry = LearnerCarry.start(agent, learner, data, step.layout)
    carry = step.run(carry, jnp.where(is_wanted[:, None], indices, -1))

    learner = carry.store_in(agent, learner)._replace(rate_factor=member.learner.rate_factor)
    params = modes.with_statistics_of(member.learner.params, learner.params)
    if modes.has_statistics(params):
        params = model.with_batch_statistics(params, data.inputs, data.valid, axes.psum)
    learner = learner._replace(params=params)
    unused = optimizers.for_agent(agent, learner.params).init()
    return Pretrained(
        learner=learner._replace(optimizer=select(block + 1 == blocks, unused, learner.optimizer)),
        loss=carry.metrics(names)["loss"],
        is_finite=any_not_finite(ravel_pytree((carry.weights, carry.norms))[0]) == 0,
    )


def _for_pretraining(agent: Agent) -> Agent:
    """With the loss for that, a falling rate, and all of its weights learning in every step."""
    rate = agent.pretrain_learning_rate
    return agent.replace(
        loss=agent.pretraining_loss,
        trainable=lambda step: dict.fromkeys(agent.trainable(step), True),
        learning_rate=agent.learning_rate if rate is None else rate,
        lr_schedule="linear",
        lr_warmup_steps=0,
        target_kl=None,
    )
