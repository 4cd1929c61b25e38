"""From what the user gave to a `Config`.

Values come in layers, and a later one wins: a stored run or else a preset, the agent's own values,
and the given flags. JAX's devices must be set up first, since envs and users' files may start it.
"""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxrl_e2e.agents import registry as agents
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.backend import xla_options
from jaxrl_e2e.config import (
    defaults,
    demonstrations,
    flagfiles,
    inheritance,
    presets,
    resume,
    sources,
)
from jaxrl_e2e.config.config import Config, hyper_of
from jaxrl_e2e.config.demonstrations import Logs
from jaxrl_e2e.config.options import Options, env_options, platform_of
from jaxrl_e2e.config.stored import METADATA, StoredRun
from jaxrl_e2e.core import schedules, sets, settings
from jaxrl_e2e.core.settings import Json, Values
from jaxrl_e2e.core.spaces import WORLD_KEY
from jaxrl_e2e.envs import adapters
from jaxrl_e2e.envs import registry as envs
from jaxrl_e2e.envs.suites import foreign
from jaxrl_e2e.envs.wrappers import StandardEnv
from jaxrl_e2e.system import locations, usercode
from jaxrl_e2e.system.errors import UsageError, require

MOST_MEMBERS = 2**20
# Flags that say one thing in two ways, so that either replaces the other in a layer below.
_ALTERNATIVES = {"rollout_length": "batch_size", "num_minibatches": "minibatch_size"}
_ALTERNATIVES |= {second: first for first, second in _ALTERNATIVES.items()}


class Request(NamedTuple):
    """What the user gave, unchecked.

    Attributes:
        values: Keywords, or the flags that are known without the agent.
        arguments: The rest of a command line, which must be the agent's flags.
        other_flags: The command's own, as suggestions for a misspelt one.
        weights: Sources of first weights that have been read, such as a `Policy`, by name.
        inherited: The flags of the run that the first weights come from.
        logs: The demonstrations, if they were passed from Python.
    """

    values: Mapping[str, object]
    arguments: Sequence[str] = ()
    other_flags: Sequence[str] = ()
    weights: Mapping[str, Any] = {}
    inherited: Mapping[str, object] = {}
    logs: Logs | None = None


class Given(NamedTuple):
    """A request with its agent found and its values checked.

    Attributes:
        agent: The agent as it was named or passed.
        agent_class: Its class.
        agent_values: Its arguments, and the defaults that its subclass changes.
        values: The flags.
        weights: The sources of its first weights that have been read, by name.
        inherited: The values that decide what the first weights compute.
        logs: The demonstrations, if they were passed from Python.
    """

    agent: object
    agent_class: type[Agent]
    agent_values: Values
    values: Values
    weights: Mapping[str, Any]
    inherited: Values
    logs: Logs | None = None


def read(request: Request, stored: StoredRun | None = None) -> Given:
    """Find the agent, and then check all flags, which depend on it."""
    values = settings.read_all(Options, request.values)
    agent = values.get("agent")
    if not agent and stored:
        agent = stored.flags["agent"]
        stored.require_trust({"agent": agent}, values.get("trust_code"))
    agent = agent or presets.load(values.get("preset") or presets.AUTO).get("agent")
    agent = agent or request.inherited.get("agent", "ppo")
    cls, agent_values = agents.find(agent)
    fields = settings.describe(cls)
    if clashes := sorted(fields.keys() & {*settings.describe(Options), *METADATA, "given"}):
        raise UsageError(
            f"The field {cls.__name__}.{clashes[0]} has the name of another flag. Rename it."
        )
    known = [*settings.describe(Options), *fields]
    parsed, leftovers = flagfiles.parse(request.arguments, fields)
    leftovers += [f"--{name}" for name in request.values if name not in known]
    flagfiles.refuse_leftovers(
        leftovers, lambda name: agents.unknown_flag(name, cls, [*known, *request.other_flags])
    )
    values |= settings.read_all(cls, {**request.values, **parsed})
    if stored and isinstance(agent, str):  # An edited default does not change a run under way.
        agent_values = {}
    inherited = inheritance.select(request.inherited, cls, {*values, *agent_values})
    agent_values = settings.read_all(cls, agent_values)
    return Given(agent, cls, agent_values, values, request.weights, inherited, request.logs)


def resolve(
    given: Given, stored: StoredRun | None = None, fills_accelerator: bool = False
) -> Config:
    """Layer the values, open the env, and refuse what cannot work or may not change.

    With `fills_accelerator`, `--preset=auto` may make a small run on one larger.
    """
    explicit, cls = _explicit(given, stored), given.agent_class
    with envs.naming_the_original(explicit.get("env")):
        if stored:
            for name in ("preset", "precision"):  # The run keeps what it has chosen.
                if explicit.get(name) == "auto":
                    del explicit[name]
            base = _stored_values(stored, explicit, cls)
            if isinstance(explicit.get("env"), str):
                explicit["env"] = envs.full_name(explicit["env"], stored.flags["env"])
            return _build(given, base, explicit, None, stored)
        chosen = defaults.choose(given.inherited | explicit, cls, fills_accelerator)
        explicit.pop("preset", None)
        base = without_alternatives(chosen.values, explicit)
        config = _build(given, base, explicit, chosen.env, stored)
        return dataclasses.replace(config, choices=chosen.choices)


def _explicit(given: Given, stored: StoredRun | None) -> Values:
    """The values that the user has set, with names and paths that hold in any directory."""
    flags = dict(given.values, agent=agents.name_of(given.agent, given.agent_class))
    if isinstance(pair := flags.get("env"), tuple) and len(pair) == 2:
        flags["env"], flags["env_params"] = pair
    if "init_from" in flags:
        flags["init_from"] = tuple(map(locations.absolute, flags["init_from"]))
    if flags.get("demonstrations"):
        flags["demonstrations"] = demonstrations.absolute(flags["demonstrations"])
    if os.sep in (python := flags.get("env_python") or ""):
        flags["env_python"] = os.path.abspath(os.path.expanduser(python))
    if "env" in flags and flags.get("env_python", stored and stored.flags["env_python"]):
        flags["env"] = foreign.name_under_other_python(flags["env"])
    if frozen := flags.get("frozen_teams"):
        flags["frozen_teams"] = frozen_sources(frozen)
    explicit = without_alternatives(given.agent_values, flags) | flags
    return {name: x for name, x in explicit.items() if x is not None}  # None leaves it open.


def frozen_sources(given: Any) -> dict[str, str]:
    if not all(isinstance(source, str | os.PathLike) and source for source in given.values()):
        raise UsageError("""--frozen_teams takes a path for each team, as '{"prey": "runs/a"}'.""")
    return {team: locations.absolute(os.fspath(source)) for team, source in given.items()}


def without_alternatives(below: Values, above: Values) -> Values:
    """A layer without the flags that one above it says in the other way."""
    return {name: x for name, x in below.items() if _ALTERNATIVES.get(name) not in above}


def _stored_values(stored: StoredRun, explicit: Values, cls: type[Agent]) -> Values:
    stored.require_trust(stored.flags, explicit.get("trust_code"), given=explicit)
    resume.check_flags(stored, explicit)
    return settings.values_of(stored.options) | settings.read_all(cls, stored.flags)


def _build(
    given: Given, base: Values, explicit: Values, env: StandardEnv | None, stored: StoredRun | None
) -> Config:
    values = defaults.layered(base, given.inherited | explicit)
    options, agent = settings.select(Options, values), settings.select(given.agent_class, values)
    source = defaults.require_env(values)
    env = env or envs.make(
        source, env_options(options, None if stored else options, agent.info_keys)
    )
    env_params = dict(env.given_params)
    if stored:
        resume.check_env_params(stored, settings.to_json(env_params))
    else:
        env.check_masks()
        _check_max_items(options, env)
    if adapters.is_live(options.env):
        options, agent = _for_live_env(options, agent, explicit, env.envs_per_simulator)
    if not stored:
        agent = _in_whole_simulators(agent, env.envs_per_simulator, explicit, options)
        is_outlasted = (agent.schedule_steps or math.inf) < options.total_steps
        if is_outlasted and "schedule_steps" not in explicit:  # The preset is for a shorter run.
            agent = agent.replace(schedule_steps=None)
    agent = agent.replace(given=frozenset(explicit), is_resumed=bool(stored))
    agent = demonstrations.with_pretraining(agent, options).resolve(env.scored)
    if not isinstance(agent, Agent) or agent.hidden_sizes is None:
        name = given.agent_class.__name__
        raise UsageError(f"{name}.resolve must return the agent from super().resolve(env).")
    if (atoms := given.inherited.get("num_atoms", 1)) != 1 and vars(agent)["num_atoms"] == 1:
        raise UsageError(
            f"The first weights have --num_atoms={atoms}, which --hindsight cannot have. Start "
            "from a run with --num_atoms=1, or give its rl.rollout as --demonstrations."
        )
    demonstrations.check_env(agent, options, env)
    agent = agent.replace(precision=agent.precision_on(platform_of(options)))
    if options.central_critic and not (agent.has_critic and WORLD_KEY in (agent.critic_obs or ())):
        raise UsageError(
            f"--central_critic needs an agent with a critic, such as ppo, impala or sac, and any "
            f"--critic_obs must include {WORLD_KEY}."
        )
    log_every = options.log_every or -(-options.total_steps // (20 if env.has_turns else 100))
    options = dataclasses.replace(
        options, log_every=log_every or None, team=env.scored_team or None
    )
    if env.has_turns and "eval_episodes" not in values:
        options = dataclasses.replace(options, eval_episodes=16 if env.is_hosted else 512)

    names = {"env": envs.full_name(options.env), "network": usercode.name_of(agent.network)}
    names["optimizer"] = usercode.name_of(agent.optimizer)
    flags = settings.values_of(options) | settings.values_of(agent) | {"env_params": env_params}
    agent_code = given.agent if isinstance(given.agent, str) else given.agent_class
    code = {"env": options.env, "agent": agent_code, "network": agent.network}
    code["optimizer"] = agent.optimizer
    arguments = {"env_kwargs": values["env_kwargs"], "env_params": env_params}
    inherited = _unusual(given.inherited, base, given.agent_class)
    own = {*explicit, *inherited, "preset"}
    timeline = stored and stored.extended_timeline
    config = Config(
        options=options,
        agent=agent,
        env=env,
        flags=settings.to_json(flags | names),
        from_preset=[] if stored else [name for name in base if name not in own],
        stored=stored,
        sources=sources.hash_objects(code, arguments),
        source_files=sources.files_of(code, arguments),
        original_note="" if stored else envs.original_note(given.values.get("env")),
        given_weights=given.weights,
        given_logs=given.logs,
        inherited=inherited,
        extension=schedules.Timeline(**timeline) if timeline else None,
    )
    _check_limits(config)
    return config


def _check_max_items(options: Options, env: StandardEnv) -> None:
    if options.max_items and options.max_items not in sets.sizes(env.frame_space):
        raise UsageError(
            "--max_items needs a Gymnasium Sequence in the observation. An rl.Set has its own."
        )


def _unusual(inherited: Values, preset: Values, cls: type[Agent]) -> Json:
    """The inherited values that the run would not have had anyway."""
    described = settings.describe(Options) | settings.describe(cls)
    usual = {name: preset.get(name, described[name].default) for name in inherited}
    return settings.to_json({name: x for name, x in inherited.items() if x != usual[name]})


def _has_members(options: Options, agent: Agent) -> bool:
    """Whether seeds or a sweep make more than one."""
    return options.num_seeds > 1 or any(len(values) > 1 for values in hyper_of(agent).values())


def _in_whole_simulators(agent: Agent, size: int, explicit: Values, options: Options) -> Agent:
    """A vector env of a fixed size sets the default number of envs."""
    if agent.num_envs % size and "num_envs" in explicit:
        raise UsageError(
            f"Each of this env's simulators has {size} envs, so --num_envs={agent.num_envs} must "
            f"be a multiple of {size}."
        )
    has_copies = _has_members(options, agent) or options.eval_every
    if options.env == foreign.EDITOR and (has_copies or explicit.get("num_envs", size) != size):
        raise UsageError(
            "The editor runs one scene. For more seeds, envs or --eval_every, build a player."
        )
    is_default = size > 1 and "num_envs" not in explicit
    return agent.replace(num_envs=size) if is_default else agent


def _for_live_env(
    options: Options, agent: Agent, explicit: Values, size: int
) -> tuple[Options, Agent]:
    """One env, or a vector env of this size, plays the steps that the preset has for more."""
    needs_copies = ("num_envs" in explicit and agent.num_envs != size) or _has_members(
        options, agent
    )
    if needs_copies or options.env_workers or options.eval_every:
        raise UsageError(
            "An env instance cannot be copied. For more envs, seeds or workers, or for "
            "evaluation, pass a factory, such as lambda: gymnasium.make(...)."
        )
    if agent.rollout_length and "rollout_length" not in explicit and not agent.batch_size:
        agent = agent.replace(rollout_length=max(agent.rollout_length * agent.num_envs // size, 1))
    return dataclasses.replace(options, env_workers=0, eval_every=0), agent.replace(num_envs=size)


def _check_limits(config: Config) -> None:
    options, members = config.options, config.num_members
    for team in config.env.teams:  # Each must take the agent.
        config.for_team(team)
    if members > MOST_MEMBERS:
        raise UsageError(
            f"The seeds and sweeps make {members:,} members; the limit is {MOST_MEMBERS:,}."
        )
    if options.seed + options.num_seeds > 2**31:
        raise UsageError("Seeds must stay below 2**31. Lower --seed.")
    if config.num_updates >= 2**31:
        raise UsageError(
            f"--total_steps={options.total_steps} makes {config.num_updates:,} updates; the limit "
            "is 2**31 - 1. Lower it, or raise --num_envs."
        )
    if options.wandb:
        require("wandb", "wandb")
    if options.xla_options:
        xla_options.check(options.xla_options)
    if options.target and not options.dry_run:
        raise UsageError("--target only compiles, so it needs --dry_run.")
