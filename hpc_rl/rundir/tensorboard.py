"""Event files for TensorBoard.

Its own writer would cost each start of the controller NumPy's import, and a thread's buffer that a
kill loses. Only its message types are used.
"""

import socket
import struct
import time
from pathlib import Path

from google_crc32c import value as crc32c
from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]

from hpc_rl.fs.atomic import make_folder
from hpc_rl.fs.lines import Line


class EventFile:
    """A new one for each incarnation. TensorBoard reads a folder's files in the order of names."""

    def __init__(self, folder: Path) -> None:
        make_folder(folder)
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._file = (folder / name).open("xb", buffering=0)
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add(self, line: Line, section: str) -> None:
        event = Event(wall_time=line.get("time", time.time()), step=line["step"])
        for name, value in line.items():
            if name not in ("step", "time") and value is not None:
                event.summary.value.add(tag=f"{section}/{name}", simple_value=value)
        self._write(event)

    def close(self) -> None:
        self._file.close()

    def _write(self, event: Event) -> None:
        data = event.SerializeToString()
        size = struct.pack("<Q", len(data))
        self._file.write(size + _checksum(size) + data + _checksum(data))


def _checksum(data: bytes) -> bytes:
    """As the TFRecord format masks it."""
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
