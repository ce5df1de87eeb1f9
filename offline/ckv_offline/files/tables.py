"""Opens a delimited, Parquet or JSON file, a folder of them, or a table in memory, as the view `source`."""

import codecs
import csv
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import duckdb
from duckdb.sqltypes import DuckDBPyType

from ckv_models.errors import InputError
from ckv_offline.files.delimited import read_delimited
from ckv_offline.files.folders import list_parts, partitions
from ckv_offline.files.frames import Frame, Source, register
from ckv_offline.files.names import MISSING, USUAL_NAMES, plain, usual
from ckv_offline.files.options import ReadOptions
from ckv_offline.files.sql import Connection, identifier, literal, number_as_text, one_file

_RECORDS = 'save one JSON object for each event, as pandas does with orient="records"'
_UNREAD = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet; save it as CSV",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    rb"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    rb"BZh91AY": "compressed with bzip2; unpack it, or use gzip",
    rb"Obj\x01|ORC[^ -~]|ARROW1|SQLite format|\x80[\x02-\x05]|\x93NUMPY|\s*<(\?xml|!DOCTYPE|table|html)": (
        "Avro, ORC, Arrow, SQLite, a pickle, NumPy or markup; save it as Parquet or CSV"
    ),
    rb"(?i)(--.*\n|/\*.*\n|\s)*(insert into|create table|drop table) ": "SQL; export the table as CSV",
    rb"\[?\s*\{\s*u?'": (
        "Python dicts, not JSON; convert it with: python -c 'import ast, json, sys; "
        "[print(json.dumps(ast.literal_eval(line))) for line in sys.stdin]' < FILE > FILE.jsonl"
    ),
    rb'(?!(?s:.*)\n\{)\{\s*(("[^"]*":\s*\{\s*)?"\d+":|"columns":)': f"JSON by column or key; {_RECORDS}",
    rb'(?!(?s:.*)\n\{)\{(\s*"[^"]*":\s*\[[^]{]*\],){12}': f"JSON by key; {_RECORDS}",
    rb'\[\s*\[|\[\s*["\d][^\n]*,[^\n]*\]\r?\n\[': f"JSON arrays without names; {_RECORDS}",
}
_SAMPLE_ROWS, _MOST_SCANS, _IDS = 2000, 3, (*USUAL_NAMES["user"], *USUAL_NAMES["item"])

Sample = dict[str, list[str]]


@dataclass(frozen=True)
class Table:
    query: str
    format: str  # delimited, json or parquet. A table in memory reads as Parquet does.
    has_header: bool = True  # Without one, the columns are `column 1`, `column 2` and so on.
    types: dict[str, DuckDBPyType] = field(default_factory=dict)  # Of each column, in order.
    parts: dict[str, list[str]] = field(default_factory=dict)  # A folder's, with each one's columns.
    ignored: tuple[str, ...] = ()  # The folder's other files.
    opened: tuple[str, ...] = ()  # The columns whose lists have become rows.

    @property
    def columns(self) -> list[str]:
        return list(self.types)

    def is_list(self, name: str) -> bool:
        return self.types[name].id in ("list", "array")

    def require(self, *names: str) -> None:
        """A Parquet file with no users at all is a table of something else, whose rows will be skipped."""
        for part, columns in self.parts.items():
            other = part.endswith(".parquet") and not usual(columns, (plain(names[0]), *USUAL_NAMES["user"]))
            if not other and (lacking := [name for name in names if name not in columns]):
                raise InputError(f"{part} lacks the column {lacking[0]}; add it, or move that file elsewhere")


def open_source(connection: Connection, path: Source, options: ReadOptions) -> Table:
    with explained(path):
        if isinstance(path, Frame):
            query, has_header = register(connection, path)
            table = replace(_flat(connection, query, "parquet"), has_header=has_header)
        else:
            table = (_folder if path.is_dir() else _file)(connection, path, options)
        lacks_user = table.has_header and not (options.user_col or usual(table.columns, USUAL_NAMES["user"]))
        if options.one_user and lacks_user:
            table = replace(table, query=f"SELECT *, 'user' AS user_id FROM ({table.query})")
        return make_source(connection, table)


def make_source(connection: Connection, table: Table) -> Table:
    connection.execute(f"CREATE OR REPLACE VIEW source AS {table.query}")
    relation = connection.sql("FROM source")
    return replace(table, types=dict(zip(relation.columns, relation.types, strict=True)))


def first_rows(connection: Connection, table: Table) -> Sample:
    """And, for columns that are empty in all of those, the first rows in which they are not."""
    cells, rows = "(SELECT coalesce(trim(COLUMNS(*)::VARCHAR), '') FROM source)", list[tuple[str, ...]]()
    wanted, missing = "true", ", ".join(map(literal, MISSING))
    for _ in range(_MOST_SCANS):
        found = connection.sql(f"FROM {cells} WHERE {wanted} LIMIT {_SAMPLE_ROWS}").fetchall()
        rows += [row for row in found if sum(map(bool, row)) > 1]
        sample = {name: [row[i] for row in rows] for i, name in enumerate(table.columns)}
        empty = [i for i, column in enumerate(sample.values(), 1) if {*map(str.lower, column)} <= {*MISSING}]
        if len(found) < _SAMPLE_ROWS or not empty:
            break
        wanted = " OR ".join(f"lower(#{i}) NOT IN ({missing})" for i in empty)
    return sample


def _file(connection: Connection, path: Path, options: ReadOptions) -> Table:
    start, gzipped = _first_bytes(path)
    if start.startswith(b"PAR1"):
        return _flat(connection, f"FROM read_parquet({one_file(path)}, hive_partitioning = false)", "parquet")
    if start.removeprefix(b"[").lstrip().startswith((b'{"', b"{ ", b"{\r", b"{\n", b"{}")):
        return _flat(connection, _json(connection, path, gzipped), "json")
    if re.search(rb'^\{".*":.*\}\r?\n\{"', start, re.MULTILINE):
        raise InputError(f"{path} has text before its JSON records; remove it")
    query, has_header = read_delimited(path, gzipped, options)
    return replace(_flat(connection, query, "delimited"), has_header=has_header)


def _folder(connection: Connection, folder: Path, options: ReadOptions) -> Table:
    """Parts may differ in format, and in their columns' order, spelling and types."""
    parts = list_parts(folder)
    tables = {part: _file(connection, part, options) for part in parts if part.suffix == ".parquet"}
    known = {plain(name) for table in tables.values() for name in table.columns}
    for part in parts:
        with suppress(*(InputError, duckdb.Error) if known else ()):  # Other files may lie beside Parquet.
            if part not in tables and _first_bytes(part)[0] not in (b"", b"[]"):
                table = _file(connection, part, options)
                if not known or len(known & set(map(plain, table.columns))) > 1:
                    tables[part] = table
    ignored = tuple(part.name for part in parts if known and part not in tables)
    if not (parts := [part for part in parts if part in tables]):
        raise InputError(f"{folder} is a directory with no Parquet, delimited or JSON file in it")
    spelled: dict[str, str] = {}
    kinds: dict[str, set[str]] = {}
    for table in tables.values():
        spelled = {plain(name): name for name in table.columns} | spelled
        for name, kind in table.types.items():
            kinds.setdefault(plain(name), set()).add(kind.id)
    queries, columns = [], {}
    for part in parts:
        table, keys, cells = tables[part], partitions(part), {}
        for name, kind in table.types.items():
            mixed = len(kinds[plain(name)]) > 1 and not table.is_list(name)
            shared = name if spelled[plain(name)] in table.types else spelled[plain(name)]
            exact = bool(usual([name], (*_IDS, *USUAL_NAMES["time"] * (kind.id == "float"))))
            cells[shared] = number_as_text(name, kind.id, exact) if mixed else identifier(name)
        cells |= {key: "NULL::VARCHAR" if value is None else literal(value) for key, value in keys.items()}
        selected = ", ".join(f"{sql} AS {identifier(name)}" for name, sql in cells.items())
        queries.append(f"SELECT {selected} FROM ({table.query})")
        columns[str(part)] = list(cells)
    first = tables[parts[0]]
    return Table(" UNION ALL BY NAME ".join(queries), first.format, first.has_header, {}, columns, ignored)


@contextmanager
def explained(path: Source) -> Iterator[None]:
    """Turns a failure to read `path` into one line."""
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    except csv.Error as error:
        raise InputError(f"{path} has a row of more than 2 MiB, or a quote that does not close") from error
    except RuntimeError as error:
        if "conversion error" not in str(error):  # From DuckDB's bindings.
            raise
        raise InputError(f"cannot read {path}: it is damaged (a column's name is not UTF-8)") from error
    except duckdb.Error as error:
        reason = str(error).splitlines()[0].partition("Error: ")[2] or str(error).splitlines()[0]
        reason = f"it is damaged ({reason})" if type(error) is duckdb.Error else reason  # Parquet's decoder.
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
        if re.match(magic, start.removeprefix(codecs.BOM_UTF8)):
            raise InputError(f"{path} is {kind}")
    if start.count(0) > len(start) // 20 and not start.startswith(b"PAR1"):
        raise InputError(f"{path} is neither Parquet nor UTF-8 text; save it as UTF-8")
    return start.removeprefix(codecs.BOM_UTF8).lstrip(), gzipped


def _json(connection: Connection, path: Path, gzipped: bool) -> str:
    """Keys come from the whole file. Strings stay strings, even if they look like dates or UUIDs."""
    compression = "gzip" if gzipped else "uncompressed"
    file = f"{one_file(path)}, compression = '{compression}', hive_partitioning = false"
    found = connection.sql(
        f"FROM read_json({file}, records = true, sample_size = -1, field_appearance_threshold = 0,"
        " map_inference_threshold = -1, maximum_depth = 5)"
    )
    types = map(_as_written, found.types)
    columns = ", ".join(f"{literal(n)}: {literal(t)}" for n, t in zip(found.columns, types, strict=True))
    return f"FROM read_json({file}, records = true, columns = {{{columns}}})"


def _as_written(kind: Any) -> str:
    if kind.id == "struct":
        return f"STRUCT({', '.join(f'{identifier(n)} {_as_written(t)}' for n, t in kind.children)})"
    if kind.id == "list":
        return f"{_as_written(kind.children[0][1])}[]"
    return "DOUBLE" if kind.id == "double" else "VARCHAR"


def _flat(connection: Connection, query: str, format: str) -> Table:
    relation, columns, types = connection.sql(query), {}, {}
    for name, kind in zip(relation.columns, relation.types, strict=True):
        for path, sql, leaf in _fields(name, identifier(name), kind):
            columns[path], types[path] = f"{sql} AS {identifier(path)}", leaf
    return Table(f"SELECT {', '.join(columns.values())} FROM ({query})", format, types=types)


def _fields(name: str, sql: str, kind: Any) -> Iterator[tuple[str, str, DuckDBPyType]]:
    """A nested field becomes a column such as `user.id`, and in a list of records, a column of lists."""
    if kind.id == "struct":
        for key, child in kind.children:
            yield from _fields(f"{name}.{key}", f"struct_extract({sql}, {literal(key)})", child)
    elif kind.id == "list" and (record := kind.children[0][1]).id == "struct":
        for path, inner, leaf in _fields(name, "record", record):
            yield path, f"list_transform({sql}, lambda record: {inner})", duckdb.list_type(leaf)
    else:
        yield name, sql, kind
