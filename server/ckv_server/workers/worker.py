"""The supervisor's hold on one worker: starting it, hearing from it, and starting it again."""

import logging
import multiprocessing
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from prometheus_client import Counter

from ckv_models.errors import InputError
from ckv_server.workers.messages import Failed, Orders, Report, Started
from ckv_server.workers.totals import Totals

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_STEADY_SECONDS = 60  # A worker that served this long is restarted after the first pause again.
_STUCK_SECONDS = 60


class Worker:
    """A thread runs one process after another, until `stop`. Each is spawned, since gRPC cannot be forked."""

    def __init__(self, orders: Orders, totals: Totals, restarts: Counter) -> None:
        self.socket, self.http_socket = orders.socket, orders.http_socket
        self.serving = self.ready = False
        self.connections = {self.socket: 0, self.http_socket: 0}  # The relay's own.
        self.started: Future[str] = Future()  # The first process's model, or why it could not start.
        self.started.set_running_or_notify_cancel()
        self._orders, self._totals, self._restarts = orders, totals, restarts
        self._changed, self._stopping = threading.Condition(), threading.Event()
        self._process: subprocess.Popen | None = None
        self._asked: float | None = None  # When, while a report is awaited.
        self._thread = threading.Thread(target=self._keep_running, name="ckv-worker", daemon=True)
        self._thread.start()

    def ask(self) -> None:
        """For a report. A worker that has left the last request unanswered for too long is killed."""
        with self._changed:
            if not self.serving:
                return
            if self._asked is None:
                self._asked = time.monotonic()
                with suppress(OSError):
                    self._pipe.send(None)
            elif time.monotonic() - self._asked > _STUCK_SECONDS:
                self._kill("is stuck")

    def await_report(self, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._asked is None, deadline - time.monotonic())

    def stop(self) -> None:
        with self._changed:
            self._stopping.set()
            if self._process:
                self._process.terminate()

    def join(self, deadline: float) -> None:
        self._thread.join(deadline - time.monotonic())
        if self._thread.is_alive():
            self._kill("did not stop in time")
            self._thread.join()

    def _kill(self, reason: str) -> None:
        assert self._process
        log.error("%s %s; killing it", self._orders.name, reason)
        self._process.kill()

    def _keep_running(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            began = time.monotonic()
            try:
                reason = self._run_once()
            except OSError as error:
                reason = f"cannot start a process: {error.strerror}"
            if self._stopping.is_set():
                return
            if not self.started.done():
                self.started.set_exception(InputError(reason))
                return
            if time.monotonic() - began > _STEADY_SECONDS:
                pause = _FIRST_PAUSE
            log.error("%s ended (%s); restarting it in %g s", self._orders.name, reason, pause)
            if self._stopping.wait(pause):
                return
            pause = min(2 * pause, _LONGEST_PAUSE)
            self._orders = replace(self._orders, joins=True)
            self._restarts.inc()

    def _run_once(self) -> str:
        """Returns why it ended."""
        ours, theirs = multiprocessing.Pipe()
        with ours:
            with theirs, self._changed:
                if self._stopping.is_set():
                    return ""
                command = [sys.executable, "-P", "-m", "ckv_server.workers.child", str(theirs.fileno())]
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
                self._process, self._pipe = process, ours
            reason = self._listen(ours)
            with self._changed:
                self.serving, self.ready, self._asked = False, False, None
                self._totals.retire(self._orders.number)
                self._changed.notify_all()
        code = process.wait()
        return reason or f"a worker's process ended with {'signal' if code < 0 else 'status'} {abs(code)}"

    def _listen(self, pipe: Connection) -> str:
        """Until the process ends. Returns the reason that it gave, if any."""
        reason = ""
        with suppress(EOFError, OSError):
            pipe.send(self._orders)
            while True:
                match pipe.recv():
                    case Started(version):
                        self.serving = self.ready = True
                        if not self.started.done():
                            self.started.set_result(version)
                    case Report() as report:
                        self._take(report)
                    case Failed() as failure:
                        reason = failure.reason
        return reason

    def _take(self, report: Report) -> None:
        self._totals.update(self._orders.number, report.metrics)
        with self._changed:
            self.ready, self._asked = report.ready, None
            self._changed.notify_all()
        if not report.live:
            self._kill("is stuck")
