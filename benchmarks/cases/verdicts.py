"""What the verdict says of twelve broken envs, of bad settings, and of healthy runs.

python benchmarks/run.py verdicts [FOLDER]

Runs in FOLDER are kept, and not trained again.
"""

import sys
import tempfile
from pathlib import Path

import jaxrl_e2e as rl

ENVS = Path(__file__).absolute().parents[1] / "broken_envs.py"
REACH = dict(preset="ppo_continuous", total_steps="200k")
# The code that names each one's fault. None names those of the last two.
BROKEN = {
    "RewardNeverSet": "no_reward_seen",
    "GoalTooSmall": "no_reward_seen",
    "ObservationNeverFilled": "constant_observation",
    "GoalNotObserved": "no_better_than_baseline",
    "ActionNotApplied": "actions_have_no_effect",
    "RewardFromWrongVariable": "reward_ignores_actions",
    "NeverEnds": "no_episode_ended",
    "EndInverted": "episodes_end_at_once",
    "ActionCostTooHigh": "no_better_than_baseline",
    "RewardSometimesNaN": "diverged",
    "CrashingPays": None,
    "CostAsReward": None,
}
CARTPOLE = dict(env="CartPole-v1", preset="ppo_classic")
BAD_SETTINGS = {
    "too short": (
        REACH | dict(env=f"{ENVS}:Reach", learning_rate=1e-5, lr_schedule="constant"),
        "still_improving",
    ),
    "rate too low": (CARTPOLE | dict(learning_rate=1e-8), "no_better_than_baseline"),
    "rate that grows": (
        REACH | dict(env=f"{ENVS}:Reach", learning_rate="linear(1e-4,0.1)"),
        "collapsed",
    ),
}
HEALTHY = {
    name: REACH | dict(env=f"{ENVS}:{name}")
    for name in ("Reach", "Scaled", "Shifted", "Noisy", "Sparse")
} | {
    "Bandit": dict(env=f"{ENVS}:Bandit", preset="ppo_classic", total_steps="50k", env_workers=0),
    "CartPole": CARTPOLE | dict(num_seeds=4),
    "CartPole with PQN": dict(env="CartPole-v1", preset="pqn_classic"),
    "Acrobot": dict(env="Acrobot-v1", preset="ppo_classic"),
    "Pendulum": dict(env="Pendulum-v1", preset="ppo_continuous", num_seeds=2),
}


def codes_of(run_dir, flags):
    """Train, print the scores and the codes, and return those."""
    try:
        run = rl.train(run_dir=run_dir, quiet=True, **flags)
    except rl.RunError:
        run = rl.load_run(run_dir)
    codes = [finding["code"] for finding in run.diagnosis]
    returns = [member["episode_return"] for member in run.summary["members"]]
    print(f"{run_dir.name}: {returns} beside {run.baselines}: {codes}", flush=True)
    return codes


def main():
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(sys.argv[1] if sys.argv[1:] else temporary)
        named = sum(
            code in codes_of(folder / name, REACH | dict(env=f"{ENVS}:{name}"))
            for name, code in BROKEN.items()
        )
        noticed = sum(
            code in codes_of(folder / name, flags) for name, (flags, code) in BAD_SETTINGS.items()
        )
        silent = sum(not codes_of(folder / name, flags) for name, flags in HEALTHY.items())
    print(f"The cause is named in {named} of {len(BROKEN)} broken envs.")
    print(f"The symptom is named in {noticed} of {len(BAD_SETTINGS)} runs with bad settings.")
    print(f"Nothing is said of {silent} of {len(HEALTHY)} healthy runs.")


if __name__ == "__main__":
    main()
