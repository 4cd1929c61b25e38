"""The env in which a trained policy plays: the run's own, or another with the same spaces."""

import dataclasses

from jaxrl_e2e.config import resume
from jaxrl_e2e.config.options import Options, env_options
from jaxrl_e2e.config.stored import TeamSpaces
from jaxrl_e2e.core import conversion, sets, settings, spaces
from jaxrl_e2e.core.info import COST
from jaxrl_e2e.envs import registry as envs
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.envs.suites import foreign
from jaxrl_e2e.envs.wrappers import StandardEnv
from jaxrl_e2e.evaluation import episodes
from jaxrl_e2e.evaluation.trained import Trained
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.streams import warn


def env_of(run: Trained, given: Options) -> tuple[object, EnvOptions]:
    """The env to play, as a name or an object, and how to open it.

    Args:
        run: Its wrappers apply. So do its env's arguments, unless the env is another.
        given: The user's flags. Only those of the env, the seed and the hardware count.
    """
    stored = run.stored.options
    source = run.code.env if given.env is None else given.env
    source = foreign.name_under_other_python(source) if given.env_python else source
    name = stored.env if source is None else envs.full_name(source, stored.env)
    used = {"env": name} if source is None else {}  # Of the stored flags.
    source = name if isinstance(source, str | None) else source
    if isinstance(source, str) and name.startswith(usercode.IN_MEMORY):
        raise UsageError(
            f"The run's env, '{name}', was passed to rl.train as an object. Name one to play, "
            "as --env=file.py:attr, or in Python pass it as env=."
        )
    if name.rpartition(":")[2] == stored.env.rpartition(":")[2]:  # Its file may have moved.
        resume.require_objects(run.stored, vars(given))
    else:
        if params := stored.env_params:
            warn(f"The run's env_params {params} are not applied to {name}. Give --env_params.")
        stored = dataclasses.replace(stored, env_kwargs=None, env_params=None, env_python=None)
    kwargs, params = given.env_kwargs or {}, given.env_params or {}
    used["env_kwargs"] = {n: x for n, x in (stored.env_kwargs or {}).items() if n not in kwargs}
    used["env_python"] = None if given.env_python else stored.env_python
    run.stored.require_trust(used, run.code.trust if given.trust_code is None else given.trust_code)
    if isinstance(params, dict):
        params = {n: x for n, x in (stored.env_params or {}).items() if n not in kwargs} | params
    options = dataclasses.replace(
        stored,
        env_kwargs=(stored.env_kwargs or {}) | kwargs,
        env_params=params,
        env_python=given.env_python or stored.env_python,
        max_items=given.max_items or stored.max_items,
        env_workers=given.env_workers,
        env_timeout=given.env_timeout,
        platform=given.platform,
        seed=given.seed,
        team=run.team or None,
        frozen_teams=None,
        team_settings=None,
        log_info=(),
        stagger_starts=False,
    )
    # Past the indices of a run that may still be training, and of its own evaluations.
    first = len(run.members.seed) * run.stored.flags["num_envs"]
    first += episodes.most_host_envs() if stored.eval_every or run.spaces.has_turns else 0
    asked = [COST] if run.stored.has_cost_limit else []
    return source, dataclasses.replace(env_options(options, given, asked), first_index=first)


def open_env(
    run: Trained, source: object, options: EnvOptions, renders: bool = False
) -> StandardEnv:
    """Open an env from `env_of`, and refuse it unless the run's policies can play it."""
    name = envs.full_name(source)
    if renders:
        cannot_import = options.python and usercode.is_reference(name)
        drawing = {} if cannot_import else envs.render_arguments(source)
        options = dataclasses.replace(options, kwargs={**options.kwargs, **drawing}, workers=0)
    env = envs.make(source, options)
    for key in env.member_params:
        if settings.to_json(env.given_params[key]) != (run.stored.options.env_params or {}).get(
            key
        ):
            raise UsageError(
                f"An evaluation takes one value or a range for the env parameter {key}, not a "
                "list or a schedule. Evaluate once for each value."
            )
    teams = env.teams
    if teams.keys() != run.stored.teams.keys():
        then, now = (", ".join(x) or "one" for x in (run.stored.teams, teams))
        raise UsageError(f"The run's teams were {then}, but {name} now has {now}.")
    for team, trained_on in run.stored.teams.items():
        _check_spaces(trained_on, teams[team], name, run.everyone[team].takes_any_set)
        teams[team].order_masks_for(trained_on.action)
    return env


def _check_spaces(trained_on: TeamSpaces, env: StandardEnv, name: str, takes_any_set: bool) -> None:
    def layout(_: str, part: spaces.Leaf) -> object:
        return part.in_set, _layout(sets.one_item(part) if takes_any_set else part)

    pairs = {
        "observation": (trained_on.frame, env.frame_space),
        "action": (
            conversion.from_json(trained_on.as_json["action"]),
            conversion.from_json(conversion.to_json(env.action_space)),
        ),
    }
    for role, (then, now) in pairs.items():
        if spaces.map_leaves(layout, then) != spaces.map_leaves(layout, now):
            raise UsageError(
                f"The policy was trained on the {role} space {then}, but {name} now has {now}. "
                "Use an env, and --env_kwargs, that keep its shapes."
            )


def _layout(part: spaces.Leaf) -> tuple[object, ...]:
    """What a network depends on. A box's bounds may change."""
    values = (part.n.tolist(), part.start.tolist()) if isinstance(part, spaces.Discrete) else ()
    return part.shape, part.stored_dtype, *values
