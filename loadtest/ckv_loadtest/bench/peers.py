"""Other products as baselines. Each runs in its own environment, and serves a batch for each line sent."""

import json
import os
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, astuple
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ckv_loadtest.bench.harness import K, Options, collective
from ckv_models.errors import InputError
from ckv_models.synthetic import random_bundle
from ckv_vllm.exported import export

_QUIET_VLLM = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # One process, like the engine that it is compared with.
}


class _Peer:
    def __init__(
        self, stack: ExitStack, command: list[str], environment: dict[str, str], failure: str
    ) -> None:
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(torch.get_num_threads()))
        pipe, environment = subprocess.PIPE, os.environ | threads | environment
        try:
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0, env=environment)
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from error
        self._process, self._failure = stack.enter_context(process), failure

    def read(self) -> str:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise InputError(self._failure)
        return line.decode().strip()

    def requester(self, batch: int, line: str = "") -> Callable[[], None]:
        def request() -> None:
            assert self._process.stdin
            self._process.stdin.write(f"{line}\n".encode())
            if self.read() != str(K * batch):
                raise InputError(self._failure)

        return request


def start(stack: ExitStack, options: Options, batch: int, users: int) -> dict[str, Callable[[], None]]:
    """The peers that `options` name. They end with `stack`."""
    peers = {}
    if options.rectools_python:
        peers["rectools"] = _rectools(stack, options, batch).requester(batch)
    if options.vllm_python:
        peer = _vllm(stack, options, batch, users)
        peers[peer.read()] = peer.requester(batch)  # The name says whether vLLM has its own kernels.
    return peers


def release(stack: ExitStack, options: Options, batch: int, users: int) -> tuple[Callable[[], None], int]:
    """Also returns how many requests it serves in a turn, which are enough that the pipe costs nothing."""
    python, script, config = (
        str(options.release_python),
        Path(__file__).with_name("release_peer.py"),
        options.config,
    )
    job = json.dumps([astuple(config)[:7], users, batch])
    failure = f"the release did not answer; does {python} have collectivekv?"
    peer, steps = _Peer(stack, [python, "-I", str(script), job], {}, failure), -(-64 // batch)
    return peer.requester(batch, str(steps)), steps * batch


def _rectools(stack: ExitStack, options: Options, batch: int) -> _Peer:
    python, script = str(options.rectools_python), str(Path(__file__).with_name("rectools_peer.py"))
    shape = {**asdict(options.config), "batch": batch, "k": K, "threads": torch.get_num_threads()}
    failure = f"RecTools did not answer; does {python} have rectools[torch]?"
    # -P keeps this directory off the peer's path, where our modules would shadow its own.
    return _Peer(stack, [python, "-P", script, json.dumps(shape)], {}, failure)


def _vllm(stack: ExitStack, options: Options, batch: int, users: int) -> _Peer:
    """It serves the same bundle as our engine does."""
    python, config = str(options.vllm_python), collective(options.config)
    model = Path(stack.enter_context(TemporaryDirectory()))
    export(random_bundle(config), model)
    job = {
        "model": str(model),
        "device": options.device.type,
        "window": config.window,
        "items": config.items,
        "full_kv_bytes_per_event": config.full_kv_bytes_per_event,
        "users": users,
        "batch": batch,
        "k": K,
    }
    failure = f"vLLM did not answer; does {python} have collectivekv[vllm]?"
    return _Peer(stack, [python, "-m", "ckv_vllm.bench_peer", json.dumps(job)], _QUIET_VLLM, failure)
