"""What may change when a run, a population or a search resumes."""

from collections.abc import Collection, Mapping

from jaxrl_e2e.config import presets
from jaxrl_e2e.config.options import CODE_FLAGS, OPERATIONAL
from jaxrl_e2e.config.stored import StoredRun
from jaxrl_e2e.core import settings
from jaxrl_e2e.core.settings import Json, Values
from jaxrl_e2e.envs import registry as envs
from jaxrl_e2e.system import redaction, usercode
from jaxrl_e2e.system.errors import UsageError


def check_unchanged(old: Json, new: Json, free: Collection[str] = (), may_rise: str = "") -> None:
    """Refuse any value that differs from the stored one.

    Args:
        old: The stored values.
        new: Those that are given now.
        free: Flags that may change.
        may_rise: A flag that may be raised.
    """
    for name, value in new.items():
        before = old.get(name, "left out")
        if name in free or value == before or (name == may_rise and value > before):
            continue
        rule = "may only be raised" if name == may_rise else "cannot change"
        raise UsageError(
            f"--{name} {rule} when a run resumes: it was {_text(before)}, and is now "
            f"{_text(value)}. Leave the flag out, or start anew in another --run_dir (--init_from "
            "keeps the weights)."
        )


def check_flags(run: StoredRun, given: Values) -> None:
    """Check a training run's given flags. One that its agent has since gained is accepted."""
    require_objects(run, given)
    stored = run.flags
    new = settings.to_json(
        {name: x for name, x in given.items() if name in stored and name != "env_params"}
    )
    free = set(OPERATIONAL)
    for name in new.keys() & CODE_FLAGS:
        new[name] = (
            envs.full_name(given[name], stored[name])
            if name == "env"
            else usercode.name_of(given[name])
        )
        if new[name] == "auto" or _has_moved(stored[name], new[name], run.sources.get(name)):
            free.add(name)
    if new.get("demonstrations") and stored["demonstrations"]:  # Their contents are compared.
        free.add("demonstrations")
    if "env_kwargs" in new:  # As at the start, they add to the preset's.
        preset = presets.load(stored["preset"]) if stored["preset"] in presets.names() else {}
        old, kwargs = stored["env_kwargs"], (preset.get("env_kwargs") or {}) | new["env_kwargs"]
        new["env_kwargs"] = kwargs
        if redaction.replaces_secrets(old, kwargs):
            free.add("env_kwargs")
    check_unchanged(stored, new, free, may_rise="total_steps")


def check_env_params(run: StoredRun, params: Json) -> None:
    """Check the fields that differ from the env's defaults, if the run has recorded its own."""
    before = params if run.flags["env_params"] is None else run.flags["env_params"]
    names = sorted(before.keys() | params.keys())
    old, new = (
        {f"env_params {n}": x.get(n, "the default") for n in names} for x in (before, params)
    )
    check_unchanged(old, new)


def require_objects(run: StoredRun, given: Mapping[str, object]) -> None:
    """JSON kept only the name of an env argument that was a Python object."""
    for flag, dot, key in (name.partition(".") for name in run.sources):
        value = given.get(flag)
        if dot and (value is None or (isinstance(value, Mapping) and key not in value)):
            raise UsageError(
                f"The run's {flag}['{key}'] was a Python object, which could not be stored. "
                f"Give it again in {flag}."
            )


def _has_moved(old: str, new: str, file_hash: str | None) -> bool:
    """Whether two references name the same thing in the same file, in different places."""
    same_name = usercode.is_reference(new) and new.rpartition(":")[2] == old.rpartition(":")[2]
    return same_name and file_hash is not None and usercode.file_hash(new) == file_hash


def _text(value: object) -> str:
    return (settings.text_of(value) or "empty") if isinstance(value, list | dict) else str(value)
