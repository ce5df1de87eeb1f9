"""Users' names, values and paths as DuckDB SQL, and a database that stays within a memory budget."""

import glob
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from ckv_models.errors import InputError

Connection = duckdb.DuckDBPyConnection

_SPACES = " \t\u00a0"
_MEMORY = "900MB"
_MOST_THREADS = 4  # Each needs its own share of the memory.


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def trimmed(text: str) -> str:
    """`trim` is slow, so it runs only on the rare value that needs it."""
    padded = " OR ".join(f"{end}({text}, '{space}')" for end in ("prefix", "suffix") for space in _SPACES)
    return f"if({padded}, trim({text}, '{_SPACES}'), {text})"


def one_file(path: Path) -> str:
    """DuckDB reads a path as a pattern, in which a backslash cannot be escaped."""
    name = str(path.absolute())
    pattern = glob.escape(name)
    if pattern != name and "\\" in name:
        raise InputError(f"cannot read {path}: its path has both a backslash and one of * ? [; rename it")
    return literal(pattern)


@contextmanager
def scratch_database() -> Iterator[Connection]:
    """What does not fit in memory spills to a temporary directory."""
    with tempfile.TemporaryDirectory(prefix="ckv-") as spill:
        config: dict = {
            "temp_directory": spill,
            "memory_limit": _MEMORY,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=config) as connection:
            [(threads,)] = connection.sql("SELECT current_setting('threads')").fetchall()
            connection.execute(f"SET threads = {min(threads, _MOST_THREADS)}")
            connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            yield connection
