"""From what a user names or passes to an env that the program can run."""

import contextlib
import functools
import importlib.util
import inspect
import re
from collections.abc import Mapping
from typing import Any

from jaxrl_e2e import usercode
from jaxrl_e2e.envs import envpool_env, gymnax_env, jumanji_env, navix_env, python_env
from jaxrl_e2e.envs.simulators import Factory
from jaxrl_e2e.envs.standard import Standard, standardize
from jaxrl_e2e.errors import RunError, UsageError, install_hint, unknown
from jaxrl_e2e.types import Env


def _gymnasium_names() -> list[str]:
    import gymnasium

    return list(gymnasium.registry)


# In the order in which a bare name is looked up, with the extra that each needs.
_SOURCES = {
    "gymnax": (gymnax_env.names, None),
    "envpool": (envpool_env.names, "envpool"),
    "gymnasium": (_gymnasium_names, None),
    "jumanji": (jumanji_env.names, "suites"),
    "navix": (navix_env.names, "suites"),
}


def full_name(env: Any) -> str:
    """The name that a run stores: with its source's prefix, or a reference to the user's code."""
    if not isinstance(env, str):
        return usercode.name_of(env[0] if isinstance(env, tuple) else env)
    prefix, _, bare = env.partition("/")
    if env.startswith(usercode.IN_MEMORY) or (
        usercode.is_reference(env) and (".py" in env or prefix not in _SOURCES)
    ):
        return usercode.absolute(env)
    if prefix in _SOURCES:
        known = _SOURCES[prefix][0]()
        if bare not in known and not (prefix == "gymnasium" and ":" in bare):
            raise unknown("env", bare, known, f"{prefix}/")
        return env
    known, absent = [], []
    for source, (names, extra) in _SOURCES.items():
        if extra and importlib.util.find_spec(source) is None:
            absent.append(source)
        elif env in (own := names()) or (source == "gymnasium" and ":" in env):
            return f"{source}/{env}"
        else:
            known += own
    message = str(unknown("env", env, known)) if len(known) else ""
    if "Did you mean" not in message:
        message = f"Unknown env '{env}'. Name one such as CartPole-v1, or your own as file.py:attr."
    if "envpool" in absent and re.search(r"-v\d+$", env):
        message += f" If it is an Atari or MuJoCo env, it needs EnvPool. {install_hint('envpool')}"
    raise UsageError(message)


def family(name: str) -> str | None:
    """The family that has presets of its own, where the name tells."""
    source, _, bare = name.partition("/")
    if source == "envpool":
        return envpool_env.family(bare)
    return "minatar" if source == "gymnax" and bare.endswith("-MinAtar") else None


def render_arguments(name: str) -> dict[str, str]:
    """The arguments that make an env draw pictures, if it takes any."""
    source, _, bare = name.partition("/")
    if source == "gymnasium":
        import gymnasium

        entry = getattr(gymnasium.registry.get(bare), "entry_point", None)
        target = (
            gymnasium.envs.registration.load_env_creator(entry) if isinstance(entry, str) else entry
        )
        draws = "rgb_array" in getattr(target, "metadata", {}).get("render_modes", ["rgb_array"])
        draws &= target is None or _takes(target, "render_mode")
    else:
        draws = (
            source == "envpool"
            or source not in _SOURCES
            and _takes(usercode.load(name), "render_mode")
        )
    return {"render_mode": "rgb_array"} if draws else {}


def _takes(target: Any, argument: str) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        if any(p.kind is p.VAR_KEYWORD for p in inspect.signature(target).parameters.values()):
            return True
    return argument in gymnax_env.arguments_of(target)


def is_live(env: Any) -> bool:
    """Whether this is one Python env, of which there can be no copies."""
    built = hasattr(env, "step") and not isinstance(env, type)
    return built and not gymnax_env.is_gymnax(env) and not _suite_adapter(env)


def make(
    env: Any,
    kwargs: Mapping[str, Any],
    info_keys: tuple[str, ...] = (),
    agent_index: bool = False,
    first_index: int = 0,
) -> Standard:
    """`env` is a full name, a factory or an instance. `env_index` counts from `first_index`."""
    name = full_name(env)
    try:
        inner = _build(
            env if not isinstance(env, str) else name, name, kwargs, info_keys, first_index
        )
        inner.info_keys = info_keys
        return standardize(inner, agent_index)
    except (UsageError, RunError):
        raise
    except Exception as error:
        given = f" with the arguments {dict(kwargs)}" if kwargs else ""
        raise UsageError(
            f"The env {name} cannot be built{given}: {usercode.summarize(error)}"
        ) from error


def _build(
    env: Any, name: str, kwargs: Mapping[str, Any], info_keys: tuple[str, ...], first_index: int
) -> Env:
    source, _, bare = name.partition("/")
    if isinstance(env, str) and source in _SOURCES:
        if source == "envpool":
            return envpool_env.make(bare, kwargs, info_keys)
        if source != "gymnasium":
            adapters = {"gymnax": gymnax_env, "jumanji": jumanji_env, "navix": navix_env}
            return adapters[source].make(bare, kwargs)
        import gymnasium

        # The spec, so that workers know of an env that a script registered.
        spec = gymnasium.registry.get(bare, bare)
        env = functools.partial(gymnasium.make, spec, disable_env_checker=True)
    target = usercode.load(env) if isinstance(env, str) else env
    if isinstance(target, type) or (callable(target) and not hasattr(target, "reset")):
        return _from_factory(env, target, name, kwargs, info_keys, first_index)
    if is_live(target):
        if isinstance(env, str) or kwargs:
            raise UsageError(
                f"{name} is an env that is already built. Give its class or a factory."
            )
        return python_env.bridge(name, target, Factory(lambda: _Borrowed(target), {}), info_keys)
    return _on_device(target, name, kwargs, [])


def _from_factory(
    env: Any,
    target: Any,
    name: str,
    kwargs: Mapping[str, Any],
    info_keys: tuple[str, ...],
    first_index: int,
) -> Env:
    arguments = gymnax_env.arguments_of(target)
    passed = {key: value for key, value in kwargs.items() if _takes(target, key)}
    rest = {key: value for key, value in kwargs.items() if key not in passed}
    if "env_index" in kwargs:
        raise UsageError(
            "env_index is given to each env by the trainer. Leave it out of --env_kwargs."
        )
    if _wants_dict(target, arguments, passed, rest):
        passed, rest = {**passed, arguments[0]: rest}, {}
    factory = Factory(env, passed, first_index if "env_index" in arguments else None)
    try:
        sample = factory(0)
    except TypeError:
        for key in rest:  # A misspelt argument is the likelier cause of a missing one.
            raise unknown("env argument", key, arguments) from None
        raise
    if not is_live(sample):
        return _on_device(sample, name, rest, arguments)
    try:
        for key in rest:
            raise unknown("env argument", key, arguments)
        return python_env.bridge(name, sample, factory, info_keys)
    finally:
        getattr(sample, "close", lambda: None)()


def _wants_dict(
    target: Any, arguments: list[str], passed: Mapping[str, Any], rest: Mapping[str, Any]
) -> bool:
    """An env in RLlib's style takes its settings as one dict."""
    if arguments[:1] not in (["config"], ["env_config"]) or arguments[0] in passed:
        return False
    default = inspect.signature(target).parameters[arguments[0]].default
    return bool(rest) or default is inspect.Parameter.empty


def _suite_adapter(env: Any) -> Any:
    homes = {cls.__module__.partition(".")[0] for cls in type(env).__mro__}
    return (
        jumanji_env.JumanjiEnv
        if "jumanji" in homes
        else navix_env.NavixEnv
        if "navix" in homes
        else None
    )


def _on_device(made: Any, name: str, kwargs: Mapping[str, Any], arguments: list[str]) -> Env:
    env, params = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if gymnax_env.is_gymnax(env):
        params = env.default_params if params is None else params
        return gymnax_env.GymnaxEnv(env, gymnax_env.with_values(params, kwargs, arguments))
    for key in kwargs:
        raise unknown("env argument", key, arguments)
    if isinstance(env, Env):
        return env
    if adapter := _suite_adapter(env):
        return adapter(env)
    raise UsageError(
        f"{name} gives a {type(made).__name__}, not an env. It must give a gymnax, Gymnasium or "
        "PettingZoo parallel env, or a subclass of jaxrl_e2e.Env."
    )


class _Borrowed:
    """A live env stays open, since its owner may use it again."""

    def __init__(self, env: Any):
        self.reset, self.step = env.reset, env.step

    def close(self) -> None:
        pass
