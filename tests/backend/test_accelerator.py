"""The program that an accelerator gets, run on the CPU; and the defaults that fit a card."""

import re
import shlex

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TINY, Compiled, config_of, probe, tune_as_accelerator

import jaxrl_e2e as rl
from jaxrl_e2e.backend import targets, tuning, xla_options
from jaxrl_e2e.backend.analysis import launches
from jaxrl_e2e.backend.mesh import name_of
from jaxrl_e2e.config import resolve
from jaxrl_e2e.config.options import Options, compiler_options
from jaxrl_e2e.experiments import benchmark
from jaxrl_e2e.training import build, memory
from jaxrl_e2e.training.output import announce

RAW = dict(optimizer="sgd", learning_rate=0.1, max_grad_norm=0, lr_schedule="constant")


@pytest.mark.parametrize(
    "flags",
    [
        dict(env="CartPole-v1", num_envs=20, rollout_length=24, layer_norm=True, num_seeds=2),
        dict(env=probe("Drift"), agent="impala", memory="lstm", memory_size=4),
        dict(env="Pendulum-v1", agent="sac", warmup_steps=0, gradient_steps=0.125),
    ],
    ids=["ppo", "impala", "sac"],
)
@pytest.mark.slow
def test_it_computes_what_the_cpus_program_does(flags, monkeypatch):
    def change():
        run = Compiled(**TINY | RAW | dict(hidden_sizes="12,12", mesh="1x2") | flags)
        return run, run.weights() - run.advance(2).weights(), run.known_metrics()

    _, gradient, metrics = change()
    tune_as_accelerator(monkeypatch)
    run, other, other_metrics = change()
    assert run.program.update.perf.unroll > 1
    assert np.abs(gradient).max() > 0.01
    np.testing.assert_allclose(other, gradient, atol=2e-5, rtol=1e-3)
    assert other_metrics == pytest.approx(metrics, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("length", [1, 2, 5, 8, 9])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_recurrence_without_a_loop(length, reverse):
    random = np.random.default_rng(length)
    x, start = random.normal(size=(length, 3)), random.normal(size=3)
    decay = random.random((length, 3)) * (random.random((length, 3)) > 0.2)
    expected, total = np.zeros_like(x), start
    for t in range(length)[:: -1 if reverse else 1]:
        expected[t] = total = x[t] + decay[t] * total
    found = tuning._by_doubling(*map(jnp.asarray, (x, decay, start)), reverse)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("agent", ["ppo", "pqn", "sac"])
def test_heads_alone_ask_for_full_precision(agent):
    update = build.update(config_of(dict(env="CartPole-v1", agent=agent, hidden_sizes="9")), "cpu")
    with jax.default_matmul_precision(None):
        traced = jax.make_jaxpr(update.scored.model)(
            update.shapes.scored.params, update.shapes.scored.trajectory.inputs
        )
    products = [e for e in traced.eqns if e.primitive.name == "dot_general"]
    assert {e.outvars[0].aval.shape[-1] == 9 for e in products} == {False, True}
    for product in products:
        is_head = product.outvars[0].aval.shape[-1] != 9
        assert ("HIGHEST" in str(product.params["precision"])) == is_head


@pytest.mark.parametrize(
    ("flags", "mesh"),
    [
        (dict(env="CartPole-v1", num_seeds=8), "1x1"),
        (dict(env="CartPole-v1", preset="ppo_many_seeds"), "4x1"),
        (dict(env="CartPole-v1", preset="ppo_accelerator", num_envs=2**15), "1x4"),
        (dict(env="Pong-v5"), "1x1"),
    ],
)
def test_only_a_large_run_is_spread(flags, mesh, monkeypatch):
    tune_as_accelerator(monkeypatch)
    assert name_of(build.program(config_of(flags), jax.devices()).mesh) == mesh


def test_slices_and_the_memory_check_count_members_and_activations(monkeypatch):
    tune_as_accelerator(monkeypatch)
    monkeypatch.setattr(memory, "available", lambda *_: 1e12)

    def program(members, width):
        flags = dict(env="CartPole-v1", num_envs=1024, num_seeds=members, hidden_sizes=width)
        return build.program(config_of(flags | dict(mesh="1x1")), jax.devices())

    samples = [program(*x).update.perf.slice_samples for x in [(1, 1024), (8, 1024), (1, 4096)]]
    assert samples[0] / samples[1] == pytest.approx(8, 0.01)
    assert samples[0] / samples[2] == pytest.approx(4, 0.05)
    monkeypatch.setattr(memory, "available", lambda *_: 1e9)
    program(1, 1024)
    with pytest.raises(rl.UsageError, match="activations in a gradient step is too large"):
        program(8, 1024)


@pytest.mark.parametrize(
    ("flags", "preset"),
    [
        (dict(env="CartPole-v1", num_seeds=8), "ppo_accelerator"),
        (dict(env="Breakout-MinAtar"), "ppo_minatar_accelerator"),
        (dict(env="Pong-v5", total_steps="50M"), "ppo_atari_accelerator"),
        (dict(env="CartPole-v1", num_seeds=32, gamma="0.9,0.99"), "ppo_classic"),
        (dict(env="CartPole-v1", total_steps="1M"), "ppo_classic"),
        (dict(env="CartPole-v1", num_envs=8), "ppo_classic"),
        (dict(env="CartPole-v1", preset="ppo_classic"), "ppo_classic"),
        (dict(env="envpool/CartPole-v1"), "ppo_classic"),
        (dict(env="CartPole-v1", target=None), "ppo_classic"),
    ],
)
def test_a_small_long_run_gets_a_preset_that_fills_a_card(flags, preset):
    given = resolve.read(resolve.Request(dict(dry_run=True, target="h100") | flags))
    config = resolve.resolve(given, fills_accelerator=True)
    assert config.flags["preset"] == preset
    assert ("fills the accelerator" in config.preset_note) == ("accelerator" in preset)


@pytest.mark.parametrize(
    ("flags", "points"),
    [({}, True), ({"env": "Breakout-v5"}, False), ({"preset": "ppo_pong"}, False)],
)
def test_pong_on_a_cpu_points_to_its_small_preset(flags, points):
    given = resolve.read(resolve.Request({"env": "Pong-v5"} | flags))
    config = resolve.resolve(given, fills_accelerator=True)
    assert ("--preset=ppo_pong_small" in config.preset_note) == points


def test_deterministic_reaches_only_a_gpus_compiler_and_is_announced():
    asked = Options(deterministic=True)
    assert compiler_options(asked, "gpu") == {"xla_gpu_deterministic_ops": True}
    assert compiler_options(asked, "cpu") == compiler_options(Options(), "gpu") == {}
    plain, exact = (config_of(dict(env="CartPole-v1", deterministic=x)) for x in (False, True))
    assert "--deterministic makes it exact" in announce._exactness_on_gpu(plain)
    assert "is exact" in announce._exactness_on_gpu(exact)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (dict(target="h200"), "h100, a100"),
        (dict(target="h100:0"), "1 to 256 cards"),
        (dict(target="a100:two"), "1 to 256 cards"),
        (dict(xla_options={"xla_gpu_fast": True}), "XLA refuses --xla_options.*xla_gpu_fast"),
        (dict(env_groups=2), "is for host envs"),
        (dict(env="envpool/CartPole-v1", env_groups=2, num_envs=3), "even --num_envs"),
    ],
)
def test_bad_hardware_flags(flags, words):
    with pytest.raises(rl.UsageError, match=words):
        rl.train(**dict(env="CartPole-v1", dry_run=True) | flags)


def test_a_card_without_its_compiler_names_the_extra(monkeypatch):
    monkeypatch.setattr(targets.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(rl.UsageError, match=r"jaxrl-e2e\[cuda\]"):
        targets.devices("h100")


@pytest.mark.slow
def test_benchmark_survives_a_failing_candidate_and_suggests_a_flag_that_works(monkeypatch, capsys):
    candidates = {"broken": {"xla_nothing": 1}, **xla_options.CANDIDATES["cpu"]}
    monkeypatch.setitem(xla_options.CANDIDATES, "cpu", candidates)
    monkeypatch.setattr(benchmark, "CLEAR_GAIN", 0)
    flags = [f"--env={probe('Drift')}", "--num_envs=2", "--rollout_length=2", "--hidden_sizes=2"]
    assert benchmark.main([*flags, "--seconds=0.01", "--candidates"]) == 0
    output = capsys.readouterr().out
    assert re.search("broken +failed", output)
    name, _, value = shlex.split(output.rpartition("add: ")[2])[0].partition("=")
    program = build.program(config_of({"env": probe("Drift"), name[2:]: value}), jax.devices())
    assert program.update.perf.compiler_options["xla_backend_optimization_level"] == 2


def test_launches_of_a_program_counted_by_hand():
    hlo = """
%body (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  %s = (f32[], u32[]) fusion-start(%p), kind=kLoop, calls=%fused
  %d = f32[] fusion-done(%s)
  ROOT %c = f32[] conditional(%d, %d, %d), branch_computations={%short, %long}, metadata={}
}

%short (p: f32[]) -> f32[] {
  ROOT %p = f32[] parameter(0)
}

%long (p: f32[]) -> f32[] {
  %a = f32[2]{0} copy(%p)
  ROOT %b = f32[] fusion(%a), calls=%fused, metadata={op_name="env_steps/gradient_steps/mul"}
}

ENTRY %main (p: f32[]) -> f32[] {
  %a = f32[] custom-call(%p)
  ROOT %w = f32[] while(%a), condition=%test, body=%body, metadata={op_name="env_steps/while"}, \
backend_config={"known_trip_count":{"n":"5"}}
}
"""
    assert launches.in_text(hlo) == (1 + 5 * 3, 5 * 2, 5, 5)
