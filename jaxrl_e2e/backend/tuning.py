"""Speed choices per platform. They change a new run's results by rounding at most."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

from jaxrl_e2e.backend.mesh import MeshAxes
from jaxrl_e2e.core.types import Array

_T = TypeVar("_T")
CompilerOptions = dict[str, Any]
HostFunction = Callable[..., Sequence[np.ndarray]]


class Workload(NamedTuple):
    """The size of a run, as far as tuning depends on it.

    Attributes:
        weights: Of one member's network.
        inputs: Of the network, per sample.
        has_convolutions: Whether it has any.
        members: Of the run.
        slots: Of all members together.
        minibatch_samples: Of one member's gradient step.
        is_hosted: Whether the envs run on the host.
        step_operations: In the trace of one env step, with the policy.
        step_elements: In their results, for one member.
        sample_bytes: Of the activations that the gradient of one sample needs.
    """

    weights: int
    inputs: int
    has_convolutions: bool
    members: int
    slots: int
    minibatch_samples: int
    is_hosted: bool
    step_operations: float
    step_elements: float
    sample_bytes: float

    @property
    def products(self) -> int:
        """Roughly, the multiplications in a forward pass of one sample."""
        return self.weights + (200 * self.inputs if self.has_convolutions else 0)


class PerfConfig(NamedTuple):
    """How one run's program is laid out.

    Attributes:
        act_in_turn: Whether members act one after another, rather than in one batched product.
        learn_in_turn: Whether they learn so.
        slice_samples: About the most samples whose gradient is taken at once.
        overlap_samples: The fewest whose gradient is taken between a `send` and its `recv`.
        max_data_devices: The most devices over which one member's envs are worth splitting.
        compiler_options: For XLA.
        max_devices: The most devices that the whole run is worth.
        unroll: The most env steps in one turn of the rollout's loop.
    """

    act_in_turn: bool
    learn_in_turn: bool
    slice_samples: int
    overlap_samples: int
    max_data_devices: int
    compiler_options: CompilerOptions
    max_devices: int = sys.maxsize
    unroll: int = 1


class Tuning:
    """One platform's choices. The defaults are plain JAX.

    Attributes:
        joins_torsos: Whether a dense actor and critic run as one batched product.
        takes_variance_in_one_pass: Whether layer normalisation does. XLA:GPU makes one kernel of
            the two-pass form, and three of this one.
        initializes_in_turn: Whether members get their first weights one after another, which are
            then the same to the bit in any group.
        env_groups: The default of `--env_groups`.
        trials_per_worker: The default of that flag of a search.
    """

    joins_torsos = False
    takes_variance_in_one_pass = True
    initializes_in_turn = True
    env_groups = 1
    trials_per_worker = 1

    def configure(self, workload: Workload, axes: MeshAxes | None = None) -> PerfConfig:
        """For a mesh with these axes. None before a mesh is chosen, or if there is none."""
        raise NotImplementedError

    def options_for_rare_calls(self) -> CompilerOptions | None:
        """Compiler options for a function that runs once, or once in a generation."""
        return None

    def evaluates_in_turn(self, episodes_at_once: int) -> bool:
        """Whether members act one after another when they are evaluated."""
        return False

    def defers_values(self, num_envs: int) -> bool:
        """Whether a dense, separate critic runs once on a whole rollout, and not at every step."""
        return num_envs <= 16

    def gains_by_bfloat16(self, width: int) -> bool:
        """Whether a dense network with layers of this width is known to be faster in bfloat16."""
        return False

    def dense_product(self, x: Array, kernel: Array, *args: Any, **kwargs: Any) -> Array:
        """`lax.dot_general`, as a dense layer calls it: on [..., in] and [in, out]."""
        return lax.dot_general(x, kernel, *args, **kwargs)

    def call_host(
        self, function: HostFunction, shapes: list[jax.ShapeDtypeStruct], *arguments: Array
    ) -> list[Array]:
        """Call a Python function from inside the program, for its side effects too."""
        return io_callback(function, shapes, *arguments)


# ---- Choices that are left until the program is lowered, or are the same on every platform


def apply_if_needed(is_needed: Array, function: Callable[[_T], _T], x: _T) -> _T:
    """`function(x)`, which must equal `x` unless `is_needed`.

    The CPU skips the call. On an accelerator a branch would make the device wait for its host.
    """

    def branch(x: _T) -> _T:
        return lax.cond(is_needed, function, lambda x: x, x)

    return lax.platform_dependent(x, cpu=branch, default=function)


def linear_recurrence(x: Array, decay: Array, start: Array, reverse: bool = False) -> Array:
    """[T, ...] `y[t] = x[t] + decay[t] * y[t - 1]` from `start`; in reverse, with `y[t + 1]`.

    The CPU loops. An accelerator takes log2(T) passes, each of which doubles the span summed.
    """
    cpu, default = (functools.partial(f, reverse=reverse) for f in (_by_loop, _by_doubling))
    return lax.platform_dependent(x, decay, start, cpu=cpu, default=default)


def _by_loop(x: Array, decay: Array, start: Array, reverse: bool) -> Array:
    def step(before: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = row[0] + row[1] * before
        return total, total

    return lax.scan(step, start, (x, decay), reverse=reverse)[1]


def _by_doubling(x: Array, decay: Array, start: Array, reverse: bool) -> Array:
    for span in (2**i for i in range((len(x) - 1).bit_length())):
        padding = [(-span, span, 0) if reverse else (span, -span, 0), *[(0, 0, 0)] * (x.ndim - 1)]
        x = x + decay * lax.pad(x, jnp.zeros((), x.dtype), padding)
        decay = decay * lax.pad(decay, jnp.ones((), decay.dtype), padding)
    return x + decay * start


def sum_over_rows(function: Callable[..., Array], zeros: Array, *rows: Array) -> Array:
    """The sum of `function` over the leading axis of `rows`. `zeros` has the shape of one result.

    For large results XLA:CPU would write out all of them, and then sum across memory. So it loops.
    """

    def at_once(*rows: Array) -> Array:
        return jax.vmap(function)(*rows).sum(0)

    def in_turn(*rows: Array) -> Array:
        return lax.scan(lambda total, row: (total + function(*row), None), zeros, rows)[0]

    if zeros.size <= 512:
        return at_once(*rows)
    return lax.platform_dependent(*rows, cpu=in_turn, default=at_once)
