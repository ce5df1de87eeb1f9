"""The command that loads an event file into a store."""

import logging
from collections import Counter
from contextlib import closing
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import click

from ckv import options
from ckv.options import PATH, report
from ckv_models.errors import InputError
from ckv_offline.files.options import ReadOptions

log = logging.getLogger(__name__)


@click.command()
@click.argument("events", type=PATH)
@options.store
@click.option("--bundle", type=PATH, help="Read the file by this bundle's rule on types and labels.")
@click.option("--keep-all", is_flag=True, help="Also store the events that the rule leaves out.")
@click.option(
    "--repeats",
    type=click.Choice(["keep", "skip"]),
    help="Without times: what to do with items that a user already has.",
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
    from ckv.untimed import untimed_batches
    from ckv_models.progress import progress
    from ckv_offline.files.event_file import read_events
    from ckv_store.base import open_store
    from ckv_store.batches import load
    from ckv_store.events import Status

    if bundle and not reading.rules:
        raise InputError(f"{bundle} is not a model bundle, or is damaged; ckv inspect says which")
    counts: Counter[Status] = Counter()
    with read_events(events, reading) as file, closing(open_store(store)) as opened:
        summary = file.summary
        log.info(summary.describe())
        untimed = not summary.time_kind and "event_id" not in summary.columns
        batches = untimed_batches(file, opened, keep_all, repeats) if untimed else file.batches(keep_all)
        first = next(batches)  # The rows are sorted before it comes, and that shows its own progress.
        with progress("storing", total=file.count(keep_all)) as bar:
            for batch in chain([first], batches):
                counts += load(opened, batch)
                bar.update(len(batch))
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
