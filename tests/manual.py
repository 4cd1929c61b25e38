"""Runs the commands and programs of the README and the docs, page by page. Use `make manual`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    page.name: re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    for page in PAGES
}


@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks])
def test_every_example_runs(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, code in BLOCKS[page]:
        if language == "sh":  # `make` and `pip` are what has brought us here.
            command = ["sh", "-ec", re.sub(r"(?m)^(make|pip) .*", "", code)]
        else:
            command = [sys.executable, "-c", code]
        result = subprocess.run(
            command,
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert result.returncode == 0, f"{code}\n{result.stdout}\n{result.stderr}"
