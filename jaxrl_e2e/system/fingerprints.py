"""A hash of what an object passed from Python does, so that a change to it is noticed.

It covers code, and the values that code refers to, but not names of files or numbers of lines. So
a notebook cell that is run again gives the same hash, and one that was edited gives another.
"""

import collections
import enum
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from jaxrl_e2e.system import imports, redaction, usercode

_ATOMS = (bytes, int, float, complex, type(None), range, enum.Enum, PurePath, np.dtype)
_MOST_DEPTH = 24


def of(thing: object) -> str:
    """The SHA-256 of a class, a function or an instance, in hexadecimal."""
    digest = hashlib.sha256()
    for text in _describe(thing, {}, 0):
        digest.update(text.encode(errors="replace") + b"\0")
    return digest.hexdigest()


def modules_of(thing: object) -> set[str]:
    """The names of the user's importable modules that it refers to."""
    seen: dict[int, object] = {}
    collections.deque(_describe(thing, seen, 0), 0)
    names = {x.__name__ for x in seen.values() if isinstance(x, types.ModuleType)}
    named = (x for x in seen.values() if isinstance(x, type | types.FunctionType))
    names |= {x.__module__ for x in named if _is_importable(x)}
    return {name for name in names if name != "__main__" and not _is_from_library(name)}


def _describe(x: object, seen: dict[int, object], depth: int) -> Iterator[str]:
    if isinstance(x, str):
        yield redaction.redact(x)
    elif isinstance(x, _ATOMS):
        yield repr(x)
    elif isinstance(x, set | frozenset):
        yield from sorted(map(of, x))
    elif id(x) not in seen and depth < _MOST_DEPTH:
        if not isinstance(x, tuple):  # Python shares equal tuples, or not, as it sees fit.
            seen[id(x)] = x
        yield type(x).__name__
        for part in _parts(x):
            yield from _describe(part, seen, depth + 1)


def _parts(x: Any) -> list[object]:
    """What decides the behaviour of `x`."""
    if isinstance(x, Mapping):
        return [part for pair in x.items() for part in pair]
    if isinstance(x, list | tuple):
        return list(x)
    if isinstance(x, types.CodeType):
        return [x.co_code, x.co_names, x.co_consts]
    if isinstance(x, types.ModuleType):
        return [x.__name__, _hash_of_users_module(x.__name__)]
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    if isinstance(x, property):
        return [x.fget]
    if isinstance(x, types.MethodType):
        return [x.__func__, x.__self__]
    if isinstance(x, type | types.FunctionType) and _is_importable(x):
        return [x.__qualname__, _hash_of_users_module(x.__module__)]
    if isinstance(x, type):
        special = ("__init__", "__call__", "__post_init__")
        kept = {n: v for n, v in vars(x).items() if not n.startswith("__") or n in special}
        return [x.__bases__, kept]
    if wrapped := inspect.getattr_static(x, "__wrapped__", None):  # By `jax.jit` or Flax, say.
        return [getattr(x, "__wrapped__", wrapped)]
    if isinstance(x, types.FunctionType):
        return _function_parts(x)
    if hasattr(type(x), "__array__") and isinstance(getattr(x, "dtype", None), np.dtype):
        return [x.shape, hashlib.sha256(np.asarray(x).tobytes()).digest()]
    return [type(x), _attributes(x)]


def _function_parts(function: types.FunctionType) -> list[object]:
    cells = []
    for cell in function.__closure__ or ():
        try:
            cells.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            cells.append(None)
    code = function.__code__
    names = [] if imports.is_installed(code.co_filename) else _names_in(code)
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    return [code, function.__defaults__, function.__kwdefaults__, cells, used]


def _names_in(code: types.CodeType) -> list[str]:
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return [*code.co_names, *(name for const in inner for name in _names_in(const))]


def _attributes(x: object) -> dict[str, object]:
    """Of a library's object or a live env only the constructor's arguments: the rest is state."""
    values = getattr(x, "__dict__", {})
    is_live_env = hasattr(type(x), "step") and not hasattr(x, "default_params")
    arguments = usercode.arguments_of(type(x).__init__)
    is_namespace = type(x).__name__.endswith("Namespace")
    if is_namespace or not (is_live_env or _is_from_library(type(x).__module__)):
        return dict(values)
    return {name: value for name, value in values.items() if name.lstrip("_") in arguments}


def _is_importable(x: type | types.FunctionType) -> bool:
    return not usercode.name_of(x).startswith(usercode.IN_MEMORY) or (
        isinstance(x, type) and _is_from_library(x.__module__)
    )


def _is_from_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return imports.is_installed(file) if file else module in sys.stdlib_module_names


def _hash_of_users_module(module: str) -> str | None:
    return None if _is_from_library(module) else usercode.file_hash(f"{module}:")
