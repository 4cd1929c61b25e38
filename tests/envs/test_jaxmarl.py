"""JaxMARL's wrappers and endings, against its raw envs and against values on paper."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import make_env

import jaxrl_e2e as rl
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.envs.suites import jaxmarl as adapter

jaxmarl = adapter._package()

from jaxmarl.environments import multi_agent_env, spaces  # noqa: E402
from jaxmarl.wrappers import baselines  # noqa: E402

KEY = jax.random.key(0)


class Walk(multi_agent_env.MultiAgentEnv):
    """Each step pays 1. Action 1 ends the episode, and is legal only after the first step."""

    def __init__(self):
        super().__init__(2)
        self.max_steps, self.action_spaces = 3, dict.fromkeys(self.agents, spaces.Discrete(2))

    def get_obs(self, state):
        return dict.fromkeys(self.agents, jnp.float32(state["steps"])[None])

    def get_avail_actions(self, state):
        return dict.fromkeys(self.agents, jnp.array([True, state["steps"] > 0]))

    def is_late(self, steps):
        return steps >= self.max_steps

    def reset(self, key):
        return self.get_obs({"steps": 0}), {"steps": jnp.int32(0)}

    def step_env(self, key, state, actions):
        state = {"steps": state["steps"] + 1}
        is_over = self.is_late(state["steps"]) | (actions["agent_0"] == 1)
        return self.get_obs(state), state, dict.fromkeys(self.agents, 1.0), {"__all__": is_over}, {}


def with_bonus(seen, state, rewards, dones, info):
    return seen, state, {agent: x + 100 for agent, x in rewards.items()}, dones, info


class Bonus(baselines.JaxMARLWrapper):
    def step(self, key, state, actions):
        return with_bonus(*self._env.step(key, state, actions))


class InnerBonus(baselines.JaxMARLWrapper):
    def step_env(self, key, state, actions):
        return with_bonus(*self._env.step_env(key, state, actions))


class WalkWithBonus(Walk):
    def step(self, key, state, actions):
        return with_bonus(*super().step(key, state, actions))


def play(env, actions):
    """The first agent's timesteps, when all agents take these actions."""

    def step(state, action):
        shape = (env.num_agents, *env.action_space.shape)
        return env.step(state, jnp.full(shape, action), KEY[None])

    run = jax.jit(lambda: jax.lax.scan(step, env.reset(KEY[None])[0], jnp.array(actions))[1])
    return jax.tree.map(lambda x: np.asarray(x[:, 0]), run())


@pytest.mark.parametrize(
    "build",
    [
        lambda: Bonus(Walk()),
        lambda: baselines.LogWrapper(Bonus(Walk())),
        lambda: Bonus(baselines.LogWrapper(Walk())),
        lambda: InnerBonus(baselines.LogWrapper(Walk())),
        lambda: WalkWithBonus(),
    ],
)
def test_a_wrapper_takes_effect_and_keeps_the_masks_and_the_last_observation(build):
    steps = play(make_env(build), [0] * 4)
    assert steps.reward.tolist() == [101, 101, 101, 0]
    assert steps.observation[:, 0].tolist() == [1, 2, 3, 0]
    assert steps.truncated.tolist() == [0, 0, 1, 0]
    assert steps.action_mask[:, 1].tolist() == [1, 1, 1, 0]


def test_the_log_wrappers_info_can_be_logged():
    key = "returned_episode_returns"
    env = make_env(lambda: baselines.LogWrapper(Bonus(Walk())), logged_info=(key,))
    assert play(env, [0] * 3).info[key][-1] == 303


def test_a_step_with_its_own_reset_is_refused():
    class Restarting(baselines.JaxMARLWrapper):
        def step(self, key, state, actions):
            return *self._env.reset(key), *self._env.step(key, state, actions)[2:]

    with pytest.raises(rl.UsageError, match="calls `reset` in its own `step`"):
        make_env(lambda: Restarting(Walk()))


def test_a_real_ending_on_the_last_step_is_a_termination():
    steps = play(make_env(Walk), [0, 0, 1])
    assert steps.terminated.tolist() == [0, 0, 1]
    assert not steps.truncated.any()


def test_a_limit_that_cannot_be_moved_is_still_a_truncation():
    class Fixed(Walk):
        def is_late(self, steps):
            return steps >= 3

        def get_obs(self, state):
            return super().get_obs({"steps": state["steps"] / self.max_steps})

    assert play(make_env(Fixed), [0] * 3).truncated.tolist() == [0, 0, 1]


def test_telling_at_the_last_moment_ends_the_switch_riddle():
    env = make_env("jaxmarl/switch_riddle", {"num_agents": 3})
    tell, wait = (env.inner.env.game_actions[name] for name in ("TELL", "NOTHING"))
    steps = play(env, [wait] * 5 + [tell] + [wait] * 7)  # Its limit is 4 * 3 - 6 steps.
    assert np.flatnonzero(steps.terminated).tolist() == [5]
    assert np.flatnonzero(steps.truncated).tolist() == [12]


@pytest.mark.slow
def test_a_wrapped_mpe_env_pays_what_it_pays_by_itself():
    raw = baselines.MPELogWrapper(Bonus(jaxmarl.make("MPE_simple_spread_v3")))
    env = adapter.JaxMarlEnv(raw, EnvOptions())
    state, _ = env.reset_one(KEY)
    expected = raw.step(KEY, state[0], dict.fromkeys(raw.agents, 1))[2]["agent_0"]
    assert env.step_one(state, jnp.ones(3, int), KEY)[1].reward[0] == pytest.approx(float(expected))


@pytest.mark.slow
def test_a_battle_that_is_lost_at_the_limit_is_terminated_and_not_won():
    raw = jaxmarl.make("HeuristicEnemySMAX", num_allies=1, num_enemies=1, max_steps=1)
    env = adapter.JaxMarlEnv(baselines.SMAXLogWrapper(Bonus(raw)), EnvOptions())

    @jax.jit
    def step(health):
        (logged, _), _ = env.reset_one(KEY)
        battle = logged.env_state.state.replace(unit_health=health, unit_alive=health > 0, step=1)
        logged = logged.replace(env_state=logged.env_state.replace(state=battle))
        last = env.step_one((logged, 1), jnp.array([4]), KEY)[1]
        return jnp.array([last.terminated, last.truncated, last.info["won"][0]])

    assert step(jnp.array([0.0, 40.0])).tolist() == [True, False, False]
    assert step(jnp.array([40.0, 40.0])).tolist() == [False, True, False]
    assert step(jnp.array([40.0, 0.0])).tolist() == [True, False, True]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:MABrax is deprecated")
def test_mabrax_is_truncated_at_its_limit_and_shows_where_it_got_to():
    env = make_env("jaxmarl/hopper_3x1", {"episode_length": 1}).inner
    state, first = jax.jit(env.reset_one)(KEY)
    step, push = jax.jit(env.step_one), jnp.ones((3, 1))
    last = step(state, push, KEY)[1]
    assert env.time_limit == 1
    assert [last.terminated, last.truncated] == [False, True]
    before, after = (jax.tree.leaves(x.observation)[0] for x in (first, last))
    assert np.abs(after - before).max() > 0.1  # Brax's reset would show the first again.

    physics = state[0].pipeline_state  # Five metres under the floor, it has fallen at once.
    sunk = physics.replace(x_i=physics.x_i.replace(pos=physics.x_i.pos - jnp.array([0, 0, 5.0])))
    fallen = step((state[0].replace(pipeline_state=sunk), state[1]), push, KEY)[1]
    assert [fallen.terminated, fallen.truncated] == [True, False]
