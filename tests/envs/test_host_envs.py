"""Host simulators inside the program."""

import os
import signal
from pathlib import Path

import envpool
import gymnasium
import jax
import numpy as np
import psutil
import pytest
from simulators import Strict, Walk
from support import (
    TINY,
    Compiled,
    finish,
    hashes,
    launch,
    override_perf,
    rows,
    simulator,
    summary,
    wait_for,
)

import jaxrl_e2e as rl
from jaxrl_e2e.backend.cpu import CpuTuning
from jaxrl_e2e.backend.tuning import Tuning
from jaxrl_e2e.envs.host.handle import SimulatorHost
from jaxrl_e2e.envs.suites import envpool as envpool_suite
from jaxrl_e2e.program.acting.steppers import NoWork
from jaxrl_e2e.program.learning import gradient_step, overlap
from jaxrl_e2e.storage import checkpoints

WALK = dict(env=simulator("Walk"), **TINY)


def notes():
    """Each env's index, seed, process and math threads."""
    return sorted(line.split() for line in Path("notes").read_text().splitlines())


def assert_gone(pids):
    assert not [
        p for p in map(int, pids) if psutil.pid_exists(p) and psutil.Process(p).status() != "zombie"
    ]


@pytest.mark.slow
def test_trajectories_and_scores_equal_the_raw_gymnasium_env():
    flags = dict(env_kwargs={"notes": "notes"}, log_info="is_success", env_workers=2, policy_lag=1)
    with Compiled(**WALK, **flags) as run:
        seen, metrics, returns, ends = run.rollouts(4), run.metrics(), [], []
    for slot, (_, seed, _, _) in enumerate(n for n in notes() if int(n[2]) != os.getpid()):
        env, total = Walk(), 0
        observation, done = env.reset(seed=int(seed))[0], False
        for t in range(len(seen.valid)):
            np.testing.assert_allclose(seen.inputs.observation[t, slot], observation, rtol=1e-6)
            assert seen.valid[t, slot] == (not done)
            if done:
                observation, done, total = env.reset()[0], False, 0
                continue
            observation, reward, ended, cut, _ = env.step(np.int64(seen.action[t, slot] - 1))
            assert (seen.reward[t, slot], seen.terminated[t, slot]) == (np.float32(reward), ended)
            done, total = ended or cut, total + reward
            returns, ends = returns + [total] * done, ends + [ended] * done
    assert 0 < sum(ends) < len(ends) == metrics["episodes"]
    assert metrics["episode_return"] == pytest.approx(np.mean(returns))
    assert metrics["final_info/is_success"] == 1  # The env gives the key only on success.


@pytest.mark.slow
def test_atari_equals_raw_envpool_across_lives_games_and_time_limits(monkeypatch):
    seeds, opening = [], envpool_suite.EnvPoolPool.__init__
    monkeypatch.setattr(
        envpool_suite.EnvPoolPool, "__init__", lambda *a: seeds.extend(a[3].seeds) or opening(*a)
    )
    kwargs = dict(episodic_life=True, max_episode_steps=420, img_height=20, img_width=20)
    flags = dict(network="mlp", hidden_sizes="4", num_envs=4, rollout_length=150, num_epochs=1)
    with Compiled(
        env="SpaceInvaders-v5", env_kwargs=kwargs, policy_lag=1, mesh="1x1", **flags
    ) as run:
        seen, metrics = run.rollouts(4), run.metrics()
    raw = envpool.make("SpaceInvaders-v5", "gymnasium", num_envs=4, seed=seeds, **kwargs)
    observation, done, running, games, kinds = (
        raw.reset()[0],
        np.zeros(4, bool),
        np.zeros(4),
        [],
        set(),
    )
    steps, lengths = np.zeros(4), []
    for t, action in enumerate(seen.action):
        steps += ~done  # The reset after a lost life is no step.
        np.testing.assert_array_equal(seen.inputs.observation[t], observation)
        np.testing.assert_array_equal(seen.valid[t], ~done)
        observation, reward, ended, cut, info = raw.step(action)
        np.testing.assert_array_equal(seen.reward[t], np.sign(reward))
        np.testing.assert_array_equal(seen.terminated[t], ended)
        done, over, running = ended | cut, (info["terminated"] > 0) | cut, running + reward
        games, running = games + running[over].tolist(), running * ~over
        lengths, steps = lengths + steps[over].tolist(), steps * ~over
        kinds |= {(bool(e), bool(o)) for e, o in zip(ended[done], over[done], strict=True)}
    assert metrics["episode_length"] == pytest.approx(np.mean(lengths))
    assert kinds == {(True, False), (True, True), (False, True)}
    assert (metrics["episodes"], metrics["episode_return"]) == (
        len(games),
        pytest.approx(np.mean(games)),
    )


@pytest.mark.parametrize("agent", ["ppo", "impala"])
@pytest.mark.slow
@pytest.mark.long
def test_trains_on_pong_with_the_nature_cnn(agent):
    flags = dict(num_envs=2, rollout_length=4, num_minibatches=1, num_epochs=1, total_steps=24)
    run = rl.train("Pong-v5", agent, preset=f"{agent}_pong", hidden_sizes="16", **flags)
    assert np.isfinite(run.metrics["value_loss"][0, -1])
    assert run.config["env"] == "envpool/Pong-v5"
    np.testing.assert_allclose(
        run.metrics["frames_per_second"], 4 * run.metrics["steps_per_second"], atol=0.3
    )
    assert all(run.metrics[f"{part}_seconds"].sum() > 0 for part in ("env", "act", "learn"))
    assert run.policy().act(np.zeros((4, 84, 84), np.uint8)) in range(6)


@pytest.mark.slow
def test_neither_workers_nor_a_slow_env_nor_the_kind_of_callback_change_the_result(monkeypatch):
    flags = dict(num_seeds=2, total_steps=128, policy_lag=1, **TINY)
    rl.train(lambda env_index: Walk(env_index=env_index), env_workers=0, run_dir="here", **flags)
    monkeypatch.setattr(CpuTuning, "call_host", Tuning.call_host)  # As on accelerators.
    slow = dict(pause=0.004, notes=str(Path("notes").absolute()))
    rl.train(
        lambda env_index: Walk(env_index=env_index, **slow), env_workers=4, run_dir="away", **flags
    )
    assert (hashes("here"), rows("here")) == (hashes("away"), rows("away"))
    indices, seeds, pids, threads = zip(
        *(n for n in notes() if int(n[2]) != os.getpid()), strict=True
    )
    assert (indices, set(threads)) == (tuple("01234567"), {"1"})
    assert (len(set(seeds)), len(set(pids))) == (8, 4)
    assert_gone(pids)


def one_after_the_other(self, turn, carry, randomness):
    return *NoWork().beside(turn, carry, randomness)[:2], self.alone()


SHAPES = {
    "fewer steps": dict(agent="ppo", num_epochs=1, num_minibatches=3),
    "more steps": dict(agent="ppo", num_epochs=5, num_minibatches=4, num_seeds=2, mesh="1x2"),
    "sequences": dict(agent="impala", num_minibatches=1, memory="gru", memory_size=4),
    "teams": dict(
        env=simulator("Pairs"), teams={"left_*": "a", "*": "b"}, env_groups=2, mesh="1x1"
    ),
    "replay": dict(
        agent="sac", gradient_steps=0.25, minibatch_size=8, replay_size=64, warmup_steps=0
    ),
}


@pytest.fixture
def small_slices(monkeypatch):
    override_perf(monkeypatch, overlap_samples=1)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
@pytest.mark.long
def test_sliced_and_unsliced_learning_agree(shape, small_slices, monkeypatch):
    flags = WALK | dict(policy_lag=1, env_workers=0, optimizer="sgd", learning_rate=0.1)
    flags |= SHAPES[shape]
    with Compiled(**flags) as sliced:
        before, after = sliced.weights(), sliced.advance(3).weights()
    monkeypatch.setattr(overlap.AllLearning, "beside", one_after_the_other)
    with Compiled(**flags) as plain:
        np.testing.assert_allclose(after, plain.advance(3).weights(), atol=1e-5)
    assert np.abs(after - before).max() > 1e-2


@pytest.mark.parametrize(
    ("flags", "order"),
    [
        (dict(num_epochs=1, num_minibatches=3, policy_lag=1), "sLr" * 6 + "sr" * 2),
        (dict(num_envs=9, agent="impala", num_minibatches=1), "sLr" * 5 + "sr" * 3),
        (dict(num_epochs=5, num_minibatches=4, policy_lag=1), "sLLr" * 8 + "L" * 4),
        (
            SHAPES["teams"] | dict(env_groups=1, num_epochs=1, num_minibatches=4, policy_lag=1),
            "sLr" * 8,
        ),
        (dict(num_epochs=1, num_minibatches=3, policy_lag=0), "sr" * 8 + "L" * 3),
    ],
)
@pytest.mark.slow
def test_learning_happens_between_send_and_recv(flags, order, small_slices, monkeypatch):
    events, gradient = [], gradient_step.GradientStep.gradient

    def note(letter, method):
        return lambda *args: events.append(letter) or method(*args)

    def watched(self, work, params, index):
        seen = jax.experimental.io_callback(
            note("L", np.asarray), jax.ShapeDtypeStruct(index.shape, index.dtype), index
        )
        return gradient(self, work, params, seen)

    monkeypatch.setattr(gradient_step.GradientStep, "gradient", watched)
    monkeypatch.setattr(SimulatorHost, "send", note("s", SimulatorHost.send))
    monkeypatch.setattr(SimulatorHost, "recv", note("r", SimulatorHost.recv))
    with Compiled(**WALK | flags, env_workers=0) as run:
        events.clear()
        run.advance(1)
    assert "".join(events) == order


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", "(?s)in step.*ZeroDivisionError: the simulator broke"),
        ("die", "killed by SIGSEGV"),
        ("hang", "longer than --env_timeout=1 "),
        ("shape", r"Walk failed. Its observation has shape \(3,\)"),
        ("dtype", "Walk failed. Its observation has dtype <U1"),
        ("three", "step must return"),
    ],
)
@pytest.mark.slow
def test_a_fault_ends_the_run_with_a_good_checkpoint_and_no_process(fault, words, monkeypatch):
    flags = dict(
        env_kwargs={"fault": fault, "notes": "notes"}, env_timeout=1 if fault == "hang" else 60
    )
    with pytest.raises(rl.RunError, match=words):
        rl.train(**WALK, **flags, mesh="1x2", env_workers=2, run_dir="r")
    assert summary("r")["status"] == "failed"
    assert summary("r")["members"][0]["status"] == "ok"
    assert checkpoints.steps_in(Path("r")) == [summary("r")["steps"]]
    assert summary("r")["steps"] >= 64
    assert np.isfinite(rl.load_policy("r").value(np.zeros(2)))
    assert_gone({note[2] for note in notes()} - {str(os.getpid())})


@pytest.mark.slow
def test_sigterm_does_not_wait_for_a_stuck_env_and_a_resume_has_new_seeds(capsys):
    kwargs = {"fault": "hang", "notes": "notes"}
    process = launch(**WALK, env_kwargs=kwargs, env_workers=1, run_dir="r")
    wait_for(Path("hanging").exists, process)
    process.send_signal(signal.SIGTERM)
    assert finish(process, 60)[0] == 75
    assert_gone(note[2] for note in notes())
    before = hashes("r")
    rl.train(run_dir="r", max_minutes=1e-6, env_workers=0)
    assert hashes("r") == before
    assert "would start new episodes" in capsys.readouterr().out
    assert len({note[1] for note in notes()} - {"0"}) == 8


@pytest.mark.slow
def test_a_loaded_policy_obeys_the_mask():
    policy, env = rl.train(Strict, total_steps=64, env_workers=0, **TINY).policy(), Strict()
    for seed in range(10):
        observation, info = env.reset(seed=seed)
        env.step(policy.act(observation, greedy=seed % 2, action_mask=info["action_mask"]))
    with pytest.raises(rl.UsageError, match="trained with action masks"):
        policy.act(observation)
    with pytest.raises(rl.UsageError, match="no legal action"):
        policy.act(observation, action_mask=np.zeros(4))
    with pytest.raises(rl.RunError, match="no legal action"):
        rl.train(Strict, env_kwargs={"stuck": True}, env_workers=0, **TINY)


@pytest.mark.parametrize(("agent", "actions"), [("impala", "box"), ("ppo", "several")])
def test_a_loaded_policys_actions_fit_the_space(agent, actions):
    env = Strict(actions)  # A live env.
    run = rl.train(env, agent, total_steps=32, rollout_length=8, hidden_sizes="8", network="mlp")
    assert run.config["num_envs"] == 1
    for greedy in (True, False, False):
        assert env.action_space.contains(run.policy().act(env.reset()[0], greedy=greedy))


@pytest.mark.slow
def test_agents_that_have_left_get_no_actions_while_pipelined_with_memory():
    flags = dict(agent_index=True, memory="lstm", memory_size=4, env_workers=0, total_steps=160)
    run = rl.train(simulator("Team"), "impala", mesh="1x2", **flags, **TINY)
    member = run.summary["members"][0]
    assert (member["episodes"], member["episode_return"]) == (160 // 5, pytest.approx(20 / 3))
    assert run.policy().step(np.zeros((3, 1)), agent_index=np.arange(3))[0].shape == (3,)


def test_a_program_steps_a_host_env_and_raises_its_faults():
    program = rl.Program(lambda: gymnasium.make("CartPole-v1"), env_workers=0, **TINY)
    assert program.update(program.init(0))[1]["reward_per_step"] == 1
    program.close()
    program = rl.Program(Walk, env_kwargs={"fault": "raise", "at": 2}, env_workers=0, **TINY)
    with pytest.raises(Exception, match="the simulator broke"):
        jax.block_until_ready(program.update(program.init(0)))


def test_an_env_whose_info_is_none_logs_null():
    class NoInfo(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], None

    flags = dict(num_envs=2, rollout_length=8, hidden_sizes="4", total_steps=16, env_workers=0)
    run = rl.train(lambda: NoInfo(gymnasium.make("CartPole-v1")), log_info="x", **flags)
    assert np.isnan(run.metrics["info/x"]).all()
    assert run.metrics["reward_per_step"][0, 0] == 1
