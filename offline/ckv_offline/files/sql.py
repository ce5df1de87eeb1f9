"""Users' names, values and paths as DuckDB SQL, and a database that stays within a memory budget."""

import glob
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb

from ckv_models.errors import InputError

Connection = duckdb.DuckDBPyConnection

_SPACES = " \t\u00a0"
_EXACT_UP_TO = {"double": 2**53, "float": 2**24}
_MEMORY = "850MB"
_MOST_THREADS = 4  # Each needs its own share of the memory.


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def trimmed(text: str) -> str:
    """`trim` is slow, so it runs only on the rare value that needs it."""
    padded = " OR ".join(f"{end}({text}, '{space}')" for end in ("prefix", "suffix") for space in _SPACES)
    return f"if({padded}, trim({text}, '{_SPACES}'), {text})"


def number_as_text(name: str, kind: str, exact: bool = False) -> str:
    """A column as an app would send it: the number 7.0 is `7`. `exact` refuses floats that lost digits."""
    column = identifier(name)
    if kind not in ("double", "float", "decimal"):
        return f"decode({column})" if kind == "blob" else f"{column}::VARCHAR"
    large = f"isfinite({column}) AND abs({column}) > {_EXACT_UP_TO.get(kind)}"
    text = f"{column}::VARCHAR"
    if kind in _EXACT_UP_TO:
        message = literal(f"{name} holds floating-point numbers too large to be exact; save it as text")
        text = f"if({large}, {f'error({message})' if exact else f'{column}::DOUBLE::VARCHAR'}, {text})"
    return rf"nullif(regexp_replace({text}, '\.0+$', ''), 'nan')"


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
            connection.execute("SET TimeZone = 'UTC'")
            with suppress(duckdb.InvalidInputException):  # In a notebook without widgets, where it is off.
                connection.execute("SET enable_progress_bar = false")
            yield connection
