"""A moment as a user types it and reads it. Inside, times are Unix microseconds."""

from datetime import UTC, datetime, timedelta

from ckv_models.errors import InputError

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
UNITS = {"seconds": 10**11, "milliseconds": 10**14, "microseconds": 10**17, "nanoseconds": 10**20}
"""A number counts the first of these units that it stays below. Each covers the years 1973 to 5138."""


def parse_moment(text: str, name: str) -> int:
    """ISO 8601, in UTC unless it has an offset, or a whole number of any of the `UNITS`."""
    try:
        moment = datetime.fromisoformat(text) if len(text) == 8 or not text.isdecimal() else None
    except ValueError:
        moment = None
    if moment:
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MICROSECOND
    for power, limit in enumerate(UNITS.values()):
        if text.isdecimal() and len(text) <= 20 and int(text) < limit:
            return int(text) * 10**6 // 1000**power
    raise InputError(f"{name} must be a time such as 2024-05-31T12:00:00Z or 1717156800, not {text!r}")


def show_moment(time: int) -> str:
    return (_EPOCH + time * _MICROSECOND).isoformat().replace("+00:00", "Z")
