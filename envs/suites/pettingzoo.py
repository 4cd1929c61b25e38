"""The envs that PettingZoo and mpe2 register, under names such as `connect_four_v3`."""

import functools
import importlib.util

from jaxrl_e2e.core.types import Env
from jaxrl_e2e.envs import adapters
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.system.errors import require


def _specs() -> dict[str, tuple[str, object]]:
    """Each env's API and its spec. One that has both is run in parallel."""
    package = require("pettingzoo", "multiagent")
    if importlib.util.find_spec("mpe2"):
        require("mpe2", "multiagent")
    registries = {"aec": package.aec_registry, "parallel": package.parallel_registry}
    return {
        spec.name + ("" if spec.version is None else f"_v{spec.version}"): (api, spec)
        for api, registry in registries.items()
        for spec in registry.values()
    }


def names() -> list[str]:
    return list(_specs())


def make(name: str, options: EnvOptions) -> Env:
    factory = functools.partial(require("pettingzoo", "multiagent").make, *_specs()[name])
    return adapters.adapt(factory, f"pettingzoo/{name}", options)
