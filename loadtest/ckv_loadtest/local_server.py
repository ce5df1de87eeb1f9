"""A real `ckv serve` process on free loopback ports, for the demo, benchmarks and tests."""

import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path
from typing import IO, Self

from prometheus_client.parser import text_string_to_metric_families

from ckv_models.errors import InputError

_READY = re.compile(r" on (\S+), with metrics at (\S+)(?: and JSON at (\S+))?")


class ServerProcess:
    def __init__(
        self, module: str, *arguments: str, env: dict[str, str] | None = None, log: IO | None = None
    ) -> None:
        """Returns once the server is ready. It takes no `CKV_` setting from this process."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("CKV_")}
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=inherited | (env or {}),
        )
        assert self.process.stdout
        try:
            if not (ready := _READY.search(self.process.stdout.readline())):
                raise InputError("the server did not start")
        except BaseException:
            self.stop()
            raise
        self.target, self.metrics_url, self.http_url = ready.groups()

    def metric(self, name: str, **labels: str) -> float:
        """Scrapes the server, and sums the samples with this name and these labels."""
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            self.metrics_url, timeout=10
        ) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        if not samples:
            raise KeyError(name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.communicate(timeout=30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class LocalServer(ServerProcess):
    def __init__(
        self, bundle: Path, store: Path, *flags: str, env: dict[str, str] | None = None, log: IO | None = None
    ) -> None:
        ports = "--port", "0", "--metrics-port", "0"
        super().__init__("ckv", "serve", str(bundle), "--store", str(store), *ports, *flags, env=env, log=log)
