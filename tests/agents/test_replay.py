"""The replay: its ring, returns of several steps, stacks of frames, and categorical targets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from replays import assert_holds, made_up_rollouts
from support import Compiled, config_of, probe, trace_chunk

import jaxrl_e2e as rl
from jaxrl_e2e.agents.parts.categorical import Atoms
from jaxrl_e2e.agents.parts.replay import Ring
from jaxrl_e2e.program.shapes import nbytes
from jaxrl_e2e.training import build


class Audited(rl.DQN):
    """Compares each sample with what `Counter` must have given."""

    def loss(self, model, params, batch):
        def stack_at(time):
            return jnp.maximum(time[..., None] + jnp.arange(1 - self.stack_depth, 1), 0)

        before, after = (
            x.observation.reshape(*batch.valid.shape, -1, 2)
            for x in (batch.inputs, batch.next_inputs)
        )
        time, length = before[..., -1, 0], before[..., -1, 1]
        steps = after[..., -1, 0] - time
        reward = sum((k < steps) * 0.5**k * (time + k + 1) for k in range(3))
        terminated = (length == 4) & (time + steps == 4)
        is_right = (batch.reward == reward) & (batch.discount == 0.5**steps * ~terminated)
        is_right &= (before[..., 0] == stack_at(time)).all(-1) & (steps >= 1)
        is_right &= (after[..., 0] == stack_at(time + steps)).all(-1)
        is_right &= (after[..., 1] == length[..., None]).all(-1)
        checks = dict(wrong=~is_right, short=steps < jnp.minimum(3, 5 - time) - (length == 4))
        checks["at_limit"] = time + steps == 5
        return super().loss(model, params, batch)[0], checks


@pytest.mark.parametrize(("stack", "lag"), [(1, 0), (3, 1)])
def test_samples_span_rollouts_and_time_limits_but_never_episodes(stack, lag):
    flags = dict(num_envs=4, rollout_length=4, replay_size=64, warmup_steps=0, gamma=0.5, n_step=3)
    flags |= dict(frame_stack=stack, policy_lag=lag, hidden_sizes="4", mesh="1x2", preset="none")
    metrics = Compiled(env=probe("Counter"), agent=Audited, **flags).advance(15).metrics()
    assert metrics["wrong"] == 0
    assert metrics["at_limit"] > 0.1
    assert metrics["short"] < 0.15  # Only at the replay's newest rows.


@pytest.mark.parametrize(
    ("rollouts", "length", "depth", "n_step"),
    [(3, 3, 1, 1), (1, 4, 1, 3), (3, 2, 4, 3), (4, 1, 2, 1)],
)
def test_a_ring_that_wraps_holds_what_a_plain_list_does(rollouts, length, depth, n_step):
    kept = dict(has_positions=True, has_priorities=True)
    ring = Ring(rollouts=rollouts, rollout_length=length, stack_depth=depth, **kept)
    restarts = {5, 8}
    trajectories = made_up_rollouts(ring, 12, restarts)
    replay, add = ring.empty(trajectories[0]), jax.jit(ring.add)
    for update, trajectory in enumerate(trajectories):
        replay = add(replay, trajectory, np.int32(update))
        assert_holds(ring, replay, trajectories[: update + 1], restarts, n_step)


@pytest.mark.parametrize(("update", "stored"), [(0, 2), (1, 4), (2, 6), (7, 6)])
def test_every_stored_step_is_drawn_equally_often(update, stored):
    ring = Ring(rollouts=3, rollout_length=2, stack_depth=4)
    ages = ring.draw(jax.random.split(jax.random.key(0)), 3000, jnp.int32(update))
    np.testing.assert_allclose(np.bincount(ages.ravel()), np.full(stored, 6000 / stored), rtol=0.1)


def test_atari_frames_are_stored_once():
    config = config_of(dict(env="envpool/Pong-v5", agent="dqn", replay_size=20_000))
    config.env.close()
    assert nbytes(build.update(config, "cpu").shapes.scored.replay) / 20_000 < 1.05 * 84 * 84


def test_projection_on_paper():
    values, weights = jnp.array([-7.0, 0.25, 1.0]), jnp.array([0.2, 0.4, 0.4])
    projected = Atoms(-1, 1, 3).project(values, weights)
    np.testing.assert_allclose(projected, [0.2, 0.3, 0.5], atol=1e-6)


@pytest.mark.parametrize("steps", [1, 3])
def test_an_update_makes_no_copy_of_the_replay(steps):
    flags = dict(env=probe("Drift"), agent="dqn", n_step=steps, hidden_sizes="4", mesh="1x1")
    compiled = trace_chunk(config_of(flags | dict(replay_size="4M"))).lower().compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < 0.02 * memory.argument_size_in_bytes
