"""A log's events in batches for a store, with the ids derived from them.

Sorting text in DuckDB and making Python objects of it take several times as long as the store does. So each
row becomes a record of numbers, the records are dealt into ranges of users in a temporary file, and NumPy
sorts one range at a time.

A derived id is a hash of the event's user, item, time, type and occurrence. Stores hold these, so the rule
must never change.
"""

import binascii
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from typing import BinaryIO

import duckdb
import nanoarrow
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ckv_models.progress import progress
from ckv_offline.files.sql import Connection
from ckv_store.batches import MOST_EVENTS, EventBatch, Texts
from ckv_store.events import MAX_ID_BYTES
from collectivekv._tables import derived_id

_RANGE_EVENTS = 1 << 16  # So that a user's place in a range has 16 bits, which NumPy sorts fastest.
_MOST_RANGES = 512  # Each is read from every run, so a larger log has larger ones.
_BATCH_EVENTS = 1 << 14  # Few enough that a running server's writes wait only briefly for each commit.
_ID_BYTES = 12
_FIELDS = {"row": "i8", "user": "i4", "item": "i4", "type": "i4", "stored": "u1", "digest": "V16"}
_IF_PRESENT = {"time": "i8", "tie": "f8"}


class _Dictionary:
    """A query's texts, end to end."""

    def __init__(self, query: duckdb.DuckDBPyRelation) -> None:
        data, lengths = bytearray(), []
        for chunk in nanoarrow.c_array_stream(query):
            assert chunk.child(0).schema.format == "u"  # UTF-8, with offsets of 32 bits.
            view = chunk.child(0).view()
            ends = np.frombuffer(view.buffer(1), np.int32, chunk.length + 1)
            data += memoryview(view.buffer(2))[: ends[-1]]
            lengths.append(np.diff(ends))
        self._starts = np.append(0, np.cumsum(np.concatenate(lengths)))
        self._data = data + bytes(MAX_ID_BYTES)

    def __getitem__(self, number: int) -> str:
        return self._data[self._starts[number] : self._starts[number + 1]].decode()

    def take(self, numbers: NDArray[np.int32]) -> Texts:
        """Each is padded with whatever follows it."""
        starts = self._starts[numbers]
        lengths = self._starts[numbers + 1] - starts
        return Texts(sliding_window_view(np.frombuffer(self._data, np.uint8), lengths.max())[starts], lengths)


class Batches:
    """Of the view `sound`, whose ids are numbered in the tables `{prefix}users` and `{prefix}items`.

    Every sound row counts among its event's occurrences, even if it is not `stored`.
    """

    def __init__(self, connection: Connection, prefix: str, present: list[str]) -> None:
        self._connection, self._prefix, self._present = connection, prefix, present
        self._record = np.dtype([*_FIELDS.items(), *((name, _IF_PRESENT[name]) for name in present)])
        connection.execute(
            "CREATE OR REPLACE TABLE types AS SELECT *, (row_number() OVER () - 1)::INTEGER AS number"
            " FROM (SELECT DISTINCT event_type, kind FROM sound)"
        )
        types = connection.sql("SELECT encode(event_type), kind FROM types ORDER BY number").fetchall()
        self._types, self._kinds = Texts.of([name for name, _ in types]), [kind for _, kind in types]
        self._items = _Dictionary(connection.sql(f"SELECT item_id FROM {prefix}items ORDER BY number"))
        counts = connection.sql(f"SELECT events FROM {prefix}users ORDER BY number").fetchnumpy()["events"]
        self._rows = int(counts.sum())
        self._firsts = _cuts(np.asarray(counts), max(_RANGE_EVENTS, self._rows // _MOST_RANGES))

    def __iter__(self) -> Iterator[EventBatch]:
        with tempfile.TemporaryFile(prefix="ckv-") as file:
            runs = self._deal(file)
            users = self._connection.cursor().execute(
                f"SELECT user_id FROM {self._prefix}users ORDER BY number"
            )
            for place, (first, end) in enumerate(pairwise(self._firsts.tolist())):
                parts = []
                for start, stop in runs[:, place : place + 2].tolist():
                    file.seek(start * self._record.itemsize)
                    parts.append(file.read((stop - start) * self._record.itemsize))
                records = np.frombuffer(b"".join(parts), self._record)
                yield from self._batches(records, first, [name for (name,) in users.fetchmany(end - first)])

    def _deal(self, file: BinaryIO) -> NDArray[np.int64]:
        """Writes runs of records, each in the order of the ranges. Returns where each run's ranges begin."""
        ranges = len(self._firsts) - 1
        range_of = np.repeat(np.arange(ranges, dtype=np.min_scalar_type(ranges)), np.diff(self._firsts))
        runs, written = [], 0
        with progress("sorting", total=self._rows) as bar:
            for records in self._records():
                places = range_of[records["user"]]
                file.write(records.take(np.argsort(places, kind="stable")).data)
                runs.append(written + np.append(0, np.cumsum(np.bincount(places, minlength=ranges))))
                written += len(records)
                bar.update(len(records))
        return np.array(runs)

    def _records(self) -> Iterator[NDArray]:
        sql = {
            "user": "u.number",
            "item": "i.number",
            "type": "t.number",
            "stored": "stored::UTINYINT",
            "digest": "md5_number(json_array(user_id, item_id, time, kind, 1)::VARCHAR)",
            "tie": "coalesce(tie, 'nan')",
        }
        names = self._record.names or ()
        found = self._connection.sql(
            f"""SELECT {", ".join(f'{sql.get(name, name)} AS "{name}"' for name in names)} FROM sound
            JOIN {self._prefix}users u USING (user_id) JOIN {self._prefix}items i USING (item_id)
            JOIN types t USING (event_type, kind)"""
        )
        for chunk in nanoarrow.c_array_stream(found):
            records = np.empty(chunk.length, self._record)
            for name, column in zip(names, chunk.children, strict=True):
                records[name] = np.frombuffer(column.view().buffer(1), self._record[name], chunk.length)
            yield records

    def _batches(self, records: NDArray, first: int, user_ids: list[str]) -> Iterator[EventBatch]:
        records = records.take(np.argsort(records["row"], kind="stable"))
        ids = np.ascontiguousarray(records["digest"])[:, None].view(np.uint8)
        users = (records["user"] - first).astype(np.min_scalar_type(len(user_ids) - 1))
        for place, occurrence in _repeats(ids.view(np.uint64)):
            ids[place, :_ID_BYTES] = self._id(records[place], user_ids[users[place]], occurrence)
        order = np.flatnonzero(records["stored"])
        for key in (*(records[name] for name in ("tie", "time") if name in self._present), users):
            order = order[np.argsort(key[order], kind="stable")]
        for part in _parts(users[order]):
            chosen = order[part]
            some, (present, counts) = records.take(chosen), _runs(users[chosen])
            digits = np.frombuffer(binascii.hexlify(ids.take(chosen, 0).data), np.uint8).reshape(
                len(some), -1
            )
            yield EventBatch(
                [user_ids[user] for user in present.tolist()],
                counts,
                self._items.take(some["item"]),
                some["time"].copy() if "time" in self._present else None,
                Texts(digits[:, : 2 * _ID_BYTES], np.full(len(some), 2 * _ID_BYTES)),
                self._types.take(some["type"]),
            )

    def _id(self, record: np.void, user_id: str, occurrence: int) -> NDArray[np.uint8]:
        time = int(record["time"]) if "time" in self._present else None
        facts = user_id, self._items[record["item"]], time, self._kinds[record["type"]], occurrence
        return np.frombuffer(bytes.fromhex(derived_id(*facts)), np.uint8)


def _repeats(digests: NDArray[np.uint64]) -> Iterator[tuple[int, int]]:
    """The places of those that have come before, and how often each has now come."""
    if np.diff(np.sort(digests[:, 0])).all():
        return iter(())
    order, places = np.lexsort(digests.T), np.arange(len(digests))
    begins = np.append(True, np.diff(digests[order], axis=0).any(axis=1))
    occurrences = 1 + places - np.maximum.accumulate(places * begins)
    return zip(order[~begins].tolist(), occurrences[~begins].tolist(), strict=True)


def _cuts(counts: NDArray[np.int64], size: int) -> NDArray[np.intp]:
    """The bounds of groups of users whose events begin within the same `size`."""
    groups = (np.cumsum(counts) - counts) // size
    return np.append(np.flatnonzero(np.diff(groups, prepend=-1)), len(counts))


def _runs(users: NDArray[np.unsignedinteger]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The distinct users, and their counts."""
    counts = np.bincount(users)
    return np.flatnonzero(counts), counts[counts > 0]


def _parts(users: NDArray[np.unsignedinteger]) -> Iterator[slice]:
    """Of sorted events. Only a history too long for a batch is cut."""
    counts = _runs(users)[1]
    for start, end in pairwise(np.append(0, np.cumsum(counts))[_cuts(counts, _BATCH_EVENTS)].tolist()):
        yield from (slice(at, min(at + MOST_EVENTS, end)) for at in range(start, end, MOST_EVENTS))
