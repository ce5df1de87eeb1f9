"""Asking, through the store, whether any running server serves a model."""

import time

from ckv_store.base import Store

_NOTE = "roll-call"
_WAIT_SECONDS = 3.0  # Servers look twice a second.
_POLL_SECONDS = 0.05


def is_served(store: Store, version: str) -> bool:
    store.set_note(_NOTE, version)
    for _ in range(round(_WAIT_SECONDS / _POLL_SECONDS)):
        time.sleep(_POLL_SECONDS)
        if store.note(_NOTE) != version:
            return True
    return False


def answer(store: Store, version: str) -> None:
    """For a server of that model to call often."""
    if store.note(_NOTE) == version:
        store.replace_note(_NOTE, version, "")
