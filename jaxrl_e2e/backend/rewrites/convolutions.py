"""Convolutions in the one form that XLA:CPU runs fast inside a loop.

That form has no stride, dilation or groups, and the layout NHWC. JAX's gradients of a convolution
have other forms, and would fall to a generic kernel that is over ten times slower.

Below, images are [batch, height, width, in] and kernels [height, width, in, out].
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxrl_e2e.backend.analysis.costs import shapes_of
from jaxrl_e2e.core.types import Array

_Parameters = dict[str, Any]  # Those of a `conv_general_dilated` equation.
_Convolve = Callable[[Array, Array], Array]


def replacement(eqn: core.JaxprEqn) -> _Convolve | None:
    """For a convolution over one or two axes, the same through the fast form.

    There is none for a depthwise one, or for one that has both a stride and a dilation.
    """
    if eqn.primitive.name != "conv_general_dilated":
        return None
    params, (x, kernel) = eqn.params, shapes_of(eqn.invars)
    steps = params["window_strides"], params["lhs_dilation"], params["rhs_dilation"]
    is_depthwise = params["feature_group_count"] > 1 and (
        kernel.shape[params["dimension_numbers"].rhs_spec[1]] == 1
        and kernel.shape[params["dimension_numbers"].rhs_spec[0]] == params["feature_group_count"]
    )
    is_supported = (
        x.ndim in (3, 4)
        and all(operand.size for operand in shapes_of([*eqn.invars, *eqn.outvars]))
        and params["batch_group_count"] == 1
        and sum(max(step) > 1 for step in steps) <= 1
    )
    return functools.partial(_in_any_layout, params) if is_supported and not is_depthwise else None


def _in_any_layout(params: _Parameters, x: Array, kernel: Array) -> Array:
    (batch, channels, *pixels), (outputs, inputs, *taps), result = params["dimension_numbers"]
    x, kernel = x.transpose(batch, *pixels, channels), kernel.transpose(*taps, inputs, outputs)
    if is_line := len(pixels) == 1:
        x, kernel = x[:, None], kernel[None]
    convolve, groups = functools.partial(_one_group, params), params["feature_group_count"]
    if groups == 1:
        y = convolve(x, kernel)
    else:  # As `vmap` over members makes them.
        grouped = [jnp.moveaxis(a.reshape(*a.shape[:3], groups, -1), 3, 0) for a in (x, kernel)]
        y = lax.collapse(jnp.moveaxis(lax.map(lambda pair: convolve(*pair), grouped), 0, 3), 3)
    return (y[:, 0] if is_line else y).transpose(np.argsort([result[0], *result[2:], result[1]]))


def _one_group(params: _Parameters, x: Array, kernel: Array) -> Array:
    stride, input_dilation, kernel_dilation = (
        np.array((1, *params[name])[-2:])
        for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    before, after = np.array([(0, 0), *params["padding"]])[-2:].T
    padded = before + (np.array(x.shape[1:3]) - 1) * input_dilation + 1 + after
    size = (padded - (np.array(kernel.shape[:2]) - 1) * kernel_dilation - 1) // stride + 1

    def fast(x: Array, kernel: Array) -> Array:
        """The barriers stop XLA from folding neighbouring transposes into the convolution."""
        x, kernel = lax.optimization_barrier((x, kernel))
        return lax.optimization_barrier(
            lax.conv_general_dilated(
                x,
                kernel,
                window_strides=(1, 1),
                padding="VALID",
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                precision=params["precision"],
                preferred_element_type=params["preferred_element_type"],
            )
        )

    if input_dilation.max() > 1:
        return _with_dilated_input(fast, x, kernel, input_dilation, before, size)
    if kernel_dilation.max() > 1:
        return _with_dilated_kernel(fast, x, kernel, kernel_dilation, before, size)
    return _with_stride(fast, x, kernel, stride, before, size)


# These three take, for height and width, the step, the padding before, and the result's size.


def _with_stride(
    fast: _Convolve, x: Array, kernel: Array, step: np.ndarray, before: np.ndarray, size: np.ndarray
) -> Array:
    """Each block of step x step pixels moves into the channels."""
    span = -(-np.array(kernel.shape[:2]) // step)
    x = _blocks(x, 1, before, size + span - 1, step).swapaxes(2, 3)
    kernel = _blocks(kernel, 0, (0, 0), span, step).swapaxes(1, 2)
    return fast(lax.collapse(x, 3), lax.collapse(kernel, 2, 5))


def _with_dilated_kernel(
    fast: _Convolve, x: Array, kernel: Array, step: np.ndarray, before: np.ndarray, size: np.ndarray
) -> Array:
    """As in a kernel's gradient. The pixels at each offset within a block are an image."""
    blocks = -(-size // step)
    x = _blocks(x, 1, before, blocks + kernel.shape[:2] - 1, step).transpose(2, 4, 0, 1, 3, 5)
    y = fast(lax.collapse(x, 0, 3), kernel).reshape(*step, -1, *blocks, kernel.shape[-1])
    return _image_of(y.transpose(2, 3, 0, 4, 1, 5), size)


def _with_dilated_input(
    fast: _Convolve, x: Array, kernel: Array, step: np.ndarray, before: np.ndarray, size: np.ndarray
) -> Array:
    """As in an input's gradient. Each offset within a block of the result has its own taps."""
    blocks, shift = -(-size // step), step - 1 - before % step
    span = -(-(shift + kernel.shape[:2]) // step)
    kernel = jnp.flip(_blocks(kernel, 0, shift, span, step), (1, 3)).transpose(0, 2, 4, 1, 3, 5)
    y = fast(_fit(x, 1, before // step, blocks + span - 1), lax.collapse(kernel, 3))
    return _image_of(y.reshape(*y.shape[:3], *step, -1).swapaxes(2, 3), size)


def _fit(x: Array, axis: int, before: Sequence[int] | np.ndarray, size: np.ndarray) -> Array:
    """With zeros before `axis` and the next one, and then padded or cut to this size."""
    padding = [(0, 0, 0)] * x.ndim
    for i in (0, 1):
        padding[axis + i] = int(before[i]), int(size[i] - before[i] - x.shape[axis + i]), 0
    return lax.pad(x, jnp.zeros((), x.dtype), padding)


def _blocks(
    x: Array, axis: int, before: Sequence[int] | np.ndarray, count: np.ndarray, step: np.ndarray
) -> Array:
    """Height and width, from `axis` on, as [count[0], step[0], count[1], step[1]]."""
    shape = *x.shape[:axis], count[0], step[0], count[1], step[1], *x.shape[axis + 2 :]
    return _fit(x, axis, before, count * step).reshape(shape)


def _image_of(blocks: Array, size: np.ndarray) -> Array:
    """Images from blocks [batch, count, step, count, step, channels], cut to this size."""
    return lax.collapse(lax.collapse(blocks, 3, 5), 1, 3)[:, : size[0], : size[1]]
