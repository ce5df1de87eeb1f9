"""What the server needs from an event store."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from ckv_store.code_tags import CodeTagger
from ckv_store.events import (
    Action,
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


class Store(Protocol):
    """Any thread may call any method. Failures raise `StoreError`."""

    code_tagger: CodeTagger

    def append(self, events: Sequence[Event]) -> Written:
        """Stores the events in their `storing_order`, and returns once they are durable.

        If it fails, each user has all their events or none, but some users may have theirs.
        """

    def exchange(self, events: Sequence[Event], known: Mapping[str, Known]) -> Exchanged:
        """All that a batch needs, in one round trip: it appends, and reads the `known` users' versions.

        Their `earlier` actions are as `between` gives them. Failures are returned, user by user.
        """

    def history_versions(self, user_ids: Sequence[str]) -> list[HistoryVersion]:
        """A user with no events has `HistoryVersion()`."""

    def between(self, user_id: str, after_seq: int, until_seq: int) -> list[Action]:
        """The actions with `after_seq < seq <= until_seq`, in arrival order.

        It may miss those that came very late, so check the result with `HistoryVersion.after`.
        """

    def tail(self, user_id: str, count: int, counts: Callable[[str, str], bool]) -> Tail:
        """The last `count` actions for which `counts(item_id, event_type)` holds, and all such items."""

    def history(self, user_id: str, count: int, after: tuple[int, int] | None = None) -> list[Entry]:
        """The oldest `count` events that follow the place (time, seq)."""

    def user_ids(self) -> Iterator[str]:
        """Every user who has events, load-test users included."""

    def delete_user(self, user_id: str) -> bool:
        """Removes the user's events and codes. False means that wiping their bytes is delayed."""

    def delete_events(self, user_id: str, event_ids: Sequence[str]) -> Removal:
        """Removes these events, all or none, and the user's codes. The ids are refused from then on."""

    def merge_users(self, from_user_id: str, to_user_id: str) -> Merged:
        """Moves all of a guest's events to an account, or none. Both or neither must be load-test users.

        The guest refuses them from then on, and counts as deleted at this moment once the account is deleted.
        An event whose id the account uses for another gets a new one. Raises `TooManyEvents`.
        """

    def finish_merges(self) -> None:
        """Completes any that were cut short after their guests' events had left. Call it often."""

    def erased_until(self, user_id: str) -> int | None:
        """When the user was last deleted whole. None if never."""

    def mark(self, user_id: str) -> bytes:
        """The keyed hash by which `deletions` names a user. It makes no call to the store."""

    def deletions(self, after: int | None) -> tuple[int, list[bytes] | None]:
        """The number to ask with next, and the marks of the users who lost events since `after`.

        None asks only for the number. The marks are None if there were too many to keep.
        """

    def expire(self, until: int | None, load_tests_until: int) -> Iterator[int]:
        """Removes events up to `until`, and load-test users idle since `load_tests_until`.

        It works in short steps, and yields how many events each removed.
        """

    def expiring(self, until: int) -> Iterator[list[str]]:
        """The users who have events up to `until`, some at a time."""

    def expire_user(self, user_id: str, until: int) -> int:
        """One step of `expire`. If it removes any but not all, the user's sequence number rises by one."""

    def saved_users(self, count: int) -> list[str]:
        """Those whose codes were saved last, by any model, from the latest."""

    def save_codes(self, codes: Sequence[SavedCodes], capacity_bytes: int) -> None:
        """Keeps one entry a user, dropping the oldest to fit. Codes of removed events are not kept."""

    def load_codes(self, user_ids: Sequence[str], model: str) -> list[bytes | None]:
        """Each user's saved codes, if this model made them."""

    def save_prompt_codes(self, codes: Sequence[PromptCodes], capacity_bytes: int) -> None:
        """Like `save_codes`, with a capacity of its own. Codes that predate a deletion are not kept."""

    def load_prompt_codes(self, user_id: str, model: str) -> bytes | None: ...

    def update_items(self, updates: Sequence[ItemUpdate]) -> None:
        """Applies all the updates or none, in order."""

    def item_changes(self, after_version: int) -> tuple[int, dict[str, Listing]]:
        """Some of the items changed since a version, and the version to ask with next. 0 is the start."""

    def note(self, name: str) -> str:
        """A small durable value that every server on this store shares. Empty if it is not set."""

    def set_note(self, name: str, value: str) -> None: ...

    def replace_note(self, name: str, old: str, new: str) -> bool:
        """Atomic. False, with nothing changed, if the note is neither `old` nor already `new`."""

    def put_bundle(self, version: str, data: bytes) -> None:
        """Readers see all of it or none. One version has the same bytes, so this mends a damaged copy."""

    def get_bundle(self, version: str) -> bytes | None: ...

    def bundle_versions(self) -> list[str]: ...

    def drop_bundle(self, version: str) -> None: ...

    def ping(self) -> None:
        """Raises, soon, if the store can serve nobody, or is damaged. One that is only full passes."""

    def close(self) -> None:
        """Call it once no other call is running."""


def is_valkey(location: str | Path) -> bool:
    """A mistyped URL counts too, so that it is refused and no directory is named after its password."""
    return bool(re.match(r"(?i)\s*valkeys?:", str(location)))


def store_directory(location: str | Path) -> Path:
    if "://" in str(location) or is_valkey(location):
        raise StoreError("the store must be a directory, or a valkey:// or valkeys:// URL")
    return Path(location)


def open_store(location: str | Path, *, create: bool = True) -> Store:
    """Opens the store in a directory, or at a `valkey://` URL."""
    if is_valkey(location):
        from ckv_store.valkey.store import ValkeyStore

        return ValkeyStore(str(location), create=create)
    from ckv_store.embedded.sqlite import SqliteStore

    return SqliteStore(store_directory(location), create=create)
