"""Keeping a bundle that a command is told both to read and to replace."""

import functools
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

_INPUTS, _OUTPUTS = ("bundle", "warm_start", "refresh"), ("out", "keep_full")


def keeping_inputs(command: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(command)
    def call(**values: Any) -> Any:
        read, written = (
            {values[name].resolve() for name in names if isinstance(values.get(name), Path)}
            for names in (_INPUTS, _OUTPUTS)
        )
        with ExitStack() as stack:
            for path in read & written if os.environ.get("RANK", "0") == "0" else ():
                stack.enter_context(_copied_aside(path))
            return command(**values)

    return call


@contextmanager
def _copied_aside(path: Path) -> Iterator[None]:
    """Before the command starts, so that no crash can lose it. The copy goes if nothing is replaced."""
    from ckv_models.bundle import Bundle

    original = Bundle.load(path)
    copy = path.with_name(f"{path.name}-{original.version}")
    fresh, before = not copy.exists(), path.exists() and path.stat().st_ino
    original.save(copy)
    log.warning(f"warning: {path} is both read and replaced, so the original is kept in {copy}")
    try:
        yield
    finally:
        if fresh and path.exists() and path.stat().st_ino == before:
            shutil.rmtree(copy, ignore_errors=True)
