"""Run directories as earlier versions wrote them. Never regenerate one of a released format."""

import importlib.metadata
import json
import shutil
import sys
from pathlib import Path

import flax.linen as nn
import numpy as np
import pytest
from support import TESTS, lines, rows, summary

import jaxrl_e2e as rl
from jaxrl_e2e.core import conversion, spaces
from jaxrl_e2e.experiments import evolve, report, search
from jaxrl_e2e.storage import checkpoints
from jaxrl_e2e.storage.runs import open_run

POLE, PENDULUM = [0.01, 0.02, 0.03, 0.04], [0.6, 0.8, 0.1]
# What the release itself gave for each run: as stored, and once resumed to its end.
EXPECTED = json.loads((TESTS / "format_1" / "expected.json").read_text())
# Their minibatches are now shuffled, or their values taken from the critic that acted.
CORRECTED = ("ppo_lstm_best", "ppo_lag_1", "impala_agents", "pqn_host")


@pytest.fixture(autouse=True)
def format_1(in_empty_folder, monkeypatch):
    """The runs that `EXPECTED` names, and three more.

    `train` is IMPALA at lag 1, `population` SAC with best weights, and `search` PQN with a GRU.
    """
    shutil.copytree(TESTS / "format_1", ".", dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", [*sys.path, str(TESTS / "format_1")])


class Notebook(nn.Module):
    """The network of the run `notebook`, defined again."""

    __module__ = "__main__"

    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(4)(x.reshape(len(x), -1)))


def value_of_ones(folder, **code):
    space = conversion.from_json(rl.load_run(folder).config["spaces"]["observation"])
    ones = spaces.map_leaves(lambda _, part: np.ones(part.shape, part.stored_dtype), space)
    return rl.load_policy(folder, trust_code=True, **code).value(ones)


@pytest.fixture
def unread(monkeypatch):
    """The arrays of each checkpoint that has been opened, less those that have been read."""
    left, read = {}, checkpoints.Checkpoint.read

    def noting(self, targets):
        left.setdefault(self.path, set(self.arrays)).difference_update(targets)
        return read(self, targets)

    monkeypatch.setattr(checkpoints.Checkpoint, "read", noting)
    return lambda folder: left[Path(folder, "checkpoints", "64").absolute()]


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_a_run_acts_and_resumes_as_it_did_in_the_release(name, unread, capsys):
    expected, code = EXPECTED[name], {"network": Notebook} if name == "notebook" else {}
    folder = Path(name).rename("Shared [lab]") if name == "brackets" else name
    assert value_of_ones(folder, **code) == pytest.approx(expected["value"], rel=1e-4, abs=2e-5)
    run = rl.train(run_dir=folder, mesh="1x1", env_workers=0, trust_code=True, **code)
    if name == "ppo_navix" and not importlib.metadata.version("navix").startswith("0."):
        # Navix 0.7 wrote it. Python 3.12 gets Navix 4, whose env states have another structure.
        assert {array.partition(".")[0] for array in unread(folder)} == {"actors"}
        assert "so the envs start new episodes" in capsys.readouterr().err
        assert run.summary["status"] == "finished"
        return
    assert not unread(folder)
    assert "Warning: The" not in capsys.readouterr().err
    assert run.summary["status"] == "finished"
    assert not run.config["convolve_stacks"]
    if name == "ppo_lag_1":  # Its saved rollout gets the values that the release would have used.
        assert run.metrics["loss"][0, 2] == pytest.approx(expected["resumed_loss"][0], rel=2e-3)
    if name in CORRECTED:
        return
    np.testing.assert_allclose(run.metrics["loss"][0, 2:], expected["resumed_loss"], 2e-3, 1e-5)
    assert value_of_ones(folder) == pytest.approx(expected["resumed_value"], rel=2e-3)


def test_a_run_opens_in_todays_form():
    run = open_run("own_code")
    assert list(run.teams) == [""]
    assert run.options.frame_stack == 1
    assert not run.options.enforce_time_limit
    assert run.flags["optimizer"] == "radam"


def test_an_older_run_names_the_code_that_it_needs(capsys):
    with pytest.raises(rl.UsageError, match="released:Torso, which only your own runs"):
        rl.load_policy("own_code")
    rl.load_policy("own_code", trust_code=True)
    assert "Importing released:Torso" in capsys.readouterr().err
    with pytest.raises(rl.UsageError, match="released:Torso, which --notrust_code"):
        rl.load_policy("own_code", trust_code=False)
    with pytest.raises(rl.UsageError, match="give it to rl.load_policy as network="):
        rl.load_policy("notebook")


@pytest.mark.parametrize(
    ("folder", "choice", "observation", "value"),
    [
        ("train", dict(member=1), POLE, -1.634769),
        ("population", dict(member=1), PENDULUM, -0.5078789),
        ("population", dict(checkpoint="best"), PENDULUM, -0.5067790),
        ("search/trials/0", {}, POLE, 0.6722858),
    ],
)
def test_policies_give_the_values_that_their_writer_gave(folder, choice, observation, value):
    assert rl.load_policy(folder, **choice).value(observation) == pytest.approx(value, rel=1e-4)


def test_a_run_resumes(unread, capsys):
    before, run = rows("train"), rl.load_run("train")
    assert (run.summary["status"], run.metrics["step"].shape) == ("stopped", (2, 2))
    assert rl.train(run_dir="train").summary["status"] == "finished"
    assert rows("train")[:4] == before
    assert len(rows("train")) == 8
    assert not unread("train")
    assert "no longer fit" not in capsys.readouterr().err


def test_a_population_adds_a_generation(unread, capsys):
    before = lines("population/lineage.jsonl")
    assert evolve.main(["--run_dir=population", "--total_steps=96"]) == 0
    after = lines("population/lineage.jsonl")
    assert after[:4] == before
    assert [row["parent"] for row in after[4:]] == [1, 1]
    assert not unread("population")
    assert "no longer fit" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_search_adds_a_trial():
    (before,) = lines("search/trials.jsonl")
    assert search.main(["--run_dir=search", "--trials=2", "--workers=1"]) == 0
    old, new = lines("search/trials.jsonl")
    assert old == before | {"run_dir": str(Path("search/trials/0").absolute())}
    assert new["status"] == "finished"
    assert new["flags"] != old["flags"]
    assert summary("search")["best"]["score"] == max(old["score"], new["score"])


def test_one_report_reads_them_all():
    assert (
        report.main([*EXPECTED, "train", "population", "search", "--out=r.html", "--csv=r.csv"])
        == 0
    )
    table = Path("r.csv").read_text("utf-8")
    assert all(name in table for name in ("impala", "sac", "pqn"))
