"""Ingesting files without times or event ids, in which a repeat looks just like a re-import."""

import hashlib
import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby

from ckv_models.errors import InputError
from ckv_offline.files.event_file import EventFile
from ckv_store.base import Store
from ckv_store.batches import EventBatch

log = logging.getLogger(__name__)

_NOTE = "untimed-files"  # Digests of the files ingested. One that ends in `+` was given ids of its own.
_COMPLETE = "all"  # Heads the note if it goes back to when the store was empty.
_REMEMBERED = 1000
_BATCH = 5000
_DERIVED = re.compile("[0-9a-f]{24}")


def untimed_batches(
    file: EventFile, store: Store, keep_all: bool, repeats: str | None
) -> Iterator[EventBatch]:
    """The batches to load. A file that the store has had before gets the same ids as then."""
    hashed = hashlib.sha256()
    for batch in file.batches(keep_all=True):
        hashed.update(batch.event_ids.padded.tobytes())
    digest = hashed.hexdigest()[:16]
    while not {digest, f"{digest}+"} & set(known := (note := store.note(_NOTE)).split()):
        empty = next(store.user_ids(), None) is None
        if not repeats and not empty:
            _refuse_overlap(file, store, keep_all, remembers=_COMPLETE in known)
        entry = f"{digest}+" if repeats == "keep" else digest
        store.replace_note(_NOTE, note, " ".join([*([_COMPLETE] if empty else known), entry][-_REMEMBERED:]))
    for batch in file.batches(keep_all):
        if f"{digest}+" in known:
            padded = batch.event_ids.padded.copy()
            padded[:, 16:] = list(digest[:8].encode())
            batch = replace(batch, event_ids=batch.event_ids._replace(padded=padded))
        yield batch


def _refuse_overlap(file: EventFile, store: Store, keep_all: bool, remembers: bool) -> None:
    """A longer export passes. So does a file that adds nothing, if the store may have forgotten it."""
    example, extends, adds = None, True, False
    every = chain.from_iterable(batch.events() for batch in file.batches(keep_all))
    for user_id, group in groupby(every, lambda event: event.user_id):
        events, stored = list(group), _derived_ids(store, user_id)
        extends &= [event.event_id for event in events[: len(stored)]] == stored
        had = set(stored)
        example = example or next((event for event in events if event.event_id in had), None)
        adds |= any(event.event_id not in had for event in events)
    if example and not extends and (adds or remembers):
        raise InputError(
            f"the store already has {example.item_id!r} for {example.user_id!r}, and without times a repeat "
            "looks like a re-import; pass --repeats keep if this file's events are all new, or --repeats "
            "skip if it overlaps an earlier file (or name a --time-col or an --event-id-col)"
        )
    if example:
        log.warning("Events that the store has count as re-imported, since the file has no times")


def _derived_ids(store: Store, user_id: str) -> list[str]:
    ids, after = [], None
    while page := store.history(user_id, _BATCH, after):
        ids += [entry.event_id for entry in page if _DERIVED.fullmatch(entry.event_id)]
        after = page[-1][:2]
    return ids
