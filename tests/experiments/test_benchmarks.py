"""The benchmarks are too slow to run here, but they must not fall behind the package."""

import re
import runpy
import subprocess
import sys

import pytest
from support import TESTS

BENCHMARKS = TESTS.parent / "benchmarks"
CASES = runpy.run_path(str(BENCHMARKS / "run.py"))["CASES"]


@pytest.mark.parametrize("name", CASES)
def test_a_case_imports(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    monkeypatch.syspath_prepend(BENCHMARKS)
    assert runpy.run_path(str(CASES[name]))["__doc__"]


def test_our_side_of_a_comparison_starts():
    command = [sys.executable, BENCHMARKS / "side_ours.py", "{}"]
    assert subprocess.check_output(command, input="", text=True) == "ready\n"


def test_the_command_passes_its_arguments_to_the_case():
    command = [sys.executable, BENCHMARKS / "run.py", "speed", "none"]
    assert (
        "unknown workloads ['none']" in subprocess.run(command, capture_output=True).stderr.decode()
    )


def test_the_manual_names_only_real_cases():
    pages = [*TESTS.parent.glob("docs/*.md"), TESTS.parent / "BUILD.md", TESTS.parent / "Makefile"]
    text = "".join(page.read_text("utf-8") for page in pages)
    assert set(re.findall(r"benchmarks/run\.py (\w+)", text)) <= set(CASES)
