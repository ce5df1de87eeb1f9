"""A pandas, Polars or Arrow table in the place of a file. None of those libraries is imported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckv_offline.files.sql import Connection


@dataclass(frozen=True, eq=False)
class Frame:
    table: Any
    name: str = "the table"  # For messages.

    def __str__(self) -> str:
        return self.name


Source = Path | Frame


class _Stream:
    """Given a Polars table itself, DuckDB would need pyarrow."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._table.__arrow_c_stream__(requested_schema)


def is_table(value: object) -> bool:
    """Not a column, nor a stream, which cannot be read twice."""
    named = any(hasattr(type(value), name) for name in ("columns", "column_names"))
    return named and hasattr(value, "__len__") and (_is_pandas(value) or hasattr(value, "__arrow_c_stream__"))


def _is_pandas(table: object) -> bool:
    return hasattr(type(table), "reset_index")


def register(connection: Connection, frame: Frame) -> tuple[str, bool]:
    """A query for its rows, and whether its columns have names. An index with a name is a column too."""
    table, named = frame.table, True
    if _is_pandas(table):
        if levels := [name for name in table.index.names if name is not None and name not in table.columns]:
            table = table.reset_index(levels)
        named = any(isinstance(name, str) for name in table.columns)
        connection.execute(f"SET pandas_analyze_sample = {max(1, len(table))}")  # Objects may be of any type.
    connection.register("frame", table if _is_pandas(table) else _Stream(table))
    return "FROM frame", named
