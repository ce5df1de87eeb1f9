"""Which files in a folder are parts of one table, and in what order.

Tables with a transaction log are refused, since their folders also hold deleted rows.
"""

import re
from pathlib import Path
from urllib.parse import unquote

from ckv_models.errors import InputError

_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata/*.metadata.json": "an Iceberg"}
_PAPERS = re.compile(
    r"(?i)(readme|licen[cs]e|(.*[-_.])?manifest)(\.\w+)?|.*\.(md|crc|md5|sha\d+)|.*\$folder\$"
)
_NUMBER = re.compile(r"[\da-f]{8}-[-\da-f]{27}|[\da-f]{32}|\d+")  # A UUID's digits are no number.


def list_parts(folder: Path) -> list[Path]:
    """`part.2` comes before `part.10`. Writers start their own files' names with `_` or a dot."""
    found = sorted(folder.rglob("*"), key=lambda file: [_padded(name) for name in file.parts])
    for root in (*folder.absolute().parents, folder, *filter(Path.is_dir, found)):
        for log, kind in _LOGS.items():
            if any(root.glob(log)):
                raise InputError(
                    f"{root} is {kind} table, whose log ({log}) says which of its files still count; "
                    "export its current rows to Parquet or CSV"
                )
    parts = [
        file
        for file in found
        if file.is_file()
        and not _PAPERS.fullmatch(file.name)
        and not any(name.startswith(("_", ".")) for name in file.relative_to(folder).parts)
    ]
    if log := "".join(file.read_text() for file in folder.glob("_spark_metadata/[0-9]*")):
        committed = set(re.findall(r'"path":\s*"[^"]*/([^"/]*)"', log))
        return [part for part in parts if part.name in committed]
    return parts


def partitions(part: Path) -> dict[str, str | None]:
    """The columns that Hive's folder names, such as `date=2024-05-01`, stand for."""
    pairs = (map(unquote, name.split("=")) for name in part.absolute().parent.parts if name.count("=") == 1)
    return {key: None if value in ("__HIVE_DEFAULT_PARTITION__", "NULL") else value for key, value in pairs}


def _padded(name: str) -> str:
    return _NUMBER.sub(lambda number: number[0].zfill(20), name)
