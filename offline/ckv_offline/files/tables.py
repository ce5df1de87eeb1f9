"""Opens a delimited, Parquet or JSON file as a DuckDB view named `source`."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb
from duckdb.sqltypes import DuckDBPyType

from ckv_models.errors import InputError
from ckv_offline.files.delimited import read_delimited
from ckv_offline.files.options import ReadOptions
from ckv_offline.files.sql import Connection, identifier, literal, one_file

_UNREAD = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet; save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2; unpack it, or use gzip",
}


@dataclass(frozen=True)
class Table:
    types: dict[str, DuckDBPyType]  # Of each column, in order.
    delimited: bool
    has_header: bool  # Without one, the columns are `column 1`, `column 2` and so on.

    @property
    def columns(self) -> list[str]:
        return list(self.types)


def open_table(connection: Connection, path: Path) -> list[str]:
    """Returns the columns' names."""
    return open_source(connection, path, ReadOptions()).columns


def open_source(connection: Connection, path: Path, options: ReadOptions) -> Table:
    """A directory is read as the Parquet files under it."""
    delimited = None
    with explained(path):
        start, gzipped = (b"PAR1", False) if path.is_dir() else _first_bytes(path)
        if start.startswith(b"PAR1"):
            query = _parquet(path)
        elif start.removeprefix(b"[").lstrip().startswith((b'{"', b"{ ", b"{\r", b"{\n", b"{}")):
            query = _json(connection, path, gzipped)
        elif re.search(rb'^\{".*":.*\}\r?\n\{"', start, re.MULTILINE):
            raise InputError(f"{path} has text before its JSON records; remove it")
        else:
            delimited = read_delimited(path, gzipped, options)
            query = delimited.query
        relation = connection.sql(query)
        selected = ", ".join(map(_flattened, relation.columns, relation.types))
        connection.execute(f"CREATE OR REPLACE VIEW source AS SELECT {selected} FROM ({query})")
        relation = connection.sql("FROM source")
    types = dict(zip(relation.columns, relation.types, strict=True))
    return Table(types, delimited is not None, delimited is None or delimited.has_header)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns a failure to read `path` into one line."""
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    except duckdb.Error as error:
        reason = str(error).splitlines()[0].partition("Error: ")[2] or str(error).splitlines()[0]
        if "not utf-8 encoded" in str(error):
            reason = f"line {reason.rpartition(' ')[2]} is not UTF-8 text; save the file as UTF-8"
        raise InputError(f"cannot read {path}: {reason}") from error


def _first_bytes(path: Path) -> tuple[bytes, bool]:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice; save it to a file")
    with open(path, "rb") as file:
        start = file.read(4096)
    if gzipped := start.startswith(b"\x1f\x8b"):
        with gzip.open(path) as unpacked:
            start = unpacked.read(4096)
    for magic, kind in _UNREAD.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {kind}")
    if start.count(0) > len(start) // 20 and not start.startswith(b"PAR1"):
        raise InputError(f"{path} is neither Parquet nor UTF-8 text; save it as UTF-8")
    return start.removeprefix(codecs.BOM_UTF8).lstrip(), gzipped


def _parquet(path: Path) -> str:
    if not path.is_dir():
        return f"FROM read_parquet({one_file(path)}, hive_partitioning = false)"
    parts = [
        part
        for part in sorted(path.rglob("*.parquet"))
        if part.is_file() and not any(name.startswith(("_", ".")) for name in part.relative_to(path).parts)
    ]
    if not parts:
        raise InputError(f"{path} is a directory with no .parquet file in it")
    files = ", ".join(map(one_file, parts))
    return f"FROM read_parquet([{files}], union_by_name = true, hive_types_autocast = false)"


def _json(connection: Connection, path: Path, gzipped: bool) -> str:
    """Keys come from the whole file. Strings stay strings, even if they look like dates or UUIDs."""
    compression = "gzip" if gzipped else "uncompressed"
    file = f"{one_file(path)}, compression = '{compression}', hive_partitioning = false"
    found = connection.sql(
        f"FROM read_json({file}, records = true, sample_size = -1, field_appearance_threshold = 0,"
        " map_inference_threshold = -1, maximum_depth = 3)"
    )
    types = map(_as_written, found.types)
    columns = ", ".join(f"{literal(n)}: {literal(t)}" for n, t in zip(found.columns, types, strict=True))
    return f"FROM read_json({file}, records = true, columns = {{{columns}}})"


def _as_written(kind: DuckDBPyType) -> str:
    if kind.id == "struct":
        return f"STRUCT({', '.join(f'{identifier(n)} {_as_written(_type(t))}' for n, t in kind.children)})"
    if kind.id == "list":
        return f"{_as_written(_type(kind.children[0][1]))}[]"
    return "DOUBLE" if kind.id == "double" else "VARCHAR"


def _type(child: object) -> DuckDBPyType:
    assert isinstance(child, DuckDBPyType)
    return child


def _flattened(name: str, kind: DuckDBPyType) -> str:
    """A nested field becomes a column such as `user.id`."""
    if kind.id != "struct":
        return identifier(name)
    return ", ".join(
        f"{identifier(name)}.{identifier(field)} AS {identifier(f'{name}.{field}')}"
        for field, _ in kind.children
    )
