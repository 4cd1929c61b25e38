"""Messages through a pipe, in the same way on every system.

`multiprocessing`'s connections cannot be a child's stdin and stdout on Windows. An env's own
interpreter loads this file too, so it must run under Python 3.9 and import nothing of this package.
"""

from __future__ import annotations

import io
import os
import pickle
from typing import Any

_HEADER_BYTES = 8  # They hold the length of the pickle that follows.


class Channel:
    """One end of a pipe. Its `file` has no buffer, so single bytes may go between the messages."""

    def __init__(self, descriptor: int, mode: str):
        self.file = io.FileIO(descriptor, mode)

    def send(self, message: object) -> None:
        """Raises OSError if either end is closed."""
        data = pickle.dumps(message, protocol=5)
        rest = memoryview(len(data).to_bytes(_HEADER_BYTES, "little") + data)
        while rest:
            rest = rest[self._opened().write(rest) :]

    def recv(self) -> Any:
        """Raises EOFError once the other end is closed, and OSError if this one is."""
        return pickle.loads(self._read(int.from_bytes(self._read(_HEADER_BYTES), "little")))

    def close(self) -> None:
        self.file.close()

    def _opened(self) -> io.FileIO:
        if self.file.closed:
            raise BrokenPipeError
        return self.file

    def _read(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := self._opened().readinto(rest)):
                raise EOFError
            rest = rest[count:]
        return data


def pipe() -> tuple[Channel, Channel]:
    """The end that reads, and the one that writes."""
    reading, writing = os.pipe()
    return Channel(reading, "r"), Channel(writing, "w")


def to_parent() -> tuple[Channel, Channel]:
    """Take over stdin and stdout for requests and replies. What is printed then goes to stderr."""
    requests, replies = Channel(os.dup(0), "r"), Channel(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies
