"""Observations with a varying number of items."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from support import EXAMPLES, TINY, Compiled

import jaxrl_e2e as rl
from jaxrl_e2e.core import conversion, sets

SHORT = dict(**TINY, total_steps=64, env_workers=0, quiet=True)


class Jobs(rl.DeviceEnv):
    """Naming the kind of the largest job pays 1. Absent jobs hold rubbish."""

    action_space, time_limit = rl.Discrete(3), 4

    def __init__(self, most=4):
        self.most = most
        job = {"size": rl.Box(100, 110, ()), "kind": rl.Discrete(3, start=1)}
        self.observation_space = {"jobs": rl.Set(job, most), "clock": rl.Box(0, 1, (1,))}

    def reset_one(self, key):
        size, kind, lot = jax.random.uniform(key, (3, self.most))
        present, kind = (lot < 0.5) | (lot == lot.min()), jnp.int32(3 * kind)
        jobs = {
            "size": jnp.where(present, 100 + 10 * size, jnp.nan),
            "kind": jnp.where(present, kind + 1, 99),
        }
        seen = {"jobs": {"items": jobs, "present": present}, "clock": jnp.zeros(1)}
        return kind[(size * present).argmax()], rl.TimeStep(seen)

    def step_one(self, answer, action, key):
        following, timestep = self.reset_one(key)
        return following, timestep._replace(reward=action == answer)


class Queue(gymnasium.Env):
    """At step t it shows the numbers from 1 to t."""

    action_space = spaces.Discrete(2)

    def __init__(self, stack=False):
        self.stack = stack
        self.observation_space = spaces.Sequence(spaces.Box(0, 9, (1,)), stack=stack)

    def _seen(self):
        items = np.arange(1, self.time + 1, dtype=np.float32)[:, None]
        return items if self.stack else tuple(items)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._seen(), {}

    def step(self, action):
        self.time += 1
        return self._seen(), 0.0, False, self.time == 3, {}


def jobs(sizes, kinds, present):
    items = {"size": np.float32(sizes), "kind": np.array(kinds)}
    return {"jobs": {"items": items, "present": np.array(present, bool)}, "clock": np.zeros(1)}


@pytest.mark.slow
def test_it_learns_and_acts_on_larger_sets():
    run = rl.train(Jobs(), total_steps=100_000, num_epochs=4, quiet=True)
    for most, least in {4: 3.6, 8: 3.3}.items():
        assert rl.evaluate(run, Jobs(most), greedy=True)["iqm"] > least


@pytest.mark.parametrize("agent", ["ppo", "sac"])
def test_neither_order_nor_padding_changes_what_a_policy_computes(agent):
    flags = dict(warmup_steps=0, replay_size=64, minibatch_size=8) if agent == "sac" else {}
    policy = rl.train(Jobs(), agent, **SHORT, **flags).policy()
    listed = [{"size": 107.0, "kind": 3}, {"size": 101.0, "kind": 1}]
    alike = [
        jobs([101, 107, 0, 0], [1, 3, 1, 1], [1, 1, 0, 0]),
        jobs([np.nan, 107, 105, 101], [99, 3, 2, 1], [0, 1, 0, 1]),
        jobs([107, 101, *[0] * 7], [3, 1, *[0] * 7], [1, 1, *[0] * 7]),
        {"jobs": listed, "clock": np.zeros(1)},
    ]
    other = jobs([107, 101, 0, 0], [1, 3, 1, 1], [1, 1, 0, 0])
    first, *values = map(policy.value, alike)
    assert values == pytest.approx([first] * 3, rel=1e-5)
    assert policy.value(other) != pytest.approx(first, rel=1e-5)
    assert np.isfinite(policy.value({"jobs": [], "clock": np.zeros(1)}))

    session = onnxruntime.InferenceSession(policy.export("policy.onnx"))
    given = alike[1]["jobs"]
    feed = {"jobs.items.size": given["items"]["size"], "clock": np.zeros(1, np.float32)}
    feed |= {"jobs.items.kind": np.int32([1, 3, 2, 1]), "jobs.present": np.uint8(given["present"])}
    (action,) = session.run(None, {f"observation.{name}": x[None] for name, x in feed.items()})
    assert action[0] == policy.act(alike[0])


def vector_of_queues():
    return gymnasium.vector.SyncVectorEnv([Queue] * 4)


@pytest.mark.parametrize("env", [Queue, lambda: Queue(stack=True), vector_of_queues])
def test_a_sequence_is_padded_and_its_items_share_a_normaliser(env):
    with Compiled(env=env, max_items=5, policy_lag=1, env_workers=0, **TINY) as compiled:
        seen = compiled.rollouts(2).inputs.observation
        moments = compiled.team.learner.moments["observation['items']"]
    assert seen["present"][:5, 0].sum(-1).tolist() == [0, 1, 2, 3, 0]
    assert seen["items"][2, 0, :, 0].tolist() == [1, 2, 0, 0, 0]
    # The items on which it has acted are 1, and then 1 and 2.
    assert moments.mean.high.ravel() == pytest.approx([4 / 3])
    assert moments.variance.high.ravel() == pytest.approx([2 / 9], rel=1e-5)


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize(
    "nest", [spaces.Tuple, lambda x: spaces.Dict(dict(zip("ab", x, strict=True)))]
)
def test_items_with_parts_are_read_stacked_or_not(nest, stack):
    theirs = spaces.Sequence(
        nest([spaces.Box(1, 2, (2,)), spaces.Discrete(3, start=1)]), stack=stack
    )
    theirs.seed(0)
    ours = conversion.convert_observation(theirs, max_items=3)
    for count in range(stack, 4):  # Gymnasium cannot sample an empty stack.
        value = sets.padded("observation", ours, theirs.sample(mask=(count, None)))
        box, choice = jax.tree.leaves(value["items"])
        assert value["present"].sum() == count
        assert (box.shape, choice.shape) == ((3, 2), (3,))


def test_more_items_than_the_limit_stop_the_run():
    with pytest.raises(rl.RunError, match=r"are 3, but the limit is 2\. Raise --max_items"):
        rl.train(Queue, max_items=2, **SHORT)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: rl.train(Queue), "as --max_items=N"),
        (lambda: rl.train(Jobs(), max_items=7), "An rl.Set has its own"),
        (lambda: rl.train(Jobs(), drop_obs="jobs.present"), "Unknown --drop_obs key"),
        (lambda: rl.Set(rl.Discrete(2), 0), "must be from 1"),
        (lambda: rl.Set(rl.Set(rl.Discrete(2), 2), 2), "cannot hold sets"),
    ],
)
def test_what_cannot_work_is_refused(attempt, message):
    with pytest.raises(rl.UsageError, match=message):
        attempt()


def test_one_policy_runs_a_fleet_of_another_size():
    env = f"{EXAMPLES}/constellation/on_device.py:Constellation"
    run = rl.train(env, env_kwargs=dict(seconds=8, observers=3), **SHORT)
    (member,) = rl.evaluate(run, env_kwargs=dict(observers=12), episodes=2)["members"]
    assert member["mean"] > 0
