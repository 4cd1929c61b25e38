import json
import re
from pathlib import Path

import jax
import pytest
from support import TINY, arguments, probe, simulator

import jaxrl_e2e as rl
from jaxrl_e2e.experiments import benchmark, check_env, train
from jaxrl_e2e.training import profile


def test_check_env_shows_spaces_and_fails_on_a_fault(capsys):
    assert check_env.main([f"--env={simulator('Team')}", "--steps=32", "--env_workers=0"]) == 0
    output = capsys.readouterr().out
    assert "Discrete(2)" in output
    assert "return 6.67" in output
    assert "steps/s" in output
    with pytest.raises(rl.RunError, match="reward is NaN"):
        check_env.main(arguments(dict(env=probe("Drift"), env_kwargs={"poison": "reward"})))


def test_dry_run_counts_flops_and_traffic_as_on_paper(capsys):
    flags = dict(env=simulator("Walk"), preset="none", mesh="1x2", num_epochs=3, dry_run=True)
    assert train.main(arguments(flags | TINY)) == 0
    output = capsys.readouterr().out
    # Per device: 16 samples. The torsos are 2x8, the policy 8x3 and the value 8x1.
    acting, bootstrap, learning = 16 * 2 * 64, 2 * 2 * 24, 3 * 16 * 2 * (2 * 32 + 3 * 32)
    norms, figures = 12 * 2 * 84, dict(re.findall(r"^(FLOPs|All-reduce) +([\d.]+)", output, re.M))
    assert 1000 * float(figures["FLOPs"]) == pytest.approx(
        acting + bootstrap + learning + norms, 0.02
    )
    # Twelve times 84 weights and 7 sums, and a few statistics.
    assert 1000 * float(figures["All-reduce"]) == pytest.approx(12 * (84 + 7) * 4, 0.02)
    assert "64 B in and 8 B out per step" in output
    assert not list(Path().iterdir())


def test_start_up_shows_the_values_that_the_preset_set(capsys):
    assert train.main(["--env=CartPole-v1", "--num_envs=2", "--rollout_length=2", "--dry_run"]) == 0
    shown = re.search(r"^Preset (.*?)^Members", capsys.readouterr().out, re.M | re.S)[1].split()
    assert "--learning_rate=0.001" in shown
    assert "--normalize_obs=true" in shown
    assert "--gamma=0.998 (looks 500 steps ahead, as episodes last up to 500)" in " ".join(shown)
    assert not [flag for flag in shown if flag.startswith(("--num_envs", "--clip_epsilon"))]


def test_benchmark_sweeps_splits_the_time_and_traces(capsys):
    flags = dict(
        env=probe("Drift"), seconds=0.05, sweep="num_envs", doublings=1, trace="t", out="o"
    )
    assert benchmark.main(arguments(flags | TINY)) == 0
    first, second = json.loads(Path("o").read_text())
    assert (first["num_envs"], second["num_envs"]) == (4, 8)
    assert set(first["shares"]) == {"env and act", "learn"}
    assert "The knee is at --num_envs=" in capsys.readouterr().out
    assert list(Path("t").rglob("*.xplane.pb"))


def test_a_sweep_keeps_its_results_when_the_memory_runs_out(monkeypatch, capsys):
    def measure(config, *_):
        if config.agent.num_envs > 4:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory for 9 bytes.")
        return profile.Timing(1.0, 1.0, 1.0, {}, {})

    monkeypatch.setattr(profile, "measure", measure)
    assert (
        benchmark.main(arguments(dict(env=probe("Drift"), sweep="num_envs", out="o") | TINY)) == 0
    )
    assert [result["num_envs"] for result in json.loads(Path("o").read_text())] == [4]
    assert "too little free memory" in capsys.readouterr().err
