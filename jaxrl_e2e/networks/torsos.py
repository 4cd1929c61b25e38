"""From an observation to features: an encoder per part, dense layers, then memory."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrl_e2e import backend
from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.types import Array, Inputs, Observation
from jaxrl_e2e.networks.conv import HIDDEN_INIT, Conv
from jaxrl_e2e.networks.images import channels_last, image_side, is_image
from jaxrl_e2e.networks.memory import Memory, MinGRU, Transformer, width_of
from jaxrl_e2e.networks.modes import CUSTOM
from jaxrl_e2e.networks.pooling import SetEncoder

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": nn.tanh,
    "relu": nn.relu,
    "elu": nn.elu,
    "gelu": nn.gelu,
    "swish": nn.swish,
}
HIDDEN_SIZES = {"mlp": (64, 64), "cnn": (128,), "nature": (512,), "resnet": (256,)}
HIDDEN_SIZES |= {"small_nature": (256,), "residual": (64,)}
_EXPANSION = 4  # Of the width, inside a residual block.
SMALLEST_IMAGE = {"cnn": 3, "nature": 36, "small_nature": 10, "resnet": 3}
_CONV_LAYERS = {"cnn": [(16, 3, 1)], "nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)]}
_CONV_LAYERS |= {"small_nature": [(16, 4, 2), (32, 4, 2)]}


@dataclasses.dataclass(frozen=True, eq=False)
class Architecture:
    """Everything that decides a torso. One sees all of an observation but for `critic_obs`."""

    observation_space: spaces.Space
    network: str | Callable[..., nn.Module]  # A name in HIDDEN_SIZES, or the user's Flax module.
    hidden_sizes: tuple[int, ...]
    activation: str
    layer_norm: bool
    memory: str
    memory_size: int
    dtype: DTypeLike
    platform: str
    critic_obs: tuple[str, ...] = ()
    scale_float_images: bool = True
    convolve_stacks: bool = True
    memory_layers: int = 1
    memory_length: int = 0
    item_sizes: tuple[int, ...] = ()

    def for_critic(self) -> "Architecture":
        """The same, for a torso that sees the whole observation."""
        return dataclasses.replace(self, critic_obs=())

    @property
    def visible_space(self) -> spaces.Space:
        return spaces.without(self.observation_space, self.critic_obs)

    def initial_memory(self, n: int) -> Array | None:
        """[n, width] That of one torso. None without memory."""
        width = self.memory_layers * width_of(self.memory, self.memory_size, self.memory_length)
        return jnp.zeros((n, width), jnp.float32) if width else None


def fitting_network(observation_space: spaces.Space) -> str:
    """Convolutions if there is an image."""
    side = max(image_side(p) if is_image(p) else 0 for p in spaces.leaves(observation_space))
    return "nature" if side >= SMALLEST_IMAGE["nature"] else "cnn" if side else "mlp"


def _promote_all_but_bias(*operands: Array, **_: object) -> list[Array]:
    """A dense layer computes in its input's type. The bias stays float32, as a `Conv`'s does."""
    x, kernel, bias = operands
    return [x, kernel.astype(x.dtype), bias]


class Torso(nn.Module):
    """The layers that `--network`, `--hidden_sizes` and `--memory` ask for, as a Flax module.

    Called on `Inputs`, and optionally on actions [T, N, size] as further features, it returns the
    features [T, N, width] and the next memory.

    Attributes:
        architecture: As `Agent.build_network` gets it. For a critic, `architecture.for_critic()`.
    """

    architecture: Architecture

    @nn.compact
    def __call__(self, inputs: Inputs, action: Array | None = None) -> tuple[Array, Array | None]:
        arch = self.architecture
        time_and_slots = jax.tree.leaves(inputs.observation)[0].shape[:2]
        rows = time_and_slots[0] * time_and_slots[1]
        observation = spaces.map_leaves(
            lambda _, part, x: x.reshape(rows, *x.shape[2:]), arch.visible_space, inputs.observation
        )
        if isinstance(arch.network, str):
            parts = self._encode_parts(observation, rows)
        else:
            parts = [arch.network(name=CUSTOM)(observation)]
        parts += [] if action is None else [action]
        x = jnp.concatenate([part.reshape(rows, -1).astype(arch.dtype) for part in parts], -1)
        if arch.network == "residual":
            x = self._residual_blocks(x)
        else:
            for size in arch.hidden_sizes:
                x = self._activate(self._dense(x, size))
        x, memory = x.reshape(*time_and_slots, -1), None
        if arch.memory != "none":
            x, memory = self._remember(x, inputs)
        return x.astype(jnp.float32), memory

    @nn.nowrap
    def _encode_parts(self, observation: Observation, rows: int) -> list[Array]:
        """[rows, features] for each part. Sets come last, since their items see the other parts."""
        arch, parts, sets = self.architecture, [], []

        def encode(_: str, space: spaces.Leaf, x: Observation) -> None:
            if spaces.is_set(space):
                sets.append(x)
            else:
                parts.append(self._encode(space, x).reshape(rows, -1))

        spaces.map_leaves(encode, arch.visible_space, observation, whole_sets=True)
        context = jnp.concatenate(parts, 1) if parts and sets else None
        for value in sets:
            present, fields = value[spaces.PRESENT], jax.tree.leaves(value[spaces.ITEMS])
            items = jnp.concatenate([x.reshape(*present.shape, -1) for x in fields], -1)
            parts.append(SetEncoder(arch.item_sizes, arch.dtype)(items, present, context))
        return parts

    @nn.nowrap
    def _remember(self, x: Array, inputs: Inputs) -> tuple[Array, Array]:
        """Each recurrent layer after the first adds to its input, as a transformer's blocks do."""
        arch, after = self.architecture, []
        for number, before in enumerate(jnp.split(inputs.memory, arch.memory_layers, -1)):
            given, size = inputs._replace(memory=before), arch.memory_size
            if arch.memory == "transformer":
                x, memory = Transformer(size, arch.memory_length, arch.dtype)(x, given)
            else:
                is_minimal = arch.memory == "mingru"
                layer = (
                    MinGRU(size, arch.dtype)
                    if is_minimal
                    else Memory(arch.memory, size, arch.dtype)
                )
                output, memory = layer(nn.RMSNorm()(x) if number else x, given)
                x = x + output if number else output
            after.append(memory)
        return x, jnp.concatenate(after, -1)

    @nn.nowrap
    def _dense(self, x: Array, size: int, init: nn.initializers.Initializer = HIDDEN_INIT) -> Array:
        arch, promote = self.architecture, cast(nn.linear.PromoteDtypeFn, _promote_all_but_bias)
        product = backend.tuning_for(arch.platform).dense_product
        dense = nn.Dense(size, kernel_init=init, promote_dtype=promote, dot_general=product)
        return dense(x).astype(arch.dtype)

    @nn.nowrap
    def _residual_blocks(self, x: Array) -> Array:
        """One for each hidden size. Each normalises its input, as in SimBa (Lee et al. 2025)."""
        arch, init = self.architecture, nn.initializers.lecun_normal()
        for block, size in enumerate(arch.hidden_sizes):
            if block == 0 or size != x.shape[-1]:
                x = self._dense(x, size, init)
            inner = self._dense(nn.RMSNorm(dtype=arch.dtype)(x), _EXPANSION * size, init)
            x = x + self._dense(ACTIVATIONS[arch.activation](inner), size, init)
        return nn.RMSNorm(dtype=arch.dtype)(x)

    @nn.nowrap
    def _activate(self, x: Array) -> Array:
        arch = self.architecture
        if arch.layer_norm:
            one_pass = backend.tuning_for(arch.platform).takes_variance_in_one_pass
            x = nn.LayerNorm(dtype=arch.dtype, use_fast_variance=one_pass)(x)
        return ACTIVATIONS[arch.activation](x)

    @nn.nowrap
    def _encode(self, space: spaces.Leaf, x: Array) -> Array:
        arch = self.architecture
        assert isinstance(arch.network, str)
        if len(space.shape) == 4 and not arch.convolve_stacks:
            return x
        if image_side(space) < SMALLEST_IMAGE.get(arch.network, math.inf):
            return x
        x = channels_last(space, x)
        conv = functools.partial(Conv, dtype=arch.dtype)
        if arch.network != "resnet":
            for features, size, stride in _CONV_LAYERS[arch.network]:
                x = self._activate(conv(features, size, stride)(x))
            return x
        # With a gain of 2 in each of 15 layers, the features would start ten times too large.
        conv = functools.partial(conv, kernel_init=nn.initializers.lecun_normal())
        for features in (16, 32, 32):  # Espeholt et al. 2018, figure 3.
            x = nn.max_pool(conv(features, 3, same=True)(x), (3, 3), (2, 2), "SAME")
            for _ in range(2):
                inner = conv(features, 3, same=True)(self._activate(x))
                x = x + conv(features, 3, same=True)(self._activate(inner))
        return self._activate(x)
