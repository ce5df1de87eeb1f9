"""The names that columns usually have, from the most telling."""

import re

from collectivekv._columns import USUAL_NAMES as USUAL_NAMES
from collectivekv._columns import plain as plain
from collectivekv._columns import usual as usual

MISSING = ("", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n", "-")
REFORMATTED = r"\d+[.,]0|\d[.,]\d+E\+\d+|\d{1,3}(,\d{3})+"  # Ids, by pandas or a spreadsheet.
HISTORY = re.compile(r"(?i)^hist(ory|_|$)|history$|^prev(ious)?_?items|(item|_id)s?_?(list|seq(uence)?)(:|$)")
ZONE = r".*(timezone|(utc|gmt)offset).*|.*tz(name|id|offset|info)?|zone"
VISITOR = r".*(pseudo|anon|anonymous|cookie|device|distinct|visitor|session|user|client)(id)?"
_STEP = (
    r"(order|visit|event|hit|action|interaction|click|play|session|basket|trip|step|sort|seq|sequence)"
    r"(number|num|no|index|idx|position|pos|seq|sequence|order|step)|seq|sequence|step|order|turn|hour"
)
_PLACE = r"position|pos|rank|index|idx|t|day|week(no)?|period|round|.*cartorder"


def element(name: str) -> set[str]:
    """What one value of a list or record may be called: `item_ids` and `items.id` hold an `itemid`."""
    path = [re.sub(r"(s|s?list|s?seq|sequence|history)$", "", plain(key)) for key in name.split(".")]
    return {plain(name.rpartition(".")[2]), path[-1], "".join(path[-2:])}


def holding(columns: list[str], names: tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(column for name in names for column in columns if name in element(column)))


def steps(columns: list[str], timed: bool) -> list[str]:
    """Those that may number a user's events. Beside times, a `position` is only a place on a page."""
    patterns = (_STEP,) if timed else (_STEP, _PLACE)
    return [name for p in patterns for name in columns if re.fullmatch(p, plain(name.rpartition(".")[2]))]


def label_name(column: str) -> str:
    """How an event type names the label that came from this column."""
    return re.sub(r"[^a-z0-9]+", "_", column.lower().partition(":")[0]).strip("_") or "label"
