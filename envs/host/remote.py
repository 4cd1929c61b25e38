"""`--env_python`: stand-ins for envs that run under another interpreter. No JAX.

Each process that steps envs starts one server, from `wire.py`, for all of its own.
"""

import contextlib
import dataclasses
import os
import pickle
import re
import shlex
import shutil
import signal
import subprocess
import threading
import types
import weakref
from typing import IO, Any, cast

import psutil

from jaxrl_e2e.envs.host import wire
from jaxrl_e2e.system import subprocesses
from jaxrl_e2e.system.errors import RunError, UsageError

# The adapters catch these to learn what an env offers.
_PASSED_ON = {x.__name__: x for x in (AttributeError, NotImplementedError, TypeError)}
_PACKAGES = {"mlagents_envs": "mlagents-envs"}  # Where the name to install is not the module's.
_servers: "weakref.WeakValueDictionary[Builder, _Server]" = weakref.WeakValueDictionary()


class _Server:
    """It ends when no env refers to it any more."""

    def __init__(self, builder: "Builder"):
        self._python, self._lock = builder.python, threading.Lock()
        ours = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")  # These would give it our packages.
        try:
            self._process = subprocess.Popen(
                [shutil.which(builder.python) or builder.python, wire.__file__, builder.reference],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={name: x for name, x in os.environ.items() if name not in ours},
                start_new_session=True,  # So that what the envs start can be ended with it.
            )
        except OSError as error:
            raise UsageError(
                f"--env_python={builder.python} cannot be run: {error.strerror}. Give the python "
                "of the environment that has the env's packages, such as ~/sim/bin/python."
            ) from error
        self._family, self._replies = _Family(self._process), 0
        weakref.finalize(self, self._family.end)

    def ask(self, method: str, *arguments: object) -> Any:
        requests = cast(IO[bytes], self._process.stdin)
        replies = cast(IO[bytes], self._process.stdout)
        with self._lock:
            try:
                requests.write(
                    pickle.dumps((method, wire.encode(arguments, strict=True)), wire.PROTOCOL)
                )
                requests.flush()
                failure, result = pickle.load(replies)
            except (OSError, EOFError, pickle.UnpicklingError):
                how = subprocesses.describe_exit(self._family.end())
                raise RunError(
                    f"Its interpreter, {self._python}, {how}. That must be Python 3.9 or later."
                ) from None
            except BaseException:  # Interrupted, so the next reply would be this one.
                self._family.kill()
                raise
            self._replies += 1
            if self._replies.bit_count() == 1:  # Simulators start early, and looking takes time.
                self._family.look()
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


class _Family:
    """A server and the simulators that it starts, which may leave its session, as Unity's does.

    They are remembered, since nothing leads to them once the server has crashed.
    """

    def __init__(self, server: subprocess.Popen[bytes]):
        self._server = server
        self._simulators: set[psutil.Process] = set()

    def look(self) -> None:
        if self._server.poll() is None:
            with contextlib.suppress(psutil.Error):
                found = psutil.Process(self._server.pid).children(recursive=True)
                self._simulators = self._simulators.union(found)

    def kill(self) -> None:
        self.look()
        for simulator in self._simulators:
            with contextlib.suppress(psutil.Error, OSError):
                if simulator.is_running():  # And not another process that has been given its id.
                    os.killpg(os.getpgid(simulator.pid), signal.SIGKILL)
        with contextlib.suppress(OSError):
            os.killpg(self._server.pid, signal.SIGKILL)

    def end(self) -> int:
        """Give the server some seconds to exit, then kill all. Returns its exit status."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            cast(IO[bytes], self._server.stdin).close()
            self._server.wait(subprocesses.CLOSING_SECONDS)
        self.kill()
        cast(IO[bytes], self._server.stdout).close()
        return self._server.wait()


@dataclasses.dataclass(frozen=True)
class Builder:
    """A factory of `RemoteEnv`s, which can be sent to workers."""

    python: str
    reference: str

    def server(self) -> _Server:
        server = _servers.get(self)
        if server is None or server._process.poll() is not None:
            server = _servers[self] = _Server(self)
        return server

    def __call__(self, **kwargs: object) -> "RemoteEnv":
        return RemoteEnv(self.server(), kwargs)


class RemoteEnv:
    """It has the attributes and the methods of the real one."""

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
