"""From features to actions, for each kind of action space.

Sampling takes its noise as an argument, so a whole rollout's noise is drawn before the scan, and
zero noise gives the greedy action. Only `distribution` needs distrax, whose import takes a tenth of
a warm start, so the built-in agents use `log_prob` and `entropy`.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxrl_e2e import backend
from jaxrl_e2e.core import masks, spaces
from jaxrl_e2e.core.types import Array

if TYPE_CHECKING:
    import distrax

ILLEGAL = -1e9  # A masked logit. Finite, because 0 * inf is NaN.
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def linear(platform: str, x: Array, size: int, scale: float, name: str) -> Array:
    """An output layer. Its weights start at this scale.

    It has full precision. By default an accelerator rounds a product's operands to two or three
    digits, and action values often differ by less.
    """
    init = nn.initializers.orthogonal(scale)
    product = backend.tuning_for(platform).dense_product
    return nn.Dense(size, kernel_init=init, precision="highest", dot_general=product, name=name)(x)


class DiscreteHead:
    """Logits are [..., n] for one choice, and [..., choices, largest n] for several."""

    groups: tuple[str, ...] = ("policy",)  # Of weights, that `logits` adds to a module.

    def __init__(self, space: spaces.Discrete, platform: str = "cpu"):
        self.space, self.size, self.platform = space, space.size, platform
        self._largest = int(space.n.max())
        self._shape = (space.n.size, self._largest) if space.shape else (self._largest,)

    def logits(self, module: nn.Module, features: Array, mask: Array | None) -> Array:
        """A policy's output layer, whose weights become part of the compact `module`."""
        return self.arrange(linear(self.platform, features, self.size, 0.01, "policy"), mask)

    def arrange(self, flat: Array, mask: Array | None) -> Array:
        """Mask [..., size] and give each choice a row."""
        flat = flat if mask is None else jnp.where(mask, flat, ILLEGAL)
        n = self.space.n.ravel()
        if (n == self._largest).all():
            return flat.reshape(*flat.shape[:-1], *self._shape)
        column = np.arange(self._largest)
        source = np.minimum((np.cumsum(n) - n)[:, None] + column, self.size - 1)
        return jnp.where(column < n[:, None], flat[..., source], ILLEGAL)

    def flatten(self, arranged: Array) -> Array:
        """[..., size] The inverse of `arrange`."""
        if not self.space.shape:
            return arranged
        is_value = np.arange(self._largest) < self.space.n.reshape(-1, 1)
        return arranged.reshape(*arranged.shape[:-2], -1)[..., np.flatnonzero(is_value)]

    def one_hot(self, action: Array) -> Array:
        """[..., size] The codes of an action's choices, end to end."""
        return self.flatten(jax.nn.one_hot(action, self._largest, dtype=jnp.float32))

    def as_terms(self, outputs: Array) -> Array:
        """[..., size] A layer's outputs as terms: an action's value is the sum of its choices'.

        All choices get the same mean term. Otherwise two networks could agree on every sum and
        differ in every term.
        """
        if not self.space.shape:
            return outputs
        n = self.space.n.ravel()
        choice = np.repeat(np.arange(n.size), n)
        rows = self.arrange(outputs, None)
        means = jnp.where(rows > ILLEGAL, rows, 0.0).sum(-1) / n.astype(np.float32)
        return (outputs - means[..., choice] + means.mean(-1, keepdims=True)) / n.size

    def best_value(self, terms: Array) -> Array:
        """[...] That of the best legal action, from arranged terms."""
        return self._sum(terms.max(-1, keepdims=True))

    def distribution(self, logits: Array) -> "distrax.Distribution":
        import distrax

        choices = distrax.Categorical(logits)
        return distrax.Independent(choices, 1) if self.space.shape else choices

    def log_prob(self, logits: Array, action: Array) -> Array:
        is_taken = action[..., None] == np.arange(self._largest, dtype=np.int32)
        return self._sum(jnp.where(is_taken, nn.log_softmax(logits), 0.0))

    def entropy(self, logits: Array) -> Array:
        log_prob = nn.log_softmax(logits)
        return -self._sum(jnp.exp(log_prob) * log_prob)

    def _sum(self, x: Array) -> Array:
        return x.sum((-2, -1) if self.space.shape else -1)

    def randomness(self, logits: Array) -> tuple[Array, Array]:
        """[...] How random the policy is, and random play: here, their entropies."""
        uniform = jnp.where(logits > ILLEGAL, 0.0, ILLEGAL)
        return self.entropy(logits), self.entropy(uniform)

    def overshoot(self, logits: Array) -> Array | float:
        return 0.0

    def noise(self, key: Array, length: int) -> Array:
        return jax.random.gumbel(key, (length, *self._shape), jnp.float32)

    def sample(self, logits: Array, noise: Array) -> Array:
        return jnp.argmax(logits + noise, -1).astype(jnp.int32)

    def uniform(self, logits: Array, noise: Array) -> Array:
        """Any legal action, all equally likely."""
        return self.sample(jnp.where(logits > ILLEGAL, 0.0, ILLEGAL), noise)

    def random_action(self, mask: Array | None, noise: Array) -> Array:
        """`uniform`, for noise [..., *logits] and a mask [..., size]."""
        batch = noise.shape[: -len(self._shape)]
        return self.uniform(self.arrange(jnp.zeros((*batch, self.size), jnp.float32), mask), noise)

    def example_action(self, batch: tuple[int, ...]) -> Array:
        return jnp.zeros((*batch, *self._shape[:-1]), jnp.int32)

    def to_env(self, action: Array) -> Array:
        """Sampled actions in the shape and range of the env's space."""
        action = (
            action.reshape(*action.shape[:-1], *self.space.shape) if self.space.shape else action
        )
        return action + self.space.start.astype(np.int32)


class BoxHead:
    """Logits are [..., 2, size]: a mean and a log standard deviation. Bounds lie at -1 and 1."""

    groups: tuple[str, ...] = ("policy", "log_std")

    def __init__(self, space: spaces.Box, platform: str = "cpu", is_integer: ArrayLike = False):
        """`is_integer` marks the elements that are whole numbers, if the space has other ones."""
        self.space, self.size, self.platform = space, space.size, platform
        self._is_integer = np.logical_or(is_integer, space.is_integer)

    def logits(
        self, module: nn.Module, features: Array, mask: Array | None, name: str = "policy"
    ) -> Array:
        mean = linear(self.platform, features, self.size, 0.01, name)
        log_std = module.param("log_std", nn.initializers.zeros, (self.size,), jnp.float32)
        return jnp.stack([mean, jnp.broadcast_to(log_std, mean.shape)], -2)

    def distribution(self, logits: Array) -> "distrax.Distribution":
        import distrax

        return distrax.Independent(distrax.Normal(logits[..., 0, :], jnp.exp(logits[..., 1, :])), 1)

    def log_prob(self, logits: Array, action: Array) -> Array:
        mean, log_std = logits[..., 0, :], logits[..., 1, :]
        noise = (action - mean) * jnp.exp(-log_std)
        return -(0.5 * noise**2 + log_std + _LOG_ROOT_TWO_PI).sum(-1)

    def entropy(self, logits: Array) -> Array:
        return (0.5 + logits[..., 1, :] + _LOG_ROOT_TWO_PI).sum(-1)

    def randomness(self, logits: Array) -> tuple[Array, Array]:
        """[...] How random the policy is, and random play: here, their standard deviations."""
        deviation = jnp.exp(logits[..., 1, :].mean(-1))
        return deviation, jnp.ones_like(deviation)

    def overshoot(self, logits: Array) -> Array | float:
        """[...] The squared distance from the mean action to its bounds, if it lies beyond them."""
        beyond = nn.relu(abs(logits[..., 0, :]) - 1)
        return (self.space.bounded.ravel() * beyond**2).sum(-1)

    def noise(self, key: Array, length: int) -> Array:
        return jax.random.normal(key, (length, self.size), jnp.float32)

    def sample(self, logits: Array, noise: Array) -> Array:
        return logits[..., 0, :] + jnp.exp(logits[..., 1, :]) * noise

    def uniform(self, logits: Array, noise: Array) -> Array:
        return self.random_action(None, noise)

    def random_action(self, mask: Array | None, noise: Array) -> Array:
        return jax.lax.erf(noise / 2**0.5)

    def example_action(self, batch: tuple[int, ...]) -> Array:
        return jnp.zeros((*batch, self.size), jnp.float32)

    def to_env(self, action: Array) -> Array:
        space, largest = self.space, np.finfo(np.float32).max
        low, high = np.where(space.bounded, space.low, -1), np.where(space.bounded, space.high, 1)
        action = action.reshape(*action.shape[:-1], *space.shape)
        action = np.float32((high + low) / 2) + np.float32((high - low) / 2) * action
        if self._is_integer.any():
            action = jnp.where(self._is_integer, jnp.floor(action + 0.5), action)
        return jnp.clip(action, *np.clip([space.low, space.high], -largest, largest).astype("f4"))


class CompositeHead:
    """Independent choices and real numbers. Logits and actions are their heads', end to end."""

    def __init__(self, space: spaces.Composite, platform: str = "cpu"):
        self.space, self.size, self.platform = space, space.size, platform
        self._heads: list[DiscreteHead | BoxHead] = []
        self._heads += [DiscreteHead(space.discrete, platform)] if space.discrete else []
        boxes = (part for part in spaces.leaves(space.parts) if isinstance(part, spaces.Box))
        is_integer = [box.is_integer for box in boxes for _ in range(box.size)]
        self._heads += [BoxHead(space.box, platform, is_integer)] if space.box else []
        self.groups = ("policy",) * bool(space.discrete) + ("mean", "log_std") * bool(space.box)
        self._logit_shapes = [
            head._shape if isinstance(head, DiscreteHead) else (2, head.size)
            for head in self._heads
        ]
        self._noise_shapes = [
            head._shape if isinstance(head, DiscreteHead) else (head.size,) for head in self._heads
        ]

    def _logits_of(self, logits: Array) -> list[Array]:
        return _split(logits, self._logit_shapes)

    def _actions_of(self, action: Array) -> list[Array]:
        parts = _split(action, [head.space.shape for head in self._heads])
        pairs = zip(self._heads, parts, strict=True)
        return [x.astype(head.space.stored_dtype) for head, x in pairs]

    def logits(self, module: nn.Module, features: Array, mask: Array | None) -> Array:
        parts = [
            head.logits(module, features, masks.for_head(self.space, mask))
            if isinstance(head, DiscreteHead)
            else head.logits(module, features, None, "mean")
            for head in self._heads
        ]
        return _join([x.reshape(*x.shape[:-2], -1) for x in parts])

    def distribution(self, logits: Array) -> "_Product":
        pairs = zip(self._heads, self._logits_of(logits), strict=True)
        return _Product([head.distribution(x) for head, x in pairs], self._actions_of)

    def log_prob(self, logits: Array, action: Array) -> Array:
        each = zip(self._heads, self._logits_of(logits), self._actions_of(action), strict=True)
        return jnp.asarray(sum(head.log_prob(x, taken) for head, x, taken in each))

    def entropy(self, logits: Array) -> Array:
        pairs = zip(self._heads, self._logits_of(logits), strict=True)
        return jnp.asarray(sum(head.entropy(x) for head, x in pairs))

    def randomness(self, logits: Array) -> tuple[Array, Array]:
        """[...] How random the policy is, and random play, as sums over the heads."""
        pairs = zip(self._heads, self._logits_of(logits), strict=True)
        policy, uniform = zip(*(head.randomness(x) for head, x in pairs), strict=True)
        return jnp.stack(policy).sum(0), jnp.stack(uniform).sum(0)

    def overshoot(self, logits: Array) -> Array | float:
        pairs = zip(self._heads, self._logits_of(logits), strict=True)
        return sum(head.overshoot(x) for head, x in pairs)

    def noise(self, key: Array, length: int) -> Array:
        pairs = zip(self._heads, jax.random.split(key, len(self._heads)), strict=True)
        return _join([head.noise(own, length).reshape(length, -1) for head, own in pairs])

    def sample(self, logits: Array, noise: Array) -> Array:
        each = zip(
            self._heads, self._logits_of(logits), _split(noise, self._noise_shapes), strict=True
        )
        return _join([head.sample(x, own) for head, x, own in each])

    def random_action(self, mask: Array | None, noise: Array) -> Array:
        pairs = zip(self._heads, _split(noise, self._noise_shapes), strict=True)
        mask = masks.for_head(self.space, mask)
        return _join([head.random_action(mask, own) for head, own in pairs])

    def example_action(self, batch: tuple[int, ...]) -> Array:
        return jnp.zeros((*batch, *self.space.shape), jnp.float32)

    def to_env(self, action: Array) -> Array:
        """Still one vector, which `spaces.as_traced_action` or `as_host_action` takes apart."""
        pairs = zip(self._heads, self._actions_of(action), strict=True)
        return _join([head.to_env(x) for head, x in pairs])


class _Product(NamedTuple):
    """Independent distributions over the parts of an action."""

    parts: list["distrax.Distribution"]
    split: Callable[[Array], list[Array]]

    def log_prob(self, action: Array) -> Array:
        pairs = zip(self.parts, self.split(action), strict=True)
        return jnp.asarray(sum(part.log_prob(x) for part, x in pairs))

    def entropy(self) -> Array:
        return jnp.asarray(sum(part.entropy() for part in self.parts))


def _split(flat: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    ends = np.cumsum([math.prod(shape) for shape in shapes]).tolist()
    return [
        flat[..., end - math.prod(shape) : end].reshape(*flat.shape[:-1], *shape)
        for end, shape in zip(ends, shapes, strict=True)
    ]


def _join(parts: list[Array]) -> Array:
    return jnp.concatenate([x.astype(jnp.float32) for x in parts], -1)


Head = DiscreteHead | BoxHead | CompositeHead


def head_for(space: spaces.ActionSpace, platform: str = "cpu") -> Head:
    if isinstance(space, spaces.Composite):
        return CompositeHead(space, platform)
    if isinstance(space, spaces.Discrete):
        return DiscreteHead(space, platform)
    return BoxHead(space, platform)
