"""A server's parser, scheduler and engine in this process, so that Python's answers are the server's."""

import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from ckv_models.bundle import Bundle
from ckv_server.control.starting import prepare_model
from ckv_server.engine.footprint import footprint
from ckv_server.engine.options import EngineOptions
from ckv_server.handlers.parsing import Parser
from ckv_server.handlers.replies import recommend_reply
from ckv_server.metrics import Metrics
from ckv_server.scheduler.jobs import Job
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.saved_codes import CodeSaver
from ckv_server.settings import ServerSettings
from ckv_store.base import open_store
from ckv_store.embedded.database import create_database
from ckv_store.embedded.schema import EVENTS
from ckv_store.events import ItemUpdate
from collectivekv.v1 import recommender_pb2 as pb

_NO_LIMIT = 2**31 - 1
_SPARE_BYTES = 1 << 20


class InProcess:
    """It answers anonymous sessions. Its temporary store holds only the catalogue."""

    def __init__(self, bundle: Bundle, catalogue: Sequence[ItemUpdate], device: torch.device) -> None:
        weakref.finalize(self, (stack := ExitStack()).close)
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ckv-")))
        create_database(directory, EVENTS)
        store, metrics, sizes = (
            stack.enter_context(closing(open_store(directory))),
            Metrics(),
            footprint(bundle.model),
        )
        store.update_items(catalogue)
        room = sizes.pool_bytes + 4 * sizes.resident_bytes_per_user + _SPARE_BYTES
        model = prepare_model(bundle, EngineOptions(room, device), store)
        self._scheduler = Scheduler(model, store, CodeSaver(store, 0, metrics), metrics)
        limits = ServerSettings(max_k=_NO_LIMIT, max_events=_NO_LIMIT, max_filter_ids=_NO_LIMIT)
        self._parser = Parser(limits, lambda: (0, 0, 0))  # No reply is sent, so none is too large.
        self._turn = threading.Lock()

    def recommend(self, request: pb.RecommendRequest) -> pb.RecommendResponse:
        job = self._parser.recommend(request)
        waiting: list[Job] = [job]
        with self._turn:
            while waiting := self._scheduler.process(waiting):
                self._scheduler.run_background(*waiting)
        if job.error:
            raise job.error
        return recommend_reply(job, "")
