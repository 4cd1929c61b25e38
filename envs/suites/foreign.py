"""Envs that run under another interpreter: the user's, `gym/NAME`, and `unity/PATH`."""

import dataclasses
import os
import sys
from pathlib import Path

from jaxrl_e2e.core.types import Env
from jaxrl_e2e.envs.host import python, remote, unity_scene
from jaxrl_e2e.envs.host.simulators import Factory
from jaxrl_e2e.envs.options import EnvOptions
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError, refuse_unknown

GYM, UNITY, EDITOR = "gym/", "unity/", "unity/editor"


def full_name(name: str) -> str | None:
    """The name that a run stores for a `gym/` or `unity/` name. None for any other."""
    if name.startswith(UNITY) and name != EDITOR and not usercode.is_reference(name):
        return UNITY + os.path.abspath(os.path.expanduser(name.removeprefix(UNITY)))
    return name if name == EDITOR or (name.startswith(GYM) and ".py:" not in name) else None


def name_under_other_python(env: object) -> object:
    """What a name means with `--env_python`, whose registry is not ours."""
    if not isinstance(env, str) or usercode.is_reference(env) or full_name(env):
        return env
    return GYM + env.removeprefix("gymnasium/")


def make(name: str, options: EnvOptions) -> Env:
    """Open the env with this full name under `options.python`."""
    if name.startswith(usercode.IN_MEMORY):
        raise UsageError(
            "Another interpreter cannot be given an object. Name the env as file.py:attr."
        )
    reference, file = str(name_under_other_python(name)), name.rpartition(":")[0]
    kwargs, first = dict(options.kwargs), options.first_index
    if name.startswith(UNITY):
        reference, first = f"{unity_scene.__file__}:Scene", first + 1000 * options.seed
        refuse_unknown("env argument", kwargs, usercode.arguments_of(unity_scene.Scene)[1:-1])
        kwargs["path"] = _player(name, options)
    elif file.endswith(".py") and not os.path.isfile(file):
        raise UsageError(f"There is no file {file}. Check the path before the colon.")
    builder = remote.Builder(options.python or sys.executable, reference)
    server = builder.server()
    arguments = python.call_with_timeout(
        name, "constructor", lambda: server.ask("arguments"), options.timeout
    )
    factory = Factory(
        builder,
        kwargs,
        first_index=first if "env_index" in arguments else None,
        takes_num_envs="num_envs" in arguments and "num_envs" not in kwargs,
    )
    options = dataclasses.replace(options, workers=0) if name == EDITOR else options
    sample = python.build_sample(name, factory, factory.takes_num_envs, options)
    try:
        return python.make(name, sample, factory, options)
    finally:
        sample.close()


def _player(name: str, options: EnvOptions) -> str | None:
    if options.python is None:
        raise UsageError(
            "Unity's client needs Python 3.10.1 to 3.10.12. Install mlagents-envs under one, and "
            "give that as --env_python=PATH."
        )
    path = Path(name.removeprefix(UNITY))
    if name != EDITOR and not any(x.name.startswith(path.name) for x in path.parent.glob("*")):
        raise UsageError(f"There is no Unity player {path}. Give its path, or --env={EDITOR}.")
    return None if name == EDITOR else str(path)
