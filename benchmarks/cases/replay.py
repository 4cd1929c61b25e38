"""What memory, priorities, hindsight and logs gain, each beside the same run without it.

    python benchmarks/run.py replay [NAME ...] [--seeds 4] [--first_seed 0] [--flags JSON]

Scores are greedy. Results are kept in runs/replay, so an interrupted table goes on where it
stopped. The maze needs `pip install gymnasium-robotics`.
"""

import argparse
import functools
import hashlib
import json
import sys
import time
from pathlib import Path

import jax
import numpy as np
import results
from peers import HERE
from suite import applied

import jaxrl_e2e as rl

FOLDER = Path("runs/replay")
EPISODES, LOGGED_SEED = 100, 1000
ANGLE, POSITIONS, CHAIN = (
    f"{HERE}/replay_envs.py:{name}" for name in ("PendulumAngle", "CartPolePositions", "Chain")
)
BITS = dict(env=f"{HERE.parent}/examples/bit_flip.py:BitFlip", agent="dqn")
MAZE = dict(env="gymnasium/gymnasium_robotics:PointMaze_UMaze-v3", agent="sac", total_steps=30_000)
MAZE |= dict(env_kwargs={"continuing_task": False})
CLIFF = dict(env=CHAIN, agent="dqn", total_steps=200_000, eval_every=2000, eval_episodes=1)
# As in the paper, all of the data is random, and targets have one step.
CLIFF |= dict(epsilon_end=1.0, noise_hold=1.0, n_step=1, minibatch_size=32)
DOCK = dict(env=f"{HERE}/suite/applied.py:Dock", agent="sac", eval_every=1024, eval_episodes=50)


def mean_return(run):
    return [x["mean"] for x in rl.evaluate(run, episodes=EPISODES, greedy=True)["members"]]


def share_solved(run, above):
    played = rl.evaluate(run, episodes=EPISODES, greedy=True)["members"]
    return [float(np.mean(np.array(member["returns"]) > above)) for member in played]


def steps_to(run, goal):
    """Until the first evaluation that reaches the goal."""
    has_reached = run.metrics["eval_return"] >= goal
    return np.where(has_reached, run.metrics["step"], np.inf).min(1).tolist()


def steps_to_stay(run, goal):
    """Until the first evaluation from which on all reach the goal."""
    scores, steps = run.metrics["eval_return"], run.metrics["step"]
    last_miss = np.where(scores < goal, steps, 0).max(1, keepdims=True)
    return np.where((scores >= goal) & (steps > last_miss), steps, np.inf).min(1).tolist()


def docking():
    """20 episodes of the env's hand-written rule."""
    env, steps = applied.Dock(), []
    step = jax.jit(env.step_one)
    for key in jax.random.split(jax.random.key(LOGGED_SEED), 20):
        state, before = env.reset_one(key)
        for _ in range(env.time_limit):
            action = env.rule(before.observation, None)
            state, after = step(state, action, key)
            steps.append(
                dict(observation=before.observation, action=action, reward=after.reward)
                | dict(terminated=after.terminated, next_observation=after.observation)
            )
            if (before := after).terminated:
                break
    return jax.tree.map(lambda *x: np.stack(x), *steps)


@functools.cache
def mixed(env, poor_steps):
    """5,000 steps of a trained policy, and more of an untrained one. Both explore."""
    folder, program = FOLDER / f"expert_{env}", rl.Program(env)
    expert = rl.train(env, seed=LOGGED_SEED, run_dir=folder, quiet=True).policy()
    parts = [
        dict(rl.rollout(policy, steps=steps, greedy=False))
        for policy, steps in [(expert, 5000), (program.policy(program.init()), poor_steps)]
    ]
    for part in parts:
        part["truncated"][-1] = True
    logs = jax.tree.map(lambda *x: np.concatenate(x), *parts)
    episodes = (logs["terminated"] | logs["truncated"]).sum()
    print(f"| The logs of {env} | Mean return | {logs['reward'].sum() / episodes:.1f} | | |")
    return logs


def from_logs(env, agent):
    logs = functools.partial(mixed, env, 15_000)
    return dict(env=env, agent=agent, total_steps=0, demonstrations=logs), mean_return


BITS_SOLVED = functools.partial(share_solved, above=-20)
MAZE_SOLVED = functools.partial(share_solved, above=0)
STEPS_TO_END = functools.partial(steps_to, goal=1)
STEPS_TO_DOCK = functools.partial(steps_to_stay, goal=9)
ROWS = {  # The flags, and what is measured.
    "pendulum": (dict(env="Pendulum-v1", agent="sac"), mean_return),
    "pendulum_blind": (dict(env=ANGLE, agent="sac"), mean_return),
    "pendulum_gru": (dict(env=ANGLE, agent="sac", memory="gru"), mean_return),
    "cartpole": (dict(env="CartPole-v1", agent="dqn"), mean_return),
    "cartpole_blind": (dict(env=POSITIONS, agent="dqn"), mean_return),
    "cartpole_gru": (dict(env=POSITIONS, agent="dqn", memory="gru"), mean_return),
    "chain": (CLIFF, STEPS_TO_END),
    "chain_priorities": (CLIFF | dict(priority_exponent=0.6), STEPS_TO_END),
    "bits": (BITS, BITS_SOLVED),
    "bits_hindsight": (BITS | dict(hindsight="future"), BITS_SOLVED),
    "maze_hindsight": (MAZE | dict(hindsight="future"), MAZE_SOLVED),
    "dock": (DOCK, STEPS_TO_DOCK),
    "dock_demonstrations": (DOCK | dict(demonstrations=docking, total_steps=20_000), STEPS_TO_DOCK),
    "pendulum_clone": from_logs("Pendulum-v1", "ppo"),
    "pendulum_offline": from_logs("Pendulum-v1", "sac"),
    "cartpole_clone": from_logs("CartPole-v1", "ppo"),
    "cartpole_offline": from_logs("CartPole-v1", "dqn"),
}


def train(name, changes, folder):
    flags, measure = ROWS[name]
    flags = {flag: x() if callable(x) else x for flag, x in flags.items()} | changes
    began = time.process_time()
    run = rl.train(**flags, run_dir=folder, quiet=True)
    return dict(seconds=time.process_time() - began, each=measure(run))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--flags", type=json.loads, default={})
    given = parser.parse_args()
    if unknown := set(given.names) - ROWS.keys():
        sys.exit(f"Unknown names {sorted(unknown)}. Choose from {', '.join(ROWS)}.")
    changes = given.flags | dict(seed=given.first_seed, num_seeds=given.seeds)
    digest = hashlib.sha256(json.dumps(changes, sort_keys=True).encode()).hexdigest()[:8]
    print("| Run | Measure | Median | Each seed | CPU seconds a seed |\n" + "|---" * 5 + "|")
    for name in given.names or ROWS:
        folder, measure = FOLDER / f"{name}_{digest}", ROWS[name][1]
        result = results.kept(
            folder.with_suffix(".json"), functools.partial(train, name, changes, folder)
        )
        cells = [name, getattr(measure, "func", measure).__name__.replace("_", " ")]
        cells += [
            f"{np.median(result['each']):,.6g}",
            ", ".join(f"{x:.6g}" for x in result["each"]),
        ]
        print(f"| {' | '.join(cells)} | {result['seconds'] / given.seeds:.0f} |", flush=True)
