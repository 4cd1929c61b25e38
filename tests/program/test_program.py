"""What must not depend on devices, groups, chunks or budgets."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import TINY, Compiled, config_of, override_perf, probe, trace_chunk

import jaxrl_e2e as rl
from jaxrl_e2e.agents.ppo import Batch
from jaxrl_e2e.backend import mesh
from jaxrl_e2e.core.types import Shard
from jaxrl_e2e.training import build

DRIFT = dict(env=probe("Drift"), **TINY)
# With plain SGD and no clipping, the change in the weights is the sum of the raw gradients.
RAW = dict(optimizer="sgd", learning_rate=0.1, max_grad_norm=0, lr_schedule="constant")


@functools.cache
def group():
    return Compiled(**DRIFT, num_seeds=4, learning_rate="1e-3,1e-2", mesh="2x2")


@pytest.mark.parametrize(
    ("flags", "meshes"),
    [
        (dict(agent="ppo", num_minibatches=3), ["1x2", "1x4"]),
        (dict(agent="impala", num_minibatches=3), ["1x4"]),
        (
            dict(
                agent="sac",
                preset="sac_classic",
                minibatch_size=6,
                warmup_steps=0,
                gradient_steps=0.125,
            ),
            ["1x4"],
        ),
    ],
    ids=lambda value: value["agent"] if isinstance(value, dict) else "",
)
@pytest.mark.slow
def test_raw_gradients_are_the_same_on_any_number_of_devices(flags, meshes):
    def change(shape):
        run = Compiled(**DRIFT, **RAW, **flags, mesh=shape)
        return run.weights() - run.advance(2).weights(), run.metrics()

    gradient, metrics = change("1x1")
    assert np.abs(gradient).max() > 0.01
    for shape in meshes:
        other, other_metrics = change(shape)
        np.testing.assert_allclose(other, gradient, atol=2e-6)
        assert other_metrics == pytest.approx(metrics, rel=1e-3, abs=1e-5)


def test_a_seed_trains_the_same_alone_and_in_a_group():
    alone = Compiled(**DRIFT, seed=1, learning_rate=1e-2).advance(4)
    together = group().restart().advance(4)
    assert together.config.members()[5]["seed"] == 1
    np.testing.assert_allclose(together.weights(5), alone.weights(), atol=2e-5)
    for other in (1, 4):  # The same seed at another rate, and another seed at the same rate.
        assert np.abs(together.weights(other) - alone.weights()).max() > 0.01


def test_chunk_length_changes_nothing():
    whole = jax.tree.map(np.array, group().restart().advance(7).state)
    pieces = group().restart().advance(1).advance(4).advance(2).state
    jax.tree.map(np.testing.assert_array_equal, whole, jax.device_get(pieces))


def test_no_callback_and_no_collective_across_members():
    text = group().program.compile()["chunk"].as_text()
    assert not re.search(r'custom_call_target="[^"]*callback', text)
    assert not re.search(r" (all-gather|all-to-all|collective-permute)\(", text)
    groups = set(re.findall(r" all-reduce\(.*?replica_groups=(.+?), [a-z]", text))
    assert groups in ({"{{0,1},{2,3}}"}, {"mesh['member'=2,'data'=2] {'data'}"})  # By JAX version.


def lowered(platform="cpu", **flags):
    config = config_of(DRIFT | flags)
    traced = trace_chunk(config)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_budget_and_hyperparameters_are_data():
    """The very same program, and so the same memory."""
    short = lowered(total_steps=100, gamma=0.9, num_epochs=4)
    assert short == lowered(total_steps="50B", gamma=0.5, num_epochs=4)


def test_all_reduces_do_not_grow_with_depth_and_it_lowers_for_cuda():
    shallow, deep = (lowered("cuda", mesh="1x4", hidden_sizes=sizes) for sizes in ("8", "8,8,8,8"))
    assert shallow.count("stablehlo.all_reduce") == deep.count("stablehlo.all_reduce") > 0


def test_all_reduces_do_not_grow_with_depth_under_an_optimiser_on_the_tree():
    flags = dict(mesh="1x4", optimizer=optax.lion)
    shallow, deep = (lowered("cuda", hidden_sizes=sizes, **flags) for sizes in ("8", "8,8"))
    assert shallow.count("stablehlo.all_reduce") == deep.count("stablehlo.all_reduce")


@pytest.mark.parametrize("agent", ["ppo", "impala", "sac", "pqn"])
def test_every_agent_lowers_for_tpu_with_bfloat16_convolutions(agent, monkeypatch):
    update = build.update
    monkeypatch.setattr(build, "update", lambda config, _: update(config, "tpu"))
    flags = dict(env="Breakout-MinAtar", network="cnn", precision="bfloat16", mesh="1x4")
    text = lowered("tpu", agent=agent, **flags)
    assert set(re.findall(r"stablehlo\.convolution.*x(\w+)>$", text, re.M)) == {"bf16"}
    assert "stablehlo.all_reduce" in text
    assert "stablehlo.all_gather" not in text


def test_a_run_traces_its_update_once(monkeypatch):
    traces, original = [], build.Update.__call__
    monkeypatch.setattr(build.Update, "__call__", lambda *a: traces.append(1) or original(*a))
    run = rl.train("CartPole-v1", total_steps=320, **TINY)
    assert len(traces) == 1
    assert run.metrics["step"].tolist() == [list(range(32, 321, 32))]
    np.testing.assert_allclose(
        run.metrics["learning_rate"][0], 1e-3 * np.arange(10, 0, -1) / 10, 1e-5
    )


@pytest.mark.parametrize("count", [1, 3, 4])
def test_every_sample_is_used_once_per_epoch(count):
    agent, valid = rl.PPO(num_epochs=2, num_minibatches=count), jnp.ones((7, 5), bool)
    shard = Shard(jax.random.split(jax.random.key(0), 5), jax.random.key(1), 0, 5, None, None, None)
    epochs = np.reshape(agent.make_minibatches(Batch(*[None] * 5, valid), shard).indices, (2, -1))
    for epoch in epochs:
        assert sorted(epoch[epoch >= 0]) == list(range(35))
    assert (epochs[0] != epochs[1]).any()


@pytest.mark.parametrize(("length", "count"), [(None, 4), (None, 3), (None, 8), (1, 4), (2, 4)])
def test_slots_change_minibatches_in_the_same_way_on_any_mesh(length, count):
    """Without a length, whole sequences. Slot i is agent i % 4."""
    agent = rl.PPO(num_epochs=6, num_minibatches=count).replace(has_memory=not length)
    keys = jax.random.split(jax.random.key(0), 24)

    def slots_by_minibatch(devices):
        found, size = [[] for _ in range(6 * count)], 24 // devices
        for first in range(0, 24, size):
            shard = Shard(keys[first:][:size], jax.random.key(1), first, 24, None, None, None)
            columns = agent.make_minibatches(
                Batch(*[None] * 5, np.ones((length or 5, size))), shard
            ).indices
            for slots, row in zip(found, columns.tolist(), strict=True):
                slots += [first + column % size for column in row if column >= 0]
        return [sorted(slots) for slots in found]

    whole = slots_by_minibatch(1)
    assert whole == slots_by_minibatch(4) == slots_by_minibatch(12)
    assert sorted(sum(whole[:count], [])) == sorted(list(range(24)) * (length or 1))
    assert len({tuple(slots) for slots in whole}) > 3 * count
    assert np.mean([len({slot % 4 for slot in slots}) for slots in whole]) > 2


@pytest.mark.parametrize("envs", [16, 17])
def test_at_lag_1_values_are_those_of_the_critic_that_acted(envs):
    class Stale(rl.PPO):
        def prepare(self, model, params, trajectory, shard):
            values = self.behaviour_policy(model, params, trajectory)[1][:-1]
            gap = jnp.abs(values - model(params, trajectory.inputs).value).max()
            return super().prepare(model, params, trajectory, shard)[0], {"gap": gap}

    flags = DRIFT | dict(agent=Stale, num_envs=envs, learning_rate=0.1, normalize_obs=False)
    assert Compiled(**flags, policy_lag=1).advance(3).metrics()["gap"] > 0.05


def test_slices_of_a_minibatch_add_up(monkeypatch):
    whole = Compiled(**DRIFT, **RAW).advance(2)
    override_perf(monkeypatch, slice_samples=3)
    np.testing.assert_allclose(
        Compiled(**DRIFT, **RAW).advance(2).weights(), whole.weights(), atol=2e-6
    )


@pytest.mark.parametrize(
    ("members", "envs", "useful", "expected"),
    [(8, 4, 1, "4x1"), (3, 4, 1, "3x1"), (1, 4, 1, "1x1"), (1, 6, 9, "1x3"), (2, 8, 9, "2x2")],
)
def test_default_mesh(members, envs, useful, expected):
    assert mesh.name_of(mesh.build(jax.devices(), members, envs, None, useful)) == expected


@pytest.mark.slow
def test_a_program_in_ones_own_vmap_and_scan_learns_as_train_does():
    flags = dict(total_steps=128, **TINY)
    program = rl.Program(probe("Drift"), rl.PPO(learning_rate=1e-2), **flags)

    def train(seed):
        return jax.lax.scan(lambda s, _: program.update(s), program.init(seed), length=4)[1]

    metrics = jax.jit(jax.vmap(train))(jnp.arange(2))
    run = rl.train(probe("Drift"), rl.PPO(learning_rate=1e-2), num_seeds=2, **flags)
    for name in ("loss", "episode_return", "episodes"):
        np.testing.assert_allclose(metrics[name], run.metrics[name], rtol=1e-3, atol=1e-5)
