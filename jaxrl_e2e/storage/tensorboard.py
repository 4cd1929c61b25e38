"""Metric rows as TensorBoard events, in one folder per member.

The events are encoded here. tensorboardX takes over half a second to import, and its writer keeps
a thread and a file open for each member.
"""

import array
import shutil
import struct
import time
from collections.abc import Iterable
from pathlib import Path

import crc32c

from jaxrl_e2e.core.settings import Json

MEMBERS = 64  # TensorBoard cannot draw more curves than this legibly.


class Events:
    def __init__(self, run_dir: Path):
        """Starts empty."""
        self._folder = run_dir / "tensorboard"
        self._name = f"events.out.tfevents.{int(time.time())}.jaxrl_e2e"
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(exist_ok=True)

    def write(self, rows: Iterable[Json]) -> None:
        records: dict[int, list[bytes]] = {}
        for row in rows:
            if row["member"] < MEMBERS:
                records.setdefault(row["member"], []).append(_event(_scalars(row)))
        for member, events in records.items():
            folder = self._folder / f"member_{member}"
            folder.mkdir(parents=True, exist_ok=True)
            with open(folder / self._name, "ab") as file:
                if file.tell() == 0:
                    file.write(_event(_field(3, b"brain.Event:2")))
                file.writelines(events)


# The numbers below are those of the fields in TensorFlow's event.proto and summary.proto.


def _scalars(row: Json) -> bytes:
    values = b"".join(
        _field(1, _field(1, name.encode()) + b"\x15" + array.array("f", [x]).tobytes())
        for name, x in row.items()
        if x is not None and name not in ("member", "step")
    )
    return b"\x10" + _varint(row["step"]) + _field(5, values)


def _event(fields: bytes) -> bytes:
    """A TFRecord: a length and the data, each with a masked checksum."""
    data = b"\x09" + struct.pack("<d", time.time()) + fields
    record = b""
    for part in (struct.pack("<Q", len(data)), data):
        crc = crc32c.crc32c(part)
        record += part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
    return record


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(n: int) -> bytes:
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + _varint(n >> 7)
