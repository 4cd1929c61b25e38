"""Each combination of features trains and resumes exactly, or is refused for a stated reason."""

import itertools
import random
import shutil

import combined
import pytest
from support import TESTS, hashes, rows

import jaxrl_e2e as rl

FEATURES = {
    "agent": ["ppo", "impala", "pqn", "sac", "dqn", "alphazero"],
    "place": ["device", "host"],
    "memory": ["none", "gru", "transformer", "frames"],
    "masks": [False, True],
    "teams": [False, True],
    "turns": [False, True],
    "lag": [0, 1],
    "devices": [1, 2],
    "choices": [False, True],
    "data": ["none", "priorities", "hindsight", "logs"],
    "sets": [False, True],
    "cost": [False, True],
    "regularized": [False, True],
}
REPLAYING, REMEMBERING = ("sac", "dqn"), ("gru", "transformer")
# When a combination is refused, words of its message, and the sentence of limits.md that says so.
LIMITS = [
    (
        lambda case: case["teams"] and case["turns"],
        "one slot plays both sides",
        "One policy plays both sides, so they cannot have teams",
    ),
    (
        lambda case: case["sets"] and case["memory"] == "frames",
        "could not follow one",
        "A set cannot be in a stack of frames",
    ),
    (
        lambda case: case["agent"] == "alphazero" and (case["place"] == "host" or case["teams"]),
        "tree search",
        "It needs an on-device env in which one agent moves at each step",
    ),
    (
        lambda case: case["cost"] and case["turns"],
        "add up both players' costs",
        "A game of turns cannot have a cost limit",
    ),
    (
        lambda case: case["memory"] in REMEMBERING and case["agent"] in REPLAYING and case["turns"],
        "has no --memory",
        "SAC and DQN cannot be recurrent there",
    ),
    (
        lambda case: case["data"] == "hindsight" and (case["turns"] or case["teams"]),
        "--hindsight",
        "It needs an env with one team, and no turns",
    ),
    (
        lambda case: (
            case["data"] == "logs"
            and case["turns"]
            and (case["agent"] in REPLAYING or case["memory"] != "none")
        ),
        "whose turn it was",
        "A game of turns can only be cloned",
    ),
    (
        lambda case: case["data"] == "logs" and case["teams"],
        "Give right weights",
        "pretraining needs weights for the others",
    ),
]
STEPS_PER_UPDATE = 16


def limit_of(case):
    return next((limit for limit in LIMITS if limit[0](case)), None)


def pairs_in(case):
    return set(itertools.combinations(case.items(), 2))


def draw(seed):
    """Combinations that work, until they hold every pair of values that can; and some that fail."""
    every = [dict(zip(FEATURES, x, strict=True)) for x in itertools.product(*FEATURES.values())]
    every = [x for x in every if x["agent"] in REPLAYING or x["data"] in ("none", "logs")]
    every = [x for x in every if x["agent"] == "ppo" or not x["cost"]]
    random.Random(seed).shuffle(every)
    working, chosen = [case for case in every if not limit_of(case)], []
    missing = set().union(*map(pairs_in, working := working[:2000]))
    while missing:
        chosen.append(max(working, key=lambda case: len(pairs_in(case) & missing)))
        missing -= pairs_in(chosen[-1])
    refused = ([case for case in every if limit_of(case) is limit][:4] for limit in LIMITS)
    return chosen, sum(refused, [])


WORKING, REFUSED = draw(seed=0)


def name_of(case):
    return " ".join(f"{name}={x}" for name, x in case.items() if x not in (False, "none"))


def flags_of(case):
    env, kwargs = combined.OnDevice, {name: case[name] for name in ("masks", "teams", "turns")}
    if case["place"] == "host":
        several = combined.InTurns if case["turns"] else combined.Parallel
        env = several if case["teams"] or case["turns"] else combined.Single
        kwargs = {"masks": case["masks"]}
    form = dict(goals=case["data"] == "hindsight", choices=case["choices"], sets=case["sets"])
    kwargs |= form
    flags = dict(env=env, env_kwargs=kwargs, agent=case["agent"], policy_lag=case["lag"])
    flags |= dict(num_envs=4, rollout_length=4, hidden_sizes="4", mesh=f"1x{case['devices']}")
    flags |= dict(total_steps=4 * STEPS_PER_UPDATE, log_every=STEPS_PER_UPDATE, eval_every=0)
    flags |= dict(env_workers=0, quiet=True)
    if case["teams"]:
        flags["teams"] = {"left_*": "left", "*": "right"}
    if case["agent"] in REPLAYING:
        flags |= dict(warmup_steps=0, gradient_steps=0.125, replay_size=48, minibatch_size=8)
        flags |= dict(sequence_length=2, burn_in=1) if case["memory"] in REMEMBERING else {}
    else:
        flags |= dict(num_minibatches=2)
    past = {"none": {}, "gru": dict(memory="gru", memory_size=4), "frames": dict(frame_stack=2)}
    past["transformer"] = dict(memory="transformer", memory_size=4, memory_length=3)
    flags |= dict(max_items=3) if case["sets"] and case["place"] == "host" else {}
    flags |= dict(simulations=4) if case["agent"] == "alphazero" else {}
    flags |= dict(cost_limit=1) if case["cost"] else {}
    flags |= dict(network=combined.Regularized) if case["regularized"] else {}
    logs = combined.demonstrations(case["masks"], **form)
    data = dict(none={}, priorities=dict(priority_exponent=0.6), hindsight=dict(hindsight="future"))
    data["logs"] = dict(demonstrations=logs, pretrain_steps=3)
    return flags | past[case["memory"]] | data[case["data"]]


@pytest.mark.slow
@pytest.mark.parametrize("case", WORKING, ids=name_of)
def test_it_trains_and_resumes_exactly(case):
    flags = flags_of(case)
    rl.train(**flags, run_dir="resumed", callback=lambda new: new[0]["step"] > STEPS_PER_UPDATE)
    stopped = hashes("resumed")
    if case["place"] == "host" and case["turns"]:  # Its episodes start anew, but always alike.
        shutil.copytree("resumed", "whole")
    for name in ("resumed", "whole"):
        (member,) = rl.train(**flags, run_dir=name).summary["members"]
        assert member["status"] == "ok"
    assert hashes("resumed") != stopped
    assert hashes("resumed") == hashes("whole")
    assert rows("resumed") == rows("whole")


@pytest.mark.parametrize("case", REFUSED, ids=name_of)
def test_it_is_refused_for_a_reason_that_the_manual_gives(case):
    _, message, sentence = limit_of(case)
    with pytest.raises(rl.UsageError, match=message):
        rl.train(**flags_of(case))
    assert sentence in (TESTS.parent / "docs/limits.md").read_text("utf-8")
