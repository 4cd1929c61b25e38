"""A whole run as users start it, so logging is inside the timing."""

import functools

import jax
from turns import FLAGS, serve

import jaxrl_e2e as rl
from jaxrl_e2e.backend.analysis import costs
from jaxrl_e2e.config import resolve
from jaxrl_e2e.training import build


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
