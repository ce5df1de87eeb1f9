"""A real `valkey-server` process on a free loopback port, for benchmarks and tests."""

import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Self

from ckv_models.errors import InputError

_START_SECONDS = 60


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class LocalValkey:
    def __init__(self, tls: bool = False, program: str = "valkey-server", **settings: object) -> None:
        """It persists unless told otherwise. Each setting is one of valkey.conf, with _ for -."""
        if not (path := shutil.which(program)):
            raise InputError(f"{program} is not on the PATH")
        self._directory, self.port = tempfile.TemporaryDirectory(), free_port()
        self.directory = Path(self._directory.name)
        self.url = f"valkey{'s' * tls}://127.0.0.1:{self.port}"
        ports = {"port": 0, "tls_port": self.port} if tls else {"port": self.port}
        settings = {"bind": "127.0.0.1", "appendonly": "yes", "save": "", **ports, **settings}
        self._command = [path]
        for name, value in settings.items():
            self._command += f"--{name.replace('_', '-')}", str(value)
        self.start()

    def start(self) -> None:
        """After `kill`, it starts again with the same port and files."""
        log, deadline = self.directory / "log", time.monotonic() + _START_SECONDS
        with log.open("w") as file:
            self.process = subprocess.Popen(self._command, cwd=self.directory, stdout=file, stderr=file)
        while "Ready to accept connections" not in log.read_text():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise InputError(f"valkey-server did not start: {log.read_text()[-300:]}")
            time.sleep(0.02)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._directory.cleanup()
