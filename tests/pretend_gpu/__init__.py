"""A pretend GPU, for torch's CPU build. It computes on the CPU, and refuses what CUDA refuses.

It shows which tensors meet, what is copied, who waits, and what Triton would compile. It says nothing of
speed, of rounding on a GPU, or of the kernels, for which it runs their reference.

To give it to any command:

    PYTHONPATH=tests/pretend_gpu/site:tests ckv bench step --device cuda --shape default --seconds 0.1
"""

import os
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from pretend_gpu import faiss_gpu, launches, runtime
from pretend_gpu.device import Device
from pretend_gpu.tensors import Placement


@contextmanager
def pretend_gpu():
    """For this thread, and those that start meanwhile."""
    device, start = Device(), threading.Thread._bootstrap_inner

    def start_with_placement(thread):
        with Placement(device):
            start(thread)

    with ExitStack() as stack:
        for part in (runtime, launches, faiss_gpu):
            for patch in part.patches(device):
                stack.enter_context(patch)
        stack.enter_context(mock.patch.object(threading.Thread, "_bootstrap_inner", start_with_placement))
        stack.enter_context(Placement(device))
        yield device


def environment():
    """With these variables, a Python process and all that it starts have the pretend GPU."""
    here = Path(__file__).parent
    folders = here / "site", here.parent, os.environ.get("PYTHONPATH")
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))}
