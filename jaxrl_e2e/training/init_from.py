"""`--init_from`: starting from the weights of other runs, or from their average."""

import functools
from collections.abc import Sequence

import jax

from jaxrl_e2e.agents import checks
from jaxrl_e2e.config import inheritance
from jaxrl_e2e.config.config import Config
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.core.types import SOLE_TEAM, Floats, Params
from jaxrl_e2e.networks.actor_critic import COST_VALUE
from jaxrl_e2e.program.learning import optimizers
from jaxrl_e2e.program.members import map_members
from jaxrl_e2e.program.state import LearnerState, State
from jaxrl_e2e.program.statistics import normalizers
from jaxrl_e2e.program.statistics.rewards import RETURNS
from jaxrl_e2e.program.team import Team
from jaxrl_e2e.program.update import Update
from jaxrl_e2e.storage import weights
from jaxrl_e2e.storage.array_names import MOMENTS, PARAMS, filled, name_in_run, named, storable
from jaxrl_e2e.storage.weights import Weights
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.streams import warn
from jaxrl_e2e.training import weight_sources


def load(config: Config, update: Update) -> Weights:
    """The first weights of each team that is frozen, or that has an `--init_from`, by name."""
    options = config.options
    starts: Weights = {}
    for team, shapes in update.shapes.teams.items():
        frozen = (options.frozen_teams or {}).get(team)
        if sources := [frozen] if frozen else options.init_from:
            try:
                mean = _mean_of(sources, config.for_team(team), shapes.params)
            except UsageError as error:
                text = str(error).replace("--init_from=", "") if frozen else str(error)
                raise UsageError(f"For the team {team}: {text}" if team else text) from error
            starts |= {name_in_run(name, team): x for name, x in mean.items()}
    return starts


def _mean_of(names: Sequence[str], config: Config, params: Params) -> Weights:
    """The sources must all fit `params`: one member's shapes."""
    team = config.flags["team"] or SOLE_TEAM
    sources = [
        (config.given_weights.get(name) or weight_sources.read(name)).of_team(name, team)
        for name in names
    ]
    for name, source in zip(names, sources, strict=True):
        check(name, source.arrays, config, params)
        _warn_of_changes(name, source.notes, config)
    return weights.mean_of([source.arrays for source in sources])


def _warn_of_changes(source: str, notes: Json, config: Config) -> None:
    """Warn if a flag, or an env with other bounds, changes what a source's weights compute."""
    names = set(inheritance.names(type(config.agent))) - {"network", "teams"}
    pairs = {
        f"--{name}": (x, config.flags[name]) for name, x in notes["flags"].items() if name in names
    }
    if divisors := notes.get("divisors"):
        now = weights.input_divisors(config.flags, config.env.observation_space)
        pairs["observations divided by"] = divisors, now
    for what, (before, now) in pairs.items():
        if before != now:
            warn(
                f"--init_from={source} was trained with {what} {settings.text_of(before)}, but "
                f"this run has {settings.text_of(now)}, so the weights will not compute what they "
                "did."
            )


def descent(config: Config) -> Json:
    """For config.json: the descent of a new run that is a job from `breed`."""
    sources = [config.given_weights.get(name) for name in config.options.init_from]
    jobs = [source.notes.get("job") for source in sources if source]
    return {"descent": jobs[0]} if len(jobs) == 1 and jobs[0] and not config.stored else {}


def start_from(update: Update, state: State, starts: Weights) -> dict[str, LearnerState]:
    """Each team's learner. If it has weights here, all members get those and a new optimiser."""

    def restart(team: Team, floats: Floats, learner: LearnerState) -> LearnerState:
        agent, start = team.agent.with_floats(floats), weights.of_team(starts, team.name)
        if not start:
            return learner
        fitting = {
            name: start[name].astype(x.dtype)
            for name, x in storable(learner, "learner").items()
            if name in start and start[name].shape == x.shape
        }
        learner = filled(learner, "learner", fitting)
        if team.learns:
            # The logs' rewards are already in the moments, unless the source has replaced those.
            is_replaced = any(name.startswith(f"{MOMENTS}.{RETURNS}") for name in fitting)
            logs = team.read_logs() if is_replaced else None
            moments = normalizers.with_logged_rewards(agent, learner.moments, logs)
            learner = learner._replace(params=agent.adopt(learner.params), moments=moments)
        optimizer = optimizers.for_agent(agent, learner.params).init()
        target = agent.init_target(learner.params)
        return checks.strongly_typed(learner._replace(optimizer=optimizer, target=target))

    floats = state.members.hyper
    return {
        name: map_members(
            functools.partial(restart, x), x.floats(floats), state.teams[name].learner
        )
        for name, x in update.teams.items()
    }


def apply(state: State, update: Update, starts: Weights) -> State:
    """A state on a mesh, with the learners of `start_from`."""
    shardings = jax.tree.map(lambda x: x.sharding, state.learners)
    restart = jax.jit(functools.partial(start_from, update), out_shardings=shardings)
    return state.with_learners(restart(state, starts))


def check(source: str, arrays: Weights, config: Config, params: Params) -> None:
    """Refuse weights that do not fit `params`, or the run's normalisers."""
    moments = normalizers.shapes(config.agent, config.env.observation_space)
    if bad := weights.not_finite(arrays):
        raise UsageError(
            f"--init_from={source} cannot be used: {bad} holds values that are not finite "
            "numbers. Leave it out, or export it again."
        )
    ours = {name: x.shape for name, x in named(params, PARAMS).items()}
    theirs = {name: x.shape for name, x in arrays.items() if name.startswith(PARAMS)}
    # A policy may gain a cost limit, or lose it.
    names = [n for n in ours.keys() | theirs.keys() if not n.startswith(f"{PARAMS}.{COST_VALUE}.")]
    if differing := sorted(n for n in names if ours.get(n) != theirs.get(n)):
        name = next((n for n in differing if n.endswith("kernel")), differing[0])
        raise UsageError(
            f"--init_from={source} has another network: {name.removeprefix(PARAMS + '.')} is "
            f"{theirs.get(name, 'absent')} there and {ours.get(name, 'absent')} here. Use "
            "the same agent, --network and --hidden_sizes, on an env with the same spaces."
        )
    standardised = [
        {name for name in names if name.startswith(f"{MOMENTS}.observation")}
        for names in (arrays, named(moments, MOMENTS))
    ]
    if standardised[0] != standardised[1]:
        flag = "normalize_booleans" if all(standardised) else "normalize_obs"
        flag = flag if len(standardised[0]) > len(standardised[1]) else f"no{flag}"
        raise UsageError(f"--init_from={source} was trained with --{flag}. Use that here too.")
