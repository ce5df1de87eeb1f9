"""What the product uses of faiss-gpu, on top of the CPU's indexes."""

import threading
import time
from unittest import mock

from ckv_models.faiss_search import GPU_MAX_K, load_faiss


class Resources:
    def __init__(self):
        self.pinned_bytes, self.uses_torchs_stream, self.in_use = 256 << 20, False, threading.Lock()

    def setTempMemory(self, size):
        pass

    def setPinnedMemory(self, size):
        self.pinned_bytes = size

    def setDefaultNullStreamAllDevices(self):
        self.uses_torchs_stream = True


class Index:
    """It has no search for arrays on the host, which the product must not use."""

    def __init__(self, device, resources, index):
        self._device, self._resources, self._index = device, resources, index
        device.counts["FAISS index"] += 1
        device.counts["bytes pinned by FAISS"] += resources.pinned_bytes

    def search_c(self, count, queries, k, scores, rows):
        self._device.check()
        assert k <= GPU_MAX_K and self._device.tape is None
        assert self._resources.uses_torchs_stream, "FAISS may read the queries before torch has written them"
        assert self._resources.in_use.acquire(blocking=False), "two threads share resources: FAISS aborts"
        try:
            time.sleep(0.0002)  # Lets any other thread in.
            self._index.search_c(count, queries, k, scores, rows)
        finally:
            self._resources.in_use.release()
        self._device.counts["FAISS search"] += 1


def patches(device):
    stand_ins = {
        "get_num_gpus": lambda: 1,
        "StandardGpuResources": Resources,
        "index_cpu_to_gpu": lambda resources, number, index: Index(device, resources, index),
    }
    return [mock.patch.multiple(faiss, create=True, **stand_ins)] if (faiss := load_faiss()) else []
