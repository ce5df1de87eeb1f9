"""An event file, read once into DuckDB and then offered as histories or as events to store."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories
from ckv_offline.files.batching import Batches
from ckv_offline.files.categories import categories_in
from ckv_offline.files.click_columns import context_in, with_carried_label
from ckv_offline.files.columns import choose_columns
from ckv_offline.files.frames import Source
from ckv_offline.files.options import ReadOptions
from ckv_offline.files.sql import Connection, literal, scratch_database
from ckv_offline.files.staging import BY_RULE, REASONS, stage
from ckv_offline.files.summary import Summary, summarise
from ckv_offline.files.tables import explained, open_source
from ckv_offline.files.watching import Towards, watched
from ckv_store.batches import EventBatch
from ckv_store.events import Event

if TYPE_CHECKING:
    from ckv_offline.data.impressions import Impressions

log = logging.getLogger(__name__)

_BATCH_EVENTS = 5000
_TYPES = 255  # Rarer spellings count as no type.


class EventFile:
    def __init__(self, connection: Connection, path: Source, options: ReadOptions, towards: Towards) -> None:
        self._connection, self._path = connection, path
        table = open_source(connection, path, options)
        self._options = options = with_carried_label(connection, table, options)
        self._columns = choose_columns(connection, table, options)
        self._table = self._columns.table
        self._staged = stage(connection, self._columns, options, towards)
        self.rules = self._staged.rules
        self._order = "time, tie, row" if "order" in self._columns.roles else "time, row"
        connection.execute("CREATE VIEW events AS SELECT * FROM rows WHERE skip = 0")
        if not connection.sql("FROM events LIMIT 1").fetchall():
            [(skip,)] = connection.sql("SELECT mode(skip) FROM rows").fetchall()
            why = f": its rows are skipped ({REASONS[skip - 1]})" if skip else ""
            raise InputError(f"{path} holds no events{why}")
        towards(1)
        self._number_ids("events")

    def _number_ids(self, view: str, prefix: str = "") -> None:
        for role in ("user", "item"):
            self._connection.execute(
                f"CREATE OR REPLACE TABLE {prefix}{role}s AS SELECT {role}_id, count(*) AS events,"
                f" (row_number() OVER (ORDER BY {role}_id) - 1)::INTEGER AS number FROM {view} GROUP BY 1"
            )

    @cached_property
    def summary(self) -> Summary:
        with explained(self._path):
            return summarise(self._connection, self._columns, self._staged)

    def histories(self) -> Histories:
        sql = self._connection.sql
        with explained(self._path), watched(self._connection, "sorting") as towards:
            users = sql("SELECT user_id, events FROM users ORDER BY number").fetchnumpy()
            item_ids = sql("SELECT item_id FROM items ORDER BY number").fetchnumpy()["item_id"]
            found = sql(f"SELECT type FROM events GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT {_TYPES}")
            spellings = [spelling for (spelling,) in found.fetchall()]
            place = f"coalesce(list_position([{', '.join(map(literal, spellings))}], type), 0)::UTINYINT"
            towards(1)
            events = sql(
                f"SELECT items.number AS item, coalesce(time, 0) AS moment, {place} AS place FROM events"
                f" JOIN users USING (user_id) JOIN items USING (item_id) ORDER BY users.number, {self._order}"
            ).fetchnumpy()
        names, places = np.unique(["", *map(str.casefold, spellings)], return_inverse=True)
        ends = np.cumsum(users["events"])
        return Histories(
            users["user_id"].tolist(),
            item_ids.tolist(),
            np.asarray(events["item"]),
            np.asarray(events["moment"]),
            ends - users["events"],
            ends,
            self.rules,
            types=places.astype(np.uint8)[events["place"]] if any(spellings) else None,
            type_names=tuple(names.tolist()),
        )

    def impressions(self, category_col: str | None = None) -> "Impressions":
        """Every labelled row of a type that counts. A row that carries no label is history and no more."""
        from ckv_offline.data.impressions import Impressions, Labels  # Nothing else here needs torch.

        sql, timed = self._connection.sql, self._staged.time_kind is not None
        if not timed and "order" in self._columns.roles:
            raise InputError(
                "without times, impressions are split by their rows' order; pass --order-col none"
            )
        with explained(self._path), watched(self._connection, "sorting") as towards:
            self._connection.execute(
                "CREATE OR REPLACE VIEW shown AS SELECT * FROM rows"
                f" WHERE skip = 0 OR (skip = {len(REASONS)} AND labelled)"
            )
            self._number_ids("shown", "shown_")
            user_ids, item_ids = (
                sql(f"FROM shown_{role}s ORDER BY number").fetchnumpy()[f"{role}_id"].tolist()
                for role in ("user", "item")
            )
            towards(1)
            rows = sql(
                f"""SELECT u.number AS user, i.number AS item, {"time" if timed else "row"} AS time,
                    skip = 0 AS counts, labelled, row FROM shown JOIN shown_users u USING (user_id)
                JOIN shown_items i USING (item_id) ORDER BY 1, {self._order}"""
            ).fetchnumpy()
            categories = categories_in(
                self._connection, self._table, self._columns.roles["item"], category_col
            )
            by_row = context_in(self._connection, self._table, self._columns, self._options)
        columns = {name: np.asarray(column) for name, column in rows.items()}
        context = {
            name: Labels(values, numbers[columns["row"]]) for name, (values, numbers) in by_row.items()
        }
        found = Impressions.from_rows(user_ids, item_ids, columns, self.rules, categories, timed, context)
        if found.clicked.all():
            raise InputError(
                f"every labelled row of {self._path} is a click, as the rule counts {self.rules.describe()}; "
                "a click model needs the other impressions too, or a higher --min-label"
            )
        return found

    def events(self, batch_size: int, keep_all: bool = False) -> Iterator[list[Event]]:
        """User by user, in order. `keep_all` includes the events that the rule leaves out.

        An event with no id gets one that any overlapping file would give it, under any rule.
        """
        with explained(self._path):
            cursor = self._connection.cursor()
            with watched(cursor, "sorting") as towards:
                towards(1)
                cursor.execute(
                    f"""SELECT user_id, item_id, time, if(event_id <> '', event_id,
                        left(md5(json_array(user_id, item_id, time, kind, n)::VARCHAR), 24)), event_type
                    FROM (SELECT *,
                            row_number() OVER (PARTITION BY user_id, item_id, time, kind ORDER BY row) AS n
                        FROM ({self._sound(keep_all)}))
                    WHERE stored ORDER BY user_id, {self._order}"""
                )
                rows = cursor.fetchmany(batch_size)
            while rows:
                yield [*map(Event._make, rows)]
                rows = cursor.fetchmany(batch_size)

    def batches(self, keep_all: bool = False) -> Iterator[EventBatch]:
        """The same events, as a store loads them fastest."""
        if "event_id" in self._columns.roles:
            yield from map(EventBatch.of, self.events(_BATCH_EVENTS, keep_all))
            return
        with explained(self._path):
            self._connection.execute(f"CREATE OR REPLACE VIEW sound AS {self._sound(keep_all)}")
            prefix = "sound_" * bool(self._connection.sql("FROM sound WHERE skip > 0 LIMIT 1").fetchall())
            if prefix:
                self._number_ids("sound", prefix)
            present = ["time"] * bool(self._staged.time_kind) + ["tie"] * ("order" in self._columns.roles)
            yield from Batches(self._connection, prefix, present)

    def count(self, keep_all: bool = False) -> int:
        """Of the events to store."""
        [(count,)] = self._connection.sql(
            f"SELECT count(*) FROM ({self._sound(keep_all)}) WHERE stored"
        ).fetchall()
        return count

    def _sound(self, keep_all: bool) -> str:
        """The rows that are events, whether or not they count. `kind` is the type in a derived id."""
        non_click = f"{self._options.keeps_non_clicks} AND skip = {len(REASONS)} AND labelled"
        return f"""SELECT *, {"type" if self._columns.typed_ids else "''"} AS kind,
            skip = 0 OR {keep_all} OR ({non_click}) AS stored FROM rows WHERE skip = 0 OR skip >= {BY_RULE}"""


@contextmanager
def read_events(path: Source, options: ReadOptions | None = None) -> Iterator[EventFile]:
    with scratch_database() as connection:
        with explained(path), watched(connection, f"reading {path.name}") as towards:
            file = EventFile(connection, path, options or ReadOptions(), towards)
        yield file


def read_histories(path: Source, options: ReadOptions | None = None) -> Histories:
    with read_events(path, options) as file:
        return file.histories()


def read_log(path: Source, options: ReadOptions) -> Histories:
    """Also logs what was read."""
    with read_events(path, options) as file:
        log.info(file.summary.describe())
        return file.histories()
