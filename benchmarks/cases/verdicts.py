"""What the verdict says of twelve broken envs, of bad settings, and of healthy runs."""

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


# For each run of a row, its flags, and the code that it should get.
ROWS = {
    "broken": {name: (REACH | dict(env=f"{ENVS}:{name}"), code) for name, code in BROKEN.items()},
    "bad_settings": BAD_SETTINGS,
    "healthy": {name: (flags, None) for name, flags in HEALTHY.items()},
}
TITLES = dict(broken="Broken envs", bad_settings="Bad settings", healthy="Healthy runs")


def codes_of(run_dir, flags):
    try:
        run = rl.train(run_dir=run_dir, quiet=True, **flags)
    except rl.RunError:
        run = rl.load_run(run_dir)
    return [finding["code"] for finding in run.diagnosis]


def measure(row):
    return {name: codes_of(name, flags) for name, (flags, _) in ROWS[row].items()}


def table(measured):
    yield "Runs", "Right verdicts", "Missed"
    for row, runs in measured.items():
        missed = [
            name
            for name, codes in runs.items()
            if (codes if row == "healthy" else ROWS[row][name][1] not in codes)
        ]
        yield TITLES[row], f"{len(runs) - len(missed)} of {len(runs)}", ", ".join(missed)
