"""Load a user's code from `path/to/file.py:attr` or `package.module:attr`."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl_e2e.system import imports
from jaxrl_e2e.system.errors import UsageError, first_line, unknown

IN_MEMORY = "<python> "  # Starts the stored name of an object that no reference can reach.
FILE_MODULE = "_user_"  # Starts the name of a module that was loaded by its path.
_modules: dict[tuple[object, ...], ModuleType] = {}  # By path, and the versions of its files.
_helpers: dict[str, tuple[Path, str]] = {}  # The path and hash of what they have imported.
_folders: set[str] = set()  # The folders of those files, which were added to `sys.path`.


def is_reference(name: str) -> bool:
    """Whether a name has the form `file.py:attr` or `module:attr`."""
    return name.endswith(".py") or re.search(r":[A-Za-z_][\w.]*$", name) is not None


def is_users(name: str) -> bool:
    """Whether a stored name stands for the user's code, rather than for something built in."""
    return is_reference(name) or name.startswith(IN_MEMORY)


def absolute(reference: str) -> str:
    """The same reference, valid from any working directory."""
    source, _, attr = reference.rpartition(":")
    if not source.endswith(".py") or reference.startswith(IN_MEMORY):
        return reference
    return f"{Path(source).expanduser().resolve()}:{attr}"


def name_of(thing: object) -> str:
    """The name to store for an object that was passed from Python."""
    if isinstance(thing, str):
        return absolute(thing)
    named: Any = thing if hasattr(thing, "__qualname__") else type(thing)
    module = sys.modules.get(named.__module__)
    if getattr(module, named.__qualname__, None) is thing:
        if module is not None and module in _modules.values():
            return f"{module.__file__}:{named.__qualname__}"
        if named.__module__ != "__main__":
            return f"{named.__module__}:{named.__qualname__}"
    return IN_MEMORY + named.__qualname__


def file_hash(reference: str) -> str | None:
    """A hash of the file behind a loaded reference, blind to line endings."""
    source = reference.rpartition(":")[0]
    path = source if source.endswith(".py") else getattr(sys.modules.get(source), "__file__", None)
    return imports.hash_file(Path(path)) if path and os.path.isfile(path) else None


def load(reference: str) -> Any:
    """The class, function or object that a reference names."""
    if reference.startswith(IN_MEMORY):
        raise UsageError(
            f"'{reference}' was passed to rl.train as an object, so it cannot be imported. "
            "Pass it again from Python."
        )
    if reference.endswith(".py"):
        raise UsageError(f"Name the class or function too: {reference}:NAME.")
    source, _, attr = absolute(reference).rpartition(":")
    found: object = import_module(source)
    for part in attr.split("."):
        if not hasattr(found, part):
            public = [name for name in dir(found) if not name.startswith("_")]
            raise unknown(f"name in {source}:", part, public)
        found = getattr(found, part)
        _check_home(found, reference)
    return found


def import_module(source: str) -> ModuleType:
    """A module by its name, or by the path of its file."""
    try:
        return _import_file(Path(source)) if source.endswith(".py") else _import(source)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"Importing {source} failed: {summarize(error)}") from error


def arguments_of(factory: Callable[..., object]) -> list[str]:
    """The names of the keyword arguments that a class or function declares."""
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return [parameter.name for parameter in _parameters(factory) if parameter.kind in kinds]


def accepts(factory: Callable[..., object], argument: str) -> bool:
    """Whether it takes a keyword argument, by name or as `**kwargs`."""
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in _parameters(factory))
    return takes_any or argument in arguments_of(factory)


def _parameters(factory: Callable[..., object]) -> Iterable[inspect.Parameter]:
    try:
        return inspect.signature(factory).parameters.values()
    except (TypeError, ValueError):
        return []


def place_of(error: BaseException) -> str:
    """The last line of the user's code that an exception passed through, in brackets."""
    place, trace = "", error.__traceback__
    while trace is not None:
        file = trace.tb_frame.f_code.co_filename
        if not file.startswith("<") and not imports.is_installed(file):
            place = f" ({file}, line {trace.tb_lineno})"
        trace = trace.tb_next
    return place


def summarize(error: BaseException) -> str:
    """An exception from a user's code in one line, with the place where it was raised."""
    if isinstance(error, SystemExit):
        return f"it called sys.exit({error.code!r}){place_of(error)}"
    return f"{type(error).__name__}: {first_line(error)}{place_of(error)}"


def _check_module(module: str, reference: str) -> None:
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names:
        spec = importlib.util.find_spec(top)  # A module of the user's may have taken the name.
        if spec is None or imports.in_standard_library(spec.origin or "built-in"):
            raise _not_user_code(reference, "Python's standard library")


def _check_home(found: object, reference: str) -> None:
    """A module of the user's also holds all that it has imported."""
    while isinstance(found, functools.partial):
        found = found.func
    home = found.__name__ if isinstance(found, ModuleType) else getattr(found, "__module__", None)
    _check_module(home or "builtins", reference)
    if str(home).partition(".")[0] == "jaxrl_e2e" and not isinstance(found, type | ModuleType):
        raise _not_user_code(reference, "this package")


def _not_user_code(reference: str, home: str) -> UsageError:
    return UsageError(
        f"{reference} is part of {home}, which is never run as an env, agent or network. "
        "Name a class or function of your own."
    )


def _import(module: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # A console script, unlike `python -m`, leaves it out.
        sys.path.append(os.getcwd())
    _check_module(module, module)
    return importlib.import_module(module)


def _make_importable(folder: Path, helpers: dict[str, tuple[Path, str]]) -> None:
    """A file imports its neighbours, as a script does, and not an earlier file's of those names."""
    if str(folder) in _folders or str(folder) not in sys.path:
        others = [place for place in sys.path if place in _folders and place != str(folder)]
        _folders.add(str(folder))
        sys.path[:] = [
            *(place for place in sys.path if place not in _folders),
            str(folder),
            *others,
        ]
    ours = {name: x for name, x in helpers.items() if name in _helpers or name not in sys.modules}
    if any(_helpers.get(name, version) != version for name, version in ours.items()):
        for name in ours:
            sys.modules.pop(name, None)
    _helpers.update(ours)
    importlib.invalidate_caches()


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Check the path before the colon.")
    if imports.in_standard_library(str(path)):
        raise _not_user_code(str(path), "Python's standard library")
    found = imports.helpers_of(imports.Module.of_file(path))
    helpers = {name: (file, imports.hash_file(file)) for name, file in found}
    key = path, imports.hash_file(path), *helpers.values()
    if key not in _modules:  # What was edited in a notebook's lifetime loads afresh.
        _make_importable(path.parent, helpers)
        name = f"{FILE_MODULE}{path.stem}_{hashlib.sha256(str(path).encode()).hexdigest()[:8]}"
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        _modules[key] = module
    return _modules[key]
