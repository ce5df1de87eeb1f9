"""A snapshot as bytes. Its checksum matters: kernels follow the indices in codes without checking them."""

import struct
import zlib
from array import array

import numpy as np

from ckv_server.engine.core import Engine
from ckv_server.engine.state import Snapshot
from ckv_store.events import HistoryVersion

_FORMAT_VERSION = 1
_HEADER = struct.Struct(
    "<q16sIII"
)  # The history version, and the numbers of records, recent events and seen items.


def layout_name(engine: Engine) -> str:
    """Saved codes are read only by an engine with the same name."""
    return f"{_FORMAT_VERSION}/{engine.bundle.version}/{engine.layout.name}"


def pack(snapshot: Snapshot) -> bytes:
    assert isinstance(snapshot.history_version, HistoryVersion)
    header = _HEADER.pack(
        *snapshot.history_version, len(snapshot.records), len(snapshot.recent), len(snapshot.seen)
    )
    arrays: list[np.ndarray] = [np.array(snapshot.recent, np.int64), np.array(snapshot.seen, np.int32)]
    arrays += [tensor.numpy() for tensor in snapshot.records.tensors]
    body = b"".join([header, *(values.tobytes() for values in arrays)])
    return body + zlib.crc32(body).to_bytes(4)


def unpack(data: bytes, engine: Engine) -> Snapshot | None:
    """None if it is damaged."""
    if len(data) < _HEADER.size + 4 or zlib.crc32(memoryview(data)[:-4]).to_bytes(4) != data[-4:]:
        return None
    seq, digest, rows, recent_count, seen_count = _HEADER.unpack_from(data)
    records = engine.layout.empty(rows)
    recent, seen = np.empty((recent_count, 2), np.int64), np.empty(seen_count, np.int32)
    arrays, offset = [recent, seen, *(tensor.numpy() for tensor in records.tensors)], _HEADER.size
    if offset + sum(values.nbytes for values in arrays) != len(data) - 4:
        return None
    for values in arrays:
        values[...] = np.frombuffer(data, values.dtype, values.size, offset).reshape(values.shape)
        offset += values.nbytes
    tokens = [(time, item) for time, item in recent.tolist()]
    return Snapshot(HistoryVersion(seq, digest), records, tokens, array("i", seen.tobytes()))
