"""Run directories as earlier versions wrote them. Never regenerate one of a released format."""

import shutil
from pathlib import Path

import pytest
from support import TESTS, lines, rows, summary

import jaxrl_e2e as rl
from jaxrl_e2e.experiments import evolve, report, search

POLE, PENDULUM = [0.01, 0.02, 0.03, 0.04], [0.6, 0.8, 0.1]


@pytest.fixture(autouse=True)
def format_1(in_empty_folder):
    """IMPALA at lag 1; a population of SAC with best weights; a search of PQN with a GRU."""
    shutil.copytree(TESTS / "format_1", ".", dirs_exist_ok=True)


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


def test_a_run_resumes(capsys):
    before, run = rows("train"), rl.load_run("train")
    assert (run.summary["status"], run.metrics["step"].shape) == ("stopped", (2, 2))
    assert rl.train(run_dir="train").summary["status"] == "finished"
    assert rows("train")[:4] == before and len(rows("train")) == 8
    assert "no longer fit" not in capsys.readouterr().err


def test_a_population_adds_a_generation(capsys):
    before = lines("population/lineage.jsonl")
    assert evolve.main(["--run_dir=population", "--total_steps=96"]) == 0
    after = lines("population/lineage.jsonl")
    assert after[:4] == before and [row["parent"] for row in after[4:]] == [1, 1]
    assert "no longer fit" not in capsys.readouterr().err


def test_a_search_adds_a_trial():
    (before,) = lines("search/trials.jsonl")
    assert search.main(["--run_dir=search", "--trials=2", "--workers=1"]) == 0
    old, new = lines("search/trials.jsonl")
    assert old == before | {"run_dir": str(Path("search/trials/0").absolute())}
    assert new["status"] == "finished" and new["flags"] != old["flags"]
    assert summary("search")["best"]["score"] == max(old["score"], new["score"])


def test_one_report_reads_them_all():
    assert report.main(["train", "population", "search", "--out=r.html", "--csv=r.csv"]) == 0
    table = Path("r.csv").read_text("utf-8")
    assert all(name in table for name in ("impala", "sac", "pqn"))
