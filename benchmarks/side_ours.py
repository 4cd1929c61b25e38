"""A whole run as users start it, so logging is inside the timing."""

from turns import FLAGS, serve

import jaxrl_e2e as rl


def measure():
    summary = rl.train(preset="none", quiet=True, **FLAGS).summary
    return summary["steps_per_second"], summary["compile_seconds"]


serve(measure)
