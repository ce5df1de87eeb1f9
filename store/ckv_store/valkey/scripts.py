"""The Lua functions in lua/, each as a script that Valkey runs atomically."""

import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from ckv_store.valkey.address import Ack
from ckv_store.valkey.keys import Partition, User
from ckv_store.valkey.shards import Command

_READS = " flags=no-writes"
_EVEN_WHEN_FULL = " flags=allow-oom"


class Script:
    """A full server refuses one without flags before it starts, so none is ever left half done."""

    def __init__(self, file: str, function: str, flags: str = "") -> None:
        texts = [(files(__package__) / "lua" / f"{name}.lua").read_text() for name in ("common", file)]
        self._source = "\n".join([f"#!lua{flags}", *texts, f"return {function}()"])
        self._sha = hashlib.sha1(self._source.encode()).hexdigest()

    def of(self, user: User, *values: Any, ack: Ack | None = None) -> Command:
        return self._call(user.slot, user.keys, (user.mark, *values), ack)

    def on(self, partition: Partition, names: Sequence[str], *values: Any, ack: Ack | None = None) -> Command:
        return self._call(partition.slot, [*map(partition.key, names)], values, ack)

    def _call(self, slot: int, keys: Sequence[str], values: Sequence[Any], ack: Ack | None) -> Command:
        return Command(slot, ("EVALSHA", self._sha, len(keys), *keys, *values), ack, self._source)


APPEND = Script("events", "append")
LOOK = Script("events", "look", _READS)
PAGE = Script("events", "page", _READS)
COPY = Script("events", "copy")
REMOVE_OLDEST = Script("erasure", "remove_oldest", _EVEN_WHEN_FULL)
REMOVE_NAMED = Script("erasure", "remove_named", _EVEN_WHEN_FULL)
DETACH = Script("merging", "detach")
OUTBOX = Script("merging", "outbox", _EVEN_WHEN_FULL)
DELIVER = Script("merging", "deliver", _EVEN_WHEN_FULL)  # Or its events would be nobody's for as long.
RELEASE = Script("merging", "release", _EVEN_WHEN_FULL)
BURY = Script("merging", "bury", _EVEN_WHEN_FULL)
FORGET_GUESTS = Script("merging", "forget_guests", _EVEN_WHEN_FULL)
RESERVE = Script("codes", "reserve", _EVEN_WHEN_FULL)
SAVE_CODES = Script("codes", "save_codes")
SAVE_PROMPT_CODES = Script("codes", "save_prompt_codes")
CLAIM = Script("shared", "claim", _EVEN_WHEN_FULL)
REPLACE_NOTE = Script("shared", "replace_note", _EVEN_WHEN_FULL)
ANNOUNCE = Script("shared", "announce", _EVEN_WHEN_FULL)
DELETIONS = Script("shared", "deletions", _READS)
LIST_MERGE = Script("shared", "list_merge")
UPDATE_ITEMS = Script("shared", "update_items")
ITEM_CHANGES = Script("shared", "item_changes", _READS)
PUT_CHUNK = Script("shared", "put_chunk")
DROP_BUNDLE = Script("shared", "drop_bundle", _EVEN_WHEN_FULL)
