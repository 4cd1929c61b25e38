"""Printing that cannot end a run: not on a closed pipe, a lost terminal or a full disk."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO, cast

from jaxrl_e2e.system import redaction


class _SafeStream:
    """Drops what it cannot write, and hides known secrets."""

    def __init__(self, stream: TextIO):
        self._stream = stream

    def write(self, text: str) -> int:
        redacted = redaction.hide_known(text)
        with contextlib.suppress(OSError, ValueError):
            try:
                self._stream.write(redacted)
            except UnicodeEncodeError:
                self._stream.write(redacted.encode("ascii", "backslashreplace").decode())
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.flush()

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


def warn(message: str) -> None:
    """Print a warning, above any progress bar."""
    import tqdm  # Env workers have no use for it.

    tqdm.tqdm.write(f"Warning: {message}", sys.stderr)


def make_safe() -> None:
    """Make stdout and stderr safe for the rest of the process, for the user's prints too."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115
        setattr(sys, name, cast(TextIO, _SafeStream(stream)))


@contextlib.contextmanager
def safe() -> Iterator[None]:
    """Make stdout and stderr safe inside a `with` block."""
    before = sys.stdout, sys.stderr
    make_safe()
    try:
        yield
    finally:
        sys.stdout, sys.stderr = before
