"""Paths and URLs as users give them."""

import os
import re
from pathlib import Path

from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError

_BUCKETS = ("gs://", "s3://")


def is_in_bucket(location: str | os.PathLike[str]) -> bool:
    return str(location).startswith(_BUCKETS)


def refuse_url(location: str | os.PathLike[str], allows_bucket: bool = False) -> None:
    """`https://host/run` would become a local folder `https:`. A `Path` has dropped one slash."""
    if not re.match(r"[A-Za-z][\w+.-]+:/", str(location)):
        return
    if not allows_bucket:
        raise UsageError(f"{location} is a URL, but this needs a path on a file system.")
    if not is_in_bucket(location):
        raise UsageError(
            f"{location} is a URL of a kind that is not supported. Give a folder, or as text "
            "gs://BUCKET/FOLDER or s3://BUCKET/FOLDER."
        )


def absolute(location: str | os.PathLike[str]) -> str:
    """A path or a bucket's URL, as it holds in any working directory."""
    if str(location).startswith(usercode.IN_MEMORY):  # A `Policy` for `init_from`.
        return str(location)
    refuse_url(location, allows_bucket=True)
    return str(location if is_in_bucket(location) else Path(location).expanduser().absolute())
