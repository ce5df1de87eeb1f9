"""Progress and the time left: a bar in a terminal or a notebook, and elsewhere lines in the log."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)

_BAR_AFTER_SECONDS = 1.0
_LINE_EVERY_SECONDS = 5.0
_MOST_SECONDS_BETWEEN_LINES = 60.0


class _Lines(tqdm):
    """Each line comes later than the last, so that hours of work do not flood a log."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            log.info(str(self))
            self.mininterval: float = min(2 * self.mininterval, _MOST_SECONDS_BETWEEN_LINES)


def progress(title: str, steps: Iterable[Any] | None = None, total: float | None = None) -> Any:
    """Iterate over it, or `update` it within a `with`. Quick work shows nothing."""
    shared = {"desc": title, "total": total, "leave": False, "miniters": 0, "smoothing": 0}
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        form = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"
        return tqdm(steps, bar_format=form, delay=_BAR_AFTER_SECONDS, **shared)
    form, wait = "{desc}: {percentage:.0f}%, {remaining} left", _LINE_EVERY_SECONDS
    return _Lines(steps, bar_format=form, delay=wait, mininterval=wait, maxinterval=float("inf"), **shared)
