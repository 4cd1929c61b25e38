"""A convolution that stays fast inside a compiled loop."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import lax

from jaxrl_e2e.types import Array

HIDDEN_INIT = nn.initializers.orthogonal(2**0.5)


class Conv(nn.Module):
    """A square convolution on [batch, height, width, channels]. The stride divides the size."""

    features: int
    size: int
    stride: int = 1
    same: bool = False  # Pad so that the image keeps its size.
    dtype: Any = jnp.float32
    platform: str = "cpu"

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", HIDDEN_INIT, shape).astype(self.dtype)
        bias = self.param("bias", nn.initializers.zeros, (self.features,)).astype(self.dtype)
        rim = (self.size // 2,) * 2 if self.same else (0, 0)
        x = jnp.pad(x.astype(self.dtype), ((0, 0), rim, rim, (0, 0)))
        convolve = patch_conv if self.platform == "cpu" else stock_conv
        return convolve(x, kernel, self.stride) + bias


def stock_conv(x: Array, kernel: Array, stride: int) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), "VALID", dimension_numbers=layout)


def patch_conv(x: Array, kernel: Array, stride: int) -> Array:
    """The same result as one matrix product over patches.

    Inside a loop, XLA:CPU runs a convolution's gradient through a generic kernel that is over ten
    times slower. The gradient of a product is two more products.
    """
    batch, features, span = x.shape[0], kernel.shape[-1], kernel.shape[0] // stride
    height, width = x.shape[1] // stride, x.shape[2] // stride
    # Fold each stride x stride block into the channels, which leaves a stride of one.
    x = x[:, : height * stride, : width * stride].reshape(batch, height, stride, width, stride, -1)
    x = x.swapaxes(2, 3).reshape(batch, height, width, -1)
    kernel = kernel.reshape(span, stride, span, stride, -1).swapaxes(1, 2).reshape(-1, features)
    height, width = height - span + 1, width - span + 1
    shifts = [x[:, i : i + height, j : j + width] for i in range(span) for j in range(span)]
    patches = jnp.concatenate(shifts, -1).reshape(batch * height * width, -1)
    return (patches @ kernel).reshape(batch, height, width, features)
