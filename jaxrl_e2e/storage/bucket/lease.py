"""The right to write under a URL. A bucket has no lock that ends with its process.

The holder is whoever created the highest-numbered object in `.lock/`, and rewrites it every few
seconds. Another process takes over by creating the next number, once that object has been released
or has stopped changing. Only intervals are measured, so the machines' clocks need not agree.
"""

import contextlib
import os
import threading
import time
from pathlib import Path

from jaxrl_e2e.storage.bucket.objects import Objects
from jaxrl_e2e.system.streams import warn

FOLDER = ".lock"
RENEWAL_SECONDS, EXPIRY_SECONDS = 3.0, 30.0
_RELEASED = b"released"


class Taken(Exception):
    """A live process holds the lease."""


class Lease:
    """Takes the lease, and renews it until `close`.

    Args:
        objects: Those under the URL.
        record: A local file for the holder's token. The caller has locked it, so a holder whose
            token is already there has ended, and need not be waited for.
    """

    def __init__(self, objects: Objects, record: Path):
        self._objects, self._token = objects, os.urandom(16).hex().encode()
        self._number = self._wait_until_free(record.read_bytes() if record.exists() else None) + 1
        self.is_lost = False
        record.write_bytes(self._token)
        try:
            objects.create(f"{FOLDER}/{self._number}", self._token)
        except OSError:  # Servers word it differently if the name is taken, perhaps by a retry.
            if self._newest()[0] < self._number:
                raise
        if not self.is_held():
            raise Taken
        for number in self._numbers()[:-1]:
            objects.delete(f"{FOLDER}/{number}")
        self._closed = threading.Event()
        self._renewing = threading.Thread(target=self._renew, daemon=True)
        self._renewing.start()

    def is_held(self) -> bool:
        """Asks the bucket. Once lost, it stays so."""
        number, contents = self._newest()
        self.is_lost |= number != self._number or not contents.startswith(self._token)
        return not self.is_lost

    def close(self) -> None:
        self._closed.set()
        self._renewing.join()
        self._write(_RELEASED)

    def _renew(self) -> None:
        while not self._closed.wait(RENEWAL_SECONDS):
            self._write(b"%s %d" % (self._token, time.monotonic_ns()))

    def _write(self, contents: bytes) -> None:
        with contextlib.suppress(OSError):  # Then the lease may expire, which `is_held` shows.
            if self.is_held():
                self._objects.write(f"{FOLDER}/{self._number}", contents)

    def _numbers(self) -> list[int]:
        names = (name.rpartition("/")[2] for name in self._objects.names(FOLDER))
        return sorted(int(name) for name in names if name.isdecimal())

    def _newest(self) -> tuple[int, bytes]:
        while numbers := self._numbers():
            with contextlib.suppress(FileNotFoundError):  # A newer holder has just removed it.
                return numbers[-1], self._objects.read(f"{FOLDER}/{numbers[-1]}")
        return 0, _RELEASED

    def _wait_until_free(self, ended_token: bytes | None) -> int:
        """Returns the number of the last holder."""
        first = number, contents = self._newest()
        began, has_warned = time.monotonic(), False
        while contents != _RELEASED and contents.partition(b" ")[0] != ended_token:
            if (number, contents) != first:
                raise Taken
            if (waited := time.monotonic() - began) > EXPIRY_SECONDS:
                break
            if waited > 2 * RENEWAL_SECONDS and not has_warned:
                warn(f"The run's last process is silent. It has {EXPIRY_SECONDS:g} s to answer.")
                has_warned = True
            time.sleep(RENEWAL_SECONDS / 4)
            number, contents = self._newest()
        return number
