"""Refusing settings of an agent that would have no effect. The traced program shows which."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from jaxrl_e2e.agents import registry
from jaxrl_e2e.agents.parts import cost_limit
from jaxrl_e2e.backend.analysis import dataflow
from jaxrl_e2e.config.config import Config, hyper_of
from jaxrl_e2e.core import schedules
from jaxrl_e2e.core.trees import index_tree
from jaxrl_e2e.core.types import Array
from jaxrl_e2e.program.learning import optimizers
from jaxrl_e2e.program.update import Update
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError

ALWAYS_READ = {"learning_rate", "gamma"}  # The commonest sweeps are spared a trace.


def check(config: Config, update: Update) -> None:
    """Check a new run: its optimiser, and each float that has a sweep, a range or a schedule."""
    first = {name: float(x[0]) for name, x in config.member_settings.hyper.items()}
    optimizers.check_follows_rate(
        update.scored.agent.with_floats(first), update.shapes.scored.params
    )
    limiting = {cost_limit.MULTIPLIER, cost_limit.VALUE_LOSS}
    if config.has_cost_limit and not limiting <= {*update.shapes.scored.learning_metrics}:
        raise cost_limit.not_kept_by(config.agent)
    if config.agent.pretrain_steps and type(config.agent) not in registry.AGENTS.values():
        _check_pretrains(config, update)
    varied = [
        name
        for name, values in hyper_of(config.agent).items()
        if len(set(values)) > 1 or schedules.is_schedule(values[0])
    ]
    check_are_read(config, update, config.evolution["ranges"] if config.evolution else varied)


def _check_pretrains(config: Config, update: Update) -> None:
    def pretrain() -> object:
        settings = jax.tree.map(jnp.asarray, index_tree(config.member_settings, slice(1)))
        return update.pretrain(jnp.int32(0), update.init(settings, jnp.int32(0)))

    try:
        jax.eval_shape(pretrain)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"{type(config.agent).__name__} cannot pretrain: {usercode.summarize(error)}\nDefine "
            "its pretraining_loss or pretraining_minibatches, or use --pretrain_steps=0."
        ) from error


def check_are_read(config: Config, update: Update, names: Iterable[str]) -> None:
    """Refuse any of these floats that neither acting nor learning reads."""
    if idle := unread(config, update, names):
        raise UsageError(
            f"With these actions and flags, {type(config.agent).__name__} never reads "
            f"--{idle[0]}, so varying it would have no effect. Leave it out, or turn on what it "
            "belongs to."
        )


def unread(config: Config, update: Update, names: Iterable[str]) -> list[str]:
    """Those of these floats that neither acting nor learning reads."""
    member = index_tree(config.member_settings, slice(1))

    def train(values: dict[str, Array]) -> object:
        settings = jax.tree.map(jnp.asarray, member)
        ends = {x: values[name] for name in values for x in schedules.entries(name, member.hyper)}
        state = update.init(settings._replace(hyper=settings.hyper | ends), jnp.int32(0))
        if config.agent.pretrain_steps:
            state = update.pretrain(jnp.int32(0), state)
        if config.num_updates:
            state = update(state, update.clock(jnp.int32(0), config.timeline.as_arrays()))
        return state.env, state.teams

    doubtful = set(names) & member.hyper.keys() - (ALWAYS_READ if config.num_updates else set())
    return dataflow.unread(train, {x: member.hyper[x] for x in doubtful}) if doubtful else []
