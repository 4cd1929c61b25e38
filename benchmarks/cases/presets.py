"""Train from named presets. A score is the training return in the last tenth of the run."""

from results import each

import jaxrl_e2e as rl

# The env, the preset, the seeds, and public figures.
ROWS = {
    "breakout": ("Breakout-MinAtar", "ppo_minatar_breakout", 4, "PPO 28; PQN 70.0 at 100M"),
    "pong": ("envpool/Pong-v5", "ppo_pong_small", 2, "rl_games' PPO: 18 at 850k, on full frames"),
}


def measure(row):
    env, preset, seeds, _ = ROWS[row]
    summary = rl.train(env, preset=preset, num_seeds=seeds, run_dir="run", quiet=True).summary
    return dict(steps=summary["steps"], returns=[x["episode_return"] for x in summary["members"]])


def table(measured):
    yield "Env", "Preset", "Steps", "Each seed", "Public"
    for row, result in measured.items():
        env, preset, _, public = ROWS[row]
        steps = f"{result['steps'] / 1e6:.1f}M"
        yield f"`{env}`", f"`{preset}`", steps, each(result["returns"], ".1f"), public
