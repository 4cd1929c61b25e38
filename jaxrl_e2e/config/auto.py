"""`--preset=auto`: settings from what an env is like, each with its reason.

The rules see the spaces, the time limit and where the env steps. They never see its name. Whatever
can be found out while training, such as the scale of rewards or the weight of the entropy bonus, is
left to a mechanism that adapts. `benchmarks/cases/suite.py` measures the result.
"""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from jaxrl_e2e.agents import registry as agents
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.program_env import ProgramEnv
from jaxrl_e2e.core.settings import Values
from jaxrl_e2e.networks import images, torsos
from jaxrl_e2e.program.learning.optimizers import ADAM_BESIDE_MUON

_SHORTEST_HORIZON, _LONGEST_HORIZON = 20, 2000
_USUAL_TIME_LIMIT = 500  # For an env that states none.
_MANY_INPUTS, _COSTLY_INPUTS, _MANY_CONTROLS = 48, 256, 3


class Choice(NamedTuple):
    """Some settings, and why a run has them."""

    reason: str
    values: Values


class Task(NamedTuple):
    """All that the rules know of a run.

    Attributes:
        sees: "vector" if the observation has no image; "planes" for small images of only 0 and 1;
            "grid" for other small images; "pixels" for large ones.
        inputs: The numbers in an observation.
        controls: The real numbers in an action.
        time_limit: The env's, if it states one.
        is_hosted: Whether the env steps on the host, where a step costs far more.
        starts_trained: Whether the first weights come from `--init_from`.
    """

    sees: Literal["vector", "planes", "grid", "pixels"]
    inputs: int
    controls: int
    time_limit: int | None
    is_hosted: bool
    starts_trained: bool

    @classmethod
    def of(cls, env: ProgramEnv, starts_trained: bool) -> "Task":
        space, actions = env.observation_space, env.action_space
        pictures = [part for part in spaces.leaves(space) if images.is_image(part)]
        are_planes = all(isinstance(part, spaces.Box) and part.is_boolean for part in pictures)
        box = actions.box if isinstance(actions, spaces.Composite) else actions
        network = torsos.fitting_network(space)
        return cls(
            sees="vector"
            if not pictures
            else "pixels"
            if network == "nature"
            else "planes"
            if are_planes
            else "grid",
            inputs=spaces.size(space),
            controls=box.size if isinstance(box, spaces.Box) else 0,
            time_limit=env.time_limit,
            is_hosted=env.is_hosted,
            starts_trained=starts_trained,
        )

    @property
    def is_large(self) -> bool:
        return self.controls >= _MANY_CONTROLS


def choices(cls: type[Agent], task: Task, given: Values) -> list[Choice]:
    """The settings of a built-in agent, or of a subclass of one.

    Args:
        cls: The agent.
        task: What it is to learn.
        given: The user's flags, some of which change what suits the others.
    """
    chosen = [_normalisers(task), *_RULES[agents.base_of(cls)](task)]
    left_out = {"entropy_target"} if "entropy_coef" in given else set()
    if agents.has_own_network(cls):  # These rely on the built-in agent's noise, record and groups.
        left_out |= {"entropy_target", "noise_hold", "critic_warmup", "initial_std"}
    if task.starts_trained:
        left_out |= {"entropy_target", "noise_hold"}
    chosen = [
        Choice(why, {n: values[n] for n in values if n not in left_out}) for why, values in chosen
    ]
    if given.get("optimizer") == "muon":
        chosen.append(_for_muon(merged(chosen)))
    return chosen


def merged(chosen: list[Choice]) -> Values:
    """Their values, where a later choice wins."""
    return {name: x for choice in chosen for name, x in choice.values.items()}


# ---- For every agent


def _normalisers(task: Task) -> Choice:
    values: Values = {"normalize_reward": True, "normalize_obs": task.sees != "pixels"}
    values |= {"pixel_epsilon": 1.0} if task.sees == "grid" else {}
    return Choice("so that the env's units do not matter", values)


def _discount(task: Task, share: float = 1.0) -> Choice:
    """A horizon of this share of an episode."""
    horizon = share * (task.time_limit or _USUAL_TIME_LIMIT)
    horizon = min(max(horizon, _SHORTEST_HORIZON), _LONGEST_HORIZON)
    limit = (
        f"episodes last up to {task.time_limit:,}" if task.time_limit else "no time limit is known"
    )
    gamma = 1 - float(f"{1 / horizon:.2g}")
    return Choice(f"looks {horizon:,.0f} steps ahead, as {limit}", {"gamma": round(gamma, 6)})


def _held_noise() -> Choice:
    return Choice("noise that is held for a while explores further", {"noise_hold": 32.0})


def _for_muon(values: Values) -> Choice:
    names = {"learning_rate", "critic_learning_rate", "temperature_learning_rate"} & values.keys()
    rates = {name: round(values[name] / ADAM_BESIDE_MUON, 9) for name in sorted(names)}
    return Choice("Muon's steps are smaller than Adam's", rates)


def _width(task: Task) -> Iterator[Choice]:
    """With more inputs than this, the first layer is most of the cost, and stays narrow."""
    if task.sees == "vector" and _MANY_INPUTS < task.inputs <= _COSTLY_INPUTS:
        yield Choice(f"an observation has {task.inputs:,} numbers", {"hidden_sizes": (128, 128)})


def _dense_for_planes() -> Choice:
    values = dict(network="mlp", activation="relu", layer_norm=True)
    return Choice("dense layers read planes of 0 and 1 far faster than convolutions", values)


def _steps(task: Task, vector: int, grid: int, planes: int) -> Choice:
    """The length of a run, given that for each kind of observation."""
    if task.sees == "vector":
        size = "large" if task.is_large else "small"
        return Choice(f"a {size} task", {"total_steps": vector * (2 if task.is_large else 1)})
    if task.sees == "planes" and not task.is_hosted:
        return Choice("a board of planes is cheap to step and to read", {"total_steps": planes})
    return Choice("images take longer to learn from", {"total_steps": grid})


# ---- On-policy


def _policy_gradient(task: Task) -> Iterator[Choice]:
    yield _discount(task)
    yield _held_noise()
    yield Choice("the entropy bonus follows a falling target", {"entropy_target": 0.7})
    yield from _width(task)
    if task.sees == "planes":
        yield _dense_for_planes()
    if task.sees in ("vector", "planes") and task.inputs > _COSTLY_INPUTS:
        yield Choice("one torso costs half as much as two", {"shared_torso": True})


def _keeping_policy(task: Task, warmup: int, learning_rate: float) -> Choice:
    values = dict(critic_warmup=warmup, learning_rate=learning_rate, entropy_coef=0.0)
    values |= {"initial_std": 0.2} if task.controls else {}
    return Choice("the policy starts trained, so the critic catches up first", values)


def _ppo(task: Task) -> Iterator[Choice]:
    yield _steps(task, vector=500_000, grid=2_000_000, planes=10_000_000)
    if task.sees == "pixels":
        shape = dict(num_envs=16, rollout_length=128, num_minibatches=8, learning_rate=2.5e-4)
        yield Choice("a large network takes small steps", shape)
    elif task.sees == "planes" and not task.is_hosted:
        shape = dict(num_envs=64, rollout_length=128, num_epochs=2, num_minibatches=8)
        shape |= dict(learning_rate=5e-3, gae_lambda=0.8)
        yield Choice("a long run takes large batches, and few passes over each", shape)
    elif task.is_hosted:
        shape = dict(num_envs=16, rollout_length=128, num_epochs=10, num_minibatches=8)
        yield Choice(
            "steps on the host are costly, so each is used more", shape | {"learning_rate": 6e-4}
        )
    else:
        shape = dict(num_envs=32, rollout_length=64, num_epochs=4, num_minibatches=8)
        yield Choice("steps on the device are cheap", shape | {"learning_rate": 1e-3})
    yield from _policy_gradient(task)
    if task.starts_trained:
        yield _keeping_policy(task, warmup=320, learning_rate=2e-4)


def _impala(task: Task) -> Iterator[Choice]:
    yield _steps(task, vector=2_000_000, grid=5_000_000, planes=10_000_000)
    shape = dict(num_envs=16, rollout_length=32, num_minibatches=2, gae_lambda=0.95)
    shape |= dict(learning_rate=4e-4 if task.sees == "pixels" else 1.5e-3, entropy_coef=0.003)
    yield Choice("one pass over each rollout, so rollouts are small", shape)
    yield from _policy_gradient(task)
    if task.starts_trained:
        yield _keeping_policy(task, warmup=320, learning_rate=2e-4)


def _pqn(task: Task) -> Iterator[Choice]:
    yield _steps(task, vector=1_000_000, grid=5_000_000, planes=10_000_000)
    if task.sees == "vector":
        shape = dict(num_envs=32, rollout_length=32, num_epochs=4, num_minibatches=8)
        yield Choice(
            "small batches suit a small network", shape | dict(learning_rate=1e-3, q_lambda=0.9)
        )
        yield Choice(
            "steps shrink with the errors, so a solved task stays solved",
            {"optimizer_epsilon": 3e-3},
        )
    else:
        shape = dict(num_envs=128, rollout_length=32, num_epochs=2, num_minibatches=32)
        yield Choice("many envs stand in for a replay", shape | {"learning_rate": 5e-4})
    yield Choice("random actions become rare early", dict(epsilon_end=0.02, epsilon_fraction=0.2))
    yield _discount(task, share=0.5)
    yield _held_noise()
    yield from _width(task)


# ---- Off-policy


def _sac(task: Task) -> Iterator[Choice]:
    yield _steps(task, vector=100_000, grid=500_000, planes=1_000_000)
    shape = dict(num_envs=4, rollout_length=32, minibatch_size=128, warmup_steps=5000)
    if task.is_hosted:
        yield Choice(
            "steps on the host are costly, so each is used more", shape | {"gradient_steps": 0.5}
        )
    else:
        yield Choice("steps on the device are cheap", shape | {"gradient_steps": 0.125})
    critics = dict(num_atoms=51, n_step=3, actor_period=2, tau=0.01)
    yield Choice("critics learn distributions of 3-step returns", critics)
    rates = dict(learning_rate=1.5e-3, critic_learning_rate=1.5e-3, lr_schedule="linear")
    if task.sees == "vector":
        network = dict(network="residual", hidden_sizes=(64,), project_weights=True)
        yield Choice("normalised residual blocks bear a high rate", network | rates)
        if task.is_large:
            yield Choice("a large task needs wider critics", {"critic_sizes": (128,)})
    else:
        yield Choice(
            "convolutions take small steps",
            dict(critic_learning_rate=3e-4, layer_norm=True, replay_size=100_000),
        )
    entropy = dict(initial_temperature=0.01, temperature_learning_rate=1e-3)
    entropy |= {"entropy_per_dim": -0.5} if task.controls else {"entropy_fraction": 0.5}
    yield Choice("the temperature starts at the scale of normalised rewards", entropy)
    yield _discount(task, share=0.2)
    yield _held_noise()
    if task.starts_trained:
        yield Choice(
            "the policy starts trained, so the critics catch up first", {"critic_warmup": 2000}
        )


def _dqn(task: Task) -> Iterator[Choice]:
    yield _steps(task, vector=300_000, grid=2_000_000, planes=5_000_000)
    shape = dict(num_envs=8, rollout_length=32, minibatch_size=128, warmup_steps=5000)
    if task.sees == "vector":
        shape |= dict(gradient_steps=0.0625, target_period=100, learning_rate=1e-3)
        yield Choice("a small network can take many gradient steps", shape)
    else:
        shape |= dict(
            gradient_steps=0.015625, learning_rate=2.5e-4 if task.sees == "pixels" else 1e-3
        )
        yield Choice(
            "images are costly to keep and to learn from", shape | {"replay_size": 200_000}
        )
    yield Choice("values are distributions of 3-step returns", dict(num_atoms=51, layer_norm=True))
    yield Choice("random actions become rare early", dict(epsilon_end=0.01, epsilon_fraction=0.2))
    yield _discount(task, share=0.2)
    yield _held_noise()
    yield from _width(task)
    if task.sees == "planes":
        yield _dense_for_planes()
        yield Choice("action values need wider layers than a policy", {"hidden_sizes": (128, 128)})


_RULES: dict[str, Callable[[Task], Iterator[Choice]]] = {
    "ppo": _ppo,
    "impala": _impala,
    "pqn": _pqn,
    "sac": _sac,
    "dqn": _dqn,
}
