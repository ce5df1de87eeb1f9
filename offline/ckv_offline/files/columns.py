"""Deciding which column holds what."""

import re
from dataclasses import dataclass

from ckv_models.errors import InputError

_USUAL_NAMES = {
    "user": ("userid", "user", "customerid", "visitorid", "reviewerid", "uid", "sessionid"),
    "item": ("itemid", "item", "movieid", "productid", "videoid", "asin", "sku", "iid"),
    "time": ("timestamp", "time", "timems", "eventtime", "unixreviewtime", "ts", "datetime", "date"),
    "type": ("eventtype", "event", "type", "action"),
}
# Files with no header, by their number of columns. Four is MovieLens: user, item, rating, time.
_POSITIONS = {
    2: {"user": 0, "item": 1},
    3: {"user": 0, "item": 1, "time": 2},
    4: {"user": 0, "item": 1, "time": 3},
}


@dataclass(frozen=True)
class ReadOptions:
    """Columns by name, or by position from 1. None finds a column by its usual names."""

    user_col: str | None = None
    item_col: str | None = None
    time_col: str | None = None
    type_col: str | None = None
    event_id_col: str | None = None


def choose_columns(columns: list[str], options: ReadOptions) -> dict[str, str]:
    """The column for each role that the file fills."""
    by_name = {re.sub(r":.*|[\W_]", "", column.lower()): column for column in columns}
    chosen = {}
    for role, names in _USUAL_NAMES.items():
        if found := [by_name[name] for name in names if name in by_name]:
            chosen[role] = found[0]
    if columns[0] == "column0":
        chosen = {role: columns[index] for role, index in _POSITIONS.get(len(columns), {}).items()}
    for role in (*_USUAL_NAMES, "event_id"):
        flag = f"--{role.replace('_', '-')}-col"
        if given := getattr(options, f"{role}_col"):
            chosen[role] = _find(columns, given, flag)
        elif role in ("user", "item") and role not in chosen:
            raise InputError(f"no {role} column among {', '.join(columns)}; name it with {flag}")
    return chosen


def _find(columns: list[str], given: str, flag: str) -> str:
    for position, column in enumerate(columns, 1):
        if given.lower() in (column.lower(), str(position)):
            return column
    raise InputError(f"{flag}: there is no column {given!r} among {', '.join(columns)}")
