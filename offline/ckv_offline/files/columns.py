"""Deciding which column holds what."""

import re
from dataclasses import dataclass, field

from ckv_models.errors import InputError
from ckv_offline.files.names import SESSION_NAMES, USUAL_NAMES, label_name, plain, usual
from ckv_offline.files.options import ReadOptions as ReadOptions
from ckv_offline.files.sql import Connection, identifier, trimmed
from ckv_offline.files.tables import Table

EXPORTED = ["user_id", "item_id", "timestamp", "event_type", "event_id"]
"""A file with just these columns came from a store, so its ids are exact and its event ids are real."""

MISSING = ("", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n", "-")
_SAMPLE_ROWS = 2000
_DATE = r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}\b|\d{4}-\d\d-\d\dT|.*[A-Za-z]{3}.*\b\d{4}\b.*\d:\d\d).*"
_EPOCH_OR_COMPACT = r"([3-9]\d{8}|\d{10,19})([.,]\d+)?|(19|20)\d\d(0\d|1[0-2])[0-3]\d"
_CLOCK = r"\d\d?:\d\d(:[\d.,]+)? ?([AaPp][Mm]|Z|[-+][\d:]+)?"
_AMAZON_ITEM, _AMAZON_USER = r"B[0-9A-Z]{9}|\d{9}[\dX]", r"A[0-9A-Z]{8,}"

Sample = dict[str, list[str]]


@dataclass
class Columns:
    roles: dict[str, str]  # `date` is there when the time column holds only the time of day.
    label: str | None = None  # The name that the label has in event types and in the rule.
    notes: list[str] = field(default_factory=list)


def choose_columns(connection: Connection, table: Table, options: ReadOptions) -> Columns:
    names = table.columns
    rows = connection.sql(f"SELECT coalesce(trim(COLUMNS(*)::VARCHAR), '') FROM source LIMIT {_SAMPLE_ROWS}")
    filled = [row for row in rows.fetchall() if sum(map(bool, row)) > 1]
    sample = {name: [row[i] for row in filled] for i, name in enumerate(names)}
    named = options.named_columns()
    given = {role: find_column(names, name, role) for role, name in named.items() if name.lower() != "none"}
    free = [name for name in names if name not in given.values()]
    chosen = Columns(dict(given))
    if table.has_header:
        _by_name(chosen, free, named, sample)
    else:
        _by_position(chosen, free, named, sample)
    roles = chosen.roles
    for role in ("user", "item"):
        if role not in roles:
            raise InputError(f"no {role} column among {_listed(names)}; name it with --{role}-col")
    if roles["user"] == roles["item"]:
        raise InputError(f"--user-col and --item-col both name {roles['user']}")
    if names == EXPORTED and "event_id" not in named:
        roles["event_id"] = "event_id"
    elif "event_id" not in named and (found := usual(free, ("eventid",))):
        chosen.notes.append(f"{found[0]} is not used; if it holds your app's event ids, pass --event-id-col")
    if "time" in roles and _mostly(_CLOCK, sample[roles["time"]]):
        if not (dates := usual(free, ("eventdate", "date", "day"))):
            raise InputError(
                f"{roles['time']} holds only times of day; name a column of dates with --time-col"
            )
        roles["date"] = dates[0]
    _choose_label(chosen, table, options)
    for role, name in roles.items():
        if table.types[name].id in ("list", "array", "map", "struct"):
            raise InputError(f"the {role} column {name} holds lists or records; give each event its own row")
    return chosen


def as_text(table: Table, name: str) -> str:
    """SQL for a column's values as an app would send them: 7.0 in a numeric column is `7`."""
    column, kind = identifier(name), table.types[name].id
    if kind in ("double", "float", "decimal"):
        return rf"nullif(regexp_replace({column}::VARCHAR, '\.0+$', ''), 'nan')"
    if kind == "blob":
        return f"decode({column})"
    if table.delimited and table.columns != EXPORTED:
        return trimmed(column)
    return f"{column}::VARCHAR"


def _by_name(chosen: Columns, free: list[str], named: dict[str, str], sample: Sample) -> None:
    roles = chosen.roles
    for role in ("user", "item", "time", "type", "order"):
        found = usual(free, USUAL_NAMES[role])
        if role in named or not found or (role == "order" and "time" in named and "time" not in roles):
            continue
        twins = [name for name in found if plain(name) == plain(found[0])]
        if any(sample[twin] != sample[found[0]] for twin in twins):
            raise InputError(f"{' and '.join(twins)} could each be the {role}; choose with --{role}-col")
        roles[role] = found[0]
    sessions = usual(free, SESSION_NAMES)
    if "user" not in named and sessions and roles["user"] not in sessions:
        users = sample[roles["user"]]
        if (share := sum(user.lower() in MISSING for user in users) / max(1, len(users))) > 0.05:
            raise InputError(
                f"{roles['user']} is empty or NA in {share:.0%} of the first rows; "
                f"pass --user-col {sessions[0]} to treat each session as a user, "
                f"or --user-col {roles['user']} to use it as it is"
            )
    if "time" not in roles and "time" not in named:
        spare = [name for name in free if name not in roles.values()]
        timed = [name for name in spare if _mostly(_DATE, sample[name]) or _named_like_time(name, sample)]
        if timed and {"user", "item"} <= roles.keys():
            raise InputError(
                f"{timed[0]} may hold the events' times; pass --time-col {timed[0]!r}, "
                "or --time-col none to keep the rows' order"
            )


def _named_like_time(name: str, sample: Sample) -> bool:
    return not plain(name).endswith("id") and _mostly(_EPOCH_OR_COMPACT, sample[name])


def _by_position(chosen: Columns, free: list[str], named: dict[str, str], sample: Sample) -> None:
    """The time is known by its values. The user and the item are the first two of the other columns."""
    roles, wanted = chosen.roles, [role for role in ("user", "item") if role not in named]
    if "time" not in named:
        timed = [name for name in free if _mostly(_DATE, sample[name])] or [
            name for name in free[len(wanted) :] if _mostly(_EPOCH_OR_COMPACT, sample[name])
        ]
        if len(timed) > 1:
            raise InputError(f"{' and '.join(timed)} could each be the time; choose with --time-col")
        if timed:
            roles["time"] = timed[0]
        elif wanted and len(sample) > 2:
            raise InputError(
                f"the file has {len(sample)} columns, no header and no clear times; give positions with "
                "--user-col, --item-col and any --time-col, or pass --user-per-line if each line is a user "
                "and then their items"
            )
    free = [name for name in free if name not in roles.values()]
    if len(wanted) == 2 <= len(free):
        if _mostly(_AMAZON_ITEM, sample[free[0]]) and _mostly(_AMAZON_USER, sample[free[1]]):
            wanted.reverse()
            chosen.notes.append("there is no header; these are Amazon's ids, with the item first")
        else:
            chosen.notes.append("there is no header; if the item comes first, pass --user-col and --item-col")
    roles.update(zip(wanted, free, strict=False))


def _choose_label(chosen: Columns, table: Table, options: ReadOptions) -> None:
    """A label is used only when the options or a bundle's rule ask for one."""
    roles, inherited = chosen.roles, options.rules.label if options.rules else None
    free = [name for name in table.columns if name not in roles.values()]
    if table.has_header:
        found = usual(free, (plain(inherited),) if inherited else USUAL_NAMES["label"])
    else:
        found = free if len(free) == 1 else []
    if options.label_col and "label" not in roles:
        return
    if found and "label" not in roles and (inherited or options.seeks_label):
        roles["label"] = found[0]
    if "label" in roles:
        unnamed = "rating" if len(table.columns) == 4 else "label"
        chosen.label = inherited or (label_name(roles["label"]) if table.has_header else unnamed)
    elif found and table.has_header:
        chosen.notes.append(f"{found[0]} is not used; --label-col and --min-label choose rows by it")


def _mostly(pattern: str, values: list[str]) -> bool:
    present = [value for value in values if value.lower() not in MISSING]
    return sum(bool(re.fullmatch(pattern, value)) for value in present if len(value) < 64) > 0.6 * len(
        present
    )


def find_column(columns: list[str], given: str, role: str) -> str:
    by_position = [name for position, name in enumerate(columns, 1) if given == str(position)]
    if found := [name for name in columns if name == given] or by_position or usual(columns, (plain(given),)):
        return found[0]
    raise InputError(f"--{role.replace('_', '-')}-col: there is no column {given!r} among {_listed(columns)}")


def _listed(columns: list[str]) -> str:
    return ", ".join(name[:40] for name in columns[:30]) + (", …" if len(columns) > 30 else "")
