"""`RecommenderService`."""

from functools import partial

from ckv_server.handlers.access import Access
from ckv_server.handlers.endpoints import Endpoint
from ckv_server.handlers.job_calls import JobCalls
from ckv_server.handlers.parsing import Parser, page_token
from ckv_server.handlers.replies import add_tags
from ckv_server.metrics import Metrics
from ckv_server.scheduler.backlog import Reason
from ckv_server.scheduler.dispatch import Dispatcher, SideThread
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.replies import Named
from ckv_store.base import Store
from collectivekv.v1 import recommender_pb2 as pb


class RecommenderService:
    descriptor = pb.DESCRIPTOR.services_by_name["RecommenderService"]

    def __init__(
        self,
        parser: Parser,
        dispatcher: Dispatcher,
        reads: SideThread,
        scheduler: Scheduler,
        store: Store,
        metrics: Metrics,
    ) -> None:
        self._dispatcher, self._parser, self._reads = dispatcher, parser, reads
        self._scheduler, self._store = scheduler, store
        self.endpoints = JobCalls(parser, dispatcher, dispatcher.settings, metrics).endpoints | {
            "Prefetch": Endpoint(self._prefetch, Access.APP),
            "SimilarItems": Endpoint(self._similar_items, Access.APP),
            "GetHistory": Endpoint(self._get_history, Access.HISTORY),
            "DeleteUser": Endpoint(self._delete_user, Access.HISTORY),
            "DeleteEvents": Endpoint(self._delete_events, Access.HISTORY),
            "MergeUsers": Endpoint(self._merge_users, Access.HISTORY),
        }

    async def _prefetch(self, request: pb.PrefetchRequest) -> pb.PrefetchResponse:
        user_ids, most = self._parser.prefetch(request), self._dispatcher.settings.max_queue
        self._scheduler.backlog.add(Reason.PREFETCH, reversed(user_ids), most)
        return pb.PrefetchResponse()

    async def _similar_items(self, request: pb.SimilarItemsRequest) -> pb.SimilarItemsResponse:
        item_id, wanted = self._parser.similar(request)
        model = self._scheduler.model

        def similar() -> Named:
            self._scheduler.follow_new_items()
            return model.replies.similar(item_id, wanted)

        item_ids, scores = await self._reads.run(similar)
        items = [pb.ScoredItem(item_id=i, score=score) for i, score in zip(item_ids, scores, strict=True)]
        if wanted.include_tags:
            add_tags(items, model.replies.tags(item_ids))
        return pb.SimilarItemsResponse(items=items, model_version=model.version)

    async def _get_history(self, request: pb.GetHistoryRequest) -> pb.GetHistoryResponse:
        user_id, size, after = self._parser.history(request)
        entries = await self._reads.run(partial(self._store.history, user_id, size + 1, after))
        reply = pb.GetHistoryResponse(next_page_token=page_token(entries[size - 1]) if entries[size:] else "")
        for time, _, item_id, event_id, event_type in entries[:size]:
            event = reply.events.add(
                user_id=user_id, item_id=item_id, event_id=event_id, event_type=event_type
            )
            event.time.seconds, event.time.nanos = divmod(1000 * time, 1_000_000_000)
        return reply

    async def _delete_user(self, request: pb.DeleteUserRequest) -> pb.DeleteUserResponse:
        job = await self._dispatcher.run(self._parser.delete(request))
        return pb.DeleteUserResponse(erasure_delayed=not job.erased)

    async def _delete_events(self, request: pb.DeleteEventsRequest) -> pb.DeleteEventsResponse:
        job = await self._dispatcher.run(self._parser.delete_events(request))
        return pb.DeleteEventsResponse(deleted=job.deleted, erasure_delayed=not job.erased)

    async def _merge_users(self, request: pb.MergeUsersRequest) -> pb.MergeUsersResponse:
        job = await self._dispatcher.run(self._parser.merge(request))
        assert job.merged
        return pb.MergeUsersResponse(**job.merged._asdict())
