"""The objects under one URL of a bucket, through fsspec."""

import concurrent.futures
import contextlib
import errno
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jaxrl_e2e.system.errors import UsageError, require

_LIBRARIES = {"gs": "gcsfs", "s3": "s3fs"}
_AT_ONCE = 8


class Objects:
    """Names are relative to the URL. Every failure is an `OSError` that says what went wrong."""

    def __init__(self, url: str):
        scheme, _, self._prefix = url.partition("://")
        if not all(part.strip(".") for part in self._prefix.split("/")):
            raise UsageError(f"{url} is not a bucket's path. Write it as {scheme}://BUCKET/FOLDER.")
        require(_LIBRARIES[scheme], "cloud")
        filesystem = require("fsspec", "cloud").filesystem
        self._filesystem = _as_os_error(lambda: filesystem(scheme, use_listings_cache=False))

    def names(self, folder: str = "") -> list[str]:
        """Those at any depth."""
        # For an empty folder, some versions of gcsfs list every key that starts with its name.
        found, inside = self._call("find", folder), f"{self._key(folder)}/"
        return [key.removeprefix(f"{self._prefix}/") for key in found if key.startswith(inside)]

    def read(self, name: str) -> bytes:
        return self._call("cat_file", name)

    def write(self, name: str, data: bytes) -> None:
        self._call("pipe_file", name, data)

    def create(self, name: str, data: bytes) -> None:
        """Fails if the name is taken. Of several writers only one succeeds."""
        self._call("pipe_file", name, data, mode="create")

    def download(self, name: str, path: Path) -> None:
        self._call("get_file", name, str(path))

    def upload(self, name: str, path: Path) -> None:
        _as_os_error(lambda: self._filesystem.put_file(str(path), self._key(name)))

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("rm_file", name)

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}".rstrip("/")

    def _call(self, method: str, name: str, *args: object, **kwargs: object) -> Any:
        function = getattr(self._filesystem, method)
        return _as_os_error(lambda: function(self._key(name), *args, **kwargs))


def for_each(function: Callable[[str], object], names: Iterable[str]) -> None:
    """Several at once, since a request spends most of its time waiting."""
    with concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as threads:
        list(threads.map(function, names))


def _as_os_error(request: Callable[[], Any]) -> Any:
    try:
        return request()
    except Exception as error:  # Each cloud's library has kinds of its own.
        code = errno.ENOENT if isinstance(error, FileNotFoundError) else errno.EIO
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise OSError(code, cause.rstrip(".")) from error
