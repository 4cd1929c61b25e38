"""Two versions of the user's code are never taken for the same."""

import os
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from support import TINY, arguments, lines, write_run

import jaxrl_e2e as rl
from jaxrl_e2e.config import sources
from jaxrl_e2e.config.resolve import Request
from jaxrl_e2e.experiments import report, search
from jaxrl_e2e.searching.space import define
from jaxrl_e2e.system import usercode

ENV = """
import jax, jaxrl_e2e as rl
from rules import pay

class Env(rl.DeviceEnv):
    observation_space, action_space, time_limit = rl.Box(0, 1, (1,)), rl.Discrete(2), 2
    def reset_one(self, key): return 0, rl.TimeStep(jax.numpy.zeros(1))
    def step_one(self, state, action, key): return state, rl.TimeStep(jax.numpy.zeros(1), pay.of())
"""
FILES = {
    "env.py": ENV,
    "rules/__init__.py": "",
    "rules/pay.py": "def of():\n    from .table import PAY\n    return PAY\n",
    "rules/table.py": "PAY = 1.0\n",
    "rules/unused.py": "",
}
SHORT = dict(env="mine/env.py:Env", total_steps=32, devices=1, **TINY)


def edit(name="mine/rules/table.py", text="PAY = 100.0\n"):
    Path(name).write_text(text)


@pytest.fixture(autouse=True)
def project(in_empty_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in FILES.items():
        Path("mine", name).parent.mkdir(exist_ok=True)
        Path("mine", name).write_text(text)


def test_every_file_that_is_imported_counts_and_no_other():
    hashes = sources.files_of({"env": "mine/env.py:Env"}, {})["env"]
    assert hashes.keys() == FILES.keys() - {"rules/unused.py"}
    shutil.move("mine", "moved")
    assert sources.files_of({"env": "moved/env.py:Env"}, {})["env"] == hashes


def test_the_files_behind_a_class_an_object_and_a_registered_name_count(monkeypatch):
    cls = usercode.load("mine/env.py:Env")
    monkeypatch.setitem(
        gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", "rules.pay:of")
    )
    for env in (cls, cls(), lambda: cls(), "Mine-v0"):
        assert "rules/table.py" in sources.files_of({"env": env}, {})["env"]


def test_a_module_of_an_installed_package_counts_by_itself():
    reference = "gymnasium.envs.toy_text.taxi:TaxiEnv"
    usercode.load(reference)
    assert list(sources.files_of({"env": reference}, {})["env"]) == [
        "gymnasium/envs/toy_text/taxi.py"
    ]


def test_a_search_takes_neither_a_foreign_name_nor_an_objects_state_for_an_edit():
    def space_of(**flags):
        return define(Request(flags), {}, {"gamma": "uniform(0.5,1)"}, None)

    assert space_of(env="Theirs-v0", env_python="python3").source_files() == {"env": {}}
    built = []
    space = space_of(env=lambda: built.append(1))
    before = space.source_files()
    built.append(1)
    assert space.source_files() == before


def test_an_edited_helper_and_another_projects_are_loaded_afresh():
    def pay(folder):
        return usercode.load(f"{folder}/env.py:Env")().step_one(0, 0, None)[1].reward

    shutil.copytree("mine", "other")
    edit("other/rules/table.py", "PAY = -7.0\n")
    assert [pay("mine"), pay("other")] == [1, -7]
    edit()
    assert pay("mine") == 100


@pytest.mark.slow
def test_a_resume_an_evaluation_and_a_report_all_see_an_edited_helper(capsys):
    rl.train(run_dir="a", **SHORT)
    shutil.copytree("a", "across")
    edit()
    rl.evaluate("a", episodes=1)
    assert "last started, in rules/table.py" in capsys.readouterr().err
    rl.train(run_dir="across", total_steps=64, devices=1)
    assert "has been edited (rules/table.py)" in capsys.readouterr().err
    rl.train(run_dir="b", seed=1, **SHORT)
    rl.train(run_dir="c", seed=2, **SHORT)
    frame = rl.load_runs("a", "b", "c", "across").to_pandas()
    labels = frame.groupby(frame.run_dir.map(os.path.basename)).label.first()
    assert labels["b"] == labels["c"]
    assert len({labels["a"], labels["b"], labels["across"]}) == 3
    report.main(["a", "b"])
    assert "differ in rules/table.py" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "groups", "is_shown"),
    [("goal_token", 2, True), ("team_token", 2, False), ("password", 1, False)],
)
def test_a_report_keeps_runs_apart_unless_only_a_plain_secret_differs(name, groups, is_shown):
    for seed, value in enumerate(["lefty", "right"]):
        write_run(f"r{seed}", np.ones((1, 3)), seed=seed, env_kwargs={name: value})
    frame = rl.load_runs("r0", "r1").to_pandas()
    assert frame.label.nunique() == groups
    assert ("lefty" in frame.to_csv()) == is_shown


@pytest.mark.slow
def test_a_search_does_not_go_on_across_an_edit():
    flags = SHORT | dict(run_dir="s", learning_rate="uniform(1e-4,1e-3)", workers=1, fresh_seeds=0)
    search.main(arguments(flags | dict(trials=1)))
    edit()
    with pytest.raises(rl.UsageError, match="since trial 0, in rules/table.py"):
        search.main(["--run_dir=s", "--trials=2", "--workers=1"])
    edit(text=FILES["rules/table.py"])
    search.main(["--run_dir=s", "--trials=2", "--workers=1"])
    assert [row["score"] for row in lines("s/trials.jsonl")] == [2, 2]
