"""Backing up and restoring the embedded store. A backup is one SQLite file, without the saved codes."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import apsw

from ckv_store.embedded.codes import discard_codes
from ckv_store.embedded.database import Database, check_format, select, translated
from ckv_store.embedded.directory import lock_directory, move_durably
from ckv_store.embedded.erasure import Tombstones, remove_named, remove_oldest
from ckv_store.embedded.schema import EVENTS
from ckv_store.events import Event, StoreError
from ckv_store.marks import NEVER, SOME_EVENTS


def back_up(directory: Path, out: Path) -> dict[str, int]:
    """Copies one moment of a store that may be in use."""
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
            counts = _copy(source, staged)
        move_durably(staged, out)
    return counts


def restore(backup: Path, directory: Path, *, replace: bool) -> dict[str, int]:
    """What was deleted from the store being replaced stays deleted, and its model swap stays in force."""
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
        with closing(apsw.Connection(os.fspath(backup.absolute()), apsw.SQLITE_OPEN_READONLY)) as source:
            check_format(source, EVENTS)
            if source.pragma("integrity_check") != "ok":
                raise StoreError("it is damaged")
            _copy(source, staged)
        with ExitStack() as stack:
            connection = stack.enter_context(
                stack.enter_context(closing(Database(staged.parent, EVENTS))).writing()
            )
            connection.execute("DELETE FROM settings WHERE name LIKE 'note:%'")
            users = events = 0
            if target.exists():
                with closing(Database(directory, EVENTS)) as current, current.reading() as newer:
                    users, events = _carry_over(newer, connection)
            counts = _counts(connection) | {"users_deleted_since": users, "events_deleted_since": events}
        if any(path.with_name(f"{path.name}-wal").exists() for path in (staged, target)):
            raise StoreError("a write-ahead log is still open; is the disk full, or the store in use?")
        discard_codes(directory)
        move_durably(staged, target)
    return counts


def _carry_over(newer: apsw.Connection, restored: apsw.Connection) -> tuple[int, int]:
    """Returns how many of the backup's users, and single events, had been deleted."""
    restored.executemany(
        "INSERT INTO settings VALUES (?, ?)", newer.execute("SELECT * FROM settings WHERE name LIKE 'note:%'")
    )
    if not newer.execute("SELECT 1 FROM tombstones LIMIT 1").get:
        return 0, 0
    tombstones = Tombstones(restored)
    if tombstones.marks.key != Tombstones(newer).marks.key:
        raise StoreError(
            "it is a backup of another store, so this one's deletions cannot be applied to it; "
            "restore into an empty directory, and repeat them"
        )
    restored.executemany(
        "REPLACE INTO tombstones VALUES (?, ?, ?)", newer.execute("SELECT * FROM tombstones")
    )
    users = events = 0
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
    return users, events


def _copy(source: apsw.Connection, path: Path) -> dict[str, int]:
    path.touch(0o600)
    with closing(apsw.Connection(os.fspath(path))) as copy:
        with copy.backup("main", source, "main") as backup:
            backup.step()
        copy.pragma("journal_mode", "delete")  # So that it is one file, which opens on read-only media.
        return _counts(copy)


def _counts(connection: apsw.Connection) -> dict[str, int]:
    return {table: connection.execute(f"SELECT count(*) FROM {table}").get for table in ("users", "events")}


@contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=parent) as directory:
        yield Path(directory).absolute() / EVENTS.file_name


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
