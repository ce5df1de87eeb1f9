"""Lists in cells, native or written as text, and the view that gives each of their items a row."""

import html
import re
from dataclasses import replace

from ckv_models.errors import InputError
from ckv_offline.files.names import HISTORY, USUAL_NAMES, element, holding, usual
from ckv_offline.files.options import ReadOptions
from ckv_offline.files.sql import Connection, identifier, literal
from ckv_offline.files.tables import Sample, Table, make_source

SURE_LIST = r"""(?s)\[\s*(["'].*["']|\d+(,\s*\d+)+)?\s*\]"""
"""Text that is a list even among cells that are not. `[deleted]` and `(not set)` are ids."""
_BRACKETED = r"(?s)\[.*\]|\(.*\)|\{.*\}"
_RECORDS = r"""^(\[\s*)?\{\s*["'][^"']*["']\s*:|^\[\s*\(|\s\.\.\.,?\s|datetime\.date"""
_ESCAPE = r"""\\[^'"]"""  # DuckDB would read Python's \xa0 as xa0.
_PLURAL = re.compile(r"(?i)(item|product|id)s$|(seq|sequence|list|basket|history)(:|$)")
_BARE_WORD = r"(?i)(?!(the|of|and|for|with|in|to|on|de|la)$)\w[-\w./:]*|"
_TARGETS = (*USUAL_NAMES["item"], "targetitem", "targetitemid", "target")
OWN_ROWS = "write one row for each event"


def is_written(cells: list[str]) -> bool:
    """Whether they are lists as JSON, Python, NumPy, Spark or PostgreSQL prints them."""
    lists = [cell for cell in cells if re.fullmatch(_BRACKETED, cell)]
    telling = any(re.search(r"""[,'"]|^[\[{][\d.\s]*.$""", cell) for cell in lists)
    return telling and 2 * len(lists) >= sum(map(bool, cells))


def separator_in(name: str, cells: list[str], likely: bool = False) -> str | None:
    """What parts cells such as `N1 N2 N3`. Unlike titles, lists of ids vary in length or order."""
    filled, likely = [html.unescape(cell) for cell in cells if cell], likely or bool(_PLURAL.search(name))
    if not likely and all(re.fullmatch(r"\d\d?(,\d{3})+|\d{1,3}(,\d{3})?|\d+,0", cell) for cell in filled):
        return None  # A spreadsheet's numbers.
    for mark in "|;, ":
        split = [cell.split(mark) for cell in filled if mark != " " or not re.search(r" \d\d?:\d", cell)]
        lists = [parts for parts in split if len(parts) > 1]
        places = {(part.strip(), i) for parts in split for i, part in enumerate(parts[:50])}
        moved = len(places) > 1.2 * len(dict(places))
        ids = mark in "|;" or all(re.search(r"\d|^$", part) for parts in lists for part in parts)
        telling = (moved and (ids or mark != " " or _are_bare_words(lists, places))) or (
            ids and len(set(map(len, split))) > 1
        )
        if lists and (likely or (telling and 4 * len(lists) >= len(filled))):
            return mark
    return None


def _are_bare_words(lists: list[list[str]], places: set[tuple[str, int]]) -> bool:
    """Titles recur whole, have small words and punctuation, and keep most words in one place."""
    words = [word for parts in lists for word in parts]
    bare = sum(not re.fullmatch(_BARE_WORD, word) for word in words) <= 0.02 * len(words)
    long = [tuple(parts) for parts in lists if len(parts) > 2]
    return bare and len(set(long)) >= 0.8 * len(long) and len(places) > 1.35 * len(dict(places))


def as_list(column: str, name: str, bracketed: bool, mark: str | None) -> str:
    """SQL for text as a list. What is in brackets is a list in itself, and other text is split at `mark`."""
    text = f"nullif(trim({column}::VARCHAR), '')"
    inner = rf"regexp_replace({text}[2:-2], '(np\.\w+|Timestamp)\(([^,)]*)[^)]*\)', '\2', 'g')"
    commas = rf"""if(regexp_full_match({inner}, '[-+\d\s.e]*'),
        regexp_replace({inner}, '(\S)\s+', '\1,', 'g'), regexp_replace({inner}, '''\s+''', ''',''', 'g'))"""
    message = literal(f"{name} holds records, escapes or a list cut short, as text; save it as JSON: ")
    refusal = f"error({message} || {text}[:60])"
    whole = f"regexp_full_match({text}, {literal(_BRACKETED if bracketed else SURE_LIST)})"
    return f"""CASE WHEN nullif({text}, 'set()') IS NULL THEN []
        WHEN NOT {whole} AND NOT regexp_matches({text}, '^[[] *(["''{{]|[0-9]+,)')
            THEN {f"string_split({text}, {literal(mark)})" if mark else f"[{text}]"}
        WHEN NOT {whole} OR regexp_matches({text}, {literal(_RECORDS)}) THEN {refusal}
        WHEN json_valid({text}) AND {text} <> '{{}}' THEN from_json({text}, '["VARCHAR"]')
        WHEN regexp_matches(replace({text}, '\\\\', ''), {literal(_ESCAPE)}) THEN {refusal}
        ELSE ('[' || rtrim({commas}, ', ') || ']')::VARCHAR[] END"""


def open_lists(
    connection: Connection, table: Table, sample: Sample, user: str, item: str, options: ReadOptions
) -> Table:
    """If the items are in lists, `source` gets a row for each, with the values of any lists beside them."""
    times = [n for n in table.columns if n == options.time_col or holding([n], USUAL_NAMES["time"])]
    given, mark = {"space": " "}.get(options.list_separator or "", options.list_separator), None
    if not table.is_list(item) and (given == "none" or not is_written(sample[item])):
        timed = any(re.match(r"\d{9}\d*[|;, ]+\d{9}", cell) for name in times for cell in sample[name])
        if given == "none" or not (mark := given or separator_in(item, sample[item], timed)):
            return table
    lists = _beside(connection, table, sample, item, mark, times)
    singles = [name for name in table.columns if name not in lists]
    scan = ", ".join(f"{sql} AS {identifier(name)}" for name, sql in lists.items())
    scan = f"SELECT * REPLACE ({scan}) FROM ({table.query})"
    if HISTORY.search(item) and (targets := usual(singles, _TARGETS)):
        scan = _continued(scan, user, item, targets[0], list(lists), singles)
    elif user not in lists:
        _refuse_overlaps(connection, scan, user, item, list(lists))
    numbered = _PLURAL.search(item) and mark == separator_in("", [*sample[item], "n1"])  # However long.
    if mark and not (given or numbered or item.endswith(":token_seq") or lists.keys() & times):
        example, shown = next(c for c in sample[item] if mark in c)[:60], repr(mark).replace("' '", "space")
        raise InputError(
            f"{item} has cells such as {example!r}; pass --list-separator {shown} if each is a list of items,"
            " or --list-separator none if it is one id"
        )
    size, unnested, checked = f"coalesce(len({identifier(item)}), 0)", [], []
    for name in lists:
        column, fits = identifier(name), identifier(f"{name} fits")
        unnested += [f"unnest(list_resize(coalesce({column}, []), greatest({size}, 1))) AS {column}"]
        unnested += [f"coalesce(len({column}), 0) IN (0, {size}) AS {fits}"]
        message = literal(f"a row's lists in {item} and {name} differ in length; correct it")
        checked += [f"if({fits}, {column}, error({message})) AS {column}"]
    rows = f"SELECT {', '.join([*map(identifier, singles), *unnested])} FROM ({scan})"
    query = f"SELECT {', '.join([*checked, *map(identifier, singles)])} FROM ({rows})"
    return make_source(connection, replace(table, query=query, opened=tuple(lists)))


def _beside(
    connection: Connection, table: Table, sample: Sample, item: str, mark: str | None, times: list[str]
) -> dict[str, str]:
    """The lists of items and of times, and any others that are as long in the first rows."""
    lists = {}
    for name in dict.fromkeys((item, *table.columns)):
        cells, sql = sample[name], identifier(name)
        if not table.is_list(name):
            listed = is_written(cells) or (mark and separator_in(name, cells, likely=True) == mark)
            if name != item and (not listed or any(re.search(_RECORDS, cell) for cell in cells)):
                continue
            sql = as_list(sql, name, is_written(cells), mark)
        lists[name] = sql
        differ = f"FROM (FROM source LIMIT 2000) WHERE len({sql}) NOT IN (0, len({lists[item]})) LIMIT 1"
        if name not in times and connection.sql(differ).fetchall():
            del lists[name]
    return lists


def _continued(scan: str, user: str, item: str, target: str, lists: list[str], singles: list[str]) -> str:
    """Rows of a history and the item after it. A user's shortest history counts, and then each such item."""
    history, place = identifier(item), '"place in file"'
    window = f"OVER (PARTITION BY {identifier(user)} ORDER BY len({history}) NULLS FIRST, {place})"
    before = f"lag({identifier(target)}::VARCHAR) {window}"
    message = literal(f"a user's rows in {item} do not continue one another; {OWN_ROWS}")
    first = f"CASE WHEN {before} IS NULL THEN true WHEN {before} = {history}[-1]::VARCHAR THEN false END"
    joined = []
    for name in lists:
        last = [target] if name == item else [n for n in singles if element(n) & element(name)]
        joined.append(
            f"""list_concat(if(coalesce({first}, error({message})), {identifier(name)}::VARCHAR[], []),
            [{identifier(last[0]) if last else "NULL"}::VARCHAR]) AS {identifier(name)}"""
        )
    return f"""SELECT * REPLACE ({", ".join(joined)})
        FROM (SELECT *, row_number() OVER () AS {place} FROM ({scan})) ORDER BY row_number() {window}"""


def _refuse_overlaps(connection: Connection, scan: str, user: str, item: str, lists: list[str]) -> None:
    """Snapshots of a history would count its events again and again. A basket may simply be bought again."""
    zipped = f"list_transform(list_zip({', '.join(map(identifier, lists))}), lambda event: hash(event))"
    longer = ">=" if HISTORY.search(item) or item.startswith("column ") else ">"
    [(overlapping, later)] = connection.sql(
        f"""SELECT count(*) FILTER (len(old) > 1 AND ((len(new) {longer} len(old) AND new[:len(old)] = old)
            OR (len(old) > 3 AND new[:-2] = old[2:]))), count(*) FILTER (len(old) > 1)
        FROM (SELECT new, lag(new) OVER (PARTITION BY who ORDER BY place) AS old
            FROM (SELECT {identifier(user)} AS who, {zipped} AS new,
                row_number() OVER () AS place FROM ({scan}) LIMIT 50000))"""
    ).fetchall()
    if 2 * overlapping > later:
        raise InputError(f"a user's lists in {item} repeat the same history from row to row; {OWN_ROWS}")
