"""Envs that would show the learner something else than they did, or hang."""

import signal
import time
from pathlib import Path

import envpool
import gymnasium
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from jumanji import wrappers
from probes import Drift, Scenes
from simulators import OneThread, Steady
from support import TINY, Compiled, finish, launch, make_env, probe, simulator, wait_for

import jaxrl_e2e as rl
from jaxrl_e2e.envs import check
from jaxrl_e2e.envs.host.handle import PoolRequest
from jaxrl_e2e.envs.suites import envpool as envpool_suite
from jaxrl_e2e.experiments import check_env

HOSTED = dict(total_steps=64, env_workers=0, **TINY)


def checked(env, kwargs=None, steps=96):
    env = make_env(env, kwargs)
    found = check.check(env, envs=2, steps=steps, seed=0)
    env.close()
    return found


# ---- Endings

ALIVE = np.array([[1, 1], [1, 1], [1, 0], [1, 0], [1, 1], [1, 1], [0, 0]], bool)  # [time, agent]


class Respawning(rl.DeviceEnv):
    num_agents, observation_space, action_space = 2, rl.Box(0, 9, (1,)), rl.Discrete(2)

    def reset_one(self, key):
        return 0, rl.TimeStep(jnp.zeros((2, 1)))

    def step_one(self, time, action, key):
        return time + 1, rl.TimeStep(jnp.full((2, 1), time + 1), 1, ~jnp.array(ALIVE)[time + 1])


class RespawningInPython:
    """With `lingers`, an agent that has left is still observed."""

    possible_agents = [0, 1]

    def __init__(self, lingers):
        self.lingers = lingers
        self.observation_space, self.action_space = Box(0, 9, (1,)), Discrete(2)

    def reset(self, seed=None):
        self.time, self.agents = 0, [0, 1]
        return dict.fromkeys(self.agents, np.zeros(1)), {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        self.agents = np.flatnonzero(ALIVE[self.time]).tolist()
        shown = [0, 1] if self.lingers else {*actions, *self.agents}
        ended = {agent: agent not in self.agents for agent in actions}
        return dict.fromkeys(shown, [self.time]), dict.fromkeys(actions, 1), ended, {}, {}


@pytest.mark.slow
@pytest.mark.parametrize("lingers", [None, False, True])
def test_an_agent_that_respawns_acts_again_with_a_fresh_memory(lingers):
    env = Respawning if lingers is None else lambda: RespawningInPython(lingers)
    flags = dict(rollout_length=7, policy_lag=1, memory="gru", memory_size=2, env_workers=0)
    with Compiled(env=env, **TINY | flags) as run:
        seen, metrics = run.rollouts(1), run.metrics()
    np.testing.assert_array_equal(seen.valid[:, :2], ALIVE)
    assert np.flatnonzero(seen.inputs.first[:, 1]).tolist() == [0, 4]
    assert (metrics["episode_return"], metrics["episode_length"]) == ((6 + 4) / 2, 6)


def test_jumanjis_reset_wrapper_is_taken_off_or_refused():
    snake = jumanji.make("Snake-v1")
    assert make_env(wrappers.VmapWrapper(wrappers.AutoResetWrapper(snake))).inner.env is snake
    with pytest.raises(rl.UsageError, match="AutoResetWrapper .* Leave it out"):
        make_env(wrappers.Wrapper(wrappers.AutoResetWrapper(snake)))


def test_envpools_names_that_reset_themselves_are_refused(monkeypatch):
    specs, name = envpool.registration.registry.specs, "Craftax-Symbolic-AutoReset-v1"
    monkeypatch.setitem(specs, name, specs["CartPole-v1"])  # Not every version has Craftax.
    with pytest.raises(rl.UsageError, match="Use --env=envpool/Craftax-Symbolic-v1"):
        make_env(f"envpool/{name}")


def test_a_halt_in_one_member_leaves_every_member_and_the_pending_rollout_as_they_were():
    flags = dict(env_kwargs={"fault": "raise", "at": 13}, env_workers=0, num_seeds=2, mesh="2x1")
    with Compiled(env=simulator("Walk"), policy_lag=1, **flags, **TINY) as run:
        before = jax.tree.map(np.array, run.advance(1).state)
        pool = run.config.env.host._pools[0].pool
        send = pool.send  # Member 1 ends its rollout before member 0 fails.
        pool.send = lambda: time.sleep(0.05) or send()
        for simulated in pool._envs._simulators.values():
            simulated.env.at = simulated.env.steps + 5
        with pytest.raises(AssertionError, match="the simulator broke"):
            run.advance(1)
        after = jax.device_get(run.state)
    kept = ((x.members, x.learners, x.teams[""].pending) for x in (before, after))
    jax.tree.map(np.testing.assert_array_equal, *kept)


# ---- Spaces


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "high"), [("f4", 255), ("f8", 255), ("i4", 255), ("u2", 65535)])
def test_an_image_is_scaled_in_any_dtype(dtype, high):
    def value(dtype, high):
        kwargs = dict(space=Box(0, high, (6, 6, 1), np.dtype(dtype)), value=high // 5)
        policy = rl.train(lambda: Steady(**kwargs), learning_rate=0, **HOSTED).policy()
        return policy.value(np.full((6, 6, 1), high // 5))

    assert value(dtype, high) == pytest.approx(value("u1", 255), rel=1e-4)


@pytest.mark.parametrize("shape", [(4, 40, 48, 3), (4, 3, 40, 48), (40, 48, 3, 4)])
def test_stacked_colour_frames_are_channels_of_one_image(shape):
    program = rl.Program(lambda: Steady(space=Box(0, 255, shape, np.uint8)), env_workers=0, **TINY)
    torso = program._update.shapes.scored.params["torso"]
    assert (torso["Conv_0"]["kernel"].shape, torso["Dense_0"]["kernel"].shape[0]) == (
        (8, 8, 12, 32),
        1 * 2 * 64,
    )


@pytest.mark.slow
def test_navixs_codes_are_one_hot_and_its_pictures_are_not():
    name = "navix/Navix-DoorKey-5x5-v0"
    codes = {"observation_fn": "symbolic_first_person", "max_steps": 20}
    assert isinstance(make_env(name, codes).observation_space, rl.Discrete)
    assert checked(name, codes).faults == []
    assert make_env(name, {"observation_fn": "rgb"}).observation_space.high.max() == 255


@pytest.mark.parametrize(
    ("name", "actions", "masked"),
    [
        ("D1Basic-v1", "Discrete(6)", False),
        ("Cleaner-v0", "Discrete([4, 4, 4])", True),
        ("Tetris-v0", "Discrete(40)", True),
        ("RubiksCube-v0", "Discrete([6, 1, 3])", False),
    ],
)
def test_envpools_choices_are_discrete(name, actions, masked):
    env = make_env(f"envpool/{name}")
    assert (str(env.action_space), env.is_masked) == (actions, masked)


def test_envpool_warns_of_nothing_in_its_own_spaces(recwarn):
    checked("envpool/Pendulum-v1")
    assert not [warning for warning in recwarn if "precision" in str(warning.message)]


def test_a_joint_action_reaches_envpool_as_its_parts(monkeypatch):
    env, sent = make_env("envpool/Tetris-v0").inner, []
    pool = env.host._open_pool(PoolRequest([0], [0], 1, 60, None))
    monkeypatch.setattr(pool, "_envs", type("Envs", (), {"send": staticmethod(sent.append)}))
    pool.buffers.action[:] = 27
    pool.send()
    assert sent[0].tolist() == [[2, 7]]
    assert envpool_suite.suite("Tetris-v0") == "jumanji"


class Straying(Scenes):
    observation_space = {"scene": rl.Discrete(4)}

    def recv(self, state):
        state, timestep = super().recv(state)
        return state, timestep._replace(observation={"scene": timestep.observation})


def test_check_env_names_a_discrete_observation_out_of_range():
    assert "outside Discrete(4)" in checked(Straying).faults[0]


@pytest.mark.parametrize(
    "flags",
    [
        dict(env="Acrobot-v1", memory="lstm", memory_size=2, eval_every=64, eval_max_steps=4),
        dict(env=probe("Kitchen"), agent="impala", agent_index=True, mesh="1x2"),
        dict(env="Pendulum-v1", agent="sac", warmup_steps=0, minibatch_size=4, replay_size=64),
        dict(env=probe("Drift"), agent="sac", warmup_steps=0, minibatch_size=4, replay_size=64),
        dict(env=simulator("Walk"), agent="pqn", policy_lag=1),
    ],
    ids=lambda flags: flags.get("agent", "ppo"),
)
@pytest.mark.slow
def test_64_bit_jax_trains_and_resumes_in_float32(flags, capsys):
    with jax.enable_x64():
        rl.train(**flags, **HOSTED, run_dir="r", callback=lambda rows: True)
        policy = rl.train(run_dir="r", env_workers=0).policy()
    assert {x.dtype.name for x in jax.tree.leaves(policy._params)} == {"float32"}
    assert "no longer fit" not in capsys.readouterr().err


# ---- Envs that are tied to a thread, hang or exit


@pytest.mark.parametrize("live", [False, True])
def test_an_env_in_this_process_runs_on_the_callers_thread(live):
    flags = dict(num_envs=1) if live else dict(mesh="1x2", policy_lag=1, eval_every=32)
    run = rl.train(OneThread() if live else OneThread, **HOSTED | flags)
    assert run.summary["status"] == "finished"
    program = rl.Program(OneThread, env_workers=0, **TINY)
    assert program.update(program.init(0))[1]["reward_per_step"] == 1


@pytest.mark.parametrize(("index", "workers"), [(0, 1), (2, 1), (2, 0)])
def test_a_first_reset_that_hangs_obeys_the_timeout(index, workers):
    flags = dict(env_kwargs={"place": "reset", "index": index}, env_workers=workers)
    with pytest.raises(rl.RunError, match="reset took longer than --env_timeout=0.5 "):
        rl.train(simulator("Stubborn"), env_timeout=0.5, **TINY, **flags)


@pytest.mark.parametrize(
    ("place", "index", "workers"), [("constructor", 0, 1), ("reset", 2, 1), ("reset", 2, 0)]
)
@pytest.mark.slow
def test_an_env_that_hangs_as_it_starts_obeys_sigterm(place, index, workers):
    flags = dict(env_kwargs={"place": place, "index": index}, env_workers=workers)
    process = launch(env=simulator("Stubborn"), **TINY, **flags)
    wait_for(Path("hanging").exists, process)
    process.send_signal(signal.SIGTERM)
    status, output = finish(process, 30)
    assert status == 75, output
    assert "Stopped by SIGTERM" in output, output


@pytest.mark.parametrize(("place", "index"), [("constructor", 0), ("reset", 0), ("constructor", 2)])
def test_an_env_that_exits_is_an_error(place, index):
    kwargs = {"place": place, "index": index, "exits": True}
    with pytest.raises((rl.UsageError, rl.RunError), match=r"sys.exit\(0\)"):
        rl.train(simulator("Stubborn"), env_kwargs=kwargs, **HOSTED)


def test_a_file_that_exits_is_an_error():
    Path("mine.py").write_text("import sys; sys.exit(0)")
    with pytest.raises(rl.UsageError, match=r"sys.exit\(0\).*mine.py, line 1"):
        check_env.main(["--env=mine.py:Env"])


# ---- What check_env sees


class Overdue(Drift):
    time_limit, _applies_time_limit = 3, False


class HidesItsLastStep(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, ended, cut, info = self.env.step(action)
        return self.env.reset()[0] if cut else observation, reward, ended, cut, info


class Stale(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("MountainCar-v0", max_episode_steps=12))

    def reset(self, **options):
        self.seen, info = self.env.reset(**options)
        return self.seen, info

    def step(self, action):
        return self.seen, *self.env.step(action)[1:]


def acting_in(space):
    return type("Acting", (Steady,), {"action_space": space})


@pytest.mark.parametrize(
    ("env", "kind", "words"),
    [
        (Stale, "warnings", "never changed within an episode"),
        (Overdue, "faults", "past the time limit of 3"),
        (
            lambda: HidesItsLastStep(gymnasium.make("MountainCar-v0", max_episode_steps=9)),
            "warnings",
            "seems to reset itself",
        ),
        (
            lambda: Steady(space=Box(-np.inf, np.inf, (8, 8, 3)), value=200),
            "warnings",
            "not scaled",
        ),
        (acting_in(Box(1e-38, np.inf, (2,))), "warnings", "no action is ever 0"),
        (acting_in(Box(0, 3, (2,), int)), "warnings", "rounded from a Gaussian"),
    ],
)
def test_check_env_sees_it(env, kind, words):
    assert words in " ".join(getattr(checked(env), kind))


@pytest.mark.parametrize("name", ["envpool/CheetahRun-v1", "gymnasium/MountainCar-v0"])
def test_check_env_accuses_no_sound_env(name):
    found = checked(name, {"max_episode_steps": 9})
    assert (found.faults, found.warnings) == ([], [])
