"""The names that an event log's columns usually have. The client and `ckv` must choose the same ones."""

import re

USUAL_NAMES = {
    "user": (
        *("userid", "user", "customerid", "customer", "visitorid", "reviewerid", "memberid", "accountid"),
        *("clientid", "uid", "sessionid", "session", "userpseudoid"),
    ),
    "item": (
        *("itemid", "item", "movieid", "productid", "videoid", "articleid", "trackid", "songid", "bookid"),
        *("contentid", "businessid", "asin", "sku", "isbn", "iid", "movie", "product"),
        *("aid", "nextitem"),
    ),
    "time": (
        *("timestamp", "timestampms", "eventtimestamp", "eventtime", "timems", "unixtime", "unixreviewtime"),
        *("ts", "datetime", "time", "occurredat", "createdat", "eventdate", "date", "unixtimestamp"),
    ),
    "type": ("eventtype", "event", "eventname", "behaviortype", "actiontype", "action"),
    "label": ("label", "isclick", "clicked", "click", "rating", "overall"),
    "order": ("timeframe",),
}

EXPORTED = ["user_id", "item_id", "timestamp", "event_type", "event_id"]
"""A file with just these columns came from a store, so its ids are exact and its event ids are real."""


def plain(name: str) -> str:
    """`User ID`, `userId` and RecBole's `user_id:token` are all `userid`."""
    return re.sub(r":(token|float)\w*|\(.*\)|[\W_]", "", name[:200].lower())


def usual(columns: list[str], names: tuple[str, ...]) -> list[str]:
    return [column for name in names for column in columns if plain(column) == name]
