"""A run survives wherever it is stopped, whatever its path, and whatever fails around it."""

import errno
import io
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import (
    BINARY,
    TESTS,
    TINY,
    arguments,
    contents,
    finish,
    hashes,
    launch,
    lines,
    probe,
    rows,
    simulator,
    summary,
    wait_for,
)

import jaxrl_e2e as rl
from jaxrl_e2e.experiments import evolve, report, search
from jaxrl_e2e.storage import checkpoints, metric_log
from jaxrl_e2e.system import signals
from jaxrl_e2e.training import loop
from jaxrl_e2e.training.hooks import evaluation as evaluation_hook
from jaxrl_e2e.training.output.console import Console

FLAGS = dict(env=probe("Drift"), total_steps=256, log_every=64, run_dir="r", **TINY)
EVALUATED = FLAGS | dict(eval_every=128, eval_episodes=2)


def until(step):
    return lambda rows: rows[0]["step"] >= step


@pytest.mark.parametrize("merge", ["select", "average"])
@pytest.mark.slow
def test_a_stop_before_or_after_the_first_of_everything_resumes_exactly(merge, monkeypatch):
    """The first row is at update 2, the first evaluation at 3, and a generation ends at 4."""
    flags = EVALUATED | dict(eval_every=96, population=2, generations=2, merge=merge, mesh="1x1")
    assert (
        evolve.main(arguments(flags | dict(run_dir="whole", learning_rate="uniform(0,0.1)"))) == 0
    )
    monkeypatch.setattr(loop, "CHUNK_SECONDS", 0)
    advance, done = loop.Loop._run_chunk, [0]

    def counting(self, start, end, stopper):
        done[0] = end
        return advance(self, start, end, stopper)

    monkeypatch.setattr(loop.Loop, "_run_chunk", counting)
    for stop in (0, 1, 2, 3, 4, 5, 99) if merge == "select" else (0, 4, 99):
        reason = property(lambda _, stop=stop: "a test" if done[0] >= stop else None)
        monkeypatch.setattr(signals.Stopper, "reason", reason)
        status = evolve.main(arguments(flags | dict(learning_rate="uniform(0,0.1)")))
        assert (status, summary("r")["steps"]) == ((75, 32 * stop) if stop < 99 else (0, 256))
    for read in (hashes, rows, lambda run: lines(f"{run}/lineage.jsonl")):
        assert read("r") == read("whole")


def test_evaluation_can_be_added_and_dropped_on_a_resume():
    rl.train(**FLAGS, callback=until(64))
    rl.train(**EVALUATED, callback=until(128))
    best = rl.load_policy("r", checkpoint="best").value(np.ones(3))
    run = rl.train(run_dir="r", eval_every=0)
    assert np.isfinite(run.metrics["eval_return"][0]).tolist() == [False, True, False, False]
    assert run.policy(checkpoint="best").value(np.ones(3)) == best


@pytest.mark.slow
def test_a_resume_that_fails_leaves_the_directory_as_it_was(monkeypatch):
    def broken(*_):
        raise rl.UsageError("no evaluation")

    flags = FLAGS | dict(env=simulator("Picky"), env_workers=0)
    rl.train(**flags, callback=until(64))
    before = contents("r")
    Path("refuse").touch()
    with pytest.raises(rl.RunError, match="will not start"):
        rl.train(**flags | dict(total_steps=512))
    Path("refuse").unlink()
    monkeypatch.setattr(evaluation_hook.Evaluator, "__init__", broken)
    with pytest.raises(rl.UsageError, match="no evaluation"):
        rl.train(**flags, eval_every=64)
    assert contents("r") == before


def test_any_ordinary_path_works(capsys):
    folder = "Zoë's [a-z] *?/50%25 #1, {x} $HOME\\@2/run.orbax-checkpoint-tmp"
    rl.train(**FLAGS | dict(run_dir=folder), callback=until(64))
    command = capsys.readouterr().out.partition("To resume: ")[2]
    assert shlex.split(command)[-1] == f"--run_dir={Path(folder).absolute()}"
    assert rl.train(run_dir=folder).summary["status"] == "finished"
    copy = rl.train(**FLAGS, init_from=folder, learning_rate=0)
    assert hashes(copy.run_dir) == hashes(folder)
    assert report.main([folder]) == 0


def test_a_first_checkpoint_that_does_not_read_back_fails_the_run(monkeypatch):
    monkeypatch.setattr(checkpoints.Checkpoint, "read", lambda *_: 1 / 0)
    with pytest.raises(rl.RunError, match="does not read back"):
        rl.train(**FLAGS)
    assert summary("r")["status"] == "failed"
    assert not checkpoints.steps_in(Path("r"))


@pytest.mark.parametrize("how", ["moved", "deleted", "emptied"])
@pytest.mark.parametrize("step", [64, 256])
def test_a_run_whose_folder_was_reused_writes_nothing_more(how, step):
    new = {}

    def reuse(rows):
        if rows[0]["step"] == step:
            Path("r").rename("elsewhere") if how == "moved" else shutil.rmtree("r")
            if how != "deleted":
                Path("r").mkdir()
                for name in (".lock", "metrics.jsonl", "summary.json"):
                    Path("r", name).write_text("another run's")
                new.update(contents("r"))

    with pytest.raises(rl.RunError, match="moved, deleted or replaced"):
        rl.train(**FLAGS, callback=reuse)
    assert contents("r") == new
    assert Path("r").exists() == bool(new)


@pytest.mark.slow
def test_a_search_whose_folder_was_moved_stops():
    flags = FLAGS | dict(learning_rate="uniform(0,1)", workers=1, trials=1000)
    process = launch("search", **flags)
    wait_for(Path("r/trials/0.log").exists, process)
    Path("r").rename("elsewhere")
    status, output = finish(process)
    assert status == 1, output
    assert "moved, deleted or replaced" in output, output
    assert not Path("r/trials.jsonl").exists()


class Full(io.StringIO):
    def write(self, text):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_a_print_that_fails_does_not_end_training(monkeypatch):
    monkeypatch.setattr(sys, "stdout", full := Full())
    monkeypatch.setattr(sys, "stderr", full)
    assert rl.train(**FLAGS, callback=print).summary["status"] == "finished"
    assert sys.stdout is full


@pytest.mark.parametrize("output", ["| head -c 1", "> /dev/full"])
@pytest.mark.slow
def test_the_binary_and_its_workers_outlive_their_output(output):
    flags = FLAGS | dict(env=simulator("Picky"), env_workers=1)
    command = shlex.join([BINARY, "train", *arguments(flags)])
    subprocess.run(["sh", "-c", f"({command} 2>&1; echo $? > status) {output}"], timeout=180)
    assert Path("status").read_text() == "0\n"
    assert summary("r")["status"] == "finished"


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1"])
def test_other_signals_save_unless_they_are_ignored(name):
    number = getattr(signal, name)
    before = signal.signal(number, signal.SIG_DFL)
    with pytest.raises(rl.RunError, match=f"{name} stopped the run"):
        rl.train(**FLAGS, callback=lambda rows: os.kill(os.getpid(), number))
    assert checkpoints.steps_in(Path("r")) == [64]
    signal.signal(number, signal.SIG_IGN)
    run = rl.train(**FLAGS, callback=lambda rows: os.kill(os.getpid(), number))
    signal.signal(number, before)
    assert run.summary["status"] == "finished"


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt, SystemExit])
def test_an_unexpected_exception_saves_first(error, monkeypatch):
    def broken(*_):
        raise error

    rl.train(**FLAGS | dict(run_dir="whole"))
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(Console, "note_rows", broken)
        rl.train(**FLAGS)
    assert (summary("r")["status"], checkpoints.steps_in(Path("r"))) == ("failed", [64])
    rl.train(**FLAGS)
    assert (hashes("r"), rows("r")) == (hashes("whole"), rows("whole"))


DAMAGE = {
    "line 3 is not a row": lambda lines: [*lines[:2], "\0\0\0", *lines[3:]],
    "line 4 is not a row": lambda lines: [*lines[:3], '{"member": "a"}', *lines[4:]],
    "at line 3, rows are missing": lambda lines: [*lines[:2], *lines[3:]],
    "at line 5, rows are missing or repeated": lambda lines: [*lines[:4], *lines[2:]],
    "end at step 64, before 192": lambda lines: lines[:2],
}


@pytest.mark.slow
@pytest.mark.parametrize("words", DAMAGE)
def test_damaged_rows_are_named_and_kept_and_the_run_goes_on(words, capsys):
    rl.train(**FLAGS, num_seeds=2, callback=until(192))
    path = Path("r/metrics.jsonl")
    path.write_text(damaged := "\n".join(DAMAGE[words](path.read_text().splitlines())) + "\n")
    if "line" in words:
        with pytest.raises(rl.UsageError, match=f"{words}.*Restore it"):
            report.main(["r"])
    run = rl.train(run_dir="r")
    assert capsys.readouterr().err.count(words) == 1
    assert run.summary["status"] == "finished"
    assert Path("r/damaged/192_metrics.jsonl").read_text() == damaged
    assert metric_log.find_damage(Path("r"), 2, 256) is None


@pytest.mark.parametrize("how", ["garbled", "emptied", "reordered"])
def test_a_damaged_study_is_named_and_left_alone(how):
    shutil.copytree(TESTS / "format_1" / "search", "s")
    journal = Path("s/study.jsonl").read_text().splitlines(keepends=True)
    damaged = {"garbled": [journal[0], "?\n", *journal[2:]], "reordered": journal[::-1]}
    Path("s/study.jsonl").write_text("".join(damaged.get(how, [])))
    before = contents("s")
    with pytest.raises(rl.UsageError, match="study.jsonl is damaged.*Restore it from a copy"):
        search.main(["--run_dir=s", "--trials=2", "--workers=1"])
    assert contents("s") == before
