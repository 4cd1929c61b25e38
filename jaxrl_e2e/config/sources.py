"""Hashes of the user's code, by which one version of it is told from another."""

import hashlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path

from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Values
from jaxrl_e2e.envs import registry as envs
from jaxrl_e2e.system import fingerprints, imports, usercode

SourceFiles = dict[str, dict[str, str]]  # By flag, and then by the name of a file.
OBJECT = "object"  # In place of that name, for what was passed from Python.


def hash_objects(code: Mapping[str, object], arguments: Mapping[str, Values]) -> dict[str, str]:
    """A hash of each of the user's objects that a config cannot hold.

    Args:
        code: The env, agent and network, by the name of their flag.
        arguments: The values of `env_kwargs` and `env_params`, by the name of their flag.
    """
    hashes = {}
    for name, thing in code.items():
        reference = usercode.name_of(thing)
        if reference.startswith(usercode.IN_MEMORY):
            hashes[name] = fingerprints.of(thing)
        elif usercode.is_reference(reference) and (digest := usercode.file_hash(reference)):
            hashes[name] = digest
    for flag, values in arguments.items():
        objects = {key: x for key, x in values.items() if not settings.fits_json(x)}
        hashes |= {f"{flag}.{key}": fingerprints.of(x) for key, x in objects.items()}
    return hashes


def files_of(code: Mapping[str, object], arguments: Mapping[str, Values]) -> SourceFiles:
    """For each of the user's objects, the hashes of the user's modules that it is made of."""
    things = {flag: envs.code_of(x) if flag == "env" else x for flag, x in code.items()}
    files = {flag: _files_of(thing) for flag, thing in things.items()}
    for flag, values in arguments.items():
        objects = {key: x for key, x in values.items() if not settings.fits_json(x)}
        files |= {f"{flag}.{key}": _files_of_object(x) for key, x in objects.items()}
    return {flag: hashes for flag, hashes in files.items() if hashes}


def _files_of(thing: object) -> dict[str, str]:
    reference = usercode.name_of(thing)
    if reference.startswith(usercode.IN_MEMORY):
        return {} if isinstance(thing, str) else _files_of_object(thing)
    if not usercode.is_reference(reference):
        return {}
    source = reference.rpartition(":")[0]
    installed = usercode.file_hash(reference)  # What that imports is not followed.
    return _files_in(source) or (
        {imports.Module(source, Path()).file_name: installed} if installed else {}
    )


def _files_of_object(thing: object) -> dict[str, str]:
    hashes = {OBJECT: fingerprints.of(thing)}
    for name in sorted(fingerprints.modules_of(thing)):
        is_file = name.startswith(usercode.FILE_MODULE)
        hashes |= _files_in(str(sys.modules[name].__file__) if is_file else name)
    return hashes


def _files_in(source: str) -> dict[str, str]:
    """Of a file by its path, or of a module by its name."""
    if source.endswith(".py"):
        modules = [imports.Module.of_file(Path(source))] if Path(source).is_file() else []
    else:
        modules = list(imports.find(source, Path.cwd()))
    helpers = [helper for module in modules for helper in imports.helpers_of(module)]
    return {module.file_name: imports.hash_file(module.path) for module in (*modules, *helpers)}


def object_name(flag: str) -> str:
    return f"the {flag} object"


def edited(before: SourceFiles, now: SourceFiles) -> list[str]:
    """What differs between two versions, as messages name it."""
    names = (
        object_name(flag) if name == OBJECT else name
        for flag, hashes in now.items()
        for name, new in hashes.items()
        if before.get(flag, {}).get(name, new) != new
    )
    return list(dict.fromkeys(names))


def digest(hashes: Mapping[str, object]) -> str:
    """A short name for one version."""
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()[:8]
