"""The convolutional layer of the built-in networks."""

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxrl_e2e.core.types import Array

HIDDEN_INIT = nn.initializers.orthogonal(2**0.5)


class Conv(nn.Module):
    """A square convolution on [batch, height, width, channels]."""

    features: int
    size: int
    stride: int = 1
    same: bool = False  # Pad so that the image keeps its size.
    dtype: DTypeLike = jnp.float32
    kernel_init: nn.initializers.Initializer = HIDDEN_INIT

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape).astype(self.dtype)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        padding = (self.size // 2,) * 2 if self.same else (0, 0)
        x = jnp.pad(x.astype(self.dtype), ((0, 0), padding, padding, (0, 0)))
        strides, layout = (self.stride,) * 2, ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, kernel, strides, "VALID", dimension_numbers=layout)
        # The bias stays float32. Summed over pixels in bfloat16, its gradient would stop growing.
        return (x + bias).astype(self.dtype)
