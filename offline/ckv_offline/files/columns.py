"""Deciding which column holds what."""

import re
import shlex
import time
from dataclasses import dataclass, field

from ckv_models.errors import InputError
from ckv_offline.files.lists import OWN_ROWS, is_written, open_lists, separator_in
from ckv_offline.files.names import (
    HISTORY,
    MISSING,
    USUAL_NAMES,
    VISITOR,
    ZONE,
    holding,
    label_name,
    plain,
    steps,
    usual,
)
from ckv_offline.files.options import ReadOptions
from ckv_offline.files.sql import Connection, identifier, number_as_text, trimmed
from ckv_offline.files.tables import Sample, Table, first_rows
from ckv_offline.files.times import LOCAL_TIME
from collectivekv._columns import EXPORTED as EXPORTED

PLACEHOLDERS = (*MISSING, "(not set)", "<na>", "undefined", "unknown", "anonymous", "guest", "-1")
_DATE = r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}\b|\d{4}-\d\d-\d\dT|.*[A-Za-z]{3}.*\b\d{4}\b.*\d:\d\d).*"
_EPOCH_OR_COMPACT = r"([3-9]\d{8}|\d{10,19})([.,]\d+)?|(19|20)\d\d(0\d|1[0-2])[0-3]\d"
_CLOCK = r"\d\d?:\d\d(:[\d.,]+)? ?([AaPp][Mm]|Z|[-+][\d:]+)?"
_AMAZON_ITEM, _AMAZON_USER = r"B[0-9A-Z]{9}|\d{9}[\dX]", r"A[0-9A-Z]{8,}"
_VERB = r"(page_?)?(view|click|buy|purchase|like|star|read|play|watch|order|(add_?to_?)?cart)(s|e?d)?|pv|fav"
_NO_ID = rf"(?i:{_VERB})|-?\d+\.\d*[1-9]\d*"
_LESSER = ("sessionid", "session", "userpseudoid", "customer", "aid", "nextitem", "movie", "product")
_ELSEWHERE = re.compile(r"(?!(Etc/)?(UTC|GMT)$)([A-Za-z]+/\w|[A-Z]{2,4}T\b|(UTC|GMT)?[-+]?[0:]*[1-9])")
_LABEL = r"-?(\d|10)([.,]\d+)?|(?i:true|false)"


@dataclass
class Columns:
    table: Table  # With a row for each event.
    roles: dict[str, str]  # `date` is there when the time column holds only the time of day.
    label: str | None = None  # The name that the label has in event types and in the rule.
    notes: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)  # Unused columns that may say how to order the events.
    visitor: str | None = None  # What could stand in for a user that most rows lack.
    typed_ids: bool = True  # Whether an event's derived id depends on its type.


def choose_columns(connection: Connection, table: Table, options: ReadOptions) -> Columns:
    names, sample = table.columns, first_rows(connection, table)
    named = options.named_columns()
    given = {role: find_column(names, name, role) for role, name in named.items() if name.lower() != "none"}
    free = [name for name in names if name not in given.values()]
    chosen = Columns(table, dict(given), notes=[f"{name} is taken for no part" for name in table.ignored[:5]])
    if table.has_header:
        _ids_by_name(chosen, free, options, sample)
    else:
        _by_position(chosen, free, named, sample)
    roles = chosen.roles
    for role in ("user", "item"):
        if role not in roles:
            keyed = ", or if those are ids, write one record for each event" * (table.format == "json")
            raise InputError(f"no {role} column among {_listed(names)}; name it with --{role}-col{keyed}")
    if roles["user"] == roles["item"]:
        raise InputError(f"--user-col and --item-col both name {roles['user']}")
    table.require(roles["user"], roles["item"])
    if names != EXPORTED or table.is_list("item_id"):
        chosen.table = table = open_lists(connection, table, sample, roles["user"], roles["item"], options)
        sample = first_rows(connection, table) if table.opened else sample
    if table.has_header:
        _others_by_name(chosen, [name for name in free if name not in roles.values()], named, sample)
    if names == EXPORTED and "event_id" not in named and not table.opened:
        roles["event_id"] = "event_id"
    elif "event_id" not in named and (found := usual(free, ("eventid",))):
        chosen.notes.append(f"{found[0]} is not used; if it holds your app's event ids, pass --event-id-col")
    if "time" in roles and _mostly(_CLOCK, sample[roles["time"]]):
        if not (dates := usual(free, ("eventdate", "date", "day"))):
            raise InputError(f"{roles['time']} holds only times of day; name the dates with --time-col")
        roles["date"] = dates[0]
    if "time" in roles and "zone" not in named and not re.search("(?i)utc|gmt", roles["time"]):
        zones = [n for n in free if re.fullmatch(ZONE, plain(n)) and any(map(_ELSEWHERE.match, sample[n]))]
        if zones and any(re.fullmatch(LOCAL_TIME, cell) for cell in sample[roles["time"]]):
            raise InputError(
                f"{roles['time']} has times without a zone; pass {flag('zone', zones[0])} if they are local "
                "times, or --zone-col none if they are UTC"
            )
    _choose_label(chosen, table, options)
    table.require(roles["user"], roles.get("time", roles["user"]))
    for role, name in roles.items():
        if table.types[name].id in ("list", "array", "map", "struct"):
            raise InputError(f"the {role} column {name} holds lists or records; give each event its own row")
    return chosen


def as_text(table: Table, name: str, exact: bool = False) -> str:
    """SQL for a column's values as an app would send them."""
    if table.format == "delimited" and table.columns != EXPORTED and table.types[name].id == "varchar":
        return trimmed(identifier(name))
    return number_as_text(name, table.types[name].id, exact)


def _ids_by_name(chosen: Columns, free: list[str], options: ReadOptions, sample: Sample) -> None:
    """`user_id` and `item_id` win. Other names must agree, unless they only spell the same ids otherwise."""
    roles, named = chosen.roles, options.named_columns()
    nested = [n for n in free if "." in n or is_written(sample[n]) or separator_in(n, sample[n])]
    for role in ("user", "item"):
        found = usual(free, USUAL_NAMES[role]) or holding(nested, USUAL_NAMES[role])
        if role in named or not found:
            continue
        roles[role] = best = found[0]
        found += holding(nested, USUAL_NAMES[role]) if {"", "[]"} & set(sample[best]) else []
        for name in (name for name in found if sample[name] != sample[best] and plain(name) not in _LESSER):
            pairs = {pair for pair in zip(sample[best], sample[name], strict=True) if pair[1]}
            paired = len(pairs) == len(dict(pairs)) == len({other for own, other in pairs if own})
            if plain(name) == plain(best) or not (paired or plain(best) in (role, f"{role}id")):
                raise InputError(f"{best} and {name} could each be the {role}; pass {flag(role, best, name)}")
            chosen.notes += [] if paired else [f"{name} is not used; if it is the {role}, pass --{role}-col"]
    if (user := roles.get("user")) and "user" not in named:
        visitors = [n for n in free if n != user and re.fullmatch(VISITOR, plain(n)) and any(sample[n])]
        chosen.visitor = min(visitors, key=lambda name: "session" in plain(name), default=None)
        share = sum(cell.lower() in PLACEHOLDERS for cell in sample[user]) / max(1, len(sample[user]))
        if chosen.visitor and share > (0.05 if usual(visitors, ("sessionid", "session")) else 0.5):
            raise InputError(
                f"{user} is empty or NA in {share:.0%} of the first rows; pass {flag('user', chosen.visitor)}"
                f" to treat each of those as a user, or {flag('user', user)} to use it as it is"
            )
    histories = [name for name in nested if HISTORY.search(name) and name not in roles.values()]
    if histories and "item" in roles and not (options.item_col or options.label_col or options.seeks_label):
        raise InputError(
            f"{histories[0]} holds lists of earlier items; pass {flag('item', histories[0])} to read them "
            f"and then {roles['item']}, or {flag('item', roles['item'])} to leave them out"
        )


def flag(role: str, *names: str) -> str:
    return " or ".join(f"--{role}-col {shlex.quote(name)}" for name in names)


def _others_by_name(chosen: Columns, free: list[str], named: dict[str, str], sample: Sample) -> None:
    roles, beside = chosen.roles, [name for name in chosen.table.opened if name in free]
    for role in ("time", "type", "order"):
        own = (*USUAL_NAMES[role], *(("type",) if role == "type" and roles.get("time") in beside else ()))
        found = holding(beside, own) or usual(free, USUAL_NAMES[role])
        if role == "type" and role not in named and not found and (found := usual(free, ("feedbacktype",))):
            chosen.typed_ids = False  # Stores hold ids that were derived without this column.
        if role in named or not found or (role == "order" and "time" in named and "time" not in roles):
            continue
        twins = [name for name in found if plain(name) == plain(found[0])]
        if any(sample[twin] != sample[found[0]] for twin in twins):
            raise InputError(f"{' and '.join(twins)} could each be the {role}; choose with --{role}-col")
        roles[role] = found[0]
    if "order" not in {*roles, *named} and ("time" in roles or "time" not in named):
        chosen.steps = steps(free, "time" in roles)
    if "time" not in named:
        spare = [name for name in free if name not in roles.values()]
        if timed := [name for name in spare if _tells_time(name, sample, roles.get("time"))]:
            other = (
                flag("time", roles["time"]) if "time" in roles else "--time-col none to keep the rows' order"
            )
            raise InputError(
                f"{timed[0]} may hold the events' times; pass --time-col {timed[0]!r}, or {other}"
            )


def _tells_time(name: str, sample: Sample, chosen: str | None) -> bool:
    """Where the `chosen` column has only days, whether this one has moments within them."""
    cells = sample[name]
    if not chosen:
        return _mostly(_DATE, cells) or (not plain(name).endswith("id") and _mostly(_EPOCH_OR_COMPACT, cells))
    if not _mostly(r"\d{4}-?\d\d-?\d\d|\d\d?[/.]\d\d?[/.]\d{4}", days := sample[chosen]):
        return False
    moments = [time.strftime("%Y%m%d.", time.gmtime(int(c[:10]))) if c[:10].isdecimal() else c for c in cells]
    within = [
        c.startswith((d + " ", d + "T", d.replace("-", "") + ".")) for d, c in zip(days, moments, strict=True)
    ]
    return 2 * sum(within) > len(days) and len(set(cells)) > len(set(days))


def _by_position(chosen: Columns, free: list[str], named: dict[str, str], sample: Sample) -> None:
    """The time is known by its values. User and item are the first two others, if none rivals them."""
    roles, wanted = chosen.roles, [role for role in ("user", "item") if role not in named]
    lists = [name for name in free if separator_in(name, sample[name]) and not _mostly(_DATE, sample[name])]
    if wanted and len(lists) > 1:
        raise InputError(f"there is no header, and {' and '.join(lists)} hold lists; {OWN_ROWS}")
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
    if wanted and len(free) > len(wanted):
        _refuse_rivals(free[: len(wanted)], free[len(wanted) :], wanted, sample)
    if len(wanted) == 2 <= len(free):
        if _mostly(_AMAZON_ITEM, sample[free[0]]) and _mostly(_AMAZON_USER, sample[free[1]]):
            wanted.reverse()
            chosen.notes.append("there is no header; these are Amazon's ids, with the item first")
        else:
            chosen.notes.append("there is no header; if the item comes first, pass --user-col and --item-col")
    roles.update(zip(wanted, free, strict=False))


def _refuse_rivals(first: list[str], others: list[str], wanted: list[str], sample: Sample) -> None:
    """Labels, types, amounts and what the item alone decides, such as its category, are no rivals."""
    ids = [name for name in others if not _mostly(f"{_NO_ID}|{_LABEL}", sample[name])]
    items = sample[first[-1]]
    rivals = [name for name in ids if len(set(zip(items, sample[name], strict=True))) > 1.1 * len(set(items))]
    odd = any(_mostly(_NO_ID, sample[name]) for name in first) or (ids and _mostly(_LABEL, items))
    if rivals or odd or (ids and len(set(items)) == len(items)):
        shown = ", ".join(f"{name} ({''.join(sample[name][:1])[:30]})" for name in (*first, *others)[:10])
        flags = " and ".join(f"--{role}-col" for role in wanted)
        raise InputError(f"there is no header, and ids could be in {shown}; give positions with {flags}")


def _choose_label(chosen: Columns, table: Table, options: ReadOptions) -> None:
    """A label is used only when the options or a bundle's rule ask for one."""
    roles, inherited = chosen.roles, options.rules.label if options.rules else None
    free = [name for name in table.columns if name not in roles.values()]
    if table.has_header:
        names = (plain(inherited),) if inherited else USUAL_NAMES["label"]
        found = holding([name for name in table.opened if name in free], names) or usual(free, names)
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
    cells = [value for value in values if value.lower() not in MISSING]
    return sum(bool(re.fullmatch(pattern, cell)) for cell in cells if len(cell) < 64) > 0.6 * len(cells)


def find_column(columns: list[str], given: str, role: str) -> str:
    by_position = [name for position, name in enumerate(columns, 1) if given == str(position)]
    if found := [name for name in columns if name == given] or by_position or usual(columns, (plain(given),)):
        return found[0]
    raise InputError(f"--{role.replace('_', '-')}-col: there is no column {given!r} among {_listed(columns)}")


def _listed(columns: list[str]) -> str:
    return ", ".join(name[:40] for name in columns[:30]) + (", …" if len(columns) > 30 else "")
