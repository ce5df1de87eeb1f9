"""What a front end and the engine say to each other.

Messages are pickled, so the socket lies in a directory that only the server's own user can enter. The front
end numbers each job and call. Deadlines are by `perf_counter`, which all processes of a machine share.
"""

import asyncio
import pickle
import struct
from typing import Any, NamedTuple, cast

from ckv_server.frontends.packing import PackedJob, Result
from ckv_server.handlers.access import Access
from ckv_server.scheduler.admission import Place

_LENGTH = struct.Struct("<Q")


class Jobs(NamedTuple):
    """Numbered from `first`, and submitted in this order."""

    first: int
    jobs: list[PackedJob]


class Call(NamedTuple):
    """A unary call that makes no job in the front end, which has checked its token."""

    number: int
    method: str
    request: bytes
    deadline: float


class Abandoned(NamedTuple):
    """The callers of these jobs and calls have gone."""

    numbers: list[int]


class Traits(NamedTuple):
    """An `Endpoint`, without its handler."""

    access: Access
    counts_itself: bool
    timed: bool


class Hello(NamedTuple):
    """The engine's second message, after a `Status`."""

    version: str
    services: dict[str, dict[str, Traits]]


class Status(NamedTuple):
    """Sent whenever it changes, so that a front end can refuse what the engine would."""

    ready: bool = False
    item_sizes: tuple[int, ...] = ()
    is_closed: bool = False
    full: tuple[Place, ...] = ()


class Results(NamedTuple):
    numbers: list[int]
    results: list[Result]


class Reply(NamedTuple):
    number: int
    reply: bytes | Exception


class Wire(asyncio.Protocol):
    """One end of a connection."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def received(self, message: Any) -> None:
        raise NotImplementedError

    def send(self, message: object) -> None:
        """A message that cannot be pickled ends the connection, so that nobody waits for it."""
        if self.transport.is_closing():
            return
        try:
            data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        except Exception:
            self.transport.abort()
            raise
        self.transport.writelines((_LENGTH.pack(len(data)), data))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH.size:
            if len(unread) < (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
                return
            message = pickle.loads(unread[_LENGTH.size : end])
            del unread[:end]
            self.received(message)
