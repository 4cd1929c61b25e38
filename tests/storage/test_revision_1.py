"""Run directories of the second release. Never regenerate them."""

import json
import shutil
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from support import TESTS, contents, edit_config, lines

import jaxrl_e2e as rl
from jaxrl_e2e.config import flagfiles
from jaxrl_e2e.core import conversion, spaces
from jaxrl_e2e.experiments import breed, evaluate, export, report, search, train
from jaxrl_e2e.storage.runs import open_run

# What the release itself gave for each run: as stored, and once resumed to its end.
EXPECTED = json.loads((TESTS / "revision_1" / "expected.json").read_text())
# Their rewards are now scaled to fit the atoms, or by sums that go on through an agent's waits.
RESCALED = ("dqn_frames", "sac_atoms", "waiting")
SECRET = "dummy-hunter2"  # In the run `switches`.


@pytest.fixture(autouse=True)
def revision_1(in_empty_folder, monkeypatch):
    """The runs that `EXPECTED` names, a search, three exported files, and the jobs bred of them."""
    shutil.copytree(TESTS / "revision_1", ".", dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", [*sys.path, str(TESTS / "revision_1")])


def value_and_action_at_ones(folder):
    config = rl.load_run(folder).config
    stored, extras = config["spaces"], {}
    space = conversion.from_json(stored.get("frame", stored["observation"]))
    if config["agent_index"]:
        space, extras = space["observation"], {"agent_index": 1}
    if stored["masked"]:
        size = conversion.convert_action(conversion.from_json(stored["action"])).size
        extras["action_mask"] = np.ones(size, bool)
    ones = spaces.map_leaves(lambda _, part: np.ones(part.shape, part.stored_dtype), space)
    policy = rl.load_policy(folder, team=config["team"])
    return policy.value(ones, **extras), np.hstack(jax.tree.leaves(policy.step(ones, **extras)[0]))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_run_acts_as_it_did(name):
    value, action = value_and_action_at_ones(name)
    assert value == pytest.approx(EXPECTED[name]["value"], rel=1e-4)
    np.testing.assert_allclose(action, EXPECTED[name]["action"], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_a_run_evaluates_exports_and_resumes(name, capsys):
    expected, flags = EXPECTED[name], dict(trust_code=True, env_workers=0)
    played = rl.evaluate(name, episodes=2, greedy=True, max_episode_steps=32, **flags)
    np.testing.assert_allclose(played["members"][0]["returns"], expected["returns"], rtol=1e-3)
    team = ["--team=left"] * (name == "teams")
    assert export.main([f"--run_dir={name}", "--trust_code", *team]) == 0
    run = rl.train(run_dir=name, mesh="1x1", **flags)
    assert run.summary["status"] == "finished"
    assert "no longer fit" not in capsys.readouterr().err
    if name not in RESCALED:
        np.testing.assert_allclose(run.metrics["loss"][0, 2:], expected["resumed_loss"], rtol=2e-3)
        assert value_and_action_at_ones(name)[0] == pytest.approx(expected["resumed_value"], 2e-3)


def test_one_report_reads_them_all():
    assert report.main([*EXPECTED, "search", "bred", "--csv=r.csv"]) == 0
    table = Path("r.csv").read_text("utf-8")
    assert [name for name in ("Sides", "Nim", "Irregular", "dqn", "sac") if name not in table] == []


@pytest.mark.slow
def test_a_search_adds_a_trial():
    before = lines("search/trials.jsonl")
    assert search.main(["--run_dir=search", "--trials=3", "--workers=1", "--fresh_seeds=0"]) == 0
    after = lines("search/trials.jsonl")
    assert [row["score"] for row in after[:2]] == [row["score"] for row in before]
    assert after[2]["status"] == "finished"
    assert rl.load_run(after[2]["run_dir"]).config["obs_clip"] == 10


def test_exported_weights_compute_what_they_did():
    program = rl.Program("CartPole-v1", init_from="uploads/0.npz")
    assert program.policy(program.init()).value([1, 1, 1, 1]) == pytest.approx(92.6938, rel=1e-4)


def test_a_job_trains_and_its_parents_breed_again(capsys):
    assert train.main([*flagfiles.expand(["--flagfile=bred/0.flags"]), "--run_dir=job"]) == 0
    assert rl.load_run("job").config["descent"]["generation"] == 1
    assert breed.main(["uploads/0.npz", "uploads/1.npz", "--out=bred", "--population=1"]) == 0
    assert {path.name for path in Path("bred").iterdir()} == {"0.npz", "0.flags", "lineage.jsonl"}
    assert "Warning" not in capsys.readouterr().err


def test_a_stored_secret_is_never_shown_and_can_be_replaced(capsys, monkeypatch):
    evaluate.main(["--run_dir=switches", "--episodes=1", "--trust_code"])
    export.main(["--run_dir=switches", "--out=p.npz"])
    report.main(["switches", "turns", "--csv=r.csv"])
    assert SECRET not in f"{rl.load_run('switches').config} {capsys.readouterr()}"
    holders = [path for path, text in contents(".").items() if SECRET.encode() in text]
    assert holders == [Path("switches/config.json")]
    monkeypatch.setenv("DB", SECRET)
    rl.train(run_dir="switches", env_kwargs={"db_password_2": "${DB}"}, trust_code=True, mesh="1x1")
    assert SECRET not in Path("switches/config.json").read_text()


@pytest.mark.parametrize(("is_in_place", "age"), [(True, 0), (False, 0), (True, 600)])
def test_an_unsigned_run_is_the_users_own_only_where_and_when_it_was_saved(is_in_place, age):
    record = Path("turns/checkpoints/64/_CHECKPOINT_METADATA")
    saved = {"commit_timestamp_nsecs": time.time_ns() - age * 10**9}
    record.write_text(json.dumps(json.loads(record.read_text()) | saved))
    edit_config("turns", run_dir=str(Path("turns" if is_in_place else "other").absolute()))
    assert open_run("turns").is_own == (is_in_place and not age)
