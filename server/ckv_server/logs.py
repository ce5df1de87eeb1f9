"""JSON lines on standard error, with no user data."""

import json
import logging
import traceback
from datetime import UTC, datetime


class JsonFormatter(logging.Formatter):
    """An exception gives its type and place but not its text, which could quote a request."""

    def __init__(self, worker: int | None = None) -> None:
        super().__init__()
        self._worker = worker

    def format(self, record: logging.LogRecord) -> str:
        ours = record.name.startswith("ckv") or record.name == "py.warnings"
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            # Libraries append the objects involved, so theirs are cut to the template's first line.
            "message": record.getMessage() if ours else str(record.msg).partition("\n")[0].partition("(")[0],
        }
        if self._worker is not None:
            line["worker"] = self._worker
        if record.exc_info and record.exc_info[0]:
            kind, _, stack = record.exc_info
            line["exception"] = kind.__name__
            line["stack"] = [f"{f.filename}:{f.lineno} in {f.name}" for f in traceback.extract_tb(stack)]
        return json.dumps(line)


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs an error if a caller leaves just as its reply is written, which is common under overload."""
    kind = record.exc_info and record.exc_info[0]
    return not (kind and kind.__name__ == "ExecuteBatchError")


def use_json_logs(level: str, worker: int | None = None) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(worker))
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    for library in ("faiss", "numba"):
        logging.getLogger(library).setLevel(logging.WARNING)
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)
    logging.captureWarnings(True)
