"""The catalogue's tables. The first title or vector moves a store to format version 2."""

import json
from collections.abc import Sequence

import apsw

from ckv_store.embedded.database import select
from ckv_store.embedded.schema import TO_VERSION_2
from ckv_store.events import ItemUpdate, Listing

_PAGE_ITEMS = 2048


def update_items(connection: apsw.Connection, updates: Sequence[ItemUpdate]) -> None:
    """Within a transaction."""
    connection.executemany(
        "REPLACE INTO items SELECT NULL, ?1, coalesce(?2, tags, '[]'), coalesce(?3, hidden, 0)"
        " FROM (SELECT 1) LEFT JOIN items ON item_id = ?1",
        [(u.item_id, None if u.tags is None else json.dumps(u.tags), u.hidden) for u in updates],
    )
    if not _has_contents(connection):
        if not any(update.title or update.vector for update in updates):
            return
        connection.execute(TO_VERSION_2)
    connection.executemany(
        "INSERT INTO item_contents VALUES (?1, coalesce(?2, ''), coalesce(?3, x''))"
        " ON CONFLICT DO UPDATE SET title = coalesce(?2, title), vector = coalesce(?3, vector)",
        [(u.item_id, u.title, u.vector) for u in updates if (u.title, u.vector) != (None, None)],
    )


def item_changes(connection: apsw.Connection, after_version: int) -> tuple[int, dict[str, Listing]]:
    with connection:  # One snapshot, since another process may be writing the first title.
        source = "(SELECT *, '' AS title, '' AS digits FROM items)"
        if _has_contents(connection):
            source = """(SELECT items.*, coalesce(title, '') AS title, hex(vector) AS digits
                FROM items LEFT JOIN item_contents USING (item_id))"""
        rows = select(
            connection,
            "version, item_id, tags, hidden, title, digits",
            f"FROM {source} WHERE version > ? ORDER BY version LIMIT ?",
            (after_version, _PAGE_ITEMS),
        )
    changes = {
        item_id: Listing(tuple(json.loads(tags)), bool(hidden), title, bytes.fromhex(digits))
        for _, item_id, tags, hidden, title, digits in rows
    }
    return rows[-1][0] if rows else after_version, changes


def _has_contents(connection: apsw.Connection) -> bool:
    return connection.execute("PRAGMA user_version").get >= 2
