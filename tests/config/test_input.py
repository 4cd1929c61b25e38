"""Reading flags, and refusing bad ones before any work."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    BINARY,
    EXAMPLES,
    TINY,
    config_of,
    finish,
    launch,
    probe,
    rows,
    simulator,
    summary,
)

import jaxrl_e2e as rl
from jaxrl_e2e.config import flagfiles, presets
from jaxrl_e2e.config.options import Options
from jaxrl_e2e.core import settings
from jaxrl_e2e.experiments import train
from jaxrl_e2e.training import build

BAD = {
    "--lerning_rate=1": "Did you mean --learning_rate",
    "--lr=1": "Did you mean --learning_rate?",
    "--ent_coef=0": "Did you mean --entropy_coef?",
    "--hidden_sizes=1,024": "thousands separator",
    "--hidden_sizes=64,1,280": "thousands separator",
    "--run_dir --quiet": "--run_dir needs a value",
    "--gamma --quiet": "gamma",
    "--run_dir=": "the path is empty",
    "--init_from=": "the path is empty",
    "--run_dir=https://bucket/run": "is a URL",
    "--init_from=hdfs://bucket/run": "is a URL",
    "--num_epochs=1e9": "at most 10000",
    "--num_envs=1M --num_epochs=10k": "list of minibatches is too large",
    "--agent=sac --gradient_steps=1e9": "over 2**30 samples",
    "--env_workers=10000": "at most 1024",
    "--device_ids=100000": "at most 1023",
    '--env=Pong-v5 --env_params={"g":1}': "env_params is for gymnax",
    '--env=D1Basic-v1 --env_kwargs={"use_combined_action":false}': "holds it down",
    '--env_kwargs={"render_mode":1}': "The original is --env=gymnasium/CartPole-v1",
    "stray": "Unexpected argument 'stray'",
    "--env=CartPol-v1": "Did you mean CartPole-v1",
    "--env=gymnax/Pendulum": "gymnax/Pendulum-v1",
    "--env=MNISTBandit-bsuite": "downloads",
    "--env=absent.py:Env": "There is no file",
    f"--env={probe('Drfit')}": "Did you mean Drift",
    '--env_kwargs={"gravty":1}': "Did you mean gravity",
    '--env_kwargs={"gravity":"x"}': "must be a number",
    "--env_kwargs={gravity:1}": "JSON object",
    '--env=Pong-v5 --env_kwargs={"episodic_live":1}': "Did you mean episodic_life",
    f'--env={simulator("Walk")} --env_kwargs={{"pose":1}}': "Did you mean pause",
    "--env=ALE/Pong-v5": "--env=envpool/Pong-v5",
    "--env=PongNoFrameskip-v4": "--env=envpool/Pong-v5",
    "--env=MiniGrid-Nowhere-v0": "--env=gymnasium/PACKAGE:MiniGrid-Nowhere-v0",
    f'--env={simulator("Strict")} --env_kwargs={{"actions":"text"}}': "action space Text is not",
    "--agent=pp0": "Did you mean ppo",
    "--agent=pqn --env=Pendulum-v1": "Use --agent=sac or ppo",
    "--agent=sac --clip_epsilon=0.1": "belongs to --agent=ppo",
    "--agent=sac --burn_in=4": "needs --memory",
    "--agent=sac --gradient_steps=0.01": "whole number",
    "--agent=sac --replay_size=50B": "replay buffer is too large for memory: it needs",
    "--agent=ppo --preset=sebulba": "is for --agent=impala",
    "--network=mpl": "Did you mean mlp",
    "--network=nature": "needs an image",
    "--preset=ppo_clasic": "Did you mean ppo_classic",
    "--log_info=succes": "Unknown info key",
    "--gamma=1.5": "at most 1",
    "--gamma=0.9,nan": "finite",
    "--learning_rate=1e39": "finite",
    "--gamma=0,99": "decimal comma",
    "--learning_rate=2,5e-4": "decimal comma",
    "--total_steps=1,000": "one whole number",
    "--total_steps=500.000": "one whole number",
    "--total_steps=1e18": "the limit is",
    "--num_envs=0": "at least 1",
    "--num_envs=2.5": "whole number",
    "--num_envs=8 --batch_size=100": "Use --batch_size=96",
    "--minibatch_size=1M": "exceeds",
    "--agent=impala --num_minibatches=64": "too few for 64",
    "--mesh=3x1": "does not fit",
    "--mesh=two": "MEMBERxDATA",
    "--num_envs=1M --rollout_length=2000": "rollout is too large for memory: it needs",
    "--num_envs=1M --rollout_length=1M": "TB of memory",
    "--platform=gpu": "finds no GPU",
    "--device_ids=0,9": "this process has cpu devices",
    "--num_processes=2": "together",
    "--target=v5e:2x4": "needs --dry_run",
    "--init_from=nowhere": "does not exist",
    "--run_dir=file/run": "cannot be written",
    "--run_dir=.": "is not empty and is not a run",
}


@pytest.mark.parametrize(("flags", "words"), BAD.items(), ids=lambda x: x[-30:])
def test_bad_input_is_refused_before_compiling_or_writing(flags, words, monkeypatch):
    monkeypatch.delattr(build.ShardedProgram, "compile")
    Path("file").touch()
    with pytest.raises(rl.UsageError) as refusal:
        train.main(["--env=CartPole-v1", *flags.split(" ")])
    assert words in str(refusal.value)
    assert [path.name for path in Path().iterdir()] == ["file"]


class Branching(rl.PPO):
    def loss(self, model, params, batch):
        return super().loss(model, params, batch) if self.gamma > 0.5 else None


class Averaging(rl.PPO):
    def loss(self, model, params, batch):
        return super().loss(model, params, batch)[0].mean(), {}


@pytest.mark.parametrize(
    ("agent", "words"), [(Branching, "static=True"), (Averaging, "per sample")]
)
def test_usual_mistakes_in_a_loss_are_explained(agent, words):
    with pytest.raises(rl.UsageError, match=words):
        rl.Program(probe("Drift"), agent)


@pytest.mark.parametrize("text", ["500000", "5e5", "500_000", "500k", "0.5M", 5e5])
def test_counts(text):
    assert settings.describe(Options)["total_steps"].read(text) == 500_000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_flagfiles_as_people_save_them(encoding, newline):
    lines = [
        "  --env = CartPole-v1" + "\u00a0" * (encoding != "cp1252"),
        "# Zoë's settings",
        "",
        "\t--gamma 0.9, 0.99  # Zoë's sweep",
        """--env_kwargs='{"gravity": 5}' \\""",
        "--flagfile=inner.flags",
    ]
    Path("d").mkdir()
    Path("d/inner.flags").write_text("--nonormalize_obs ")
    Path("d/my.flags").write_bytes(newline.join(lines).encode(encoding))
    assert flagfiles.expand(["--flagfile", "d/my.flags", "--seed=1"]) == [
        "--env=CartPole-v1",
        "--gamma=0.9, 0.99",
        '--env_kwargs={"gravity": 5}',
        "--nonormalize_obs",
        "--seed=1",
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\ngamma: 0.9", "line 2"),
        ("--a=1 --b=2", "one --flag"),
        ("--flagfile=f", "includes itself"),
    ],
)
def test_a_flagfile_that_cannot_be_read_names_the_place(text, words):
    Path("f").write_text(text)
    with pytest.raises(rl.UsageError, match=words):
        flagfiles.expand(["--flagfile=f"])


@pytest.mark.parametrize("raw", ["--label=Zoë".encode("cp1252"), b"\x89PNG\r\n"])
def test_a_flag_that_is_not_text_says_how_to_save_it(raw):
    Path("f").write_bytes(raw)
    with pytest.raises(rl.UsageError, match="line 1 is not UTF-8 text. Save the file as UTF-8"):
        flagfiles.expand(["--flagfile=f"])


def test_flags_outrank_the_agent_which_outranks_the_preset():
    class Patient(rl.PPO):
        num_epochs: int = 7
        bonus: float = 0.5

    agent = Patient(learning_rate=[3e-4, 1e-4], gamma=0.5, batch_size=64)
    config = config_of(dict(env=probe("Drift"), agent=agent, gamma="0.9,0.99", num_seeds=2))
    names = "preset", "num_epochs", "num_envs", "rollout_length", "bonus"
    assert [config.flags[name] for name in names] == ["auto", 7, 32, 2, 0.5]
    members = [
        (m["hyper"]["learning_rate"], m["hyper"]["gamma"], m["seed"]) for m in config.members()
    ]
    assert members == [(r, g, s) for r in (3e-4, 1e-4) for g in (0.9, 0.99) for s in (0, 1)]


@pytest.mark.parametrize("name", presets.names())
def test_every_preset_resolves(name):
    envs = {"continuous": "Pendulum-v1", "mujoco": "Hopper-v4", "atari": "Pong-v5"}
    envs |= {"pixels": "Pong-v5", "grid": "Breakout-MinAtar", "minatar": "Breakout-MinAtar"}
    envs["smax"] = "jaxmarl/SMAX_3m"
    envs |= dict.fromkeys(("playground", "robot", "brax", "modern", "halfcheetah"), "Pendulum-v1")
    env = presets.load(name).get("env") or envs.get(
        name.split("_")[min(1, name.count("_"))], "CartPole-v1"
    )
    flags = config_of(dict(env=env, preset=name)).flags
    assert flags["batch_size"] == flags["num_envs"] * flags["rollout_length"] < flags["total_steps"]


@pytest.mark.slow
def test_the_binary_sweeps_a_subclasss_field_and_logs_its_diagnostic():
    agent = f"{EXAMPLES}/anchored_ppo.py:AnchoredPPO"
    flags = dict(env="CartPole-v1", agent=agent, kl_coef="0.0,2.0", total_steps=64, run_dir="r")
    status, output = finish(launch(**flags, **TINY))
    assert status == 0, output
    for words in (
        "gymnax/CartPole-v1",
        "preset auto",
        "mesh 2x1",
        "idle: cpu:2",
        "kl_coef  seeds",
    ):
        assert words in output
    for row in rows("r"):
        assert row["kl_penalty"] == pytest.approx(2 * row["member"] * row["approx_kl"], rel=1e-4)
    assert [m["hyper"]["kl_coef"] for m in summary("r")["members"]] == [0, 2]
    assert json.loads(Path("r/config.json").read_text())["format"] == 1


def test_the_binary_exits_2_with_one_line():
    status, output = finish(launch(env="CartPole-v1", gamma="0,99"))
    assert (status, output.count("\n"), output[:6]) == (2, 1, "Error:")
    assert subprocess.run([BINARY, "trian"], capture_output=True).returncode == 2


def test_help_shows_the_agents_own_flags_in_groups():
    command = [sys.executable, "-m", "jaxrl_e2e.experiments.train", "--agent=sac", "--help"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "\nNetwork:\n" in text
    assert "--replay_size" in text
    assert "--clip_epsilon" not in text


def test_none_leaves_a_subclasses_default_to_the_preset():
    class Short(rl.PQN):
        rollout_length: int | None = 3

    flags = dict(env="CartPole-v1", agent=Short, preset="pqn_classic")
    preset = presets.load("pqn_classic")["rollout_length"]
    assert config_of(flags).agent.rollout_length == 3
    assert config_of(flags | dict(rollout_length="none")).agent.rollout_length == preset
