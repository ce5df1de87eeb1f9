"""Reading the `time` column of the view `cells`, which is text, as Unix microseconds."""

from typing import NamedTuple

import duckdb

from ckv_models.errors import InputError
from ckv_offline.data.moments import UNITS
from ckv_offline.files.sql import Connection, literal

_SHORT_UNITS = dict(zip(("s", "ms", "us", "ns"), UNITS, strict=True))
_COMPACT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %I:%M%p")
_UNAMBIGUOUS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d")
_DAY_AND_MONTH = r"^(\d\d?)[-/. ]+(\d\d?)[-/., ]+(\d{4}|\d\d)\b"
# DuckDB's own %z, in a list of formats, carries one row's offset over to the next.
_OFFSET = r"(:\d\d(?:\.\d+)?(?: [AP]M)?) ?(?:GMT|UTC)?([-+])(\d\d):?(\d\d)?$"
_SAMPLE = "sampled_times"
_EXCEL_1970, _EXCEL_2100 = 25_569, 73_051
# The commonest spelling, read without the slow time zone library.
_IN_UTC = """if(time LIKE '____-__-__%' AND (suffix(time, 'Z') OR suffix(time, '+00') OR strlen(time) = 10
    OR time LIKE '_____________:__:__' OR (strlen(time) = 23 AND time LIKE '%:__.___')),
    epoch_us(TRY_CAST(time AS TIMESTAMP)), NULL)"""
_ISO = r"if(regexp_matches(time, '^\d{4}[-/]'), epoch_us(TRY_CAST(time AS TIMESTAMPTZ)), NULL)"
_ZONE = r"(?i)\d:\d\d(?:\.\d+)? ?(?:[ap]m )?([a-z]{2,5})(?: \d{4})?$"
_CLEAR_ZONES = ("AM", "PM", "UTC", "GMT", "EST", "MST", "PST", "HST", "WET", "CET", "MET", "EET", "JST")
_OTHER_ZONES = {"EDT": -4, "MDT": -6, "PDT": -7, "WEST": 1, "CEST": 2, "EEST": 3, "AEST": 10, "AEDT": 11}
LOCAL_TIME = r"[^:]*\d:\d\d(:\d\d[.,\d]*)?( ?[AaPp][Mm])?( \d{4})?|(19|20)\d{10}(\d\d)?|\d{5}[.,]\d+"
_BY_OFFSET = r"^(?:UTC|GMT)?([-+])(0?\d|1[0-4])(?::?(00|30|45))?$"
_GROUPED = r"\d{1,3}([,. ''’\x{a0}\x{202f}]\d{3}){2,}"

# Dates with their punctuation as spaces, and without a weekday, an ordinal's ending or a zone.
_WORDS = "time"
for _pattern, _replacement in (
    (_OFFSET, r"\1"),
    (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +", ""),
    (r"(\d)(st|nd|rd|th)\b", r"\1"),
    (r"^(\d{4})(\d\d)(\d\d)[T ](\d\d):?(\d\d):?(\d\d)", r"\1 \2 \3 \4:\5:\6"),
    (r"^(\d+|[a-z]+)[-/., ]+(\d+|[a-z]+)[-/., ]+(\d+)\.?(T|,? +(at )?|$)", r"\1 \2 \3 "),
    (r" *(z|utc|gmt)?$", ""),
):
    _WORDS = f"regexp_replace({_WORDS}, '{_pattern}', '{_replacement}', 'i')"


class Times(NamedTuple):
    sql: str  # NULL where the time cannot be read.
    kind: str
    slow: bool = True  # Whether `sql` is.


def read_times(connection: Connection, column: str, time_format: str | None) -> Times:
    time_format = time_format and time_format.replace("%z %Z", "%z")
    if time_format in (None, "iso") or str(time_format).endswith(("%z", "%Z", "%Z %Y")):
        _settle_zones(connection, column)
    some = "SELECT time FROM cells WHERE time IS NOT NULL ORDER BY hash(row) LIMIT 20000"
    connection.execute(f"CREATE TABLE {_SAMPLE} AS {some}")
    return _given(connection, time_format) if time_format else _found(connection, column)


def in_zones(connection: Connection, column: str, moment: str) -> str:
    """SQL for `moment`, with each local time read in its row's `zone`. An empty zone makes it unreadable."""
    local, offset = f"regexp_full_match(time, '{LOCAL_TIME}')", f"regexp_extract(zone, '{_BY_OFFSET}', "
    named = f"SELECT name FROM pg_timezone_names() WHERE contains(name, '/') OR name IN {_CLEAR_ZONES}"
    unclear = f"FROM cells WHERE {local} AND zone <> '' AND {offset}0) = '' AND zone NOT IN ({named}) LIMIT 1"
    for (zone,) in connection.sql(f"SELECT zone {unclear}").fetchall():
        raise InputError(f"{column} has the zone {zone[:40]!r}; write one such as Europe/London, or +01:00")
    minutes = f"({offset}1) || '1')::BIGINT * (60 * {offset}2)::BIGINT + ('0' || {offset}3))::BIGINT)"
    return f"""CASE WHEN NOT {local} THEN {moment} WHEN {offset}0) <> '' THEN {moment} - {minutes} * 60000000
        WHEN zone <> '' THEN epoch_us(timezone(zone, make_timestamp({moment}))) END"""


def coarse_times(connection: Connection, column: str, kind: str) -> list[str]:
    """A 32-bit float has 7 digits, and its times may since have been saved as anything."""
    [(present, distinct, narrow, rounded, dated)] = connection.sql(
        rf"""SELECT count(*), count(DISTINCT n), count(*) FILTER (TRY_CAST(n AS FLOAT) = n AND n > 1e8),
            count(*) FILTER (regexp_full_match(time, '\d\.\d{{5,7}}[eE]\+?\d+')), sum(n % 3600 = 0)
        FROM (SELECT time, TRY_CAST(time AS DOUBLE) AS n FROM {_SAMPLE})"""
    ).fetchall()
    coarse = 2 * max(rounded, narrow * (kind == "float" or (distinct > 2 and dated < present))) > present
    return [f"{column} has been a 32-bit float, exact only to 128 s; ties keep the rows' order"] * coarse


def _settle_zones(connection: Connection, column: str) -> None:
    """Go and JavaScript name the zone after its offset. A name alone must mean one offset: BST has two."""
    if not connection.sql("FROM cells WHERE contains(time, ' ') LIMIT 1").fetchall():
        return
    has = "WHERE if(contains(time, ' '), regexp_matches(time, '{}'), false)".format
    after = r"(:\d\d[.\d]* ?(?:GMT)?[-+]\d\d:?\d\d) (\(.*\)|([A-Z]+|[-+]\d+)( m=\S+)?)$"
    connection.execute(rf"UPDATE copied SET time = regexp_replace(time, '{after}', '\1') {has(after)}")
    found = f"SELECT regexp_extract(time, '{_ZONE}', 1), min(time) FROM cells {has(_ZONE)} GROUP BY 1"
    for zone, example in sorted(connection.sql(found).fetchall()):
        if hours := _OTHER_ZONES.get(zone.upper()):
            connection.execute(f"UPDATE copied SET time = replace(time, '{zone}', 'GMT{hours:+03}:00')")
        elif zone.upper() not in _CLEAR_ZONES:
            advice = "write its offset instead, such as +01:00"
            raise InputError(f"{column} has {example!r}, and the zone name {zone} is ambiguous; {advice}")


def _given(connection: Connection, time_format: str) -> Times:
    unit = _SHORT_UNITS.get(time_format, time_format)
    if unit in UNITS:
        return Times(_number("time", list(UNITS).index(unit)), unit, slow=False)
    if time_format == "excel":
        seconds = f"round((TRY_CAST(replace(time, ',', '.') AS DOUBLE) - {_EXCEL_1970}) * 86400)"
        return Times(f"TRY_CAST({seconds} * 1e6 AS BIGINT)", "spreadsheet days")
    if time_format == "iso":
        return Times(f"coalesce({_IN_UTC}, {_text(_UNAMBIGUOUS)})", "ISO 8601")
    whole = time_format.replace("%S.%f", "%S")  # Many writers leave out a fraction of zero.
    patterns = dict.fromkeys((time_format, whole, whole.replace("%S", "%S.%f")))
    sql = f"coalesce({', '.join(f'epoch_us(try_strptime(time, {literal(p)}))' for p in patterns)})"
    try:
        connection.sql(f"SELECT {sql} FROM cells LIMIT 0").fetchall()
    except duckdb.Error as error:
        raise InputError(f"--time-format {time_format!r} has a % code that is not known") from error
    if "%" not in time_format:
        raise InputError(
            f"--time-format must be s, ms, us, ns, iso, excel or a pattern with %, not {time_format!r}"
        )
    return Times(sql, time_format)


def _found(connection: Connection, column: str) -> Times:
    [(present, numbers, middle, rounded, days)] = connection.sql(
        rf"""SELECT count(*), count(TRY_CAST(time AS DOUBLE)), median(number) FILTER (isfinite(number)),
            count(*) FILTER (regexp_full_match(time, '\d[.,]\d{{1,5}}E\+\d+')),
            count(*) FILTER (number BETWEEN {_EXCEL_1970} AND {_EXCEL_2100})
        FROM (SELECT time, TRY_CAST(replace(time, ',', '.') AS DOUBLE) AS number FROM {_SAMPLE})"""
    ).fetchall()
    if 2 * rounded > present:
        raise InputError(
            f"{column} holds times such as 1.65088E+12, which a spreadsheet has rounded; export it with all "
            "its digits"
        )
    if days >= 0.99 * present:
        raise InputError(
            f"{column} holds numbers that may be a spreadsheet's dates; "
            "pass --time-format excel if they are, or --time-format s"
        )
    if 2 * numbers > present and (compact := _compact(connection, middle or 0)):
        return compact
    unit = next((name for name, limit in UNITS.items() if abs(middle or 0) < limit), "numbers")
    quick = (
        Times(_number("time"), unit, slow=False)
        if 2 * numbers > present
        else Times(f"coalesce({_IN_UTC}, {_ISO})", "dates", slow=False)
    )
    if not connection.sql(
        f"FROM cells WHERE if(time IS NULL, false, {quick.sql} IS NULL) LIMIT 1"
    ).fetchall():
        return quick
    dates, kind = _date_formats(connection, column)
    grouped = f"regexp_full_match(time, '{_GROUPED}')"
    digits = rf"if({grouped}, regexp_replace(time, '\D', '', 'g'), replace(time, ',', '.'))"
    sql = f"coalesce({_IN_UTC}, {_number('time')}, {_text(dates)}, {_number(digits)})"
    return Times(sql, unit if 2 * numbers > present else kind)


def _compact(connection: Connection, middle: float) -> Times | None:
    """Digits such as 20240531 are dates if nearly all of them can be. As Unix times, few would."""
    pattern = _COMPACT.get(len(str(int(middle))))
    if not pattern or not "1900" <= str(int(middle))[:4] < "2100":
        return None
    sql = f"if(strlen(time) = {len(str(int(middle)))}, epoch_us(try_strptime(time, '{pattern}')), NULL)"
    [(dates, present)] = connection.sql(f"SELECT count({sql}), count(time) FROM {_SAMPLE}").fetchall()
    return Times(sql, pattern) if dates >= 0.9 * present else None


def _date_formats(connection: Connection, column: str) -> tuple[tuple[str, ...], str]:
    """Day first or month first only where the values prove it."""
    [(example, short_year, day_first, month_first, differing)] = connection.sql(
        f"""SELECT min(time), min(time) FILTER (strlen(y) = 2),
            min(time) FILTER (a::INT > 12 AND b::INT <= 12), min(time) FILTER (b::INT > 12 AND a::INT <= 12),
            min(time) FILTER (a::INT <> b::INT)
        FROM (SELECT time, unnest(regexp_extract(time, '{_DAY_AND_MONTH}', ['a', 'b', 'y']))
            FROM cells WHERE if(time LIKE '____-__-__%', false, regexp_matches(time, '{_DAY_AND_MONTH}')))"""
    ).fetchall()
    if example is None:
        return _UNAMBIGUOUS, "dates"
    if day_first and month_first:
        raise InputError(
            f"{column} has the day first in {day_first!r} and the month first in {month_first!r}; "
            "write all its dates one way"
        )
    if short_year or (differing and not day_first and not month_first):
        value = short_year or differing
        mark, year = next(c for c in value if not c.isdigit()), "%y" if short_year else "%Y"
        clock = ("", " %H:%M", " %H:%M:%S")[min(2, value.count(":"))]
        clock = clock.replace("%H", "%I") + " %p" if value.lower().endswith("m") else clock
        raise InputError(
            f"{column} has dates such as {value!r}, which can be read in more than one order; pass "
            f"--time-format '%d{mark}%m{mark}{year}{clock}' or '%m{mark}%d{mark}{year}{clock}'"
        )
    if month_first:
        return ("%m %d %Y", *_UNAMBIGUOUS), "dates, month first"
    return ("%d %m %Y", *_UNAMBIGUOUS), "dates, day first"


def _number(text: str, unit: int | None = None) -> str:
    """`unit` indexes `UNITS`. Without it each value's size decides, since logs do mix units."""
    real, whole = f"TRY_CAST({text} AS DOUBLE)", f"TRY_CAST({text} AS BIGINT)"
    scaled = [
        f"TRY_CAST({real} * 1e6 AS BIGINT)",
        f"TRY_CAST({real} * 1e3 AS BIGINT)",
        whole,
        f"{whole} // 1000",
    ]
    if unit is not None:
        return scaled[unit]
    cases = (
        f"WHEN abs({real}) < {limit:e} THEN {sql}" for limit, sql in zip(UNITS.values(), scaled, strict=True)
    )
    return f"CASE {' '.join(cases)} END"


def _text(dates: tuple[str, ...]) -> str:
    formats = [date + clock for date in dates for clock in _CLOCKS]
    sign, hours, minutes = (f"regexp_extract(time, '{_OFFSET}', {group})" for group in (2, 3, 4))
    offset = f"if({sign} = '-', -60, 60) * (('0' || {hours})::BIGINT * 60 + ('0' || {minutes})::BIGINT)"
    spelled = f"epoch_us(try_strptime({_WORDS}, {formats})) - {offset} * 1000000"
    return rf"coalesce({_ISO}, if(regexp_matches(time, '\d{{4}}'), {spelled}, NULL))"
