"""Writes a store's events as a file that training and ingestion read back."""

import csv
import tempfile
from collections.abc import Iterator
from pathlib import Path

import duckdb

from ckv_store.base import Store
from ckv_store.embedded.directory import move_durably
from ckv_store.events import RESERVED_PREFIX, StoreError

_FORMATS = {".parquet": "FORMAT parquet", ".csv": "FORMAT csv", ".csv.gz": "FORMAT csv, COMPRESSION gzip"}
_PAGE_EVENTS = 5000
_ROWS = """SELECT user_id, item_id, make_timestamp(time)::TIMESTAMPTZ AS timestamp, event_type, event_id
FROM read_csv($rows, header = false, auto_detect = false, parallel = false, quote = '"', escape = '"',
    delim = ',', new_line = '\\n', columns = {'user_id': 'VARCHAR', 'item_id': 'VARCHAR', 'time': 'BIGINT',
    'event_type': 'VARCHAR', 'event_id': 'VARCHAR'})"""


def export_events(store: Store, out: Path) -> dict[str, int]:
    """User by user, in history order, without load-test users. The store may be in use."""
    options = next((text for suffix, text in _FORMATS.items() if out.name.lower().endswith(suffix)), None)
    if options is None:
        raise StoreError(f"cannot tell the format of {out}: its name must end with {', '.join(_FORMATS)}")
    counts = {"users": 0, "events": 0}
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as directory:
            rows, staged = Path(directory, "rows"), Path(directory, "out")
            with rows.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(_rows(store, counts))
            with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
                connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
                connection.execute(
                    f"COPY ({_ROWS}) TO $out ({options})", {"rows": str(rows), "out": str(staged)}
                )
            staged.chmod(0o600)
            move_durably(staged, out)
    except OSError as error:
        raise StoreError(f"cannot write {out}: {error.strerror}") from error
    except duckdb.Error as error:
        raise StoreError(f"cannot write {out}: {str(error).splitlines()[0]}") from error
    return counts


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
