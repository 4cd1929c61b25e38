"""Finding an env by its name, and opening it."""

import contextlib
import dataclasses
import importlib.util
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxrl_e2e.core import references
from jaxrl_e2e.core.types import Env
from jaxrl_e2e.envs import adapters, teams
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.envs.suites import (
    brax,
    craftax,
    envpool,
    foreign,
    gymnasium,
    gymnax,
    jaxmarl,
    jumanji,
    navix,
    pettingzoo,
    pgx,
    playground,
)
from jaxrl_e2e.envs.wrappers import StandardEnv
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import RunError, Stopped, UsageError, install_hint, unknown


class Suite(NamedTuple):
    """A package of named envs.

    Attributes:
        names: Lists them.
        make: Opens one.
        extra: The extra that installs the package, unless it is always there.
        family: Gives the family of presets for a name, unless its spaces are to decide.
        module: The name by which the package is imported, if that is not its own.
    """

    names: Callable[[], list[str]]
    make: Callable[[str, EnvOptions], Env]
    extra: str | None = None
    family: Callable[[str], str | None] = lambda name: None
    module: str | None = None


# By prefix, which is also the package's name, in the order in which a bare name is looked up.
SUITES = {
    "gymnax": Suite(gymnax.names, gymnax.make),
    "envpool": Suite(envpool.names, envpool.make, "envpool", envpool.family),
    "gymnasium": Suite(gymnasium.names, gymnasium.make),
    "jumanji": Suite(jumanji.names, jumanji.make, "suites"),
    "navix": Suite(navix.names, navix.make, "suites"),
    "playground": Suite(
        playground.names, playground.make, "robotics", playground.family, "mujoco_playground"
    ),
    "brax": Suite(brax.names, brax.make, "robotics", lambda name: "brax"),
    "pgx": Suite(pgx.names, pgx.make, "games"),
    "jaxmarl": Suite(jaxmarl.names, jaxmarl.make, "games", jaxmarl.family),
    "craftax": Suite(craftax.names, craftax.make, "craftax", craftax.family),
    "pettingzoo": Suite(pettingzoo.names, pettingzoo.make, "multiagent"),
}


def make(env: object, options: EnvOptions | None = None) -> StandardEnv:
    """Open an env from its name, a factory or an instance, and refuse what is given in vain."""
    name, options = full_name(env), options or EnvOptions()
    kwargs = dict(options.kwargs)
    options = dataclasses.replace(options, kwargs=references.expand(kwargs))
    prefix, _, bare = name.partition("/")
    try:
        if options.python or foreign.full_name(name):
            inner = foreign.make(name, options)
        elif isinstance(env, str) and prefix in SUITES:
            inner = SUITES[prefix].make(bare, options)
        else:
            inner = adapters.adapt(name if isinstance(env, str) else env, name, options)
        opened = teams.with_teams(inner, options)
    except (UsageError, RunError):
        raise
    except (Exception, SystemExit) as error:
        given = f" with the arguments {kwargs}" if kwargs else ""
        why = usercode.summarize(error)
        raise UsageError(f"The env {name} cannot be built{given}: {why}") from error
    if options.given_kwargs or options.given_params is not None:
        opened.check_given(options.given_kwargs, options.given_params)
    return opened


def full_name(env: object, stored: str | None = None) -> str:
    """The name that a run stores: with its suite's prefix, or a reference to the user's code.

    A name without a prefix still means `stored`, if that is what it once chose.
    """
    if not isinstance(env, str):
        return usercode.name_of(env[0] if isinstance(env, tuple) else env)
    if name := foreign.full_name(env):
        return name
    prefix, _, bare = env.partition("/")
    is_reference = usercode.is_reference(env) and (".py" in env or prefix not in SUITES)
    if is_reference or env.startswith(usercode.IN_MEMORY):
        return usercode.absolute(env)
    if prefix in SUITES:
        known = SUITES[prefix].names()
        if bare not in known and not (prefix == "gymnasium" and ":" in bare):
            hint = _hint(bare) if prefix in ("gymnasium", "envpool") else ""
            raise UsageError(f"{unknown('env', bare, known, f'{prefix}/')}{hint}")
        return env
    if stored is not None and stored in (f"{suite}/{env}" for suite in SUITES):
        return stored
    return _look_up(env)


def _look_up(bare: str) -> str:
    if ":" in bare or gymnasium.is_registered_by_user(bare):
        return f"gymnasium/{bare}"
    if atari := _atari_hint(bare):
        raise UsageError(f"{bare} is ALE's name.{atari}")
    known: list[str] = []
    for prefix in filter(_is_installed, SUITES):
        known += (names := SUITES[prefix].names())
        if bare in names:
            on_device = f"jumanji/{bare}"  # Not tried before EnvPool, since it is slow to import.
            is_copy = prefix == "envpool" and _original_of(f"{prefix}/{bare}") == on_device
            return on_device if is_copy and _is_installed("jumanji") else f"{prefix}/{bare}"
    message = str(unknown("env", bare, known))
    if "Did you mean" not in message:
        message = (
            f"Unknown env '{bare}'. Name one such as CartPole-v1, or your own as file.py:attr."
        )
    if not _is_installed("envpool") and re.search(r"-v\d+$", bare):
        message += f" If it is an Atari or MuJoCo env, it needs EnvPool. {install_hint('envpool')}"
    raise UsageError(message + _hint(bare))


def _atari_hint(name: str) -> str:
    match = re.fullmatch(r"ALE/(\w+)-v5|(\w+?)(?:NoFrameskip|Deterministic)-v[04]", name)
    if not match:
        return ""
    return (
        f" For that game with the usual Atari preprocessing, use "
        f"--env=envpool/{match[1] or match[2]}-v5. For its raw frames, use "
        f"--env=gymnasium/ale_py:{name}."
    )


def _hint(name: str) -> str:
    """For a name that no suite has."""
    if not re.search(r"-v\d+$", name):
        return ""
    return _atari_hint(name) or (
        f" If a package registers it on import, write --env=gymnasium/PACKAGE:{name}."
    )


def _is_installed(prefix: str) -> bool:
    suite = SUITES[prefix]
    return suite.extra is None or importlib.util.find_spec(suite.module or prefix) is not None


def _original_of(name: str) -> str | None:
    """The full name of the env of which this one is a port."""
    prefix, _, bare = name.partition("/")
    if prefix == "envpool" and envpool.suite(bare) == "jumanji":
        return f"jumanji/{bare.removeprefix('Jumanji/')}"
    is_port = prefix in ("gymnax", "envpool") and bare in gymnasium.names()
    return f"gymnasium/{bare}" if is_port else None


def original_note(given: object) -> str:
    """What to say if a name without a prefix has chosen a reimplementation; else nothing."""
    if not isinstance(given, str) or (name := full_name(given)) == given:
        return ""
    original, suite = _original_of(name), name.partition("/")[0].replace("envpool", "EnvPool")
    return f"{given} is {suite}'s port here. The original is --env={original}." if original else ""


@contextlib.contextmanager
def naming_the_original(given: object) -> Iterator[None]:
    """Add the `original_note` to any error inside that concerns the env."""
    try:
        yield
    except (UsageError, RunError) as error:
        note = ""
        if re.search(r"\benv\b|envpool|mask|player|info key", str(error)):
            with contextlib.suppress(UsageError):
                note = original_note(given)
        if not note or isinstance(error, Stopped):
            raise
        raise type(error)(f"{error} {note}") from error.__cause__


def code_of(env: object) -> object:
    """The object or reference that holds an env's code, where a name stands for one."""
    if not isinstance(env, str):
        return env
    prefix, _, bare = full_name(env).partition("/")
    return gymnasium.entry_point(bare) if prefix == "gymnasium" else env


def family(name: str) -> str | None:
    """The family of envs that has presets of its own, where the full name tells."""
    prefix, _, bare = name.partition("/")
    return SUITES[prefix].family(bare) if prefix in SUITES else None


def render_arguments(env: Any) -> dict[str, str]:
    """The arguments that make an env, or the one with this full name, draw pictures."""
    prefix, _, bare = full_name(env).partition("/")
    if foreign.full_name(full_name(env)):
        renders = prefix == "gym"
    elif prefix in SUITES:
        renders = prefix in ("envpool", "pettingzoo") or (
            prefix == "gymnasium" and gymnasium.can_render(bare)
        )
    else:
        renders = usercode.accepts(
            usercode.load(env) if isinstance(env, str) else env, "render_mode"
        )
    return {"render_mode": "rgb_array"} if renders else {}
