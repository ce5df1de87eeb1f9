"""An event file, read once into DuckDB and then offered as histories or as events to store."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np

from ckv_models.errors import InputError
from ckv_offline.files.columns import ReadOptions, choose_columns
from ckv_offline.files.tables import open_table
from ckv_offline.histories import Histories
from ckv_store.events import MAX_ID_BYTES, RESERVED_PREFIX, Event


class EventFile:
    def __init__(self, connection: duckdb.DuckDBPyConnection, path: Path, options: ReadOptions) -> None:
        self._connection = connection
        chosen = choose_columns(open_table(connection, path), options)
        text = {
            role: 'trim(CAST("{}" AS VARCHAR))'.format(name.replace('"', '""'))
            for role, name in chosen.items()
        }
        time = text.get("time", "NULL::VARCHAR")
        number = f"TRY_CAST({time} AS DOUBLE)"
        connection.execute(
            f"""CREATE TABLE events AS SELECT {text["user"]} AS user_id, {text["item"]} AS item_id,
                CASE WHEN {time} IS NULL THEN NULL
                     WHEN {number} IS NULL THEN epoch_us(CAST({time} AS TIMESTAMPTZ))
                     ELSE CAST({number} * if(abs({number}) < 1e11, 1e6, 1e3) AS BIGINT) END AS time,
                coalesce({text.get("event_id", "NULL")}, '') AS event_id,
                coalesce({text.get("type", "NULL")}, '') AS event_type
            FROM source WHERE {text["user"]} <> '' AND {text["item"]} <> ''
                AND NOT starts_with({text["user"]}, '{RESERVED_PREFIX}')"""
        )
        [(rows, longest)] = connection.sql(
            "SELECT count(*), max(greatest(strlen(user_id), strlen(item_id))) FROM events"
        ).fetchall()
        if not rows:
            raise InputError(f"{path} holds no events")
        if longest > MAX_ID_BYTES:
            raise InputError(f"{path} has an id of {longest} bytes; the limit is {MAX_ID_BYTES}")

    def histories(self) -> Histories:
        sql = self._connection.sql
        for role in ("user", "item"):
            sql(
                f"CREATE OR REPLACE TABLE {role}s AS SELECT {role}_id, count(*) AS events,"
                f" (row_number() OVER (ORDER BY {role}_id) - 1)::INTEGER AS number FROM events GROUP BY 1"
            )
        users, items = (sql(f"FROM {table} ORDER BY number").fetchnumpy() for table in ("users", "items"))
        events = sql(
            "SELECT items.number AS item, coalesce(time, 0) AS time FROM events JOIN users USING (user_id)"
            " JOIN items USING (item_id) ORDER BY users.number, events.time, events.rowid"
        ).fetchnumpy()
        ends = np.cumsum(users["events"])
        return Histories(
            users["user_id"].tolist(),
            items["item_id"].tolist(),
            np.asarray(events["item"]),
            np.asarray(events["time"]),
            ends - users["events"],
            ends,
        )

    def events(self, batch_size: int) -> Iterator[list[Event]]:
        """User by user, in order. An event with no id gets one that any overlapping file would give it."""
        cursor = self._connection.execute(
            """SELECT user_id, item_id, time, if(event_id <> '', event_id, left(md5(json_array(
                    user_id, item_id, time, event_type,
                    row_number() OVER (PARTITION BY user_id, item_id, time, event_type ORDER BY rowid)
                )::VARCHAR), 24)), event_type
            FROM events ORDER BY user_id, time, rowid"""
        )
        while rows := cursor.fetchmany(batch_size):
            yield [Event(*row) for row in rows]


@contextmanager
def read_events(path: Path, options: ReadOptions | None = None) -> Iterator[EventFile]:
    with tempfile.TemporaryDirectory() as spill:
        config: dict = {"temp_directory": spill, "autoinstall_known_extensions": False}
        with duckdb.connect(config=config) as connection:
            try:
                connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
                yield EventFile(connection, path, options or ReadOptions())
            except duckdb.Error as error:
                raise InputError(f"cannot read {path}: {str(error).splitlines()[0]}") from error


def read_histories(path: Path, options: ReadOptions | None = None) -> Histories:
    with read_events(path, options) as file:
        return file.histories()
