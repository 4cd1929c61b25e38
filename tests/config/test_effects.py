"""A setting has its effect, or is refused."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnax.environments.classic_control.cartpole import EnvParams
from support import TINY, Compiled, config_of

import jaxrl_e2e as rl
from jaxrl_e2e.config import flagfiles

SHORT = dict(total_steps=64, devices=1, **TINY)


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (dict(env_kwargs={"x_threshold": 2.0}), dict(env_params={"x_threshold": 0.0})),
        (dict(env_params={"x_threshold": "uniform(2,3)"}), dict(env_kwargs={"x_threshold": 0.0})),
    ],
)
def test_evaluation_plays_and_records_the_physics_that_it_is_given(trained, given):
    run = rl.train("CartPole-v1", **trained, **SHORT)
    result = rl.evaluate(run, episodes=4, **given)
    assert result["members"][0]["lengths"] == [1] * 4
    recorded = {flag: result[flag] for flag in ("env_kwargs", "env_params")}
    assert recorded == {"env_kwargs": {}, "env_params": {}} | given
    with pytest.raises(rl.UsageError, match="never read its parameter masscart"):
        rl.evaluate(run, episodes=4, env_params={"masscart": 9.0})


class Cart(rl.DeviceEnv):
    default_params = {"read": 1.0, "copied": 1.0, "branch": 1.0, "reach": 1.0, "steps": 5}
    observation_space = rl.Box(-9, 9, (1,))

    def __init__(self):
        self.copied = self.params["copied"]

    @property
    def action_space(self):
        return rl.Box(-1, self.params["reach"], (1,))

    @property
    def time_limit(self):
        return self.params["steps"]

    def reset_one(self, key):
        return 0, rl.TimeStep(jnp.zeros(1))

    def step_one(self, state, action, key):
        sign = 1 if self.params["branch"] > 0 else -1
        return state, rl.TimeStep(jnp.zeros(1), sign * self.params["read"] * self.copied)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(env_params={"masscart": [1.0, 1000.0]}), "never read its parameter masscart"),
        (dict(env_params={"masscart": 5, "gravity": 5}), "never read its parameter masscart"),
        (dict(env_kwargs={"masscart": 5}), "never read its parameter masscart"),
        (dict(env_params=EnvParams(masscart=5.0)), "never read its parameter masscart"),
        (dict(env_kwargs={"gravity": 5}, env_params={"gravity": 6}), "both set gravity"),
        (
            dict(env="Pendulum-v1", env_params={"max_torque": [1.0, 4.0]}),
            "changes the action space",
        ),
        (dict(env=Cart, env_params={"copied": "linear(1,2)"}), "never read its parameter copied"),
        (dict(env=Cart, env_params={"copied": 2, "branch": 2}), "never read its parameter copied"),
        (dict(env=Cart, env_params={"reach": "uniform(1,2)"}), "reach .* cannot vary"),
    ],
)
def test_a_parameter_without_its_effect_is_refused(flags, message):
    with pytest.raises(rl.UsageError, match=message):
        config_of({"env": "CartPole-v1"} | flags)


@pytest.mark.parametrize(
    "flags",
    [
        dict(env_params={"masscart": 1.0, "x_threshold": [1.0, 2.0], "max_steps_in_episode": 9}),
        dict(env_params=EnvParams(masscart=5.0, total_mass=5.1)),
        dict(env="Pendulum-v1", env_params={"max_torque": 4.0}),
        dict(env=Cart, env_params={"read": [1.0, 2.0], "branch": -1, "reach": 2, "steps": 9}),
    ],
)
def test_a_parameter_with_an_effect_is_accepted(flags):
    assert config_of({"env": "CartPole-v1"} | flags).flags["env_params"]


@pytest.mark.parametrize(
    ("start", "flags"),
    [
        (rl.train, dict(initial_std=[0.5, 1.0], entropy_coef=[0.0, 0.1])),
        (rl.train, dict(agent="dqn", obs_clip="linear(1,5)", normalize_obs=False, policy_lag=1)),
        (rl.evolve, dict(optimizer_epsilon="uniform(1e-8,1e-5)", optimizer="sgd", generations=2)),
    ],
)
def test_a_float_that_is_varied_in_vain_is_refused(start, flags):
    name = next(name for name in flags if name != "agent")
    with pytest.raises(rl.UsageError, match=f"never reads --{name}"):
        start("CartPole-v1", **flags, **SHORT)


def injected(rate):
    return optax.chain(optax.clip(9), optax.inject_hyperparams(optax.adam)(rate, eps=1e-5))


def test_an_injected_rate_follows_the_schedule_as_a_plain_one_does():
    flags = dict(env="CartPole-v1", learning_rate=0.01, **SHORT | dict(total_steps=96))
    with Compiled(**flags) as plain, Compiled(optimizer=injected, **flags) as ours:
        np.testing.assert_allclose(ours.advance(3).weights(), plain.advance(3).weights(), atol=1e-4)


def test_an_optimiser_that_ignores_its_rate_is_refused():
    with pytest.raises(rl.UsageError, match="ignores the learning rate"):
        rl.Program("CartPole-v1", optimizer=lambda rate: optax.adam(1e-3), **TINY)


def test_a_subclass_that_reads_a_setting_keeps_its_effect():
    class Watches(rl.PPO):
        target_kl: float = 1e-9
        initial_std: float = 0.25

        def loss(self, model, params, batch):
            loss, diagnostics = super().loss(model, params, batch)
            return loss, diagnostics | {"watched": self.target_kl * self.initial_std}

    program = rl.Program("Pendulum-v1", Watches, **TINY)
    state = program.init()
    np.testing.assert_allclose(program.policy(state).params["log_std"], np.log(0.25), rtol=1e-6)
    assert jax.jit(program.update)(state)[1]["gradient_steps_taken"] == 1


def test_a_presets_schedule_does_not_end_before_a_longer_run():
    config = config_of(dict(preset="ppo_pong_small", total_steps="2M"))
    config.env.close()
    assert config.timeline.decay_end == config.num_updates


@pytest.mark.parametrize(
    ("line", "argument"),
    [
        ('--label="try #1"', "--label=try #1"),
        ("--label='try #1'  # The \"first\".", "--label=try #1"),
        ('--label "a #1 --b" \\', "--label=a #1 --b"),
        ("--label=try#1 # It's the first.", "--label=try#1"),
        ("--label=it's # Mine.", "--label=it's"),
        ('--env_kwargs={"a": "x #1"} # The "first".', '--env_kwargs={"a": "x #1"}'),
        ('--env_kwargs="{\\"a\\": \\"x #1\\"}"', '--env_kwargs={"a": "x #1"}'),
        ('--run_dir="C:\\runs\\try #1"', "--run_dir=C:\\runs\\try #1"),
        ("--quiet # Shh.", "--quiet"),
        ("--drop_obs= # None.", "--drop_obs="),
    ],
)
def test_a_hash_starts_a_comment_only_outside_quotes(line, argument):
    Path("f.flags").write_text(line)
    assert flagfiles.read(Path("f.flags")) == [argument]


@pytest.mark.parametrize(
    "text", ["it's #1", "#1", "'a' #'b'", '{"a": "it\'s #1"}', '"a"', "a \\", "x --y", ""]
)
def test_a_written_flagfile_reads_back(text):
    Path("f.flags").write_text("\n".join(flagfiles.lines_of({"label": text})))
    assert flagfiles.read(Path("f.flags")) == [f"--label={text}"]
