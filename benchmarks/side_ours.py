"""A whole run as users start it, so logging is inside the timing."""

import functools

from turns import FLAGS, serve  # First: it may confine the process to one core.

# isort: split
import jax
import numpy as np

import jaxrl_e2e as rl
from jaxrl_e2e.backend.analysis import costs
from jaxrl_e2e.config import resolve
from jaxrl_e2e.envs import resets
from jaxrl_e2e.training import build

if not FLAGS.pop("reset_stock", True):  # Then all envs compute a reset whenever one of them ends.
    resets.is_costly = lambda env: False
if steps := FLAGS.pop("logged_steps", 0):
    program = rl.Program(FLAGS["env"])
    np.savez("logs.npz", **rl.rollout(program.policy(program.init()), steps=steps, greedy=False))
    FLAGS |= dict(demonstrations="logs.npz", pretrain_steps=0)


def measure():
    summary = rl.train(preset="none", quiet=True, **FLAGS).summary
    return summary["steps_per_second"], summary["compile_seconds"]


@functools.cache
def flops():
    one_member = {"preset": "none", "mesh": "1x1", "num_seeds": 1}
    config = resolve.resolve(resolve.read(resolve.Request(FLAGS | one_member)))
    traced = build.program(config, jax.devices()).trace_chunk()
    return costs.of(traced).flops / config.batch_size


serve(measure, flops)
