"""Backing up and restoring the embedded store.

A backup is one SQLite file, without the saved codes. After its last page, where SQLite does not look, come
`_SEAL` and the SHA-256 of all that precedes the hash. The first release wrote neither.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import apsw

from ckv_store.embedded import links
from ckv_store.embedded.codes import discard_codes
from ckv_store.embedded.damage import SECTOR, CommitCount, Damaged, check_not_empty, files_of, translated
from ckv_store.embedded.database import Database, check_format, select
from ckv_store.embedded.directory import lock_directory, move_durably
from ckv_store.embedded.erasure import Tombstones, remove_named, remove_oldest
from ckv_store.embedded.schema import EVENTS, has_held_a_store
from ckv_store.events import Event, StoreError
from ckv_store.marks import NEVER, SOME_EVENTS

_SEAL = b"CKVB\x01"
_HASH_BYTES = 32


def back_up(directory: Path, out: Path) -> dict[str, int]:
    """Copies one moment of a store that may be in use. It writes nothing that could not be restored."""
    if not (directory / EVENTS.file_name).is_file():
        raise StoreError(f"{directory} is not a store: it has no {EVENTS.file_name}")
    if out.exists():
        raise StoreError(f"{out} exists; a backup never replaces a file")
    with (
        _failing(f"cannot write the backup {out}"),
        lock_directory(directory),
        closing(Database(directory, EVENTS)) as database,
        _staging(out.parent) as staged,
    ):
        with database.reading() as source:
            _copy(source, staged)
        with closing(apsw.Connection(os.fspath(staged))) as copy:  # Not the store, lest erasure wait for it.
            if not _is_sound(copy):
                raise StoreError(f"the store {directory} is damaged; restore an earlier backup")
            counts = _counts(copy)
        with staged.open("ab") as file:
            file.write(_SEAL)
            file.flush()
            file.write(_hash(staged, file.tell()))
        move_durably(staged, out)
    return counts


def restore(backup: Path, directory: Path, *, replace: bool) -> dict[str, Any]:
    """What was deleted from the store being replaced stays deleted, and its model swap stays in force.

    A merge since the backup is undone, so that its events are with their guest again.
    If that store is too damaged to tell, `deletions_unknown_since` gives the time of the backup's last write.
    """
    if not backup.is_file():
        raise StoreError(f"the backup {backup} is not a file")
    target = directory / EVENTS.file_name
    with (
        _failing(f"cannot restore {backup}"),
        lock_directory(directory, exclusive=True),
        _staging(directory) as staged,
    ):
        if target.exists() and not replace:
            raise StoreError(f"{directory} already holds a store; pass --replace to overwrite it")
        _unpack(backup, staged)
        with closing(Database(staged.parent, EVENTS)) as database, database.writing() as connection:
            connection.execute("DELETE FROM settings WHERE name LIKE 'note:%'")
            counts: dict[str, Any] = {"users_deleted_since": 0, "events_deleted_since": 0}
            if has_held_a_store(directory):
                if not _carry_over(target, connection):
                    counts["deletions_unknown_since"] = _last_write(connection)
                counts["users_deleted_since"], counts["events_deleted_since"] = _delete_again(connection)
            counts = _counts(connection) | counts
        if files_of(staged)[1].exists():
            raise StoreError("a write-ahead log is still open; is the disk full?")
        discard_codes(directory)
        for log in files_of(target)[1:]:
            log.unlink(missing_ok=True)
        move_durably(staged, target)
        CommitCount(target).forget()
    return counts


def _unpack(backup: Path, staged: Path) -> None:
    refusal = StoreError("it is damaged, or is not a backup of a CollectiveKV store")
    if (size := backup.stat().st_size) % SECTOR:
        with backup.open("rb") as file:
            file.seek(sealed := max(0, size - _HASH_BYTES))
            if file.read() != _hash(backup, sealed):
                raise refusal
    with closing(apsw.Connection(os.fspath(backup.absolute()), apsw.SQLITE_OPEN_READONLY)) as source:
        try:
            check_format(source, EVENTS)
            sound = _is_sound(source)
        except (Damaged, apsw.CorruptError, apsw.NotADBError):
            sound = False
        if not sound:
            raise refusal
        _copy(source, staged)


def _carry_over(newer: Path, restored: apsw.Connection) -> bool:
    """Copies the notes and tombstones, as far as they can be read. Returns whether that was all of them."""
    with ExitStack() as stack, _unless_damaged():
        check_not_empty(newer)
        source = stack.enter_context(closing(apsw.Connection(os.fspath(newer), apsw.SQLITE_OPEN_READONLY)))
        check_format(source, EVENTS)
        ours = True
        if has_settings := _is_sound(source, "settings"):
            notes = source.execute("SELECT * FROM settings WHERE name LIKE 'note:%'").fetchall()
            restored.executemany("INSERT INTO settings VALUES (?, ?)", notes)
            ours = Tombstones(restored).marks.key == Tombstones(source).marks.key
        undone: set[int] = set()
        with _unless_damaged():
            undone = {time for *_, time in links.every(source)} - {time for *_, time in links.every(restored)}
        for row in source.execute("SELECT * FROM tombstones"):
            if not ours:
                raise StoreError(
                    "it is a backup of another store, so this one's deletions cannot be applied to it; "
                    "restore into an empty directory, and repeat them"
                )
            if not (row[1] == NEVER and row[2] in undone):
                restored.execute("REPLACE INTO tombstones VALUES (?, ?, ?)", row)
        CommitCount(newer).check(source)
        return has_settings and _is_sound(source, "tombstones")
    return False


def _delete_again(restored: apsw.Connection) -> tuple[int, int]:
    """Returns how many of the backup's users, and single events, had been deleted."""
    tombstones, users, events = Tombstones(restored), 0, 0
    if not restored.execute("SELECT 1 FROM tombstones LIMIT 1").get:
        return 0, 0
    for user, user_id, known in list(restored.execute("SELECT user, user_id, erased_until FROM users")):
        erased_at, seq = tombstones.of_user(restored, user_id)
        if erased_at == NEVER:
            continue
        restored.execute("UPDATE users SET seq = max(seq, ?) WHERE user = ?", (seq, user))
        if erased_at > max(known, SOME_EVENTS):
            users += 1
            while remove_oldest(restored, user_id, erased_at, tombstones, erased_at):
                pass
        stored = select(restored, "event_id", "FROM events WHERE user = ?", (user,))
        named = [i for (i,) in stored if tombstones.names(restored, Event(user_id, "", None, i))]
        events += remove_named(restored, user_id, named, tombstones)
    links.drop_deleted(restored)
    return users, events


def _last_write(connection: apsw.Connection) -> str:
    received = connection.execute("SELECT max(received) FROM events").get or 0
    return datetime.fromtimestamp(received // 1_000_000, UTC).isoformat()


def _is_sound(connection: apsw.Connection, table: str | None = None) -> bool:
    with _unless_damaged():
        return connection.pragma("integrity_check", table or 1) == "ok"
    return False


def _copy(source: apsw.Connection, path: Path) -> None:
    path.touch(0o600)
    with closing(apsw.Connection(os.fspath(path))) as copy:
        with copy.backup("main", source, "main") as backup:
            backup.step()
        copy.pragma("journal_mode", "delete")  # So that it is one file, which opens on read-only media.


def _hash(path: Path, length: int) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(min(1 << 20, length - file.tell())):
            digest.update(chunk)
    return digest.digest()


def _counts(connection: apsw.Connection) -> dict[str, int]:
    return {table: connection.execute(f"SELECT count(*) FROM {table}").get for table in ("users", "events")}


@contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=parent) as directory:
        yield Path(directory).absolute() / EVENTS.file_name


@contextmanager
def _unless_damaged() -> Iterator[None]:
    """Damage ends the block quietly. Any other failure, such as a full disk, is raised."""
    with suppress(Damaged):
        try:
            yield
        except (apsw.Error, UnicodeDecodeError) as error:
            raise translated(error) from error


@contextmanager
def _failing(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"{what}: {error.strerror}") from error
    except apsw.Error as error:
        raise StoreError(f"{what}: {translated(error)}") from error
    except StoreError as error:
        raise StoreError(f"{what}: {error}") from error
