"""`--preset=auto`: settings from what an env is like, each with its reason.

Whatever can be found out while training, such as the scale of rewards or the weight of the entropy
bonus, is left to a mechanism that adapts. `benchmarks/cases/suite.py` measures the result.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxrl_e2e.agents import registry as agents
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.config.task import SHAPE_FLAGS, Task
from jaxrl_e2e.core.settings import Values
from jaxrl_e2e.program.learning.optimizers import ADAM_BESIDE_MUON

_SHORTEST_HORIZON, _USUAL_HORIZON, _LONGEST_HORIZON = 20, 100, 2000
_USUAL_TIME_LIMIT = 500  # For an env that states none.
_MANY_INPUTS = 48  # For which layers are wider.
_COSTLY_INPUTS = 256  # Beyond so many the first layer is most of the cost, so it stays narrow.


class Choice(NamedTuple):
    """Some settings, and why a run has them."""

    reason: str
    values: Values


def because(reason: str, **values: object) -> Choice:
    return Choice(reason, values)


def choices(cls: type[Agent], task: Task) -> list[Choice]:
    """The settings of a built-in agent, or of a subclass of one."""
    chosen = [_normalisers(task), *_RULES[agents.base_of(cls)](task), *_pretraining(task)]
    unfit = _unfit(cls, task)
    chosen = [
        Choice(reason, {name: x for name, x in values.items() if name not in unfit})
        for reason, values in chosen
        if values.keys() - unfit
    ]
    return [*chosen, _for_muon(merged(chosen))] if task.given.get("optimizer") == "muon" else chosen


def merged(chosen: list[Choice]) -> Values:
    """Their values, where a later choice wins."""
    return {name: x for choice in chosen for name, x in choice.values.items()}


def _unfit(cls: type[Agent], task: Task) -> set[str]:
    """The settings that would work against the user's flags or code."""
    unfit, given = set(), task.given
    if "entropy_coef" in given:
        unfit |= {"entropy_target"}
    if task.starts_trained:
        unfit |= {"entropy_target", "noise_hold"}
    if given.get("init_from"):  # Projecting weights would change what they compute.
        unfit |= {"project_weights"}
    if given.get("hindsight"):
        unfit |= {"normalize_reward", "num_atoms"}
    if agents.has_own_network(cls):  # These rely on the built-in agent's noise, record and weights.
        unfit |= {"entropy_target", "noise_hold", "critic_warmup", "initial_std", "num_atoms"}
    has_own_loss = cls.loss is not agents.AGENTS[agents.base_of(cls)].loss
    has_raw_rewards = not given.get("normalize_reward", True)
    if has_own_loss or has_raw_rewards or given.get("huber_delta") or task.has_choices:
        unfit |= {"num_atoms"}
    return unfit


# ---- For every agent


def _normalisers(task: Task) -> Choice:
    values: Values = {"normalize_reward": True, "normalize_obs": task.sees != "pixels"}
    values |= {"pixel_epsilon": 1.0} if task.sees == "grid" else {}
    return Choice("so that the env's units do not matter", values)


def _steps(task: Task, vector: int, grid: int, planes: int) -> Choice:
    """The length of a run, given that for each kind of observation."""
    if task.sees == "vector" and task.is_large:
        return because(f"{task.controls} controls take longer to learn", total_steps=2 * vector)
    if task.sees == "vector":
        return because("a small task", total_steps=vector)
    if task.sees == "planes" and not task.is_hosted:
        return because("planes of 0 and 1 are cheap to step and to read", total_steps=planes)
    return because("images take longer to learn from", total_steps=grid)


def _discount(task: Task, share: float) -> Choice:
    """A horizon of this share of an episode, or all of a short one, which may pay at its end."""
    limit = task.time_limit
    steps = limit or _USUAL_TIME_LIMIT
    horizon = max(share * steps, min(steps, _USUAL_HORIZON))
    why = f"episodes last up to {limit:,}" if limit else "no time limit is known"
    if task.sees != "vector" and horizon > _USUAL_HORIZON:
        horizon, why = _USUAL_HORIZON, "more is hard to learn from images"
    horizon = min(max(horizon, _SHORTEST_HORIZON), _LONGEST_HORIZON)
    gamma = round(1 - float(f"{1 / horizon:.2g}"), 6)
    return because(f"looks {horizon:,.0f} steps ahead, as {why}", gamma=gamma)


def _width(task: Task) -> Iterator[Choice]:
    if task.sees == "vector" and _MANY_INPUTS < task.inputs <= _COSTLY_INPUTS:
        yield because(f"an observation has {task.inputs} numbers", hidden_sizes=(128, 128))


def _pretraining(task: Task) -> Iterator[Choice]:
    has_own_rate = task.is_offline and "learning_rate" in task.given
    if task.is_pretrained and task.sees != "pixels" and not has_own_rate:
        yield because("fixed logs allow a high rate", pretrain_learning_rate=1e-3)


def _for_muon(values: Values) -> Choice:
    names = [name for name in values if name.endswith("learning_rate")]
    rates = {name: round(values[name] / ADAM_BESIDE_MUON, 9) for name in sorted(names)}
    return Choice("Muon's steps are smaller than Adam's", rates)


_HELD_NOISE = because("noise that is held for a while explores further", noise_hold=32.0)
_DENSE_FOR_PLANES = because(
    "dense layers read planes far faster than convolutions",
    network="mlp",
    activation="relu",
    layer_norm=True,
)


# ---- On-policy


def _ppo(task: Task) -> Iterator[Choice]:
    yield _steps(task, vector=500_000, grid=2_000_000, planes=10_000_000)
    if task.sees == "pixels":
        yield because(
            "a large network takes small steps",
            num_envs=16,
            rollout_length=128,
            num_minibatches=8,
            learning_rate=2.5e-4,
        )
    elif task.is_hosted:
        yield because(
            "steps on the host are costly, so each is used more",
            num_envs=16,
            rollout_length=128,
            num_epochs=10,
            num_minibatches=8,
            learning_rate=6e-4,
        )
    elif task.sees == "planes":
        yield because(
            "a long run takes large batches, and few passes over each",
            num_envs=64,
            rollout_length=128,
            num_epochs=2,
            num_minibatches=8,
        )
        yield because(
            "a high rate, held in check by a narrow clip",
            learning_rate=5e-3,
            clip_epsilon=0.1,
            value_coef=0.25,
            gae_lambda=0.8,
        )
    else:
        yield because(
            "steps on the device are cheap",
            num_envs=32,
            rollout_length=64,
            num_epochs=4,
            num_minibatches=8,
            learning_rate=1e-3,
        )
        if _is_short(task):
            yield because("a short run uses each step more", num_epochs=10)
    yield _discount(task, share=1)
    if task.sees == "vector" and (task.time_limit or 0) > _USUAL_TIME_LIMIT:
        yield from _for_long_episodes(task)
    yield from _policy_gradient(task)


def _is_short(task: Task) -> bool:
    return task.length(usual=500_000) <= 200_000


def _for_long_episodes(task: Task) -> Iterator[Choice]:
    """A new critic sees only the next few rewards, so the actor would learn to spend its stores.

    In a long episode it then stays where they are empty, and never finds out what they were worth.
    """
    yield because("an action may pay off much later", gae_lambda=0.98, total_steps=1_000_000)
    # With another batch, these gradient steps might be the whole run.
    if not _is_short(task) and not task.given.keys() & {*SHAPE_FLAGS, "num_epochs"}:
        yield because("the critic needs a head start to see so far", critic_warmup=480)


def _impala(task: Task) -> Iterator[Choice]:
    yield _steps(task, vector=2_000_000, grid=5_000_000, planes=10_000_000)
    yield because(
        "one pass over each rollout, so rollouts are small",
        num_envs=16,
        rollout_length=32,
        num_minibatches=2,
        gae_lambda=0.95,
        learning_rate=4e-4 if task.sees == "pixels" else 1.5e-3,
        entropy_coef=0.003,
    )
    yield _discount(task, share=0.25)
    yield from _policy_gradient(task)


def _policy_gradient(task: Task) -> Iterator[Choice]:
    yield _HELD_NOISE
    target = 0.9 if task.sees == "vector" else 0.7
    yield because("the entropy bonus follows a falling target", entropy_target=target)
    if task.controls:
        yield because("a mean far beyond the bounds would stop exploring", bounds_coef=0.1)
    yield from _width(task)
    if task.sees == "planes":
        yield _DENSE_FOR_PLANES
    if task.sees in ("vector", "planes") and task.inputs > _COSTLY_INPUTS:
        yield because("one torso costs half as much as two", shared_torso=True)
    if task.starts_trained:
        yield because(
            "the policy starts trained, so the critic catches up first", critic_warmup=320
        )
        yield because("small steps keep what it has learned", learning_rate=2e-4, entropy_coef=0.0)
    if task.starts_trained and task.controls:
        yield because("much noise would undo a cloned policy", initial_std=0.2)


def _pqn(task: Task) -> Iterator[Choice]:
    yield _steps(task, vector=1_000_000, grid=5_000_000, planes=10_000_000)
    if task.sees == "vector":
        yield because(
            "small batches suit a small network",
            num_envs=32,
            rollout_length=32,
            num_epochs=4,
            num_minibatches=8,
            learning_rate=1e-3,
            q_lambda=0.9,
        )
        yield because("steps shrink with the errors, so it does not forget", optimizer_epsilon=3e-3)
    else:
        yield because(
            "many envs stand in for a replay",
            num_envs=128,
            rollout_length=32,
            num_epochs=2,
            num_minibatches=32,
            learning_rate=5e-4,
        )
    yield because("random actions become rare early", epsilon_end=0.02, epsilon_fraction=0.2)
    yield _discount(task, share=0.5)
    yield _HELD_NOISE
    yield from _width(task)


def _alphazero(task: Task) -> Iterator[Choice]:
    yield _steps(task, vector=200_000, grid=500_000, planes=2_000_000)
    yield because(
        "a searched step is costly, so each is used more",
        num_envs=32,
        rollout_length=32,
        num_epochs=4,
        num_minibatches=4,
        learning_rate=4e-4 if task.sees == "pixels" else 2e-3,
    )
    yield _discount(task, share=0.25)
    if task.sees == "vector":
        yield because("the search needs exact values", hidden_sizes=(128, 128), activation="relu")
    if task.sees == "planes":
        yield _DENSE_FOR_PLANES


# ---- Off-policy


def _off_policy(task: Task, steps: Choice, num_envs: int, ratio: float) -> Iterator[Choice]:
    """`ratio` is the gradient steps per env step in a run of the usual length."""
    yield steps
    usual = steps.values["total_steps"]
    length = task.length(usual)
    yield because(
        "rollouts long enough to hold noise in",
        num_envs=num_envs,
        rollout_length=32,
        minibatch_size=128,
    )
    yield because("random play fills the replay", warmup_steps=min(max(length // 20, 1000), 5000))
    if (shorter := 2 ** min(int(math.log2(max(usual / length, 1))), 3)) > 1:
        yield because("a short run uses each step more", gradient_steps=min(shorter * ratio, 1.0))
    else:
        where = "on the host" if task.is_hosted else "on the device"
        yield because(f"what a step {where} is worth", gradient_steps=ratio)
    if task.sees != "vector":
        yield because("images are costly to keep", replay_size=200_000)
    yield because("a distribution is easier to learn than its mean", num_atoms=51)
    yield _discount(task, share=0.2)
    yield _HELD_NOISE


def _single_steps(task: Task) -> Iterator[Choice]:
    if task.given.get("hindsight"):
        yield because("the steps that follow a sample sought another goal", n_step=1)
    elif task.is_offline:
        yield because("the steps that follow a sample are another policy's", n_step=1)


def _sac(task: Task) -> Iterator[Choice]:
    steps = _steps(task, vector=100_000, grid=500_000, planes=1_000_000)
    yield from _off_policy(task, steps, num_envs=4, ratio=0.5 if task.is_hosted else 0.125)
    yield because("critics learn fast, and lead the actor", n_step=3, tau=0.01, actor_period=2)
    yield from _single_steps(task)
    # Sizes that a user gives are meant for dense layers. A block of that size is far larger.
    network = task.given.get("network", "mlp" if "hidden_sizes" in task.given else "residual")
    if task.sees == "vector" and network == "residual":
        yield because(
            "normalised residual blocks allow a high rate",
            network="residual",
            project_weights=True,
            learning_rate=1.5e-3,
            critic_learning_rate=1.5e-3,
            lr_schedule="linear",
        )
        if task.is_large and "hidden_sizes" not in task.given:
            yield because("more controls need wider critics", critic_sizes=(128,))
    else:
        rate = 1e-3 if task.sees == "vector" else 3e-4
        yield because(
            "plain layers need a lower rate", learning_rate=rate, critic_learning_rate=rate
        )
    yield because("rewards are scaled to be small", initial_temperature=0.01)
    if task.controls:
        yield because("a little more noise than is usual", entropy_per_dim=-0.5)
    if task.starts_trained:
        yield because("the policy starts trained, so critics catch up first", critic_warmup=2000)


def _dqn(task: Task) -> Iterator[Choice]:
    steps = _steps(task, vector=300_000, grid=2_000_000, planes=5_000_000)
    yield from _off_policy(
        task, steps, num_envs=8, ratio=1 / 16 if task.sees == "vector" else 1 / 64
    )
    if task.sees != "pixels":
        yield because("layer normalisation allows a high rate", layer_norm=True, learning_rate=1e-3)
    yield because("random actions become rare early", epsilon_end=0.01, epsilon_fraction=0.2)
    if task.sees == "vector":
        yield because("a small network's target can follow closely", target_period=100)
    yield from _width(task)
    yield from _single_steps(task)
    if task.sees == "vector" and task.given.get("hindsight"):
        yield because("a value for each goal takes wider layers", hidden_sizes=(128, 128))
    if task.sees == "planes":
        yield _DENSE_FOR_PLANES
        yield because("action values need wider layers than a policy", hidden_sizes=(128, 128))


_RULES: dict[str, Callable[[Task], Iterator[Choice]]] = {
    "ppo": _ppo,
    "impala": _impala,
    "pqn": _pqn,
    "sac": _sac,
    "dqn": _dqn,
    "alphazero": _alphazero,
}
