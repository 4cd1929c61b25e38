"""Large batches of matrices, which deadlock jaxlib's CPU threads, must never reach LAPACK."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TINY, config_of, probe, trace_chunk

import jaxrl_e2e as rl
from jaxrl_e2e.backend.rewrites import with_cpu_rewrites
from jaxrl_e2e.envs import check
from jaxrl_e2e.program.state import Lineup


def largest_batch(lowered):
    shapes = re.findall(r"@lapack_\w+\(.*? : \(tensor<([\dx]+)x\D", lowered.as_text())
    return max(math.prod(map(int, shape.split("x")[:-2])) for shape in shapes)


@pytest.mark.parametrize(("side", "batch"), [(24, 1), (12, 5)])
def test_results_and_gradients_are_numpys(side, batch):
    def f(a):
        solved = jax.lax.cond(a.sum() > 0, jnp.linalg.inv, jnp.negative, a)
        gradient = jax.grad(lambda a: jnp.linalg.slogdet(a)[1].sum())(a)
        values = jnp.linalg.eigvalsh(a), jnp.linalg.svdvals(a)[..., ::-1]
        return solved, gradient, jnp.linalg.cholesky(a), jnp.matmul(*jnp.linalg.qr(a)), *values

    root = np.random.default_rng(0).normal(size=(2, 3, 4, side, side))
    a = root @ root.mT / side + np.eye(side)
    mended = jax.jit(jax.vmap(with_cpu_rewrites(f)))
    assert largest_batch(jax.jit(jax.vmap(f)).lower(a)) == 24
    assert largest_batch(mended.lower(a)) == batch
    expected = *[np.linalg.inv(a)] * 2, np.linalg.cholesky(a), a, *[np.linalg.eigvalsh(a)] * 2
    for ours, numpys in zip(mended(a), expected, strict=True):
        np.testing.assert_allclose(ours, numpys, atol=1e-4)


def test_a_vmapped_program_makes_its_weights_and_steps_its_env_in_turn():
    program = rl.Program(probe("Solver"), **TINY | dict(hidden_sizes="64,64", memory="gru"))
    train = jax.jit(jax.vmap(lambda seed: program.update(program.init(seed))))
    assert largest_batch(train.lower(jnp.arange(4))) == 1


def test_an_env_that_solves_equations_trains_on_every_device():
    flags = dict(env=probe("Solver"), num_seeds=4, total_steps=64, **TINY)
    config = config_of(flags)
    traced = trace_chunk(config)
    assert largest_batch(traced.lower()) == 1
    blocks = check.RandomPlayer(config.env, 8)._blocks
    lineup, env_index = Lineup(np.zeros(1, np.int32), {}, {}), np.arange(8)
    carry = jax.eval_shape(blocks._reset, lineup, env_index)
    assert largest_batch(blocks._block.lower(lineup, carry, env_index, 0)) == 1
    np.testing.assert_allclose(rl.train(**flags).metrics["reward_per_step"], 0.5, rtol=1e-5)
