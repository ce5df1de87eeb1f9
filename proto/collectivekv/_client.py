"""The blocking client."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Self

import grpc

from collectivekv import _messages
from collectivekv._types import ClientError, Event, IngestResult, Recommendations, RecommendRequest
from collectivekv.v1 import recommender_pb2 as pb
from collectivekv.v1.recommender_pb2_grpc import RecommenderServiceStub


class Client:
    """A connection to a server. Threads may share it. Failed calls raise `ClientError`."""

    def __init__(self, target: str = "127.0.0.1:50051", *, timeout: float = 10.0) -> None:
        """`timeout` is each call's deadline, in seconds. Streams have none."""
        self._timeout = timeout
        self._channel = grpc.insecure_channel(target)
        self._stub = RecommenderServiceStub(self._channel)

    def ingest(self, events: Iterable[Event]) -> IngestResult:
        request = pb.IngestRequest(events=_messages.event_messages(events))
        with self._errors():
            return _messages.ingest_result(self._stub.Ingest(request, timeout=self._timeout))

    def recommend(
        self,
        user_id: str = "",
        k: int = 10,
        *,
        events: Sequence[Event] = (),
        time: datetime | float | None = None,
        include_seen: bool | None = None,
        exclude_item_ids: Sequence[str] = (),
        allow: Sequence[str] | None = None,
    ) -> Recommendations:
        """Stores `events`, then recommends. With no `user_id` they are a session, and are not stored."""
        request = RecommendRequest(
            user_id,
            k,
            events=events,
            time=time,
            include_seen=include_seen,
            exclude_item_ids=exclude_item_ids,
            allow=allow,
        )
        with self._errors():
            reply = self._stub.Recommend(_messages.recommend_message(request), timeout=self._timeout)
        return _messages.recommendations(reply)

    def batch_recommend(self, requests: Iterable[RecommendRequest]) -> list[Recommendations | ClientError]:
        """A result for each request, in order. One that fails is returned as its error, not raised."""
        batch = pb.BatchRecommendRequest(requests=map(_messages.recommend_message, requests))
        with self._errors():
            replies = self._stub.BatchRecommend(batch, timeout=self._timeout).responses
        return [_messages.result_or_error(reply) for reply in replies]

    def stream_recommend(
        self, requests: Iterable[RecommendRequest]
    ) -> Iterator[Recommendations | ClientError]:
        """Results as they are ready. Match them to requests by `request_id`."""
        call = self._stub.StreamRecommend(map(_messages.recommend_message, requests))
        try:
            with self._errors():
                yield from map(_messages.result_or_error, call)
        finally:
            call.cancel()

    def delete_user(self, user_id: str) -> bool:
        """Returns whether the user's bytes are gone from the store's files too, and not only deleted."""
        with self._errors():
            reply = self._stub.DeleteUser(pb.DeleteUserRequest(user_id=user_id), timeout=self._timeout)
        return not reply.erasure_delayed

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise ClientError(error.code(), error.details() or "") from None
