"""Our defaults, with the usual run directory and logs."""

from finish_line import AGENT, SEED, TASK, record

import jaxrl_e2e as rl


def watch(rows):
    record(rows[0]["episodes"], rows[0]["episode_return"])


rl.train(TASK["env"], agent=AGENT, seed=SEED, callback=watch, quiet=True)
