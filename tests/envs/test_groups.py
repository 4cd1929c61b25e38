"""Host envs in two groups that take turns."""

import gymnasium
import jax
import numpy as np
import pytest
from support import TINY, Compiled, override_perf

import jaxrl_e2e as rl
from jaxrl_e2e.envs.host.handle import SimulatorHost

RAW = dict(optimizer="sgd", learning_rate=0.03, max_grad_norm=0, lr_schedule="constant")
CARTPOLE = dict(env="envpool/CartPole-v1", rollout_length=24)
CASES = {
    "members and memory": CARTPOLE | dict(num_seeds=2, mesh="1x2", memory="gru", memory_size=4),
    "slices at lag 1": CARTPOLE | dict(agent="impala", num_minibatches=2, num_envs=8),
    "replay at lag 1": dict(
        env="gymnasium/Pendulum-v1", agent="sac", policy_lag=1, warmup_steps=0, minibatch_size=8
    ),
    "one step": CARTPOLE | dict(rollout_length=1, policy_lag=1, normalize_obs=False),
    "agents": dict(env="mpe2.simple_spread_v4:parallel_env", env_workers=0, num_envs=2),
    "frames": dict(env="Pong-v5", env_kwargs=dict(img_height=8, img_width=8), network="mlp"),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_two_groups_learn_what_one_does(case, monkeypatch):
    override_perf(monkeypatch, overlap_samples=1)
    results = []
    for groups in (1, 2):
        with Compiled(**TINY | RAW | dict(env_workers=1) | CASES[case], env_groups=groups) as run:
            change = run.weights() - run.advance(3).weights()
            results.append(
                (change, run.known_metrics(), jax.device_get(run.team.slots.actor.timestep))
            )
    (change, metrics, timestep), (other, other_metrics, other_timestep) = results
    assert np.abs(change).max() > 1e-3
    np.testing.assert_allclose(other, change, atol=2e-5, rtol=1e-3)
    assert other_metrics == pytest.approx(metrics, rel=2e-3, abs=1e-4)
    np.testing.assert_allclose(other_timestep.observation, timestep.observation, atol=1e-4)


@pytest.mark.parametrize("lag", [0, 1])
def test_each_step_of_a_group_is_one_callback_and_starts_before_the_other_is_awaited(
    lag, monkeypatch
):
    calls = []

    def logging(name, method):
        def logged(self, *arguments):
            calls.append(f"{name} {np.asarray(arguments[name != 'send'])[0]}")
            return method(self, *arguments)

        return logged

    for name in ("send", "recv", "exchange"):
        monkeypatch.setattr(SimulatorHost, name, logging(name, getattr(SimulatorHost, name)))
    flags = TINY | CARTPOLE | dict(rollout_length=2, policy_lag=lag, env_groups=2)
    with Compiled(**flags) as run:
        calls.clear()
        run.advance(1)
        assert run.config.env.host.take_seconds().keys() == {"env", "act", "learn"}
    first, second = ["exchange 0", "send 2", "recv 0"], ["exchange 2", "send 0", "recv 2"]
    assert calls == ["send 0", *first, *second, *first, "recv 2"]


@pytest.mark.parametrize("lag", [0, 1])
def test_a_fault_in_one_group_saves_the_last_whole_update(lag):
    flags = TINY | dict(env=BreaksInSecondGroup, policy_lag=lag, env_workers=0, run_dir="r")
    with pytest.raises(rl.RunError, match="the last env broke"):
        rl.train(**flags, env_groups=2)
    assert rl.load_run("r").summary["steps"] == 64


class BreaksInSecondGroup(gymnasium.Wrapper):
    def __init__(self, env_index):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.steps_left = 20 if env_index == 3 else 10**9

    def step(self, action):
        self.steps_left -= 1
        assert self.steps_left, "the last env broke"
        return super().step(action)
