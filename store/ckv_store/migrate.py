"""Moves an embedded store into Valkey, whole but for its saved codes.

It keeps no record of its progress. A user's head is written after their events, so a second run skips those
whose heads agree, and copies the rest afresh. That holds even if the source was used in between.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import apsw

from ckv_store.embedded import links
from ckv_store.embedded.appending import find_users
from ckv_store.embedded.bundles import BundleFiles
from ckv_store.embedded.catalogue import item_changes
from ckv_store.embedded.database import Database
from ckv_store.embedded.directory import lock_directory
from ckv_store.embedded.erasure import Tombstones
from ckv_store.embedded.schema import EVENTS
from ckv_store.events import RESERVED_PREFIX, STEP_EVENTS, Entry, ItemUpdate, StoreError
from ckv_store.marks import NEVER, SOME_EVENTS, Marks
from ckv_store.valkey import header, records, scripts
from ckv_store.valkey.address import parse
from ckv_store.valkey.indexes import named_users
from ckv_store.valkey.keys import VERSION, Layout, User
from ckv_store.valkey.shards import Command, Shards
from ckv_store.valkey.shared import SharedState

Row = TypeVar("Row")

_ROWS_AT_ONCE = 500
_EVENTS_AT_ONCE = 5000
_NO_HEAD = ("",) * 4


def migrate(
    directory: Path, url: str, progress: Callable[[float], object] = lambda _: None
) -> dict[str, int]:
    """`progress` hears of each share of the events copied. No server can open the target until the end."""
    if not (directory / EVENTS.file_name).is_file():
        raise StoreError(f"{directory} is not a store: it has no {EVENTS.file_name}")
    address = parse(url)
    with ExitStack() as stack:
        stack.enter_context(lock_directory(directory, exclusive=True))
        source = stack.enter_context(stack.enter_context(closing(Database(directory, EVENTS))).reading())
        shards, layout, marks = Shards(address), Layout(address.prefix), Tombstones(source).marks
        stack.callback(shards.topology.close)
        shards.topology.watch(lambda: None)
        key, state = header.read(shards, layout) or header.create(shards, layout, marks.key, header.MOVING)
        if key != marks.key:
            raise StoreError(f"Valkey has another store with the prefix {address.prefix}; add ?prefix=NAME")
        if state == header.READY:
            raise StoreError("this store has already been moved there, and may have been in use since")
        move = _Move(source, shards, layout, marks, progress)
        counts = move.users() | move.tombstones() | move.shared(BundleFiles(directory / "models"))
        move.links()
        header.finish_move(shards, layout)
    return counts


class _Move:
    def __init__(
        self,
        source: apsw.Connection,
        shards: Shards,
        layout: Layout,
        marks: Marks,
        progress: Callable[[float], object],
    ) -> None:
        self._source, self._shards, self._layout, self._marks = source, shards, layout, marks
        self._progress, self._events = progress, source.execute("SELECT count(*) FROM events").get
        self._waiting: list[tuple[Command, int]] = []  # With how many events the user should then have.
        self._waiting_events = 0

    def users(self) -> dict[str, int]:
        source, shards = self._source, self._shards
        for group in _groups(named_users(shards, self._layout)):
            staying = find_users(source, [user_id for _, user_id in group])
            gone = [user for user, user_id in group if user_id not in staying]
            shards.run([scripts.COPY.of(user, "", 1, 0, *_NO_HEAD, ack=shards.firm) for user in gone])
        copied = 0
        for rows in _groups(source.execute("SELECT user_id, user, seq, digest, floor FROM users")):
            users = [self._layout.user(self._marks.user(row[0])) for row in rows]
            heads = shards.run([Command(u.slot, ("HMGET", u.key("head"), "seq", "digest")) for u in users])
            for user, (user_id, number, seq, digest, floor), head in zip(users, rows, heads, strict=True):
                if head != [b"%d" % seq, digest.encode()]:
                    self._copy(user, user_id, number, (seq, digest, floor))
                    copied += 1
        self._flush()
        counts = {"users": source.execute("SELECT count(*) FROM users").get, "events": self._events}
        return counts | {"users_already_there": counts["users"] - copied}

    def _copy(self, user: User, user_id: str, number: int, head: tuple[Any, ...]) -> None:
        theirs = "FROM events WHERE user = ?"
        total, clock = self._source.execute(f"SELECT count(*), max(received) {theirs}", (number,)).get
        query = f"SELECT {', '.join(Entry._fields)}, given_time, received {theirs} ORDER BY time, seq"
        done, load_test = 0, int(user_id.startswith(RESERVED_PREFIX))
        for rows in _groups(self._source.execute(query, (number,)), STEP_EVENTS):
            first, done = done == 0, done + len(rows)
            values = user_id, int(first), load_test, *((*head, clock) if done == total else _NO_HEAD)
            packed = (records.pack(Entry._make(row[:5]), *row[5:]) for row in rows)
            self._waiting.append((scripts.COPY.of(user, *values, *packed, ack=self._shards.firm), done))
            self._waiting_events += len(rows)
            if done < total or self._waiting_events >= _EVENTS_AT_ONCE:  # One user's parts must go in order.
                self._flush()

    def _flush(self) -> None:
        if self._shards.run([command for command, _ in self._waiting]) != [
            count for _, count in self._waiting
        ]:
            raise StoreError("Valkey lost events during the move; start again with another ?prefix=NAME")
        self._progress(self._waiting_events / max(self._events, 1))
        self._waiting, self._waiting_events = [], 0

    def tombstones(self) -> dict[str, int]:
        count = 0
        for rows in _groups(self._source.execute("SELECT hash, time, seq FROM tombstones")):
            commands = []
            for mark, time, seq in rows:
                partition = self._layout.partition(mark)
                value = f"{seq} {'' if time == NEVER else NEVER if time == SOME_EVENTS else time}"
                arguments = "HSET", partition.key("tombstones"), mark.hex(), value
                commands.append(Command(partition.slot, arguments, self._shards.firm))
            count += len(self._shards.run(commands))
        return {"tombstones": count}

    def links(self) -> None:
        """A pair's merges come in order of time, and the last one stands."""
        for rows in _groups(links.every(self._source)):
            latest = {(account, guest): time for account, guest, time in rows}
            commands = []
            for (account, guest), time in latest.items():
                user = self._layout.user(account)
                arguments = "HSET", user.beside("guests"), guest.hex(), time
                commands.append(Command(user.slot, arguments, self._shards.firm))
            shared = self._layout.shared
            version = Command(shared.slot, ("HSET", shared.key("header"), "version", VERSION))
            self._shards.run([*commands, version._replace(ack=self._shards.firm)])

    def shared(self, bundles: BundleFiles) -> dict[str, int]:
        target, items = SharedState(self._shards, self._layout), 0
        after, page = item_changes(self._source, 0)
        while page:
            for group in _groups(page.items()):
                target.update_items([ItemUpdate(item_id, *listing) for item_id, listing in group])
            items += len(page)
            after, page = item_changes(self._source, after)
        for name, value in self._source.execute(
            "SELECT substr(name, 6), value FROM settings WHERE name LIKE 'note:%'"
        ):
            target.set_note(name, value)
        for version in (versions := bundles.versions()):
            target.put_bundle(version, bundles.get(version) or b"")
        return {"items": items, "models": len(versions)}


def _groups(rows: Iterable[Row], size: int = _ROWS_AT_ONCE) -> Iterator[list[Row]]:
    source = iter(rows)
    while group := list(islice(source, size)):
        yield group
