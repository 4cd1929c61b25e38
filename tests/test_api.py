"""What has been released keeps working. Add to released.json at a release; never take from it."""

import inspect
import json
import operator
import os
import re
import runpy
import subprocess
import sys

import pytest
from support import TESTS, TINY

import jaxrl_e2e as rl
from jaxrl_e2e.config import presets

RELEASED = json.loads((TESTS / "released.json").read_text())


def arguments_of(name):
    parameters = inspect.signature(operator.attrgetter(name)(rl)).parameters.values()
    return [p for p in parameters if p.name != "self" and p.kind is not p.VAR_KEYWORD]


def test_released_names_and_presets_remain():
    assert set(RELEASED["names"].split()) <= {name for name in rl.__all__ if getattr(rl, name)}
    assert set(RELEASED["presets"].split()) <= set(presets.names())


@pytest.mark.parametrize("name", RELEASED["arguments"])
def test_released_arguments_keep_their_order_and_new_ones_are_optional(name):
    released, now = RELEASED["arguments"][name].split(), arguments_of(name)
    assert [p.name for p in now[: len(released)]] == released
    assert all(p.default is not p.empty for p in now[len(released) :])


def test_released_flags_remain():
    page = runpy.run_path(TESTS.parent / "docs" / "write_flags.py")["page"]()
    now = {
        section.partition("\n")[0]: set(re.findall(r"^\| `--(?:\[no\])?(\w+)", section, re.M))
        for section in page.split("\n## ")[1:]
    }
    for title, names in RELEASED["flags"].items():
        shared = now["Every agent"] if title.startswith("--agent") else set()
        assert set(names.split()) <= now[title] | shared, title


@pytest.mark.parametrize("name", RELEASED["arguments"])
def test_every_public_argument_is_documented(name):
    text = inspect.getdoc(operator.attrgetter(name)(rl))
    assert text
    assert [p.name for p in arguments_of(name) if f"{p.name}:" not in text] == []


@pytest.mark.slow
def test_training_leaves_the_process_as_it_found_it():
    code = """
import logging, os, signal, sys
import jax, orbax.checkpoint, jaxrl_e2e as rl

def process():
    stand_ins = [n for n, m in sys.modules.items() if "jaxrl_e2e" in type(m).__module__]
    loggers = map(logging.getLogger, ("", "absl"))
    loggers = [(list(x.handlers), list(x.filters), x.level) for x in loggers]
    cache = {name: value for name, value in jax.config.values.items() if "cache" in name}
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return stand_ins, loggers, cache, handlers, os.environ.get("XLA_FLAGS"), sys.stdout, sys.stderr

before = process()
flags = dict(total_steps=64, num_envs=4, rollout_length=8, hidden_sizes="8", env_workers=0)
for env in ("CartPole-v1", "gymnasium/CartPole-v1"):
    rl.train(env, **flags).policy().act([0, 0, 0, 0])
for old, new in zip(before, process()):
    assert old == new, (old, new)
held = [x for name, m in sys.modules.items() if "gymnax" in name for x in vars(m).values()]
assert not any("jaxrl_e2e" in type(x).__module__ for x in held)
"""
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment["XDG_CACHE_HOME"] = os.path.abspath("cache")
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert os.listdir("cache/jaxrl_e2e")


def test_a_finished_run_takes_a_new_label_and_its_best_policy_says_which_it_is():
    flags = dict(total_steps=64, eval_every=32, eval_episodes=1, run_dir="run", quiet=True, **TINY)
    rl.train("CartPole-v1", **flags)
    assert rl.train(run_dir="run", label="Ours").config["label"] == "Ours"
    assert rl.evaluate(rl.load_policy("run", checkpoint="best"), episodes=1)["checkpoint"] == "best"


def test_a_list_of_callbacks_is_refused_before_training():
    with pytest.raises(rl.UsageError, match="one function"):
        rl.train("CartPole-v1", callback=[print])
