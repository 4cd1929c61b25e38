import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from support import EXAMPLES, TINY, Compiled, config_of, make_env, probe, trace_chunk

import jaxrl_e2e as rl
from jaxrl_e2e.system import usercode


def play(env, actions, envs=2):
    """Timesteps [len(actions) + 1, envs]."""

    def step(state, row):
        action = jnp.broadcast_to(row[0], (envs, *row[0].shape))
        return env.recv(env.send(state, action, jax.random.split(row[1], envs)))

    def run(key):
        state, first = env.reset(jax.random.split(key, envs))
        keys = jax.random.split(jax.random.fold_in(key, 99), len(actions))
        _, rest = jax.lax.scan(step, state, (jnp.array(actions), keys))
        return jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, rest)

    return jax.device_get(jax.jit(run)(jax.random.key(0)))


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in gymnax.registered_envs if "MNIST" not in n])
def test_every_gymnax_env_traces_into_the_program(name):
    config = config_of(dict(env=name, **TINY))
    traced = trace_chunk(config)
    assert traced.out_info.teams[""].slots.actor.timestep.reward.shape == (1, TINY["num_envs"])


def test_cartpole_follows_the_raw_env_and_resets_afresh():
    seen = play(make_env("CartPole-v1", {"gravity": 5}), [1] * 40)
    raw, params = gymnax.make("CartPole-v1")
    state = type(raw.reset(jax.random.key(0), params)[1])(0, *seen.observation[0, 0])
    end = int(seen.terminated[:, 0].argmax())
    for t in range(1, end + 1):
        observation, state, _, done, _ = raw.step_env(None, state, 1, params.replace(gravity=5.0))
        np.testing.assert_allclose(seen.observation[t, 0], observation, atol=1e-5)
        assert done == (t == end)
    np.testing.assert_array_equal(seen.first[1:], seen.terminated[:-1])
    starts = seen.observation[seen.first]
    assert len(np.unique(starts, axis=0)) == len(starts) > 4
    assert np.abs(starts).max() <= 0.05


@struct.dataclass
class Limited(environment.EnvParams):
    max_steps_in_episode: int = 3
    goal: int = 9


class Older(environment.Environment):
    """`done` includes the time limit."""

    default_params = Limited()

    def reset_env(self, key, params):
        return jnp.zeros(1), 0

    def step_env(self, key, state, action, params):
        done = (state + 1 >= params.max_steps_in_episode) | (state + 1 >= params.goal)
        return jnp.full(1, state + 1), state + 1, 1, done, {}

    def observation_space(self, params):
        return spaces.Box(0, 9, (1,))

    def action_space(self, params):
        return spaces.Discrete(2)


class OlderWithItsOwnStep(Older):
    def step(self, key, state, action, params):
        observation, state, reward, done, info = self.step_env(key, state, action, params)
        return observation * ~done, state * ~done, reward, done, info


class Unlimited(Older):
    """Its parameters inherit the base class's time limit of 1."""

    default_params = environment.EnvParams()

    def step_env(self, key, state, action, params):
        return jnp.full(1, state + 1), state + 1, 1, state + 1 == 3, {}


@pytest.mark.parametrize(
    ("env", "kwargs", "terminates"),
    [
        (Older, {}, False),
        (Older, {"goal": 3}, True),
        ((Older(), Limited(goal=3)), {}, True),
        (OlderWithItsOwnStep, {}, False),
        (Unlimited, {}, True),
    ],
)
def test_a_time_limit_is_a_truncation_in_any_api(env, kwargs, terminates):
    seen = play(make_env(env, kwargs), [0] * 5)
    assert seen.observation[:, 0, 0].tolist() == [0, 1, 2, 3, 0, 1]
    assert seen.done[:, 0].tolist() == [False, False, False, True, False, False]
    assert seen.terminated[3, 0] == terminates


def test_a_gymnax_mask_in_info_is_refused_but_for_a_stored_run():
    class Masking(Older):
        def step_env(self, key, state, action, params):
            *result, _ = super().step_env(key, state, action, params)
            return *result, {"action_mask": jnp.array([1, 0])}

    env = make_env(Masking, {})
    with pytest.raises(rl.UsageError, match="its reset does not"):
        env.check_masks()
    seen = play(env, [0] * 4)
    assert seen.action_mask[:, 0, 1].tolist() == [True, False, False, False, True]


def test_env_kwargs_reach_both_constructor_and_parameters():
    env = make_env("Catch-bsuite", {"rows": 6, "max_steps_in_episode": 2})
    assert env.observation_space.shape == (6, 5)
    assert play(env, [1] * 3).truncated[:, 0].tolist() == [False, False, True, False]


def test_info_is_logged_per_step_and_at_episode_ends():
    run = Compiled(env=probe("Drift"), log_info="is_success,age", policy_lag=1, **TINY)
    seen, metrics = run.rollouts(4), run.metrics()
    ended = (seen.terminated & seen.valid).sum()
    assert metrics["info/is_success"] == pytest.approx(ended / seen.valid.sum())
    assert metrics["final_info/is_success"] == pytest.approx(ended / metrics["episodes"])
    assert metrics["final_info/age"] == pytest.approx(metrics["episode_length"] - 1)


def test_no_legal_action_ends_the_run():
    with pytest.raises(rl.RunError, match="no legal action"):
        rl.train(probe("Kitchen"), env_kwargs={"stuck": True}, network="mlp", **TINY)


def test_both_constellations_give_the_same_rewards():
    python, device = (
        usercode.load(f"{EXAMPLES}/constellation/{name}.py:Constellation")()
        for name in ("in_python", "on_device")
    )
    state, _ = device.reset_one(jax.random.key(0))
    python.reset(seed=0)
    python.phases, python.time = np.asarray(state.phases, float), 86_100
    state, step, total = state._replace(time=jnp.int32(86_100)), jax.jit(device.step_one), 0
    for actions in np.random.default_rng(0).integers(10, size=(300, 10)):
        seen, rewards, _, cut, _ = python.step(dict(zip(python.agents, actions, strict=True)))
        state, timestep = step(state, actions, None)
        np.testing.assert_allclose(timestep.reward, list(rewards.values()), atol=1e-5)
        stacked = jax.tree.map(lambda *each: np.stack(each), *seen.values())
        jax.tree.map(
            lambda *x: np.testing.assert_allclose(*x, atol=1e-5), timestep.observation, stacked
        )
        assert (state.time == device.time_limit) == cut["observer_0"]
        total += sum(rewards.values())
    assert total > 100
    assert not python.agents
