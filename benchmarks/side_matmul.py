"""The machine's float32 rate on large matrix products, in FLOP/s, as the measure of the others."""

import time

import jax
import numpy as np
from turns import serve

SIDE, REPEATS = 1024, 20
product, x = jax.jit(lambda x: x @ x), jax.device_put(np.ones((SIDE, SIDE), np.float32))


def measure():
    product(x).block_until_ready()
    began = time.perf_counter()
    jax.block_until_ready([product(x) for _ in range(REPEATS)])
    return REPEATS * 2 * SIDE**3 / (time.perf_counter() - began), 0.0


serve(measure)
