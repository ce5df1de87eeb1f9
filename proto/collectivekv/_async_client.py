"""The asyncio client."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, Concatenate, ParamSpec, Self

import grpc

from collectivekv import _calls, _messages
from collectivekv._base import BaseClient, client_error, describe
from collectivekv._calls import Call, Result
from collectivekv._channel import user_header
from collectivekv._parts import Parts
from collectivekv._types import ClientError, Recommendations, RecommendRequest

Arguments = ParamSpec("Arguments")


def _method(
    build: Callable[Arguments, Call[Result]],
) -> Callable[Concatenate["AsyncClient", Arguments], Coroutine[Any, Any, Result]]:
    async def method(self: "AsyncClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        call = build(*args, **kwargs)
        if not call.divisible:
            return call.convert(await self._send(call, call.message))
        for message in (parts := Parts(call)):
            try:
                parts.done(await self._send(call, message))
            except ClientError as error:
                parts.refused(error)
        return call.convert(parts.reply)

    describe(method, build)
    return method


class AsyncClient(BaseClient):
    """`Client`, for asyncio. Make it within the event loop that will use it."""

    _AIO = True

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

    async def _send(self, call: Call[Any], message: Any) -> Any:
        send, attempts = self._methods[call.method], self._attempts(call)
        metadata = self._metadata + user_header(message)
        while True:
            try:
                return await send(message, timeout=attempts.remaining, metadata=metadata)
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.pause_after(error))

    async def stream_recommend(
        self, requests: Iterable[RecommendRequest] | AsyncIterable[RecommendRequest]
    ) -> AsyncIterator[Recommendations | ClientError]:
        """Results as they are ready. Match them to requests by `request_id`."""
        messages = (
            (_messages.recommend_message(request) async for request in requests)
            if isinstance(requests, AsyncIterable)
            else map(_messages.recommend_message, requests)
        )
        call = self._methods["StreamRecommend"](messages, metadata=self._metadata)
        try:
            async for reply in call:
                yield _messages.result_or_error(reply)
        except grpc.RpcError as error:
            raise client_error(error) from None
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
