"""Train from the named presets, and print the table of scores in docs/benchmarks.md.

    python benchmarks/run.py scores [NAME ...]

Seeds count from 0; presets are tuned on seeds from 100. Runs are kept in runs/scores, so an
interrupted table goes on where it stopped.
"""

import sys
from pathlib import Path

import numpy as np

import jaxrl_e2e as rl
from jaxrl_e2e.evaluation.statistics import iqm_band
from jaxrl_e2e.storage.scores import measure_of
from jaxrl_e2e.system.formatting import count, number

EXAMPLES = Path(__file__).absolute().parents[2] / "examples"
ORBITS = EXAMPLES / "constellation"
DEEP_SEA = dict(env="DeepSea-bsuite", env_kwargs={"size": 20}, preset="ppo_classic")
DEEP_SEA |= dict(total_steps="600k", num_seeds=8)
RUNS = {
    "ppo_cartpole": dict(env="CartPole-v1", preset="ppo_classic", num_seeds=16),
    "ppo_acrobot": dict(env="Acrobot-v1", preset="ppo_classic", num_seeds=16),
    "ppo_mountaincar": dict(
        env="MountainCar-v0", preset="ppo_classic", num_seeds=16, total_steps="1M"
    ),
    "ppo_pendulum": dict(env="Pendulum-v1", preset="ppo_continuous", num_seeds=16),
    "ppo_asterix": dict(preset="ppo_asterix", num_seeds=16),
    "ppo_breakout": dict(env="Breakout-MinAtar", preset="ppo_minatar_breakout", num_seeds=16),
    "ppo_freeway": dict(env="Freeway-MinAtar", preset="ppo_minatar", num_seeds=6),
    "ppo_spaceinvaders": dict(preset="ppo_spaceinvaders", num_seeds=16),
    "ppo_halfcheetah": dict(env="envpool/HalfCheetah-v4", preset="ppo_halfcheetah", num_seeds=6),
    "ppo_hopper": dict(env="envpool/Hopper-v4", preset="ppo_mujoco", num_seeds=6),
    "ppo_pgx_breakout": dict(
        env="pgx/minatar-breakout", preset="ppo_minatar_breakout", num_seeds=4
    ),
    "ppo_craftax": dict(env="craftax/Craftax-Symbolic-v1"),
    "ppo_craftax_classic": dict(env="craftax/Craftax-Classic-Symbolic-v1"),
    "impala_cartpole": dict(env="CartPole-v1", preset="impala_classic", num_seeds=16),
    "impala_pong": dict(preset="impala_pong"),
    "sac_pendulum": dict(env="Pendulum-v1", preset="sac_continuous", num_seeds=4),
    "sac_cartpole": dict(env="CartPole-v1", preset="sac_classic", num_seeds=4),
    "sac_halfcheetah": dict(env="envpool/HalfCheetah-v4", preset="sac_mujoco", total_steps="200k"),
    "pqn_cartpole": dict(env="CartPole-v1", preset="pqn_classic", num_seeds=16),
    "pqn_breakout": dict(env="Breakout-MinAtar", preset="pqn_grid"),
    "dqn_cartpole": dict(env="CartPole-v1", preset="dqn_classic", num_seeds=16, total_steps="200k"),
    "dqn_breakout": dict(env="Breakout-MinAtar", preset="dqn_grid", total_steps="5M"),
    "sac_walker": dict(
        env="envpool/Walker2d-v4", preset="sac_mujoco", total_steps="100k", num_seeds=3
    ),
    "sac_modern_walker": dict(
        env="envpool/Walker2d-v4", preset="sac_modern", total_steps="100k", num_seeds=3
    ),
    "sac_modern_halfcheetah": dict(env="envpool/HalfCheetah-v4", preset="sac_modern", num_seeds=3),
    "td3_pendulum": dict(
        env="Pendulum-v1", agent=f"{EXAMPLES}/td3.py:TD3", total_steps="30k", num_seeds=4
    ),
    "rnd_deepsea": DEEP_SEA | dict(agent=f"{EXAMPLES}/rnd.py:RND"),
    "ppo_deepsea": DEEP_SEA | dict(normalize_obs=False, normalize_reward=False, total_steps="300k"),
    "ppo_cartpole_balance": dict(env="playground/CartpoleBalance", num_seeds=4),
    "ppo_go1": dict(env="envpool/Go1JoystickFlatTerrain-v1", total_steps="1M"),
    "ppo_snake": dict(env="jumanji/Snake-v1", preset="ppo_grid", total_steps="200k"),
    "ppo_doorkey": dict(env="navix/Navix-DoorKey-5x5-v0", preset="ppo_classic", total_steps="200k"),
    "ppo_spread": dict(
        env="mpe2.simple_spread_v4:parallel_env",
        preset="ppo_classic",
        total_steps="100k",
        gamma=0.9,
    ),
    "constellation_python": dict(
        env=f"{ORBITS}/in_python.py:Constellation",
        preset="ppo_classic",
        total_steps="50k",
        gamma=0.9,
    ),
    "constellation_device": dict(
        env=f"{ORBITS}/on_device.py:Constellation",
        preset="ppo_classic",
        total_steps="50k",
        gamma=0.9,
    ),
}


def show(name, run):
    summary = run.summary
    scores = np.array([member[measure_of(summary["members"])] for member in summary["members"]])
    middle, low, high = iqm_band([scores[:, None]])[:, 0]
    interval = f"{number(low)} to {number(high)}" if np.isfinite(low) else ""
    cells = [f"`{name}`", count(summary["steps"]), str(len(scores)), number(middle), interval]
    cells += [number(np.quantile(scores, 0.25)), ", ".join(map(number, scores))]
    print(f"| {' | '.join(cells)} | {summary['seconds']:.0f} s |", flush=True)
    if "craftax" in name:
        print("  Crafter scores:", *(number(x["crafter_score"]) for x in summary["members"]))


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(RUNS):
        sys.exit(f"Unknown names {sorted(unknown)}. Choose from {', '.join(RUNS)}.")
    print("| Name | Steps | Seeds | IQM | 95% interval | Lower quartile | Each seed | Time |")
    print("|---" * 8 + "|")
    for name in sys.argv[1:] or RUNS:
        show(name, rl.train(**RUNS[name], run_dir=f"runs/scores/{name}", quiet=True))
