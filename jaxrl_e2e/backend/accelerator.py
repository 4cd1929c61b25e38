"""Tuning for GPUs and TPUs. It rests on the kernel launches that the CUDA compiler shows.

The thresholds are estimates from an H100's data sheet. None has been timed on a card.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_e2e.backend.mesh import MeshAxes
from jaxrl_e2e.backend.tuning import PerfConfig, Tuning, Workload
from jaxrl_e2e.core.types import Array

# XLA would abort once a card has waited 40 s for another at their first all-reduce, as it may for a
# slow simulator. It ignores this as an option of one compilation.
XLA_FLAGS: dict[str, str | int] = {"xla_gpu_first_collective_call_terminate_timeout_seconds": 10**6}
# A gradient step with this many multiplications in its forward pass takes as long as its launches.
_PRODUCTS_TO_FILL = 3e8
_LEAST_SAMPLES = 256  # On a device, to repay the all-reduce of weights that they each pass once.
_SLOTS_TO_FILL = 8192  # An env may be the larger part of the work.
_ACTIVATION_BYTES = 4e9  # Of all members on a device. A quarter of the smallest card or chip.
_MOST_UNROLLED = 8
_UNROLLED_OPERATIONS = 5000  # More would take over twice as long to compile.
_UNROLLED_ELEMENTS = 2**32  # With more, launches are a small share, and a block takes much memory.
_THIN = 8  # Inputs or outputs of a dense layer.


class AcceleratorTuning(Tuning):
    """Few kernels: members are batched, and a minibatch is sliced only to bound its memory."""

    joins_torsos = True
    takes_variance_in_one_pass = False
    initializes_in_turn = False
    env_groups = 2
    trials_per_worker = 16

    def configure(self, workload: Workload, axes: MeshAxes | None = None) -> PerfConfig:
        axes = axes or MeshAxes()
        members = workload.members // axes.member
        samples_to_fill = math.ceil(_PRODUCTS_TO_FILL / workload.products)
        devices = max(
            workload.members * workload.minibatch_samples / max(samples_to_fill, _LEAST_SAMPLES),
            workload.slots / _SLOTS_TO_FILL,
        )
        unroll = min(
            _MOST_UNROLLED,
            _UNROLLED_OPERATIONS / workload.step_operations,
            _UNROLLED_ELEMENTS / (workload.step_elements * members / axes.data),
        )
        return PerfConfig(
            act_in_turn=False,
            learn_in_turn=False,
            slice_samples=max(int(_ACTIVATION_BYTES / (members * workload.sample_bytes)), 1),
            overlap_samples=math.ceil(samples_to_fill / members),
            max_data_devices=max(
                min(int(devices), workload.minibatch_samples // _LEAST_SAMPLES), 1
            ),
            compiler_options={},
            max_devices=max(int(devices), 1),
            unroll=1 if workload.is_hosted else max(int(unroll), 1),
        )

    def defers_values(self, num_envs: int) -> bool:
        return True

    def dense_product(self, x: Array, kernel: Array, *args: Any, **kwargs: Any) -> Array:
        """A thin product is written as a sum, which joins the kernels before and after it."""
        if min(kernel.shape) > _THIN or x.dtype != jnp.float32:
            return super().dense_product(x, kernel, *args, **kwargs)
        if len(kernel) <= _THIN:
            return _few_inputs_product(x, kernel)
        return (x[..., None, :] * kernel.T).sum(-1)


@jax.custom_jvp
def _few_inputs_product(x: Array, kernel: Array) -> Array:
    return functools.reduce(jnp.add, (x[..., i, None] * row for i, row in enumerate(kernel)))


@_few_inputs_product.defjvp
def _few_inputs_tangent(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    """The sum's own gradient would take a kernel for each input."""
    (x, kernel), (dx, dkernel) = primals, tangents
    return _few_inputs_product(x, kernel), dx @ kernel + x @ dkernel
