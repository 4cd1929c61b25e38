"""A run's agent, network and weights, rebuilt from its directory alone."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_e2e.agents import registry as agents
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.config import trust
from jaxrl_e2e.core import revisions, settings, spaces
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.core.types import ENV_PREFIX, Tree
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.program import normalizers
from jaxrl_e2e.program.initial import state_shapes
from jaxrl_e2e.program.members import bind, index_tree
from jaxrl_e2e.program.state import Member
from jaxrl_e2e.storage import directory, migrate, stored_policy, teams, weights
from jaxrl_e2e.storage.array_names import MOMENTS, PARAMS, STATE, filled, named, nested
from jaxrl_e2e.storage.stored_policy import StoredAgent, StoredModel, StoredNetwork
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.streams import warn


class Code(NamedTuple):
    """What the user says of a run's own code: whether to import it, or what to use instead."""

    trust: bool | None = None
    agent: object = None
    network: object = None
    env: object = None


class BoundMember(NamedTuple):
    """One member's agent with its floats, its model with its normalisers, and its weights."""

    agent: Agent
    model: Model
    params: Tree


@dataclasses.dataclass(frozen=True)
class Trained:
    """Every member of a run at one checkpoint. With teams, one of them, which knows the others."""

    folder: Path
    config: Json
    arrays: weights.Weights
    code: Code
    agent: Agent
    model: Model
    members: Member  # On the host.
    teams: Mapping[str, "Trained"] = dataclasses.field(default_factory=dict)

    @property
    def policies(self) -> tuple[Tree, Tree, Member]:
        """The agent, the model and the members of the whole env, as `rollout_of` takes them."""
        if not self.teams:
            return self.agent, self.model, self.members
        each = {**self.teams, self.config["team"]: self}.items()
        learners: Tree = {name: x.members.learner for name, x in each}
        agents, models = {name: x.agent for name, x in each}, {name: x.model for name, x in each}
        return agents, models, self.members._replace(learner=learners)

    def member(self, number: int) -> BoundMember:
        member = index_tree(self.members, weights.check_member(self.arrays, number))
        agent, model = bind(self.agent, self.model, member)
        scalers, reward_scaler = jax.device_get((model.scalers, model.reward_scaler))
        model = dataclasses.replace(model, scalers=scalers, reward_scaler=reward_scaler)
        return BoundMember(agent, model, member.learner.params)

    def with_params(self, number: int, params: Tree) -> "Trained":
        """The run with other weights for one member."""
        arrays = dict(self.arrays)
        for name, x in named(params, PARAMS).items():
            arrays[name] = np.array(arrays[name])
            arrays[name][number] = x
        learner = self.members.learner
        members = self.members._replace(
            learner=learner._replace(params=filled(learner.params, PARAMS, arrays))
        )
        return dataclasses.replace(self, arrays=arrays, members=members)


def load(
    run_dir: str | os.PathLike[str],
    checkpoint: str | int,
    code: Code,
    platform: str,
    team: str | None = None,
    needs_team: bool = True,
) -> Trained:
    """Without `needs_team`, a run with teams gives its scored one by default."""
    folder = directory.absolute(run_dir)
    config = directory.read_config(folder)
    team = teams.choose(config, team if needs_team else team or config.get("team"))
    arrays = weights.of_run(folder, checkpoint, teams=teams.names_of(config))
    return of_team(
        config, arrays, team, functools.partial(_load, folder, code=code, platform=platform)
    )


def of_team(
    config: Json,
    arrays: weights.Weights,
    team: str | None,
    build: Callable[[Json, weights.Weights], Trained],
) -> Trained:
    """`build` takes the config and the arrays of a run without teams."""
    each = {
        name: build(teams.config_of(config, name), teams.arrays_of(arrays, name))
        for name in teams.names_of(config)
    }
    return build(config, arrays) if team is None else dataclasses.replace(each[team], teams=each)


def _load(
    folder: Path, config: Json, arrays: weights.Weights, code: Code, platform: str
) -> Trained:
    """A network of the user's comes from the stored policy function, unless its class is given."""
    path = folder / stored_policy.file_name(config.get("team"))
    if stored_policy.needs_code(config) and code.agent is None and code.network is None:
        if data := stored_policy.read(path):
            try:
                return _from_stored(folder, config, arrays, code, data)
            except UsageError:
                raise
            except Exception as error:
                warn(f"This JAX cannot load {path.name} ({usercode.summarize(error)}).")
        elif config.get("revision", 0) >= revisions.STORED_POLICY and not code.trust:
            raise UsageError(
                f"{path} is missing or damaged. Restore it from a copy, "
                "give load_policy the class as network= or agent=, or allow importing the code "
                "that config.json names with --trust_code (trust_code=True)."
            )
    return from_code(folder, config, arrays, code, platform)


def from_code(
    folder: Path, config: Json, arrays: weights.Weights, code: Code, platform: str
) -> Trained:
    """With the real network, for which a custom one's code is imported if it is trusted."""
    network = _find("network", code.network, folder, config, code.trust)
    if config.get("own_network"):
        cls, _ = agents.find(_find("agent", code.agent, folder, config, code.trust))
        agent = settings.make(cls, config | {"network": network})
    else:
        agent = _for_acting(_base_of(folder, config), config | {"network": network})
    agent = agent.replace(revision=config.get("revision", 0))
    model = agent.model(*_spaces(config), platform)
    params, state = nested(arrays, PARAMS), None
    if config.get("own_network"):
        params, state = state_shapes(agent, model, index_tree(nested(arrays, "hyper"), 0))
        params, state = filled(params, PARAMS, arrays), filled(state, STATE, arrays)
    arrays = _with_all_moments(agent, config, arrays)
    members = _members(agent, config, arrays, params, state)
    return Trained(folder, config, arrays, code, agent, model, members)


def _from_stored(
    folder: Path, config: Json, arrays: weights.Weights, code: Code, data: bytes
) -> Trained:
    agent, network = _for_acting(StoredAgent, config), StoredNetwork(data)
    if config["base_agent"] != agents.OTHER:
        agent = agent.replace(
            stored_range=_for_acting(_base_of(folder, config), config).value_range
        )
    arrays = _with_all_moments(agent, config, arrays)
    for name, x in network.arrays.items():
        if name not in arrays or arrays[name].shape[1:] != x.shape:
            raise UsageError(
                f"The stored policy in {folder} does not fit this checkpoint, at {name}. Give "
                "load_policy the class that trained it, as network= or agent=."
            )
    others = {name: arrays[name] for name in network.arrays if not name.startswith(PARAMS)}
    members = _members(agent, config, arrays, nested(arrays, PARAMS), others)
    return Trained(
        folder, config, arrays, code, agent, StoredModel.of(network, *_spaces(config)), members
    )


def _find(role: str, given: object, folder: Path, config: Json, trust_code: bool | None) -> object:
    """The run's "agent" or "network": as given, as this process knows it, or by its name."""
    name = config[role]
    if given is not None:
        return given
    if not name.startswith(usercode.IN_MEMORY):
        trust.require({role: name}, (), folder, directory.trusts(folder, config, trust_code))
        return name
    if known := stored_policy.defined_here.get(config["sources"].get(role)):
        return known
    raise UsageError(
        f"This needs the run's {role}, '{name}', which was passed to rl.train as an object. "
        f"Define it again, and give it to rl.load_policy as {role}=..."
    )


def _base_of(folder: Path, config: Json) -> type[Agent]:
    if config["base_agent"] not in agents.AGENTS:
        raise directory.damaged_config(folder, "base_agent")
    return agents.AGENTS[config["base_agent"]]


def _for_acting(cls: type[Agent], config: Json) -> Agent:
    """Only the settings that shape a policy. A subclass may have had other rules for the rest."""
    groups = "Network", "Normalisers"
    kept = (n for n, x in settings.describe(cls).items() if x.group in groups and not x.sweepable)
    return settings.make(cls, {name: config[name] for name in kept if name in config})


def _spaces(config: Json) -> tuple[spaces.Space, spaces.ActionSpace]:
    observed, actions = (spaces.from_json(config["spaces"][x]) for x in ("observation", "action"))
    return observed, spaces.convert_action(actions)


def _with_all_moments(agent: Agent, config: Json, arrays: weights.Weights) -> weights.Weights:
    """Those that the run has yet to collect have no samples."""
    shapes = named(normalizers.shapes(agent, _spaces(config)[0]), MOMENTS)
    count = len(arrays["step"])
    absent = filter(migrate.may_be_absent, shapes)
    return {name: np.zeros((count, *shapes[name].shape), np.float32) for name in absent} | arrays


def _members(
    agent: Agent, config: Json, arrays: weights.Weights, params: Tree, state: Tree
) -> Member:
    hyper, fields = nested(arrays, "hyper"), settings.describe(type(agent))
    moments = normalizers.shapes(agent, _spaces(config)[0])
    return Member.acting(
        config["seed"] + np.arange(len(arrays["step"])) % config["num_seeds"],
        {name: x for name, x in hyper.items() if name in fields or name.startswith(ENV_PREFIX)},
        params,
        filled(moments, MOMENTS, arrays),
        state,
    )
