"""The store's directory, and the locks that keep a restore, or the making of a file, apart from others."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ckv_store.events import StoreError


def lock_directory(directory: Path, *, exclusive: bool = False) -> BinaryIO:
    """Creates it if needed. Closing the result, or ending the process, releases the lock."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = open(directory / "lock", "ab")  # noqa: SIM115
    except OSError as error:
        raise StoreError(f"cannot use {directory} as a store directory: {error.strerror}") from error
    try:
        fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        reason = "is in use; stop its server first" if exclusive else "is being restored"
        raise StoreError(f"the store {directory} {reason}") from None
    return file


@contextmanager
def sole_maker(directory: Path) -> Iterator[None]:
    """Processes take turns to make or discard the directory's files."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
    except OSError as error:
        raise StoreError(f"cannot use {directory} as a store directory: {error.strerror}") from error


def discard(database: Path) -> None:
    for file in sorted(database.parent.glob(f"{database.name}*")):
        file.unlink(missing_ok=True)


def move_durably(source: Path, target: Path) -> None:
    _sync(source)
    source.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
