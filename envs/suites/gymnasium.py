"""Envs that are registered with Gymnasium."""

import functools
import sys
from typing import Any

from jaxrl_e2e.core.types import Env
from jaxrl_e2e.envs import adapters
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.system import usercode


def names() -> list[str]:
    import gymnasium

    return list(gymnasium.registry)


def make(name: str, options: EnvOptions) -> Env:
    """Open an env. Its name may start with a module that registers it: `ale_py:ALE/Pong-v5`."""
    import gymnasium

    if ":" in name:  # Gymnasium would import it unchecked.
        usercode.import_module(name.partition(":")[0])
    spec = gymnasium.registry.get(name, name)  # So that workers know what a script registered.
    factory: object = functools.partial(gymnasium.make, spec, disable_env_checker=True)
    if "vectorization_mode" in options.kwargs:
        native_modes = None, "vector_entry_point", gymnasium.VectorizeMode.VECTOR_ENTRY_POINT
        is_native = options.kwargs["vectorization_mode"] in native_modes
        clips = is_native and _vector_env_clips(name)
        defaults: dict[str, Any] = {adapters.CLIPPING: False} if clips else {}
        factory = functools.partial(gymnasium.make_vec, spec, **defaults)
    return adapters.adapt(factory, f"gymnasium/{name}", options)


def _vector_env_clips(name: str) -> bool:
    """Whether the env's native vector class would make its score a count of rewards, unasked."""
    from gymnasium.envs import registration

    namespace, bare, version = registration.parse_env_id(name.rpartition(":")[2])
    if version is None:
        version = registration.find_highest_version(namespace, bare)
    spec = registration.registry.get(registration.get_env_id(namespace, bare, version))
    if spec is None or spec.vector_entry_point is None or adapters.CLIPPING in spec.kwargs:
        return False
    entry = spec.vector_entry_point
    creator = registration.load_env_creator(entry) if isinstance(entry, str) else entry
    return adapters.CLIPPING in usercode.arguments_of(creator)


def is_registered_by_user(name: str) -> bool:
    """Whether Gymnasium has an env of this name that it does not ship."""
    spec = sys.modules["gymnasium"].registry.get(name) if "gymnasium" in sys.modules else None
    if spec is None:
        return False
    entry = spec.entry_point
    module = entry if isinstance(entry, str) else getattr(entry, "__module__", "")
    return not module.startswith("gymnasium.")


def entry_point(name: str) -> object:
    """What builds an env that Gymnasium does not ship: a class, a function or a reference."""
    import gymnasium

    bare = name.rpartition(":")[2]
    return gymnasium.registry[bare].entry_point if is_registered_by_user(bare) else bare


def can_render(name: str) -> bool:
    """Whether the env takes `render_mode="rgb_array"`, as far as that can be told unbuilt."""
    from gymnasium.envs import registration

    entry = getattr(registration.registry.get(name), "entry_point", None)
    creator = registration.load_env_creator(entry) if isinstance(entry, str) else entry
    modes = getattr(creator, "metadata", {}).get("render_modes", ["rgb_array"])
    return "rgb_array" in modes and (creator is None or usercode.accepts(creator, "render_mode"))
