"""The JSON that earlier releases wrote, in today's form."""

import contextlib
import os
from pathlib import Path

from jaxrl_e2e.config.sources import OBJECT
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.storage import file_names, files
from jaxrl_e2e.system import imports, redaction, usercode

_BEFORE_REVISION_2 = {"normalize_booleans": True, "pixel_epsilon": None}


def config(stored: Json) -> Json:
    """A run's config.json. What its weights depend on, but had no name, becomes a setting."""
    revision = stored.get("revision", 0)
    if revision >= 2:
        return stored
    hashes = stored["sources"].items()
    source_files = {flag: {_file_name(str(stored.get(flag))): x} for flag, x in hashes}
    added = {"scale_float_images": revision >= 1, "source_files": source_files}
    return _BEFORE_REVISION_2 | added | stored


def _file_name(reference: str) -> str:
    """Of the one file that `sources` has a hash of."""
    source = reference.rpartition(":")[0]
    if not usercode.is_reference(reference):
        return OBJECT
    is_path = source.endswith(".py")
    return (
        imports.Module.of_file(Path(source)) if is_path else imports.Module(source, Path())
    ).file_name


def notes(stored: Json) -> Json:
    """Those of an .npz file. The first release wrote none, and `breed` wrote no flags."""
    flags, settings = stored.get("flags", {}), stored.get("settings", {})
    if not stored:
        return {"flags": {}}
    if "revision" in stored or not isinstance(flags, dict) or not isinstance(settings, dict):
        return stored
    known = {name[2:]: x for name, x in settings.items() if name.startswith("--")}
    flags = _BEFORE_REVISION_2 | known | redaction.redact(flags)
    return stored | {"flags": flags, "divisors": settings.get("observations divided by", [])}


def defaults_of_search(folder: Path, stored: Json) -> Json:
    """Flags that keep a search's new trials like its first, where a default has since changed."""
    first = files.read_json(folder / "trials" / "0" / file_names.CONFIG) or {"revision": 2}
    if first.get("revision", 0) >= 2 or stored["ranges"].keys() & {"agent", "env", "preset"}:
        return {}
    changed = ["obs_clip", "obs_epsilon", "huber_delta", "value_min", "value_max"]
    changed += "normalize_obs", "normalize_reward"
    kept = {name: first[name] for name in changed if isinstance(first.get(name), float | bool)}
    return kept | {"normalize_booleans": True, "pixel_epsilon": 0.0}


def was_written_here(folder: Path, stored: Json) -> bool:
    """For a run from before signatures: whether this user saved it in this very place.

    A copy gives itself away by its path, its owner, or the time at which its files appeared.
    """
    if stored.get("command") == "search":
        folder = folder / "trials" / "0"
        stored = files.read_json(folder / file_names.CONFIG)
    with contextlib.suppress(OSError, AttributeError, LookupError, TypeError, ValueError):
        newest = files.read_json(folder / file_names.NEWEST)
        record = folder / file_names.CHECKPOINTS / f"{newest:d}" / "_CHECKPOINT_METADATA"
        saved_at = files.read_json(record)["commit_timestamp_nsecs"] / 1e9
        return (
            stored.get("revision", 0) < 2
            and stored["run_dir"] == str(folder)
            and (folder / file_names.CONFIG).stat().st_uid == os.getuid()
            and abs(record.stat().st_ctime - saved_at) < 10
        )
    return False
