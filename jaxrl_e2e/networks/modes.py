"""Dropout and batch norm in a user's network, in forms that do not depend on the mesh.

Dropout acts only in a loss, with a mask for each sample. Batch norm always uses running statistics.
They lie among the weights, so checkpoints, target networks and exports have them, and they are
measured once after each update. If they moved as fast as the gradient steps, the policy would chase
the data that it causes, and not learn even CartPole.
"""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.errors import InvalidRngError
from flax.linen.module import InterceptorContext

from jaxrl_e2e.core.types import Array, Params, Psum
from jaxrl_e2e.system.errors import UsageError

CUSTOM = "custom"  # The name of the user's torso.
_STATISTICS = "running_statistics"  # [3, features] The mean, the variance, and their weight.
# What a torso's argument of one of these names is in training.
_IN_TRAINING = dict(train=True, training=True, is_training=True, deterministic=False)
# Uniform numbers, given their shape and whether all samples share them.
_Draw: TypeAlias = Callable[[tuple[int, ...], bool], Array]
# The next statistics, given the input, its mask and those before.
_Measure: TypeAlias = Callable[[nn.BatchNorm, Array, Array, Array], Array]
_Mode: TypeAlias = contextlib.AbstractContextManager[dict[str, Array]]  # It gives Flax's `rngs`.


def inference() -> _Mode:
    return _mode(is_training=False)


def initializing() -> _Mode:
    """As in training, where a torso may have more layers, but with nothing dropped."""
    return _mode(is_training=True)


def in_loss(key: Array, sample_ids: Array, rows: tuple[int, ...]) -> _Mode:
    """For inputs of shape `rows`: [T, N], where N is the samples or a multiple of them."""
    layers = itertools.count(2**31)  # Far from the parts of `split(key)`, which a loss may use.

    def draw(shape: tuple[int, ...], is_shared: bool) -> Array:
        of_layer, size = jax.random.fold_in(key, next(layers)), math.prod(shape)
        if is_shared or size % math.prod(rows) or rows[1] % len(sample_ids):
            return jax.random.uniform(of_layer, shape)
        each = math.prod(rows) // len(sample_ids), size // math.prod(rows)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(of_layer, sample_ids)
        return jax.vmap(lambda key: jax.random.uniform(key, each), out_axes=1)(keys).reshape(shape)

    return _mode(is_training=True, draw=draw, keys={"dropout": key})


def measuring(valid: Array, psum: Psum) -> _Mode:
    """Each batch norm first adds the valid rows [T, N] of its input to its statistics."""

    def measure(layer: nn.BatchNorm, x: Array, mask: Array, before: Array) -> Array:
        shape = valid.size, -1, x.shape[layer.axis]
        x, mask = (jnp.moveaxis(part, layer.axis, -1).reshape(shape) for part in (x, mask))
        counts = mask & valid.reshape(-1, 1, 1)
        total, count = psum((jnp.where(counts, x, 0.0).sum((0, 1)), counts.sum((0, 1))))
        mean = total / jnp.maximum(count, 1)
        squares = psum((jnp.where(counts, x - mean, 0.0) ** 2).sum((0, 1)))
        added = jnp.where(count > 1, 1 - layer.momentum, 0.0)
        weight = before[2] + added * (1 - before[2])  # As in Adam, the first values do not linger.
        share, shift = added / jnp.maximum(weight, 1e-30), mean - before[0]
        variance = squares / jnp.maximum(count, 1) + (1 - share) * shift**2
        after = before[0] + share * shift, before[1] + share * (variance - before[1])
        return jnp.stack([*after, weight])

    return _mode(is_training=False, measure=measure)


def has_statistics(params: Params) -> bool:
    return any(map(_is_statistics, (path for path, _ in jax.tree.leaves_with_path(params))))


def with_statistics_of(before: Params, params: Params) -> Params:
    """`params` with the statistics of `before`. That undoes any weight decay on them."""
    return jax.tree.map_with_path(lambda at, x, y: x if _is_statistics(at) else y, before, params)


def _is_statistics(path: tuple[Any, ...]) -> bool:
    return getattr(path[-1], "key", None) == _STATISTICS


@contextlib.contextmanager
def _mode(
    *,
    is_training: bool,
    draw: _Draw | None = None,
    measure: _Measure | None = None,
    keys: dict[str, Array] | None = None,
) -> Iterator[dict[str, Array]]:
    def intercept(
        call: Callable[..., Any], args: tuple, kwargs: dict, context: InterceptorContext
    ) -> Any:
        layer = context.module
        if context.method_name != "__call__":
            return call(*args, **kwargs)
        if type(layer) is nn.Dropout:
            return _dropout(layer, draw, *args, **kwargs)
        if type(layer) is nn.BatchNorm:
            return _batch_norm(layer, measure, *args, **kwargs)
        if layer.name == CUSTOM and len(args) == 1:
            names = inspect.signature(layer.__call__).parameters.keys() & _IN_TRAINING
            kwargs = {name: _IN_TRAINING[name] == is_training for name in names} | kwargs
        return call(*args, **kwargs)

    try:
        with nn.intercept_methods(intercept):
            yield keys or {}
    except InvalidRngError as error:
        raise UsageError(
            "The network draws random numbers while it acts. Give its __call__ an argument "
            '`train`, and draw only if that is true, from nn.Dropout or the stream "dropout".'
        ) from error


def _dropout(
    layer: nn.Dropout, draw: _Draw | None, inputs: Array, deterministic: bool = False, **_: object
) -> Array:
    if draw is None or deterministic or layer.deterministic or not layer.rate:
        return inputs
    shared = {axis % inputs.ndim for axis in layer.broadcast_dims}
    shape = tuple(1 if axis in shared else size for axis, size in enumerate(inputs.shape))
    return jnp.where(draw(shape, 0 in shared) >= layer.rate, inputs / max(1 - layer.rate, 1e-30), 0)


def _batch_norm(
    layer: nn.BatchNorm,
    measure: _Measure | None,
    x: Array,
    *_: object,
    mask: Array | None = None,
    **__: object,
) -> Array:
    features = x.shape[layer.axis]
    first = jnp.broadcast_to(jnp.array([[0.0], [1.0], [0.0]], jnp.float32), (3, features))
    # Each is made on the scope, since a module makes weights only in its own methods.
    assert layer.scope is not None
    statistics = jax.lax.stop_gradient(layer.scope.param(_STATISTICS, lambda _: first))
    if measure is not None:
        counts = jnp.broadcast_to(True if mask is None else mask != 0, x.shape)
        statistics = measure(layer, x.astype(jnp.float32), counts, statistics)
        layer.put_variable("params", _STATISTICS, statistics)
    shape = [-1 if axis == layer.axis % x.ndim else 1 for axis in range(x.ndim)]
    factor, shift = jax.lax.rsqrt(statistics[1] + layer.epsilon), jnp.zeros(features, jnp.float32)
    if layer.use_scale:
        factor *= layer.scope.param("scale", layer.scale_init, (features,))
    if layer.use_bias:
        shift = layer.scope.param("bias", layer.bias_init, (features,))
    y = (x - statistics[0].reshape(shape)) * factor.reshape(shape) + shift.reshape(shape)
    return y.astype(layer.dtype or y.dtype)
