"""Run directories in a bucket, on a real S3 server."""

import concurrent.futures
import contextlib
import json
import os
import signal
import threading
from pathlib import Path

import pytest
import s3_server
from support import TESTS, TINY, arguments, finish, hashes, launch, probe, rows, wait_for

import jaxrl_e2e as rl
from jaxrl_e2e.experiments import evaluate, evolve, export, report, search
from jaxrl_e2e.storage import checkpoints, directory, metric_log, runs
from jaxrl_e2e.storage.bucket import lease, objects

pytestmark = [pytest.mark.slow, pytest.mark.cloud]
FLAGS = dict(env=probe("Drift"), lr_schedule="constant", log_every=32, **TINY)


@pytest.fixture(scope="module")
def s3(loopback):
    with s3_server.serving() as filesystem:
        yield filesystem


@pytest.fixture
def url(s3):
    return f"s3://runs/{os.urandom(4).hex()}/a run [1]"


def copy_of(s3, url, name="copy"):
    for key in s3.find(url):
        path = Path(name, key.removeprefix(url[5:] + "/"))
        if ".lock" not in key:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(s3.cat_file(key))
    return Path(name)


def test_every_command_takes_a_url(s3, url, capsys):
    whole = rl.train(**FLAGS, total_steps=256)
    for steps in (64, 128, 256):
        run = rl.train(**FLAGS, total_steps=steps, run_dir=url, keep_checkpoints=2)
    assert str(run.run_dir) == run.config["run_dir"] == url
    assert f"The run is in {url}\n" in capsys.readouterr().out
    assert evaluate.main([f"--run_dir={url}/", "--episodes=2", "--checkpoint=128"]) == 0
    assert export.main([f"--run_dir={url}", "--format=npz"]) == 0
    assert report.main([url.rpartition("/")[0], str(whole.run_dir), "--csv=r.csv"]) == 0
    assert f"{url}/evaluation.json" in capsys.readouterr().out
    copy = copy_of(s3, url)
    assert hashes(copy) == hashes(whole.run_dir)
    assert rows(copy) == rows(whole.run_dir)
    assert checkpoints.steps_in(copy) == [256, 128]
    assert (copy / "evaluation.json").exists()
    assert len(list(copy.glob("tensorboard/*/*"))) == 1
    sources = whole.run_dir, f"{url}@0", f"{url}/policy_0.npz"
    started = [rl.train(**FLAGS, total_steps=32, init_from=source) for source in sources]
    assert len({hashes(run.run_dir)[0] for run in started}) == 1
    assert run.policy().value([0.1] * 3) == whole.policy().value([0.1] * 3)
    bred = FLAGS | dict(population=2, generations=2, total_steps=128, run_dir=f"{url} bred")
    assert evolve.main(arguments(bred)) == 0
    assert s3.cat_file(f"{url} bred/lineage.jsonl").count(b"\n") == 4
    assert sorted(os.listdir()) == ["copy", "r.csv", "report.html", "runs"]


def test_the_bucket_holds_a_valid_run_after_every_request(s3, url, monkeypatch):
    """So a kill at any moment leaves one."""
    seen, lock = [], threading.Lock()

    def checking(method):
        def checked(self, key, *rest):
            with lock:
                method(self, key, *rest)
                if not key.startswith(".lock"):
                    folder = directory.absolute(url)
                    runs.open_run(folder)
                    found = checkpoints.newest_good(folder, seen.append)
                    step = found.step if found else 0
                    seen.append(metric_log.find_damage(folder, 1, step) or step)
                    assert directory.read_summary(folder).get("steps", step) == step

        return checked

    for name in ("write", "upload", "delete"):
        monkeypatch.setattr(objects.Objects, name, checking(getattr(objects.Objects, name)))
    for steps in (64, 96):
        rl.train(**FLAGS, total_steps=steps, run_dir=url, checkpoint_secs=0, keep_checkpoints=1)
    assert seen == sorted(seen)
    assert set(seen) == {0, 32, 64, 96}
    assert len(seen) > 40


def test_a_killed_upload_is_cleared_and_a_damaged_checkpoint_is_set_aside(s3, url, capsys):
    rl.train(**FLAGS, total_steps=96, run_dir=url, checkpoint_secs=0)
    s3.pipe_file(f"{url}/checkpoints/999/_METADATA", b"{")
    s3.pipe_file(f"{url}/checkpoints/96/_METADATA", b"{")
    run, whole = (rl.train(**FLAGS, total_steps=160, run_dir=name) for name in (url, "whole"))
    warnings = capsys.readouterr().err
    assert "checkpoint 96 is damaged" in warnings
    assert "999" not in warnings
    assert run.summary["members"] == whole.summary["members"]
    copy = copy_of(s3, url)
    assert checkpoints.steps_in(copy) == [160, 128, 96]
    assert (copy / "damaged/96/_METADATA").exists()


def test_a_failed_upload_is_a_failed_save(url, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(5, "Slow down")

    rl.train(**FLAGS, total_steps=32, run_dir=url)
    monkeypatch.setattr(objects.Objects, "upload", refuse)
    with pytest.raises(rl.RunError, match="Checkpoint 64 could not be saved: Slow down"):
        rl.train(**FLAGS, total_steps=64, run_dir=url)
    monkeypatch.undo()
    rl.train(**FLAGS, total_steps=96, run_dir=url)
    assert "Resuming from step 32." in capsys.readouterr().out


def test_two_live_runs_cannot_share_a_path_and_a_silent_one_loses_it(s3, url, monkeypatch):
    flags = FLAGS | dict(total_steps="1B", log_every=3200, run_dir=url, checkpoint_secs=1)
    process = launch(**flags)
    try:
        wait_for(lambda: s3.exists(f"{url}/newest_checkpoint.json"), process)
        assert rl.load_policy(url).act([0.0] * 3) is not None
        for machine in (os.environ["XDG_CACHE_HOME"], os.path.abspath("other")):
            monkeypatch.setenv("XDG_CACHE_HOME", machine)
            with pytest.raises(rl.UsageError, match="in use by another process"):
                rl.train(**flags)
        process.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1)
        ours = rl.train(**flags, callback=lambda rows: True).summary
        process.send_signal(signal.SIGCONT)
    finally:
        status, output = finish(process, 30)
    assert status == 1, output
    assert "taken by another run" in output, output
    assert rl.load_run(url).summary == ours
    assert checkpoints.newest_good(directory.absolute(url)).step == ours["steps"]


def test_of_many_that_start_at_once_one_gets_the_lease(url):
    def take(number):
        with contextlib.suppress(lease.Taken):
            return lease.Lease(objects.Objects(url), Path(str(number)))

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        (winner,) = filter(None, threads.map(take, range(8)))
    winner.close()


def test_two_hosts_share_a_run_through_it(url, start):
    flags = FLAGS | dict(mesh="1x2", agent="impala")
    rl.train(**flags, total_steps=64, run_dir=url)
    processes = start(*[flags | dict(total_steps=160, run_dir=url)] * 2)
    whole = rl.train(**flags, total_steps=160)
    for status, output in map(finish, processes):
        assert status == 0, output
    assert rl.load_run(url).summary["members"] == whole.summary["members"]


def test_a_killed_search_resumes(s3, url):
    flags = FLAGS | dict(learning_rate="loguniform(1e-3,1e-1)", workers=1, trials=2, run_dir=url)
    flags |= dict(total_steps=64_000, log_every=320, checkpoint_secs=0.2, pruner="none")
    process = launch("search", **flags)
    wait_for(lambda: s3.exists(f"{url}/trials/0/newest_checkpoint.json"), process)
    process.kill()
    finish(process)
    assert search.main([f"--run_dir={url}", "--workers=1"]) == 0
    assert b"Resuming from step" in s3.cat_file(f"{url}/trials/0.log")
    best = json.loads(s3.cat_file(f"{url}/summary.json"))["best"]
    for run_dir in (best["run_dir"], best["fresh"]["run_dir"]):
        assert run_dir.startswith(url)
        assert rl.load_policy(run_dir).act([0.0] * 3) is not None
    assert report.main([url]) == 0


def test_a_released_run_opens(s3, url):
    released = TESTS / "format_1" / "train"
    for path in filter(Path.is_file, released.rglob("*")):
        s3.pipe_file(f"{url}/{path.relative_to(released)}", path.read_bytes())
    obs = [0.1] * 4
    assert rl.load_policy(url, 1).value(obs) == rl.load_policy(released, 1).value(obs)


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("s3://absent/run", "s3://absent/run cannot be (read|written): .*bucket"),
        ("s3://", "s3://BUCKET/FOLDER"),
        ("s3://runs/a/../b", "s3://BUCKET/FOLDER"),
        ("s3://runs/other", "s3://runs/other is not empty and is not a run directory"),
    ],
)
def test_refusals(s3, place, words):
    s3.pipe_file("runs/other/notes.txt", b"mine")
    with pytest.raises(rl.UsageError, match=words):
        rl.train(**FLAGS, run_dir=place)
    assert s3.find("runs/other") == ["runs/other/notes.txt"]
    with pytest.raises(rl.UsageError, match="s3://runs/none is not a run directory"):
        rl.load_run("s3://runs/none")
