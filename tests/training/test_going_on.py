"""Going on from a run, with more steps or from its weights, does not change it."""

import gc
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TINY, config_of, hashes, probe

import jaxrl_e2e as rl
from jaxrl_e2e.config import resolve
from jaxrl_e2e.config.stored import StoredRun
from jaxrl_e2e.storage import checkpoints
from jaxrl_e2e.training import extension

SHORT = dict(total_steps=64, devices=1, **TINY)
REPLAY = dict(warmup_steps=32, replay_size=96, minibatch_size=8, gradient_steps=0.125)
FROZEN = dict(learning_rate=0.0, total_steps=32, num_envs=4, rollout_length=8, devices=1)


class Pick(rl.DeviceEnv):
    """Only action 3 pays."""

    observation_space, action_space = rl.Box(-1, 1, (1,)), rl.Discrete(4)

    def reset_one(self, key):
        return 0, rl.TimeStep(jnp.zeros(1))

    def step_one(self, state, action, key):
        return state, rl.TimeStep(jnp.zeros(1), action == 3, True)


UNUSUAL = {
    "ppo": dict(activation="elu", layer_norm=True, obs_clip=2.0, frame_stack=2, action_repeat=2),
    "dqn": dict(agent="dqn", num_atoms=5, value_max=3.0, dueling=False, **REPLAY),
    "sac": dict(agent="sac", critic_sizes="4", initial_temperature=0.01, **REPLAY),
}


@pytest.mark.parametrize(
    "source", ["folder", *(pytest.param(x, marks=pytest.mark.slow) for x in ("file", "policy"))]
)
def test_each_source_passes_on_what_its_weights_compute(source, capsys):
    agent = dict(folder="ppo", file="dqn", policy="sac")[source]
    run = rl.train("CartPole-v1", **UNUSUAL[agent], **SHORT)
    given = {"folder": run, "file": run.policy().export("p.npz"), "policy": run.policy()}[source]
    program = rl.Program("CartPole-v1", init_from=given)
    far = np.float32([[1, -2, 3, 9], [0, 0, 0.1, 0]])
    np.testing.assert_allclose(
        program.policy(program.init()).value(far), run.policy().value(far), 1e-5
    )
    assert program._config.flags.get("initial_temperature") == run.config.get("initial_temperature")
    assert "Warning" not in capsys.readouterr().err


def test_start_up_names_what_is_inherited_and_sources_that_disagree_are_refused(capsys):
    relu = rl.train("CartPole-v1", activation="relu", **SHORT)
    tanh = rl.train("CartPole-v1", init_from=relu, activation="tanh", **FROZEN)
    printed = capsys.readouterr()
    assert "Inherited  " in printed.out
    assert "--hidden_sizes=8" in printed.out.partition("Inherited")[2]
    assert "--activation relu, but this run has tanh" in printed.err
    with pytest.raises(rl.UsageError, match="--activation=relu, and .* with tanh"):
        rl.train("CartPole-v1", init_from=[relu, tanh], **FROZEN)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["dqn", "pqn", "sac"])
def test_trained_weights_act_from_the_first_step(agent):
    program = rl.Program(Pick(), agent, hidden_sizes="8", preset="none")
    policy = program.policy(program.init())
    policy.params = jax.tree.map_with_path(
        lambda path, x: x.at[3].set(50.0) if "'q'" in str(path) or "'policy'" in str(path) else x,
        policy.params,
    )
    run = rl.train(Pick(), init_from=policy, **FROZEN | dict(num_envs=64, total_steps=512))
    assert run.config["agent"] == agent
    assert run.metrics["episode_return"][0, 0] > 0.9


def timeline_after(done, **flags):
    """For a run of 100 updates that is raised to 500: the progress and the decay at each."""
    config = config_of(dict(env="CartPole-v1", total_steps=16_000, **TINY) | flags)
    object.__setattr__(config, "stored", StoredRun.of(config.as_json | {"total_steps": 3200}))
    return extension.extended(config, done).timeline.as_arrays().at(np.arange(501, dtype="f4"))


def test_schedules_under_way_go_on_from_where_they_are_to_the_new_end():
    for position in timeline_after(40):
        np.testing.assert_allclose(position[[40, 270, 500]], [0.4, 0.7, 1], rtol=1e-6)


@pytest.mark.parametrize(
    "flags",
    [
        dict(lr_schedule="linear"),
        dict(lr_schedule="cosine"),
        dict(learning_rate="linear(1e-3,0)"),
        dict(schedule_steps=3200),
    ],
)
def test_a_spent_rate_warms_up_over_a_fifth_of_the_rest_and_other_schedules_stay(flags):
    progress, decay = timeline_after(100, **flags)
    assert set(progress[100:]) == {1}
    assert decay[100] == pytest.approx(0.99)
    assert abs(np.diff(decay[100:])).max() < 0.011
    np.testing.assert_allclose(decay[179:], np.arange(179, 501) / 500, rtol=1e-5)


def test_a_rate_that_ends_well_above_zero_stays_there():
    assert set(timeline_after(100, learning_rate="linear(1e-3,5e-4)")[1][100:]) == {1}


def test_a_schedule_that_was_planned_for_the_new_end_is_untouched():
    np.testing.assert_allclose(
        timeline_after(100, schedule_steps=16_000)[1], np.arange(501) / 500, 1e-6
    )


@pytest.mark.slow
def test_an_extended_run_keeps_its_curriculum_says_so_and_resumes_exactly(capsys):
    flags = dict(agent="pqn", env_params={"gravity": "linear(1,10)"}, log_every=32, devices=1)
    rl.train("CartPole-v1", total_steps=320, run_dir="whole", **flags, **TINY)
    shutil.copytree("whole", "broken")
    metrics = rl.train(run_dir="whole", total_steps=1600, devices=1).metrics
    assert "had decayed to 0% of its first value, so it warms up again" in capsys.readouterr().out
    assert set(metrics["env.gravity"][0, 10:]) == {10}
    assert set(metrics["epsilon"][0, 9:]) == {metrics["epsilon"][0, 9]}
    np.testing.assert_allclose(metrics["learning_rate"][0, 9:11], [1e-4, 0.8e-3 / 8], rtol=1e-4)
    rl.train(run_dir="broken", total_steps=1600, devices=1, callback=lambda rows: True)
    rl.train(run_dir="broken", devices=1)
    assert hashes("broken") == hashes("whole")


def test_a_resume_does_not_hold_the_state_twice(monkeypatch):
    flags = dict(agent="dqn", **SHORT, **REPLAY | dict(replay_size=400_000))
    rl.train(probe("Drift"), run_dir="r", **flags)
    read, held = checkpoints.Checkpoint.read, []

    def live_bytes():
        gc.collect()
        shards = (shard.data for x in jax.live_arrays() for shard in x.addressable_shards)
        return sum({x.unsafe_buffer_pointer(): x.nbytes for x in shards if x.size > 1000}.values())

    before = live_bytes()

    def noting(self, targets):
        arrays = read(self, targets)
        size = sum(x.nbytes for x in arrays.values())
        held.append((size, live_bytes() - before))
        return arrays

    monkeypatch.setattr(checkpoints.Checkpoint, "read", noting)
    rl.train(run_dir="r", total_steps=96, devices=1)
    size, live = max(held)
    assert size > 5e6
    assert live < 1.1 * size


@pytest.mark.parametrize(("given", "start"), [({}, 0.25), ({"epsilon_start": 1.0}, 1.0)])
def test_trained_weights_explore_little_unless_asked_and_a_resume_keeps_that(given, start):
    flags = dict(env="CartPole-v1", agent="pqn", init_from="earlier", epsilon_end=0.25)
    stored = config_of(flags | given).as_stored
    assert stored.flags["epsilon_start"] == start
    resumed = resolve.resolve(resolve.read(resolve.Request({}), stored), stored)
    assert resumed.agent.epsilon_start == start
