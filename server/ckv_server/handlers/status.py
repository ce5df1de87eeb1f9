"""Each failure's status, and the metrics that count requests by it."""

from enum import IntEnum
from time import perf_counter

from ckv_models.errors import InputError
from ckv_server import errors
from ckv_server.metrics import Metrics
from ckv_store.events import StoreError

_MESSAGE_CHARACTERS = 400  # A status travels in a header, and clients refuse large ones.


class Code(IntEnum):
    """Those of google.rpc.Code that we give. A batch's replies carry them, whatever the transport."""

    CANCELLED = 1
    """By the caller, or by gRPC under extreme overload. Events may be stored."""
    INVALID_ARGUMENT = 3
    """A malformed request, a limit passed, or a refused bundle."""
    NOT_FOUND = 5
    """The model lacks the item."""
    PERMISSION_DENIED = 7
    """It needs the admin token, or a path inside `--model-root`."""
    RESOURCE_EXHAUSTED = 8
    """Overload, or a message over 4 MiB. Events are stored only if it says so."""
    FAILED_PRECONDITION = 9
    """No such model to return to or promote, or too many events to merge."""
    ABORTED = 10
    """Another swap is running."""
    INTERNAL = 13
    """See the server's log."""
    UNAVAILABLE = 14
    """The server is unreachable or stopping, or its store failed."""
    UNAUTHENTICATED = 16
    """The token is missing or wrong."""


_CODES: dict[type[Exception], Code] = {
    InputError: Code.INVALID_ARGUMENT,
    errors.Overloaded: Code.RESOURCE_EXHAUSTED,
    StoreError: Code.UNAVAILABLE,
    errors.Stopping: Code.UNAVAILABLE,
    errors.NotFound: Code.NOT_FOUND,
    errors.WrongState: Code.FAILED_PRECONDITION,
    errors.Busy: Code.ABORTED,
    errors.Unauthenticated: Code.UNAUTHENTICATED,
    errors.Forbidden: Code.PERMISSION_DENIED,
}


def status_of(error: Exception) -> tuple[Code, str]:
    """An unexpected error's text is withheld, since it could hold anything."""
    for kind, code in _CODES.items():
        if isinstance(error, kind):
            return code, str(error)[:_MESSAGE_CHARACTERS]
    return Code.INTERNAL, "internal error; see the server's log"


def portable(error: Exception) -> Exception:
    """One with the same status, and nothing else, for another process."""
    for kind in _CODES:
        if isinstance(error, kind):
            return kind(str(error))
    return RuntimeError()


class Meter:
    """One method's series, created up front so that rates start from zero."""

    def __init__(self, metrics: Metrics, method: str) -> None:
        self._ok = metrics.requests.labels(method, "OK")
        self._failures = {code: metrics.requests.labels(method, code.name) for code in Code}
        self._durations = metrics.durations.labels(method)

    def record(self, began: float, error: Exception | None = None) -> None:
        """Only answers are timed, since quick refusals would make an overloaded server look fast."""
        if error is None:
            self._ok.inc()
            self._durations.observe(perf_counter() - began)
        else:
            self._failures[status_of(error)[0]].inc()

    def cancelled(self, requests: int = 1) -> None:
        """The caller went away, or its deadline passed."""
        self._failures[Code.CANCELLED].inc(requests)
