"""Unary gRPC calls as bare HTTP/2 frames, for trials of overload.

A call through grpcio costs about as much as the server spends on it, so one core of such callers could
never send several times what another core serves.
"""

import asyncio
import struct
from collections import deque
from itertools import count

import grpc
import hpack

STATUSES = {code.value[0]: code.name for code in grpc.StatusCode}

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_RESETS = {7: "UNAVAILABLE", 8: "CANCELLED", 11: "RESOURCE_EXHAUSTED"}  # As gRPC's protocol maps them.
_INITIAL_WINDOW_SIZE, _FIRST_WINDOW, _WIDE_WINDOW = 4, 65_535, 1 << 30
_FRAME = struct.Struct(">IBI")  # The length with the type, the flags, and the stream.
_PREFIX = struct.Struct(">?I")  # Whether a message is compressed, and its length.


def _frame(kind, flags, stream, payload):
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


class LightCaller(asyncio.Protocol):
    """One connection, for one method, whose requests fit in a frame. The server keeps the deadline."""

    def __init__(self, target, path, seconds):
        headers = {
            ":method": "POST",
            ":scheme": "http",
            ":path": path,
            ":authority": target,
            "content-type": "application/grpc",
            "te": "trailers",
            "grpc-timeout": f"{round(1000 * seconds)}m",
        }
        encoder = hpack.Encoder()
        self._headers, self._indexed_headers = encoder.encode(headers), encoder.encode(headers)
        self._decoder, self._streams, self._calls = hpack.Decoder(), count(1, 2), {}
        self._unread, self._unsent, self._window = b"", deque(), _FIRST_WINDOW

    @classmethod
    async def connect(cls, target, path, seconds):
        host, port = target.rsplit(":", 1)
        caller = cls(target, path, seconds)
        await asyncio.get_running_loop().create_connection(lambda: caller, host, int(port))
        return caller

    def call(self, request, done):
        """`done` gets the status's name and the reply's bytes. Calls of one turn of the loop go together."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._send)
        self._unsent.append((_PREFIX.pack(False, len(request)) + request, done))

    def close(self):
        self._transport.close()

    def connection_made(self, transport):
        self._transport = transport
        transport.write(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
            + _frame(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SIZE, _WIDE_WINDOW))
            + _frame(_WINDOW_UPDATE, 0, 0, _WIDE_WINDOW.to_bytes(4))  # More than any trial's replies.
        )

    def connection_lost(self, error):
        for stream in list(self._calls):
            self._end(stream, "UNAVAILABLE")

    def data_received(self, data):
        data, at = self._unread + data, 0
        while at + _FRAME.size <= len(data):
            head, flags, stream = _FRAME.unpack_from(data, at)
            if (end := at + _FRAME.size + (head >> 8)) > len(data):
                break
            self._receive(head & 255, flags, stream, data[at + _FRAME.size : end])
            at = end
        self._unread = data[at:]

    def _send(self):
        frames = []
        while self._unsent and len(self._unsent[0][0]) <= self._window:
            message, done = self._unsent.popleft()
            self._calls[stream := next(self._streams)] = done, []
            frames.append(_frame(_HEADERS, _END_HEADERS, stream, self._headers))
            frames.append(_frame(_DATA, _END_STREAM, stream, message))
            self._headers, self._window = self._indexed_headers, self._window - len(message)
        self._transport.writelines(frames)

    def _receive(self, kind, flags, stream, payload):
        if kind == _DATA and stream in self._calls:
            self._calls[stream][1].append(payload)
        elif kind == _HEADERS:
            if status := dict(self._decoder.decode(payload, raw=True)).get(b"grpc-status"):
                self._end(stream, STATUSES[int(status)])
        elif kind == _RESET:
            self._end(stream, _RESETS.get(int.from_bytes(payload), "INTERNAL"))
        elif kind in (_SETTINGS, _PING) and not flags & _ACK:
            self._transport.write(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
        elif kind == _WINDOW_UPDATE and not stream:
            self._window += int.from_bytes(payload)
            self._send()

    def _end(self, stream, status):
        if call := self._calls.pop(stream, None):
            call[0](status, b"".join(call[1])[_PREFIX.size :])
