"""Gives the process a pretend GPU from its start. SIGUSR2 stands for an illegal memory access."""

import os
import signal

from pretend_gpu import pretend_gpu

for_good = pretend_gpu()
device = for_good.__enter__()
device.capacity = float(os.environ.get("PRETEND_GPU_BYTES", "inf"))
signal.signal(signal.SIGUSR2, lambda *_: device.spoil())
