"""Which flags a stored run goes on with, and which changes it refuses."""

from collections.abc import Mapping
from typing import Any

from jaxrl_e2e import settings, usercode
from jaxrl_e2e.agents.base import Agent
from jaxrl_e2e.envs import lookup
from jaxrl_e2e.errors import UsageError
from jaxrl_e2e.run import files, flagfiles, presets
from jaxrl_e2e.run.options import OPERATING, PLACEMENT, Options

_CODE = ("env", "agent", "network")  # Flags that may name the user's own code.


def values(given: dict[str, Any], stored: dict[str, Any], cls: type[Agent]) -> dict[str, Any]:
    kept = {name: value for name, value in stored.items() if name not in PLACEMENT}
    shown = files.plain(given)
    shown |= {
        name: (lookup.full_name if name == "env" else usercode.name_of)(given[name])
        for name in _CODE
        if name in given
    }
    if "env_kwargs" in given:  # As at the start, they add to the preset's.
        shipped = presets.load(stored["preset"]) if stored["preset"] in presets.names() else {}
        shown["env_kwargs"] = (shipped.get("env_kwargs") or {}) | shown["env_kwargs"]
        given = given | {"env_kwargs": stored["env_kwargs"] | given["env_kwargs"]}
    for name, value in shown.items():
        old = stored.get(name, value)
        if name in OPERATING or value == old or (name, value) == ("network", "auto"):
            continue
        if name == "total_steps" and value > old:
            continue
        if name in _CODE and _has_moved(old, value, stored["sources"].get(name)):
            continue
        rule = "may only be raised" if name == "total_steps" else "cannot change"
        raise changed(name, old, value, rule)
    return settings.read_all(Options, kept) | settings.read_all(cls, kept) | given


def changed(name: str, old: Any, new: Any, rule: str = "cannot change") -> UsageError:
    return UsageError(
        f"--{name} {rule} when a run resumes: it was {_text(old)}, and is now {_text(new)}. "
        "Leave the flag out, or start anew in another --run_dir (--init_from keeps the weights)."
    )


def _has_moved(old: str, new: str, fingerprint: str | None) -> bool:
    """Whether two references name the same thing in the same file, in different places."""
    same_name = usercode.is_reference(new) and new.rpartition(":")[2] == old.rpartition(":")[2]
    return same_name and fingerprint is not None and usercode.fingerprint(new) == fingerprint


def _text(value: Any) -> str:
    return (flagfiles.text_of(value) or "empty") if isinstance(value, list | dict) else str(value)


def fingerprints(flags: Mapping[str, Any]) -> dict[str, str]:
    found = {
        name: usercode.fingerprint(flags[name])
        for name in _CODE
        if usercode.is_reference(flags[name])
    }
    return {name: digest for name, digest in found.items() if digest}
