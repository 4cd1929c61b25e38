"""The tests that every agent must pass, on a small env."""

import dataclasses
import importlib.util
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxrl_e2e.agents import registry as agents
from jaxrl_e2e.api import playing, requests
from jaxrl_e2e.api.training import train
from jaxrl_e2e.backend import devices
from jaxrl_e2e.backend.mesh import MeshAxes
from jaxrl_e2e.backend.placement import Placement
from jaxrl_e2e.backend.rewrites import with_cpu_rewrites
from jaxrl_e2e.config import resolve
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.schedules import Timeline
from jaxrl_e2e.core.settings import Values
from jaxrl_e2e.core.spaces import Box, Discrete
from jaxrl_e2e.core.trees import index_tree
from jaxrl_e2e.core.types import Array, TimeStep
from jaxrl_e2e.envs.device import DeviceEnv
from jaxrl_e2e.evaluation.policy import Policy
from jaxrl_e2e.evaluation.transitions import Rollout
from jaxrl_e2e.program.state import CAUSES, State
from jaxrl_e2e.program.update import Update
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.training import build

_UPDATES = 4
# Plain gradient steps, because Adam would turn rounding in a tiny gradient into a whole step.
_SMALL: Values = dict(preset="none", num_envs=4, rollout_length=8, hidden_sizes="8", memory_size=4)
_SMALL |= dict(optimizer="sgd", learning_rate=0.02, num_epochs=2, num_minibatches=2)
_SMALL |= dict(warmup_steps=32, gradient_steps=0.125, replay_size=96, total_steps=32 * _UPDATES)
_ON_SPLITTING = {
    "devices": "In prepare and update_state, take means with shard.mean or rl.Moments. Draw "
    "randomness from shard.keys there, and from model.random in the loss.",
    "slices": "The loss must treat each sample on its own. Move statistics across samples to "
    "prepare, and draw randomness from model.random.",
    "members": "The methods must be pure functions of their arguments.",
}


class Probe(DeviceEnv):
    """Episodes that terminate or are cut short. An illegal action pays NaN."""

    observation_space = Box(-np.inf, np.inf, (3,))
    time_limit = 6

    def __init__(self, actions: str):
        self.action_space = Discrete(3) if actions == "discrete" else Box(-2, 2, (2,))

    def _show(self, x: Array) -> TimeStep:
        is_discrete = isinstance(self.action_space, Discrete)
        return TimeStep(x, action_mask=x > x.min() if is_discrete else None)

    def reset_one(self, key: Array) -> tuple[Array, TimeStep]:
        x = jax.random.normal(key, (3,), jnp.float32)
        return x, self._show(x)

    def step_one(self, x: Array, action: Array, key: Array) -> tuple[Array, TimeStep]:
        if isinstance(self.action_space, Discrete):
            reward = jnp.where(x[action] > x.min(), x[action], jnp.nan)
        else:
            reward = (x[:2] * action).sum()
        x = 0.8 * x + jax.random.normal(key, (3,), jnp.float32)
        return x, self._show(x)._replace(reward=reward, terminated=x[0] > 1.5)


def check_agent(agent: object, env: object = None, **flags: object) -> list[str]:
    """Test an agent against all that the framework relies on. It takes a minute or two.

    Args:
        agent: As for `train`.
        env: An on-device env. Default: a small one, with each kind of action that the agent takes.
        **flags: Those of `train`, in place of the small sizes that it chooses.

    Returns:
        A line for each check that has passed.

    Raises:
        UsageError: For the first that fails, with its likely cause.
    """
    cls, agent_values = agents.find(agent)
    known = {*settings.describe(cls), "preset", "total_steps"}
    small = {name: x for name, x in _SMALL.items() if name in known}
    small |= {"minibatch_size": 10} if "replay_size" in known else {}
    small |= dict(sequence_length=4, burn_in=2) if "burn_in" in known and "memory" in flags else {}
    small |= {"optimizer": agent_values["optimizer"]} if "optimizer" in agent_values else {}
    cases = {
        f"{kind} actions": dict(env=Probe, env_kwargs={"actions": kind})
        for kind in ("discrete", "continuous")
    }
    passed, refusals = [], []
    with devices.use(Placement()), jax.default_matmul_precision("highest"):
        for name, case in (cases if env is None else {"the env": dict(env=env)}).items():
            given = small | case | flags | {"agent": agent}
            try:
                _config(given)
            except UsageError as refusal:
                refusals.append(refusal)
                continue
            try:
                passed += [
                    f"With {name}, {line}." for line in (*_in_program(given), *_in_runs(given))
                ]
            except UsageError as error:
                other = (
                    ""
                    if env or flags
                    else " If it is not for these, raise rl.UsageError in resolve."
                )
                raise UsageError(f"{cls.__name__} fails with {name}. {error}{other}") from error
    if not passed:
        raise refusals[0]
    return passed


def _config(flags: Values) -> Config:
    return resolve.resolve(resolve.read(requests.of(**flags)))


def _updates(config: Config, update: Update) -> tuple[np.ndarray, int]:
    """How the first member's weights move, and its `cause`. A vmap stands in for the devices."""

    timeline = Timeline(2 * _UPDATES, 2 * _UPDATES).as_arrays()

    def run(_: Array) -> tuple[State, State]:
        def step(number: Array, state: State) -> State:
            return update(state, update.clock(jnp.int32(number), timeline))

        first = update.init(jax.tree.map(jnp.asarray, config.member_settings), jnp.int32(0))
        return first, jax.lax.fori_loop(0, _UPDATES, step, first)

    mapped = jax.jit(with_cpu_rewrites(jax.vmap(run, axis_name="data")))
    pair = index_tree(mapped(jnp.arange(update.axes.data)), (0, 0))
    before, after = (
        np.asarray(ravel_pytree([x.params for x in state.learners.values()])[0]) for state in pair
    )
    return after - before, int(pair[1].members.cause)


def _in_program(flags: Values) -> Iterator[str]:
    config, platform = _config(flags), jax.default_backend()
    whole = build.update(config, platform)
    whole = dataclasses.replace(whole, perf=whole.perf._replace(slice_samples=2**30))
    moved, cause = _updates(config, whole)
    _check_learns(moved, cause, "")
    yield "its weights move, and it takes only legal actions"

    pair = _config(flags | {"num_seeds": 2})
    together = whole.perf._replace(act_in_turn=False, learn_in_turn=False)
    variants = {
        "slices": (config, dataclasses.replace(whole, perf=whole.perf._replace(slice_samples=3))),
        "devices": (config, dataclasses.replace(whole, axes=MeshAxes(data=2))),
        "members": (pair, dataclasses.replace(whole, perf=together)),
    }
    for name, variant in variants.items():
        if not np.linalg.norm(_updates(*variant)[0] - moved) <= 1e-3 * np.linalg.norm(moved):
            raise UsageError(f"It learns something else with several {name}. {_ON_SPLITTING[name]}")
        yield f"it learns the same with several {name}"


def _check_learns(moved: np.ndarray, cause: int, when: str) -> None:
    if CAUSES[cause] == "reward":
        raise UsageError(
            f"{when}It took an illegal action. Apply inputs.action_mask, as head.logits does."
        )
    if cause:
        raise UsageError(
            f"{when}Its {CAUSES[cause]} was not finite. Mind that rows which are not valid "
            "must give finite numbers too, and that the first rollout at lag 1 has no others."
        )
    if not moved.any():
        raise UsageError(f"{when}Its weights did not change. The loss must depend on `params`.")


def _in_runs(flags: Values) -> Iterator[str]:
    flags = flags | {"policy_lag": 1}
    config = _config(flags)
    _check_learns(*_updates(config, build.update(config, jax.default_backend())), "At lag 1: ")
    yield "it runs at lag 1"

    with tempfile.TemporaryDirectory() as folder:
        flags |= {"quiet": True, "log_every": 2 * config.batch_size, "mesh": "1x1"}
        whole = train(**flags, run_dir=Path(folder, "whole"))
        train(**flags, run_dir=Path(folder, "resumed"), callback=lambda rows: True)
        if (
            train(**flags, run_dir=Path(folder, "resumed")).summary["members"]
            != whole.summary["members"]
        ):
            raise UsageError("A resumed run differs. Keep all that changes in the agent's state.")
        yield "it resumes exactly"

        stored = whole.policy(team=config.flags["team"])
        real = whole.policy(
            team=config.flags["team"], agent=flags["agent"], network=config.agent.network
        )
        loaded, steps = (
            playing.rollout(x, steps=16, env_kwargs=flags.get("env_kwargs")) for x in (stored, real)
        )
        _check_greedy(real, steps)
        if not np.allclose(
            ravel_pytree(loaded.action)[0], ravel_pytree(steps.action)[0], atol=1e-4
        ):
            raise UsageError("Its loaded policy differs. `act` may read only fields and the model.")
        yield "its policy loads without its code"
        if importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxruntime"):
            real.export(Path(folder, "policy.onnx"))
            yield "its policy exports to ONNX"


def _check_greedy(policy: Policy, steps: Rollout) -> None:
    space = policy._acting.model.head.space
    if not isinstance(space, Discrete) or policy._acting.carry_width or steps.valid is not None:
        return
    logits = policy.logits(policy.params, steps.observation, action_mask=steps.action_mask)
    if logits.shape[1:] == (space.size,) and (logits.argmax(1) + space.start != steps.action).any():
        raise UsageError(
            "Its greedy action is not the one with the largest logit. A greedy policy gives `act` "
            "zeros as noise, so decide in `noise` whether to explore, with False for no."
        )
