"""The client with tables and long lists, against a real server, beside `ckv ingest`."""

import asyncio
import random
from contextlib import closing
from datetime import UTC, datetime
from types import SimpleNamespace

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ckv_offline.files.event_file import read_events
from ckv_store.base import open_store
from collectivekv import AsyncClient, Client, Event, ItemUpdate, RecommendRequest, _parts
from collectivekv._calls import ingest
from service_harness import Server, ckv, refused, small_bundle

KINDS = {"pandas": pa.Table.to_pandas, "polars": pl.from_arrow, "arrow": lambda table: table}
ODD = ["007", "7", "NA", " a ", 'q"\\u001f', "\x1f\x0b\n", "é/\u2028😀", "\\"]
SECONDS = [1_700_000_000 + n for n in (5, 1, 1, 9)]
TIMES = {
    "none": None,
    "seconds": pa.array(SECONDS),
    "fractions": pa.array([n + 0.1234567 for n in SECONDS]),
    "milliseconds": pa.array([n * 1000 + 7 for n in SECONDS]),
    "nanoseconds": pa.array([n * 10**9 + 1999 for n in SECONDS]),
    "digits": pa.array([str(n * 10**6 + 1) for n in SECONDS]),
    "naive": pa.array([n * 10**9 + 1999 for n in SECONDS], pa.timestamp("ns")),
    "zoned": pa.array([n * 1000 + 7 for n in SECONDS], pa.timestamp("ms", "Asia/Tokyo")),
    "dates": pa.array([19_000, 19_002, 19_001, 19_001], pa.date32()),
    "text": pa.array(
        ["2024-05-01T12:00:00.5+02:00", "2024-05-01 10:00:00", "2024-05-01", "2024-05-02T01:00Z"]
    ),
}


def log_of(times, rows=300, types="event_type"):
    rng = random.Random(0)
    columns = {
        "User ID": rng.choices(ODD, k=rows),
        "sku": rng.choices(ODD[2:6], k=rows),
        types: rng.choices(["view", "Buy", None, "view;rating=4", "rating=2", "a=b"], k=rows),
    }
    return pa.table(columns | ({} if times is None else {"ts": times.take(rng.choices(range(4), k=rows))}))


def sent(table, **named):
    return [
        (
            e.user_id,
            e.item_id,
            e.time.ToMicroseconds() if e.HasField("time") else None,
            e.event_id,
            e.event_type,
        )
        for e in ingest(table, **named).message.events
    ]


def read(table, folder):
    pq.write_table(table, folder / "log.parquet")
    with read_events(folder / "log.parquet") as file:
        return [tuple(event) for batch in file.events(999) for event in batch]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def server(tmp_path_factory, store):
    small_bundle().save(path := tmp_path_factory.mktemp("model"))
    with Server(path, store, "--max-events", 70) as running:
        yield running


@pytest.mark.parametrize("times", TIMES)
def test_rows_get_the_ids_and_the_order_that_ckv_ingest_gives_them(times, tmp_path):
    expected = read(table := log_of(TIMES[times]), tmp_path)
    assert len(expected) == 300
    for convert in KINDS.values():
        assert sent(convert(table)) == expected


def test_the_rarer_columns_are_read_as_ckv_ingest_reads_them(tmp_path):
    table = log_of(TIMES["seconds"], types="feedback_type")
    table = table.append_column("timeframe", pa.array([None, 3, 2, 1] * 75))
    assert sent(table.to_pandas().set_index("ts")) == read(table, tmp_path)
    export = pa.table(
        {"user_id": ["a"] * 2, "item_id": ["x"] * 2, "timestamp": SECONDS[:2], "event_type": ["", "buy"]}
        | {"event_id": ["own", None]}
    )
    assert sent(export) == read(export, tmp_path) and sent(export)[1][3] == "own"
    renamed = export.rename_columns(["who", "what", "when", "how", "EventId"])
    named = {"user_col": "who", "item_col": "what", "time_col": "when", "type_col": "how"}
    assert sent(renamed, **named, event_id_col="event_id") == sent(export)
    with pytest.warns(UserWarning, match="EventId is not used"):
        assert sent(renamed, **named)[1][3] != "own"


def test_a_table_goes_in_parts_and_adds_nothing_twice(server, store, tmp_path):
    client, expected = server.client(), read(table := log_of(TIMES["seconds"]), tmp_path)
    first, again = client.ingest(table.to_pandas()), client.ingest(pl.from_arrow(table))
    assert (first.accepted, again.accepted, again.duplicates) == (300, 0, 300)
    assert ckv("ingest", tmp_path / "log.parquet", "--store", store)["duplicates"] == 300
    with closing(open_store(store)) as opened:
        stored = [(user, e.item_id, e.event_id) for user in sorted(ODD) for e in opened.history(user, 999)]
    assert stored == [(user, item, event_id) for user, item, _, event_id, _ in expected]
    items = {event_id: item for _, item, event_id in stored}
    assert [items[outcome.event_id] for outcome in first.outcomes] == table["sku"].to_pylist()
    assert client.ingest(table[:0]).outcomes == []


def test_long_lists_go_in_parts_with_progress_and_a_failure_says_how_far_it_got(server, monkeypatch, capsys):
    monkeypatch.setattr(_parts, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(_parts, "time", SimpleNamespace(monotonic=iter(range(99)).__next__))
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    client, events = server.client(), [Event(user_id="long", item_id=str(n)) for n in range(200)]
    refused(
        "INVALID_ARGUMENT",
        client.ingest,
        [*events[:150], Event(user_id="long", item_id="")],
        match=r"events\[10\].item_id is empty .* the first 140 of 151 events were done",
    )
    assert "Ingest: 46%, " in capsys.readouterr().err
    monkeypatch.undo()

    async def send():
        async with AsyncClient(server.target) as other:
            return await other.ingest(events)

    result = asyncio.run(send())
    assert (result.accepted, result.duplicates) == (60, 140)
    assert [outcome.event_id for outcome in result.outcomes] == [event.event_id for event in events]
    ids = [f"new-{n}" for n in range(300)]
    client.update_items(ItemUpdate(item_id, tags=[item_id], vector=[0.5] * 4096) for item_id in ids)
    assert [item.tags for item in client.get_items(ids)] == [[item_id] for item_id in ids]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"item_id": [7, 8]}, TypeError, "item_id must hold strings, and row 1 has the int 7"),
        ({"user_id": ["a", None]}, ValueError, "user_id is empty in row 2"),
        ({"user_id": pd.array(["a", None], "string")}, ValueError, "user_id is empty in row 2"),
        ({"time": [datetime(2024, 1, 1, tzinfo=UTC), None]}, ValueError, "time has NaT in row 2"),
        ({"time": [1.7e9, None]}, ValueError, "time has nan in row 2"),
        ({"time": ["01/02/2024", "02/02/2024"]}, ValueError, "time has '01/02/2024' in row 1"),
        ({"time": [20240531, 20240601]}, ValueError, "20240531, which may be dates"),
        ({"time": [45_000.5, 45_001.0]}, ValueError, "45000, which may be dates"),
        ({"seen": ["2024-05-01", "2024-05-02"]}, ValueError, "pass time_col='seen'"),
    ],
)
def test_an_unclear_table_is_refused_before_anything_is_sent(change, error, message):
    with pytest.raises(error, match=message):
        ingest(pd.DataFrame({"user_id": ["a", "b"], "item_id": ["x", "y"]} | change))


@pytest.mark.parametrize(
    ("field", "call"),
    [
        ("user_id", lambda c: c.recommend(7)),
        ("user_id", lambda c: c.recommend(0)),
        ("user_id", lambda c: c.batch_recommend([RecommendRequest(7)])),
        ("user_id", lambda c: c.ingest([Event(user_id=7, item_id="x")])),
        ("item_id", lambda c: c.recommend("a", events=[Event(item_id=7.0)])),
        ("event_id", lambda c: c.ingest([Event(user_id="a", item_id="x", event_id=0)])),
        ("item_ids", lambda c: c.rank("a", pd.Series([1, 2]))),
        ("exclude_item_ids", lambda c: c.recommend("a", exclude_item_ids=["x", None])),
        ("allow", lambda c: c.similar_items("x", allow=[b"x"])),
        ("item_id", lambda c: c.similar_items(7)),
        ("item_id", lambda c: c.update_items([ItemUpdate(7, hidden=True)])),
        ("user_ids", lambda c: c.prefetch([7])),
        ("user_id", lambda c: c.delete_user(7)),
        ("user_id", lambda c: c.get_history(7)),
        ("event_ids", lambda c: c.delete_events("a", [7])),
        ("to_user_id", lambda c: c.merge_users("a", 7)),
    ],
)
def test_an_id_that_is_no_string_is_refused_by_its_fields_name(server, field, call):
    with (
        Client(server.target) as client,
        pytest.raises(TypeError, match=rf"\b{field} must be a string, not the"),
    ):
        call(client)
