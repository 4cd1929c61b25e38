"""An env is read as its author meant it, or is refused."""

import itertools

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import readings
from support import TINY, make_env

import jaxrl_e2e as rl
from jaxrl_e2e.envs import check
from jaxrl_e2e.experiments import check_env

SHORT = dict(total_steps=64, env_workers=0, devices=1, **TINY)
ONE = gym.spaces.Box(-9, 9, (1,), np.float32)


@pytest.mark.parametrize("kind", readings.KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("form", readings.FORMS)
def test_random_play_is_legal_in_each_form_on_each_kind_of_env(form, kind):
    env = make_env(kind, {"form": form})
    timesteps = next(check.RandomPlayer(env, 2).play(0, 1))[1]
    env.close()
    assert set(timesteps.reward[1::2].ravel()) == {1}
    assert set(np.ravel(jax.tree.leaves(timesteps.observation))) == {5, 6}


# Every form and every kind. The test above has all of their pairs.
PAIRS = list(zip(itertools.cycle(reversed(readings.FORMS)), readings.KINDS))
PAIRS += [("nested, flat mask", readings.OnDevice), ("dict, flat mask", readings.InPython)]


@pytest.mark.slow
@pytest.mark.parametrize(("form", "kind"), PAIRS)
def test_training_evaluation_the_policy_and_onnx_agree(form, kind):
    run, puzzle = rl.train(kind, env_kwargs={"form": form}, **SHORT), readings.FORMS[form]
    assert set(run.metrics["episode_return"].ravel()) == {1}
    assert set(rl.evaluate(run, episodes=4, env_workers=0)["members"][0]["returns"]) == {1}
    policy = run.policy()
    session = onnxruntime.InferenceSession(policy.export("p.onnx"))
    for cue in (0, 1):
        mask = puzzle.mask and puzzle.mask(np, cue)
        observation = {"cue": cue + 5} if kind is readings.InGymnax else cue + 5
        action = policy.act(observation, action_mask=mask)
        assert puzzle.is_right(cue, action)
        feed = {session.get_inputs()[0].name: np.int32([cue + 5])}
        if isinstance(mask, dict):
            mask = [mask[key] for key in puzzle.space]
        if mask is not None:
            feed["action_mask"] = np.hstack(mask)[None]
        outputs = [x[0].tolist() for x in session.run(None, feed)]
        assert outputs == [x.tolist() for x in jax.tree.leaves(action)]


@pytest.mark.parametrize("kind", [readings.OnDevice, readings.InPython])
@pytest.mark.parametrize(
    ("form", "mask", "message"),
    [
        ("dict, dict mask", dict(verb=np.ones(2), nuon=np.ones(3)), "has a part 'noun'"),
        ("choices, tuple mask", dict(verb=np.ones(3), noun=np.ones(2)), "as a tuple"),
    ],
)
def test_a_dict_of_masks_whose_owners_are_unclear_is_refused(
    kind, form, mask, message, monkeypatch
):
    monkeypatch.setattr(readings.FORMS[form], "mask", lambda xp, cue: mask)
    with pytest.raises(rl.UsageError, match=message):
        make_env(kind, {"form": form})


@pytest.mark.slow
def test_a_policy_plays_and_resumes_on_an_env_that_declares_its_keys_in_another_order(monkeypatch):
    flags = dict(env_kwargs={"form": "dict, dict mask"}, run_dir="r", policy_lag=1)
    form = readings.FORMS["dict, dict mask"]
    with monkeypatch.context() as patch:
        patch.setattr(form, "space", gym.spaces.Dict(dict(sorted(form.space.items()))))
        run = rl.train(readings.OnDevice, **flags, **SHORT)
    assert set(rl.evaluate(run, episodes=4)["members"][0]["returns"]) == {1}
    assert set(rl.rollout(run.policy(), steps=4).reward) == {1}
    resumed = rl.train(run_dir="r", total_steps=128, devices=1).metrics
    assert set(resumed["episode_return"].ravel()) == {1}
    assert np.nanmax(resumed["approx_kl"]) < 1e-6


def test_the_mask_method_can_be_ignored():
    assert not make_env(readings.with_method, {"form": "one choice"}, mask_actions=False).is_masked


class Counting:
    """A vector env that declares no autoreset mode. Its last step pays, and perhaps all others."""

    single_observation_space, single_action_space = ONE, gym.spaces.Discrete(2)

    def __init__(self, num_envs, waits, shows_time=True, pays_all=False, lengths=(4,)):
        self.num_envs, self.waits, self.shows_time = num_envs, waits, shows_time
        self.pays_all, self.lengths = pays_all, lengths

    def reset(self, seed=None):
        self.random, self.time = np.random.default_rng(seed), np.zeros(self.num_envs, int)
        self.length = self.random.choice(self.lengths, self.num_envs)
        return self.show(), {}

    def show(self):
        return np.float32(self.time[:, None] * self.shows_time)

    def step(self, action):
        restarts = self.time == self.length
        self.time = np.where(restarts, 0, self.time + 1)
        done = self.time == self.length
        if not self.waits:
            restarts, self.time = done, np.where(done, 0, self.time)
        self.length = np.where(restarts, self.random.choice(self.lengths, len(done)), self.length)
        reward = done | (self.pays_all & ~(restarts & self.waits))
        return self.show(), reward * 1.0, done, np.zeros_like(done), {}


CLUES = {
    "observations": dict(lengths=(3, 4, 7)),
    "lengths": dict(shows_time=False),
    "rewards": dict(shows_time=False, pays_all=True, lengths=(3, 4, 7)),
}


@pytest.mark.parametrize("clue", CLUES)
def test_an_undeclared_reset_in_a_step_of_its_own_is_recognised(clue):
    assert make_env(Counting, CLUES[clue] | {"waits": True}).is_hosted


@pytest.mark.parametrize(
    "kwargs",
    [
        *(clue | {"waits": False} for clue in CLUES.values()),
        dict(waits=False, lengths=(1,)),
        dict(waits=False, shows_time=False, lengths=(3, 4, 7)),
        dict(waits=True, lengths=(10**6,)),
    ],
)
def test_any_other_undeclared_reset_is_refused(kwargs):
    with pytest.raises(rl.UsageError, match="AutoresetMode.NEXT_STEP"):
        make_env(Counting, kwargs)


def cartpole(*wrappers):
    env = gym.make("CartPole-v1")
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def cartpoles(*wrappers):
    return gym.vector.SyncVectorEnv([lambda: cartpole(*wrappers)] * 2)


@pytest.mark.parametrize(
    ("env", "flag"),
    [
        (lambda: cartpole(gym.wrappers.NormalizeObservation, gym.Wrapper), "--normalize_obs"),
        (lambda: cartpole(gym.wrappers.NormalizeReward), "--normalize_reward"),
        (lambda: cartpoles(gym.wrappers.NormalizeObservation), "--normalize_obs"),
        (lambda: gym.wrappers.vector.NormalizeReward(cartpoles()), "--normalize_reward"),
        (cartpole(gym.wrappers.NormalizeObservation, gym.Wrapper), "--normalize_obs"),
    ],
)
def test_a_wrapper_whose_statistics_would_be_lost_is_refused(env, flag):
    with pytest.raises(rl.UsageError, match=f"wrapper out, and use {flag}"):
        make_env(env)


def test_a_wrapper_with_frozen_statistics_is_accepted():
    env = cartpole(gym.wrappers.NormalizeObservation)
    env.update_running_mean = False
    env = gym.Wrapper(env)
    env.obs_rms = 1.0  # A user's own.
    assert make_env(lambda: env).is_hosted


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_reward_that_is_a_vector_is_refused_before_the_compile(vectorized):
    def objectives(reward):
        return np.stack([reward, reward], -1)

    def env():
        if vectorized:
            return gym.wrappers.vector.TransformReward(cartpoles(), objectives)
        return gym.wrappers.TransformReward(cartpole(), objectives)

    with pytest.raises(rl.UsageError, match="Combine several objectives"):
        make_env(env)


class Climbs(rl.DeviceEnv):
    """Its observation counts its steps, up to `top`."""

    observation_space, action_space, time_limit = {"level": rl.Discrete(3)}, rl.Discrete(2), 6

    def __init__(self, top=2):
        self.top = top

    def reset_one(self, key):
        return 0, rl.TimeStep({"level": 0})

    def step_one(self, time, action, key):
        return time + 1, rl.TimeStep({"level": jnp.minimum(time + 1, self.top)})


@pytest.mark.slow
def test_a_discrete_observation_outside_its_space_is_an_error_everywhere():
    outside = r"observation\['level'\].*widen its observation_space"
    with pytest.raises(rl.RunError, match=outside):
        rl.train(Climbs(3), run_dir="r", **SHORT)
    run = rl.train(Climbs(2), run_dir="r", **SHORT | dict(total_steps=128))  # Mended.
    assert run.summary["status"] == "finished"
    with pytest.raises(rl.RunError, match=outside):
        rl.evaluate(run, Climbs(3), episodes=1)
    with pytest.raises(rl.UsageError, match=outside):
        rl.rollout(run.policy(), Climbs(3), steps=8)
    with pytest.raises(rl.UsageError, match=outside):
        run.policy().act({"level": [0, -2]})
    assert len(set(run.policy().value({"level": [-1, 0, 1, 2]}))) == 4  # -1 means none.
    program = rl.Program(Climbs(3), **TINY)
    assert program.update(program.init())[1]["env_fault"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jumanji/TSP-v1", "navix/Navix-KeyCorridorS3R1-v0"])
def test_a_suites_value_for_none_is_no_mistake(name):
    assert rl.train(name, **SHORT).summary["status"] == "finished"


def test_a_python_env_that_starts_outside_its_space_is_refused_before_the_compile():
    class Shifted(readings.InPython):
        observation_space = gym.spaces.Discrete(2)

    with pytest.raises(rl.UsageError, match="holds [56], outside Discrete"):
        make_env(Shifted, {"form": "one choice"})


class LeavesOnDevice(rl.DeviceEnv):
    """The first agent leaves after one step. The last step pays it `late`."""

    num_agents, observation_space, action_space = 2, rl.Box(0, 1, (1,)), rl.Discrete(2)

    def __init__(self, late):
        self.late = late

    def reset_one(self, key):
        return 0, rl.TimeStep(jnp.zeros((2, 1)))

    def step_one(self, time, action, key):
        reward, done = (time == 2) * jnp.array([self.late, 1.0]), time >= jnp.array([0, 2])
        return time + 1, rl.TimeStep(jnp.zeros((2, 1)), reward, done)


class LeavesInPython:
    possible_agents = ["agent_0", "agent_1"]
    observation_spaces = dict.fromkeys(possible_agents, ONE)
    action_spaces = dict.fromkeys(possible_agents, gym.spaces.Discrete(2))

    def __init__(self, late):
        self.late = late

    def reset(self, seed=None):
        self.time = 0
        return dict.fromkeys(self.possible_agents, np.zeros(1)), {}

    def step(self, actions):
        self.time += 1
        rewards = {"agent_0": self.late, "agent_1": 1.0} if self.time == 3 else {}
        done = {"agent_0": True, "agent_1": self.time == 3}
        return dict.fromkeys(actions, np.zeros(1)), rewards, done, {}, {}


@pytest.mark.parametrize(
    ("env", "teams"), [(LeavesOnDevice, {"agent_0": "a", "*": "b"}), (LeavesInPython, None)]
)
def test_a_reward_to_an_agent_that_has_left_stops_the_run(env, teams):
    with pytest.raises(rl.RunError, match="after it had left"):
        rl.train(env, env_kwargs={"late": 1.0}, teams=teams, **SHORT)
    assert "after it had left" in check.check(make_env(env, {"late": 1.0}), 1, 8, 0).faults[0]
    assert not check.check(make_env(env, {"late": 0.0}), 1, 8, 0).faults


def draws_pay_both():
    from pgx.tic_tac_toe import TicTacToe

    class DrawsPayBoth(TicTacToe):
        def _step(self, state, action, key):
            state = super()._step(state, action, key)
            is_draw = state.terminated & ~state.rewards.any()
            return state.replace(rewards=state.rewards + 0.5 * is_draw)

    return DrawsPayBoth()


@pytest.mark.slow
def test_a_game_that_is_not_zero_sum_stops_the_run():
    with pytest.raises(rl.RunError, match="did not sum to zero"):
        rl.train(draws_pay_both, eval_every=0, **SHORT | dict(total_steps=1280))
    with pytest.raises(rl.RunError, match="did not sum to zero"):
        check_env.main([f"--env={__file__}:draws_pay_both"])
