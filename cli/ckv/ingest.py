"""The command that loads an event file into a store."""

from collections import Counter
from contextlib import closing
from pathlib import Path

import click

from ckv import options
from ckv.options import PATH, report
from ckv_offline.files.columns import ReadOptions

_INGEST_BATCH = 5000  # Small enough that a running server's writes wait only briefly for each commit.


@click.command()
@click.argument("events", type=PATH)
@options.store
@options.reading
@options.as_json
def ingest(events: Path, store: str, reading: ReadOptions, as_json: bool) -> None:
    """Load users' histories into a store. Loading an event again adds nothing."""
    from tqdm import tqdm

    from ckv_offline.files.event_file import read_events
    from ckv_store.base import open_store
    from ckv_store.events import Status

    counts: Counter[Status] = Counter()
    with (
        read_events(events, reading) as file,
        closing(open_store(store)) as opened,
        tqdm(desc="ingest", unit=" events", leave=False, disable=None) as progress,
    ):
        for batch in file.events(_INGEST_BATCH):
            counts.update(outcome.status for outcome in opened.append(batch).outcomes)
            progress.update(len(batch))
    result = {
        "accepted": counts[Status.ACCEPTED],
        "duplicates": counts[Status.DUPLICATE],
        "conflicts": counts[Status.CONFLICT],
        "erased": counts[Status.ERASED],
    }
    report(result, ", ".join(f"{count:,} {name}" for name, count in result.items()), as_json)
