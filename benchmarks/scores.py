"""Train from the shipped presets, and print each IQM with every seed's score.

    python benchmarks/scores.py [NAME ...]

Runs are kept in runs/scores, so an interrupted table goes on where it stopped.
"""

import sys
from pathlib import Path

import jaxrl_e2e as rl
from jaxrl_e2e.run.summary import iqm

ORBITS = Path(__file__).absolute().parent.parent / "examples" / "constellation"
RUNS = {
    "ppo_cartpole": dict(env="CartPole-v1", num_seeds=8),
    "ppo_cartpole_bfloat16": dict(env="CartPole-v1", num_seeds=8, precision="bfloat16"),
    "impala_cartpole": dict(env="CartPole-v1", agent="impala", num_seeds=8),
    "ppo_pendulum": dict(env="Pendulum-v1", num_seeds=4),
    "ppo_breakout": dict(env="Breakout-MinAtar", num_seeds=2, total_steps="2M"),
    "ppo_breakout_bfloat16": dict(
        env="Breakout-MinAtar", num_seeds=2, total_steps="2M", precision="bfloat16"
    ),
    "ppo_halfcheetah": dict(env="envpool/HalfCheetah-v4", num_seeds=3),
    "ppo_pong": dict(preset="ppo_pong", num_seeds=2, log_every=10_240),
    "impala_pong": dict(preset="impala_pong", log_every=10_240),
    "ppo_snake": dict(env="jumanji/Snake-v1", total_steps="200k"),
    "ppo_doorkey": dict(env="navix/Navix-DoorKey-5x5-v0", total_steps="200k"),
    "ppo_spread": dict(env="mpe2.simple_spread_v4:parallel_env", total_steps="100k", gamma=0.9),
    "constellation_python": dict(
        env=f"{ORBITS}/in_python.py:Constellation", total_steps="50k", gamma=0.9
    ),
    "constellation_device": dict(
        env=f"{ORBITS}/on_device.py:Constellation", total_steps="50k", gamma=0.9
    ),
    "sac_pendulum": dict(env="Pendulum-v1", agent="sac", num_seeds=4),
    "sac_cartpole": dict(env="CartPole-v1", agent="sac", num_seeds=4),
    "sac_halfcheetah": dict(env="envpool/HalfCheetah-v4", agent="sac", total_steps="200k"),
    "pqn_cartpole": dict(env="CartPole-v1", agent="pqn", num_seeds=8),
    "pqn_breakout": dict(env="Breakout-MinAtar", agent="pqn"),
}

if unknown := set(sys.argv[1:]) - set(RUNS):
    sys.exit(f"Unknown names {sorted(unknown)}. Choose from {', '.join(RUNS)}.")
for name in sys.argv[1:] or RUNS:
    summary = rl.train(**RUNS[name], run_dir=f"runs/scores/{name}", quiet=True).summary
    ended = all(member["episode_return"] is not None for member in summary["members"])
    measure = "episode_return" if ended else "reward_per_step"
    scores = [member[measure] for member in summary["members"]]
    print(
        f"{name}: {measure} {iqm(scores):.4g} ({', '.join(f'{score:.4g}' for score in scores)}) "
        f"after {summary['steps']:,} steps, in {summary['seconds']:.0f} s",
        flush=True,
    )
