"""Merging users, who may be on different shards.

The guest's events move to an outbox on their own shard, which decides the merge. They are then delivered to
the account, and the outbox is released. Each step is atomic and may be repeated, so any process can finish
what another began. It finds those in a list, which a merge enters before its first step.

Between the first two steps the events are with neither user.
"""

import secrets
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ckv_store.events import MOST_MERGED_EVENTS, Merged, StoreError, TooManyEvents
from ckv_store.marks import Marks
from ckv_store.valkey import scripts
from ckv_store.valkey.appending import salt_of
from ckv_store.valkey.keys import Layout, User
from ckv_store.valkey.shards import Command, Shards

_LISTED_SECONDS = 600  # By when the process that listed a merge has surely begun it, or ended.


class _Outbox(NamedTuple):
    token: bytes
    to_user_id: bytes
    time: bytes
    salt: bytes
    erased_until: bytes
    guests: list[bytes]  # The guest's own: a mark and a time for each.
    records: list[bytes]


class Merges:
    def __init__(
        self, shards: Shards, layout: Layout, marks: Marks, announce: Callable[[bytes], None]
    ) -> None:
        self._shards, self._layout, self._marks, self._announce = shards, layout, marks, announce

    def merge(self, from_user_id: str, to_user_id: str) -> Merged:
        guest, total = self._layout.user(self._marks.user(from_user_id)), Merged()
        token = secrets.token_hex(8)
        entry, listed = f"{guest.mark} {token} {time.time():.0f}", False
        count, box = self._call(scripts.OUTBOX, guest)
        while box or count:
            if box:
                counts = self._deliver(guest, outbox := _Outbox(*box))
                if outbox.to_user_id.decode() == to_user_id:  # Perhaps from an earlier try.
                    total = Merged(*map(sum, zip(total, counts, strict=True)))
                if outbox.token.decode() == token or not count:
                    break
            if count > MOST_MERGED_EVENTS:
                raise TooManyEvents
            listing = scripts.LIST_MERGE.on(self._layout.shared, ["merges", "header"], entry)
            listed = self._shards.one(listing._replace(ack=self._shards.firm))
            load_test = int(not salt_of(self._marks, from_user_id))
            values = self._marks.salt(from_user_id), load_test, token, to_user_id, MOST_MERGED_EVENTS
            count, box = self._call(scripts.DETACH, guest, *values)
        if listed:
            self._shards.attempt([self._on_list("SREM", entry)])
        return total

    def finish(self, guest: User) -> bytes | None:
        """Delivers the user's outbox, if they have one, and returns its token."""
        if not (box := self._call(scripts.OUTBOX, guest)[1]):
            return None
        self._deliver(guest, outbox := _Outbox(*box))
        return outbox.token

    def finish_all(self) -> None:
        """One whose shard is down holds up no other."""
        failure = None
        for entry in self._shards.one(self._on_list("SMEMBERS")):
            mark, token, listed_at = entry.split()
            guest = self._layout.user(bytes.fromhex(mark.decode()))
            try:
                if self.finish(guest) == token or time.time() > int(listed_at) + _LISTED_SECONDS:
                    self._shards.one(self._on_list("SREM", entry))
            except StoreError as error:
                failure = error
        if failure:
            raise failure

    def bury_guests(self, account: User) -> None:
        """Each is left as if they had been deleted at their merge."""
        shards = self._shards
        if not (guests := shards.one(Command(account.slot, ("HGETALL", account.beside("guests"))))):
            return
        users = [self._layout.user(bytes.fromhex(mark.decode())) for mark in guests[::2]]
        pairs = zip(users, guests[1::2], strict=True)
        shards.run([scripts.BURY.of(_with_keys(user), when, ack=shards.firm) for user, when in pairs])
        self._call(scripts.FORGET_GUESTS, account, *guests)

    def _deliver(self, guest: User, outbox: _Outbox) -> Merged:
        user_id = outbox.to_user_id.decode()
        account, salt = self._layout.user(self._marks.user(user_id)), salt_of(self._marks, user_id)
        guests = [guest.mark, outbox.time, *outbox.guests] if salt else []
        values = [salt, user_id, outbox.salt, outbox.time, outbox.erased_until, len(guests), *guests]
        values += outbox.records
        receipt = self._call(scripts.DELIVER, account, *values, token=outbox.token.decode())
        self._announce(bytes.fromhex(guest.mark))
        self._call(scripts.RELEASE, guest, outbox.token, *outbox.guests)
        return Merged(*map(int, receipt.split()))

    def _call(self, script: scripts.Script, user: User, *values: object, token: str = "") -> Any:
        return self._shards.one(script.of(_with_keys(user, token), *values, ack=self._shards.firm))

    def _on_list(self, command: str, *values: object) -> Command:
        shared = self._layout.shared
        return Command(shared.slot, (command, shared.key("merges"), *values))


def _with_keys(user: User, token: str = "") -> User:
    """With those that merging.lua names."""
    names = "outbox", "outgoing", "guests", f"receipt:{token}"
    return user._replace(keys=(*user.keys, *map(user.beside, names)))
