"""What the server needs from an event store."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from ckv_store.events import Action, Event, Head, StoreError, Tail, Written


class Store(Protocol):
    """Any thread may call any method. Failures raise `StoreError`."""

    def append(self, events: Sequence[Event]) -> Written:
        """Stores all the events or none, in order, and returns once they are durable."""

    def heads(self, user_ids: Sequence[str]) -> list[Head]:
        """A user with no events has the head `Head()`."""

    def between(self, user_id: str, after_seq: int, until_seq: int) -> list[Action]:
        """The actions with `after_seq < seq <= until_seq`, in arrival order."""

    def tail(self, user_id: str, count: int, counts: Callable[[str, str], bool]) -> Tail:
        """The last `count` actions for which `counts(item_id, event_type)` holds, and all such items."""

    def delete_user(self, user_id: str) -> bool:
        """Removes the user's events. False means that a reader delays wiping their bytes from the files."""

    def close(self) -> None:
        """Call it once no other call is running."""


def open_store(location: str | Path) -> Store:
    """Opens the store in a directory, creating it if needed."""
    if "://" in str(location):
        raise StoreError(f"the store must be a directory, not a {str(location).partition(':')[0]}:// URL")
    from ckv_store.sqlite import SqliteStore

    return SqliteStore(Path(location))
