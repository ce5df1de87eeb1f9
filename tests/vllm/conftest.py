import os
import sys
from pathlib import Path

import pytest

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Another engine then costs two seconds, and not thirty.
    "VLLM_USE_V2_MODEL_RUNNER": "0",  # As the docs say. The other runner needs a GPU.
    "VLLM_CACHE_ROOT": f"{sys.prefix}/cache/vllm",
    "NUMBA_CACHE_DIR": f"{sys.prefix}/cache/numba",  # vLLM pins another Numba than .venv has.
}


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    from vllm_harness import Site

    site = Site(tmp_path_factory.mktemp("site"))
    yield site
    site.close()


@pytest.fixture
def main_python(monkeypatch):
    """The environment that lends this one its torch. Our server's kernels are already compiled there."""
    import torch

    monkeypatch.delenv("NUMBA_CACHE_DIR")
    return str(Path(torch.__file__).parents[4] / "bin" / "python")
