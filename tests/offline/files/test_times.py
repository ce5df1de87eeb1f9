import re

import pytest

from ckv_models.errors import InputError
from ckv_offline.data.moments import parse_moment, show_moment
from ckv_offline.files.event_file import read_histories
from ckv_offline.files.options import ReadOptions

DAY = 1717113600 * 10**6  # 2024-05-31
MOMENT = DAY + (14 * 3600 + 5 * 60) * 10**6


@pytest.fixture
def times(tmp_path):
    def times(*values, time_format=None):
        path = tmp_path / "events.tsv"
        path.write_text("user\titem\ttime\n" + "".join(f"{i:03}\tx\t{v}\n" for i, v in enumerate(values)))
        return read_histories(path, ReadOptions(time_format=time_format)).times.tolist()

    return times


def test_numbers_and_unambiguous_dates_may_be_mixed(times):
    spellings = [
        *("1717164300", "1717164300.0", "1717164300,0", "1.7171643e9", "1,717,164,300", "1717164300000"),
        *("1717164300000000", "1717164300000000999", "2024-05-31T14:05:00Z", "2024-05-31 14:05"),
        *("2024-05-31T16:05:00.000+02:00", "2024-05-31 16:05:00 +0200", "2024/5/31 14:05:00 UTC"),
        *("2024.05.31 14:05", "20240531T140500Z", "2024-05-31 02:05:00 PM", "31-May-2024 14:05"),
        *("May 31st, 2024 2:05 PM", "Fri, 31 May 2024 14:05:00 GMT"),
    ]
    assert dict(zip(spellings, times(*spellings), strict=True)) == dict.fromkeys(spellings, MOMENT)


def test_microseconds_are_exact(times):
    assert times("1717164300.000001", "1717164300000001", "1717164300000001999") == [MOMENT + 1] * 3


@pytest.mark.parametrize(
    "value, expected", [("20240531", DAY), ("202405311405", MOMENT), ("20240531140500", MOMENT)]
)
def test_compact_dates_are_not_unix_times(times, value, expected):
    assert times(value) == [expected]


def test_one_date_settles_the_order_of_day_and_month_for_all(times):
    june_first = DAY + 86_400 * 10**6
    assert times("01/06/2024", "31/05/2024 14:05") == [june_first, MOMENT]
    assert times("06/01/2024", "5/31/2024 2:05 PM") == [june_first, MOMENT]


@pytest.mark.parametrize(
    "values, message",
    [
        (["01/06/2024", "02/06/2024"], "--time-format '%d/%m/%Y' or '%m/%d/%Y'"),
        (["01.06.2024 10:00"], "--time-format '%d.%m.%Y %H:%M' or '%m.%d.%Y %H:%M'"),
        (["31/05/24"], "--time-format '%d/%m/%y'"),
        (["31/05/2024", "05/31/2024"], "write all its dates one way"),
        (["1717164300", "yesterday"], "row 2 has 'yesterday' in time"),
        (["2024-02-30"], "cannot be read as a time"),
        (["1e30", "inf", "infinity"], "3 such rows"),
        (["1.71716E+12"], "a spreadsheet has rounded"),
        (["45443.58681"], "pass --time-format excel"),
        (["14:05:00"], "only times of day"),
    ],
)
def test_an_unclear_time_is_never_guessed(times, values, message):
    with pytest.raises(InputError, match=re.escape(message)):
        times(*values)


def test_a_given_format_decides(times):
    assert times("05/06/24", time_format="%d/%m/%y") == [DAY + 5 * 86_400 * 10**6]
    assert times("20240531", time_format="ms") == [20240531_000]
    assert times("45443.58681", time_format="excel") == [MOMENT]
    for wrong in ("%Q", "dd/mm/yyyy"):
        with pytest.raises(InputError, match="--time-format"):
            times("05/06/24", time_format=wrong)


def test_a_date_column_joins_a_time_of_day(tmp_path):
    (tmp_path / "e.csv").write_text("user,item,date,time\n1,2,2024-05-31,14:05\n")
    assert read_histories(tmp_path / "e.csv").times.tolist() == [MOMENT]


def test_a_typed_moment_means_what_it_would_in_a_file():
    for text in ("2024-05-31T14:05:00Z", "2024-05-31 16:05+02:00", "2024-05-31 14:05", "1717164300000"):
        assert parse_moment(text, "until") == MOMENT
    assert parse_moment("20240531", "until") == DAY
    assert parse_moment(show_moment(MOMENT + 1), "until") == MOMENT + 1
    with pytest.raises(InputError, match="until must be a time"):
        parse_moment("01/06/2024", "until")


def test_a_zone_counts_by_its_offset_or_by_a_name_that_has_only_one(times):
    spellings = [
        *(
            "2024-05-31 14:05:00 +0000 UTC",
            "2024-05-31 22:05:00.0 +0800 CST m=+0.51",
            "2024-05-31 10:05:00 EDT",
        ),
        *("2024-05-31 17:05:00 +0300 +03", "Fri May 31 2024 15:05:00 GMT+0100 (British Summer Time)"),
        *("2024-05-31 16:05:00 CEST", "31 May 2024 7:05 AM PDT", "2024-05-31 15:05:00 Europe/London"),
    ]
    assert dict(zip(spellings, times(*spellings), strict=True)) == dict.fromkeys(spellings, MOMENT)
    named = ("31.05.24 16:05 CEST", "31.05.24 14:05 UTC")
    assert times(*named, time_format="%d.%m.%y %H:%M %Z") == [MOMENT] * 2


@pytest.mark.parametrize("time_format", [None, "iso", "%Y-%m-%d %H:%M:%S %Z"])
@pytest.mark.parametrize("zone", ["BST", "IST", "CST", "ast"])
def test_a_zone_name_with_several_meanings_is_refused(times, zone, time_format):
    with pytest.raises(InputError, match=f"the zone name {zone} is ambiguous; write its offset"):
        times(*["2024-05-31 14:05:00 GMT"] * 200, f"2024-05-31 15:05:00 {zone}", time_format=time_format)


@pytest.mark.parametrize("seconds", ["%S", "%S.%f"])
def test_a_patterns_fraction_is_optional(times, seconds):
    values = ("31/05/24 14:05:00", "31/05/24 14:05:00.5")
    assert times(*values, time_format=f"%d/%m/%y %H:%M:{seconds}") == [MOMENT, MOMENT + 500_000]


@pytest.mark.parametrize(
    "time, coarse",
    [("t::FLOAT", True), ("t::FLOAT::DOUBLE::BIGINT", True), ("t", False), ("t // 86400 * 86400", False)],
)
def test_times_that_have_been_32_bit_floats_are_read_as_held_with_a_warning(log, time, coarse):
    rows = "(SELECT 1717164301 + 99991 * range AS t FROM range(4))"
    log.write(f"SELECT 1 AS user, t AS item, {time} AS ts FROM {rows}").read()
    assert ("32-bit float" in log.notes) == coarse
    assert not coarse or log.events[0].time == 1717164288 * 10**6


def minutes(log):
    return [(event.time // 10**6 - 1_714_521_600) // 60 for event in log.events]  # Of 1 May 2024.


@pytest.mark.parametrize(
    "header, rows",
    [
        ("time,timezone", ("2024-05-01 09:00:00,America/New_York", "2024-05-01 14:00:00,Europe/Berlin")),
        ("time,utc_offset", ("2024-05-01T09:00,-04:00", "2024-05-01T17:30,+0530")),
        ("date,time,User TZ", ("1 May 2024,9:00 AM,UTC-4", "1 May 2024,9:00 PM,JST")),
        ("ts,context.timezone", ("20240501090000,US/Eastern", "20240501120000,UTC")),
        ("time,tz", ("2024-05-01 09:00:00,America/New_York", "2024-05-01 12:00:00+00:00,Asia/Tokyo")),
    ],
)
def test_local_times_beside_a_zone_are_asked_about(log, header, rows):
    log.write("user,item,{}\nann,later,{}\nann,sooner,{}\n".format(header, *rows))
    assert log.follow() == [{"ann": "sooner later"}, {"ann": "later sooner"}]
    log.read(zone_col=header.split(",")[-1])
    assert minutes(log) == [12 * 60, 13 * 60]


@pytest.mark.parametrize(
    "content",
    [
        "user,item,time,timezone\nann,a,2024-05-01T12:00:00Z,Asia/Tokyo\n",
        "user,item,time,timezone\nann,a,2024-05-01 14:00:00+02:00,Asia/Tokyo\n",
        "user,item,time,timezone\nann,a,1714564800,Asia/Tokyo\n",
        "user,item,time,timezone\nann,a,2024-05-01 12:00:00,UTC\n",
        "user,item,time,tz,zone\nann,a,2024-05-01 12:00:00,+00:00,garden\n",
        "user,item,time (UTC),timezone\nann,a,2024-05-01 12:00:00,Asia/Tokyo\n",
        "SELECT 1 AS user, 2 AS item, TIMESTAMPTZ '2024-05-01 12:00:00Z' AS ts, 'Asia/Tokyo' AS tz",
    ],
)
def test_a_zone_beside_times_that_are_not_local_changes_nothing(log, content):
    log.write(content).read()
    assert minutes(log) == [12 * 60]


@pytest.mark.parametrize("zone", ["BST", "120", "Mars/Olympus", "+25:00"])
def test_an_unclear_zone_is_refused(log, zone):
    log.write(f"user,item,time,tz\nann,a,2024-05-01 12:00:00,{zone}\n")
    assert "--zone-col tz" in log.refusal()
    assert f"has the zone {zone!r}" in log.refusal(zone_col="tz")


@pytest.mark.parametrize("blank", ["", "NULL"])
def test_times_that_begin_after_the_first_rows_are_found(log, blank):
    def write(header, untimed, times):
        rows = [f"u{n % 9},i{n},{untimed}\n" for n in range(2100)]
        rows += [f"ann,{item},{time}\n" for item, time in zip("ba", times, strict=True)] * 1100
        return log.write(header + "".join(rows))

    expected = {"ann": " ".join("a" * 1100 + "b" * 1100)}
    timed, untimed = write("user,item,seen\n", blank, (1714564802, 1714564801)).follow()
    assert timed == expected and untimed["ann"].startswith("b a b")
    clocks = ("2024-05-01,12:00:02", "2024-05-01,12:00:01")
    assert write("user,item,date,time\n", f"{blank},{blank}", clocks).read() == expected
    write("", blank, (1714564802, 1714564801))
    assert log.read() == expected if blank else "name them all in a header" in log.refusal()


def test_a_spreadsheets_times_are_local_too(log):
    log.write("user,item,time,tz\nann,a,45413.5,+02:00\n").read(time_format="excel", zone_col="tz")
    assert minutes(log) == [10 * 60]
