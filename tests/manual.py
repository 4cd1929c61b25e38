"""Runs the commands and programs of the README and the docs, page by page. Use `make manual`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r'^ *```(\w*)(?: title="(.*?)")?\n(.*?)^ *```', re.M | re.S)
BLOCKS = {page.name: BLOCK.findall(page.read_text("utf-8")) for page in PAGES}


def run(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, f"{command[-1]}\n{result.stdout}\n{result.stderr}"


def test_the_notebook_runs(tmp_path):
    shutil.copy(ROOT / "docs/tutorial.ipynb", tmp_path)
    run([Path(sys.executable).with_name("jupyter-execute"), "tutorial.ipynb"], tmp_path)
    assert {"report.html", "curves.png", "policy.onnx", "paths.png"} <= set(os.listdir(tmp_path))


def test_every_block_is_one_that_runs():
    assert {language for blocks in BLOCKS.values() for language, *_ in blocks} == {"sh", "python"}


def test_the_readme_shows_the_env_that_is_benchmarked():
    shown = {file: code for _, file, code in BLOCKS["README.md"]}
    assert shown["puck.py"] == (ROOT / "examples/puck.py").read_text("utf-8")


# The tutorial's notebook has the same code as its page.
@pytest.mark.parametrize("page", [x for x in BLOCKS if BLOCKS[x] and x != "tutorial.md"])
def test_every_example_runs(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for language, file, code in BLOCKS[page]:
        if file:
            (tmp_path / file).write_text(code, "utf-8")
        elif language == "sh":  # `make` is what has brought us here.
            run(["sh", "-ec", re.sub(r"(?m)^make .*", "", code)], tmp_path)
        else:
            run([sys.executable, "-c", code], tmp_path)
