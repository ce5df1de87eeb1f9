"""A default `ckv train` on one thread, beside an earlier release's, as whole processes."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckv_models.errors import InputError

_EPOCH = re.compile(r"train: epoch (\d+)/")


def run(events: Path, release_python: Path | None) -> dict[str, Any]:
    """The scores are NDCG over the whole validation ranking. They compare only if the cases are the same."""
    ours = _train(Path(sys.executable), events, os.environ)
    if not release_python:
        return ours
    alone = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    theirs = _train(release_python, events, alone)
    return {
        **ours,
        **{f"release_{name}": value for name, value in theirs.items()},
        "speedup_to_best": theirs["seconds_to_best"] / ours["seconds_to_best"],
        "speedup": theirs["seconds"] / ours["seconds"],
    }


def _train(python: Path, events: Path, env: Mapping[str, str]) -> dict[str, Any]:
    command = [str(python.absolute()), "-m", "ckv", "train", str(events.absolute()), "--out", "model"]
    command += ["--device", "cpu", "--threads", "1"]
    with tempfile.TemporaryDirectory(prefix="ckv-bench-") as folder:
        began, ended, line = time.perf_counter(), dict[int, float](), ""
        try:
            with subprocess.Popen(
                command, env=env, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
            ) as process:
                for line in process.stderr or ():
                    if epoch := _EPOCH.match(line):
                        ended[int(epoch[1])] = time.perf_counter() - began
        except OSError as error:
            raise InputError(f"cannot run {python}: {error.strerror}") from error
        if process.returncode:
            raise InputError(f"ckv train failed with {python}: {line.strip()}")
        seconds = time.perf_counter() - began
        record = json.loads(Path(folder, "model/bundle.json").read_bytes())["training"]
    best = record["full"]["best_epoch"]
    return {
        "best_epoch": best,
        "score": record["full"]["best_score"],
        "compressed_score": record["collective"]["best_score"],
        "seconds_to_best": ended.get(best, seconds),
        "seconds": seconds,
    }
