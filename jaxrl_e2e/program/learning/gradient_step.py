"""Gradient steps, for every agent.

Losses are summed over valid samples and divided once, so a step can be cut into slices, and spread
over devices, and come out the same.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxrl_e2e.agents import checks
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.backend.mesh import MeshAxes
from jaxrl_e2e.core.trees import select
from jaxrl_e2e.core.types import Array, Clock, OptimizerState, Params, Samples, Target
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.program.learning import optimizers
from jaxrl_e2e.program.metrics import Mean, Metrics
from jaxrl_e2e.program.state import LearnerState
from jaxrl_e2e.system.errors import UsageError

KL, STEPS_TAKEN = "approx_kl", "gradient_steps_taken"


class LearnerCarry(NamedTuple):
    """What passes from one gradient step to the next.

    Attributes:
        weights: As the optimiser packs them: if it can, into one vector.
        optimizer: Its state.
        target: The agent's target weights.
        sums: [1 + diagnostics] The valid samples so far, then the sum of each diagnostic.
        norms: [2] The gradient steps so far, and the sum of their gradients' norms.
        rate_factor: Multiplies the learning rate, under the adaptive schedule.
        is_stopped: Whether the KL divergence has ended this update. None if it cannot.
        feedback: [2, L, columns] How often each sample has been used, and the sum of its
            `Layout.feedback`. None if that is not needed.
    """

    weights: Params
    optimizer: OptimizerState
    target: Target
    sums: Array
    norms: Array
    rate_factor: Array | None
    is_stopped: Array | None
    feedback: Array | None

    @classmethod
    def start(
        cls, agent: Agent, learner: LearnerState, data: Samples, layout: "Layout"
    ) -> "LearnerCarry":
        return cls(
            weights=optimizers.for_agent(agent, learner.params).pack(learner.params),
            optimizer=learner.optimizer,
            target=learner.target,
            sums=jnp.zeros(1 + len(layout.diagnostics), jnp.float32),
            norms=jnp.zeros(2, jnp.float32),
            rate_factor=learner.rate_factor,
            is_stopped=jnp.bool_(False) if stops_early(agent) else None,
            feedback=jnp.zeros((2, *data.valid.shape), jnp.float32) if layout.feedback else None,
        )

    def store_in(self, agent: Agent, learner: LearnerState) -> LearnerState:
        return learner._replace(
            params=optimizers.for_agent(agent, learner.params).unpack(self.weights),
            optimizer=self.optimizer,
            target=self.target,
            rate_factor=self.rate_factor,
        )

    def metrics(self, names: list[str]) -> Metrics:
        """`names` are those of the diagnostics."""
        metrics = {name: Mean(self.sums[1 + i], self.sums[0]) for i, name in enumerate(names)}
        metrics["grad_norm"] = Mean(self.norms[1], self.norms[0])
        return metrics | {STEPS_TAKEN: Mean(self.norms[0], jnp.float32(1))}


def stops_early(agent: Agent) -> bool:
    return agent.kl_target is not None and agent.lr_schedule != "adaptive"


class GradientSums(NamedTuple):
    """Sums over some samples of a minibatch: of their gradients, and as in `LearnerCarry`."""

    gradient: Params
    sums: Array
    feedback: Array | None

    def add(self, other: "GradientSums") -> "GradientSums":
        return jax.tree.map(jnp.add, self, other)


class Layout(NamedTuple):
    """What the gradient steps of all members and updates have in common.

    Attributes:
        axes: Of the mesh.
        total_slots: Of a member.
        steps_per_update: Gradient steps.
        diagnostics: Their names, in the order of `LearnerCarry.sums`.
        slice_width: The most columns whose gradient is taken at once.
        feedback: The diagnostic that is kept for each sample, if any.
    """

    axes: MeshAxes
    total_slots: int
    steps_per_update: int
    diagnostics: list[str]
    slice_width: int
    feedback: str | None = None

    def sample_ids(self, index: Array) -> Array:
        """Columns of a device's data, numbered as they would be if one device held all slots."""
        slots = self.axes.local_indices(self.total_slots)
        return index // len(slots) * self.total_slots + slots[0] + index % len(slots)


@dataclasses.dataclass(frozen=True)
class GradientStep:
    """The parts of one member's gradient step, on one update's data.

    Attributes:
        agent: With the member's floats.
        model: With its normalisers, and this update's key.
        learner: As it was before this update's steps.
        data: [L, columns, ...] All of this update, of which each step takes some columns.
        clock: How far training has come.
        layout: What all gradient steps have in common.
    """

    agent: Agent
    model: Model
    learner: LearnerState
    data: Samples
    clock: Clock
    layout: Layout

    @functools.cached_property
    def _optimizer(self) -> optimizers.VectorOptimizer:
        return optimizers.for_agent(self.agent, self.learner.params)

    def run(self, carry: LearnerCarry, indices: Array) -> LearnerCarry:
        """Take one step for each row of `indices`: [steps, width]."""

        def step(carry: LearnerCarry, index: Array) -> tuple[LearnerCarry, None]:
            return self.apply(carry, self.gradient(carry, self.params(carry), index)), None

        return lax.scan(step, carry, indices)[0]

    def params(self, carry: LearnerCarry) -> Params:
        """The weights as a tree. That copies them all, so it is done once for a step's slices."""
        return self._optimizer.unpack(carry.weights)

    def zeros(self, carry: LearnerCarry) -> GradientSums:
        like = GradientSums(self.learner.params, carry.sums, carry.feedback)
        return jax.tree.map(jnp.zeros_like, like)

    def _number(self, carry: LearnerCarry) -> Array:
        """Of the next gradient step, within the run."""
        return self.clock.update * self.layout.steps_per_update + carry.norms[0].astype(jnp.int32)

    def loss(
        self, carry: LearnerCarry, params: Params, batch: Samples, index: Array
    ) -> dict[str, Array]:
        """`loss_per_sample`, for these columns of the data."""
        model = dataclasses.replace(
            self.model,
            target=carry.target,
            clock=self.clock,
            key=jax.random.fold_in(self.model.key, carry.norms[0].astype(jnp.int32)),
            step=self._number(carry),
            sample_ids=self.layout.sample_ids(index),
            sequence_length=len(batch.valid),
        )
        return loss_per_sample(self.agent, model, params, batch)

    def gradient(self, carry: LearnerCarry, params: Params, index: Array) -> GradientSums:
        """The sums over these columns of the data."""

        def total_loss(params: Params, batch: Samples, index: Array) -> tuple[Array, Array]:
            named = self.loss(carry, params, batch, index)
            table = jnp.where(batch.valid, jnp.stack([batch.valid, *named.values()]), 0.0)
            weighted = named["loss"] * self.agent.loss_weight(batch)
            return jnp.where(batch.valid, weighted, 0.0).sum(), table

        def of_slice(index: Array) -> GradientSums:
            batch = jax.tree.map(lambda x: jnp.take(x, index, 1, mode="clip"), self.data)
            batch = batch._replace(valid=batch.valid & (index >= 0))
            gradient, table = jax.grad(total_loss, has_aux=True)(params, batch, index)
            return GradientSums(gradient, table.sum((1, 2)), self._feedback(table, index))

        if len(index) <= self.layout.slice_width:
            return of_slice(index)
        slices = split_indices(index, math.ceil(len(index) / self.layout.slice_width))
        return lax.scan(lambda sums, i: (sums.add(of_slice(i)), None), self.zeros(carry), slices)[0]

    def _feedback(self, table: Array, index: Array) -> Array | None:
        """As in `LearnerCarry`, from the table [1 + diagnostics, L, width] of these columns."""
        if self.layout.feedback is None:
            return None
        rows = jnp.stack([table[0], table[1 + self.layout.diagnostics.index(self.layout.feedback)]])
        return jnp.zeros((2, *self.data.valid.shape), jnp.float32).at[:, :, index].add(rows)

    def apply(self, carry: LearnerCarry, local: GradientSums) -> LearnerCarry:
        """Add up a minibatch's sums over the devices, clip the gradient, and take the step."""
        agent, pack, number = self.agent, self._optimizer.pack, self._number(carry)
        gradient, sums = self.layout.axes.psum_as_one((pack(local.gradient), local.sums))
        samples = sums[0]
        carry = self._watch_kl(carry, sums)
        if trainable := agent.trainable(number):
            gradient = gradient | {
                name: optax.tree.scale(x, gradient[name]) for name, x in trainable.items()
            }
        scale = 1 / jnp.maximum(samples, 1.0) if agent.loss_reduction == "mean" else 1.0
        norm = (
            jnp.sqrt(functools.reduce(jnp.add, (jnp.vdot(x, x) for x in jax.tree.leaves(gradient))))
            * scale
        )
        limit = agent.max_grad_norm
        scale *= jnp.where((limit > 0) & (norm > limit), limit / norm, 1.0)
        factor = optimizers.schedule(agent, self.clock, carry.rate_factor)
        weights, optimizer = self._optimizer.step(
            carry.weights,
            jax.tree.map(lambda x: x * scale, gradient),
            carry.optimizer,
            factor,
            trainable,
        )
        params = self._optimizer.unpack(weights)
        if (projected := agent.constrain(params)) is not params:
            params = checks.like(agent, "constrain", projected, params)
            weights = pack(params)
        target = agent.update_target(params, carry.target, number)
        stepped = carry._replace(
            weights=weights,
            optimizer=optimizer,
            target=checks.like(agent, "update_target", target, carry.target),
            sums=carry.sums + sums,
            norms=carry.norms + jnp.stack([1.0, norm]),
            feedback=jax.tree.map(jnp.add, carry.feedback, local.feedback),
        )
        # Adam would move even on a zero gradient.
        is_taken = samples > 0 if carry.is_stopped is None else (samples > 0) & ~carry.is_stopped
        return select(is_taken, stepped, carry)

    def _watch_kl(self, carry: LearnerCarry, sums: Array) -> LearnerCarry:
        """Stop, or adapt the learning rate, by a minibatch's KL divergence before its step."""
        if (target := self.agent.kl_target) is None:
            return carry
        if KL not in self.layout.diagnostics:
            name = type(self.agent).__name__
            raise UsageError(f"--target_kl needs the diagnostic '{KL}' from {name}.loss.")
        kl = sums[1 + self.layout.diagnostics.index(KL)] / jnp.maximum(sums[0], 1.0)
        if carry.rate_factor is None:
            return carry._replace(is_stopped=(kl > target) | jnp.bool_(carry.is_stopped))
        has_moved = (carry.norms[0] + self.agent.policy_lag > 0) & (sums[0] > 0)
        adapted = optimizers.adapt(self.agent, carry.rate_factor, kl, target)
        return carry._replace(rate_factor=jnp.where(has_moved, adapted, carry.rate_factor))


def loss_per_sample(agent: Agent, model: Model, params: Params, batch: Samples) -> dict[str, Array]:
    """The agent's loss and diagnostics in order of name, each with one float per sample."""
    result = agent.loss(model, params, batch)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise UsageError(f"{type(agent).__name__}.loss must return (loss, dict of diagnostics).")
    named, shape = {**result[1], "loss": result[0]}, batch.valid.shape
    for name, x in named.items():
        # A scalar loss has been averaged over invalid rows, and within each slice and device.
        if jnp.shape(x) != shape and (name == "loss" or jnp.ndim(x)):
            raise UsageError(
                f"{type(agent).__name__}.loss returned '{name}' with shape {jnp.shape(x)}. Return "
                f"one value per sample, shaped as batch.valid {shape}; the learner averages them."
            )
    return {name: jnp.broadcast_to(jnp.float32(named[name]), shape) for name in sorted(named)}


def split_indices(index: Array, count: int) -> Array:
    """[..., width] as [..., count, ceil(width / count)], padded with -1."""
    width = math.ceil(index.shape[-1] / count)
    padding = [(0, 0)] * (index.ndim - 1) + [(0, count * width - index.shape[-1])]
    return jnp.pad(index, padding, constant_values=-1).reshape(*index.shape[:-1], count, width)
