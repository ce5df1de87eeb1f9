"""What belongs to no user: the catalogue, notes, bundles and the list of deletions. It is all in one slot."""

import json
from collections.abc import Sequence
from typing import Any

from ckv_store.events import KEPT_DELETIONS, ItemUpdate, Listing, StoreError
from ckv_store.valkey import scripts
from ckv_store.valkey.keys import Layout
from ckv_store.valkey.shards import Command, Shards

_CATALOGUE = ("items:versions", "items:tags", "items:hidden", "items:titles", "items:vectors", "header")
_DELETIONS = ("deletions:count", "deletions:marks")
_PAGE_ITEMS, _PAGE_BYTES = 2048, 1 << 20
_CHUNK_BYTES = 1 << 20


class SharedState:
    """Implements that part of `Store`. Every write here waits for the replicas."""

    def __init__(self, shards: Shards, layout: Layout) -> None:
        self._shards, self._layout = shards, layout

    def update_items(self, updates: Sequence[ItemUpdate]) -> None:
        values: list[object] = []
        for item_id, tags, hidden, title, vector in updates:
            values += item_id, "" if tags is None else json.dumps(tags), "" if hidden is None else int(hidden)
            values += "" if title is None else f"={title}", b"" if vector is None else b"=" + vector
        self._write(scripts.UPDATE_ITEMS, _CATALOGUE, *values)

    def item_changes(self, after_version: int) -> tuple[int, dict[str, Listing]]:
        rows = self._shards.one(
            scripts.ITEM_CHANGES.on(self._layout.shared, _CATALOGUE, after_version, _PAGE_ITEMS, _PAGE_BYTES)
        )
        changes = {
            item_id.decode(): Listing(tuple(json.loads(tags)), hidden == b"1", title.decode(), vector)
            for _, item_id, tags, hidden, title, vector in rows
        }
        return rows[-1][0] if rows else after_version, changes

    def note(self, name: str) -> str:
        return (self._read("HGET", "notes", name) or b"").decode()

    def set_note(self, name: str, value: str) -> None:
        shared = self._layout.shared
        self._shards.one(Command(shared.slot, ("HSET", shared.key("notes"), name, value), self._shards.firm))

    def replace_note(self, name: str, old: str, new: str) -> bool:
        return bool(self._write(scripts.REPLACE_NOTE, ["notes"], name, old, new))

    def put_bundle(self, version: str, data: bytes) -> None:
        starts, keys = range(0, len(data) or 1, _CHUNK_BYTES), ["bundles", f"bundle:{version}"]
        for number, start in enumerate(starts):
            chunk = data[start : start + _CHUNK_BYTES]
            whole = self._write(scripts.PUT_CHUNK, keys, version, len(starts), number, chunk)
        if not whole:
            raise StoreError("the model was dropped from the store while it was being written")

    def get_bundle(self, version: str) -> bytes | None:
        count = int(self._read("HGET", "bundles", version) or 0)
        chunks = [self._read("HGET", f"bundle:{version}", number) for number in range(count)]
        return b"".join(chunks) if chunks and None not in chunks else None

    def bundle_versions(self) -> list[str]:
        return sorted(version.decode() for version in self._read("HKEYS", "bundles"))

    def drop_bundle(self, version: str) -> None:
        self._write(scripts.DROP_BUNDLE, ["bundles", f"bundle:{version}"], version)

    def deletions(self, after: int | None) -> tuple[int, list[bytes] | None]:
        call = scripts.DELETIONS.on(self._layout.shared, _DELETIONS, "" if after is None else after)
        count, marks = self._shards.one(call)
        return count, marks if after is None or len(marks) == count - after else None

    def _announce(self, mark: bytes) -> None:
        self._write(scripts.ANNOUNCE, _DELETIONS, mark, KEPT_DELETIONS)

    def _read(self, command: str, name: str, *values: object) -> Any:
        shared = self._layout.shared
        return self._shards.one(Command(shared.slot, (command, shared.key(name), *values)))

    def _write(self, script: scripts.Script, names: Sequence[str], *values: object) -> Any:
        return self._shards.one(script.on(self._layout.shared, names, *values, ack=self._shards.firm))
