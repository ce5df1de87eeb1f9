"""The fast path on a GPU: the whole step as one CUDA graph, fed by one pinned transfer."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ckv_server.engine.batch import ForwardBatch
from ckv_server.engine.paged_cache import PagedKVCache
from ckv_server.engine.torch_forward import TorchForward

BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)

_ITEM, _SLOT, _START, _LENGTH, _TIME, _REQUEST_TIME, _NEWEST, _PAGES = range(8)


class GraphForward:
    """A graph has fixed shapes, so there is one for each bucket, and a batch is padded to the next.

    Each new event has a row, and the graph ends by picking each user's newest. A batch too large for the
    last bucket takes several replays: an event needs only those before it, which are in earlier rows.
    On a CPU, where the tests run Triton's interpreter, everything but the capture is the same.
    """

    def __init__(self, step: TorchForward, kv_cache: PagedKVCache, most_pages: int, uses_time: bool) -> None:
        self._step, self._uses_time, self._cuda = step, uses_time, kv_cache.device.type == "cuda"
        self._padding = np.zeros(_PAGES + most_pages, np.int64)
        self._padding[[_SLOT, _LENGTH, _PAGES]] = (
            kv_cache.scratch_page * kv_cache.page_size,
            1,
            kv_cache.scratch_page,
        )
        self._staged = torch.from_numpy(self._padding).repeat(BUCKETS[-1], 1)
        self._inputs = self._staged.to(kv_cache.device, copy=True)
        self._graphs: dict[int, tuple[Callable[[], None], Tensor]] = {}
        if self._cuda:
            self._staged, self._copied = self._staged.pin_memory(), torch.cuda.Event()
            with torch.cuda.device(kv_cache.device):
                self._capture()

    @torch.inference_mode()
    def __call__(self, batch: ForwardBatch) -> Tensor:
        most = BUCKETS[-1]
        parts = [self._replay(batch, first, first + most) for first in range(0, len(batch.items), most)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _replay(self, batch: ForwardBatch, first: int, stop: int) -> Tensor:
        """The vectors of the users whose newest event is in those rows."""
        rows = slice(first, min(stop, len(batch.items)))
        users = slice(*np.searchsorted(batch.newest, (first, stop)))
        bucket = next(size for size in BUCKETS if size >= rows.stop - first)
        if not self._cuda:
            self._stage(batch, rows, users, bucket)
            return self._run(bucket)[: users.stop - users.start]
        with torch.cuda.device(self._inputs.device):
            if not self._copied.query():  # The last transfer is still reading the staging buffer.
                self._copied.synchronize()
            self._stage(batch, rows, users, bucket)
            self._copied.record()
            replay, output = self._graphs[bucket]
            replay()
            return output[: users.stop - users.start].clone()

    def _stage(self, batch: ForwardBatch, rows: slice, users: slice, bucket: int) -> None:
        staged, count = self._staged.numpy(), rows.stop - rows.start
        staged[:bucket] = self._padding
        staged[:count, _PAGES : _PAGES + batch.pages.shape[1]] = batch.pages[rows]
        for column, values in enumerate((batch.items, batch.slots, batch.start, batch.length, batch.times)):
            if values is not None:
                staged[:count, column] = values[rows]
        newest = batch.newest[users] - rows.start
        staged[: len(newest), _NEWEST] = newest
        if batch.request_times is not None:  # The other rows' outputs are thrown away.
            staged[newest, _REQUEST_TIME] = batch.request_times[users]
        self._inputs[:bucket].copy_(self._staged[:bucket], non_blocking=True)

    def _run(self, bucket: int) -> Tensor:
        inputs = self._inputs[:bucket]
        wide = inputs[:, :_PAGES].T.contiguous()
        narrow = wide.int()
        times = (narrow[_TIME], narrow[_REQUEST_TIME]) if self._uses_time else (None, None)
        pages = inputs[:, _PAGES:].int().contiguous()
        spans = pages, narrow[_START], narrow[_LENGTH]
        return self._step.run(wide[_ITEM], wide[_SLOT], *spans, None, *times)[wide[_NEWEST]]

    @torch.inference_mode()
    def _capture(self) -> None:
        """The largest first, so that the rest fit in its memory. All rows are padding, which is harmless."""
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        for bucket in reversed(BUCKETS):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._run(bucket)  # Compiling and first allocations cannot be captured.
            torch.cuda.current_stream().wait_stream(stream)
            graph = torch.cuda.CUDAGraph()
            # Another model may be serving on other threads while this one loads.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                output = self._run(bucket)
            self._graphs[bucket] = graph.replay, output
