"""Progress through a series of DuckDB queries."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import duckdb

from ckv_models.progress import progress
from ckv_offline.files.sql import Connection

Towards = Callable[[float], None]
"""Says what share of the work will be done when the queries that follow have run."""

_POLL_SECONDS = 0.2


@contextmanager
def watched(connection: Connection, title: str) -> Iterator[Towards]:
    span, finished = [0.0, 0.0], threading.Event()

    def towards(share: float) -> None:
        span[:] = span[1], share

    def watch() -> None:
        with progress(title, total=1) as bar:
            while not finished.wait(_POLL_SECONDS):
                low, high = span
                bar.update(max(0, low + (high - low) * max(0, connection.query_progress()) / 100 - bar.n))

    with suppress(duckdb.Error):  # In a notebook without widgets. The steps still show.
        connection.execute("SET enable_progress_bar_print = false; SET enable_progress_bar = true")
    (thread := threading.Thread(target=watch, name="ckv-progress", daemon=True)).start()
    try:
        yield towards
    finally:
        finished.set()
        thread.join()
