"""The two errors that users see, and helpers that word them."""

import difflib
import importlib
import re
from collections.abc import Iterable
from types import ModuleType


class UsageError(ValueError):
    """Bad input. The message names the cause and the fix; a command exits with status 2."""


class RunError(RuntimeError):
    """A run that could not go on; a command exits with status 1."""


def unknown(kind: str, name: str, known: Iterable[str], prefix: str = "") -> UsageError:
    """The error for a name that is not among the known ones, with the nearest of them."""
    names = {candidate.lower(): candidate for candidate in known}
    near = [other for other in names if name and other.startswith(name.lower())][:3]
    near += difflib.get_close_matches(name.lower(), names)
    if near:
        hint = "Did you mean " + " or ".join(prefix + names[n] for n in dict.fromkeys(near)) + "?"
    elif not names:
        hint = "There are none to choose from."
    else:
        shown = [prefix + other for other in names.values()]
        hint = "Choose from " + ", ".join(shown[:20]) + (", ..." if len(shown) > 20 else ".")
    return UsageError(f"Unknown {kind} '{prefix}{name}'. {hint}")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"This needs {module} ({error}). {install_hint(extra)}") from error


def install_hint(extra: str) -> str:
    return f"Install it with: pip install 'jaxrl-e2e[{extra}]' (in a clone: '.[{extra}]')."


def without_passwords(text: str) -> str:
    """Any URL's password as ***, whether before its host or in its query."""
    text = re.sub(r"(://[^/:@\s]*:)\S*@", r"\1***@", text)
    return re.sub(r"(?i)((?:password|passwd|pwd)(?:=|%3D))[^&\s]*", r"\1***", text)


def readable_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
