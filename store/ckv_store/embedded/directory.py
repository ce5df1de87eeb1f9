"""The store's directory, and the lock that keeps a restore apart from every other use."""

import fcntl
import os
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
