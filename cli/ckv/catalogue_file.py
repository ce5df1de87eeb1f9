"""Reads a file of items into catalogue updates. All of it is checked before any is applied."""

from collections import Counter
from pathlib import Path

from ckv_models.errors import InputError
from ckv_offline.files.columns import as_text
from ckv_offline.files.lists import as_list, is_written
from ckv_offline.files.names import USUAL_NAMES, usual
from ckv_offline.files.options import ReadOptions
from ckv_offline.files.sql import identifier, scratch_database
from ckv_offline.files.tables import Table, explained, first_rows, open_source
from ckv_server.settings import ServerSettings
from ckv_store.events import MAX_ID_BYTES, ItemUpdate

_NAMES = {
    "item": (*USUAL_NAMES["item"], "id"),
    "tags": ("tags", "tag", "genres", "genre", "categories", "category"),
    "hidden": ("hidden", "ishidden"),
}
_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True)
_TRUTH |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False)


def read_catalogue(path: Path, named: dict[str, str | None], separator: str | None) -> list[ItemUpdate]:
    """An item on several rows gets the tags of them all.

    An empty `hidden` cell changes nothing, nor does a field that is null or left out in JSON.
    """
    if separator == "":
        raise InputError("--tag-separator is empty")
    with scratch_database() as connection, explained(path):
        header = None if (named["item"] or "").isdecimal() else True  # Names need one; positions may not.
        table = open_source(connection, path, ReadOptions(header=header))
        item, tags, hidden = (_column(table, role, named[role]) for role in _NAMES)
        if item is None or not (tags or hidden):
            flags = "--item-col" if item is None else "--tags-col or --hidden-col"
            raise InputError(f"{path} has the columns {', '.join(table.columns)}; name one with {flags}")
        table.require(item, *filter(None, [tags]))
        if table.is_list(item):
            raise InputError(f"the item column {item} holds lists; give each item its own row")
        cells = [as_text(table, item, exact=True), "NULL", as_text(table, hidden) if hidden else "NULL"]
        if tags:
            cells[1] = _tags(table, tags, first_rows(connection, table)[tags], separator)
        rows = connection.sql(f"SELECT {', '.join(cells)} FROM source").fetchall()
    updates: dict[str, ItemUpdate] = {}
    for item_id, tag_cell, hidden_cell in rows:
        if not (item_id := (item_id or "").strip()):
            if tag_cell or hidden_cell:
                raise InputError(f"{path} has a row with no item id")
            continue
        earlier = updates.get(item_id) or ItemUpdate(item_id)
        merged = dict.fromkeys(
            filter(None, (*(earlier.tags or ()), *((tag or "").strip() for tag in tag_cell or ())))
        )
        update = ItemUpdate(
            item_id, earlier.tags if tag_cell is None else tuple(merged), _hidden(hidden_cell, earlier)
        )
        updates[item_id] = _checked(update)
    if not updates:
        raise InputError(f"{path} lists no items")
    return list(updates.values())


def _tags(table: Table, name: str, cells: list[str], separator: str | None) -> str:
    """SQL for a row's tags, or NULL if it does not say. Lists of lists are flattened."""
    kind, column = str(table.types[name]), identifier(name)
    if table.is_list(name):
        tags = f"flatten({column})" if kind.endswith("[][]") else column
    else:
        written = is_written(cells)
        mark = separator or ("|" if written else _separator(name, cells))
        outer, inner = as_list(as_text(table, name), name, written, mark), as_list("tag", name, False, None)
        tags = f"flatten(list_transform({outer}, lambda tag: {inner}))"
    if "MAP(" in kind:
        raise InputError(f"the tags column {name} holds maps; write lists of tags")
    return f"if({column} IS NULL, {'NULL' if table.format == 'json' else '[]'}, {tags}::VARCHAR[])"


def _separator(name: str, cells: list[str]) -> str:
    """`|`, unless the cells seem to be parted by something else, which would make one tag of several."""
    plain = {cell for cell in cells if cell and cell[0] != "["}
    for mark in "" if any("|" in cell for cell in plain) else ",;":
        parted = sorted(cell for cell in plain if mark in cell)
        pieces = Counter(piece.strip() for cell in plain for piece in cell.split(mark))
        if parted and (2 * len(parted) >= len(plain) or max(pieces.values()) > 1):
            raise InputError(
                f"{name} has cells such as {parted[0][:60]!r}; pass --tag-separator {mark!r} if each is "
                "several tags, or --tag-separator '|' if it is one"
            )
    return " " if name.endswith(":token_seq") else "|"


def _column(table: Table, role: str, given: str | None) -> str | None:
    if given is None:
        return next(iter(usual(table.columns, _NAMES[role])), None)
    for position, column in enumerate(table.columns, 1):
        if given.lower() in (column.lower(), str(position)):
            return column
    raise InputError(f"--{role}-col: there is no column {given!r} among {', '.join(table.columns)}")


def _hidden(cell: str | None, earlier: ItemUpdate) -> bool | None:
    if not (word := (cell or "").strip().lower()):
        return earlier.hidden
    if word not in _TRUTH:
        raise InputError(f"item {earlier.item_id!r}: hidden is {cell!r}; it must be true or false")
    if earlier.hidden not in (None, _TRUTH[word]):
        raise InputError(f"item {earlier.item_id!r} is hidden on one row and not on another")
    return _TRUTH[word]


def _checked(update: ItemUpdate) -> ItemUpdate:
    item_id, tags = update.item_id, update.tags or ()
    if max(len(text.encode()) for text in (item_id, *tags)) > MAX_ID_BYTES:
        raise InputError(f"item {item_id[:40]!r} has an id or a tag of more than {MAX_ID_BYTES} bytes")
    if len(tags) > ServerSettings.max_tags:
        raise InputError(f"item {item_id!r} has more than {ServerSettings.max_tags} tags")
    return update
