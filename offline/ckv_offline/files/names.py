"""The names that columns usually have, from the most telling."""

import re

SESSION_NAMES = ("sessionid", "session")
USUAL_NAMES = {
    "user": (
        *("userid", "user", "customerid", "customer", "visitorid", "reviewerid", "memberid", "accountid"),
        *("clientid", "uid", *SESSION_NAMES),
    ),
    "item": (
        *("itemid", "item", "movieid", "productid", "videoid", "articleid", "trackid", "songid", "bookid"),
        *("contentid", "businessid", "asin", "sku", "isbn", "iid", "movie", "product"),
    ),
    "time": (
        *("timestamp", "timestampms", "eventtimestamp", "eventtime", "timems", "unixtime", "unixreviewtime"),
        *("ts", "datetime", "time", "occurredat", "createdat", "eventdate", "date"),
    ),
    "type": ("eventtype", "event", "eventname", "behaviortype", "actiontype", "action"),
    "label": ("label", "isclick", "clicked", "click", "rating", "overall"),
    "order": ("timeframe",),
}


def plain(name: str) -> str:
    """`User ID`, `userId` and RecBole's `user_id:token` are all `userid`."""
    return re.sub(r":(token|float)\w*|\(.*\)|[\W_]", "", name[:200].lower())


def usual(columns: list[str], names: tuple[str, ...]) -> list[str]:
    return [column for name in names for column in columns if plain(column) == name]


def label_name(column: str) -> str:
    """How an event type names the label that came from this column."""
    return re.sub(r"[^a-z0-9]+", "_", column.lower().partition(":")[0]).strip("_") or "label"
