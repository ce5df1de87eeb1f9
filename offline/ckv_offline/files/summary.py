"""What was read from an event file, so that a misreading shows before hours of training do."""

import time
from dataclasses import dataclass

from ckv_offline.data.moments import show_moment
from ckv_offline.files.columns import PLACEHOLDERS, Columns
from ckv_offline.files.names import REFORMATTED
from ckv_offline.files.sql import Connection, literal
from ckv_offline.files.staging import REASONS, Staged

_ROLES = ("user", "item", "date", "time", "zone", "order", "type", "label", "event_id")
_1973 = 10**14
_DAY = 86_400 * 10**6


@dataclass(frozen=True)
class Summary:
    columns: dict[str, str]
    time_kind: str | None
    rule: str
    rows: int
    events: int
    users: int
    items: int
    first_time: str | None
    last_time: str | None
    history_lengths: dict[str, float]
    types: dict[str, int]  # The commonest, whether they count or not.
    skipped: dict[str, int]
    notes: list[str]

    def describe(self) -> str:
        lines = {
            "columns": ", ".join(f"{role.replace('_', ' ')} = {name}" for role, name in self.columns.items()),
            "dates": f"{self.first_time} to {self.last_time}, read as {self.time_kind}"
            if self.time_kind
            else "none, so the rows' order is the events' order",
            "history lengths": ", ".join(f"{name} {n:,.10g}" for name, n in self.history_lengths.items()),
            "types": ", ".join(f"{name} {count:,}" for name, count in self.types.items()),
            "counted": self.rule,
            "rows skipped": "; ".join(f"{n:,} ({reason})" for reason, n in self.skipped.items()) or "none",
        }
        shown = [*((name, text) for name, text in lines.items() if text), *(("note", n) for n in self.notes)]
        head = f"read {self.events:,} events of {self.users:,} users and {self.items:,} items"
        text = [f"{head} from {self.rows:,} rows", *(f"  {name + ':':<17}{text}" for name, text in shown)]
        return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in text)


def summarise(connection: Connection, columns: Columns, staged: Staged) -> Summary:
    sql = connection.sql
    counts = dict(sql("SELECT skip, count(*) FROM rows GROUP BY 1 ORDER BY 1").fetchall())
    [(users, *lengths)] = sql(
        "SELECT count(*), min(events), quantile_disc(events, 0.5), round(avg(events), 1),"
        " quantile_disc(events, 0.99), max(events) FROM users"
    ).fetchall()
    [(items,)] = sql("SELECT count(*) FROM items").fetchall()
    [(first, last)] = sql("SELECT min(time), max(time) FROM events").fetchall()
    types = sql("SELECT type, count(*) FROM rows WHERE type <> '' GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 10")
    notes = [*columns.notes, *staged.notes, *_odd_ids(connection)]
    [(spaced, example)] = sql(
        "SELECT count(*), min(item_id) FROM items WHERE contains(item_id, ' ')"
    ).fetchall()
    if 2 * spaced >= items:
        notes.append(f"{example[:60]!r} is taken as one item; if it is a list, pass --list-separator space")
    if staged.time_kind and last < _1973:
        notes.append("all times are before 1973, so they may be counters; their order is kept")
    if staged.time_kind and last > time.time() * 1e6 + _DAY:
        notes.append("some times are in the future; a store counts those as the time of receipt")
    return Summary(
        columns={role: columns.roles[role] for role in _ROLES if role in columns.roles},
        time_kind=staged.time_kind,
        rule=staged.rules.describe(),
        rows=sum(counts.values()),
        events=counts[0],
        users=users,
        items=items,
        first_time=show_moment(first) if staged.time_kind else None,
        last_time=show_moment(last) if staged.time_kind else None,
        history_lengths=dict(zip(("least", "median", "mean", "p99", "most"), lengths, strict=True)),
        types=dict(types.fetchall()),
        skipped={REASONS[skip - 1]: count for skip, count in counts.items() if skip},
        notes=notes,
    )


def _odd_ids(connection: Connection) -> list[str]:
    """Ids are taken as they are, but these kinds usually come from an accident upstream."""
    notes, odd = [], ", ".join(map(literal, PLACEHOLDERS))
    for role in ("user", "item"):
        [(placeholder, events, number)] = connection.sql(
            f"""SELECT arg_max(id, events) FILTER (odd), max(events) FILTER (odd),
                min(id) FILTER (regexp_full_match(id, '{REFORMATTED}'))
            FROM (SELECT {role}_id AS id, events, lower(id) IN ({odd}) AS odd FROM {role}s)"""
        ).fetchall()
        if placeholder:
            notes.append(f"{placeholder!r} is taken as one {role}, with {events:,} events")
        if number:
            notes.append(f"{role} ids such as {number!r} look reformatted; apps must send exactly that text")
    return notes
