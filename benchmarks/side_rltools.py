"""RLtools' SAC with MKL, on one env. It takes a gradient step for each env step."""

import functools
import time

import gymnasium
import rltools
from turns import FLAGS, serve


def make_env():
    env = gymnasium.make(FLAGS["env"].removeprefix("gymnasium/"))
    env.reset(seed=0)
    return gymnasium.wrappers.RescaleAction(env, -1, 1)


@functools.cache
def warm_state():
    began, size, sizes = time.perf_counter(), FLAGS["minibatch_size"], FLAGS["hidden_sizes"]
    state = rltools.SAC(
        make_env,
        enable_evaluation=False,
        STEP_LIMIT=100_000,
        **{f"{part}_BATCH_SIZE": size for part in ("ACTOR", "CRITIC")},
        **{f"{part}_HIDDEN_DIM": sizes[0] for part in ("ACTOR", "CRITIC")},
        **{f"{part}_NUM_LAYERS": len(sizes) + 1 for part in ("ACTOR", "CRITIC")},
    ).State(0)
    for _ in range(2 * size):  # It starts to learn once it has a batch.
        state.step()
    return state, time.perf_counter() - began


def measure():
    (state, compiling), began = warm_state(), time.perf_counter()
    for _ in range(FLAGS["total_steps"]):
        state.step()
    return FLAGS["total_steps"] / (time.perf_counter() - began), compiling


serve(measure)
