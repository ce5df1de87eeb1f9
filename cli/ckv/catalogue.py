"""Commands that tag and hide items."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import click

from ckv import options
from ckv.options import PATH, connected, report, table
from collectivekv import ItemUpdate
from collectivekv._channel import Endpoint

_ITEMS_PER_CALL = 200  # The most tags, at the longest, still fit in one message.

_items = click.argument("item_ids", metavar="ITEM...", nargs=-1, required=True)


@click.group()
def catalogue() -> None:
    """Tag and hide items. Once a server has any token, changes need the admin's."""


@catalogue.command()
@click.argument("file", type=PATH)
@click.option("--store", help="Write to this store, and not through a server.")
@click.option("--item-col", help="The item column.  [default: found by its usual names]")
@click.option("--tags-col", help="The tags column.  [default: tags, genres or categories]")
@click.option("--hidden-col", help="The column of true or false.  [default: hidden]")
@click.option("--tag-separator", help="What parts the tags in one cell.  [default: |]")
@options.endpoint
@options.as_json
def load(
    file: Path,
    store: str | None,
    item_col: str | None,
    tags_col: str | None,
    hidden_col: str | None,
    tag_separator: str | None,
    endpoint: Endpoint,
    as_json: bool,
) -> None:
    """Set items' tags, or whether they are hidden, from a CSV, Parquet or JSON Lines file.

    Items that the file does not list keep what they had. Loading a file twice does no harm.
    """
    from ckv.catalogue_file import read_catalogue
    from ckv_store.base import open_store

    updates = read_catalogue(file, {"item": item_col, "tags": tags_col, "hidden": hidden_col}, tag_separator)
    groups = [updates[first : first + _ITEMS_PER_CALL] for first in range(0, len(updates), _ITEMS_PER_CALL)]
    if store:
        with closing(open_store(store)) as opened:
            for group in groups:
                opened.update_items(group)
    else:
        with connected(endpoint) as client:
            for group in groups:
                client.update_items(ItemUpdate(i, tags=tags, hidden=hidden) for i, tags, hidden in group)
    counts = {
        "items": len(updates),
        "tags": len({tag for update in updates for tag in update.tags or ()}),
        "hidden": sum(bool(update.hidden) for update in updates),
    }
    report(
        counts, "Loaded {items:,} items: {tags:,} distinct tags, {hidden:,} hidden".format(**counts), as_json
    )


@catalogue.command()
@_items
@options.endpoint
@options.as_json
def hide(item_ids: tuple[str, ...], endpoint: Endpoint, as_json: bool) -> None:
    """Keep items out of every reply, from the next request on."""
    _show(item_ids, endpoint, as_json, hidden=True)


@catalogue.command()
@_items
@options.endpoint
@options.as_json
def unhide(item_ids: tuple[str, ...], endpoint: Endpoint, as_json: bool) -> None:
    """Let hidden items be recommended again."""
    _show(item_ids, endpoint, as_json, hidden=False)


@catalogue.command()
@_items
@options.endpoint
@options.as_json
def get(item_ids: tuple[str, ...], endpoint: Endpoint, as_json: bool) -> None:
    """Show items' tags, whether they are hidden, and whether the model knows them."""
    _show(item_ids, endpoint, as_json)


def _show(item_ids: tuple[str, ...], endpoint: Endpoint, as_json: bool, hidden: bool | None = None) -> None:
    with connected(endpoint) as client:
        if hidden is not None:
            client.update_items(ItemUpdate(item_id, hidden=hidden) for item_id in item_ids)
        items = client.get_items(item_ids)
    words = {True: "yes", False: "no"}
    rows = [[item.item_id, words[item.hidden], words[item.known], "|".join(item.tags)] for item in items]
    report({"items": list(map(asdict, items))}, table([["item", "hidden", "known", "tags"], *rows]), as_json)
