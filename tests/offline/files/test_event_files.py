import gzip
import json
import re

import duckdb
import pytest

from ckv_models.errors import InputError
from ckv_offline.files.event_file import read_events, read_histories
from ckv_offline.files.options import ReadOptions
from offline_logs import as_lists

HEADER = ("user_id", "item_id", "timestamp")
ROWS = [
    ("1", "007", "1700000300"),
    ("2", "7", "1700000100"),
    ("1", "NA", "1700000200"),
    ("2", "0", "1700000100"),
]
EXPECTED = [
    ("1", "NA", 1700000200_000000),
    ("1", "007", 1700000300_000000),
    ("2", "7", 1700000100_000000),
    ("2", "0", 1700000100_000000),
]


def text(separator=",", header=HEADER, rows=ROWS, end="\n"):
    return "".join(separator.join(row) + end for row in ([header] if header else []) + rows)


@pytest.fixture
def read(tmp_path):
    def read(content, name="events.csv", **options):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with read_events(path, ReadOptions(**options)) as file:
            read.summary = file.summary
            read.events = [event for batch in file.events(3) for event in batch]
        return [event[:3] for event in read.events]

    return read


SAME = {
    "plain": text(),
    "tabs": text("\t"),
    "semicolons": text(";"),
    "bars": text("|"),
    "spaces": text("   "),
    "padded": text(" , "),
    "windows": "\ufeff" + text(end="\r\n"),
    "old mac": text(end="\r"),
    "mixed line ends": text(end="\r\n").replace("\r\n", "\n", 2),
    "quoted": text(rows=[tuple(f'"{cell}"' for cell in row) for row in ROWS]),
    "title and empty rows": "Export, March\n\n,,\n" + text(end="\n\n,,\n"),
    "separator hint": "sep=;\n" + text(";"),
    "trailing separators": text(end=",\n"),
    "header case": text(header=("User ID", "MOVIE_ID", " TimeStamp ")),
    "typed header": text("\t", ("user_id:token", "item_id:token", "timestamp:float")),
    "joined files": text(rows=ROWS[:2]) + text(rows=ROWS[2:]),
    "index column": text(header=("", *HEADER), rows=[(str(i), *row) for i, row in enumerate(ROWS)]),
    "text with line breaks": text(header=(*HEADER, "note"), rows=[(*row, '"a,\n""b"""') for row in ROWS]),
    "bare quotes among tabs": text(
        "\t", (*HEADER, "title"), [(*row, '"Weird') for row in ROWS[:3]] + ROWS[3:]
    ),
    "a stray NUL": text(header=(*HEADER, "note"), rows=[(*row, "a\0b") for row in ROWS[:1]] + ROWS[1:]),
    "no header": text(header=None),
    "movielens": text("::", None, [(user, item, "5", time) for user, item, time in ROWS]),
    "gzip": gzip.compress(text().encode()),
    "json lines": "".join(json.dumps(dict(zip(HEADER, row, strict=True))) + "\n\n" for row in ROWS),
    "json array": json.dumps([dict(zip(HEADER, row, strict=True)) for row in ROWS], indent=1),
    "nested json": "".join(
        json.dumps({"user": {"id": int(user)}, "item": {"id": item}, "ts": int(time)}) + "\n"
        for user, item, time in ROWS
    ),
}


@pytest.mark.parametrize("form", SAME)
def test_each_way_of_saving_gives_the_same_events(read, form):
    assert read(SAME[form]) == EXPECTED


REFUSED = {
    "is empty": " \n\n",
    "holds no events": text(rows=[]),
    "no item column among user, thing; name it with --item-col": "user,thing\n1,2\n",
    "line 3 of": 'user,item,note\n1,2,x\n1,3,"oops\n1,4,x\n',
    "a row has more than 3 cells": text() + "3,a,b,1700000000\n",
    "line 6 is not UTF-8": text().encode() + b"3,caf\xe9,1700000000\n",
    "save it as UTF-8": text().encode("utf-16"),
    "save it as CSV": b"PK\x03\x04 and so on",
    "cannot read": gzip.compress(text(rows=ROWS * 50).encode())[:-20],
    "text before its JSON records": "# dump\n" + '{"user": 1, "item": 2}\n' * 2,
    "Malformed JSON": '{"user": 1, "item": 2}\n{"user": 1, "ite\n',
    "row 5 has an id or a type of more than 256 bytes": text() + f"3,{'é' * 129},1700000000\n",
    "--header or --no-header": "ann,pen\nbob,ink\n",
    "rows of 3 to 6 cells; if each line is a user and then their items, pass --user-per-line": (
        "1 5 6\n2 5 6 7 8\n3 9 8 7 6 5\n4 1 2 3\n"
    ),
    "no header and no clear times": "1 5 6 7\n2 8 9 5\n",
    "could each be the time": "1,2,1700000000,1700000001\n",
    "could each be the user": "user_id,userId,item\n1,2,3\n",
    "pass --time-col 'when'": "user,item,when\n1,2,2024-05-31\n",
    "pass --user-col sessionId": "sessionId;userId;itemId\n1;NA;5\n2;NA;6\n3;9;6\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_or_ambiguous_file_gets_a_message_that_names_the_cause(read, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(REFUSED[message])


def test_a_missing_file_and_a_missing_column_are_named(read):
    with pytest.raises(InputError, match="No such file"):
        read(None)
    with pytest.raises(InputError, match="--user-col: there is no column 'who' among user_id, item_id"):
        read(text(), user_col="who")


@pytest.mark.parametrize("name", ["e*.csv", "e[1].csv", "e?.csv", 'it\'s "e".csv', "e\\1.csv", "user_id=9"])
def test_a_path_names_one_file(read, tmp_path, name):
    (tmp_path / "e1.csv").write_text(text(rows=[("9", "9", "1700000000")]))
    assert read(text(), name) == EXPECTED


def test_options_name_columns_of_any_spelling(read):
    header = ("who's", 'the "thing"', "at")
    assert read(text("^", header), separator="^", user_col="WHO'S", item_col="2", time_col="at") == EXPECTED
    assert read("ann,pen\nbob,ink\n", header=False) == [("ann", "pen", None), ("bob", "ink", None)]


def test_without_a_header_values_show_which_column_is_which(read):
    assert read("B00000AAAA,A1EXAMPLE00X,5.0,1005177600\n") == [
        ("A1EXAMPLE00X", "B00000AAAA", 1005177600 * 10**6)
    ]
    assert read("1,1970-01-01T00:00:01.5Z,914500000,0\n") == [("1", "914500000", 1_500_000)]
    assert read("5,6,1700000000\n", user_col="2") == [("6", "5", 1700000000 * 10**6)]


def test_without_times_rows_keep_their_order(read, tmp_path):
    read("1 9\n2 4\n1 3\n1 5\n")
    assert as_lists(read_histories(tmp_path / "events.csv")) == {"1": ["9", "3", "5"], "2": ["4"]}
    assert [item for _, item, _ in read(text(), time_col="none")] == ["007", "NA", "7", "0"]


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
def test_one_user_a_line(read, separator):
    events = read("2 9 8 9\n\n1 5 007\n".replace(" ", separator), user_per_line=True)
    assert [event[:2] for event in events] == [("1", "5"), ("1", "007"), ("2", "9"), ("2", "8"), ("2", "9")]


def test_a_session_log_is_ordered_within_its_day(read):
    log = "sessionId;userId;itemId;timeframe;eventdate\n1;NA;b;1000;2016-05-09\n1;NA;a;900;2016-05-09\n"
    assert [event[:2] for event in read(log, user_col="sessionId")] == [("1", "a"), ("1", "b")]


@pytest.mark.parametrize(
    "user, item, time, expected",
    [
        ("9007199254740993", "7.0::DOUBLE", "TIMESTAMP '2023-11-14 22:13:20'", ("9007199254740993", "7")),
        ("' a '", "7::DECIMAL(9, 2)", "TIMESTAMPTZ '2023-11-14 23:13:20+01'", (" a ", "7")),
        ("'a'::BLOB", "70::UTINYINT", "TIMESTAMP_NS '2023-11-14 22:13:20.0000001'", ("a", "70")),
        ("1", "2", "1.7e9::DOUBLE", ("1", "2")),
    ],
)
def test_typed_parquet_columns_give_the_ids_that_an_app_would_send(
    read, tmp_path, user, item, time, expected
):
    duckdb.sql(f"COPY (SELECT {user} AS user_id, {item} AS item_id, {time} AS ts) TO '{tmp_path}/e.parquet'")
    assert read(None, "e.parquet") == [(*expected, 1700000000 * 10**6)]


def test_floating_point_ids_that_have_lost_digits_are_refused(read, tmp_path):
    duckdb.sql(f"COPY (SELECT 1e17::DOUBLE AS user_id, 1 AS item_id) TO '{tmp_path}/e.parquet'")
    with pytest.raises(InputError, match="too large to be exact"):
        read(None, "e.parquet")


def test_a_directory_of_parquet_parts_is_one_log(read, tmp_path):
    duckdb.sql(
        "COPY (FROM (VALUES ('u', 'b', '2024-01-02'), ('u', 'a', '2024-01-01')) t(user_id, item_id, date))"
        f" TO '{tmp_path}/parts' (FORMAT parquet, PARTITION_BY date)"
    )
    assert read(None, "parts") == [("u", "a", 1704067200 * 10**6), ("u", "b", 1704153600 * 10**6)]


def test_json_strings_stay_as_written_and_a_late_key_is_found(read):
    user, item = "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11", "2024-1-2"
    line = {"user": user, "item": item}
    read((json.dumps(line) + "\n") * 25_000 + json.dumps({**line, "event_type": "buy"}))
    assert (*read.events[-1][:2], read.events[-1].event_type) == (user, item, "buy")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_stores_export_reads_back_exactly(read, tmp_path, suffix):
    duckdb.sql(
        """COPY (FROM (VALUES (' u', 'a,"b', TIMESTAMPTZ '2023-11-14 22:13:20.000001Z', 'rating=4', 'e1'),
        ('u', 'NA', TIMESTAMPTZ '2023-11-14 22:13:20Z', '', 'e 2 '))
        t(user_id, item_id, timestamp, event_type, event_id))"""
        f" TO '{tmp_path}/e.{suffix}'"
    )
    read(None, f"e.{suffix}")
    assert read.events == [
        (" u", 'a,"b', 1700000000_000001, "e1", "rating=4"),
        ("u", "NA", 1700000000_000000, "e 2 ", ""),
    ]


def test_overlapping_files_give_an_event_the_same_id_and_repeats_different_ones(read):
    read(text(rows=[*ROWS, ROWS[0]]))
    whole = set(read.events)
    read(text(";", rows=ROWS[:2]))
    assert len({event.event_id for event in whole}) == 5 and set(read.events) < whole


def test_the_summary_accounts_for_every_row(read):
    bad = [
        ("", "a", "1"),
        ("3", " ", "1"),
        ("3", "a", "NA"),
        ("3", "a", "soon"),
        ("__ckv_loadtest__/1", "a", "1"),
    ]
    read(text(rows=ROWS * 30 + bad))
    summary = read.summary
    assert (summary.rows, summary.events, summary.users, summary.items) == (125, 120, 2, 4)
    assert summary.skipped == dict.fromkeys(
        ("no user", "no item", "a load test's user", "no time", "an unreadable time"), 1
    )
    assert (summary.first_time, summary.last_time) == ("2023-11-14T22:15:00Z", "2023-11-14T22:18:20Z")
    assert summary.history_lengths["median"] == 60
    for part in (
        "user = user_id, item = item_id, time = timestamp",
        "row 124 has 'soon'",
        "'NA' is taken as one",
    ):
        assert part in summary.describe()


@pytest.mark.parametrize("quote", ["", '"'])
def test_a_file_read_in_parallel_keeps_its_rows_and_their_order(tmp_path, quote):
    ends = ("\n", "\r\n", "\n\n")
    rows = (f"u,{quote}{i % 997}{quote},{'x' * 900}{ends[i % 3]}" for i in range(45_000))
    (tmp_path / "e.csv").write_bytes(("user,item,note\n" + "".join(rows)).encode())
    assert as_lists(read_histories(tmp_path / "e.csv")) == {"u": [str(i % 997) for i in range(45_000)]}
