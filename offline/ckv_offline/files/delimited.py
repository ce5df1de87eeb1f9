"""Delimited text: finding its separator and header, and the query that reads it."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from ckv_models.errors import InputError
from ckv_offline.files.names import USUAL_NAMES, plain
from ckv_offline.files.options import ReadOptions
from ckv_offline.files.quoting import LONGEST_ROW, Quoting, find_quoting, open_text, whole_lines
from ckv_offline.files.sql import identifier, literal, one_file

_SEPARATORS = ("::", "\t", ";", ",", "|")
_SPELLED = {"tab": "\t", "\\t": "\t", "space": " "}
_SAMPLE_ROWS, _TITLE_ROWS = 1000, 30
_UNIT = "\x1f"  # Stands in for `::`, as Python's reader takes one character, and for no separator.
_NUMBER_OR_DATE = re.compile(r"[-+]?\d[-+\d\s.,:/TZ]*")
_KNOWN = {name for names in USUAL_NAMES.values() for name in names}
_IDS = {*USUAL_NAMES["user"], *USUAL_NAMES["item"]}


def read_delimited(path: Path, gzipped: bool, options: ReadOptions) -> tuple[str, bool]:
    """The query, and whether there is a header. Cells are text, and an empty one is NULL."""
    csv.field_size_limit(LONGEST_ROW)
    with open_text(path, gzipped) as file:
        sample = whole_lines(file)
    lines = list(islice(io.StringIO(sample, newline=None), _SAMPLE_ROWS))
    separator = _SPELLED.get(options.separator or "", options.separator) or _find_separator(lines)
    if separator != "::" and (len(separator) != 1 or separator in '"\r\n'):
        raise InputError(f"--separator must be one character, tab, space or ::, not {separator!r}")
    quoting = find_quoting(path, gzipped, separator)
    rows = _split(lines, separator, quoting is not Quoting.NONE)
    if not any(map(any, rows)):
        raise InputError(f"{path} is empty")

    text = _Text(path, gzipped, separator, quoting)
    if options.user_per_line:
        source = text.lines(skip=1 if options.header else 0)
        return f"SELECT cells[1] AS user_id, unnest(cells[2:]) AS item_id FROM {source}", True
    first, has_header = _find_header(path, rows, options)
    heads = [row[0] for row in rows if len(row) == 1 and re.fullmatch(r".*:|\[.*\]", row[0])]
    if not has_header and (len(heads) > 1 or any(re.fullmatch(r"\w*\d:", head) for head in heads)):
        raise InputError(f"lines such as {heads[0]!r} head blocks in {path}; put that id on each of its rows")
    names = _column_names(rows[first]) if has_header else _positions(path, rows[first:])
    return text.table(names, skip=first + has_header), has_header


@dataclass(frozen=True)
class _Text:
    path: Path
    gzipped: bool
    separator: str
    quoting: Quoting

    def lines(self, skip: int) -> str:
        """Each line as a list named `cells`, however many it has."""
        cell = literal(rf"[^{re.escape(self.separator)}]+" if self.separator.strip() else r"\S+")
        scan = replace(self, separator=_UNIT, quoting=Quoting.NONE)._scan(1, skip)
        cells = f"regexp_extract_all(c0, {cell})"
        if self.quoting is not Quoting.NONE:
            cells = f"""list_transform({cells}, lambda cell: trim(cell, ' "'))"""
        return f"(SELECT {cells} AS cells FROM {scan})"

    def table(self, names: list[str], skip: int) -> str:
        """One cell more than `names` is read, since a row that fills it has its cells out of place."""
        width, mark, spaced = len(names), self.separator, self.separator == " "
        cells = [f"cells[{i + 1}]" if spaced else f"c{i}" for i in range(width + 1)]
        message = f"a row has more than {width} cells; name them all in a header, or quote any {mark!r} in: "
        row = f"concat_ws({literal(mark)}, {', '.join(cells)})"
        selected = (f"{cell} AS {identifier(name)}" for cell, name in zip(cells, names, strict=False))
        source = self.lines(skip) if spaced else self._scan(width + 1, skip)
        return f"""SELECT {", ".join(selected)} FROM {source}
            WHERE if(trim({cells[-1]}) <> '', error({literal(message)} || left({row}, 200)), true)"""

    def _scan(self, width: int, skip: int) -> str:
        columns = {f"c{i}": "VARCHAR" for i in range(width)}
        quote = literal('"' if self.quoting is not Quoting.NONE else "")
        return f"""read_csv({one_file(self.path)}, auto_detect = false, header = false, skip = {skip},
            delim = {literal(self.separator)}, quote = {quote}, escape = {quote}, columns = {columns},
            null_padding = true, strict_mode = false, hive_partitioning = false,
            parallel = {self.quoting is not Quoting.GENERAL},
            max_line_size = {LONGEST_ROW}, compression = '{"gzip" if self.gzipped else "none"}')"""


def _split(lines: list[str], separator: str, quoted: bool = True) -> list[list[str]]:
    if separator == " ":
        return [line.split() for line in lines]
    if separator == "::":
        lines, separator = [line.replace("::", _UNIT) for line in lines], _UNIT
    reader = csv.reader(
        lines,
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
    )
    return [[cell.strip() for cell in row] for row in reader]


def _find_separator(lines: list[str]) -> str:
    """The one that reveals a header, or else splits the most rows alike. Spaces are the last resort."""

    def evidence(separator: str) -> tuple[bool, bool, int, int]:
        rows = [row for row in _split(lines, separator) if any(row)]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        width, alike = max(widths.items(), key=lambda pair: pair[::-1], default=(0, 0))
        named = any(sum(plain(cell) in _KNOWN for cell in row) > 1 for row in rows[:_TITLE_ROWS])
        return named, 2 * widths.total() > len(rows), alike, width

    best = max(_SEPARATORS, key=evidence)
    return best if any(evidence(best)[:2]) or not evidence(" ")[1] else " "


def _find_header(path: Path, rows: list[list[str]], options: ReadOptions) -> tuple[int, bool]:
    """The first row after any title, and whether it is a header."""
    given = {plain(name) for name in options.named_columns().values() if not name.isdecimal()}

    def names_in(row: list[str]) -> int:
        cells = {plain(cell) for cell in row}
        found = len(cells & (_KNOWN | given))
        return found if found > 1 or (cells & (_IDS | given) and not _has_numbers(row)) else 0

    named = max(range(min(len(rows), _TITLE_ROWS)), key=lambda row: names_in(rows[row]))
    if options.header is not False and names_in(rows[named]):
        return named, True
    first = next((i for i, row in enumerate(rows) if sum(map(bool, row)) > 1 and row[0][:1] != "#"), 0)
    if options.header is not None:
        return first, options.header
    top, body = rows[first], [row for row in rows[first + 1 :] if any(row)]
    if _has_numbers(top) or not body:
        return first, False
    columns = [[row[i] for row in body if i < len(row) and row[i]] for i in range(len(top))]
    if any(column and all(map(_NUMBER_OR_DATE.fullmatch, column)) for column in columns):
        return first, True
    if any(cell in column for cell, column in zip(top, columns, strict=True)):
        return first, False
    raise InputError(
        f"cannot tell whether {path} starts with a header ({', '.join(top)[:200]}); "
        "pass --header or --no-header"
    )


def _has_numbers(row: list[str]) -> bool:
    return any(map(_NUMBER_OR_DATE.fullmatch, row))


def _column_names(header: list[str]) -> list[str]:
    """Distinct even when letter case is ignored, as SQL needs."""
    names: dict[str, str] = {}
    for position, cell in enumerate(header, 1):
        name = cell or f"column {position}"
        while name.lower() in names:
            name += f" ({position})"
        names[name.lower()] = name
    return list(names.values())


def _positions(path: Path, rows: list[list[str]]) -> list[str]:
    filled = [[i for i, cell in enumerate(row, 1) if cell] for row in rows]
    widths = Counter(row[-1] for row in filled if len(row) > 1) or Counter([1])
    if len(widths) > 2 and max(widths.values()) < 0.8 * widths.total():
        raise InputError(
            f"{path} has no header, and rows of {min(widths)} to {max(widths)} cells; "
            "if each line is a user and then their items, pass --user-per-line"
        )
    width = max(width for width, count in widths.items() if count >= 0.1 * max(widths.values()))
    return [f"column {position}" for position in range(1, width + 1)]
