"""The command that loads an event file into a store."""

import logging
from collections import Counter
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import click

from ckv import options
from ckv.options import PATH, report
from ckv_models.errors import InputError
from ckv_offline.files.options import ReadOptions

log = logging.getLogger(__name__)

_INGEST_BATCH = 5000  # Small enough that a running server's writes wait only briefly for each commit.


@click.command()
@click.argument("events", type=PATH)
@options.store
@click.option("--bundle", type=PATH, help="Read the file by this bundle's rule on types and labels.")
@click.option("--keep-all", is_flag=True, help="Also store the events that the rule leaves out.")
@click.option(
    "--repeats",
    type=click.Choice(["keep", "skip"]),
    help="For a file without times: whether an item that a user already has in the store is a new event.",
)
@options.reading
@options.as_json
def ingest(
    events: Path,
    store: str,
    bundle: Path | None,
    keep_all: bool,
    repeats: str | None,
    reading: ReadOptions,
    as_json: bool,
) -> None:
    """Load users' histories into a store. Loading an event again adds nothing."""
    from tqdm import tqdm

    from ckv.untimed import untimed_events
    from ckv_offline.files.event_file import read_events
    from ckv_store.base import open_store
    from ckv_store.events import Status

    if bundle and not reading.rules:
        raise InputError(f"{bundle} is not a model bundle, or is damaged; ckv inspect says which")
    counts: Counter[Status] = Counter()
    with read_events(events, reading) as file, closing(open_store(store)) as opened:
        summary = file.summary
        log.info(summary.describe())
        total = None if keep_all or reading.keeps_non_clicks else summary.events
        untimed = not summary.time_kind and "event_id" not in summary.columns
        batches = (
            untimed_events(file, opened, keep_all, repeats)
            if untimed
            else file.events(_INGEST_BATCH, keep_all)
        )
        with tqdm(desc="ingest", total=total, unit=" events", leave=False, disable=None) as progress:
            for batch in batches:
                counts.update(outcome.status for outcome in opened.append(batch).outcomes)
                progress.update(len(batch))
    result = {
        "accepted": counts[Status.ACCEPTED],
        "duplicates": counts[Status.DUPLICATE],
        "conflicts": counts[Status.CONFLICT],
        "erased": counts[Status.ERASED],
        "skipped": summary.rows - counts.total(),
    }
    report(
        {**result, "read": asdict(summary)},
        ", ".join(f"{count:,} {name}" for name, count in result.items()),
        as_json,
    )
