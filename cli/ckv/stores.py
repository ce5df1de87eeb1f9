"""Commands that copy a store's events out and back."""

from contextlib import closing
from pathlib import Path

import click

from ckv import options
from ckv.options import PATH, report


@click.group("store")
def store_group() -> None:
    """Export, back up and restore a store."""


@store_group.command()
@options.store
@click.option("--out", type=PATH, required=True, help="A .parquet, .csv or .csv.gz file.")
@options.as_json
def export(store: str, out: Path, as_json: bool) -> None:
    """Write the events to a file for `ckv train` or `ckv ingest`. The server may keep running."""
    from ckv_store.base import open_store
    from ckv_store.export import export_events

    with closing(open_store(store, create=False)) as opened:
        counts = export_events(opened, out)
    report(counts, f"Wrote {_sizes(counts)} to {out}", as_json)


@store_group.command()
@options.store
@click.option("--out", type=PATH, required=True, help="A new file.")
@options.as_json
def backup(store: str, out: Path, as_json: bool) -> None:
    """Copy the events, catalogue and deletions to one file. The server may keep running."""
    from ckv_store.backup import back_up
    from ckv_store.base import store_directory

    counts = back_up(store_directory(store), out)
    report(counts, f"Backed up {_sizes(counts)} to {out}", as_json)


@store_group.command()
@click.argument("file", type=PATH, metavar="BACKUP")
@options.store
@click.option("--replace", is_flag=True, help="Overwrite a store. What was deleted from it stays deleted.")
@options.as_json
def restore(file: Path, store: str, replace: bool, as_json: bool) -> None:
    """Make a store from a backup. Stop its server first."""
    from ckv_store import backup
    from ckv_store.base import store_directory

    counts = backup.restore(file, store_directory(store), replace=replace)
    since = [f"{n:,} {kind}" for kind in ("users", "events") if (n := counts[f"{kind}_deleted_since"])]
    deleted = f", without {' and '.join(since)} deleted since" if since else ""
    report(counts, f"Restored {_sizes(counts)}{deleted}", as_json)


def _sizes(counts: dict[str, int]) -> str:
    return f"{counts['events']:,} events of {counts['users']:,} users"
