"""The benchmarks are too slow to run here, but they must not fall behind the package."""

import importlib
import json
import subprocess
import sys
import types
from pathlib import Path

import pytest
from support import TESTS

BENCHMARKS = TESTS.parent / "benchmarks"


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("run")


def test_every_case_imports_and_has_its_place_in_the_manual(run):
    assert {path.stem for path in BENCHMARKS.glob("cases/*.py")} == set(run.CASES)
    for case in run.CASES:
        assert run.module_of(case).ROWS
        assert f"<!-- {case} -->\n|" in run.PAGE.read_text("utf-8")


def test_our_side_of_a_comparison_starts():
    command = [sys.executable, BENCHMARKS / "side_ours.py", "{}"]
    assert subprocess.check_output(command, input="", text=True) == "ready\n"


def test_a_kept_row_is_published_without_being_measured_again(run, monkeypatch):
    case = types.SimpleNamespace(ROWS=["row"], table=lambda x: [("A", "B"), *x.items()])
    monkeypatch.setattr(run, "module_of", lambda _: case)
    monkeypatch.setattr(run, "FOLDER", Path())
    monkeypatch.setattr(run, "PAGE", Path("page.md"))
    monkeypatch.setattr(sys, "argv", ["run.py", "speed", "--publish"])
    Path("speed/row").mkdir(parents=True)
    Path("speed/row/result.json").write_text(json.dumps(7))
    run.PAGE.write_text("Above\n<!-- speed -->\nstale\n<!-- /speed -->\n")
    run.main()
    table = "| A | B |\n|---|---|\n| row | 7 |"
    assert run.PAGE.read_text() == f"Above\n<!-- speed -->\n{table}\n<!-- /speed -->\n"
