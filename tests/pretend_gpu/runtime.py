"""What the product uses of `torch.cuda`: streams, events, graphs and the allocator's figures."""

import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import torch

from pretend_gpu.device import tensors_in, unseen


class Event:
    def __init__(self, device):
        self._device, self._after = device, 0

    def record(self):
        self._after = self._device.issued
        return self

    def query(self):
        self._device.check()
        return self._device.finished >= self._after

    def synchronize(self):
        if not self.query():
            self._device.wait("wait", self._after)


class Stream:
    """All streams are one."""

    def __init__(self, device, *_):
        self._device = device

    def wait_stream(self, other):
        pass

    def record_event(self):
        return Event(self._device).record()

    def query(self):
        return self.record_event().query()


class Graph:
    """A replay repeats the captured calls on the same memory, so a Python value in one stays as it was."""

    def __init__(self, device):
        self._device, self._calls = device, []

    @contextmanager
    def capture(self, **_):
        self._device.wait("wait")
        self._device.tape = self._calls
        try:
            yield
        finally:
            self._device.tape = None

    def replay(self):
        self._device.check()
        self._device.counts["replay"] += 1
        with unseen(), torch.inference_mode():
            for function, arguments, options, result in self._calls:
                again = function(*arguments, **options)
                for kept, fresh in zip(tensors_in(result), tensors_in(again), strict=False):
                    if kept.data_ptr() != fresh.data_ptr():
                        kept.copy_(fresh)


def _unless_torch_asks(pretended, real):
    """torch would go on to look for the driver."""
    return lambda: real if sys._getframe(1).f_globals["__name__"].startswith("torch") else pretended


def patches(device):
    stand_ins = {
        "is_available": _unless_torch_asks(True, False),
        "device_count": _unless_torch_asks(1, 0),
        "get_device_name": lambda _=None: "a pretend GPU",
        "device": nullcontext,
        "stream": nullcontext,
        "Stream": partial(Stream, device),
        "current_stream": partial(Stream, device),
        "Event": partial(Event, device),
        "CUDAGraph": partial(Graph, device),
        "graph": Graph.capture,
        "graph_pool_handle": object,
        "synchronize": lambda _=None: device.wait("wait"),
        "memory_allocated": lambda _=None: device.allocated,
        "empty_cache": device.empty_cache,
    }
    return [mock.patch.multiple(torch.cuda, **stand_ins)]
