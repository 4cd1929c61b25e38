"""What a laptop needs. On Linux these run without the calls that macOS or Windows lacks.

They also run on those systems themselves, so they use no such call either.
"""

import os
import platform
import sys
import textwrap
import threading
import types
from pathlib import Path

import psutil
import pytest
from support import EXAMPLES, TINY, finish, launch, lines, summary, wait_for

import jaxrl_e2e as rl
from jaxrl_e2e.storage import files
from jaxrl_e2e.system import channel

KNAPSACK = dict(env=f"{EXAMPLES / 'gymnasium_env.py'}:Knapsack", **TINY)


@pytest.fixture
def laptop(monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("without_linux")))
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")


def succeed(command, **flags):
    status, output = finish(launch(command, **flags))
    assert status == 0, output


@pytest.mark.slow
@pytest.mark.parametrize("where", [dict(env_workers=2), dict(env_python=sys.executable)])
def test_a_python_env_trains_resumes_and_exports_in_a_home_folder(laptop, where):
    run_dir = Path("Zoë Doe", "RUNS~1")
    succeed("train", **KNAPSACK, **where, total_steps=64, run_dir=run_dir)
    succeed("train", total_steps=128, run_dir=run_dir)
    succeed("export", run_dir=run_dir, out="policy.onnx")
    assert summary(run_dir)["steps"] == 128
    assert [path.name for path in Path().iterdir() if path.is_dir()] == ["Zoë Doe"]


@pytest.mark.slow
def test_workers_end_with_a_trainer_that_is_killed(laptop):
    process = launch(**KNAPSACK, env_workers=2, total_steps="1B", log_every=64, run_dir="run")
    wait_for(lambda: Path("run/metrics.jsonl").exists() and lines("run/metrics.jsonl"), process)
    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    finish(process, 30)  # Its output ends only when they all have.
    assert len(workers) >= 2


@pytest.mark.slow
def test_each_worker_of_a_search_knows_its_share_of_cores(laptop):
    Path("env.py").write_text(
        textwrap.dedent("""
        import pathlib, gymnasium
        from jaxrl_e2e.backend import resources

        def make():
            pathlib.Path(f"cores_{resources.usable_cores()}").touch()
            return gymnasium.make("CartPole-v1")
        """)
    )
    flags = dict(gamma="uniform(0.9,1)", trials=2, workers=2, fresh_seeds=0, total_steps=64)
    succeed("search", env="env.py:make", run_dir="search", **flags, **TINY)
    assert [trial["status"] for trial in lines("search/trials.jsonl")] == ["finished"] * 2
    assert Path("cores_1").exists()


def test_a_message_larger_than_the_pipe_arrives_whole_and_then_the_end():
    (reading, writing), message = channel.pipe(), [os.urandom(2**20), "é"]
    threading.Thread(target=lambda: (writing.send(message), writing.close())).start()
    assert reading.recv() == message
    with pytest.raises(EOFError):
        reading.recv()


def test_on_windows_a_file_is_replaced_once_its_reader_lets_go(monkeypatch):
    refusals, replace = [PermissionError()] * 2, os.replace

    def while_open(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(os, "replace", while_open)
    files.write_json(Path("file.json"), 1)
    assert files.read_json(Path("file.json")) == 1


def test_on_macos_the_drive_is_flushed(monkeypatch):
    asked = []
    fcntl = types.SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda _, command: asked.append(command))
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    files.write_json(Path("file.json"), 1)
    assert asked == [51]


@pytest.mark.parametrize(
    "flags",
    [dict(local_processes=2), dict(coordinator="127.0.0.1:1", num_processes=2, process_id=0)],
)
def test_on_windows_several_processes_are_refused(monkeypatch, flags):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.raises(rl.UsageError, match=f"On Windows.* Leave out --{next(iter(flags))}"):
        rl.train("CartPole-v1", **flags)
