"""From the items of a set to features that depend on neither their order nor the padding."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrl_e2e.core.types import Array
from jaxrl_e2e.networks.conv import HIDDEN_INIT

_ABSENT = -1e9  # The logit of an absent item.


class SetEncoder(nn.Module):
    """The same layers read each item beside the rest of the observation, and are then pooled.

    A maximum finds the item that matters most, and attention gives means over some or all. Neither
    grows with the number of items, so sets larger than those of training look alike to the layers
    that follow. The logarithm of that number tells them apart.
    """

    sizes: tuple[int, ...]
    dtype: DTypeLike

    @nn.compact
    def __call__(self, items: Array, present: Array, context: Array | None) -> Array:
        """From [rows, items, features], [rows, items] and [rows, features], to [rows, features]."""
        x, is_present = items, present[..., None] != 0
        for layer, size in enumerate(self.sizes):
            x = nn.Dense(size, kernel_init=HIDDEN_INIT, dtype=self.dtype)(x)
            if layer == 0 and context is not None:
                x += nn.Dense(size, use_bias=False, dtype=self.dtype, name="context")(context)[
                    :, None
                ]
            x = nn.relu(x)
        x = jnp.where(is_present, x, 0).astype(jnp.float32)  # So an empty set gives zeros.
        logits = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros, name="attention")(x)
        attended = (nn.softmax(jnp.where(is_present, logits, _ABSENT), 1) * x).sum(1)
        return jnp.concatenate([x.max(1), attended, jnp.log(1 + present.sum(1, keepdims=True))], 1)
