"""From the view `source` to the view `rows`, in which each row has its time and any reason to skip it."""

from dataclasses import dataclass, replace

from ckv_models.errors import InputError
from ckv_models.rules import Rules
from ckv_offline.files.cells import add_column, copy_cells, drop_columns, held
from ckv_offline.files.columns import EXPORTED, Columns, flag
from ckv_offline.files.lists import OWN_ROWS, SURE_LIST
from ckv_offline.files.options import ReadOptions
from ckv_offline.files.sql import Connection, literal
from ckv_offline.files.times import coarse_times, in_zones, read_times
from ckv_offline.files.watching import Towards
from ckv_store.events import MAX_ID_BYTES, RESERVED_PREFIX

REASONS = (
    *("empty", "a repeated header", "no user", "no item", "a load test's user"),
    *("no time", "an unreadable time"),
    *("a type that does not count", "a label that does not count"),
)
"""`rows.skip` is a position in this, from 1, or 0 for a row that counts."""
BY_RULE = len(REASONS) - 1
"""From this reason on, a row is a sound event that the rule leaves out."""

_UNREADABLE_SHARE = 0.01
_YEARS_1_TO_9999 = "-62135596800000000 AND 253402300799999999"


@dataclass(frozen=True)
class Staged:
    rules: Rules
    time_kind: str | None
    notes: list[str]


def stage(connection: Connection, columns: Columns, options: ReadOptions, towards: Towards) -> Staged:
    notes: list[str] = []
    towards(0.5)
    copy_cells(connection, columns)
    towards(0.7)
    if "order" in columns.roles and _first(connection, "tie FROM cells WHERE tie IS NOT NULL") is None:
        problem = f"{columns.roles['order']} holds no numbers to order by"
        raise InputError(f"{problem}; pass another --order-col, or none")
    if _first(connection, "1 FROM cells") is None:
        raise InputError("the file holds no events, only a header")
    rules = _rules(connection, columns, options, notes)
    timed = _first(connection, "time FROM cells WHERE time IS NOT NULL") is not None
    times = read_times(connection, columns.roles["time"], options.time_format) if timed else None
    if options.time_format and "time" not in columns.roles:
        raise InputError("--time-format was given, but no time column was found; name it with --time-col")
    if times:
        name, zone = columns.roles["time"], columns.roles.get("zone")
        notes += coarse_times(connection, name, columns.table.types[name].id)
        moment = in_zones(connection, zone, times.sql) if zone else times.sql
        add_column(connection, "moment", "BIGINT", moment, slow=times.slow or bool(zone))
    towards(0.8)
    present, types = held(connection), []
    if rules.event_types:
        types = [kind for (kind,) in connection.sql("SELECT DISTINCT type FROM cells").fetchall()]
    counted = ", ".join(literal(t) for t in ("", *types) if rules.event_types and rules.counts_type(t))
    least = "> 0" if rules.min_label is None else f">= '{rules.min_label!r}'::DOUBLE"
    header = " AND ".join(f"{role}_id = {literal(columns.roles[role])}" for role in ("user", "item"))
    # Or the rule beneath it.
    header += " OR if(contains(item_id, '---'), regexp_full_match(user_id, ':?---+:?'), false)"
    conditions = (
        "user_id = '' AND item_id = ''",
        header if columns.table.format == "delimited" else "false",
        "user_id = ''",
        "item_id = ''",
        f"starts_with(user_id, {literal(RESERVED_PREFIX)})",
        "time IS NULL" if times else "false",
        f"NOT coalesce(moment BETWEEN {_YEARS_1_TO_9999}, false)" if times else "false",
        f"type NOT IN ({counted})" if counted and "type" in present else "false",
        f"label_name = {literal(rules.label)} AND NOT coalesce(isfinite(value) AND value {least}, false)"
        if rules.label and "value" in present
        else "false",
    )
    skip = " ".join(f"WHEN {condition} THEN {i}" for i, condition in enumerate(conditions, 1))
    add_column(connection, "skip", "UTINYINT", f"CASE {skip} ELSE 0 END")
    event_type = """if(label_name IS NULL, type, concat(type, if(type = '', '', ';'), label_name, '=',
        if(carried, label, regexp_replace(value::VARCHAR, '\\.0$', ''))))"""
    if "value" in present:
        add_column(connection, "event_type", "VARCHAR", event_type)
    connection.execute(
        f"""CREATE VIEW rows AS SELECT row, user_id, item_id, moment AS time, type, event_id, tie, steps,
            skip, {"event_type" if "value" in present else "type"} AS event_type,
            coalesce(label_name = {literal(rules.label or "")} AND isfinite(value), false) AS labelled,
            label <> '' AND NOT coalesce(isfinite(value), false) AS bad_label
        FROM cells"""
    )
    _check(connection, columns, notes)
    _check_choices(connection, columns, options, f"type IN ({counted})" if counted else "true", notes)
    drop_columns(connection, "time", "zone", "label", "carried", "steps")
    return Staged(rules, times.kind if times else None, notes)


def _rules(connection: Connection, columns: Columns, options: ReadOptions, notes: list[str]) -> Rules:
    """The options' rule where they give one, and otherwise the bundle's."""
    rules = options.rules or Rules()
    if options.label_col and not columns.label:  # It is `none`.
        rules = replace(rules, label=None, min_label=None)
    if options.event_types:
        found = connection.sql("SELECT type FROM cells WHERE type <> '' GROUP BY 1 ORDER BY count(*) DESC, 1")
        types = [kind for (kind,) in found.fetchall()]
        if not types:
            raise InputError(
                "--event-types was given, but no row has a type; name its column with --type-col"
            )
        present = set(map(str.casefold, types))
        absent = [kind for kind in options.event_types if kind.casefold() not in present]
        problem = f"no row has the type {' or '.join(absent)}; the commonest are {', '.join(types[:10])}"
        if len(absent) == len(options.event_types):
            raise InputError(f"--event-types: {problem}")
        notes += [problem] if absent else []
        rules = replace(rules, event_types=tuple(sorted(set(options.event_types))))
    elif rules.event_types and "type" not in columns.roles:
        notes.append("the bundle counts only some types, and with no --type-col every row here counts")

    carried = connection.sql("SELECT DISTINCT label_name FROM cells WHERE label_name IS NOT NULL")
    names = [name for (name,) in carried.fetchall()]
    label = columns.label or rules.label or (names[0] if len(names) == 1 and options.seeks_label else None)
    if options.min_label is not None and not (label and names):
        raise InputError("--min-label was given, but no label column was found; name it with --label-col")
    if options.needs_label and label not in names:
        raise InputError("a click model needs labelled impressions; name the label's column with --label-col")
    if rules.label and not names:
        notes.append(f"the bundle counts events by {label}, and with no --label-col every row here counts")
    return replace(
        rules, label=label, min_label=rules.min_label if options.min_label is None else options.min_label
    )


def _check(connection: Connection, columns: Columns, notes: list[str]) -> None:
    def cell(name: str, row: int) -> str:
        return f"row {row + 1} has {str(_first(connection, f'{name} FROM cells WHERE row = {row}'))[:60]!r}"

    sound = f"(skip = 0 OR skip >= {BY_RULE})"
    unreadable = f"skip = {REASONS.index('an unreadable time') + 1}"
    lengths = "greatest(strlen(user_id), strlen(item_id), strlen(event_id), strlen(event_type))"
    [(events, bad_times, bad_time, bad_label, too_long)] = connection.sql(
        f"""SELECT count(*) FILTER ({sound}), count(*) FILTER ({unreadable}),
            min(row) FILTER ({unreadable}), min(row) FILTER ({sound} AND bad_label),
            min(row) FILTER ({sound} AND {lengths} > {MAX_ID_BYTES})
        FROM rows"""
    ).fetchall()
    if bad_times:
        problem = f"{cell('time', bad_time)} in {columns.roles['time']}, which cannot be read as a time"
        if bad_times > _UNREADABLE_SHARE * (events + bad_times):
            raise InputError(
                f"{problem} ({bad_times:,} such rows); "
                "correct it, or pass --time-format or another --time-col"
            )
        notes.append(problem)
    if bad_label is not None:
        raise InputError(f"{cell('label', bad_label)} as its label, which must be a number, true or false")
    if too_long is not None:
        raise InputError(f"row {too_long + 1} has an id or a type of more than {MAX_ID_BYTES} bytes")


def _check_choices(
    connection: Connection, columns: Columns, options: ReadOptions, counts: str, notes: list[str]
) -> None:
    """What the whole file says of the columns that were chosen. Naming a column accepts its gaps."""
    roles, named = columns.roles, options.named_columns()
    skips = dict(connection.sql(f"SELECT skip, count(*) FROM rows WHERE {counts} GROUP BY 1").fetchall())
    gaps = {role: skips.get(REASONS.index(f"no {role}") + 1, 0) for role in ("user", "item", "time")}
    kept, unasked = sum(n for skip, n in skips.items() if skip == 0 or skip >= BY_RULE), gaps.keys() - named
    if kept and sum(gaps.values()) > kept:
        role = max(unasked if sum(gaps[role] for role in unasked) > kept else gaps, key=gaps.__getitem__)
        problem = f"most rows would be skipped: {gaps[role]:,} have no {role} in {roles[role]}"
        if role in unasked:
            other = {"user": columns.visitor, "time": "none"}.get(role)
            instead = flag(role, other) if other else f"another --{role}-col"
            raise InputError(f"{problem}; pass {instead}, or {flag(role, roles[role])} to skip them")
        notes.append(problem.replace("would be", "were"))
    for i, name in enumerate(columns.steps, 1):
        falls = f"lag(steps[{i}]) OVER (PARTITION BY user_id, time ORDER BY row) > steps[{i}]"
        if _first(connection, f"1 FROM rows WHERE skip = 0 QUALIFY {falls}"):
            raise InputError(
                f"{name} puts a user's events in another order than the rows do; "
                f"pass {flag('order', name)}, or --order-col none to keep the rows' order"
            )
    if columns.table.columns == EXPORTED and not columns.table.opened:
        return
    if "event_id" in roles:
        shared = "FROM rows WHERE skip = 0 AND event_id <> '' GROUP BY user_id, event_id"
        lost = _first(connection, f"sum(n) FROM (SELECT count(DISTINCT item_id) - 1 AS n {shared})")
        if isinstance(lost, int) and lost > max(1, _UNREADABLE_SHARE * kept):
            problem = f"{roles['event_id']} gives several of a user's items one id, and would lose {lost:,}"
            raise InputError(f"{problem}; pass --event-id-col none")
    listed = f"if(suffix(item_id, ']'), regexp_full_match(item_id, {literal(SURE_LIST)}), false)"
    if options.list_separator != "none" and (cell := _first(connection, f"item_id FROM rows WHERE {listed}")):
        problem = f"{roles['item']} has the list {str(cell)[:60]!r} among its ids"
        raise InputError(f"{problem}; {OWN_ROWS}, or pass --list-separator none if it is an id")


def _first(connection: Connection, query: str) -> object:
    rows = connection.sql(f"SELECT {query} LIMIT 1").fetchall()
    return rows[0][0] if rows else None
