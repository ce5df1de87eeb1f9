"""The ways in which a file gets damaged."""

import ctypes
import os
from contextlib import contextmanager

PAGE = 4096


def _overwrite(path, start, change):
    with open(path, "r+b") as file:
        file.seek(start)
        data = file.read(PAGE)
        file.seek(start)
        file.write(change(data))


def flip_page(path, number):
    """Inverts every bit of it. The first is number 0."""
    _overwrite(path, number * PAGE, lambda data: bytes(byte ^ 0xFF for byte in data))


def fill_page(path, number, byte):
    _overwrite(path, number * PAGE, lambda data: bytes([byte]) * len(data))


def pages(path):
    return -(-path.stat().st_size // PAGE)


DAMAGES = {
    "emptied": lambda path: os.truncate(path, 0),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: [fill_page(path, number, 0) for number in range(pages(path))],
    "first-page-flipped": lambda path: flip_page(path, 0),
    "middle-page-flipped": lambda path: flip_page(path, pages(path) // 2),
    "last-page-flipped": lambda path: flip_page(path, max(0, pages(path) - 1)),
    "removed": lambda path: path.unlink(),
    "read-only": lambda path: path.chmod(0o400),
}


@contextmanager
def obeying_permissions():
    """Root ignores them, so this thread, and those that it starts, give that right up for a while."""
    if os.geteuid():
        yield
        return
    libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~2  # CAP_DAC_OVERRIDE
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        assert libc.capset(header, sets) == 0
