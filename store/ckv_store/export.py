"""Writes a store's events, or its catalogue, as a file that training and loading read back."""

import csv
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import duckdb

from ckv_store.base import Store
from ckv_store.embedded.directory import move_durably
from ckv_store.events import RESERVED_PREFIX, Listing, StoreError
from ckv_store.items import unpack_vector

_FORMATS = {".parquet": "FORMAT parquet", ".csv": "FORMAT csv", ".csv.gz": "FORMAT csv, COMPRESSION gzip"}
_PAGE_EVENTS = 5000
_STAGED = """read_csv($rows, header = false, auto_detect = false, parallel = false, quote = '"', escape = '"',
    delim = ',', new_line = '\\n', columns = {columns})"""
_EVENTS = "SELECT user_id, item_id, make_timestamp(time)::TIMESTAMPTZ AS timestamp, event_type, event_id"
_EVENT_COLUMNS = {
    "user_id": "VARCHAR",
    "item_id": "VARCHAR",
    "time": "BIGINT",
    "event_type": "VARCHAR",
    "event_id": "VARCHAR",
}
_ITEM_COLUMNS = {
    "item_id": "VARCHAR",
    "tags": "VARCHAR",
    "hidden": "BOOLEAN",
    "title": "VARCHAR",
    "vector": "FLOAT[]",
}


def export_events(store: Store, out: Path) -> dict[str, int]:
    """User by user, in history order, without load-test users. The store may be in use."""
    counts = {"users": 0, "events": 0}
    _write(_rows(store, counts), _EVENT_COLUMNS, _EVENTS, out)
    return counts


def export_items(store: Store, out: Path) -> int:
    """Returns how many there are. In CSV, tags are written as JSON."""
    listings: dict[str, Listing] = {}
    after, page = store.item_changes(0)
    while page:
        listings |= page
        after, page = store.item_changes(after)
    rows = (
        (item_id, json.dumps(tags, ensure_ascii=False), hidden, title, list(unpack_vector(vector)) or None)
        for item_id, (tags, hidden, title, vector) in listings.items()
    )
    as_lists = """ REPLACE (from_json(tags, '["VARCHAR"]') AS tags)"""
    _write(rows, _ITEM_COLUMNS, "SELECT *" + as_lists * (out.suffix.lower() == ".parquet"), out)
    return len(listings)


def _write(rows: Iterator[tuple[object, ...]], columns: dict[str, str], selection: str, out: Path) -> None:
    options = next((text for suffix, text in _FORMATS.items() if out.name.lower().endswith(suffix)), None)
    if options is None:
        raise StoreError(f"cannot tell the format of {out}: its name must end with {', '.join(_FORMATS)}")
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as directory:
            text, staged = Path(directory, "rows"), Path(directory, "out")
            with text.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(rows)
            with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
                connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
                connection.execute(
                    f"COPY ({selection} FROM {_STAGED.format(columns=columns)}) TO $out ({options})",
                    {"rows": str(text), "out": str(staged)},
                )
            staged.chmod(0o600)
            move_durably(staged, out)
    except OSError as error:
        raise StoreError(f"cannot write {out}: {error.strerror}") from error
    except duckdb.Error as error:
        raise StoreError(f"cannot write {out}: {str(error).splitlines()[0]}") from error


def _rows(store: Store, counts: dict[str, int]) -> Iterator[tuple[str, str, int, str, str]]:
    for user_id in store.user_ids():
        if user_id.startswith(RESERVED_PREFIX):
            continue
        counts["users"] += 1
        after = None
        while page := store.history(user_id, _PAGE_EVENTS, after):
            yield from ((user_id, e.item_id, e.time, e.event_type, e.event_id) for e in page)
            counts["events"] += len(page)
            if len(page) < _PAGE_EVENTS:
                break
            after = page[-1][:2]
