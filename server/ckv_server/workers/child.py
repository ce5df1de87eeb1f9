"""A worker, engine or front end: a process on a private socket, which does not outlive its supervisor."""

import logging
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection

from prometheus_client.registry import Collector

from ckv_models.errors import InputError
from ckv_server.errors import WrongState
from ckv_server.frontends import frontend
from ckv_server.listening import Probes, private_socket
from ckv_server.logs import use_json_logs
from ckv_server.transports import Opened
from ckv_server.workers.messages import Failed, Orders, Report, Started
from ckv_store.events import StoreError

log = logging.getLogger("ckv_server.workers.child")


class _Link:
    """Implements `Ports`."""

    # Clients reconnect now and then, without failing a call, or a restarted worker would stay idle.
    connection_seconds: int | None = 600

    def __init__(self, pipe: Connection, orders: Orders) -> None:
        self._pipe, self._orders, self._sending = pipe, orders, threading.Lock()
        threading.Thread(target=self._answer, name="ckv-link", daemon=True).start()

    @contextmanager
    def opened(
        self, version: str, bind: Callable[[str], int], registry: Collector, probes: Probes
    ) -> Iterator[Opened]:
        self._registry, self._probes = registry, probes
        orders = self._orders
        bind(f"unix:{orders.socket}")
        takes_http = orders.settings.http_port is not None and not orders.is_engine
        with private_socket(str(orders.http_socket)) if takes_http else nullcontext() as http:
            yield Opened(http, lambda: self.send(Started(version)))

    def send(self, message: Started | Failed | Report) -> None:
        with self._sending, suppress(OSError):
            self._pipe.send(message)

    def _answer(self) -> None:
        """The pipe ends when the supervisor does, however it dies. It asks only after `Started`."""
        try:
            while True:
                self._pipe.recv()
                self.send(Report(list(self._registry.collect()), self._probes.ready(), self._probes.live()))
        except (EOFError, OSError):
            log.warning("the supervisor has gone")
            shutil.rmtree(self._orders.socket.parent, ignore_errors=True)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(self._orders.settings.stop_seconds)
            os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the supervisor too, which stops us.
    pipe = Connection(int(sys.argv[1]))
    orders: Orders = pipe.recv()
    use_json_logs(orders.settings.log_level, orders.number)
    link = _Link(pipe, orders)
    try:
        if orders.engine:
            frontend.run(orders.engine, orders.settings, link)
        else:
            from ckv_server import app  # Takes seconds, during which the link already watches the supervisor.

            app.run(orders.bundle, orders.store, orders.settings, link, joins=orders.joins)
    except (InputError, StoreError, WrongState) as error:
        link.send(Failed(str(error)))
        sys.exit(1)


if __name__ == "__main__":
    main()
