"""Stopping, damage and divergence."""

import errno
import json
import random
import shutil
import signal
import struct
import time
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from support import TESTS, TINY, edit_config, finish, hashes, launch, probe, rows, summary, wait_for
from tensorboardX.proto import event_pb2
from tensorboardX.record_writer import masked_crc32c

import jaxrl_e2e as rl
from jaxrl_e2e.storage import checkpoints, metric_log, tensorboard
from jaxrl_e2e.storage.saver import Saver
from jaxrl_e2e.training import loop

FLAGS = dict(env=probe("Drift"), num_seeds=2, total_steps=320, log_every=64, run_dir="r", **TINY)


def until(step):
    return lambda rows: rows[0]["step"] >= step


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """An unbroken run, and one stopped at step 192 with checkpoints at 64, 128 and 192."""
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:  # Chunks of one update, then of a whole span.
        patch.setattr(loop, "CHUNK_SECONDS", 0)
        rl.train(**FLAGS | dict(run_dir=folder / "whole"))
        patch.setattr(loop, "CHUNK_SECONDS", 1e6)
        rl.train(**FLAGS | dict(run_dir=folder / "part"), checkpoint_secs=0, callback=until(192))
    return folder / "whole", folder / "part"


@pytest.fixture
def whole(runs):
    """The unbroken run. The stopped one is moved to `r`."""
    shutil.copytree(runs[1], "r")
    return runs[0]


def assert_same(run_dir, other):
    assert hashes(run_dir) == hashes(other)
    assert rows(run_dir) == rows(other)
    assert summary(run_dir)["members"] == summary(other)["members"]


def board_rows(run_dir):
    """Member 1's events, read with tensorboardX's own definitions."""
    (path,) = Path(run_dir, "tensorboard/member_1").iterdir()
    data, events = path.read_bytes(), []
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        head, head_sum, body, body_sum = struct.unpack_from(f"<8sI{size}sI", data)
        assert (head_sum, body_sum) == (masked_crc32c(head), masked_crc32c(body))
        events.append(event_pb2.Event.FromString(body))
        data = data[16 + size :]
    assert events[0].file_version == "brain.Event:2"
    return [{"step": e.step} | {v.tag: v.simple_value for v in e.summary.value} for e in events[1:]]


def board_steps(run_dir):
    return [row["step"] for row in board_rows(run_dir) if "entropy" in row]


def test_tensorboard_gets_huge_steps_and_values_and_any_name():
    row = {"step": 2**40 + 1, "é" * 100: -0.25, "episodes": 3}
    tensorboard.Events(Path()).write([row | {"member": 1, "huge": 1e300, "absent": None}])
    assert board_rows(".") == [row | {"huge": float("inf")}]


def test_a_moved_run_resumes_from_its_folder_alone_and_then_says_it_is_finished(whole, capsys):
    assert (summary("r")["status"], checkpoints.steps_in(Path("r"))) == ("stopped", [192, 128, 64])
    with open("r/metrics.jsonl", "a") as file:
        file.write('{"member": 0, "step": 256, "episodes": 1}\n{"member": 1, "st')
    rl.train(run_dir="r", checkpoint_secs=60)
    assert_same("r", whole)
    assert board_steps("r") == [64, 128, 192, 256, 320]
    assert all(json.loads(line) for line in Path("r/metrics.jsonl").read_text().splitlines())
    before = {path: path.stat().st_mtime_ns for path in Path("r").glob("[!.]*")}
    assert rl.train(**FLAGS).summary["status"] == "finished"
    assert "already finished" in capsys.readouterr().out
    assert before == {path: path.stat().st_mtime_ns for path in before}


def spoil(folder, how):
    largest = max((f for f in folder.rglob("d/*") if f.is_file()), key=lambda f: f.stat().st_size)
    target = folder / "manifest.json" if how == "manifest" else largest
    data = bytearray(target.read_bytes())
    data[len(data) // 2] ^= 1
    if how in ("missing", "empty"):
        shutil.rmtree(folder)
        folder.mkdir() if how == "empty" else None
    else:
        target.write_bytes(data[:10] if how == "truncated" else data)


@pytest.mark.parametrize("how", ["missing", "empty", "truncated", "flipped", "manifest"])
def test_a_damaged_checkpoint_falls_back(whole, how, capsys):
    spoil(Path("r/checkpoints/192"), how)
    if how in ("missing", "flipped"):  # The others differ only in how they are found.
        rl.train(**FLAGS)
        assert_same("r", whole)
        assert board_steps("r") == board_steps(whole)
    else:
        rl.load_policy("r")
    assert "Falling back to checkpoint 128" in capsys.readouterr().err


@pytest.mark.parametrize("how", ["missing", "flipped"])
def test_with_no_good_checkpoint_nothing_starts_over(whole, how):
    for folder in list(Path("r/checkpoints").iterdir()):
        spoil(folder, how)
    before = rows("r")
    with pytest.raises(rl.RunError, match="no good checkpoint"):
        rl.train(**FLAGS)
    assert rows("r") == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(gamma=0.5), "--gamma cannot change .* was 0.998, and is now 0.5"),
        (dict(hidden_sizes="8x8"), "was 8, and is now 8,8"),
        (dict(total_steps=64), "may only be raised"),
        (dict(agent="impala"), "was ppo, and is now impala"),
        (dict(env_kwargs={"chance": 0}), "--env_kwargs cannot change"),
        (dict(env=probe("Scenes")), "--env cannot change"),
    ],
)
def test_other_changes_are_refused(whole, change, words):
    with pytest.raises(rl.UsageError, match=words):
        rl.train(**FLAGS | change)


def test_raising_the_budget_stretches_what_is_left_of_the_schedule(whole, capsys):
    run = rl.train(**FLAGS | dict(total_steps=640), checkpoint_secs=60)
    assert "Schedules go on from where they are." in capsys.readouterr().out
    assert run.metrics["step"][0].tolist() == list(range(64, 641, 64))
    # From 40% at update 6 to nothing at update 20.
    assert run.metrics["learning_rate"][0, 3] == pytest.approx(1e-3 * 0.4 * (1 + 13 / 14) / 2)


def test_a_moved_file_is_accepted_and_an_edited_one_is_reported(whole, capsys):
    copy = Path(shutil.copy(TESTS / "probes.py", "mine.py"))
    rl.train(**FLAGS | dict(env="mine.py:Drift"), callback=until(0))
    assert "edited" not in capsys.readouterr().err
    copy.write_text(copy.read_text() + "# An afterthought.\n")
    rl.train(run_dir="r")
    assert "env's file has been edited" in capsys.readouterr().err


def test_a_newer_format_is_refused(whole):
    edit_config("r", format=2)
    for opening in (rl.load_run, rl.load_policy, lambda path: rl.train(run_dir=path)):
        with pytest.raises(rl.UsageError, match="format 2.*Upgrade"):
            opening("r")


@pytest.mark.slow
def test_saved_on_four_devices_and_resumed_on_one_and_two(runs):
    rl.train(**FLAGS, mesh="2x2", callback=until(192))
    expected = jax.tree.leaves(rl.load_policy(runs[0], 1)._params)
    for devices in (1, 2):
        run = rl.train(run_dir=shutil.copytree("r", f"r{devices}"), devices=devices)
        assert run.config["mesh"] == f"{devices}x1"
        assert run.metrics["episodes"].tolist() == rl.load_run(runs[0]).metrics["episodes"].tolist()
        for ours, theirs in zip(jax.tree.leaves(run.policy(1)._params), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize("recovers", [True, False])
def test_a_full_disk_is_reported_and_costs_nothing(whole, recovers, monkeypatch, capsys):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    def callback(rows):
        if rows[0]["step"] == 256:
            if recovers:  # Neither logs nor checkpoints can start.
                disk.setattr(metric_log.MetricLog, "flush", full)
                disk.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=0))
            else:  # It fills in the middle of a save.
                disk.setattr(Saver, "_commit", full)
        elif recovers:
            assert "could not be saved" in capsys.readouterr().err  # At once, not at the end.
            disk.undo()

    with monkeypatch.context() as disk:
        if recovers:
            rl.train(**FLAGS, callback=callback)
        else:
            with pytest.raises(rl.RunError, match="could not be saved.*No space left"):
                rl.train(**FLAGS, callback=callback)
            assert summary("r")["status"] == "failed"
    rl.train(**FLAGS)
    assert_same("r", whole)


def test_an_exception_in_the_callback_is_raised_after_saving(whole):
    with pytest.raises(ZeroDivisionError):
        rl.train(**FLAGS, checkpoint_secs=60, callback=lambda rows: 1 / 0)
    assert checkpoints.steps_in(Path("r"))[0] == summary("r")["steps"] == 256


def test_one_member_diverges_and_the_others_are_unchanged(capsys):
    flags = FLAGS | dict(num_seeds=1, optimizer="sgd", max_grad_norm=0)
    run = rl.train(**flags, learning_rate=[1e-2, 1e30])
    healthy, lost = run.summary["members"]
    assert (lost["status"], lost["cause"], lost["diverged_step"]) == ("diverged", "gradient", 32)
    assert capsys.readouterr().err.count("Member 1 diverged at step 32") == 1
    assert np.isfinite(run.policy(1).value(np.zeros(3)))
    assert "NaN" not in Path("r/metrics.jsonl").read_text()
    calm = rl.train(**flags | dict(run_dir="calm"), learning_rate=[1e-2, 1e-3])
    assert healthy == calm.summary["members"][0]


@pytest.mark.parametrize("cause", ["observation", "reward"])
def test_when_all_diverge_the_run_fails_with_the_cause(cause):
    with pytest.raises(rl.RunError, match=f"Every member has diverged: an? {cause}"):
        rl.train(**FLAGS, env_kwargs={"poison": cause})
    assert (summary("r")["status"], summary("r")["members"][1]["cause"]) == ("failed", cause)


def test_nan_in_a_terminal_observation_is_harmless(runs):
    rl.train(**FLAGS, env_kwargs={"poison": "final"})
    assert [row["episodes"] for row in rows("r")] == [row["episodes"] for row in rows(runs[0])]
    assert {member["status"] for member in summary("r")["members"]} == {"ok"}


def test_counts_stay_right_past_two_to_the_31_steps(whole, monkeypatch):
    far, progress = 2**26 + 2, loop.Progress.__init__  # Updates of 32 steps.

    def jump(self, *metrics, **stored):
        progress(self, *metrics, **stored | dict(update=far, logged=far))

    monkeypatch.setattr(loop.Progress, "__init__", jump)
    run = rl.train(**FLAGS | dict(total_steps=2**32), checkpoint_secs=60, callback=until(0))
    assert run.summary["steps"] == run.metrics["step"][0, -1] == 2**31 + 128
    assert checkpoints.steps_in(Path("r"))[0] == 2**31 + 128
    assert run.metrics["learning_rate"][0, -1] == pytest.approx(0.4e-3 / 2, rel=1e-4)


@pytest.mark.slow
def test_signals_and_the_time_limit_save_and_exit_75(whole):
    long = FLAGS | dict(total_steps="1B", log_every=3200, checkpoint_secs=600)
    for stop in (signal.SIGTERM, signal.SIGINT, None):
        before = len(rows("r"))
        process = launch(**long, **({} if stop else dict(max_minutes=0.001)))
        if stop:
            wait_for(lambda before=before: len(rows("r")) > before, process)
            with pytest.raises(rl.UsageError, match="in use by another process"):
                rl.train(**long)
            process.send_signal(stop)
        status, output = finish(process)
        assert status == 75, output
        assert "To resume" in output, output
        assert summary("r")["status"] == "stopped"
        assert summary("r")["steps"] == checkpoints.steps_in(Path("r"))[0] > 192


EXTRA = {"sac": dict(gradient_steps=0.125, minibatch_size=8, replay_size=128, warmup_steps=64)}
EXTRA["teams"] = dict(agent="ppo", env=f"{TESTS}/games.py:Sides", teams={"left_*": "a", "*": "b"})
EXTRA["turns"] = dict(agent="pqn", env=f"{TESTS}/games.py:Nim", eval_episodes=4)


def killed_again_and_again(agent, kills, seed):
    """Returns how many of the kills came during a save."""
    flags = FLAGS | dict(agent=agent, total_steps=32 * (16 + 16 * kills)) | EXTRA.get(agent, {})
    rl.train(**flags | dict(run_dir="unbroken"))
    moments, during = random.Random(seed), 0
    for kill in range(kills):
        saved = checkpoints.steps_in(Path("r"))
        process = launch(**flags, checkpoint_secs=0)
        wait_for(lambda saved=saved: checkpoints.steps_in(Path("r")) != saved, process)
        time.sleep(moments.uniform(0, 0.2))
        if kill % 2 == 0:
            wait_for(lambda: any(Path("r").glob(".saving/*")), process)
        process.kill()
        assert finish(process)[0] == -signal.SIGKILL
        during += any(Path("r").glob(".saving/*"))
    rl.train(**flags, checkpoint_secs=60)
    assert_same("r", "unbroken")
    assert board_steps("r") == board_steps("unbroken")
    return during


@pytest.mark.parametrize("agent", ["ppo", "impala", "sac", "teams", "turns"])
@pytest.mark.slow
def test_sigkill_loses_nothing(agent, request):
    kills = request.config.getoption("--kills") or (2 if agent == "ppo" else 1)
    during = killed_again_and_again(agent, kills, seed=len(agent))
    print(f"{agent}: identical after {kills} kills, {during} of them during a save")
