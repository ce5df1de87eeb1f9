"""Items' categories, from a column of the event file or from a file of items."""

from ckv_models.errors import InputError
from ckv_offline.files.columns import as_text, find_column
from ckv_offline.files.frames import Source
from ckv_offline.files.lists import as_list
from ckv_offline.files.names import MISSING, USUAL_NAMES, usual
from ckv_offline.files.options import ReadOptions
from ckv_offline.files.sql import Connection, identifier, literal, scratch_database, trimmed
from ckv_offline.files.tables import Table, explained, open_source

_NAMES = ("category", "categoryid", "cateid", "categories", "genre", "genres", "tag", "tags")


def categories_in(connection: Connection, table: Table, item: str, named: str | None) -> dict[str, str]:
    """From the view `source`. An item has one: the first of a list, and the commonest if its rows differ."""
    if named and named.lower() == "none":
        return {}
    found = [find_column(table.columns, named, "category")] if named else usual(table.columns, _NAMES)
    if not found:
        return {}
    text = as_list(as_text(table, found[0]), found[0], False, None)
    first = f"{identifier(found[0])}[1]::VARCHAR"
    first = first if table.is_list(found[0]) else f"regexp_extract(({text})[1], '^[^|,]*')"
    rows = connection.sql(
        f"""SELECT item, first(category ORDER BY n DESC, category) FROM (
            SELECT {as_text(table, item)} AS item, {trimmed(first)} AS category, count(*) AS n
            FROM source GROUP BY 1, 2)
        WHERE item <> '' AND lower(category) NOT IN ({", ".join(map(literal, MISSING))}) GROUP BY 1"""
    )
    return dict(rows.fetchall())


def read_categories(path: Source, named: str | None) -> dict[str, str]:
    """The item's column has a usual name, or is the first. Only a category's position needs no header."""
    with scratch_database() as connection, explained(path):
        table = open_source(connection, path, ReadOptions(header=None if (named or "").isdecimal() else True))
        item = next(iter(usual(table.columns, (*USUAL_NAMES["item"], "id"))), table.columns[0])
        categories = categories_in(connection, table, item, named)
    if not categories:
        raise InputError(
            f"{path} gives no item a category; pass --category-col, one of {', '.join(table.columns[:30])}"
        )
    return categories
