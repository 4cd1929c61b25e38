"""No normaliser, clip or value range erases a difference that the env made."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from support import TINY, Compiled

import jaxrl_e2e as rl
from jaxrl_e2e.backend.mesh import MeshAxes
from jaxrl_e2e.core.types import Clock
from jaxrl_e2e.networks.model import Scaler
from jaxrl_e2e.program.statistics import rewards
from jaxrl_e2e.program.statistics.moments import Moments

# With each, the four actions pay `offset + scale * action`.
OFFSETS_AND_SCALES = [(0, 1), (100, 1), (-1e4, 1), (1e6, 1), (0, 1e-9), (1e-6, 1e-9), (0, 1e9)]


class Pays(rl.DeviceEnv):
    """Action 3 pays most. An episode is one step, or else is truncated after `limit`."""

    observation_space, action_space = rl.Box(-1, 1, (1,)), rl.Discrete(4)
    default_params = {"case": 0}

    def __init__(self, limit=None):
        self.time_limit = limit

    def reset_one(self, key):
        return 0, rl.TimeStep(jax.random.uniform(key, (1,), minval=-1))

    def step_one(self, state, action, key):
        offset, scale = jnp.array(OFFSETS_AND_SCALES)[self.params["case"]]
        timestep = self.reset_one(key)[1]
        return state, timestep._replace(
            reward=offset + scale * action, terminated=not self.time_limit
        )


class Lottery(Pays):
    """Action 0 pays 1 for certain. Action 1 pays 2 on average, as 200 once in a hundred."""

    action_space = rl.Discrete(2)

    def step_one(self, state, action, key):
        prize = 200.0 * jax.random.bernoulli(key, 0.01)
        return state, rl.TimeStep(jnp.zeros(1), jnp.where(action, prize, 1.0), True)

    def reset_one(self, key):
        return 0, rl.TimeStep(jnp.zeros(1))


AGENTS = {
    "ppo": dict(agent="ppo", rollout_length=16),
    "impala": dict(agent="impala", total_steps=40_000),
    "pqn": dict(agent="pqn", rollout_length=8, num_envs=16),
    "dqn": dict(agent="dqn", num_atoms=1, gradient_steps=0.125),
    "dqn with atoms": dict(agent="dqn", num_atoms=21, n_step=1, gradient_steps=0.125),
    "sac with atoms": dict(
        agent="sac", num_atoms=21, initial_temperature=0.02, gradient_steps=0.25
    ),
}


def slow_but(first, cases):
    return [x if x == first else pytest.param(x, marks=pytest.mark.slow) for x in cases]


@pytest.mark.parametrize("name", slow_but("ppo", AGENTS))
def test_the_best_action_and_its_value_are_found_at_any_offset_and_scale(name):
    cases = dict(env_params={"case": list(range(len(OFFSETS_AND_SCALES)))}, devices=1)
    small = dict(hidden_sizes="16", learning_rate=5e-3, total_steps=8000)
    run = rl.train(Pays(), **small | AGENTS[name], **cases)
    for member, (offset, scale) in enumerate(OFFSETS_AND_SCALES):
        policy = run.policy(member)
        assert policy.act([0.0]) == 3, (offset, scale)
        assert policy.value([0.0]) == pytest.approx(offset + 3 * scale, abs=scale), (offset, scale)


class Sensor(rl.DeviceEnv):
    """It reads 1000 or 1001. A step pays 101 if the action is low or high to match, else 100."""

    observation_space, time_limit = rl.Box(-np.inf, np.inf, (1,)), 20

    def __init__(self, action_space):
        self.action_space = action_space

    def reset_one(self, key):
        is_high = jax.random.bernoulli(key)
        return is_high, rl.TimeStep(1000.0 + is_high[None])

    def step_one(self, was_high, action, key):
        is_high, timestep = self.reset_one(key)
        return is_high, timestep._replace(reward=100.0 + (was_high == (action.sum() > 0)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "actions"),
    [*((x, rl.Discrete(2)) for x in ("dqn", "pqn", "sac")), ("sac", rl.Box(-1, 1, (1,)))],
    ids=str,
)
def test_default_presets_see_a_small_change_in_large_readings(agent, actions):
    steps = 40_000 if agent == "pqn" else 6000
    policy = rl.train(Sensor(actions), agent, total_steps=steps, hidden_sizes="16").policy()
    assert (policy.act([[1000.0], [1001.0]]).ravel() > 0).tolist() == [False, True]


@pytest.mark.slow
def test_a_rare_large_reward_counts_in_full_for_dqn():
    flags = dict(hidden_sizes="8", gradient_steps=1 / 32, minibatch_size=512, epsilon_end=1.0)
    policy = rl.train(Lottery(), "dqn", total_steps=60_000, **flags).policy()
    assert policy.act([0.0]) == 1
    assert policy.value([0.0]) == pytest.approx(2, abs=0.7)


def normalized(agent, *rollouts, terminated=False, valid=True):
    """The last of some rollouts of rewards [T, N] as the agent learns from it, and the scaler."""
    moments, running = rewards.init(agent), jnp.zeros(rollouts[0].shape[1])
    for reward in rollouts:
        flags = (jnp.broadcast_to(x, reward.shape) for x in (terminated, valid))
        trajectory = rl.Trajectory(None, None, None, jnp.float32(reward * valid), *flags, None)
        is_cut = ~jnp.roll(trajectory.valid, -1, 0)  # The row after an end is not valid.
        trajectory = trajectory._replace(truncated=is_cut)
        moments, running = rewards.merge(agent, moments, running, trajectory, MeshAxes())
    scaler = rewards.scaler(agent, moments)
    return rewards.centered(agent, scaler, trajectory).reward * scaler.scale, scaler


NOISE = np.random.default_rng(0).integers(0, 4, (32, 8)).astype(float)
NORMALIZING = rl.PPO(normalize_reward=True, gamma=0.9)


def merged(valid, truncated, rollouts):
    """The moments and the running sum, after some rollouts in which each valid row pays 1."""
    valid, truncated = (jnp.array(x, bool)[:, None] for x in (valid, truncated))
    never, agent = jnp.zeros_like(valid), rl.PPO(normalize_reward=True, gamma=0.5)
    trajectory = rl.Trajectory(None, None, None, 1.0 * valid, never, valid, None, None, truncated)
    moments, running = rewards.init(agent), jnp.zeros(1)
    for _ in range(rollouts):
        moments, running = rewards.merge(agent, moments, running, trajectory, MeshAxes())
    return moments, running


def test_the_gaps_of_a_waiting_slot_end_no_episode():
    moments, running = merged(valid=[0, 0, 1], truncated=[0, 0, 0], rollouts=3)
    assert running == 1 + 1 / 2 + 1 / 4
    assert moments[rewards.STEPS].mean.high[2] == 0


def test_a_truncation_in_the_last_row_counts():
    moments, running = merged(valid=[1], truncated=[1], rollouts=3)
    assert running == 0
    assert moments[rewards.STEPS].mean.high[2] == 1


def test_equal_rewards_get_no_offset_from_rounding():
    steps = Moments.near(jnp.array([-1.0, 0, 0]))
    steps = steps._replace(variance=steps.variance.add(jnp.array([2.0**-48, 0, 0])), largest=1.0)
    assert rewards.scaler(NORMALIZING, {"reward": Moments.zeros(), "step": steps}).offset == 0


def test_an_outlier_keeps_its_proportion():
    reward = np.zeros((64, 64))
    reward[0, :3] = 1, 500, 1000
    scaled = normalized(NORMALIZING, reward, terminated=True)[0]
    np.testing.assert_allclose(scaled[0, :3], [0.01, 5, 10], rtol=1e-5)


def test_the_offset_is_the_mean_value_on_paper():
    scaler = normalized(NORMALIZING, 1000 + NOISE)[1]
    assert scaler.offset == pytest.approx((1000 + NOISE.mean()) / (1 - 0.9), rel=1e-5)


def test_rewards_that_differ_only_by_a_far_offset_look_the_same():
    near, far = (normalized(NORMALIZING, offset + NOISE)[0] for offset in (100, -1e4))
    np.testing.assert_allclose(near, far, atol=2e-3)


def test_a_difference_that_comes_late_is_not_dwarfed_by_the_offset_before_it():
    late = normalized(NORMALIZING, np.full(NOISE.shape, 1001.5), 1000 + NOISE)[0]
    np.testing.assert_allclose(late, normalized(NORMALIZING, 1000 + NOISE)[0], atol=0.05)


def test_the_offset_keeps_what_a_termination_costs():
    ends = np.zeros((1000, 8), bool)
    ends[-1, 0] = True
    reward = 100 + np.resize(NOISE, ends.shape)
    scaled, scaler = normalized(NORMALIZING, reward, terminated=ends)
    assert scaler.offset > 900
    assert scaled[-1, 0] / scaler.scale + scaler.offset == pytest.approx(reward[-1, 0], abs=0.01)


@pytest.mark.parametrize("reward", [NOISE, -np.ones_like(NOISE)], ids=["near zero", "all equal"])
def test_ordinary_rewards_get_no_offset(reward):
    assert normalized(NORMALIZING, reward)[1].offset == 0


@pytest.mark.parametrize("agent", [rl.SAC, rl.DQN])
def test_the_atoms_hold_a_value_that_runs_far_past_the_time_limit(agent):
    agent = agent(num_atoms=11, normalize_reward=True, gamma=0.99)
    valid = (np.arange(60) % 6 < 5)[:, None]  # Five steps, and a reset.
    scale = normalized(agent, np.ones((60, 2)), valid=valid)[1].scale
    assert 100 * scale == pytest.approx(agent.value_range[1], rel=0.01)


def test_dqns_atoms_need_a_range_or_scaled_rewards():
    with pytest.raises(rl.UsageError, match="--value_min and --value_max"):
        rl.train(Pays(), "dqn", num_atoms=11, normalize_reward=False)


def test_far_observations_stay_apart_and_small():
    x = np.array([0, 3, 10, 11, 30, 60, 1e4, 2e4, 1e20], np.float32)
    scaled = np.asarray(Scaler(0.0, 1.0, None)(x))
    np.testing.assert_allclose(scaled[:4], [0, 3, 10, 10 + np.log(2)], rtol=1e-6)
    assert (np.diff(scaled) > 0.5).all()
    assert scaled[-1] < 60
    np.testing.assert_array_equal(Scaler(0.0, 1.0, None)(-x), -scaled)


def test_moments_of_a_users_own_see_a_small_spread_far_from_zero():
    x, valid = jnp.float32(1e5 + NOISE), jnp.ones(NOISE.shape, bool)
    shard = rl.Shard(None, None, 0, 8, lambda x: x, Clock.finished(), None)
    standard = rl.Moments.zeros().update(x, valid, shard).standardize(x)
    np.testing.assert_allclose(standard, (NOISE - NOISE.mean()) / NOISE.std(), atol=0.01)


class Shows(Pays):
    """A sign at the given offset and scale, as a vector and as a picture, and three booleans."""

    observation_space = {
        "sign": rl.Box(-np.inf, np.inf, (1,)),
        "picture": rl.Box(-np.inf, np.inf, (5, 5, 1)),
        "flags": (
            rl.Box(0, 1, (1,), bool),
            rl.Box(0, 1, (1,), "int8"),
            rl.Box(0, 1, (1,), "uint8"),
        ),
    }

    def reset_one(self, key):
        offset, scale = jnp.array(OFFSETS_AND_SCALES)[self.params["case"]]
        bit = jax.random.bernoulli(key, shape=(1,))
        x = offset + scale * (2 * bit - 1)
        return 0, rl.TimeStep({"sign": x, "picture": jnp.tile(x, (5, 5, 1)), "flags": (bit,) * 3})


def test_observations_look_the_same_at_any_offset_and_scale_and_booleans_stay():
    cases = {"case": list(range(len(OFFSETS_AND_SCALES)))}
    run = rl.train(Shows(), env_params=cases, total_steps=256, devices=1, **TINY)
    inputs = []
    for member, (offset, scale) in enumerate(OFFSETS_AND_SCALES):
        x = np.float32(offset + scale * np.array([-1, 1]).reshape(1, 2, 1))
        raw = {
            "sign": x,
            "picture": np.tile(x[..., None, None], (5, 5, 1)),
            "flags": (x > offset,) * 3,
        }
        model = run.policy(member)._acting.model
        inputs.append(model.scale_inputs(rl.Inputs(raw, None, None, None)).observation)
        np.testing.assert_array_equal(inputs[-1]["flags"], [[[[0], [1]]]] * 3)
    gaps = np.array([[np.ptp(x["sign"]), np.ptp(x["picture"])] for x in inputs])
    np.testing.assert_allclose(gaps, np.broadcast_to([2, 2**0.5], gaps.shape), rtol=0.01)


def test_onnx_compresses_far_observations_as_the_policy_does():
    policy = rl.train("Pendulum-v1", total_steps=64, **TINY).policy()
    far = np.float32([[0, 0, 300], [0, 0, 3000], [-50, 0, 0]])
    session = onnxruntime.InferenceSession(policy.export("p.onnx"))
    actions = session.run(None, {"observation": far})[0]
    np.testing.assert_allclose(actions, policy.act(far), rtol=1e-3)
    assert actions[0] != actions[1]


def test_the_offset_does_not_depend_on_the_mesh():
    flags = dict(env=Pays, env_kwargs={"limit": 5}, env_params={"case": 1}, **TINY)
    with Compiled(mesh="1x1", **flags) as one, Compiled(mesh="1x2", **flags) as two:
        np.testing.assert_allclose(one.advance(3).weights(), two.advance(3).weights(), atol=1e-4)
