"""The CPU's form of a matrix product against NumPy's, and the choice of `--precision=auto`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TINY, config_of, trace_chunk

import jaxrl_e2e as rl
from jaxrl_e2e.backend import hardware
from jaxrl_e2e.backend.rewrites import with_cpu_rewrites

SIZES = dict(a=3, b=20, c=5, d=40)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "axes", ["bd,dc->bc", "db,dc->bc", "dc,db->cb", "adb,adc->bc", "dab,cad->bc", "abd,d->ab"]
)
def test_a_product_is_numpys(axes, dtype):
    random = np.random.default_rng(0)
    shapes = [[SIZES[letter] for letter in part] for part in axes.partition("-")[0].split(",")]
    left, right = (random.integers(-1, 2, shape).astype(dtype) for shape in shapes)
    result = jax.jit(with_cpu_rewrites(lambda *x: jnp.einsum(axes, *x)))(left, right)
    assert result.dtype == dtype
    expected = np.einsum(axes, left.astype(int), right.astype(int))
    np.testing.assert_array_equal(result.astype(int), expected)


def test_every_product_of_a_bfloat16_torso_has_bfloat16_operands_and_a_float32_sum():
    flags = TINY | dict(env="CartPole-v1", hidden_sizes="24,24", precision="bfloat16")
    text = trace_chunk(config_of(flags)).lower().as_text()
    results = re.findall(r"dot_general .*xbf16>, tensor<\w+xbf16>\) -> tensor<\w+x(\w+)>", text)
    assert len(results) > 10
    assert set(results) == {"f32"}


@pytest.fixture
def amx(monkeypatch):
    monkeypatch.setattr(hardware, "cpu_features", lambda: {"amx_bf16"})


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        (dict(hidden_sizes="256,256"), "bfloat16"),
        (dict(hidden_sizes="256", network="residual"), "bfloat16"),
        (dict(hidden_sizes="256,256", precision="float32"), "float32"),
        (dict(hidden_sizes="512,64"), "float32"),
        (dict(hidden_sizes="256,256", network="cnn", env="Breakout-MinAtar"), "float32"),
    ],
)
def test_with_amx_wide_dense_networks_get_bfloat16(flags, chosen, amx):
    assert config_of(dict(env="CartPole-v1") | flags).flags["precision"] == chosen


def test_a_run_keeps_its_precision_on_another_machine(amx, monkeypatch, tmp_path):
    flags = TINY | dict(hidden_sizes="256,256", precision="auto", run_dir=tmp_path, quiet=True)
    rl.train("CartPole-v1", total_steps=32, **flags)
    monkeypatch.setattr(hardware, "cpu_features", frozenset)
    assert config_of(flags | dict(env="CartPole-v1")).flags["precision"] == "float32"
    assert rl.train("CartPole-v1", total_steps=64, **flags).config["precision"] == "bfloat16"
