"""Figures, tables and data frames for a paper."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support import write_run

import jaxrl_e2e as rl
from jaxrl_e2e.experiments import report

LABEL = r"_50% <b>&|$x$ \input{a}"
RETURNS = np.arange(4.0)[:, None] + np.zeros(10)  # The IQM is 1.5.


@pytest.fixture(autouse=True)
def runs(in_empty_folder):
    write_run("runs/a", RETURNS, label=LABEL)
    write_run("runs/b", RETURNS + 10, gamma=0.9, agent="/home/someone/agents.py:Mine")


@pytest.mark.parametrize(("name", "start"), [("f.pdf", b"%PDF"), ("f.png", b"\x89PNG")])
def test_a_figure_has_the_format_of_its_name(name, start):
    assert report.main(["runs", f"--out={name}"]) == 0
    assert Path(name).read_bytes().startswith(start)


def test_a_legend_has_the_label_as_text_and_no_path():
    assert report.main(["runs", "--out=f.svg"]) == 0
    text = "".join(ElementTree.parse("f.svg").getroot().itertext())
    assert LABEL in text
    assert "Mine" in text
    assert "someone" not in text


@pytest.mark.parametrize(
    ("name", "row"),
    [
        (
            "t.tex",
            r"\_50\% \textless{}b\textgreater{}\&\textbar{}\$x\$ \textbackslash{}input\{a\} & $1.5",
        ),
        ("t.md", r"| \_50% &lt;b&gt;&amp;\|\$x\$ \\input{a} | 1.5"),
    ],
)
def test_a_table_escapes_the_label(name, row):
    assert report.main(["runs", f"--table={name}"]) == 0
    assert row in Path(name).read_text()


def test_a_frame_has_a_row_for_each_member_and_log_point():
    frame = rl.load_runs("runs/a", "runs/b").to_pandas()
    assert len(frame) == 2 * 4 * 10
    assert {"label", "env", "seed", "step"} <= set(frame)
    assert frame.groupby("gamma").episode_return.mean().to_dict() == {0.99: 1.5, 0.9: 11.5}
    assert "num_envs" not in frame
    assert LABEL in set(frame.label)
