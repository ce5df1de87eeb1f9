"""The pretend GPU's state: one queue of copies, its memory, and a count of what was asked of it."""

import threading
import weakref
from collections import Counter, deque
from contextlib import contextmanager

import torch

unseen = torch._C.DisableTorchFunction
"""Within it, tensors are the plain CPU tensors that they really are."""

_LARGE_BYTES = 32 << 20


class Device:
    def __init__(self):
        self.counts = Counter()
        self.variants = set()  # Of Triton kernels. Each would be compiled at its first launch.
        self.capacity, self.reserved, self._held = float("inf"), 0, {}
        self.issued = self.finished = 0  # Asynchronous copies.
        self._queue, self._lock, self._thread = deque(), threading.RLock(), threading.local()
        self._spoiled = False

    @contextmanager
    def counting(self):
        """Yields a counter, which is filled when the block ends."""
        before, during = self.counts.copy(), Counter()
        yield during
        during.update(self.counts - before)

    def spoil(self):
        """As with a real sticky error, everything fails from now on."""
        self._spoiled = True

    def check(self):
        if self._spoiled:
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    def place(self, tensor):
        """A large block stays reserved until `empty_cache`: the worst that torch's allocator can do."""
        if not on_device(tensor):
            storage = tensor.untyped_storage()
            if (size := storage.nbytes()) >= _LARGE_BYTES:
                if self.reserved + size > self.capacity:
                    raise torch.OutOfMemoryError("CUDA out of memory")
                self.reserved += size
            storage.place = "device"
            self._held[id(storage)] = size
            weakref.finalize(storage, self._held.pop, id(storage))
        return tensor

    @property
    def allocated(self):
        return sum(self._held.copy().values())

    def empty_cache(self):
        self.reserved = sum(size for size in self._held.copy().values() if size >= _LARGE_BYTES)

    def enqueue(self, kind, finish):
        """A copy that has not happened until somebody waits for it, which calls `finish`."""
        self._outside_capture(kind)
        with self._lock:
            self._queue.append(finish)
            self.issued += 1

    def wait(self, kind, until=None):
        """Blocks the host until the first `until` copies are done, or all."""
        self._outside_capture(kind)
        with self._lock, unseen(), torch.inference_mode():
            while self.finished < (self.issued if until is None else until):
                self.finished += 1
                self._queue.popleft()()

    def _outside_capture(self, kind):
        self.check()
        if self.tape is not None:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({kind})")
        self.counts[kind] += 1

    @property
    def tape(self):
        """The calls that this thread has captured, or None if it is not capturing."""
        return getattr(self._thread, "tape", None)

    @tape.setter
    def tape(self, calls):
        self._thread.tape = calls

    def ran(self, function, arguments, options, result):
        self.check()
        if self.tape is None:
            self.counts["operator"] += 1
        else:
            self.tape.append((function, arguments, options, result))


def _place_of(tensor):
    return None if tensor.is_sparse else getattr(tensor.untyped_storage(), "place", None)


def on_device(tensor):
    return _place_of(tensor) == "device"


def is_pinned(tensor):
    return _place_of(tensor) == "pinned"


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return (
        [tensor for part in value for tensor in tensors_in(part)] if isinstance(value, list | tuple) else []
    )
