"""What a supervisor and a worker say to each other, over a socket pair that only they hold."""

from dataclasses import dataclass
from pathlib import Path

from prometheus_client import Metric

from ckv_server.settings import ServerSettings


@dataclass(frozen=True)
class Orders:
    """The supervisor's first message. Each later one asks for a `Report`."""

    number: int
    bundle: Path
    store: str
    settings: ServerSettings
    socket: Path  # Where to listen.
    joins: bool  # False for the first of all, which decides what the command line means for the store.
    engine: Path | None = None  # For a front end: where the engine listens.

    @property
    def is_engine(self) -> bool:
        """Whether only front ends connect to it."""
        return bool(self.settings.frontends) and not self.engine

    @property
    def http_socket(self) -> Path:
        return self.socket.with_suffix(".h")

    @property
    def name(self) -> str:
        return "the engine" if self.is_engine else f"{'front end' if self.engine else 'worker'} {self.number}"


@dataclass(frozen=True)
class Started:
    version: str


@dataclass(frozen=True)
class Failed:
    reason: str


@dataclass(frozen=True)
class Report:
    metrics: list[Metric]
    ready: bool
    live: bool
