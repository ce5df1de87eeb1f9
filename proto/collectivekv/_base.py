"""What the blocking and the asyncio clients share: the connection, deadlines and the retry rule."""

import inspect
import random
import time
from collections.abc import Callable
from typing import Any, ClassVar, get_args

import grpc

from collectivekv._calls import Call
from collectivekv._channel import Endpoint, File, open_channel
from collectivekv._types import ClientError
from collectivekv.v1.admin_pb2_grpc import AdminServiceStub
from collectivekv.v1.catalogue_pb2_grpc import CatalogueServiceStub
from collectivekv.v1.recommender_pb2_grpc import RecommenderServiceStub

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0


class BaseClient:
    _AIO: ClassVar[bool]

    def __init__(
        self,
        target: str = "127.0.0.1:50051",
        *,
        timeout: float = 10.0,
        retries: int = 4,
        token: str | None = None,
        tls: bool = False,
        tls_ca: File | None = None,
        tls_cert: File | None = None,
        tls_key: File | None = None,
    ) -> None:
        """`timeout` is each call's deadline in seconds, with its retries. Streams have neither.

        Only UNAVAILABLE is retried: retrying RESOURCE_EXHAUSTED would feed the overload. Naming any TLS
        file turns TLS on; `tls` alone trusts the usual public authorities.
        """
        self._timeout, self._retries = timeout, retries
        endpoint = Endpoint(target, token, tls, tls_ca, tls_cert, tls_key)
        self._channel, self._metadata = open_channel(endpoint, aio=self._AIO)
        self._methods: dict[str, Any] = {}
        for stub in (RecommenderServiceStub, CatalogueServiceStub, AdminServiceStub):
            self._methods |= vars(stub(self._channel))

    def _attempts(self, call: Call[Any]) -> "Attempts":
        timeout = self._timeout if call.timeout is None else call.timeout
        return Attempts(timeout, self._retries if call.repeatable else 0)


class Attempts:
    def __init__(self, timeout: float, retries: int) -> None:
        self._deadline, self._retries, self._pause = time.monotonic() + timeout, retries, _FIRST_PAUSE

    @property
    def remaining(self) -> float:
        return self._deadline - time.monotonic()

    def pause_after(self, error: grpc.RpcError) -> float:
        """How long to wait before the next attempt. Raises if there is to be none."""
        pause = self._pause * random.uniform(0.5, 1)
        if error.code() != grpc.StatusCode.UNAVAILABLE or self._retries <= 0 or pause >= self.remaining:
            raise client_error(error) from None
        self._retries, self._pause = self._retries - 1, min(2 * self._pause, _LONGEST_PAUSE)
        return pause


def client_error(error: grpc.RpcError) -> ClientError:
    return ClientError(error.code(), error.details() or "")


def describe(method: Any, build: Callable[..., Call[Any]]) -> None:
    """Gives a client's method the name, text and arguments of the function that builds its call."""
    signature = inspect.signature(build)
    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__name__, method.__qualname__, method.__doc__ = build.__name__, build.__name__, build.__doc__
    method.__signature__ = signature.replace(
        parameters=[this, *signature.parameters.values()],
        return_annotation=get_args(signature.return_annotation)[0],
    )
