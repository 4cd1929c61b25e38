"""Load a user's own code from `path/to/file.py:attr` or `package.module:attr`."""

import hashlib
import importlib
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl_e2e.errors import UsageError, unknown

IN_MEMORY = "<python> "  # Starts the stored name of an object that no reference can reach.
_modules: dict[tuple[Path, str], ModuleType] = {}


def is_reference(name: str) -> bool:
    return name.endswith(".py") or re.search(r":[A-Za-z_][\w.]*$", name) is not None


def absolute(reference: str) -> str:
    """The same reference, valid from any working directory."""
    source, _, attr = reference.rpartition(":")
    if not source.endswith(".py"):
        return reference
    return f"{Path(source).expanduser().resolve()}:{attr}"


def name_of(thing: Any) -> str:
    """The name to store for an object that was passed from Python."""
    if isinstance(thing, str):
        return absolute(thing)
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    module = sys.modules.get(named.__module__)
    if named is thing and getattr(module, named.__qualname__, None) is thing:
        if module is not None and module in _modules.values():
            return f"{module.__file__}:{named.__qualname__}"
        if named.__module__ != "__main__":
            return f"{named.__module__}:{named.__qualname__}"
    return IN_MEMORY + named.__qualname__


def fingerprint(reference: str) -> str | None:
    """A hash of the file behind a loaded reference, blind to line endings."""
    source = reference.rpartition(":")[0]
    path = source if source.endswith(".py") else getattr(sys.modules.get(source), "__file__", None)
    return _hash(Path(path)) if path and os.path.isfile(path) else None


def load(reference: str) -> Any:
    if reference.startswith(IN_MEMORY):
        raise UsageError(
            f"'{reference}' was passed to rl.train as an object, so it cannot be imported. "
            "Pass it again from Python."
        )
    if reference.endswith(".py"):
        raise UsageError(f"Name the class or function too: {reference}:NAME.")
    source, _, attr = absolute(reference).rpartition(":")
    try:
        found: Any = _import_file(Path(source)) if source.endswith(".py") else _import(source)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Importing {source} failed: {summarize(error)}") from error
    for part in attr.split("."):
        if not hasattr(found, part):
            public = [name for name in dir(found) if not name.startswith("_")]
            raise unknown(f"name in {source}:", part, public)
        found = getattr(found, part)
    return found


def summarize(error: BaseException) -> str:
    """An exception from a user's code in one line, with the place where it was raised."""
    place, trace = "", error.__traceback__
    while trace is not None:
        file = trace.tb_frame.f_code.co_filename
        if not re.search(r"^<|site-packages|jaxrl_e2e|importlib", file):
            place = f" ({file}, line {trace.tb_lineno})"
        trace = trace.tb_next
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}{place}"


def _hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def _import(module: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # A console script, unlike `python -m`, leaves it out.
        sys.path.append(os.getcwd())
    return importlib.import_module(module)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Check the path before the colon.")
    key = path, _hash(path)  # A file that was edited in a notebook's lifetime loads afresh.
    if key not in _modules:
        if str(path.parent) not in sys.path:  # Its neighbours are importable, as for a script.
            sys.path.append(str(path.parent))
        name = f"_user_{path.stem}_{hashlib.sha256(str(path).encode()).hexdigest()[:8]}"
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        _modules[key] = module
    return _modules[key]
