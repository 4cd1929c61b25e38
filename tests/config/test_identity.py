"""A run is the one that was asked for, or says why not."""

import dataclasses
import functools
import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import gymnax
import numpy as np
import pytest
from simulators import Steady, Strict
from support import TINY, config_of, contents, edit_config, make_env, probe

import jaxrl_e2e as rl
from jaxrl_e2e.envs import registry
from jaxrl_e2e.experiments import evaluate, export, report
from jaxrl_e2e.system import fingerprints

SHORT = dict(total_steps=64, run_dir="r", **TINY)
HOSTED = SHORT | dict(env_workers=0)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["object", "pair", "name"])
def test_env_params_are_stored_inherited_and_compared(form):
    env, params = gymnax.make("CartPole-v1")

    def given(params):
        forms = {"object": dict(env=env), "name": dict(env="CartPole-v1")}
        return forms[form] | dict(env_params=params) if form in forms else dict(env=(env, params))

    short = params.replace(max_steps_in_episode=3)
    run = rl.train(**given(short), **SHORT)
    assert run.config["env_params"] == {"max_steps_in_episode": 3}
    for other, name in ((short.replace(gravity=1.0), "gravity"), (params, "max_steps")):
        with pytest.raises(rl.UsageError, match=f"{name}.* cannot change"):
            rl.train(**given(other), **SHORT)
    run = rl.train(None if form == "name" else env, run_dir="r", total_steps=128)
    assert set(run.metrics["episode_length"][0]) == {3}
    if form == "name":
        assert evaluate.main(["--run_dir=r", "--episodes=2"]) == 0
        assert json.loads(Path("r/evaluation.json").read_text())["members"][0]["lengths"] == [3, 3]


@pytest.mark.slow
def test_a_report_pools_neither_other_physics_nor_other_lambdas():
    for seed, gravity in enumerate([1, 1, 2]):
        flags = dict(seed=seed, run_dir=f"runs/g{seed}", env_params={"gravity": gravity})
        rl.train("CartPole-v1", **SHORT | flags)
        rl.train(lambda g=gravity: Steady(g), **HOSTED | dict(seed=seed, run_dir=f"runs/l{seed}"))
    assert report.main(["runs", "--csv=r.csv"]) == 0
    scores = [line for line in Path("r.csv").read_text().splitlines() if line[:7] == "scores,"]
    assert len(scores) == 4
    assert sum("env.gravity=" in line for line in scores) == 2


CELL = """
import functools, flax.linen as nn, jax, numpy as np, jaxrl_e2e as rl
RATE, TABLE = 1, np.ones(3)
def helper():
    return 2 * RATE
class Base(nn.Module):
    width: int = 4
    @nn.compact
    def __call__(self, x):
        return nn.tanh(x) + helper() + TABLE
class Net(Base):
    pass
class Agent(rl.PPO):
    @jax.jit
    def loss(self, model, params, batch):
        return 3 if batch in {"a", "b"} else Net
def closure(pay):
    return lambda: pay
things = Net, Agent, closure(5), functools.partial(Net, width=6)
"""


def hashes_of(cell):
    variables = {"__name__": "__main__"}
    exec(cell, variables)
    return np.array([fingerprints.of(thing) for thing in variables["things"]])


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("RATE, TABLE", "\n# A comment.\nRATE, TABLE", [0, 0, 0, 0]),
        ("nn.tanh", "nn.relu", [1, 1, 0, 1]),
        ("= 1, np", "= 7, np", [1, 1, 0, 1]),
        ("np.ones", "np.zeros", [1, 1, 0, 1]),
        ("2 * RATE", "2 + RATE", [1, 1, 0, 1]),
        ("int = 4", "int = 5", [1, 1, 0, 1]),
        ("return 3", "return 4", [0, 1, 0, 0]),
        ("closure(5)", "closure(6)", [0, 0, 1, 0]),
        ("width=6", "width=7", [0, 0, 0, 1]),
    ],
)
def test_a_fingerprint_changes_with_what_the_code_does(old, new, changed):
    assert (hashes_of(CELL) != hashes_of(CELL.replace(old, new))).tolist() == changed


def test_a_fingerprint_is_the_same_in_another_process():
    code = (
        f"{CELL}\nfrom jaxrl_e2e.system import fingerprints\nprint(*map(fingerprints.of, things))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == list(
        hashes_of(CELL)
    )


def test_changed_code_is_noticed_whether_or_not_the_run_has_finished(capsys):
    for pay, steps, is_noticed in [(1, 64, False), (1, 64, False), (5, 64, True), (5, 96, True)]:
        rl.train(functools.partial(Steady, pay), **HOSTED | dict(total_steps=steps))
        assert ("The env has changed" in capsys.readouterr().err) == is_noticed


def test_an_object_among_the_env_arguments_must_be_given_again(capsys):
    rl.train(Steady, env_kwargs={"space": gymnasium.spaces.Box(0, 9, (1,))}, **HOSTED)
    with pytest.raises(rl.UsageError, match=r"env_kwargs\['space'\] was a Python object"):
        rl.train(run_dir="r", total_steps=128)
    rl.train(Steady, env_kwargs={"space": gymnasium.spaces.Box(0, 5, (1,))}, **HOSTED)
    assert "env_kwargs.space has changed" in capsys.readouterr().err


@pytest.mark.parametrize("edit", [dict(gamma=0.5), dict(gamma=[0.99, 0.5]), dict(num_seeds=2)])
def test_an_edited_config_is_refused(edit):
    rl.train(probe("Drift"), **SHORT)
    edit_config("r", **edit)
    before = contents("r")
    with pytest.raises(rl.UsageError, match="config.json has been edited"):
        rl.train(run_dir="r", total_steps=128)
    assert contents("r") == before


@pytest.mark.slow
@pytest.mark.parametrize("source", ["r", "w.npz"])
def test_init_from_warns_of_settings_that_change_what_weights_compute(source, capsys):
    rl.train(probe("Drift"), **SHORT)
    export.main(["--run_dir=r", "--out=w.npz"])
    flags = SHORT | dict(env=probe("Drift"), init_from=source, run_dir=None)
    rl.train(**flags)
    assert "was trained with" not in capsys.readouterr().err
    rl.train(**flags, activation="relu", obs_clip=1)
    warnings = capsys.readouterr().err
    assert "--activation tanh, but this run has relu" in warnings
    assert "--obs_clip null, but this run has 1" in warnings


@pytest.mark.parametrize(("part", "value"), [("kernel", np.nan), ("mean.high", 1e300)])
def test_init_from_refuses_what_is_not_finite(part, value):
    rl.train(probe("Drift"), **SHORT).policy().export("w.npz")
    arrays = dict(np.load("w.npz"))
    name = next(name for name in arrays if name.endswith(part))
    np.savez("bad.npz", **arrays | {name: np.full(arrays[name].shape, value)})
    with pytest.raises(rl.UsageError, match=f"bad.npz cannot be used: {name}"):
        rl.train(probe("Drift"), **TINY, init_from="w.npz,bad.npz")


@pytest.mark.parametrize("name", ["Maze-v0", "Catch-bsuite"])
def test_a_users_registered_env_wins_but_a_stored_run_keeps_its_own(name, monkeypatch):
    before = registry.full_name(name)
    spec = gymnasium.envs.registration.EnvSpec(name, Steady)
    monkeypatch.setitem(gymnasium.registry, name, spec)
    assert (registry.full_name(name), registry.full_name(name, before)) == (
        f"gymnasium/{name}",
        before,
    )


def test_a_bare_name_says_when_it_has_chosen_a_port(capsys):
    assert registry.full_name("Snake-v1") == "jumanji/Snake-v1"
    assert not any(
        map(registry.original_note, ["Snake-v1", "gymnax/CartPole-v1", "Breakout-MinAtar"])
    )
    assert "EnvPool's port here. The original is --env=gymnasium/Hopper" in registry.original_note(
        "Hopper-v4"
    )
    rl.train("CartPole-v1", **SHORT)
    assert "gymnax's port here" in capsys.readouterr().out


def test_masks_are_announced_and_can_be_ignored(capsys):
    rl.train(Strict, network="mlp", **HOSTED)
    assert "masked (--nomask_actions" in capsys.readouterr().out
    with pytest.raises(rl.RunError, match="illegal action"):
        rl.train(Strict, network="mlp", mask_actions=False, **HOSTED | dict(run_dir="off"))
    assert not make_env(probe("Kitchen"), mask_actions=False).is_masked


@pytest.mark.parametrize("name", ["optimizer", "lr_schedule", "loss_reduction", "memory"])
def test_a_choice_that_nothing_implements_is_refused(name):
    agent = dataclasses.make_dataclass(
        "Mine", [(name, str, rl.setting("lion"))], bases=(rl.PPO,), frozen=True
    )
    with pytest.raises(rl.UsageError, match=f"Unknown {name} 'lion'"):
        config_of(dict(env=probe("Drift"), agent=agent))


@pytest.mark.parametrize("own_name", ["mine", "sac"])
def test_a_subclass_may_name_itself_and_widen_a_range(own_name):
    class Mine(rl.PPO):
        name = own_name
        entropy_coef: float = rl.setting(-0.1)

    run = rl.train(probe("Drift"), Mine, **SHORT)
    assert (run.config["base_agent"], run.config["preset"]) == ("ppo", "auto")
    assert run.policy().act(np.zeros(3)) in range(3)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (report, ["r", "--out=fig.jpg"]),
        (report, ["r", "--csv=table.xlsx"]),
        (export, ["--run_dir=r", "--out=policy.pt"]),
        (export, ["--run_dir=r", "--format=onnx", "--out=w.npz"]),
        (evaluate, ["--run_dir=r", "--out=scores.csv"]),
    ],
)
def test_no_file_gets_the_name_of_another_format(command, words):
    rl.train(probe("Drift"), **SHORT)
    with pytest.raises(rl.UsageError, match="the name must end in"):
        command.main(words)
