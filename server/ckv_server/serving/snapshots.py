"""A snapshot as bytes. It is checked closely, since kernels follow the indices in codes blindly."""

import struct
import zlib
from array import array

import numpy as np

from ckv_kernels.layout import CodeSpec
from ckv_models.cache_layout import SPARE_EVENTS, TIME, CacheRows
from ckv_models.click_outcomes import Outcome
from ckv_models.config import ModelConfig
from ckv_models.trail import GAP_BITS
from ckv_server.engine.core import Engine
from ckv_server.engine.state import Snapshot
from ckv_store.events import HistoryVersion

_FORMAT_VERSION = 1
_FP16_EXPONENT = 0x7C00
# The history version, and the numbers of records, recent events and seen items. A trail is what is left.
_HEADER = struct.Struct("<q16sIII")


def layout_name(engine: Engine) -> str:
    """Saved codes are read only by an engine with the same name."""
    return f"{_FORMAT_VERSION}/{engine.bundle.encoder_version}/{engine.layout.name}"


def pack(snapshot: Snapshot) -> bytes:
    assert isinstance(snapshot.history_version, HistoryVersion)
    header = _HEADER.pack(
        *snapshot.history_version, len(snapshot.records), len(snapshot.recent), len(snapshot.seen)
    )
    arrays: list[np.ndarray] = [np.array(snapshot.recent, np.int64), np.array(snapshot.seen, np.int32)]
    arrays += [tensor.numpy() for tensor in snapshot.records.tensors]
    arrays.append(np.frombuffer(snapshot.trail, np.uint32))
    body = b"".join([header, *(values.tobytes() for values in arrays)])
    return body + zlib.crc32(body).to_bytes(4)


def unpack(data: bytes, engine: Engine) -> Snapshot | None:
    """None if it is damaged, or holds anything that the engine could not have made."""
    if len(data) < _HEADER.size + 4 or zlib.crc32(memoryview(data)[:-4]).to_bytes(4) != data[-4:]:
        return None
    seq, digest, rows, recent_count, seen_count = _HEADER.unpack_from(data)
    layout, offset = engine.layout, _HEADER.size
    trail_bytes = len(data) - 4 - (offset + 16 * recent_count + 4 * seen_count + rows * layout.event_bytes)
    if trail_bytes not in range(4 * min(rows, layout.history), 4 * layout.history + 1, 4):
        return None
    records = layout.empty(rows)
    recent, seen = np.empty((recent_count, 2), np.int64), np.empty(seen_count, np.int32)
    for values in (recent, seen, *(tensor.numpy() for tensor in records.tensors)):
        values[...] = np.frombuffer(data, values.dtype, values.size, offset).reshape(values.shape)
        offset += values.nbytes
    trail = array("I", data[offset:-4])
    if np.frombuffer(trail, np.uint32).max(initial=0) >> GAP_BITS >= engine.config.items:
        return None
    if not (_events_fit(engine, rows, recent, seen) and _rows_fit(engine.config, records)):
        return None
    if rows > layout.kept_events:  # Its pages may have been larger than this engine's.
        records = records.map(lambda tensor: tensor[-layout.kept_events :])
    tokens = [(time, item) for time, item in recent.tolist()]
    return Snapshot(HistoryVersion(seq, digest), records, tokens, array("i", seen.tobytes()), trail)


def _events_fit(engine: Engine, rows: int, recent: np.ndarray, seen: np.ndarray) -> bool:
    most = SPARE_EVENTS + 1
    return bool(
        min(rows, most) <= len(recent) <= (most if rows >= engine.layout.kept_events else min(rows, most))
        and _is_sorted(recent[:, 0])
        and _is_sorted(seen)
        and _is_below(recent[:, 1], _event_numbers(engine.config))
        and _is_below(seen, engine.config.items)
    )


def _rows_fit(config: ModelConfig, records: CacheRows) -> bool:
    columns = {name: column.numpy() for name, column in records.columns.items()}
    if TIME in columns and not _is_sorted(columns[TIME]):
        return False
    limits = {
        "category": config.click.categories + 1 if config.click else 0,
        "number": _event_numbers(config),
    }
    for name in limits.keys() & columns.keys():
        if not _is_below(columns[name].view(f"u{columns[name].itemsize}"), limits[name]):
            return False
    if not config.codes:  # Comparing bits is many times faster than `isfinite` is on fp16.
        vectors = (rows.numpy().view(np.uint16) for rows in (*records.keys, *records.values))
        return all((bits & _FP16_EXPONENT).max(initial=0) < _FP16_EXPONENT for bits in vectors)
    return all(
        _indices_fit(spec, rows.numpy())
        for layer, code in enumerate(config.codes)
        for spec, rows in zip((code.keys, code.values), records.layer(layer), strict=True)
    )


def _indices_fit(spec: CodeSpec, codes: np.ndarray) -> bool:
    if spec.pool_size == 256 or not spec.stages:
        return True
    indices = codes[:, : spec.stages * spec.index_bytes].copy().view(f"<u{spec.index_bytes}")
    return _is_below(indices, spec.pool_size)


def _event_numbers(config: ModelConfig) -> int:
    """A model that reads non-clicks has a number for each item and outcome."""
    return config.items * (len(Outcome) if config.non_clicks else 1)


def _is_below(values: np.ndarray, limit: int) -> bool:
    return int(values.min(initial=0)) >= 0 and int(values.max(initial=0)) < limit


def _is_sorted(values: np.ndarray) -> bool:
    return bool((values[:-1] <= values[1:]).all())
