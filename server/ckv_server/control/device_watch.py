"""Ends the process when its GPU can do no more work, so that whatever started it starts another."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5


@contextmanager
def exit_if_device_fails(device: torch.device) -> Iterator[None]:
    """After an illegal address or a device assert, CUDA fails every call until the process ends."""
    stop = threading.Event()
    if device.type == "cuda":
        threading.Thread(target=_watch, args=(device, stop), name="ckv-device", daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _watch(device: torch.device, stop: threading.Event) -> None:
    while not stop.wait(_LOOK_SECONDS):
        try:
            # Synchronising the whole device would break a graph that a swap is capturing.
            torch.cuda.current_stream(device).query()
        except RuntimeError as error:
            log.critical("exiting, since %s has failed: %s", device, str(error).splitlines()[0])
            os._exit(1)  # Acknowledged events are durable, and no codes could be read to save them.
