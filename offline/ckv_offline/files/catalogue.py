"""Reads a file of items into catalogue updates. All of it is checked before any is applied."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ckv_models.errors import InputError
from ckv_offline.files.columns import as_text, find_column
from ckv_offline.files.frames import Source
from ckv_offline.files.lists import as_list, is_written
from ckv_offline.files.names import MISSING, REFORMATTED, USUAL_NAMES, plain, usual
from ckv_offline.files.options import ReadOptions
from ckv_offline.files.sql import Connection, identifier, literal, scratch_database
from ckv_offline.files.tables import Table, explained, first_rows, open_source
from ckv_store.events import MAX_ID_BYTES, ItemUpdate
from ckv_store.items import MAX_TAGS, MAX_TITLE_BYTES, pack_vector

log = logging.getLogger(__name__)

_NAMES = {
    "item": (*USUAL_NAMES["item"], "id"),
    "tags": ("tags", "tag", "genres", "genre", "categories", "category"),
    "hidden": ("hidden", "ishidden"),
    "title": ("title", "itemtitle", "producttitle", "movietitle"),
    "vector": ("vector",),
}
_ROWS_AT_ONCE = 1024
_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True)
_TRUTH |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False)


def read_catalogue(
    path: Source,
    named: Mapping[str, str | None] | None = None,
    separator: str | None = None,
    tag_cols: Sequence[str] = (),
) -> list[ItemUpdate]:
    """`named` gives the column of any of item, tags, hidden, title and vector. All vectors have one length.

    Each of `tag_cols` adds tags such as `brand:acme`, with the name as it is given here.

    An item on several rows gets the tags of them all, and the last title and vector. An empty cell changes
    nothing unless it is of tags, nor does a field that is null or left out in JSON.
    """
    if separator == "":
        raise InputError("--tag-separator is empty")
    named = named or {}
    updates: dict[str, ItemUpdate] = {}
    with scratch_database() as connection, explained(path):
        header = None if (named.get("item") or "").isdecimal() else True  # Positions may need none.
        table = open_source(connection, path, ReadOptions(header=header))
        rows = connection.execute(_query(connection, path, table, named, separator, tag_cols))
        while batch := rows.fetchmany(_ROWS_AT_ONCE):
            for item_id, *cells in batch:
                if item_id := (item_id or "").strip():
                    updates[item_id] = _merged(updates.get(item_id) or ItemUpdate(item_id), *cells)
                elif any(cells):
                    raise InputError(f"{path} has a row with no item id")
    if not updates:
        raise InputError(f"{path} lists no items")
    for item_id in [item_id for item_id in updates if re.fullmatch(REFORMATTED, item_id)][:1]:
        log.warning(f"warning: item ids such as {item_id!r} look reformatted; they must be as in the events")
    _check_lengths(list(updates.values()))
    return _with_short_titles(list(updates.values()))


def _query(
    connection: Connection,
    path: Source,
    table: Table,
    named: Mapping[str, str | None],
    separator: str | None,
    tag_cols: Sequence[str],
) -> str:
    item, tags, hidden, title, vector = (_column(table, role, named.get(role)) for role in _NAMES)
    prefixed = _tag_columns(table, tag_cols)
    if tags in prefixed.values() and not named.get("tags"):
        tags = None
    if item is None or not (tags or prefixed or hidden or title or vector):
        others = "--tags-col, --tag-cols, --hidden-col, --title-col or --vector-col"
        flags = "--item-col" if item is None else others
        raise InputError(f"{path} has the columns {', '.join(table.columns)}; name one with {flags}")
    table.require(item, *filter(None, [tags]), *prefixed.values())
    if table.is_list(item):
        raise InputError(f"the item column {item} holds lists; give each item its own row")
    unused = [name for name in table.columns if re.search("embedding|vector|emb$", plain(name))]
    if unused and not (vector or named.get("vector")):
        log.warning(f"note: {unused[0]} is not used; if it holds the items' vectors, pass --vector-col")
    sample = first_rows(connection, table) if tags or prefixed else {}
    lists = [_tags(table, tags, sample[tags], separator)] if tags else []
    for prefix, column in prefixed.items():
        values = (
            f"list_filter({_tags(table, column, sample[column], separator or '|')}, lambda v: trim(v) <> '')"
        )
        lists.append(f"list_transform({values}, lambda v: {literal(prefix)} || ':' || trim(v))")
    joined = f"if(coalesce({', '.join(lists)}) IS NULL, NULL, list_concat({', '.join(lists)}, []))"
    cells = [
        as_text(table, item, exact=True),
        joined if lists else None,
        hidden and as_text(table, hidden),
        title
        and (f"array_to_string({identifier(title)}, ' ')" if table.is_list(title) else as_text(table, title)),
        vector and (identifier(vector) if table.is_list(vector) else f"{identifier(vector)}::VARCHAR"),
    ]
    return f"SELECT {', '.join(cell or 'NULL' for cell in cells)} FROM source"


def _tag_columns(table: Table, names: Sequence[str]) -> dict[str, str]:
    """By the prefix of their tags. A position stands for the column's own name."""
    found = {}
    for name in map(str.strip, names):
        try:
            column = find_column(table.columns, name, "tag")
        except InputError:
            raise InputError(
                f"--tag-cols: there is no column {name!r} among {', '.join(table.columns)}"
            ) from None
        found[column if name.isdecimal() else name] = column
    return found


def _merged(
    earlier: ItemUpdate, tags: list[str | None] | None, hidden: str | None, title: str | None, vector: Any
) -> ItemUpdate:
    every_tag = filter(None, (*(earlier.tags or ()), *((tag or "").strip() for tag in tags or ())))
    update = ItemUpdate(
        earlier.item_id,
        earlier.tags if tags is None else tuple(dict.fromkeys(every_tag)),
        _hidden(hidden, earlier),
        earlier.title if title is None else title.strip(),
        earlier.vector if vector is None else _vector(vector, earlier),
    )
    return _checked(update)


def _vector(cell: Any, earlier: ItemUpdate) -> bytes | None:
    """From a list, or from text as JSON, NumPy, PostgreSQL or RecBole writes one."""
    name, parts = f"the vector of item {earlier.item_id[:80]!r}", cell
    if isinstance(cell, str):
        if cell.strip().lower() in MISSING:
            return earlier.vector
        text = re.sub(r"np\.float\d+\(([^()]*)\)", r"\1", cell.strip())
        text = (text[1:-1] if text[:1] + text[-1:] in ("[]", "()", "{}") else text).strip()
        parts = text.split(next((mark for mark in "|;," if mark in text), None))
    try:
        values = list(map(float, parts))
    except (TypeError, ValueError):
        raise InputError(
            f"{name} is not a whole list of numbers: {str(cell)[:60]!r}; mend it, or pass --vector-col none"
        ) from None
    try:
        return pack_vector(values)
    except ValueError as error:
        raise InputError(f"{name} {error}") from None


def _check_lengths(updates: list[ItemUpdate]) -> None:
    lengths = {update.item_id: len(update.vector) // 4 for update in updates if update.vector}
    for commonest, _ in Counter(lengths.values()).most_common(1):
        for item_id, length in lengths.items():
            if length != commonest:
                raise InputError(
                    f"the vector of item {item_id!r} has {length} numbers, and others {commonest}"
                )


def _with_short_titles(updates: list[ItemUpdate]) -> list[ItemUpdate]:
    """A long title is cut and not refused, since it would keep the file's tags out too."""
    long = [
        place for place, update in enumerate(updates) if len((update.title or "").encode()) > MAX_TITLE_BYTES
    ]
    for place in long:
        start = (updates[place].title or "").encode()[:MAX_TITLE_BYTES]
        updates[place] = updates[place]._replace(title=start.decode(errors="ignore"))
    if long:
        first = updates[long[0]].item_id
        log.warning(
            f"warning: {len(long):,} titles are cut to {MAX_TITLE_BYTES:,} bytes, first that of {first!r}"
        )
    return updates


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
    if given.lower() == "none" and not usual(table.columns, ("none",)):
        return None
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
    if len(tags) > MAX_TAGS:
        raise InputError(f"item {item_id!r} has more than {MAX_TAGS} tags")
    return update
