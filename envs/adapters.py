"""From the user's class, factory or instance, in any API, to an `Env`."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl_e2e.core.types import Env
from jaxrl_e2e.envs.host import python
from jaxrl_e2e.envs.host.simulators import Factory
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.envs.suites import brax, gymnax, jaxmarl, jumanji, navix, pgx, playground
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError, refuse_unknown

CLIPPING = "reward_clipping"  # An argument of ALE's vector env, and on by default.
_ADAPTERS: dict[str, Callable[[Any, EnvOptions], Env]] = {  # By the package of a base class.
    "jumanji": jumanji.JumanjiEnv,
    "navix": navix.NavixEnv,
    "mujoco_playground": playground.PlaygroundEnv,
    "brax": brax.BraxEnv,
    "pgx": pgx.PgxEnv,
    "jaxmarl": jaxmarl.JaxMarlEnv,
}


def adapt(env: Any, name: str, options: EnvOptions) -> Env:
    """The `Env` for an object, or for a reference to one. `name` is for messages."""
    target = usercode.load(env) if isinstance(env, str) else env
    if isinstance(target, type) or (callable(target) and not hasattr(target, "reset")):
        return _from_factory(env, target, name, options)
    _refuse_clipping(target, name)
    if not is_live(target):
        return _on_device(target, name, options, options.kwargs, [])
    if isinstance(env, str) or options.kwargs:
        raise UsageError(f"{name} is an env that is already built. Give its class or a factory.")
    factory = Factory(lambda: _LeftOpen(target), {})
    return python.make(name, target, factory, dataclasses.replace(options, workers=0))


def is_live(env: object) -> bool:
    """Whether this is an instance of a Python env, of which there can be no copies."""
    is_instance = hasattr(env, "step") and not isinstance(env, type)
    return is_instance and not gymnax.is_gymnax(env) and not _adapter_for(env)


def _from_factory(
    env: str | Callable[..., object], target: Callable[..., object], name: str, options: EnvOptions
) -> Env:
    """Build one env, to learn its kind and its spaces."""
    if "env_index" in options.kwargs:
        raise UsageError(
            "env_index is given to each env by the trainer. Leave it out of --env_kwargs."
        )
    arguments = usercode.arguments_of(target)
    passed = {key: x for key, x in options.kwargs.items() if usercode.accepts(target, key)}
    rest = {key: x for key, x in options.kwargs.items() if key not in passed}
    takes_config = arguments[:1] in (["config"], ["env_config"]) and arguments[0] not in passed
    if takes_config and (rest or not _has_default(target, arguments[0])):
        passed, rest = {**passed, arguments[0]: rest}, {}  # RLlib's style: all settings in a dict.
    if _is_ale_vector(target):
        passed = {CLIPPING: False, **passed}
    factory = Factory(
        env,
        passed,
        first_index=options.first_index if "env_index" in arguments else None,
        takes_num_envs="num_envs" in arguments and "num_envs" not in passed,
    )
    # A `num_envs` with a default keeps it in the sample, which may be an env of another kind.
    needs_num_envs = factory.takes_num_envs and not _has_default(target, "num_envs")
    try:
        sample = python.build_sample(name, factory, needs_num_envs, options)
    except TypeError:  # A misspelt argument is the likelier cause of a missing one.
        refuse_unknown("env argument", rest, arguments)
        raise
    if not is_live(sample):
        return _on_device(sample, name, options, rest, arguments)
    try:
        refuse_unknown("env argument", rest, arguments)
        _refuse_clipping(sample, name)
        return python.make(name, sample, factory, options)
    finally:
        getattr(sample, "close", lambda: None)()


def _has_default(factory: Callable[..., object], argument: str) -> bool:
    return inspect.signature(factory).parameters[argument].default is not inspect.Parameter.empty


def _is_ale_vector(cls: object) -> bool:
    return any(base.__name__ == "AtariVectorEnv" for base in getattr(cls, "__mro__", ()))


def _refuse_clipping(env: object, name: str) -> None:
    """ALE does not say whether it clips. Only `gymnasium.make_vec` records its arguments."""
    inner = getattr(env, "unwrapped", env)
    if not _is_ale_vector(type(inner)):
        return
    spec = getattr(inner, "spec", None)
    if spec is not None and CLIPPING not in spec.kwargs:
        raise UsageError(
            f"{name} is ALE's vector env, which clips rewards by default, so its score would be a "
            f"count of them. Build it with {CLIPPING}=False, or with True if you want that."
        )


def _on_device(
    made: object, name: str, options: EnvOptions, rest: Mapping[str, object], arguments: list[str]
) -> Env:
    """Adapt a JAX env. `rest` are the env arguments beyond its constructor's `arguments`."""
    env, params = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if gymnax.is_gymnax(env):
        return gymnax.adapt(env, params, options, rest, arguments)
    refuse_unknown("env argument", rest, arguments)
    if isinstance(env, Env):
        return env
    if adapter := _adapter_for(env):
        return adapter(env, options)
    raise UsageError(
        f"{name} gives a {type(made).__name__}, not an env. It must give a gymnax, Gymnasium or "
        "PettingZoo env, or a subclass of jaxrl_e2e.Env."
    )


def _adapter_for(env: object) -> Callable[[Any, EnvOptions], Env] | None:
    packages = (cls.__module__.partition(".")[0] for cls in type(env).__mro__)
    return next((_ADAPTERS[package] for package in packages if package in _ADAPTERS), None)


class _LeftOpen:
    """A live env without its `close`, since its owner may use it again."""

    def __init__(self, env: Any):
        self._env, self.close = env, lambda: None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)
