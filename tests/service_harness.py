"""Real `ckv serve` processes that start quickly, and the answers that they should give."""

import csv
import itertools
import json
import multiprocessing
import multiprocessing.forkserver
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
from click.testing import CliRunner

from ckv.main import cli, main
from ckv_loadtest.local_server import LocalServer
from ckv_models.clock import ticks
from ckv_models.config import ModelConfig, choose_codes
from ckv_models.drift import DriftReference
from ckv_models.synthetic import random_bundle
from ckv_offline.data.synthetic import write_synthetic_log
from collectivekv import Client, ClientError, Event
from http_harness import over_http

ITEMS = 200
ADMIN = "admin-secret"
LONG = os.environ.get("LONG_TRIALS") == "1"


def small_bundle(seed=0, kind="sasrec", code="default", items=ITEMS, window=24):
    config = ModelConfig(items, kind, 32, 2, 2, window, time_buckets=30 if kind == "hstu" else 1)
    bundle = random_bundle(replace(config, codes=choose_codes(config, code)), seed)
    return replace(bundle, drift=DriftReference(torch.zeros(32), torch.eye(32)))


def refreshed(bundle, seed=5):
    """It has ten more items, and other weights wherever a refresh may."""
    other = random_bundle(replace(bundle.config, outputs=bundle.config.items + 10), seed=seed)
    trained = other.model.output_parameters()
    kept = {name: value for name, value in bundle.model.state_dict().items() if name not in trained}
    other.model.load_state_dict(kept, strict=False)
    return other


def events_of(items, user_id="", first_time=None):
    return [
        Event(item_id=f"item-{item}", user_id=user_id, time=None if first_time is None else first_time + n)
        for n, item in enumerate(items)
    ]


@torch.no_grad()
def model_scores(model, items, times=None, now=0):
    """Every item's score, from the model's own forward pass over a whole history."""
    times = times or [0] * len(items)
    asked = [max(now, times[-1])] * len(items)
    hidden = model(torch.tensor([items]), *(torch.from_numpy(ticks([t])) for t in (times, asked)))
    return model.output_head.item_vectors @ hidden[0, -1]


def best(scores, k, among):
    return [f"item-{item}" for item in sorted(among, key=lambda item: -scores[item])[:k]]


def scored(reply):
    return {item.item_id: item.score for item in reply.items}


def refused(code, call, *args, match="", **kwargs):
    with pytest.raises(ClientError, match=match or None) as caught:
        call(*args, **kwargs)
    assert caught.value.code.name == code, caught.value


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


@contextmanager
def in_threads(count, step):
    """Repeats `step(thread, round)` until the block ends. Any failure fails the test."""
    stop = threading.Event()

    def work(thread):
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            step(thread, number)

    with ThreadPoolExecutor(count) as pool:
        running = [pool.submit(work, thread) for thread in range(count)]
        try:
            yield
        finally:
            stop.set()
    for future in running:
        future.result()


def grows(results, more):
    goal = len(results) + more
    eventually(lambda: len(results) >= goal)


def ckv(*arguments):
    """Runs a command in this process, and returns what it reported."""
    result = CliRunner().invoke(cli, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def shell(script, folder, **env):
    """Runs it as a user would, with `ckv` on the PATH."""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"} | env
    return subprocess.run(["sh", "-ec", script], cwd=folder, env=env, capture_output=True, text=True)


def write_recent_log(folder, users=400):
    """Writes events.csv: a synthetic log with each user's last three events in the last hour."""
    write_synthetic_log(folder / "log.csv", users)
    with open(folder / "log.csv") as source, open(folder / "events.csv", "w") as target:
        header, *rows = csv.reader(source)
        csv.writer(target).writerow(header)
        for _, group in itertools.groupby(rows, lambda row: row[0]):
            for back, (user, item, _) in enumerate(reversed(list(group))):
                age = 600 * (back + 1) if back < 3 else 86_400 * back
                csv.writer(target).writerow((user, item, int(time.time()) - age))


def program(name):
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed")
    return path


def children_of(server):
    files = Path(f"/proc/{server.process.pid}/task").glob("*/children")
    return sorted(int(pid) for file in files for pid in file.read_text().split())


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@cache
def _forks():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["service_preload"])
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=path, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"):
        multiprocessing.forkserver.ensure_running()
    return context


def _run(arguments, env, output):
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(output / name, os.O_WRONLY | os.O_APPEND), descriptor)
    for name in [name for name in os.environ if name.startswith("CKV_")]:
        del os.environ[name]
    os.environ.update(env)
    sys.argv = ["ckv", *arguments]
    main()


class NotStarted(Exception):
    """Holds the process's standard error."""


class Server:
    """Forked from a process that has already imported torch, which takes seconds."""

    metric = LocalServer.metric

    def __init__(self, bundle, store, *flags, env=None, wait=True):
        self._directory = tempfile.TemporaryDirectory()
        self._output = Path(self._directory.name)
        for name in ("stdout", "stderr"):
            (self._output / name).touch()
        arguments = ["serve", bundle, "--store", store, "--port", 0, "--metrics-port", 0, *flags]
        self.process = _forks().Process(
            target=_run, args=([*map(str, arguments)], env or {}, self._output), daemon=True
        )
        self.process.start()
        self._clients = []
        if not wait:
            return
        eventually(lambda: self._ready() or not self.process.is_alive(), 300)
        if not (ready := self._ready()):
            assert self.process.exitcode == 1, self.log
            raise NotStarted(self.log)
        self.target, self.metrics_url, self.http_url = ready.groups()

    def _ready(self):
        return re.search(
            r" on (\S+), with metrics at (\S+)(?: and JSON at (\S+))?\n",
            (self._output / "stdout").read_text(),
        )

    @property
    def log(self):
        return (self._output / "stderr").read_text()

    def client(self, transport="grpc", **options):
        self._clients.append(Client(self.target, **{"timeout": 120, "retries": 0} | options))
        tls = {name: file for name, file in options.items() if name.startswith("tls_")}
        return (
            over_http(self._clients[-1], self.http_url, **tls) if transport == "http" else self._clients[-1]
        )

    def get(self, path):
        """The status and the body, from the metrics port."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(self.metrics_url.removesuffix("/metrics") + path, timeout=60) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, ""

    def kill(self):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in self._clients:
            client.close()
        if self.process.is_alive():
            self.process.terminate()
            self.process.join(60)
            code = self.process.exitcode
            self.kill()
            assert code == 0, self.log
        assert '"exception"' not in self.log and "Traceback" not in self.log, self.log
