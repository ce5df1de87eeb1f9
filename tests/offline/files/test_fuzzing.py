"""Generated files are read rightly or refused, and mutated ones never end in a traceback."""

import csv
import gzip
import io
import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone

import duckdb

from ckv_models.errors import InputError
from ckv_offline.files.catalogue import read_catalogue
from ckv_offline.files.delimited import read_delimited
from ckv_offline.files.options import ReadOptions
from ckv_offline.files.tables import explained
from ckv_store.events import MAX_ID_BYTES, ItemUpdate
from ckv_store.items import pack_vector
from fuzzing import mutated, rounds, unhurried

ODD = [
    "007",
    "7",
    "NA",
    "é",
    "O'Neil",
    'a"b',
    "a,b",
    "a\\",
    "x\ny",
    "%s",
    "{x}",
    "$1",
    "-1",
    "1e5",
    "#3",
    "🙂",
]
NAMES = ["", "note", "it's", 'a"b', "a.b", "row", "rowid", "select", "{x}", "source", "cells", "c0", "?"]
PIECES = [
    *"\"',;|\t\n\r[]{}()\\\0 .:-",
    "::",
    "null",
    "NaN",
    "1e999",
    "9" * 30,
    "\ufeff",
    "²",
    "\\ud800",
    "\n\n",
]
TIMES = [
    lambda when: int(when.timestamp()),
    lambda when: str(int(when.timestamp()) * 1000),
    lambda when: when.isoformat(),
    lambda when: when.astimezone(timezone(timedelta(hours=-3.5))).isoformat(" "),
    lambda when: when.strftime("%d %b %Y %I:%M:%S %p"),
    lambda when: when.strftime("%Y%m%d%H%M%S"),
]
OPTIONS = [
    *({"header": False}, {"user_per_line": True}, {"user_col": "1", "item_col": "2"}, {"min_label": 1.0}),
    *({"list_separator": "space"}, {"zone_col": "4"}, {"time_format": "iso"}, {"order_col": "4"}),
    *({"event_id_col": "4"}, {"separator": "space"}, {"time_col": "4"}, *[{}] * 9),
]


def saved(rng, columns, scratch):
    """A table's bytes, in any format, with its columns in any order and one more of an odd name."""
    size = len(next(iter(columns.values())))
    columns = {rng.choice(NAMES): rng.choices(ODD, k=size)} | columns
    names = rng.sample(list(columns), len(columns))
    records = [{name: columns[name][n] for name in names} for n in range(size)]
    text = io.StringIO()
    match rng.choice(["csv", "csv", "csv", "lines", "lines", "array", "parquet"]):
        case "csv":
            quoting, end = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(["\n", "\r\n"])
            writer = csv.writer(text, delimiter=rng.choice(",;\t|"), quoting=quoting, lineterminator=end)
            writer.writerows([names, *(record.values() for record in records)])
        case "lines":
            text.writelines(json.dumps(record) + "\n" for record in records)
        case "array":
            json.dump(records, text, ensure_ascii=False, indent=rng.choice([None, 1]))
        case _:
            rows = [{name or "blank": value for name, value in record.items()} for record in records]
            duckdb.sql("SELECT unnest(r) FROM (SELECT unnest($1) r)", params=[rows]).write_parquet(
                str(scratch)
            )
            return scratch.read_bytes()
    return text.getvalue().encode()


def spoiled(rng, data):
    if data.startswith(b"PAR1") or rng.random() < 0.2:
        return mutated(rng, gzip.compress(data, mtime=0) if rng.random() < 0.3 else data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        at = rng.randrange(len(data) + 1)
        data = data[:at] + rng.choice([*PIECES, ""]).encode() + data[at + rng.choice([0, 0, 1, 3, 20]) :]
    return data


def some_events(rng):
    """The columns, and the events in their histories' order."""
    start, spell = datetime(2024, 3, 30, tzinfo=UTC), rng.choice(TIMES)
    times = [start + timedelta(seconds=n) for n in rng.sample(range(1, 10**6), rng.choice([1, 3, 12]))]
    users, items = rng.choices(rng.sample(ODD, 2), k=len(times)), rng.choices(ODD, k=len(times))
    events = sorted(zip(users, [int(t.timestamp()) * 10**6 for t in times], items, strict=True))
    if rng.random() < 0.75:
        return {"user_id": users, "Item ID": items, "timestamp": [*map(spell, times)]}, events
    rows = {user: [n for n, each in enumerate(users) if each == user] for user in users}
    listed = [[items[n] for n in own] for own in rows.values()]
    stamps = [[int(times[n].timestamp()) for n in own] for own in rows.values()]
    return {"user": [*rows], "item_ids": listed, "timestamps": stamps}, events


@unhurried
def test_mutated_event_files(log, tmp_path):
    """Finding the separator and the header needs no database, so it gets twenty inputs to the rest's one."""
    right = 0
    for rng in rounds("event-files", 60):
        columns, expected = some_events(rng)
        data = saved(rng, columns, tmp_path / "scratch")
        for _ in range(20):
            with suppress(InputError), explained(log.write(spoiled(rng, data)).path):
                read_delimited(log.path, False, ReadOptions(**rng.choice(OPTIONS)))
        with suppress(InputError):
            if rng.random() < 0.6:
                log.write(spoiled(rng, data)).read(**rng.choice(OPTIONS))
                assert all(0 < len(e.user_id.encode()) <= MAX_ID_BYTES and e.item_id for e in log.events)
            else:
                log.write(data).read()
                assert [(e.user_id, e.time, e.item_id) for e in log.events] == expected
                right += 1
    assert right > 15


def some_items(rng):
    ids, length = rng.sample(ODD, rng.choice([1, 3, 8])), rng.choice([1, 3])
    columns = {
        "tags": [rng.sample(ODD, rng.randrange(1, 4)) for _ in ids],
        "hidden": [rng.random() < 0.5 for _ in ids],
        "title": [" ".join(rng.choices(ODD, k=3)) for _ in ids],
        "vector": [[rng.gauss(0, 10 ** rng.randint(-9, 9)) for _ in range(length)] for _ in ids],
    }
    columns = {name: columns[name] for name in rng.sample(list(columns), rng.randint(1, 4))}
    stored = {"tags": tuple, "hidden": bool, "title": str, "vector": pack_vector}
    updates = [
        ItemUpdate(item_id, **{name: stored[name](cells[n]) for name, cells in columns.items()})
        for n, item_id in enumerate(ids)
    ]
    return {"item_id": ids} | columns, updates


@unhurried
def test_mutated_catalogue_files(log, tmp_path):
    right = 0
    for rng in rounds("catalogue-files", 80):
        columns, expected = some_items(rng)
        data = saved(rng, columns, tmp_path / "scratch")
        with suppress(InputError):
            if rng.random() < 0.6:
                named = rng.choice([{}, {}, {}, {"item": "1", "tags": "2"}, {"vector": "2"}, {"title": "2"}])
                for update in read_catalogue(log.write(spoiled(rng, data)).path, named):
                    assert 0 < len(update.item_id.encode()) <= MAX_ID_BYTES and all(update.tags or ())
            else:
                assert read_catalogue(log.write(data).path) == expected
                right += 1
    assert right > 20


def test_parquet_with_a_damaged_name_is_refused(log):
    data = log.write("SELECT 1 AS user_id, 2 AS item_id").path.read_bytes()
    assert "is not UTF-8" in log.write(data.replace(b"item_id", b"\xfd\x98em_id")).refusal()
