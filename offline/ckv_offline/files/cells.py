"""The table `copied`: the one pass over a file, with only the columns that it has.

Memory decides how fast a large log is read, so the views `cells` and `rows` supply the other columns, and
what is worked out later is added in place.
"""

from ckv_models.rules import LABELLED_TYPE
from ckv_offline.files.columns import Columns, as_text
from ckv_offline.files.names import MISSING
from ckv_offline.files.sql import Connection, identifier, literal

_IF_ABSENT = {
    **dict.fromkeys(("type", "event_id"), "''"),
    **dict.fromkeys(("time", "zone", "label", "label_name"), "NULL::VARCHAR"),
    **dict.fromkeys(("tie", "value"), "NULL::DOUBLE"),
    "steps": "NULL::BOOLEAN",
    "moment": "NULL::BIGINT",
    "carried": "false",
}
_MISSING = ", ".join(map(literal, MISSING))
_WORDS = {"true": "1", "yes": "1", "y": "1", "t": "1", "false": "0", "no": "0", "n": "0", "f": "0"}


def copy_cells(connection: Connection, columns: Columns) -> None:
    """`row` is a row's place in the file.

    `rowid` would not do: when threads fill a table, its blocks now and then land out of order.
    """
    roles, exact = columns.roles, ("user", "item", "event_id")
    text = {role: as_text(columns.table, name, role in exact) for role, name in roles.items()}
    if date := text.pop("date", None):
        text["time"] = f"if(lower({date}) IN ({_MISSING}), NULL, {date} || ' ' || {text['time']})"
    if columns.steps:
        text["steps"] = f"[{', '.join(f'TRY_CAST({identifier(name)} AS DOUBLE)' for name in columns.steps)}]"
    cleaned = {
        "user": """coalesce("user", '') AS user_id""",
        "item": "coalesce(item, '') AS item_id",
        "type": "coalesce(type, '') AS type",
        "event_id": "coalesce(event_id, '') AS event_id",
        "time": f"if(strlen(time) <= 4 AND lower(time) IN ({_MISSING}), NULL, time) AS time",
        "order": """TRY_CAST(replace("order", ',', '.') AS DOUBLE) AS tie""",
    }
    connection.execute(
        f"""CREATE TABLE copied AS SELECT row, {", ".join(cleaned.get(role, role) for role in text)}
        FROM (SELECT row_number() OVER () - 1, {", ".join(text.values())} FROM source)
        AS given (row, {", ".join(map(identifier, text))})"""
    )
    _complete(connection)
    if "label" in roles or connection.sql("FROM cells WHERE contains(type, '=') LIMIT 1").fetchall():
        _read_labels(connection, columns)


def _read_labels(connection: Connection, columns: Columns) -> None:
    """From their own column, or else from types such as `watch;rating=4`."""
    groups = [f"regexp_extract(type, {literal(LABELLED_TYPE)}, {group})" for group in (1, 2, 3)]
    own = "label" in columns.roles
    name = literal(columns.label or "") if own else f"if(labelled, {groups[1]}, NULL)"
    label = f"if(lower(label) IN ({_MISSING}), '', label)" if own else f"if(labelled, {groups[2]}, NULL)"
    words = " ".join(f"WHEN '{word}' THEN '{number}'" for word, number in _WORDS.items())
    kept = ", ".join(name for name in held(connection) if name not in ("type", "label"))
    connection.execute(
        f"""CREATE OR REPLACE TABLE copied AS
        SELECT *, TRY_CAST(CASE lower(label) {words} ELSE replace(label, ',', '.') END AS DOUBLE) AS value
        FROM (SELECT {kept}, if(labelled, {groups[0]}, type) AS type, labelled AND NOT {own} AS carried,
                {name} AS label_name, {label} AS label
            FROM (SELECT *,
                if(contains(type, '='), regexp_matches(type, {literal(LABELLED_TYPE)}), false) AS labelled
                FROM cells))"""
    )
    _complete(connection)


def add_column(connection: Connection, name: str, kind: str, sql: str, slow: bool = False) -> None:
    """`sql` may use the columns that are `held`. If it is `slow`, a copy by several threads is quicker."""
    if slow:
        connection.execute(
            f"CREATE OR REPLACE TABLE copied AS SELECT *, ({sql})::{kind} AS {name} FROM copied"
        )
    else:
        connection.execute(f"ALTER TABLE copied ADD {name} {kind}")
        connection.execute(f"ALTER TABLE copied ALTER {name} TYPE {kind} USING ({sql})")
    _complete(connection)


def drop_columns(connection: Connection, *names: str) -> None:
    for name in names:
        connection.execute(f"ALTER TABLE copied DROP IF EXISTS {name}")
    _complete(connection)


def held(connection: Connection) -> list[str]:
    return connection.sql("FROM copied").columns


def _complete(connection: Connection) -> None:
    present = held(connection)
    absent = "".join(f", {sql} AS {name}" for name, sql in _IF_ABSENT.items() if name not in present)
    connection.execute(f"CREATE OR REPLACE VIEW cells AS SELECT *{absent} FROM copied")
