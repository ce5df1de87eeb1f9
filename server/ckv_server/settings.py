"""The server's settings. Each field is a flag of `ckv serve` and a `CKV_` variable."""

# ruff: noqa: RUF009  # `_setting` returns a `field`.

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ckv_models.errors import InputError
from ckv_store.events import MAX_ID_BYTES
from ckv_store.items import MAX_TAGS

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]+)?")
_USUAL_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


def _setting(default: Any, help: str, *, least: int = 1, most: int | None = None, size: bool = False) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "most": most, "size": size})


def _secret(help: str) -> Any:
    return field(default="", repr=False, metadata={"help": help})


@dataclass(frozen=True)
class ServerSettings:
    host: str = _setting("127.0.0.1", "The address to listen on.")
    port: int = _setting(50051, "The gRPC port. Any port may be 0, for a free one.", least=0, most=65535)
    http_port: int | None = _setting(None, "Also serve unary calls as JSON here.", least=0, most=65535)
    http_origins: str = _setting("", "Comma-separated web origins that may call --http-port.")
    metrics_host: str = _setting("", "The address for metrics, which need no token. By default, --host.")
    metrics_port: int = _setting(9464, "The Prometheus port.", least=0, most=65535)
    log_level: Literal["info", "warning", "error"] = _setting(
        "info", "Logs are JSON lines on standard error."
    )

    app_token: str = _secret("Makes every call need this token, or the admin's.")
    admin_token: str = _secret("Good for every call, and needed to swap models.")
    tls_cert: Path | None = _setting(None, "The server's certificate chain, in PEM. Turns TLS on.")
    tls_key: Path | None = _setting(None, "That certificate's private key.")
    tls_client_ca: Path | None = _setting(None, "Makes clients show a certificate that this one signed.")
    allow_unauthenticated: bool = _setting(False, "Listen beyond loopback with no app token or client CA.")

    model_root: Path | None = _setting(None, "LoadModel reads only under it. By default, BUNDLE's parent.")
    swap_warm_seconds: int = _setting(
        10, "How long a swap may encode recent users before switching.", least=0
    )
    rebuild_percent: int = _setting(
        25, "The share of a core for rebuilding users whose codes were voided.", most=100
    )
    forget_swaps: bool = _setting(False, "Serve BUNDLE even if a swap had replaced it.")
    rolling_update: bool = _setting(
        False, "Keep this model when a server starts with another BUNDLE path. Swaps still apply."
    )
    require_store: bool = _setting(False, "Refuse to start rather than make an empty store.")
    retention_days: int = _setting(0, "Remove events older than this. 0 keeps them.", least=0, most=100_000)
    saved_codes_bytes: int = _setting(
        4 << 30, "Room in the store for saved codes. 0 saves none.", least=0, size=True
    )
    save_policy: Literal["always", "bandit"] = _setting(
        "always", "bandit learns when an evicted user's codes are not worth saving."
    )

    workers: int = _setting(
        1, "Processes that serve, behind one port. Each takes whole connections.", most=256
    )
    frontends: int = _setting(
        0,
        "Processes that take the calls, and feed one engine. For a GPU, in place of --workers.",
        least=0,
        most=256,
    )
    device: str = _setting("auto", "auto, cpu, cuda or cuda:N.")
    threads: int = _setting(1, "Each worker's CPU threads for encoding histories and for FAISS.")
    cache_bytes: int = _setting(
        1 << 30, "Memory for the pools and users' codes, such as 8GB. Workers divide it.", size=True
    )
    attention: Literal["auto", "codes", "expand"] = _setting(
        "auto", "Attend straight on the codes, or expand them first as the paper does."
    )
    search: Literal["auto", "faiss"] = _setting(
        "auto", "faiss has FAISS route each new event and search the items exactly, as the paper does."
    )

    max_batch: int = _setting(64, "The most requests in one engine step.")
    max_queue: int = _setting(4096, "The most requests waiting. More are refused with RESOURCE_EXHAUSTED.")
    max_wait_ms: int = _setting(1000, "Requests that would wait longer than about this are refused too.")
    max_pending_calls: int = _setting(
        8192, "The most calls waiting inside gRPC, which cancels any more.", most=2**31 - 1
    )
    partial_events: int = _setting(
        256,
        "If a rebuild would miss its deadline, answer from up to this many events. 0 never does.",
        least=0,
    )
    drain_seconds: int = _setting(
        10, "After SIGTERM, how long calls may take to finish, and then codes to be saved.", least=0
    )

    max_id_bytes: int = _setting(MAX_ID_BYTES, "The longest id, tag or event type, in UTF-8.")
    max_k: int = _setting(500, "The most items in one reply.")
    max_candidates: int = _setting(2048, "The most items in one Rank.")
    max_events: int = _setting(1000, "The most events, event ids or catalogue items in one call.")
    max_tags: int = _setting(MAX_TAGS, "The most tags on an item or filter, and rules in a request.")
    max_filter_ids: int = _setting(10_000, "The most ids in one request's exclude and allow lists together.")
    max_batch_requests: int = _setting(
        256, "The most requests of one batch, stream or user, and users in a Prefetch."
    )

    @property
    def stop_seconds(self) -> int:
        """How long a worker has to drain and save its codes before it is killed."""
        return 2 * self.drain_seconds + 5

    @property
    def origins(self) -> frozenset[str]:
        """As browsers write them."""
        given = self.http_origins.lower().replace(",", " ").split()
        return frozenset(_USUAL_PORT.sub(r"\1\2", origin.removesuffix("/")) for origin in given)

    def completed(self, bundle: Path) -> "ServerSettings":
        """With the defaults that depend on other settings filled in. Refuses those that conflict."""
        if self.frontends and self.workers > 1:
            raise InputError(
                "choose --frontends, which feed one engine, or --workers, which each have their own"
            )
        if self.origins and self.http_port is None:
            raise InputError("--http-origins needs --http-port")
        if odd := sorted(origin for origin in self.origins if not _ORIGIN.fullmatch(origin)):
            raise InputError(
                f"--http-origins has {odd[0]!r}; write each as https://HOST or http://HOST:PORT, "
                "in ASCII, with no path and no *"
            )
        return replace(
            self,
            metrics_host=self.metrics_host or self.host,
            model_root=self.model_root or Path(os.path.abspath(bundle)).parent,
        )
