"""`ckv ingest` of a synthetic log into a new store, beside an earlier release's, as whole processes."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import apsw
import duckdb

from ckv_models.errors import InputError
from ckv_store.embedded.schema import EVENTS

_EVENTS_PER_USER, _ROWS_PER_ITEM = 10, 50
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


def run(rows: int, release_python: Path | None) -> dict[str, Any]:
    """Ours runs before the release and after it, so that a change in the machine's speed hits both."""
    with tempfile.TemporaryDirectory(prefix="ckv-bench-") as folder:
        _write_log(log := Path(folder, "events.csv"), rows)
        seconds, peak, stored = _ingest(Path(sys.executable), log, os.environ)
        result = {"rows": rows, "file_bytes": log.stat().st_size, "cpu_seconds": seconds, "peak_bytes": peak}
        if not release_python:
            return result
        alone = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        release_seconds, release_peak, release_stored = _ingest(release_python, log, alone)
        if stored != release_stored:
            raise RuntimeError("the two stores do not hold the same events")
        again, later_peak, _ = _ingest(Path(sys.executable), log, os.environ, check=False)
    seconds, peak = (seconds + again) / 2, max(peak, later_peak)
    return result | {
        "cpu_seconds": seconds,
        "peak_bytes": peak,
        "release_cpu_seconds": release_seconds,
        "release_peak_bytes": release_peak,
        "speedup": release_seconds / seconds,
        "memory_ratio": peak / release_peak,
    }


def _write_log(path: Path, rows: int) -> None:
    """In time order, with users' ids of 32 characters, and some items far more popular than others."""
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("SET enable_progress_bar = false")
        connection.sql(
            f"""SELECT md5((hash(i, 1) % {rows // _EVENTS_PER_USER})::VARCHAR) AS user_id,
                'item-' || floor({rows // _ROWS_PER_ITEM} * (hash(i, 2) % 1000000 / 1e6) ^ 2)::INT AS item_id,
                1700000000 + i * 30000000 // {rows} AS timestamp,
                ['view', 'view', 'click', 'cart', 'purchase'][1 + (hash(i, 3) % 5)::INT] AS event_type
            FROM range({rows}) AS rows (i)"""
        ).write_csv(str(path))


def _ingest(python: Path, log: Path, env: Mapping[str, str], check: bool = True) -> tuple[float, int, str]:
    """Its CPU seconds, its peak memory, and a digest of what it stored."""
    store = log.with_name("store")
    command = [str(python.absolute()), "-m", "ckv", "ingest", str(log), "--store", str(store)]
    try:
        with subprocess.Popen(command, env=env, cwd=log.parent, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
    except OSError as error:
        raise InputError(f"cannot run {python}: {error.strerror}") from error
    if status:
        raise InputError(f"ckv ingest failed with {python}")
    stored = _digest(store) if check else ""
    shutil.rmtree(store)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * _MAXRSS_BYTES, stored


def _digest(store: Path) -> str:
    digest = hashlib.sha256()
    with closing(apsw.Connection(str(store / EVENTS.file_name))) as connection:
        for (history,) in connection.execute(
            """SELECT concat_ws(',', user_id, seq, floor, erased_until, (
                SELECT group_concat(concat_ws(',', time, seq, item_id, event_type, event_id, given_time))
                FROM events WHERE events.user = users.user)) FROM users ORDER BY user_id"""
        ):
            digest.update(history.encode())
    return digest.hexdigest()
