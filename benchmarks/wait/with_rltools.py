"""RLtools' SAC with MKL. Its defaults are made for Pendulum."""

import gymnasium
import rltools
from finish_line import ENV, SEED, record


class Watched(gymnasium.wrappers.RecordEpisodeStatistics):
    def step(self, action):
        *result, info = super().step(action)
        if "episode" in info:
            record(1, info["episode"]["r"])
        return *result, info


def make_env():
    env = gymnasium.wrappers.RescaleAction(Watched(gymnasium.make(ENV)), -1, 1)
    env.reset(seed=SEED)
    return env


state = rltools.SAC(make_env, enable_evaluation=False, STEP_LIMIT=20_000).State(SEED)
while not state.step():
    pass
