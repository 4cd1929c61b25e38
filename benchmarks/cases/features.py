"""What each feature gains, beside the same run without it. All use `--preset=auto`."""

import functools

import feature_envs as envs
import jax
import numpy as np
from peers import HERE
from results import each

import jaxrl_e2e as rl

SEEDS, EPISODES, LOGGED_SEED = 4, 200, 1000


def train(name, env, **flags):
    return rl.train(env, num_seeds=SEEDS, run_dir=name, quiet=True, **flags)


def play(run, env=None, key="mean", greedy=True):
    return [x[key] for x in rl.evaluate(run, env, episodes=EPISODES, greedy=greedy)["members"]]


def sets():
    padded = envs.Nearest(as_set=False)
    yield "Padded, for an MLP", play(train("padded", padded), padded)
    run = train("set", envs.Nearest())
    yield "As a set", play(run, envs.Nearest())
    yield "That policy on 1 to 32", play(run, envs.Nearest(32))
    yield "That policy on exactly 32", play(run, envs.Nearest(32, fewest=32))


def transformer():
    for memory in ("gru", "transformer"):
        yield f"`--memory={memory}`", play(train(memory, envs.Cue(), memory=memory), envs.Cue())


def cost_limit(env):
    """With sampled actions, for which the limit holds."""
    free = train("free", env, log_info="cost").metrics["info/cost"][:, -1] * env.time_limit
    yield "Free: cost ÷ limit", free / env.limit
    run = train("limited", env, cost_limit=env.limit)
    costs, returns = (np.array(play(run, env, x, greedy=False)) for x in ("mean_cost", "mean"))
    yield "`--cost_limit`: cost ÷ limit", costs / env.limit
    yield "Its return ÷ the best allowed", returns / env.best_allowed


def replayed_memory():
    env = f"{HERE}/feature_envs.py:CartPolePositions"
    for memory in ("none", "gru"):
        yield f"`--memory={memory}`", play(train(memory, env, agent="dqn", memory=memory))


def hindsight():
    env = f"{HERE.parent}/examples/bit_flip.py:BitFlip"
    for name, flags in {"Plain": {}, "`--hindsight=future`": dict(hindsight="future")}.items():
        returns = play(train(name.strip("`-"), env, agent="dqn", **flags), key="returns")
        yield name, np.mean(np.array(returns) > -20, 1)


def logs(env, agent):
    """5,000 steps of a trained policy, and 15,000 of an untrained one. Both explore."""
    program = rl.Program(env)
    expert = rl.train(env, seed=LOGGED_SEED, run_dir="expert", quiet=True).policy()
    parts = [
        dict(rl.rollout(policy, steps=steps, greedy=False))
        for policy, steps in [(expert, 5000), (program.policy(program.init()), 15_000)]
    ]
    for part in parts:
        part["truncated"][-1] = True
    steps = jax.tree.map(lambda *x: np.concatenate(x), *parts)
    yield "The logs", [steps["reward"].sum() / (steps["terminated"] | steps["truncated"]).sum()]
    for name, learner in {"Cloned by PPO": "ppo", agent.upper(): agent}.items():
        yield name, play(train(learner, env, agent=learner, demonstrations=steps, total_steps=0))


# Each row's title, the format of its numbers, and what yields them.
ROWS = {
    "sets": ("Point at the nearest of 1 to 16 points: return, of 20", ".1f", sets),
    "transformer": ("Name a cue from 100 steps before: share right", ".2f", transformer),
    "orders": ("Accept orders", ".2f", functools.partial(cost_limit, envs.Orders())),
    "road": ("Drive a road", ".2f", functools.partial(cost_limit, envs.Road())),
    "replayed_memory": ("DQN on CartPole without velocities: return", ".0f", replayed_memory),
    "hindsight": ("DQN flips 20 bits: share solved", ".2f", hindsight),
    "pendulum_logs": (
        "Pendulum from logs alone: return",
        ".0f",
        functools.partial(logs, "Pendulum-v1", "sac"),
    ),
    "cartpole_logs": (
        "CartPole from logs alone: return",
        ".0f",
        functools.partial(logs, "CartPole-v1", "dqn"),
    ),
}


def measure(row):
    return {name: list(map(float, values)) for name, values in ROWS[row][2]()}


def table(measured):
    yield "Task and measure", "Run", "Each seed"
    for row, runs in measured.items():
        title, form, _ = ROWS[row]
        for number, (name, values) in enumerate(runs.items()):
            yield "" if number else title, name, each(values, form)
