"""Opens a delimited, Parquet or JSON Lines file as a DuckDB view named `source`."""

import gzip
from pathlib import Path

import duckdb

from ckv_models.errors import InputError

_UNNAMED_SEPARATORS = ("::", " ")  # DuckDB finds the others by itself.


def open_table(connection: duckdb.DuckDBPyConnection, path: Path) -> list[str]:
    """Returns the columns' names. A file with no header has `column0`, `column1` and so on."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else open(path, "rb") as file:
            start = file.read(4096)
    except (OSError, EOFError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if not start.strip():
        raise InputError(f"{path} is empty")
    if start.startswith(b"PAR1"):
        table = connection.read_parquet(str(path))
    elif start.lstrip().startswith(b"{"):
        table = connection.read_json(str(path), format="newline_delimited")
    else:
        table = connection.read_csv(str(path), all_varchar=True)
        for separator in _UNNAMED_SEPARATORS:
            if len(table.columns) == 1:
                table = connection.read_csv(str(path), all_varchar=True, sep=separator)
        if table.columns[0].isdecimal():
            table = connection.read_csv(str(path), all_varchar=True, header=False)
    table.create_view("source")
    return table.columns
