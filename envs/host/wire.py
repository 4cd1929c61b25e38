"""Values between two interpreters, and the server that runs envs under the other one.

It runs as a script under any Python from 3.9 that has NumPy, so it imports nothing of this package.
Arrays are sent as plain bytes, since one version of NumPy cannot unpickle another's.
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import functools
import glob
import importlib
import importlib.util
import inspect
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from typing import Any

MASK_METHOD = "action_masks"
_UPDATES = "update_running_mean"  # Of a normalising wrapper: whether its statistics change.
_SPACE_FIELDS = ("low", "high", "shape", "dtype", "n", "nvec", "start", "spaces", "feature_space")
_PLAIN, _NESTS = (type(None), bool, int, float, str), (list, tuple)


def encode(value: Any, strict: bool = False) -> Any:
    """A value as nested lists that JSON can hold. Other objects become None, unless `strict`."""
    import numpy as np

    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufcU":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, value.dtype.str, list(value.shape), value.tobytes().decode("latin-1")]
    if isinstance(value, enum.Enum) and not strict:
        return encode(value.value)
    if isinstance(value, _PLAIN):
        return value
    classes = [cls.__name__ for cls in type(value).__mro__]
    if "Space" in classes and not strict:
        fields = {name: getattr(value, name) for name in _SPACE_FIELDS if hasattr(value, name)}
        return ["space", classes[:-1], encode(fields)]
    if isinstance(value, Mapping):
        return ["dict", *([encode(k, strict), encode(x, strict)] for k, x in value.items())]
    if isinstance(value, _NESTS):
        return ["list" if isinstance(value, list) else "tuple", *(encode(x, strict) for x in value)]
    if strict:
        raise TypeError(
            f"a {type(value).__name__} is not an array, a number, text or a nest of them"
        )
    return str(value) if isinstance(value, np.dtype) else None


def decode(value: Any) -> Any:
    """The inverse of `encode`. A space becomes an object with its classes' names and its fields."""
    import numpy as np

    if not isinstance(value, list):
        return value
    kind, *parts = value
    if kind in ("array", "scalar"):
        array = np.frombuffer(parts[2].encode("latin-1"), parts[0]).reshape(parts[1]).copy()
        return array if kind == "array" else array[()]
    if kind == "space":
        cls: type = object
        for name in reversed(parts[0]):
            cls = type(name, (cls,), {"__repr__": lambda self: repr(vars(self))})
        space = cls()
        vars(space).update(decode(parts[1]))
        return space
    if kind == "dict":
        return {decode(key): decode(x) for key, x in parts}
    return (list if kind == "list" else tuple)(map(decode, parts))


def _layers(env: Any) -> list[Any]:
    """An env, and those inside it from the outermost on."""
    layers = [env]
    while len(layers) < 100 and hasattr(getattr(layers[-1], "env", None), "step"):
        layers.append(layers[-1].env)
    return layers


def _copies_have(env: Any, name: str) -> bool:
    """Whether this is one of Gymnasium's vectors of single envs, and they have an attribute."""
    modules = ("gymnasium.vector.sync_vector_env", "gymnasium.vector.async_vector_env")
    is_of_copies = getattr(getattr(env, "call", None), "__module__", None) in modules
    return is_of_copies and all(env.call("has_wrapper_attr", name))


def mask_method(env: Any) -> Any:
    """sb3-contrib's `action_masks`, which Gymnasium's wrappers do not pass on. None without one."""
    for layer in _layers(env):
        if callable(getattr(layer, MASK_METHOD, None)):
            return getattr(layer, MASK_METHOD)
        if _copies_have(layer, MASK_METHOD):
            return functools.partial(layer.call, MASK_METHOD)
        if not hasattr(layer, "wrapper_spec") and not hasattr(layer, "single_action_space"):
            break  # An env that is not a wrapper may take other actions than the one inside it.
    return None


def running_normalizer(env: Any) -> str | None:
    """The name of a wrapper of Gymnasium's in the env whose statistics are still changing."""
    for name, wrapper in (("obs_rms", "NormalizeObservation"), ("return_rms", "NormalizeReward")):
        for layer in _layers(env):
            is_one = any(cls.__name__ == wrapper for cls in layer.__class__.__mro__)
            if is_one and getattr(layer, _UPDATES, True):
                return wrapper
            in_copies = _copies_have(layer, name) and _copies_have(layer, _UPDATES)
            if in_copies and any(layer.get_attr(_UPDATES)):
                return wrapper
    return None


def _attribute(env: Any, name: str) -> Any:
    return (name == MASK_METHOD and mask_method(env)) or getattr(env, name)


def _load(reference: str) -> Any:
    """A factory from `file.py:attr`, `module:attr`, or `gym/NAME`."""
    if reference.startswith("gym/"):
        is_new = importlib.util.find_spec("gymnasium") or not importlib.util.find_spec("gym")
        package = importlib.import_module("gymnasium" if is_new else "gym")
        return lambda **kwargs: package.make(reference[4:], **kwargs)
    source, _, attr = reference.rpartition(":")
    if source.endswith(".py"):
        sys.path.append(os.path.dirname(source))
        spec: Any = importlib.util.spec_from_file_location("_user_env", source)
        found = sys.modules["_user_env"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(found)
    elif source.partition(".")[0] in ("os", "subprocess", *getattr(sys, "stdlib_module_names", ())):
        raise ValueError(f"{reference} is part of Python's standard library, and not an env")
    else:
        sys.path.append(os.getcwd())
        found = importlib.import_module(source)
    for part in attr.split("."):
        found = getattr(found, part)
    return found


class _Server:
    """The envs of one factory. A request names one of these methods."""

    def __init__(self, reference: str):
        self._factory = _load(reference)
        self._envs: list[Any] = []

    def arguments(self) -> list[str]:
        return list(inspect.signature(self._factory).parameters)

    def make(self, kwargs: dict[str, Any]) -> int:
        self._envs.append(self._factory(**kwargs))
        return len(self._envs) - 1

    def get(self, number: int, name: str) -> tuple[bool, Any]:
        """Whether an attribute is a method, and else its value."""
        value = _attribute(self._envs[number], name)
        if name == "spec":
            value = {"max_episode_steps": getattr(value, "max_episode_steps", None)}
        return callable(value), value

    def call(self, number: int, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return _attribute(self._envs[number], name)(*args, **kwargs)

    def running_normalizer(self, number: int) -> str | None:
        return running_normalizer(self._envs[number])


def _parents() -> dict[int, int]:
    """Every process's parent, by id. This interpreter need not have psutil."""
    parents = {}
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError), open(path, "rb") as file:
            parents[int(path.split("/")[2])] = int(file.read().rpartition(b")")[2].split()[1])
    if not parents:
        with contextlib.suppress(OSError):
            table = subprocess.run(["ps", "-A", "-o", "pid=", "-o", "ppid="], capture_output=True)
            numbers = list(map(int, table.stdout.split()))
            parents = dict(zip(numbers[::2], numbers[1::2]))
    return parents


def _end_simulators() -> None:
    """Kill all that the envs have started. Some, as Unity's player, are in another session."""
    parents, family = _parents(), [os.getpid()]
    for member in family:
        family.extend(child for child, parent in parents.items() if parent == member)
    for member in family[1:]:
        with contextlib.suppress(OSError):
            if (group := os.getpgid(member)) != os.getpgid(0):
                os.killpg(group, signal.SIGKILL)
            os.kill(member, signal.SIGKILL)


def _exit_with_parent(parent: int) -> None:
    """Exit once the trainer has been killed, even from the middle of a step."""
    while os.getppid() == parent:
        time.sleep(0.5)
    _end_simulators()
    os.killpg(0, signal.SIGKILL)


def _serve() -> None:
    """Its arguments are the env's reference, and the path of `channel.py`."""
    del sys.path[0]  # This folder, whose modules would hide the env's.
    requests, replies = runpy.run_path(sys.argv[2])["to_parent"]()
    for number in (signal.SIGINT, signal.SIGTERM):  # The trainer saves first, and then ends this.
        signal.signal(number, lambda *_: None)
    if hasattr(os, "killpg"):  # Otherwise this ends with its requests, or the trainer ends it.
        atexit.register(_end_simulators)  # It runs last, so the envs' handlers have their turn.
        threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    server = None
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = requests.recv()
            try:
                server = server or _Server(sys.argv[1])
                arguments = decode(arguments)
                is_state = method == "call" and arguments[1] == "get_state"
                replies.send((None, encode(getattr(server, method)(*arguments), is_state)))
            except BaseException as error:
                replies.send((type(error).__name__, (str(error), traceback.format_exc())))


if __name__ == "__main__":
    _serve()
