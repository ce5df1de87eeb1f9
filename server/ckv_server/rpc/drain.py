"""Stopping a gRPC server without cancelling its callers."""

import asyncio

import grpc

_QUIET_SECONDS, _QUIET_ROUNDS = 0.1, 3
_GOAWAY_SECONDS = 0.05


class Drain:
    """gRPC answers CANCELLED, which nobody retries, to a call that it has not handed to Python when it stops,
    or that crosses its GOAWAY. So replies are held for that moment, and callers who await one send nothing.
    """

    def __init__(self) -> None:
        self.holding = False
        self.announced = asyncio.Event()  # Set once every connection has been told to go away.
        self._held = 0

    async def hold(self) -> None:
        """Await it before a reply, while `holding`."""
        self._held += 1
        await self.announced.wait()

    async def stop(self, server: grpc.aio.Server, grace: float) -> None:
        self.holding = True
        for _ in range(_QUIET_ROUNDS):
            held = self._held
            await asyncio.sleep(_QUIET_SECONDS)
            if held == self._held:
                break
        stopping = asyncio.create_task(server.stop(grace + _GOAWAY_SECONDS))
        await asyncio.wait([stopping], timeout=_GOAWAY_SECONDS)
        self.holding = False
        self.announced.set()
        await stopping
