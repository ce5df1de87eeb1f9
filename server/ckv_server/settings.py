"""The server's settings. Each field is a flag of `ckv serve` and a `CKV_` variable."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ckv_store.events import MAX_ID_BYTES


def _setting(default: Any, help: str, *, least: int = 1, most: int | None = None) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "most": most})


@dataclass(frozen=True)
class ServerSettings:
    host: str = _setting("127.0.0.1", "The address to listen on, for gRPC and for metrics.")
    port: int = _setting(50051, "The gRPC port. 0 takes a free one.", least=0, most=65535)
    metrics_port: int = _setting(9464, "The Prometheus port. 0 takes a free one.", least=0, most=65535)

    device: str = _setting("auto", "auto, cpu, cuda or cuda:N.")
    threads: int = _setting(1, "CPU threads for encoding histories and for FAISS.")
    cache_bytes: int = _setting(1 << 30, "Memory for the pools and users' codes, such as 512MiB or 8GB.")
    attention: Literal["auto", "codes", "expand"] = _setting(
        "auto", "Attend straight on the codes, or expand them first as the paper does."
    )
    search: Literal["auto", "faiss"] = _setting(
        "auto", "auto routes single new events with a matrix product; faiss uses FAISS for that too."
    )

    max_batch: int = _setting(
        64, "The most requests in one engine step. Larger is cheaper, but waits longer."
    )
    max_queue: int = _setting(4096, "The most requests waiting. More are refused with RESOURCE_EXHAUSTED.")
    drain_seconds: int = _setting(10, "How long running calls may take to finish after SIGTERM.", least=0)

    max_id_bytes: int = _setting(MAX_ID_BYTES, "The longest id or event type, in UTF-8 bytes.")
    max_k: int = _setting(500, "The most items in one reply.")
    max_events: int = _setting(1000, "The most events in one call.")
    max_filter_ids: int = _setting(10_000, "The most ids in one request's exclude and allow lists together.")
    max_batch_requests: int = _setting(256, "The most requests in one batch, or in flight on one stream.")
