"""`--env_python`: stand-ins for envs that run under another interpreter. No JAX.

Each process that steps envs starts one server, from `wire.py`, for all of its envs.
"""

import contextlib
import dataclasses
import os
import re
import shlex
import shutil
import threading
import types
import weakref
from typing import Any

from jaxrl_e2e.envs.host import wire
from jaxrl_e2e.system import channel, subprocesses
from jaxrl_e2e.system.errors import RunError, UsageError

# The adapters catch these to learn what an env offers.
_PASSED_ON = {x.__name__: x for x in (AttributeError, NotImplementedError, TypeError)}
_PACKAGES = {"mlagents_envs": "mlagents-envs"}  # Where the name to install is not the module's.
_servers: "weakref.WeakValueDictionary[Builder, _Server]" = weakref.WeakValueDictionary()


class _Server:
    """A process of the other interpreter. It ends when no env refers to it any more."""

    def __init__(self, builder: "Builder"):
        self._python, self._lock = builder.python, threading.Lock()
        ours = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")  # These would give it our packages.
        try:
            python = shutil.which(builder.python) or builder.python
            self.worker = subprocesses.Worker(
                [python, wire.__file__, builder.reference, channel.__file__],
                environment={name: x for name, x in os.environ.items() if name not in ours},
            )
        except OSError as error:
            raise UsageError(
                f"--env_python={builder.python} cannot be run: {error.strerror}. Give the python "
                "of the environment that has the env's packages, such as ~/sim/bin/python."
            ) from error
        self._replies = 0
        weakref.finalize(self, self.worker.close, subprocesses.CLOSING_SECONDS)

    def ask(self, method: str, *arguments: object) -> Any:
        request = method, wire.encode(arguments, strict=True)
        with self._lock:
            try:
                self.worker.send(request)
                failure, result = self.worker.receive()
            except subprocesses.Exited as exited:
                raise RunError(
                    f"Its interpreter, {self._python}, {exited}. That must be Python 3.9 or later."
                ) from None
            except BaseException:  # Interrupted, so the next reply would be this one.
                self.worker.kill()
                raise
            self._replies += 1
            if self._replies.bit_count() == 1:  # Simulators start early, and looking takes time.
                self.worker.remember_descendants()
        if failure is None:
            return wire.decode(result)
        message, trace = result
        if missing := failure == "ModuleNotFoundError" and re.search(r"named '(\w+)", message):
            package = _PACKAGES.get(missing[1], missing[1])
            raise UsageError(
                f"{self._python} has no module {missing[1]}. Install the env's packages there, "
                f"as with: {shlex.quote(self._python)} -m pip install {package}"
            )
        if failure == "SceneError":
            raise UsageError(message)
        raise _PASSED_ON.get(failure, RuntimeError)(f"{message}\n\nUnder {self._python}:\n{trace}")


@dataclasses.dataclass(frozen=True)
class Builder:
    """A factory of `RemoteEnv`s, which can be sent to workers."""

    python: str
    reference: str

    def server(self) -> _Server:
        server = _servers.get(self)
        if server is None or server.worker.process.poll() is not None:
            server = _servers[self] = _Server(self)
        return server

    def __call__(self, **kwargs: object) -> "RemoteEnv":
        return RemoteEnv(self.server(), kwargs)


class RemoteEnv:
    """A proxy with the attributes and the methods of an env under the other interpreter."""

    def __init__(self, server: _Server, kwargs: dict[str, object]):
        self._server, self._number = server, server.ask("make", kwargs)
        self._methods: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_server", "unwrapped"):
            raise AttributeError(name)
        if name not in self._methods:
            is_method, value = self._server.ask("get", self._number, name)
            if not is_method:
                return types.SimpleNamespace(**value) if name == "spec" else value
            self._methods.add(name)
        return lambda *args, **kwargs: self._server.ask("call", self._number, name, args, kwargs)

    def running_normalizer(self) -> str | None:
        return self._server.ask("running_normalizer", self._number)

    def close(self) -> None:
        with contextlib.suppress(AttributeError, RunError):
            self.__getattr__("close")()
        vars(self).pop("_server", None)
