"""Sending a call in parts when it is over the server's limits, which only its refusals reveal."""

import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import grpc

from collectivekv._calls import Call
from collectivekv._types import ClientError

_MOST_ENTRIES = 16_384  # No reply has room for more.
_MOST_BYTES = 4 << 20
_TOO_MANY = re.compile(r"the call has \d+ \w+; the limit is (\d+)|the reply could take ")
_QUIET_SECONDS = 2.0


class Parts:
    """Send each message, and report `done` or `refused`. A call that the server takes whole goes whole."""

    def __init__(self, call: Call[Any]) -> None:
        self._call, self._entries = call, getattr(call.message, call.divisible) if call.divisible else ()
        self._sent, self._size = 0, min(len(self._entries), _MOST_ENTRIES)
        self._began, self._shown = time.monotonic(), 0.0
        self.reply: Any = None  # The parts' replies, with their lists joined.

    def __iter__(self) -> Iterator[Any]:
        while self.reply is None or self._sent < len(self._entries):
            message = self._call.message
            if self._size < len(self._entries):
                part = self._entries[self._sent : self._sent + self._size]
                message = type(message)(**{self._call.divisible: part})
            if self._size > 1 and message.ByteSize() > _MOST_BYTES:
                self._size //= 2
            else:
                yield message

    def done(self, reply: Any) -> None:
        if self.reply is None:
            self.reply = reply
        else:
            self.reply.MergeFrom(reply)
        self._sent = min(self._sent + self._size, len(self._entries))
        if self._size < len(self._entries):
            self._show_progress()

    def refused(self, error: ClientError) -> None:
        """Raises unless smaller parts may pass. The server stores nothing of a request that it refuses."""
        too_many = error.code == grpc.StatusCode.INVALID_ARGUMENT and _TOO_MANY.match(error.message)
        if too_many and self._size > 1:
            self._size = max(1, min(int(too_many[1] or self._size // 2), self._size - 1))
            return
        if not self._sent:
            raise error
        done = f"the first {self._sent:,} of {len(self._entries):,} {self._call.divisible} were done"
        raise ClientError(error.code, f"{error.message} (in the part that follows: {done})") from None

    def _show_progress(self) -> None:
        spent, left = time.monotonic() - self._began, len(self._entries) - self._sent
        due = spent > max(_QUIET_SECONDS, self._shown + 0.5) if left else self._shown
        if due and sys.stderr and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            self._shown, share = spent, self._sent / len(self._entries)
            line = (
                f"{self._call.method}: {share:.0%}, {spent * left / self._sent:,.0f} s left" if left else ""
            )
            print(f"\r{line:<40}\r", end="", file=sys.stderr, flush=True)
