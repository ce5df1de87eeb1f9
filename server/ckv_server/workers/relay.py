"""Passes each connection's bytes, unread, to the worker that has the fewest connections.

SO_REUSEPORT would save the copy. But it lets any gRPC server of the same user take a share of the port, and
it deals connections out by a hash, so that half the time two of them meet at one of two workers.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from ckv_server.workers.worker import Worker


class _End(asyncio.Protocol):
    """Writes what it reads to its peer, reads no faster than the peer writes, and closes with it."""

    def __init__(self, peer: "_End | None" = None) -> None:
        self.peer, self.early = peer, bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if peer := self.peer:
            peer.peer = self
            self.transport.write(bytes(peer.early))
            peer.early.clear()
            if peer.transport.is_closing():
                transport.close()

    def data_received(self, data: bytes) -> None:
        if not self.peer:
            self.early += data
        elif not self.peer.transport.is_closing():
            self.peer.transport.write(data)

    def pause_writing(self) -> None:
        if self.peer and not self.peer.transport.is_closing():
            self.peer.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.peer and not self.peer.transport.is_closing():
            self.peer.transport.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        if self.peer:
            self.peer.transport.close()


class Caller(_End):
    """The client's end. It is closed at once if no worker can take it."""

    def __init__(self, workers: Sequence[Worker], http: bool) -> None:
        super().__init__()
        self._workers, self._http = workers, http
        self._closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._task = asyncio.create_task(self._relay())

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._closed.set()

    async def _relay(self) -> None:
        serving = [(w, w.http_socket if self._http else w.socket) for w in self._workers if w.serving]
        for worker, path in sorted(serving, key=lambda at: (not at[0].ready, at[0].connections[at[1]])):
            worker.connections[path] += 1
            try:
                with suppress(OSError):
                    await asyncio.get_running_loop().create_unix_connection(lambda: _End(self), str(path))
                    await self._closed.wait()
                    return
            finally:
                worker.connections[path] -= 1
        self.transport.close()
