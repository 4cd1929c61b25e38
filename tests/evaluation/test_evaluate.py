import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import imageio_ffmpeg
import jax
import numpy as np
import pytest
from PIL import Image, ImageSequence
from support import TINY, arguments, hashes, make_env, probe, rows, simulator

import jaxrl_e2e as rl
from jaxrl_e2e.envs import registry
from jaxrl_e2e.evaluation import video
from jaxrl_e2e.experiments import evaluate
from jaxrl_e2e.storage import checkpoints, weights


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uneven")
    return rl.train(
        probe("Uneven"), network="mlp", num_seeds=2, total_steps=32, run_dir=folder, **TINY
    ).run_dir


def played(run_dir, **flags):
    assert evaluate.main(arguments(dict(run_dir=run_dir, out="e.json", **flags))) == 0
    return json.loads(Path("e.json").read_text())["members"]


@pytest.mark.parametrize("flags", [{}, dict(env=simulator("Uneven"))], ids=["device", "host"])
def test_the_known_mean_is_found_with_any_number_of_envs(uneven, flags):
    few, many = (played(uneven, episodes=301, num_envs=n, member=1, **flags)[0] for n in (7, 400))
    assert few["returns"] == many["returns"] == few["lengths"]
    assert len(few["returns"]) == 301
    assert set(few["returns"]) == {2, 42}
    assert not few["cut"]
    low, high = few["interval"]  # The deviation is 40 * sqrt(3) / 4.
    assert low < 12 < high
    assert high - low == pytest.approx(2 * 1.97 * 17.3 / 301**0.5, 0.15)


def test_endless_episodes_are_cut_and_env_kwargs_change_the_env(uneven, capsys):
    members = played(uneven, episodes=12, env_kwargs={"long": -1}, max_episode_steps=50)
    for member in members:
        assert member["cut"] == [i for i, x in enumerate(member["returns"]) if x == 50] != []
    assert members[0]["returns"] != members[1]["returns"]
    assert "cut at --max_episode_steps=50" in capsys.readouterr().err


@pytest.mark.slow
def test_evaluating_in_training_changes_nothing_and_keeps_the_best():
    flags = dict(
        env=probe("Drift"), num_seeds=2, total_steps=320, log_every=32, memory="gru", **TINY
    )
    flags |= dict(learning_rate=0.3, keep_checkpoints=10, checkpoint_secs=0, memory_size=4)
    rl.train(**flags, run_dir="plain")
    rl.train(**flags, run_dir="r", eval_every=64, callback=lambda rows: rows[0]["step"] == 192)
    run = rl.train(run_dir="r")
    assert hashes("r") == hashes("plain")
    assert [{k: v for k, v in row.items() if k != "eval_return"} for row in rows("r")] == rows(
        "plain"
    )
    scores = run.metrics["eval_return"]
    assert np.isnan(scores[:, ::2]).all()
    assert np.isfinite(scores[:, 1::2]).all()
    best = weights.of_run(run.run_dir, "best")
    steps = 320 - 32 * np.nanargmax(scores[:, ::-1], 1)
    assert list(best["step"]) == list(steps)
    assert steps.min() <= 192
    for member, step in enumerate(steps):
        then = weights.of_member(weights.of_run(run.run_dir, step), member)
        assert all(np.array_equal(best[name][member], x) for name, x in then.items())
    with pytest.raises(rl.UsageError, match="--eval_every"):
        rl.load_policy("plain", checkpoint="best")


@pytest.mark.slow
def test_greedy_play_is_the_policy_and_agents_are_averaged():
    flags = dict(total_steps=1024, learning_rate=0.01, **TINY)
    rl.train(probe("Scenes"), run_dir="scenes", **flags)
    greedy, sampled = (
        played("scenes", episodes=200, greedy=g)[0]["returns"] for g in (True, False)
    )
    assert set(greedy) == {1, 3}
    assert set(sampled) == {0, 1, 3}
    rl.train(probe("Kitchen"), run_dir="kitchen", network="mlp", **flags | dict(total_steps=32))
    assert played("kitchen", episodes=3)[0]["returns"] == pytest.approx([(2 + 3 + 5) / 3] * 3)


def test_a_checkpoint_that_a_live_run_replaces_is_read_again(uneven, monkeypatch):
    shutil.copytree(uneven, "r")
    verified = checkpoints.verified

    def replaced_meanwhile(path):
        found = verified(path)
        if path.name == "32":
            path.rename(path.with_name("64"))
        return found

    monkeypatch.setattr(checkpoints, "verified", replaced_meanwhile)
    assert list(weights.of_run(Path("r").absolute(), "last")["step"]) == [64, 64]


def test_videos_show_the_renderer_or_else_the_observations(uneven):
    (member,) = played(uneven, episodes=1, member=0, video="seen.gif")
    shades = [
        np.array(f.convert("RGB"))[0, 0, 0] for f in ImageSequence.Iterator(Image.open("seen.gif"))
    ]
    assert shades == [5 * left for left in range(member["lengths"][0], -1, -1)]
    (member,) = played(uneven, episodes=1, member=0, video="drawn.mp4", env=simulator("Uneven"))
    facts, *frames = imageio_ffmpeg.read_frames("drawn.mp4")
    assert len(frames) == member["lengths"][0] + 1
    assert (facts["fps"], facts["size"]) == (
        20,
        (406, 316),
    )
    assert list(frames[0][:3]) == pytest.approx([5 * member["lengths"][0], 0, 200], abs=6)


@pytest.mark.parametrize(
    "name", ["envpool/Pong-v5", "gymnasium/CartPole-v1", "Breakout-MinAtar", "jumanji/Snake-v1"]
)
def test_each_family_of_env_draws_in_colour(name):

    video.check("unused.gif")
    env = make_env(name, registry.render_arguments(registry.full_name(name)))
    env.host.start_recording()
    state, timestep = jax.device_get(jax.jit(env.reset)(jax.random.split(jax.random.key(0), 1)))
    frames = env.inner.frames([jax.tree.map(lambda x: x[0], state)] * 2)
    (frame, *_) = frames or video.from_observations(env, [timestep.observation])
    env.close()
    assert frame.dtype == np.uint8
    assert (frame[..., 0] != frame[..., 2]).any()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(run_dir="nowhere"), "does not exist"),
        (dict(member=2), "members 0 to 1"),
        (dict(checkpoint=7), r"a step from \[32\]"),
        (dict(env=probe("Drift")), "trained on the observation space"),
        (dict(video="a.avi"), ".gif or .mp4"),
        (dict(out="no/e.json"), "folder does not exist"),
    ],
)
def test_bad_input_is_refused_before_any_work(uneven, flags, message):
    with pytest.raises(rl.UsageError, match=message):
        evaluate.main(arguments(dict(run_dir=uneven) | flags))
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_wandb_gets_the_rows_offline():
    code = f"""
import jaxrl_e2e as rl
flags = dict(network="mlp", num_seeds=2, total_steps=64, **{TINY})
rl.train({probe("Uneven")!r}, run_dir="r", wandb="p", **flags)
"""
    quiet = dict(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HOME=os.getcwd())
    subprocess.run([sys.executable, "-c", code], env=os.environ | quiet, check=True, timeout=120)
    (log,) = Path("r/wandb").glob("offline-run-*/*.wandb")
    stored = log.read_bytes()
    assert b"member_1/grad_norm" in stored
    assert all(str(row["grad_norm"]).encode() in stored for row in rows("r"))


@pytest.mark.slow
def test_no_evaluation_replaces_an_earlier_one():
    rl.train("Breakout-MinAtar", total_steps=32, run_dir="r", network="mlp", **TINY)
    for episodes, extra in [(3, []), (4, []), (1, ["--video=play.gif"])]:
        evaluate.main(["--run_dir=r", f"--episodes={episodes}", *extra])
    counts = {x.name: json.loads(x.read_text())["episodes"] for x in Path("r").glob("evaluation*")}
    assert counts == {"evaluation_1.json": 3, "evaluation.json": 4, "evaluation_2.json": 1}
