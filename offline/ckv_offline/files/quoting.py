"""Checking a delimited file's quotes, since DuckDB lets an unclosed one swallow the rows after it."""

import csv
import gzip
from collections import deque
from enum import Enum
from pathlib import Path
from typing import TextIO

import numpy as np

from ckv_models.errors import InputError

LONGEST_ROW = 1 << 21
_CHUNK = 1 << 20


class Quoting(Enum):
    NONE = "quotes, if any, are part of the text"
    SIMPLE = "quotes enclose cells, and every row is one line"
    GENERAL = "a row may span lines, so the file cannot be read in parallel"


def open_text(path: Path, gzipped: bool) -> TextIO:
    """For looking only: DuckDB does the reading, and refuses what is not UTF-8."""
    if gzipped:
        return gzip.open(path, "rt", encoding="utf-8-sig", errors="replace")
    return open(path, encoding="utf-8-sig", errors="replace")


def whole_lines(file: TextIO) -> str:
    """About a megabyte of them."""
    start, rest = file.read(_CHUNK), file.readline(LONGEST_ROW)
    if len(start) - start.rfind("\n") + len(rest) > LONGEST_ROW:
        raise csv.Error("field larger than field limit")
    return start + rest


def find_quoting(path: Path, gzipped: bool, separator: str) -> Quoting:
    if separator in (" ", "::"):
        return Quoting.NONE
    with open_text(path, gzipped) as file:
        found = Quoting.NONE
        while lines := whole_lines(file):
            if '"' in lines:
                if not _is_simple(lines, separator):
                    break
                found = Quoting.SIMPLE
        else:
            return found
        file.seek(0)
        bounded = iter(lambda: file.readline(LONGEST_ROW), "")
        reader, line = csv.reader(bounded, delimiter=separator, skipinitialspace=True, strict=True), 0
        try:
            deque((line := reader.line_num for _ in reader), maxlen=0)
        except csv.Error as error:
            if separator == "\t":  # Tab-separated files often have no quoting at all.
                return Quoting.NONE
            raise InputError(
                f"line {line + 1} of {path} has a quote that does not close at the end of its cell, "
                'or a cell of over 2 MiB; inside a quoted cell, write " as ""'
            ) from error
    return Quoting.GENERAL


def _is_simple(lines: str, separator: str) -> bool:
    """Whether quotes pair up within each line, at the edges of cells or doubled."""
    data = np.frombuffer(f"\n{lines}\n".encode(), np.uint8)
    quotes, edge = np.flatnonzero(data == ord('"')), np.zeros(256, bool)
    edge[list(f'{separator}\n"'.encode())] = True
    return bool(
        edge[data[quotes[0::2] - 1]].all()
        and edge[data[quotes[1::2] + 1]].all()
        and not (np.searchsorted(quotes, np.flatnonzero(data == ord("\n"))) % 2).any()
    )
