import errno
import json
import os
import signal
import sqlite3
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import TINY, arguments, finish, launch, lines, probe, simulator, summary, wait_for

import jaxrl_e2e as rl
from jaxrl_e2e.config import flagfiles
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.config.resolve import Request
from jaxrl_e2e.core import ranges, settings
from jaxrl_e2e.experiments import report, search, train
from jaxrl_e2e.searching import space, study, workers
from jaxrl_e2e.storage import directory
from jaxrl_e2e.system import redaction

FLAGS = dict(env=simulator("Scripted"), total_steps=320, run_dir="s", **TINY)
FLAGS |= dict(learning_rate="loguniform(1e-3,1e-1)", workers=1)
KNOWN = settings.describe(rl.PPO) | settings.describe(Options)


def trials():
    return lines("s/trials.jsonl")


def test_a_full_disk_is_one_message(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(rl.RunError, match="s cannot be written: No space left"):
        search.main(arguments(FLAGS))


@pytest.mark.slow
def test_failures_are_recorded_and_a_killed_search_resumes_to_a_winner(capsys):
    Path("faults").write_text("none nan raise hang hang")
    flags = FLAGS | dict(trials=7, pruner="none", num_seeds=2)
    process = launch("search", **flags)
    wait_for(Path("hanging").exists, process)
    (worker,) = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGKILL)
    finish(process)
    assert not psutil.wait_procs([worker], 10)[1] or worker.status() == psutil.STATUS_ZOMBIE
    before = trials()
    assert [t["status"] for t in before] == ["finished", "diverged", "crashed"]
    assert "reward was not finite" in before[1]["cause"]
    assert "ZeroDivisionError: the simulator broke" in before[2]["cause"]
    with open("s/study.jsonl", "a") as journal:
        journal.write('{"op_code":')
    written = Path("s/trials/0/summary.json").stat().st_mtime_ns

    Path("faults").write_text("hang die")
    assert search.main(["--run_dir=s", "--workers=1", "--env_timeout=1"]) == 0
    after = trials()
    assert after[:3] == before
    assert Path("s/trials/0/summary.json").stat().st_mtime_ns == written
    assert [t["status"] for t in after[3:]] == ["crashed", "crashed", "finished", "finished"]
    assert "--env_timeout=1" in after[3]["cause"]
    assert "SIGSEGV" in after[4]["cause"]
    assert all((t["score"] is None) == (t["status"] != "finished") for t in after)
    assert after[5]["compile_seconds"] > 0 == round(after[6]["compile_seconds"], 1)

    best = max((t for t in after if t["score"] is not None), key=lambda t: t["score"])
    run, result = rl.load_run(best["run_dir"]), summary("s")
    assert best["score"] == pytest.approx(
        np.mean([m["episode_return"] for m in run.summary["members"]])
    )
    assert (result["measure"], result["best"]["trial"]) == ("episode_return", best["trial"])
    fresh = rl.load_run(result["best"]["fresh"]["run_dir"]).summary["members"]
    assert [m["seed"] for m in fresh] == [2, 3]
    assert "on fresh seeds" in capsys.readouterr().out
    # The last trial ran on a program that was compiled for another learning rate.
    assert rl.load_run(after[6]["run_dir"]).metrics["learning_rate"][0, 0] == pytest.approx(
        after[6]["flags"]["learning_rate"]
    )
    assert (
        train.main(["--flagfile=s/best.flags", "--run_dir=again", "--env_workers=0", "--devices=1"])
        == 0
    )
    assert summary("again")["members"] == run.summary["members"]
    assert report.main(["s", "--csv=s.csv"]) == 0
    assert "SIGSEGV" in Path("s.csv").read_text()


@pytest.mark.slow
def test_a_grid_runs_every_cell_on_confined_workers_and_ranks_by_reward_per_step(capsys):
    flags = FLAGS | dict(learning_rate="choice(0,0.1)", minibatch_size="choice(8,64)", workers=2)
    flags |= dict(entropy_coef=0.003)  # So that the policy may become certain.
    assert (
        search.main(arguments(flags | dict(grid=True, env_kwargs={"length": 800}, fresh_seeds=0)))
        == 0
    )
    found = {(*t["flags"].values(), t["status"]): t["score"] for t in trials()}
    assert found.pop((0, 64, "invalid")) is found.pop((0.1, 64, "invalid")) is None
    assert found == {
        (0, 8, "finished"): pytest.approx(0.5, abs=0.25),
        (0.1, 8, "finished"): pytest.approx(1, abs=0.1),  # It samples its 32 last actions.
    }
    assert summary("s")["measure"] == "reward_per_step"
    assert "first 80 steps of an episode of up to 800 (10%)" in capsys.readouterr().err
    seen = [list(map(int, line.split())) for line in Path("seen").read_text().splitlines()]
    assert all(len(cores) < len(os.sched_getaffinity(0)) for _, _, *cores in seen)
    assert all(len({index % 2 for own, index, *_ in seen if own == pid}) == 1 for pid, *_ in seen)


@pytest.mark.slow
def test_trials_that_differ_only_in_floats_train_as_one_run_and_end_as_runs_of_their_own(capsys):
    flags = FLAGS | dict(env=probe("Drift"), grid=True, num_seeds=2, fresh_seeds=0, eval_every=160)
    flags |= dict(gamma="choice(0.5,0.9)", num_epochs="choice(1,2)", trials_per_worker=8)
    assert (
        search.main(arguments(flags | dict(learning_rate="choice(1e-2,1e30)", optimizer="sgd")))
        == 0
    )
    assert len(list(Path("s/trials").glob("*.log"))) == 2  # One run for each number of epochs.
    assert sorted(x.name for x in Path("s/trials").glob("*/")) == list("01234567")
    for trial in trials():
        config = rl.load_run(trial["run_dir"]).config
        assert {name: config[name] for name in trial["flags"]} == trial["flags"]
        assert (trial["status"] == "diverged") == (config["learning_rate"] > 1)
    trial = [trial for trial in trials() if trial["status"] == "finished"][-1]
    own = {name: x for name, x in flags.items() if name in KNOWN} | trial["flags"]
    alone = rl.train(**own | dict(run_dir="alone", optimizer="sgd"))
    assert trial["score"] == pytest.approx(
        np.mean([m["episode_return"] for m in alone.summary["members"]]), rel=1e-3
    )
    longer = [rl.train(run_dir=name, total_steps=384) for name in ("alone", trial["run_dir"])]
    for name in ("step", "loss", "episode_return", "eval_return"):
        np.testing.assert_allclose(*(run.metrics[name] for run in longer), rtol=1e-2, atol=1e-4)
    assert "--num_envs=" in Path("s/best.flags").read_text()


@pytest.mark.slow
def test_after_a_joint_run_fails_each_trial_runs_alone():
    Path("faults").write_text("raise raise")
    assert search.main(arguments(FLAGS | dict(trials=3, trials_per_worker=3, fresh_seeds=0))) == 0
    assert [trial["status"] for trial in trials()] == ["crashed", "finished", "finished"]


@pytest.mark.slow
def test_a_search_stops_when_its_first_trials_fail_alike():
    Path("faults").write_text("raise " * 9)
    with pytest.raises(rl.RunError, match="(?s)first 3 trials all failed.*the simulator broke"):
        search.main(arguments(FLAGS))
    assert len(trials()) == 3
    assert not Path("s/best.flags").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(gamma="uniform(0.99,0.9)"), "the range is empty"),
        (dict(gamma="uniform(0,9,0,99)"), "give two bounds"),
        (dict(gamma="uniform(0.9,1.1)"), "at most 1"),
        (dict(gamma="uniform(0.9,0.99"), "not closed"),
        (dict(gamma="normal(0,1)"), "Unknown range 'normal'"),
        (dict(gamma="choice()"), "the range is empty"),
        (dict(gamma="0.9,0.99"), "takes no sweep"),
        (dict(entropy_coef="loguniform(0,1)"), "above zero"),
        (dict(hidden_sizes="uniform(8,64)"), "not a number"),
        (dict(hidden_sizes="choice(64,64)"), "64x64"),
        (dict(activation="choice(relu,tan)"), "Did you mean tanh"),
        (dict(seed="choice(1,2)"), "--num_seeds"),
        (dict(devices="choice(1,2)"), "cannot vary"),
        (dict(env="choice(CartPole-v1,Acrobot-v1)"), "--grid"),
        (dict(agent="choice(ppo,pqn)", clip_epsilon=0.1), "PQN does not use --clip_epsilon"),
        (dict(tau="uniform(0.1,0.2)"), "belongs to --agent=sac"),
        (dict(grid=True), "--learning_rate='choice"),
        (dict(learning_rate=0.1, grid=True), "--grid needs lists"),
        (dict(learning_rate=0.1, gamma=0.9, gae_lambda=1, entropy_coef=0), "give a range"),
        (dict(metric="entropi"), "Did you mean entropy"),
        (dict(minibatch_size="choice(64,128)"), "exceeds the 32 samples"),
        (dict(storage="nosuch://me:hunter2@/db"), r"me:\*\*\*@"),
    ],
)
def test_bad_input_is_refused_before_any_work(flags, message, monkeypatch):
    monkeypatch.setattr(workers.WorkerPool, "start", lambda *_: None)
    with pytest.raises(rl.UsageError, match=message) as caught:
        search.main(arguments(FLAGS | flags))
    assert not list(Path().iterdir())
    assert "hunter2" not in str(caught.value)


def test_ranges_read_json_booleans_and_the_later_of_two():
    words = ["--gamma=0.5", "--gamma", "uniform( 0.5 , 1 )", "--tau=choice(1)", "--tau=0.1"]
    words += ["--env=envs (old)/orbit.py:Orbit", "--normalize_obs=choice(true,false)"]
    texts, rest = ranges.split([*words, '--env_kwargs=choice({"a": [1, 2], "b": ",)"}, {})'])
    assert rest == ["--tau=0.1", "--env=envs (old)/orbit.py:Orbit"]
    assert {name: own.values for name, own in ranges.parse_all(KNOWN, texts).items()} == {
        "gamma": (0.5, 1.0),
        "normalize_obs": (True, False),
        "env_kwargs": ({"a": [1, 2], "b": ",)"}, {}),
    }


def test_train_points_a_range_to_search():
    with pytest.raises(rl.UsageError, match="only `jaxrl-e2e search` and `evolve`"):
        rl.train("CartPole-v1", gamma="uniform(0.9,0.99)")


def test_an_agents_keywords_from_python_reach_the_trials_or_are_refused():
    assert space.define(Request({"gamma": 0.5}), {}, {}, None).fixed == {"gamma": 0.5}
    with pytest.raises(rl.UsageError, match="Did you mean --gamma"):
        space.define(Request({"gama": 0.5}), {}, {}, None)


def test_written_flags_read_back():
    values = {"env": "a #1/--b c.py:E", "env_kwargs": {"x": "it's # here"}, "normalize_obs": False}
    Path("f").write_text("\n".join(flagfiles.lines_of(values)))
    read, _ = flagfiles.parse(flagfiles.read(Path("f")), KNOWN)
    assert {name: KNOWN[name].read(text) for name, text in read.items()} == values


def open_study(folder, **own):
    found = ranges.parse_all(KNOWN, {"batch_size": "loguniform(100,1000)"})
    wanted = space.SearchSpace(space.Search(**own), {}, found, num_envs=16)
    Path(folder, "trials").mkdir(parents=True, exist_ok=True)
    return study.Study(wanted, directory.RunDir(Path(folder)), folder_id=folder)


@pytest.mark.parametrize("storage", [None, "sqlite:///shared.db"])
def test_machines_share_a_study_and_take_over_only_dead_trials(storage):
    first, second = (
        open_study(name, trials=3, storage=storage) for name in ("a", "b" if storage else "a")
    )
    taken = [first.next(), second.next(), first.next()]
    assert [t.number for t in taken] == [0, 1, 2]
    assert second.next() is None
    sizes = [t.flags["batch_size"] for t in taken]
    assert len(set(sizes)) == 3
    assert all(size % 16 == 0 and 100 <= size <= 1000 for size in sizes)
    second.finish(taken[1], {"status": "finished", "score": 1.0})
    taken[2].lock.release()  # As when its process is killed.
    again = first.next()
    assert (again.number, again.flags) == (2, taken[2].flags)
    assert [row["status"] for row in first.rows()] == ["running", "finished", "running"]
    with pytest.raises(rl.UsageError, match="another search: its --minimize"):
        open_study("a", storage=storage, minimize=True)
    if storage:
        assert sqlite3.connect("shared.db").execute("select count(*) from trials").fetchone() == (
            3,
        )


def test_a_trial_that_falls_behind_the_median_is_pruned():
    own = open_study("a", pruner="median")
    for score in range(1, 6):
        trial = own.next()
        own.report(trial, {"episode_return": [score] * 10}, ended=True)
        own.finish(trial, {"status": "finished", "score": score})
    assert own.report(own.next(), {"episode_return": [0.5] * 3})
    assert not own.report(own.next(), {"episode_return": [9] * 3})


def test_passwords_are_hidden_wherever_a_url_has_them():
    for url in ("postgresql://me:p@ss/w@db:5432/x", "mysql://db/x?user=me&password=p@ss&a=1"):
        assert "ss" not in redaction.redact(f"In {url} it broke").replace("password", "")
    assert redaction.redact("sqlite:///a.db http://db:80/x") == "sqlite:///a.db http://db:80/x"


def test_each_worker_sees_only_its_own_accelerators(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    allocated = workers.allocate(Options(devices=2), None, "gpu", 4)
    assert [one.environment["CUDA_VISIBLE_DEVICES"] for one in allocated] == ["4,5", "6,7"]
    allocated = workers.allocate(Options(device_ids=(1, 3)), None, "tpu", 4)
    assert json.dumps([one.environment["TPU_VISIBLE_CHIPS"] for one in allocated]) == '["1", "3"]'


@pytest.mark.slow
def test_sigterm_to_a_search_reaches_the_trial_of_its_worker():
    Path("faults").write_text("hang")
    process = launch("search", **FLAGS)
    wait_for(Path("hanging").exists, process)
    process.terminate()
    assert finish(process, 30)[0] == 75
    assert summary("s/trials/0")["reason"] == "SIGTERM"
