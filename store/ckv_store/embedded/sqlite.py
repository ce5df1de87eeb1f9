"""The embedded event store.

Its directory holds these, and each database has a `-wal` and a `-shm` file too:

    events.sqlite          events, the catalogue, tombstones and the wanted model; each commit is synced
    events.sqlite-commits  the number of commits, which shows if the write-ahead log has lost some
    codes.sqlite           the server's saved codes, which are disposable
    prompt-codes.sqlite    vLLM's, likewise
    models/                copies of the current and the previous bundle, and of any canary
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from ckv_store.code_tags import CodeTagger
from ckv_store.embedded import appending, catalogue, merging
from ckv_store.embedded.bundles import BundleFiles
from ckv_store.embedded.codes import CodeFile
from ckv_store.embedded.database import Database, create_database, select
from ckv_store.embedded.directory import lock_directory, sole_maker
from ckv_store.embedded.erasure import Tombstones, announce, bury_guests, remove_named, remove_oldest
from ckv_store.embedded.schema import CODES, EVENTS, PROMPT_CODES, has_held_a_store
from ckv_store.events import (
    LATE_EVENTS,
    RESERVED_PREFIX,
    STEP_EVENTS,
    Action,
    Advance,
    Entry,
    Event,
    Exchanged,
    HistoryVersion,
    ItemUpdate,
    Known,
    Listing,
    Merged,
    PromptCodes,
    Removal,
    SavedCodes,
    StoreError,
    Tail,
    Written,
)
from ckv_store.marks import FOREVER, NEVER, SOME_EVENTS

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from ckv_store.batches import EventBatch

log = logging.getLogger(__name__)

_EVENTS = "FROM events WHERE user = (SELECT user FROM users WHERE user_id = ?)"
_NEWEST_FIRST = "ORDER BY time DESC, seq DESC"
_ACTION = "seq, time, item_id, event_type"
_PAGE_ROWS = 2048
_WRITERS_TURN_SECONDS = 0.005


class SqliteStore:
    """Implements `Store`. Several processes may share one directory, on a local disk."""

    def __init__(self, directory: Path, *, create: bool = True) -> None:
        if not (create or (directory / EVENTS.file_name).is_file()):
            raise StoreError(f"{directory} is not a store: it has no {EVENTS.file_name}")
        self._bundles = BundleFiles(directory / "models")
        self._clock = 0
        with ExitStack() as stack:
            stack.enter_context(lock_directory(directory))
            with sole_maker(directory):
                if not (directory / EVENTS.file_name).exists():
                    _make_store(directory)
            self._database = stack.enter_context(closing(Database(directory, EVENTS)))
            with self._database.reading() as connection:
                self._tombstones = Tombstones(connection)
            self.code_tagger = CodeTagger(self._tombstones.marks.key)
            self._codes, self._prompt_codes = (
                stack.enter_context(closing(CodeFile(directory, format, self.mark)))
                for format in (CODES, PROMPT_CODES)
            )
            self._opened = stack.pop_all()

    def close(self) -> None:
        self._opened.close()

    def append(self, events: Sequence[Event]) -> Written:
        with self._database.writing() as connection:
            return appending.append(connection, self._tombstones, events, self._now())

    def add_new_users(self, batch: "EventBatch") -> "NDArray[np.bool_]":
        """For `batches.load`."""
        from ckv_store.embedded.loading import add_new_users

        return add_new_users(self._database, self._tombstones, batch, self._now())

    def exchange(self, events: Sequence[Event], known: Mapping[str, Known]) -> Exchanged:
        result = Exchanged([None] * len(events), {}, {})
        try:
            if events:
                written = self.append(events)
                result.outcomes, result.advances = [*written.outcomes], written.advances
        except StoreError as error:  # A full disk can still be read.
            result.failures = dict.fromkeys((event.user_id for event in events), error)
        try:
            if unread := [user_id for user_id in known if user_id not in result.advances]:
                for user_id, version in zip(unread, self.history_versions(unread), strict=True):
                    result.advances[user_id] = Advance(version, version, [])
            for user_id, (seq, most_behind) in known.items():
                if 0 < (advance := result.advances[user_id]).before.seq - seq <= most_behind:
                    advance.earlier = self.between(user_id, seq, advance.before.seq)
        except StoreError as error:
            result.failures = dict.fromkeys(known, error) | result.failures
        return result

    def history_versions(self, user_ids: Sequence[str]) -> list[HistoryVersion]:
        with self._database.reading() as connection:
            users = appending.find_users(connection, user_ids)
        return [
            users[user_id].advance.before if user_id in users else HistoryVersion() for user_id in user_ids
        ]

    def between(self, user_id: str, after_seq: int, until_seq: int) -> list[Action]:
        count = max(0, until_seq - after_seq)
        newest = f"SELECT {_ACTION} {_EVENTS} {_NEWEST_FIRST} LIMIT ?"
        with self._database.reading() as connection:
            values = (user_id, count + LATE_EVENTS, after_seq, until_seq, count)
            rows = select(connection, _ACTION, f"FROM ({newest}) WHERE seq > ? AND seq <= ? LIMIT ?", values)
        return sorted(map(Action._make, rows))

    def tail(self, user_id: str, count: int, counts: Callable[[str, str], bool]) -> Tail:
        actions: list[Action] = []
        with self._database.reading() as connection, connection:  # One snapshot.
            [version], place, more = self.history_versions([user_id]), (FOREVER, 0), True
            while more and len(actions) < count:
                source = f"{_EVENTS} AND (time, seq) < (?, ?) {_NEWEST_FIRST} LIMIT ?"
                rows = select(connection, _ACTION, source, (user_id, *place, _PAGE_ROWS))
                actions += [Action._make(row) for row in rows if counts(row[2], row[3])]
                if more := len(rows) == _PAGE_ROWS:
                    place = (rows[-1][1], rows[-1][0])
            items = {action.item_id for action in actions}
            if more:
                source = f"FROM (SELECT DISTINCT item_id, event_type {_EVENTS} AND (time, seq) < (?, ?))"
                older = select(connection, "item_id, event_type", source, (user_id, *place))
                items.update(item_id for item_id, event_type in older if counts(item_id, event_type))
        return Tail(version, actions[:count][::-1], list(items))

    def history(self, user_id: str, count: int, after: tuple[int, int] | None = None) -> list[Entry]:
        source = f"{_EVENTS} AND (time, seq) > (?, ?) ORDER BY time, seq LIMIT ?"
        with self._database.reading() as connection:
            rows = select(
                connection, ", ".join(Entry._fields), source, (user_id, *(after or (NEVER, 0)), count)
            )
        return list(map(Entry._make, rows))

    def user_ids(self) -> Iterator[str]:
        for page in self._user_pages():
            yield from page

    def _user_pages(self, condition: str = "true", *values: object, after: str = "") -> Iterator[list[str]]:
        """A transaction for each page, since a long reader would delay erasure."""
        while True:
            with self._database.reading() as connection:
                judged = (
                    f"SELECT user_id, {condition} AS chosen FROM users WHERE user_id > ? ORDER BY 1 LIMIT ?"
                )
                rows = select(connection, "user_id, chosen", f"FROM ({judged})", (*values, after, _PAGE_ROWS))
            if not rows:
                return
            yield [user_id for user_id, chosen in rows if chosen]
            after = rows[-1][0]

    def delete_user(self, user_id: str) -> bool:
        tombstones, guests = self._tombstones_for(user_id), list[bytes]()
        while True:
            with self._database.writing() as connection:
                removed = remove_oldest(connection, user_id, FOREVER, tombstones, self._now())
                guests += bury_guests(connection, user_id, self._tombstones)
                announce(connection, self.mark(user_id))
            if removed < STEP_EVENTS:
                return self._wipe(user_id, guests)
            time.sleep(_WRITERS_TURN_SECONDS)

    def delete_events(self, user_id: str, event_ids: Sequence[str]) -> Removal:
        with self._database.writing() as connection:
            removed = remove_named(connection, user_id, event_ids, self._tombstones_for(user_id))
            announce(connection, self.mark(user_id))
        return Removal(removed, self._wipe(user_id))

    def merge_users(self, from_user_id: str, to_user_id: str) -> Merged:
        remembers = not from_user_id.startswith(RESERVED_PREFIX)
        with self._database.writing() as connection:
            merged = merging.merge(
                connection, self._tombstones, from_user_id, to_user_id, self._now(), remembers
            )
        self._drop_codes([self.mark(from_user_id)])
        return merged

    def finish_merges(self) -> None:
        """Here a merge is one transaction."""

    def _wipe(self, user_id: str, guests: Sequence[bytes] = ()) -> bool:
        """Follows the removal of the events, so that `save_codes` cannot put their codes back."""
        self._drop_codes([self.mark(user_id), *guests])
        files = (self._database, self._codes, self._prompt_codes)
        return user_id.startswith(RESERVED_PREFIX) or all([file.wipe() for file in files])  # noqa: C419

    def _drop_codes(self, marks: list[bytes]) -> None:
        self._codes.drop(marks)
        self._prompt_codes.drop(marks)

    def erased_until(self, user_id: str) -> int | None:
        with self._database.reading() as connection:
            erased_at, _ = self._tombstones.of_user(connection, user_id)
        return erased_at if erased_at > SOME_EVENTS else None

    def mark(self, user_id: str) -> bytes:
        return self._tombstones.marks.user(user_id)

    def deletions(self, after: int | None) -> tuple[int, list[bytes] | None]:
        with self._database.reading() as connection:
            if after is None:
                return connection.execute("SELECT max(number) FROM deletions").get or 0, []
            rows = select(connection, "number, mark", "FROM deletions WHERE number > ? ORDER BY 1", (after,))
        last = rows[-1][0] if rows else after
        return last, [bytes.fromhex(mark) for _, mark in rows] if len(rows) == last - after else None

    def expire(self, until: int | None, load_tests_until: int) -> Iterator[int]:
        theirs = "FROM events WHERE events.user = users.user"
        idle = f"CASE WHEN instr(user_id, ?) = 1 THEN (SELECT max(received) {theirs}) <= ? END"
        for user_ids in self._user_pages(idle, RESERVED_PREFIX, load_tests_until, after=RESERVED_PREFIX[:-1]):
            yield from self._expire_users(user_ids, FOREVER)
        if until is not None:
            for user_ids in self.expiring(until):
                yield from self._expire_users(user_ids, until)

    def expiring(self, until: int) -> Iterator[list[str]]:
        return self._user_pages(
            "EXISTS (SELECT 1 FROM events WHERE events.user = users.user AND time <= ?)", until
        )

    def expire_user(self, user_id: str, until: int) -> int:
        return next(self._expire_users([user_id], until))

    def saved_users(self, count: int) -> list[str]:
        if not (places := {mark: place for place, mark in enumerate(self._codes.latest(count))}):
            return []
        found = ((places.get(self.mark(user_id)), user_id) for user_id in self.user_ids())
        return [user_id for _, user_id in sorted(pair for pair in found if pair[0] is not None)]

    def _expire_users(self, user_ids: list[str], until: int) -> Iterator[int]:
        if not user_ids:
            yield 0
        while user_ids:
            removed, touched = 0, user_ids[-64:]
            with self._database.writing() as connection:
                for user_id in reversed(touched):
                    count = remove_oldest(connection, user_id, until, self._tombstones_for(user_id))
                    if count < STEP_EVENTS:
                        user_ids.pop()
                    if (removed := removed + count) >= STEP_EVENTS:
                        break
            self._drop_codes([*map(self.mark, touched)])
            yield removed
            time.sleep(_WRITERS_TURN_SECONDS)

    def _tombstones_for(self, user_id: str) -> Tombstones | None:
        return None if user_id.startswith(RESERVED_PREFIX) else self._tombstones

    def save_codes(self, codes: Sequence[SavedCodes], capacity_bytes: int) -> None:
        self._codes.save(codes, self._still_derivable, capacity_bytes)

    def _still_derivable(self, codes: SavedCodes) -> bool:
        with self._database.reading() as connection:
            query = "SELECT floor <= ? FROM users WHERE user_id = ?"
            return bool(connection.execute(query, (codes.seq, codes.user_id)).get)

    def load_codes(self, user_ids: Sequence[str], model: str) -> list[bytes | None]:
        return self._codes.load(user_ids, model)

    def save_prompt_codes(self, codes: Sequence[PromptCodes], capacity_bytes: int) -> None:
        self._prompt_codes.save(codes, self._follows_deletion, capacity_bytes)

    def _follows_deletion(self, codes: PromptCodes) -> bool:
        if codes.user_id.startswith(RESERVED_PREFIX):
            return False
        erased_at = self.erased_until(codes.user_id)
        return erased_at is None or (codes.since is not None and codes.since > erased_at)

    def load_prompt_codes(self, user_id: str, model: str) -> bytes | None:
        return self._prompt_codes.load([user_id], model)[0]

    def update_items(self, updates: Sequence[ItemUpdate]) -> None:
        with self._database.writing() as connection:
            catalogue.update_items(connection, updates)

    def item_changes(self, after_version: int) -> tuple[int, dict[str, Listing]]:
        with self._database.reading() as connection:
            return catalogue.item_changes(connection, after_version)

    def note(self, name: str) -> str:
        with self._database.reading() as connection:
            return (
                connection.execute("SELECT value FROM settings WHERE name = 'note:' || ?", (name,)).get or ""
            )

    def set_note(self, name: str, value: str) -> None:
        with self._database.writing() as connection:
            connection.execute("REPLACE INTO settings VALUES ('note:' || ?, ?)", (name, value))

    def replace_note(self, name: str, old: str, new: str) -> bool:
        with self._database.writing() as connection:
            if replaced := self.note(name) in (old, new):
                connection.execute("REPLACE INTO settings VALUES ('note:' || ?, ?)", (name, new))
        return replaced

    def put_bundle(self, version: str, data: bytes) -> None:
        self._database.check()
        self._bundles.put(version, data)

    def get_bundle(self, version: str) -> bytes | None:
        return self._bundles.get(version)

    def bundle_versions(self) -> list[str]:
        return self._bundles.versions()

    def drop_bundle(self, version: str) -> None:
        self._bundles.drop(version)

    def ping(self) -> None:
        self._database.check()

    def _now(self) -> int:
        """Never steps back, so that a clock correction cannot reorder this process's events."""
        self._clock = max(self._clock + 1, time.time_ns() // 1000)
        return self._clock


def _make_store(directory: Path) -> None:
    if has_held_a_store(directory):
        raise StoreError(
            f"the store {directory} has lost its {EVENTS.file_name}; "
            "restore a backup, or empty the directory to start a new store"
        )
    create_database(directory, EVENTS)
    log.warning("%s held no store, so a new, empty one was made there", directory.absolute())
