"""The write path of a bulk load, for users of whom the store has neither events nor a tombstone.

Binding values costs more than SQLite takes to store them. So a table's rows are bound as two values: a blob
of fixed-width records, and an array of integers that says how much of each record's texts is not padding.
"""

import apsw
import numpy as np
from numpy.typing import NDArray

from ckv_store.batches import MOST_EVENTS, EventBatch, Texts
from ckv_store.embedded.database import Database
from ckv_store.embedded.erasure import Tombstones
from ckv_store.events import MAX_ID_BYTES
from ckv_store.marks import NEVER

_LENGTH_BITS, _PLACE_BITS = MAX_ID_BYTES.bit_length(), MOST_EVENTS.bit_length()
_FOUR_DIGITS = np.array([b"%04d" % number for number in range(10_000)]).view(np.uint32)


class _RepeatedId(Exception):
    pass


def add_new_users(
    database: Database, tombstones: Tombstones, batch: EventBatch, now: int
) -> NDArray[np.bool_]:
    """Returns which users' events were stored. The rest need `append`, as all do if an event id repeats."""
    assert len(batch) <= MOST_EVENTS
    try:
        with database.writing() as connection:
            if (new := _unknown(connection, tombstones, batch.user_ids)).any():
                _insert(connection, batch.of_users(new), now)
    except _RepeatedId:
        return np.zeros(len(batch.user_ids), bool)
    return new


def _unknown(connection: apsw.Connection, tombstones: Tombstones, user_ids: list[str]) -> NDArray[np.bool_]:
    new = np.ones(len(user_ids), bool)

    def rule_out(keys: tuple[bytes, ...], match: str) -> None:
        query = f"SELECT given.rowid - 1 FROM carray(?) AS given CROSS JOIN {match}"
        new[[place for (place,) in connection.execute(query, (apsw.carray(keys),))]] = False

    among = "SELECT 1 FROM users WHERE user_id BETWEEN ? AND ? LIMIT 1"
    if connection.execute(among, (min(user_ids), max(user_ids))).get:
        rule_out(tuple(map(str.encode, user_ids)), "users ON user_id = CAST(given.value AS TEXT)")
    if connection.execute("SELECT 1 FROM tombstones LIMIT 1").get:
        rule_out(tuple(map(tombstones.marks.user, user_ids)), "tombstones ON hash = given.value")
    return new


def _insert(connection: apsw.Connection, batch: EventBatch, now: int) -> None:
    """A digest is random, as after a removal: no earlier version of these histories is left to lead to it."""
    last = connection.execute("SELECT max(user) FROM users").get or 0
    (user_id,), (seq,), bound = _packed([Texts.of([*map(str.encode, batch.user_ids)])], [batch.counts])
    connection.execute(
        "INSERT OR FAIL INTO users (user, user_id, seq, digest, floor, erased_until)"
        f" SELECT ?3 + rowid, {user_id}, {seq}, lower(hex(randomblob(16))), 1, {NEVER} FROM carray(?1)",
        (*bound, last),
    )
    users = np.repeat(np.arange(len(batch.counts)), batch.counts)
    places = np.arange(len(batch)) - (np.cumsum(batch.counts) - batch.counts)[users]
    texts = [batch.item_ids, batch.event_types, batch.event_ids]
    (item_id, event_type, event_id), (user, place), bound = _packed(texts, [users, places], batch.times)
    width = len(bound[1]) // len(batch)
    given = "NULL" if batch.times is None else f"CAST(substr(?2, rowid * {width} - 20, 21) AS INTEGER)"
    try:
        connection.execute(  # The OFFSET keeps `given` from being worked out twice.
            f"""INSERT OR FAIL INTO events
                (user, time, seq, item_id, event_type, event_id, given_time, received)
            SELECT user, iif(given < ?4, given, ?4), seq, item_id, event_type, event_id, given, ?4
            FROM (SELECT ?3 + 1 + {user} AS user, {place} + 1 AS seq, {item_id} AS item_id, {given} AS given,
                {event_type} AS event_type, {event_id} AS event_id FROM carray(?1) LIMIT -1 OFFSET 0)""",
            (*bound, last, now),
        )
    except apsw.ConstraintError as error:
        raise _RepeatedId from error


def _packed(
    texts: list[Texts], numbers: list[NDArray[np.int64]], times: NDArray[np.int64] | None = None
) -> tuple[list[str], list[str], tuple[object, bytes]]:
    """SQL for each of the texts and of the numbers, and the two values to bind. Any time ends each record."""
    records = np.hstack([*(each.padded for each in texts), *([] if times is None else [_digits(times)])])
    fields = [(each.lengths, _LENGTH_BITS) for each in texts] + [(each, _PLACE_BITS) for each in numbers]
    packed, shift, sql = np.zeros(len(records), np.int64), 0, []
    for values, bits in fields:
        assert values.max() < 1 << bits
        packed |= values << shift
        sql.append(f"(value >> {shift} & {(1 << bits) - 1})")
        shift += bits
    width = back = records.shape[1]
    for place, each in enumerate(texts):
        sql[place] = f"CAST(substr(?2, rowid * {width} - {back - 1}, {sql[place]}) AS TEXT)"
        back -= each.padded.shape[1]
    return sql[: len(texts)], sql[len(texts) :], (apsw.carray(packed), records.tobytes())


def _digits(times: NDArray[np.int64]) -> NDArray[np.uint8]:
    """[times, 21]: a sign and twenty digits."""
    rest, groups = np.abs(times), np.empty((len(times), 5), np.uint32)
    for place in reversed(range(5)):
        higher = rest // 10_000
        groups[:, place], rest = _FOUR_DIGITS[rest - higher * 10_000], higher
    signs = np.where(times < 0, ord("-"), ord("+")).astype(np.uint8)
    return np.column_stack((signs, groups.view(np.uint8)))
