"""A whole run as users start it, so logging is inside the timing."""

import functools

from turns import FLAGS, serve  # First: it may confine the process to one core.

# isort: split
import jax

import jaxrl_e2e as rl
from jaxrl_e2e.run import build, costs, plan


def measure():
    summary = rl.train(preset="none", quiet=True, **FLAGS).summary
    return summary["steps_per_second"], summary["compile_seconds"]


@functools.cache
def flops():
    planned = plan.resolve(FLAGS | {"preset": "none", "mesh": "1x1", "num_seeds": 1})
    traced = build.trace_chunk(planned, build.program(planned, jax.devices()))
    return costs.of(traced).flops / planned.batch_size


serve(measure, flops)
