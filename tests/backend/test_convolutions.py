"""The CPU's form of a convolution against XLA's own."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TINY, config_of, trace_chunk

from jaxrl_e2e.backend.rewrites import with_cpu_rewrites

LAYERS = {
    "nature": nn.Conv(5, (8, 8), 4, "VALID"),
    "same": nn.Conv(5, (3, 3)),
    "stride that does not divide": nn.Conv(5, (3, 5), (2, 3)),
    "stride past the kernel": nn.Conv(5, (1, 2), 3, ((2, 0), (1, 4))),
    "dilated": nn.Conv(5, (3, 2), kernel_dilation=(2, 3)),
    "transposed": nn.ConvTranspose(5, (3, 4), (2, 3)),
    "one axis": nn.Conv(5, (4,), 3),
}
LEFT_IN_PART = {
    "grouped": nn.Conv(6, (3, 3), 2, feature_group_count=2),
    "depthwise": nn.Conv(4, (3, 3), feature_group_count=4),
    "strided and dilated": nn.Conv(5, (3, 3), 2, kernel_dilation=2),
}


def is_fast(lowered):
    found = re.findall(r"stablehlo.convolution.*", lowered.as_text())
    form = r"\[b, 0, 1, f\]x\[0, 1, i, o\]->\[b, 0, 1, f\]"
    steps = r"(stride|dilate) = \[(?!1, 1\])|group_count = (?!1 )"
    return bool(found) and all(re.search(form, x) and not re.search(steps, x) for x in found)


@pytest.mark.parametrize("name", LAYERS | LEFT_IN_PART)
def test_results_and_gradients_are_xlas(name):
    layer, random = (LAYERS | LEFT_IN_PART)[name], np.random.default_rng(0)
    x = random.normal(size=(2, 3, 19, 14, 4)).astype("f4")  # Of two members.
    shapes = jax.eval_shape(layer.init, jax.random.key(0), x[0])
    params = jax.tree.map(lambda p: random.normal(0, 0.2, (2, *p.shape)).astype("f4"), shapes)
    f = jax.vmap(jax.value_and_grad(lambda *a: jnp.sin(layer.apply(*a)).sum(), (0, 1)))
    ours, stock = (jax.jit(g).lower(params, x) for g in (with_cpu_rewrites(f), f))
    assert is_fast(ours) == (name in LAYERS)
    assert not is_fast(stock)
    results = (jax.tree.leaves(g.compile()(params, x)) for g in (ours, stock))
    for a, b in zip(*results, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-3)


class Strided(nn.Module):
    @nn.compact
    def __call__(self, image):
        return nn.Conv(4, (3, 3), 2)(nn.Conv(4, (3, 3))(image))


def test_a_users_convolutions_train_in_the_fast_form():
    config = config_of(dict(env="Breakout-MinAtar", network=Strided, num_seeds=8, **TINY))
    assert is_fast(trace_chunk(config).lower())
