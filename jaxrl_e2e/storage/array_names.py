"""The names under which a checkpoint stores a state's arrays, as in `learner.params.actor.bias`.

They are part of the run directory's format. So no name comes from one of our Python fields: to
rename a field, change only its key here. Other trees, such as weights, are named by their paths.
"""

import functools
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

import jax

from jaxrl_e2e.agents.parts.cost_limit import Controller, Lengths
from jaxrl_e2e.agents.parts.replay import Frames, Replay
from jaxrl_e2e.core.trees import is_key
from jaxrl_e2e.core.types import SOLE_TEAM, Inputs, Plan, Prediction, TimeStep, Trajectory
from jaxrl_e2e.program.metrics import EpisodeStats
from jaxrl_e2e.program.state import (
    ActorState,
    LastDecision,
    LearnerState,
    Lineup,
    Members,
    OtherPlayer,
    Slots,
    State,
    TeamState,
)
from jaxrl_e2e.program.statistics.compensated import CompensatedSum
from jaxrl_e2e.program.statistics.moments import Moments

Leaf: TypeAlias = Any  # An array on the host or on devices, or only its shape and dtype.
Arrays: TypeAlias = dict[str, Leaf]  # By stored name.
_Pytree = TypeVar("_Pytree")
PARAMS, MOMENTS, STATE, BEST = "learner.params", "learner.moments", "learner.state", "best"
ACTING = PARAMS, MOMENTS, STATE  # The parts of a learner that a policy needs.


def _fields(same: str, **renamed: str) -> dict[str, str]:
    return {name: name for name in same.split()} | renamed


# The stored name of each field of each of the state's named tuples. "" adds nothing to a name.
STORED_NAMES: dict[type, dict[str, str]] = {
    LearnerState: _fields("params optimizer target moments state rate_factor"),
    Moments: _fields("samples mean variance largest"),
    CompensatedSum: _fields("high low"),
    State: dict(members="", env="actors.env", teams=""),
    Members: _fields("seed hyper sums", cause="health.cause", diverged_at="health.diverged_at"),
    Lineup: _fields("seed hyper opponent", learners="learner"),
    TeamState: _fields("learner pending replay", slots="actors"),
    Slots: _fields("agent_state", actor="", episode_stats="games", discounted_return="discounted"),
    ActorState: _fields("timestep memory other_player env", last_decision="held"),
    LastDecision: dict(action="0", record="1", memory="2"),
    OtherPlayer: _fields("observation has_moved"),
    EpisodeStats: _fields("score length is_partial cost"),
    TimeStep: _fields(
        "observation reward terminated truncated first action_mask score game_over info "
        "player waiting"
    ),
    Trajectory: _fields("inputs action record reward terminated valid final sign truncated info"),
    Inputs: _fields("observation action_mask first memory seat"),
    Prediction: _fields("logits value memory"),
    Controller: _fields("steps mean_size cost_rate length integral multiplier"),
    Lengths: _fields("running ended episodes"),
    Plan: _fields("policy value"),
    Replay: _fields("frames action reward terminated valid sign final position priority"),
    Frames: _fields("newest history action_mask"),
}
_BY_TEAM = {(State, "teams"), (Lineup, "learners")}


def named(tree: object, prefix: str = "") -> Arrays:
    """The leaves of a tree in order, by stored name."""
    arrays: Arrays = {}
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: type(x) in STORED_NAMES):
        keys = (
            urllib.parse.quote(jax.tree_util.keystr((key,), simple=True), safe="") for key in path
        )
        name = ".".join([prefix, *(key.replace(".", "%2E") for key in keys)])
        if type(node) not in STORED_NAMES:
            arrays[name] = node
            continue
        for field, child in node._asdict().items():
            stored = STORED_NAMES[type(node)][field]
            if (type(node), field) in _BY_TEAM:
                for team in sorted(child):
                    of_team = named(child[team], stored)
                    arrays |= {_within(name, name_in_run(n, team)): x for n, x in of_team.items()}
            else:
                arrays |= named(child, _within(name, stored))
    return arrays


def name_in_run(name: str, team: str) -> str:
    """A team's array is named as a sole team's, with the team after the part of the state."""
    if team == SOLE_TEAM:
        return name
    return re.sub(r"^(actors\.\w+|\w+)", rf"\1.{team}", name)


def _within(prefix: str, name: str) -> str:
    return ".".join(filter(None, [prefix, name]))


def nested(arrays: Mapping[str, Leaf], prefix: str) -> dict[str, Any]:
    """The arrays whose names start with the prefix, as dicts nested by the rest of their names."""
    tree: dict[str, Any] = {}
    for name, x in arrays.items():
        if name.startswith(f"{prefix}."):
            *path, last = map(urllib.parse.unquote, name[len(prefix) + 1 :].split("."))
            functools.reduce(lambda node, key: node.setdefault(key, {}), path, tree)[last] = x
    return tree


def storable(tree: object, prefix: str = "") -> Arrays:
    """A tree's leaves by stored name, for orbax, which takes no typed keys and no empty arrays."""
    leaves = named(tree, prefix).items()
    return {name: jax.random.key_data(x) if is_key(x) else x for name, x in leaves if x.size}


def filled(tree: _Pytree, prefix: str, arrays: Mapping[str, Leaf]) -> _Pytree:
    """The tree with those leaves replaced that `arrays` has."""

    def pick(name: str, old: Leaf) -> Leaf:
        if name not in arrays:
            return old
        return jax.random.wrap_key_data(arrays[name]) if is_key(old) else arrays[name]

    leaves = [pick(name, old) for name, old in named(tree, prefix).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
