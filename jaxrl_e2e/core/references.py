"""`${NAME}` in an env's arguments: a run stores that, and only the env gets the value."""

import os
import re
from collections.abc import Mapping
from typing import Any

from jaxrl_e2e.core import settings
from jaxrl_e2e.system import redaction
from jaxrl_e2e.system.errors import UsageError

_SHORTEST = 4  # A shorter value would be hidden in numbers and words all over the output.


def expand(value: Any) -> Any:
    """A nest with each reference replaced from the environment. `$${NAME}` is `${NAME}` as text."""
    if type(value) is dict:
        return {key: expand(x) for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(expand, value))
    if type(value) is str:
        return re.sub(rf"\$?{redaction.REFERENCE}", _value_of, value)
    return value


def _value_of(match: re.Match[str]) -> str:
    if match[0].startswith("$$"):
        return match[0][1:]
    name = match[0][2:-1]
    if (value := os.environ.get(name)) is None:
        raise UsageError(
            f"The env's arguments refer to {match[0]}, but that environment variable is not set. "
            f"Set it, or for the text itself write ${match[0]}."
        )
    if len(value) >= _SHORTEST and not (os.sep in value and os.path.exists(value)):
        redaction.remember([value])
    return value


def refuse_secrets(flags: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> None:
    """Refuse a secret among flags that are about to be stored, unless it already is."""
    for flag in ("env_kwargs", "env_params"):
        given, before = settings.to_json(flags.get(flag)), (stored or {}).get(flag) or {}
        for key in redaction.with_plain_secrets(given) if isinstance(given, dict) else ():
            if before.get(key) != given[key]:
                variable = re.sub(r"\W+", "_", key).upper().lstrip("0123456789")
                raise UsageError(
                    f"The argument {key} in --{flag} holds a secret, and a run's flags are stored "
                    "and shared. Put the secret in an environment variable, and write "
                    f"${{{variable}}} in its place in --env_kwargs, within single quotes."
                )
