"""A run's agent, network and weights, rebuilt from its directory alone."""

import dataclasses
import os
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_e2e.agents import registry as agents
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.config.stored import StoredRun, TeamSpaces
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.core.trees import index_tree
from jaxrl_e2e.core.types import ENV_PREFIX, AgentState, Params
from jaxrl_e2e.networks.model import Model
from jaxrl_e2e.program.initial import state_shapes
from jaxrl_e2e.program.state import LearnerState, Lineup
from jaxrl_e2e.program.statistics import normalizers
from jaxrl_e2e.program.team import Team, TeamMember
from jaxrl_e2e.storage import directory, runs, stored_policy, weights
from jaxrl_e2e.storage.array_names import MOMENTS, PARAMS, STATE, filled, named, nested
from jaxrl_e2e.storage.migrate.arrays import may_be_absent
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
    params: Params


@dataclasses.dataclass(frozen=True)
class Trained:
    """One team of a run, with every member at one checkpoint.

    Attributes:
        stored: The run.
        team: The team's name.
        arrays: Its arrays, named as those of a sole team.
        code: What the user says of the run's own code.
        agent: With the settings that acting needs.
        model: Its network.
        members: The weights, normalisers and floats of every member, on the host. Its seeds and
            floats are those that all teams have in common.
        teams: All of the run's teams, by name.
        checkpoint: As the user has named it.
    """

    stored: StoredRun
    team: str
    arrays: weights.Weights
    code: Code
    agent: Agent
    model: Model
    members: TeamMember
    teams: Mapping[str, "Trained"] = dataclasses.field(default_factory=dict)
    checkpoint: str = "last"

    @property
    def spaces(self) -> TeamSpaces:
        return self.stored.teams[self.team]

    @property
    def takes_any_set(self) -> bool:
        """Whether a set may have another size than in training. In a user's network it may not."""
        return not stored_policy.needs_code(self.stored)

    @property
    def everyone(self) -> dict[str, "Trained"]:
        """All of the run's teams, with this one as it is now."""
        return {**self.teams, self.team: self}

    @property
    def as_team(self) -> Team:
        return Team(
            name=self.team,
            number=list(self.stored.teams).index(self.team),
            agent=self.agent,
            model=self.model,
            own_floats=(self.stored.options.team_settings or {}).get(self.team, {}),
            learns=False,
        )

    @property
    def all_teams(self) -> dict[str, Team]:
        return {name: x.as_team for name, x in self.everyone.items()}

    @property
    def lineup(self) -> Lineup:
        """Every member, with the weights of all teams."""
        learners = {name: x.members.learner for name, x in self.everyone.items()}
        return Lineup(self.members.seed, self.members.hyper, learners)

    def member(self, number: int) -> BoundMember:
        member = index_tree(self.members, weights.check_member(self.arrays, number))
        member = member._replace(hyper=jax.device_get(self.as_team.floats(member.hyper)))
        agent, model = self.as_team.bind(member)
        scalers, reward_scaler = jax.device_get((model.scalers, model.reward_scaler))
        model = dataclasses.replace(model, scalers=scalers, reward_scaler=reward_scaler)
        return BoundMember(agent, model, member.learner.params)

    def with_params(self, number: int, params: Params) -> "Trained":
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
    """One team of a stored run. Without `needs_team`, it is by default the scored one."""
    run = runs.open_run(directory.absolute(run_dir))
    team = run.choose_team(team if needs_team else team or run.scored_team)
    arrays = weights.of_run(run.folder, checkpoint, run.teams)
    teams = {
        name: _load(run, name, weights.of_team(arrays, name), code, platform) for name in run.teams
    }
    return dataclasses.replace(teams[team], teams=teams, checkpoint=str(checkpoint))


def from_arrays(
    run: StoredRun, team: str | None, arrays: weights.Weights, code: Code, platform: str
) -> Trained:
    """One team of a run whose arrays are at hand, with the real network."""
    teams = {
        name: from_code(run, name, weights.of_team(arrays, name), code, platform)
        for name in run.teams
    }
    return dataclasses.replace(teams[run.choose_team(team)], teams=teams)


def with_code(run: Trained, platform: str) -> Trained:
    """With the real network. A stored policy function has no logits."""
    if not isinstance(run.model, StoredModel):
        return run
    everyone = run.everyone.items()
    teams = {name: from_code(x.stored, name, x.arrays, x.code, platform) for name, x in everyone}
    return dataclasses.replace(teams[run.team], teams=teams)


def _load(run: StoredRun, team: str, arrays: weights.Weights, code: Code, platform: str) -> Trained:
    """A network of the user's comes from the stored policy function, unless its class is given."""
    path = run.folder / stored_policy.file_name(team)
    if stored_policy.needs_code(run) and code.agent is None and code.network is None:
        if data := stored_policy.read(path):
            try:
                return _from_stored(run, team, arrays, code, StoredNetwork(data))
            except UsageError:
                raise
            except Exception as error:
                warn(f"This JAX cannot load {path.name} ({usercode.summarize(error)}).")
        elif run.stores_policy and not code.trust:
            raise UsageError(
                f"{path} is missing or damaged. Restore it from a copy, "
                "give load_policy the class as network= or agent=, or allow importing the code "
                "that config.json names with --trust_code (trust_code=True)."
            )
    return from_code(run, team, arrays, code, platform)


def from_code(
    run: StoredRun, team: str, arrays: weights.Weights, code: Code, platform: str
) -> Trained:
    """A team with the real network, for which a custom one's code is imported if it is trusted."""
    flags = run.flags | {"network": _find(run, "network", code.network, code.trust)}
    if run.own_network:
        cls, _ = agents.find(_find(run, "agent", code.agent, code.trust))
        agent = settings.make(cls, flags)
    else:
        agent = _for_acting(_base_of(run), flags)
    model = agent.model(run.teams[team].observation, run.teams[team].action, platform)
    params, state = nested(arrays, PARAMS), None
    if run.own_network:
        params, state = state_shapes(agent, model, index_tree(nested(arrays, "hyper"), 0))
        params, state = filled(params, PARAMS, arrays), filled(state, STATE, arrays)
    arrays = _with_all_moments(agent, model, arrays)
    members = _members(run, agent, model, arrays, params=params, state=state)
    return Trained(run, team, arrays, code, agent, model, members)


def _from_stored(
    run: StoredRun, team: str, arrays: weights.Weights, code: Code, network: StoredNetwork
) -> Trained:
    agent = _for_acting(StoredAgent, run.flags)
    if run.base_agent != agents.OTHER:
        agent = agent.replace(stored_range=_for_acting(_base_of(run), run.flags).value_range)
    model = StoredModel.of(network, run.teams[team].observation, run.teams[team].action)
    arrays = _with_all_moments(agent, model, arrays)
    for name, x in network.arrays.items():
        if name not in arrays or arrays[name].shape[1:] != x.shape:
            raise UsageError(
                f"The stored policy in {run.folder} does not fit this checkpoint, at {name}. Give "
                "load_policy the class that trained it, as network= or agent=."
            )
    others = {name: arrays[name] for name in network.arrays if not name.startswith(PARAMS)}
    members = _members(run, agent, model, arrays, params=nested(arrays, PARAMS), state=others)
    return Trained(run, team, arrays, code, agent, model, members)


def _find(run: StoredRun, role: str, given: object, trust_code: bool | None) -> object:
    """The run's "agent" or "network": as given, as this process knows it, or by its name."""
    name = run.flags[role]
    if given is not None:
        return given
    if not name.startswith(usercode.IN_MEMORY):
        run.require_trust({role: name}, trust_code)
        return name
    if known := stored_policy.defined_here.get(run.sources.get(role, "")):
        return known
    raise UsageError(
        f"This needs the run's {role}, '{name}', which was passed to rl.train as an object. "
        f"Define it again, and give it to rl.load_policy as {role}=..."
    )


def _base_of(run: StoredRun) -> type[Agent]:
    if run.base_agent not in agents.AGENTS:
        raise runs.damaged(run.folder, "'base_agent' is wrong")
    return agents.AGENTS[run.base_agent]


def _for_acting(cls: type[Agent], flags: Json) -> Agent:
    """Only the settings that shape a policy. A subclass may have had other rules for the rest."""
    groups = "Network", "Normalisers"
    kept = (n for n, x in settings.describe(cls).items() if x.group in groups and not x.sweepable)
    return settings.make(cls, {name: flags[name] for name in kept if name in flags})


def _with_all_moments(agent: Agent, model: Model, arrays: weights.Weights) -> weights.Weights:
    """The arrays, with no samples in the moments that the run has yet to collect."""
    shapes = named(normalizers.shapes(agent, model.observation_space), MOMENTS)
    count = len(arrays["step"])
    absent = filter(may_be_absent, shapes)
    return {name: np.zeros((count, *shapes[name].shape), np.float32) for name in absent} | arrays


def _members(
    run: StoredRun,
    agent: Agent,
    model: Model,
    arrays: weights.Weights,
    params: Params,
    state: AgentState,
) -> TeamMember:
    hyper, fields = nested(arrays, "hyper"), settings.describe(type(agent))
    moments = filled(normalizers.shapes(agent, model.observation_space), MOMENTS, arrays)
    return TeamMember(
        seed=run.flags["seed"] + np.arange(len(arrays["step"])) % run.flags["num_seeds"],
        hyper={n: x for n, x in hyper.items() if n in fields or n.startswith(ENV_PREFIX)},
        learner=LearnerState.for_acting(params, moments, state),
    )
