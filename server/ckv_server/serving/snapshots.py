"""A snapshot as bytes. It is checked closely, since kernels follow the indices in codes blindly."""

import json
import struct
from array import array

import numpy as np

from ckv_kernels.layout import CodeSpec
from ckv_models.cache_layout import SPARE_EVENTS, TIME, CacheRows
from ckv_models.config import ModelConfig
from ckv_models.trail import GAP_BITS
from ckv_server.engine.core import Engine
from ckv_server.engine.pasts import Past
from ckv_server.engine.state import Snapshot
from ckv_store.events import HistoryVersion

_FORMAT_VERSION = 3
_FP16_EXPONENT = 0x7C00
# The history version, and the numbers of records, recent events, seen items and events in the trail.
# What is left after those is the ids that the encoder lacks, as JSON.
_HEADER = struct.Struct("<q16sIIII")


def layout_name(engine: Engine) -> str:
    """Saved codes are read only by an engine with the same name."""
    return f"{_FORMAT_VERSION}/{engine.bundle.encoder_version}/{engine.layout.name}"


def pack(snapshot: Snapshot) -> bytes:
    assert isinstance(snapshot.history_version, HistoryVersion)
    past = snapshot.past
    sizes = len(snapshot.records), len(snapshot.recent), len(snapshot.seen), len(past.trail)
    header = _HEADER.pack(*snapshot.history_version, *sizes)
    arrays: list[np.ndarray] = [np.array(snapshot.recent, np.int64), np.array(snapshot.seen, np.int32)]
    arrays += [tensor.numpy() for tensor in snapshot.records.tensors]
    unknown = json.dumps(past.unknown).encode() if past.unknown else b""
    return b"".join([header, *(values.tobytes() for values in arrays), past.trail, past.times, unknown])


def unpack(data: bytes, engine: Engine) -> Snapshot | None:
    """None if it holds anything that the engine could not have made. Other damage is for its tag to find."""
    if len(data) < _HEADER.size:
        return None
    seq, digest, rows, recent_count, seen_count, trail_count = _HEADER.unpack_from(data)
    layout, offset = engine.layout, _HEADER.size
    past_at = offset + 16 * recent_count + 4 * seen_count + rows * layout.event_bytes
    if past_at > len(data) or not min(rows, layout.history) <= trail_count <= layout.history:
        return None
    records = layout.empty(rows)
    recent, seen = np.empty((recent_count, 2), np.int64), np.empty(seen_count, np.int32)
    for values in (recent, seen, *(tensor.numpy() for tensor in records.tensors)):
        values[...] = np.frombuffer(data, values.dtype, values.size, offset).reshape(values.shape)
        offset += values.nbytes
    past = _past(data[past_at:], trail_count, engine)
    if not (past and _events_fit(engine, rows, recent, seen) and _rows_fit(engine.config, records)):
        return None
    if rows > layout.kept_events:  # Its pages may have been larger than this engine's.
        records = records.map(lambda tensor: tensor[-layout.kept_events :])
    tokens = [(time, item) for time, item in recent.tolist()]
    return Snapshot(HistoryVersion(seq, digest), records, tokens, array("i", seen.tobytes()), past)


def _past(data: bytes, events: int, engine: Engine) -> Past | None:
    config, ids_at = engine.config, 4 * events + 8 * min(events, SPARE_EVENTS + 1)
    try:
        unknown = json.loads(data[ids_at:] or "[]")
        past = Past(array("I", data[: 4 * events]), array("q", data[4 * events : ids_at])).knowing(unknown)
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
    numbers = (config.items + len(past.unknown) * bool(config.own_new_items)) * config.type_count
    sound = (
        len(data) >= ids_at
        and list(past.unknown) == unknown
        and engine.bundle.item_index.keys().isdisjoint(unknown)
        and _is_below(np.frombuffer(past.trail, np.uint32) >> GAP_BITS, numbers)
        and _is_sorted(np.frombuffer(past.times, np.int64))
    )
    return past if sound else None


def _events_fit(engine: Engine, rows: int, recent: np.ndarray, seen: np.ndarray) -> bool:
    most = SPARE_EVENTS + 1
    return bool(
        min(rows, most) <= len(recent) <= (most if rows >= engine.layout.kept_events else min(rows, most))
        and _is_sorted(recent[:, 0])
        and _is_sorted(seen)
        and _is_below(recent[:, 1], engine.config.event_numbers)
        and _is_below(seen, engine.config.items)
    )


def _rows_fit(config: ModelConfig, records: CacheRows) -> bool:
    columns = {name: column.numpy() for name, column in records.columns.items()}
    if TIME in columns and not _is_sorted(columns[TIME]):
        return False
    limits = {
        "category": config.click.categories + 1 if config.click else 0,
        "number": config.event_numbers,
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


def _is_below(values: np.ndarray, limit: int) -> bool:
    return int(values.min(initial=0)) >= 0 and int(values.max(initial=0)) < limit


def _is_sorted(values: np.ndarray) -> bool:
    return bool((values[:-1] <= values[1:]).all())
