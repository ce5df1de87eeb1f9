"""Another system's recommendations: a file of users, items and ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckv_models.errors import InputError
from ckv_offline.files.columns import as_text
from ckv_offline.files.frames import Source
from ckv_offline.files.names import USUAL_NAMES, usual
from ckv_offline.files.options import ReadOptions
from ckv_offline.files.sql import Connection, literal, scratch_database
from ckv_offline.files.tables import Table, explained, open_source

_RANKS, _SCORES = ("rank", "ranking", "position", "pos"), ("score", "prediction")


class Lists(NamedTuple):
    """User by user, best first."""

    users: NDArray[np.int64]
    items: NDArray[np.int64]  # −1 for one that the log lacks.
    ranks: NDArray[np.int64]  # From 0.


def read_lists(source: Source, user_ids: Sequence[str], item_ids: Sequence[str]) -> Lists:
    """Those of these users, with ids as places in the two sequences. An item counts at its best rank."""
    with scratch_database() as connection, explained(source):
        _copy(connection, source, open_source(connection, source, ReadOptions()))
        for name, ids in (("users", user_ids), ("items", item_ids)):
            connection.register(name, {"id": np.array(ids, object), "number": np.arange(len(ids))})
        found = connection.sql(
            """SELECT users.number AS user, coalesce(items.number, -1) AS item,
                (min(rank) - (SELECT least(1, min(rank)) FROM lists))::BIGINT AS rank
            FROM lists JOIN users ON user_id = users.id LEFT JOIN items ON item_id = items.id
            GROUP BY 1, 2, item_id ORDER BY 1, 3"""
        ).fetchnumpy()
        lists = Lists(*map(np.asarray, found.values()))
        if not (lists.items >= 0).any():
            role, ours = ("item", item_ids[0]) if len(lists.users) else ("user", user_ids[0])
            [(theirs,)] = connection.sql(f"SELECT min({role}_id) FROM lists").fetchall()
            raise InputError(
                f"{source} names none of the test's {role}s: it has ids such as {theirs[:60]!r}, "
                f"and the log such as {ours!r}"
            )
    return lists


def _copy(connection: Connection, source: Source, table: Table) -> None:
    """Into the table `lists`. Ranks count from 1, or from 0 if any is 0."""
    user, item, order = _columns(source, table)
    by_score, text = bool(usual([order], _SCORES)), f"coalesce({as_text(table, order)}, '')"
    connection.execute(
        f"""CREATE TABLE given AS SELECT *, TRY_CAST(replace(text, ',', '.') AS DOUBLE) AS value
        FROM (SELECT row_number() OVER () AS row, coalesce({as_text(table, user, True)}, '') AS user_id,
            coalesce({as_text(table, item, True)}, '') AS item_id, {text} AS text FROM source)
        WHERE concat(user_id, item_id, text) <> ''
            AND (user_id, item_id) <> ({literal(user)}, {literal(item)})"""
    )
    sound = "isfinite(value)" if by_score else "value BETWEEN 0 AND 1e15 AND value = floor(value)"
    for row, user_id, item_id, text in connection.sql(
        f"""SELECT row, user_id, item_id, text FROM given
        WHERE user_id = '' OR item_id = '' OR NOT coalesce({sound}, false) ORDER BY row LIMIT 1"""
    ).fetchall():
        problem = f"{text[:60]!r} as its {order}, which must be a {'number' if by_score else 'whole number'}"
        problem = problem if user_id and item_id else f"no {item if user_id else user}"
        raise InputError(f"row {row} of {source} has {problem}")
    rank = (
        "row_number() OVER (PARTITION BY user_id ORDER BY value DESC, row)" if by_score else "value::BIGINT"
    )
    connection.execute(f"CREATE TABLE lists AS SELECT user_id, item_id, {rank} AS rank FROM given")
    if not connection.sql("FROM lists LIMIT 1").fetchall():
        raise InputError(f"{source} holds no recommendations")
    shared = "SELECT user_id, rank FROM lists GROUP BY ALL HAVING min(item_id) <> max(item_id)"
    for user_id, place in connection.sql(f"{shared} ORDER BY ALL LIMIT 1").fetchall():
        raise InputError(f"{source} gives {user_id!r} several items of rank {place}; give each user one list")


def _columns(source: Source, table: Table) -> list[str]:
    if not table.has_header and len(table.columns) == 3:
        return table.columns
    wanted = {"user": USUAL_NAMES["user"], "item": USUAL_NAMES["item"], "rank": _RANKS + _SCORES}
    found = {role: usual(table.columns, names) for role, names in wanted.items()}
    for role, names in found.items():
        if not names:
            listed = ", ".join(table.columns[:30])
            raise InputError(
                f"{source} has no {role} column among {listed}; name them user_id, item_id and rank"
            )
        if table.is_list(names[0]):
            raise InputError(f"{names[0]} of {source} holds lists; give each recommendation its own row")
    return [names[0] for names in found.values()]
