"""Commands that describe, tag and hide items."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import click

from ckv import options
from ckv.options import PATH, connected, report, table
from ckv_store import events
from ckv_store.items import unpack_vector
from collectivekv import ItemUpdate
from collectivekv._channel import Endpoint

_ITEMS_PER_CALL, _BYTES_PER_CALL = 200, 2 << 20

_items = click.argument("item_ids", metavar="ITEM...", nargs=-1, required=True)


@click.group()
def catalogue() -> None:
    """Describe, tag and hide items. Once a server has any token, changes need the admin's."""


@catalogue.command()
@click.argument("file", type=PATH)
@click.option("--store", help="Write to this store, with no server.")
@click.option("--item-col", help="The item column.  [default: found]")
@click.option("--tags-col", help="The tags column.  [default: tags, genres or categories]")
@click.option(
    "--tag-cols",
    multiple=True,
    metavar="A,B",
    help="Columns to make into tags, such as brand:acme from brand.",
)
@click.option("--hidden-col", help="The column of true or false.  [default: hidden]")
@click.option("--title-col", help="The titles' column, or none.  [default: title]")
@click.option("--vector-col", help="The column of your own embeddings, or none.  [default: vector]")
@click.option("--tag-separator", help="What parts the tags in one cell.  [default: |]")
@options.endpoint
@options.as_json
def load(
    file: Path,
    store: str | None,
    tag_cols: tuple[str, ...],
    tag_separator: str | None,
    endpoint: Endpoint,
    as_json: bool,
    **columns: str | None,
) -> None:
    """Set items' tags, titles or vectors, or whether they are hidden, from a CSV, Parquet or JSON Lines file.

    Items that the file does not list keep what they had. Loading a file twice does no harm.
    """
    from ckv_models.progress import progress
    from ckv_offline.files.catalogue import read_catalogue
    from ckv_store.base import open_store

    named = {key.removesuffix("_col"): column for key, column in columns.items()}
    updates = read_catalogue(
        file, named, tag_separator, [name for names in tag_cols for name in names.split(",")]
    )
    groups = progress("loading", list(_groups(updates)))
    if store:
        with closing(open_store(store)) as opened:
            for group in groups:
                opened.update_items(group)
    else:
        with connected(endpoint) as client:
            for group in groups:
                client.update_items(map(_for_client, group))
    counts = {
        "items": len(updates),
        "tags": len({tag for update in updates for tag in update.tags or ()}),
        "hidden": sum(bool(update.hidden) for update in updates),
    }
    text = "Loaded {items:,} items: {tags:,} distinct tags, {hidden:,} hidden".format(**counts)
    for field in ("title", "vector"):
        if count := sum(bool(getattr(update, field)) for update in updates):
            counts[f"{field}s"], text = count, f"{text}, {count:,} {field}s"
    report(counts, text, as_json)


def _groups(updates: list[events.ItemUpdate]) -> Iterator[list[events.ItemUpdate]]:
    """Each fits in one message."""
    group, size = [], 0
    for update in updates:
        group.append(update)
        size += len("".join([update.title or "", *(update.tags or ())]).encode()) + len(update.vector or b"")
        if len(group) == _ITEMS_PER_CALL or size >= _BYTES_PER_CALL or update is updates[-1]:
            yield group
            group, size = [], 0


def _for_client(update: events.ItemUpdate) -> ItemUpdate:
    item_id, tags, hidden, title, packed = update
    vector = None if packed is None else unpack_vector(packed)
    return ItemUpdate(item_id, tags=tags, hidden=hidden, title=title, vector=vector)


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
    """Show items' tags and titles, whether they are hidden, and whether the model knows them."""
    _show(item_ids, endpoint, as_json)


def _show(item_ids: tuple[str, ...], endpoint: Endpoint, as_json: bool, hidden: bool | None = None) -> None:
    with connected(endpoint) as client:
        if hidden is not None:
            client.update_items(ItemUpdate(item_id, hidden=hidden) for item_id in item_ids)
        items = client.get_items(item_ids)
    words = {True: "yes", False: "no"}
    rows = [["item", "hidden", "known", "tags", "title", "vector"]]
    for item in items:
        described = "|".join(item.tags), item.title[:60], f"{len(item.vector)} numbers" * bool(item.vector)
        rows.append([item.item_id, words[item.hidden], words[item.known], *described])
    if not any(item.title or item.vector for item in items):
        rows = [row[:4] for row in rows]
    found = [{k: v for k, v in asdict(item).items() if v or k not in ("title", "vector")} for item in items]
    report({"items": found}, table(rows), as_json)
