"""What a click model reads beyond events: context columns, and the labels in a store's export."""

import logging
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ckv_models.errors import InputError
from ckv_models.rules import LABELLED_TYPE, Rules
from ckv_offline.files.columns import EXPORTED, Columns, as_text, find_column
from ckv_offline.files.names import label_name, plain, usual
from ckv_offline.files.options import ReadOptions
from ckv_offline.files.sql import Connection, literal
from ckv_offline.files.tables import Table
from ckv_store.events import MAX_ID_BYTES

log = logging.getLogger(__name__)

_MOST_COLUMNS = 16


def with_carried_label(connection: Connection, table: Table, options: ReadOptions) -> ReadOptions:
    """An export has its labels in its types, so there `--label-col` names one of those."""
    rules, given = options.rules or Rules(), options.label_col
    if table.columns != EXPORTED or not (given or (options.needs_label and not rules.label)):
        return options
    if given and (given.lower() == "none" or given.isdecimal() or usual(EXPORTED, (plain(given),))):
        return options
    found = connection.sql(
        f"""SELECT regexp_extract(event_type::VARCHAR, {literal(LABELLED_TYPE)}, 2) AS name, count(*)
        FROM source GROUP BY 1 HAVING name <> '' ORDER BY 2 DESC, 1"""
    ).fetchall()
    listed = ", ".join(f"{name} ({count:,} events)" for name, count in found[:10]) or "none"
    if given and label_name(given) in dict(found):
        return replace(options, label_col=None, rules=replace(rules, label=label_name(given)))
    if given:
        raise InputError(
            f"--label-col: no column or event type has {given!r}; the types' labels are: {listed}"
        )
    if len(found) > 1:
        raise InputError(f"the events' types carry several labels: {listed}; choose one with --label-col")
    return options


def context_in(
    connection: Connection, table: Table, columns: Columns, options: ReadOptions
) -> dict[str, tuple[list[str], NDArray[np.int32]]]:
    """Each column's values, and their number for each row of the view `source`.

    A column that a bundle knows keeps the bundle's name for it.
    """
    names = {}
    for name in options.known_context:
        if found := [c for c in table.columns if c == name] or usual(table.columns, (plain(name),)):
            names[found[0]] = name
        else:
            log.warning(f"warning: the log has no column {name}, so its impressions lack that context")
    for given in options.context_cols or ():
        names.setdefault(column := find_column(table.columns, given, "context"), column)
    if len(names) > _MOST_COLUMNS:
        raise InputError(f"--context-cols: there may be up to {_MOST_COLUMNS}, not {len(names)}")
    if (label := columns.roles.get("label", columns.roles.get("type"))) in names:
        raise InputError(f"--context-cols: {label} holds the label, which no request can know")
    return {name: _labels(connection, table, column) for column, name in names.items()}


def _labels(connection: Connection, table: Table, column: str) -> tuple[list[str], NDArray[np.int32]]:
    if table.types[column].id in ("list", "array", "map", "struct"):
        raise InputError(f"--context-cols: {column} holds lists or records, and a context is one label")
    connection.execute(
        f"""CREATE OR REPLACE TABLE labels AS
        SELECT row_number() OVER () AS row, coalesce({as_text(table, column)}, '') AS value FROM source"""
    )
    values = connection.sql("SELECT DISTINCT value FROM labels ORDER BY 1").fetchnumpy()["value"].tolist()
    if any(len(value.encode()) > MAX_ID_BYTES for value in values):
        raise InputError(f"--context-cols: {column} has a value of more than {MAX_ID_BYTES} bytes")
    numbers = connection.sql("SELECT dense_rank() OVER (ORDER BY value) - 1 AS n FROM labels ORDER BY row")
    return values, np.asarray(numbers.fetchnumpy()["n"], np.int32)
