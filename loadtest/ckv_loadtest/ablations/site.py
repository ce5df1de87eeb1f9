"""What a server holds, without its threads or its port."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from tempfile import TemporaryDirectory

from ckv_models.bundle import Bundle
from ckv_server.control.starting import prepare_model
from ckv_server.engine.options import EngineOptions
from ckv_server.metrics import Metrics
from ckv_server.scheduler.jobs import Job, RecommendJob
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.params import RecommendParams
from ckv_server.serving.saved_codes import CodeSaver
from ckv_store.base import Store, open_store
from ckv_store.events import Event

ROOM_BYTES = 1 << 28


class Site:
    def __init__(self, bundle: Bundle, store: Store, cache_bytes: int, policy: str) -> None:
        self.store, self.metrics = store, Metrics()
        self.saver = CodeSaver(store, ROOM_BYTES, self.metrics, policy)
        model = prepare_model(bundle, EngineOptions(cache_bytes), store)
        self.scheduler, self.engine = Scheduler(model, store, self.saver, self.metrics), model.engine

    def ask(self, user_id: str, events: Sequence[Event] = ()) -> RecommendJob:
        job = RecommendJob(user_id=user_id, events=events, wanted=RecommendParams(10), time=0)
        waiting: list[Job] = [job]
        while waiting := self.scheduler.process(waiting):
            self.scheduler.run_background(*waiting)
        if job.error:
            raise job.error
        return job

    def count(self, name: str, **labels: str) -> float:
        return self.metrics.registry.get_sample_value(f"ckv_{name}_total", labels) or 0.0


@contextmanager
def new_site(bundle: Bundle, cache_bytes: int = ROOM_BYTES, policy: str = "always") -> Iterator[Site]:
    with TemporaryDirectory() as folder, closing(open_store(folder)) as store:
        yield Site(bundle, store, cache_bytes, policy)
