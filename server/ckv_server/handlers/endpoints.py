"""What a service offers to a transport."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from google.protobuf.descriptor import ServiceDescriptor

from ckv_server.handlers.access import Access


class Endpoint(NamedTuple):
    """A unary handler takes the request and is awaited for the reply. A stream's returns its `Requests`."""

    handler: Callable[..., Any]
    access: Access
    counts_itself: bool = False  # It counts each of its requests, which leaves only a failure as a whole.
    timed: bool = False  # The handler's last argument is the caller's deadline, by `perf_counter`.


class Service(Protocol):
    descriptor: ServiceDescriptor
    endpoints: dict[str, Endpoint]
