"""The blocking client."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Concatenate, ParamSpec, Self

import grpc

from collectivekv import _calls, _messages
from collectivekv._base import BaseClient, client_error, describe
from collectivekv._calls import Call, Result
from collectivekv._channel import user_header
from collectivekv._parts import Parts
from collectivekv._types import ClientError, Recommendations, RecommendRequest

Arguments = ParamSpec("Arguments")


def _method(build: Callable[Arguments, Call[Result]]) -> Callable[Concatenate["Client", Arguments], Result]:
    def method(self: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        call = build(*args, **kwargs)
        if not call.divisible:
            return call.convert(self._send(call, call.message))
        for message in (parts := Parts(call)):
            try:
                parts.done(self._send(call, message))
            except ClientError as error:
                parts.refused(error)
        return call.convert(parts.reply)

    describe(method, build)
    return method


class Client(BaseClient):
    """A connection to a server. Threads may share it. Failed calls raise `ClientError`."""

    _AIO = False

    ingest = _method(_calls.ingest)
    recommend = _method(_calls.recommend)
    batch_recommend = _method(_calls.batch_recommend)
    rank = _method(_calls.rank)
    prefetch = _method(_calls.prefetch)
    similar_items = _method(_calls.similar_items)
    get_history = _method(_calls.get_history)
    delete_user = _method(_calls.delete_user)
    delete_events = _method(_calls.delete_events)
    merge_users = _method(_calls.merge_users)
    update_items = _method(_calls.update_items)
    get_items = _method(_calls.get_items)
    load_model = _method(_calls.load_model)
    rollback_model = _method(_calls.rollback_model)
    promote_canary = _method(_calls.promote_canary)
    drop_canary = _method(_calls.drop_canary)
    get_model = _method(_calls.get_model)

    def _send(self, call: Call[Any], message: Any) -> Any:
        send, attempts = self._methods[call.method], self._attempts(call)
        metadata = self._metadata + user_header(message)
        while True:
            try:
                return send(message, timeout=attempts.remaining, metadata=metadata)
            except grpc.RpcError as error:
                time.sleep(attempts.pause_after(error))

    def stream_recommend(
        self, requests: Iterable[RecommendRequest]
    ) -> Iterator[Recommendations | ClientError]:
        """Results as they are ready. Match them to requests by `request_id`."""
        messages = map(_messages.recommend_message, requests)
        call = self._methods["StreamRecommend"](messages, metadata=self._metadata)
        try:
            yield from map(_messages.result_or_error, call)
        except grpc.RpcError as error:
            raise client_error(error) from None
        finally:
            call.cancel()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
