"""A pandas, Polars or Arrow table as events, with the ids and in the order that `ckv ingest` gives its rows.

None of those libraries is imported. What is unclear is refused, where `ckv ingest` has options or skips rows.
"""

import hashlib
import json
import re
import statistics
import warnings
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from numbers import Number
from typing import Any

from collectivekv._columns import EXPORTED, USUAL_NAMES, plain, usual
from collectivekv.v1 import recommender_pb2 as pb

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_YEARS_1_TO_9999 = range(-62_135_596_800 * 10**6, 253_402_300_800 * 10**6)
_NUMBER = re.compile(r"-?\d+(\.\d*)?")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0\d|1[0-2])[0-3]\d(\d\d){0,3}")
_SPREADSHEET_DAYS = range(25_569, 73_052)
_LABELLED_TYPE = re.compile(r"(?s)(?:(.*);)?[a-z0-9_]+=(|true|false|-?[0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?)")
_CONTROL = re.compile(r"\\(\\|u00[01][a-f])")
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def is_table(events: object) -> bool:
    return hasattr(events, "columns") or hasattr(events, "column_names")


def table_request(table: Any, named: Mapping[str, str | None]) -> tuple[pb.IngestRequest, list[int]]:
    """The events, user by user and oldest first, and the row that each came from."""
    if any(getattr(getattr(table, "index", None), "names", ())):
        table = table.reset_index(allow_duplicates=True)
        table = table.loc[:, ~table.columns.duplicated(keep="last")]
    roles, typed_ids = _choose_columns(table, named)
    cells = {role: _cells(table, name) for role, name in roles.items()}
    users, items = (_texts(roles[role], cells[role], required=True) for role in ("user", "item"))
    types, ids = (
        _texts(roles[role], cells[role], required=False) if role in roles else [""] * len(users)
        for role in ("type", "event_id")
    )
    times: list[Any] = _times(roles["time"], cells["time"]) if "time" in roles else [None] * len(users)
    kinds = {kind: _without_label(kind) if typed_ids else "" for kind in set(types)}
    seen: Counter[tuple[Any, ...]] = Counter()
    for row, facts in enumerate(zip(users, items, times, map(kinds.get, types), strict=True)):
        seen[facts] += 1
        ids[row] = ids[row] or derived_id(*facts, seen[facts])
    ties = [(1, 0) if _is_missing(tie) else (0, float(tie)) for tie in cells.get("order", [0] * len(users))]
    rows = sorted(range(len(users)), key=lambda row: (users[row], times[row] or 0, ties[row]))
    request = pb.IngestRequest()
    for row in rows:
        event = request.events.add(
            user_id=users[row], item_id=items[row], event_id=ids[row], event_type=types[row]
        )
        if times[row] is not None:
            event.time.FromMicroseconds(times[row])
    return request, rows


def _choose_columns(table: Any, named: Mapping[str, str | None]) -> tuple[dict[str, str], bool]:
    """Each role's column, and whether derived ids depend on the type."""
    names = [name for name in getattr(table, "column_names", None) or table.columns if isinstance(name, str)]
    roles, typed_ids, listed = {}, True, ", ".join(names[:30])
    for role, given in named.items():
        if given and given.lower() != "none":
            if not (found := [name for name in names if name == given] or usual(names, (plain(given),))):
                raise ValueError(f"{role}_col: there is no column {given!r} among {listed}")
            roles[role] = found[0]
    for role in ("user", "item", "time", "type", "order"):
        if named.get(role) or (role == "order" and named["time"] and "time" not in roles):
            continue
        free = [name for name in names if name not in roles.values()]
        found = usual(free, USUAL_NAMES[role])
        if role == "type" and not found and (found := usual(free, ("feedbacktype",))):
            typed_ids = False
        if role in ("user", "item") and found[1:] and plain(found[0]) not in (role, f"{role}id"):
            raise ValueError(f"{found[0]} and {found[1]} could each be the {role}; choose with {role}_col")
        if found:
            roles[role] = found[0]
    for role in ("user", "item"):
        if role not in roles:
            raise ValueError(f"no {role} column among {listed}; name it with {role}_col")
    free = [name for name in names if name not in roles.values()]
    if "time" not in roles and not named["time"]:
        for name in (name for name in free if _tells_time(name, _cells(table[:1], name))):
            raise ValueError(f"{name} may hold the events' times; pass time_col={name!r}, or time_col='none'")
    if not named["event_id"] and names == EXPORTED:
        roles["event_id"] = "event_id"
    elif not named["event_id"] and (found := usual(free, ("eventid",))):
        warnings.warn(
            f"{found[0]} is not used; if it holds your app's event ids, pass event_id_col", stacklevel=5
        )
    return roles, typed_ids


def _tells_time(name: str, cells: list[Any]) -> bool:
    epoch = "" if plain(name).endswith("id") else r"|\d{10,19}(\.\d+)?$"
    return any(re.match(r"\d{4}-\d\d-\d\d" + epoch, str(cell)) for cell in cells)


def _cells(table: Any, name: str) -> list[Any]:
    column = table[name]
    return list(column.to_pylist() if hasattr(column, "to_pylist") else column.to_list())


def _is_missing(cell: Any) -> bool:
    """pandas has three more ways to say it."""
    return cell is None or type(cell).__name__ == "NAType" or cell != cell


def _texts(name: str, cells: list[Any], required: bool) -> list[str]:
    for row, cell in enumerate(cells):
        if isinstance(cell, str) and cell:
            continue
        if not (_is_missing(cell) or cell == ""):
            raise TypeError(
                f"{name} must hold strings, and row {row + 1} has the {type(cell).__name__} {cell!r}; "
                "read the column as text, so that 007 stays 007"
            )
        if required:
            raise ValueError(f"{name} is empty in row {row + 1}; drop such rows")
        cells[row] = ""
    return cells


def _times(name: str, cells: list[Any]) -> list[int | None]:
    """Unix microseconds."""
    if all(_is_missing(cell) or cell == "" for cell in cells):
        return [None] * len(cells)
    if numbers := [float(cell) for cell in cells[:: 1 + len(cells) // 1000] if _NUMBER.fullmatch(str(cell))]:
        middle = int(statistics.median_low(numbers))
        if middle in _SPREADSHEET_DAYS or all(_COMPACT_DATE.fullmatch(str(int(n))) for n in numbers):
            raise ValueError(
                f"{name} holds numbers such as {middle}, which may be dates; make them datetimes"
            )
    times: list[int | None] = []
    for cell in cells:
        try:
            if (time := _microseconds(cell)) not in _YEARS_1_TO_9999:
                raise ValueError
        except (TypeError, ValueError, OverflowError):
            raise ValueError(
                f"{name} has {cell!r} in row {len(times) + 1}, which is no datetime, ISO 8601 or Unix time"
            ) from None
        times.append(time)
    return times


def _microseconds(cell: Any) -> int:
    if isinstance(cell, str) and not _NUMBER.fullmatch(cell):
        cell = datetime.fromisoformat(cell)
    if isinstance(cell, date):
        moment = cell if isinstance(cell, datetime) else datetime(cell.year, cell.month, cell.day)
        return int(((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND)
    if isinstance(cell, bool) or not isinstance(cell, str | Number):
        raise TypeError
    number: Any = cell
    if abs(real := float(number)) < 1e14:  # Seconds, or else milliseconds.
        return round(real * (1e6 if abs(real) < 1e11 else 1e3))
    return int(str(cell) if str(cell).isdecimal() else real) // (1 if abs(real) < 1e17 else 1000)


def _without_label(event_type: str) -> str:
    match = _LABELLED_TYPE.fullmatch(event_type)
    return match[1] or "" if match else event_type


def derived_id(*facts: object) -> str:
    """Of the user, item, time, type and occurrence. Stores hold these ids, so they can never change."""
    text = _CONTROL.sub(lambda escape: escape[0][:-1] + escape[0][-1].upper(), _to_json(facts))
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()[:24]
