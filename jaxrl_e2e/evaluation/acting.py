"""A trained member as one pure function of raw observations, for policies and ONNX files.

Its carry is a vector of floats for each slot, all zeros at an episode's start. That holds the
network's memory, the stack of frames, the action being repeated, and how often that has been given.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.trees import index_tree, select_rows
from jaxrl_e2e.core.types import Array, Clock, Inputs, Noise, Observation, Params
from jaxrl_e2e.evaluation.trained import Trained
from jaxrl_e2e.networks import frames, selection
from jaxrl_e2e.networks.model import Model


class PolicyInput(NamedTuple):
    """[N, ...] What a policy is given at one step.

    Attributes:
        observation: One frame. The parts that only the critic sees may be missing.
        action_mask: [N, choices], or None if all actions are legal.
        carry: [N, carry_width], or None if the policy has none.
    """

    observation: Observation
    action_mask: Array | None
    carry: Array | None


@dataclasses.dataclass(frozen=True)
class Acting:
    """One member's agent and model, inside the wrappers that it was trained with."""

    agent: Agent
    model: Model
    frame_space: spaces.Space
    frame_stack: int
    action_repeat: int

    @classmethod
    def of(cls, run: Trained, member: int) -> "Acting":
        bound = run.member(member)
        return cls(
            agent=bound.agent,
            model=bound.model,
            frame_space=run.spaces.frame,
            frame_stack=run.stored.flags["frame_stack"],
            action_repeat=run.stored.flags["action_repeat"],
        )

    @property
    def actor_space(self) -> spaces.Space:
        """The parts of a frame that acting needs."""
        return selection.actor_space(self.frame_space, self.agent.critic_obs)

    @property
    def _widths(self) -> list[int]:
        """Of the memory, the action, the count, and the stack of each part of the observation."""
        stacks, repeats = self.frame_stack > 1, self.action_repeat > 1
        action = math.prod(self.model.head.space.shape) if repeats else 0
        parts = spaces.leaves(self.model.observation_space) if stacks else []
        return [
            self.model.memory_width,
            action,
            int(stacks or repeats),
            *(x.low.size for x in parts),
        ]

    @property
    def carry_width(self) -> int:
        return sum(self._widths)

    def inputs(self, given: PolicyInput) -> Inputs:
        """[1, N, ...] What the network gets."""
        model, rows = self.model, len(jax.tree.leaves(given.observation)[0])
        observation = _completed(self.frame_space, given.observation, rows)
        first = None
        memory = None
        if given.carry is not None:
            first, (kept, _, _, *stack) = ~(given.carry != 0).any(1), self._split(given.carry)
            if model.memory_width:
                memory = select_rows(
                    first, model.initial_memory((rows,)), model.unflatten_memory(kept)
                )
            if stack:
                space, floats = model.observation_space, jax.tree.map(jnp.float32, observation)
                before = jax.tree.unflatten(jax.tree.structure(space), stack)
                pushed = frames.push(space, before, floats, first)
                observation = spaces.map_leaves(
                    lambda _, to, x: x.astype(to.stored_dtype), space, pushed
                )
        first = None if memory is None else first
        return index_tree(Inputs(observation, given.action_mask, first, memory), None)

    def step(
        self, params: Params, given: PolicyInput, key: Array | None = None
    ) -> tuple[Array, Array | None]:
        """The env's actions and the next carry. Without a key the actions are greedy."""
        inputs, head = self.inputs(given), self.model.head
        rows = len(jax.tree.leaves(given.observation)[0])
        action, _, memory = self.agent.act(self.model, params, inputs, self._noise(key, rows))
        action = head.to_env(action[0])
        if given.carry is None:
            return action, None
        _, holds, counts, *stack = self._widths
        parts = [] if memory is None else [self.model.flatten_memory(index_tree(memory, 0))]
        parts += ([action] if holds else []) + [jnp.ones(rows)] * counts
        parts += [x[0] for x in jax.tree.leaves(inputs.observation)] if stack else []
        carry = jnp.concatenate([x.reshape(rows, -1).astype(jnp.float32) for x in parts], 1)
        if not holds:
            return action, carry
        before = self._split(given.carry)
        is_held = (before[2] > 0) & (before[2] < self.action_repeat)
        counted = [x for x in (*before[:2], before[2] + 1, *before[3:]) if x.shape[1]]
        carry = jnp.where(is_held, jnp.concatenate(counted, 1), carry)
        return self._split(carry)[1].reshape(action.shape).astype(action.dtype), carry

    def _split(self, carry: Array) -> list[Array]:
        ends = np.cumsum(self._widths).tolist()
        return [carry[:, end - width : end] for end, width in zip(ends, self._widths, strict=True)]

    def _noise(self, key: Array | None, rows: int) -> Noise:
        def of_slot(key: Array) -> Noise:
            return self.agent.noise(self.model.head, key, 1, Clock.finished())

        if key is not None:
            return jax.vmap(of_slot, out_axes=1)(jax.random.split(key, rows))
        shapes = jax.eval_shape(lambda: of_slot(jax.random.key(0)))
        return jax.tree.map(lambda x: jnp.zeros((1, rows, *x.shape[1:]), x.dtype), shapes)


def _completed(space: spaces.Space, given: Observation, rows: int) -> Observation:
    """An observation with zeros for the parts that are missing."""
    if not isinstance(space, dict | tuple):
        return jnp.zeros((rows, *space.shape), space.stored_dtype) if given is None else given
    given = dict(enumerate(given)) if isinstance(given, tuple) else given or {}
    if isinstance(space, dict):
        return {key: _completed(part, given.get(key), rows) for key, part in space.items()}
    return tuple(_completed(part, given.get(i), rows) for i, part in enumerate(space))
