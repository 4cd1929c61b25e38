"""What a stored run may make this process do: import code, start a program, or send something.

A run that this user trains is signed with a key in their home. So it stays theirs when it is moved,
and stops being so if what it names is edited.
"""

import contextlib
import hmac
import json
import os
import re
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from jaxrl_e2e.config.options import CODE_FLAGS
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.envs.suites import foreign
from jaxrl_e2e.system import redaction
from jaxrl_e2e.system.errors import UsageError

SIGNATURE = "owner_signature"  # Its key in config.json.
_FLAGS = (*CODE_FLAGS, "env_python", "wandb", "env_kwargs")


def _needs_trust(flags: Json) -> Iterator[tuple[str, str, str]]:
    """For each stored flag that does: its name, what it names, and what would be done with that."""
    for flag in filter(flags.get, _FLAGS):
        value = str(flags[flag])
        if flag == "env_kwargs":
            for reference in re.findall(redaction.REFERENCE, value):
                yield flag, f"the environment variable {reference}", "Reading"
        elif flag == "wandb":
            yield flag, f"the Weights & Biases project {value}", "Logging to"
        elif flag == "env_python" or (foreign.UNITY in value and value != foreign.EDITOR):
            yield flag, f"the program {value}", "Running"
        elif ":" in value or ".py" in value:
            yield flag, f"the code {value}", "Importing"


def require(
    flags: Json, given: Collection[str], source: object, trust_code: bool | None, is_own: bool
) -> None:
    """Say what some stored flags are about to do, or refuse it.

    Args:
        flags: Those of a config.json that are about to be used.
        given: The names of those that the user has given, too.
        source: The run directory, for messages.
        trust_code: The flag of that name, or None if it is not given.
        is_own: Whether this user trained the run.
    """
    for flag, what, doing in _needs_trust({n: x for n, x in flags.items() if n not in given}):
        if not (is_own if trust_code is None else trust_code):
            why = "only your own runs may use" if trust_code is None else "--notrust_code forbids"
            raise UsageError(
                f"{source} names {what}, which {why}. If you trust it, add --trust_code "
                f"(trust_code=True), or give --{flag} yourself."
            )
        name = what.removeprefix("the code ").removeprefix("the program ")
        print(f"{doing} {name}, which {source} names.", file=sys.stderr, flush=True)


def _parts(config: Json) -> list[Json]:
    is_search = config.get("command") == "search"
    return [config["flags"], config["ranges"]] if is_search else [config]


def signed(config: Json) -> Json:
    """The config with this user's signature, if it names anything that needs trust."""
    if any(any(_needs_trust(part)) for part in _parts(config)):
        with contextlib.suppress(OSError):  # Without a home, opening the run takes --trust_code.
            _make_key()
            return config | {SIGNATURE: _signature(config)}
    return config


def is_signed(config: Json) -> bool:
    """Whether this user wrote what the config names."""
    try:
        return config.get(SIGNATURE) == _signature(config)
    except OSError:
        return False


def _signature(config: Json) -> str:
    named = [[part.get(flag) for flag in _FLAGS] for part in _parts(config)]
    message = json.dumps(named, sort_keys=True).encode()
    return hmac.new(_key_path().read_bytes(), message, "sha256").hexdigest()


def _key_path() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "jaxrl_e2e", "signing_key")


def _make_key() -> None:
    """Only its owner can read it. Of several processes that make one at once, the first wins."""
    if not (path := _key_path()).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:
            file.write(os.urandom(32))
            with contextlib.suppress(FileExistsError):
                os.link(file.name, path)
