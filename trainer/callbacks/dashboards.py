"""The files of VisualDL and TensorBoard: each library's own messages, framed as its reader expects.

Their writers are not used. They buffer on a thread, which loses records to a kill, and cannot continue a file.
"""

import struct
import time
from abc import ABC, abstractmethod
from typing import NamedTuple

_LENGTH = struct.Struct("<Q")


class Point(NamedTuple):
    tag: str
    step: int
    value: float


class Dashboard(ABC):
    # How the reader knows its files. A time stamp follows.
    prefix: str
    # The bytes of a frame before and after its message.
    _margins: tuple[int, int]

    @abstractmethod
    def header(self) -> bytes: ...

    @abstractmethod
    def encode(self, point: Point) -> bytes: ...

    @abstractmethod
    def _frame(self, message: bytes) -> bytes: ...

    @abstractmethod
    def _parse(self, message: bytes) -> Point | None: ...

    def decode(self, content: bytes) -> tuple[list[tuple[Point, int]], int]:
        """Each point with its offset, and where the whole records end."""
        from google.protobuf.message import DecodeError

        (before, after), points, offset = self._margins, [], 0
        while offset + before <= len(content):
            end = offset + before + _LENGTH.unpack_from(content, offset)[0]
            message = content[offset + before : end]
            # A power cut leaves zeros, which would read as empty records.
            if not message or content[offset : end + after] != self._frame(message):
                break
            try:
                if point := self._parse(message):
                    points.append((point, offset))
            except (DecodeError, IndexError):
                break
            offset = end + after
        return points, offset


class VisualDL(Dashboard):
    prefix = "vdlrecords."
    _margins = (8, 0)

    def __init__(self) -> None:
        from visualdl.component import base_component

        self._messages = base_component

    def header(self) -> bytes:
        return self._frame(self._messages.meta_data(walltime=round(time.time() * 1000)).SerializeToString())

    def encode(self, point: Point) -> bytes:
        record = self._messages.scalar(point.tag, point.value, point.step, round(time.time() * 1000))
        return self._frame(record.SerializeToString())

    def _frame(self, message: bytes) -> bytes:
        return _LENGTH.pack(len(message)) + message

    def _parse(self, message: bytes) -> Point | None:
        value = self._messages.Record.FromString(message).values[0]
        return Point(value.tag, value.id, value.value) if value.HasField("value") else None


class TensorBoard(Dashboard):
    prefix = "events.out.tfevents."
    _margins = (12, 4)

    def __init__(self) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        self._event, self._checksum = Event, masked_crc32c

    def header(self) -> bytes:
        # The second event has an open dashboard forget the file that this one replaces.
        return self._record(file_version="brain.Event:2") + self._record(step=0, session_log={"status": "START"})

    def encode(self, point: Point) -> bytes:
        return self._record(step=point.step, summary={"value": [{"tag": point.tag, "simple_value": point.value}]})

    def _record(self, **fields: object) -> bytes:
        return self._frame(self._event(wall_time=time.time(), **fields).SerializeToString())

    def _frame(self, message: bytes) -> bytes:
        return b"".join(
            part + struct.pack("<I", self._checksum(part)) for part in (_LENGTH.pack(len(message)), message)
        )

    def _parse(self, message: bytes) -> Point | None:
        event = self._event.FromString(message)
        return next((Point(value.tag, event.step, value.simple_value) for value in event.summary.value), None)


DASHBOARDS: dict[str, type[Dashboard]] = {"visualdl": VisualDL, "tensorboard": TensorBoard}
