"""A whole request in the engine: append an event, run every layer, and find the top 100 unseen items."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ckv_loadtest.bench.baselines import EagerFullCache, Recompute
from ckv_loadtest.bench.harness import K, Options, collective, speedup, time_side_by_side
from ckv_loadtest.bench.residents import Residents
from ckv_models.errors import InputError

_USERS = 64
_CPU_RECOMPUTE_EVENTS = 2048  # In one call. More are no faster for each, and would take minutes.


def run(options: Options) -> dict[str, Any]:
    """`speedup` is over the same engine with a full fp16 cache, on its own tuned kernel."""
    config, device, batch = options.config, options.device, options.batch or 32
    users = max(options.users or _USERS, 2 * batch)
    engines = {"collective": Residents(collective(config), users, device=device)}
    engines["full"] = Residents(config, users, device=device)
    contenders: dict[str, Callable[[], object]] = {
        name: partial(e.request, batch) for name, e in engines.items()
    }
    contenders |= {f"{name}_without_search": partial(e.encode, batch) for name, e in engines.items()}
    per = dict.fromkeys(contenders, batch)
    few = min(batch, max(1, _CPU_RECOMPUTE_EVENTS // config.window) if device.type == "cpu" else 32)
    contenders["eager_torch"], per["eager_torch"] = EagerFullCache(config, users, batch, device), batch
    contenders["recompute"], per["recompute"] = Recompute(config, users, few, device), few
    with ExitStack() as stack:
        if options.rectools_python:
            contenders["rectools"], per["rectools"] = stack.enter_context(_rectools(options, batch)), batch
        timings = time_side_by_side(contenders, per, options.seconds, device)
    ours, full = (timings[f"{name}_without_search"]["median_us"] for name in engines)
    others = [name for name in ("eager_torch", "recompute", "rectools") if name in timings]
    return {
        "batch": batch,
        "users": users,
        "step_ms": timings["collective"]["median_us"] * batch / 1000,
        "speedup": speedup(timings, "full"),
        "speedup_without_search": full / ours,
        **{f"speedup_over_{name}": speedup(timings, name) for name in others},
        "timings": timings,
    }


@contextmanager
def _rectools(options: Options, batch: int) -> Iterator[Callable[[], None]]:
    threads = torch.get_num_threads()
    shape = {**asdict(options.config), "batch": batch, "k": K, "threads": threads}
    # -P keeps this directory off the peer's path, where our modules would shadow its own.
    command = [
        str(options.rectools_python),
        "-P",
        str(Path(__file__).with_name("rectools_peer.py")),
        json.dumps(shape),
    ]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": str(threads)}
    try:
        peer = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=environment
        )
    except OSError as error:
        raise InputError(f"cannot run {options.rectools_python}: {error.strerror}") from error

    def request() -> None:
        assert peer.stdin and peer.stdout
        peer.stdin.write(b"\n")
        if peer.stdout.readline().strip() != str(K * batch).encode():
            raise InputError(f"RecTools did not answer; does {options.rectools_python} have rectools[torch]?")

    with peer:
        yield request
