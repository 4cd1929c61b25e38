"""The JSON that earlier releases wrote, in today's form."""

import contextlib
import os
from pathlib import Path

from jaxrl_e2e.config.sources import OBJECT
from jaxrl_e2e.core.settings import Json
from jaxrl_e2e.storage import file_names, files
from jaxrl_e2e.system import imports, redaction, usercode

REVISION = 2  # Of the records that this release writes. The first release's have none.

# For each revision, the entries that came with it, as runs from before it behaved.
_BEFORE_REVISION_2: Json = {"normalize_booleans": True, "pixel_epsilon": None}
_BEFORE_REVISION_1: Json = {
    "action_repeat": 1,
    "central_critic": False,
    "convolve_stacks": False,
    "correct_spaces": False,
    "critic_obs": [],
    "drop_obs": [],
    "enforce_time_limit": False,
    "env_params": None,  # Not recorded.
    "env_python": None,
    "frame_stack": 1,
    "frozen_teams": None,
    "label": None,
    "mask_actions": True,
    "scale_float_images": False,
    "stagger_starts": False,
    "stores_policy": False,
    "team": None,
    "teams": None,
}
# A subclass could give these settings any text. What the first release knew, and took others for.
_FIRST_CHOICES = {
    "optimizer": (("adam", "rmsprop", "sgd"), "radam"),
    "lr_schedule": (("linear",), "constant"),
    "loss_reduction": (("mean",), "sum"),
}
_CORRECTIONS = ("convolve_stacks", "correct_spaces", "enforce_time_limit", "scale_float_images")


def run(stored: Json) -> Json:
    """A run's config.json. What its weights depend on, but had no name, becomes a setting."""
    revision = stored.get("revision", 0)
    if revision < 1:
        stored = _BEFORE_REVISION_1 | stored
        for name, (known, other) in _FIRST_CHOICES.items():
            stored[name] = stored[name] if stored[name] in known else other
    if revision < 2:
        hashes = stored["sources"].items()
        source_files = {flag: {_file_name(str(stored.get(flag))): x} for flag, x in hashes}
        added = dict.fromkeys(_CORRECTIONS, True) | {"source_files": source_files}
        stored = _BEFORE_REVISION_2 | added | stored
    return stored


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
    """The notes of an .npz file. The first release wrote none, and `breed` wrote no flags."""
    flags, settings = stored.get("flags", {}), stored.get("settings", {})
    if not stored:
        return {"flags": {}}
    if "revision" in stored or not isinstance(flags, dict) or not isinstance(settings, dict):
        return stored
    known = {name[2:]: x for name, x in settings.items() if name.startswith("--")}
    flags = _BEFORE_REVISION_2 | known | redaction.redact(flags)
    return stored | {"flags": flags, "divisors": settings.get("observations divided by", [])}


def search(folder: Path, stored: Json) -> Json:
    """A search's config.json. Its new trials keep the defaults that its first one had."""
    if "defaults" in stored:
        return stored
    first = files.read_json(folder / "trials" / "0" / file_names.CONFIG) or {"revision": 2}
    if first.get("revision", 0) >= 2 or stored["ranges"].keys() & {"agent", "env", "preset"}:
        return stored | {"defaults": {}}
    changed = ["obs_clip", "obs_epsilon", "huber_delta", "value_min", "value_max"]
    changed += "normalize_obs", "normalize_reward"
    kept = {name: first[name] for name in changed if isinstance(first.get(name), float | bool)}
    return stored | {"defaults": kept | {"normalize_booleans": True, "pixel_epsilon": 0.0}}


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
