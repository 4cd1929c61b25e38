"""What lets one setting suit many envs: held noise, the entropy target, and a critic's warm-up."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import TESTS, TINY, probe

import jaxrl_e2e as rl
from jaxrl_e2e.core.types import Clock, Shard, Trajectory
from jaxrl_e2e.networks.heads import head_for
from jaxrl_e2e.program.acting.held_noise import held
from jaxrl_e2e.system import usercode

APPLIED = TESTS.parent / "benchmarks/suite/applied.py"


def at(progress):
    return Clock(0, 0.0, progress, progress)


def held_draws(progress, longest=32.0):
    def of_slot(key):
        noise_key, hold_key = jax.random.split(key)
        return held(jax.random.normal(noise_key, (64,)), hold_key, longest, at(progress))

    return np.asarray(jax.vmap(of_slot)(jax.random.split(jax.random.key(0), 4000)))


@pytest.mark.parametrize(("progress", "longest"), [(0.0, 32), (0.25, 32**0.5)])
def test_noise_is_renewed_as_often_as_on_paper_and_keeps_its_distribution(progress, longest):
    noise = held_draws(progress)
    on_paper = (1 - 1 / longest) / np.log(longest)  # The mean of longest ** -u, for uniform u.
    assert (np.diff(noise) != 0).mean() == pytest.approx(on_paper, abs=0.015)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.03)


@pytest.mark.parametrize("progress", [0.5, Clock.finished().progress])
def test_no_noise_is_held_in_the_second_half_of_a_run_or_after_it(progress):
    assert (np.diff(held_draws(progress)) != 0).all()


def weight_of_entropy(space, logits, valid, progress=0.0):
    class OnlyHead:
        head = head_for(space)

    fields = dict.fromkeys(Trajectory._fields) | dict(record=(logits, None), valid=valid)
    shard = Shard(**dict.fromkeys(Shard._fields) | dict(psum=lambda x: x, clock=at(progress)))
    agent = rl.PPO(entropy_target=0.7, entropy_coef=0.01)
    return float(agent.adapt(OnlyHead, Trajectory(**fields), shard)["entropy_coef"])


@pytest.mark.parametrize(
    ("spread", "progress", "weight"),
    [(0.7, 0, 0.01), (0.35, 0, 0.16), (1.4, 0, 0.01 / 16), (0.1, 1, 0.01), (1e-9, 0, 0.5)],
)
def test_the_entropy_weight_on_paper(spread, progress, weight):
    logits = jnp.log(jnp.array([[[[1.0], [spread]], [[1.0], [5.0]]]]))  # [1, 2 slots, 2, 1]
    found = weight_of_entropy(rl.Box(-1, 1, (1,)), logits, jnp.array([[True, False]]), progress)
    assert found == pytest.approx(weight, rel=1e-4)


def test_the_entropy_target_counts_only_legal_actions():
    logits = head_for(rl.Discrete(4)).arrange(jnp.zeros((1, 1, 4)), jnp.array([1, 1, 0, 0]) > 0)
    found = weight_of_entropy(rl.Discrete(4), logits, jnp.ones((1, 1), bool))
    assert found == pytest.approx(0.01 * 0.7**4, rel=1e-4)


def test_only_means_beyond_their_bounds_are_penalised():
    box = rl.Box(np.array([0, 0, 0, -np.inf]), np.array([8, 8, 8, np.inf]))
    logits = jnp.array([[1.5, -3.0, 0.9, 7.0], [0.0, 0.0, 5.0, 0.0]])  # Means, and log spreads.
    assert head_for(box).overshoot(logits) == 0.5**2 + 2**2


@pytest.mark.slow
def test_the_entropy_follows_its_target_and_the_stored_weight_stays():
    flags = dict(entropy_target=[0.3, 0.9], schedule_steps="1M", total_steps="40k", run_dir="r")
    run = rl.train(probe("Drift"), **flags)
    low, high = run.metrics["entropy"][:, -5:].mean(1) / np.log(3)
    assert low < 0.3 < high  # Rewards pull the policy below its target.
    assert high > 1.5 * low
    assert [member["hyper"]["entropy_coef"] for member in run.summary["members"]] == [0.01, 0.01]


@pytest.mark.parametrize(
    ("flags", "critic"),
    [
        (dict(env=probe("Drift")), {"critic", "value"}),
        (dict(env=probe("Hybrid"), shared_torso=True), {"value"}),
        (dict(env=probe("Dial"), agent="sac", warmup_steps=20, gradient_steps=0.125), {"critics"}),
    ],
)
def test_only_the_critic_learns_during_its_warm_up(flags, critic):
    flags |= TINY | ({} if "agent" in flags else dict(num_epochs=1, num_minibatches=4))
    program = rl.Program(**flags, preset="none", critic_warmup=8)
    states = [program.init(0)]
    for _ in range(4):  # Each has four gradient steps, but for SAC's first, which only collects.
        states.append(program.update(states[-1])[0])
    first, *later = (state[1].teams[""].learner.params for state in states)

    def changed(params):
        same = jax.tree.map(np.array_equal, first, params)
        return {name for name in first if not all(jax.tree.leaves(same[name]))}

    last_warm = 2 if "agent" in flags else 1
    assert changed(later[last_warm]) == critic
    assert changed(later[last_warm + 1]) == set(first)


def test_first_weights_keep_a_spread_that_they_have_learned():
    adopted = rl.PPO(initial_std=0.2).adopt({"log_std": jnp.array([0.0, -0.5])})
    np.testing.assert_allclose(adopted["log_std"], [np.log(0.2), -0.5], rtol=1e-6)


def clone_of_rule(env, agent):
    program = rl.Program(env, agent, normalize_obs=False)
    student, optimizer = program.policy(program.init(0)), optax.adam(3e-3)
    observations = jax.random.uniform(jax.random.key(0), (1024, 4), minval=-1)
    # With the rule's own weak gains, an offset of 0.01 in the thrust would stop short of the port.
    rule = functools.partial(usercode.load(env)().rule, mask=None, stiffness=0.5, damping=0.5)
    wanted = jax.vmap(rule)(observations)

    def loss(params):
        return ((student.logits(params, observations)[:, 0] - wanted) ** 2).mean()

    def step(carry, _):
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    start = student.params, optimizer.init(student.params)
    (student.params, _), _ = jax.lax.scan(step, start, length=1000)
    return student


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "steps"), [("ppo", 60_000), ("sac", 4000)])
def test_training_on_from_a_clone_keeps_it(agent, steps):
    """Idle play gets 0 on Dock, and the rule about 9.9."""
    env = f"{APPLIED}:Dock"
    run = rl.train(
        env, init_from=clone_of_rule(env, agent), total_steps=steps, eval_every=steps // 5
    )
    assert np.nanmin(run.metrics["eval_return"]) > 9
