"""Behaviour cloning, by which any agent can learn from demonstrations."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_e2e.agents.parts import minibatches, transitions
from jaxrl_e2e.agents.parts.transitions import Transitions, Window
from jaxrl_e2e.core.types import Array, Clock, Minibatches, Params, Shard
from jaxrl_e2e.networks.heads import BoxHead
from jaxrl_e2e.networks.model import Model

_MINIBATCH_SIZE = 256
_LONGEST_SEQUENCE = 32


def logged_ages(shard: Shard, samples: int) -> Array:
    """[samples, N] Uniformly random ones."""
    return jax.vmap(
        lambda key: jax.random.randint(key, (samples,), 0, shard.logs.size, jnp.int32), out_axes=1
    )(shard.keys)


def draw(model: Model, shard: Shard, steps: int, rollout_length: int) -> Minibatches:
    """So many minibatches of logged inputs and actions. Their rewards and discounts are zeros."""
    has_memory, length = model.memory_width > 0, min(rollout_length, _LONGEST_SEQUENCE)
    window = Window(burn_in=length, learned=length) if has_memory else Window()
    size = math.ceil(_MINIBATCH_SIZE / window.learned)
    samples = steps * minibatches.samples_per_slot(shard, size)
    read = shard.logs.steps(window.ages(logged_ages(shard, samples)), 1, has_memory)
    read = transitions.with_empty_memory(model, read)
    valid = read.is_taken[..., 0] & window.is_learned(samples)
    zeros = jnp.zeros(valid.shape, jnp.float32)
    data = Transitions(read.inputs, read.action, zeros, zeros, read.next_inputs, valid)
    return minibatches.equal_shares(data, shard, size, window.length)


def loss(agent: Any, model: Model, params: Params, batch: Transitions) -> Array:
    """[L, B] The squared error of the greedy action in a box, and else the negative likelihood.

    A spread that was fitted to a controller without noise would leave nothing to explore with.
    """
    head = model.head
    if not isinstance(head, BoxHead):
        fixed = jax.lax.stop_gradient({n: x for n, x in params.items() if n == "log_std"})
        return -head.log_prob(model(params | fixed, batch.inputs).logits, batch.action)
    shapes = jax.eval_shape(lambda: agent.noise(head, jax.random.key(0), 1, Clock.finished()))
    greedy = jax.tree.map(lambda x: jnp.zeros((*batch.valid.shape, *x.shape[1:]), x.dtype), shapes)
    action = agent.act(model, params, batch.inputs, greedy)[0]
    return ((action - batch.action) ** 2).sum(-1)
