"""The event store on Valkey."""

import logging
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from ckv_store.code_tags import CodeTagger
from ckv_store.events import (
    LATE_EVENTS,
    RESERVED_PREFIX,
    STEP_EVENTS,
    Action,
    Entry,
    Event,
    Exchanged,
    HistoryVersion,
    Known,
    Merged,
    PromptCodes,
    Removal,
    SavedCodes,
    StoreError,
    Tail,
    Written,
    sortable,
)
from ckv_store.marks import FOREVER, NEVER, SOME_EVENTS, Marks
from ckv_store.valkey import appending, header, records, scripts
from ckv_store.valkey.address import parse
from ckv_store.valkey.codes import CodeSpace, Offer
from ckv_store.valkey.indexes import listed_users, named_users, with_ids
from ckv_store.valkey.keys import Layout, User
from ckv_store.valkey.losses import LossWatch
from ckv_store.valkey.merges import Merges
from ckv_store.valkey.shards import Command, Shards
from ckv_store.valkey.shared import SharedState

log = logging.getLogger(__name__)

_PAGE_EVENTS = 2048
_EXPIRING_USERS = 16  # Their scripts run back to back, while other clients wait.
_READ_ATTEMPTS = 20


class ValkeyStore(SharedState):
    """Implements `Store`. Any number of processes, on any machines, may share one."""

    def __init__(self, url: str, *, create: bool = True) -> None:
        address = parse(url)
        super().__init__(shards := Shards(address), layout := Layout(address.prefix))
        try:
            if not (found := header.read(shards, layout)) and not create:
                raise StoreError(f"Valkey holds no store with the prefix {address.prefix}")
            key, state = found or header.create(shards, layout)
            if not found:
                log.warning("Valkey held no store named %s, so a new, empty one was made", address.prefix)
            if state != header.READY:
                raise StoreError("the store is only partly in Valkey; run `ckv store migrate` again")
        except BaseException:
            self.close()
            raise
        self._marks, self.code_tagger = Marks(key), CodeTagger(key)
        self._codes = CodeSpace(shards, layout, "codes", scripts.SAVE_CODES)
        self._prompt_codes = CodeSpace(shards, layout, "prompt", scripts.SAVE_PROMPT_CODES)
        shards.make_room = self._make_room
        self._losses = LossWatch(shards, layout, key)
        shards.topology.watch(self._losses.check)
        self._merges = Merges(shards, layout, self._marks, self._announce)
        with suppress(StoreError):
            self.finish_merges()

    def close(self) -> None:
        self._shards.topology.close()

    def ping(self) -> None:
        if self._shards.fault:
            raise StoreError(self._shards.fault)
        self._shards.topology.ping()
        self._losses.report()

    def mark(self, user_id: str) -> bytes:
        return self._marks.user(user_id)

    def exchange(self, events: Sequence[Event], known: Mapping[str, Known]) -> Exchanged:
        return appending.exchange(self._shards, self._layout, self._marks, events, known)

    def append(self, events: Sequence[Event]) -> Written:
        result = _whole(self.exchange(events, {}))
        return Written([outcome for outcome in result.outcomes if outcome], result.advances)

    def history_versions(self, user_ids: Sequence[str]) -> list[HistoryVersion]:
        advances = _whole(self.exchange((), dict.fromkeys(user_ids, appending.NOTHING))).advances
        return [advances[user_id].after for user_id in user_ids]

    def between(self, user_id: str, after_seq: int, until_seq: int) -> list[Action]:
        newest = self._events(user_id, -max(0, until_seq - after_seq) - LATE_EVENTS, -1)
        return sorted(a for a in map(records.action, newest) if after_seq < a.seq <= until_seq)

    def history(self, user_id: str, count: int, after: tuple[int, int] | None = None) -> list[Entry]:
        found = self._events(user_id, records.after(*(after or (NEVER, 0))), "+", "BYLEX", "LIMIT", 0, count)
        return list(map(records.entry, found))

    def tail(self, user_id: str, count: int, counts: Callable[[str, str], bool]) -> Tail:
        for _ in range(_READ_ATTEMPTS):
            if tail := self._read_tail(self._user(user_id), count, counts):
                return tail
        raise StoreError("a history kept changing while it was read")

    def _read_tail(self, user: User, count: int, counts: Callable[[str, str], bool]) -> Tail | None:
        """Leaves out what is appended between its pages. None if anything was removed between them."""
        last, digest, floor, page = self._shards.one(scripts.PAGE.of(user, "+", _PAGE_EVENTS))
        actions: list[Action] = []
        items: set[str] = set()
        while True:
            found = [
                a for a in map(records.action, page) if a.seq <= last and counts(a.item_id, a.event_type)
            ]
            actions += found[: count - len(actions)]
            items.update(action.item_id for action in found)
            if len(page) < _PAGE_EVENTS:
                return Tail(HistoryVersion(last, bytes.fromhex(digest.decode())), actions[::-1], list(items))
            seq, _, new_floor, page = self._shards.one(
                scripts.PAGE.of(user, records.before(page[-1]), _PAGE_EVENTS)
            )
            if new_floor != floor or seq < last:
                return None

    def user_ids(self) -> Iterator[str]:
        return (user_id for _, user_id in named_users(self._shards, self._layout))

    def delete_user(self, user_id: str) -> bool:
        user, salt = self._user(user_id), appending.salt_of(self._marks, user_id)
        while self._shards.one(self._removal(user, salt, FOREVER)) == STEP_EVENTS:
            pass
        self._announce(self.mark(user_id))
        # Nothing may surface after this returns: neither the user's outbox, nor one that is meant for them.
        self._merges.finish(user)
        with suppress(StoreError):  # It may be another's shard that is down, and the tombstone holds anyway.
            self.finish_merges()
        self._merges.bury_guests(user)
        return not salt

    def delete_events(self, user_id: str, event_ids: Sequence[str]) -> Removal:
        user, salt = self._user(user_id), appending.salt_of(self._marks, user_id)
        values = salt, secrets.token_hex(16), *set(event_ids)
        removed = self._shards.one(scripts.REMOVE_NAMED.of(user, *values, ack=self._shards.firm))
        self._announce(self.mark(user_id))
        self._merges.finish(user)
        return Removal(removed, not salt)

    def merge_users(self, from_user_id: str, to_user_id: str) -> Merged:
        return self._merges.merge(from_user_id, to_user_id)

    def finish_merges(self) -> None:
        self._merges.finish_all()

    def erased_until(self, user_id: str) -> int | None:
        mark = self.mark(user_id)
        partition = self._layout.partition(mark)
        tombstone = self._shards.one(
            Command(partition.slot, ("HGET", partition.key("tombstones"), mark.hex()))
        )
        erased_at = int((tombstone or b"").partition(b" ")[2] or NEVER)
        return erased_at if erased_at > SOME_EVENTS else None

    def expire(self, until: int | None, load_tests_until: int) -> Iterator[int]:
        for users in listed_users(self._shards, self._layout, "idle", load_tests_until):
            yield from self._expire_users(users, FOREVER, load_tests_until)
        if until is not None:
            for users in listed_users(self._shards, self._layout, "users", until):
                yield from self._expire_users(users, until)

    def expiring(self, until: int) -> Iterator[list[str]]:
        for users in listed_users(self._shards, self._layout, "users", until):
            yield [user_id for _, user_id in with_ids(self._shards, users)]

    def expire_user(self, user_id: str, until: int) -> int:
        return next(self._expire_users([self._user(user_id)], until))

    def saved_users(self, count: int) -> list[str]:
        return [user_id for _, user_id in with_ids(self._shards, self._codes.latest(count))]

    def _expire_users(self, users: list[User], until: int, idle_since: int | str = "") -> Iterator[int]:
        if not users:
            yield 0
        while group := users[-_EXPIRING_USERS:]:
            counts = self._shards.run([self._removal(user, b"", until, idle_since) for user in group])
            users[-_EXPIRING_USERS:] = [
                u for u, count in zip(group, counts, strict=True) if count == STEP_EVENTS
            ]
            yield sum(counts)

    def _removal(self, user: User, salt: bytes, until: int, idle_since: int | str = "") -> Command:
        values = salt, secrets.token_hex(16), b"(" + sortable(until + 1), STEP_EVENTS, idle_since
        return scripts.REMOVE_OLDEST.of(user, *values, ack=self._shards.firm if salt else None)

    def save_codes(self, codes: Sequence[SavedCodes], capacity_bytes: int) -> None:
        self._codes.save(
            [Offer(self._user(c.user_id), c.seq, c.model, c.data) for c in codes], capacity_bytes
        )

    def load_codes(self, user_ids: Sequence[str], model: str) -> list[bytes | None]:
        return self._codes.load([*map(self._user, user_ids)], model)

    def save_prompt_codes(self, codes: Sequence[PromptCodes], capacity_bytes: int) -> None:
        offers = [
            Offer(self._user(user_id), "" if since is None else since, model, data)
            for user_id, since, model, data in codes
            if not user_id.startswith(RESERVED_PREFIX)
        ]
        self._prompt_codes.save(offers, capacity_bytes)

    def load_prompt_codes(self, user_id: str, model: str) -> bytes | None:
        return self._prompt_codes.load([self._user(user_id)], model)[0]

    def _make_room(self) -> bool:
        with suppress(StoreError):
            return self._prompt_codes.give_way() or self._codes.give_way()
        return False

    def _user(self, user_id: str) -> User:
        return self._layout.user(self._marks.user(user_id))

    def _events(self, user_id: str, *span: object) -> list[bytes]:
        user = self._user(user_id)
        return self._shards.one(Command(user.slot, ("ZRANGE", user.key("events"), *span)))


def _whole(result: Exchanged) -> Exchanged:
    for error in result.failures.values():
        raise error
    return result
