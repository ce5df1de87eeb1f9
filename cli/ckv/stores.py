"""Commands that copy a store's events out and back."""

from contextlib import closing
from pathlib import Path

import click

from ckv import options
from ckv.options import PATH, report
from ckv_store.base import is_valkey, open_store, store_directory
from ckv_store.events import StoreError


@click.group("store")
def store_group() -> None:
    """Export, back up, restore and move a store."""


@store_group.command()
@options.store
@click.option("--out", type=PATH, required=True, help="A .parquet, .csv or .csv.gz file.")
@click.option("--items-out", type=PATH, help="Write the catalogue too.")
@options.as_json
def export(store: str, out: Path, items_out: Path | None, as_json: bool) -> None:
    """Write the events to a file for `ckv train` or `ckv ingest`. The server may keep running."""
    from ckv_store.export import export_events, export_items

    if items_out and items_out.resolve() == out.resolve():
        raise StoreError("--out and --items-out name the same file")
    with closing(open_store(store, create=False)) as opened:
        items = {"items": export_items(opened, items_out)} if items_out else {}
        counts = export_events(opened, out) | items
    also = f", and {counts['items']:,} items to {items_out}" if items else ""
    report(counts, f"Wrote {_sizes(counts)} to {out}{also}", as_json)


@store_group.command()
@options.store
@click.option("--out", type=PATH, required=True, help="A new file.")
@options.as_json
def backup(store: str, out: Path, as_json: bool) -> None:
    """Copy the events, catalogue and deletions to one file. The server may keep running."""
    from ckv_store.backup import back_up

    advice = "back a Valkey up with its own snapshots, or use `ckv store export`"
    counts = back_up(_directory(store, advice), out)
    report(counts, f"Backed up {_sizes(counts)} to {out}", as_json)


@store_group.command()
@click.argument("file", type=PATH, metavar="BACKUP")
@options.store
@click.option("--replace", is_flag=True, help="Overwrite a store. What was deleted from it stays deleted.")
@options.as_json
def restore(file: Path, store: str, replace: bool, as_json: bool) -> None:
    """Make a store from a backup. Stop its server first."""
    from ckv_store import backup

    advice = "restore into one, and then use `ckv store migrate`"
    counts = backup.restore(file, _directory(store, advice), replace=replace)
    since = [f"{n:,} {kind}" for kind in ("users", "events") if (n := counts[f"{kind}_deleted_since"])]
    deleted = f", without {' and '.join(since)} deleted since" if since else ""
    report(counts, f"Restored {_sizes(counts)}{deleted}", as_json)
    if unknown := counts.get("deletions_unknown_since"):
        click.echo(
            "Warning: the replaced store was too damaged to show all its deletions. Repeat every deletion "
            f"of a user or an event made since {unknown}, and check which model is served.",
            err=True,
        )


@store_group.command()
@options.store
@click.option(
    "--to", "url", required=True, help="The valkey:// URL. CKV_STORE_PASSWORD may hold its password."
)
@options.as_json
def migrate(store: str, url: str, as_json: bool) -> None:
    """Copy a store's directory into Valkey, whole. Stop its server first.

    If it is interrupted, run it again: it skips the users who are already there.
    """
    from ckv_models.progress import progress
    from ckv_store import migrate

    directory = _directory(store, "name the Valkey with --to")
    if not is_valkey(url):
        raise StoreError("--to must be a valkey:// or valkeys:// URL")
    with progress("migrate", total=1) as shown:
        counts = migrate.migrate(directory, url, shown.update)
    advice = f"Later deletions will not reach {directory}, so remove it once you no longer need it."
    report(counts, f"Moved {_sizes(counts)}. {advice}", as_json)


def _directory(store: str, advice: str) -> Path:
    if is_valkey(store):
        raise StoreError(f"this command needs --store to be a directory; {advice}")
    return store_directory(store)


def _sizes(counts: dict[str, int]) -> str:
    return f"{counts['events']:,} events of {counts['users']:,} users"
