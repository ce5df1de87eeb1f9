"""What the server needs from an event store."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from ckv_store.events import (
    Action,
    Entry,
    Event,
    Head,
    ItemUpdate,
    Listing,
    SavedCodes,
    StoreError,
    Tail,
    Written,
)


class Store(Protocol):
    """Any thread may call any method. Failures raise `StoreError`."""

    model_directory: Path
    """Where the bundles that a restart or a rollback needs are kept."""

    def append(self, events: Sequence[Event]) -> Written:
        """Stores all the events or none, in order, and returns once they are durable."""

    def heads(self, user_ids: Sequence[str]) -> list[Head]:
        """A user with no events has the head `Head()`."""

    def between(self, user_id: str, after_seq: int, until_seq: int) -> list[Action]:
        """The actions with `after_seq < seq <= until_seq`, in arrival order.

        It may miss those that came very late, so check the result with `Head.after`.
        """

    def tail(self, user_id: str, count: int, counts: Callable[[str, str], bool]) -> Tail:
        """The last `count` actions for which `counts(item_id, event_type)` holds, and all such items."""

    def history(self, user_id: str, count: int, after: tuple[int, int] | None = None) -> list[Entry]:
        """The oldest `count` events that follow the place (time, seq)."""

    def user_ids(self) -> Iterator[str]:
        """Every user who has events, load-test users included."""

    def delete_user(self, user_id: str) -> bool:
        """Removes the user's events and codes. False means that wiping their bytes is delayed."""

    def expire(self, until: int | None, load_tests_until: int) -> Iterator[int]:
        """Removes events up to `until`, and load-test users idle since `load_tests_until`.

        It works in short steps, and yields how many events each removed.
        """

    def save_codes(self, codes: Sequence[SavedCodes], capacity_bytes: int) -> None:
        """Keeps one entry a user, dropping the oldest to fit. Codes of removed events are not kept."""

    def load_codes(self, user_id: str, model: str) -> bytes | None:
        """The user's saved codes, if this model made them."""

    def update_items(self, updates: Sequence[ItemUpdate]) -> None:
        """Applies all the updates or none, in order."""

    def item_changes(self, after_version: int) -> tuple[int, dict[str, Listing]]:
        """Some of the items changed since a version, and the version to ask with next. 0 is the start."""

    def note(self, name: str) -> str:
        """A small durable value that every server on this store shares. Empty if it is not set."""

    def set_note(self, name: str, value: str) -> None: ...

    def close(self) -> None:
        """Call it once no other call is running."""


def store_directory(location: str | Path) -> Path:
    if "://" in str(location):
        raise StoreError(f"the store must be a directory, not a {str(location).partition(':')[0]}:// URL")
    return Path(location)


def open_store(location: str | Path, *, create: bool = True) -> Store:
    """Opens the store in a directory."""
    from ckv_store.sqlite import SqliteStore

    return SqliteStore(store_directory(location), create=create)
