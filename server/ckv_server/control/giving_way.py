"""Preparing a model beside serving, in the gaps between requests."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter, sleep

_SWITCH_SECONDS = 0.0003
_TURN_SECONDS = 0.0005
_POLL_SECONDS = 0.001


@contextmanager
def sharing_the_interpreter() -> Iterator[None]:
    """A request takes the interpreter lock many times, and would wait 5 ms for it each time during a swap."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


@contextmanager
def giving_way(is_busy: Callable[[], object], least_percent: float) -> Iterator[None]:
    """This thread works in short turns, and rests after each while `is_busy`, or until its share is due.

    The work is mostly in libraries, so a profile hook finds the places to rest: between any two calls.
    A rest is bounded, since it may come while a lock is held.
    """
    began, usual = perf_counter(), sys.getprofile()

    def rest(*_: object) -> None:
        nonlocal began
        if (worked := perf_counter() - began) > _TURN_SECONDS:
            due = began + worked * 100 / least_percent
            while is_busy() and perf_counter() < due:
                sleep(_POLL_SECONDS)
            began = perf_counter()

    sys.setprofile(rest)
    try:
        yield
    finally:
        sys.setprofile(usual)
